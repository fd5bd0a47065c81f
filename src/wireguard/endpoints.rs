//! Looks up the peers' DNS names ahead of a takeover, and follows their changes.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::lookup_host;
use tokio::time::{Instant, timeout};

use crate::config::wireguard::{Endpoint, Tunnel};

const LOOK_UP_EVERY: Duration = Duration::from_secs(30);
const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Endpoints {
    names: BTreeMap<Endpoint, Result<SocketAddr, String>>,
    refresh_at: Option<Instant>,
}

impl Endpoints {
    pub fn address_of(&self, endpoint: &Endpoint) -> Option<SocketAddr> {
        match endpoint {
            Endpoint::Address(address) => Some(*address),
            Endpoint::Name(..) => self.names.get(endpoint)?.clone().ok(),
        }
    }

    /// A name keeps its address for as long as it has that one among others, and while it cannot be looked up.
    pub async fn look_up(&mut self, tunnels: &[Tunnel]) {
        let is_due = self.refresh_at.is_none_or(|at| at <= Instant::now());
        let mut lookups = BTreeMap::new();
        for Tunnel { endpoint, .. } in tunnels {
            if let Endpoint::Name(..) = endpoint {
                lookups.insert(endpoint, look_up_one(endpoint.clone(), self.address_of(endpoint), is_due));
            }
        }
        self.names = join_all(lookups.into_values()).await.into_iter().collect();
        if is_due {
            self.refresh_at = Some(Instant::now() + LOOK_UP_EVERY);
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        let failed = self.names.iter().filter_map(|(name, address)| Some((name, address.as_ref().err()?)));
        failed.map(|(name, why)| format!("cannot look up the WireGuard endpoint {name}: {why}"))
    }
}

async fn look_up_one(name: Endpoint, known: Option<SocketAddr>, again: bool) -> (Endpoint, Result<SocketAddr, String>) {
    let address = match known.filter(|_| !again) {
        Some(known) => Ok(known),
        None => resolve(name.to_string(), known).await.or_else(|why| known.ok_or(why)),
    };
    (name, address)
}

async fn resolve(name: String, preferred: Option<SocketAddr>) -> Result<SocketAddr, String> {
    let found = timeout(DEADLINE, lookup_host(name)).await.map_err(|_| "no DNS server answers")?;
    let found = found.map_err(|error| error.to_string())?;
    found.min_by_key(|address| Some(*address) != preferred).ok_or_else(|| "it has no address".into())
}
