//! Runs one group: a thread that feeds its election and carries out the actions. [`start`] is the way in.
//!
//! ```text
//!  main thread                        the group's thread
//!  store, check ──── mailbox ────▶  ┌──────────┐ ◀──▶ link: addresses, ARP and NDP
//!  GroupHandle  ──── mailbox ────▶  │ election │ ◀──▶ peers: datagrams and echoes
//!  hooks        ◀── transitions ──  └──────────┘ ◀─── timer
//! ```

mod act;
pub mod bench;
mod journal;
mod mailbox;
mod readiness;
mod routed;
mod runner;
mod snapshot;
mod threads;

use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{io, panic, process};

use tokio::sync::{mpsc, oneshot, watch};
use tracing::Instrument;

use self::mailbox::Mail;
pub use self::mailbox::Mailbox;
pub use self::routed::{Announcer, Owner};
use self::routed::{RoutedRunner, Sessions};
use self::runner::{Runner, Wiring};
pub use self::snapshot::*;
pub use self::threads::ReservedThreads;
use crate::config::{ConfigError, Group, Secret};
use crate::daemon::balancer;
use crate::election::{HolderState, MoveError, Node, Stop};
use crate::net::poller::Poller;
use crate::net::udp::Port;
use crate::net::{self, Links, RoutedAddresses};
use crate::openstack::{Knowledge, Members, Reconciler, Wanted};
use crate::store;

/// How often a store is read when the settings give no Lease times.
const DEFAULT_RENEWAL: Duration = Duration::from_secs(2);

/// What the groups and the Services of one process have in common.
#[derive(Clone)]
pub struct Shared {
    pub node_name: String,
    peer_port: u16,
    pub port: Arc<Port>,
    pub sessions: Sessions,
}

impl Shared {
    /// Opens nothing: the peer port is open only while a group runs.
    pub fn new(node_name: &str, peer_port: u16, keys: &[Secret]) -> Self {
        let shared = Self {
            node_name: node_name.to_owned(),
            peer_port,
            port: Arc::new(Port::new(peer_port)),
            sessions: Sessions::default(),
        };
        shared.set_keys(keys);
        shared
    }

    /// Takes effect at once in every running group.
    pub fn set_keys(&self, keys: &[Secret]) {
        self.port.set_keys(keys.iter().map(Secret::expose));
    }
}

/// What a group passes to its next run on this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handover {
    pub holder_state: Option<HolderState>,
    pub drained: bool,
}

/// Why a group stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// The VIP stays on the link for the group's next run on this node.
    InPlace,
    /// The VIP goes to another node, or to none.
    ForGood,
    /// SIGTERM, after which a replacement may start. The only control-plane node keeps the VIP for it.
    Terminated,
}

