//! The addresses that belong to something other than a Service, and what a Service may do with each.
//!
//! Every node applies these rules before it announces an address, so they hold even while no leader can write.

use std::collections::HashMap;
use std::net::IpAddr;

use super::Cache;
use crate::config::{Announcer, Services};
use crate::kubernetes::Key;
use crate::services::service::{Port, Problem, Protocol, Service};

const IPVS_MODE: &str = "IpvsMode";

/// What a reserved address belongs to. If it has several owners, the first in this order counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// A group in the settings or in this cluster, or `--services-reserved`. A Service may ask to share its VIP.
    Group,
    /// A Node, for which it is the first IPv4 InternalIP.
    Node,
    Gateway,
    BgpPeer,
    ApiServer,
    /// It is the broadcast address of one of this node's subnets.
    Subnet,
    /// A group that was only heard on a link, and so may have nothing to do with this cluster.
    GroupOnLink,
    /// Any other address that a node has. A kubelet may list one that its node only holds for a Service.
    NodeAlias,
    /// The server in the kubeconfig, which a Service may itself provide.
    ApiUrl,
}

/// Where a list of addresses was learnt.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Settings,
    ConfigMap,
    Kubeconfig,
    ThisNode,
    Node(Key),
    Lease(Key),
    Endpoints(Key),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owned {
    pub address: IpAddr,
    pub owner: Owner,
}

impl Owner {
    pub fn of(self, addresses: impl IntoIterator<Item = IpAddr>) -> impl Iterator<Item = Owned> {
        addresses.into_iter().map(move |address| Owned { address, owner: self })
    }

    pub fn is_group(self) -> bool {
        matches!(self, Self::Group | Self::GroupOnLink)
    }

    pub(super) fn description(self) -> &'static str {
        match self {
            Self::Group => "a group's VIP, which a Service shares only if it asks for it",
            Self::Node | Self::NodeAlias => "a Node's own address",
            Self::Gateway => "a node's gateway",
            Self::BgpPeer => "a BGP peer's address",
            Self::ApiServer | Self::ApiUrl => "an API server's address",
            Self::Subnet => "the broadcast address of a node's subnet",
            Self::GroupOnLink => {
                "the VIP of another vipd on the link. If this cluster's nodes hold it, name it in --services-reserved"
            }
        }
    }
}

#[derive(Default)]
pub struct Owners {
    by_source: HashMap<Source, Vec<Owned>>,
    by_address: HashMap<IpAddr, Vec<Owner>>,
}

impl Owners {
    pub fn new(settings: &Services) -> Self {
        let peers = match &settings.announcer {
            Some(Announcer::Bgp(bgp, _)) => &bgp.peers[..],
            _ => &[],
        };
        let peers = Owner::BgpPeer.of(peers.iter().filter_map(|peer| peer.address));
        let mut owners = Self::default();
        owners.set(Source::Settings, Owner::Group.of(settings.reserved.clone()).chain(peers).collect());
        owners
    }

    pub fn get(&self, address: IpAddr) -> Option<Owner> {
        self.by_address.get(&address)?.iter().copied().min()
    }

    /// Replaces what was learnt from one source. Returns the addresses whose owner has changed.
    fn set(&mut self, source: Source, new: Vec<Owned>) -> Vec<IpAddr> {
        let old = self.by_source.remove(&source).unwrap_or_default();
        let before: HashMap<_, _> = old.iter().chain(&new).map(|it| (it.address, self.get(it.address))).collect();
        for Owned { address, owner } in old {
            let mut owners = self.by_address.remove(&address).unwrap_or_default();
            if let Some(index) = owners.iter().position(|other| *other == owner) {
                owners.swap_remove(index);
            }
            self.by_address.extend((!owners.is_empty()).then_some((address, owners)));
        }
        for Owned { address, owner } in &new {
            self.by_address.entry(*address).or_default().push(*owner);
        }
        self.by_source.extend((!new.is_empty()).then_some((source, new)));
        before.into_iter().filter(|(address, owner)| self.get(*address) != *owner).map(|(address, _)| address).collect()
    }
}

