//! The running daemon. [`run`] is the way in.
//!
//! Each group's election has a thread of its own. Everything else here shares the main thread: the
//! `supervisor` keeps one `seat` for each group, and a seat either acts or waits as a `spare`. What belongs to no
//! group is one of the `parts`.

mod added_vips;
mod agreement;
pub mod balancer;
pub mod control;
pub(crate) mod group;
mod hooks;
mod http;
pub mod local_proxy;
mod local_sockets;
mod metrics;
pub mod openstack;
mod overlap;
pub mod parts;
pub mod routing;
mod running;
mod seat;
pub mod services;
mod spare;
pub mod status;
mod supervisor;
mod systemd;

pub use group::SetupError;
pub use supervisor::{run, verify};

use tokio::task::JoinHandle;

/// A task that ends when this is dropped.
struct Task(JoinHandle<()>);

impl Task {
    fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }

    /// Returns once the task has dropped what it owns, such as a socket that another process waits for.
    async fn end(mut self) {
        self.0.abort();
        let _ = (&mut self.0).await;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
