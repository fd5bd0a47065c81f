//! The Services' driver, on an event loop of its own. It remembers what it was told, so that new settings can replace a [`Mode`]
//! while the addresses stay in place.

use std::collections::BTreeMap;
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use tokio::runtime;
use tokio::sync::{mpsc, oneshot};
use tracing::{Span, error, info};

use super::Plan;
use super::Problem;
use super::event_log::EventLog;
use super::filter::Filter;
use super::local_network::LocalNetworkWatcher;
use super::modes::{Modes, RETRY_EVERY};
use super::notice::{Handover, Notice};
use super::on_link::Leftovers;
use super::status::Counters;
use crate::base::BootTime;
use crate::clients::{self, Progress};
use crate::config::{Announcing, Installation, ListedSession};
use crate::driver::event_loop::{Driver, EventLoop};
use crate::driver::{Mailbox, Routing, SetupError};
use crate::election::assign::{Location, MoveRefusal, MoveRequest, SyncState, View};
use crate::net::addresses::ServicesScope;
use crate::net::poller::Waker;
use crate::net::sys::boot_time;
use crate::net::topology::Change;
use crate::net::{Egress, Network};
use crate::services::{DesiredState, Fitness, SubnetRecord, Update};

/// The most mail read in one turn, so that a first list of Services does not hold up the heartbeats.
const BUDGET: usize = 1024;

pub enum Mail {
    /// Nothing runs before the first.
    Plan(Box<Plan>),
    Update(Update),
    Drain(bool),
    Rebalance,
    /// They start again with the addresses in place, and choose their port anew.
    RestartElections,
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
    /// For an address whose pool does not say.
    pub default_announcing: &'static Announcing,
    /// Some pool or address is announced on a link. Until the cache has said, the settings decide.
    pub uses_link: bool,
    /// The sessions with those of the ConfigMap's routers that are for this node.
    pub bgp_peers: Vec<ListedSession>,
    pub sync_state: SyncState,
    /// The last address that became unwanted, if the reason is that its DHCP lease has ended.
    pub expired: Option<IpAddr>,
    pub fitness: Fitness,
    pub drained: bool,
    pub subnets: Arc<SubnetRecord>,
    pub log: EventLog,
    pub filter: Filter,
    pub egress: Egress,
    pub waker: Waker,
    pub notices: mpsc::UnboundedSender<Notice>,
}

impl Context {
    pub fn announcing_of<'a>(&self, want: &'a DesiredState) -> &'a Announcing {
        want.announcing.as_ref().unwrap_or(self.default_announcing)
    }

    /// `None` if the address is not wanted.
    pub fn announcing(&self, address: IpAddr) -> Option<&Announcing> {
        Some(self.announcing_of(self.wanted.get(&address)?))
    }

    pub fn wanted_on_link(&self, address: IpAddr) -> Option<&DesiredState> {
        self.wanted.get(&address).filter(|want| self.announcing_of(want).on_link)
    }

    /// The wanted addresses that are to have a route.
    pub fn routed(&self) -> impl Iterator<Item = IpAddr> {
        self.wanted.iter().filter(|(_, want)| self.announcing_of(want).routed).map(|(address, _)| *address)
    }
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
        default_announcing: &Announcing::ON_LINK,
        uses_link: false,
        bgp_peers: Vec::new(),
        sync_state: SyncState::Missing,
        expired: None,
        fitness: Fitness::Fit,
        drained: false,
        subnets: Arc::default(),
        log: EventLog::default(),
        filter: Filter::start(installation, waker.clone())?,
        egress: Egress::new(installation),
        waker,
        notices,
    };
    let running = Running {
        cx,
        inbox,
        runtime: runtime::Handle::current(),
        plan: None,
        realm: None,
        modes: Modes::default(),
        leftovers: None,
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
    modes: Modes,
    /// What the last vipd left on the link, until the mode can confirm or release it.
    leftovers: Option<Leftovers>,
    stopping: Option<oneshot::Sender<Handover>>,
}

impl Driver for Running {
    fn links_changed(&mut self, _: &[Change]) -> bool {
        self.modes.each().for_each(|mode| mode.links_changed());
        self.leftovers.iter_mut().for_each(|leftovers| leftovers.is_outdated = true);
        true
    }

    fn deliver(&mut self, network: &mut Network) {
        self.read_mail(network);
        if let Some(plan) = self.plan.as_ref().filter(|_| self.stopping.is_none()) {
            self.modes.follow(plan, self.realm, &mut self.cx, network);
        }
        self.modes.each().for_each(|mode| mode.deliver(&mut self.cx, network));
    }

    fn advance(&mut self, network: &mut Network) -> Option<BootTime> {
        let due = self.modes.advance(&mut self.cx, network);
        let due = due.or(self.stopping.is_none().then(|| boot_time() + RETRY_EVERY))?;
        [Some(due), self.keep_leftovers(network), self.cx.log.turn()].into_iter().flatten().min()
    }

