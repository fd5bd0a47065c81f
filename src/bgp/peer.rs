//! The thread of one peer: it feeds the session and BFD from their sockets, and carries out their actions.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, mem};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use tracing::{debug, info, warn};

use super::bfd::{self, Bfd};
use super::error::SessionError;
use super::session::{self, Action, Ending, Event, Routes, Session, State, Withheld};
use super::sockets::bfd::BfdSockets;
use super::sockets::mark;
use super::sockets::neighbour::RouterDiscovery;
use super::sockets::tcp::{self, Connection};
use crate::base::{BootTime, lock};
use crate::config::{BgpPeer, BgpSession};
use crate::net::sys::boot_time as now;

const READ_SIZE: usize = 16 << 10;
/// The longest that a stop waits for the router to close its end of the connection.
const CLOSE_WITHIN: Duration = Duration::from_secs(1);
/// How often the node's addresses are read again while a route has no next hop.
const FIND_NEXT_HOP_EVERY: Duration = Duration::from_secs(5);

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
    /// What another vipd on this node is for, if that one was connected to the router when the session last failed.
    pub other_vipd: Option<String>,
}

impl PeerView {
    /// Whether the session last failed although the router was there to answer.
    pub fn was_refused(&self) -> bool {
        self.session.last_fault.as_ref().is_some_and(|fault| fault.is_mismatch() || *fault == SessionError::Rejected)
    }

    /// Why the session last failed.
    pub fn fault(&self) -> Option<String> {
        let fault = self.session.last_fault.as_ref()?;
        Some(match &self.other_vipd {
            None => fault.to_string(),
            Some(other) => format!(
                "{fault}. The vipd for {other} on this node is connected to that router, which takes one session from \
                 each address. Run both in one process, or give this one another --bgp-source"
            ),
        })
    }
}

/// What the speaker and a peer's thread share: commands for the thread, and the thread's latest view.
pub struct Mailbox {
    eventfd: OwnedFd,
    commands: Mutex<Commands>,
    view: Mutex<Option<PeerView>>,
}

#[derive(Default)]
struct Commands {
    routes: Option<Arc<Routes>>,
    /// No route of the last run is still to come.
    complete: bool,
    stop: Option<Ending>,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { eventfd, commands: Mutex::default(), view: Mutex::default() })
    }

    pub fn set_routes(&self, routes: Arc<Routes>, complete: bool) {
        let commands = &mut *lock(&self.commands);
        (commands.routes, commands.complete) = (Some(routes), complete);
        self.wake();
    }

    pub fn stop(&self, ending: Ending) {
        lock(&self.commands).stop.get_or_insert(ending);
        self.wake();
    }

    pub fn view(&self) -> Option<PeerView> {
        lock(&self.view).clone()
    }

    fn wake(&self) {
        rustix::io::write(&self.eventfd, &1u64.to_ne_bytes()).ok();
    }

    fn take_commands(&self) -> Commands {
        rustix::io::read(&self.eventfd, &mut [0; 8]).ok();
        mem::take(&mut *lock(&self.commands))
    }
}

enum Transport {
    Closed,
    Discovering(RouterDiscovery),
    Dialling(Connection),
    Open(Connection),
    /// This end is shut down for writing, and the router has yet to close its end.
    Closing(Connection),
}

pub struct Peer {
    settings: BgpPeer,
    hold_time: Duration,
    /// What this process is for, and the mark that shows that to other processes while there is a connection.
    serves: String,
    mark: Option<UnixListener>,
    other_vipd: Option<String>,
    mailbox: Arc<Mailbox>,
    session: Session,
    transport: Transport,
    /// `None` until the speaker has given the first routes. Nothing is dialled before then.
    routes: Option<Arc<Routes>>,
    /// BFD starts with the first connection, which decides its addresses, and outlasts the session.
    bfd: Option<(Bfd, BfdSockets)>,
    bfd_trouble: Option<String>,
    /// `None` unless a route has no next hop.
    find_next_hop_at: Option<BootTime>,
    published: PeerView,
}

impl Peer {
    pub fn new(of_session: BgpSession, serves: String, mailbox: Arc<Mailbox>) -> Self {
        let (settings, hold_time) = (of_session.peer.clone(), of_session.hold_time);
        let session = Session::new(of_session, fastrand::u64(..), now());
        let published = PeerView {
            name: settings.to_string(),
            port: settings.port,
            session: session.view(),
            bfd: settings.bfd.map(|_| bfd::State::Down),
            bfd_trouble: None,
            other_vipd: None,
        };
        *lock(&mailbox.view) = Some(published.clone());
        Self {
            settings,
            hold_time,
            serves,
            mark: None,
            other_vipd: None,
            mailbox,
            session,
            transport: Transport::Closed,
            routes: None,
            bfd: None,
            bfd_trouble: None,
            find_next_hop_at: None,
            published,
        }
    }

