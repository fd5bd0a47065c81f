//! Sends a tickle: an empty TCP segment with wrong sequence numbers, which the client answers with the right ones.
//!
//! The answer goes to the address's holder. Its kernel resets a connection that it does not have, and ignores the
//! answer for one that it has. So a tickle never ends a connection that still works.

use std::io;
use std::net::{IpAddr, SocketAddr};

use pnet::packet::tcp::{self, MutableTcpPacket, TcpFlags};
use socket2::{Domain, Protocol, Socket, Type};

use crate::base::{Connection, Family};
use crate::net::bpf::Filter;
use crate::net::netlink::Netlink;
use crate::net::socket::set_send_buffer;
use crate::net::{conntrack, neighbours, sys};

const HEADER_LEN: usize = 20;
/// Segments for an absent client wait for its MAC, and must not crowd out the others.
const SEND_BUFFER: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segment {
    /// Linux's conntrack passes this whatever its numbers, as a late copy of the handshake. The client answers with a
    /// challenge ACK (RFC 5961, section 4.2).
    SynAck,
    /// This passes a filter that has never seen the connection, such as the security group of the new holder's port.
    Ack,
}

/// Keep it only while there is something to send, as the kernel copies every TCP segment to a raw socket.
pub struct Tickler {
    v4: Option<Socket>,
    v6: Option<Socket>,
    netlink: Netlink,
    /// Present if the node tracks connections.
    conntrack: Option<Netlink>,
    last_client: Option<IpAddr>,
}

impl Tickler {
    pub fn open() -> io::Result<Self> {
        let conntrack = conntrack::is_in_use().then(Netlink::netfilter).transpose()?;
        Ok(Self { v4: None, v6: None, netlink: Netlink::route()?, conntrack, last_client: None })
    }

    pub fn send(&mut self, Connection { server, client, client_mac }: Connection, segment: Segment) -> io::Result<()> {
        // A client's connections come one after another.
        if let Some(mac) = client_mac.filter(|_| self.last_client.replace(client.ip()) != Some(client.ip())) {
            neighbours::add_if_missing(&self.netlink, client.ip(), mac);
        }
        if let Some(netlink) = self.conntrack.as_ref().filter(|_| segment == Segment::SynAck) {
            // Without the entry, the segments still pass most firewalls.
            let _ = conntrack::admit(netlink, server, client);
        }
        let family = Family::of(server.ip());
        let socket = match if family == Family::V4 { &mut self.v4 } else { &mut self.v6 } {
            Some(socket) => socket,
            closed => closed.insert(open_socket(family)?),
        };
        // A raw socket takes the port for a protocol number.
        let mut to = client;
        to.set_port(0);
        sys::send_from(
            socket,
            &encode(server, client, segment).ok_or(io::ErrorKind::InvalidInput)?,
            server.ip(),
            to,
            false,
        )
    }
}

/// It is transparent, so that a node can send from an address that it has released.
fn open_socket(family: Family) -> io::Result<Socket> {
    let domain = if family == Family::V4 { Domain::IPV4 } else { Domain::IPV6 };
    let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::TCP))?;
    Filter::default().attach(&socket)?;
    set_send_buffer(&socket, SEND_BUFFER)?;
    match family {
        Family::V4 => socket.set_ip_transparent_v4(true)?,
        Family::V6 => socket.set_ip_transparent_v6(true)?,
    }
    Ok(socket)
}

fn encode(from: SocketAddr, to: SocketAddr, segment: Segment) -> Option<[u8; HEADER_LEN]> {
    let mut bytes = [0; HEADER_LEN];
    let mut header = MutableTcpPacket::new(&mut bytes)?;
    header.set_source(from.port());
    header.set_destination(to.port());
    header.set_data_offset(HEADER_LEN as u8 / 4);
    header.set_flags(if segment == Segment::SynAck { TcpFlags::SYN | TcpFlags::ACK } else { TcpFlags::ACK });
    header.set_window(u16::MAX);
    header.set_checksum(match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            tcp::ipv4_checksum(&header.to_immutable(), &from.octets().into(), &to.octets().into())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            tcp::ipv6_checksum(&header.to_immutable(), &from.octets().into(), &to.octets().into())
        }
        _ => return None,
    });
    Some(bytes)
}
