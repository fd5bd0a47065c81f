//! The frame budget (P9), and the pace that `--announce-rate` sets for the bursts that exceed it.

use std::time::Duration;

use crate::base::BootTime;
use crate::election::common::pacer::Pacer;

const PER_SECOND: usize = 12;
/// A little over a second, because frames reach the wire a little after they are decided.
pub const WINDOW: Duration = Duration::from_millis(1020);

/// How many frames may have been sent in the last second, this one included. The rest of the budget is kept for the
/// kernel's replies to other nodes' probes, which vipd cannot delay.
#[derive(Clone, Copy, Debug)]
pub enum Urgency {
    /// Beacons and repeated announcements.
    Routine = 6,
    /// Probes, presence, the steps of a move, and first announcements.
    Urgent = 10,
    /// The presence probe that makes a rival release the VIP (P2).
    Vital = 12,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Budget {
    /// When the latest frames were sent, newest first. A burst's are not among them.
    sent: [Option<BootTime>; PER_SECOND],
    /// Every frame delays the next frame of a burst.
    pub bursts: Pacer,
}

impl Budget {
    /// The earliest time at which `frames` more fit.
    pub fn room_at(&self, frames: usize, urgency: Urgency) -> BootTime {
        let must_have_left = self.sent[urgency as usize - frames];
        must_have_left.map_or(BootTime::default(), |sent| sent + WINDOW)
    }

    pub fn spend(&mut self, now: BootTime, frames: usize) {
        self.sent.rotate_right(frames);
        self.sent[..frames].fill(Some(now));
        self.bursts.charge(now, frames);
    }
}
