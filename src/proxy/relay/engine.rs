//! The relay's thread: one epoll loop over the listener and every connection.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use socket2::Socket;
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::budget::DescriptorBudget;
use super::buffer::{PIPE_BYTES, SharedBuffer};
use super::connection::{Connection, Context, Next, Token};
use super::flow::OWN_BYTES;
use super::picker::ServerPicker;
use super::port::Steering;
use super::{Command, Counters, Mode, Report, port};
use crate::proxy::{Health, View};

const WAKER: u64 = u64::MAX;
const LISTENER: u64 = u64::MAX - 1;

/// While the flows together keep more than this for slow receivers, each reads only [`OWN_BYTES`] at a time.
const SHARED_BYTES: usize = 16 << 20;
const EVENTS_PER_TURN: usize = 256;
const TICK: Duration = Duration::from_millis(100);
const WARN_EVERY: Duration = Duration::from_secs(60);
/// A stop waits until nothing has moved for a moment, as watches never end, and in no case for long.
const QUIET_BEFORE_STOP: Duration = Duration::from_millis(300);
const STOP_DEADLINE: Duration = Duration::from_secs(2);
/// The time for handshakes to end, between a stop and the closing of a port that is shared.
const HANDSHAKES: Duration = Duration::from_millis(50);

pub struct Engine {
    mode: Mode,
    /// The error says why the relay is not listening.
    listeners: Result<Vec<Socket>, String>,
    commands: mpsc::Receiver<Command>,
    waker: Arc<OwnedFd>,
    context: Context,
    slots: Vec<Option<Connection>>,
    free_slots: Vec<usize>,
    /// The slots whose connections have more bytes to copy.
    unfinished: BTreeSet<usize>,
    budget: DescriptorBudget,
    buffer: SharedBuffer,
    /// The sum of the connections' memory.
    kept_bytes: usize,
    next_tick: Option<Instant>,
    last_event: Instant,
    last_warning: Option<Instant>,
    /// When the stop began, and a sender whose receiver waits for this thread to end.
    stopping: Option<(Instant, oneshot::Sender<()>)>,
}

impl Engine {
    pub fn new(
        mode: Mode,
        max_connections: usize,
        view: View,
        commands: mpsc::Receiver<Command>,
        waker: Arc<OwnedFd>,
    ) -> io::Result<Self> {
        let (epoll, now) = (epoll::create(CreateFlags::CLOEXEC)?, Instant::now());
        epoll::add(&epoll, &waker, EventData::new_u64(WAKER), EventFlags::IN)?;
        Ok(Self {
            listeners: Err("it has not started yet".into()),
            commands,
            waker,
            context: Context {
                epoll,
                picker: ServerPicker::new(view, mode.prefers_local()),
                counters: Counters::default(),
                now,
            },
            slots: Vec::new(),
            free_slots: Vec::new(),
            unfinished: BTreeSet::new(),
            budget: DescriptorBudget::reserve(max_connections, &mode),
            buffer: SharedBuffer::new()?,
            kept_bytes: 0,
            next_tick: Some(now + TICK),
            last_event: now,
            last_warning: None,
            stopping: None,
            mode,
        })
    }

    pub fn adopt(&mut self, listeners: Vec<TcpListener>) -> io::Result<()> {
        let listeners = listeners.into_iter().map(|listener| self.register(port::adopt(listener)?));
        self.listeners = Ok(listeners.collect::<io::Result<_>>()?);
        Ok(())
    }

