//! The running daemon. [`run`] is the way in.
//!
//! Everything here runs on the main thread, apart from the elections. For each group, the `supervisor`
//! either runs an `active_group` or waits as a spare for a `takeover`. The Services and the local proxy belong to no
//! group, and are the `components`.

mod active_group;
mod added_vips;
mod components;
pub mod control;
mod drains;
mod hooks;
mod http;
mod in_use;
mod key_rotation;
mod leases;
mod memory;
mod other_managers;
mod overlap;
mod peer_port;
mod readiness;
mod registry;
mod server;
mod services;
mod supervisor;
mod systemd;
mod takeover;

pub use supervisor::{run, verify};
