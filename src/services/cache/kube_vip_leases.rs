//! Shares kube-vip's Service Leases with it (P7). While kube-vip holds a Lease, vipd does not announce its Services.
//!
//! The one Lease for all Services is always held. A Lease for each costs a write for each, so those are held only while
//! a kube-vip contends. One that merely waits writes nothing, and cannot be seen. So when none has written for a while,
//! vipd releases a single Lease as a trial. If no kube-vip takes it, vipd releases the rest.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::remove_from;
use crate::config::Services;
use crate::kubernetes::Key;
use crate::services::lease::{Author, Holder, LeaseState, Step};
use crate::services::service::Service;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseWrite {
    pub key: Key,
    /// The version to write over. `None` creates the Lease.
    pub over: Option<u64>,
    pub step: Step,
}

struct Observed {
    lease: LeaseState,
    /// When its spec last changed.
    since: Instant,
    /// When it last showed that a kube-vip may be running.
    kube_vip_seen_at: Option<Instant>,
    /// Another program has been seen to write it.
    renewed_by_other: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Contended,
    TrialRelease,
    Quiet,
}

pub struct KubeVipLeases {
    /// The Leases that cover all Services.
    common: Vec<Key>,
    /// A group elects on these, so they are only read.
    of_groups: Vec<Key>,
    renew_every: Duration,
    /// Longer than a waiting kube-vip takes to find a Lease free.
    pickup_time: Duration,
    seen: HashMap<Key, Observed>,
    /// The Services that have each Lease to themselves.
    users: HashMap<Key, Vec<Key>>,
    /// The Leases whose Services vipd must not announce.
    blocking: HashSet<Key>,
    /// The Leases that began or ceased to block.
    changed: Vec<Key>,
    kube_vip_seen_at: Option<Instant>,
    phase: Phase,
}

impl KubeVipLeases {
    pub fn new(settings: &Services) -> Self {
        let keys = |leases: &[_]| Vec::from_iter(leases.iter().map(ToString::to_string).map(Key::from));
        let (common, times) = (keys(&settings.kube_vip.leases), settings.lease_times);
        let of_groups = keys(&settings.kube_vip.group_leases);
        Self {
            blocking: common.iter().filter(|key| !of_groups.contains(key)).cloned().collect(),
            common,
            of_groups,
            renew_every: times.renew_every,
            pickup_time: times.duration.max(3 * times.renew_every),
            seen: HashMap::new(),
            users: HashMap::new(),
            changed: Vec::new(),
            kube_vip_seen_at: None,
            phase: Phase::Quiet,
        }
    }

    pub fn is_contended(&self) -> bool {
        self.phase != Phase::Quiet
    }

    pub fn concerns(&self, key: &Key) -> bool {
        self.common.contains(key) || self.users.contains_key(key)
    }

    pub fn blocks(&self, service: &Service) -> bool {
        match &service.lease {
            Some(own) => self.blocking.contains(own),
            None => self.common.iter().any(|key| self.blocking.contains(key)),
        }
    }

    /// A Service has left one Lease for another.
    pub fn reassign(&mut self, service: &Key, [old, new]: [Option<Key>; 2]) {
        if old == new {
            return;
        }
        if let Some(old) = old {
            remove_from(&mut self.users, &old, service);
            if !self.concerns(&old) && !self.seen.contains_key(&old) {
                self.blocking.remove(&old);
            }
        }
        if let Some(new) = new {
            if self.is_contended() && !self.concerns(&new) && !self.seen.contains_key(&new) {
                self.blocking.insert(new.clone());
            }
            self.users.entry(new).or_default().push(service.clone());
        }
    }

    pub fn observe(&mut self, now: Instant, key: &Key, lease: Option<LeaseState>) {
        let old = self.seen.remove(key);
        let Some(lease) = lease else {
            if !self.concerns(key) {
                self.blocking.remove(key);
            }
            return;
        };
        match (lease.author, lease.holder) {
            (Author::Realm | Author::Group, _) => self.set_blocking(key, false),
            (Author::Other, Holder::Nobody) if self.of_groups.contains(key) => self.set_blocking(key, false),
            // A kube-vip that lost the Lease may still clear its holder. That is no reason to release the addresses.
            (Author::Other, Holder::Nobody) if old.is_some() => {}
            (Author::Other, _) => self.set_blocking(key, true),
        }
        let by_other = lease.author == Author::Other;
        let seen = match old {
            Some(old) if old.lease.renewal == lease.renewal => Observed { lease, ..old },
            Some(old) => {
                let kube_vip_seen_at = if by_other { Some(now) } else { old.kube_vip_seen_at };
                Observed { lease, since: now, kube_vip_seen_at, renewed_by_other: by_other }
            }
            None => {
                let is_recent = lease.holder != Holder::Nobody && (by_other || !self.is_contended());
                Observed { kube_vip_seen_at: is_recent.then_some(now), lease, since: now, renewed_by_other: false }
            }
        };
        self.seen.insert(key.clone(), seen);
    }