impl StopReason {
    fn stop(self, store: Option<&store::StoreHandle>) -> Stop {
        match self {
            Self::InPlace => Stop::InPlace,
            Self::Terminated if store.is_some_and(store::StoreHandle::only_control_plane) => Stop::LeaveAlone,
            Self::Terminated | Self::ForGood => Stop::Leave,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Link(#[from] net::Error),
    #[error(transparent)]
    Settings(#[from] ConfigError),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

impl SetupError {
    /// True if the settings or the privileges are at fault (exit 2), and false if the system failed (exit 1).
    pub fn is_usage(&self) -> bool {
        !matches!(self, Self::System(_) | Self::Link(net::Error::System { .. }))
    }
}

/// Checks that the group can run on this node, and changes nothing.
pub async fn verify(group: &Group) -> Result<(), SetupError> {
    match group.routed {
        None => Ok(net::verify(&link_settings(group))?),
        Some(_) => Ok(RoutedAddresses::open(link_settings(group)).map(drop)?),
    }
}

pub fn link_settings(group: &Group) -> net::Settings {
    net::Settings {
        vips: group.election.vips.clone(),
        interface: group.interface.clone(),
        peers: group.election.peers.clone(),
        ignore_macs: group.ignore_macs.clone(),
    }
}

/// Starts the group's thread, and its store and check on the current runtime. It runs until [`GroupHandle::stop`].
pub async fn start(
    group: &Group,
    shared: &Shared,
    handover: Handover,
    balancer: Option<balancer::Handle>,
) -> Result<GroupHandle, SetupError> {
    let span = crate::base::logging::about(&group.name);
    let _entered = span.enter();
    let poller = Poller::new()?;
    let (mailbox, inbox) = Mailbox::new(poller.clone());
    if handover.drained {
        mailbox.post(Mail::Drain(true));
    }
    let store = group.store.as_ref().map(|store| {
        let mailbox = mailbox.clone();
        let renew_every = group.election.lease.map_or(DEFAULT_RENEWAL, |lease| lease.renew_every);
        store::start(store, &shared.node_name, renew_every, move |event| mailbox.post(Mail::Store(event)))
    });
    let (transitions, hooks) = mpsc::channel(journal::MAX_WAITING_TRANSITIONS);
    let run = prepare(group, shared, handover, Wiring { poller, inbox, transitions, store })?;

    let (reconciler, cloud) = keep_openstack(group, shared, mailbox.clone()).unzip();
    let checks = readiness::report(group.check.clone(), cloud.clone(), balancer, mailbox.clone());
    let checks = AbortOnDrop(tokio::spawn(checks.in_current_span()));
    let handle = GroupHandle { mailbox, cloud, last: Arc::default(), transitions: Arc::new(Mutex::new(Some(hooks))) };
    let (last, span) = (handle.last.clone(), span.clone());
    threads::spawn(move || {
        let _entered = span.enter();
        // A daemon that lived on without its election would look healthy and never hold the VIP again.
        match panic::catch_unwind(panic::AssertUnwindSafe(|| run(&last))) {
            Ok(Ok(())) => return drop((checks, reconciler)),
            Ok(Err(error)) => eprintln!("error: the election cannot wait for its sockets: {error}"),
            Err(_panic) => {}
        }
        process::exit(1);
    })?;
    Ok(handle)
}

fn keep_openstack(
    group: &Group,
    shared: &Shared,
    mailbox: Mailbox,
) -> Option<(AbortOnDrop, watch::Receiver<Knowledge>)> {
    let settings = group.openstack.clone()?;
    let wanted = Wanted::new(group, Members::ThisNode(link_settings(group)), shared.peer_port);
    let (reconciler, knowledge) = Reconciler::new(settings, wanted);
    let work = reconciler.run(move || mailbox.post(Mail::Rewired));
    Some((AbortOnDrop(tokio::spawn(work.in_current_span())), knowledge))
}

/// The whole work of a group's thread. It is given the place for the group's last state.
type Run = Box<dyn FnOnce(&OnceLock<(Snapshot, Handover)>) -> io::Result<()> + Send>;

fn prepare(group: &Group, shared: &Shared, handover: Handover, wiring: Wiring) -> Result<Run, SetupError> {
    if let Some(routed) = &group.routed {
        let runner = RoutedRunner::new(group, routed, shared, handover, wiring)?;
        return Ok(Box::new(|last| runner.run(|snapshot, handover| _ = last.set((snapshot, handover)))));
    }
    let links = Links::open(link_settings(group), wiring.poller.clone())?;
    let runner = Runner::new(group, shared, handover, links, wiring)?;
    runner.tell_store_of_addresses();
    Ok(Box::new(|last| runner.run(|snapshot, handover| _ = last.set((snapshot, handover)))))
}

struct AbortOnDrop(tokio::task::JoinHandle<()>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The way to talk to a running group. Every method may also be called after it has stopped.
#[derive(Clone)]
pub struct GroupHandle {
    mailbox: Mailbox,
    cloud: Option<watch::Receiver<Knowledge>>,
    /// Set before the thread stops reading its mail.
    last: Arc<OnceLock<(Snapshot, Handover)>>,
    transitions: Arc<Mutex<Option<mpsc::Receiver<HookEvent>>>>,
}

impl GroupHandle {
    pub async fn snapshot(&self) -> Snapshot {
        self.ask(Mail::Snapshot).await.unwrap_or_else(|| self.last.wait().0.clone())
    }

    /// What OpenStack last said, with `--openstack`.
    pub fn cloud(&self) -> Option<Knowledge> {
        Some(self.cloud.as_ref()?.borrow().clone())
    }

    /// Moves the VIP to the node with this address, or to the best standby, and returns the new holder.
    pub async fn move_to(&self, to: Option<IpAddr>) -> Result<Node, MoveError> {
        self.ask(|reply| Mail::Move(to, reply)).await.unwrap_or(Err(MoveError::Busy))
    }

    pub fn drain(&self, drained: bool) {
        self.mailbox.post(Mail::Drain(drained));
    }

    /// When it returns, the group has let go of the peer port.
    pub async fn stop(&self, stop_reason: StopReason) -> Handover {
        self.ask(|reply| Mail::Stop { stop_reason, reply }).await.unwrap_or_else(|| self.last.wait().1)
    }

    /// This node's state and each change of it, in order, ending when the group stops. Only the first call gets it.
    pub fn hook_events(&self) -> Option<mpsc::Receiver<HookEvent>> {
        self.transitions.lock().ok()?.take()
    }

    async fn ask<T>(&self, mail: impl FnOnce(oneshot::Sender<T>) -> Mail) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.mailbox.post(mail(reply));
        answer.await.ok()
    }
}
