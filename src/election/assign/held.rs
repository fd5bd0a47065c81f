//! The addresses that this node has on its link. It refreshes their lifetimes (rule 1) and announces them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Bound::{self, Excluded, Unbounded};
use std::time::Duration;

use super::context::Context;
use super::{Action, BATCH};
use crate::base::BootTime;
use crate::election::timing::{LAPSES_AFTER, REFRESH_EVERY};

/// The gaps between an address's announcements. They end, so that nothing is sent for an address at rest.
const ANNOUNCE_GAPS: [Duration; 3] = [Duration::from_millis(500), Duration::from_millis(1500), Duration::from_secs(10)];
/// However often somebody removes an address, it is put back no more often than this.
const RESTORE_EVERY: Duration = Duration::from_millis(100);
/// Refreshing thousands of addresses keeps the kernel from adding others, for which clients wait. With this delay, a stall
/// of 3 s still lets no address lapse (P4).
const REFRESH_MAY_WAIT: Duration = Duration::from_millis(600);
const RECLAIM_AFTER: Duration = Duration::from_millis(5);
const ANNOUNCE_ALL_EVERY: Duration = Duration::from_millis(500);
/// An address is defended at once, but only a few times in a row. Then two hosts that both defend it slow down to this.
const DEFEND_EVERY: Duration = Duration::from_secs(1);
const DEFENCES_IN_A_ROW: u32 = 4;

#[derive(Default)]
struct Announcing {
    announced: usize,
    announce_at: Option<BootTime>,
    /// When the last defence would have been, if all had been [`DEFEND_EVERY`] apart.
    defended: BootTime,
}

impl Announcing {
    fn next_defence(&self) -> BootTime {
        self.defended - DEFEND_EVERY * (DEFENCES_IN_A_ROW - 1)
    }
}

#[derive(Clone, Copy)]
struct RefreshRound {
    began: BootTime,
    /// Where the next batch starts.
    from: Bound<IpAddr>,
}

#[derive(Default)]
pub struct HeldAddresses {
    held: BTreeMap<IpAddr, Announcing>,
    /// Left by another process. They are not refreshed unless the table confirms them.
    leftovers: BTreeSet<IpAddr>,
    /// No held address was last refreshed before this.
    refreshed: BootTime,
    round: Option<RefreshRound>,
    one_is_missing: bool,
    announcements: BTreeSet<(BootTime, IpAddr)>,
    announce_all: bool,
    announced_all: BootTime,
}

impl HeldAddresses {
    pub fn len(&self) -> usize {
        self.held.len() + self.leftovers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.held.contains_key(&address)
    }

    /// Whether `address` is on the link, either held or as a leftover.
    pub fn has(&self, address: IpAddr) -> bool {
        self.holds(address) || self.leftovers.contains(&address)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.held.keys().chain(&self.leftovers).copied()
    }

    pub fn leftovers(&self) -> impl Iterator<Item = IpAddr> {
        self.leftovers.iter().copied()
    }

    /// The address that others probe to see whether this node's kernel is alive. It is refreshed first, so it is on the
    /// link if any address is.
    pub fn probe_address(&self) -> Option<IpAddr> {
        self.held.keys().next().copied()
    }

    pub fn found(&mut self, address: IpAddr) {
        if !self.holds(address) {
            self.leftovers.insert(address);
        }
    }

    pub fn gone(&mut self, address: IpAddr) {
        self.leftovers.remove(&address);
        self.one_is_missing |= self.holds(address);
    }

    pub fn take(&mut self, cx: &mut Context, addresses: Vec<IpAddr>, by: BootTime) {
        if self.held.is_empty() {
            (self.refreshed, self.round) = (cx.now(), None);
        }
        for &address in &addresses {
            self.leftovers.remove(&address);
            self.held.entry(address).or_default();
            self.announce_by(address, cx.now());
        }
        cx.reception.start_test(cx.now(), cx.link.knows_gateway());
        cx.actions.push(Action::Take { addresses, by });
        // The announcement waits for the next turn, before which a failure to take is reported.
        cx.timer.again();
    }

    pub fn release(&mut self, cx: &mut Context, mut addresses: Vec<IpAddr>) {
        addresses.retain(|address| {
            let held = self.held.remove(address);
            if let Some(Announcing { announce_at: Some(at), .. }) = held {
                self.announcements.remove(&(at, *address));
            }
            held.is_some() | self.leftovers.remove(address)
        });
        cx.actions.extend(addresses.chunks(BATCH).map(|batch| Action::Release(batch.to_vec())));
    }

