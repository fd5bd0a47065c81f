//! Runs one group on the groups' event loop. [`start`] is the way in.
//!
//! ```text
//!  main thread                        the event loop
//!  store, check ──── mailbox ────▶  ┌──────────┐ ◀──▶ link: addresses, ARP and NDP
//!  GroupHandle  ──── mailbox ────▶  │ election │ ◀──▶ peers: datagrams and echoes
//!  hooks        ◀── transitions ──  └──────────┘ ◀─── timer
//! ```

mod event_log;
mod mail;
mod on_link;
mod readiness;
mod routed;
mod running;
mod snapshot;
mod switch_ports;

use std::net::IpAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::runtime;
use tokio::sync::{mpsc, oneshot, watch};

use self::mail::Mail;
use self::on_link::OnLink;
#[cfg(feature = "bench")]
pub use self::on_link::bench;
use self::readiness::Handicaps;
use self::routed::Routed;
use self::running::{Context, Mode, Running};
pub use self::snapshot::*;
pub(super) use self::switch_ports::SwitchPorts;
use super::routes::{Owner, Routes};
use super::{Mailbox, SetupError, Shared, agreement};
use crate::base::{Task, logging};
use crate::config::Group;
use crate::election::{Event, HolderState, MoveError, Node, Stop};
use crate::health::History;
use crate::net::{self, Network};
use crate::openstack::{CloudState, Members, Reconciler, Wanted};
use crate::proxy::balancer;
use crate::store;

/// How often a store is read when the settings give no Lease times.
const DEFAULT_RENEWAL: Duration = Duration::from_secs(2);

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

pub fn link_settings(group: &Group) -> net::Settings {
    net::Settings {
        vips: group.vips.clone(),
        interface: group.interface.clone(),
        peers: group.election.peers.clone(),
        ignore_macs: group.ignore_macs.clone(),
    }
}

/// Starts the group on the event loop, and its store and check on the current runtime. It runs until [`GroupHandle::stop`].
pub async fn start(
    group: &Group,
    shared: &Shared,
    handover: Handover,
    history: History,
    balancer: Option<balancer::Handle>,
) -> Result<GroupHandle, SetupError> {
    let span = logging::about(&group.name);
    let (handle, started) = span.in_scope(|| match &group.routed {
        None => {
            let (settings, shared_too) = (group.clone(), shared.clone());
            add_to_loop(group, shared, handover, history, balancer, move |mailbox, cx, network| {
                OnLink::new(&settings, &shared_too, handover, mailbox, cx, network)
            })
        }
        Some(routed) => {
            // Opening them may have to wait for BGP sessions to end, which the loop must not.
            let vips = &group.election.vips;
            let routes = Routes::open(Some(&routed.announcer), Owner::Group(vips[0]), vips, &shared.sessions)?;
            let (settings, routed, shared_too) = (group.clone(), routed.clone(), shared.clone());
            add_to_loop(group, shared, handover, history, balancer, move |_, cx, network| {
                Routed::new(&settings, &routed, &shared_too, handover, routes, cx, network)
            })
        }
    })?;
    started.await.expect("the process ends with the event loop").map(|()| handle)
}

