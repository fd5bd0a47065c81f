//! Notices that a connection to some addresses has opened or closed, so that nothing has to poll for it.
//!
//! A packet socket takes only the SYN, FIN and RST segments for those addresses. Its buffer holds two or three, and
//! the kernel drops the rest without waking anybody, so a flood costs no more than a single connection.

use std::io::{self, Read};
use std::net::IpAddr;

use pnet::packet::tcp::TcpFlags;
use socket2::{Domain, Protocol, Socket, Type};

use crate::base::Family;
use crate::net::bpf::{Field, Filter};
use crate::net::listener::last_word;
use crate::net::poller::Waker;

/// With more addresses than this, a connection to any address counts, as the kernel limits a filter's size.
const MAX_LISTED: usize = 128;
/// More than the smallest buffer holds.
const MAX_WAITING: usize = 16;
const TCP_FLAGS: u32 = 13;
const IPV6_HEADER_LEN: u32 = 40;

pub struct Activity {
    socket: Socket,
    pub family: Family,
}

impl Activity {
    /// It listens on all links. Bound to one, it would make the kernel copy every packet there.
    pub fn open(family: Family, waker: &Waker) -> io::Result<Self> {
        let ether_type = if family == Family::V4 { libc::ETH_P_IP } else { libc::ETH_P_IPV6 };
        let protocol = Protocol::from(i32::from((ether_type as u16).to_be()));
        let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(protocol))?;
        socket.set_recv_buffer_size(0)?;
        waker.watch_arrivals(&socket)?;
        Ok(Self { socket, family })
    }

    pub fn set_addresses(&self, addresses: &[IpAddr]) -> io::Result<()> {
        // The last four bytes of the destination are enough, as a false match costs only a scan.
        let (protocol, flags, destination) = match self.family {
            Family::V4 => (Field::Byte(9), Field::ByteAfterIpv4Header(TCP_FLAGS), Field::Word(16)),
            Family::V6 => (Field::Byte(6), Field::Byte(IPV6_HEADER_LEN + TCP_FLAGS), Field::Word(36)),
        };
        let mut filter = Filter::default();
        filter.drop_unless(protocol, libc::IPPROTO_TCP as u32);
        filter.drop_unless_any_bit(flags, (TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST).into());
        if addresses.len() > MAX_LISTED {
            return filter.accept_if(&[]).attach(&self.socket);
        }
        for address in addresses {
            filter.accept_if(&[(destination, last_word(*address))]);
        }
        filter.attach(&self.socket)
    }

    /// Makes room, so that the next such segment is reported.
    pub fn clear(&self) {
        (0..MAX_WAITING).map_while(|_| (&self.socket).read(&mut [0]).ok()).for_each(drop);
    }
}
