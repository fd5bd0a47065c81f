//! Decides which addresses a Service is to have.
//!
//! A Service keeps what it has, even if the pools have changed, until it asks for another address or another pool.

use std::net::IpAddr;

use super::pools::{EXHAUSTED, NO_POOL};
use super::{Cache, Owner};
use crate::base::Family;
use crate::kubernetes::Key;
use crate::services::dynamic::Request;
use crate::services::published::Verdict;
use crate::services::service::{CLEANUP_FINALIZER, Cleanup, Problem, Role, Service};

/// A host that answers for every address must not send a Service through its whole pool.
const MAX_REPLACEMENTS: u32 = 8;

pub struct Decision {
    pub addresses: Vec<IpAddr>,
    pub problem: Option<Problem>,
}

impl Cache {
    pub(super) fn decide(&mut self, key: &Key, service: &Service) -> Decision {
        let service = &Service { assigned: service.assigned_in_force(), ..service.clone() };
        if let Some(cleanup) = service.cleanup {
            let why = format!(
                "it was deleted, and keeps its address until the finalizer {CLEANUP_FINALIZER} is removed. \
                 If the controller that added it is gone, remove it with kubectl edit"
            );
            let problem = (cleanup == Cleanup::Unknown).then(|| Problem::new("Deleting", why));
            return Decision { addresses: service.assigned.clone(), problem };
        }
        if service.spec_problem.is_some() || service.role != Role::Served {
            let mut addresses = service.assigned.clone();
            addresses
                .retain(|address| service.role != Role::Served || self.check_conflicts(key, service, *address).is_ok());
            return Decision { addresses, problem: service.spec_problem.clone() };
        }
        let Decision { addresses, problem } = match self.settings.allocates() {
            true => self.decide_from_pools(key, service),
            false => self.decide_without_pools(key, service),
        };
        let problem = service.dynamic.as_ref().and_then(|dynamic| dynamic.found.problem.clone()).or(problem);
        let problem =
            problem.or_else(|| addresses.iter().find_map(|address| self.ignored_link(key, service, *address)));
        let problem = problem.or_else(|| self.egress_problem(key, service, &addresses));
        Decision { addresses, problem }
    }

    fn decide_without_pools(&self, key: &Key, service: &Service) -> Decision {
        let mut decision = Decision { addresses: Vec::new(), problem: None };
        for address in service.chosen() {
            let outcome = self
                .check_conflicts(key, service, address)
                .and_then(|()| self.check_sharing(key, service, address))
                .and_then(|()| self.check_still_welcome(key, service, address));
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
            let is_from_elsewhere = |it: &Request| it.leases(family) || !it.names.is_empty() && asked.is_empty();
            if addresses.iter().any(in_family) || service.dynamic_request().is_some_and(is_from_elsewhere) {
                continue;
            }
            let may_choose = may_choose && asked.is_empty();
            let Decision { addresses: found, problem } = self.keep_or_choose(key, service, family, may_choose);
            addresses.extend(found);
            problems.extend(problem);
        }
        if problems.iter().any(|problem| &*problem.reason == EXHAUSTED) {
            self.waiting.insert(key.clone());
        }
        let has = |family: &Family| addresses.iter().any(|address| Family::of(*address) == *family);
        if service.needs_both_families && !service.families.iter().all(has) {
            addresses.retain(|address| service.assigned.contains(address));
        } else if addresses.iter().any(|address| self.suits(service, *address)) {
            problems.retain(|problem| &*problem.reason != NO_POOL);
        }
        Decision { addresses, problem: problems.into_iter().next() }
    }

    /// The one address of a family for a Service that has none there by request. It leaves one only for a better.
    fn keep_or_choose(&mut self, key: &Key, service: &Service, family: Family, may_choose: bool) -> Decision {
        let held = service.assigned.iter().chain(self.granted(key)).copied();
        let mut held = Vec::from_iter(held.filter(|address| Family::of(*address) == family));
        held.retain(|address| self.check_keep(key, service, *address).is_ok());
        let is_good = |address: &&IpAddr| self.suits(service, **address) && !self.is_foreign_hosts(service, **address);
        let (good, fallback) = (held.iter().find(is_good).copied(), held.first().copied());
        if good.is_some() || !may_choose {
            return Decision { addresses: Vec::from_iter(good.or(fallback)), problem: None };
        }
        match self.choose(key, service, family) {
            Ok(address) => Decision { addresses: vec![address], problem: None },
            // The Service goes on showing the host that answers for its address.
            Err(_) if fallback.is_some_and(|address| self.is_foreign_hosts(service, address)) => {
                self.waiting.insert(key.clone());
                Decision { addresses: Vec::from_iter(fallback), problem: None }
            }
            Err(problem) => Decision { addresses: Vec::from_iter(fallback), problem: Some(problem) },
        }
    }

    /// Whether a Service has no reason to leave an address that it did not ask for.
    pub(super) fn suits(&self, service: &Service, address: IpAddr) -> bool {
        let is_in = |name: &str| self.pools.list.iter().any(|pool| pool.name == name && pool.contains(address));
        self.missing_pools.is_some() || service.pool.as_deref().is_none_or(is_in)
    }

    /// Whether another host turned out to have an address that this node has just chosen. A host that answers for any
    /// other address may be the load balancer that vipd is replacing, and must not cost a Service its address.
    fn is_foreign_hosts(&self, service: &Service, address: IpAddr) -> bool {
        self.untried.get(&address).is_some_and(|earlier| *earlier < MAX_REPLACEMENTS)
            && service.published.verdict.as_ref().and_then(Verdict::foreign_hosts_address) == Some(address)
    }

    /// Whether a Service may have an address that it asks for.
    fn check_request(&self, key: &Key, service: &Service, address: IpAddr) -> Result<(), Problem> {
        if self.holds(key, service, address) {
            return self.check_keep(key, service, address);
        }
        self.check_conflicts(key, service, address)?;
        let mut bindings = service.dynamic.iter().flat_map(|dynamic| &dynamic.found.bindings);
        let is_leased = bindings.any(|binding| binding.lease.address == address && !binding.has_ended);
        if !is_leased && self.owners.get(address) != Some(Owner::Group) && !self.is_in_pools(key, service, address) {
            self.pools_for(key, service)?;
            let why = match &service.pool {
                Some(name) => format!("{address} is not in the pool {name}, which it asks for"),
                None => format!("{address} is in no pool that this Service may use"),
            };
            return Err(Problem::new("BadRequest", why));
        }
        self.check_sharing(key, service, address)
    }

    /// The first Service on an address chooses its link.
    fn ignored_link(&self, key: &Key, service: &Service, address: IpAddr) -> Option<Problem> {
        let link = service.interface.as_deref()?;
        let (name, first) = *self.sharers(address).first().filter(|(name, _)| *name != key)?;
        let setting = if service.vlan.is_some() { "its VLAN" } else { "kube-vip.io/serviceInterface" };
        let why = format!("{setting} is ignored, as {name} had {address} first and chooses its link");
        let chosen = first.interface.as_deref().or(self.settings.interface.as_deref());
        (chosen != Some(link)).then(|| Problem::new("LinkIgnored", why))
    }
}
