//! Turns a Service's names and DHCP leases into the addresses that it asks for.

use std::net::IpAddr;

use super::Cache;
use crate::base::Family;
use crate::kubernetes::Key;
use crate::services::dynamic::{Binding, DhcpRequest, Dynamic, Found, KUBE_VIP_ADDRESSES, Requester};
use crate::services::service::{INTERFACE, Problem, Role, Service};

/// A Service that comes from kube-vip has an address, and no record of its lease. It keeps the address for this many
/// seconds without an answer from the server.
const UNRECORDED_GRACE: u64 = 300;
/// A record that was granted this many seconds from now was written by a node with a wrong clock.
const MAX_CLOCK_SKEW: u64 = 60;

impl Cache {
    /// Call it when something that [`Cache::complete`] reads has changed.
    pub(super) fn review_dynamic(&mut self, key: &Key) {
        if let Some(service) = self.services.get(key).filter(|service| service.dynamic.is_some()) {
            self.set_service(key, Some(Service::clone(service)));
        }
    }

    pub(super) fn has_lapsed(&self, address: IpAddr) -> bool {
        let mut users = self.users_of(address).iter().filter_map(|key| self.services[key].dynamic.as_ref());
        users.any(|dynamic| dynamic.found.lapsed.contains(&address))
    }

    /// Fills in what a Service's names and leases stand for now.
    pub(super) fn complete(&mut self, key: &Key, mut service: Service) -> Service {
        let Some(mut dynamic) = service.dynamic.take() else { return service };
        self.doubt_answers(key, &service);
        let mut found = Found::default();
        match service.role {
            Role::Served => {
                if dynamic.uses_dhcp() {
                    self.find_leased(key, &service, &dynamic, &mut found);
                }
                self.find_named(key, &service, &dynamic, &mut found);
            }
            Role::Former => {}
            Role::Unsupported | Role::Foreign => found.bindings.clone_from(&dynamic.recorded),
        }
        service.requested.clone_from(&dynamic.request.addresses);
        for address in &found.addresses {
            service.requested.extend(Some(*address).filter(|it| !service.requested.contains(it)));
        }
        found.lapsed.retain(|address| !service.requested.contains(address));
        dynamic.found = found;
        Service { dynamic: Some(dynamic), ..service }
    }

    fn find_leased(&self, key: &Key, service: &Service, dynamic: &Dynamic, found: &mut Found) {
        // While kube-vip serves the Service the leases are its own, and vipd's records of them would grow stale.
        if self.kube_vip_leases.blocks(service) {
            return found.addresses.clone_from(&service.assigned);
        }
        let now = self.dhcp.now;
        found.problem = self.check_dhcp(key, service, dynamic).err();
        let wanted = dynamic.requester().filter(|_| found.problem.is_none());
        for family in Family::BOTH {
            let recorded = dynamic.recorded.iter().find(|binding| binding.family() == family);
            let is_asked = dynamic.request.leases(family);
            // A request that is refused or cannot be read costs the Service no lease, and only the leader ends one.
            let keeps_recorded = !self.dhcp.is_leading
                || is_asked
                || service.spec_problem.is_some()
                || !self.dhcp_pool_annotations(key, service, Some(dynamic)).is_empty();
            let requester = wanted.as_ref().filter(|_| is_asked && self.dhcp.is_leading);
            let requester = requester.or(recorded.map(|it| &it.requester).filter(|_| keeps_recorded));
            let binding = requester.and_then(|requester| self.latest_binding(key, family, requester, recorded));

            let held = service.assigned.iter().copied().filter(|address| Family::of(*address) == family);
            if binding.is_none() && recorded.is_none() && is_asked {
                let is_patient = self.dhcp.asking_since(key).saturating_add(UNRECORDED_GRACE) > now;
                found.addresses.extend(held.clone().filter(|it| is_patient || self.pools.containing(*it).is_some()));
            }
            found.lapsed.extend(held.filter(|it| is_asked || recorded.is_some_and(|old| old.lease.address == *it)));
            let leased = binding.as_ref().and_then(|binding| binding.address_at(now));
            found.addresses.extend(leased);
            found.bindings.extend(binding.map(|binding| Binding { has_ended: leased.is_none(), ..binding }));
            if is_asked && leased.is_none() && found.problem.is_none() {
                found.problem = self.why_no_lease(key, service, family);
            }
        }
    }

