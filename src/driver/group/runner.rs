//! The loop on a group's thread: sleep, deliver what has arrived, then tell the election the time.

use std::io;
use std::net::IpAddr;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::{runtime, task};
use tracing::info;

use super::journal::Journal;
use super::mailbox::Mail;
use super::{Counters, Handover, HookEvent, Shared, Snapshot};
use crate::base::BootTime;
use crate::config::Group;
use crate::driver::agreement;
use crate::election::{Action, Election, Event, HolderState, LinkState, MoveError, Node, Require, Role, Start};
use crate::net::Links;
use crate::net::poller::Poller;
use crate::net::sys::boot_time;
use crate::net::udp::{self, Echoes, LocalEndpoint, Peers};
use crate::store::StoreHandle;

/// The most packets read from one source in one turn. It is more than a socket's buffer holds, so a turn hears
/// all that had arrived before it, and few enough that a flood delays the timer by a millisecond or so.
const BUDGET: usize = 512;
/// If delivering took longer than this, the thread may have been stalled, and more may have arrived.
const SLOW_DELIVERY: Duration = Duration::from_millis(2);
/// Chores are done on the first turn after this long. The election wakes at least once a second.
const CHORES_EVERY: Duration = Duration::from_millis(250);
/// Enough for any one event, so that the hot path never allocates.
const MAX_ACTIONS: usize = 256;

/// What connects a runner to the rest of the daemon.
pub struct Wiring {
    pub poller: Poller,
    pub inbox: Receiver<Mail>,
    pub transitions: mpsc::Sender<HookEvent>,
    pub store: Option<StoreHandle>,
}

pub struct Runner {
    pub(super) election: Election,
    pub(super) actions: Vec<Action>,
    pub(super) vips: Vec<IpAddr>,
    pub(super) links: Links,
    pub(super) peers: Peers,
    pub(super) echoes: Option<Echoes>,
    /// Present while the link is up.
    pub(super) local: Option<LocalEndpoint>,
    pub(super) store: Option<StoreHandle>,
    pub(super) journal: Journal,
    pub(super) runtime: runtime::Handle,
    pub(super) resetting: Option<task::JoinHandle<()>>,
    pub(super) mover: Option<oneshot::Sender<Result<Node, MoveError>>>,
    pub(super) stopped: Option<Option<HolderState>>,
    /// A release failed and the VIPs may still be on their links, so no peer may be told that they are not.
    pub(super) unreleased: bool,
    /// The digest of the VIPs, until a holder has been heard to have the same.
    unconfirmed_vips: Option<u16>,
    stoppers: Vec<oneshot::Sender<Handover>>,
    poller: Poller,
    inbox: Receiver<Mail>,
    chores_due: BootTime,
}

impl Runner {
    pub fn new(group: &Group, shared: &Shared, handover: Handover, links: Links, wiring: Wiring) -> io::Result<Self> {
        let (settings, Wiring { poller, inbox, transitions, store }) = (&group.election, wiring);
        let lead = settings.vips[0];
        let needs_echoes = settings.require == Some(Require::Quorum);
        let echoes = needs_echoes.then(|| Echoes::open(lead, &settings.peers)).transpose()?;
        echoes.iter().try_for_each(|echoes| poller.watch(echoes))?;
        let start = match handover.holder_state {
            _ if links.present().is_empty() => Start::Clean,
            Some(holder_state) => Start::Inherited(holder_state),
            None => Start::Leftover,
        };
        Ok(Self {
            election: Election::new(settings.clone(), start, udp::random(), boot_time()),
            actions: Vec::with_capacity(MAX_ACTIONS),
            vips: settings.vips.clone(),
            links,
            peers: Peers::new(shared.port.clone(), poller.clone(), lead, &shared.node_name, &settings.peers)
                .stating(agreement::digests(group)),
            echoes,
            local: None,
            store,
            journal: Journal::new(&settings.vips, transitions),
            runtime: runtime::Handle::current(),
            resetting: None,
            mover: None,
            stopped: None,
            unreleased: false,
            unconfirmed_vips: Some(agreement::digests(group).vips()),
            stoppers: Vec::new(),
            poller,
            inbox,
            chores_due: BootTime::default(),
        })
    }

    /// Runs until the election has stopped. `record` is called before any mail goes unanswered.
    pub fn run(mut self, record: impl FnOnce(Snapshot, Handover)) -> io::Result<()> {
        self.peers.open_port();
        let holder_state = loop {
            self.turn();
            match self.stopped {
                Some(holder_state) => break holder_state,
                None => self.poller.wait(self.election.deadline())?,
            }
        };
        self.finish_release();
        let snapshot = self.snapshot();
        let handover = Handover { holder_state, drained: snapshot.view.drained };
        record(snapshot, handover);
        drop((self.peers, self.inbox, self.journal));
        // The process may exit as soon as it has the reply.
        if let Some(resetting) = self.resetting {
            let _ = self.runtime.block_on(resetting);
        }
        self.stoppers.into_iter().for_each(|reply| _ = reply.send(handover));
        Ok(())
    }

    pub(super) fn turn(&mut self) {
        let began = boot_time();
        self.deliver();
        if boot_time() - began > SLOW_DELIVERY {
            self.deliver();
        }
        let now = boot_time();
        if self.election.deadline() <= now {
            self.handle(Event::Timeout);
        }
        if self.chores_due <= now {
            self.chores_due = now + CHORES_EVERY;
            self.chores();
        }
    }

