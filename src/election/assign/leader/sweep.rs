//! Probes all the addresses of one member, to find those that its kernel no longer has.
//!
//! Each batch of probes ends with one for the member's own address, and counts only if that one is answered. So silence
//! is not put down to expiry while the link is down or slow, and no batch is sent before the last has been handled.

use std::collections::BTreeSet;
use std::mem;
use std::net::IpAddr;
use std::ops::Bound::{self, Excluded, Unbounded};

use super::lookups::AT_ONCE;
use crate::base::BootTime;
use crate::election::assign::context::Context;
use crate::election::assign::{Action, Probe};
use crate::election::{ExpiryWatch, Node};

/// An address is gone if it is silent in this many passes.
const PASSES: u8 = 3;
const PASSES_FOR_LOSS: u8 = 3 * PASSES;

pub struct Sweep {
    member: Node,
    /// The addresses that have answered no probe so far.
    silent: BTreeSet<IpAddr>,
    saw_loss: bool,
    passes_done: u8,
    /// Where the next batch starts.
    from: Bound<IpAddr>,
    /// The batch that waits for the member's own address to answer.
    batch: Option<Batch>,
    /// The batches in a row for which it did not.
    failures: u8,
    /// When the last batch has had its time.
    due: BootTime,
}

#[derive(Clone, Copy)]
struct Batch {
    last: IpAddr,
    sent: BootTime,
}

impl Sweep {
    pub fn new(member: Node, addresses: BTreeSet<IpAddr>, saw_loss: bool) -> Self {
        let (from, due) = (Unbounded, BootTime::default());
        Self { member, silent: addresses, saw_loss, passes_done: 0, from, batch: None, failures: 0, due }
    }

    pub fn handle_answer(&mut self, address: IpAddr) {
        if address != self.member.address {
            self.saw_loss |= self.silent.remove(&address) && self.passes_done > 0;
        } else if let Some(batch) = self.batch.take() {
            (self.from, self.failures) = (Excluded(batch.last), 0);
        }
    }

    /// Sends the probes that are due. At its end it returns the addresses that are gone, which are none if the member's
    /// own address does not answer.
    pub fn turn(&mut self, cx: &mut Context) -> Option<BTreeSet<IpAddr>> {
        if let Some(batch) = self.batch {
            if !cx.timer.due(batch.sent + cx.intervals.probe_wait()) {
                return None;
            }
            (self.batch, self.saw_loss, self.failures) = (None, true, self.failures + 1);
        }
        if self.silent.is_empty() || self.failures >= PASSES_FOR_LOSS {
            return Some(BTreeSet::new());
        }
        if self.silent.range((self.from, Unbounded)).next().is_none() {
            if !cx.timer.due(self.due) {
                return None;
            }
            (self.from, self.passes_done) = (Unbounded, self.passes_done + 1);
            if self.passes_done >= if self.saw_loss { PASSES_FOR_LOSS } else { PASSES } {
                return Some(mem::take(&mut self.silent));
            }
        }
        self.send_batch(cx);
        None
    }

    fn send_batch(&mut self, cx: &mut Context) {
        // Under a rate, a batch is what that allows in a tenth of a second.
        let limit = cx.settings.rate.map_or(AT_ONCE, |rate| (rate.get() as usize / 10).clamp(1, AT_ONCE));
        let addresses = Vec::from_iter(self.silent.range((self.from, Unbounded)).copied().take(limit));
        let Some(&last) = addresses.last().filter(|_| cx.take_frames(addresses.len() + 1)) else { return };
        let probe = |address| Probe { address, to: Some(self.member.mac) };
        cx.actions.push(Action::Probe(addresses.into_iter().chain([self.member.address]).map(probe).collect()));
        self.batch = Some(Batch { last, sent: cx.now() });
        self.due = cx.now() + ExpiryWatch::period(cx.intervals) / 2;
        cx.timer.due(cx.now() + cx.intervals.probe_wait());
    }
}
