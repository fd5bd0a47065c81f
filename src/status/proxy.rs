//! The status of the local proxy and of a group's balancer.

use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::STUCK_AFTER;
use crate::proxy::{Counters, Health, Report, Server, Source, View, balancer, local};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LocalProxyStatus {
    pub address: String,
    pub listening: bool,
    /// Why it is not listening.
    pub error: Option<String>,
    #[serde(flatten)]
    pub relay: RelayStatus,
    pub cache_error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BalancerStatus {
    pub port: u16,
    /// New connections are spread whenever this node holds the VIP.
    pub active: bool,
    /// Why it cannot work.
    pub error: Option<String>,
    #[serde(flatten)]
    pub relay: RelayStatus,
}

/// The fields that the local proxy and a balancer have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RelayStatus {
    pub connections: usize,
    pub max_connections: usize,
    pub servers: Vec<ServerStatus>,
    /// Why the cluster's list of servers cannot be read.
    pub discovery_error: Option<String>,
    pub counters: Counters,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerStatus {
    pub address: String,
    pub local: bool,
    pub source: Source,
    pub health: Health,
    pub reason: String,
    pub connections: usize,
}

impl LocalProxyStatus {
    /// Returns `None` if the relay's thread is stuck.
    pub async fn of(proxy: &local::Handle) -> Option<Self> {
        let address = proxy.address.to_string();
        let Some(report) = timeout(STUCK_AFTER, proxy.relay.report()).await.ok()? else {
            return Some(Self { address, error: Some("it has stopped".into()), ..Self::default() });
        };
        let mut found = proxy.view.found.borrow().clone();
        // A worker has no API server of its own, which is not a fault.
        found.servers.retain(|server| server.source != Source::Loopback || server.health < Health::Unreachable);
        Some(Self {
            address,
            listening: report.error.is_none(),
            relay: RelayStatus::new(&report, &found.servers, &proxy.view),
            error: report.error,
            cache_error: found.cache_error,
        })
    }
}

impl BalancerStatus {
    pub async fn of(balancer: &balancer::Handle) -> Self {
        let port = balancer.port();
        let Ok(Some(report)) = timeout(STUCK_AFTER, balancer.relay.report()).await else {
            return Self { port, error: Some("cannot balance: the relay does not answer".into()), ..Self::default() };
        };
        let relay = RelayStatus::new(&report, &balancer.servers(), &balancer.view);
        Self { port, active: balancer.is_active(), error: balancer.error(), relay }
    }
}

impl RelayStatus {
    fn new(report: &Report, servers: &[Server], view: &View) -> Self {
        let status = |server: &Server| ServerStatus {
            address: server.address.to_string(),
            local: server.local,
            source: server.source,
            health: server.health,
            reason: server.why.clone(),
            connections: report.connections.iter().filter(|(to, _)| server.is_at(**to)).map(|(_, count)| count).sum(),
        };
        Self {
            connections: report.connections.values().sum(),
            max_connections: report.max_connections,
            servers: servers.iter().map(status).collect(),
            discovery_error: view.found.borrow().discovery_error.clone(),
            counters: report.counters,
        }
    }

    pub fn ready_servers(&self) -> usize {
        self.servers.iter().filter(|server| server.health == Health::Ready).count()
    }
}
