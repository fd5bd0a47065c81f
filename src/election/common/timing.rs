//! The waits of the elections. Those that detect a failure scale with the heartbeat. Those that space frames out do
//! not, because the frame budget is fixed (P9).

use std::time::Duration;

use crate::election::ADDRESS_LIFETIME;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const REFRESH_EVERY: Duration = millis(1000);
/// The kernel may end a lifetime a few ticks early, so the holder gives up before it can.
pub const LAPSES_AFTER: Duration = ADDRESS_LIFETIME.saturating_sub(millis(100));
/// A dead daemon's address ends within 6.1 s. After this long, an answer from its MAC counts as a foreign host's.
pub const KERNEL_OUTLIVES_DAEMON: Duration = millis(7000);
/// The same, for a peer on another subnet, whose kernel cannot be asked whether it still has the address.
pub const ADDRESS_OUTLIVES_DAEMON: Duration = millis(6000);
/// A lone control-plane node's address outlasts its daemon by this much, so that its kubelet can replace the pod.
pub const LINGER: Duration = millis(120_000);

pub const PRESENCE_EVERY: Duration = millis(500);
pub const PRESENCE_OVERDUE: Duration = millis(750);
/// A node that joins the link listens for one presence probe before it sends probes of its own.
pub const LISTEN: Duration = millis(600);
/// Other nodes answer a newcomer's beacon within this time, and nodes that start together meet.
pub const SHORT_LISTEN: Duration = millis(100);
/// How long a switch port may have carrier without forwarding.
pub const FRESH_LINK: Duration = millis(40_000);

/// How often a standby reports to the others.
pub const REPORT_EVERY: Duration = millis(1000);
/// How often a standby also sends a beacon when UDP reaches every known peer, so that unknown peers find it.
pub const BEACON_EVERY: Duration = millis(5000);
pub const UDP_WORKS_FOR: Duration = millis(2300);
pub const PEER_LIVES_FOR: Duration = millis(3000);
pub const PEER_FORGOTTEN_AFTER: Duration = millis(600_000);

/// A holder is deaf if it receives nothing for this long after a standby that UDP does not reach.
pub const BEACON_TIMEOUT: Duration = millis(1500);
/// The same after the gateway's answer.
pub const GATEWAY_TIMEOUT: Duration = millis(2000);

/// How often the successor probes a kernel that keeps answering.
pub const KERNEL_PROBE_EVERY: Duration = millis(300);
/// Each standby waits this much longer than the one ranked above it.
pub const RANK_DELAY: Duration = millis(500);

/// A peer that the Lease names has this long to report whether it holds the VIP.
pub const OWNER_MAY_EXPLAIN: Duration = millis(1200);
pub const UNREADY_WAIT: Duration = millis(3000);
/// A kube-vip that has lost the Lease can keep its address for 32 s.
pub const FOREIGN_HOST_WAIT: Duration = millis(35_000);

/// The waits that scale with the heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Intervals {
    pub heartbeat: Duration,
}

impl Intervals {
    pub fn tenths(self, count: u32) -> Duration {
        self.heartbeat * count / 10
    }

    /// A heartbeat is missed after this long. The margin is at least one scheduler tick, however short the heartbeat.
    pub fn overdue(self) -> Duration {
        self.heartbeat + self.tenths(2).max(millis(4))
    }

    /// The time that a probe has to be answered.
    pub fn probe_wait(self) -> Duration {
        self.tenths(3)
    }

    /// The time that others have to object to a claim.
    pub fn claim_wait(self) -> Duration {
        self.tenths(3)
    }

    /// How much longer a claim lasts when no other standby answers it. P6 leaves no more.
    pub fn claim_reply_wait(self) -> Duration {
        self.tenths(8).max(millis(50))
    }

    /// How much longer a claim lasts while votes are missing. A voter that has just started or voted is free by then.
    pub fn claim_vote_wait(self) -> Duration {
        self.tenths(40)
    }

    /// The pause after a failed claim. It lets the votes for that claim expire, and limits the frames that claims cost.
    pub fn claim_again(self) -> Duration {
        self.tenths(50).max(RANK_DELAY)
    }

    /// Waking later than this means that the daemon, or the whole machine, was stalled.
    pub fn stall(self) -> Duration {
        self.tenths(5)
    }

    /// "Go" is void this long after the acknowledgement.
    pub fn go_valid(self) -> Duration {
        self.tenths(5)
    }

    /// A standby that answers heartbeats has been seen within this time. If it were as short as a short heartbeat,
    /// a little loss would make each standby the successor in turn, and all would probe fast.
    pub fn reply_window(self) -> Duration {
        self.tenths(35).max(KERNEL_PROBE_EVERY)
    }
}
