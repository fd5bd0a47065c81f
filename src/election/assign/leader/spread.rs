//! Choosing the member for an address, so that shares are even.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use super::Leader;
use super::assignment::WAVE;
use super::seat::Seat;
use crate::election::assign::context::Context;
use crate::election::assign::{Fitness, Keeper};

impl Leader {
    /// Of the members that may have `address`: one on which it has not failed, the fittest, a preferred one, one on
    /// which no other address has failed, and then the one with the least `load`.
    pub(super) fn best_for(
        &self,
        cx: &Context,
        address: IpAddr,
        load: impl Fn(IpAddr, &Seat) -> usize,
    ) -> Option<(IpAddr, &Seat)> {
        let may_have = |(at, seat): &(IpAddr, &Seat)| {
            seat.offers >= Some(Fitness::Drained)
                && cx.allows(address, &seat.profile.name)
                && !self.refusals.0.contains(&(address, *at))
        };
        let seats = self.seats.iter().map(|(at, seat)| (*at, seat));
        seats.filter(may_have).min_by_key(|(at, seat)| {
            let (has_failed, is_preferred) =
                (seat.unreachable.contains(&address), cx.prefers(address, &seat.profile.name));
            (has_failed, Reverse(seat.offers), !is_preferred, !seat.unreachable.is_empty(), load(*at, seat))
        })
    }

    /// Moves a wave at a time, for as long as that makes the shares more even.
    pub(super) fn rebalance(&mut self, cx: &mut Context) {
        let Some(before) = self.rebalance.filter(|_| self.releasing.is_empty() && self.inquiries.is_idle()) else {
            return;
        };
        let unevenness = self.seats.values().map(|seat| seat.share.len().pow(2)).sum();
        let wave = if unevenness < before { self.plan_wave(cx) } else { Vec::new() };
        self.rebalance = (!wave.is_empty()).then_some(unevenness);
        for (address, from) in wave {
            self.write(cx, address, Some(Keeper::Leaving(from)));
        }
    }

    /// Always from the largest share to the smallest, so that no address moves twice.
    fn plan_wave(&self, cx: &Context) -> Vec<(IpAddr, IpAddr)> {
        let mut loads: BTreeMap<_, _> = self.seats.iter().map(|(at, seat)| (*at, seat.share.len())).collect();
        let able = self.seats.iter().filter(|(_, seat)| seat.offers.is_some());
        let mut untried: BTreeMap<_, _> = able.map(|(at, seat)| (*at, seat.share.iter())).collect();
        let mut wave = Vec::new();
        while wave.len() < WAVE
            && let Some((&from, addresses)) = untried.iter_mut().max_by_key(|(at, _)| loads[at])
        {
            let better_for = |&address| {
                let (to, _) = self.best_for(cx, address, |at, _| loads[&at])?;
                (loads[&to] + 1 < loads[&from]).then_some((address, to))
            };
            if let Some((address, to)) = addresses.find_map(better_for) {
                loads.entry(from).and_modify(|load| *load -= 1);
                loads.entry(to).and_modify(|load| *load += 1);
                wave.push((address, from));
            } else {
                untried.remove(&from);
            }
        }
        wave
    }
}