    fn register(&self, listener: Socket) -> io::Result<Socket> {
        epoll::add(&self.context.epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
        Ok(listener)
    }

    pub fn run(mut self) {
        let mut events = Vec::with_capacity(EVENTS_PER_TURN);
        while !self.has_stopped() {
            self.wait(&mut events);
            let (mut has_commands, mut has_clients) = (false, false);
            for &Event { flags, data, .. } in &events {
                match data.u64() {
                    WAKER => has_commands = true,
                    LISTENER => has_clients = true,
                    number => {
                        let token = Token::from_number(number);
                        self.last_event = self.context.now;
                        self.with_connection(token.slot, |it, buffer, context| {
                            it.handle(token, flags, buffer, context)
                        });
                    }
                }
            }
            for slot in std::mem::take(&mut self.unfinished) {
                self.with_connection(slot, Connection::pump);
            }
            if has_commands {
                self.read_commands();
            }
            // Only now may a slot be used again, as no event for its last connection is left. An accept that
            // finds nothing costs as much as one that succeeds, so a quiet relay makes just one.
            if has_clients {
                self.accept(events.len());
            }
            match self.next_tick {
                Some(due) if due <= self.context.now => self.tick(),
                Some(_) => {}
                None => self.next_tick = Some(self.context.now + TICK),
            }
        }
    }

    fn wait(&mut self, events: &mut Vec<Event>) {
        let pause = match self.unfinished.is_empty() {
            true => self.next_tick.map(|due| due.saturating_duration_since(self.context.now)),
            false => Some(Duration::ZERO),
        };
        // Whole milliseconds suit every kernel.
        let pause = pause.map(|pause| Duration::from_millis(pause.as_micros().div_ceil(1000) as u64));
        let pause = pause.and_then(|pause| Timespec::try_from(pause).ok());
        events.clear();
        match epoll::wait(&self.context.epoll, spare_capacity(events), pause.as_ref()) {
            Ok(_) | Err(Errno::INTR) => self.context.now = Instant::now(),
            Err(error) => panic!("{} cannot wait for its sockets: {error}", self.mode),
        }
    }

    /// Runs `act` on a connection, and applies the result. Returns whether the connection needs another tick.
    fn with_connection(
        &mut self,
        slot: usize,
        act: impl FnOnce(&mut Connection, &mut SharedBuffer, &mut Context) -> Next,
    ) -> bool {
        let Some(connection) = &mut self.slots[slot] else { return false };
        self.buffer.limit = if self.kept_bytes < SHARED_BYTES { PIPE_BYTES } else { OWN_BYTES };
        self.kept_bytes -= connection.memory();
        let next = act(connection, &mut self.buffer, &mut self.context);
        if next == Next::Close {
            self.slots[slot] = None;
            self.free_slots.push(slot);
            return false;
        }
        self.kept_bytes += connection.memory();
        if next == Next::Pump {
            self.unfinished.insert(slot);
        }
        next != Next::Wait
    }

    fn open_connections(&self) -> usize {
        self.slots.len() - self.free_slots.len()
    }

    fn accept(&mut self, at_most: usize) {
        for listener in 0..self.listeners.as_ref().map_or(0, Vec::len) {
            self.accept_from(listener, at_most);
        }
    }

    fn accept_from(&mut self, listener: usize, at_most: usize) {
        for _ in 0..at_most {
            let Ok(listeners) = &self.listeners else { return };
            match accept_with(&listeners[listener], SocketFlags::NONBLOCK | SocketFlags::CLOEXEC) {
                Ok(client) => self.admit(client.into()),
                Err(Errno::AGAIN) => return,
                Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                    // The client still waits, so the listener would wake this thread without end.
                    self.watch_listener(EventFlags::empty());
                    return self.warn(format_args!("cannot accept connections: {error}"));
                }
                Err(_) => {}
            }
        }
    }

    fn admit(&mut self, client: Socket) {
        let (limit, flag) = (self.budget.connections(), self.mode.limit_flag());
        if self.open_connections() >= limit {
            port::reset_on_close(&client);
            self.context.counters.rejected += 1;
            return self.warn(format_args!("resets new connections, as {limit} are open. See {flag}."));
        }
        self.context.counters.accepted += 1;
        self.last_event = self.context.now;
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Connection::open(client, slot, &mut self.context);
        if self.slots[slot].is_none() {
            self.free_slots.push(slot);
        }
    }

    fn warn(&mut self, message: std::fmt::Arguments) {
        if self.last_warning.is_none_or(|last| self.context.now >= last + WARN_EVERY) {
            self.last_warning = Some(self.context.now);
            warn!("{} {message}", self.mode);
        }
    }

