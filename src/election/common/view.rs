//! The election's state and changes, for logs, `status` and metrics.

use std::net::IpAddr;
use std::time::Duration;

use crate::base::{BootTime, Mac};
use crate::election::{LinkFault, LinkState, Node, Readiness, Report, Role, VipIndex};

/// A change that is reported once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    Gained(Gain),
    Lost(Loss),
    /// Another node held the VIP at the same time, or may have, and this one is still the holder.
    RivalYielded,
    /// Another vipd node is now the holder.
    Following(Node),
    /// This standby is not taking a VIP that no vipd daemon holds.
    Waiting(Wait),
    /// A host that is not the holder answers for a VIP.
    Conflict(Conflict),
    /// Somebody else removed the address, and it was put back.
    Restored,
    /// A VIP found on the link at start belongs elsewhere, and was removed.
    LeftoverCleared,
    /// The only control-plane node is stopping, and leaves the address on its link for this long.
    Lingering(Duration),
}

/// Why this node became the holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gain {
    /// Nobody answered for the VIP.
    Vacant,
    /// That holder stopped answering.
    Silence(Node),
    /// That holder handed it over.
    HandedOver(Node),
    /// This node won the Lease, and has waited long enough for a foreign host to stop answering.
    OverrodeForeignHost(Mac),
    /// It was on the link at start, and nobody else answered.
    Adopted,
    /// The instance before this one held it.
    Inherited,
    /// A routed group without `--elect`, in which every ready node announces.
    Ready,
    /// A routed group's store names this node.
    Elected,
    /// A routed group's store has yet to answer, so every ready node announces.
    NoneElected,
}

/// Why this node stopped being the holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Loss {
    HandedOver {
        to: Node,
        cause: Cause,
    },
    /// The daemon is stopping, and no other node accepted the VIP.
    Stopping,
    NoCarrier,
    NoAddress,
    /// The daemon was stalled until the address was gone.
    Lapsed,
    AddressRefused,
    /// There were two holders, and this other node won by rule 7.
    Rival(Node),
    /// A host that is not a vipd node announced the VIP and answers for it.
    ForeignHost(Mac),
    /// A later term of the Lease names another node.
    LeaseTaken,
    /// `--require lease`, and the Lease was not renewed in time.
    LeaseNotRenewed,
    /// `--require quorum`, and no majority answered.
    NoQuorum,
    /// This node took its route back.
    Withdrawn(Cause),
    /// With `--elect`, no BGP session carried the route.
    NoRouter,
    /// No other node accepted the VIP, and this one may not keep it.
    Ineligible(Ineligible),
}

/// Why a node may not hold the VIP even if no other node can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ineligible {
    Witness,
    /// With `--check-required`.
    CheckFails,
}

/// Why a planned move was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    Stopping,
    Asked,
    Drained,
    Unreachable,
    LostLink,
    Unhealthy,
    Preempted,
    /// A reload has made the holder a witness.
    Witness,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wait {
    /// The link has no carrier, or the node has no address on it.
    Link,
    /// The link is new and no other host has been seen on it, so the switch may not be forwarding yet.
    FreshLink,
    /// The holder's daemon is silent, but its kernel still answers and serves clients.
    HolderKernel(Mac),
    /// The holder is on another subnet, and echoes do not reach it.
    RemoteHolder(Node),
    /// A host that is not a vipd node answers for the VIP.
    ForeignHost(Mac),
    /// This node is not ready, or is drained, and gives the others time.
    NotReady,
    Ineligible(Ineligible),
    /// The Lease names another node and has not expired.
    Lease,
    /// `--require lease`, and the store does not answer.
    Store,
    /// `--require quorum`, and no majority votes for this node.
    Quorum,
    /// That node has a better rank, or still sees the holder.
    Peer(Node),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conflict {
    pub mac: Mac,
    pub vip: VipIndex,
    /// Set when the MAC is a standby's: proxy ARP, or kube-proxy's IPVS mode without `strictARP`.
    pub standby: Option<IpAddr>,
}

/// The election's state at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    pub link: LinkState,
    pub role: Role,
    pub readiness: Readiness,
    /// The priority, with the weights of the checks. A routed group has none.
    pub priority: Option<u8>,
    pub drained: bool,
    /// The vipd node that holds the VIP, which may be this one, and since when.
    pub holder: Option<(Node, BootTime)>,
    /// This standby has heard the holder answer for every VIP, or announce it.
    pub reaches_holder: bool,
    pub waiting: Option<Wait>,
    /// The conflicts that are still being seen.
    pub conflicts: Vec<Conflict>,
    pub link_faults: Vec<LinkFault>,
    /// The store answers reads, and did not fail the last write.
    pub store_answers: bool,
    /// The Lease named this node when it was last read.
    pub holds_lease: bool,
    pub peers: Vec<PeerView>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerView {
    pub node: Node,
    pub report: Report,
    pub last_seen: BootTime,
    /// False once it has been silent for too long to trust `report`.
    pub live: bool,
    /// Datagrams pass in both directions. Otherwise only ARP or NDP does.
    pub udp: bool,
}
