//! Datagrams between nodes, and their authentication. A process has one [`Port`], and each group its [`Peers`].

mod echo;
mod endpoint;
mod keys;
mod overhear;
mod port;
mod rejection;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use ring::rand::{self, SystemRandom};
use socket2::Socket;

pub use self::echo::Echoes;
use self::endpoint::{Endpoint, Origin, Outcome};
pub use self::keys::{Key, Keyring};
pub use self::overhear::{Signature, overhear};
use self::port::{BYTES_PER_DATAGRAM, Queue};
pub use self::port::{Port, Readers};
pub use self::rejection::Rejection;
use self::rejection::Rejections;
use crate::base::BootTime;
use crate::election::{self, Datagram, Node, assign};
use crate::net::poller::Waker;
use crate::net::socket::{set_receive_buffer, set_send_buffer};
use crate::net::sys;
use crate::wire::clients;
use crate::wire::datagram::{Body, Digests, Envelope, OtherMacs, ROOM};

/// The kernel doubles it, and then has room for about 300 packets.
const RECEIVE_BUFFER: usize = 128 * 1024;
/// Packets for a dead peer wait for its MAC, at up to 208 KiB a peer, and must not crowd out those for live ones.
const SEND_BUFFER: usize = 4 << 20;

/// The TTL or hop limit of a packet that has crossed no router.
const ON_LINK: u8 = 255;

/// What one kind of election says in its datagrams, and to how many.
pub trait Protocol: Body {
    const MAX_PEERS: usize;
    /// The room that its datagrams need in the port's socket.
    const RECEIVE_BUFFER: usize;
}

impl Protocol for Datagram {
    const MAX_PEERS: usize = election::MAX_PEERS;
    const RECEIVE_BUFFER: usize = RECEIVE_BUFFER;
}

impl Protocol for assign::Datagram {
    const MAX_PEERS: usize = assign::MAX_MEMBERS;
    /// Two reports from each member.
    const RECEIVE_BUFFER: usize = 1 << 20;
}

impl Protocol for clients::Datagram {
    const MAX_PEERS: usize = election::MAX_PEERS;
    /// A peer sends one update at a time.
    const RECEIVE_BUFFER: usize = RECEIVE_BUFFER;
}

/// Makes the socket send with [`ON_LINK`], and report what each packet arrives with.
fn use_hop_limit(socket: &socket2::Socket, ipv6: bool) -> std::io::Result<()> {
    if ipv6 { socket.set_unicast_hops_v6(ON_LINK.into()) } else { socket.set_ttl_v4(ON_LINK.into()) }?;
    crate::net::sys::report_hop_limit(socket, ipv6)
}

fn size_buffers(socket: &Socket) -> io::Result<()> {
    set_send_buffer(socket, SEND_BUFFER)?;
    socket.set_recv_buffer_size(RECEIVE_BUFFER)
}

/// Never shrinks it, as the socket is shared.
fn grow_receive_buffer(socket: &Socket, size: usize) -> io::Result<()> {
    if socket.recv_buffer_size()? >= 2 * size {
        return Ok(());
    }
    set_receive_buffer(socket, size)
}

pub fn random() -> u64 {
    u64::from_ne_bytes(rand::generate(&SystemRandom::new()).expect("Linux always has random numbers").expose())
}

/// This node, and the index of the lead VIP's link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LocalEndpoint {
    pub me: Node,
    pub link: u32,
}

