//! Checks that other nodes can be reached at the addresses that they hold.
//!
//! A switch port may pass a node's own traffic and drop what it sends from any other address, as Neutron does without
//! an address pair. That node cannot notice. So the leader checks the members, and the successor checks the leader.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::time::Duration;

use super::context::Context;
use super::ledger::Book;
use super::{Action, Keeper, Probe, Remark};
use crate::base::{BootTime, Mac};

/// A new holder has announced twice by then. If either is heard, it needs no probe.
const FIRST_PROBE_AFTER: Duration = Duration::from_millis(550);
/// They take longer than a dead member stays prompt, so that it is not mistaken for one behind a filter.
const PROBES: u8 = 8;
const SHORTEST_PROBE_GAP: Duration = Duration::from_millis(100);
/// With more at once, their answers could overflow the socket.
const AT_ONCE: usize = 128;
/// At rest one address is checked in this time, however many there are.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

struct Check {
    holder: IpAddr,
    from: BootTime,
    probes: u8,
}

#[derive(Default)]
pub struct Reachability {
    checks: BTreeMap<IpAddr, Check>,
    probe_at: BootTime,
    sweep_at: BootTime,
    sweeps: usize,
    /// The addresses that failed their last check, and their holders.
    failed: BTreeMap<IpAddr, IpAddr>,
    /// The last of them that a report named.
    reported: Option<IpAddr>,
    /// Those that have passed since they failed, until a report says so.
    recovered: Vec<IpAddr>,
}

impl Reachability {
    /// The ledger has a new keeper for `address`.
    pub fn moved(&mut self, now: BootTime, address: IpAddr, keeper: Option<Keeper>) {
        self.failed.remove(&address);
        self.checks.remove(&address);
        if let Some(Keeper::Member(holder, _)) = keeper {
            self.checks.insert(address, Check { holder, from: now + FIRST_PROBE_AFTER, probes: 0 });
        }
    }

    /// The host with this MAC answered for `address`, or announced it.
    pub fn heard(&mut self, cx: &Context, ledger: &Book, mac: Mac, address: IpAddr) {
        let Some(holder) = self.checks.get(&address).map(|check| check.holder) else { return };
        // On another link a member has another MAC, so any that is not known to be another host's is taken for it.
        let member = ledger.members.iter().find(|(_, profile)| profile.mac == mac);
        if !member.map_or(cx.link.gateway != Some(mac), |(at, _)| *at == holder) {
            return;
        }
        self.checks.remove(&address);
        if self.failed.remove(&address).is_some() {
            self.recovered.push(address);
            // Whatever mended this address has probably mended the holder's others.
            for (&other, _) in self.failed.iter().filter(|(_, at)| **at == holder) {
                self.checks.entry(other).or_insert(Check { holder, from: cx.now(), probes: 0 });
            }
        }
    }

    /// Sends the probes that are due. `is_watched` says which members are this node's to check, and alive.
    pub fn turn(&mut self, cx: &mut Context, ledger: &Book, is_watched: impl Fn(&Context, IpAddr) -> bool) {
        if self.checks.is_empty() && cx.timer.every(&mut self.sweep_at, SWEEP_EVERY) {
            self.sweep(cx, ledger, &is_watched);
        }
        let is_busy = !(self.checks.is_empty() && self.failed.is_empty());
        if !is_busy || !cx.timer.every(&mut self.probe_at, cx.intervals.heartbeat.max(SHORTEST_PROBE_GAP)) {
            return;
        }
        let is_current = |address, holder| holder_of(ledger, address) == Some(holder) && is_watched(cx, holder);
        // A check that is not due yet is kept, as a leader that is stopping leaves it to its successor.
        self.checks.retain(|address, check| cx.now() < check.from || is_current(*address, check.holder));
        self.failed.retain(|address, holder| is_current(*address, *holder));
        self.conclude(cx, ledger);
        self.probe(cx, ledger);
    }

    /// Takes the members in turn, and each member's addresses in turn, to find a filter that came after the address.
    fn sweep(&mut self, cx: &Context, ledger: &Book, is_watched: impl Fn(&Context, IpAddr) -> bool) {
        let holders = || ledger.shares().filter(|(holder, _)| is_watched(cx, *holder));
        let count = holders().count().max(1);
        let Some((holder, share)) = holders().nth(self.sweeps % count) else { return };
        if let Some(address) = share_of(ledger, holder).nth(self.sweeps / count % share) {
            self.checks.insert(address, Check { holder, from: cx.now(), probes: 0 });
        }
        self.sweeps = self.sweeps.wrapping_add(1);
    }

    fn conclude(&mut self, cx: &Context, ledger: &Book) {
        let limit = cx.reception.attempts(cx.now(), PROBES);
        let ended = self.checks.extract_if(.., |_, check| check.probes >= limit);
        let failures = Vec::from_iter(ended.map(|(address, check)| (address, check.holder)));
        let mut holders = Vec::from_iter(failures.iter().map(|(_, holder)| *holder));
        holders.sort_unstable();
        holders.dedup();
        // A holder's first failure puts all its addresses in doubt.
        holders.retain(|holder| !self.failed.values().any(|at| at == holder));
        self.failed.extend(failures);
        for holder in holders {
            for address in share_of(ledger, holder).filter(|address| !self.failed.contains_key(address)) {
                self.checks.entry(address).or_insert(Check { holder, from: cx.now(), probes: 0 });
            }
        }
    }

    fn probe(&mut self, cx: &mut Context, ledger: &Book) {
        let (now, mut probes) = (cx.now(), Vec::new());
        for (&address, check) in self.checks.iter_mut().filter(|(_, check)| check.from <= now).take(AT_ONCE) {
            if !cx.spend(1) {
                break;
            }
            if check.probes > 0 {
                // An address that does not answer costs many frames, so the next sweep waits.
                self.sweep_at = now + SWEEP_EVERY;
            }
            check.probes = check.probes.saturating_add(1);
            probes.push(Probe { address, to: ledger.members.get(&check.holder).map(|profile| profile.mac) });
        }
        if !probes.is_empty() {
            cx.actions.push(Action::Probe(probes));
        }
    }

    /// At most `room` remarks for the next report. Failures are repeated in turn, as reports can be lost.
    pub fn remarks(&mut self, room: usize) -> Vec<(IpAddr, Remark)> {
        let recovered = self.recovered.drain(..room.min(self.recovered.len()));
        let mut remarks = Vec::from_iter(recovered.map(|address| (address, Remark::Held)));
        let later = self.failed.range((self.reported.map_or(Unbounded, Excluded), Unbounded));
        let earlier = self.reported.into_iter().flat_map(|last| self.failed.range((Unbounded, Included(last))));
        let failed = later.chain(earlier).take(room - remarks.len());
        remarks.extend(failed.map(|(address, _)| (*address, Remark::Refused)));
        self.reported = remarks.last().map(|(address, _)| *address);
        remarks
    }
}

fn holder_of(ledger: &Book, address: IpAddr) -> Option<IpAddr> {
    if let Keeper::Member(holder, _) = ledger.keepers.get(&address)? { Some(*holder) } else { None }
}

fn share_of(ledger: &Book, holder: IpAddr) -> impl Iterator<Item = IpAddr> {
    let held =
        ledger.keepers.iter().filter(move |(_, keeper)| matches!(keeper, Keeper::Member(at, _) if *at == holder));
    held.map(|(address, _)| *address)
}
