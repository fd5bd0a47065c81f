//! What the leader does about a member that holds an address and is not heard to answer for it.

use std::net::IpAddr;

use super::Leader;
use crate::election::assign::context::Context;
use crate::election::assign::{Change, NodeName};

/// An address that has failed on this many members stays where it is, as the fault is then unlikely to be theirs.
const MOST_MEMBERS_TRIED: usize = 16;

impl Leader {
    pub(super) fn note_unreachable(&mut self, cx: &mut Context, member: IpAddr, address: IpAddr) {
        let Some(seat) = self.seats.get_mut(&member).filter(|seat| seat.prompt(cx).is_some()) else { return };
        if seat.unreachable.is_empty() {
            cx.tell(Change::Unreachable(seat.profile.name.clone(), address));
        }
        if seat.unreachable.insert(address) {
            self.reconsider(address);
        }
    }

    /// The address is gone, or works where it had failed. Either way its failures no longer count against any member.
    pub(super) fn forget_unreachable(&mut self, address: IpAddr) {
        self.seats.values_mut().for_each(|seat| _ = seat.unreachable.remove(&address));
    }

    /// Whether `address` has failed on `member`, and there is another to try.
    pub(super) fn may_work_elsewhere(&self, cx: &Context, member: IpAddr, address: IpAddr) -> bool {
        self.seats.get(&member).is_some_and(|seat| seat.unreachable.contains(&address))
            && self.seats.values().filter(|seat| seat.unreachable.contains(&address)).count() < MOST_MEMBERS_TRIED
            && self.best_for(cx, address, |_, _| 0).is_some_and(|(_, best)| !best.unreachable.contains(&address))
    }

    pub fn unreachable_members(&self) -> impl Iterator<Item = (NodeName, IpAddr)> {
        self.seats.values().filter_map(|seat| Some((seat.profile.name.clone(), *seat.unreachable.first()?)))
    }
}
