//! The running daemon. [`run`] is the way in.
//!
//! Each group's election has a thread of its own. Everything else here shares the main thread: the
//! `supervisor` keeps one `seat` for each group, and a seat either acts or waits as a `spare`. What belongs to no
//! group is one of the `parts`.

mod added_vips;
pub mod balancer;
pub mod control;
mod hooks;
mod http;
pub mod local_proxy;
pub mod metrics;
pub mod openstack;
mod overlap;
pub mod parts;
pub mod routing;
mod running;
mod seat;
mod spare;
pub mod status;
mod supervisor;
mod systemd;

pub use crate::driver::group::SetupError;
pub use supervisor::{run, verify};

use crate::base::Task;
