//! What the leader does about a member that holds an address and is not heard to answer for it.

use std::net::IpAddr;

use super::Leader;
use crate::election::assign::context::Context;
use crate::election::assign::{Action, Change, NodeName};

/// An address that has failed on this many members stays where it is, as the fault is then unlikely to be theirs.
const MOST_MEMBERS_TRIED: usize = 16;

impl Leader {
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
