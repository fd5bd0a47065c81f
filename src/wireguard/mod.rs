//! Keeps each WireGuard tunnel up on the node that holds its address. [`Runner`] starts it all.
//!
//! ```text
//!  main thread                        "wireguard" thread               an election's thread
//!  files, Secret ──▶ catalog ── wanted ──▶ worker ◀──── Tunnels ────── hold, announce, release
//!                                            │                                  │
//!                                   links, rules, handshakes          the route that expires
//! ```
//!
//! The address itself is elected and announced on the nodes' link like any other, which is how they watch each other.

mod catalog;
mod endpoints;
mod handshake;
mod secret;
mod tunnels;
mod worker;

use std::time::Duration;
use std::{io, thread};

use tokio::sync::{oneshot, watch};
use tokio::time::sleep;
use tracing::{error_span, warn};

use self::catalog::Catalog;
use self::endpoints::Endpoints;
use self::secret::SecretReader;
pub use self::tunnels::{Report, TunnelReport, TunnelState, Tunnels};
use crate::base::Task;
use crate::config::wireguard::WireGuard;

/// kube-vip's role need only allow `get`, and a read, unlike a watch, cannot go stale unnoticed.
const READ_EVERY: Duration = Duration::from_secs(5);
/// Until the Secret has been read once.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Runner {
    pub tunnels: Tunnels,
    settings: watch::Sender<WireGuard>,
    follower: Task,
    has_stopped: oneshot::Receiver<()>,
}

impl Runner {
    /// Starts, changes or stops the tunnels.
    pub async fn apply(running: &mut Option<Self>, wanted: Option<&WireGuard>, tunnels: &Tunnels) -> io::Result<()> {
        match (running.take(), wanted) {
            (Some(runner), Some(wanted)) => _ = running.insert(runner).settings.send_replace(wanted.clone()),
            (None, Some(wanted)) => *running = Some(Self::start(wanted, tunnels)?),
            (Some(runner), None) => {
                tunnels.set_wanted(Vec::new());
                runner.stop().await
            }
            (None, None) => {}
        }
        Ok(())
    }

    fn start(settings: &WireGuard, tunnels: &Tunnels) -> io::Result<Self> {
        let span = error_span!("wireguard");
        let ((stopped, has_stopped), (settings, changes)) = (oneshot::channel(), watch::channel(settings.clone()));
        let (for_worker, span_too) = (tunnels.clone(), span.clone());
        thread::Builder::new().name("wireguard".into()).spawn(move || {
            span_too.in_scope(|| worker::run(&for_worker));
            let _ = stopped.send(());
        })?;
        let follower = span.in_scope(|| Task::spawn(follow(changes, tunnels.clone())));
        Ok(Self { tunnels: tunnels.clone(), settings, follower, has_stopped })
    }

    /// Removes the links, except those of tunnels that were left in place for the next vipd.
    pub async fn stop(self) {
        self.follower.end().await;
        self.tunnels.stop();
        let _ = self.has_stopped.await;
        self.tunnels.report.send_replace(Report::default());
    }
}

/// Keeps the worker told of the tunnels that the settings and the Secret have.
async fn follow(mut changes: watch::Receiver<WireGuard>, tunnels: Tunnels) {
    let (mut catalog, mut endpoints) = (Catalog::default(), Endpoints::default());
    loop {
        let settings = changes.borrow_and_update().clone();
        let mut reader = SecretReader::new(&settings);
        catalog.set_settings(settings);
        let work = async {
            loop {
                publish(&catalog, &endpoints, &tunnels);
                if let Some(reader) = &mut reader {
                    catalog.set_secret(reader.read().await);
                    publish(&catalog, &endpoints, &tunnels);
                }
                endpoints.look_up(catalog.tunnels()).await;
                publish(&catalog, &endpoints, &tunnels);
                sleep(if catalog.awaits_secret() { RETRY_AFTER } else { READ_EVERY }).await;
            }
        };
        tokio::select! {
            () = work => {}
            changed = changes.changed() => if changed.is_err() { return },
        }
    }
}

fn publish(catalog: &Catalog, endpoints: &Endpoints, tunnels: &Tunnels) {
    let wanted = catalog.tunnels().iter().filter_map(|tunnel| {
        let endpoint = endpoints.address_of(&tunnel.endpoint)?;
        Some(worker::Wanted { tunnel: tunnel.clone(), endpoint, replaces_link: catalog.replaces_links() })
    });
    tunnels.set_wanted(wanted.collect());
    let problems = Vec::from_iter(catalog.problems().into_iter().chain(endpoints.problems()));
    tunnels.change_report(|report| {
        problems.iter().filter(|problem| !report.problems.contains(problem)).for_each(|problem| warn!("{problem}"));
        (report.problems, report.missing, report.unread) = (problems, catalog.missing(), catalog.unread());
    });
}
