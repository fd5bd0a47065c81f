//! The thread of one peer: it feeds the session and BFD from their sockets, and carries out their actions.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, mem};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use tracing::{debug, info, warn};

use super::bfd::{self, Bfd};
use super::fault::Fault;
use super::session::{self, Action, Ending, Event, Routes, Session, State, Withheld};
use super::sockets::bfd::Channel;
use super::sockets::neighbour::Search;
use super::sockets::tcp::{self, Connection};
use crate::base::BootTime;
use crate::config::{Bgp, BgpPeer};
use crate::net::sys::boot_time as now;

const READ_SIZE: usize = 16 << 10;
/// The longest that a stop waits for the router to close its end of the connection.
const CLOSE_WITHIN: Duration = Duration::from_secs(1);
/// How often the node's addresses are read again while a route has no next hop.
const SEEK_NEXT_HOP_EVERY: Duration = Duration::from_secs(5);

/// One peer at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerView {
    pub name: String,
    pub port: u16,
    pub session: session::View,
    /// `None` without BFD.
    pub bfd: Option<bfd::State>,
    /// Why BFD cannot run.
    pub bfd_trouble: Option<String>,
}

/// Where the speaker leaves its orders, and the peer its view.
pub struct Desk {
    bell: OwnedFd,
    papers: Mutex<Papers>,
}

#[derive(Default)]
struct Papers {
    orders: Orders,
    view: Option<PeerView>,
}

#[derive(Default)]
struct Orders {
    routes: Option<Arc<Routes>>,
    /// No route of the last run is still to come.
    complete: bool,
    stop: Option<Ending>,
}

impl Desk {
    pub fn new() -> io::Result<Self> {
        Ok(Self { bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?, papers: Mutex::default() })
    }

    pub fn set_routes(&self, routes: Arc<Routes>, complete: bool) {
        let orders = &mut self.papers().orders;
        (orders.routes, orders.complete) = (Some(routes), complete);
        self.ring();
    }

    pub fn stop(&self, ending: Ending) {
        self.papers().orders.stop.get_or_insert(ending);
        self.ring();
    }

    pub fn view(&self) -> Option<PeerView> {
        self.papers().view.clone()
    }

    fn ring(&self) {
        rustix::io::write(&self.bell, &1u64.to_ne_bytes()).ok();
    }

    fn take_orders(&self) -> Orders {
        rustix::io::read(&self.bell, &mut [0; 8]).ok();
        mem::take(&mut self.papers().orders)
    }

    fn papers(&self) -> MutexGuard<'_, Papers> {
        self.papers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

enum Wire {
    Closed,
    Searching(Search),
    Dialling(Connection),
    Open(Connection),
    /// This end has said all that it will, and the router has yet to close its own.
    Closing(Connection),
}

pub struct Peer {
    speaker: Arc<Bgp>,
    settings: BgpPeer,
    desk: Arc<Desk>,
    session: Session,
    wire: Wire,
    /// `None` until the first are given. Nothing is dialled before then.
    routes: Option<Arc<Routes>>,
    /// It starts with the first connection, which settles the addresses, and outlasts the session.
    bfd: Option<(Bfd, Channel)>,
    bfd_trouble: Option<String>,
    /// `None` unless a route has no next hop.
    seek_next_hop_at: Option<BootTime>,
    shown: PeerView,
}

impl Peer {
    pub fn new(speaker: Arc<Bgp>, settings: BgpPeer, desk: Arc<Desk>) -> Self {
        let session = Session::new(speaker.clone(), settings.clone(), seed(), now());
        let shown = PeerView {
            name: settings.to_string(),
            port: settings.port,
            session: session.view(),
            bfd: settings.bfd.map(|_| bfd::State::Down),
            bfd_trouble: None,
        };
        desk.papers().view = Some(shown.clone());
        Self {
            speaker,
            settings,
            desk,
            session,
            wire: Wire::Closed,
            routes: None,
            bfd: None,
            bfd_trouble: None,
            seek_next_hop_at: None,
            shown,
        }
    }

    /// Returns when told to stop. Each turn reads before it looks at the clock, so a stall is not taken for silence.
    pub fn run(mut self) {
        let mut buffer = vec![0; READ_SIZE];
        loop {
            let Orders { routes, complete, stop } = self.desk.take_orders();
            if let Some(routes) = routes {
                self.routes = Some(routes.clone());
                self.tell(Event::Routes(routes));
            }
            if complete {
                self.tell(Event::Complete);
            }
            if let Some(ending) = stop {
                return self.stop(ending, &mut buffer);
            }
            if let Err(fault) = self.use_wire(&mut buffer) {
                self.tell(Event::Failed(fault));
            }
            self.run_bfd();
            if self.routes.is_some() {
                self.tell(Event::Timeout);
            }
            self.seek_next_hop();
            self.show();
            let session = self.session.deadline().filter(|_| self.routes.is_some());
            self.sleep(session.into_iter().chain(self.seek_next_hop_at).min());
        }
    }

