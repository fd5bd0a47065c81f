//! The cached Services, endpoints and Leases, and the desired state that follows from them. It owns no socket and reads
//! no clock.
//!
//! A change costs in proportion to the Services that it touches: it marks addresses as dirty and queues Services, and
//! [`Cache::updates`] and [`Cache::jobs`] look at those alone.

mod allocation;
mod announcing;
mod desired;
mod dhcp;
mod dhcp_rules;
mod dynamic;
mod egress;
mod jobs;
mod kube_vip_leases;
mod names;
mod nodes;
mod observations;
mod owners;
mod placement;
mod pool_report;
mod pools;
mod publishing;
mod sharing;
#[cfg(test)]
mod tests;
mod upnp;
mod verdict;
mod vlans;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::DesiredState;
use super::lease::{LeaseState, Step};
use super::published::Medium;
use super::service::{Role, Service};
use super::slice::Slice;
use crate::config::wireguard::MissingTunnels;
use crate::config::{Labels, Pools, Services};
use crate::kubernetes::Key;
pub use announcing::Needs;
use dhcp::Dhcp;
pub use dhcp::{ClientKey, Order};
pub use dhcp_rules::MAX_LEASES;
use egress::EgressUsers;
pub use jobs::Job;
use kube_vip_leases::KubeVipLeases;
pub use kube_vip_leases::LeaseWrite;
use names::Names;
pub use nodes::Mismatch;
use nodes::Nodes;
use observations::Observations;
use owners::Owners;
pub use owners::{Owned, Owner, Source};
use placement::Placement;
use pools::Search;
use publishing::Publishing;
pub use publishing::{PACE, Publication, ServiceEvent};
use upnp::Forwardings;
pub use upnp::{Forward, Forwarding};

/// Addresses that are promised to Services, by name, and may not have reached their status.
pub type Grants = BTreeMap<String, Grant>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The version of the Service that it may be written over.
    pub version: u64,
    pub addresses: Vec<IpAddr>,
}

pub struct Cache {
    settings: Services,
    /// Those of the settings and of the ConfigMap.
    pools: Pools,
    /// Why the ConfigMap's pools are not known.
    missing_pools: Option<String>,
    namespaces: HashMap<String, Labels>,
    services: HashMap<Key, Box<Service>>,
    grants: Grants,
    /// The Services that have, ask for or are granted each address.
    users: BTreeMap<IpAddr, Vec<Key>>,
    slices: HashMap<Key, Slice>,
    slices_of: HashMap<Key, Vec<Key>>,
    /// The role allows no endpoints to be read, so they cannot decide where an address goes.
    endpoints_forbidden: bool,
    kube_vip_leases: KubeVipLeases,
    names: Names,
    dhcp: Dhcp,
    owners: Owners,
    pub nodes: Nodes,
    ipvs_mode: bool,
    missing_tunnels: MissingTunnels,
    /// The role allows no Lease to elect a leader with.
    every_node_leads: bool,
    /// How often something else has replaced the addresses that vipd wrote to each Service.
    overwrites: HashMap<Key, u32>,

    /// The last update for each address. `None` is an address that was desired before this cache was made.
    wanted: HashMap<IpAddr, Option<DesiredState>>,
    dirty_addresses: BTreeSet<IpAddr>,
    pub needs: Needs,
    pub egress: EgressUsers,
    forwardings: Forwardings,
    /// The Services that name a VLAN.
    vlan_users: BTreeSet<Key>,

    /// The Services that the leader must look at again.
    queue: BTreeSet<Queued>,
    /// The Services that wait for any address to become free.
    waiting: HashSet<Key>,
    search: Search,
    placement: Placement,
    /// The addresses that this node has chosen and that no node has held on a link yet, each with the number of others that
    /// its Service was given before.
    untried: HashMap<IpAddr, u32>,

    observations: Observations,
    publishing: Publishing,
}

impl Cache {
    pub fn new(settings: &Services, node_name: &str, already_wanted: Vec<IpAddr>) -> Self {
        Self {
            settings: settings.clone(),
            pools: settings.pools.clone(),
            missing_pools: None,
            namespaces: HashMap::new(),
            services: HashMap::new(),
            grants: Grants::new(),
            users: BTreeMap::new(),
            slices: HashMap::new(),
            slices_of: HashMap::new(),
            endpoints_forbidden: false,
            kube_vip_leases: KubeVipLeases::new(settings),
            names: Names::default(),
            dhcp: Dhcp::default(),
            owners: Owners::new(settings),
            nodes: Nodes::new(node_name.into()),
            ipvs_mode: false,
            missing_tunnels: MissingTunnels::default(),
            every_node_leads: false,
            overwrites: HashMap::new(),
            wanted: already_wanted.iter().map(|address| (*address, None)).collect(),
            dirty_addresses: already_wanted.into_iter().collect(),
            needs: Needs::default(),
            egress: EgressUsers::default(),
            forwardings: Forwardings::default(),
            vlan_users: BTreeSet::new(),
            queue: BTreeSet::new(),
            waiting: HashSet::new(),
            search: Search::default(),
            placement: Placement::default(),
            untried: HashMap::new(),
            observations: Observations::default(),
            publishing: Publishing::default(),
        }
    }

