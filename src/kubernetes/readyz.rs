//! The local API server's `/readyz`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use hyper::StatusCode;

use super::api::SHUTTING_DOWN;
use super::kept_connection::KeptConnection;
use super::{Api, ApiError, Credential, CredentialLoader, Target};
use crate::config::KubeAccess;
use crate::election::Outcome;
use crate::http::dial::{DialError, excerpt, host_of};
use crate::http::status::CheckResult;

pub struct Readyz {
    credentials: CredentialLoader,
    anonymous: Arc<Credential>,
    /// The server that the settings name, or else where the local one was last found.
    target: Target,
    /// Keeps what the server's name resolved to between checks.
    api: Option<Api>,
    connection: KeptConnection,
}

impl Readyz {
    pub fn new(access: &KubeAccess) -> Self {
        Self {
            credentials: CredentialLoader::new(access),
            anonymous: Arc::new(Credential::anonymous()),
            target: Target::Address((Ipv4Addr::LOCALHOST, access.port).into()),
            api: None,
            connection: KeptConnection::default(),
        }
    }

    /// Asks the server that `--api-server` names, in place of the local one.
    pub fn of_named_server(access: &KubeAccess) -> Self {
        let local = Self::new(access);
        let Some(url) = access.server.clone() else { return local };
        Self { target: Target::Configured { url, avoid: Vec::new() }, ..local }
    }

    pub async fn check(&mut self) -> CheckResult {
        let credential = self.credentials.current().unwrap_or_else(|_| self.anonymous.clone());
        let mut answer = self.ask(credential.clone()).await;
        if let Err(ApiError::Dial(DialError::Refused | DialError::Other(_))) = answer
            && let Target::Address(address) = self.target
            && let Some(listener) = find_listener(address.port(), &credential)
            && listener != address
        {
            self.target = Target::Address(listener);
            answer = self.ask(credential).await;
        }
        match answer {
            Ok((status, page)) => judge_page(status, &page),
            // The fault may lie with vipd's files. An anonymous request can still show that the server is failing.
            Err(error @ (ApiError::Setup(_) | ApiError::Dial(DialError::Tls(_)))) => {
                match self.ask(self.anonymous.clone()).await.map(|(status, page)| judge_page(status, &page)) {
                    Ok(CheckResult { outcome: Outcome::Passed | Outcome::Unauthorised, .. }) => {
                        CheckResult::new(Outcome::Unauthorised, error)
                    }
                    Ok(worse) => worse,
                    Err(error) => CheckResult::new(Outcome::Down, error),
                }
            }
            Err(error) => CheckResult::new(Outcome::Down, error),
        }
    }

    async fn ask(&mut self, credential: Arc<Credential>) -> Result<(StatusCode, String), ApiError> {
        let api = self.api.insert(Api::new(self.target.clone(), credential));
        self.connection.ask(api, "/readyz").await
    }
}

/// A failing page has a line such as `[-]etcd failed: reason withheld` for each check that failed.
pub fn judge_page(status: StatusCode, page: &str) -> CheckResult {
    let mut result = CheckResult::of_status(status);
    let failed: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
    if result.outcome == Outcome::Passed {
        return result;
    }
    if failed.contains(&"shutdown") || page.contains(SHUTTING_DOWN) {
        return CheckResult::new(Outcome::Down, "says that the server is shutting down");
    }
    if !failed.is_empty() {
        result.reason += &format!(": {} failed", excerpt(&failed.join(", ")));
    }
    result
}

/// Finds a server that was given a `--bind-address`. The credential's own server comes last, as a balancer may be
/// listening there.
fn find_listener(port: u16, credential: &Credential) -> Option<SocketAddr> {
    let configured = credential.server.as_ref().and_then(|url| host_of(url).parse().ok());
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|table| File::open(table).ok());
    // Listeners are listed first, so a busy node's many connections are never read.
    let listeners =
        tables.flat_map(|table| BufReader::new(table).lines().skip(1).map_while(|row| parse_listener(&row.ok()?)));
    listeners.filter(|listener| listener.port() == port).min_by_key(|listener| Some(listener.ip()) == configured)
}

/// Where to dial the socket in a row of `/proc/net/tcp`, if it is listening.
fn parse_listener(row: &str) -> Option<SocketAddr> {
    const LISTEN: &str = "0A";
    let [_, local, _, LISTEN, ..] = row.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (address, port) = local.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..address.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => IpAddr::from(v4),
        Err(bytes) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    let address = match address {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        bound => bound,
    };
    Some((address, u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_is_shutting_down_is_down_and_one_without_etcd_is_struggling() {
        let judge = |status, page| judge_page(StatusCode::from_u16(status).unwrap(), page);
        assert_eq!(judge(500, "[+]ping ok\n[-]shutdown failed: reason withheld\n").outcome, Outcome::Down);
        assert_eq!(judge(429, "The apiserver is shutting down, please try again later.").outcome, Outcome::Down);
        let CheckResult { outcome, reason } = judge(500, "[-]etcd failed: reason withheld\n[+]shutdown ok\n");
        assert_eq!((outcome, &*reason), (Outcome::Struggling, "answered 500 Internal Server Error: etcd failed"));
    }

    #[test]
    fn a_listener_is_found_in_the_kernels_table() {
        let listener = std::net::TcpListener::bind("127.0.0.9:0").unwrap();
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let found: Vec<_> = table.lines().skip(1).map_while(parse_listener).collect();
        assert!(found.contains(&listener.local_addr().unwrap()), "{found:?}");
        let any = "0: 00000000000000000000000000000000:192B 00000000000000000000000000000000:0000 0A 0";
        assert_eq!(parse_listener(any), "[::1]:6443".parse().ok());
    }
}
