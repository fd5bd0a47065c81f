//! A TCP connection to a VIP or to a Service's address.

use std::net::{IpAddr, SocketAddr};

use super::Mac;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Connection {
    /// The end whose address vipd moves.
    pub server: SocketAddr,
    pub client: SocketAddr,
    /// Known for a client on the link. It saves the next holder from asking by ARP (P9).
    pub client_mac: Option<Mac>,
}

impl Connection {
    pub fn new(server: SocketAddr, client: SocketAddr) -> Self {
        Self { server, client, client_mac: None }
    }

    /// Whether the client is one host, which another node could reach from the server's address.
    pub fn has_remote_client(&self) -> bool {
        let client = self.client.ip();
        let is_broadcast = matches!(client, IpAddr::V4(v4) if v4.is_broadcast());
        let is_special = client.is_unspecified() || client.is_loopback() || client.is_multicast() || is_broadcast;
        !is_special && client.is_ipv4() == self.server.is_ipv4() && client != self.server.ip()
    }
}
