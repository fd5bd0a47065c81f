//! What other threads tell a group.

use std::net::IpAddr;

use tokio::sync::oneshot;

use super::{Handover, Snapshot, StopReason};
use crate::election::{Event, MoveError, Node, Outcome, Role};

pub enum Mail {
    /// It goes straight to the election.
    Event(Event),
    Check(Checked),
    Drain(bool),
    Snapshot(oneshot::Sender<Snapshot>),
    Move(Option<IpAddr>, oneshot::Sender<Result<Node, MoveError>>),
    Stop {
        reason: StopReason,
        reply: oneshot::Sender<Handover>,
    },
}

/// What one check means for this node, and why.
pub struct Checked {
    pub outcome: (Outcome, String),
    /// What it means instead if this node is the holder.
    pub for_a_holder: Option<(Outcome, String)>,
}

impl Checked {
    pub fn outcome_for(self, role: Role) -> (Outcome, String) {
        self.for_a_holder.filter(|_| role == Role::Holder).unwrap_or(self.outcome)
    }
}
