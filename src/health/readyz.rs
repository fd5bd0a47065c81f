//! The local API server's `/readyz`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use hyper::StatusCode;

use super::{Verdict, judge_status};
use crate::config::KubeAccess;
use crate::election::Outcome;
use crate::http::dial::{DialError, excerpt};
use crate::kubernetes::{Api, ApiError, Credential, Credentials, Target};

pub struct Readyz {
    credentials: Credentials,
    anonymous: Arc<Credential>,
    /// The server that the settings name, or else where the local one was last found.
    target: Target,
    api: Option<Api>,
}

impl Readyz {
    pub fn new(access: &KubeAccess) -> Self {
        Self {
            credentials: Credentials::new(access),
            anonymous: Arc::new(Credential::anonymous()),
            target: Target::Address((Ipv4Addr::LOCALHOST, access.port).into()),
            api: None,
        }
    }

    /// Asks the server that `--api-server` names, in place of the local one.
    pub fn of_named_server(access: &KubeAccess) -> Self {
        let local = Self::new(access);
        let Some(url) = access.server.clone() else { return local };
        Self { target: Target::Configured { url, avoid: Vec::new() }, ..local }
    }

    pub async fn check(&mut self) -> Verdict {
        let credential = self.credentials.current().await.unwrap_or_else(|_| self.anonymous.clone());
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
            // The fault may lie with vipd's files. The server can still show that it is worse than unsure.
            Err(error @ (ApiError::Setup(_) | ApiError::Dial(DialError::Tls(_)))) => {
                match self.ask(self.anonymous.clone()).await.map(|(status, page)| judge_page(status, &page)) {
                    Ok(Verdict(Outcome::Passed | Outcome::Unauthorised, _)) => {
                        Verdict(Outcome::Unauthorised, error.to_string())
                    }
                    Ok(worse) => worse,
                    Err(error) => Verdict(Outcome::Down, error.to_string()),
                }
            }
            Err(error) => Verdict(Outcome::Down, error.to_string()),
        }
    }

    async fn ask(&mut self, credential: Arc<Credential>) -> Result<(StatusCode, String), ApiError> {
        let target = self.target.clone();
        let kept = self.api.take().filter(|api| api.target == target && Arc::ptr_eq(&api.credential, &credential));
        self.api.insert(kept.unwrap_or_else(|| Api::new(target, credential))).probe("/readyz").await
    }
}

/// A failing page has a line such as `[-]etcd failed: reason withheld` for each check that failed.
pub fn judge_page(status: StatusCode, page: &str) -> Verdict {
    let Verdict(outcome, answered) = judge_status(status);
    let failed: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
    if outcome == Outcome::Passed {
        Verdict(outcome, answered)
    } else if failed.contains(&"shutdown") || page.contains("is shutting down") {
        Verdict(Outcome::Down, "says that the server is shutting down".into())
    } else if failed.is_empty() {
        Verdict(outcome, answered)
    } else {
        Verdict(outcome, format!("{answered}: {} failed", excerpt(&failed.join(", "))))
    }
}

/// Finds a server that was given a `--bind-address`. The credential's own server comes last, as a balancer may be
/// listening there.
fn find_listener(port: u16, credential: &Credential) -> Option<SocketAddr> {
    let configured = credential.server.as_ref().and_then(|url| url.host()?.trim_matches(['[', ']']).parse().ok());
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|table| File::open(table).ok());
    // Listeners are listed first, so a busy node's many connections are never read.
    let listeners =
        tables.flat_map(|table| BufReader::new(table).lines().skip(1).map_while(|row| parse_listener(&row.ok()?)));
    listeners.filter(|listener| listener.port() == port).min_by_key(|listener| Some(listener.ip()) == configured)
}

/// Where to dial the socket in a row of `/proc/net/tcp`, if it is listening.
pub(super) fn parse_listener(row: &str) -> Option<SocketAddr> {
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
