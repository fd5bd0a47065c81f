//! Probes a silent leader's kernel while this node claims (rule 3).
//!
//! A new leader must know whether its predecessor still serves its addresses. It sends the last probes itself, and these
//! count as the first ones, so that the two waits overlap.

use std::net::IpAddr;

use super::context::Context;
use super::{Action, Probe};
use crate::base::BootTime;

#[derive(Default)]
pub struct PredecessorProbes {
    address: Option<IpAddr>,
    sent: u8,
    probe_at: BootTime,
    is_answered: bool,
}

impl PredecessorProbes {
    pub fn turn(&mut self, cx: &mut Context, probe: Probe) {
        if self.address != Some(probe.address) {
            *self = Self { address: Some(probe.address), ..Self::default() };
        }
        let has_more = !self.is_answered && self.sent < cx.quick_probes() * 2 / 3;
        let gap = cx.quick_probe_gap();
        if has_more && cx.timer.every(&mut self.probe_at, gap) {
            self.sent += 1;
            cx.actions.push(Action::Probe(vec![probe]));
        }
    }

    pub fn handle_answer(&mut self, address: IpAddr) {
        self.is_answered |= self.address == Some(address);
    }

    /// How many probes in a row `address` has left unanswered.
    pub fn unanswered(&self, address: Option<IpAddr>) -> u8 {
        if self.address == address && !self.is_answered { self.sent } else { 0 }
    }
}
