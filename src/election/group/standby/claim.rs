//! Rule 5: a node announces a claim before it takes a vacant VIP. The Lease and the quorum are checked here.

use std::time::Duration;

use super::{Haste, Promotion, Standby};
use crate::base::BootTime;
use crate::election::common::lease::Standing;
use crate::election::group::budget::Urgency;
use crate::election::group::context::Context;
use crate::election::group::holder::FIRST_FRAMES;
use crate::election::group::peers::Peer;
use crate::election::group::receive::Heard;
use crate::election::group::search::PROBES;
use crate::election::timing::{OWNER_MAY_EXPLAIN, UNREADY_WAIT, WITNESS_WAIT};
use crate::election::{Ask, Ballot, Gain, Role, Wait};

/// A better-ranked node that has not taken a vacant VIP after this many rounds is not going to.
const DEFERRALS: u32 = 4;

/// What the Lease allows a node that has found the VIP vacant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Permission {
    Take,
    WriteFirst,
    Wait(Option<Wait>),
}

fn permission(cx: &mut Context) -> Permission {
    let (now, standing) = (cx.now(), cx.lease_standing());
    let required = cx.requires_lease();
    let write_first = if !required && cx.lease.refuses_writes(now) { Permission::Take } else { Permission::WriteFirst };
    match standing {
        _ if cx.lease.releasing => Permission::Wait(None),
        Standing::Unknown => Permission::Wait(None),
        Standing::Unreadable if required => Permission::Wait(Some(Wait::Store)),
        Standing::Mine if required && cx.lease.supported_until <= Some(now + cx.intervals.heartbeat) => write_first,
        Standing::Unreadable | Standing::Mine => Permission::Take,
        Standing::Free => write_first,
        Standing::Peer(owner) if cx.lease.may_succeed(owner) => Permission::Take,
        Standing::Peer(owner) if !required && cx.denies_holding(owner) && cx.lease.missed_renewal(&mut cx.timer) => {
            write_first
        }
        Standing::Peer(_) | Standing::Foreign => Permission::Wait(Some(Wait::Lease)),
    }
}

/// How long to wait after a claim that won no majority. The wait is random, because a voter cannot vote again for a
/// while, and claimants that retried together would split the votes for ever.
fn back_off(cx: &Context, failures: u8) -> Duration {
    if failures == 1 {
        return cx.intervals.heartbeat;
    }
    let unit = cx.intervals.claim_again();
    let chance = cx.voice.stamp(cx.now()).0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
    unit + unit * u32::from(failures.min(4)) * chance as u32 / 256
}

impl Standby {
    pub(super) fn found_silence(&mut self, cx: &mut Context) {
        self.lose_holder(cx);
        cx.reception.doubt(cx.now());
        if cx.quorum.is_some() && cx.reaches_majority() && !self.curious {
            // It is too early for votes, but asking now makes the voters probe the holder's kernel in time.
            cx.send_to_all(Some(Ballot::Ask));
        }
    }

    pub(super) fn fill_vacancy(&mut self, cx: &mut Context) -> Option<Promotion> {
        if self.claim.is_none() && !self.vet(cx) {
            return None;
        }
        if self.adopting {
            return self.adopt(cx);
        }
        if let Some(ends) = self.claim {
            return if cx.due(ends) && !self.awaits_witness(cx, ends) { self.conclude(cx) } else { None };
        }
        if self.may_claim(cx) {
            self.start_claim(cx);
        }
        None
    }

    /// Probes for each VIP that may be another host's. Returns true once none is left. An answer restarts the search.
    fn vet(&mut self, cx: &mut Context) -> bool {
        if !cx.due(self.vetted_at) {
            return false;
        }
        let Some(vip) = cx.vetting.next_to_probe() else { return true };
        if cx.has_room(1, Urgency::Urgent) {
            cx.frame(None, Ask::Vip(vip), None);
            cx.vetting.clear(vip);
            self.vetted_at = cx.now() + cx.intervals.probe_wait();
            cx.due(self.vetted_at);
        }
        false
    }

    fn adopt(&mut self, cx: &mut Context) -> Option<Promotion> {
        match cx.lease_standing() {
            Standing::Unknown => {}
            // A standby may have acquired the Lease while it waited for this very address to go.
            Standing::Peer(owner) if !cx.denies_holding(owner) => {
                if cx.due(cx.lease.owner_since + OWNER_MAY_EXPLAIN) {
                    self.clear_leftover(cx);
                }
            }
            Standing::Foreign => self.clear_leftover(cx),
            Standing::Unreadable | Standing::Free | Standing::Mine | Standing::Peer(_) => {
                return Some(Promotion { gain: Gain::Adopted, supported_until: None });
            }
        }
        None
    }

    fn may_claim(&mut self, cx: &mut Context) -> bool {
        let permission = permission(cx);
        if let Permission::Wait(wait) = permission {
            wait.into_iter().for_each(|wait| self.wait(cx, wait));
            return false;
        }
        // A report that hears the holder may be this much later than the holder's last message. Any later one blocks
        // claims until its sender reports otherwise, so that one slow reply to one claim cannot make a second holder.
        let objects = |peer: &&Peer| peer.report.hears_holder && peer.heard > self.last_life + self.presence_overdue;
        let objector = cx.peers.live(cx.now()).find(objects).map(|peer| peer.node);
        if let Some(objector) = objector {
            self.wait(cx, Wait::Peer(objector));
            return false;
        }
        // A claim that cannot win would only lock votes that another node could use.
        if !cx.reaches_majority() {
            self.wait(cx, Wait::Quorum);
            return false;
        }
        if !cx.is_fit() && self.haste < Haste::Preferred && !cx.due(self.last_life + UNREADY_WAIT) {
            self.wait(cx, Wait::NotReady);
            return false;
        }
        // The margin lets the voters, which last heard the holder at the same moment, become free first.
        let free = cx.quorum.as_ref().map(|quorum| quorum.free_to_vote_at(None) + cx.intervals.tenths(1) / 2);
        cx.due(self.holds_off_until.max(cx.abstains_until).max(free.unwrap_or_default()))
            && (permission == Permission::Take || cx.lease.can_write(&mut cx.timer))
            && cx.has_room(1 + FIRST_FRAMES, Urgency::Urgent)
    }

