//! Asking the link who has an address that no member is known to have (rule 4).
//!
//! A broadcast only finds a MAC, since a switch may answer it from a cache. A unicast probe to that MAC shows life.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use crate::base::{BootTime, Mac};
use crate::election::assign::context::Context;
use crate::election::assign::{Action, Probe};
use crate::election::timing::KERNEL_PROBE_EVERY;

const PROBES: u8 = 3;
/// With more at once, their answers could overflow the socket, and a lost answer looks like silence.
const AT_ONCE: usize = 128;
const MAX_ANSWERERS: usize = 8;
/// One stranger's address is asked after in this time, however many there are.
const RECHECK_EVERY: Duration = KERNEL_PROBE_EVERY;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Care {
    /// For a new Service, whose address no member can have had.
    Quick,
    Thorough,
}

struct Inquiry {
    care: Care,
    /// Whoever answered a broadcast, and has not failed its unicast probes.
    answerers: Vec<Mac>,
    /// Probes go to the first answerer.
    confirming: bool,
    confirmed: bool,
    /// This node has the address on some other link, as kube-proxy's IPVS mode arranges.
    local: bool,
    probes: u8,
    due: BootTime,
}

pub enum Finding {
    Silence,
    /// The first of `answerers` is alive.
    Alive {
        answerers: Vec<Mac>,
        local: bool,
    },
}

#[derive(Default)]
pub struct Inquiries {
    waiting: BTreeMap<IpAddr, Care>,
    open: BTreeMap<IpAddr, Inquiry>,
    strangers: BTreeMap<IpAddr, Mac>,
    rechecked: Option<IpAddr>,
    recheck_at: BootTime,
}

impl Inquiries {
    pub fn is_idle(&self) -> bool {
        self.waiting.keys().chain(self.open.keys()).all(|address| self.strangers.contains_key(address))
    }

    pub fn ask(&mut self, address: IpAddr, care: Care) {
        if !self.open.contains_key(&address) {
            self.waiting.insert(address, care);
        }
    }

    pub fn drop(&mut self, address: IpAddr) {
        self.waiting.remove(&address);
        self.open.remove(&address);
        self.strangers.remove(&address);
    }

    pub fn watch_stranger(&mut self, address: IpAddr, mac: Mac) {
        self.strangers.insert(address, mac);
    }

    /// What has been found so far may be out of date.
    pub fn start_over(&mut self) {
        self.waiting.values_mut().for_each(|care| *care = Care::Thorough);
        self.waiting.extend(self.open.keys().map(|address| (*address, Care::Thorough)));
        self.open.clear();
    }

    pub fn confirm(&mut self, mac: Mac, address: IpAddr) {
        if let Some(inquiry) = self.open.get_mut(&address) {
            (inquiry.answerers, inquiry.confirmed) = (vec![mac], true);
        }
    }

    pub fn answered(&mut self, cx: &Context, mac: Mac, address: IpAddr) {
        let Some(inquiry) = self.open.get_mut(&address) else { return };
        if cx.link.me().is_some_and(|me| me.mac == mac) {
            inquiry.local = true;
        } else if inquiry.confirming && inquiry.answerers.first() == Some(&mac) {
            inquiry.confirmed = true;
        } else if !inquiry.answerers.contains(&mac) && inquiry.answerers.len() < MAX_ANSWERERS {
            inquiry.answerers.push(mac);
        }
    }

    /// Sends the probes that are due, and returns the inquiries that have ended.
    pub fn turn(&mut self, cx: &mut Context) -> Vec<(IpAddr, Finding)> {
        self.recheck_a_stranger(cx);
        while self.open.len() < AT_ONCE {
            let Some((address, care)) = self.waiting.pop_first() else { break };
            self.open.insert(address, Inquiry::new(care));
        }
        let (mut probes, mut findings) = (Vec::new(), Vec::new());
        self.open.retain(|&address, inquiry| {
            let finding = inquiry.turn(cx, address, &mut probes);
            finding.map(|finding| findings.push((address, finding))).is_none()
        });
        if !probes.is_empty() {
            cx.actions.push(Action::Probe(probes));
        }
        for (address, finding) in &findings {
            if matches!(finding, Finding::Silence) && self.rechecked == Some(*address) {
                self.recheck_the_rest(*address);
            }
            cx.timer.again();
        }
        findings
    }

    fn recheck_a_stranger(&mut self, cx: &mut Context) {
        if self.strangers.is_empty() || !cx.timer.every(&mut self.recheck_at, RECHECK_EVERY) {
            return;
        }
        let later = self.strangers.range((self.rechecked.map_or(Unbounded, Excluded), Unbounded));
        self.rechecked = later.chain(&self.strangers).next().map(|(address, _)| *address);
        // Under a low rate, rechecks must not pile up in front of new Services.
        if let Some(address) = self.rechecked.filter(|_| self.open.is_empty()) {
            self.ask(address, Care::Thorough);
        }
    }

    /// A stranger that has let go of one address may be gone altogether.
    fn recheck_the_rest(&mut self, silent: IpAddr) {
        let Some(stranger) = self.strangers.get(&silent) else { return };
        let theirs =
            self.strangers.iter().filter(|(address, mac)| *mac == stranger && !self.open.contains_key(address));
        self.waiting.extend(theirs.map(|(address, _)| (*address, Care::Thorough)));
    }
}

impl Inquiry {
    fn new(care: Care) -> Self {
        let (answerers, due) = (Vec::new(), BootTime::default());
        Self { care, answerers, confirming: false, confirmed: false, local: false, probes: 0, due }
    }

    fn turn(&mut self, cx: &mut Context, address: IpAddr, probes: &mut Vec<Probe>) -> Option<Finding> {
        if self.confirmed {
            return Some(Finding::Alive { answerers: std::mem::take(&mut self.answerers), local: self.local });
        }
        if !cx.timer.due(self.due) {
            return None;
        }
        if !self.confirming && !self.answerers.is_empty() {
            (self.confirming, self.probes, self.care) = (true, 0, Care::Thorough);
        }
        let (limit, wait) = match self.care {
            Care::Quick => (PROBES - 1, cx.intervals.probe_wait() / 2),
            Care::Thorough => (PROBES, cx.intervals.probe_wait()),
        };
        if self.probes >= cx.reception.attempts(cx.now(), limit) {
            if self.answerers.len() <= 1 {
                return Some(Finding::Silence);
            }
            self.answerers.remove(0);
            self.probes = 0;
        }
        if cx.spend(1) {
            self.probes += 1;
            cx.timer.every(&mut self.due, wait);
            probes.push(Probe { address, to: self.answerers.first().copied() });
        }
        None
    }
}
