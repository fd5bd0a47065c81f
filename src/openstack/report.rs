//! What one reconciliation found and did.

use std::collections::BTreeMap;
use std::net::IpAddr;

/// Something that a VIP needs in the cloud.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece {
    Reservation,
    Pair,
    FloatingIp,
    PeerRule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It is as it should be.
    Fine,
    /// It may work, or work less well, and vipd will not change it.
    Doubtful,
    /// It is not there, and `ensure` would make it.
    Missing,
    /// A dry run would change it.
    Planned,
    Changed,
    /// `remove` left it, as it is in use or is not vipd's.
    Kept,
    /// It is wrong, and vipd could not fix it.
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub piece: Piece,
    pub vip: IpAddr,
    pub state: State,
    pub text: String,
    /// What the user can do about it.
    pub advice: Option<String>,
}

impl Entry {
    pub fn is_wrong(&self) -> bool {
        matches!(self.state, State::Missing | State::Failed)
    }

    /// The text and the advice, as one line.
    pub fn in_full(&self) -> String {
        match &self.advice {
            Some(advice) => format!("{}. {advice}", self.text.trim_end_matches('.')),
            None => self.text.clone(),
        }
    }
}

/// How well a port's pairs let it use a VIP, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pairing {
    Missing,
    /// Only a CIDR allows it. That passes port security, but OVN then routes nothing to the node.
    Cidr,
    /// The pair is there, or port security is off.
    Present,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub entries: Vec<Entry>,
    /// The worst among the members, once all of them have been seen.
    pub pairing: Option<Pairing>,
    /// The ID of the port that reserves each VIP.
    pub reservations: BTreeMap<IpAddr, String>,
}
