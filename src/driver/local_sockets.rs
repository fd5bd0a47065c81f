//! Closes this node's TCP sockets on addresses that have left it, away from the threads that must keep time.

use std::net::IpAddr;

use tokio::runtime;
use tokio::task::JoinHandle;
use tracing::{Span, debug, info};

use crate::net;

pub struct LocalSockets {
    runtime: runtime::Handle,
    closing: Vec<JoinHandle<()>>,
}

impl LocalSockets {
    pub fn on(runtime: runtime::Handle) -> Self {
        Self { runtime, closing: Vec::new() }
    }

    /// Starts to close the sockets on these addresses, and returns at once.
    pub fn close(&mut self, departed: Vec<IpAddr>) {
        if departed.is_empty() {
            return;
        }
        let span = Span::current();
        self.closing.retain(|task| !task.is_finished());
        self.closing.push(self.runtime.spawn_blocking(move || {
            span.in_scope(|| match net::reset_connections(&departed) {
                Ok(0) => {}
                Ok(count) => info!("closed {count} local sockets whose address has left this node"),
                Err(error) => debug!("cannot close the local sockets whose address has left this node: {error}"),
            });
        }));
    }

    /// Blocks until they are closed. Call it before the process may exit.
    pub fn wait(&mut self) {
        self.closing.drain(..).for_each(|task| _ = self.runtime.block_on(task));
    }
}
