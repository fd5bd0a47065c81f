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

#[derive(Default)]
pub struct LeaderElection {
    /// The node that this one reports to, which may be itself.
    pub leader: Option<IpAddr>,
    /// The last update from any leader.
    pub last_update: Option<(IpAddr, BootTime)>,
    /// The last presence heard on the link.
    presence: Option<(IpAddr, BootTime)>,
    following_since: BootTime,
    rank: u8,
    /// The successor may claim from this time, and each further rank later.
    claim_from: BootTime,
    /// The claims that this node is making.
    claim: Option<(u8, BootTime)>,
    objected: Option<BootTime>,
    pub no_udp: bool,
    /// When a member that gets no updates next asks the others to announce.
    reminder: (BootTime, Duration),
}

impl LeaderElection {
    pub fn is_in_touch(&self, cx: &Context) -> bool {
        let updated = self.last_update.filter(|(from, _)| self.leader == Some(*from));
        cx.within(cx.intervals.in_touch(), updated.map(|(_, at)| at))
    }

    pub fn follow(&mut self, cx: &mut Context, leader: IpAddr) {
        (self.leader, self.following_since, self.claim, self.no_udp) = (Some(leader), cx.now(), None, false);
        self.reminder = (cx.now() + cx.intervals.in_touch(), NO_UDP_AFTER);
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
        let updated = self.last_update.filter(|(from, _)| *from == leader);
        self.rank == 0 && cx.within(cx.intervals.reply_window(), updated.map(|(_, at)| at))
    }

    pub fn record_update(&mut self, cx: &mut Context, leader: IpAddr, rank: u8) {
        let follows_a_gap = |(from, at)| from == leader && cx.now() - at > cx.intervals.heartbeat_lost();
        if !cx.is_me(leader) && self.last_update.is_some_and(follows_a_gap) {
            cx.reception.note_loss(cx.now());
        }
        (self.last_update, self.rank, self.no_udp) = (Some((leader, cx.now())), rank.min(LAST_RANK), false);
        (self.claim_from, self.claim) = (cx.now() + cx.intervals.leader_overdue(), None);
        self.reminder = (cx.now() + cx.intervals.leader_overdue(), NO_UDP_AFTER);
    }

    /// Time spent stalled is not silence (rule 3).
    pub fn was_stalled(&mut self, cx: &Context) {
        self.defer_claim(cx, cx.intervals.in_touch());
        self.reminder.0 = self.reminder.0.max(cx.now() + cx.intervals.in_touch());
    }

    /// When the leader last sent an update, or this node began to follow it.
    fn last_contact(&self) -> BootTime {
        self.last_update.map_or(self.following_since, |(_, at)| at.max(self.following_since))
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
                self.presence = Some((from, cx.now()));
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
                self.presence.take_if(|(leader, _)| *leader == from);
                if self.leader.take_if(|leader| *leader == from).is_some() {
                    (self.claim_from, self.no_udp) = (cx.now(), false);
                }
            }
            // If that leader is only alone and not deaf, it will hear the claim and answer with a presence.
            Beacon::Isolated => {
                if self.presence.take_if(|(leader, _)| *leader == from).is_some() && !self.is_in_touch(cx) {
                    self.claim_from = self.claim_from.min(cx.now());
                }
            }
            Beacon::AnnounceAgain | Beacon::ProbeAddressGone => {}
        }
    }

    fn leader_on_the_link(&self, cx: &Context) -> Option<IpAddr> {
        self.presence.filter(|(_, at)| cx.within(PRESENCE_OVERDUE, Some(*at))).map(|(leader, _)| leader)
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
        let (at, gap) = self.reminder;
        let is_alive = self
            .presence
            .zip(self.last_update)
            .is_none_or(|((_, heard), (_, updated))| heard > updated + cx.intervals.in_touch());
        if !is_alive || !cx.timer.due(at) {
            return;
        }
        self.reminder = (cx.now() + gap, (gap * 2).min(LONGEST_REMINDER_GAP));
        if holds_any {
            cx.beacon(Beacon::AnnounceAgain);
        }
        if !self.no_udp && cx.now() - self.last_contact() >= NO_UDP_AFTER {
            self.no_udp = true;
            cx.tell(Change::Mute(leader));
        }
    }

    /// Claims when this node's rank allows it, and returns whether this node has become the leader.
    pub fn wins_claim(&mut self, cx: &mut Context, eligibility: Eligibility) -> bool {
        let turn = (self.claim_from + RANK_DELAY * self.rank.into()).max(cx.link.listened_by());
        let (claims, due) = self.claim.unwrap_or((0, turn));
        if !cx.timer.due(due) {
            return false;
        }
        let has_won = claims >= cx.reception.attempts(cx.now(), CLAIMS);
        if !has_won {
            let until = cx.now() + cx.intervals.claim_wait();
            self.claim = Some((claims + 1, until));
            cx.timer.due(until);
            cx.beacon(Beacon::Claim(eligibility));
        }
        has_won
    }
}
