//! The leader's check of all its members: which are available, which is the successor, and which are dead.
//!
//! It runs when a report changes something or a member may be overdue, and not for each datagram.

use std::cmp::Reverse;
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::Leader;
use super::lookups::Effort;
use super::member_state::{Liveness, MemberState};
use crate::base::BootTime;
use crate::election::assign::context::Context;
use crate::election::assign::leader_election::LAST_RANK;
use crate::election::assign::{Cause, Change, Eligibility, Entry, SyncState, Version};

/// Nodes count as starting together while each comes this soon after the last.
const JOIN_WINDOW: Duration = Duration::from_secs(1);
const LONGEST_WAIT_FOR_NODES: Duration = Duration::from_secs(4);
/// An outage of the API ends every node's watch, but not at the same moment.
const RESIGN_WHEN_STALE_FOR: Duration = Duration::from_secs(2);

/// What a new leader waits for before it assigns addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Startup {
    /// The members that it inherited are replicating its table.
    Replicating,
    /// Nothing has been assigned yet, so it waits for nodes that start together, to spread the addresses evenly.
    WaitingForNodes {
        last_joined: BootTime,
        needed_since: Option<BootTime>,
    },
    Done,
}

impl Startup {
    pub fn joined(&mut self, cx: &Context) {
        if let Self::WaitingForNodes { last_joined, .. } = self {
            *last_joined = cx.now();
        }
    }
}

impl Leader {
    pub(super) fn check_liveness(&mut self, cx: &mut Context) {
        if !cx.timer.due(self.liveness_check_at) {
            return;
        }
        // The check has a timer of its own, which the datagrams in between do not change.
        let next_turn = mem::replace(&mut cx.timer.next, cx.timer.now + cx.intervals.heartbeat);
        self.update_availability(cx);
        self.rank_members(cx);
        self.finish_replication(cx);
        self.reassign_expired(cx);
        let me = self.me.address;
        let others = self.members.iter_mut().filter(|(node, _)| **node != me);
        let silent: Vec<_> = others.filter_map(|(node, member)| Some((*node, member.probe_if_silent(cx)?))).collect();
        if self.startup != Startup::Replicating {
            silent.into_iter().for_each(|(node, liveness)| self.remove_member(cx, node, liveness));
        }
        let replicated = |member: &MemberState| member.last_report.map_or(Version::default(), |last| last.replicated);
        self.table.compact(self.members.values().map(replicated).min().unwrap_or_default());
        self.liveness_check_at = cx.timer.next;
        cx.timer.next = cx.timer.next.min(next_turn);
    }

    fn update_availability(&mut self, cx: &mut Context) {
        for member in self.members.values_mut() {
            let available =
                member.responsive(cx).filter(|_| cx.timer.due(member.admitted)).map(|last| last.eligibility);
            let has_changed = mem::replace(&mut member.available, available) != available;
            self.pending.review_all |= has_changed;
            if has_changed && available == Some(Eligibility::Ready) {
                self.pending.rebalance_at = cx.settings.rebalance_after.map(|wait| cx.now() + wait);
            }
        }
    }

    fn rank_members(&mut self, cx: &Context) {
        let others = self.members.iter_mut().filter(|(node, _)| **node != self.me.address);
        let mut ranked: Vec<_> = others.collect();
        ranked.sort_by_key(|(_, member)| Reverse(member.responsive(cx).map(|last| last.eligibility)));
        self.successor = ranked.first().map(|(node, _)| **node);
        for ((_, member), rank) in ranked.into_iter().zip((0..LAST_RANK).chain(std::iter::repeat(LAST_RANK))) {
            member.rank = rank;
        }
    }

    /// Whether every member but `except` has applied this leader's table, and so holds nothing else.
    fn all_have_applied(&self, cx: &Context, except: Option<IpAddr>) -> bool {
        self.members
            .iter()
            .all(|(node, member)| Some(*node) == except || member.has_applied(cx, self.inherited_version))
    }

    fn finish_replication(&mut self, cx: &mut Context) {
        if self.startup != Startup::Replicating {
            return;
        }
        let is_done = |(node, member): (&IpAddr, &MemberState)| {
            Some(*node) == self.predecessor
                || member.has_applied(cx, self.inherited_version)
                || (member.last_report.is_none() && cx.timer.due(self.since + cx.intervals.first_report_wait()))
        };
        if self.members.iter().all(is_done) || cx.timer.due(self.since + cx.intervals.replication_wait()) {
            let is_first = self.predecessor.is_none();
            let waiting = Startup::WaitingForNodes { last_joined: cx.now(), needed_since: None };
            self.startup = if is_first { waiting } else { Startup::Done };
        }
    }

