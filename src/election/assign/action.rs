//! Everything that [`Election`](super::Election) can ask for. Actions are carried out in order.

use std::net::IpAddr;

use super::{Beacon, Change, Datagram, Departure};
use crate::base::{BootTime, Mac};
use crate::election::Node;

/// The most addresses in one action, so that heartbeats go out between batches.
pub const BATCH: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Put these on the link for [`ADDRESS_LIFETIME`](crate::election::ADDRESS_LIFETIME), in place of any leftover,
    /// unless the clock has passed `by`.
    Take {
        addresses: Vec<IpAddr>,
        by: BootTime,
    },
    /// Renew their lifetimes, or put them back. Read the clock before and after, and answer
    /// [`Event::RefreshLate`](super::Event::RefreshLate) if it has passed `by`.
    Refresh {
        addresses: Vec<IpAddr>,
        by: BootTime,
    },
    /// Remove these, leftovers too. They must be gone before the next action.
    Release(Vec<IpAddr>),
    /// Send both forms of gratuitous ARP, or an unsolicited NA, for each.
    Announce(Vec<IpAddr>),
    Probe(Vec<Probe>),
    /// Send an ICMP echo for this address to this MAC, and report the reply as [`EchoReply`](super::Event::EchoReply).
    Echo(Node),
    /// Broadcast a marked frame on the link where the nodes meet.
    Beacon(Beacon),
    /// Ask for the gateway's MAC, and report the next frame from any host as [`HostHeard`](super::Event::HostHeard).
    AskGateway,
    Send {
        to: IpAddr,
        datagram: Datagram,
    },
    /// On the leader, this address may have a new [`outcome`](super::Election::outcome).
    Placed(IpAddr),
    /// The leader is taking this address from a member.
    Departed(IpAddr, Departure),
    /// Something that an operator would want to know.
    Tell(Change),
    Stopped,
}

/// Asks who has `address`, on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub address: IpAddr,
    /// The probe is broadcast if there is none.
    pub to: Option<Mac>,
}
