//! A DHCP client's frames, reduced to what DHCPv4 and DHCPv6 have in common.

#[cfg(test)]
mod tests;
mod v4;
mod v6;

use std::net::IpAddr;
use std::time::Duration;

use pnet::packet::ethernet::{EtherTypes, EthernetPacket};
use pnet::packet::udp::{MutableUdpPacket, UdpPacket};
use ring::digest::{SHA256, digest};

pub use self::v4::CLIENT_PORT as CLIENT_PORT_V4;
pub use self::v6::CLIENT_PORT as CLIENT_PORT_V6;
use crate::base::{Family, Mac};

const UDP_LEN: usize = 8;

/// What a server knows a client by. It says nothing of the node, so that every node can ask for the same lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub family: Family,
    /// DHCPv4's `chaddr`.
    pub mac: Mac,
    /// DHCPv4's client identifier, or DHCPv6's DUID.
    pub client_id: Vec<u8>,
    pub iaid: u32,
    /// The name to register in DNS. The server adds its own domain to a name with no dot.
    pub host_name: Option<String>,
}

impl Identity {
    /// The same seed must give the same identity in every release, or an upgrade would change the address.
    pub fn new(family: Family, seed: &str, host_name: Option<String>) -> Self {
        let mut mac = [0x02; 6];
        mac[1..].copy_from_slice(&digest(&SHA256, seed.as_bytes()).as_ref()[..5]);
        Self::with_mac(family, Mac(mac), host_name)
    }

    /// The client identifier or DUID, as servers write it.
    pub fn client_id_text(&self) -> String {
        Vec::from_iter(self.client_id.iter().map(|byte| format!("{byte:02x}"))).join(":")
    }

    /// The identity that an ordinary host with this MAC has.
    pub fn with_mac(family: Family, mac: Mac, host_name: Option<String>) -> Self {
        const ETHERNET: &[u8] = &[1];
        const DUID_OF_AN_ETHERNET_ADDRESS: &[u8] = &[0, 3, 0, 1];
        let kind = if family == Family::V4 { ETHERNET } else { DUID_OF_AN_ETHERNET_ADDRESS };
        let [_, _, iaid @ ..] = mac.0;
        Self { family, mac, client_id: [kind, &mac.0].concat(), iaid: u32::from_be_bytes(iaid), host_name }
    }

    /// kube-vip identifies itself by the host name alone.
    pub fn of_kube_vip(family: Family, host_name: &str, mac: Option<Mac>) -> Self {
        const DUID_OF_ENTERPRISE_1: &[u8] = &[0, 2, 0, 0, 0, 1];
        let kind = if family == Family::V4 { &[] } else { DUID_OF_ENTERPRISE_1 };
        let mac = mac.unwrap_or_else(|| Self::new(family, host_name, None).mac);
        let client_id = [kind, host_name.as_bytes()].concat();
        Self { client_id, ..Self::with_mac(family, mac, Some(host_name.to_owned())) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// DHCPv6 calls it Solicit.
    Discover,
    /// Asks one server for an address, whether or not it has a lease of it.
    Request,
    Renew,
    Rebind,
    Decline,
    Release,
}

/// What a client sends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub kind: Kind,
    /// DHCPv6 has room for 24 bits.
    pub transaction: u32,
    /// Since the first message of this transaction.
    pub elapsed: Duration,
    pub address: Option<IpAddr>,
    /// The server's identifier, which is empty in a [`Kind::Discover`].
    pub server: Vec<u8>,
}

/// Where a frame comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    V4 { mac: Mac, chaddr: Mac },
    V6 { mac: Mac, link_local: std::net::Ipv6Addr },
}

/// What a server sends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub transaction: u32,
    /// An older DHCPv4 server does not repeat it.
    pub client_id: Option<Vec<u8>>,
    pub server: Vec<u8>,
    /// It answers a [`Kind::Discover`].
    pub is_offer: bool,
    /// A refusal has none.
    pub grants: Vec<Grant>,
    /// The server, the relay and the routers that the answer names.
    pub hosts: Vec<IpAddr>,
}

/// An address, and for how long it may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub address: IpAddr,
    pub seconds: u32,
    /// T1, or 0 if that is left to the client.
    pub renew_after: u32,
}

pub fn encode(message: &Message, identity: &Identity, source: Source) -> Vec<u8> {
    match source {
        Source::V4 { mac, chaddr } => v4::encode(message, identity, mac, chaddr),
        Source::V6 { mac, link_local } => v6::encode(message, identity, mac, link_local),
    }
}

/// `None` for anything but a well-formed answer. Checksums are not verified, as a virtual link leaves them unfinished.
pub fn parse(frame: &[u8]) -> Option<Answer> {
    let packet = frame.get(EthernetPacket::minimum_packet_size()..)?;
    match EthernetPacket::new(frame)?.get_ethertype() {
        EtherTypes::Ipv4 => v4::parse(packet),
        EtherTypes::Ipv6 => v6::parse(packet),
        _ => None,
    }
}

fn datagram(from: u16, to: u16, payload: &[u8], checksum: impl Fn(&UdpPacket) -> u16) -> Vec<u8> {
    let mut bytes = [&[0; UDP_LEN], payload].concat();
    let mut udp = MutableUdpPacket::new(&mut bytes).expect("the buffer has room for the header");
    udp.set_source(from);
    udp.set_destination(to);
    udp.set_length((UDP_LEN + payload.len()) as u16);
    // A zero would mean that there is no checksum.
    let sum = checksum(&udp.to_immutable());
    udp.set_checksum(if sum == 0 { u16::MAX } else { sum });
    bytes
}

fn payload_for(port: u16, datagram: &[u8]) -> Option<&[u8]> {
    let udp = UdpPacket::new(datagram).filter(|udp| udp.get_destination() == port)?;
    datagram.get(UDP_LEN..udp.get_length().into())
}

/// A name as DNS writes it. One with no dot is left open, for the server to complete (RFC 4702, 2.3.1).
fn labels(name: &str) -> Vec<u8> {
    let labels = name.split_terminator('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    labels.chain(name.contains('.').then_some(0)).collect()
}
