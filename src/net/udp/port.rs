//! The process's UDP port and keys, which its groups share.
//!
//! Every thread with an election reads the port, and queues each datagram for the group that it names.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use socket2::{Domain, Socket, Type};

use super::keys::Keyring;
use crate::base::lock;
use crate::net::bpf::{Field, Filter};
use crate::net::poller::{Token, Waker};
use crate::net::sys::{self, Received};
use crate::wire::datagram::{self, MAGIC, ROOM};

pub(super) const UDP_HEADER_LEN: u32 = 8;
const FURTHER_PORTS: u16 = 3;

/// What a small datagram takes of a socket's buffer, at the least.
pub(super) const BYTES_PER_DATAGRAM: usize = 256;
/// It holds 3 s of heartbeats for 256 groups, and costs nothing while it is empty.
const MAX_RECEIVE_BUFFER: usize = 4 << 20;

/// Room for a datagram. The spare byte shows up one that is too long.
pub type Buffer = [u8; ROOM + 1];

pub struct Port {
    pub number: u16,
    pub(super) keys: Keyring,
    /// For IPv4 and for IPv6. Each closes when the last group that uses it stops.
    sockets: Mutex<[Weak<Socket>; 2]>,
    members: Mutex<Vec<Member>>,
    is_left_to_others: AtomicBool,
}

struct Member {
    group: IpAddr,
    /// With it, members may have the same group, and each gets only the datagrams for its own address.
    address: Option<IpAddr>,
    waker: Waker,
    /// Its share of the socket's buffer, in bytes.
    buffer: usize,
    queue: Arc<Queue>,
}

/// The datagrams that wait for one group. It allocates only to grow, which it stops doing after the first bursts.
pub(super) struct Queue(Mutex<(VecDeque<Received>, VecDeque<u8>)>);

impl Queue {
    pub fn pop(&self, buffer: &mut Buffer) -> Option<Received> {
        let (headers, bytes) = &mut *lock(&self.0);
        let received = headers.pop_front()?;
        bytes.read_exact(&mut buffer[..received.len]).ok().map(|()| received)
    }

    fn push(&self, received: Received, datagram: &[u8], limit: usize) {
        let (headers, bytes) = &mut *lock(&self.0);
        if headers.len() < limit {
            headers.push_back(received);
            bytes.extend(datagram);
        }
    }
}

/// The ports' sockets that one thread reads.
pub struct Readers {
    waker: Waker,
    /// These do not keep a socket open, as a spare may be waiting for its port.
    sockets: Vec<(Weak<Port>, Weak<Socket>)>,
}

impl Readers {
    pub fn new(waker: Waker) -> Self {
        Self { waker, sockets: Vec::new() }
    }

    pub(super) fn add(&mut self, port: &Arc<Port>, socket: &Arc<Socket>) -> io::Result<()> {
        self.sockets.retain(|(_, known)| known.strong_count() > 0);
        if !self.sockets.iter().any(|(_, known)| known.as_ptr() == Arc::as_ptr(socket)) {
            self.waker.watch(socket)?;
            self.sockets.push((Arc::downgrade(port), Arc::downgrade(socket)));
        }
        super::grow_receive_buffer(socket, receive_buffer(&lock(&port.members)))
    }

    pub fn read(&self, ready: &[Token]) {
        for (port, socket) in self.sockets.iter().filter(|_| ready.contains(&self.waker.token())) {
            if let Some((port, socket)) = port.upgrade().zip(socket.upgrade()) {
                port.read(&socket);
            }
        }
    }
}

fn receive_buffer(members: &[Member]) -> usize {
    members.iter().map(|member| member.buffer).sum::<usize>().min(MAX_RECEIVE_BUFFER)
}

impl Port {
    pub fn new(number: u16, keys: Keyring) -> Self {
        let (sockets, members, is_left_to_others) = Default::default();
        Self { number, keys, sockets, members, is_left_to_others }
    }

    pub fn is_open(&self) -> bool {
        [false, true].into_iter().any(|ipv6| self.open_socket(ipv6).is_some())
    }

    /// From now on, [`Self::or_next`] passes over this port.
    pub fn leave_to_others(&self) {
        self.is_left_to_others.store(true, Ordering::Relaxed);
    }

