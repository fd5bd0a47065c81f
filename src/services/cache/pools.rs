//! The pools in force, and the search for a free address in them.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use super::{Cache, Owner, Source, namespace};
use crate::base::Family;
use crate::config::{Applicant, Labels, Pool, Pools};
use crate::kubernetes::Key;
use crate::services::service::{Problem, Service};

pub const NO_POOL: &str = "NoPool";
pub const EXHAUSTED: &str = "PoolExhausted";

/// Where the search for a free address stands.
#[derive(Default)]
pub struct Search {
    /// The last address given out, for each pool and family. The search goes on from it, so a freed address is not
    /// reused at once.
    last_given: BTreeSet<IpAddr>,
    /// Where the last search found nothing.
    full: HashSet<PoolFamily>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PoolFamily {
    index: usize,
    family: Family,
}

impl Search {
    fn position(&self, pool: &Pool, family: Family) -> Option<IpAddr> {
        pool.ranges_of(family).find_map(|range| self.last_given.range(range.bounds()).next().copied())
    }

    pub fn advance_past(&mut self, pools: &Pools, address: IpAddr) {
        for pool in pools.list.iter().filter(|pool| pool.contains(address)) {
            while let Some(earlier) = self.position(pool, Family::of(address)) {
                self.last_given.remove(&earlier);
            }
        }
        self.last_given.extend(pools.containing(address).map(|_| address));
    }

    pub fn on_freed(&mut self, pools: &Pools, address: IpAddr) {
        self.full.retain(|full| !pools.list[full.index].contains(address));
    }
}

impl Cache {
    /// Replaces the pools. With `missing`, no address is given out, and waiting Services show that reason.
    pub fn set_pools(&mut self, pools: Pools, missing: Option<String>) {
        if (&pools, &missing) == (&self.pools, &self.missing_pools) {
            return;
        }
        (self.pools, self.missing_pools) = (pools, missing);
        self.search.full.clear();
        self.select_all_nodes();
        self.needs.review();
        let routers = Owner::BgpPeer.of(self.pools.bgp_peers.iter().filter_map(|listed| listed.peer.address));
        self.set_owned(Source::ConfigMap, routers.collect());
        self.resume_search(self.last_given());
        self.dirty_addresses.extend(self.users.keys());
        Vec::from_iter(self.services.keys().cloned()).iter().for_each(|key| self.reconsider(key));
    }

    pub fn set_namespace(&mut self, name: &str, labels: Option<Labels>) {
        match labels {
            Some(labels) => self.namespaces.insert(name.to_owned(), labels),
            None => self.namespaces.remove(name),
        };
        if self.pools.list.iter().any(|pool| pool.namespace_selector.is_some()) {
            let own = self.services.keys().filter(|key| namespace(key) == name);
            Vec::from_iter(own.cloned()).iter().for_each(|key| self.reconsider(key));
        }
    }

    pub fn last_given(&self) -> Vec<IpAddr> {
        self.search.last_given.iter().copied().collect()
    }

    /// Goes on where an earlier leader stopped. In a pool for which that is not known, as after another controller, the
    /// search goes on after the last address in use.
    pub fn resume_search(&mut self, last_given: Vec<IpAddr>) {
        self.search.last_given.clear();
        last_given.into_iter().for_each(|address| self.search.advance_past(&self.pools, address));
        for (pool, family) in self.pools.list.iter().flat_map(|pool| Family::BOTH.map(|family| (pool, family))) {
            let users = pool.ranges_of(family).flat_map(|range| self.users.range(range.bounds()));
            let mut in_use = users
                .filter(|(address, keys)| keys.iter().any(|key| self.services[key].assigned.contains(address)))
                .map(|(address, _)| *address);
            if self.search.position(pool, family).is_none() {
                self.search.last_given.extend(if pool.descends { in_use.next() } else { in_use.next_back() });
            }
        }
    }

