//! The standby: follows the holder, and probes the link when the holder is no longer seen.

mod answer_check;
mod claim;
mod expiry;
mod listening;
mod receive;
mod two_holders;

use std::net::IpAddr;
use std::time::Duration;

use self::answer_check::AnswerCheck;
use self::expiry::Expiry;
use self::listening::Listening;
use self::two_holders::TwoHolders;
use super::budget::WINDOW;
use super::context::Context;
use super::peers::{Answerer, Peer};
use super::search::{Finding, Search, Target, Turn};
use crate::base::{BootTime, Mac};
use crate::election::common::lease::LeaseState;
use crate::election::timing::{FOREIGN_HOST_WAIT, KERNEL_PROBE_EVERY, PRESENCE_OVERDUE, RANK_DELAY, REPORT_EVERY};
use crate::election::{Action, Change, Gain, Loss, Node, Role, Tag, Ticket, VipIndex, VipSet, Wait};

/// The decision to become the holder.
#[derive(Clone, Copy, Debug)]
pub struct Promotion {
    pub gain: Gain,
    /// With `--require quorum`, when the support that it starts with ends.
    pub supported_until: Option<BootTime>,
}

/// What a standby knows of the holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Followed {
    pub node: Node,
    pub since: BootTime,
    /// Its heartbeats come by UDP, and the next is not overdue until then.
    udp_until: BootTime,
    /// This node was running when the holder's next message became overdue, so the delay is not its own.
    is_overdue: bool,
    check: AnswerCheck,
}

/// How long this node waits for others before it claims a vacant VIP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Precedence {
    /// It waits for every node of better rank.
    InTurn,

    /// A node of worse rank tried to take the VIP, or this node has just handed it over.
    Preferred,
    /// The VIP was offered to it, or was its own a moment ago. It waits for no other node.
    Invited,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Standby {
    search: Search,
    listening: Listening,
    pub followed: Option<Followed>,
    /// When a node last reported that it had become the holder.
    holder_changed: Option<BootTime>,
    two_holders: Option<TwoHolders>,
    /// Present while the holder's kernel has outlived its daemon.
    expiry: Option<Expiry>,
    /// What a host other than the holder announced last. A new holder announces before it reports that it is one.
    announced: Option<(Mac, VipSet)>,
    /// The reason that this node will give if it takes the VIP.
    cause: Gain,
    successor: Option<Tag>,
    precedence: Precedence,
    /// Another node asked for votes, so this one probes the holder's kernel without waiting for its rank.
    vote_requested: bool,
    /// When such a probe was last answered.
    vote_refused: Option<BootTime>,
    /// When some host was last seen to have the VIP.
    last_in_use: BootTime,
    /// How long after one presence probe of the last holder the next is overdue.
    presence_overdue: Duration,
    /// When the last probe for an unverified VIP times out.
    verified_at: BootTime,
    /// When the claim under way ends.
    claim: Option<BootTime>,
    claims_failed: u8,
    /// A claimant that is waiting to learn whether this node sees the holder.
    pending_reply: Option<IpAddr>,
    holds_off_until: BootTime,
    deferring_since: Option<BootTime>,
    /// The offer that this node acknowledged, and when.
    accepted: Option<(Node, Ticket, BootTime)>,
    /// A VIP was on the link at start, and is neither adopted nor cleared yet.
    pub adopting: bool,
    /// Since when this node has had the Lease while a foreign host answers.
    override_pending: Option<(Mac, BootTime)>,
    /// This node had the VIP without the next holder knowing, so clients may have the wrong MAC.
    needs_reannouncement: bool,
    pub waiting: Option<Wait>,
}

impl Standby {
    pub fn new(now: BootTime) -> Self {
        Self {
            search: Search::new(now),
            listening: Listening::AT_START,
            followed: None,
            holder_changed: None,
            two_holders: None,
            expiry: None,
            announced: None,
            cause: Gain::Vacant,
            successor: None,
            precedence: Precedence::InTurn,
            vote_requested: false,
            vote_refused: None,
            last_in_use: now,
            presence_overdue: PRESENCE_OVERDUE,
            verified_at: now,
            claim: None,
            claims_failed: 0,
            pending_reply: None,
            holds_off_until: now,
            deferring_since: None,
            accepted: None,
            adopting: false,
            override_pending: None,
            needs_reannouncement: false,
            waiting: None,
        }
    }

    /// Rule 10: a VIP is on the link already.
    pub fn adopting(cx: &mut Context) -> Self {
        cx.transmitter.set_role(cx.now(), Role::Claimant);
        Self { adopting: true, precedence: Precedence::Invited, ..Self::new(cx.now()) }
    }

