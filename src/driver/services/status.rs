//! What the drivers count and report.

use serde::{Deserialize, Serialize};

use crate::net::udp::Rejection;

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub gains: u64,
    pub losses: u64,
    pub restores: u64,
    pub frames_sent: u64,
    pub datagrams_sent: u64,
    pub datagrams_received: u64,
    pub datagrams_refused: u64,
}

/// A fault that `vipd status` lists and `vipd doctor` explains.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Problem {
    /// A stable name in snake case, which `docs/reference/troubleshooting.md` lists.
    pub kind: String,
    pub message: String,
}

impl Problem {
    pub fn new(kind: &str, message: impl Into<String>) -> Self {
        Self { kind: kind.into(), message: message.into() }
    }

    pub fn is_key_mismatch(&self) -> bool {
        [Rejection::WrongKey, Rejection::PeerHasNoKey, Rejection::NoKeyHere].iter().any(|it| it.name() == self.kind)
    }
}
