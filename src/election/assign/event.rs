//! Everything that [`Election`](super::Election) can be told.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use super::{Beacon, Datagram, MoveRequest};
use crate::base::Mac;
use crate::election::{LinkState, Node};

/// The most members that one leader admits.
pub const MAX_MEMBERS: usize = 1024;
/// The most addresses that one table lists.
pub const MAX_ADDRESSES: usize = 65_536;

/// A node's name in Kubernetes, of at most 253 bytes.
pub type NodeName = Arc<str>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub name: NodeName,
    pub heartbeat: Duration,
    /// The most frames a second for announcing addresses and asking who has them.
    pub rate: Option<NonZeroU32>,
    /// The leader rebalances by itself once no member has become ready for this long.
    pub rebalance_after: Option<Duration>,
}

/// The nodes that may hold an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Eligible {
    AnyNode,
    /// Those with a serving endpoint, which may be none.
    Only(Vec<NodeName>),
}

impl Eligible {
    pub fn allows(&self, name: &str) -> bool {
        match self {
            Self::AnyNode => true,
            Self::Only(names) => names.iter().any(|eligible| **eligible == *name),
        }
    }
}

/// How up to date this node's list of Services is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncState {
    /// The first list is not complete yet.
    Missing,
    /// The watch is down, so this node uses what it last saw.
    Stale,
    Current,
}

/// Frames from `--ignore-mac` never become events, nor do those of another cluster's nodes' beacons.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// [`Election::deadline`](super::Election::deadline) has come. Deliver all waiting input first, or time spent
    /// stalled would look like silence. Other events only update the state, and leave the work to this one.
    Timeout,
    /// The state of the link on which the nodes meet. Sent first, and then on every change.
    Link(LinkState),
    /// Some other host was heard, so the switch port forwards.
    HostHeard,
    /// The answer to [`Action::AskGateway`](super::Action::AskGateway).
    GatewayAnswered(Mac),

    /// A Service has this address, or its eligible nodes have changed.
    Wanted(IpAddr, Eligible),
    /// Whenever this address needs a new node, these come first. The preference alone does not move it.
    Preferred(IpAddr, Vec<NodeName>),
    /// No Service has this address any more.
    Unwanted(IpAddr),
    SyncState(SyncState),
    /// Whether the Node is excluded from load balancers.
    Excluded(bool),

    Beacon {
        from: Node,
        beacon: Beacon,
    },
    /// A datagram that passed authentication.
    Datagram {
        from: IpAddr,
        datagram: Datagram,
    },
    /// An ARP reply or solicited NA, addressed to this node. A probe for an address that this node has on a link where
    /// vipd would not put it, such as `kube-ipvs0`, is answered with the node's own MAC.
    Answer {
        mac: Mac,
        address: IpAddr,
    },
    /// The reply to an [`Action::Echo`](super::Action::Echo).
    EchoReply(IpAddr),
    /// The answer to a probe for this node's own address, or for a VIP that a group holds here. No frame would come.
    Occupied(IpAddr),
    /// Another host's gratuitous ARP or unsolicited NA.
    Announcement {
        mac: Mac,
        address: IpAddr,
    },
    /// An unmarked NS, which under OVN takes the port binding from the holder.
    Solicited(IpAddr),
    /// The link of this address has a new MAC.
    Rewired(IpAddr),

    /// An earlier vipd or kube-vip left this address on the link. It will be taken or released.
    Found(IpAddr),
    /// The address left the link, and not through [`Action::Release`](super::Action::Release).
    Gone(IpAddr),
    /// This node cannot have the address: the kernel refused it, or its own link is missing or down.
    Refused(IpAddr),
    /// The clock had passed the deadline of an [`Action::Take`](super::Action::Take), so the address was not added.
    NotTaken(IpAddr),
    /// The clock passed the deadline of an [`Action::Refresh`](super::Action::Refresh) before it was done.
    RefreshLate,

    /// `vipd drain` or `vipd undrain`.
    Drain(bool),
    /// `vipd move --rebalance`, on any node. It is over when [`View::settled`](super::View::settled) is true again.
    Rebalance,
    /// `vipd move --service`, on any member. [`Election::check_move`](super::Election::check_move) makes the request.
    Move(MoveRequest),
    /// Answered by exactly one [`Action::Stopped`](super::Action::Stopped), once the addresses are handed over.
    Stop,
}
