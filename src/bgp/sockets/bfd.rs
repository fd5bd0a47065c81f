//! The sockets of one BFD session, single-hop (RFC 5881) or multihop (RFC 5883).

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Protocol, SockFilter, Socket, Type};

use super::{TTL, explain};
use crate::bgp::bfd::Packet;
use crate::config::BgpPeer;

const SINGLE_HOP_PORT: u16 = 3784;
const MULTIHOP_PORT: u16 = 4784;
const FIRST_SOURCE_PORT: u16 = 49152;
/// A flood gets this many reads, and then the timers have their turn.
const READS_AT_ONCE: usize = 64;

pub struct BfdSockets {
    /// This node's address and the router's.
    pub ends: (IpAddr, IpAddr),
    receiver: Socket,
    sender: Socket,
    port: u16,
}

impl BfdSockets {
    pub fn open(peer: &BgpPeer, ends @ (local, router): (IpAddr, IpAddr)) -> io::Result<Self> {
        let port = if peer.multihop { MULTIHOP_PORT } else { SINGLE_HOP_PORT };
        let open = || super::open((router, port).into(), Type::DGRAM, Protocol::UDP, peer.link.as_deref());

        // Sessions share the port. Each socket is connected to any port of its own router, so the kernel sorts the
        // packets.
        let receiver = open()?;
        receiver.set_reuse_address(true)?;
        if !peer.multihop {
            receiver.attach_filter(&only_from_the_link(local))?;
        }
        let bound = receiver.bind(&SocketAddr::new(local, port).into());
        bound.map_err(|error| explain(&format!("cannot listen on UDP port {port}"), &error))?;
        receiver.connect(&SocketAddr::new(router, 0).into())?;

        let sender = open()?;
        let mut attempts = (FIRST_SOURCE_PORT..=u16::MAX).map(|port| sender.bind(&SocketAddr::new(local, port).into()));
        let in_use =
            |attempt: &io::Result<()>| attempt.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
        attempts.find(|attempt| !in_use(attempt)).unwrap_or(Err(ErrorKind::AddrInUse.into()))?;
        Ok(Self { ends, receiver, sender, port })
    }

    /// A packet that cannot be sent counts as lost, which BFD tolerates.
    pub fn send(&self, packet: &Packet) {
        self.sender.send_to(&packet.encode(), &SocketAddr::new(self.ends.1, self.port).into()).ok();
    }

    /// The valid packets among those waiting.
    pub fn receive(&self) -> impl Iterator<Item = Packet> {
        let mut buffer = [0; 256];
        let read = move |_| (&self.receiver).read(&mut buffer).ok().map(|length| Packet::decode(&buffer[..length]));
        (0..READS_AT_ONCE).map_while(read).flatten()
    }
}

impl AsFd for BfdSockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }
}

/// Passes only packets whose TTL no router has lowered. The kernel's minimum-TTL options do not apply to UDP.
fn only_from_the_link(family: IpAddr) -> [SockFilter; 4] {
    let ttl_offset = if family.is_ipv4() { 8 } else { 7 };
    [
        SockFilter::new(
            (libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16,
            0,
            0,
            (libc::SKF_NET_OFF + ttl_offset) as u32,
        ),
        SockFilter::new((libc::BPF_JMP | libc::BPF_JEQ) as u16, 0, 1, TTL),
        SockFilter::new(libc::BPF_RET as u16, 0, 0, u32::MAX),
        SockFilter::new(libc::BPF_RET as u16, 0, 0, 0),
    ]
}
