//! What the leader does about a member that holds an address and is not heard to answer for it.

use std::net::IpAddr;
use std::time::Duration;

use super::Leader;
use crate::base::BootTime;
use crate::election::assign::context::Context;
use crate::election::assign::{Action, Change, NodeName};

/// An address that has failed on this many members stays where it is, as the fault is then unlikely to be theirs.
const MOST_MEMBERS_TRIED: usize = 16;
/// An address that has failed on every member is tried on the others again after this long, as one may be repaired.
const FIRST_RETRY_AFTER: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(960);
/// If an address is failing again this soon after a retry, the next wait is twice as long.
const RETRY_FAILS_WITHIN: Duration = Duration::from_secs(60);

/// Each wait for a retry is given as its end and its length.
#[derive(Default)]
pub struct Retries {
    next: Option<(BootTime, Duration)>,
    last: Option<(BootTime, Duration)>,
}

impl Retries {
    fn is_due(&mut self, cx: &mut Context) -> bool {
        let failed = self.last.filter(|(ended, _)| cx.now() - *ended < RETRY_FAILS_WITHIN);
        let wait = failed.map_or(FIRST_RETRY_AFTER, |(_, wait)| LONGEST_RETRY_AFTER.min(wait * 2));
        let (ends, _) = *self.next.get_or_insert((cx.now() + wait, wait));
        let is_due = cx.timer.due(ends);
        if is_due {
            self.last = self.next.take();
        }
        is_due
    }
}

impl Leader {
    /// Forgets in time that the addresses which fail where they are have failed on other members too.
    pub(super) fn retry_unanswered(&mut self, cx: &mut Context) {
        if self.unanswered.is_empty() {
            self.retries.next = None;
        } else if self.retries.is_due(cx) {
            for member in self.members.values_mut() {
                member.unreachable.retain(|it| member.assigned.contains(it) || !self.unanswered.contains(it));
            }
            self.pending.review_all = true;
        }
    }

    pub(super) fn note_unreachable(&mut self, cx: &mut Context, node: IpAddr, address: IpAddr) {
        let Some(member) = self.members.get_mut(&node).filter(|member| member.responsive(cx).is_some()) else { return };
        if member.unreachable.is_empty() {
            cx.tell(Change::Unreachable(member.info.name.clone(), address));
        }
        if member.unreachable.insert(address) {
            self.reconsider(address);
        }
        if self.unanswered.insert(address) {
            cx.actions.push(Action::Placed(address));
        }
    }

    /// The address is gone, or works where it had failed. Either way its failures no longer count against any member.
    pub(super) fn forget_unreachable(&mut self, address: IpAddr) {
        self.unanswered.remove(&address);
        self.members.values_mut().for_each(|member| _ = member.unreachable.remove(&address));
    }

    /// Whether `address` has failed on `node`, and there is another to try.
    pub(super) fn may_work_elsewhere(&self, cx: &Context, node: IpAddr, address: IpAddr) -> bool {
        self.members.get(&node).is_some_and(|member| member.unreachable.contains(&address))
            && self.members.values().filter(|member| member.unreachable.contains(&address)).count() < MOST_MEMBERS_TRIED
            && self.best_for(cx, address, |_, _| 0).is_some_and(|(_, best)| !best.unreachable.contains(&address))
    }

    pub fn unreachable_members(&self) -> impl Iterator<Item = (NodeName, IpAddr)> {
        self.members.values().filter_map(|member| Some((member.info.name.clone(), *member.unreachable.first()?)))
    }
}
