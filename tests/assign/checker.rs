//! Checks the promises against the addresses that are really on the modelled links.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::election::assign::{Change, Departure, Eligible, Location};
use crate::world::{MS, SECOND, World};

/// The second that P2 allows after a partition heals, plus the simulator's step.
pub const HEALS_WITHIN: u64 = SECOND + 100 * MS;
const SETTLES_WITHIN: u64 = 30 * SECOND;

#[derive(Default)]
pub struct Checker {
    pub broken: Option<String>,
    /// Only harmless faults are happening, so no address may come or go (P4).
    pub steady: bool,
    /// When frames between nodes were last being lost.
    pub impaired_at: Option<u64>,
    /// Hosts whose address was assigned again while they could not be heard. Without a daemon they keep it to its end.
    doubled: BTreeSet<(usize, IpAddr)>,
    /// How often an address was added to a link.
    pub additions: usize,
    pub changes: Vec<Change>,
    /// Why each address last left a member.
    pub departures: BTreeMap<IpAddr, Departure>,
}

impl World {
    pub fn fail(&mut self, why: String) {
        self.log(|| format!("!!! {why}"));
        self.checker.broken.get_or_insert(why);
    }

    fn nodes_hear_each_other(&self) -> bool {
        !self.frames_are_lost() && self.checker.impaired_at.is_none_or(|at| self.now > at + HEALS_WITHIN)
    }

    pub fn check_adding(&mut self, host: usize, address: IpAddr) {
        if self.hosts[host].addresses.get(&address).is_some_and(|end| self.now < *end) {
            return;
        }
        self.checker.additions += 1;
        self.checker.doubled.remove(&(host, address));
        if self.checker.steady {
            self.fail(format!("P4: n{host} added {address}"));
        }
        for other in self.holders(address).collect::<Vec<_>>() {
            if !self.hosts[host].is_attached() || !self.nodes_hear_each_other() {
                self.checker.doubled.insert((other, address));
            } else if !self.checker.doubled.contains(&(other, address)) {
                self.fail(format!("P2: n{host} added {address}, for which n{other} answers"));
            }
        }
    }

    pub fn check_removal(&mut self, host: usize, address: IpAddr) {
        if self.checker.steady {
            self.fail(format!("P4: n{host} released {address}"));
        }
    }

    pub fn check_stop(&mut self, host: usize) {
        if let Some(address) = self.hosts[host].addresses.keys().next().filter(|_| !self.hosts[host].fails_release) {
            self.fail(format!("P8: n{host} stopped and left {address}"));
        }
    }

    pub fn may_have(&self, host: usize, address: IpAddr) -> bool {
        let host = &self.hosts[host];
        host.daemon.is_some()
            && match self.services.get(&address) {
                None => false,
                Some(Eligible::AnyNode) => true,
                Some(Eligible::Only(names)) => names.contains(&host.name),
            }
    }

    pub fn held_twice(&self) -> Option<IpAddr> {
        self.given.keys().copied().find(|address| self.holders(*address).count() > 1)
    }

    /// What keeps each address from being on exactly one node that may have it, and on no other.
    pub fn misplaced(&self) -> Option<String> {
        self.services.keys().chain(self.given.keys()).find_map(|&address| {
            let holders: Vec<_> = self.holders(address).collect();
            let is_right = match holders[..] {
                [] => !(0..self.hosts.len()).any(|host| self.may_have(host, address)),
                [holder] => self.may_have(holder, address),
                _ => false,
            };
            (!is_right).then(|| format!("{address} is on {holders:?}"))
        })
    }

    /// What keeps the daemons from agreeing with each other and with the links.
    fn disagreement(&self) -> Option<String> {
        let daemons = || self.hosts.iter().filter_map(|host| Some((&host.name, &host.daemon.as_ref()?.election)));
        let leaders = daemons().filter(|(_, election)| election.view().leading).count();
        if leaders != 1 {
            return Some(format!("there are {leaders} leaders"));
        }
        daemons().find_map(|(name, election)| {
            let truth = |address| {
                self.holders(address).next().map_or(Location::Nowhere, |at| Location::On(self.hosts[at].name.clone()))
            };
            match self.services.keys().find(|address| election.location(**address) != truth(**address)) {
                Some(address) => Some(format!("{name} has {address} as {:?}", election.location(*address))),
                None => (!election.view().settled).then(|| format!("{name} is not settled")),
            }
        })
    }

    /// With every fault repaired, each address must reach a node that may have it, and then stay there.
    pub fn settle(&mut self) {
        self.rest_until(|world| world.misplaced().or_else(|| world.disagreement()));
    }

    /// Runs until nothing has moved, and `misplaced` has found nothing, for a few seconds.
    pub fn rest_until(&mut self, misplaced: impl Fn(&Self) -> Option<String>) {
        let end = self.now + SETTLES_WITHIN;
        let mut right_since = self.now;
        while self.checker.broken.is_none() && self.now < right_since + 3 * SECOND {
            let additions = self.checker.additions;
            self.run_for(250 * MS);
            if let Some(why) =
                misplaced(self).or((additions != self.checker.additions).then(|| "addresses still move".into()))
            {
                right_since = self.now;
                if self.now > end {
                    self.fail(format!("unsettled: {why}"));
                }
            }
        }
    }
}
