//! The connections to one API server, which all users of one credential share.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hyper::Uri;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::ApiError;
use crate::base::lock;
use crate::http::dial::{Connection, authority_of, host_of, port_of};
use crate::http::tls::Tls;

/// Every distribution puts this name in its API servers' certificates. Few put 127.0.0.1 there.
const TLS_NAME: &str = "kubernetes";
/// The limit for each class of request. Each request under way takes a descriptor.
const MAX_REQUESTS: usize = 32;
/// An API server closes an idle connection after 90 s, and a request that crossed that would fail.
const MAX_IDLE: Duration = Duration::from_secs(60);

/// A resolver that hangs cannot be cancelled, so it may tie up only this many threads.
static LOOKUPS: Semaphore = Semaphore::const_new(4);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Address(SocketAddr),
    /// The credential's own server. It is not dialled at any address in `avoid`.
    Configured {
        url: Uri,
        avoid: Vec<IpAddr>,
    },
}

impl Target {
    /// What identifies the server's pool. Users that avoid different addresses share one.
    pub(super) fn server(&self) -> Self {
        match self {
            Self::Address(_) => self.clone(),
            Self::Configured { url, .. } => Self::Configured { url: url.clone(), avoid: Vec::new() },
        }
    }

    pub(super) fn url(&self, path: &str) -> Result<Uri, ApiError> {
        let url = match self {
            Self::Address(address) => format!("https://{address}{path}"),
            Self::Configured { url, .. } => {
                let (scheme, prefix) = (url.scheme_str().unwrap_or("https"), url.path().trim_end_matches('/'));
                format!("{scheme}://{}{prefix}{path}", authority_of(url))
            }
        };
        url.parse().map_err(|_| ApiError::Setup("its URL is not valid".into()))
    }

    fn avoids(&self, address: IpAddr) -> bool {
        matches!(self, Self::Configured { avoid, .. } if avoid.contains(&address.to_canonical()))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(out),
            Self::Configured { url, .. } => write!(out, "{}:{}", url.host().unwrap_or_default(), port_of(url)),
        }
    }
}

pub struct Pool {
    pub lease_requests: Semaphore,
    pub other_requests: Semaphore,
    /// The kubeconfig's `tls-server-name`. If it is set, the server's certificate is verified for this name.
    tls_name: Option<String>,
    /// What the server's name resolved to. It is kept until any user of the pool disconnects or fails to connect.
    addresses: Mutex<Option<Vec<SocketAddr>>>,
    idle: Mutex<Vec<Idle>>,
}

struct Idle {
    connection: Connection,
    tls: Tls,
    since: Instant,
}

impl Pool {
    pub fn new(tls_name: Option<String>) -> Self {
        let [lease_requests, other_requests] = [MAX_REQUESTS; 2].map(Semaphore::new);
        Self { lease_requests, other_requests, tls_name, addresses: Mutex::default(), idle: Mutex::default() }
    }

    /// Closes the idle connections, and forgets what the name resolved to.
    pub fn clear(&self) {
        lock(&self.idle).clear();
        *lock(&self.addresses) = None;
    }

    /// An idle connection that was made with these TLS settings, or else a new one.
    pub async fn take(&self, target: &Target, tls: &Tls) -> Result<Connection, ApiError> {
        while let Some(mut connection) = self.take_idle(target, tls) {
            if connection.is_open().await {
                return Ok(connection);
            }
        }
        self.connect(target, tls).await
    }

    fn take_idle(&self, target: &Target, tls: &Tls) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        idle.retain(|idle| idle.tls == *tls && idle.since.elapsed() < MAX_IDLE);
        let newest = idle.iter().rposition(|idle| !target.avoids(idle.connection.peer.ip()))?;
        Some(idle.remove(newest).connection)
    }

    pub fn put(&self, connection: Connection, tls: Tls) {
        lock(&self.idle).push(Idle { connection, tls, since: Instant::now() });
    }

    pub async fn connect(&self, target: &Target, tls: &Tls) -> Result<Connection, ApiError> {
        let (mut addresses, name) = match target {
            Target::Address(address) => (vec![*address], TLS_NAME),
            Target::Configured { url, .. } => (self.resolve(url).await?, host_of(url)),
        };
        addresses.retain(|address| !target.avoids(address.ip()));
        if addresses.is_empty() {
            return Err(ApiError::Setup("it is the VIP".into()));
        }
        let name = self.tls_name.as_deref().unwrap_or(name);
        let connection = Connection::open_at(&addresses, &target.url("/")?, tls, name).await;
        Ok(connection.inspect_err(|_| self.clear())?)
    }

    async fn resolve(&self, url: &Uri) -> Result<Vec<SocketAddr>, ApiError> {
        let (host, port) = (host_of(url).to_owned(), port_of(url));
        let literal = host.parse().ok().map(|address| vec![SocketAddr::new(address, port)]);
        if let Some(known) = literal.or_else(|| lock(&self.addresses).clone()) {
            return Ok(known);
        }
        let permit = LOOKUPS.acquire().await;
        let lookup = spawn_blocking(move || ((host, port).to_socket_addrs(), permit)).await;
        let Ok((Ok(found), _)) = lookup else { return Err(ApiError::Setup("its name does not resolve".into())) };
        Ok(lock(&self.addresses).insert(found.collect()).clone())
    }
}
