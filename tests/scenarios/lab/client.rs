//! What a user of the VIP sees: datagrams that are answered or lost, and new TCP connections.
//!
//! Every host serves on all its addresses, whatever its daemon is doing. A client's one thread plays the servers
//! too: the kernel carries a datagram across the lab within the call that sends it, so one wake-up covers a round trip.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::wait::Ticker;
use super::{Host, Lab, World, millis, secs, wait_for, wait_until};

/// The UDP ports that clients use first, and the same for TCP. A lab's Services list them, so that their filter passes them.
pub const CLIENT_UDP_PORTS: Range<u16> = 29_984..30_000;
pub const CLIENT_TCP_PORTS: Range<u16> = 29_998..30_000;

/// Sends numbered datagrams to a VIP until it is dropped.
pub struct Client {
    state: Arc<Mutex<State>>,
    _ticker: Ticker,
}

struct State {
    world: Weak<World>,
    label: String,
    socket: UdpSocket,
    target: SocketAddr,
    servers: Vec<(Host, UdpSocket)>,
    requests: Vec<Request>,
    /// The index in `servers` of the one that answered last.
    server: Option<u8>,
}

struct Request {
    sent: Instant,
    answer: Option<Answer>,
}

#[derive(Clone, Copy)]
struct Answer {
    at: Instant,
    server: u8,
    /// It came before the next request was sent.
    prompt: bool,
}

/// The longest time from a datagram that got no prompt answer to the next answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outage {
    pub length: Duration,
    /// No answer has come yet, so the length is only a lower bound.
    pub ongoing: bool,
}

/// Both ends of an established TCP connection.
pub struct Connection {
    pub server: Host,
    pub client_end: TcpStream,
    pub server_end: TcpStream,
}

impl Host {
    /// Starts sending datagrams from this host to `vip`, 100 a second.
    pub fn watching(&self, vip: IpAddr) -> Client {
        self.watching_every(vip, millis(10))
    }

    pub fn watching_every(&self, vip: IpAddr, period: Duration) -> Client {
        let (port, servers) = self.bind_on_every_host(vip, CLIENT_UDP_PORTS, UdpSocket::bind);
        servers.iter().for_each(|(_, socket)| socket.set_nonblocking(true).unwrap());
        let state = Arc::new(Mutex::new(State {
            world: Arc::downgrade(&self.world()),
            label: self.to_string(),
            socket: udp_socket(self, any_address(vip, 0)),
            target: SocketAddr::new(vip, port),
            servers,
            requests: Vec::new(),
            server: None,
        }));
        let shared = state.clone();
        Client { state, _ticker: Ticker::start(period, move || shared.lock().unwrap().tick()) }
    }

    /// Stops this host from checking a MAC that it has learnt, so that only an announcement can correct it.
    pub(super) fn trust_neighbours_for_ever(&self) {
        for family in ["ipv4", "ipv6"] {
            self.sysctl(&format!("net/{family}/neigh/eth0/delay_first_probe_time"), "3600");
        }
    }

    /// Opens a new TCP connection from this host to `vip`, or gives up after three seconds.
    ///
    /// Behind a router with ECMP, it can also be reset. A repeated SYN gives the socket a new hash, which a veth passes on
    /// to the router, so the handshake can begin on one node and end on another.
    pub fn connect(&self, vip: IpAddr) -> Option<Connection> {
        let (port, listeners) = self.bind_on_every_host(vip, CLIENT_TCP_PORTS, TcpListener::bind);
        listeners.iter().for_each(|(_, listener)| listener.set_nonblocking(true).unwrap());
        let client_end = self.enter(|| TcpStream::connect_timeout(&SocketAddr::new(vip, port), secs(3))).ok()?;
        let (server, server_end) = wait_for("a host accepts the connection, or resets it", || {
            if let Some(error) = client_end.take_error().unwrap() {
                self.note(format!("a new connection to {vip} failed: {error}"));
                return Some(None);
            }
            listeners.iter().find_map(|(host, listener)| Some((host.clone(), listener.accept().ok()?.0))).map(Some)
        })?;
        Some(Connection { server, client_end, server_end })
    }

    /// Uses the first of these ports that is free on all of them, or else an unused one.
    fn bind_on_every_host<S: Send>(
        &self,
        family: IpAddr,
        preferred: Range<u16>,
        bind: fn(SocketAddr) -> std::io::Result<S>,
    ) -> (u16, Vec<(Host, S)>) {
        let bind_all = |port| {
            let bind_on = |host: Host| host.enter(|| bind(any_address(family, port))).ok().map(|socket| (host, socket));
            Some((port, self.world().hosts().into_iter().map(bind_on).collect::<Option<_>>()?))
        };
        preferred.chain([unused_port()]).find_map(bind_all).expect("no port is free on every host")
    }
}

impl Lab {
    /// The client's datagrams and new connections to every VIP reach this node.
    #[track_caller]
    pub fn assert_clients_reach(&self, node: &Host) {
        for &vip in self.vips() {
            self.client.watching(vip).wait_until_served_by(node);
            assert_eq!(self.client.connect(vip).map(|connection| connection.server).as_ref(), Some(node));
        }
    }
}

