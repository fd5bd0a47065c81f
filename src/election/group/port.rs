//! Rule 13: groups that share a switch port send their routine frames in time slots, so that P9 holds for the port.
//!
//! All groups of a process read one clock, so each can work out its own slots from its index. In any second, the slots
//! of all groups together allow five presence frames and two others. The rest of the budget is for the kernel's replies
//! to answer checks, of which each other node sends at most one a second.

use std::time::Duration;

use crate::base::BootTime;
use crate::election::timing::PRESENCE_EVERY;

/// The largest [`Report::slowdown`](crate::election::Report::slowdown) that fits a marker. It is enough for 256 groups.
const MAX_SLOWDOWN: u32 = 7;
/// Each group in turn gets this long: the first half for an announcement, and the second for two probes.
const TURN_LENGTH: Duration = Duration::from_millis(2200);
/// So many groups wake together. That saves wake-ups, and their datagrams still fit a socket's buffer.
const BATCH: u32 = 64;
const BATCHES_APART: Duration = Duration::from_millis(25);
/// The groups of a batch spread their work of each second over ten steps, so that it delays no heartbeat for long.
const STEP: Duration = Duration::from_millis(100);

/// A successor needs about a fifth of this to take one group's VIPs.
const OFFERS_APART: Duration = Duration::from_millis(1);

/// A group's position among the groups of its process that send through one switch port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortShare {
    /// Counts from 0, and differs for each of the groups.
    pub index: u32,
    pub groups: u32,
    /// Each of this group's presence frames goes on two VLANs of the port.
    pub(super) has_trunk: bool,
}

/// The kinds of routine frame. A group has a separate series of slots for each.
#[derive(Clone, Copy, Debug)]
pub(super) enum Slot {
    /// The holder's presence probe, or a standby's beacon.
    Presence,
    /// The repeated announcement of one VIP.
    Announcement,
    /// The holder's probe for one of the other VIPs, or the successor's answer check.
    Probe,
    GatewayLookup,
}

impl PortShare {
    pub const ALONE: Self = Self::new(0, 1);

    pub const fn new(index: u32, groups: u32) -> Self {
        Self { index, groups, has_trunk: false }
    }

    pub(super) fn is_shared(self) -> bool {
        self.groups > 1
    }

    /// How often the presence interval must double for all groups together to send at most four such frames a second.
    /// At exactly four, five can fall in one second. A trunk has no room for that, so there the rate stays below four.
    pub(super) fn slowdown(self) -> u8 {
        (self.groups + u32::from(self.has_trunk)).div_ceil(2).next_power_of_two().ilog2().min(MAX_SLOWDOWN) as u8
    }

    /// The time from one of this group's slots to its next of the same kind. Zero if the port is not shared.
    pub(super) fn period(self, slot: Slot) -> Duration {
        match slot {
            _ if !self.is_shared() => Duration::ZERO,
            Slot::Presence => PRESENCE_EVERY * (1 << self.slowdown()),
            Slot::Announcement | Slot::Probe | Slot::GatewayLookup => TURN_LENGTH * self.groups,
        }
    }

    /// When to send the routine frame after the one at `last`, where a group with a port of its own waits `interval`.
    /// On a shared port, that is the last slot within the interval, or else the first after it.
    pub(super) fn next_frame(self, slot: Slot, last: BootTime, interval: Duration) -> BootTime {
        if !self.is_shared() {
            return last + interval;
        }
        let period = self.period(slot);
        let offset = match slot {
            Slot::Presence | Slot::Announcement => Duration::ZERO,
            Slot::Probe | Slot::GatewayLookup => TURN_LENGTH / 2,
        };
        first_after(last + interval.saturating_sub(period), period, period * self.index / self.groups + offset)
    }

    /// How long this group waits before it offers its VIPs. Groups that all let go at once would each be unanswered
    /// until the successor had taken those before it.
    pub(super) fn offer_delay(self) -> Duration {
        OFFERS_APART * self.index
    }

    /// When to repeat work that sends no frame, such as a heartbeat. It is at most `interval` after `last`.
    pub(super) fn next_tick(self, last: BootTime, interval: Duration) -> BootTime {
        if !self.is_shared() {
            return last + interval;
        }
        first_after(last, interval, STEP * (self.index % 10) + BATCHES_APART * (self.index / BATCH))
    }
}

/// The first time after `time` that is `phase` past a multiple of `period`.
fn first_after(time: BootTime, period: Duration, phase: Duration) -> BootTime {
    let (period, phase) = (period.as_nanos() as u64, phase.as_nanos() as u64);
    let into_period = (time.as_nanos() % period + period - phase % period) % period;
    time + Duration::from_nanos(period - into_period)
}

/// How much longer than usual the gap between the presence frames of a peer that reports `slowdown` may be.
pub(super) fn extra_gap(slowdown: u8) -> Duration {
    let extra = PRESENCE_EVERY * ((1 << slowdown) - 1);
    // The two clocks may run at different rates.
    extra + extra / 32
}
