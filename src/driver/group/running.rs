//! A group on the event loop: what is the same whether it is announced on a link or routed.

use std::io;
use std::net::IpAddr;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::{runtime, task};
use tracing::info;

use super::event_log::EventLog;
use super::mail::Mail;
use super::{Handover, HookEvent, Snapshot};
use crate::base::{BootTime, Task};
use crate::clients::Progress;
use crate::driver::Shared;
use crate::driver::effects::{Effect, Effects, Step};
use crate::driver::event_loop::Driver;
use crate::driver::routes::Routes;
use crate::election::{Event, HolderState, MoveError, Node, View};
use crate::health;
use crate::net::sys::boot_time;
use crate::net::topology::Change;
use crate::net::{self, Network};
use crate::store::StoreHandle;

/// One way to elect a group's holder and to announce its VIPs.
pub trait Mode: Send {
    /// What a drained node does, for the log.
    const WHEN_DRAINED: &str;

    fn view(&self) -> View;
    /// Gives the election one event, and carries out its actions.
    fn handle(&mut self, cx: &mut Context, network: &mut Network, event: Event);
    /// These three do for the mode's own inputs what those of [`Driver`] do.
    fn links_changed(&mut self, changes: &[Change]) -> bool;
    fn deliver(&mut self, cx: &mut Context, network: &mut Network);
    fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime>;
    /// Takes VIPs that are no longer the group's off the node. Otherwise they expire.
    fn remove_vips(&mut self, _: &mut Context, _: &mut Network, _: &net::Settings) {}
    /// Tells the peers, if there are any, of a list of VIPs that waits for them.
    fn set_next_vips(&mut self, _digest: u16) {}
    /// Adds what only this mode knows.
    fn complete_snapshot(&self, snapshot: Snapshot, network: &Network) -> Snapshot;
    /// Lets go of its sockets. Returns the routes that nobody takes over.
    fn finish(self, network: &mut Network) -> Option<Routes>;
}

/// What a mode is given with each call.
pub struct Context {
    pub vips: Vec<IpAddr>,
    pub store: Option<StoreHandle>,
    pub log: EventLog,
    /// Whoever waits for the outcome of `vipd move`.
    pub mover: Option<oneshot::Sender<Result<Node, MoveError>>>,
    /// What the election left for the group's next run, once it has stopped.
    pub holder_state: Option<HolderState>,
}

impl Context {
    pub fn new(vips: &[IpAddr], store: Option<StoreHandle>, hooks: mpsc::Sender<HookEvent>) -> Self {
        Self { vips: vips.to_vec(), store, log: EventLog::new(vips, hooks), mover: None, holder_state: None }
    }

    /// Applies a step to all the VIPs, and logs a failure.
    pub fn run(
        &mut self,
        effects: &mut Effects<impl Effect, impl Effect>,
        step: Step,
        network: &mut Network,
    ) -> io::Result<()> {
        self.log.attempt(step, effects.run(step, &self.vips, network))
    }
}

pub struct Running<M> {
    pub mode: M,
    pub cx: Context,
    pub inbox: Receiver<Mail>,
    pub heartbeat: Duration,
    pub shared: Shared,
    pub runtime: runtime::Handle,
    /// The group's checks and its OpenStack reconciler, which end with it.
    pub _tasks: Vec<Task>,
    pub stoppers: Vec<oneshot::Sender<Handover>>,
    /// Where the group leaves its last state for its handles.
    pub last: Arc<OnceLock<(Snapshot, Handover)>>,
}