    pub(super) fn applicant<'a>(&'a self, key: &'a Key, service: &'a Service) -> Applicant<'a> {
        let namespace = namespace(key);
        Applicant { namespace, namespace_labels: self.namespaces.get(namespace), labels: &service.labels }
    }

    /// Whether the pools let a Service have this address.
    pub(super) fn is_in_pools(&self, key: &Key, service: &Service, address: IpAddr) -> bool {
        let applicant = self.applicant(key, service);
        let is_named = |pool: &Pool| service.pool.as_deref().is_none_or(|name| name == pool.name);
        let mut covering = self.pools.list.iter().filter(|pool| pool.contains(address)).peekable();
        if self.pools.cloud_provider.is_in_use && service.pool.is_none() {
            return covering.peek().is_none() || covering.any(|pool| pool.admits(applicant));
        }
        self.pools.usable_by(applicant).any(|(_, pool)| pool.contains(address) && is_named(pool))
    }

    /// The indices of the pools from which a Service is given an address that it does not name.
    pub(super) fn pools_for(&self, key: &Key, service: &Service) -> Result<Vec<usize>, Problem> {
        let applicant = self.applicant(key, service);
        if let Some(why) = &self.missing_pools {
            return Err(Problem::new(NO_POOL, why));
        }
        // A new namespace's Service may be seen before its Namespace is, and would keep a wrong address for good.
        if applicant.namespace_labels.is_none() && self.pools.list.iter().any(|it| it.namespace_selector.is_some()) {
            let why = "a pool has a namespace-selector, and vipd has not read this Namespace. \
                       If that lasts, allow it to list and watch Namespaces";
            return Err(Problem::new(NO_POOL, why));
        }
        let mut usable = self.pools.usable_by(applicant);
        let Some(name) = service.pool.as_deref() else {
            return Ok(usable.filter(|(_, pool)| !pool.is_manual).map(|(index, _)| index).collect());
        };
        let why = match usable.find(|(_, pool)| pool.name == name) {
            Some((index, _)) => return Ok(vec![index]),
            None if self.pools.list.iter().any(|pool| pool.name == name) => "is not for this Service",
            None => "does not exist",
        };
        Err(Problem::new(NO_POOL, format!("it asks for the pool {name:?}, which {why}")))
    }

    /// An address from the first of the Service's pools that has one to share, or else a free one.
    pub(super) fn choose(&mut self, key: &Key, service: &Service, family: Family) -> Result<IpAddr, Problem> {
        let mut indices = self.pools_for(key, service)?;
        indices.retain(|index| self.pools.list[*index].ranges_of(family).next().is_some());
        for &index in &indices {
            let (pool, part) = (&self.pools.list[index], PoolFamily { index, family });
            if let Some(address) = self.address_to_share(key, service, pool, family) {
                return Ok(address);
            }
            if self.search.full.contains(&part) {
                continue;
            }
            if let Some(address) =
                pool.addresses(family, self.search.position(pool, family)).find(|it| self.is_free(*it))
            {
                return Ok(address);
            }
            self.search.full.insert(part);
        }
        Err(match (&indices[..], &service.pool) {
            ([], Some(name)) => Problem::new(NO_POOL, format!("the pool {name} has no {family} addresses")),
            ([], None) => Problem::new(NO_POOL, format!("no pool gives {family} addresses to this Service unasked")),
            ([only], _) => Problem::new(EXHAUSTED, format!("the pool {} is exhausted", self.pools.list[*only].name)),
            _ => Problem::new(EXHAUSTED, format!("every {family} pool of this Service is exhausted")),
        })
    }

    /// A request that could never be granted does not count, or any namespace could drain another's pool.
    fn is_free(&self, address: IpAddr) -> bool {
        let is_used_by = |key: &Key| {
            let service = &self.services[key];
            self.holds(key, service, address) || self.is_in_pools(key, service, address)
        };
        !self.users_of(address).iter().any(is_used_by) && self.owners.get(address).is_none()
    }
}
