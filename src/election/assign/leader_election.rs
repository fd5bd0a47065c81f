//! Finds the leader, and claims the leadership when it is silent (rules 2, 3 and 5).

use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::Duration;

use super::context::Context;
use super::{Beacon, Change, Eligibility};
use crate::base::BootTime;
use crate::election::Node;
use crate::election::timing::{PRESENCE_OVERDUE, RANK_DELAY};

const CLAIMS: u8 = 2;
/// Every member further back in the order of successors has this rank.
pub const LAST_RANK: u8 = 4;
/// Only the first few ranks object to a claim, so that one deaf node does not make hundreds send an objection.
const OBJECTORS: u8 = 3;
const NO_UDP_AFTER: Duration = Duration::from_secs(2);
const LONGEST_REMINDER_GAP: Duration = Duration::from_secs(60);

/// The last time that a leader was heard.
#[derive(Clone, Copy)]
pub struct Heard {
    pub from: IpAddr,
    pub at: BootTime,
}

#[derive(Clone, Copy)]
struct Claim {
    /// How many claims were sent in a row.
    sent: u8,
    /// When the wait for an objection ends.
    due: BootTime,
}

#[derive(Default)]
pub struct LeaderElection {
    /// The node that this one reports to, which may be itself.
    pub leader: Option<IpAddr>,
    pub last_update: Option<Heard>,
    presence: Option<Heard>,
    following_since: BootTime,
    rank: u8,
    /// The successor may claim from this time, and each further rank later.
    claim_from: BootTime,
    claim: Option<Claim>,
    objected: Option<BootTime>,
    pub no_udp: bool,
    /// It has had no update since it last found that, even if the leader has changed.
    pub is_volunteer: bool,
    /// When a member that gets no updates next asks the others to announce.
    remind_at: BootTime,
    reminder_gap: Duration,
}

impl LeaderElection {
    pub fn is_in_touch(&self, cx: &Context) -> bool {
        let updated = self.last_update.filter(|update| self.leader == Some(update.from));
        cx.within(cx.intervals.in_touch(), updated.map(|update| update.at))
    }

    pub fn follow(&mut self, cx: &mut Context, leader: IpAddr) {
        (self.leader, self.following_since, self.claim, self.no_udp) = (Some(leader), cx.now(), None, false);
        (self.remind_at, self.reminder_gap) = (cx.now() + cx.intervals.in_touch(), NO_UDP_AFTER);
        cx.tell(if cx.is_me(leader) { Change::Leading(true) } else { Change::Following(leader) });
    }

    /// This node has resigned, and lets every other node claim first.
    pub fn resigned(&mut self, cx: &Context) {
        (self.leader, self.rank) = (None, LAST_RANK);
        self.defer_claim(cx, cx.intervals.leader_overdue());
    }

    fn defer_claim(&mut self, cx: &Context, span: Duration) {
        (self.claim_from, self.claim) = (self.claim_from.max(cx.now() + span), None);
    }

    /// Whether this node is the successor of `leader`, and has had an update from it lately.
    pub fn is_successor_of(&self, cx: &Context, leader: IpAddr) -> bool {
        let updated = self.last_update.filter(|update| update.from == leader);
        self.rank == 0 && cx.within(cx.intervals.reply_window(), updated.map(|update| update.at))
    }

    pub fn record_update(&mut self, cx: &mut Context, leader: IpAddr, rank: u8) {
        let follows_a_gap = |last: Heard| last.from == leader && cx.now() - last.at > cx.intervals.heartbeat_lost();
        if !cx.is_me(leader) && self.last_update.is_some_and(follows_a_gap) {
            cx.reception.note_loss(cx.now());
        }
        (self.last_update, self.rank, self.no_udp) =
            (Some(Heard { from: leader, at: cx.now() }), rank.min(LAST_RANK), false);
        (self.claim_from, self.claim, self.is_volunteer) = (cx.now() + cx.intervals.leader_overdue(), None, false);
        (self.remind_at, self.reminder_gap) = (cx.now() + cx.intervals.leader_overdue(), NO_UDP_AFTER);
    }

    /// Time spent stalled is not silence (rule 3).
    pub fn was_stalled(&mut self, cx: &Context) {
        self.defer_claim(cx, cx.intervals.in_touch());
        self.remind_at = self.remind_at.max(cx.now() + cx.intervals.in_touch());
    }

    /// When the leader last sent an update, or this node began to follow it.
    fn last_contact(&self) -> BootTime {
        self.last_update.map_or(self.following_since, |update| update.at.max(self.following_since))
    }