    /// The node may get its address of the other family after the session has opened, as it often does at boot.
    fn seek_next_hop(&mut self) {
        if self.seek_next_hop_at.take_if(|at| *at <= now()).is_some()
            && let Wire::Open(connection) = &self.wire
            && let Ok(Some(address)) = connection.connected()
        {
            self.tell(Event::Readdressed(tcp::local(address, self.settings.link.as_deref())));
        }
        let session::View { routes, withheld, .. } = self.session.view();
        let mut lacking = withheld.into_iter().filter(|it| matches!(it, Withheld::NoNextHop(_)));
        let is_needed = lacking.any(|it| routes.keys().any(|vip| it.concerns(*vip)));
        self.seek_next_hop_at = is_needed.then(|| self.seek_next_hop_at.unwrap_or(now() + SEEK_NEXT_HOP_EVERY));
    }

    /// Ends the session first, and BFD once the router has closed the connection. BIRD 2.0 takes BFD's AdminDown for
    /// a failure if the session is still up, and then refuses the node for a minute.
    fn stop(mut self, ending: Ending, buffer: &mut [u8]) {
        let mut actions = Vec::new();
        self.session.handle(now(), Event::Stop(ending), &mut actions);
        for action in actions.into_iter().filter(|action| *action != Action::Close) {
            self.carry_out(action).ok();
        }
        if let Wire::Open(connection) = mem::replace(&mut self.wire, Wire::Closed) {
            connection.shut_down();
            self.wire = Wire::Closing(connection);
        }
        let deadline = now() + CLOSE_WITHIN;
        while let Wire::Closing(connection) = &self.wire
            && self.bfd.as_ref().is_some_and(|(bfd, _)| bfd.state() == bfd::State::Up)
            && now() < deadline
            && connection.receive(buffer).is_ok()
        {
            self.desk.take_orders();
            self.run_bfd();
            self.sleep(Some(deadline));
        }
        // After a graceful restart's silent close, the router must know that BFD's silence is planned.
        self.tell_bfd(bfd::Event::Stop);
        self.carry_out(Action::Close).ok();
    }

    fn run_bfd(&mut self) {
        for packet in Vec::from_iter(self.bfd.iter().flat_map(|(_, channel)| channel.receive())) {
            self.tell_bfd(bfd::Event::Received(packet));
        }
        self.tell_bfd(bfd::Event::Timeout);
    }

    fn use_wire(&mut self, buffer: &mut [u8]) -> Result<(), Fault> {
        match &mut self.wire {
            Wire::Closed | Wire::Closing(_) => {}
            Wire::Searching(search) => {
                if let Some(router) = search.router() {
                    self.wire = self.dial(router).map_err(|error| tcp::fault(&error))?;
                }
            }
            Wire::Dialling(connection) => {
                if let Some(address) = connection.connected().map_err(|error| tcp::fault(&error))? {
                    self.on_connected(address);
                }
            }
            Wire::Open(connection) => {
                let bytes = connection.receive(buffer)?;
                let sent = connection.send(&[]);
                self.tell(Event::Received(bytes));
                sent?;
            }
        }
        Ok(())
    }

    fn dial(&self, router: IpAddr) -> io::Result<Wire> {
        Connection::dial(&self.settings, router, self.speaker.hold_time).map(Wire::Dialling)
    }

    fn on_connected(&mut self, address: IpAddr) {
        let Wire::Dialling(connection) = mem::replace(&mut self.wire, Wire::Closed) else { return };
        let ends = (address, connection.router.ip());
        self.wire = Wire::Open(connection);
        let local = tcp::local(address, self.settings.link.as_deref());
        self.tell(Event::Connected(local));

        let Some(times) = self.settings.bfd else { return };
        // A session that is not up loses nothing by new sockets, and the old ones may be on a link that was replaced.
        self.bfd.take_if(|(bfd, channel)| channel.ends != ends || bfd.state() == bfd::State::Down);
        if self.bfd.is_none() {
            let channel = Channel::open(&self.settings, ends);
            self.bfd_trouble = channel.as_ref().err().map(io::Error::to_string);
            self.bfd = channel.ok().map(|channel| (Bfd::new(times, seed(), now()), channel));
        }
    }

