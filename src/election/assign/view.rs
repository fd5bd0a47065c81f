//! What [`Election`](super::Election) shows of itself, for logs, `status` and metrics.

use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;

use super::{Eligibility, NodeName};
use crate::base::Mac;
use crate::election::Loss;

/// A change that is logged once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// This node is now the leader, or is no longer.
    Leading(bool),
    Following(IpAddr),
    /// The leader is heard on the link, but datagrams do not pass.
    NoUdp(IpAddr),
    /// This node released this many addresses at once, unasked.
    Dropped(usize, Loss),
    Joined(NodeName),
    /// A member's daemon is silent, and its kernel still serves its addresses.
    Absent(NodeName),
    /// A member is gone, and this many addresses are assigned again.
    Left(NodeName, usize),
    /// A host that is no member answers for this address, and perhaps for more.
    ForeignHost(Mac, IpAddr),
    /// Several members answer for an address that they do not hold.
    AllAnswer(IpAddr),
    /// This member runs, but is not heard to answer for this address, and perhaps for more.
    Unreachable(NodeName, IpAddr),
    /// This node is the leader, and has stopped hearing its gateway and every other host.
    HearsNobody,
}

impl Display for Change {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Leading(true) => write!(out, "this node is now the leader for Services"),
            Self::Leading(false) => write!(out, "this node is no longer the leader for Services"),
            Self::Following(leader) => write!(out, "{leader} is the leader for Services"),
            Self::NoUdp(leader) => {
                write!(
                    out,
                    "no datagram from {leader}, so this node gets only the addresses that no other may have, and \
                 failover is slower: allow peer UDP, and give both nodes the same key"
                )
            }
            Self::Dropped(count, why) => write!(out, "released all {count} addresses: {why}"),
            Self::Joined(name) => write!(out, "{name} joined"),
            Self::Absent(name) => write!(out, "vipd on {name} is silent, but its kernel still serves its addresses"),
            Self::Left(name, 0) => write!(out, "{name} left"),
            Self::Left(name, count) => write!(out, "{name} fell silent with {count} addresses"),
            Self::ForeignHost(mac, address) => write!(out, "{mac} answers for {address}, so no node takes it"),
            Self::AllAnswer(address) => write!(
                out,
                "several nodes answer for {address} without holding it: in IPVS mode, set kube-proxy's strictARP"
            ),
            Self::Unreachable(name, address) => write!(
                out,
                "{name} did not answer for {address} while holding it, so other nodes are preferred: let its switch \
                 port send from that address (on OpenStack, add an allowed address pair), then run `vipd move --rebalance`"
            ),
            Self::HearsNobody => write!(
                out,
                "this node hears no other host, not even its gateway, so it delays announcing the Services' addresses: \
                 check its cable and switch port"
            ),
        }
    }
}

/// The state at one moment, according to this node's replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    /// The leader's address, which may be this node's.
    pub leader: Option<IpAddr>,
    pub leading: bool,
    /// The leader is heard on the link, but datagrams do not pass.
    pub no_udp: bool,
    pub eligibility: Eligibility,
    /// How many addresses this node has on its link.
    pub held: usize,
    /// The replica is current, no address is moving, and no rebalance is waiting.
    pub settled: bool,
    pub members: Vec<MemberView>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberView {
    pub name: NodeName,
    pub address: IpAddr,
    /// How many addresses it has.
    pub held: usize,
}

/// Where one address is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// There is no leader, or it is still probing the link.
    Pending,
    On(NodeName),
    /// No member may have it: none has a serving endpoint, or all refused it.
    Nowhere,
    ForeignHost(Mac),
    /// It belongs to an election that this node is not in. Only the driver can tell.
    Elsewhere,
}
