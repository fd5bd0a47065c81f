//! A client's connection, and the connection to the server that it is relayed to.
//!
//! Until a server has sent a byte, the client has sent only a TLS ClientHello, which has no effect. So until then the
//! relay can switch to another server and send the ClientHello again, without the client noticing.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use socket2::Socket;

use super::Counters;
use super::buffer::SharedBuffer;
use super::flow::{Broken, Flow, Side};
use super::picker::ServerPicker;
use super::port::{KEEPALIVE, delay_acks, reset_on_close, tcp_socket};

/// The timeout for each server in the first round. If none accepts the connection, a second round waits longer.
const DIAL_DEADLINE: Duration = Duration::from_millis(500);
const SECOND_DIAL_DEADLINE: Duration = Duration::from_secs(4);
/// Kubernetes' clients have given up on the handshake by then.
const RETRY_FOR: Duration = Duration::from_secs(10);
/// How long a connection that one side has ended may carry nothing.
const HALF_CLOSED_FOR: Duration = Duration::from_secs(30);

/// What the connections share.
pub struct Context {
    pub epoll: OwnedFd,
    pub picker: ServerPicker,
    pub counters: Counters,
    pub now: Instant,
}

/// Identifies a socket in epoll's events.
#[derive(Clone, Copy)]
pub struct Token {
    pub slot: usize,
    pub is_server: bool,
}

impl Token {
    pub fn from_number(number: u64) -> Self {
        Self { slot: (number >> 1) as usize, is_server: number & 1 == 1 }
    }

    fn watch(self, epoll: &OwnedFd, socket: &Socket) -> io::Result<()> {
        let number = (self.slot as u64) << 1 | u64::from(self.is_server);
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        Ok(epoll::add(epoll, socket, EventData::new_u64(number), events)?)
    }
}

/// What the engine must do next with a connection.
#[derive(PartialEq, Eq)]
pub enum Next {
    Wait,
    /// It must be looked at again soon, whether or not anything arrives.
    Tick,
    /// It has more bytes to copy.
    Pump,
    Close,
}

pub struct Connection {
    slot: usize,
    client: Side,
    server: Side,
    pub address: SocketAddr,
    up: Flow,
    down: Flow,
    /// `None` once the connection is bound to its server.
    attempts: Option<Box<Attempts>>,
    last_event: Instant,
    has_keepalive: bool,
}

struct Attempts {
    began: Instant,
    /// When the present dial is given up. `None` once it is known to have succeeded.
    deadline: Option<Instant>,
    tried: Vec<SocketAddr>,
    any_timed_out: bool,
    is_second_round: bool,
}

impl Attempts {
    /// Begins to connect to the best server that is left.
    fn dial(&mut self, slot: usize, context: &mut Context) -> Option<(Side, SocketAddr)> {
        while context.now < self.began + RETRY_FOR {
            let Some(address) = context.picker.pick(&self.tried, context.now) else {
                if self.is_second_round || !self.any_timed_out {
                    break;
                }
                self.is_second_round = true;
                self.tried.clear();
                continue;
            };
            match connect(address, Token { slot, is_server: true }, &context.epoll) {
                Ok(socket) => {
                    let timeout = if self.is_second_round { SECOND_DIAL_DEADLINE } else { DIAL_DEADLINE };
                    self.deadline = Some(context.now + timeout);
                    return Some((Side::new(socket), address));
                }
                Err(_) => self.tried.push(address),
            }
        }
        context.counters.failed += 1;
        None
    }
}

fn connect(address: SocketAddr, token: Token, epoll: &OwnedFd) -> io::Result<Socket> {
    let socket = tcp_socket(address)?;
    delay_acks(&socket);
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => token.watch(epoll, &socket).map(|()| socket),
    }
}

impl Connection {
    /// Resets the client if there is no server to dial.
    pub fn open(client: Socket, slot: usize, context: &mut Context) -> Option<Self> {
        let mut attempts = Attempts {
            began: context.now,
            deadline: None,
            tried: Vec::new(),
            any_timed_out: false,
            is_second_round: false,
        };
        let watched = Token { slot, is_server: false }.watch(&context.epoll, &client);
        let Some((server, address)) = watched.ok().and_then(|()| attempts.dial(slot, context)) else {
            reset_on_close(&client);
            return None;
        };
        Some(Self {
            slot,
            client: Side::new(client),
            server,
            address,
            up: Flow::recording(),
            down: Flow::default(),
            attempts: Some(Box::new(attempts)),
            last_event: context.now,
            has_keepalive: false,
        })
    }

