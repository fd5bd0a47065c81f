//! One ICMP echo, for a host whose firewall drops connections to closed ports.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::time::timeout;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Echo {
    Answered,
    /// A router or a firewall sent an error in its place.
    Rejected,
    Lost,
}

/// Fails if this user may not ping.
pub async fn ping(address: IpAddr, patience: Duration) -> io::Result<Echo> {
    let (domain, protocol, request_type, reply_type) = match address {
        IpAddr::V4(_) => (Domain::IPV4, Protocol::ICMPV4, 8, 0),
        IpAddr::V6(_) => (Domain::IPV6, Protocol::ICMPV6, 128, 129),
    };
    let open = |kind: Type| Socket::new(domain, kind.nonblocking(), Some(protocol));
    let socket = UdpSocket::from_std(open(Type::DGRAM).or_else(|_| open(Type::RAW))?.into())?;
    socket.connect(SocketAddr::new(address, 0)).await?;

    let token = crate::net::udp::random().to_ne_bytes();
    let mut request = [[request_type, 0, 0, 0, 0, 0, 0, 1], token].concat();
    // The kernel replaces it where it makes its own.
    let checksum = pnet::util::checksum(&request, 1);
    request[2..4].copy_from_slice(&checksum.to_be_bytes());
    socket.send(&request).await?;

    let reply = async {
        let mut buffer = [0; 128];
        loop {
            let received = tokio::select! {
                received = socket.recv(&mut buffer) => received,
                _ = socket.ready(Interest::ERROR) => return Echo::Rejected,
            };
            let Ok(len) = received else { return Echo::Rejected };
            // A raw IPv4 socket gives the IP header too, so the message is found from its end.
            if buffer[..len].last_chunk::<16>().is_some_and(|icmp| icmp[0] == reply_type && icmp.ends_with(&token)) {
                return Echo::Answered;
            }
        }
    };
    Ok(timeout(patience, reply).await.unwrap_or(Echo::Lost))
}
