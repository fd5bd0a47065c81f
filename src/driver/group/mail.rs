//! What other threads tell a group.

use std::net::IpAddr;

use tokio::sync::oneshot;

use super::{Handover, Snapshot, StopReason};
use crate::election::{Event, MoveError, Node, Role};
use crate::health::CheckState;
use crate::http::status::CheckResult;
use crate::net;

pub enum Mail {
    /// It goes straight to the election.
    Event(Event),
    Check(Checked),
    /// Why some commands of checks and hooks cannot run.
    CommandObstacles(Vec<String>),
    Drain(bool),
    /// The group has restarted in place as the holder, with other VIPs than before.
    VipsChanged {
        removed: net::Settings,
        done: oneshot::Sender<()>,
    },
    /// The digest of a list of VIPs that waits for the peers, or 0.
    NextVips(u16),
    Snapshot(oneshot::Sender<Snapshot>),
    Move(Option<IpAddr>, oneshot::Sender<Result<Node, MoveError>>),
    Stop {
        reason: StopReason,
        reply: oneshot::Sender<Handover>,
    },
}

/// What the checks mean for this node after one of them has ended, and why.
pub struct Checked {
    pub result: CheckResult,
    /// What they mean instead if this node is the holder.
    pub for_a_holder: Option<CheckResult>,
    /// The check that has just ended did not pass.
    pub has_failed: bool,
    pub checks: Vec<CheckState>,
}

impl Checked {
    pub fn result_for(&self, role: Role) -> &CheckResult {
        self.for_a_holder.as_ref().filter(|_| role == Role::Holder).unwrap_or(&self.result)
    }
}