    pub fn memory(&self) -> usize {
        self.up.memory() + self.down.memory()
    }

    pub fn can_retry(&self) -> bool {
        self.attempts.is_some()
    }

    pub fn handle(
        &mut self,
        token: Token,
        events: EventFlags,
        buffer: &mut SharedBuffer,
        context: &mut Context,
    ) -> Next {
        if token.is_server { &mut self.server } else { &mut self.client }.set_ready(events);
        match self.pump(buffer, context) {
            // A flow that waits for the server would never come across the client's error.
            Next::Wait if !token.is_server && events.contains(EventFlags::ERR) => self.reset(),
            next => next,
        }
    }

    pub fn pump(&mut self, buffer: &mut SharedBuffer, context: &mut Context) -> Next {
        self.last_event = context.now;
        let Counters { bytes_to_clients, bytes_to_servers, .. } = &mut context.counters;
        let down = self.down.pump(&mut self.server, &mut self.client, buffer, bytes_to_clients);
        if self.attempts.is_some() && self.down.has_begun() {
            self.attempts = None;
            self.up.stop_recording();
        }
        let more_down = match down {
            Ok(_) if self.down.is_over() && self.can_retry() && !self.up.is_over() => {
                return self.try_next_server(context);
            }
            Ok(more) => more,
            Err(Broken::Sender) => return self.try_next_server(context),
            Err(Broken::Receiver) => return self.reset(),
        };
        let more_up = match self.up.pump(&mut self.client, &mut self.server, buffer, bytes_to_servers) {
            Ok(more) => more,
            Err(Broken::Sender) => return self.reset(),
            Err(Broken::Receiver) => return self.try_next_server(context),
        };
        if !self.up.can_rewind() {
            self.attempts = None;
        }
        // A client that closes without sending anything only wanted to see the port open.
        if self.up.is_over() && (self.down.is_over() || !(self.up.has_begun() || self.down.has_begun())) {
            return Next::Close;
        }
        self.up.forward_eof(&self.server);
        self.down.forward_eof(&self.client);
        if more_down || more_up { Next::Pump } else { Next::Wait }
    }

    /// Gives up on the server. The client notices only if no other can take its place.
    pub fn try_next_server(&mut self, context: &mut Context) -> Next {
        let Some(attempts) = &mut self.attempts else { return self.reset() };
        // The server is right to close a connection that has been silent for so long, so it is not blamed.
        if context.now >= attempts.began + RETRY_FOR && !self.up.has_begun() {
            return self.reset();
        }
        context.picker.suspect(self.address, context.now);
        attempts.tried.push(self.address);
        let Some(next) = attempts.dial(self.slot, context) else { return self.reset() };
        context.counters.retries += 1;
        reset_on_close(&self.server.socket);
        (self.server, self.address) = next;
        self.down = Flow::default();
        self.up.rewind();
        Next::Pump
    }

    pub fn reset(&self) -> Next {
        reset_on_close(&self.client.socket);
        reset_on_close(&self.server.socket);
        Next::Close
    }

    /// Handles the dial's timeout and the half-close timeout.
    pub fn tick(&mut self, context: &mut Context) -> Next {
        if let Some(attempts) = &mut self.attempts
            && let Some(deadline) = attempts.deadline
        {
            if context.now < deadline {
                return Next::Tick;
            }
            if self.server.socket.peer_addr().is_err() {
                attempts.any_timed_out = true;
                return self.try_next_server(context);
            }
            attempts.deadline = None;
        }
        // Keepalive takes four system calls to set, so it is put off until now. A short connection never needs it.
        if !std::mem::replace(&mut self.has_keepalive, true) {
            let _ = self.server.socket.set_tcp_keepalive(&KEEPALIVE);
        }
        match self.up.is_over() || self.down.is_over() {
            true if context.now < self.last_event + HALF_CLOSED_FOR => Next::Tick,
            // The kernel may still hold the end of the response for a slow reader, and a reset would discard it.
            true if self.down.is_over() => Next::Close,
            true => self.reset(),
            false => Next::Wait,
        }
    }
}
