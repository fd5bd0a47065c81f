//! What must be true some time after the faults stop changing: one steady holder, as far as the faults allow.

use crate::election::{Outcome, Require};
use crate::groups::Groups;
use crate::wire::{Block, OUTSIDE};
use crate::world::{MS, Nanos, SECOND, World};

/// The longest chain of waits: a Lease that must expire, then a foreign host, then a holder that is not ready.
const BOUND: Nanos = 75 * SECOND;
const STEADY_FOR: Nanos = 4 * SECOND;

impl Groups {
    /// Runs until every group has been correct and unchanged for a while, or fails.
    pub fn settle(&mut self) {
        let deadline = self.now() + BOUND;
        let mut steady_from = vec![self.now() + STEADY_FOR; self.0.len()];
        let is_steady =
            |(world, from): (&World, &Nanos)| world.now >= (*from).max(world.checker.last_change + STEADY_FOR);
        while self.broken().is_none() && !self.0.iter().zip(&steady_from).all(is_steady) {
            self.run_until(self.now() + 500 * MS);
            for (world, from) in self.0.iter_mut().zip(&mut steady_from) {
                let wrong = world.what_the_client_misses().or_else(|| world.what_is_wrong());
                if wrong.is_some() {
                    *from = world.now + STEADY_FOR;
                }
                if world.now > deadline && !is_steady((world, from)) {
                    world.fail(format!("never settled: {}", wrong.unwrap_or("the VIP keeps moving".to_owned())));
                }
            }
        }
    }
}

impl World {
    /// The client must be served if a node could serve it, and every fault is that of one machine's port.
    fn what_the_client_misses(&mut self) -> Option<String> {
        if self.client_request().is_some() {
            return None;
        }
        let hosts = || (0..self.hosts.len()).filter(|&host| self.hosts[host].is_attached());
        let sends = |host: usize| self.wire.passes(host, OUTSIDE);
        let receives = |host: usize| self.wire.passes(OUTSIDE, host);
        let is_explained = |from, to| from == to || self.wire.passes(from, to) == (sends(from) && receives(to));
        if !hosts().all(|from| hosts().all(|to| is_explained(from, to))) {
            return None;
        }
        // A deaf standby that waits for the Lease can stay the successor, and then nobody checks a filtered holder.
        let is_deaf_standby = |host: usize| !receives(host) && self.hosts[host].vip.is_none();
        let is_filtered = self.holders().any(|holder| self.hosts[holder].vip_filtered);
        if self.setup.store && is_filtered && hosts().any(is_deaf_standby) {
            return None;
        }
        // A live Lease is respected if its owner cannot be seen, or if it is required.
        let owner = self.store.lease.and_then(|lease| lease.holder);
        let can_hold = |host: usize| match self.setup.require {
            None => owner.is_none_or(sends),
            Some(Require::Lease) => {
                self.hosts[host].store_access.writes() && owner.is_none_or(|owner| sends(owner) && receives(owner))
            }
            Some(Require::Quorum) => {
                hosts().all(|other| self.hosts[other].is_running() && self.passes_everything(host, other))
                    && hosts().count() > self.hosts.len() / 2
            }
        };
        let able = hosts().find(|&host| {
            self.hosts[host].is_running() && self.is_eligible(host) && self.could_serve(host) && can_hold(host)
        });
        able.map(|able| format!("the client gets nothing, although n{able} could serve it"))
    }

    fn what_is_wrong(&self) -> Option<String> {
        let hosts = || (0..self.hosts.len()).filter(|&host| self.hosts[host].is_attached());
        let running = || hosts().filter(|&host| self.hosts[host].is_running());
        let holders: Vec<usize> = hosts().filter(|&host| self.hosts[host].vip.is_some()).collect();
        for &holder in &holders {
            let host = &self.hosts[holder];
            if !host.is_running() && host.kube_vip.is_none() && host.vip.is_some_and(|vip| vip.is_vipds) {
                return Some(format!("n{holder}'s address outlives its daemon"));
            }
            if let Some(other) = holders.iter().find(|&&other| other > holder && self.wire.joins(holder, other)) {
                return Some(format!("n{holder} and n{other} both have the VIP"));
            }
        }
        let has_store = |host: usize| self.hosts[host].store_access.writes();
        let has_majority =
            |host: usize| running().filter(|&other| self.passes_everything(host, other)).count() > self.hosts.len() / 2;
        let someone_can = running().filter(|&host| self.is_eligible(host)).any(|host| match self.setup.require {
            None => true,
            Some(Require::Lease) => has_store(host),
            Some(Require::Quorum) => has_majority(host),
        });
        if holders.is_empty() {
            return someone_can.then(|| "nobody has the VIP".to_owned());
        }
        // Without a store, every part of the link has a holder.
        let receives_from = |host: usize, other: usize| self.wire.between(other, host) != Block::Everything;
        let is_served = |host: usize| holders.iter().any(|&holder| receives_from(host, holder));
        let knows_of_holder = |host: usize| running().any(|other| is_served(other) && receives_from(host, other));
        if let Some(host) = running().find(|&host| {
            self.is_eligible(host) && !self.setup.store && self.setup.require.is_none() && !knows_of_holder(host)
        }) {
            return Some(format!("nobody has the VIP on n{host}'s side"));
        }
        let [holder] = holders[..] else { return None };
        if !self.hosts[holder].is_running() || !hosts().all(|host| running().all(|other| self.wire.joins(host, other)))
        {
            return None;
        }
        if self.setup.store && has_store(holder) && self.store.lease.is_none_or(|lease| lease.holder != Some(holder)) {
            return Some(format!("the Lease does not name the holder, n{holder}"));
        }
        let is_better = |other: usize| {
            let can = match self.setup.require {
                Some(Require::Lease) => has_store(other),
                Some(Require::Quorum) => self.passes_everything(holder, other) && has_majority(other),
                None => true,
            };
            can && self.is_eligible(other)
                && !self.hosts[other].vip_filtered
                && self.hosts[other].service == Outcome::Passed
                && self.hosts[other].view(self.now).is_some_and(|view| !view.drained)
        };
        let better = running().find(|&other| self.hosts[holder].service != Outcome::Passed && is_better(other));
        better.map(|better| format!("P5: n{holder} keeps the VIP although only n{better} is ready"))
    }

    fn is_eligible(&self, host: usize) -> bool {
        self.setup.witness != Some(host) && (!self.setup.check_required || self.hosts[host].service == Outcome::Passed)
    }

    fn passes_everything(&self, one: usize, other: usize) -> bool {
        self.wire.between(one, other) == Block::Nothing && self.wire.between(other, one) == Block::Nothing
    }
}