impl<M: Mode> Running<M> {
    /// Answers the mail, or turns it into an event.
    fn read(&mut self, mail: Mail, network: &mut Network) -> Option<Event> {
        let cx = &mut self.cx;
        match mail {
            Mail::Event(event) => return Some(event),
            Mail::Check(checked) => {
                let (result, weight) =
                    (checked.result_for(self.mode.view().role).clone(), health::weight(&checked.checks));
                let (outcome, old_weight) = (result.outcome, health::weight(&cx.log.checks));
                cx.log.counters.failed_checks += u64::from(checked.has_failed);
                cx.log.checked(result, checked.checks);
                if weight != old_weight {
                    self.mode.handle(cx, network, Event::Weight(weight));
                }
                return Some(Event::Check(outcome));
            }
            Mail::CommandObstacles(obstacles) => cx.log.command_obstacles(obstacles),
            Mail::Drain(drained) if drained == self.mode.view().drained => {}
            Mail::Drain(drained) => {
                if drained {
                    info!("drained: {}", M::WHEN_DRAINED)
                } else {
                    info!("no longer drained")
                }
                return Some(Event::Drain(drained));
            }
            Mail::VipsChanged { removed, done } => {
                self.mode.remove_vips(cx, network, &removed);
                self.mode.handle(cx, network, Event::VipsChanged);
                let _ = done.send(());
            }
            Mail::NextVips(digest) => self.mode.set_next_vips(digest),
            Mail::Snapshot(reply) => _ = reply.send(self.snapshot(network)),
            Mail::Move(_, reply) if cx.mover.is_some() => _ = reply.send(Err(MoveError::Busy)),
            Mail::Move(to, reply) => {
                cx.mover = Some(reply);
                return Some(Event::Move { to });
            }
            Mail::Stop { reason, reply } => {
                self.stoppers.push(reply);
                return Some(Event::Stop(reason.stop(cx.store.as_ref())));
            }
        }
        None
    }

    fn snapshot(&self, network: &Network) -> Snapshot {
        let Context { store, log, .. } = &self.cx;
        let snapshot = Snapshot {
            now: boot_time(),
            view: self.mode.view(),
            link: None,
            peer_names: Vec::new(),
            peer_digests: Vec::new(),
            not_reloaded: Vec::new(),
            has_a_vip: false,
            peer_macs: Vec::new(),
            rejected_peers: Vec::new(),
            port_error: None,
            awaited_port: None,
            check_reason: log.check.as_ref().map(|result| result.reason.clone()),
            checks: log.checks.clone(),
            command_obstacles: log.command_obstacles.clone(),
            store: store.as_ref().map(StoreHandle::state),
            last_move: log.last_move,
            counters: log.counters,
            clients: Default::default(),
            routing: None,
        };
        self.mode.complete_snapshot(snapshot, network)
    }
}

impl<M: Mode> Driver for Running<M> {
    fn links_changed(&mut self, changes: &[Change]) -> bool {
        self.mode.links_changed(changes)
    }

    fn deliver(&mut self, network: &mut Network) {
        self.mode.deliver(&mut self.cx, network);
        while let Ok(mail) = self.inbox.try_recv() {
            if let Some(event) = self.read(mail, network) {
                self.mode.handle(&mut self.cx, network, event);
            }
        }
    }

    fn advance(&mut self, network: &mut Network) -> Option<BootTime> {
        self.mode.advance(&mut self.cx, network)
    }

    /// A heartbeat counts as late after a fifth of its interval.
    fn tolerance(&self) -> Duration {
        self.heartbeat / 20
    }

    fn finish(self: Box<Self>, network: &mut Network) {
        let snapshot = self.snapshot(network);
        let handover = Handover { holder_state: self.cx.holder_state, drained: snapshot.view.drained };
        let _ = self.last.set((snapshot, handover));
        let Self { mode, cx, inbox, shared, runtime, stoppers, .. } = *self;
        let routes = mode.finish(network);
        drop((cx, inbox));
        // The process may exit as soon as it has the reply, so all else ends first. Ending BGP sessions blocks.
        runtime.spawn(async move {
            if let Some(routes) = routes {
                let _ = task::spawn_blocking(move || drop(routes)).await;
            }
            shared.wait_for_clients(Progress::CleanedUp).await;
            stoppers.into_iter().for_each(|reply| _ = reply.send(handover));
        });
    }
}
