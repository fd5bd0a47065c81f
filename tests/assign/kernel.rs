//! When Linux removes addresses whose lifetimes have ended. Times are in microseconds.
//!
//! `check_lifetime` in `net/ipv4/devinet.c` and `addrconf_verify_rtnl` in `net/ipv6/addrconf.c` follow the same rules, each
//! for its family. A check runs when any address changes, removes all that are due, and sets a timer for the next.

use crate::random::Random;

const MS: u64 = 1000;
const SECOND: u64 = 1000 * MS;
/// A check also removes the addresses that are due this soon.
const EARLY: u64 = 20 * MS;
/// The timer is moved to a whole second if that is this near.
const ROUNDING: u64 = 250 * MS;
/// The timer is set for no less than this.
const SHORTEST_WAIT: u64 = SECOND;

#[derive(Clone, Copy)]
pub struct ExpiryTimer {
    /// `CONFIG_HZ`.
    ticks_a_second: u64,
    /// The kernel's uptime when the simulation began.
    uptime: u64,
    /// How often something else changes an address, as when pods start.
    other_changes_every: Option<u64>,
}

impl ExpiryTimer {
    pub fn new(random: &mut Random) -> Self {
        Self {
            ticks_a_second: random.pick(&[100, 250, 300, 1000]),
            uptime: random.within(0..1000 * SECOND),
            other_changes_every: random.percent(30).then(|| random.within(500 * MS..8 * SECOND)),
        }
    }

    /// When an address whose lifetime ends at `end` is removed, given a check at `checked` and no address that ends sooner.
    pub fn removal(&self, checked: u64, end: u64) -> u64 {
        let (mut checked, end) = (checked + self.uptime, end + self.uptime);
        while checked + EARLY < end {
            let rounded = Some(end.next_multiple_of(SECOND)).filter(|second| second - end < ROUNDING);
            let timer = rounded.unwrap_or(end).max(checked + SHORTEST_WAIT);
            let other_change = self.other_changes_every.map_or(u64::MAX, |every| (checked + 1).next_multiple_of(every));
            checked = (timer + 1).next_multiple_of(self.granularity(timer - checked)).min(other_change);
        }
        checked - self.uptime
    }

    /// Each level of the timer wheel in `kernel/time/timer.c` has 63 usable slots, eight times as long as the last level's.
    fn granularity(&self, wait: u64) -> u64 {
        let mut slot = SECOND / self.ticks_a_second;
        while wait >= 63 * slot {
            slot *= 8;
        }
        slot
    }
}
