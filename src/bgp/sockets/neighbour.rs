//! Finds the router at the other end of an unnumbered link, and lets it find this node.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use socket2::{Protocol, Type};

use super::{TTL, explain};

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);

const ECHO_REQUEST: [u8; 8] = [128, 0, 0, 0, b'v', b'i', b'p', b'd'];
const ROUTER_SOLICITATION: [u8; 8] = [133, 0, 0, 0, 0, 0, 0, 0];
/// FRR accepts an unnumbered peer only after hearing one. Its lifetime is zero, so nobody routes through this node.
const ROUTER_ADVERTISEMENT: [u8; 16] = [134, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// A raw ICMPv6 socket, held as a `UdpSocket` because that has `recv_from`.
pub struct RouterDiscovery(UdpSocket);

impl RouterDiscovery {
    /// A router answers the solicitation if it advertises itself, and the echo request even if it does not.
    pub fn start(link: &str) -> io::Result<Self> {
        let socket = super::open((ALL_ROUTERS, 0).into(), Type::RAW, Protocol::ICMPV6, Some(link))?;
        socket.set_multicast_hops_v6(TTL)?;
        socket.set_multicast_loop_v6(false)?;
        let questions: [(&[u8], _); 3] =
            [(&ROUTER_ADVERTISEMENT, ALL_NODES), (&ROUTER_SOLICITATION, ALL_ROUTERS), (&ECHO_REQUEST, ALL_ROUTERS)];
        for (message, group) in questions {
            let sent = socket.send_to(message, &SocketAddr::from((group, 0)).into());
            sent.map_err(|error| explain(&format!("{link} is down, or has no IPv6 link-local address yet"), &error))?;
        }
        Ok(Self(socket.into()))
    }

    /// Reads one waiting message, and returns its sender if that is a router.
    pub fn router(&self) -> Option<IpAddr> {
        let mut message = [0; 8];
        let Ok((8, SocketAddr::V6(sender))) = self.0.recv_from(&mut message) else { return None };
        let is_router = matches!(message, [134, 0, ..] | [129, 0, _, _, b'v', b'i', b'p', b'd']);
        (is_router && sender.ip().is_unicast_link_local()).then(|| (*sender.ip()).into())
    }
}

impl AsFd for RouterDiscovery {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