    fn start_claim(&mut self, cx: &mut Context) {
        let now = cx.now();
        let ends = now + cx.intervals.claim_wait();
        self.claim = Some(ends);
        cx.due(ends);
        cx.voice.set_role(now, Role::Claimant);
        self.search.probe_for_claim(cx);
        let ballot = cx.quorum.as_mut().map(|quorum| {
            quorum.ask(now);
            Ballot::Ask
        });
        cx.send_to_all(ballot);
    }

    pub fn withdraw_claim(&mut self, cx: &mut Context) {
        if self.claim.take().is_some() {
            cx.voice.set_role(cx.now(), Role::Standby);
        }
    }

    /// Whether the claim must wait for a reply. Only this node may have lost the holder, and a slow objection would
    /// then leave two holders for good. So the claim lasts until some standby has replied, if any can. With a quorum,
    /// votes do the same.
    fn awaits_witness(&self, cx: &mut Context, ends: BootTime) -> bool {
        if cx.quorum.is_some() || self.haste == Haste::Invited || !matches!(self.cause, Gain::Silence(_)) {
            return false;
        }
        let (now, began) = (cx.now(), ends - cx.intervals.claim_wait());
        let witnesses = cx.peers.candidates(now).filter(|peer| peer.udp_works(now));
        let last_word = witnesses.map(|peer| peer.heard).max();
        last_word.is_some_and(|heard| heard < began) && !cx.due(ends + WITNESS_WAIT)
    }

    /// Tells a claimant whether this node hears the holder. It says no only after as long a silence as the claimant
    /// found, because a heartbeat may be merely late.
    pub(super) fn bear_witness(&mut self, cx: &mut Context) {
        let overdue = cx.voice.hears_holder_until;
        let is_sure =
            |cx: &mut Context| cx.now() < overdue || cx.due(overdue + cx.intervals.probe_wait() * PROBES.into());
        if let Some(claimant) = self.owes_answer.take_if(|_| is_sure(cx)) {
            cx.send(claimant, None, None);
        }
    }

    /// Ends a claim that nobody objected to.
    fn conclude(&mut self, cx: &mut Context) -> Option<Promotion> {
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
                    let gain = self.outwaited(cx).map_or(self.cause, Gain::OutwaitedStranger);
                    return Some(Promotion { gain, supported_until });
                }
                // The link's silence will be stale when the store has answered, so a second claim follows the write.
                Permission::WriteFirst => {
                    cx.hold_lease();
                    self.haste = Haste::Invited;
                }
                Permission::Wait(_) => {}
            }
        }
        self.withdraw_claim(cx);
        cx.timer.again();
        None
    }

    /// Handles the report of a node that is not the holder.
    pub(super) fn hear_standby(&mut self, cx: &mut Context, heard: &Heard) {
        let now = cx.now();
        let is_better = Some(heard.report.rank(heard.from.address)) > cx.rank();
        let claims = heard.report.role == Role::Claimant;
        if self.claim.is_some() {
            let patient = self.haste < Haste::Invited
                && self.deferring_since.is_none_or(|since| now - since < cx.intervals.claim_again() * DEFERRALS);
            let could_serve = heard.report.able && !heard.report.unreachable;
            if is_better && claims {
                self.withdraw_claim(cx);
            } else if heard.report.hears_holder || (is_better && could_serve && patient) {
                self.withdraw_claim(cx);
                self.deferring_since.get_or_insert(now);
                self.holds_off_until = now + cx.intervals.claim_again();
                self.wait(cx, Wait::Peer(heard.from));
            }
        }
        let asks = heard.ballot == Some(Ballot::Ask);
        if !claims && !asks {
            return;
        }
        if claims && heard.is_new_role {
            self.search.spare(now, heard.from.mac);
        }
        let hears_holder = now < cx.voice.hears_holder_until;
        let would_be_better = !is_better && cx.is_able() && !cx.unreachable;
        if !would_be_better {
            self.holds_off_until = self.holds_off_until.max(now + cx.intervals.tenths(20));
        }
        if !hears_holder {
            self.curious |= asks;
            if would_be_better && claims {
                self.haste = self.haste.max(Haste::Preferred);
            }
        }
        if claims && asks && self.vote(cx, heard) {
            return;
        }
        // A claim comes by frame and by datagram, and one objection is enough.
        if !claims || !heard.is_new_role {
            return;
        }
        if hears_holder || would_be_better {
            cx.say(heard.from, cx.way_to(heard.from.address), None);
        } else if cx.quorum.is_none() {
            self.owes_answer = Some(heard.from.address);
        }
    }

    fn vote(&mut self, cx: &mut Context, heard: &Heard) -> bool {
        let (now, claimant) = (cx.now(), heard.from.address);
        let found_silence = self.claim.is_none() && self.search.has_missed(cx);
        let Some(quorum) = cx.quorum.as_mut() else { return false };
        let votes = found_silence && now >= quorum.free_to_vote_at(Some(claimant));
        if votes {
            quorum.pledge(now, claimant);
            cx.send(claimant, None, Some(Ballot::Vote));
        }
        votes
    }
}
