//! What nodes tell each other: [`Beacon`]s to the whole link, and [`Datagram`]s between the leader and each member.

use std::net::IpAddr;

use super::{Digest, MoveRequest, NodeName};
use crate::base::Mac;
use crate::election::Stamp;

/// The most corrections in one report.
pub const MAX_CORRECTIONS: usize = 48;
/// The most that the entries of one update add up to, by [`Entry::size`], so that an update fits the smallest IPv6
/// packet.
pub const MAX_UPDATE_SIZE: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Beacon {
    /// The sender is the leader (rule 2).
    Presence(Precedence),
    /// The sender is about to become the leader, unless somebody objects (rule 5).
    Claim(Eligibility),
    /// The sender still hears a leader.
    Objection,
    /// The sender is the leader no longer.
    Resigned,
    /// Clients may have learnt the sender's MAC for addresses that belong elsewhere.
    AnnounceAgain,
    /// The sender is the leader, and has released the probe address that its updates named.
    ProbeAddressGone,
    /// In place of a presence: the sender is a leader that hears nobody. It may be deaf, so no node follows it.
    Isolated,
    /// In place of a report: the sender hears a leader, and gets no datagrams from it.
    Volunteer(VolunteerReport),
    /// The leader asks the volunteer with the address `to` to take `address`.
    Offer { address: IpAddr, to: IpAddr },
    /// The leader asks the volunteer with the address `from` to release `address`.
    Revoke { address: IpAddr, from: IpAddr },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VolunteerReport {
    pub name: Digest,
    pub eligibility: Eligibility,
    /// It changes whenever the sender loses addresses for a reason that the leader cannot know.
    pub losses: u16,
}

/// What decides which of two leaders stays (rule 7).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precedence {
    /// The other nodes that answer it.
    pub followers: u16,
    /// Seconds as leader, saturating.
    pub serving_for: u16,
}

/// How suitable a node is for holding addresses, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Eligibility {
    /// Stopping or excluded. It gives up every address.
    Leaving,
    /// It has not listed the Services yet. It keeps what it has, and is assigned nothing.
    Starting,
    /// It holds only what no other node can.
    Drained,
    /// Its watch is down. It keeps what it has, and is assigned more only if no node is ready.
    Stale,
    Ready,
}

/// A period of uninterrupted contact between a member and a leader. An address that was assigned in one session cannot
/// be taken in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Session(pub u32);

/// Counts the changes to one leader's table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Datagram {
    Report(Report),
    Update(Update),
    /// The leader does not know this session, so the member must begin another.
    Unknown(Session),
}

/// A member's heartbeat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub session: Session,
    pub stamp: Stamp,
    /// The stamp of the last update.
    pub echo: Option<Stamp>,
    pub info: MemberInfo,
    pub eligibility: Eligibility,
    /// The sender has replicated the table up to this version.
    pub replicated: Version,
    /// The sender has released every address that the table took from it up to this version.
    pub applied: Version,
    /// An address that the sender holds. Its kernel answers for this one as long as it does for any.
    pub probe_address: Option<IpAddr>,
    pub wants_rebalance: bool,
    pub corrections: Vec<Correction>,
    /// Until a session's first update, the digest of the replica that the sender already has.
    pub digest: Option<Digest>,
    pub wants_move: Option<MoveRequest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Correction {
    pub address: IpAddr,
    pub kind: CorrectionKind,
}

/// How the table is wrong about the sender, or about a member that the sender checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CorrectionKind {
    /// The table names no member, and the sender has the address. Or it names another member, which answers again.
    Held,
    /// The table names the sender from an earlier session, and it does not have the address.
    Missing,
    /// The sender cannot have the address. Or the table names another member, which does not answer for it.
    Refused,
}

/// The leader's heartbeat, with the next changes to the table if there are any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Update {
    pub session: Session,
    pub stamp: Stamp,
    /// The stamp of the last report.
    pub echo: Stamp,
    /// The receiver's position in the order of successors. The first has 0.
    pub rank: u8,
    /// The leader's own probe address.
    pub probe_address: Option<IpAddr>,
    /// `entries` brings a replica from this version to `through`. In a session's first update, any version but 0 says
    /// that the replica whose digest was reported amounts to this one.
    pub after: Version,
    pub through: Version,
    pub latest: Version,
    pub entries: Vec<Entry>,
}

/// One entry of the table. `None` deletes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Address(IpAddr, Option<Owner>),
    Member(IpAddr, Option<MemberInfo>),
}

impl Entry {
    /// An upper bound of its size on the wire.
    pub fn size(&self) -> usize {
        let address = |address: &IpAddr| if address.is_ipv4() { 5 } else { 17 };
        match self {
            Self::Address(of, Some(Owner::Member(node, _) | Owner::Releasing(node))) => 6 + address(of) + address(node),
            Self::Member(node, Some(info)) => 10 + address(node) + info.name.len(),
            Self::Address(key, _) | Self::Member(key, None) => 8 + address(key),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberInfo {
    pub mac: Mac,
    pub name: NodeName,
}

/// Who has an address. A member is identified by its own address on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The leader is probing the link for it.
    Unknown,
    /// No member may have it.
    Nobody,
    Member(IpAddr, Session),
    /// This member is to release it, and then it is assigned again.
    Releasing(IpAddr),
    /// A host that is no member answers for it.
    ForeignHost(Mac),
}
