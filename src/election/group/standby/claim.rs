//! Rule 5: a node announces a claim before it takes a vacant VIP. The Lease and the quorum are checked here.

use std::time::Duration;

use super::{Precedence, Promotion, Standby};
use crate::base::BootTime;
use crate::election::common::lease::LeaseState;
use crate::election::group::budget::Urgency;
use crate::election::group::context::Context;
use crate::election::group::holder::FIRST_FRAMES;
use crate::election::group::peers::Peer;
use crate::election::group::quorum::Quorum;
use crate::election::group::receive::Received;
use crate::election::group::search::PROBES;
use crate::election::timing::{OWNER_MAY_EXPLAIN, UNREADY_WAIT};
use crate::election::{Action, Ask, Ballot, Gain, Message, Role, Wait};

/// A better-ranked node that has not taken a vacant VIP after this many rounds is not going to.
const DEFERRALS: u32 = 4;
/// A claim stays open this long for the write that wins the Lease.
const PROMPT_WRITE: Duration = Duration::from_millis(100);

/// What the Lease allows a node that has found the VIP vacant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Permission {
    Take,
    WriteFirst,
    Wait(Option<Wait>),
}

fn permission(cx: &mut Context) -> Permission {
    let (now, state) = (cx.now(), cx.lease_state());
    let required = cx.requires_lease();
    let write_first = if !required && cx.lease.refuses_writes(now) { Permission::Take } else { Permission::WriteFirst };
    match state {
        _ if cx.lease.releasing => Permission::Wait(None),
        LeaseState::Unknown => Permission::Wait(None),
        LeaseState::Unreadable if required => Permission::Wait(Some(Wait::Store)),
        LeaseState::Mine if required && cx.lease.supported_until <= Some(now + cx.intervals.heartbeat) => write_first,
        LeaseState::Unreadable | LeaseState::Mine => Permission::Take,
        LeaseState::Free => write_first,
        LeaseState::Peer(owner) if cx.lease.may_succeed(owner) => Permission::Take,
        LeaseState::Peer(owner) if !required && cx.denies_holding(owner) && cx.lease.missed_renewal(&mut cx.timer) => {
            write_first
        }
        LeaseState::Peer(_) | LeaseState::Foreign => Permission::Wait(Some(Wait::Lease)),
    }
}

/// How long to wait after a claim that won no majority. The wait is random, because a voter cannot vote again for a
/// while, and claimants that retried together would split the votes for ever.
fn back_off(cx: &Context, failures: u8) -> Duration {
    if failures == 1 {
        return cx.intervals.heartbeat;
    }
    let unit = cx.intervals.claim_again();
    let chance = cx.transmitter.stamp(cx.now()).0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
    unit + unit * u32::from(failures.min(4)) * chance as u32 / 256
}

/// Whether the claim must wait for votes. A voter may not have been free yet, or may still be probing, so the claimant
/// asks again. That costs no frames.
fn awaits_votes(cx: &mut Context, ends: BootTime) -> bool {
    let Some(asked) = cx.quorum.as_ref().filter(|quorum| quorum.elected().is_none()).and_then(Quorum::last_asked)
    else {
        return false;
    };
    if cx.due(ends + cx.intervals.claim_vote_wait()) {
        return false;
    }
    if cx.due(asked + cx.intervals.claim_wait()) {
        send_claim(cx);
    }
    true
}

fn send_claim(cx: &mut Context) {
    let now = cx.now();
    let ballot = cx.quorum.as_mut().map(|quorum| {
        quorum.ask(now);
        Ballot::Ask
    });
    cx.send_to_all(ballot);
    cx.due(now + cx.intervals.claim_wait());
}

impl Standby {
    pub(super) fn found_silence(&mut self, cx: &mut Context) {
        self.lose_holder(cx);
        cx.reception.assume_deaf(cx.now());
        if cx.quorum.is_some() && cx.reaches_majority() && !self.vote_requested {
            // It is too early for votes, but asking now makes the voters probe the holder's kernel in time.
            cx.send_to_all(Some(Ballot::Ask));
        }
    }

    pub(super) fn fill_vacancy(&mut self, cx: &mut Context) -> Option<Promotion> {
        if self.claim.is_none() && (self.expiry.is_some_and(|it| it.has_vips_left(cx)) || !self.verify_vips(cx)) {
            return None;
        }
        if self.adopting {
            return self.adopt(cx);
        }
        if let Some(ends) = self.claim {
            let is_over = cx.due(ends) && !self.awaits_reply(cx, ends) && !awaits_votes(cx, ends);
            return if is_over { self.conclude(cx, ends) } else { None };
        }
        if self.may_claim(cx) {
            self.start_claim(cx);
        }
        None
    }

