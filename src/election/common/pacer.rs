//! Spaces frames out, as `--announce-rate` asks.

use std::time::Duration;

use super::timer::Timer;
use crate::base::BootTime;

/// Frames that are overdue by no more than this are still sent, as timers are coarser than a high rate.
const CATCH_UP: Duration = Duration::from_millis(5);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pacer {
    /// How long each frame delays the next. With `None`, no frame waits.
    per_frame: Option<Duration>,
    next: BootTime,
}

impl Pacer {
    pub fn set_gap(&mut self, per_frame: Option<Duration>) {
        self.per_frame = per_frame;
    }

    /// Whether `frames` may be sent now. If so they are charged, and if not, the timer fires when they may.
    pub fn admit(&mut self, timer: &mut Timer, frames: usize) -> bool {
        let is_admitted = timer.due(self.next);
        if is_admitted {
            self.charge(timer.now, frames);
        }
        is_admitted
    }

    /// Delays later frames for these, which are sent without waiting.
    pub fn charge(&mut self, now: BootTime, frames: usize) {
        if let Some(per_frame) = self.per_frame {
            self.next = self.next.max(now - CATCH_UP) + per_frame * frames as u32;
        }
    }
}