    pub fn set_service(&mut self, key: &Key, service: Option<Service>) {
        let service = service.map(|service| self.complete(key, service));
        if self.services.get(key).map(Box::as_ref) == service.as_ref() {
            return;
        }
        let before = self.addresses_of(key);
        if self.services.get(key).map(|old| old.version) != service.as_ref().map(|new| new.version) {
            self.grants.remove(&**key);
        }
        self.waiting.remove(key);
        self.vlan_users.remove(key);
        self.vlan_users.extend(service.as_ref().filter(|new| new.vlan.is_some()).map(|_| key.clone()));
        let old = self.services.remove(key);
        let is_first_sight = old.is_none();
        if let Some(old) = &old {
            self.queue.remove(&Queued::new(key, old));
        }
        let is_new = |annotation: &_| old.as_ref().is_none_or(|old| !old.ignored.contains(annotation));
        service.iter().flat_map(|new| &new.ignored).copied().filter(is_new).for_each(|annotation| annotation.warn(key));
        self.names.reindex(key, old.as_deref(), service.as_ref());
        self.dhcp.reindex(key, service.as_ref());
        self.count_overwrite(key, old.as_deref(), service.as_ref());
        let leases = [old.and_then(|old| old.lease), service.as_ref().and_then(|new| new.lease.clone())];
        self.kube_vip_leases.reassign(key, leases);
        if let Some(service) = service {
            if service.assigned.iter().any(|address| self.untried.contains_key(address)) {
                // A route is announced without asking who has the address.
                let held = service.published.announcements().into_iter().filter(|it| it.medium == Medium::Link);
                held.for_each(|it| _ = self.untried.remove(&it.address));
            }
            self.services.insert(key.clone(), Box::new(service));
            self.reconsider(key);
        }
        self.reindex(key, &before);
        if is_first_sight {
            self.doubt_routes_without_node(key);
        }
        self.review_publication(key);
    }

    pub fn set_slice(&mut self, key: &Key, slice: Option<Slice>) {
        if let Some(service) = slice.as_ref().or(self.slices.get(key)).map(|it| it.service.clone()) {
            self.note_pods_changed(&service);
        }
        if self.slices.get(key) == slice.as_ref() {
            return;
        }
        if let Some(Slice { service, .. }) = self.slices.remove(key) {
            remove_from(&mut self.slices_of, &service, key);
            self.dirty_addresses.extend(self.addresses_of(&service));
        }
        if let Some(slice) = slice {
            self.slices_of.entry(slice.service.clone()).or_default().push(key.clone());
            self.dirty_addresses.extend(self.addresses_of(&slice.service));
            self.slices.insert(key.clone(), slice);
        }
    }

    pub fn clear_slices(&mut self) {
        Vec::from_iter(self.slices.keys().cloned()).iter().for_each(|key| self.set_slice(key, None));
    }

    pub fn set_endpoints_forbidden(&mut self, forbidden: bool) {
        if std::mem::replace(&mut self.endpoints_forbidden, forbidden) != forbidden {
            self.dirty_addresses.extend(self.users.keys());
        }
    }

    pub fn set_missing_tunnels(&mut self, missing: &MissingTunnels) {
        if self.missing_tunnels != *missing {
            self.missing_tunnels = missing.clone();
            self.dirty_addresses.extend(self.users.keys());
        }
    }

    pub fn set_every_node_leads(&mut self, every_node_leads: bool) {
        self.every_node_leads = every_node_leads;
    }

    /// Returns whether vipd may have to write this Lease.
    pub fn set_lease(&mut self, now: Instant, key: &Key, lease: Option<LeaseState>) -> bool {
        self.kube_vip_leases.observe(now, key, lease);
        self.apply_blocks();
        self.kube_vip_leases.concerns(key)
    }

    /// Stops waiting for a Lease that this node may not read.
    pub fn ignore_lease(&mut self, key: &str) {
        self.kube_vip_leases.ignore(key);
        self.apply_blocks();
    }

