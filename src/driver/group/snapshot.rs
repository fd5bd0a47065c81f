//! What a group shows of itself, for `status` and metrics.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::base::{BootTime, Mac, list_some};
use crate::clients;
use crate::driver::Routing;
use crate::election::{Gain, Loss, View};
use crate::health::CheckState;
use crate::net::udp::Rejection;
use crate::store::StoreState;
use crate::wire::datagram::Digests;

/// A group at one moment.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// When it was taken. The other times in it are readings of the same clock.
    pub now: BootTime,
    pub view: View,
    /// The lead VIP's link, once there is one to choose.
    pub link: Option<String>,
    /// The names that peers gave in their datagrams. A peer that is heard only by ARP or NDP has none.
    pub peer_names: Vec<(IpAddr, String)>,
    /// What they said of their settings.
    pub peer_digests: Vec<(IpAddr, Digests)>,
    /// While a new lowest VIP is waiting, the peers that do not have the same new list of VIPs yet.
    pub not_reloaded: Vec<IpAddr>,
    /// One of the VIPs is on this node's links, whoever put it there.
    pub has_a_vip: bool,
    /// Each peer's MAC, with the others that it is known to have.
    pub peer_macs: Vec<(Mac, Vec<Mac>)>,
    /// Senders whose datagrams are being refused.
    pub rejected_peers: Vec<(IpAddr, Rejection)>,
    /// Why the peer port is not open, which leaves the election to ARP or NDP.
    pub port_error: Option<String>,
    /// That port.
    pub awaited_port: Option<u16>,
    /// What the last check said, in words.
    pub check_reason: Option<String>,
    pub checks: Vec<CheckState>,
    /// Why some commands of checks and hooks cannot run.
    pub command_obstacles: Vec<String>,
    pub store: Option<StoreState>,
    /// This node's last gain or loss.
    pub last_move: Option<(Transition, BootTime)>,
    pub counters: Counters,
    pub clients: clients::Counts,
    /// `None` for a group on a link. A routed group's view has no peers, and names a holder only when that is this node.
    pub routing: Option<Routing>,
}

impl Snapshot {
    /// A peer's name, or its address if it has sent none.
    pub fn name_of(&self, address: IpAddr) -> String {
        let known = self.peer_names.iter().find(|(peer, _)| *peer == address);
        known.map_or_else(|| address.to_string(), |(_, name)| name.clone())
    }

    /// What the group's new settings are waiting for, in words.
    pub fn pending_reload(&self) -> Option<String> {
        let names = Vec::from_iter(self.not_reloaded.iter().map(|peer| self.name_of(*peer)));
        let names = Some(list_some(&names, 8)).filter(|names| !names.is_empty())?;
        Some(format!("the lowest VIP changes, so the new settings wait until these nodes have the same VIPs: {names}"))
    }
}

/// This node became the holder, or stopped being it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    Gained(Gain),
    Lost(Loss),
}

/// What the hooks may have to be told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HookEvent {
    Moved(Transition),
    /// The group has started, and has found that this node is not the holder.
    StandingBy,
    /// This node stays the holder, but another node's command may have undone what this node's did.
    RivalYielded,
    /// Why the link cannot be used, or `None` when it can be again.
    LinkFault(Option<String>),
    /// The same for the checks. It also comes with their first result.
    CheckFault(Option<String>),
}

/// Totals since the group started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub gains: u64,
    pub losses: u64,
    pub conflicts: u64,
    /// Times that somebody else removed a VIP and it was put back.
    pub restores: u64,
    pub failed_checks: u64,
    /// ARP and NDP frames.
    pub frames_sent: u64,
    pub datagrams_sent: u64,
    pub datagrams_received: u64,
    /// Datagrams for this group that failed authentication, were replayed, or came from an unlisted address.
    pub datagrams_refused: u64,
}
