//! Keeps a driver from carrying out actions that have become unsafe since the election decided on them.
//!
//! The daemon can be stalled between a decision and its actions, and the kernel can refuse to add or remove an address.
//! For each event, a driver calls `begin`, then `allows` just before each action, and reports what the kernel did.
//! Afterwards it hands the guard's failures to the election. The simulators do the same.

use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use super::timing::{Intervals, LAPSES_AFTER};
use super::{Action, Change, Event, StoreEvent, assign};
use crate::base::BootTime;

/// A packet that was decided on longer ago than this is dropped, as another node may be the holder by now. The
/// elections expect packets to be lost, while a false one can depose a holder or give an address two.
const STALE_AFTER: Duration = Duration::from_secs(1);
/// A decision to take a group's VIPs is valid for as long as a "go" is, and at most this long.
const TAKE_WITHIN: Duration = Duration::from_millis(50);

/// The guard for one group. It never allocates.
#[derive(Clone)]
pub struct GroupGuard {
    take_within: Duration,
    decided: BootTime,
    /// Why the current actions have left a VIP off its link.
    address_failure: Option<Event>,
    write_dropped: bool,
    /// A release failed, so the VIPs may still be on their links. Peers and the store must not be told otherwise.
    unreleased: bool,
    /// Probes and claims were dropped for that reason, so until this time silence does not show that the VIPs are free.
    no_take_until: BootTime,
}

impl GroupGuard {
    pub fn new(heartbeat: Duration) -> Self {
        let take_within = Intervals { heartbeat }.go_valid().min(TAKE_WITHIN);
        let (decided, no_take_until) = Default::default();
        Self { take_within, decided, address_failure: None, write_dropped: false, unreleased: false, no_take_until }
    }

    /// The election has decided on the next actions at this time.
    pub fn begin(&mut self, decided: BootTime) {
        self.decided = decided;
    }

    /// Whether `action` may be carried out now.
    pub fn allows(&mut self, action: &Action, now: BootTime) -> bool {
        let (is_fresh, is_on_link) = (now - self.decided <= STALE_AFTER, self.address_failure.is_none());
        match *action {
            Action::Take if now < self.no_take_until => {
                self.address_failure = Some(Event::RefreshLate);
                false
            }
            Action::Take => self.is_in_time(self.decided + self.take_within, now),
            Action::Refresh { by } => self.is_in_time(by, now),
            Action::Frame { .. } | Action::Send { .. } if self.unreleased => {
                self.no_take_until = now + STALE_AFTER;
                false
            }
            Action::Frame { .. } | Action::Send { .. } | Action::Announce(..) => is_fresh && is_on_link,
            Action::Write(_) if self.unreleased => {
                self.write_dropped = true;
                false
            }
            Action::Log(Change::Gained(_) | Change::Restored) => is_on_link && now - self.decided < LAPSES_AFTER,
            _ => true,
        }
    }

    /// Records whether the kernel did a `Take`, `Refresh` or `Release`. `now` is read after the call has returned.
    pub fn record(&mut self, action: &Action, succeeded: bool, now: BootTime) {
        match *action {
            // The kernel has answered probes until now, and the election has not counted those frames (P9).
            Action::Release if succeeded && self.unreleased => {
                (self.unreleased, self.no_take_until) = (false, now + STALE_AFTER);
            }
            Action::Release => self.unreleased = !succeeded,
            // A stall just before the call may have let the address expire, and then the refresh put it back.
            Action::Refresh { by } if !self.is_in_time(by, now) => {}
            Action::Take | Action::Refresh { .. } if !succeeded => self.address_failure = Some(Event::AddressRefused),
            Action::Take => self.unreleased = false,
            _ => {}
        }
    }

    /// Whether the driver must try the release again. It has succeeded once the VIPs are gone, be it by expiry.
    pub fn is_unreleased(&self) -> bool {
        self.unreleased
    }

    /// The next failure that the election must be told of, once the actions are done.
    pub fn next_failure(&mut self) -> Option<Event> {
        let write_failure = || mem::take(&mut self.write_dropped).then_some(Event::Store(StoreEvent::WriteFailed));
        self.address_failure.take().or_else(write_failure)
    }

    fn is_in_time(&mut self, by: BootTime, now: BootTime) -> bool {
        if now > by {
            self.address_failure = Some(Event::RefreshLate);
        }
        now <= by
    }
}

/// The guard for the Services' addresses.
#[derive(Default)]
pub struct ServicesGuard {
    decided: BootTime,
    failures: Vec<assign::Event>,
    /// Releasing these failed, so they may still be on the link. Peers must not be told otherwise.
    unreleased: Vec<IpAddr>,
}

impl ServicesGuard {
    /// The election has decided on the next actions at this time.
    pub fn begin(&mut self, decided: BootTime) {
        self.decided = decided;
    }

    /// Whether `action` may be carried out now. A `Refresh` loses the addresses that it must not add.
    pub fn allows(&mut self, action: &mut assign::Action, now: BootTime) -> bool {
        use assign::Action::{Announce, Beacon, Refresh, Send, Take};
        match action {
            Take { addresses, by } => self.may_take(addresses, *by, now),
            Refresh { addresses, by } => {
                addresses.retain(|address| !self.failures.contains(&assign::Event::NotTaken(*address)));
                self.check_refresh(*by, now)
            }
            Send { .. } | Beacon(_) | Announce(_) => now - self.decided <= STALE_AFTER && self.unreleased.is_empty(),
            _ => true,
        }
    }

    /// Whether these addresses of a `Take` may still be added. A driver that adds them in parts asks before each.
    pub fn may_take(&mut self, addresses: &[IpAddr], by: BootTime, now: BootTime) -> bool {
        if now > by {
            self.failures.extend(addresses.iter().copied().map(assign::Event::NotTaken));
        }
        now <= by
    }

    /// Whether a `Refresh` is in time. Call it after the refresh too, which may have put back an expired address.
    pub fn check_refresh(&mut self, by: BootTime, now: BootTime) -> bool {
        self.failures.extend((now > by).then_some(assign::Event::RefreshLate));
        now <= by
    }

    /// These addresses of a `Take` are on the link.
    pub fn taken(&mut self, addresses: &[IpAddr]) {
        self.unreleased.retain(|address| !addresses.contains(address));
    }

    /// The kernel refused to add or refresh `address`.
    pub fn refused(&mut self, address: IpAddr) {
        self.failures.push(assign::Event::Refused(address));
    }

    /// The kernel did not remove `address`. Returns whether no other release is outstanding.
    pub fn release_failed(&mut self, address: IpAddr) -> bool {
        self.unreleased.push(address);
        self.unreleased.len() == 1
    }

    /// The addresses that the driver must try to release again. It reports those that are still there as failed.
    pub fn take_unreleased(&mut self) -> Vec<IpAddr> {
        mem::take(&mut self.unreleased)
    }

    /// The failures that the election must be told of, once the actions are done.
    pub fn take_failures(&mut self) -> Vec<assign::Event> {
        mem::take(&mut self.failures)
    }
}
