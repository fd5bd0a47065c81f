//! Finding the leader, and claiming its place when it is silent (rules 2, 3 and 5).

use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::Duration;

use super::context::Context;
use super::{Beacon, Change, Fitness};
use crate::base::BootTime;
use crate::election::Node;
use crate::election::timing::{PRESENCE_OVERDUE, RANK_DELAY};

const CLAIMS: u8 = 2;
/// Every member further back in the line of succession has this place.
pub const LAST_PLACE: u8 = 4;
/// Only the first few object to a claim, so that one deaf node does not make hundreds speak.
const OBJECTORS: u8 = 3;
const MUTE_AFTER: Duration = Duration::from_secs(2);
const LONGEST_REMINDER_GAP: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Succession {
    /// The node that this one reports to, which may be itself.
    pub leader: Option<IpAddr>,
    /// The last leader that sent a page, and when.
    pub last_page: Option<(IpAddr, BootTime)>,
    /// The last leader heard on the link, and when.
    presence: Option<(IpAddr, BootTime)>,
    following_since: BootTime,
    place: u8,
    /// The successor may claim from then, and the others in their turn.
    quiet_until: BootTime,
    /// How many claims it has made in a row, and when the last one's wait ends.
    claim: Option<(u8, BootTime)>,
    objected: Option<BootTime>,
    pub mute: bool,
    /// When a member that gets no pages next asks the others to announce, and the gap after that.
    reminder: (BootTime, Duration),
}

impl Succession {
    pub fn is_in_touch(&self, cx: &Context) -> bool {
        let paged = self.last_page.filter(|(from, _)| self.leader == Some(*from));
        cx.within(cx.intervals.in_touch(), paged.map(|(_, at)| at))
    }

    pub fn follow(&mut self, cx: &mut Context, leader: IpAddr) {
        (self.leader, self.following_since, self.claim, self.mute) = (Some(leader), cx.now(), None, false);
        self.reminder = (cx.now() + cx.intervals.in_touch(), MUTE_AFTER);
        cx.tell(if cx.is_me(leader) { Change::Leading(true) } else { Change::Following(leader) });
    }

    /// This node is the leader no longer, and lets every other go first.
    pub fn step_back(&mut self, cx: &Context) {
        (self.leader, self.place) = (None, LAST_PLACE);
        self.keep_quiet(cx, cx.intervals.leader_overdue());
    }

    fn keep_quiet(&mut self, cx: &Context, span: Duration) {
        (self.quiet_until, self.claim) = (self.quiet_until.max(cx.now() + span), None);
    }

    /// Whether this node is first in line to succeed `leader`, and has had a page from it lately.
    pub fn is_successor_of(&self, cx: &Context, leader: IpAddr) -> bool {
        let paged = self.last_page.filter(|(from, _)| *from == leader);
        self.place == 0 && cx.within(cx.intervals.reply_window(), paged.map(|(_, at)| at))
    }

    pub fn paged(&mut self, cx: &mut Context, leader: IpAddr, place: u8) {
        let follows_a_gap = |(from, at)| from == leader && cx.now() - at > cx.intervals.heartbeat_lost();
        if !cx.is_me(leader) && self.last_page.is_some_and(follows_a_gap) {
            cx.reception.note_loss(cx.now());
        }
        (self.last_page, self.place, self.mute) = (Some((leader, cx.now())), place.min(LAST_PLACE), false);
        (self.quiet_until, self.claim) = (cx.now() + cx.intervals.leader_overdue(), None);
        self.reminder = (cx.now() + cx.intervals.leader_overdue(), MUTE_AFTER);
    }

    /// Time spent stalled is not silence (rule 3).
    pub fn was_stalled(&mut self, cx: &Context) {
        self.keep_quiet(cx, cx.intervals.in_touch());
        self.reminder.0 = self.reminder.0.max(cx.now() + cx.intervals.in_touch());
    }

    /// When the leader last sent a page, or this node turned to it.
    fn last_word(&self) -> BootTime {
        self.last_page.map_or(self.following_since, |(_, at)| at.max(self.following_since))
    }