    /// This node has just let go of the VIP.
    pub fn after(cx: &mut Context, loss: Loss) -> Self {
        let now = cx.now();
        let mut standby = Self::new(now);
        standby.needs_reannouncement = !matches!(loss, Loss::HandedOver { .. });
        match loss {
            // Rule 8: if the successor does not announce, claim again.
            Loss::HandedOver { .. } if !cx.requires_lease() => {
                standby.search.assume_silence(now);
                (standby.precedence, standby.holds_off_until) = (Precedence::Preferred, now + cx.intervals.heartbeat);
            }
            Loss::NoAddress | Loss::NoCarrier => standby.listening = Listening::after_link_loss(Some(now)),
            Loss::ForeignHost(mac) => standby.search.expect(Some(Target { mac, vip: VipIndex::LEAD }), now),
            _ => standby.search.expect(None, now + PRESENCE_OVERDUE),
        }
        standby
    }

    pub fn link_changed(&mut self, cx: &mut Context) {
        let now = cx.now();
        if cx.link.me().is_none() {
            self.clear_leftover(cx);
            let listening = Listening::after_link_loss(self.listening.link_lost);
            let (needs_reannouncement, waiting) = (self.needs_reannouncement, self.waiting);
            *self = Self { listening, needs_reannouncement, waiting, ..Self::new(now) };
            cx.transmitter.set_role(now, Role::Standby);
            cx.transmitter.sees_holder_until = now;
        } else {
            self.make_way_for_successor(cx);
        }
    }

    pub fn stalled(&mut self, cx: &mut Context) {
        self.search.forget_silence(cx.now());
        self.forget_second_holder();
        self.withdraw_claim(cx);
    }

    pub fn address_gone(&mut self, cx: &mut Context) {
        if std::mem::take(&mut self.adopting) {
            cx.act(Action::Release);
            cx.transmitter.set_role(cx.now(), Role::Standby);
        }
    }

    fn clear_leftover(&mut self, cx: &mut Context) {
        if self.adopting {
            self.address_gone(cx);
            cx.log(Change::LeftoverCleared);
            (self.precedence, self.needs_reannouncement) = (Precedence::InTurn, true);
        }
    }

    /// Some host has the VIP, so any claim is cancelled.
    fn on_vip_in_use(&mut self, cx: &mut Context) {
        self.withdraw_claim(cx);
        (self.vote_requested, self.listening.link_lost) = (false, None);
        (self.last_in_use, self.claims_failed, self.deferring_since) = (cx.now(), 0, None);
        if !self.adopting {
            self.precedence = Precedence::InTurn;
        }
    }

    fn wait(&mut self, cx: &mut Context, wait: Wait) {
        if self.waiting.replace(wait) != Some(wait) {
            cx.log(Change::Waiting(wait));
        }
    }

    /// The foreign host that has the VIP, unless this node has won the Lease and is waiting for that host to let go.
    fn foreign_holder(&self) -> Option<Mac> {
        match self.waiting {
            Some(Wait::ForeignHost(mac)) if self.override_pending.is_none() => Some(mac),
            _ => None,
        }
    }

    /// Whether an answer or an announcement of the holder has arrived for every VIP.
    pub fn reaches_holder(&self, cx: &Context) -> bool {
        self.followed.is_some_and(|followed| followed.check.has_proven_all(cx))
    }

    /// When this node may probe. Only the first in rank probes fast.
    fn turn(&self, cx: &Context, me: Node) -> Turn {
        let mine = (cx.is_able(), !cx.unreachable, cx.rank());
        let others = || cx.peers.live(cx.now()).filter(|peer| peer.report.role != Role::Holder);
        let standbys = others().count() as u32 + 1;
        let theirs = others().map(|peer| (peer.report.able, !peer.report.unreachable, Some(peer.rank())));
        let ahead = theirs.filter(|theirs| *theirs > mine).count() as u32;
        let place = match self.successor {
            _ if self.precedence == Precedence::Invited || self.override_pending.is_some() => 0,
            Some(successor) if successor == Tag::from(me.address) => 0,
            Some(_) if self.precedence != Precedence::Preferred => ahead.max(1),
            _ => ahead,
        };
        match place {
            // A foreign host may answer indefinitely, and to many nodes that do not know of each other.
            0 if self.foreign_holder().is_some() => Turn::new(Duration::ZERO, REPORT_EVERY),
            0 => Turn {
                is_for_vote: self.may_probe_for_vote(cx, 0, WINDOW),
                ..Turn::new(Duration::ZERO, KERNEL_PROBE_EVERY)
            },
            _ if self.may_probe_for_vote(cx, place, WINDOW.max(KERNEL_PROBE_EVERY * standbys)) => {
                Turn { is_for_vote: true, ..Turn::new(Duration::ZERO, KERNEL_PROBE_EVERY * standbys) }
            }
            _ => Turn::new(RANK_DELAY * place, RANK_DELAY * standbys.max(2)),
        }
    }

    /// Voters all probe at once, and a holder that is alive answers each. After announcing it can afford answers to a
    /// majority and one more, and after taking the VIP only two.
    fn may_probe_for_vote(&self, cx: &Context, place: u32, pause: Duration) -> bool {
        let (now, Some(quorum)) = (cx.now(), &cx.quorum) else { return false };
        let has_new_holder = self.holder_changed.is_some_and(|changed| now - changed < WINDOW);
        let affordable = if has_new_holder { 2 } else { quorum.needed() as u32 + 1 };
        self.vote_requested
            && self.vote_refused.is_none_or(|refused| now - refused >= pause)
            && (place <= affordable || !self.search.is_delayed(now))
    }

