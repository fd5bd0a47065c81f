//! What nodes tell each other: [`Beacon`]s to the whole link, and [`Datagram`]s between the leader and each member.

use std::net::IpAddr;

use super::NodeName;
use crate::base::Mac;
use crate::election::Stamp;

/// The most remarks in one report.
pub const MAX_REMARKS: usize = 48;
/// The most that the rows of one page add up to, by [`Row::size`], so that a page fits the smallest IPv6 packet.
pub const PAGE_SIZE: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Beacon {
    /// The sender is the leader (rule 2).
    Presence(Standing),
    /// The sender is about to become the leader, unless somebody objects (rule 5).
    Claim(Fitness),
    /// The sender still hears a leader.
    Objection,
    /// The sender is the leader no longer.
    Resigned,
    /// Clients may have learnt the sender's MAC for addresses that belong elsewhere.
    AnnounceAgain,
    /// The sender is the leader, and has released the witness that its pages named.
    WitnessGone,
    /// In place of a presence: the sender is a leader that hears nobody. It may be deaf, so no node follows it.
    Isolated,
}

/// A leader's case against a rival (rule 7).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    /// The other nodes that answer it.
    pub followers: u16,
    /// Seconds as leader, saturating.
    pub serving_for: u16,
}

/// How willing a node is to hold addresses, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    /// Stopping or excluded. It gives up every address.
    Leaving,
    /// It has yet to list the Services. It keeps what it has, and is dealt nothing.
    Starting,
    /// It holds only what no other node can.
    Drained,
    /// Its watch is down. It keeps what it has, and is dealt more only if no node is fit.
    Blind,
    Fit,
}

/// One member's unbroken time with one leader. An address that was dealt in one session cannot be taken in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Session(pub u32);

/// Counts the changes to one leader's ledger.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Datagram {
    Report(Report),
    Page(Page),
    /// The leader does not know this session, so the member must begin another.
    Unknown(Session),
}

/// A member's heartbeat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub session: Session,
    pub stamp: Stamp,
    /// The stamp of the last page.
    pub echo: Option<Stamp>,
    pub profile: Profile,
    pub fitness: Fitness,
    /// It has copied the ledger this far.
    pub copied: Version,
    /// It has released all that the ledger took from it this far.
    pub obeyed: Version,
    /// An address that it holds. Its kernel answers for this one as long as it does for any.
    pub witness: Option<IpAddr>,
    pub wants_rebalance: bool,
    pub remarks: Vec<(IpAddr, Remark)>,
}

/// Where the ledger is wrong about the sender, or about a member that the sender checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remark {
    /// The ledger names no member, and the sender has the address. Or it names another member, which answers again.
    Held,
    /// The ledger names the sender from an earlier session, and it does not have the address.
    Lacking,
    /// The sender cannot have the address. Or the ledger names another member, which does not answer for it.
    Refused,
}

/// The leader's heartbeat, with the next changes to the ledger if there are any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page {
    pub session: Session,
    pub stamp: Stamp,
    /// The stamp of the last report.
    pub echo: Stamp,
    /// The receiver's place in the line of succession. The successor has 0.
    pub place: u8,
    /// The leader's own witness.
    pub witness: Option<IpAddr>,
    /// `rows` brings a copy from this version to `through`.
    pub after: Version,
    pub through: Version,
    pub latest: Version,
    pub rows: Vec<Row>,
}

/// One line of the ledger. `None` strikes it out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Row {
    Address(IpAddr, Option<Keeper>),
    Member(IpAddr, Option<Profile>),
}

impl Row {
    /// No less than it takes on the wire.
    pub fn size(&self) -> usize {
        let address = |address: &IpAddr| if address.is_ipv4() { 5 } else { 17 };
        match self {
            Self::Address(of, Some(Keeper::Member(at, _) | Keeper::Leaving(at))) => 6 + address(of) + address(at),
            Self::Member(at, Some(profile)) => 10 + address(at) + profile.name.len(),
            Self::Address(key, _) | Self::Member(key, None) => 8 + address(key),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub mac: Mac,
    pub name: NodeName,
}

/// Who has an address. Members go by their own address on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeper {
    /// The leader is asking the link.
    Unknown,
    /// No member may have it.
    Nobody,
    Member(IpAddr, Session),
    /// This member is to release it, and then it is dealt again.
    Leaving(IpAddr),
    /// A host that is no member answers for it.
    Stranger(Mac),
}
