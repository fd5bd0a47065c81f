//! Which Services may have the same address.
//!
//! Two may stay on one address if each asks for it, or if they have agreed to share. A Service joins an address only
//! with the consent of the one that had it first: by such an agreement, or by being in its namespace.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::{Cache, namespace};
use crate::base::Family;
use crate::config::Pool;
use crate::kubernetes::Key;
use crate::services::service::{Problem, Role, Service};

impl Cache {
    pub(super) fn holds(&self, key: &Key, service: &Service, address: IpAddr) -> bool {
        let will_have = service.role != Role::Served
            && service.requested.contains(&address)
            && self.is_in_pools(key, service, address);
        will_have || service.assigned.contains(&address) || self.granted(key).contains(&address)
    }

    pub(super) fn other_holders(&self, key: &Key, address: IpAddr) -> impl Iterator<Item = (&Key, &Service)> {
        let others = self.users_of(address).iter().filter(move |other| *other != key);
        others.map(|other| (other, &*self.services[other])).filter(move |(other, it)| self.holds(other, it, address))
    }

    /// They have the same sharing key, or the ConfigMap lets both their namespaces share.
    fn have_agreed(&self, one: &Key, other: &Key, address: IpAddr) -> bool {
        let [one_key, other_key] = [one, other].map(|key| &self.services[key].sharing_key);
        let is_allowed = |key: &Key| self.pools.cloud_provider.allows_sharing(namespace(key));
        one_key.is_some() && one_key == other_key || address.is_ipv4() && is_allowed(one) && is_allowed(other)
    }

    fn may_stay_together(&self, one: &Key, other: &Key, address: IpAddr) -> bool {
        [one, other].iter().all(|key| self.services[*key].asks_for(address)) || self.have_agreed(one, other, address)
    }

    /// Whether a Service that does not have an address yet may join those that do.
    pub(super) fn check_sharing(&self, key: &Key, service: &Service, address: IpAddr) -> Result<(), Problem> {
        if self.holds(key, service, address) {
            return Ok(());
        }
        let allocates = self.settings.allocates();
        let is_closed = |name: &Key, other: &Service| {
            other.role != Role::Served || allocates && !self.may_stay_together(key, name, address)
        };
        if let Some((name, _)) = self.other_holders(key, address).find(|(name, other)| is_closed(name, other)) {
            return Err(taken(address, name));
        }
        let needs_consent = |owner: &&Key| {
            let is_waived = !allocates && self.settings.shares_freely || self.is_vip(address);
            !is_waived && namespace(owner) != namespace(key) && !self.have_agreed(key, owner, address)
        };
        self.first_on(address).filter(needs_consent).map_or(Ok(()), |owner| Err(taken(address, owner)))
    }

    /// Without pools, whether a Service that joined another namespace's address by its key may stay. Any other sharing
    /// needed no key, or is the work of the controller that assigns the addresses.
    pub(super) fn check_still_welcome(&self, key: &Key, service: &Service, address: IpAddr) -> Result<(), Problem> {
        let needs_key = !self.settings.shares_freely && !self.is_vip(address);
        if !needs_key || service.sharing_key.is_none() || !service.requested.contains(&address) {
            return Ok(());
        }
        let objects = |owner: &&Key| namespace(owner) != namespace(key) && !self.may_stay_together(key, owner, address);
        self.first_on(address).filter(objects).map_or(Ok(()), |owner| Err(taken(address, owner)))
    }

    /// The Service that had an address first. Without pools nothing is granted beforehand, so a request counts too.
    fn first_on(&self, address: IpAddr) -> Option<&Key> {
        let counts = |key: &&Key| {
            let service = &self.services[*key];
            let is_pending = service.role == Role::Served && service.status_problem.is_none();
            self.holds(key, service, address) || is_pending && !self.settings.allocates()
        };
        let order = |key: &&Key| {
            let service = &self.services[*key];
            (!service.assigned.contains(&address), service.created, (*key).clone())
        };
        self.users_of(address).iter().filter(counts).min_by_key(order)
    }

    /// kube-proxy captures the ports of each address in a Service's status, so those must not be anybody else's.
    pub(super) fn check_conflicts(&self, key: &Key, service: &Service, address: IpAddr) -> Result<(), Problem> {
        self.check_owner(service, address)?;
        let has_it = self.holds(key, service, address);
        for (name, other) in self.other_holders(key, address) {
            let Some(port) = service.common_port(other) else { continue };
            let is_older = other.assigned.contains(&address) && (other.created, name) < (service.created, key);
            // If the other does not share the address at all, that is the better reason.
            let shares = !self.settings.allocates() || other.asks_for(address) || self.have_agreed(key, name, address);
            if shares && (!has_it || is_older) {
                let why = format!("{name} has {} port {} of {address}", port.protocol.name(), port.number);
                return Err(Problem::new("PortInUse", why));
            }
        }
        Ok(())
    }

    /// Whether a Service may keep an address that it has. It may not if one of two sharers has stopped asking or has
    /// changed its key, or if something other than vipd wrote the status. Of two that shared by key the older stays, so
    /// that it can withdraw its consent. Otherwise the one that asks for the address does, else the older.
    pub(super) fn check_keep(&self, key: &Key, service: &Service, address: IpAddr) -> Result<(), Problem> {
        self.check_conflicts(key, service, address)?;
        let outranks = |name: &Key, other: &Service| {
            let had_keys = service.sharing_key.is_some() || other.sharing_key.is_some();
            let rank =
                |key: &Key, it: &Service| (!had_keys && it.asks_for(address), Reverse((it.created, key.clone())));
            other.assigned.contains(&address) && rank(name, other) > rank(key, service)
        };
        let mut rivals =
            self.other_holders(key, address).filter(|(name, _)| !self.may_stay_together(key, name, address));
        rivals.find(|(name, other)| outranks(name, other)).map_or(Ok(()), |(name, _)| Err(taken(address, name)))
    }

    /// An address of the pool whose Services have all agreed to share with this one, and need the same nodes.
    pub(super) fn address_to_share(&self, key: &Key, service: &Service, pool: &Pool, family: Family) -> Option<IpAddr> {
        if service.sharing_key.is_none() && !self.pools.cloud_provider.allows_sharing(namespace(key)) {
            return None;
        }
        let needs_same_nodes = |name: &Key, other: &Service| match (service.local, other.local) {
            (true, true) => namespace(name) == namespace(key) && service.local_pods == other.local_pods,
            (own, others) => own == others,
        };
        let suits = |address: &IpAddr| {
            let mut holders = self.other_holders(key, *address).peekable();
            let is_welcome = |(name, other): (&Key, &Service)| {
                let has_agreed = other.role == Role::Served && self.have_agreed(key, name, *address);
                has_agreed && service.common_port(other).is_none() && needs_same_nodes(name, other)
            };
            holders.peek().is_some() && holders.all(is_welcome) && self.owners.get(*address).is_none()
        };
        pool.ranges_of(family).flat_map(|range| self.users.range(range.bounds())).map(|(it, _)| *it).find(suits)
    }
}

fn taken(address: IpAddr, by: &str) -> Problem {
    Problem::new("AddressInUse", format!("{address} belongs to {by}. To share it, give both the same vipd/sharing-key"))
}
