//! Where a pool's addresses may be announced: on which nodes, and on which link.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::{Cache, namespace};
use crate::config::{Form, Pool, Pools, quoted};
use crate::election::assign::{Eligible, NodeName};
use crate::services::service::{Role, Service};

#[derive(Default)]
pub struct Placement {
    /// The nodes of each pool that has a node selector, by its name.
    selected: BTreeMap<String, BTreeSet<NodeName>>,
    /// The names of this node's links.
    links: BTreeSet<String>,
    /// The subnets of those that have ARP and NDP. `None` until they have been read.
    pub subnets: Option<BTreeSet<IpNet>>,
    /// Those that any node has recorded.
    pub cluster_subnets: Vec<IpNet>,
}

impl Placement {
    /// `None` if the pool is for every node.
    pub fn nodes_of(&self, pool: &Pool) -> Option<&BTreeSet<NodeName>> {
        static NONE: BTreeSet<NodeName> = BTreeSet::new();
        pool.node_selector.as_ref().map(|_| self.selected.get(&pool.name).unwrap_or(&NONE))
    }
}

impl Cache {
    pub(super) fn select_all_nodes(&mut self) {
        self.placement.selected.clear();
        let names = Vec::from_iter(self.nodes.iter().map(|(name, _)| name).chain([&self.nodes.own_name]).cloned());
        names.iter().for_each(|name| self.select_node(name));
    }

    /// Matches a Node, which may have changed or gone, against each pool's selector.
    pub(super) fn select_node(&mut self, name: &str) {
        let node = self.nodes.get(name).or(self.nodes.own().filter(|_| *self.nodes.own_name == *name));
        for pool in &self.pools.list {
            let Some(selector) = &pool.node_selector else { continue };
            let selected = self.placement.selected.entry(pool.name.clone()).or_default();
            let matches = node.is_some_and(|node| selector.matches(&node.labels));
            let has_changed = if matches { selected.insert(name.into()) } else { selected.remove(name) };
            if has_changed {
                let users = pool.ranges.iter().flat_map(|range| self.users.range(range.bounds()));
                self.dirty_addresses.extend(users.map(|(address, _)| address));
            }
        }
    }

    /// Those of these nodes that the address's pool selects.
    pub(super) fn within_pool(&self, address: IpAddr, eligible: Eligible) -> Eligible {
        let Some(selected) = self.pools.containing(address).and_then(|pool| self.placement.nodes_of(pool)) else {
            return eligible;
        };
        Eligible::Only(match eligible {
            Eligible::AnyNode => selected.iter().cloned().collect(),
            Eligible::Only(nodes) => nodes.iter().filter(|node| selected.contains(*node)).cloned().collect(),
        })
    }

    /// Checks that no address in use loses a pool that says how or where it is announced. It would otherwise be announced
    /// as the settings say, which may end its traffic, or send its route to routers that must not have it.
    pub fn check_removals(&self, old: &Pools, new: &Pools) -> Result<(), String> {
        let has_own_rules = |pool: &&Pool| {
            let is_announced_as_usual = self.announcing_by(pool.announcing.as_ref()) == self.announcing_by(None);
            !is_announced_as_usual || pool.node_selector.is_some() || !pool.interfaces.is_empty()
        };
        for pool in old.list.iter().filter(has_own_rules) {
            let users = pool.ranges.iter().flat_map(|range| self.users.range(range.bounds()));
            for (&address, keys) in users.filter(|(address, _)| new.containing(**address).is_none()) {
                let mut served = keys.iter().filter(|key| self.services[*key].role == Role::Served);
                if let Some(key) = served.find(|key| self.holds(key, &self.services[*key], address)) {
                    return Err(format!(
                        "takes {address} out of the pool {}, which says how it is announced, while {key} has it. \
                         Keep it in a pool with `auto-assign: false` until that Service has another",
                        quoted(&pool.name)
                    ));
                }
            }
        }
        Ok(())
    }

    pub fn set_links(&mut self, links: BTreeSet<String>, subnets: BTreeSet<IpNet>) {
        let mut choices = self.pools.list.iter().flat_map(|pool| &pool.interfaces);
        if choices.any(|link| links.contains(link) != self.placement.links.contains(link)) {
            self.dirty_addresses.extend(self.users.keys());
        }
        (self.placement.links, self.placement.subnets) = (links, Some(subnets));
    }

    /// The link that a Service or its pool names for an address.
    pub(super) fn interface(&self, key: &str, service: &Service, address: IpAddr) -> Option<Arc<str>> {
        let of_pool = || match self.pools.containing(address)? {
            // kube-vip-cloud-provider leaves a Service that asks for its address as it is.
            Pool { form: Form::CloudProvider, .. } if !service.requested.is_empty() => None,
            pool => self.link_of_pool(key, pool),
        };
        service.interface.clone().or_else(|| of_pool().map(Arc::from))
    }

    pub(super) fn link_of_pool<'a>(&'a self, key: &str, pool: &'a Pool) -> Option<&'a str> {
        match pool {
            Pool { form: Form::CloudProvider, .. } => self.pools.cloud_provider.interface(namespace(key)),
            Pool { interfaces, .. } => interfaces
                .iter()
                .find(|link| self.placement.links.contains(*link))
                .or(interfaces.first())
                .map(|it| &**it),
        }
    }
}
