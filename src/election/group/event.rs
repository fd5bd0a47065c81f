//! The inputs of a group's election.

use std::net::IpAddr;
use std::time::Duration;

use crate::base::Mac;
use crate::election::{Datagram, Layout, LinkIndex, Message, Node, PortShare, Stamp, VipIndex, Warning};

/// Frames from this node's own MACs and from `--ignore-mac` never become events. A peer's other MACs are replaced by
/// the one that it has on the lead VIP's link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    /// [`Election::deadline`](crate::election::Election::deadline) has come. Deliver all waiting input first,
    /// or time spent stalled would look like silence.
    Timeout,
    /// Sent first, and then on every change, even one that is undone at once.
    Link(LinkState),
    /// Sent before the [`Link`](Self::Link) that goes with it. Until then, the layout is the default.
    Layout(Layout),
    /// Some VIPs can go on their link again, while the others could all along.
    LinkReturned,
    /// The groups that share this one's switch port have changed. Until this is sent, it has the port to itself.
    PortShared(PortShare),
    /// Another group on the port gave [`Action::WarnOtherGroups`](crate::election::Action::WarnOtherGroups).
    Warned(Warning),
    /// Some other host was seen, so the switch port forwards. Once after each gain of carrier is enough.
    HostSeen,
    /// The answer to [`Ask::Gateway`](crate::election::Ask::Gateway).
    GatewayAnswered(Mac),
    /// The answer to [`Ask::Witness`](crate::election::Ask::Witness), unless it is from the lead link's gateway.
    WitnessAnswered(LinkIndex),
    /// A frame with this group's marker. `asks` is the VIP that it asks for, which a holder's kernel answers.
    Marked {
        from: Node,
        message: Message,
        asks: Option<VipIndex>,
        link: LinkIndex,
    },
    /// An ARP reply or solicited NA for a VIP, addressed to this node.
    Answer {
        mac: Mac,
        vip: VipIndex,
    },
    /// A gratuitous ARP or unsolicited NA for a VIP.
    Announcement {
        mac: Mac,
        vip: VipIndex,
    },
    /// An unmarked NS for a VIP. Under OVN, that moves the VIP's port binding away from the holder.
    Solicited {
        mac: Mac,
        vip: VipIndex,
    },
    /// A peer datagram that passed authentication.
    Datagram {
        from: Node,
        datagram: Datagram,
    },
    /// The holder's datagram showed that it has the same VIPs as this node. Once is enough.
    HolderHasSameVips,
    /// It showed other VIPs, so another host may have been given one of this node's. Once for each list is enough.
    HolderHasOtherVips,
    /// The instance that this one inherited the VIPs from had another list of them.
    VipsChanged,
    /// Another node's [`Action::Echo`](crate::election::Action::Echo) reached this node's kernel.
    EchoRequest {
        from: IpAddr,
    },
    /// The reply to this node's [`Action::Echo`](crate::election::Action::Echo).
    EchoReply {
        from: IpAddr,
        stamp: Stamp,
    },
    /// The reply to this node's [`Action::EchoVip`](crate::election::Action::EchoVip).
    VipEchoed(VipIndex),
    Check(Outcome),
    /// What the checks' weights add to the priority from now on. It comes before the first [`Check`](Self::Check).
    Weight(i16),
    Store(StoreEvent),
    /// A VIP left the link, and not through [`Action::Release`](crate::election::Action::Release).
    AddressGone,
    /// The network may have dropped or forgotten the announcements, as a cloud does when its ports change.
    Rewired,
    /// The clock passed the deadline of an [`Action::Refresh`](crate::election::Action::Refresh) before it was done.
    RefreshLate,
    /// The kernel refused to add or refresh a VIP.
    AddressRefused,
    /// `vipd move`, on any node. Answered by exactly one [`Action::Moved`](crate::election::Action::Moved).
    Move {
        to: Option<IpAddr>,
    },
    /// `vipd drain` or `vipd undrain`.
    Drain(bool),
    /// Answered by exactly one [`Action::Stopped`](crate::election::Action::Stopped), within a few seconds.
    Stop(Stop),
}

/// The best state among the links of the group's VIPs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum LinkState {
    /// The link is missing, down, or without carrier.
    #[default]
    NoCarrier,
    /// The node is waiting for an address of its own there, in the VIP's family.
    NoAddress,
    /// `gateway` is true when the lead VIP's link has a gateway that is not itself one of the VIPs.
    Up { me: Node, gateway: bool },
}

/// The result of a health check, best first. The election is told what a [`Tally`](crate::election::Tally) makes of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Outcome {
    Passed,
    /// 401 or 403.
    Unauthorised,
    /// It has failed, but not yet `fall` times in a row. The node is not ready, but a holder keeps the VIP.
    Failing,
    /// A timeout or 5xx. A stalled etcd causes that on every node's `/readyz`, so it is slow to move the VIP.
    Struggling,
    /// Refused, shutting down, or a failed command. From a tally, it means `fall` failures in a row.
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stop {
    /// Hand the VIP to another node if there is one.
    Leave,
    /// The same, but this is the only control-plane Node: with no ready successor, leave the address for a while.
    LeaveAlone,
    /// Another instance on this node takes over, so leave the address to it.
    InPlace,
}

/// Records arrive in the store's order: never an older one after a newer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StoreEvent {
    /// The store answers and this is its record, changed or not. It comes every few seconds at least.
    Read(Record),
    /// The store does not answer reads, until the next `Read` or `Written`.
    Unavailable,
    /// The write succeeded. Each [`Write`](crate::election::Write) ends in exactly one of this and the next two.
    Written(Record),
    /// The record had changed, so nothing was written. A `Read` follows.
    Conflict,
    /// The write was refused or timed out. It may still land.
    WriteFailed,
}

/// The Lease, or the head of an etcd election.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Record {
    /// Changes with every write. A write names the revision that it replaces.
    pub revision: u64,
    /// Changes with every write that counts as a renewal.
    pub renewal: u64,
    pub owner: Owner,
    /// Rises when the owner changes.
    pub term: u64,
    /// How long it stays valid without a renewal. `None` if the store removes it by itself and shows no renewals.
    pub duration: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// There is no record.
    Absent,
    /// The record names nobody.
    Released,
    /// The vipd node with this address wrote the last renewal.
    Vipd(IpAddr),
    /// Another program wrote this node's name: kube-vip, before vipd replaced it.
    SameName,
    /// Another program wrote another name.
    Foreign,
}