    /// The ports that the Services try in turn, as several processes may share a node.
    fn candidates(&self) -> RangeInclusive<u16> {
        self.number..=self.number.saturating_add(FURTHER_PORTS)
    }

    /// Those that other nodes are likely to use: the first two, and any up to the highest that a node was heard from.
    pub fn up_to_highest(&self, heard: impl Iterator<Item = u16>) -> RangeInclusive<u16> {
        self.number
            ..=heard.filter(|port| self.candidates().contains(port)).fold(self.number.saturating_add(1), u16::max)
    }

    /// This port or, if another process has it, the next that is free, with the same keys. It serves only those who
    /// tell each other their ports, as the Services' nodes do.
    pub fn or_next(self: &Arc<Self>, ipv6: bool) -> Arc<Self> {
        let is_free = |port: &Arc<Self>| !port.socket(ipv6).is_err_and(|it| it.kind() == io::ErrorKind::AddrInUse);
        let further = self.candidates().skip(1).map(|number| Arc::new(Self::new(number, self.keys.clone())));
        let own = (!self.is_left_to_others.load(Ordering::Relaxed)).then(|| self.clone());
        own.into_iter().chain(further).find(is_free).unwrap_or_else(|| self.clone())
    }

    pub(super) fn socket(&self, ipv6: bool) -> io::Result<Arc<Socket>> {
        let slot = &mut lock(&self.sockets)[usize::from(ipv6)];
        let socket = slot.upgrade().map_or_else(|| bind(ipv6, self.number).map(Arc::new), Ok)?;
        *slot = Arc::downgrade(&socket);
        Ok(socket)
    }

    pub(super) fn open_socket(&self, ipv6: bool) -> Option<Arc<Socket>> {
        lock(&self.sockets)[usize::from(ipv6)].upgrade()
    }

    /// Returns the queue for this group's datagrams, of which `buffer` bytes may wait.
    pub(super) fn join(&self, group: IpAddr, waker: Waker, buffer: usize) -> Arc<Queue> {
        let queue = Arc::new(Queue(Mutex::new((VecDeque::with_capacity(8), VecDeque::with_capacity(ROOM)))));
        lock(&self.members).push(Member { group, address: None, waker, buffer, queue: queue.clone() });
        queue
    }

    pub(super) fn set_address(&self, queue: &Arc<Queue>, address: IpAddr) {
        let mut members = lock(&self.members);
        members.iter_mut().filter(|it| Arc::ptr_eq(&it.queue, queue)).for_each(|it| it.address = Some(address));
    }

    pub(super) fn leave(&self, queue: &Arc<Queue>) {
        lock(&self.members).retain(|member| !Arc::ptr_eq(&member.queue, queue));
    }

    /// Reads a little more than the socket can hold: all that had arrived, but not a flood without end.
    pub(super) fn read(&self, socket: &Socket) {
        let (limit, mut buffer) = (receive_buffer(&lock(&self.members)) / BYTES_PER_DATAGRAM, [0; ROOM + 1]);
        for _ in 0..=limit {
            let Ok(received) = sys::receive(socket, &mut buffer) else { return };
            let bytes = &buffer[..received.len];
            let (group, receiver) = (datagram::group(bytes), datagram::receiver(bytes));
            let is_for = |it: &&Member| Some(it.group) == group && (it.address.is_none() || it.address == receiver);
            if let Some(member) = lock(&self.members).iter().rfind(is_for) {
                member.queue.push(received, bytes, member.buffer / BYTES_PER_DATAGRAM);
                member.waker.wake();
            }
        }
    }
}

fn bind(ipv6: bool, port: u16) -> io::Result<Socket> {
    let any: IpAddr = if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let address = SocketAddr::new(any, port);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    if ipv6 {
        socket.set_only_v6(true)?;
    }
    super::size_buffers(&socket)?;
    super::use_hop_limit(&socket, ipv6)?;
    Filter::default().accept_if(&[(Field::Word(UDP_HEADER_LEN), u32::from_be_bytes(MAGIC))]).attach(&socket)?;
    socket.bind(&address.into())?;
    Ok(socket)
}