    /// Handles timeouts. It runs soon after any event, and repeats for as long as a timeout is pending.
    fn tick(&mut self) {
        if self.stopping.as_ref().is_some_and(|(since, _)| self.context.now >= *since + HANDSHAKES) {
            self.close_port();
        }
        let mut again = self.listeners.is_err() || self.stopping.is_some();
        self.listen();
        self.watch_listener(EventFlags::IN);
        for slot in 0..self.slots.len() {
            again |= self.with_connection(slot, |connection, _, context| connection.tick(context));
        }
        self.next_tick = again.then_some(self.context.now + TICK);
    }

    fn listen(&mut self) {
        let (Err(old), None, &Mode::LocalProxy(address)) = (&self.listeners, &self.stopping, &self.mode) else {
            return;
        };
        let listener = port::listen(address).and_then(|listener| self.register(listener));
        let listener = listener.map_err(|error| error.to_string());
        match &listener {
            Ok(_) => info!("the local proxy listens on {address}"),
            Err(why) if why != old => {
                warn!("the local proxy cannot listen on {address}, and keeps trying: {why}")
            }
            Err(_) => {}
        }
        self.listeners = listener.map(|listener| vec![listener]);
    }

    fn watch_listener(&self, events: EventFlags) {
        for listener in self.listeners.iter().flatten() {
            let _ = epoll::modify(&self.context.epoll, listener, EventData::new_u64(LISTENER), events);
        }
    }

    fn read_commands(&mut self) {
        let _ = rustix::io::read(&self.waker, &mut [0; 8]);
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Servers(servers) => {
                    self.context.picker.set(&self.mode.usable(&servers));
                    self.leave_lost_servers();
                    // A client that came before there was a list would be turned away.
                    if !servers.is_empty() {
                        self.listen();
                    }
                }
                Command::Limit(limit) => self.budget.resize(limit, &self.mode),
                Command::Report(reply) => drop(reply.send(self.report())),
                Command::Stop(alive) => self.begin_to_stop(alive),
            }
        }
    }

    /// Closing a listener resets the clients that are on their way to it. So the local proxy first sends new ones to
    /// the instance that replaces it, if there is one, and closes at a later tick.
    fn begin_to_stop(&mut self, alive: oneshot::Sender<()>) {
        self.stopping.get_or_insert((self.context.now, alive));
        match (&self.mode, self.listeners.as_deref()) {
            (Mode::LocalProxy(_), Ok([listener])) if port::steer(listener, Steering::ToNewer).is_ok() => {}
            _ => self.close_port(),
        }
    }

    fn close_port(&mut self) {
        self.accept(EVENTS_PER_TURN);
        self.listeners = Err("it is stopping".into());
    }

    fn leave_lost_servers(&mut self) {
        for server in self.context.picker.to_leave() {
            let cut_before = self.context.counters.cut;
            for slot in 0..self.slots.len() {
                self.with_connection(slot, |connection, _, context| match server.is_at(connection.address) {
                    true if connection.can_retry() => connection.try_next_server(context),
                    true if server.health == Health::Dead => {
                        context.counters.cut += 1;
                        connection.reset()
                    }
                    _ => Next::Wait,
                });
            }
            if let count @ 1.. = self.context.counters.cut - cut_before {
                info!("reset {count} connections to the API server {}, which {}", server.address, server.why);
            }
        }
    }

    fn report(&self) -> Report {
        let mut connections = BTreeMap::new();
        for connection in self.slots.iter().flatten() {
            *connections.entry(connection.address).or_default() += 1;
        }
        let error = self.listeners.as_ref().err().cloned();
        Report { error, max_connections: self.budget.connections(), connections, counters: self.context.counters }
    }

    fn has_stopped(&self) -> bool {
        let (Some((since, _)), Err(_)) = (&self.stopping, &self.listeners) else { return false };
        // A new connection that waits for a slow server's first answer is not idle.
        let awaits_server = || self.slots.iter().flatten().any(Connection::can_retry);
        let is_quiet = self.context.now >= self.last_event + QUIET_BEFORE_STOP && !awaits_server();
        self.open_connections() == 0 || is_quiet || self.context.now >= *since + STOP_DEADLINE
    }
}
