//! Decides which addresses a Service is to have.
//!
//! A Service keeps what it has, even if the pools have changed. Two share an address only if both ask for it.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::{Cache, Owner};
use crate::base::Family;
use crate::config::Pool;
use crate::kubernetes::Key;
use crate::services::service::{Problem, Role, Service};

const NO_POOL: &str = "NoPool";
const EXHAUSTED: &str = "PoolExhausted";

pub struct Decision {
    pub addresses: Vec<IpAddr>,
    pub problem: Option<Problem>,
}

impl Cache {
    pub(super) fn decide(&mut self, key: &Key, service: &Service) -> Decision {
        if service.spec_problem.is_some() || service.role != Role::Served {
            let mut addresses = service.assigned.clone();
            addresses
                .retain(|address| service.role != Role::Served || self.check_conflicts(key, service, *address).is_ok());
            return Decision { addresses, problem: service.spec_problem.clone() };
        }
        let Decision { addresses, problem } = match self.settings.pools.is_empty() {
            true => self.decide_without_pools(key, service),
            false => self.decide_from_pools(key, service),
        };
        let problem =
            problem.or_else(|| addresses.iter().find_map(|address| self.ignored_link(key, service, *address)));
        Decision { addresses, problem }
    }

    fn decide_without_pools(&self, key: &Key, service: &Service) -> Decision {
        let mut decision = Decision { addresses: Vec::new(), problem: None };
        for address in service.chosen() {
            let outcome =
                self.check_conflicts(key, service, address).and_then(|()| self.check_sharing(key, service, address));
            match outcome {
                Ok(()) => decision.addresses.push(address),
                Err(problem) => _ = decision.problem.get_or_insert(problem),
            }
        }
        decision
    }

    fn decide_from_pools(&mut self, key: &Key, service: &Service) -> Decision {
        let (mut addresses, mut problems) = (Vec::new(), Vec::new());
        if let Some(other) = service.requested.iter().find(|it| !service.families.contains(&Family::of(**it))) {
            let why = format!("{other} is of a family that is not in spec.ipFamilies");
            problems.push(Problem::new("BadRequest", why));
        }
        let may_choose = problems.is_empty();
        for &family in &service.families {
            let in_family = |address: &IpAddr| Family::of(*address) == family;
            let asked: Vec<IpAddr> = service.requested.iter().copied().filter(in_family).collect();
            for &address in &asked {
                match self.check_request(key, service, address) {
                    Ok(()) => addresses.push(address),
                    Err(problem) => problems.push(problem),
                }
            }
            if addresses.iter().any(in_family) {
                continue;
            }
            let held = service.assigned.iter().chain(self.granted(key)).copied();
            match held.filter(in_family).find(|address| self.check_keep(key, service, *address).is_ok()) {
                Some(kept) => addresses.push(kept),
                None if asked.is_empty() && may_choose => match self.choose(key, family) {
                    Ok(address) => addresses.push(address),
                    Err(problem) => problems.push(problem),
                },
                None => {}
            }
        }
        if problems.iter().any(|problem| &*problem.reason == EXHAUSTED) {
            self.waiting.insert(key.clone());
        }
        let has = |family: &Family| addresses.iter().any(|address| Family::of(*address) == *family);
        if service.needs_both_families && !service.families.iter().all(has) {
            addresses.retain(|address| service.assigned.contains(address));
        } else if !addresses.is_empty() {
            problems.retain(|problem| &*problem.reason != NO_POOL);
        }
        Decision { addresses, problem: problems.into_iter().next() }
    }

    fn holds(&self, key: &Key, service: &Service, address: IpAddr) -> bool {
        let will_have =
            service.role != Role::Served && service.requested.contains(&address) && self.is_in_pools(key, address);
        will_have || service.assigned.contains(&address) || self.granted(key).contains(&address)
    }

    fn other_holders(&self, key: &Key, address: IpAddr) -> impl Iterator<Item = (&Key, &Service)> {
        let others = self.users_of(address).iter().filter(move |other| *other != key);
        others.map(|other| (other, &*self.services[other])).filter(move |(other, it)| self.holds(other, it, address))
    }

    /// Whether a Service may have an address that it asks for.
    fn check_request(&self, key: &Key, service: &Service, address: IpAddr) -> Result<(), Problem> {
        if self.holds(key, service, address) {
            return self.check_keep(key, service, address);
        }
        self.check_conflicts(key, service, address)?;
        if self.owners.get(address) != Some(Owner::Group) && !self.is_in_pools(key, address) {
            return Err(Problem::new("BadRequest", format!("{address} is in no pool of this namespace")));
        }
        self.check_sharing(key, service, address)
    }

    /// Whether the Services that have an address can share it with this one, if it does not have it yet.
    fn check_sharing(&self, key: &Key, service: &Service, address: IpAddr) -> Result<(), Problem> {
        let is_closed =
            |other: &Service| other.role != Role::Served || !self.settings.pools.is_empty() && !other.asks_for(address);
        match self.other_holders(key, address).find(|(_, other)| is_closed(other)) {
            Some((name, _)) if !self.holds(key, service, address) => Err(taken(address, name)),
            _ => Ok(()),
        }
    }

