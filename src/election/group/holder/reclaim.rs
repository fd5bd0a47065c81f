//! Takes an IPv6 VIP's port binding back after an ordinary solicitation. OVN binds the VIP to whichever member sent
//! one, and only a later advertisement binds it back. The kernel's own answer comes too early for that.

use std::time::Duration;

use crate::base::BootTime;
use crate::election::common::timer::Timer;
use crate::election::{VipIndex, VipSet};

/// When the holder advertises, counted from the solicitation. The asker's hypervisor may be slow to record its claim,
/// and OVN since 25.09 refuses the next claim for up to 10 s.
const AFTER_MILLIS: [u64; 6] = [5, 50, 500, 2000, 7000, 11_000];
/// A foreign host may be a member that runs no vipd yet. Usually it is one of many clients, so the series restarts for
/// foreign hosts at most this often.
const FOREIGN_HOSTS_APART: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Reclaim {
    /// When the series under way began, and how many of its advertisements have been sent.
    series: Option<(BootTime, usize)>,
    /// When the series that will replace it begins.
    next: Option<BootTime>,
    /// The VIPs that were solicited lately. Each stays for one or two whole series, as series may follow one another
    /// without end.
    newer: VipSet,
    older: VipSet,
    newer_since: BootTime,
}

impl Reclaim {
    pub fn solicited_by_peer(&mut self, now: BootTime, vip: VipIndex) {
        self.remember(now, vip);
        self.next = Some(self.next.map_or(now, |next| next.min(now)));
    }

    pub fn solicited_by_foreign_host(&mut self, now: BootTime, vip: VipIndex) {
        self.remember(now, vip);
        self.next.get_or_insert(self.series.map_or(now, |(began, _)| now.max(began + FOREIGN_HOSTS_APART)));
    }

    fn remember(&mut self, now: BootTime, vip: VipIndex) {
        if now - self.newer_since > FOREIGN_HOSTS_APART + Duration::from_millis(AFTER_MILLIS[AFTER_MILLIS.len() - 1]) {
            (self.older, self.newer_since) = (std::mem::take(&mut self.newer), now);
        }
        self.newer.insert(vip);
    }

    pub fn solicited(&self) -> impl Iterator<Item = VipIndex> {
        self.newer.iter().chain(self.older.iter())
    }

    /// Whether to advertise now. Those that a stall has missed count as one.
    pub fn is_due(&mut self, timer: &mut Timer) -> bool {
        let mut due = |began: BootTime, millis: u64| timer.due(began + Duration::from_millis(millis));
        if let Some(began) = self.next.take_if(|began| due(*began, AFTER_MILLIS[0])) {
            self.series = Some((began, 0));
        }
        let Some((began, sent)) = self.series else { return false };
        let ripe = AFTER_MILLIS[sent..].iter().take_while(|millis| due(began, **millis)).count();
        self.series = (sent + ripe < AFTER_MILLIS.len()).then_some((began, sent + ripe));
        ripe > 0
    }
}
