//! The waits that only shares have. Each leans on another, and says which.

use std::time::Duration;

use crate::election::timing::{Intervals, KERNEL_OUTLIVES_DAEMON, KERNEL_PROBE_EVERY};

/// A daemon that is silent may still have taken an address a moment later, which then lives for up to 5.4 s.
pub const SHARE_OUTLIVES_DAEMON: Duration = Duration::from_millis(5700);
/// From a witness's last answer. It may have lived until the next probe, and those refreshed with it 0.4 s longer.
pub const SHARE_OUTLIVES_WITNESS: Duration = KERNEL_PROBE_EVERY.saturating_add(Duration::from_millis(500));
/// After a rival, a leader probes before it deals. In this time a dead rival's addresses end, and a silent member that
/// gave way to it loses its seat.
pub const DOUBTS_LAST: Duration = KERNEL_OUTLIVES_DAEMON;

impl Intervals {
    /// A member takes an address only this soon after a report that the leader echoed. The leader's last probe for a
    /// silent member comes later, so it finds whatever was taken (P2).
    pub fn may_take_for(self) -> Duration {
        self.tenths(15)
    }

    /// A member that had a page this recently is in touch with its leader, and objects to claims.
    pub fn in_touch(self) -> Duration {
        self.overdue() + self.tenths(8)
    }

    /// A gap this long between two heartbeats means that one was lost.
    pub fn heartbeat_lost(self) -> Duration {
        self.overdue() + self.tenths(5)
    }

    /// The successor claims after this long without a page. By then, nobody is in touch with a dead leader.
    pub fn leader_overdue(self) -> Duration {
        self.in_touch() + self.tenths(15)
    }

    /// A new leader believes its copy of the ledger if that was complete this recently.
    pub fn copy_keeps_for(self) -> Duration {
        self.leader_overdue() + self.tenths(25)
    }

    /// A new member is dealt nothing for this long, so that every copy that is believed lists every holder.
    pub fn newcomer_waits(self) -> Duration {
        self.copy_keeps_for() + self.tenths(10)
    }

    /// A silence this long ends a session, so that what was dealt in it and never taken is asked after again.
    pub fn session_ends(self) -> Duration {
        self.reply_window().max(Duration::from_millis(800))
    }

    /// A new leader gives the members that it inherits this long to copy its ledger.
    pub fn assembly(self) -> Duration {
        self.tenths(40)
    }

    /// A leader that was stalled, or heard a rival, decides nothing for this long, in which it may learn to resign.
    pub fn pause(self) -> Duration {
        self.tenths(20)
    }
}
