//! The Kubernetes Lease and etcd, behind one interface. They decide nothing: they report the record to the
//! election, and carry out its writes.
//!
//! ```text
//! StoreHandle --Write--> Driver --read, watch, write--> Server (kubernetes or etcd)
//!    election <--StoreEvent--+-- the latest Entry, as a Record
//! ```

mod backend;
mod driver;
#[cfg(feature = "etcd")]
mod etcd;
mod kubernetes;
mod state;
#[cfg(test)]
mod tests;
mod two_leases;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tracing::Instrument;

use crate::config;
use crate::election::{StoreEvent, Write};
use crate::kubernetes::Discovery;
use backend::Backend;
use driver::Driver;
use state::SharedState;
pub use state::{StoreKind, StoreState};
use two_leases::TwoLeases;

/// Starts following the store, on the current runtime. `renew_every` is how often a holder writes.
/// No server is ever dialled at one of the `vips`.
pub fn start(
    store: &config::Store,
    node_name: &str,
    vips: &[IpAddr],
    renew_every: Duration,
    report: impl Fn(StoreEvent) + Send + Sync + 'static,
) -> StoreHandle {
    let (writes, queue) = mpsc::unbounded_channel();
    let shared = Arc::new(match store {
        config::Store::Kubernetes { lease, .. } => SharedState::new(StoreKind::Kubernetes, lease.to_string()),
        config::Store::Etcd(etcd) => SharedState::new(StoreKind::Etcd, etcd.election.clone()),
    });
    shared.lock().addresses.vips = vips.to_vec();
    let mut discovery = None;
    match store {
        config::Store::Kubernetes { access, lease, older_lease, node_label } => {
            discovery = Some(Discovery::shared(access));
            let backend = |lease, label| kubernetes::Kubernetes::start(access, lease, label, node_name, shared.clone());
            let older = older_lease.as_ref().map(|lease| backend(lease, None));
            spawn(backend(lease, *node_label), older, renew_every, shared.clone(), report, queue);
        }
        #[cfg(feature = "etcd")]
        config::Store::Etcd(settings) => {
            let backend = |election: &String| etcd::Etcd::new(settings, election, node_name, shared.clone());
            let older = settings.older_election.as_ref().map(backend);
            spawn(backend(&settings.election), older, renew_every, shared.clone(), report, queue);
        }
        #[cfg(not(feature = "etcd"))]
        config::Store::Etcd(_) => {
            shared.report_failure("this vipd was built without the etcd feature".into());
            report(StoreEvent::Unavailable);
        }
    }
    StoreHandle { writes, shared, node_name: node_name.to_owned(), discovery }
}

fn spawn<B: Backend>(
    backend: B,
    older: Option<B>,
    renew_every: Duration,
    shared: Arc<SharedState>,
    report: impl Fn(StoreEvent) + Send + Sync + 'static,
    writes: mpsc::UnboundedReceiver<Write>,
) {
    let driver = match older {
        Some(older) => Driver::new(TwoLeases::new(backend, older), renew_every, shared, report).run(writes).boxed(),
        None => Driver::new(backend, renew_every, shared, report).run(writes).boxed(),
    };
    tokio::spawn(driver.in_current_span());
}

/// No method blocks. The store's tasks end when the last handle is dropped and its writes are done.
#[derive(Clone)]
pub struct StoreHandle {
    writes: mpsc::UnboundedSender<Write>,
    shared: Arc<SharedState>,
    node_name: String,
    discovery: Option<Arc<Discovery>>,
}

impl StoreHandle {
    /// Answered by exactly one of `Written`, `Conflict` and `WriteFailed`.
    pub fn write(&self, write: Write) {
        // The receiver outlives every handle, unless the runtime is shutting down.
        let _ = self.writes.send(write);
    }

    /// This node and its peers may run API servers.
    pub fn set_addresses(&self, own: &[IpAddr], peers: &[IpAddr]) {
        let addresses = &mut self.shared.lock().addresses;
        (addresses.own, addresses.peers) = (own.to_vec(), peers.to_vec());
    }

    /// Whether this was the only control-plane Node when the API last answered.
    pub fn only_control_plane(&self) -> bool {
        let own = self.shared.lock().addresses.own.clone();
        self.discovery.as_ref().is_some_and(|discovery| match &discovery.found().nodes[..] {
            [node] => {
                node.name.eq_ignore_ascii_case(&self.node_name) || node.addresses.iter().any(|it| own.contains(it))
            }
            _ => false,
        })
    }

    /// Whether the last answer came from another node's API server, which is asked when this node's does not answer.
    pub fn uses_another_control_plane(&self) -> bool {
        let shared = self.shared.lock();
        shared.state.kind == StoreKind::Kubernetes && shared.server_is_remote
    }

    pub fn state(&self) -> StoreState {
        self.shared.lock().state.clone()
    }
}
