//! Chooses the member for an address, so that the members have equally many.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use super::Leader;
use super::assignment::RELEASE_BATCH;
use super::member_state::MemberState;
use crate::election::assign::context::Context;
use crate::election::assign::{Cause, Eligibility, Owner};

struct Move {
    address: IpAddr,
    from: IpAddr,
}

impl Leader {
    /// The members that may have `address`.
    pub(super) fn candidates(&self, cx: &Context, address: IpAddr) -> impl Iterator<Item = (IpAddr, &MemberState)> {
        self.members.iter().map(|(node, member)| (*node, member)).filter(move |(node, member)| {
            member.available >= Some(Eligibility::Drained)
                && cx.allows(address, &member.info.name)
                && !self.refusals.has(*node, address)
        })
    }

    pub(super) fn best_for(
        &self,
        cx: &Context,
        address: IpAddr,
        load: impl Fn(IpAddr, &MemberState) -> usize,
    ) -> Option<(IpAddr, &MemberState)> {
        Self::best_of(self.candidates(cx, address), cx, address, load)
    }

    /// Chooses in this order: a member on which `address` has not failed, the most eligible, one that is not silent, a
    /// preferred one, one on which no other address has failed, and the one with the least `load`.
    pub(super) fn best_of<'a>(
        candidates: impl Iterator<Item = (IpAddr, &'a MemberState)>,
        cx: &Context,
        address: IpAddr,
        load: impl Fn(IpAddr, &MemberState) -> usize,
    ) -> Option<(IpAddr, &'a MemberState)> {
        candidates.min_by_key(|(node, member)| {
            let (has_failed, is_preferred) =
                (member.unreachable.contains(&address), cx.prefers(address, &member.info.name));
            let readiness = (Reverse(member.available), member.is_silent(cx));
            (has_failed, readiness, !is_preferred, !member.unreachable.is_empty(), load(*node, member))
        })
    }

    /// Moves one batch at a time, for as long as that makes the spread more even.
    pub(super) fn rebalance(&mut self, cx: &mut Context) {
        if self.pending.rebalance_at.take_if(|time| cx.timer.due(*time)).is_some() {
            self.pending.rebalance = Some(usize::MAX);
        }
        let Some(before) =
            self.pending.rebalance.filter(|_| self.pending.releasing_members.is_empty() && self.lookups.is_idle())
        else {
            return;
        };
        let unevenness = self.members.values().map(|member| member.assigned.len().pow(2)).sum();
        let batch = if unevenness < before { self.plan_moves(cx) } else { Vec::new() };
        self.pending.rebalance = (!batch.is_empty()).then_some(unevenness);
        for Move { address, from } in batch {
            self.depart(cx, address, Cause::Rebalance);
            self.write(cx, address, Some(Owner::Releasing(from)));
        }
    }

    /// Always moves from the member with the most to that with the fewest, so that no address moves twice.
    fn plan_moves(&self, cx: &Context) -> Vec<Move> {
        let mut loads: BTreeMap<_, _> =
            self.members.iter().map(|(node, member)| (*node, member.assigned.len())).collect();
        let able = self.members.iter().filter(|(_, member)| member.available.is_some());
        let mut untried: BTreeMap<_, _> = able.map(|(node, member)| (*node, member.assigned.iter())).collect();
        let mut batch = Vec::new();
        while batch.len() < RELEASE_BATCH
            && let Some((&from, addresses)) = untried.iter_mut().max_by_key(|(node, _)| loads[node])
        {
            let better_for = |&address| {
                let (to, _) = self.best_for(cx, address, |node, _| loads[&node])?;
                (loads[&to] + 1 < loads[&from]).then_some((address, to))
            };
            if let Some((address, to)) = addresses.find_map(better_for) {
                loads.entry(from).and_modify(|load| *load -= 1);
                loads.entry(to).and_modify(|load| *load += 1);
                batch.push(Move { address, from });
            } else {
                untried.remove(&from);
            }
        }
        batch
    }
}
