//! Carries out `vipd move --service`, as a planned move (rule 8).

use std::collections::BTreeMap;
use std::mem;
use std::net::IpAddr;

use super::Leader;
use super::member_state::MemberState;
use crate::election::assign::context::Context;
use crate::election::assign::{Cause, Eligibility, MAX_MEMBERS, MoveRequest, Owner};

/// The requests, by the address that is to move.
#[derive(Default)]
pub struct Moves {
    asked: BTreeMap<IpAddr, MoveRequest>,
    /// The address has been taken from its member, and not assigned again.
    begun: BTreeMap<IpAddr, MoveRequest>,
}

impl Moves {
    pub fn ask(&mut self, request: MoveRequest) {
        if self.asked.len() < MAX_MEMBERS {
            self.asked.insert(request.address, request);
        }
    }

    pub fn end(&mut self, address: IpAddr) {
        self.begun.remove(&address);
    }
}

impl Leader {
    /// A request that cannot be met now is dropped.
    pub(super) fn begin_moves(&mut self, cx: &mut Context) {
        for (address, request) in mem::take(&mut self.moves.asked) {
            let is_there = matches!(self.table.owner(address), Some(Owner::Member(node, _)) if node == request.from);
            if is_there && self.is_responsive(cx, request.from) && self.target_of(cx, request).is_some() {
                // If the address has failed on the chosen member before, it is tried there again.
                request.to.inspect(|_| self.forget_unreachable(address));
                self.depart(cx, address, Cause::Requested);
                self.write(cx, address, Some(Owner::Releasing(request.from)));
                self.moves.begun.insert(address, request);
            }
        }
    }

    /// The member to which `address` is being moved, if that may still have it.
    pub(super) fn move_target(&self, cx: &Context, address: IpAddr) -> Option<(IpAddr, &MemberState)> {
        self.target_of(cx, *self.moves.begun.get(&address)?)
    }

    /// A drained member would give the address up again at once.
    fn target_of(
        &self,
        cx: &Context,
        MoveRequest { address, from, to }: MoveRequest,
    ) -> Option<(IpAddr, &MemberState)> {
        let candidates = self.candidates(cx, address).filter(|(node, member)| {
            to.map_or(*node != from, |to| *node == to)
                && member.available > Some(Eligibility::Drained)
                && !member.is_silent(cx)
        });
        Self::best_of(candidates, cx, address, |_, member| member.assigned.len())
    }
}
