//! Which DHCP clients this node runs for the Services.
//!
//! The leader runs one for each lease. Another node runs one only for a lease whose record is overdue, so that an address
//! outlasts an outage of the API for as long as the DHCP server renews it.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use super::Cache;
use crate::base::Family;
use crate::dhcp::{Start, State};
use crate::kubernetes::Key;
use crate::services::dynamic::{Binding, Dynamic, Requester};
use crate::services::published::{Reason, Verdict};
use crate::services::service::{Role, Service};

/// A Service, and the family of one of its leases.
pub type ClientKey = (Key, Family);

#[derive(Default)]
pub struct Dhcp {
    /// Seconds since 1970.
    pub now: u64,
    pub is_leading: bool,
    /// The Services that ask for DHCP or show a lease, each with the time since which vipd has served it.
    services: HashMap<Key, u64>,
    /// The identities that are taken: by a record in any Service's status, or by one of this node's clients.
    pub claims: Vec<(ClientKey, Requester)>,
    clients: BTreeMap<ClientKey, ClientState>,
    /// The leases of Services that have gone to another controller, each with its expiry. They count towards the limits
    /// until then, even if the Service is deleted.
    pub left_behind: HashMap<IpAddr, (Key, u64)>,
}

/// What one of this node's clients has learnt.
pub struct ClientState {
    requester: Requester,
    pub binding: Option<Binding>,
    pub problem: Option<String>,
    /// Why the last offer was not accepted.
    pub refusal: Option<String>,
}

/// A client that this node is to run.
#[derive(Clone, Debug)]
pub struct Order {
    pub requester: Requester,
    /// `None` is as the settings say.
    pub link: Option<Arc<str>>,
    pub start: Start,
    /// Something else has the leased address. The lease may then be that host's, and must not be released.
    pub is_disputed: bool,
    /// Another host answers for the leased address, and nobody else can have the Service's identity.
    pub may_decline: bool,
    pub is_served: bool,
}

impl Dhcp {
    pub fn reindex(&mut self, key: &Key, service: Option<&Service>) {
        match service.and_then(|service| service.dynamic.as_deref()).is_some_and(Dynamic::uses_dhcp) {
            true => _ = self.services.entry(key.clone()).or_insert(self.now),
            false => _ = self.services.remove(key),
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.services.keys()
    }

    pub fn asking_since(&self, key: &Key) -> u64 {
        self.services.get(key).copied().unwrap_or(self.now)
    }

    pub fn client(&self, key: &Key, family: Family) -> Option<&ClientState> {
        self.clients.get(&(key.clone(), family))
    }
}

impl Cache {
    pub fn uses_dhcp(&self) -> bool {
        !self.dhcp.services.is_empty()
    }

    /// Call it before a Service is put in the cache, so that a lease that has expired is never announced.
    pub fn set_unix_time(&mut self, now: u64) {
        self.dhcp.now = now;
    }

    pub fn set_dhcp_leading(&mut self, is_leading: bool) {
        self.dhcp.is_leading = is_leading;
    }

    /// Ends the leases that have expired by `now`, and returns all the clients that this node is to run.
    pub fn dhcp_orders(&mut self, now: u64) -> BTreeMap<ClientKey, Order> {
        self.dhcp.now = now;
        let mut keys = Vec::from_iter(self.dhcp.services.keys().cloned());
        keys.sort_by_cached_key(|key| {
            (self.services[key].assigned.is_empty(), self.services[key].created, key.clone())
        });
        self.collect_claims(&keys);
        let mut orders = BTreeMap::new();
        for key in &keys {
            if self.kube_vip_leases.blocks(&self.services[key]) {
                self.dhcp.services.insert(key.clone(), now);
            }
            for family in Family::BOTH {
                let id = (key.clone(), family);
                let Some(order) = self.order(&id) else { continue };
                let requester = order.requester.clone();
                if self.dhcp.clients.get(&id).is_none_or(|client| client.requester != requester) {
                    self.dhcp.claims.push((id.clone(), requester.clone()));
                    let client = ClientState { requester, binding: None, problem: None, refusal: None };
                    self.dhcp.clients.insert(id.clone(), client);
                }
                orders.insert(id, order);
            }
        }
        for ((key, _), client) in self.dhcp.clients.extract_if(.., |id, _| !orders.contains_key(id)) {
            let is_foreign = self.services.get(&key).is_some_and(|service| service.role == Role::Foreign);
            let lease = client.binding.filter(|_| is_foreign).map(|binding| binding.lease);
            self.dhcp.left_behind.extend(lease.map(|lease| (lease.address, (key, lease.expires))));
        }
        let is_shown = |address: &IpAddr, key: &Key| {
            self.services.get(key).is_some_and(|it| it.role == Role::Served && it.assigned.contains(address))
        };
        self.dhcp.left_behind.retain(|address, (key, expires)| now < *expires && !is_shown(address, key));
        self.collect_claims(&keys);
        keys.iter().for_each(|key| self.review_dynamic(key));
        orders
    }

