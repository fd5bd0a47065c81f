//! What `status` and the metrics show of the pools.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Cache, Mismatch};
use crate::base::list_some;
use crate::config::{Form, Pool};
use crate::services::PoolReport;
use crate::services::service::Role;

/// The most pools or Services that a message names.
const NAMED: usize = 3;

impl Cache {
    /// One for each range.
    pub(super) fn pool_reports(&self) -> Vec<PoolReport> {
        let ranges = self.pools.list.iter().flat_map(|pool| pool.ranges.iter().map(move |range| (pool, range)));
        let reports = ranges.map(|(pool, range)| PoolReport {
            name: (pool.form != Form::Plain).then(|| pool.name.clone()),
            range: range.to_string(),
            namespace: (!pool.namespaces.is_empty()).then(|| pool.namespaces.join(",")),
            size: range.size(),
            used: self.users.range(range.bounds()).count() as u64,
        });
        reports.collect()
    }

    pub fn pool_problems(&self) -> Vec<Mismatch> {
        let pools = |is_wrong: &dyn Fn(&Pool) -> bool| {
            Vec::from_iter(self.pools.list.iter().filter(|pool| is_wrong(pool)).map(|pool| pool.name.clone()))
        };
        let has_no_nodes = |pool: &Pool| self.placement.nodes_of(pool).is_some_and(|nodes| nodes.is_empty());
        let problems = [
            ("outside_pools", "Services keep addresses that are in no pool", self.outside_pools()),
            ("pool_without_nodes", "a pool's node-selector matches no Node", pools(&has_no_nodes)),
            ("pool_outside_subnets", "a pool lies in none of the nodes' subnets", pools(&|it| self.lacks_subnet(it))),
        ];
        let found = problems.into_iter().filter(|(_, _, names)| !names.is_empty());
        found
            .map(|(kind, what, names)| Mismatch { kind, message: format!("{what}: {}", list_some(&names, NAMED)) })
            .chain(self.needs.problems.iter().map(|why| Mismatch { kind: "bgp_peer", message: why.clone() }))
            .collect()
    }

    /// The Services whose pool has been removed, or has shrunk, each with its address.
    fn outside_pools(&self) -> Vec<String> {
        if !self.settings.allocates() || self.missing_pools.is_some() {
            return Vec::new();
        }
        let is_outside = |address: IpAddr| self.pools.containing(address).is_none() && !self.is_vip(address);
        let users = self.users.iter().filter(|(address, _)| is_outside(**address));
        let holders = users.filter_map(|(address, keys)| {
            let key = keys.iter().find(|key| {
                let service = &self.services[*key];
                let may_ask = service.asks_for(*address) && self.is_in_pools(key, service, *address);
                let is_leased = service.recorded_leases().iter().any(|it| it.lease.address == *address);
                service.role == Role::Served && service.assigned.contains(address) && !may_ask && !is_leased
            })?;
            Some(format!("{key} has {address}"))
        });
        holders.collect()
    }

    pub fn set_cluster_subnets(&mut self, subnets: Vec<IpNet>) {
        self.placement.cluster_subnets = subnets;
    }

    /// This node's subnets in which a range begins that is announced on a link.
    pub fn own_subnets_with_pools(&self) -> Vec<IpNet> {
        let on_link = || self.pools.list.iter().filter(|pool| self.announcing_by(pool.announcing.as_ref()).on_link);
        let has_pool = |subnet: &IpNet| on_link().flat_map(|pool| &pool.ranges).any(|it| subnet.contains(&it.first));
        self.placement.subnets.iter().flat_map(|subnets| subnets.iter().copied()).filter(has_pool).collect()
    }

    /// Whether a pool is announced on a link where no host would ask for it, and nothing shows that to be intended.
    fn lacks_subnet(&self, pool: &Pool) -> bool {
        let is_for_this_node = self.placement.nodes_of(pool).is_none_or(|nodes| nodes.contains(&self.nodes.own_name));
        let is_described = !pool.interfaces.is_empty() || self.settings.prefix_lengths != Default::default();
        let Some(subnets) = self.placement.subnets.as_ref().filter(|_| is_for_this_node && !is_described) else {
            return false;
        };
        let is_in_a_subnet = |address: IpAddr| {
            subnets.iter().chain(&self.placement.cluster_subnets).any(|subnet| subnet.contains(&address))
        };
        let mut firsts = pool.ranges.iter().map(|range| range.first);
        self.announcing_by(pool.announcing.as_ref()).on_link
            && firsts.any(|it| !is_in_a_subnet(it) && !self.is_near_a_node(it))
    }

    /// A Node does not show its prefix length, so the usual one is assumed.
    fn is_near_a_node(&self, address: IpAddr) -> bool {
        let subnet = IpNet::new_assert(address, if address.is_ipv4() { 24 } else { 64 });
        let others = self.nodes.iter().filter(|(name, _)| **name != self.nodes.own_name);
        others.flat_map(|(_, node)| &node.addresses).any(|other| subnet.contains(other))
    }
}