impl Cache {
    pub fn set_owned(&mut self, source: Source, owned: Vec<Owned>) {
        for address in self.owners.set(source, owned) {
            for key in self.users_of(address).to_vec() {
                self.dirty_addresses.extend(self.addresses_of(&key));
                self.reconsider(&key);
            }
            if self.owners.get(address).is_none() {
                self.on_freed(address);
            }
        }
    }

    /// Whether kube-proxy runs in IPVS mode on this node.
    pub fn set_ipvs_mode(&mut self, ipvs_mode: bool) {
        if std::mem::replace(&mut self.ipvs_mode, ipvs_mode) != ipvs_mode {
            Vec::from_iter(self.services.keys().cloned()).iter().for_each(|key| self.reconsider(key));
        }
    }

    /// Whether the Service may have this address in its status. kube-proxy captures traffic to whatever is there.
    pub(super) fn check_owner(&self, service: &Service, address: IpAddr) -> Result<(), Problem> {
        // Nodes have different gateways, so if each of them writes, none may undo another's refusal.
        let is_refused = |problem: &&Problem| problem.message.starts_with(&format!("{address} is "));
        if let Some(refusal) = service.status_problem.as_ref().filter(|_| self.every_node_leads).filter(is_refused) {
            return Err(refusal.clone());
        }
        let Some(owner) = self.owner_against(service, address) else {
            let is_vip = self.owners.get(address).is_some_and(Owner::is_group);
            return if is_vip { self.check_vip(service, address) } else { self.check_node_list(service, address) };
        };
        Err(Problem::new("AddressInUse", format!("{address} is {}", owner.description())))
    }

    /// The owner of the address, unless that allows the Service to use it.
    fn owner_against(&self, service: &Service, address: IpAddr) -> Option<Owner> {
        self.owners.get(address).filter(|owner| {
            let (asks, has_it) = (service.asks_for(address), service.assigned.contains(&address));
            let may_be_from_a_pool = || self.missing_pools.is_some() || self.pools.containing(address).is_some();
            let allows = match owner {
                Owner::Group => asks,
                Owner::GroupOnLink => asks && has_it,
                // A status without ports was written by another controller, such as k3s's ServiceLB.
                Owner::NodeAlias if !service.status_has_ports => false,
                Owner::NodeAlias | Owner::ApiUrl => has_it && (asks || may_be_from_a_pool()),
                Owner::Node | Owner::Gateway | Owner::BgpPeer | Owner::ApiServer | Owner::Subnet => false,
            };
            !allows
        })
    }

    fn check_vip(&self, service: &Service, vip: IpAddr) -> Result<(), Problem> {
        let api = Port { protocol: Protocol::Tcp, number: self.settings.access.port };
        if service.ports.contains(&api) {
            return Err(Problem::new("PortInUse", format!("the API servers have TCP port {} of {vip}", api.number)));
        }
        // A leader whose own kube-proxy has not started yet must not undo the refusal: a node that has lost the API
        // could never learn that the address was withdrawn again.
        if self.ipvs_mode || service.has_problem(IPVS_MODE) {
            let why = format!(
                "{vip} is a VIP. In IPVS mode kube-proxy would put it on every node, and they could no longer reach \
                 its holder. Ask for another address"
            );
            return Err(Problem::new(IPVS_MODE, why));
        }
        Ok(())
    }

    /// k3s's ServiceLB fills a status with Nodes' addresses. If one is known to be a Node's then the others are too,
    /// even those whose Node has been deleted or cannot be read.
    fn check_node_list(&self, service: &Service, address: IpAddr) -> Result<(), Problem> {
        let is_a_nodes =
            |other: &IpAddr| matches!(self.owner_against(service, *other), Some(Owner::Node | Owner::NodeAlias));
        let is_from_status = !service.status_has_ports && service.assigned.contains(&address);
        if is_from_status && !service.asks_for(address) && service.assigned.iter().any(is_a_nodes) {
            return Err(Problem::new("AddressInUse", format!("{address} is in a list of the Nodes' own addresses")));
        }
        Ok(())
    }
}
