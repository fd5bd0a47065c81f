//! The running daemon. [`run`] is the way in.
//!
//! The elections have threads of their own. Everything here shares the main thread. For each group, the `supervisor`
//! either runs an `active_group` or waits as a spare for a `takeover`. The Services and the local proxy belong to no
//! group, and are the `components`.

mod active_group;
mod added_vips;
mod components;
pub mod control;
mod hooks;
mod http;
mod overlap;
mod registry;
mod server;
mod services;
mod supervisor;
mod systemd;
mod takeover;

pub use supervisor::{run, verify};