    pub fn ignore(&mut self, key: &str) {
        if !self.seen.contains_key(key) {
            self.set_blocking(&key.into(), false);
        }
    }

    pub fn resume(&mut self, now: Instant) {
        self.seen.values_mut().filter(|seen| seen.lease.author == Author::Other).for_each(|seen| seen.since = now);
        self.kube_vip_seen_at = self.kube_vip_seen_at.map(|then| if self.is_contended() { now } else { then });
    }

    fn set_blocking(&mut self, key: &Key, blocks: bool) {
        let changed = if blocks { self.blocking.insert(key.clone()) } else { self.blocking.remove(key) };
        self.changed.extend(changed.then(|| key.clone()));
    }

    /// The Services that may have been blocked or unblocked since the last call.
    pub fn take_changed(&mut self, all: impl FnOnce() -> Vec<Key>) -> Vec<Key> {
        let changed = std::mem::take(&mut self.changed);
        match changed.iter().any(|key| self.common.contains(key)) {
            true => all(),
            false => changed.iter().filter_map(|key| self.users.get(key)).flatten().cloned().collect(),
        }
    }

    pub fn held_here(&self) -> impl Iterator<Item = (Key, u64)> {
        let is_held = |lease: &LeaseState| lease.author == Author::Realm && lease.holder == Holder::ThisNode;
        self.seen.iter().filter(move |(_, seen)| is_held(&seen.lease)).map(|(key, it)| (key.clone(), it.lease.version))
    }

    pub fn lease_writes(&mut self, now: Instant) -> Vec<LeaseWrite> {
        let own = || self.seen.iter().filter(|(key, _)| self.users.contains_key(*key));
        self.kube_vip_seen_at = own().filter_map(|(_, seen)| seen.kube_vip_seen_at).chain(self.kube_vip_seen_at).max();
        self.phase = match self.kube_vip_seen_at.map(|then| now.saturating_duration_since(then)) {
            Some(silence) if silence < self.pickup_time => Phase::Contended,
            Some(silence) if silence < 2 * self.pickup_time => Phase::TrialRelease,
            _ => Phase::Quiet,
        };
        let on_trial = self.users.keys().filter(|key| !self.of_groups.contains(key));
        let on_trial = if self.phase == Phase::TrialRelease { on_trial.min() } else { None };
        let missing = self.users.keys().take_while(|_| self.is_contended()).chain(&self.blocking);
        let missing: HashSet<&Key> = missing.chain(&self.common).filter(|key| !self.seen.contains_key(*key)).collect();

        let write = |key: &Key| {
            let contended = self.users.contains_key(key) && self.is_contended() && on_trial != Some(key);
            let step = self.step(now, key, contended || self.common.contains(key))?;
            Some(LeaseWrite { key: key.clone(), over: self.seen.get(key).map(|seen| seen.lease.version), step })
        };
        self.seen.keys().chain(missing).filter(|key| !self.of_groups.contains(key)).filter_map(write).collect()
    }

    fn step(&self, now: Instant, key: &Key, to_hold: bool) -> Option<Step> {
        // A release also records vipd as the Lease's last writer, which unblocks its Services on every node.
        let take = match to_hold {
            true => Some(Step::Hold),
            false => (self.concerns(key) && self.blocking.contains(key)).then_some(Step::Release),
        };
        let Some(Observed { lease, since, renewed_by_other, .. }) = self.seen.get(key) else { return take };
        let age = now.saturating_duration_since(*since);
        match (lease.author, lease.holder) {
            (Author::Group, _) => None,
            (_, Holder::Nobody) => take,
            (Author::Realm, _) if !to_hold => Some(Step::Release),
            (Author::Realm, _) => take.filter(|_| age >= self.renew_every),
            // kube-vip left it on this node, when vipd took its place.
            (Author::Other, Holder::ThisNode) if !renewed_by_other => take,
            (Author::Other, _) => take.filter(|_| age >= lease.duration),
        }
    }
}
