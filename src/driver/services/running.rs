//! The Services' driver, on an event loop of its own. It remembers what it was told, so that new settings can replace its [`Mode`]
//! while the addresses stay in place.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use tokio::runtime;
use tokio::sync::{mpsc, oneshot};
use tracing::{Span, error, info};

use super::Plan;
use super::Problem;
use super::event_log::EventLog;
use super::filter::Filter;
use super::local_network::LocalNetworkWatcher;
use super::notice::{Handover, Notice};
use super::on_link::{Leftovers, OnLink};
use super::routed::Routed;
use super::status::Counters;
use crate::base::BootTime;
use crate::base::logging::one_line;
use crate::clients::{self, Progress};
use crate::config::Installation;
use crate::driver::event_loop::{Driver, EventLoop};
use crate::driver::{Mailbox, Routing, SetupError};
use crate::election::assign::{Location, MoveRefusal, MoveRequest, SyncState, View};
use crate::net::Network;
use crate::net::poller::Waker;
use crate::net::sys::boot_time;
use crate::net::topology::Change;
use crate::services::{DesiredState, Fitness, Update};

/// The most mail read in one turn, so that a first list of Services does not hold up the heartbeats.
const BUDGET: usize = 1024;
const RETRY_EVERY: Duration = Duration::from_secs(1);

pub enum Mail {
    /// Nothing runs before the first.
    Plan(Box<Plan>),
    Update(Update),
    Drain(bool),
    Rebalance,
    /// It is answered once the leader is being asked, which is before the address has moved.
    Move {
        address: IpAddr,
        to: Option<String>,
        reply: oneshot::Sender<Result<(), MoveRefusal>>,
    },
    /// A new cache is to start. It is answered with the wanted addresses, and told all that the last one was.
    Resync(oneshot::Sender<Vec<IpAddr>>),
    Snapshot {
        listed: bool,
        reply: oneshot::Sender<Snapshot>,
    },
    Stop(oneshot::Sender<Handover>),
    StopInPlace(oneshot::Sender<Handover>),
}

/// The thread at one moment.
#[derive(Default)]
pub struct Snapshot {
    /// Why nothing can be announced.
    pub waiting: Option<String>,
    pub link: Option<String>,
    pub drained: bool,
    pub excluded: bool,
    pub held: usize,
    /// On a link.
    pub view: Option<View>,
    pub routing: Option<Routing>,
    /// Where each wanted address is, and why this node cannot have it. Empty unless it was asked for.
    pub places: BTreeMap<IpAddr, (Location, Option<Arc<str>>)>,
    pub problems: Vec<Problem>,
    pub counters: Counters,
    pub clients: clients::Counts,
}

/// What outlasts a mode.
pub struct Context {
    pub wanted: BTreeMap<IpAddr, DesiredState>,
    pub sync_state: SyncState,
    pub fitness: Fitness,
    pub drained: bool,
    pub log: EventLog,
    pub filter: Filter,
    pub waker: Waker,
    pub notices: mpsc::UnboundedSender<Notice>,
}

/// What has just changed in the [`Context`], or is asked of the mode.
#[derive(Clone, Copy)]
pub enum Input {
    Address(IpAddr),
    NodeState,
    Rebalance,
    Move(MoveRequest),
    Resync,
    Stop,
}

/// One way of announcing Services.
pub trait Mode: Send {
    fn apply(&mut self, cx: &mut Context, network: &mut Network, input: Input);
    /// These three do what those of [`Driver`] do.
    fn links_changed(&mut self);
    fn deliver(&mut self, _: &mut Context, _: &mut Network) {}
    fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime>;
    fn location(&self, address: IpAddr) -> Location;
    fn check_move(&self, _address: IpAddr, _to: Option<&str>) -> Result<MoveRequest, MoveRefusal> {
        Err(MoveRefusal::NotOnALink)
    }
    /// Its own part of the snapshot.
    fn snapshot(&self) -> Snapshot;
    /// Goes on with new settings. Returns `None` if it has ended, so that a new mode must start.
    fn reconfigure(self: Box<Self>, _plan: &Plan) -> Option<Box<dyn Mode>> {
        None
    }
    /// Ends at once, and leaves what it can to the next instance on this node.
    fn abandon(self: Box<Self>) {}
}

pub fn start(
    installation: Installation,
    notices: mpsc::UnboundedSender<Notice>,
    span: Span,
) -> Result<(Mailbox<Mail>, LocalNetworkWatcher), SetupError> {
    let event_loop = EventLoop::spawn("services")?;
    let waker = event_loop.new_waker();
    let ((mailbox, inbox), token) = (Mailbox::new(waker.clone()), waker.token());
    let cx = Context {
        wanted: BTreeMap::new(),
        sync_state: SyncState::Missing,
        fitness: Fitness::Fit,
        drained: false,
        log: EventLog::default(),
        filter: Filter::start(installation, waker.clone())?,
        waker,
        notices,
    };
    let running = Running {
        cx,
        inbox,
        runtime: runtime::Handle::current(),
        plan: None,
        realm: None,
        mode: None,
        leftovers: None,
        failure: None,
        stopping: None,
    };
    span.in_scope(|| drop(event_loop.add(token, |_| Ok(running))));
    Ok((mailbox, LocalNetworkWatcher::start(&event_loop)))
}