    /// kube-proxy captures the ports of each address in a Service's status, so those must not be anybody else's.
    fn check_conflicts(&self, key: &Key, service: &Service, address: IpAddr) -> Result<(), Problem> {
        self.check_owner(key, service, address)?;
        let has_it = self.holds(key, service, address);
        for (name, other) in self.other_holders(key, address) {
            let is_older = other.assigned.contains(&address) && (other.created, name) < (service.created, key);
            // With pools, a Service that does not ask for the address does not share it, which is the better reason.
            let shares = self.settings.pools.is_empty() || other.asks_for(address);
            if let Some(port) = service.common_port(other).filter(|_| shares && (!has_it || is_older)) {
                let why = format!("{name} has {} port {} of {address}", port.protocol.name(), port.number);
                return Err(Problem::new("PortInUse", why));
            }
        }
        Ok(())
    }

    /// The first Service on an address chooses its link.
    fn ignored_link(&self, key: &Key, service: &Service, address: IpAddr) -> Option<Problem> {
        let link = service.interface.as_deref()?;
        let (name, first) = *self.sharers(address).first().filter(|(name, _)| *name != key)?;
        let why =
            format!("kube-vip.io/serviceInterface is ignored, as {name} had {address} first and chooses its link");
        let chosen = first.interface.as_deref().or(self.settings.interface.as_deref());
        (chosen != Some(link)).then(|| Problem::new("LinkIgnored", why))
    }

    /// Whether a Service may keep an address that it has. It may not if one of two sharers has stopped asking, or
    /// if something other than vipd wrote the status. The one that asks for it stays, else the older.
    fn check_keep(&self, key: &Key, service: &Service, address: IpAddr) -> Result<(), Problem> {
        self.check_conflicts(key, service, address)?;
        let asks = service.asks_for(address);
        let rank = |key, it: &Service| (it.asks_for(address), Reverse((it.created, key)));
        let mut rivals = self.other_holders(key, address).filter(|(_, other)| !(asks && other.asks_for(address)));
        let outranks =
            |name, other: &Service| other.assigned.contains(&address) && rank(name, other) > rank(key, service);
        rivals.find(|(name, other)| outranks(*name, other)).map_or(Ok(()), |(name, _)| Err(taken(address, name)))
    }

    /// A namespace that has pools of its own uses no others.
    fn pools_of(&self, key: &Key) -> impl Iterator<Item = (usize, &Pool)> {
        let pools = &self.settings.pools;
        let namespace = key.split_once('/').map(|(namespace, _)| namespace);
        let owner = namespace.filter(|_| pools.iter().any(|pool| pool.namespace.as_deref() == namespace));
        pools.iter().enumerate().filter(move |(_, pool)| pool.namespace.as_deref() == owner)
    }

    pub(super) fn is_in_pools(&self, key: &Key, address: IpAddr) -> bool {
        self.pools_of(key).any(|(_, pool)| pool.contains(address))
    }

    /// A request that could never be granted does not count, or any namespace could drain another's pool.
    fn is_in_use(&self, address: IpAddr) -> bool {
        self.users_of(address)
            .iter()
            .any(|key| self.holds(key, &self.services[key], address) || self.is_in_pools(key, address))
    }

    fn choose(&mut self, key: &Key, family: Family) -> Result<IpAddr, Problem> {
        let pools = self.pools_of(key).filter(|(_, pool)| Family::of(pool.first) == family);
        let indices: Vec<usize> = pools.map(|(index, _)| index).collect();
        for &index in &indices {
            if self.full.contains(&index) {
                continue;
            }
            let is_free = |address: &IpAddr| !self.is_in_use(*address) && self.owners.get(*address).is_none();
            if let Some(address) = self.settings.pools[index].addresses(self.cursors.get(&index).copied()).find(is_free)
            {
                return Ok(address);
            }
            self.full.insert(index);
        }
        Err(match indices.first().map(|index| &self.settings.pools[*index]) {
            None => Problem::new(NO_POOL, format!("this namespace has no {family} pool")),
            Some(only) if indices.len() == 1 => Problem::new(EXHAUSTED, format!("the pool {only} is exhausted")),
            Some(_) => Problem::new(EXHAUSTED, format!("every {family} pool of this namespace is exhausted")),
        })
    }

    /// The next search of its pools starts after this address.
    pub(super) fn advance_past(&mut self, address: IpAddr) {
        let pools = self.settings.pools.iter().enumerate().filter(|(_, pool)| pool.contains(address));
        self.cursors.extend(pools.map(|(index, _)| (index, address)));
    }
}

fn taken(address: IpAddr, by: &str) -> Problem {
    Problem::new(
        "AddressInUse",
        format!("{address} belongs to {by}. Services share an address only if each asks for it"),
    )
}
