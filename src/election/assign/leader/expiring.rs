//! Finds out which addresses of a dead or frozen member have expired, as soon as they have (rule 1).
//!
//! The kernel removes all that are due in one go, and the rest a second later. Each family has a timer of its own. So
//! echoes watch two addresses of each family, and when one stops answering, a [`Sweep`] probes all the addresses.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use super::sweep::Sweep;
use crate::base::{BootTime, Mac};
use crate::election::assign::Action;
use crate::election::assign::context::Context;
use crate::election::{ExpiryStep, ExpiryWatch, Node, WATCH_FROM};

/// The addresses of a silent member whose kernel has answered.
pub struct Expiring {
    member: Node,
    /// The MAC that answered, which is not the member's usual one if the address is on another link.
    answerer: Mac,
    last_heard: BootTime,
    watched: Vec<Watched>,
    sweep: Option<Sweep>,
    /// How many addresses have been found to be gone.
    pub expired: usize,
}

struct Watched {
    address: IpAddr,
    watch: ExpiryWatch,
}

impl Expiring {
    pub fn new(member: Node, answerer: Mac, last_heard: BootTime) -> Self {
        Self { member, answerer, last_heard, watched: Vec::new(), sweep: None, expired: 0 }
    }

    pub fn handle_echo_reply(&mut self, address: IpAddr) {
        self.watched.iter_mut().filter(|it| it.address == address).for_each(|it| it.watch.handle_reply());
    }

    pub fn handle_answer(&mut self, address: IpAddr) {
        self.sweep.iter_mut().for_each(|sweep| sweep.handle_answer(address));
    }

    pub fn cancel_sweep(&mut self) {
        self.sweep = None;
    }

    /// Probes these addresses, unless it is too early for any to have expired.
    pub fn start_sweep(&mut self, cx: &mut Context, addresses: BTreeSet<IpAddr>) {
        if self.sweep.is_none() && cx.now() >= self.last_heard + WATCH_FROM {
            let saw_loss = cx.reception.is_lossy(cx.now()) || self.watched.iter().any(|it| it.watch.saw_loss());
            self.sweep = Some(Sweep::new(self.member, addresses, saw_loss));
            cx.timer.again();
        }
    }

    /// Sends the echoes and probes that are due, and returns those of `assigned` that have expired.
    pub fn turn(&mut self, cx: &mut Context, assigned: &BTreeSet<IpAddr>) -> BTreeSet<IpAddr> {
        let Some(sweep) = &mut self.sweep else {
            self.watch(cx, assigned);
            return BTreeSet::new();
        };
        let Some(silent) = sweep.turn(cx) else { return BTreeSet::new() };
        let expired = &silent & assigned;
        self.sweep = None;
        self.expired += expired.len();
        if !expired.is_empty() {
            // The kernel takes a while to remove hundreds, so more may have gone meanwhile.
            self.start_sweep(cx, assigned - &expired);
        }
        cx.timer.again();
        expired
    }

    fn watch(&mut self, cx: &mut Context, assigned: &BTreeSet<IpAddr>) {
        self.watched.retain(|it| assigned.contains(&it.address));
        // Refreshes go in order, so the lowest address expires first, or the highest if the daemon died among them.
        let first_ipv6 = IpAddr::from(Ipv6Addr::UNSPECIFIED);
        let families = [assigned.range(..first_ipv6), assigned.range(first_ipv6..)];
        for &address in families.into_iter().flat_map(|mut family| [family.next(), family.next_back()]).flatten() {
            if self.watched.iter().all(|it| it.address != address) {
                self.watched.push(Watched { address, watch: ExpiryWatch::new(self.last_heard) });
            }
        }
        let mut has_stopped = false;
        for Watched { address, watch } in &mut self.watched {
            match watch.poll(&mut cx.timer, cx.intervals) {
                Some(ExpiryStep::SendEcho) => {
                    cx.actions.push(Action::Echo(Node { address: *address, mac: self.answerer }))
                }
                Some(ExpiryStep::Probe) => has_stopped = true,
                None => {}
            }
        }
        if has_stopped {
            self.start_sweep(cx, assigned.clone());
        }
    }
}