impl Client {
    /// The host that answered the latest answered datagram among those sent since then.
    pub fn server_since(&self, since: Instant) -> Option<Host> {
        self.servers_since(since).pop()
    }

    /// The hosts that have answered since then, with one entry for each change.
    pub fn servers_since(&self, since: Instant) -> Vec<Host> {
        self.servers_between(since, Instant::now())
    }

    /// The same for the datagrams sent in this time.
    pub fn servers_between(&self, since: Instant, until: Instant) -> Vec<Host> {
        let state = self.state.lock().unwrap();
        let requests = state.since(since).iter().filter(|request| request.sent < until);
        let mut servers: Vec<_> = requests.filter_map(|request| Some(request.answer?.server)).collect();
        servers.dedup();
        servers.into_iter().map(|server| state.servers[usize::from(server)].0.clone()).collect()
    }

    #[track_caller]
    pub fn wait_until_served_by(&self, node: &Host) {
        let now = Instant::now();
        wait_until(&format!("{node} serves the client"), || self.server_since(now).as_ref() == Some(node));
    }

    /// The longest outage among the datagrams sent since then. Its length is zero if all were answered promptly.
    pub fn outage_since(&self, since: Instant) -> Outage {
        let state = self.state.lock().unwrap();
        let (mut longest, mut next_answer) = (Outage { length: Duration::ZERO, ongoing: false }, None::<Instant>);
        for request in state.since(since).iter().rev() {
            next_answer = request.answer.map(|answer| answer.at).into_iter().chain(next_answer).min();
            let length = next_answer.unwrap_or_else(Instant::now) - request.sent;
            if !request.answer.is_some_and(|answer| answer.prompt) && length > longest.length {
                longest = Outage { length, ongoing: next_answer.is_none() };
            }
        }
        longest
    }

    /// Every datagram sent since then has been answered, sooner or later.
    #[track_caller]
    pub fn assert_lost_nothing_since(&self, since: Instant) {
        let until = Instant::now();
        wait_until("the client is served", || self.server_since(until).is_some());
        let lost = self.lost_between(since, until);
        assert_eq!(lost, 0, "the client lost {lost} datagrams");
    }

    /// How many of the datagrams sent in this time have had no answer.
    pub fn lost_between(&self, since: Instant, until: Instant) -> usize {
        let state = self.state.lock().unwrap();
        state.since(since).iter().filter(|request| request.sent < until && request.answer.is_none()).count()
    }
}

impl State {
    fn since(&self, since: Instant) -> &[Request] {
        &self.requests[self.requests.partition_point(|request| request.sent < since)..]
    }

    fn tick(&mut self) {
        let Some(world) = self.world.upgrade() else { return };
        let newcomers = world.hosts.lock().unwrap()[self.servers.len()..].to_vec();
        for host in newcomers {
            let socket = udp_socket(&host, any_address(self.target.ip(), self.target.port()));
            self.servers.push((host, socket));
        }
        if self.requests.last().is_some_and(|request| request.answer.is_none()) {
            self.serve_and_collect(&world);
        }
        let number = self.requests.len() as u32;
        self.requests.push(Request { sent: Instant::now(), answer: None });
        self.socket.send_to(&number.to_be_bytes(), self.target).ok();
        self.serve_and_collect(&world);
    }

    /// Answers each datagram with its number and the server's. Returns whether there was any.
    fn echo(&self, server: u8) -> bool {
        let (socket, mut datagram, mut any) = (&self.servers[usize::from(server)].1, [server; 5], false);
        while let Ok((_, client)) = socket.recv_from(&mut datagram[..4]) {
            socket.send_to(&datagram, client).ok();
            any = true;
        }
        any
    }

    fn serve_and_collect(&mut self, world: &World) {
        // The last server nearly always has the datagram, which spares asking the others.
        if !self.server.is_some_and(|server| self.echo(server)) {
            for server in 0..self.servers.len() as u8 {
                self.echo(server);
            }
        }
        let mut datagram = [0; 5];
        while self.socket.recv(&mut datagram).is_ok() {
            let [number @ .., server] = datagram;
            let number = u32::from_be_bytes(number) as usize;
            let prompt = number + 1 == self.requests.len();
            self.requests[number].answer.get_or_insert(Answer { at: Instant::now(), server, prompt });
            if self.server.replace(server) != Some(server) {
                let name = &self.servers[usize::from(server)].0;
                world.timeline.note(&self.label, format!("{} is served by {name}", self.target.ip()));
            }
        }
    }
}

fn udp_socket(host: &Host, address: SocketAddr) -> UdpSocket {
    let socket = host.enter(|| UdpSocket::bind(address)).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

fn any_address(family: IpAddr, port: u16) -> SocketAddr {
    if family.is_ipv4() { (Ipv4Addr::UNSPECIFIED, port).into() } else { (Ipv6Addr::UNSPECIFIED, port).into() }
}

/// Below the kernel's ephemeral ports, and above those of the programs that labs run.
fn unused_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    20_000 + TAKEN.fetch_add(1, Ordering::Relaxed) % (CLIENT_UDP_PORTS.start - 20_000)
}
