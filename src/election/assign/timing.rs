//! The intervals that only the Services' election has.

use std::time::Duration;

use crate::election::timing::{Intervals, KERNEL_OUTLIVES_DAEMON, KERNEL_PROBE_EVERY};

/// A daemon that is silent may still have taken an address a moment later, which then lives for up to 6.1 s.
pub const ADDRESSES_OUTLIVE_DAEMON: Duration = Duration::from_millis(6300);
/// Counted from the probe address's last answer. It may have stayed until the next probe, and the addresses that were
/// refreshed with it 1.1 s longer.
pub const ADDRESSES_OUTLIVE_ANSWER: Duration = KERNEL_PROBE_EVERY.saturating_add(Duration::from_millis(1150));
/// For this long after hearing another leader, a leader probes each address before assigning it. In that time a dead
/// leader's addresses expire, and a silent member that followed it is removed.
pub const PROBE_FIRST_FOR: Duration = KERNEL_OUTLIVES_DAEMON;

impl Intervals {
    /// A member takes an address only this soon after a report that the leader echoed. The leader's last probe for a
    /// silent member comes later, so it finds whatever was taken (P2).
    pub fn may_take_for(self) -> Duration {
        self.tenths(15)
    }

    /// A member that had an update this recently is in touch with its leader, and objects to claims.
    pub fn in_touch(self) -> Duration {
        self.overdue() + self.tenths(8)
    }

    /// A gap this long between two heartbeats means that one was lost.
    pub fn heartbeat_lost(self) -> Duration {
        self.overdue() + self.tenths(5)
    }

    /// The successor claims after this long without an update. By then, nobody is in touch with a dead leader.
    pub fn leader_overdue(self) -> Duration {
        self.in_touch() + self.tenths(15)
    }

    /// A new leader trusts its replica if that was complete this recently.
    pub fn replica_valid_for(self) -> Duration {
        self.leader_overdue() + self.tenths(25)
    }

    /// A new member is assigned nothing for this long, so that every trusted replica lists every holder.
    pub fn admission_delay(self) -> Duration {
        self.replica_valid_for() + self.tenths(10)
    }

    /// A silence this long ends a session, so that addresses that were assigned in it and never taken are looked up
    /// again.
    pub fn session_ends(self) -> Duration {
        self.reply_window().max(Duration::from_millis(800))
    }

    /// A new leader gives the members that it inherits this long to replicate its table.
    pub fn replication_wait(self) -> Duration {
        self.tenths(40)
    }

    /// It does not wait for one that has not even reported in this time.
    pub fn first_report_wait(self) -> Duration {
        self.probe_wait() * 3
    }

    /// A beacon that contradicts the previous one waits this long after it. An isolated leader's announcements wait
    /// twice as long, so they still come after the beacon.
    pub fn beacon_spacing(self) -> Duration {
        self.tenths(1) / 2
    }

    /// A volunteer that has not acted on an offer in this time never will. The leader may have been late by
    /// [`in_touch`](Self::in_touch) in sending it, and the volunteer by two [`overdue`](Self::overdue) turns and
    /// [`go_valid`](Self::go_valid).
    pub fn offer_wait(self) -> Duration {
        self.in_touch() + self.overdue() * 2 + self.go_valid()
    }

    /// A leader that was stalled, or heard another leader, decides nothing for this long, as it may have to resign.
    pub fn pause(self) -> Duration {
        self.tenths(20)
    }
}
