//! `--require quorum` (P3).
//!
//! A holder keeps the VIP for 2.5 heartbeats after sending anything that a majority answered. A node votes only
//! after 3 heartbeats without a sign of any other holder, and a vote counts only within 0.4 heartbeats of the
//! asking. Any two majorities share a node, so when the votes are in, the old holder's support has run out.

use std::net::IpAddr;
use std::time::Duration;

use crate::base::BootTime;
use crate::election::timing::Intervals;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Member {
    address: IpAddr,
    /// Its heartbeat, or this node's if that is longer.
    intervals: Intervals,
    /// It held the VIP or had this node's vote, so nobody else gets a vote until then.
    reserved_until: BootTime,
    /// When this node sent the latest heartbeat that its daemon answered.
    acknowledged: Option<BootTime>,
    /// The same, counting its kernel's answers to echoes too.
    reached: Option<BootTime>,
    voted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Quorum {
    intervals: Intervals,
    members: Vec<Member>,
    me: Option<IpAddr>,
    /// A restarted node has forgotten its votes, so it does not vote before they have expired.
    no_vote_until: BootTime,
    /// A stalled node may have lost the holder's heartbeats from a full socket, so it does not vote before then.
    deaf_until: BootTime,
    /// A successor may be relying on this node's majority until then.
    handed_over_until: BootTime,
    asked: Option<BootTime>,
    /// Only answers to what was sent from then on support this node.
    holding_from: BootTime,
    pub supported_until: BootTime,
}

impl Quorum {
    pub fn new(now: BootTime, intervals: Intervals, addresses: &[IpAddr]) -> Self {
        let member = |&address| Member {
            address,
            intervals,
            reserved_until: now,
            acknowledged: None,
            reached: None,
            voted: false,
        };
        Self {
            intervals,
            members: addresses.iter().map(member).collect(),
            me: None,
            no_vote_until: now + silence(intervals),
            deaf_until: now,
            handed_over_until: now,
            asked: None,
            holding_from: now,
            supported_until: now,
        }
    }

    pub fn set_me(&mut self, address: IpAddr) {
        self.me = Some(address);
    }

    fn others(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| Some(member.address) != self.me)
    }

    fn member(&mut self, address: IpAddr) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.address == address)
    }

    /// How many others make a majority with this node.
    pub fn needed(&self) -> usize {
        self.others().count().div_ceil(2)
    }

    pub fn stalled(&mut self, now: BootTime) {
        self.deaf_until = now + silence(self.intervals);
    }

    pub fn learn_heartbeat(&mut self, address: IpAddr, heartbeat: Duration) {
        let heartbeat = heartbeat.max(self.intervals.heartbeat);
        if let Some(member) = self.member(address) {
            member.intervals = Intervals { heartbeat };
        }
    }

    /// Notes a sign that `address` holds the VIP, or that this node voted for it.
    pub fn reserve_vote(&mut self, now: BootTime, address: IpAddr) {
        if let Some(member) = self.member(address) {
            member.reserved_until = now + silence(member.intervals);
        }
    }

    /// When this node can next confirm a stalled holder.
    pub fn free_to_confirm_at(&self, holder: Option<IpAddr>) -> BootTime {
        let reservations =
            self.others().filter(|member| Some(member.address) != holder).map(|member| member.reserved_until);
        reservations.fold(self.no_vote_until.max(self.handed_over_until), BootTime::max)
    }

    /// When this node can next vote for `claimant`, or for itself.
    pub fn free_to_vote_at(&self, claimant: Option<IpAddr>) -> BootTime {
        self.free_to_confirm_at(claimant).max(self.deaf_until)
    }

    pub fn ask(&mut self, now: BootTime) {
        self.asked = Some(now);
        self.members.iter_mut().for_each(|member| member.voted = false);
    }

    pub fn last_asked(&self) -> Option<BootTime> {
        self.asked
    }

    pub fn count_vote(&mut self, now: BootTime, from: IpAddr, asked: BootTime) {
        let in_time = self.asked == Some(asked) && now - asked <= self.intervals.tenths(4);
        if let Some(member) = self.member(from).filter(|_| in_time) {
            member.voted = true;
        }
    }

    /// If a majority voted, the time until which their votes support a holder.
    pub fn elected(&self) -> Option<BootTime> {
        let votes = self.others().filter(|member| member.voted).count();
        self.asked.filter(|_| votes >= self.needed()).map(|asked| asked + support(self.intervals))
    }

    pub fn start_holding(&mut self, now: BootTime, supported_until: BootTime) {
        (self.asked, self.holding_from, self.supported_until) = (None, now, supported_until);
        for member in &mut self.members {
            (member.acknowledged, member.reached) = (None, None);
        }
    }

    pub fn stop_holding(&mut self, now: BootTime) {
        (self.asked, self.supported_until) = (None, now);
    }

    pub fn hand_over(&mut self, now: BootTime) {
        self.handed_over_until = now + silence(self.intervals);
    }

    /// Notes that `from` answered what this node sent at `sent`. This never renews support that has expired, because
    /// another node may have been elected in between.
    pub fn answered(&mut self, now: BootTime, from: IpAddr, sent: BootTime, by_daemon: bool) {
        if sent < self.holding_from || now >= self.supported_until {
            return;
        }
        let Some(member) = self.member(from) else { return };
        member.reached = member.reached.max(Some(sent));
        if by_daemon {
            member.acknowledged = member.acknowledged.max(Some(sent));
        }
        if self.others().filter(|member| member.reached >= Some(sent)).count() >= self.needed() {
            self.supported_until = self.supported_until.max(sent + support(self.intervals));
        }
    }

    /// The members that did not acknowledge the last heartbeat, if the rest are no majority.
    pub fn missing(&self, now: BootTime) -> impl Iterator<Item = IpAddr> {
        let recent = now - self.intervals.tenths(15);
        let acknowledged = move |member: &&Member| member.acknowledged.unwrap_or(self.holding_from) >= recent;
        let short = self.others().filter(acknowledged).count() < self.needed();
        self.others().filter(move |member| short && !acknowledged(member)).map(|member| member.address)
    }
}

pub fn support(intervals: Intervals) -> Duration {
    intervals.tenths(25)
}

fn silence(intervals: Intervals) -> Duration {
    intervals.tenths(30)
}