    pub fn handle_beacon(
        &mut self,
        cx: &mut Context,
        me: Node,
        eligibility: Eligibility,
        from: IpAddr,
        beacon: Beacon,
    ) {
        match beacon {
            Beacon::Presence(_) => {
                self.presence = Some(Heard { from, at: cx.now() });
                if !self.is_in_touch(cx) {
                    self.defer_claim(cx, PRESENCE_OVERDUE);
                }
            }
            Beacon::Claim(_) if self.is_in_touch(cx) => {
                if self.rank < OBJECTORS && !cx.within(cx.intervals.claim_wait() / 2, self.objected) {
                    self.objected = Some(cx.now());
                    cx.beacon(Beacon::Objection);
                }
            }
            Beacon::Claim(theirs) if (theirs, Reverse(from)) < (eligibility, Reverse(me.address)) => {}
            Beacon::Claim(_) | Beacon::Objection => self.defer_claim(cx, cx.intervals.claim_again()),
            Beacon::Resigned => {
                self.presence.take_if(|heard| heard.from == from);
                if self.leader.take_if(|leader| *leader == from).is_some() {
                    (self.claim_from, self.no_udp) = (cx.now(), false);
                }
            }
            // If that leader is only alone and not deaf, it will hear the claim and answer with a presence.
            Beacon::Isolated => {
                if self.presence.take_if(|heard| heard.from == from).is_some() && !self.is_in_touch(cx) {
                    self.claim_from = self.claim_from.min(cx.now());
                }
            }
            Beacon::AnnounceAgain
            | Beacon::ProbeAddressGone
            | Beacon::Volunteer(_)
            | Beacon::Offer { .. }
            | Beacon::Revoke { .. } => {}
        }
    }

    fn leader_on_the_link(&self, cx: &Context) -> Option<IpAddr> {
        self.presence.filter(|heard| cx.within(PRESENCE_OVERDUE, Some(heard.at))).map(|heard| heard.from)
    }

    /// Follows another leader if its own is silent, and returns whether it did.
    pub fn switch_leader(&mut self, cx: &mut Context) -> bool {
        let Some(other) = self.leader_on_the_link(cx).filter(|other| self.leader != Some(*other)) else { return false };
        let switches = self.leader.is_none() || cx.timer.due(self.last_contact() + cx.intervals.in_touch());
        if switches {
            self.follow(cx, other);
            self.defer_claim(cx, PRESENCE_OVERDUE);
        }
        switches
    }

    /// A member that gets no updates cannot learn that its addresses are also elsewhere, except from announcements.
    pub fn check_missing_updates(&mut self, cx: &mut Context, holds_any: bool) {
        let Some(leader) = self.leader_on_the_link(cx).filter(|leader| self.leader == Some(*leader)) else { return };
        let is_alive = self
            .presence
            .zip(self.last_update)
            .is_none_or(|(presence, update)| presence.at > update.at + cx.intervals.in_touch());
        if !is_alive || !cx.timer.due(self.remind_at) {
            return;
        }
        self.remind_at = cx.now() + self.reminder_gap;
        self.reminder_gap = (self.reminder_gap * 2).min(LONGEST_REMINDER_GAP);
        if holds_any {
            cx.beacon(Beacon::AnnounceAgain);
        }
        if !self.no_udp && cx.now() - self.last_contact() >= NO_UDP_AFTER {
            (self.no_udp, self.is_volunteer) = (true, true);
            cx.tell(Change::NoUdp(leader));
        }
    }

    pub fn is_claiming(&self) -> bool {
        self.claim.is_some()
    }

    /// Claims when this node's rank allows it, and returns whether this node has become the leader.
    pub fn wins_claim(&mut self, cx: &mut Context, eligibility: Eligibility) -> bool {
        let first = (self.claim_from + RANK_DELAY * self.rank.into()).max(cx.link.listened_by());
        let Claim { sent, due } = self.claim.unwrap_or(Claim { sent: 0, due: first });
        if !cx.timer.due(due) {
            return false;
        }
        let has_won = sent >= cx.reception.attempts(cx.now(), CLAIMS);
        if !has_won {
            let until = cx.now() + cx.intervals.claim_wait();
            self.claim = Some(Claim { sent: sent + 1, due: until });
            cx.timer.due(until);
            cx.beacon(Beacon::Claim(eligibility));
        }
        has_won
    }
}