impl LocalEndpoint {
    /// A link-local address means nothing without its link.
    pub fn reach(self, peer: IpAddr, port: u16) -> SocketAddr {
        match peer {
            IpAddr::V6(peer) if peer.is_unicast_link_local() => SocketAddrV6::new(peer, port, 0, self.link).into(),
            _ => SocketAddr::new(peer, port),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
    pub refused: u64,
}

/// One group's use of the port. While the port is busy it sends and receives nothing.
pub struct Peers<B = Datagram> {
    port: Arc<Port>,
    socket: Option<Arc<Socket>>,
    queue: Arc<Queue>,
    waker: Waker,
    /// How many datagrams have been taken since [`Self::next`] last returned `None`.
    taken: usize,
    endpoint: Endpoint<B>,
    rejections: Rejections,
    /// A sender that is no longer refused. It is logged on the next call, to keep the log off the hot path.
    recovered: Option<IpAddr>,
    port_error: Option<String>,
    pub traffic: Traffic,
}

impl<B: Protocol> Peers<B> {
    /// `group` is the lead VIP, and `listed` is `--peers`.
    pub fn new(port: Arc<Port>, waker: Waker, group: IpAddr, name: &str, listed: &[IpAddr]) -> Self {
        let endpoint = Endpoint::new(group, name, listed);
        let queue = port.join(group, waker.clone(), B::RECEIVE_BUFFER);
        let (rejections, traffic) = Default::default();
        Self {
            port,
            socket: None,
            queue,
            waker,
            taken: 0,
            endpoint,
            rejections,
            recovered: None,
            port_error: None,
            traffic,
        }
    }

    /// Tells the peers of this node's settings, in every datagram.
    pub fn with_digests(mut self, digests: Digests) -> Self {
        self.endpoint.digests = digests;
        self
    }

    pub fn own_digests(&self) -> Digests {
        self.endpoint.digests
    }

    pub fn set_digests(&mut self, digests: Digests) {
        self.endpoint.digests = digests;
    }

    /// Tells the peers of these MACs too, in every datagram.
    pub fn set_other_macs(&mut self, macs: OtherMacs) {
        self.endpoint.other_macs = macs;
    }

    pub fn other_macs_of(&self, peer: IpAddr) -> OtherMacs {
        self.endpoint.other_macs_of(peer)
    }

    /// Leaves the group's datagrams for the node's other addresses to the elections on its other links.
    pub fn receive_only_at(&self, address: IpAddr) {
        self.port.set_address(&self.queue, address);
    }

    pub fn group(&self) -> IpAddr {
        self.endpoint.group
    }

    pub fn port(&self) -> &Arc<Port> {
        &self.port
    }

    /// Opens the port in this family, unless it is open. Call it now and then.
    pub fn open_port(&mut self, ipv6: bool, readers: &mut Readers) {
        if self.socket.is_some() {
            return;
        }
        let number = self.port.number;
        match self.port.socket(ipv6).and_then(|socket| readers.add(&self.port, &socket).map(|()| socket)) {
            Ok(socket) => {
                self.socket = Some(socket);
                if self.port_error.take().is_some() {
                    tracing::info!("opened UDP port {number}");
                }
            }
            Err(error) if self.port_error.is_none() => {
                let reason = format!("cannot open UDP port {number}: {error}");
                tracing::warn!(
                    "{reason}. Until it opens, failover is slower. Free it, or set --peer-port on every node"
                );
                self.port_error = Some(reason);
            }
            Err(_) => {}
        }
    }

    /// Uses the port if an election has opened it, and leaves the reading to that election's thread.
    pub fn share_port(&mut self, ipv6: bool) {
        self.socket = self.port.open_socket(ipv6);
    }

    /// Reads a shared port on this thread.
    pub fn read_port(&self) {
        self.socket.iter().for_each(|socket| self.port.read(socket));
    }

    pub fn send(&mut self, local: LocalEndpoint, to: IpAddr, datagram: B, confirm: bool, now: BootTime) {
        self.send_to(local, SocketAddr::new(to, self.port.number), datagram, confirm, now);
    }

    pub fn send_to(&mut self, local: LocalEndpoint, to: SocketAddr, datagram: B, confirm: bool, now: BootTime) {
        let bytes = self.endpoint.seal(&self.port.keys.get(), local.me, to.ip(), datagram, now);
        self.transmit(local, to, &bytes, confirm);
    }

    /// A datagram that cannot be sent is as good as lost, which the election expects.
    fn transmit(&mut self, local: LocalEndpoint, to: SocketAddr, bytes: &[u8], confirm: bool) {
        let Some(socket) = &self.socket else { return };
        let sent = sys::send_from(socket, bytes, local.me.address, local.reach(to.ip(), to.port()), confirm);
        self.traffic.sent += u64::from(sent.is_ok());
    }

    /// The next datagram that passes authentication, with its sender and the port that it came from.
    /// With no `local` endpoint the node is out of the election, and all are dropped.
    pub fn next(&mut self, local: Option<LocalEndpoint>) -> Option<(Node, u16, B)> {
        self.next_introducing(local, |_| {})
    }

    /// The same, and calls `introduce` with a sender before it is sent a part of the first exchange.
    pub fn next_introducing(
        &mut self,
        local: Option<LocalEndpoint>,
        introduce: impl Fn(Node),
    ) -> Option<(Node, u16, B)> {
        if let Some(sender) = self.recovered.take() {
            tracing::info!("accepting datagrams from {sender} again");
        }
        let mut buffer = [0; ROOM + 1];
        while self.taken < B::RECEIVE_BUFFER / BYTES_PER_DATAGRAM {
            let Some(received) = self.queue.pop(&mut buffer) else {
                self.taken = 0;
                return None;
            };
            self.taken += 1;
            if let Some((from, datagram)) =
                local.and_then(|local| self.authenticate(local, received, &buffer[..received.len], &introduce))
            {
                return Some((from, received.from.port(), datagram));
            }
        }
        // Another thread can fill the queue as fast as this one empties it, so the rest wait for the next turn.
        self.taken = 0;
        self.waker.wake();
        None
    }

    fn authenticate(
        &mut self,
        local: LocalEndpoint,
        received: sys::Received,
        bytes: &[u8],
        introduce: impl Fn(Node),
    ) -> Option<(Node, B)> {
        let (origin, now) = (Origin { address: received.from.ip(), hop_limit: received.hop_limit }, sys::boot_time());
        match self.endpoint.open(&self.port.keys.get(), local.me, origin, bytes, now) {
            Outcome::Accepted(from, datagram) => {
                self.traffic.received += 1;
                self.recovered = self.rejections.clear(origin.address, now).then_some(origin.address);
                return Some((from, datagram));
            }
            Outcome::Reply(reply) => {
                Envelope::<B>::decode(bytes).into_iter().for_each(|envelope| introduce(envelope.from));
                self.transmit(local, received.from, &reply, false);
            }
            Outcome::Settled => {}
            Outcome::Dropped => self.traffic.refused += 1,
            Outcome::Refused(reason) => {
                self.traffic.refused += 1;
                if self.rejections.record(origin.address, reason, now)
                    && let Some(notice) = self.endpoint.notice_of(reason, local.me, origin, bytes)
                {
                    self.transmit(local, received.from, &notice, false);
                }
            }
        }
        None
    }

    pub fn names(&self) -> impl Iterator<Item = (IpAddr, &str)> {
        self.endpoint.names()
    }

    pub fn digests(&self) -> impl Iterator<Item = (IpAddr, Digests)> {
        self.endpoint.digests_of_peers()
    }

    pub fn rejections(&self, now: BootTime) -> Vec<(IpAddr, Rejection)> {
        self.rejections.current(now)
    }

    /// The port's number, while it cannot be opened.
    pub fn awaited_port(&self) -> Option<u16> {
        self.port_error.is_some().then_some(self.port.number)
    }

    pub fn port_error(&self) -> Option<&str> {
        self.port_error.as_deref()
    }
}

impl<B> Drop for Peers<B> {
    fn drop(&mut self) {
        self.port.leave(&self.queue);
    }
}
