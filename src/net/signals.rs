//! Packets on the loopback link that tell an nftables rule something about their destination address.
//!
//! A packet has taken effect when the call that sends it returns. A transaction would wait for kube-proxy's, and would
//! make that start over if there were one for every refresh. Only a process with `CAP_NET_RAW` can send such a packet.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Protocol, Socket, Type};

use super::nftables::{Field, Rule};

/// For a chain on the output hook that is to see signals before connection tracking and any firewall do.
pub const SIGNAL_PRIORITY: i32 = -500;

/// A signal's meaning is its IP protocol, one that no program uses.
pub fn matching(protocol: u8) -> Rule {
    Rule::new().on_loopback(Field::OutputLink).protocol(protocol.into())
}

pub struct SignalSockets {
    /// A node may lack a family, which matters only if it is to hold such an address.
    ipv4: io::Result<Socket>,
    ipv6: io::Result<Socket>,
}

impl SignalSockets {
    pub fn open() -> Self {
        let open = |domain| Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::from(libc::IPPROTO_RAW)));
        Self { ipv4: open(Domain::IPV4), ipv6: open(Domain::IPV6) }
    }

    /// It never waits.
    pub fn send(&self, protocol: u8, about: IpAddr) -> Result<(), String> {
        match about {
            IpAddr::V4(to) => send(&self.ipv4, &ipv4_header(protocol, to), Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(to) => send(&self.ipv6, &ipv6_header(protocol, to), Ipv6Addr::LOCALHOST.into()),
        }
    }
}

/// The kernel routes the packet to `loopback`, whatever its header says.
fn send(socket: &io::Result<Socket>, header: &[u8], loopback: IpAddr) -> Result<(), String> {
    let sent = socket.as_ref().map(|socket| socket.send_to(header, &SocketAddr::new(loopback, 0).into()));
    let error = match &sent {
        Ok(Ok(_)) => return Ok(()),
        // A rule drops the packet, which the kernel reports like this.
        Ok(Err(error)) if error.raw_os_error() == Some(libc::EPERM) => return Ok(()),
        Ok(Err(error)) => error,
        Err(error) => *error,
    };
    Err(format!("cannot send to {loopback}, which the loopback link must have: {error}"))
}

/// The kernel fills in the length and the checksum.
fn ipv4_header(signal: u8, destination: Ipv4Addr) -> [u8; 20] {
    let mut header = [0; 20];
    let [version_and_length, time_to_live, protocol] = [0, 8, 9];
    (header[version_and_length], header[time_to_live], header[protocol]) = (0x45, 1, signal);
    header[12..16].copy_from_slice(&Ipv4Addr::LOCALHOST.octets());
    header[16..].copy_from_slice(&destination.octets());
    header
}

fn ipv6_header(signal: u8, destination: Ipv6Addr) -> [u8; 40] {
    let mut header = [0; 40];
    let [version, next_header, hop_limit] = [0, 6, 7];
    (header[version], header[next_header], header[hop_limit]) = (0x60, signal, 1);
    header[8..24].copy_from_slice(&Ipv6Addr::LOCALHOST.octets());
    header[24..].copy_from_slice(&destination.octets());
    header
}
