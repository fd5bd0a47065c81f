//! Probes the link for an address that no member is known to have (rule 4).
//!
//! A broadcast only finds a MAC, since a switch may answer it from a cache. A unicast probe to that MAC shows life.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use crate::base::{BootTime, Mac};
use crate::election::assign::context::Context;
use crate::election::assign::{Action, Probe};
use crate::election::timing::KERNEL_PROBE_EVERY;

const PROBES: u8 = 3;
/// With more at once, their answers could overflow the socket, and a lost answer looks like silence.
pub const AT_ONCE: usize = 128;
const MAX_ANSWERERS: usize = 8;
/// One foreign host's address is looked up again in this time, however many there are.
const RECHECK_EVERY: Duration = KERNEL_PROBE_EVERY;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// For a new Service, whose address no member can have had.
    Quick,
    Thorough,
}

struct Lookup {
    effort: Effort,
    /// The hosts that answered a broadcast, and have not failed their unicast probes.
    answerers: Vec<Mac>,
    /// Probes go to the first answerer.
    confirming: bool,
    confirmed: bool,
    /// This node has the address on some other link, as kube-proxy's IPVS mode arranges.
    local: bool,
    probes: u8,
    due: BootTime,
}

pub enum LookupResult {
    Silence,
    /// The first of `answerers` is alive.
    Alive {
        answerers: Vec<Mac>,
        local: bool,
    },
}

#[derive(Default)]
pub struct Lookups {
    waiting: BTreeMap<IpAddr, Effort>,
    open: BTreeMap<IpAddr, Lookup>,
    foreign_hosts: BTreeMap<IpAddr, Mac>,
    rechecked: Option<IpAddr>,
    recheck_at: BootTime,
    /// The addresses that are being looked up in place of all their hosts' others.
    samples: BTreeSet<IpAddr>,
}

impl Lookups {
    pub fn is_idle(&self) -> bool {
        self.waiting.keys().chain(self.open.keys()).all(|address| self.foreign_hosts.contains_key(address))
    }

    pub fn ask(&mut self, address: IpAddr, effort: Effort) {
        if !self.open.contains_key(&address) {
            self.waiting.insert(address, effort);
        }
    }

    /// Probes that were sent before now do not count.
    pub fn ask_again(&mut self, address: IpAddr) {
        self.open.remove(&address);
        self.ask(address, Effort::Thorough);
    }

    pub fn cancel(&mut self, address: IpAddr) {
        self.samples.remove(&address);
        self.waiting.remove(&address);
        self.open.remove(&address);
        self.foreign_hosts.remove(&address);
    }

    pub fn watch_foreign_host(&mut self, address: IpAddr, mac: Mac) {
        self.foreign_hosts.insert(address, mac);
    }

    pub fn addresses_of(&self, foreign_host: Mac) -> impl Iterator<Item = IpAddr> {
        self.foreign_hosts.iter().filter(move |(_, mac)| **mac == foreign_host).map(|(address, _)| *address)
    }

    /// If that address is silent, the host's others are looked up too.
    pub fn recheck_one_of(&mut self, foreign_host: Mac) {
        let first = self.addresses_of(foreign_host).next();
        first.into_iter().for_each(|address| self.sample(address));
    }

    pub fn recheck_all_of(&mut self, foreign_host: Mac) {
        for address in Vec::from_iter(self.addresses_of(foreign_host)) {
            self.ask(address, Effort::Thorough);
        }
    }

    fn sample(&mut self, address: IpAddr) {
        self.samples.insert(address);
        self.ask(address, Effort::Thorough);
    }

    /// What has been found so far may be out of date.
    pub fn start_over(&mut self) {
        self.waiting.values_mut().for_each(|effort| *effort = Effort::Thorough);
        self.waiting.extend(self.open.keys().map(|address| (*address, Effort::Thorough)));
        self.open.clear();
    }

    pub fn confirm(&mut self, mac: Mac, address: IpAddr) {
        if let Some(lookup) = self.open.get_mut(&address) {
            (lookup.answerers, lookup.confirmed) = (vec![mac], true);
        }
    }

