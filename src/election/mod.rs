//! The three state machines that decide which node holds an address. None owns a socket or reads a clock.
//!
//! - [`Election`]: a group of VIPs on a link.
//! - [`routed`]: a group that is announced to routers.
//! - [`assign`]: the Services' addresses, spread over many nodes.
//!
//! Drivers pass the actions of the first and the last through the [`guards`].

pub mod assign;
mod common;
mod group;
pub mod guards;
pub mod routed;

pub use common::expiry::*;
pub use common::links::*;
pub use common::message::*;
pub use common::settings::*;
pub use common::tally::{Tally, Thresholds};
pub(crate) use common::timing;
pub use common::view::*;
pub use group::action::*;
pub use group::event::*;
pub use group::link_fault::*;
pub use group::link_watch::Layout;
pub use group::machine::Election;
pub use group::port::PortShare;
pub use group::vips::*;
pub use group::warning::Warning;