    /// Returns when told to stop. Each turn reads before it looks at the clock, so a stall is not taken for silence.
    pub fn run(mut self) {
        let mut buffer = vec![0; READ_SIZE];
        loop {
            let Commands { routes, complete, stop } = self.mailbox.take_commands();
            if let Some(routes) = routes {
                self.routes = Some(routes.clone());
                self.handle(Event::Routes(routes));
            }
            if complete {
                self.handle(Event::Complete);
            }
            if let Some(ending) = stop {
                return self.stop(ending, &mut buffer);
            }
            if let Err(error) = self.poll_transport(&mut buffer) {
                self.handle(Event::Failed(error));
            }
            self.run_bfd();
            if self.routes.is_some() {
                self.handle(Event::Timeout);
            }
            self.find_next_hop();
            self.publish();
            let session = self.session.deadline().filter(|_| self.routes.is_some());
            self.sleep(session.into_iter().chain(self.find_next_hop_at).min());
        }
    }

    /// The node may get its address of the other family after the session has opened, as it often does at boot.
    fn find_next_hop(&mut self) {
        if self.find_next_hop_at.take_if(|at| *at <= now()).is_some()
            && let Transport::Open(connection) = &self.transport
            && let Ok(Some(address)) = connection.connected()
        {
            self.handle(Event::Readdressed(tcp::local(address, self.settings.link.as_deref())));
        }
        let session::View { routes, withheld, .. } = self.session.view();
        let mut lacking = withheld.into_iter().filter(|it| matches!(it, Withheld::NoNextHop(_)));
        let is_needed = lacking.any(|it| routes.keys().any(|vip| it.concerns(*vip)));
        self.find_next_hop_at = is_needed.then(|| self.find_next_hop_at.unwrap_or(now() + FIND_NEXT_HOP_EVERY));
    }

    /// Ends the session first, and BFD once the router has closed the connection. BIRD 2.0 takes BFD's AdminDown for
    /// a failure if the session is still up, and then refuses the node for a minute.
    fn stop(mut self, ending: Ending, buffer: &mut [u8]) {
        let mut actions = Vec::new();
        self.session.handle(now(), Event::Stop(ending), &mut actions);
        for action in actions.into_iter().filter(|action| *action != Action::Close) {
            self.perform(action).ok();
        }
        if let Transport::Open(connection) = mem::replace(&mut self.transport, Transport::Closed) {
            connection.shut_down();
            self.transport = Transport::Closing(connection);
        }
        let deadline = now() + CLOSE_WITHIN;
        while let Transport::Closing(connection) = &self.transport
            && self.bfd.as_ref().is_some_and(|(bfd, _)| bfd.state() == bfd::State::Up)
            && now() < deadline
            && connection.receive(buffer).is_ok()
        {
            self.mailbox.take_commands();
            self.run_bfd();
            self.sleep(Some(deadline));
        }
        // After a graceful restart's silent close, the router must know that BFD's silence is planned.
        self.handle_bfd(bfd::Event::Stop);
        self.perform(Action::Close).ok();
    }

    fn run_bfd(&mut self) {
        for packet in Vec::from_iter(self.bfd.iter().flat_map(|(_, sockets)| sockets.receive())) {
            self.handle_bfd(bfd::Event::Received(packet));
        }
        self.handle_bfd(bfd::Event::Timeout);
    }

    fn poll_transport(&mut self, buffer: &mut [u8]) -> Result<(), SessionError> {
        match &mut self.transport {
            Transport::Closed | Transport::Closing(_) => {}
            Transport::Discovering(discovery) => {
                if let Some(router) = discovery.router() {
                    self.transport = self.dial(router).map_err(|error| tcp::session_error(&error))?;
                }
            }
            Transport::Dialling(connection) => {
                if let Some(address) = connection.connected().map_err(|error| tcp::session_error(&error))? {
                    self.on_connected(address);
                }
            }
            Transport::Open(connection) => {
                let bytes = connection.receive(buffer)?;
                let sent = connection.send(&[]);
                self.handle(Event::Received(bytes));
                sent?;
            }
        }
        Ok(())
    }

    fn dial(&self, router: IpAddr) -> io::Result<Transport> {
        Connection::dial(&self.settings, router, self.hold_time).map(Transport::Dialling)
    }

