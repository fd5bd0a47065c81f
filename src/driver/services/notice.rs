//! What the Services' thread tells its owner.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::services::{Attachment, Observation};

pub enum Notice {
    Leading(bool),
    Attached(Attachment),
    Observed(Vec<Observation>),
    Peers { own: IpAddr, peers: Vec<IpAddr> },
}

/// What an instance tells the spare that takes over from it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Handover {
    /// With it, the spare can keep the addresses even while no API server answers.
    pub realm: Option<u64>,
    pub drained: bool,
    /// The process must live on for a moment, as its rules for egress would end before the spare has its own.
    #[serde(skip)]
    pub egress_lingers: bool,
}