    /// Whether addresses may be assigned yet.
    pub(super) fn may_assign(&mut self, cx: &mut Context) -> bool {
        if let Startup::WaitingForNodes { last_joined, needed_since } = &mut self.startup
            && !self.lookups.is_idle()
        {
            let at_the_latest = *needed_since.get_or_insert(cx.now()) + LONGEST_WAIT_FOR_NODES;
            let has_listed =
                |member: &MemberState| member.available.is_some_and(|eligibility| eligibility != Eligibility::Starting);
            if (cx.timer.due(*last_joined + JOIN_WINDOW) && self.members.values().all(has_listed))
                || cx.timer.due(at_the_latest)
            {
                self.startup = Startup::Done;
            }
        }
        self.startup == Startup::Done
    }

    /// Whether the other responsive members have been heard since the probes for this one began. If none has, it may be
    /// the leader's own link that is silent. One that has not must be silent too, so that it is given no addresses.
    fn others_were_heard(&self, cx: &Context, node: IpAddr) -> bool {
        let Some(began) = self.members.get(&node).map(|member| member.probes_from) else { return true };
        let others = self.members.iter().filter(|(other, _)| ![node, self.me.address].contains(other));
        let others = Vec::from_iter(others.filter_map(|(_, member)| Some((member, member.responsive(cx)?))));
        (others.is_empty() || others.iter().any(|(member, _)| member.was_heard_since(began)))
            && others.iter().all(|(member, last)| last.at >= began || member.is_silent(cx))
    }

    fn reassign_expired(&mut self, cx: &mut Context) {
        let expired = self.members.iter_mut().map(|(node, member)| (*node, member.find_expired(cx)));
        for (node, addresses) in Vec::from_iter(expired.filter(|(_, addresses)| !addresses.is_empty())) {
            let is_certain = self.all_have_applied(cx, Some(node));
            addresses.iter().for_each(|address| self.depart(cx, *address, Cause::Expired));
            self.reassign(cx, addresses, is_certain);
        }
    }

    /// Unless it is certain that no node has these addresses, they are probed first.
    fn reassign(&mut self, cx: &mut Context, addresses: impl IntoIterator<Item = IpAddr>, is_certain: bool) {
        for address in addresses {
            if is_certain { self.freed(cx, address) } else { self.look_up(cx, address, Effort::Thorough) }
        }
    }

    fn remove_member(&mut self, cx: &mut Context, node: IpAddr, liveness: Liveness) {
        if liveness == Liveness::Dead && !self.others_were_heard(cx, node) {
            cx.timer.due(cx.now() + cx.intervals.tenths(1));
            return;
        }
        // A volunteer may have released its probe address, and kept the others.
        let is_volunteer = cx.volunteers.iter().any(|volunteer| volunteer.node.address == node && volunteer.is_alive);
        let is_certain = liveness == Liveness::Dead && !is_volunteer && self.all_have_applied(cx, Some(node));
        if let Some(member) = self.members.get(&node) {
            let cause = if member.expiring.is_some() { Cause::Expired } else { Cause::Silent };
            member.assigned.iter().for_each(|address| self.depart(cx, *address, cause));
        }
        let Some(member) = self.members.remove(&node) else { return };
        if member.has_joined {
            let expired = member.expiring.map_or(0, |expiring| expiring.expired);
            cx.tell(Change::Left(member.info.name, expired + member.assigned.len() + member.releasing.len()));
        }
        self.reassign(cx, member.assigned.into_iter().chain(member.releasing.into_keys()), is_certain);
        self.table.write(Entry::Member(node, None));
    }

    /// The successor's eligibility, if it has the whole table.
    fn successor_eligibility(&self, cx: &Context) -> Option<Eligibility> {
        let successor = self.successor()?.responsive(cx)?;
        (successor.replicated == self.table.latest).then_some(successor.eligibility)
    }

    /// Whether this node should resign, as it does not see the Services and its successor does.
    pub fn should_resign(&mut self, cx: &mut Context) -> bool {
        let better = match cx.sync_state {
            SyncState::Missing => Some(Eligibility::Drained),
            SyncState::Stale => Some(Eligibility::Ready),
            SyncState::Current => None,
        };
        if better.is_none_or(|better| self.successor_eligibility(cx) < Some(better)) {
            self.successor_fresher_since = None;
            return false;
        }
        cx.timer.due(*self.successor_fresher_since.get_or_insert(cx.now()) + RESIGN_WHEN_STALE_FOR)
    }

    /// Whether a stop would leave nothing half done.
    pub fn may_stop(&self, cx: &Context) -> bool {
        let is_done =
            |member: &MemberState| member.responsive(cx).is_none() || member.has_applied(cx, self.table.latest);
        let is_offering = !(cx.volunteers.is_empty() || self.offers.is_empty() && self.lookups.is_idle());
        self.pending.releasing_members.is_empty() && !is_offering && self.members.values().all(is_done)
    }
}
