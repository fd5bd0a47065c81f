//! The writes that bring each Service's status into line with its allocation.

use std::net::IpAddr;

use super::allocation::Decision;
use super::{Cache, Grant, Grants};
use crate::kubernetes::Key;
use crate::services::dynamic::Binding;
use crate::services::service::{Cleanup, Port, Problem, Role, Service};

/// Keeps the allocation record far below the size of an object, however many writes fail.
const MAX_GRANTS: usize = 512;
/// When its addresses have been overwritten this often, vipd leaves a Service's status to the other writer.
const MAX_OVERWRITES: u32 = 3;
pub const OTHER_CONTROLLER: &str = "OtherController";

/// What to write to one version of one Service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Job {
    pub key: Key,
    pub version: u64,
    /// `None` leaves the addresses as they are.
    pub ingress: Option<(Vec<IpAddr>, Vec<Port>)>,
    pub problem: Option<Problem>,
    /// The Service does not show this problem, or its absence, yet.
    pub problem_is_news: bool,
    /// It gives the Service an address, and so must wait until the allocation record has the grants.
    pub is_grant: bool,
    /// It gives the Service the address of a newer one, created at this second, which must still come first there.
    pub joins_after: Option<i64>,
    pub removes_finalizer: bool,
    /// The DHCP leases to show. `None` leaves them as they are.
    pub bindings: Option<Vec<Binding>>,
    pub annotations: Vec<(&'static str, String)>,
}

impl Cache {
    pub fn grants(&self) -> &Grants {
        &self.grants
    }

    /// Takes the allocation record's grants in place of its own, and looks at every Service again.
    pub fn take_over(&mut self, mut grants: Grants) {
        grants.retain(|key, grant| self.services.get(key.as_str()).is_some_and(|it| it.version == grant.version));
        let keys: Vec<Key> = self.services.keys().cloned().collect();
        for key in &keys {
            self.set_grant(key, grants.remove(&**key));
            self.reconsider(key);
        }
    }

    fn set_grant(&mut self, key: &Key, grant: Option<Grant>) {
        if self.grants.get(&**key) != grant.as_ref() {
            let before = self.addresses_of(key);
            self.grants.remove(&**key);
            self.grants.extend(grant.map(|grant| (key.to_string(), grant)));
            self.reindex(key, &before);
        }
    }

    /// Returns at most `most` writes for the queued Services. Pass the key of one that fails to [`Cache::reconsider`].
    pub fn jobs(&mut self, most: usize) -> Vec<Job> {
        let mut jobs = Vec::new();
        while jobs.len() < most {
            let has_room = self.grants.len() < MAX_GRANTS;
            let next = self.queue.iter().find(|next| has_room || self.grants.contains_key(&*next.key));
            let Some(next) = next.cloned() else { break };
            self.queue.remove(&next);
            let service = Service::clone(&self.services[&next.key]);
            jobs.extend(self.job(next.key, service));
        }
        jobs
    }

    pub(super) fn count_overwrite(&mut self, key: &Key, old: Option<&Service>, new: Option<&Service>) {
        match (old, new) {
            // When vipd itself takes the addresses away, it shows a new problem or lease in the same write.
            (Some(old), Some(new))
                if old.status_has_ports
                    && !new.status_has_ports
                    && old.status_problem == new.status_problem
                    && old.recorded_leases() == new.recorded_leases() =>
            {
                *self.overwrites.entry(key.clone()).or_default() += 1;
            }
            (_, None) => _ = self.overwrites.remove(key),
            _ => {}
        }
    }

    fn is_left_to_another(&self, key: &Key, service: &Service) -> bool {
        let is_disputed = self.overwrites.get(key).is_some_and(|count| *count >= MAX_OVERWRITES);
        is_disputed && service.role == Role::Served && !service.status_has_ports
    }

    fn job(&mut self, key: Key, service: Service) -> Option<Job> {
        let dynamic = service.dynamic.as_deref();
        if dynamic.is_some_and(|dynamic| dynamic.found.is_pending) {
            return None;
        }
        let annotations = self.dhcp_pool_annotations(&key, &service, dynamic);
        if !annotations.is_empty() {
            return Some(Job { key, version: service.version, annotations, ..Job::default() });
        }
        let with_new_leases = dynamic.filter(|dynamic| dynamic.found.bindings != dynamic.recorded);
        let is_left = self.is_left_to_another(&key, &service);
        let Decision { addresses, problem } = match is_left {
            true => Decision { addresses: service.assigned.clone(), problem: Some(other_controller()) },
            false => self.decide(&key, &service),
        };
        let has_pools = self.settings.allocates();
        let gained: Vec<IpAddr> = addresses.iter().copied().filter(|it| !service.assigned.contains(it)).collect();
        let is_grant = has_pools && !gained.is_empty();
        let sharers = gained.iter().flat_map(|address| self.sharers(*address));
        let newer =
            sharers.filter(|(name, it)| !it.assigned.is_empty() && (it.created, *name) > (service.created, &key));
        let joins_after = newer.map(|(_, newer)| newer.created).max();
        if is_grant {
            // An earlier grant for this version may yet be written, so it stays.
            let mut granted = self.granted(&key).to_vec();
            for address in gained {
                if self.users_of(address).is_empty() {
                    self.search.advance_past(&self.pools, address);
                    let earlier = service.assigned.iter().filter_map(|address| self.untried.get(address)).max();
                    // If vipd does not put it on a link now, a host that answers for it later may be serving it.
                    if self.announcing(address).on_link {
                        self.untried.insert(address, earlier.map_or(0, |count| count + 1));
                    }
                }
                granted.extend(Some(address).filter(|address| !granted.contains(address)));
            }
            self.set_grant(&key, Some(Grant { version: service.version, addresses: granted }));
        }
        let is_own = service.role == Role::Served && service.spec_problem.is_none();
        let is_kube_vips = self.kube_vip_leases.blocks(&service);
        let must_give_up = service.spec_problem.is_some() && addresses != service.assigned;
        let writes_ingress = is_own
            && (has_pools || (!service.requested.is_empty() || dynamic.is_some()) && !is_kube_vips)
            || must_give_up;
        let is_outdated = addresses != service.assigned || !service.lists_ports;
        let job = Job {
            key,
            version: service.version,
            ingress: (writes_ingress && is_outdated && !is_left).then_some((addresses, service.ports)),
            problem_is_news: problem != service.status_problem,
            problem,
            is_grant,
            joins_after: joins_after.filter(|_| writes_ingress),
            removes_finalizer: service.cleanup == Some(Cleanup::KubeVipCloudProvider),
            bindings: with_new_leases.map(|dynamic| dynamic.found.bindings.clone()),
            annotations: with_new_leases.map(|dynamic| dynamic.kube_vip_annotations()).unwrap_or_default(),
        };
        (job.ingress.is_some() || job.bindings.is_some() || job.removes_finalizer || job.problem_is_news).then_some(job)
    }
}

fn other_controller() -> Problem {
    let why = "another controller keeps overwriting this Service's addresses, so vipd has stopped writing them. \
               Turn that one off (for k3s's ServiceLB, with --disable=servicelb), and then restart vipd";
    Problem::new(OTHER_CONTROLLER, why)
}
