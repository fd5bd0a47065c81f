//! Notices within a few milliseconds when the address of a dead or frozen daemon expires (rule 1).
//!
//! The kernel removes an address from 20 ms before to 1.1 s after the end of its lifetime, so the moment cannot be
//! calculated. Switches limit ARP (P9), so it cannot be found by frequent probes either. An [`ExpiryWatch`] uses ICMP
//! echoes to the holder's MAC, and only from the earliest time at which the address can expire.
//!
//! Its result is a hint to probe at once, and never a reason to take an address: a firewall may drop echoes, and a copy
//! of the address on another link may answer them. The usual probes therefore go on beside it.
//!
//! 1. When a silent holder's kernel answers a probe, make a watch. Drop it when the daemon is heard again.
//! 2. Call [`poll`](ExpiryWatch::poll) in every turn, and carry out the [`ExpiryStep`].
//! 3. The driver sends the echoes and reads the replies with `Network::echoes`. Pass each reply to
//!    [`handle_reply`](ExpiryWatch::handle_reply) before the next turn.

use std::time::Duration;

use super::timer::Timer;
use super::timing::{Intervals, KERNEL_OUTLIVES_DAEMON, LAPSES_AFTER, REFRESH_EVERY};
use crate::base::BootTime;

/// Counted from the daemon's last heartbeat, which came within one period of its last refresh. The margin lets a few
/// echoes be answered first.
pub const WATCH_FROM: Duration = LAPSES_AFTER.saturating_sub(REFRESH_EVERY).saturating_sub(Duration::from_millis(100));
/// The echoes in a row that an address must miss, after it has answered one.
const MISSES: u8 = 2;
/// The watch ends after this many in a row, as when a firewall drops them.
const MAX_UNANSWERED: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpiryStep {
    /// Send an echo for the address to the MAC that answered the probe.
    SendEcho,
    /// The address has stopped answering echoes, so probe for it now. This comes again only after another reply.
    Probe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExpiryWatch {
    echo_at: BootTime,
    until: BootTime,
    unanswered: u8,
    is_answering: bool,
    saw_loss: bool,
}

impl ExpiryWatch {
    /// `last_heard` is when the holder's daemon was last heard.
    pub fn new(last_heard: BootTime) -> Self {
        let (echo_at, until) = (last_heard + WATCH_FROM, last_heard + KERNEL_OUTLIVES_DAEMON);
        Self { echo_at, until, unanswered: 0, is_answering: false, saw_loss: false }
    }

    /// The time between echoes, which is also the time that each has to be answered.
    pub fn period(intervals: Intervals) -> Duration {
        intervals.tenths(1).max(Duration::from_millis(4))
    }

    pub fn poll(&mut self, timer: &mut Timer, intervals: Intervals) -> Option<ExpiryStep> {
        if self.unanswered >= MAX_UNANSWERED || timer.now >= self.until || !timer.due(self.echo_at) {
            return None;
        }
        if self.is_answering && self.unanswered >= MISSES {
            self.is_answering = false;
            timer.again();
            return Some(ExpiryStep::Probe);
        }
        self.unanswered += 1;
        timer.every(&mut self.echo_at, Self::period(intervals));
        Some(ExpiryStep::SendEcho)
    }

    pub fn handle_reply(&mut self) {
        self.saw_loss |= self.unanswered > 1;
        (self.unanswered, self.is_answering) = (0, true);
    }

    /// Whether an echo was lost or late while the address was still there. Silence then needs more probes than usual.
    pub fn saw_loss(&self) -> bool {
        self.saw_loss
    }
}