    /// Does whatever is due.
    pub fn advance(&mut self, cx: &mut Context) -> Option<Promotion> {
        let Some(me) = cx.link.me() else {
            self.wait(cx, Wait::Link);
            return None;
        };
        if let Some(followed) = &mut self.followed {
            followed.is_overdue = cx.due(cx.transmitter.sees_holder_until);
            cx.test_echoes(followed.node.address);
        }
        self.follow_later_holder(cx);
        self.reply_to_claim(cx);
        if !self.adopting && !cx.due(cx.link.forwards_from()) {
            // On a working link the gateway answers before this wait is worth reporting.
            if cx.due(self.last_in_use + RANK_DELAY) {
                self.wait(cx, Wait::FreshLink);
            }
            return None;
        }
        self.waiting.take_if(|wait| matches!(wait, Wait::Link | Wait::FreshLink));
        self.resume_after_link_loss(cx);
        let turn = self.turn(cx, me);
        if cx.stopping.is_some() || !self.has_listened(cx, turn) {
            return None;
        }
        self.check_holder(cx, me);
        if self.expiry.as_mut().is_some_and(|expiry| expiry.advance(cx)) {
            self.search.expect_expiry();
        }
        let before = self.search.finding;
        // While another node claims, one probe is enough to vote on. More would cost the new holder its budget.
        let yields = self.search.is_under_way() && !cx.due(self.holds_off_until);
        if self.claim.is_none() && !yields {
            self.search.advance(cx, turn, cx.port.is_shared() && self.foreign_holder().is_some());
        }
        match self.search.finding {
            Finding::Nothing => None,
            Finding::Alive(target) => {
                self.watch(cx, target, turn);
                None
            }
            Finding::Silence => {
                if before != Finding::Silence {
                    self.found_silence(cx);
                }
                self.fill_vacancy(cx)
            }
        }
    }

    fn check_holder(&mut self, cx: &mut Context, me: Node) {
        let Some(Followed { node, check, .. }) = &mut self.followed else { return };
        // In these cases probes are lost for reasons that have nothing to do with the VIP.
        let is_futile = |peer: &Peer| peer.report.deaf || cx.has_link_trouble(peer) || cx.is_remote(peer);
        let is_futile = cx.peers.get(node.address).is_some_and(is_futile);
        if self.successor == Some(me.address.into()) && cx.now() < cx.transmitter.sees_holder_until && !is_futile {
            check.advance(cx, *node);
        } else {
            check.pause(cx);
        }
    }

    /// Handles a host that answers unicast probes but sends no vipd messages.
    fn watch(&mut self, cx: &mut Context, target: Target, turn: Turn) {
        if cx.identify(target.mac) != Answerer::ForeignHost {
            let holder = self.followed.and_then(|followed| cx.peers.get(followed.node.address));
            if let Some(holder) = holder.filter(|_| turn.delay.is_zero() && self.expiry.is_none()) {
                self.expiry = Some(Expiry::new(cx, target.mac, holder.last_seen));
                cx.timer.again();
            }
            // One late heartbeat is not worth reporting.
            if self.followed.is_some() && cx.due(cx.transmitter.sees_holder_until + PRESENCE_OVERDUE) {
                self.wait(cx, Wait::HolderKernel(target.mac));
            }
            return;
        }
        (self.followed, self.successor) = (None, None);
        self.wait(cx, Wait::ForeignHost(target.mac));
        let state = cx.lease_state();
        let may_write = match state {
            LeaseState::Mine => true,
            LeaseState::Free => cx.due(cx.lease.owner_since + turn.delay),
            LeaseState::Peer(owner) => turn.delay.is_zero() && cx.lease.may_succeed(owner),
            LeaseState::Unknown | LeaseState::Unreadable | LeaseState::Foreign => false,
        };
        // A node that is not ready must not displace a host that answers.
        if may_write && cx.is_fit() && !cx.lease.releasing {
            cx.hold_lease();
        }
        // If another program holds a live Lease, the foreign host is kube-vip, and that is no conflict.
        if !matches!(state, LeaseState::Foreign | LeaseState::Unknown) {
            cx.conflict(target.mac, target.vip, None);
        }
        let since = self.override_pending.map_or(cx.now(), |(_, since)| since);
        self.override_pending = (state == LeaseState::Mine && cx.is_fit()).then_some((target.mac, since));
    }

    /// The foreign host that this node has waited for long enough while holding the Lease.
    fn host_to_override(&self, cx: &Context) -> Option<Mac> {
        let (mac, since) = self.override_pending?;
        (cx.now() - since >= FOREIGN_HOST_WAIT && cx.lease.is_mine() && cx.lease.answers(cx.now())).then_some(mac)
    }
}