    /// Probes for each VIP that may be another host's. Returns true once none is left. An answer restarts the search.
    fn verify_vips(&mut self, cx: &mut Context) -> bool {
        let is_large = cx.settings.is_large();
        while let Some(vip) = cx.unverified.next_to_probe() {
            if is_large && cx.admit_to_burst(1) {
                cx.act(Action::Frame {
                    to: None,
                    ask: Ask::Vip(vip),
                    message: Message { report: cx.report(), note: None },
                });
            } else if !is_large && cx.due(self.verified_at) && cx.has_room(1, Urgency::Urgent) {
                cx.frame(None, Ask::Vip(vip), None);
            } else {
                return false;
            }
            cx.unverified.clear(vip);
            self.verified_at = cx.now() + cx.intervals.probe_wait();
        }
        cx.due(self.verified_at)
    }

    fn adopt(&mut self, cx: &mut Context) -> Option<Promotion> {
        if cx.health.bars_taking(&cx.settings).is_some() {
            if !cx.health.awaits_first_result() {
                self.clear_leftover(cx);
            }
            return None;
        }
        match cx.lease_state() {
            LeaseState::Unknown => {}
            // A standby may have acquired the Lease while it waited for this very address to go.
            LeaseState::Peer(owner) if !cx.denies_holding(owner) => {
                if cx.due(cx.lease.owner_since + OWNER_MAY_EXPLAIN) {
                    self.clear_leftover(cx);
                }
            }
            LeaseState::Foreign => self.clear_leftover(cx),
            LeaseState::Unreadable | LeaseState::Free | LeaseState::Mine | LeaseState::Peer(_) => {
                return Some(Promotion { gain: Gain::Adopted, supported_until: None });
            }
        }
        None
    }

    fn may_claim(&mut self, cx: &mut Context) -> bool {
        if let Some(why) = cx.health.bars_taking(&cx.settings) {
            self.wait(cx, Wait::Ineligible(why));
            return false;
        }
        let permission = permission(cx);
        if let Permission::Wait(wait) = permission {
            wait.into_iter().for_each(|wait| self.wait(cx, wait));
            return false;
        }
        // A report that sees the holder may be this much later than the holder's last message. Any later one blocks
        // claims until its sender reports otherwise, so that one slow reply to one claim cannot make a second holder.
        let objects =
            |peer: &&Peer| peer.report.sees_holder && peer.last_seen > self.last_in_use + self.presence_overdue;
        let objector = cx.peers.live(cx.now()).find(objects).map(|peer| peer.node);
        if let Some(objector) = objector {
            self.wait(cx, Wait::Peer(objector));
            return false;
        }
        if let Some(holder) = cx.holder_that_may_remain() {
            self.wait(cx, Wait::RemoteHolder(holder));
            return false;
        }
        // A claim that cannot win would only lock votes that another node could use.
        if !cx.reaches_majority() {
            self.wait(cx, Wait::Quorum);
            return false;
        }
        if !cx.is_fit() && self.precedence < Precedence::Preferred && !cx.due(self.last_in_use + UNREADY_WAIT) {
            self.wait(cx, Wait::NotReady);
            return false;
        }
        // The margin lets the voters, which last saw the holder at the same moment, become free first.
        let free = cx.quorum.as_ref().map(|quorum| quorum.free_to_vote_at(None) + cx.intervals.tenths(1) / 2);
        // A failover does not wait until there is room for both forms of announcement.
        let is_failover = matches!(self.cause, Gain::Silence(_));
        cx.due(self.holds_off_until.max(cx.abstains_until).max(free.unwrap_or_default()))
            && (permission == Permission::Take || cx.lease.can_write(&mut cx.timer))
            && cx.has_room(1 + FIRST_FRAMES - usize::from(is_failover), Urgency::Urgent)
    }

    fn start_claim(&mut self, cx: &mut Context) {
        let now = cx.now();
        self.claim = Some(now + cx.intervals.claim_wait());
        cx.transmitter.set_role(now, Role::Claimant);
        self.search.probe_for_claim(cx);
        send_claim(cx);
    }

    pub fn withdraw_claim(&mut self, cx: &mut Context) {
        if self.claim.take().is_some() {
            cx.transmitter.set_role(cx.now(), Role::Standby);
        }
    }

    /// Whether the claim must wait for a reply. Only this node may have lost the holder, and a slow objection would
    /// then leave two holders for a while. So the claim lasts until some standby has replied, if any can. With a quorum,
    /// votes do the same.
    fn awaits_reply(&self, cx: &mut Context, ends: BootTime) -> bool {
        if cx.quorum.is_some() || self.precedence == Precedence::Invited || !matches!(self.cause, Gain::Silence(_)) {
            return false;
        }
        let (now, began) = (cx.now(), ends - cx.intervals.claim_wait());
        // A witness replies too. Unlike a node that has stopped, it was heard until the holder fell silent.
        let is_there =
            |peer: &Peer| peer.report.able || peer.last_seen + cx.intervals.reply_window() >= self.last_in_use;
        let standbys =
            cx.peers.live(now).filter(|peer| peer.report.role != Role::Holder && peer.udp_works(now) && is_there(peer));
        let last_message = standbys.map(|peer| peer.last_seen).max();
        last_message.is_some_and(|seen| seen < began) && !cx.due(ends + cx.intervals.claim_reply_wait())
    }