    fn tell(&mut self, event: Event<'_>) {
        let mut actions = Vec::new();
        self.session.handle(now(), event, &mut actions);
        let mut outcome = Ok(());
        for action in actions {
            outcome = outcome.and(self.carry_out(action));
        }
        if let Err(fault) = outcome {
            self.tell(Event::Failed(fault));
        }
    }

    fn carry_out(&mut self, action: Action) -> Result<(), Fault> {
        match (action, &mut self.wire) {
            (Action::Connect, _) => {
                let wire = match self.settings.address {
                    Some(router) => self.dial(router),
                    None => Search::start(self.settings.link.as_deref().unwrap_or_default()).map(Wire::Searching),
                };
                self.wire = wire.map_err(|error| tcp::fault(&error))?;
            }
            (Action::Send(bytes), Wire::Open(connection)) => connection.send(&bytes)?,
            (Action::Send(_), _) => {}
            (Action::Close, _) => {
                if let Wire::Open(connection) | Wire::Closing(connection) = mem::replace(&mut self.wire, Wire::Closed) {
                    connection.close(&mut [0; READ_SIZE]);
                }
            }
        }
        Ok(())
    }

    fn tell_bfd(&mut self, event: bfd::Event) {
        let Some((bfd, channel)) = &mut self.bfd else { return };
        let mut actions = Vec::new();
        bfd.handle(now(), event, &mut actions);
        let mut failed = false;
        for action in actions {
            match action {
                bfd::Action::Send(packet) => channel.send(&packet),
                bfd::Action::PathFailed => failed = true,
            }
        }
        if failed {
            self.tell(Event::Failed(Fault::BfdDown));
        }
    }

    /// Waits for input, for BFD's next deadline, or until this time.
    fn sleep(&self, until: Option<BootTime>) {
        let mut sockets = vec![PollFd::new(&self.desk.bell, PollFlags::IN)];
        sockets.extend(self.bfd.as_ref().map(|(_, channel)| PollFd::new(channel, PollFlags::IN)));
        sockets.extend(match &self.wire {
            Wire::Closed => None,
            Wire::Searching(search) => Some(PollFd::new(search, PollFlags::IN)),
            Wire::Dialling(connection) => Some(PollFd::new(connection, PollFlags::OUT)),
            Wire::Open(open) if open.has_unsent() => Some(PollFd::new(open, PollFlags::IN | PollFlags::OUT)),
            Wire::Open(open) | Wire::Closing(open) => Some(PollFd::new(open, PollFlags::IN)),
        });
        let deadline = until.into_iter().chain(self.bfd.as_ref().and_then(|(bfd, _)| bfd.deadline())).min();
        let timeout = deadline.and_then(|deadline| Timespec::try_from(deadline - now()).ok());
        poll(&mut sockets, timeout.as_ref()).ok();
    }

    /// Publishes the view, and logs what is new in it. A fault that only repeats is not logged again.
    fn show(&mut self) {
        let view = PeerView {
            session: self.session.view(),
            bfd: self.bfd.as_ref().map(|(bfd, _)| bfd.state()).or(self.settings.bfd.map(|_| bfd::State::Down)),
            bfd_trouble: self.bfd_trouble.clone(),
            ..self.shown.clone()
        };
        let old = mem::replace(&mut self.shown, view.clone());
        let (peer, was_up, is_up) =
            (&view.name, old.session.state == State::Established, view.session.state == State::Established);
        match &view.session.last_fault {
            _ if is_up && !was_up => info!(peer, "BGP session established"),
            Some(fault) if was_up && !is_up => warn!(peer, "BGP session lost: {fault}"),
            Some(fault) if view.session.last_fault != old.session.last_fault => warn!(peer, "no BGP session: {fault}"),
            _ if view.session.state != old.session.state => debug!(peer, state = view.session.state.name(), "BGP"),
            _ => {}
        }
        if !was_up || !Arc::ptr_eq(&view.session.routes, &old.session.routes) {
            for withheld in &view.session.withheld {
                let concerned = |routes: &Routes| routes.keys().copied().find(|vip| withheld.concerns(*vip));
                if let (None, Some(vip)) = (concerned(&old.session.routes), concerned(&view.session.routes)) {
                    warn!(peer, "{vip} is not announced: {withheld}");
                }
            }
        }
        match (&view.bfd_trouble, old.bfd == Some(bfd::State::Up), view.bfd == Some(bfd::State::Up)) {
            (Some(trouble), ..) if view.bfd_trouble != old.bfd_trouble => warn!(peer, "BFD cannot run: {trouble}"),
            (_, false, true) => info!(peer, "BFD is up"),
            (_, true, false) => warn!(peer, "BFD is down"),
            _ => {}
        }
        self.desk.papers().view = Some(view);
    }
}

fn seed() -> u64 {
    RandomState::new().hash_one(())
}