    /// The later of the record and what this node's client knows. Two nodes that both write therefore come to agree.
    pub(super) fn latest_binding(
        &self,
        key: &Key,
        family: Family,
        requester: &Requester,
        recorded: Option<&Binding>,
    ) -> Option<Binding> {
        // The lease of another identity is released before the new one asks.
        if recorded.is_some_and(|recorded| recorded.requester != *requester) {
            return None;
        }
        let own = self.dhcp.client(key, family).and_then(|client| client.binding.as_ref());
        // A node that does not lead only extends the lease. It may be on a link where the server refuses the address.
        let extends =
            |own: &Binding| !own.has_ended && recorded.is_some_and(|it| it.lease.address == own.lease.address);
        let own = own.filter(|own| own.requester == *requester && (self.dhcp.is_leading || extends(own)));
        let is_credible = |it: &&Binding| own.is_none() || it.granted() <= self.dhcp.now.saturating_add(MAX_CLOCK_SKEW);
        let candidates = own.into_iter().chain(recorded.filter(is_credible));
        candidates.max_by_key(|binding| (binding.granted(), binding.has_ended)).cloned()
    }

    /// Until a client has something to say, the Service goes on showing what an earlier leader's said.
    fn why_no_lease(&self, key: &Key, service: &Service, family: Family) -> Option<Problem> {
        const NO_LEASE: &str = "NoLease";
        match self.dhcp.client(key, family).and_then(|client| client.refusal.as_ref().or(client.problem.as_ref())) {
            Some(why) => Some(Problem::new(NO_LEASE, format!("it has no {family} lease: {why}"))),
            None => service.status_problem.clone().filter(|_| service.has_problem(NO_LEASE)),
        }
    }

    /// The annotations that make a Service ask for DHCP, if it asks for nothing and its first pool is for DHCP.
    ///
    /// kube-vip-cloud-provider writes the same. They also keep a vipd that knows no DHCP from announcing the address
    /// after its lease has ended.
    pub(super) fn dhcp_pool_annotations(
        &self,
        key: &Key,
        service: &Service,
        dynamic: Option<&Dynamic>,
    ) -> Vec<(&'static str, String)> {
        let asks = dynamic.map_or(!service.requested.is_empty(), |it| it.request != Default::default());
        let has_dhcp_pool = self.pools.list.iter().any(|pool| !pool.dhcp.is_empty());
        let is_served = service.role == Role::Served && service.spec_problem.is_none() && service.cleanup.is_none();
        if !has_dhcp_pool || asks || !is_served {
            return Vec::new();
        }
        let is_leased =
            |address: IpAddr| dynamic.is_some_and(|it| it.recorded.iter().any(|it| it.lease.address == address));
        let keeps = |address: &IpAddr| !is_leased(*address) && self.suits(service, *address);
        let pools = Vec::from_iter(self.pools_for(key, service).into_iter().flatten().map(|it| &self.pools.list[it]));
        let (mut list, mut link) = (Vec::new(), None);
        for &family in &service.families {
            let first = pools.iter().find(|it| it.dhcp.contains(&family) || it.ranges_of(family).next().is_some());
            let has_one = service.assigned.iter().any(|address| Family::of(*address) == family && keeps(address));
            if let Some(pool) = first.filter(|pool| pool.dhcp.contains(&family) && !has_one) {
                list.push(if family == Family::V4 { "0.0.0.0" } else { "::" });
                let names_vlan = pool.vlan.is_some() && self.settings.allows_vlans;
                let name = if names_vlan { "kube-vip.io/serviceVLAN" } else { INTERFACE };
                let of_pool = self.link_of_pool(key, pool).filter(|_| service.interface.is_none());
                link = link.or(of_pool.map(|link| (name, link.to_owned())));
            }
        }
        let list = (!list.is_empty()).then(|| (KUBE_VIP_ADDRESSES, list.join(",")));
        list.into_iter().chain(link).collect()
    }
}

impl Dynamic {
    /// Who the Service asks to be.
    pub(super) fn requester(&self) -> Option<Requester> {
        Some(self.request.dhcp.as_ref()?.requester(self.recorded.first().map(|binding| &binding.requester)))
    }

    /// What lets kube-vip go on with the leases. It is written only together with them.
    pub(super) fn kube_vip_annotations(&self) -> Vec<(&'static str, String)> {
        let is_kube_vips = self.request.dhcp.as_ref().is_some_and(|dhcp| dhcp.is_kube_vips);
        let Some(requester) = self.requester().filter(|_| is_kube_vips) else { return Vec::new() };
        let leased = self.found.bindings.iter().filter(|it| it.requester == requester && !it.has_ended);
        match Vec::from_iter(leased.map(|binding| binding.lease.address)) {
            addresses if addresses.is_empty() => Vec::new(),
            addresses => DhcpRequest::kube_vip_annotations(requester.mac, &addresses).into(),
        }
    }
}
