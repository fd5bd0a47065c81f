//! The speaker's sockets. None of them ever blocks.

pub mod bfd;
pub mod mark;
pub mod neighbour;
pub mod tcp;

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, Protocol, Socket, Type};

/// Routers that check the TTL (RFC 5082, RFC 5881) want this one, and the others take any.
const TTL: u32 = 255;
/// The DSCP of network control traffic, CS6.
const TRAFFIC_CLASS: u32 = 0xc0;

fn open(to: SocketAddr, kind: Type, protocol: Protocol, link: Option<&str>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(to), kind.nonblocking(), Some(protocol))?;
    if to.is_ipv4() {
        socket.set_ttl_v4(TTL)?;
        socket.set_tos_v4(TRAFFIC_CLASS)?;
    } else {
        socket.set_unicast_hops_v6(TTL)?;
        socket.set_tclass_v6(TRAFFIC_CLASS)?;
    }
    if let Some(link) = link {
        socket
            .bind_device(Some(link.as_bytes()))
            .map_err(|error| explain(&format!("cannot use link {link}"), &error))?;
    }
    Ok(socket)
}

fn explain(step: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{step}: {error}"))
}
