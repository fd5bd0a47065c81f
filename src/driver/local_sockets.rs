//! Closes this node's TCP sockets on addresses that have left it, away from the threads that must keep time.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{io, mem};

use tokio::{runtime, task};
use tracing::{Instrument, debug, info};

use super::effects::{Effect, Request, Step};
use crate::base::lock;
use crate::net;

/// One walk through the kernel's sockets serves all addresses that have left since the last walk.
#[derive(Clone)]
pub struct LocalSockets {
    runtime: runtime::Handle,
    departed: Arc<Mutex<BTreeSet<IpAddr>>>,
    walking: Arc<tokio::sync::Mutex<()>>,
}

impl LocalSockets {
    pub fn new() -> Self {
        Self { runtime: runtime::Handle::current(), departed: Arc::default(), walking: Arc::default() }
    }

    /// Returns once the sockets of all addresses that have left are closed. Await it before the process may exit.
    pub async fn close(self) {
        let _walking = self.walking.lock().await;
        let departed = Vec::from_iter(mem::take(&mut *self.departed()));
        if departed.is_empty() {
            return;
        }
        match task::spawn_blocking(move || net::reset_connections(&departed)).await.unwrap_or_else(|it| Err(it.into()))
        {
            Ok(0) => {}
            Ok(count) => info!("closed {count} local sockets whose address has left this node"),
            Err(error) => debug!("cannot close the local sockets whose address has left this node: {error}"),
        }
    }

    fn departed(&self) -> MutexGuard<'_, BTreeSet<IpAddr>> {
        lock(&self.departed)
    }
}

impl Effect for LocalSockets {
    fn apply(&mut self, Request { step, addresses, .. }: &mut Request) -> io::Result<()> {
        match step {
            Step::Take => addresses.iter().for_each(|address| _ = self.departed().remove(address)),
            Step::Depart if !addresses.is_empty() => {
                self.departed().extend(*addresses);
                self.runtime.spawn(self.clone().close().in_current_span());
            }
            _ => {}
        }
        Ok(())
    }
}
