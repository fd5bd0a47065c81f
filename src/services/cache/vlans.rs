//! Which VLAN links this node needs.

use std::collections::BTreeSet;

use super::Cache;
use crate::config::{Pool, Vlan};
use crate::kubernetes::Key;
use crate::services::service::Role;

impl Cache {
    /// Each link with a Service that needs it. The pools' come first and then the oldest Services', as links are limited.
    pub fn needed_vlans(&self) -> Vec<(Vlan, Key)> {
        let of_pool = |pool: &Pool| {
            let is_for_this_node = self.placement.nodes_of(pool).is_none_or(|it| it.contains(&self.nodes.own_name));
            let vlan = pool.vlan.clone().filter(|_| is_for_this_node)?;
            let mut users =
                pool.ranges.iter().flat_map(|range| self.users.range(range.bounds())).flat_map(|(_, it)| it);
            let (name, is_served) = (vlan.to_string(), |key: &&Key| self.services[*key].role == Role::Served);
            // A leased address is in none of the pool's ranges, and the link must be there before the lease.
            let is_on_link = |key: &&Key| self.services[*key].interface.as_deref() == Some(name.as_str());
            let user = users.find(is_served).or_else(|| self.dhcp.keys().filter(is_served).filter(is_on_link).min());
            Some((vlan, user?.clone()))
        };
        let mut named = Vec::from_iter(&self.vlan_users);
        named.sort_by_key(|key| self.services[*key].created);
        let named = named.into_iter().filter_map(|key| Some((*self.services[key].vlan.clone()?, key.clone())));
        let mut seen = BTreeSet::new();
        self.pools.list.iter().filter_map(of_pool).chain(named).filter(|(vlan, _)| seen.insert(vlan.clone())).collect()
    }
}