fn add_to_loop<M: Mode + 'static>(
    group: &Group,
    shared: &Shared,
    handover: Handover,
    history: History,
    balancer: Option<balancer::Handle>,
    mode: impl FnOnce(Mailbox<Mail>, &Context, &mut Network) -> Result<M, SetupError> + Send + 'static,
) -> Result<(GroupHandle, oneshot::Receiver<Result<(), SetupError>>), SetupError> {
    let event_loop = shared.group_loop()?;
    let (mailbox, inbox) = Mailbox::new(event_loop.new_waker());
    if handover.drained {
        mailbox.post(Mail::Drain(true));
    }
    let store = group.store.as_ref().map(|store| {
        let mailbox = mailbox.clone();
        let renew_every = group.election.lease.map_or(DEFAULT_RENEWAL, |lease| lease.renew_every);
        let report = move |event| mailbox.post(Mail::Event(Event::Store(event)));
        store::start(store, &shared.node_name, &group.election.vips, renew_every, report)
    });
    let (reconciler, cloud) = reconcile_openstack(group, shared, mailbox.clone()).unzip();
    let checks = Task::spawn(readiness::report(
        group.checks.clone(),
        handover,
        history,
        Handicaps { cloud: cloud.clone(), tunnels: shared.tunnels.watch(), vips: group.election.vips.clone() },
        balancer,
        mailbox.clone(),
    ));
    let commands = Task::spawn(readiness::verify_commands(group.commands().cloned().collect(), mailbox.clone()));
    let (transitions, hooks) = mpsc::channel(event_log::MAX_WAITING_TRANSITIONS);
    let handle = GroupHandle {
        mailbox: mailbox.clone(),
        cloud,
        last: Arc::default(),
        transitions: Arc::new(Mutex::new(Some(hooks))),
    };

    let cx = Context::new(&group.election.vips, store, transitions);
    let (heartbeat, last, shared) = (group.election.heartbeat, handle.last.clone(), shared.clone());
    let (runtime, _tasks) = (runtime::Handle::current(), reconciler.into_iter().chain([checks, commands]).collect());
    let started = event_loop.add(mailbox.waker().token(), move |network| {
        let mode = mode(mailbox, &cx, network)?;
        Ok(Running { mode, cx, inbox, heartbeat, shared, runtime, _tasks, stoppers: Vec::new(), last })
    });
    Ok((handle, started))
}

fn reconcile_openstack(
    group: &Group,
    shared: &Shared,
    mailbox: Mailbox<Mail>,
) -> Option<(Task, watch::Receiver<CloudState>)> {
    let settings = group.openstack.clone()?;
    let wanted = Wanted::new(group, Members::ThisNode(link_settings(group)), shared.port.number);
    let (reconciler, cloud_state) = Reconciler::new(settings, wanted);
    Some((Task::spawn(reconciler.run(move || mailbox.post(Mail::Event(Event::Rewired)))), cloud_state))
}

/// The way to talk to a running group. Every method may also be called after it has stopped.
#[derive(Clone)]
pub struct GroupHandle {
    mailbox: Mailbox<Mail>,
    cloud: Option<watch::Receiver<CloudState>>,
    /// Set before the group stops reading its mail.
    last: Arc<OnceLock<(Snapshot, Handover)>>,
    transitions: Arc<Mutex<Option<mpsc::Receiver<HookEvent>>>>,
}

impl GroupHandle {
    pub async fn snapshot(&self) -> Snapshot {
        self.ask(Mail::Snapshot).await.unwrap_or_else(|| self.last.wait().0.clone())
    }

    /// What OpenStack last said, with `--openstack`.
    pub fn cloud(&self) -> Option<CloudState> {
        Some(self.cloud.as_ref()?.borrow().clone())
    }

    /// Moves the VIP to the node with this address, or to the best standby, and returns the new holder.
    pub async fn move_to(&self, to: Option<IpAddr>) -> Result<Node, MoveError> {
        self.ask(|reply| Mail::Move(to, reply)).await.unwrap_or(Err(MoveError::Busy))
    }

    pub fn drain(&self, drained: bool) {
        self.mailbox.post(Mail::Drain(drained));
    }

    /// For a holder that has restarted in place with other VIPs: adds the new ones now, and removes those of `removed`.
    pub async fn vips_changed(&self, removed: &Group) {
        self.ask(|done| Mail::VipsChanged { removed: link_settings(removed), done }).await;
    }

    /// Tells the peers that this node is ready to run with these settings' VIPs, or with no others than now.
    pub fn set_next_vips(&self, next: Option<&Group>) {
        self.mailbox.post(Mail::NextVips(next.map_or(0, |next| agreement::digests(next).vips())));
    }

    /// When it returns, the group has let go of the peer port.
    pub async fn stop(&self, reason: StopReason) -> Handover {
        self.ask(|reply| Mail::Stop { reason, reply }).await.unwrap_or_else(|| self.last.wait().1)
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