    fn collect_claims(&mut self, keys: &[Key]) {
        let mut claims =
            BTreeMap::from_iter(self.dhcp.clients.iter().map(|(id, it)| (id.clone(), it.requester.clone())));
        for (key, service) in keys.iter().map(|key| (key, &self.services[key])) {
            let recorded = service.dynamic.iter().flat_map(|dynamic| &dynamic.recorded);
            let counts = |it: &&Binding| service.role == Role::Served || it.address_at(self.dhcp.now).is_some();
            claims.extend(recorded.filter(counts).map(|it| ((key.clone(), it.family()), it.requester.clone())));
        }
        self.dhcp.claims = claims.into_iter().collect();
    }

    /// A recorded lease has a client for as long as the record stands, so that it is released only after its address
    /// has left the Service.
    fn order(&self, id: &ClientKey) -> Option<Order> {
        let (key, family) = (&id.0, id.1);
        let (service, now) = (self.services.get(key).filter(|_| self.has_leases_of(key))?, self.dhcp.now);
        let dynamic = service.dynamic.as_deref()?;
        let recorded = dynamic.recorded.iter().find(|binding| binding.family() == family);
        let requester = match recorded {
            Some(recorded) if self.dhcp.is_leading || recorded.is_overdue(now) => recorded.requester.clone(),
            None if self.dhcp.is_leading && dynamic.request.leases(family) && service.role == Role::Served => {
                self.check_dhcp(key, service, dynamic).ok().and(dynamic.requester())?
            }
            _ => return None,
        };
        let (latest, request) =
            (self.latest_binding(key, family, &requester, recorded), dynamic.request.dhcp.as_deref());
        let latest = latest.as_ref();
        let address = latest.map(|binding| binding.lease.address);
        let wishes = request.into_iter().flat_map(|request| &request.preferred).chain(&service.assigned).copied();
        let mut wishes = address.into_iter().chain(wishes).filter(|it| Family::of(*it) == family);
        let start = match latest.filter(|binding| binding.address_at(now).is_some()) {
            Some(binding) => Start::Keeping(binding.lease.clone()),
            None => wishes.find(|it| self.check_lease(id, *it).is_ok()).map_or(Start::Fresh, Start::Wanting),
        };
        let answered = service.published.verdict.as_ref().and_then(Verdict::foreign_hosts_address);
        let is_foreign_hosts = address.is_some() && answered == address;
        Some(Order {
            link: service.interface.clone().filter(|_| self.may_choose_link(service)),
            start,
            is_disputed: is_foreign_hosts || address.is_some_and(|it| self.check_lease(id, it).is_err()),
            may_decline: is_foreign_hosts
                && request.is_some_and(|it| it.default_mac == requester.mac && requester.host_name.is_none()),
            is_served: service.published.reason() == Some(Reason::Announced)
                && address.is_some_and(|it| service.assigned.contains(&it)),
            requester,
        })
    }

    /// Whether the leases of this Service, which may have been deleted, are vipd's to renew and release.
    fn has_leases_of(&self, key: &Key) -> bool {
        self.services.get(key).is_none_or(|service| match service.role {
            Role::Served => !self.kube_vip_leases.blocks(service),
            Role::Former => true,
            Role::Unsupported | Role::Foreign => false,
        })
    }

    /// Whether a client that has no order any more leaves a lease behind that no Service shows.
    pub fn is_abandoned(&self, (key, family): &ClientKey, requester: &Requester) -> bool {
        let is_shown = |key: &Key| {
            let mut recorded = self.services[key].dynamic.iter().flat_map(|dynamic| &dynamic.recorded);
            recorded.any(|binding| binding.family() == *family && binding.requester.common_part(requester).is_some())
        };
        self.dhcp.is_leading && self.has_leases_of(key) && !self.dhcp.services.keys().any(is_shown)
    }

    /// Call [`Cache::dhcp_orders`] afterwards.
    pub fn set_client_state(&mut self, id: &ClientKey, requester: &Requester, State { lease, problem }: State) {
        let Some(client) = self.dhcp.clients.get_mut(id).filter(|it| it.requester == *requester) else { return };
        client.problem = problem;
        client.refusal.take_if(|_| lease.is_some());
        client.binding = match lease {
            Some(lease) => Some(Binding { requester: client.requester.clone(), lease, has_ended: false }),
            None => client.binding.take().map(|binding| Binding { has_ended: true, ..binding }),
        };
    }

    pub fn accepts_offer(&mut self, id: &ClientKey, address: IpAddr) -> bool {
        let refusal = self.check_lease(id, address).err();
        let Some(client) = self.dhcp.clients.get_mut(id) else { return false };
        client.refusal = refusal.map(|why| format!("a DHCP server gives {address}, which {why}"));
        client.refusal.is_none()
    }
}
