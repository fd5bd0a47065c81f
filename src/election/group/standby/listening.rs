//! Rule 3: a node that has just started, or whose link has just come back, listens before it probes.
//!
//! A holder without UDP shows itself only by its presence probes, and its kernel can afford only a few answers. So the
//! node listens for as long as one of those takes, unless nothing suggests that there is a holder.

use super::{Precedence, Standby};
use crate::base::BootTime;
use crate::election::Role;
use crate::election::group::budget::Urgency;
use crate::election::group::context::Context;
use crate::election::group::holder::{FIRST_FRAMES, is_fit};
use crate::election::group::peers::Peer;
use crate::election::group::search::Turn;
use crate::election::timing::SHORT_LISTEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Listening {
    /// A port may have carrier before it forwards. One that had it before the daemon started is assumed to forward.
    assumes_forwarding: bool,
    /// When this node released the VIP because it lost carrier or its own address.
    pub link_lost: Option<BootTime>,
}

impl Listening {
    pub const AT_START: Self = Self { assumes_forwarding: true, link_lost: None };

    pub fn after_link_loss(link_lost: Option<BootTime>) -> Self {
        Self { assumes_forwarding: false, link_lost }
    }

    /// Whether the holder that other nodes still see is this one, as its last heartbeat is not overdue yet.
    pub fn is_still_seen(self, cx: &Context) -> bool {
        self.link_lost.is_some_and(|lost| cx.now() - lost < cx.intervals.overdue())
    }

    /// Since when silence on the link means something.
    fn since(self, cx: &Context) -> Option<BootTime> {
        // A holder that was alone has no successor that could take the VIP unheard.
        let was_alone = self.link_lost.is_some_and(|lost| cx.peers.live(lost).next().is_none());
        let is_forwarding = self.assumes_forwarding || was_alone || cx.link.has_seen_traffic();
        is_forwarding.then(|| cx.link.listening_since())
    }
}

impl Standby {
    /// Whether this node has listened for long enough to probe.
    pub(super) fn has_listened(&self, cx: &mut Context, turn: Turn) -> bool {
        let is_informed = self.followed.is_some() || self.claim.is_some() || self.precedence == Precedence::Invited;
        if is_informed || cx.due(cx.link.listened_by()) {
            return true;
        }
        // Peers that frames do not reach are asked by UDP, and their answers may take longer.
        let Some(since) = self.listening.since(cx).filter(|_| !cx.links.layout.has_remote_peers) else { return false };
        let shows_holder =
            |peer: &Peer| peer.report.role == Role::Holder || (peer.report.sees_holder && peer.last_seen >= since);
        let may_be_held = cx.now() < cx.transmitter.sees_holder_until || cx.peers.live(cx.now()).any(shows_holder);
        !may_be_held && turn.delay.is_zero() && cx.due(since + SHORT_LISTEN)
    }

    /// An early probe was answered. This node listens on to learn by whom, and its reports make others do the same.
    pub(super) fn listen_in_full(&self, cx: &mut Context) {
        if self.followed.is_none() && self.precedence != Precedence::Invited {
            cx.transmitter.sees_holder_until = cx.transmitter.sees_holder_until.max(cx.link.listened_by());
        }
    }

    /// The link is back on a node that held the VIP. It must not object to a successor that is about to take over.
    pub(super) fn make_way_for_successor(&self, cx: &mut Context) {
        let can_succeed = |peer: &Peer| is_fit(&peer.report, &cx.report());
        if let Some(lost) = self.listening.link_lost.filter(|_| cx.peers.candidates(cx.now()).any(can_succeed)) {
            cx.abstains_until = cx.abstains_until.max(lost + cx.intervals.reply_window());
        }
    }

    /// Rule 1: a holder whose link is back before anybody else could act claims the VIP again at once.
    pub(super) fn resume_after_link_loss(&mut self, cx: &mut Context) {
        let Some(lost) = self.listening.link_lost.filter(|_| self.precedence != Precedence::Invited) else { return };
        // A second claimant would split the votes, so with a quorum the successor must not have begun to claim.
        let is_soon = cx.now() - lost < cx.intervals.tenths(if cx.quorum.is_some() { 10 } else { 20 });
        let is_unopposed = cx.now() >= self.holds_off_until;
        if is_soon
            && is_unopposed
            && self.listening.since(cx).is_some()
            && cx.has_room(1 + FIRST_FRAMES, Urgency::Urgent)
        {
            self.search.assume_silence(cx.now());
            (self.precedence, cx.abstains_until) = (Precedence::Invited, cx.now());
        }
    }
}
