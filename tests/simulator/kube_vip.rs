//! kube-vip v1.2 in ARP mode at its defaults, with the habits that make a mixed cluster hard.

use crate::election::VipIndex;
use crate::host::Vip;
use crate::store::{Access, Lease};
use crate::world::{NEVER, Nanos, SECOND, World};

const DURATION: Nanos = 15 * SECOND;
const RENEW_DEADLINE: Nanos = 10 * SECOND;
const RETRY: Nanos = 2 * SECOND;
const ANNOUNCE_EVERY: Nanos = 3 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Follower,
    Leader {
        renewed: Nanos,
    },
    /// It has given up, and keeps the address for as long as its release hangs.
    Releasing,
}

#[derive(Clone, Copy, Debug)]
pub struct KubeVip {
    phase: Phase,
    /// The revision that it last read, and when it first did.
    observed: Option<(u64, Nanos)>,
    was_leader: bool,
    next_try: Nanos,
    next_announcement: Nanos,
}

impl KubeVip {
    pub fn next_wake(&self) -> Nanos {
        self.next_try.min(self.next_announcement)
    }
}

impl World {
    pub fn start_kube_vip(&mut self, host: usize) {
        self.set_vip(host, None);
        let next_try = self.now + self.random.within(0..RETRY);
        self.hosts[host].kube_vip = Some(KubeVip {
            phase: Phase::Follower,
            observed: None,
            was_leader: false,
            next_try,
            next_announcement: NEVER,
        });
    }

    /// The release trusts its own stale record, so it can blank a successor's Lease.
    pub fn terminate_kube_vip(&mut self, host: usize) {
        let Some(kube_vip) = self.hosts[host].kube_vip.take() else { return };
        if let Some(lease) = self.store.lease.filter(|_| kube_vip.was_leader && self.hosts[host].store_access.writes())
        {
            self.set_lease(Some(Lease { holder: None, by_vipd: false, duration: SECOND, written: self.now, ..lease }));
        }
        self.set_vip(host, None);
    }

    pub fn wake_kube_vip(&mut self, host: usize) {
        let now = self.now;
        let Some(mut it) = self.hosts[host].kube_vip else { return };
        if it.next_announcement <= now {
            it.next_announcement = now + ANNOUNCE_EVERY;
            self.set_vip(host, Some(Vip { ends: NEVER, is_vipds: false, is_stuck: false }));
            self.announce(host, VipIndex::LEAD, 1);
        } else {
            match it.phase {
                Phase::Releasing => {
                    self.terminate_kube_vip(host);
                    return self.start_kube_vip(host);
                }
                Phase::Leader { renewed } if now - renewed >= RETRY + RENEW_DEADLINE => {
                    let hung = self.hosts[host].store_access == Access::Hung;
                    (it.phase, it.next_try) = (Phase::Releasing, now + if hung { RENEW_DEADLINE } else { 0 });
                }
                Phase::Leader { .. } | Phase::Follower => self.acquire_or_renew(host, &mut it),
            }
        }
        self.hosts[host].kube_vip = Some(it);
    }

    fn acquire_or_renew(&mut self, host: usize, it: &mut KubeVip) {
        let (now, lease, access) = (self.now, self.store.lease, self.hosts[host].store_access);
        it.next_try = now + RETRY + if it.phase == Phase::Follower { self.random.within(0..RETRY * 6 / 5) } else { 0 };
        if !access.reads() {
            return;
        }
        let seen = it.observed.filter(|(revision, _)| *revision == self.store.revision).map_or(now, |(_, at)| at);
        it.observed = Some((self.store.revision, seen));
        it.was_leader = lease.is_some_and(|lease| lease.holder == Some(host));
        let is_free = lease.is_none_or(|lease| lease.holder.is_none() || now - seen >= lease.duration);
        if !access.writes() || !(is_free || it.was_leader) {
            return;
        }
        let term = lease.map_or(0, |lease| lease.term + u64::from(!it.was_leader));
        self.set_lease(Some(Lease { holder: Some(host), by_vipd: false, term, duration: DURATION, written: now }));
        if it.phase == Phase::Follower {
            self.set_vip(host, Some(Vip { ends: NEVER, is_vipds: false, is_stuck: false }));
            it.next_announcement = now + self.random.within(0..ANNOUNCE_EVERY);
        }
        (it.phase, it.was_leader, it.next_try) = (Phase::Leader { renewed: now }, true, now + RETRY);
    }
}
