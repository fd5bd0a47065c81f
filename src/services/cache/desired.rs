//! The desired state: which addresses are to be announced, on which nodes, and why the others are not.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::egress::egress_users;
use super::jobs::OTHER_CONTROLLER;
use super::{Cache, Owner, namespace};
use crate::base::Family;
use crate::election::assign::{Eligible, NodeName};
use crate::kubernetes::Key;
use crate::services::published::Reason;
use crate::services::service::{Problem, Role, Service};
use crate::services::slice::Endpoint;
use crate::services::{DesiredState, Fitness, Report, ServiceReport, Update};

impl Cache {
    /// What has changed since the last call.
    pub fn updates(&mut self) -> Vec<Update> {
        let mut updates = Vec::new();
        let fitness = self.nodes.take_fitness().map(Update::Fitness);
        for address in std::mem::take(&mut self.dirty_addresses) {
            self.review_publications_at(address);
            let want = self.review_forwarding(address, self.want(address));
            self.count_on_link(address, want.as_ref());
            self.review_egress(address, want.as_ref().is_some_and(|want| want.has_egress));
            match want {
                Some(want) if self.wanted.get(&address).is_some_and(|sent| sent.as_ref() == Some(&want)) => {}
                Some(want) => {
                    self.wanted.insert(address, Some(want.clone()));
                    updates.push(Update::Wanted(address, want));
                }
                None => {
                    self.observations.forget(address);
                    let update = if self.has_lapsed(address) { Update::Expired } else { Update::Unwanted };
                    updates.extend(self.wanted.remove(&address).map(|_| update(address)));
                }
            }
        }
        // A last resort first learns which addresses it is to keep, so that their routes stay up.
        let is_last_resort = fitness == Some(Update::Fitness(Fitness::LastResort));
        let place = if is_last_resort { updates.len() } else { 0 };
        updates.splice(place..place, fitness);
        updates
    }

    /// A request counts only once the leader has granted it, if there are pools or no link to ask who has the address.
    fn candidates(&self, service: &Service) -> Vec<IpAddr> {
        let needs_approval = self.settings.announcer.is_some() && self.settings.writes_status;
        let is_refused =
            service.status_problem.is_some() && !service.has_problem(OTHER_CONTROLLER) && self.settings.writes_status;
        match service.role {
            Role::Served if service.dynamic.is_some() && self.settings.writes_status => service.assigned_in_force(),
            Role::Served if !self.settings.allocates() && !needs_approval && !is_refused => service.chosen(),
            Role::Served => service.assigned.clone(),
            Role::Unsupported | Role::Foreign | Role::Former => Vec::new(),
        }
    }

    /// The addresses at which a Service is served.
    fn addresses(&self, service: &Service) -> Vec<IpAddr> {
        let mut addresses = self.candidates(service);
        addresses.retain(|address| self.check_owner(service, *address).is_ok());
        addresses
    }

    /// The Services that are served at an address, in the order in which they came to it.
    pub fn sharers(&self, address: IpAddr) -> Vec<(&Key, &Service)> {
        let users = self.users_of(address).iter().map(|key| (key, &*self.services[key]));
        let mut sharers: Vec<_> = users.filter(|(_, it)| self.addresses(it).contains(&address)).collect();
        sharers.sort_by_key(|(key, service)| (!service.assigned.contains(&address), service.created, *key));
        sharers
    }

    pub(super) fn is_vip(&self, address: IpAddr) -> bool {
        self.owners.get(address).is_some_and(Owner::is_group)
    }

    /// The first Service on an address decides how it is held, so that a later one cannot disturb it.
    fn want(&self, address: IpAddr) -> Option<DesiredState> {
        let sharers = self.sharers(address);
        let (key, first) = sharers.first()?;
        if self.is_vip(address) || self.kube_vip_leases.blocks(first) || self.missing_tunnels.why(address).is_some() {
            return None;
        }
        let ports = || BTreeSet::from_iter(sharers.iter().flat_map(|(_, service)| service.ports.iter().copied()));
        let mut eligible = self.within_pool(address, self.eligible_for_all(&sharers, address));
        let has_egress = !egress_users(&sharers, address).is_empty();
        if has_egress {
            eligible = self.one_node_if_routed(address, first, eligible);
        }
        let each = sharers.iter().map(|(key, service)| self.eligible(key, service, address));
        let suits_all = each.filter(|nodes| *nodes != Eligible::Only(Vec::new())).fold(eligible.clone(), narrow);
        let preferred = match &suits_all {
            Eligible::Only(nodes) if suits_all != eligible => nodes.clone(),
            _ => Vec::new(),
        };
        Some(DesiredState {
            lacks_fit_node: self.nodes.must_route(address, &eligible, &first.published),
            eligible,
            preferred,
            has_egress,
            flush: first.egress.as_ref().and_then(|request| request.flush.clone()),
            announcing: self.pools.containing(address).and_then(|pool| pool.announcing.clone()),
            interface: self.interface(key, first, address),
            ports: first.filtered.then(|| ports().into_iter().collect()),
        })
    }

    /// The first Service that can be served at all decides. Only those in its namespace may narrow the choice, as the
    /// nodes that they leave may be unable to hold the address.
    fn eligible_for_all(&self, sharers: &[(&Key, &Service)], address: IpAddr) -> Eligible {
        let nowhere = Eligible::Only(Vec::new());
        let each = sharers.iter().map(|(key, service)| (namespace(key), self.eligible(key, service, address)));
        let mut servable = each.filter(|(_, eligible)| *eligible != nowhere);
        let Some((home, first)) = servable.next() else { return Eligible::Only(Vec::new()) };
        servable.filter(|(namespace, _)| *namespace == home).map(|(_, eligible)| eligible).fold(first, narrow)
    }

