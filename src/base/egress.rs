//! Which outgoing connections get a Service's address. `services` works that out, and `net` has the kernel do it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

/// IP protocols' numbers, each with a port. An empty list stands for all traffic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ports(pub BTreeSet<(u8, u16)>);

impl Ports {
    pub fn covers(&self, protocol: u8, port: u16) -> bool {
        self.0.is_empty() || self.0.contains(&(protocol, port))
    }
}

/// The destinations that a Service's pods reach from its address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub ports: Ports,
    /// An empty list allows all.
    pub allowed: Vec<IpNet>,
    pub denied: Vec<IpNet>,
}

impl Filter {
    pub fn covers(&self, protocol: u8, address: IpAddr, port: u16) -> bool {
        let is_allowed = self.allowed.is_empty() || is_in(&self.allowed, address);
        is_allowed && !is_in(&self.denied, address) && self.ports.covers(protocol, port)
    }
}

/// One Service's pods on this node. Their connections leave from `address` while the node holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Translation {
    pub address: IpAddr,
    /// They are of the address's family.
    pub pods: BTreeSet<IpAddr>,
    pub filter: Arc<Filter>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// The first that covers a connection counts.
    pub translations: Vec<Translation>,
    /// The pods, Services and Nodes. Traffic to them is never translated.
    pub cluster: Vec<IpNet>,
}

/// All that this node is to do for egress.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub rules: Rules,
    pub kube_vip: Option<KubeVipChains>,
    /// Why the rules may be incomplete.
    pub problem: Option<String>,
}

/// Where a kube-vip on this node may have left rules for the Services that vipd now serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeVipChains {
    /// The tables' name, without `_v4` or `_v6`.
    pub table: String,
    pub service_uids: BTreeSet<Arc<str>>,
}

/// The tracked connections that a node forgets when it takes an address, by their destination ports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flush {
    pub from_address: Ports,
    pub to_address: Ports,
}

pub fn is_in(networks: &[IpNet], address: IpAddr) -> bool {
    networks.iter().any(|network| network.contains(&address))
}
