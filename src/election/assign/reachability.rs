//! Checks that other nodes can be reached at the addresses that they hold.
//!
//! A switch port may pass a node's own traffic and drop what it sends from any other address, as Neutron does without
//! an address pair. That node cannot notice. So the leader checks the members, and the successor checks the leader.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::time::Duration;

use super::context::Context;
use super::table::Replica;
use super::{Action, Correction, CorrectionKind, Owner, Probe};
use crate::base::{BootTime, Mac};

/// A new holder has announced twice by then. If either is heard, it needs no probe.
const FIRST_PROBE_AFTER: Duration = Duration::from_millis(550);
/// This many take longer than a dead member counts as responsive, so that it is not mistaken for one behind a filter.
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
    /// The last failed address that a report named.
    reported: Option<IpAddr>,
    /// The addresses that have passed a check since they failed, until a report says so.
    recovered: Vec<IpAddr>,
}

impl Reachability {
    /// The table has a new owner for `address`.
    pub fn moved(&mut self, now: BootTime, address: IpAddr, owner: Option<Owner>) {
        self.failed.remove(&address);
        self.checks.remove(&address);
        if let Some(Owner::Member(holder, _)) = owner {
            self.checks.insert(address, Check { holder, from: now + FIRST_PROBE_AFTER, probes: 0 });
        }
    }

    /// Whether the holder of `address` has yet to be heard.
    pub fn is_in_doubt(&self, address: IpAddr) -> bool {
        self.checks.contains_key(&address) || self.failed.contains_key(&address)
    }

    /// The host with this MAC answered for `address`, or announced it.
    pub fn heard(&mut self, cx: &Context, replica: &Replica, mac: Mac, address: IpAddr) {
        let Some(holder) = self.checks.get(&address).map(|check| check.holder) else { return };
        // On another link a member has another MAC, so any that is not known to be another host's is taken for it.
        let member = replica.members.iter().find(|(_, info)| info.mac == mac);
        if !member.map_or(cx.link.gateway != Some(mac), |(node, _)| *node == holder) {
            return;
        }
        self.checks.remove(&address);
        if self.failed.remove(&address).is_some() {
            self.recovered.push(address);
            // Whatever fixed this address has probably fixed the holder's others.
            for (&other, _) in self.failed.iter().filter(|(_, node)| **node == holder) {
                self.checks.entry(other).or_insert(Check { holder, from: cx.now(), probes: 0 });
            }
        }
    }

    /// Sends the probes that are due. `is_watched` says which members are this node's to check, and alive.
    pub fn turn(&mut self, cx: &mut Context, replica: &Replica, is_watched: impl Fn(&Context, IpAddr) -> bool) {
        if self.checks.is_empty() && cx.timer.every(&mut self.sweep_at, SWEEP_EVERY) {
            self.sweep(cx, replica, &is_watched);
        }
        let is_busy = !(self.checks.is_empty() && self.failed.is_empty());
        if !is_busy || !cx.timer.every(&mut self.probe_at, cx.intervals.heartbeat.max(SHORTEST_PROBE_GAP)) {
            return;
        }
        let is_current = |address, holder| holder_of(replica, address) == Some(holder) && is_watched(cx, holder);
        // A check that is not due yet is kept, as a leader that is stopping leaves it to its successor.
        self.checks.retain(|address, check| cx.now() < check.from || is_current(*address, check.holder));
        self.failed.retain(|address, holder| is_current(*address, *holder));
        self.conclude(cx, replica);
        self.probe(cx, replica);
    }

    /// Takes the members in turn, and each member's addresses in turn, to find a filter that came after the address.
    fn sweep(&mut self, cx: &Context, replica: &Replica, is_watched: impl Fn(&Context, IpAddr) -> bool) {
        let holders = || replica.counts().filter(|(holder, _)| is_watched(cx, *holder));
        let count = holders().count().max(1);
        let Some((holder, assigned)) = holders().nth(self.sweeps % count) else { return };
        if let Some(address) = replica.addresses_of(holder).nth(self.sweeps / count % assigned) {
            self.checks.insert(address, Check { holder, from: cx.now(), probes: 0 });
        }
        self.sweeps = self.sweeps.wrapping_add(1);
    }

    fn conclude(&mut self, cx: &Context, replica: &Replica) {
        let limit = cx.reception.attempts(cx.now(), PROBES);
        let ended = self.checks.extract_if(.., |_, check| check.probes >= limit);
        let failures = Vec::from_iter(ended.map(|(address, check)| (address, check.holder)));
        let mut holders = Vec::from_iter(failures.iter().map(|(_, holder)| *holder));
        holders.sort_unstable();
        holders.dedup();
        // After a holder's first failure, all its addresses are checked.
        holders.retain(|holder| !self.failed.values().any(|node| node == holder));
        self.failed.extend(failures);
        for holder in holders {
            for address in replica.addresses_of(holder).filter(|address| !self.failed.contains_key(address)) {
                self.checks.entry(address).or_insert(Check { holder, from: cx.now(), probes: 0 });
            }
        }
    }

    fn probe(&mut self, cx: &mut Context, replica: &Replica) {
        let (now, mut probes) = (cx.now(), Vec::new());
        for (&address, check) in self.checks.iter_mut().filter(|(_, check)| check.from <= now).take(AT_ONCE) {
            if !cx.take_frames(1) {
                break;
            }
            if check.probes > 0 {
                // An address that does not answer costs many frames, so the next sweep waits.
                self.sweep_at = now + SWEEP_EVERY;
            }
            check.probes = check.probes.saturating_add(1);
            probes.push(Probe { address, to: replica.members.get(&check.holder).map(|info| info.mac) });
        }
        if !probes.is_empty() {
            cx.actions.push(Action::Probe(probes));
        }
    }

    /// At most `room` corrections for the next report. Failures are repeated in turn, as reports can be lost.
    pub fn corrections(&mut self, room: usize) -> Vec<Correction> {
        let recovered = self.recovered.drain(..room.min(self.recovered.len()));
        let mut corrections =
            Vec::from_iter(recovered.map(|address| Correction { address, kind: CorrectionKind::Held }));
        let later = self.failed.range((self.reported.map_or(Unbounded, Excluded), Unbounded));
        let earlier = self.reported.into_iter().flat_map(|last| self.failed.range((Unbounded, Included(last))));
        let failed = later.chain(earlier).take(room - corrections.len());
        corrections.extend(failed.map(|(&address, _)| Correction { address, kind: CorrectionKind::Refused }));
        self.reported = corrections.last().map(|correction| correction.address);
        corrections
    }
}

fn holder_of(replica: &Replica, address: IpAddr) -> Option<IpAddr> {
    if let Owner::Member(holder, _) = replica.owners.get(&address)? { Some(*holder) } else { None }
}
