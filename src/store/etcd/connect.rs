//! Connects to one member. The files are read each time, so renewed certificates are picked up.

use std::error::Error as _;
use std::path::Path;
use std::time::Duration;

use etcd_client::{Certificate, Client, ConnectOptions, Error, Identity, TlsOptions};

use crate::config;
use crate::http::dial::{DialError, excerpt};
use crate::http::tls::{read_pem, system_roots};
use crate::store::backend::Failure;

/// Pings end a watch whose member has vanished. etcd hangs up on a client that pings more often than every 5 s.
const PING_EVERY: Duration = Duration::from_secs(10);
const PING_DEADLINE: Duration = Duration::from_secs(5);
const CONNECT_DEADLINE: Duration = Duration::from_secs(2);
const GRPC_PERMISSION_DENIED: i32 = 7;

pub async fn connect(url: &str, settings: &config::Etcd) -> Result<Client, Failure> {
    let mut options = ConnectOptions::new()
        .with_connect_timeout(CONNECT_DEADLINE)
        .with_keep_alive(PING_EVERY, PING_DEADLINE)
        .with_keep_alive_while_idle(false)
        .with_require_leader(true);
    if url.starts_with("https://") {
        options = options.with_tls(tls(settings)?);
    }
    if let Some((user, password)) = &settings.login {
        options = options.with_user(user, String::from_utf8_lossy(password.expose())).with_auto_token_refresh(true);
    }
    Ok(Client::connect([url], Some(options)).await?)
}

fn tls(settings: &config::Etcd) -> Result<TlsOptions, Failure> {
    let tls = match &settings.ca_file {
        Some(authority) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(authority)?)),
        None => {
            let mut trusted = rustls::RootCertStore::empty();
            trusted.add_parsable_certificates(system_roots());
            TlsOptions::new().trust_anchors(trusted.roots)
        }
    };
    Ok(match &settings.identity {
        Some((certificate, key)) => tls.identity(Identity::from_pem(read(certificate)?, read(key)?)),
        None => tls,
    })
}

fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    read_pem(path).map_err(|why| Failure::Broken(format!("cannot be asked: {why}")))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match &error {
            Error::GRpcStatus(status) => match status.source() {
                Some(cause) => Self::Broken(DialError::from_cause(cause).to_string()),
                None if i32::from(status.code()) == GRPC_PERMISSION_DENIED => {
                    Self::Denied(format!("answered: {}", excerpt(status.message())))
                }
                // That includes a stale token, which a new connection replaces.
                None => Self::Broken(format!("answered: {}", excerpt(status.message()))),
            },
            Error::TransportError(cause) => Self::Broken(DialError::from_cause(cause).to_string()),
            other => Self::Broken(format!("cannot be asked: {other}")),
        }
    }
}