    fn on_connected(&mut self, address: IpAddr) {
        let Transport::Dialling(connection) = mem::replace(&mut self.transport, Transport::Closed) else { return };
        let ends = (address, connection.router.ip());
        self.transport = Transport::Open(connection);
        self.mark = mark::set(&self.published.name, &self.serves);
        let local = tcp::local(address, self.settings.link.as_deref());
        self.handle(Event::Connected(local));

        let Some(times) = self.settings.bfd else { return };
        // A session that is not up loses nothing by new sockets, and the old ones may be on a link that was replaced.
        self.bfd.take_if(|(bfd, sockets)| sockets.ends != ends || bfd.state() == bfd::State::Down);
        if self.bfd.is_none() {
            let sockets = BfdSockets::open(&self.settings, ends);
            self.bfd_trouble = sockets.as_ref().err().map(io::Error::to_string);
            self.bfd = sockets.ok().map(|sockets| (Bfd::new(times, fastrand::u64(..), now()), sockets));
        }
    }

    fn handle(&mut self, event: Event<'_>) {
        let mut actions = Vec::new();
        self.session.handle(now(), event, &mut actions);
        let mut outcome = Ok(());
        for action in actions {
            outcome = outcome.and(self.perform(action));
        }
        if let Err(error) = outcome {
            self.handle(Event::Failed(error));
        }
    }

    fn perform(&mut self, action: Action) -> Result<(), SessionError> {
        match (action, &mut self.transport) {
            (Action::Connect, _) => {
                let transport = match self.settings.address {
                    Some(router) => self.dial(router),
                    None => RouterDiscovery::start(self.settings.link.as_deref().unwrap_or_default())
                        .map(Transport::Discovering),
                };
                self.transport = transport.map_err(|error| tcp::session_error(&error))?;
            }
            (Action::Send(bytes), Transport::Open(connection)) => connection.send(&bytes)?,
            (Action::Send(_), _) => {}
            (Action::Close, _) => {
                self.mark = None;
                self.other_vipd = mark::find(&self.published.name);
                if let Transport::Open(connection) | Transport::Closing(connection) =
                    mem::replace(&mut self.transport, Transport::Closed)
                {
                    connection.close(&mut [0; READ_SIZE]);
                }
            }
        }
        Ok(())
    }

    fn handle_bfd(&mut self, event: bfd::Event) {
        let Some((bfd, sockets)) = &mut self.bfd else { return };
        let mut actions = Vec::new();
        bfd.handle(now(), event, &mut actions);
        let mut failed = false;
        for action in actions {
            match action {
                bfd::Action::Send(packet) => sockets.send(&packet),
                bfd::Action::PathFailed => failed = true,
            }
        }
        if failed {
            self.handle(Event::Failed(SessionError::BfdDown));
        }
    }

    /// Waits for input, for BFD's next deadline, or until this time.
    fn sleep(&self, until: Option<BootTime>) {
        let mut watched = vec![PollFd::new(&self.mailbox.eventfd, PollFlags::IN)];
        watched.extend(self.bfd.as_ref().map(|(_, sockets)| PollFd::new(sockets, PollFlags::IN)));
        watched.extend(match &self.transport {
            Transport::Closed => None,
            Transport::Discovering(discovery) => Some(PollFd::new(discovery, PollFlags::IN)),
            Transport::Dialling(connection) => Some(PollFd::new(connection, PollFlags::OUT)),
            Transport::Open(open) if open.has_unsent() => Some(PollFd::new(open, PollFlags::IN | PollFlags::OUT)),
            Transport::Open(open) | Transport::Closing(open) => Some(PollFd::new(open, PollFlags::IN)),
        });
        let deadline = until.into_iter().chain(self.bfd.as_ref().and_then(|(bfd, _)| bfd.deadline())).min();
        let timeout = deadline.and_then(|deadline| Timespec::try_from(deadline - now()).ok());
        poll(&mut watched, timeout.as_ref()).ok();
    }

    /// Publishes the view, and logs what is new in it. An error that only repeats is not logged again.
    fn publish(&mut self) {
        let view = PeerView {
            session: self.session.view(),
            bfd: self.bfd.as_ref().map(|(bfd, _)| bfd.state()).or(self.settings.bfd.map(|_| bfd::State::Down)),
            bfd_trouble: self.bfd_trouble.clone(),
            other_vipd: self.other_vipd.clone(),
            ..self.published.clone()
        };
        let old = mem::replace(&mut self.published, view.clone());
        let (peer, was_up, is_up) =
            (&view.name, old.session.state == State::Established, view.session.state == State::Established);
        match view.fault() {
            _ if is_up && !was_up => info!(peer, "BGP session established"),
            Some(error) if was_up && !is_up => warn!(peer, "BGP session lost: {error}"),
            Some(error) if view.fault() != old.fault() => warn!(peer, "no BGP session: {error}"),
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
        *lock(&self.mailbox.view) = Some(view);
    }
}