    pub fn owes_reply(&self) -> bool {
        self.pending_reply.is_some()
    }

    /// Reports to a claimant whether this node sees the holder. It denies that only after as long a silence as the
    /// claimant found, because a heartbeat may be merely late.
    pub(super) fn reply_to_claim(&mut self, cx: &mut Context) {
        let overdue = cx.transmitter.sees_holder_until;
        let is_sure = |cx: &mut Context| {
            cx.transmitter.sees_holder(cx.now()) || cx.due(overdue + cx.intervals.probe_wait() * PROBES.into())
        };
        if let Some(claimant) = self.pending_reply.take_if(|_| is_sure(cx)) {
            cx.send(claimant, None, None);
        }
    }

    /// Ends a claim that nobody objected to.
    fn conclude(&mut self, cx: &mut Context, ends: BootTime) -> Option<Promotion> {
        let now = cx.now();
        let supported_until = cx.quorum.as_ref().and_then(|quorum| quorum.elected()).filter(|until| now < *until);
        if cx.quorum.is_some() && supported_until.is_none() {
            self.claims_failed = self.claims_failed.saturating_add(1);
            self.holds_off_until = now + back_off(cx, self.claims_failed);
            if self.claims_failed > 1 {
                self.wait(cx, Wait::Quorum);
            }
        } else {
            match permission(cx) {
                Permission::Take => {
                    let gain = self.host_to_override(cx).map_or(self.cause, Gain::OverrodeForeignHost);
                    return Some(Promotion { gain, supported_until });
                }
                // If the store is slow, the link's silence is stale when it has answered, and a second claim follows.
                Permission::WriteFirst => {
                    cx.hold_lease();
                    self.precedence = Precedence::Invited;
                    if !cx.due(ends + PROMPT_WRITE) {
                        return None;
                    }
                }
                Permission::Wait(_) => {}
            }
        }
        self.withdraw_claim(cx);
        cx.timer.again();
        None
    }

    /// Handles the report of a node that is not the holder.
    pub(super) fn on_standby_report(&mut self, cx: &mut Context, received: &Received) {
        let now = cx.now();
        let is_better = Some(received.report.rank(received.from.address)) > cx.rank();
        let claims = received.report.role == Role::Claimant;
        if self.claim.is_some() {
            let defers = self.precedence < Precedence::Invited
                && self.deferring_since.is_none_or(|since| now - since < cx.intervals.claim_again() * DEFERRALS);
            let could_serve = received.report.able && !received.report.unreachable;
            let sees_other_holder = received.report.sees_holder && !self.listening.is_still_seen(cx);
            if is_better && claims {
                self.withdraw_claim(cx);
            } else if sees_other_holder || (is_better && could_serve && defers) {
                self.withdraw_claim(cx);
                self.deferring_since.get_or_insert(now);
                self.holds_off_until = now + cx.intervals.claim_again();
                self.wait(cx, Wait::Peer(received.from));
            }
        }
        let asks = received.ballot == Some(Ballot::Ask);
        if !claims && !asks {
            return;
        }
        if claims && received.is_new_role {
            // It may add the VIP and stall before it says so. Its kernel's answer is then the only sign.
            self.search.stop_ignoring(received.from.mac);
            self.search.delay_probes(now, received.from.mac);
        }
        let sees_holder = now < cx.transmitter.sees_holder_until;
        let would_be_better = !is_better && cx.is_able() && !cx.unreachable;
        if !would_be_better {
            self.holds_off_until = self.holds_off_until.max(now + cx.intervals.tenths(20));
        }
        if !sees_holder {
            self.vote_requested |= asks;
            if would_be_better && claims {
                self.precedence = self.precedence.max(Precedence::Preferred);
            }
        }
        if claims && asks && self.vote(cx, received) {
            return;
        }
        // A claim comes by frame and by datagram, and one objection is enough.
        if !claims || !received.is_new_role {
            return;
        }
        if cx.transmitter.sees_holder(now) || would_be_better {
            cx.send_to(received.from, cx.way_to(received.from.address), None);
        } else if cx.quorum.is_none() {
            self.pending_reply = Some(received.from.address);
        }
    }

    fn vote(&mut self, cx: &mut Context, received: &Received) -> bool {
        let (now, claimant) = (cx.now(), received.from.address);
        let found_silence = self.claim.is_none() && self.search.has_missed(cx);
        let Some(quorum) = cx.quorum.as_mut() else { return false };
        let votes = found_silence && now >= quorum.free_to_vote_at(Some(claimant));
        if votes {
            quorum.reserve_vote(now, claimant);
            cx.send(claimant, None, Some(Ballot::Vote));
        }
        votes
    }
}
