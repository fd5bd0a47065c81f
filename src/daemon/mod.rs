//! The running daemon. [`run`] is the way in.
//!
//! Each group's election has a thread of its own. Everything else here shares the main thread: the
//! `supervisor` keeps one `seat` for each group, and a seat either acts or waits as a `spare`. What belongs to no
//! group is one of the `parts`.

mod added_vips;
pub mod control;
mod hooks;
mod http;
mod overlap;
mod parts;
mod running;
mod seat;
mod server;
mod services;
mod supervisor;
mod systemd;
mod takeover;

pub use supervisor::{run, verify};