    pub fn hear(&mut self, cx: &mut Context, me: Node, fitness: Fitness, from: IpAddr, beacon: Beacon) {
        match beacon {
            Beacon::Presence(_) => {
                self.presence = Some((from, cx.now()));
                if !self.is_in_touch(cx) {
                    self.keep_quiet(cx, PRESENCE_OVERDUE);
                }
            }
            Beacon::Claim(_) if self.is_in_touch(cx) => {
                if self.place < OBJECTORS && !cx.within(cx.intervals.claim_wait() / 2, self.objected) {
                    self.objected = Some(cx.now());
                    cx.beacon(Beacon::Objection);
                }
            }
            Beacon::Claim(theirs) if (theirs, Reverse(from)) < (fitness, Reverse(me.address)) => {}
            Beacon::Claim(_) | Beacon::Objection => self.keep_quiet(cx, cx.intervals.claim_again()),
            Beacon::Resigned => {
                self.presence.take_if(|(leader, _)| *leader == from);
                if self.leader.take_if(|leader| *leader == from).is_some() {
                    (self.quiet_until, self.mute) = (cx.now(), false);
                }
            }
            // If the leader is only lonely, it will hear the claim and answer with a presence.
            Beacon::Isolated => {
                if self.presence.take_if(|(leader, _)| *leader == from).is_some() && !self.is_in_touch(cx) {
                    self.quiet_until = self.quiet_until.min(cx.now());
                }
            }
            Beacon::AnnounceAgain | Beacon::WitnessGone => {}
        }
    }

    fn leader_on_the_link(&self, cx: &Context) -> Option<IpAddr> {
        self.presence.filter(|(_, at)| cx.within(PRESENCE_OVERDUE, Some(*at))).map(|(leader, _)| leader)
    }

    /// Turns to another leader if its own is silent, and returns whether it did.
    pub fn turns_to_another(&mut self, cx: &mut Context) -> bool {
        let Some(other) = self.leader_on_the_link(cx).filter(|other| self.leader != Some(*other)) else { return false };
        let turns = self.leader.is_none() || cx.timer.due(self.last_word() + cx.intervals.in_touch());
        if turns {
            self.follow(cx, other);
            self.keep_quiet(cx, PRESENCE_OVERDUE);
        }
        turns
    }

    /// A member that gets no pages cannot learn that its addresses are also elsewhere, except from announcements.
    pub fn cope_without_pages(&mut self, cx: &mut Context, holds_any: bool) {
        let Some(leader) = self.leader_on_the_link(cx).filter(|leader| self.leader == Some(*leader)) else { return };
        let (at, gap) = self.reminder;
        let is_alive = self
            .presence
            .zip(self.last_page)
            .is_none_or(|((_, heard), (_, paged))| heard > paged + cx.intervals.in_touch());
        if !is_alive || !cx.timer.due(at) {
            return;
        }
        self.reminder = (cx.now() + gap, (gap * 2).min(LONGEST_REMINDER_GAP));
        if holds_any {
            cx.beacon(Beacon::AnnounceAgain);
        }
        if !self.mute && cx.now() - self.last_word() >= MUTE_AFTER {
            self.mute = true;
            cx.tell(Change::Mute(leader));
        }
    }

    /// Claims when its turn has come, and returns whether this node is now to deal.
    pub fn wins_claim(&mut self, cx: &mut Context, fitness: Fitness) -> bool {
        let turn = (self.quiet_until + RANK_DELAY * self.place.into()).max(cx.link.listened_by());
        let (claims, due) = self.claim.unwrap_or((0, turn));
        if !cx.timer.due(due) {
            return false;
        }
        let has_won = claims >= cx.reception.attempts(cx.now(), CLAIMS);
        if !has_won {
            let until = cx.now() + cx.intervals.claim_wait();
            self.claim = Some((claims + 1, until));
            cx.timer.due(until);
            cx.beacon(Beacon::Claim(fitness));
        }
        has_won
    }
}
