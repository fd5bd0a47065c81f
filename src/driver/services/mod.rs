//! Announces the Services' addresses, on a thread of its own. [`start`] is the way in.
//!
//! ```text
//!  main thread                            the Services' thread
//!  ── updates, drain, snapshot ─▶  ┌────────┐ ◀──▶ on_link: the election, addresses, frames and datagrams
//!                                  │ thread │      or
//!  ◀───────── notices ───────────  └────────┘ ◀──▶ routed: addresses, and BGP or a routing table
//! ```

mod controller;
mod filter;
mod journal;
mod local_network;
mod on_link;
mod routed;
mod status;
mod thread;

pub use self::controller::{Command as Notice, Legacy as Handover};
pub use self::local_network::LocalNetworkWatcher;
pub use self::status::{Counters, Problem};
pub use self::thread::{Mail, Snapshot, start};
use super::Shared;
use crate::config;

/// All that the Services run with.
#[derive(Clone)]
pub struct Plan {
    pub settings: config::Services,
    pub host: Shared,
}

pub fn addresses(count: usize) -> String {
    if count == 1 { "1 address".into() } else { format!("{count} addresses") }
}
