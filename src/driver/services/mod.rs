//! Announces the Services' addresses, on a thread of its own. [`start`] is the way in.
//!
//! ```text
//!  main thread                            the Services' thread
//!  ── updates, drain, snapshot ─▶  ┌────────┐ ◀──▶ on_link: the election, addresses, frames and datagrams
//!                                  │ thread │
//!  ◀───────── notices ───────────  └────────┘ ◀──▶ routed: addresses, and BGP or a routing table
//! ```

mod event_log;
mod filter;
mod local_network;
mod modes;
mod notice;
mod on_link;
mod route_reports;
mod routed;
mod running;
mod status;

pub use self::local_network::LocalNetworkWatcher;
pub use self::notice::{Handover, Notice};
pub use self::running::{Mail, Snapshot, start};
pub use self::status::{Counters, Problem};
use super::Shared;
use crate::config;

/// All that the Services run with.
#[derive(Clone)]
pub struct Plan {
    pub settings: config::Services,
    pub shared: Shared,
}

pub fn addresses(count: usize) -> String {
    if count == 1 { "1 address".into() } else { format!("{count} addresses") }
}
