//! What nodes send each other. A [`Message`] travels in a probe's marker, or inside a [`Datagram`].

use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::Duration;

use crate::base::Mac;
use crate::election::LinkReport;

/// A node, with its MAC on the lead VIP's link. Its address identifies it, so two nodes with one name are still two
/// nodes. The address may be of another link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub address: IpAddr,
    pub mac: Mac,
}

/// An address hashed to fit a marker. Two nodes may share a tag, so nothing that P2 depends on uses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(pub u16);

impl From<IpAddr> for Tag {
    fn from(address: IpAddr) -> Self {
        let address = match address {
            IpAddr::V4(v4) => v4.to_ipv6_compatible(),
            IpAddr::V6(v6) => v6,
        };
        Self(address.segments().into_iter().fold(0, |tag, part| tag ^ part))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Standby,
    /// About to take the VIP unless somebody objects, or deciding whether to adopt one found on the link.
    Claimant,
    Holder,
}

/// The result of a node's check, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Readiness {
    Failed,
    /// The service answers 401 or 403: it may be starting, or vipd's credential may be wrong.
    Unsure,
    Ready,
}

/// The state that a node sends in every message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Report {
    /// Random for each run of the election.
    pub instance: u16,
    /// Counts changes of role, so that a receiver can discard a report that arrives after a newer one.
    pub epoch: u8,
    pub role: Role,
    pub readiness: Readiness,
    pub priority: u8,
    pub drained: bool,
    /// It could hold the VIP: its link is up, it is not stopping, and it meets `--require`.
    pub able: bool,
    /// It asks for the VIP if it outranks the holder (pre-emption). As holder, it would ask for it back.
    pub wants: bool,
    /// It has had the holder's latest heartbeat or presence probe in time.
    pub sees_holder: bool,
    /// As holder, a majority supports it.
    pub has_quorum: bool,
    /// As holder or claimant, it sees no other host on the link.
    pub deaf: bool,
    /// When it last held the VIP, its answers for that address did not reach the successor.
    pub unreachable: bool,
    /// Tenths of a second for which `readiness` has been the same, saturating.
    pub steady_for: u8,
    /// Tenths of a second since its check last passed, saturating.
    pub passed_ago: u8,
    /// Seconds as holder, saturating.
    pub serving_for: u16,
    /// The low bits of the Lease's term, if the Lease named this node when it was last read.
    pub lease_term: Option<u32>,
    /// The standby that the holder ranks first. Only that one probes fast when the holder falls silent.
    pub successor: Option<Tag>,
    /// Its presence frames may be this many doublings further apart than usual, as many groups share its port. 0 to 7.
    pub slowdown: u8,
    pub links: LinkReport,
}

/// Greater is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    unserved_vips: Reverse<u16>,
    in_service: bool,
    readiness: Readiness,
    is_configured: bool,
    priority: u8,
    address: Reverse<IpAddr>,
}

impl Report {
    pub fn rank(&self, address: IpAddr) -> Rank {
        Rank {
            unserved_vips: Reverse(self.links.shortfall.vips),
            in_service: !self.drained,
            readiness: self.readiness,
            is_configured: !self.links.shortfall.unconfigured,
            priority: self.priority,
            address: Reverse(address),
        }
    }
}

/// Ties the three steps of one planned move together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u16);

/// A request or reply for one node. Only [`Note::Unanswered`] may be broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Note {
    /// Holder to successor: will you take the VIP?
    Offer(Ticket),
    /// Successor to holder: yes.
    Accept(Ticket),
    /// Old holder to successor: the address is off my link.
    Go(Ticket),
    /// Standby to holder: hand the VIP to this node, or to the best one.
    Move(Option<Tag>),
    /// Old holder to holder: clients may have learnt my MAC.
    AnnounceAgain,
    /// Successor to holder, on a probe: the probes before this one went unanswered.
    Unanswered,
    /// Successor to a holder that reports itself unreachable: it answers for every VIP.
    Answered,
    /// Standby to holder: another node goes on reporting that it holds the VIP too.
    SecondHolder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Message {
    pub report: Report,
    pub note: Option<Note>,
}

/// A reading of the sender's clock, which only the sender can interpret. Others send it back unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stamp(pub u64);

/// The part of a datagram that only `--require quorum` uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ballot {
    /// A claimant, or a holder that was stalled, asks for votes.
    Ask,
    /// A vote for the `Ask` whose stamp is this datagram's `echo`.
    Vote,
    /// With [`Note::Go`]: how much longer the majority's support lasts. Microseconds are enough.
    Support(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Datagram {
    pub message: Message,
    /// The sender's heartbeat. Milliseconds are enough.
    pub heartbeat: Duration,
    pub stamp: Stamp,
    /// The last stamp that the sender had from the receiver, which proves that UDP works both ways.
    pub echo: Option<Stamp>,
    pub ballot: Option<Ballot>,
}
