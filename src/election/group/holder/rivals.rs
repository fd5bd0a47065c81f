//! Rule 7: resolves conflicts with a second holder, with a foreign host, and over the Lease.

use std::cmp::{Ordering, Reverse};
use std::net::IpAddr;
use std::time::Duration;

use super::Holder;
use crate::base::BootTime;
use crate::election::common::lease::LeaseState;
use crate::election::group::budget::Urgency;
use crate::election::group::context::Context;
use crate::election::group::peers::{Answerer, Peer};
use crate::election::group::port::Slot;
use crate::election::group::receive::Received;
use crate::election::group::search::Target;
use crate::election::timing::{LISTEN, OWNER_MAY_EXPLAIN, REPORT_EVERY};
use crate::election::{Ask, Change, Loss, Owner, Report, VipIndex, Warning};

const RIVALRY_LASTS: Duration = Duration::from_millis(1500);
const RIVAL_YIELDS_WITHIN: Duration = Duration::from_secs(2);
/// Longer than the stall that P4 allows a standby.
const LATE_OBJECTIONS_FOR: Duration = Duration::from_secs(4);

const CHALLENGES: u8 = 3;

/// A host that announced the VIP without a marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Challenger {
    target: Target,
    probes: u8,
    next_probe: BootTime,
}

/// Whether the first holder stays. Swapping the two always gives the opposite answer.
fn prevails(mine: (&Report, IpAddr), theirs: (&Report, IpAddr)) -> bool {
    let lease = match (mine.0.lease_term, theirs.0.lease_term) {
        (Some(mine), Some(theirs)) => theirs.wrapping_sub(mine).cmp(&mine.wrapping_sub(theirs)),
        (mine, theirs) => mine.is_some().cmp(&theirs.is_some()),
    };
    let rest = |(it, address): (&Report, IpAddr)| {
        let lack = it.links.shortfall;
        (Reverse(lack.vips), !it.drained, it.readiness, !lack.unconfigured, it.serving_for, Reverse(address))
    };
    mine.0.has_quorum.cmp(&theirs.0.has_quorum).then(lease).then(rest(mine).cmp(&rest(theirs))) == Ordering::Greater
}

impl Holder {
    pub(super) fn on_rival_report(&mut self, cx: &mut Context, received: &Received) -> Option<Loss> {
        let (now, me) = (cx.now(), cx.link.me()?);
        // Rule 11: clients cannot reach a deaf node, so it is ignored. One that was only alone stops reporting deafness
        // once it sees this node.
        if cx.peers.get(received.from.address).is_some_and(Peer::is_deaf_holder) {
            return None;
        }
        if self.rival_seen.is_none() {
            cx.warn_other_groups(Warning::Rival);
        }
        let loses =
            !received.report.deaf && !prevails((&cx.report(), me.address), (&received.report, received.from.address));
        // A rival that hears other hosts and never yields shows that this node's port sends nothing.
        let is_ignored = !received.report.deaf && cx.settings.require.is_none();
        self.ignored_since = is_ignored.then(|| self.ignored_since.unwrap_or(now));
        if loses || self.ignored_since.is_some_and(|since| now - since >= RIVAL_YIELDS_WITHIN) {
            return Some(Loss::Rival(received.from));
        }
        cx.transmitter.serving_frozen_at.get_or_insert(now);
        if self.rival_seen.replace(now).is_none() {
            cx.send(received.from.address, None, None);
            cx.report_on_link_now();
            if !received.report.deaf {
                self.announcements.restart(now);
            }
        }
        None
    }

    /// A standby still hears the holder that this node found silent, and was too slow to object to the claim. A Lease or
    /// a quorum ends that by itself, and both holders would let go if this one did too.
    pub(super) fn on_late_objection(&self, cx: &Context) -> Option<Loss> {
        let is_new = cx.now() - cx.transmitter.tenure_changed < LATE_OBJECTIONS_FOR;
        let has_no_arbiter = cx.settings.require.is_none() && !cx.lease.answers(cx.now());
        self.silent_predecessor.filter(|_| is_new && has_no_arbiter).map(Loss::Rival)
    }

    pub fn on_announcement(&mut self, cx: &mut Context, from: Target) {
        let now = cx.now();
        // Its announcements would be dropped, and would use up the frames that its offer needs.
        if self.handover.is_leaving_as_unreachable() {
            return;
        }
        // A MAC that is not known may be the deaf node's, as a node has another on each link. A rival that is not deaf
        // would answer in turn, until neither had a frame left for the presence probe that settles the matter.
        let is_known = cx.peers.iter().any(|peer| peer.node.mac == from.mac);
        if cx.peers.live(now).any(|peer| peer.report.deaf && (peer.node.mac == from.mac || !is_known)) {
            return self.announcements.counter(cx, from.vip);
        }
        if cx.identify(from.mac) == Answerer::ForeignHost && self.challenger.is_none() {
            // A vipd rival's marker follows its announcement, so give that time to come.
            self.challenger = Some(Challenger { target: from, probes: 0, next_probe: now + LISTEN });
        }
        if self.last_countered.is_none_or(|last| now - last >= REPORT_EVERY) && !yields_to_foreign_hosts(cx) {
            self.last_countered = Some(now);
            self.announcements.restart(now);
        }
    }

