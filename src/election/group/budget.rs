//! The frame budget (P9).

use std::time::Duration;

use crate::base::BootTime;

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

/// When the latest frames were sent, newest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Budget([Option<BootTime>; PER_SECOND]);

impl Budget {
    /// The earliest time at which `frames` more fit.
    pub fn room_at(&self, frames: usize, urgency: Urgency) -> BootTime {
        let must_have_left = self.0[urgency as usize - frames];
        must_have_left.map_or(BootTime::default(), |sent| sent + WINDOW)
    }

    pub fn spend(&mut self, now: BootTime, frames: usize) {
        self.0.rotate_right(frames);
        self.0[..frames].fill(Some(now));
    }
}
