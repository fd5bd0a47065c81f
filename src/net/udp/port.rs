//! The process's UDP port and keys, which its groups share.
//!
//! Every group's thread reads the port, so with one group no datagram crosses threads. A thread that reads another
//! group's datagram passes it on.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ring::hmac;
use socket2::{Domain, Socket, Type};

use crate::net::bpf::{Field, Filter};
use crate::net::poller::Poller;
use crate::net::sys::Received;
use crate::wire::datagram::{MAGIC, ROOM};

const UDP_HEADER_LEN: u32 = 8;

/// A datagram as it arrived. The spare byte shows up one that is too long.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub bytes: [u8; ROOM + 1],
    pub received: Received,
}

/// The first signs, and any is accepted.
pub type Keys = Arc<[hmac::Key]>;

pub struct Port {
    pub number: u16,
    keys: Arc<Mutex<Keys>>,
    /// For IPv4 and for IPv6. Each closes when the last group that uses it stops.
    sockets: Mutex<[Weak<Socket>; 2]>,
    members: Mutex<Vec<Member>>,
}

struct Member {
    group: IpAddr,
    session: u64,
    queue: SyncSender<Box<Arrival>>,
    poller: Poller,
}

/// No lock here is held across anything that can wait or panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Port {
    pub fn new(number: u16) -> Self {
        Self { number, keys: Arc::default(), sockets: Mutex::default(), members: Mutex::default() }
    }

    /// This port or, if another process has it, the next one, with the same keys. It serves only those who tell
    /// each other their ports, as the Services' nodes do.
    pub fn or_next(self: &Arc<Self>, ipv6: bool) -> Arc<Self> {
        match (self.socket(ipv6), self.number.checked_add(1)) {
            (Err(error), Some(next)) if error.kind() == io::ErrorKind::AddrInUse => {
                Arc::new(Self { keys: self.keys.clone(), ..Self::new(next) })
            }
            _ => self.clone(),
        }
    }

    pub fn set_keys<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) {
        let keys = keys.map(|key| hmac::Key::new(hmac::HMAC_SHA256, key)).collect();
        *lock(&self.keys) = keys;
    }

    pub(super) fn keys(&self) -> Keys {
        lock(&self.keys).clone()
    }

    pub(super) fn socket(&self, ipv6: bool) -> io::Result<Arc<Socket>> {
        let slot = &mut lock(&self.sockets)[usize::from(ipv6)];
        let socket = slot.upgrade().map_or_else(|| bind(ipv6, self.number).map(Arc::new), Ok)?;
        *slot = Arc::downgrade(&socket);
        Ok(socket)
    }

    /// Returns the queue on which other groups pass on this one's datagrams, of which `room` may wait.
    pub(super) fn join(&self, group: IpAddr, session: u64, poller: Poller, room: usize) -> Receiver<Box<Arrival>> {
        let (queue, passed_on) = mpsc::sync_channel(room);
        lock(&self.members).push(Member { group, session, queue, poller });
        passed_on
    }

    pub(super) fn leave(&self, session: u64) {
        lock(&self.members).retain(|member| member.session != session);
    }

    pub(super) fn pass_on(&self, group: IpAddr, arrival: Arrival) {
        if let Some(member) = lock(&self.members).iter().rfind(|member| member.group == group)
            && member.queue.try_send(Box::new(arrival)).is_ok()
        {
            member.poller.ring();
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
    super::prove_on_link(&socket, ipv6)?;
    Filter::default().accept_if(&[(Field::Word(UDP_HEADER_LEN), u32::from_be_bytes(MAGIC))]).attach(&socket)?;
    socket.bind(&address.into())?;
    Ok(socket)
}
