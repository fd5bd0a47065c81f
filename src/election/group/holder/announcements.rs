//! When the holder announces: at once, then with back-off, then often enough that no switch forgets its MAC.

use std::time::Duration;

use super::reclaim::Reclaim;
use crate::base::BootTime;
use crate::election::group::budget::{Urgency, WINDOW};
use crate::election::group::context::Context;
use crate::election::group::port::Slot;
use crate::election::{Action, Forms, VipIndex, VipSet};

const FIRST_GAP: Duration = Duration::from_millis(500);
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// Others can ask for a round, but no more often than this, and a little less often for each VIP.
const CLOSEST: Duration = Duration::from_millis(100);
const CLOSEST_PER_VIP: Duration = Duration::from_micros(500);
/// At rest, a large group repeats one VIP's announcement this often.
const LARGE_GROUP_SLOT: Duration = Duration::from_millis(2200);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Announcements {
    /// The VIPs of this round that the budget has had no room for yet.
    pending: VipSet,
    /// The VIPs that another host has just drawn clients away from. These are announced before all others.
    contested: VipSet,
    urgent: bool,
    /// Whether rounds wait for slots, in a large group or on a shared port (rule 13). The first two after a move do not.
    uses_slots: bool,
    /// The slot that this round is waiting for. Each slot takes one VIP.
    slot: Option<BootTime>,
    earliest_restart: Option<BootTime>,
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
            earliest_restart: None,
            next_round: now,
            gap: FIRST_GAP,
            reclaim,
        }
    }

    /// Clients may have learnt another MAC.
    pub fn restart(&mut self, now: BootTime) {
        self.next_round = self.earliest_restart.unwrap_or(now);
        (self.urgent, self.uses_slots, self.gap) = (true, false, FIRST_GAP);
        if self.slot.take().is_some() {
            self.pending = VipSet::default();
        }
    }

    /// Rule 11: clients have just learnt a deaf node's MAC for this VIP.
    pub fn counter(&mut self, cx: &Context, vip: VipIndex) {
        let now = cx.now();
        self.contested.insert(vip);
        if cx.settings.is_large() {
            // This node may have missed some of so many announcements.
            self.restart(now);
        } else if self.gap != FIRST_GAP {
            (self.next_round, self.gap) = (now + FIRST_GAP, FIRST_GAP * 2);
        }
    }

    /// Whether a round is waiting for the budget. Routine probes must then pause, or a long round would never finish.
    pub fn is_waiting_for_budget(&self, cx: &Context) -> bool {
        self.slot.is_none() && self.pending.iter().any(|vip| !(self.holds_back(cx) && self.is_routine(vip)))
    }

    /// A holder that does not even see its gateway would only draw clients away from a node that works.
    fn holds_back(&self, cx: &Context) -> bool {
        self.gap != FIRST_GAP && cx.is_deaf() && cx.link.knows_gateway()
    }

    pub fn advance(&mut self, cx: &mut Context) {
        let holds_back = self.holds_back(cx);
        // A paced round of a large group can take minutes, which a new start must not wait for.
        let may_begin = self.pending.is_empty() || self.gap == FIRST_GAP && cx.settings.is_large();
        if may_begin && !holds_back && cx.timer.every(&mut self.next_round, self.gap) {
            self.begin_round(cx);
        }
        if !holds_back && self.reclaim.is_due(&mut cx.timer) {
            self.contested.extend(self.reclaim.solicited());
        }
        let (mut batch, contested) = (VipSet::default(), self.contested);
        let forms = self.forms(cx);
        for vip in contested.iter().chain(self.pending.iter().filter(|vip| !contested.contains(*vip))) {
            let takes_slot = self.slot.filter(|_| !contested.contains(vip));
            if (holds_back && self.is_routine(vip)) || takes_slot.is_some_and(|slot| !cx.due(slot)) {
                break;
            }
            if !self.admit(cx, vip, forms) {
                continue;
            }
            if takes_slot.is_some() {
                self.wait_for_slot(cx);
            }
            batch.insert(vip);
            self.pending.remove(vip);
            self.contested.remove(vip);
        }
        if !batch.is_empty() {
            cx.act(Action::Announce(batch, forms));
            cx.due(self.next_round);
        }
    }

    /// A round may have begun before the holder became deaf, and have waited for a slot or for the budget since.
    fn is_routine(&self, vip: VipIndex) -> bool {
        !self.contested.contains(vip) && (self.slot.is_some() || self.gap > FIRST_GAP * 2)
    }

    fn begin_round(&mut self, cx: &Context) {
        let vips = cx.settings.vips.len();
        self.pending.extend((0..vips as u16).map(VipIndex));
        self.urgent &= self.gap == FIRST_GAP;
        self.uses_slots |= self.gap > FIRST_GAP * 2;
        self.wait_for_slot(cx);
        self.earliest_restart = Some(cx.now() + CLOSEST + CLOSEST_PER_VIP * (vips as u32 - 1));
        self.gap = LONGEST_GAP.min(self.gap * 2);
    }

    /// Whether this round is outside the budget. A large group cannot fit it without keeping clients waiting, and groups
    /// that move together exceed the port's budget anyway.
    fn is_burst(&self, cx: &Context) -> bool {
        !self.uses_slots && (cx.settings.is_large() || cx.warnings.recent(cx.now()).next().is_some())
    }

    /// After a move or in a contest, a few VIPs get only one frame each if that lets them be announced at once.
    fn forms(&self, cx: &Context) -> Forms {
        if !self.contested.is_empty() {
            // The kernel's reply to the rival's probe follows.
            let fits = cx.budget.room_at(3, Urgency::Vital) <= cx.now();
            return if fits || cx.settings.is_large() { Forms::Both } else { Forms::Request };
        }
        if !self.urgent || self.is_burst(cx) {
            return Forms::Both;
        }
        let ipv4 = cx.settings.ipv4_vips();
        // The presence probe follows. On a trunk, each probe of another node costs two replies.
        let fits = || !cx.links.layout.has_trunk && cx.budget.room_at(2 * ipv4 + 1, Urgency::Urgent) <= cx.now();
        if ipv4 == 0 || ipv4 <= 2 && fits() { Forms::Both } else { Forms::Request }
    }

    /// Whether the VIP may be announced now. If so, its frames are counted.
    fn admit(&self, cx: &mut Context, vip: VipIndex, forms: Forms) -> bool {
        let is_ipv4 = cx.settings.vips[usize::from(vip.0)].is_ipv4();
        let frames = if is_ipv4 && forms == Forms::Both { 2 } else { 1 };
        let is_contested = self.contested.contains(vip);
        let is_burst = if is_contested { cx.settings.is_large() } else { self.is_burst(cx) };
        if is_burst {
            // The other nodes wait for the lead VIP's announcement, so that is never put off.
            if vip == VipIndex::LEAD && self.urgent && !is_contested {
                cx.budget.bursts.charge(cx.now(), frames);
                return true;
            }
            return cx.admit_to_burst(frames);
        }
        // Only ARP counts against the budget.
        if !is_ipv4 {
            return true;
        }
        let urgency = match (is_contested, self.urgent) {
            (true, _) => Urgency::Vital,
            (false, true) => Urgency::Urgent,
            (false, false) => Urgency::Routine,
        };
        // A long list must leave room for the presence probe. A new holder's takeover has used most of the budget, so
        // in a contest it must leave room for the kernel's reply to the rival's probe.
        let expects_probe = is_contested && cx.now() - cx.transmitter.tenure_changed < WINDOW;
        let spare = if vip == VipIndex::LEAD || forms == Forms::Request { usize::from(expects_probe) } else { 2 };
        let has_room = cx.has_room(frames + spare, urgency);
        if has_room {
            cx.budget.spend(cx.now(), frames);
        }
        has_room
    }

    fn wait_for_slot(&mut self, cx: &Context) {
        let is_spread = cx.settings.is_large() && !cx.port.is_shared();
        let gap = if is_spread { LARGE_GROUP_SLOT } else { Duration::ZERO };
        let waits = self.uses_slots && (is_spread || cx.port.is_shared());
        self.slot = waits.then(|| cx.port.next_frame(Slot::Announcement, cx.now(), gap));
    }
}