struct Running {
    cx: Context,
    inbox: Receiver<Mail>,
    runtime: runtime::Handle,
    plan: Option<Box<Plan>>,
    realm: Option<u64>,
    mode: Option<Box<dyn Mode>>,
    /// What the last vipd left on the link, until the mode can confirm or release it.
    leftovers: Option<Leftovers>,
    /// Why the mode did not start, and when it may be tried again.
    failure: Option<(String, BootTime)>,
    stopping: Option<oneshot::Sender<Handover>>,
}

impl Driver for Running {
    fn links_changed(&mut self, _: &[Change]) -> bool {
        self.mode.iter_mut().for_each(|mode| mode.links_changed());
        self.leftovers.iter_mut().for_each(|leftovers| leftovers.is_outdated = true);
        true
    }

    fn deliver(&mut self, network: &mut Network) {
        self.read_mail(network);
        if self.mode.is_none() && self.stopping.is_none() {
            self.start_mode(network);
        }
        if let Some(mode) = &mut self.mode {
            mode.deliver(&mut self.cx, network);
        }
    }

    fn advance(&mut self, network: &mut Network) -> Option<BootTime> {
        let due = self.mode.as_mut().and_then(|mode| mode.advance(&mut self.cx, network));
        let due = due.or(self.stopping.is_none().then(|| boot_time() + RETRY_EVERY))?;
        [Some(due), self.keep_leftovers(network), self.cx.log.turn()].into_iter().flatten().min()
    }

    /// The process may exit as soon as it has the reply, so all else ends first.
    fn finish(mut self: Box<Self>, _: &mut Network) {
        self.mode = None;
        self.cx.filter.stop();
        self.cx.log.flush();
        if let Some(plan) = &self.plan {
            self.runtime.block_on(plan.shared.wait_for_clients(Progress::CleanedUp));
        }
        let _ = self.stopping.map(|reply| reply.send(Handover { realm: self.realm, drained: self.cx.drained }));
    }
}

impl Running {
    fn read_mail(&mut self, network: &mut Network) {
        for _ in 0..BUDGET {
            let filter = &mut self.cx.filter;
            let unqueued = self.inbox.try_iter().find_map(|mail| filter.queue(mail));
            let Some(mail) = unqueued.or_else(|| filter.next_ready(&self.cx.wanted)) else { return };
            self.read(mail, network);
        }
        // Unlike a socket, the inbox does not wake the loop for what is left.
        self.cx.waker.wake();
    }

    fn find_leftovers(&self, plan: &Plan, network: &mut Network) -> Option<Leftovers> {
        let found = Leftovers::find(plan, self.cx.filter.held_addresses(), &self.cx.waker, network);
        found.inspect_err(|why| error!("cannot keep the addresses that the last vipd left: {why}")).ok().flatten()
    }

    /// Returns when they next need a turn.
    fn keep_leftovers(&mut self, network: &mut Network) -> Option<BootTime> {
        let first = self.leftovers.as_ref()?.addresses().next();
        // The other nodes' table does as well as a list of this node's own.
        let mode_knows = |address| {
            self.mode
                .as_ref()
                .is_some_and(|it| self.cx.sync_state != SyncState::Missing || it.location(address) != Location::Pending)
        };
        if first.is_none_or(mode_knows) {
            self.leftovers = None;
        }
        let leftovers = self.leftovers.as_mut()?;
        Some(if self.mode.is_some() { leftovers.turn_in_election(network) } else { leftovers.turn_alone(network) })
    }

    fn start_mode(&mut self, network: &mut Network) {
        let (Some(plan), now) = (&self.plan, boot_time()) else { return };
        if self.failure.as_ref().is_some_and(|(_, retry_at)| now < *retry_at) {
            return;
        }
        let started: Result<Box<dyn Mode>, SetupError> = match (&plan.settings.announcer, self.realm) {
            (Some(announcer), _) => Routed::start(plan, announcer, &self.cx, network).map(|mode| Box::new(mode) as _),
            (None, Some(realm)) => OnLink::start(plan, realm, &mut self.cx, network).map(|mode| Box::new(mode) as _),
            (None, None) => return,
        };
        match started.map_err(one_line) {
            Ok(mode) => (self.mode, self.failure) = (Some(mode), None),
            Err(why) => {
                if self.failure.replace((why.clone(), now + RETRY_EVERY)).is_none() {
                    error!("{why}");
                }
            }
        }
    }