    pub fn answered(&mut self, cx: &Context, mac: Mac, address: IpAddr) {
        let Some(lookup) = self.open.get_mut(&address) else { return };
        if cx.link.me().is_some_and(|me| me.mac == mac) {
            lookup.local = true;
        } else if lookup.confirming && lookup.answerers.first() == Some(&mac) {
            lookup.confirmed = true;
        } else if !lookup.answerers.contains(&mac) && lookup.answerers.len() < MAX_ANSWERERS {
            lookup.answerers.push(mac);
        }
    }

    /// Sends the probes that are due, and returns the lookups that have ended.
    pub fn turn(&mut self, cx: &mut Context) -> Vec<(IpAddr, LookupResult)> {
        self.recheck_a_foreign_host(cx);
        for _ in self.open.values().filter(|lookup| lookup.expects_answers()).count()..AT_ONCE {
            let Some((address, effort)) = self.waiting.pop_first() else { break };
            self.open.insert(address, Lookup::new(effort));
        }
        let (mut probes, mut results) = (Vec::new(), Vec::new());
        self.open.retain(|&address, lookup| {
            let result = lookup.turn(cx, address, &mut probes);
            result.map(|result| results.push((address, result))).is_none()
        });
        if !probes.is_empty() {
            cx.actions.push(Action::Probe(probes));
            if !self.waiting.is_empty() {
                cx.timer.again();
            }
        }
        for (address, result) in &results {
            // A foreign host that has released one address may be gone altogether.
            if self.samples.remove(address)
                && matches!(result, LookupResult::Silence)
                && let Some(foreign_host) = self.foreign_hosts.remove(address)
            {
                self.recheck_all_of(foreign_host);
            }
            cx.timer.again();
        }
        results
    }

    fn recheck_a_foreign_host(&mut self, cx: &mut Context) {
        if self.foreign_hosts.is_empty() || !cx.timer.every(&mut self.recheck_at, RECHECK_EVERY) {
            return;
        }
        let later = self.foreign_hosts.range((self.rechecked.map_or(Unbounded, Excluded), Unbounded));
        self.rechecked = later.chain(&self.foreign_hosts).next().map(|(address, _)| *address);
        // Under a low rate, rechecks must not pile up in front of new Services.
        if let Some(address) = self.rechecked.filter(|_| self.open.is_empty()) {
            self.sample(address);
        }
    }
}

impl Lookup {
    fn new(effort: Effort) -> Self {
        let (answerers, due) = (Vec::new(), BootTime::default());
        Self { effort, answerers, confirming: false, confirmed: false, local: false, probes: 0, due }
    }

    /// One whose first probe went unanswered is unlikely to fill the socket, and so makes room for another.
    fn expects_answers(&self) -> bool {
        self.probes <= 1 || !self.answerers.is_empty()
    }

    fn turn(&mut self, cx: &mut Context, address: IpAddr, probes: &mut Vec<Probe>) -> Option<LookupResult> {
        if self.confirmed {
            return Some(LookupResult::Alive { answerers: std::mem::take(&mut self.answerers), local: self.local });
        }
        if !cx.timer.due(self.due) {
            return None;
        }
        if !self.confirming && !self.answerers.is_empty() {
            (self.confirming, self.probes, self.effort) = (true, 0, Effort::Thorough);
        }
        let (limit, wait) = match self.effort {
            Effort::Quick => (PROBES - 1, cx.intervals.probe_wait() / 2),
            Effort::Thorough => (PROBES, cx.intervals.probe_wait()),
        };
        if self.probes >= cx.reception.attempts(cx.now(), limit) {
            if self.answerers.len() <= 1 {
                return Some(LookupResult::Silence);
            }
            self.answerers.remove(0);
            self.probes = 0;
        }
        if cx.take_frames(1) {
            self.probes += 1;
            cx.timer.every(&mut self.due, wait);
            probes.push(Probe { address, to: self.answerers.first().copied() });
        }
        None
    }
}