    pub(super) fn endpoints(&self, key: &Key) -> impl Iterator<Item = &Endpoint> {
        self.slices_of.get(key).into_iter().flatten().flat_map(|slice| &self.slices[slice].endpoints)
    }

    /// A node whose endpoints are all terminating is eligible only while no node has a ready one, so a rollout
    /// moves the address before the old pod is gone.
    pub(super) fn eligible(&self, key: &Key, service: &Service, address: IpAddr) -> Eligible {
        let family = Some(Family::of(address)).filter(|family| service.families.contains(family));
        let endpoints = || self.endpoints(key).filter(|it| family.zip(it.family).is_none_or(|(a, b)| a == b));
        let nodes = |terminating| -> BTreeSet<NodeName> {
            endpoints().filter(|it| it.terminating == terminating).filter_map(|it| it.node.clone()).collect()
        };
        let has_endpoints = || match self.settings.counts_unready_endpoints {
            true => self.slices_of.contains_key(key),
            false => endpoints().next().is_some(),
        };
        match service.local {
            _ if self.endpoints_forbidden => Eligible::AnyNode,
            true => {
                let unready = self.unready_nodes(key).filter(|_| service.wants_egress_from(address)).cloned().collect();
                let best = [nodes(false), nodes(true), unready].into_iter().find(|nodes| !nodes.is_empty());
                Eligible::Only(best.into_iter().flatten().collect())
            }
            false if service.needs_endpoints && !has_endpoints() => Eligible::Only(Vec::new()),
            false => Eligible::AnyNode,
        }
    }

    fn note(&self, key: &Key, service: &Service) -> Option<&'static str> {
        let addresses = self.addresses(service);
        let note = |address: &IpAddr| {
            let wanted = self.wanted.get(address).and_then(Option::as_ref).map(|want| &want.eligible);
            match (self.eligible(key, service, *address), wanted) {
                _ if self.is_vip(*address) => Some("its address is a VIP, and goes where that does"),
                _ if self.kube_vip_leases.blocks(service) => Some("its Lease is kube-vip's"),
                (Eligible::Only(own), _) if own.is_empty() => Some("it has no serving endpoint"),
                (Eligible::Only(own), Some(Eligible::Only(nodes))) if !nodes.iter().any(|it| own.contains(it)) => {
                    Some("its endpoints are on other nodes than those of an older Service with its address")
                }
                (Eligible::Only(_), Some(Eligible::AnyNode)) => {
                    Some("its address may be on a node without its endpoints, as another namespace had it first")
                }
                _ => None,
            }
        };
        if self.candidates(service) != addresses && service.status_problem.is_none() {
            return Some("its address belongs to something else");
        }
        let unassigned = service.asks_for_nothing() && service.role == Role::Served && !self.settings.allocates();
        addresses.iter().find_map(note).or(unassigned.then_some("it asks for no address, and vipd has no pool"))
    }

    /// What is wrong with a Service's request, or else why it gets no traffic.
    fn problem(&self, key: &Key, service: &Service) -> Option<Problem> {
        let verdict = || match self.settings.writes_status {
            true => service.published.verdict.clone(),
            false => self.assess(key, service).published.verdict,
        };
        let fault = || verdict().filter(|it| it.is_fault()).map(|it| Problem::new(it.reason.name(), it.message));
        let of_names = || service.dynamic.as_ref().filter(|_| !self.settings.writes_status)?.found.problem.clone();
        service.spec_problem.clone().or_else(of_names).or_else(|| service.status_problem.clone()).or_else(fault)
    }

    pub fn report(&self, lists_services: bool) -> Report {
        let own = || self.services.iter().filter(|(_, it)| matches!(it.role, Role::Served | Role::Unsupported));
        let listed = own().filter(|_| lists_services).map(|(key, service)| ServiceReport {
            name: key.to_string(),
            addresses: self.addresses(service),
            problem: self.problem(key, service).map(|problem| problem.message.into()),
            note: self.note(key, service).map(str::to_owned),
        });
        let mut services: Vec<ServiceReport> = listed.collect();
        services.sort_by(|a, b| a.name.cmp(&b.name));
        // The zeros give the metric its samples while all is well.
        let mut unserved = BTreeMap::from_iter(Reason::faults().map(|reason| (reason.name().to_owned(), 0)));
        for problem in own().filter_map(|(key, service)| self.problem(key, service)) {
            *unserved.entry(problem.reason.into()).or_default() += 1;
        }
        Report {
            count: own().count(),
            unserved,
            unfit: self.nodes.own_unfitness().map(|why| format!("the Node {} {why}", self.nodes.own_name)),
            pools: self.pool_reports(),
            services,
            ..Report::default()
        }
    }
}

/// The nodes that are eligible for both Services. If there are none, the older decides.
fn narrow(older: Eligible, newer: Eligible) -> Eligible {
    match (older, newer) {
        (Eligible::AnyNode, other) | (other, Eligible::AnyNode) => other,
        (Eligible::Only(older), Eligible::Only(newer)) => {
            let both: Vec<NodeName> = older.iter().filter(|node| newer.binary_search(node).is_ok()).cloned().collect();
            Eligible::Only(if both.is_empty() { older } else { both })
        }
    }
}