    pub fn on_answer(&mut self, cx: &mut Context, from: Target) -> Option<Loss> {
        if cx.identify(from.mac) != Answerer::ForeignHost {
            return None;
        }
        let challenged = self.challenger.take_if(|it| it.target.mac == from.mac && it.probes > 0).is_some();
        if challenged && yields_to_foreign_hosts(cx) {
            return Some(Loss::ForeignHost(from.mac));
        }
        cx.conflict(from.mac, from.vip, None);
        None
    }

    pub(super) fn watch_rivals(&mut self, cx: &mut Context) {
        let now = cx.now();
        if self.rival_seen.take_if(|seen| cx.due(*seen + RIVALRY_LASTS)).is_some() {
            (cx.transmitter.serving_frozen_at, self.ignored_since) = (None, None);
            self.announcements.restart(now);
        }
        if self.contested.take_if(|seen| cx.due(*seen + RIVALRY_LASTS)).is_some() {
            cx.log(Change::RivalYielded);
        }
        let Some(challenger) = &mut self.challenger else { return };
        if !cx.due(challenger.next_probe) {
            return;
        }
        if challenger.probes == CHALLENGES || cx.identify(challenger.target.mac) != Answerer::ForeignHost {
            self.challenger = None;
            self.announcements.restart(now);
        } else if cx.has_room(1, Urgency::Routine) {
            cx.frame(Some(challenger.target.mac), Ask::Vip(challenger.target.vip), None);
            (challenger.probes, challenger.next_probe) = (challenger.probes + 1, now + cx.intervals.heartbeat);
            cx.due(challenger.next_probe);
        }
    }

    /// The presence probe finds other hosts that answer for the lead VIP. This asks for the rest, one at a time.
    pub(super) fn probe_other_vips(&mut self, cx: &mut Context) {
        let (others, (last, sent)) = (cx.settings.vips.len() as u16 - 1, self.last_probe);
        if others > 0 && cx.due(cx.port.next_frame(Slot::Probe, sent, REPORT_EVERY)) && cx.has_room(1, Urgency::Routine)
        {
            self.last_probe = (VipIndex(last.0 % others + 1), cx.now());
            cx.frame(None, Ask::Vip(self.last_probe.0), None);
            cx.due(cx.port.next_frame(Slot::Probe, cx.now(), REPORT_EVERY));
        }
    }

    /// Rule 6: writes the Lease if this holder may, and lets go if a later term names another node.
    pub(super) fn keep_lease(&mut self, cx: &mut Context) -> Option<Loss> {
        let (now, state) = (cx.now(), cx.lease_state());
        if self.lease_found.is_none() || !cx.lease.names_another() {
            self.lease_found = cx.lease.tenure();
        }
        // A node that sees nobody, or that nobody sees, may be the one that is cut off.
        let connected =
            cx.peers.iter().any(|peer| peer.last_seen >= cx.transmitter.tenure_changed && !peer.report.deaf);
        let may_write = match state {
            LeaseState::Unknown | LeaseState::Unreadable => return None,
            LeaseState::Free | LeaseState::Mine => true,
            LeaseState::Peer(owner) if cx.lease.may_succeed(owner) => {
                if !connected && !cx.lease.missed_renewal(&mut cx.timer) {
                    return None;
                }
                true
            }
            // A deaf node may reach the store over another link, but clients cannot reach it.
            LeaseState::Peer(owner) if cx.peers.get(owner).is_some_and(|it| it.is_live(now) && it.is_deaf_holder()) => {
                return None;
            }
            LeaseState::Peer(owner) => cx.denies_holding(owner),
            LeaseState::Foreign => false,
        };
        if may_write {
            cx.hold_lease();
            return None;
        }
        let is_later = cx.lease.tenure() != self.lease_found && cx.lease.owner_is_active;
        let may_explain = matches!(cx.lease.tenure(), Some((Owner::Vipd(owner), _))
            if cx.peers.get(owner).is_some_and(|peer| peer.is_live(now)));
        (is_later && (!may_explain || cx.due(cx.lease.owner_since + OWNER_MAY_EXPLAIN))).then_some(Loss::LeaseTaken)
    }
}

/// Whether to give the VIP up to a foreign host. The holder keeps it only if the Lease is, or is about to be, its own.
fn yields_to_foreign_hosts(cx: &mut Context) -> bool {
    !(matches!(cx.lease_state(), LeaseState::Mine | LeaseState::Free) && cx.lease.answers(cx.now()))
}
