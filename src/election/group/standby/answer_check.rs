//! Rule 12: the successor checks that the holder answers for each VIP, as a client would need it to.
//!
//! Heartbeats come from the holder's own address. They still arrive when its port drops everything from a VIP.

use std::time::Duration;

use crate::base::BootTime;
use crate::election::group::budget::Urgency;
use crate::election::group::context::Context;
use crate::election::group::port::Slot;
use crate::election::group::search::PROBES;
use crate::election::{Node, Note, VipIndex, VipSet};

/// How many probes must be lost before that is reported to the holder, and how far apart they are.
struct Retries {
    probes: u8,
    gap: Duration,
}

/// For a VIP that this holder has not yet been seen to announce or answer for.
const UNPROVEN: Retries = Retries { probes: 3, gap: Duration::from_millis(150) };
/// For one that has worked. Random loss must not move it, however long it is checked, and the probes must leave
/// room in the frame budget for a failover.
const PROVEN: Retries = Retries { probes: 8, gap: Duration::from_millis(400) };
/// The further probes that report that the earlier ones went unanswered.
const UNANSWERED_NOTES: u8 = 4;
const UNPROVEN_EVERY: Duration = Duration::from_secs(1);
const PROVEN_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AnswerCheck {
    /// The VIPs from which this holder's frames have arrived.
    proven: VipSet,
    /// The VIP that is being checked, or is next.
    vip: VipIndex,
    /// The VIP that had the last routine check.
    rotation: u16,
    unanswered: u8,
    next_probe: BootTime,
}

impl AnswerCheck {
    /// `announced` are the VIPs that the holder announced before it reported that it holds them.
    pub fn new(cx: &Context, announced: VipSet) -> Self {
        let next_probe = cx.now() + UNPROVEN.gap;
        let mut check = Self { proven: announced, vip: VipIndex::LEAD, rotation: 0, unanswered: 0, next_probe };
        if announced.contains(VipIndex::LEAD) {
            check.move_on(cx);
        }
        check
    }

    pub fn has_proven_all(&self, cx: &Context) -> bool {
        self.proven.len() == cx.settings.vips.len()
    }

    pub fn awaits(&self, vip: VipIndex) -> bool {
        self.vip == vip && self.unanswered > 0
    }

    /// An answer or an announcement came from `vip`.
    pub fn prove(&mut self, cx: &mut Context, holder: Node, vip: VipIndex) {
        let has_changed = !self.proven.contains(vip);
        self.proven.insert(vip);
        if self.awaits(vip) || (has_changed && self.vip == vip) {
            self.move_on(cx);
        }
        let all_proven = self.proven.len() == cx.settings.vips.len();
        if all_proven && cx.peers.get(holder.address).is_some_and(|peer| peer.report.unreachable) {
            cx.send_to(holder, cx.way_to(holder.address), Some(Note::Answered));
        }
    }

    /// Restarts the count, because lost probes prove nothing while heartbeats are lost too.
    pub fn pause(&mut self, cx: &Context) {
        self.unanswered = 0;
        // A routine check waits for its next slot, or a node that became the successor would send all its groups' at once.
        if self.next_probe < cx.now() && self.proven.contains(self.vip) {
            self.next_probe = cx.port.next_frame(Slot::Probe, cx.now(), Duration::ZERO);
        }
    }

    /// Sends the next probe if it is due.
    pub fn advance(&mut self, cx: &mut Context, holder: Node) {
        if !cx.due(self.next_probe) {
            return;
        }
        let retries = if self.proven.contains(self.vip) { PROVEN } else { UNPROVEN };
        if self.unanswered >= PROBES {
            cx.unverified.clear(self.vip);
        }
        if self.unanswered >= retries.probes + UNANSWERED_NOTES {
            self.proven.remove(self.vip);
            self.move_on(cx);
        } else if cx.has_room(1, Urgency::Routine) {
            // The other VIPs may be on links where the holder has another MAC.
            let to = (self.vip == VipIndex::LEAD).then_some(holder.mac);
            cx.frame(to, cx.links.probe(self.vip, 0), (self.unanswered >= retries.probes).then_some(Note::Unanswered));
            (self.unanswered, self.next_probe) = (self.unanswered + 1, cx.now() + retries.gap);
        }
        cx.due(self.next_probe);
    }

    fn move_on(&mut self, cx: &Context) {
        let vips = cx.settings.vips.len() as u16;
        let unproven = (self.vip.0 + 1..vips).map(VipIndex).find(|vip| !self.proven.contains(*vip));
        if unproven.is_none() {
            self.rotation = (self.rotation + 1) % vips;
        }
        self.vip = unproven.unwrap_or(VipIndex(self.rotation));
        let interval = if unproven.is_some() { UNPROVEN_EVERY } else { PROVEN_EVERY };
        self.next_probe = cx.port.next_frame(Slot::Probe, cx.now(), interval);
        self.unanswered = 0;
    }
}
