//! What the leader can tell a Service's owner: where its address has ended up, and why it moved.

use super::NodeName;
use crate::base::Mac;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// This node has the address, and has been heard to answer for it unless it is the leader.
    Held(NodeName),
    /// This node has the address, but does not answer for it.
    Unreachable(NodeName),
    /// No member may have it, or all refused it.
    Nowhere,
    ForeignHost(Mac),
}

/// An address has left a member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Departure {
    pub from: NodeName,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The member lost its power or its link.
    Silent,
    /// Its daemon died or froze, and the address expired.
    Expired,
    /// It is stopping, or is excluded.
    Leaving,
    Drained,
    /// It is no longer among the address's eligible nodes.
    Ineligible,
    Unreachable,
    Refused,
    /// It no longer had the address when it came back in touch.
    Missing,
    Rebalance,
    /// An operator asked for it, with `vipd move --service`.
    Requested,
}