    /// Time in which no renewal could have been seen does not count towards any expiry.
    pub fn resume_leases(&mut self, now: Instant) {
        self.kube_vip_leases.resume(now);
    }

    pub fn is_contended(&self) -> bool {
        self.kube_vip_leases.is_contended()
    }

    /// The writes that a leader must make to kube-vip's Leases. Every node calls this, so that it is ready to lead.
    pub fn lease_writes(&mut self, now: Instant) -> Vec<LeaseWrite> {
        let writes = self.kube_vip_leases.lease_writes(now);
        self.apply_blocks();
        writes
    }

    pub fn releases(&self) -> Vec<LeaseWrite> {
        self.kube_vip_leases
            .held_here()
            .map(|(key, over)| LeaseWrite { key, over: Some(over), step: Step::Release })
            .collect()
    }

    fn apply_blocks(&mut self) {
        let changed = self.kube_vip_leases.take_changed(|| self.services.keys().cloned().collect());
        for key in changed {
            self.review_dynamic(&key);
            self.dirty_addresses.extend(self.addresses_of(&key));
            self.reconsider(&key);
        }
    }

    fn users_of(&self, address: IpAddr) -> &[Key] {
        self.users.get(&address).map_or(&[], Vec::as_slice)
    }

    fn granted(&self, key: &str) -> &[IpAddr] {
        self.grants.get(key).map_or(&[], |grant| &grant.addresses)
    }

    /// The addresses that a Service has, asks for or has been allocated.
    fn addresses_of(&self, key: &str) -> BTreeSet<IpAddr> {
        let own = self.services.get(key).into_iter().flat_map(|it| it.requested.iter().chain(&it.assigned));
        own.chain(self.granted(key)).copied().collect()
    }

    /// Updates `users` for a Service whose addresses were `before`, and marks whatever that affects.
    fn reindex(&mut self, key: &Key, before: &BTreeSet<IpAddr>) {
        let after = self.addresses_of(key);
        for &address in before.union(&after) {
            let users = self.users.entry(address).or_insert_with(|| Vec::with_capacity(1));
            users.retain(|user| user != key);
            users.extend(after.contains(&address).then(|| key.clone()));
            if users.is_empty() {
                self.users.remove(&address);
                self.untried.remove(&address);
            }
            if !after.contains(&address) {
                self.on_freed(address);
            }
            self.dirty_addresses.insert(address);
            let is_unaffected = |service: &Service| {
                let clashes = self.services.get(key).is_some_and(|changed| service.common_port(changed).is_some());
                let may_conflict = clashes || service.interface.is_some();
                let has_it = service.asks_for(address) && service.assigned.contains(&address);
                has_it && service.status_problem.is_none() && !may_conflict
            };
            let affects_all = self.services.get(key).is_some_and(|service| !service.asks_for(address));
            let is_affected = |user: &&Key| *user != key && (affects_all || !is_unaffected(&self.services[*user]));
            let others: Vec<Key> = self.users_of(address).iter().filter(is_affected).cloned().collect();
            others.iter().for_each(|other| self.reconsider(other));
        }
    }

    fn on_freed(&mut self, address: IpAddr) {
        self.search.on_freed(&self.pools, address);
        let refused = self.users_of(address).iter().filter(|key| self.services[*key].status_problem.is_some());
        let refused: Vec<Key> = refused.cloned().collect();
        let waiting: Vec<Key> = self.waiting.drain().chain(refused).collect();
        waiting.iter().for_each(|key| self.reconsider(key));
    }

    /// Has the leader look at this Service again.
    pub fn reconsider(&mut self, key: &Key) {
        if let Some(service) = self.services.get(key).filter(|service| service.role != Role::Foreign) {
            self.queue.insert(Queued::new(key, service));
        }
    }
}

/// A place in the queue. Services that ask for an address come first, and then the oldest.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Queued {
    asks_for_nothing: bool,
    created: i64,
    key: Key,
}

impl Queued {
    fn new(key: &Key, service: &Service) -> Self {
        Self { asks_for_nothing: service.requested.is_empty(), created: service.created, key: key.clone() }
    }
}

fn namespace(key: &str) -> &str {
    key.split_once('/').unwrap_or_default().0
}

fn remove_from(lists: &mut HashMap<Key, Vec<Key>>, list: &Key, item: &Key) {
    if let Some(items) = lists.get_mut(list) {
        items.retain(|other| other != item);
        if items.is_empty() {
            lists.remove(list);
        }
    }
}
