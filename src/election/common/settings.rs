//! The settings that an election starts with.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use crate::base::BootTime;

/// The most VIPs in one group.
pub const MAX_VIPS: usize = 1000;
/// The kernel's time to refresh IPv6 addresses grows with the square of their number. More would delay heartbeats.
pub const MAX_IPV6_VIPS: usize = 250;
/// A takeover of this many VIPs in each family fits the frame budget (P9).
const FEW_VIPS: usize = 4;
/// The most other nodes that one node keeps track of.
pub const MAX_PEERS: usize = 64;
/// The address's `valid_lft`. Shorter lifetimes lapse on a busy node.
pub const ADDRESS_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Settings {
    /// One to [`MAX_VIPS`] addresses, sorted. The first is the lead VIP: the election runs on its link and family.
    pub vips: Vec<IpAddr>,
    pub heartbeat: Duration,
    pub priority: u8,
    /// Ask a holder of lower priority for the VIP after being ready for this long.
    pub preempt_after: Option<Duration>,
    /// Whether [`Event::Check`](crate::election::Event::Check) will come. A node without a check is ready.
    pub checked: bool,
    /// The node never holds the VIP while its check fails, even if no other node can take it.
    pub check_required: bool,
    /// The node votes, and never holds the VIP.
    pub witness: bool,
    /// Present when there is a store.
    pub lease: Option<LeaseTimes>,
    /// `--peers`, which may include this node. When it is empty, any node on the link may take part.
    pub peers: Vec<IpAddr>,
    pub require: Option<Require>,
    /// `--announce-rate`: the most frames a second in a burst.
    pub rate: Option<NonZeroU32>,
}

impl Settings {
    pub fn ipv4_vips(&self) -> usize {
        self.vips.partition_point(IpAddr::is_ipv4)
    }

    /// A large group probes for and announces all its VIPs in a burst when it takes them.
    pub fn is_large(&self) -> bool {
        self.ipv4_vips() > FEW_VIPS || self.vips.len() > 2 * FEW_VIPS
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LeaseTimes {
    pub duration: Duration,
    /// With `--require lease`, how long the holder goes on without a renewal.
    pub renew_deadline: Duration,
    pub renew_every: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Require {
    Lease,
    Quorum,
}

/// What is on the link when the election starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Start {
    /// No VIP is on its link.
    Clean,
    /// A VIP is on its link, left by an earlier vipd or by kube-vip. The election adopts or clears it.
    Leftover,
    /// The instance before this one was the holder, and left the VIPs on the link for it.
    Inherited(HolderState),
}

/// What a holder passes to the next instance on the same node. Both read the same clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HolderState {
    pub since: BootTime,
    pub refreshed: BootTime,
    /// With `--require`, when the Lease's or the majority's support ends.
    pub supported_until: Option<BootTime>,
}
