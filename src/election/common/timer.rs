//! Tracks the next deadline. Each check of whether a time has come also records it, so no deadline can be missed.

use std::time::Duration;

use crate::base::BootTime;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timer {
    pub now: BootTime,
    pub next: BootTime,
}

impl Timer {
    /// A timer with no deadline recorded yet. It fires after `at_most`.
    pub fn new(now: BootTime, at_most: Duration) -> Self {
        Self { now, next: now + at_most }
    }

    /// Whether `time` has come. If not, the timer fires by then.
    pub fn due(&mut self, time: BootTime) -> bool {
        let due = time <= self.now;
        if !due {
            self.next = self.next.min(time);
        }
        due
    }

    /// Like [`due`](Self::due), and moves a time that has come one period on.
    pub fn every(&mut self, time: &mut BootTime, period: Duration) -> bool {
        let due = self.due(*time);
        if due {
            *time = self.now + period;
            self.due(*time);
        }
        due
    }

    /// Fires again as soon as all waiting input has been delivered.
    pub fn again(&mut self) {
        self.next = self.now;
    }
}