    pub(super) fn chores(&mut self) {
        self.peers.open_port();
        self.finish_release();
        self.links.repair();
        self.journal.foreign_copies(&self.links);
        let me = self.local.map(|local| local.me.address);
        self.journal.link_faults(self.election.view(boot_time()).link_faults, me, &self.peers);
        self.tell_store_of_addresses();
    }

    /// The links' state comes first, as it decides what the rest means.
    pub(super) fn deliver(&mut self) {
        self.drain(Self::next_change);
        for listener in 0..self.links.listener_count() {
            self.drain(|runner, budget| runner.links.next_frame(listener, budget));
        }
        self.drain(|runner, budget| {
            runner.peers.next(runner.local, budget).map(|(from, datagram)| Event::Datagram { from, datagram })
        });
        self.drain(|runner, budget| runner.echoes.as_ref()?.next(budget));
        self.drain(Self::next_mail);
    }

    fn drain(&mut self, next: impl Fn(&mut Self, &mut usize) -> Option<Event>) {
        let mut budget = BUDGET;
        while self.stopped.is_none()
            && let Some(event) = next(self, &mut budget)
        {
            match event {
                Event::Marked { from, .. } | Event::Datagram { from, .. } => {
                    self.links.heard_peer(from.address, Some(from.mac), boot_time())
                }
                Event::EchoReply { from, .. } => self.links.heard_peer(from, None, boot_time()),
                _ => {}
            }
            self.handle(event);
            if let Event::Datagram { from, datagram } = event
                && datagram.message.report.role == Role::Holder
            {
                self.compare_vips_with(from.address);
            }
        }
    }

    fn compare_vips_with(&mut self, holder: IpAddr) {
        let Some(mine) = self.unconfirmed_vips else { return };
        if self.peers.digests().any(|(peer, digests)| peer == holder && digests.vips() == mine) {
            self.unconfirmed_vips = None;
            self.handle(Event::HolderHasSameVips);
        }
    }

    fn next_change(&mut self, budget: &mut usize) -> Option<Event> {
        let event = self.links.next_change(budget)?;
        if let Event::Link(state) = event {
            let me = if let LinkState::Up { me, .. } = state { Some(me) } else { None };
            self.local = me.zip(self.links.lead_index()).map(|(me, link)| LocalEndpoint { me, link });
            self.journal.link(state, &self.links);
        }
        Some(event)
    }

    fn next_mail(&mut self, budget: &mut usize) -> Option<Event> {
        while *budget > 0 {
            *budget -= 1;
            let mail = self.inbox.try_recv().ok()?;
            if let Some(event) = self.read(mail) {
                return Some(event);
            }
        }
        // Unlike a socket, the inbox does not wake the poller for what is left.
        self.poller.ring();
        None
    }

    fn read(&mut self, mail: Mail) -> Option<Event> {
        match mail {
            Mail::Store(event) => return Some(Event::Store(event)),
            Mail::Check(checked) => {
                let (outcome, why) = checked.verdict_on(self.election.view(boot_time()).role);
                self.journal.checked(outcome, why);
                return Some(Event::Check(outcome));
            }
            Mail::Rewired => return Some(Event::Rewired),
            Mail::Drain(drained) if drained == self.election.view(boot_time()).drained => {}
            Mail::Drain(drained) => {
                info!("{}", if drained { "drained: other nodes come first" } else { "no longer drained" });
                return Some(Event::Drain(drained));
            }
            Mail::Snapshot(reply) => _ = reply.send(self.snapshot()),
            Mail::Move(_, reply) if self.mover.is_some() => _ = reply.send(Err(MoveError::Busy)),
            Mail::Move(to, reply) => {
                self.mover = Some(reply);
                return Some(Event::Move { to });
            }
            Mail::Stop { stop_reason, reply } => {
                self.stoppers.push(reply);
                return Some(Event::Stop(stop_reason.stop(self.store.as_ref())));
            }
        }
        None
    }

    pub(super) fn tell_store_of_addresses(&self) {
        let Some(store) = &self.store else { return };
        let peers: Vec<_> = self.election.view(boot_time()).peers.iter().map(|peer| peer.node.address).collect();
        store.set_addresses(&self.vips, &self.links.own_addresses(), &peers);
    }

    fn snapshot(&self) -> Snapshot {
        let (now, traffic) = (boot_time(), self.peers.traffic);
        Snapshot {
            now,
            view: self.election.view(now),
            link: self.links.lead_name().map(str::to_owned),
            peer_names: self.peers.names().map(|(address, name)| (address, name.to_owned())).collect(),
            peer_digests: self.peers.digests().collect(),
            peer_trouble: self.peers.troubles(now),
            port_trouble: self.peers.port_trouble().map(str::to_owned),
            check_reason: self.journal.check.as_ref().map(|(_, why)| why.clone()),
            store: self.store.as_ref().map(StoreHandle::state),
            last_move: self.journal.last_move,
            routing: None,
            counters: Counters {
                frames_sent: self.links.frames_sent(),
                datagrams_sent: traffic.sent,
                datagrams_received: traffic.received,
                datagrams_refused: traffic.refused,
                ..self.journal.counters
            },
        }
    }
}