    /// Whether the kernel may have removed addresses, which another node may have taken since.
    pub fn has_lapsed(&self, now: BootTime) -> bool {
        !self.held.is_empty() && now >= self.refreshed + LAPSES_AFTER
    }

    pub fn announce_by(&mut self, address: IpAddr, time: BootTime) {
        let Some(held) = self.held.get_mut(&address).filter(|held| held.announce_at.is_none_or(|at| time < at)) else {
            return;
        };
        if let Some(later) = held.announce_at.replace(time) {
            self.announcements.remove(&(later, address));
        }
        self.announcements.insert((time, address));
    }

    /// Whether `address` has been announced against another host several times in a row.
    pub fn is_disputed(&self, now: BootTime, address: IpAddr) -> bool {
        self.held.get(&address).is_some_and(|held| now < held.next_defence())
    }

    /// Another host announced `address`, so clients send to that host until this node has announced it again.
    pub fn defend(&mut self, now: BootTime, address: IpAddr) {
        let Some(held) = self.held.get_mut(&address) else { return };
        let time = now.max(held.next_defence());
        if held.announce_at.is_none_or(|at| time < at) {
            held.defended = held.defended.max(now) + DEFEND_EVERY;
            self.announce_by(address, time);
        }
    }

    /// OVN binds an address to whichever member solicited it, and only a later advertisement binds it back.
    pub fn solicited(&mut self, now: BootTime, address: IpAddr) {
        self.held.entry(address).and_modify(|held| held.announced = 0);
        self.announce_by(address, now + RECLAIM_AFTER);
    }

    pub fn announce_all(&mut self) {
        self.announce_all = true;
    }

    pub fn announce(&mut self, cx: &mut Context) {
        if self.announce_all && cx.timer.due(self.announced_all + ANNOUNCE_ALL_EVERY) {
            (self.announce_all, self.announced_all) = (false, cx.now());
            for address in self.addresses().collect::<Vec<_>>() {
                self.announce_by(address, cx.now());
            }
        }
        if self.announcements.is_empty() || !cx.timer.due(cx.reception.announce_from()) {
            return;
        }
        // A node that may be deaf disturbs the real holders only once.
        let gaps = if cx.reception.gateway_is_silent() { &[][..] } else { &ANNOUNCE_GAPS };
        let mut batch = Vec::new();
        while let Some(&(at, address)) = self.announcements.first().filter(|(at, _)| cx.timer.due(*at)) {
            if batch.len() == BATCH {
                cx.timer.again();
                break;
            }
            if !cx.take_frames(if address.is_ipv4() { 2 } else { 1 }) {
                break;
            }
            self.announcements.remove(&(at, address));
            let Some(held) = self.held.get_mut(&address) else { continue };
            held.announce_at = gaps.get(held.announced).map(|gap| cx.now() + *gap);
            held.announced = held.announced.saturating_add(1);
            self.announcements.extend(held.announce_at.map(|at| (at, address)));
            batch.push(address);
        }
        if !batch.is_empty() {
            cx.actions.push(Action::Announce(batch));
        }
    }

    /// Refreshes one batch a turn. A round begins later while this node `has_more_to_take`.
    pub fn refresh(&mut self, cx: &mut Context, has_more_to_take: bool) {
        let usual = if has_more_to_take { REFRESH_EVERY + REFRESH_MAY_WAIT } else { REFRESH_EVERY };
        let period = if self.one_is_missing { RESTORE_EVERY } else { usual };
        if self.round.is_none() && !self.held.is_empty() && cx.timer.due(self.refreshed + period) {
            (self.round, self.one_is_missing) = (Some(RefreshRound { began: cx.now(), from: Unbounded }), false);
        }
        let Some(RefreshRound { began, from }) = self.round else { return };
        let addresses: Vec<_> = self.held.range((from, Unbounded)).map(|(address, _)| *address).take(BATCH).collect();
        if let Some(&last) = addresses.last() {
            self.round = Some(RefreshRound { began, from: Excluded(last) });
            cx.actions.push(Action::Refresh { addresses, by: self.refreshed + LAPSES_AFTER });
        } else {
            (self.refreshed, self.round) = (began, None);
        }
        cx.timer.again();
    }
}