    /// The process may exit as soon as it has the reply, so all else ends first.
    fn finish(mut self: Box<Self>, _: &mut Network) {
        self.modes = Modes::default();
        self.cx.filter.stop();
        let egress_lingers = self.cx.egress.stop();
        self.cx.log.flush();
        if let Some(plan) = &self.plan {
            self.runtime.block_on(plan.shared.wait_for_clients(Progress::CleanedUp));
        }
        let _ = self
            .stopping
            .map(|reply| reply.send(Handover { realm: self.realm, drained: self.cx.drained, egress_lingers }));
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
        let mode_knows = |address| match (&self.modes.link, self.cx.sync_state) {
            (Some(link), SyncState::Missing) => link.location(address) != Location::Pending,
            (_, SyncState::Missing) => false,
            (link, _) => link.is_some() || !self.cx.uses_link,
        };
        if first.is_none_or(mode_knows) {
            self.leftovers = None;
        }
        let leftovers = self.leftovers.as_mut()?;
        Some(if self.modes.link.is_some() {
            leftovers.turn_in_election(network)
        } else {
            leftovers.turn_alone(network)
        })
    }

    fn set_plan(&mut self, plan: Box<Plan>, network: &mut Network) {
        let settings = &plan.settings;
        let has_both_ways = settings.pools_choose_announcing();
        network.services = ServicesScope { installation: settings.installation, has_both_ways };
        let old_default = mem::replace(&mut self.cx.default_announcing, settings.default_announcing());
        if self.plan.is_none() || !has_both_ways {
            self.cx.uses_link = self.cx.default_announcing.on_link;
        }
        match &self.plan {
            Some(old) => self.modes.reconfigure(old, &plan),
            None if settings.may_be_on_link() => self.leftovers = self.find_leftovers(&plan, network),
            None => {}
        }
        self.leftovers.take_if(|_| !settings.may_be_on_link());
        self.plan = Some(plan);
        if old_default != self.cx.default_announcing {
            Vec::from_iter(self.cx.wanted.keys().copied())
                .into_iter()
                .for_each(|it| self.apply(Input::Address(it), network));
        }
    }

    fn read(&mut self, mail: Mail, network: &mut Network) {
        let input = match mail {
            Mail::Plan(plan) => return self.set_plan(plan, network),
            Mail::Update(update) => return self.update(update, network),
            Mail::Drain(drained) if drained == self.cx.drained => return,
            Mail::Drain(drained) => {
                info!("{}", if drained { "drained: other nodes come first" } else { "no longer drained" });
                self.cx.drained = drained;
                Input::NodeState
            }
            Mail::RestartElections => return self.modes.link = None,
            Mail::Rebalance => Input::Rebalance,
            Mail::Move { address, to, reply } => {
                let request = match &self.modes.link {
                    _ if !self.cx.uses_link || self.cx.announcing(address).is_some_and(|it| !it.on_link) => {
                        Err(MoveRefusal::NotOnALink)
                    }
                    Some(link) => link.check_move(address, to.as_deref()),
                    None => Err(MoveRefusal::NoLeader),
                };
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
                if let Some(leftovers) = self.leftovers.take().filter(|_| self.modes.link.is_none()) {
                    leftovers.release_all(network);
                }
                self.stopping = Some(reply);
                Input::Stop
            }
            Mail::StopInPlace(reply) => {
                self.modes.abandon();
                return self.stopping = Some(reply);
            }
        };
        self.apply(input, network);
    }

    fn update(&mut self, update: Update, network: &mut Network) {
        let cx = &mut self.cx;
        let input = match update {
            Update::Realm(realm) => {
                if self.realm.replace(realm) != Some(realm) {
                    self.modes.link = None;
                }
                return;
            }
            Update::UsesLink(uses_link) => return cx.uses_link = uses_link,
            Update::BgpPeers(sessions) => {
                cx.bgp_peers = sessions;
                Input::NodeState
            }
            Update::Egress(plan) => return cx.egress.set_plan(plan),
            Update::Wanted(address, want) => {
                match want.has_egress || want.flush.is_some() {
                    true => cx.egress.watch(address, want.flush.clone(), network.topology().has_service(address)),
                    false => cx.egress.forget(address),
                }
                cx.wanted.insert(address, want);
                Input::Address(address)
            }
            Update::Unwanted(address) | Update::Expired(address) => {
                cx.expired = matches!(update, Update::Expired(_)).then_some(address);
                cx.wanted.remove(&address);
                cx.log.forget(address);
                cx.egress.forget(address);
                Input::Address(address)
            }
            Update::SyncState(sync_state) => {
                cx.sync_state = sync_state;
                Input::NodeState
            }
            Update::Subnets(record) => {
                cx.subnets = record;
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
        self.modes.each().for_each(|mode| mode.apply(&mut self.cx, network, input));
    }

    fn snapshot(&self, listed: bool) -> Snapshot {
        let cx = &self.cx;
        let mut snapshot = self.modes.snapshot(cx);
        if let (None, Some(leftovers)) = (&self.modes.link, &self.leftovers) {
            snapshot.held += leftovers.addresses().len();
        }
        if cx.sync_state == SyncState::Missing {
            snapshot.waiting.get_or_insert("the Services have not been listed yet".into());
        }
        if listed {
            snapshot.places = cx.wanted.keys().filter_map(|&it| Some((it, self.modes.place(cx, it)?))).collect();
        }
        (snapshot.drained, snapshot.excluded) = (cx.drained, cx.fitness == Fitness::Excluded);
        cx.log.fill_in(&mut snapshot);
        snapshot.problems.extend(cx.filter.problem());
        snapshot.problems.extend(cx.egress.problem().map(|message| Problem::new("egress", message)));
        snapshot
    }
}