    fn read(&mut self, mail: Mail, network: &mut Network) {
        let input = match mail {
            Mail::Plan(plan) => {
                network.services.installation = plan.settings.installation;
                if self.plan.as_ref().is_some_and(|old| !announce_alike(old, &plan)) {
                    info!("restarting in place, as the settings have changed");
                    self.mode = self.mode.take().and_then(|mode| mode.reconfigure(&plan));
                }
                if plan.settings.announcer.is_some() {
                    self.leftovers = None;
                } else if self.plan.is_none() {
                    self.leftovers = self.find_leftovers(&plan, network);
                }
                return self.plan = Some(plan);
            }
            Mail::Update(update) => return self.update(update, network),
            Mail::Drain(drained) if drained == self.cx.drained => return,
            Mail::Drain(drained) => {
                info!("{}", if drained { "drained: other nodes come first" } else { "no longer drained" });
                self.cx.drained = drained;
                Input::NodeState
            }
            Mail::Rebalance => Input::Rebalance,
            Mail::Move { address, to, reply } => {
                let check = self.mode.as_ref().map(|mode| mode.check_move(address, to.as_deref()));
                let request = check.unwrap_or(Err(MoveRefusal::NoLeader));
                let _ = reply.send(request.clone().map(drop));
                let Ok(request) = request else { return };
                Input::Move(request)
            }
            Mail::Resync(reply) => {
                let _ = reply.send(self.cx.wanted.keys().copied().collect());
                if self.cx.sync_state == SyncState::Current {
                    self.update(Update::SyncState(SyncState::Stale), network);
                }
                Input::Resync
            }
            Mail::Snapshot { listed, reply } => return drop(reply.send(self.snapshot(listed))),
            Mail::Stop(reply) => {
                if let Some(leftovers) = self.leftovers.take().filter(|_| self.mode.is_none()) {
                    leftovers.release_all(network);
                }
                self.stopping = Some(reply);
                Input::Stop
            }
            Mail::StopInPlace(reply) => {
                if let Some(mode) = self.mode.take() {
                    info!("leaving the addresses in place, for the spare");
                    mode.abandon();
                }
                return self.stopping = Some(reply);
            }
        };
        self.apply(input, network);
    }

    fn update(&mut self, update: Update, network: &mut Network) {
        let cx = &mut self.cx;
        let input = match update {
            Update::Realm(realm) => {
                let is_on_link = self.plan.as_ref().is_some_and(|plan| plan.settings.announcer.is_none());
                if self.realm.replace(realm) != Some(realm) && is_on_link {
                    self.mode = None;
                }
                return;
            }
            Update::Wanted(address, want) => {
                cx.wanted.insert(address, want);
                Input::Address(address)
            }
            Update::Unwanted(address) => {
                cx.wanted.remove(&address);
                cx.log.forget(address);
                Input::Address(address)
            }
            Update::SyncState(sync_state) => {
                cx.sync_state = sync_state;
                Input::NodeState
            }
            Update::Fitness(fitness) => {
                cx.fitness = fitness;
                Input::NodeState
            }
        };
        self.apply(input, network);
    }

    fn apply(&mut self, input: Input, network: &mut Network) {
        if let Some(mode) = &mut self.mode {
            mode.apply(&mut self.cx, network, input);
        }
    }

    fn snapshot(&self, listed: bool) -> Snapshot {
        let (cx, mode) = (&self.cx, self.mode.as_ref());
        let mut snapshot = mode.map(|mode| mode.snapshot()).unwrap_or_default();
        if let (None, Some(leftovers)) = (mode, &self.leftovers) {
            snapshot.held = leftovers.addresses().len();
        }
        if let Some((why, _)) = &self.failure {
            snapshot.waiting = Some(why.clone());
        } else if cx.sync_state == SyncState::Missing {
            snapshot.waiting.get_or_insert("the Services have not been listed yet".into());
        }
        if let Some(mode) = mode.filter(|_| listed) {
            let place = |&address: &IpAddr| (address, (mode.location(address), cx.log.refusal(address)));
            snapshot.places = cx.wanted.keys().map(place).collect();
        }
        (snapshot.drained, snapshot.excluded) = (cx.drained, cx.fitness == Fitness::Excluded);
        cx.log.fill_in(&mut snapshot);
        snapshot.problems.extend(cx.filter.problem());
        snapshot
    }
}

/// Whether one mode serves both.
fn announce_alike(old: &Plan, new: &Plan) -> bool {
    let [old_key, new_key] = [old, new].map(|Plan { settings, shared }| {
        let pool = settings.pools.first_address().filter(|_| settings.announcer.is_none());
        let placing = (pool, &settings.fallback_interface, settings.prefix_lengths);
        let on_link = (placing, &settings.ignore_macs, settings.heartbeat, settings.rate, settings.rebalance_after);
        (&settings.announcer, settings.routed_addresses, &settings.interface, on_link, Arc::as_ptr(&shared.port))
    });
    old_key == new_key
}
