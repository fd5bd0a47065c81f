//! Rule 8: a planned move. The holder offers the VIP, the successor acknowledges, and the holder releases it and sends
//! "go".

use std::cmp::Reverse;
use std::time::Duration;

use crate::base::BootTime;
use crate::election::group::budget::Urgency;
use crate::election::group::context::Context;
use crate::election::group::peers::Peer;
use crate::election::group::receive::Received;
use crate::election::group::transmit::Via;
use crate::election::timing::{PRESENCE_EVERY, REPORT_EVERY};
use crate::election::{Ask, Cause, Node, Note, Readiness, Report, Stop, Tag, Ticket};

const SHORTEST_OFFER: Duration = Duration::from_millis(100);
/// Two `Unanswered` notes that arrive closer together than this are copies of one frame.
const NOTES_APART: Duration = Duration::from_millis(50);
/// How long a holder that cannot serve waits before it tries a node that was unreachable.
const RETRY_UNREACHABLE_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Offer {
    pub to: Node,
    pub via: Via,
    pub ticket: Ticket,
    pub cause: Cause,
    expires: BootTime,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Handover {
    offer: Option<Offer>,
    /// Set while there is a reason for a move: the earliest time for an offer.
    offer_from: Option<BootTime>,
    /// `vipd move`: to whom, and until when the request stands.
    request: Option<(Option<Tag>, BootTime)>,
    last_unanswered_note: Option<BootTime>,
    /// This node has been found unreachable since it took the VIP, and not only before.
    found_unreachable: bool,
}

/// Whether a standby may be given the VIP when nothing forces the holder to give it up.
pub fn is_fit(standby: &Report, holder: &Report) -> bool {
    let (theirs, mine) = (standby.links.shortfall, holder.links.shortfall);
    let is_healthier = holder.drained || standby.readiness > holder.readiness;
    let serves_as_much = theirs <= mine || (theirs.vips == mine.vips && is_healthier);
    standby.able && serves_as_much && !standby.drained && standby.readiness >= holder.readiness
}

impl Handover {
    pub fn request(&mut self, now: BootTime, to: Option<Tag>) {
        self.request = Some((to, now + REPORT_EVERY));
    }

    /// Rule 12: a probe reports that earlier ones went unanswered. This one has certainly reached the kernel, so a
    /// second such probe shows that the kernel's answers are what is lost.
    pub fn on_unanswered(&mut self, cx: &mut Context) {
        let last = self.last_unanswered_note.replace(cx.now());
        if last.is_some_and(|last| (NOTES_APART..PRESENCE_EVERY).contains(&(cx.now() - last))) {
            (self.found_unreachable, cx.unreachable) = (true, true);
        }
    }

    pub fn on_answered(&mut self, cx: &mut Context) {
        (self.found_unreachable, cx.unreachable) = (false, false);
    }

    /// Whether this node has been found unreachable, and has a node to offer the VIP to.
    pub fn is_leaving_as_unreachable(&self) -> bool {
        self.found_unreachable && self.offer_from.is_some()
    }

    /// Cancels the offer after a stall. An acknowledgement that queued up meanwhile is too old for a valid "go".
    pub fn withdraw(&mut self) {
        self.offer = None;
    }

    /// Why the VIP should move to `peer`, if it should.
    fn cause(&self, cx: &Context, mine: &Report, peer: &Peer) -> Option<Cause> {
        let (now, theirs) = (cx.now(), &peer.report);
        let asked = |(to, until): (Option<Tag>, _)| now < until && to.is_none_or(|to| to == peer.node.address.into());
        let named = self.request.is_some_and(|request| request.0.is_some() && asked(request));
        let unreachable = self.found_unreachable && mine.unreachable;
        let unhealthy = cx.health.is_worse_than(now, theirs, peer.last_seen);
        let worth_a_retry =
            (unreachable || unhealthy) && now - cx.transmitter.tenure_changed >= RETRY_UNREACHABLE_AFTER;
        // A holder that has only lost an address of its own still serves, so it needs a successor that is fit.
        let (their_lack, my_lack) = (theirs.links.shortfall, mine.links.shortfall);
        let is_better_off = their_lack.vips < my_lack.vips || (their_lack < my_lack && is_fit(theirs, mine));
        match cx.stopping {
            // Only a datagram can pass the majority's support on.
            _ if cx.quorum.is_some() && !peer.udp_works(now) => None,
            Some((Stop::LeaveAlone, _)) if theirs.readiness != Readiness::Ready && cx.settings.require.is_none() => {
                None
            }
            Some(_) => Some(Cause::Stopping),
            None if cx.settings.witness => Some(Cause::Witness),
            None if theirs.unreachable && !named && !worth_a_retry => None,
            None if unreachable => Some(Cause::Unreachable),
            None if is_better_off && now >= cx.links.settles_at => Some(Cause::LostLink),
            None if !is_fit(theirs, mine) => None,
            None if self.request.is_some_and(asked) => Some(Cause::Asked),
            None if cx.drained => Some(Cause::Drained),
            None if unhealthy => Some(Cause::Unhealthy),
            None if cx.health.awaits_first_result() => None,
            None if theirs.wants && theirs.readiness == Readiness::Ready && theirs.priority > mine.priority => {
                Some(Cause::Preempted)
            }
            None => None,
        }
    }

    /// Makes an offer if there is a reason to. Returns whether any node qualifies for one.
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        let now = cx.now();
        if let Some(offer) = self.offer {
            if !cx.due(offer.expires) {
                return true;
            }
            self.offer = None;
            if let Some(peer) = cx.peers.get_mut(offer.to.address) {
                peer.passed_over_until = now + PRESENCE_EVERY;
            }
        }
        let mine = cx.report();
        let successors = cx.peers.candidates(now).filter_map(|peer| Some((*peer, self.cause(cx, &mine, peer)?)));
        let best = successors.max_by_key(|(peer, cause)| {
            // A node that is slow to answer is passed over only for one that is as ready.
            (
                *cause == Cause::Asked,
                !peer.report.unreachable,
                Reverse(peer.report.links.shortfall.vips),
                !peer.report.drained,
                peer.report.readiness,
                !peer.report.links.shortfall.unconfigured,
                now >= peer.passed_over_until,
                peer.rank(),
            )
        });
        self.offer_from = best.map(|_| self.offer_from.unwrap_or(now + cx.port.offer_delay()));
        let Some(((peer, cause), offer_from)) = best.zip(self.offer_from) else { return false };
        let by_udp = peer.confirmed.is_some_and(|sent| now - sent < cx.intervals.reply_window())
            && cx.way_to(peer.node.address) == Via::Udp;
        // The search for the fault has used most of the budget.
        let urgency = if cause == Cause::LostLink { Urgency::Vital } else { Urgency::Urgent };
        let via = if by_udp { Via::Udp } else { Via::Link };
        if cx.due(peer.passed_over_until.max(offer_from)) && (by_udp || cx.has_room(2 * cx.links.copies(), urgency)) {
            let ticket = Ticket((cx.transmitter.stamp(now).0 >> 20) as u16);
            let expires = now + SHORTEST_OFFER.max(cx.intervals.heartbeat);
            match via {
                Via::Udp => cx.send(peer.node.address, Some(Note::Offer(ticket)), None),
                Via::Link => cx.frame(Some(peer.node.mac), Ask::Nothing, Some(Note::Offer(ticket))),
            }
            cx.due(expires);
            self.offer = Some(Offer { to: peer.node, via, ticket, cause, expires });
        }
        true
    }

    /// The offer that this message accepts, if the reason for it still holds.
    pub fn accepted(&mut self, cx: &Context, received: &Received) -> Option<Offer> {
        let offer = self
            .offer
            .take_if(|offer| offer.to == received.from && received.note == Some(Note::Accept(offer.ticket)))?;
        let cause = self.cause(cx, &cx.report(), cx.peers.get(received.from.address)?)?;
        Some(Offer { cause, ..offer })
    }
}
