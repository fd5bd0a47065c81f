//! When the holder announces: at once, then with back-off, then often enough that no switch forgets its MAC.

use std::time::Duration;

use super::reclaim::Reclaim;
use crate::base::BootTime;
use crate::election::group::budget::Urgency;
use crate::election::group::context::Context;
use crate::election::group::port::Slot;
use crate::election::{Action, VipIndex, VipSet};

const FIRST_GAP: Duration = Duration::from_millis(500);
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// Others can ask for an announcement, but no more often than this.
const CLOSEST: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Announcements {
    /// The VIPs of this round that the budget has had no room for yet.
    pending: VipSet,
    /// The VIPs that another host has just drawn clients away from. These are announced before all others.
    contested: VipSet,
    urgent: bool,
    /// Whether rounds wait for the group's slots on a shared port (rule 13). The first two after a move do not.
    uses_slots: bool,
    /// The slot that this round is waiting for. Each slot takes one VIP.
    slot: Option<BootTime>,
    last_round: Option<BootTime>,
    next_round: BootTime,
    gap: Duration,
    pub reclaim: Reclaim,
}

impl Announcements {
    pub fn urgent(now: BootTime) -> Self {
        Self { urgent: true, uses_slots: false, ..Self::routine(now) }
    }

    /// For a VIP that has not moved.
    pub fn routine(now: BootTime) -> Self {
        let (pending, contested, reclaim) = Default::default();
        Self {
            pending,
            contested,
            urgent: false,
            uses_slots: true,
            slot: None,
            last_round: None,
            next_round: now,
            gap: FIRST_GAP,
            reclaim,
        }
    }

    /// Clients may have learnt another MAC.
    pub fn restart(&mut self, now: BootTime) {
        self.next_round = self.last_round.map_or(now, |last| last + CLOSEST);
        (self.urgent, self.uses_slots, self.gap) = (true, false, FIRST_GAP);
        if self.slot.take().is_some() {
            self.pending = VipSet::default();
        }
    }

    /// Rule 11: clients have just learnt a deaf node's MAC for this VIP.
    pub fn counter(&mut self, now: BootTime, vip: VipIndex) {
        self.contested.insert(vip);
        if self.gap != FIRST_GAP {
            (self.next_round, self.gap) = (now + FIRST_GAP, FIRST_GAP * 2);
        }
    }

    /// Whether a round is waiting for the budget. Routine probes must then pause, or a long round would never finish.
    pub fn is_waiting_for_budget(&self) -> bool {
        !self.pending.is_empty() && self.slot.is_none()
    }

    pub fn advance(&mut self, cx: &mut Context) {
        let now = cx.now();
        let all = || (0..cx.settings.vips.len() as u8).map(VipIndex);
        // Only ARP counts against the budget, and each IPv4 VIP takes both forms.
        let ipv4 = all().filter(|vip| cx.settings.vips[usize::from(vip.0)].is_ipv4()).count();
        // A holder that does not even see its gateway would only draw clients away from a node that works.
        let holds_back = self.gap != FIRST_GAP && cx.is_deaf() && cx.link.knows_gateway();
        if self.pending.is_empty() && !holds_back && cx.timer.every(&mut self.next_round, self.gap) {
            all().for_each(|vip| self.pending.insert(vip));
            self.urgent &= self.gap == FIRST_GAP;
            self.uses_slots |= self.gap > FIRST_GAP * 2;
            self.wait_for_slot(cx);
            (self.last_round, self.gap) = (Some(now), LONGEST_GAP.min(self.gap * 2));
        }
        if !holds_back && self.reclaim.is_due(&mut cx.timer) {
            all().skip(ipv4).for_each(|vip| self.contested.insert(vip));
        }
        let urgency = if self.urgent { Urgency::Urgent } else { Urgency::Routine };
        // Groups that move together exceed the port's budget anyway, so pacing would only keep clients waiting.
        let is_unpaced = !self.uses_slots && cx.warnings.recent(now).next().is_some();
        let mut batch = VipSet::default();
        let contested = self.contested;
        for vip in contested.iter().chain(self.pending.iter().filter(|vip| !contested.contains(*vip))) {
            let takes_slot = self.slot.filter(|_| !contested.contains(vip));
            if takes_slot.is_some_and(|slot| holds_back || !cx.due(slot)) {
                break;
            }
            let is_free = is_unpaced && !contested.contains(vip);
            if usize::from(vip.0) < ipv4 && !is_free {
                let urgency = if contested.contains(vip) { Urgency::Vital } else { urgency };
                // A long list must leave room for the presence probe.
                if !cx.has_room(if vip == VipIndex::LEAD { 2 } else { 4 }, urgency) {
                    continue;
                }
                cx.budget.spend(now, 2);
            }
            if takes_slot.is_some() {
                self.wait_for_slot(cx);
            }
            batch.insert(vip);
            self.pending.remove(vip);
            self.contested.remove(vip);
        }
        if !batch.is_empty() {
            cx.act(Action::Announce(batch));
            cx.due(self.next_round);
        }
    }

    fn wait_for_slot(&mut self, cx: &Context) {
        let waits = self.uses_slots && cx.port.is_shared();
        self.slot = waits.then(|| cx.port.next_frame(Slot::Announcement, cx.now(), Duration::ZERO));
    }
}
