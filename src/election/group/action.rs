//! Everything that the election can ask for. Actions are carried out in order.

use std::net::IpAddr;
use std::time::Duration;

use crate::base::{BootTime, Mac};
use crate::election::{Change, Datagram, HolderState, LinkIndex, Message, Node, Stamp, VipIndex, VipSet, Warning};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Put every VIP on its link for [`ADDRESS_LIFETIME`](crate::election::ADDRESS_LIFETIME), in place of any leftover.
    /// This and the `Announce` after it are the hot path.
    Take,
    /// Send gratuitous ARP, or an unsolicited NA, for each of these VIPs.
    Announce(VipSet, Forms),
    /// Renew the lifetimes. That would re-create a lapsed address, so read the clock before and after,
    /// and answer [`Event::RefreshLate`](crate::election::Event::RefreshLate) if it has passed `by`.
    Refresh { by: BootTime },
    /// Remove every VIP, leftovers too. They must be gone before the next action.
    Release,
    /// Give the VIPs this lifetime, to outlast the daemon.
    Linger(Duration),
    /// Destroy local TCP sockets that use a VIP. This need not finish before the next action.
    ResetConnections,
    /// Send a marked frame to one MAC or to all.
    Frame { to: Option<Mac>, ask: Ask, message: Message },
    /// Send a peer datagram.
    Send { to: IpAddr, datagram: Datagram },
    /// Send an ICMP echo request that carries the stamp and is recognisable as this group's.
    Echo { to: IpAddr, stamp: Stamp },
    /// Send an [`ExpiryWatch`](crate::election::ExpiryWatch)'s echo for a VIP to this MAC.
    EchoVip { mac: Mac, vip: VipIndex },
    /// At most one write is under way at a time.
    Write(Write),
    /// Give every other group on the port [`Event::Warned`](crate::election::Event::Warned). Do so before their next
    /// timeouts, or each of them may send the same warning to all the others.
    WarnOtherGroups(Warning),
    /// Log and count a change.
    Log(Change),
    /// The outcome of [`Event::Move`](crate::election::Event::Move): the new holder, or why there is none.
    Moved(Result<Node, MoveError>),
    /// The election is over. After [`Stop::InPlace`](crate::election::Stop::InPlace), a holder passes on its state.
    Stopped(Option<HolderState>),
}

/// The address that a marked frame asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ask {
    /// A probe, sent on that VIP's link. It is marked only if the VIP shares the lead VIP's link and family.
    /// One for the lead VIP goes on every link, and asks for the first VIP there.
    Vip(VipIndex),
    /// A marked probe on this link alone.
    FirstVipOn(LinkIndex),
    /// A beacon, on every link. It asks for the sender's own address, so no kernel spends a frame on answering.
    Nothing,
    Gateway,
    /// An unmarked lookup of that link's gateway or, if it has none, of another host that is not a vipd node.
    Witness(LinkIndex),
}

/// How an IPv4 VIP is announced. An IPv6 VIP always gets one unsolicited NA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Forms {
    /// A gratuitous request and a gratuitous reply, as some hosts heed only one of them.
    Both,
    /// Only the request, which RFC 5227 prescribes.
    Request,
}

/// A compare-and-swap on the record whose revision is `over`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Write {
    /// Make this node the holder, and mark the record as written by the vipd at `address`.
    Hold { over: u64, address: IpAddr, term: u64, duration: Duration },
    /// Clear the holder of the record.
    Release { over: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MoveError {
    /// No vipd node is known to hold the VIP.
    NoHolder,
    /// The named node holds it already.
    AlreadyThere,
    /// The named node is not a live peer.
    NotSeen,
    /// The named node is drained, stopping, or less ready than the holder.
    NotFit,
    /// No node was named, and no standby is eligible.
    NoSuccessor,
    /// Another move, or a stop, is under way.
    Busy,
    /// The successor did not take the VIP in time.
    TimedOut,
    /// The group is announced to routers, and its nodes do not see each other.
    Routed,
}
