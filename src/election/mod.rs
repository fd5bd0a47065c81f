//! Decides which node holds the VIP. It owns no socket and reads no clock. Start at [`Election`].
//!
//! The Lease elects, the link detects, and a quorum can veto. When no store answers, the link elects too.
//! Comments cite the rules and promises by their numbers in `docs/design.md`.
//!
//! ```text
//!             silence (search)        nobody objects (claim), and the Lease and quorum agree
//!   Standby ───────────────────► Claimant ───────────────────────────────────────────► Holder
//!      ▲  └────────────────────────── the holder says "go" ──────────────────────────────▲ │
//!      └──────────── handed over, lapsed, link down, outranked by a rival, deposed ────────┘
//! ```

// The vocabulary that the rest of vipd shares with the election.
mod action;
mod event;
mod link_fault;
mod message;
mod settings;
mod view;
mod words;

// The machine and its two roles.
mod errand;
mod holder;
mod machine;
mod standby;

// The far simpler machine of groups that are announced to routers.
pub mod routed;

// The same rules for many addresses on many nodes.
pub mod assign;

// What a node knows and does in either role.
mod alarm;
mod attachment;
mod budget;
mod context;
mod hearing;
mod lease;
mod peers;
mod quorum;
mod readiness;
mod reception;
mod search;
pub(crate) mod timing;
mod vetting;
mod voice;

pub use action::*;
pub use event::*;
pub use link_fault::*;
pub use machine::Election;
pub use message::*;
pub use settings::*;
pub use view::*;

use crate::base::{BootTime, Mac};
