//! Lists the connections that netfilter tracks, adds to them, and deletes them.
//!
//! The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::net::SocketAddr;
use std::{fs, io};

use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use rustix::io::Errno;

use crate::net::attributes::Attributes;
use crate::net::netlink::{Batch, Netlink, attribute, ip_address};
use crate::net::nftables::octets;

const CT_NEW: u16 = 1 << 8;
const CT_GET: u16 = 1 << 8 | 1;
const CT_DELETE: u16 = 1 << 8 | 2;
/// An `nfgenmsg` for all families.
const HEADER: [u8; 4] = [0; 4];

const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const TIMEOUT: u16 = 7;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
/// The attributes that hold one end's IPv4 address, IPv6 address and port.
const SOURCE: [u16; 3] = [1, 3, 2];
const DESTINATION: [u16; 3] = [2, 4, 3];
/// `CTA_PROTOINFO`, `CTA_PROTOINFO_TCP` and `CTA_PROTOINFO_TCP_STATE`.
const PATH_TO_STATE: [u16; 3] = [4, 1, 1];
/// Beside the state, the flags of each direction.
const TCP_FLAGS: [u16; 2] = [4, 5];
/// The flag that turns off the check of sequence numbers.
const BE_LIBERAL: u8 = 1 << 3;

/// The status bit of a connection whose handshake has ended, so that the client's address is not forged.
const ASSURED: u32 = 1 << 2;
const SEEN_REPLY: u32 = 1 << 1;
const CONFIRMED: u32 = 1 << 3;
pub const DESTINATION_NAT: u32 = 1 << 5;
/// Packets do not prolong the entry.
const FIXED_TIMEOUT: u32 = 1 << 10;
const SYN_RECEIVED: u8 = 2;
/// `ESTABLISHED`, `FIN_WAIT` and `CLOSE_WAIT`.
const OPEN_STATES: [u8; 3] = [3, 4, 5];
/// Long enough for a distant client's answer.
const ADMITTED_FOR_SECONDS: u32 = 1;

/// A connection as its first packet had it, and as a reply has it. The two differ by more than direction under NAT.
pub struct Entry {
    pub original: Tuple,
    pub reply: Tuple,
    pub protocol: u8,
    status: u32,
    /// An entry that was offloaded to a flow table has none.
    tcp_state: Option<u8>,
}

impl Entry {
    pub fn has_dnat(&self) -> bool {
        self.status & DESTINATION_NAT != 0
    }

    /// Whether [`admit`] made it.
    pub fn admits_a_tickle(&self) -> bool {
        self.status & FIXED_TIMEOUT != 0
    }

    fn is_open_tcp(&self) -> bool {
        let is_open = self.status & ASSURED != 0 && self.tcp_state.is_none_or(|state| OPEN_STATES.contains(&state));
        is_open && self.protocol == libc::IPPROTO_TCP as u8
    }
}

/// In a protocol without ports, both are 0.
pub struct Tuple {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

/// Any request would load the module on a node that has no use for it, and a list walks even an empty table.
pub fn is_in_use() -> bool {
    fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").is_ok_and(|count| count.trim() != "0")
}

/// Tracks a connection for a moment, with any sequence numbers, unless it has an entry already. The node's firewall and
/// NAT then leave a tickle, the client's answer and the reset as they are.
///
/// The entry says that the server opened the connection. That makes a SYN from the client invalid, so a forged list
/// cannot open a port that the firewall keeps shut.
pub fn admit(netlink: &Netlink, server: SocketAddr, client: SocketAddr) -> io::Result<()> {
    let [info, tcp, state] = PATH_TO_STATE;
    let liberal = |tcp: Attributes, direction| tcp.bytes(direction, &[BE_LIBERAL; 2]);
    let handshake = TCP_FLAGS.into_iter().fold(Attributes::new().bytes(state, &[SYN_RECEIVED]), liberal);
    let entry = Attributes::new()
        .nested(TUPLE_ORIGINAL, encode_tuple(server, client))
        .nested(TUPLE_REPLY, encode_tuple(client, server))
        .number(STATUS, SEEN_REPLY | CONFIRMED | FIXED_TIMEOUT)
        .number(TIMEOUT, ADMITTED_FOR_SECONDS)
        .nested(info, Attributes::new().nested(tcp, handshake));
    let family = if server.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut batch = Batch::default();
    batch.push_bytes(CT_NEW, NLM_F_CREATE | NLM_F_EXCL, &[&[family as u8, 0, 0, 0], entry.as_bytes()].concat());
    netlink.execute(&batch, |_, _| false)
}

fn encode_tuple(source: SocketAddr, destination: SocketAddr) -> Attributes {
    let (mut addresses, mut ports) = (Attributes::new(), Attributes::new());
    for (end, [v4, v6, port]) in [(source, SOURCE), (destination, DESTINATION)] {
        addresses = addresses.bytes(if end.is_ipv4() { v4 } else { v6 }, &octets(end.ip()));
        ports = ports.bytes(port, &end.port().to_be_bytes());
    }
    let protocol = ports.bytes(PROTOCOL_NUMBER, &[libc::IPPROTO_TCP as u8]);
    Attributes::new().nested(TUPLE_IP, addresses).nested(TUPLE_PROTOCOL, protocol)
}

/// The TCP connections that are open.
pub fn list(mut each: impl FnMut(Entry)) -> io::Result<()> {
    walk(|entry, _| {
        if entry.is_open_tcp() {
            each(entry);
        }
    })
}

/// Forgets these connections, so that their next packets pass the NAT rules anew.
pub fn delete(mut is_stale: impl FnMut(&Entry) -> bool) -> io::Result<()> {
    let (netlink, mut outcome) = (Netlink::netfilter()?, Ok(()));
    walk(|entry, message| {
        if outcome.is_ok() && is_stale(&entry) {
            // An entry's own description names it, with its zone and id.
            let mut batch = Batch::default();
            batch.push_bytes(CT_DELETE, 0, message);
            outcome = netlink.execute(&batch, |_, error| error == Errno::NOENT);
        }
    })?;
    outcome
}

fn walk(mut each: impl FnMut(Entry, &[u8])) -> io::Result<()> {
    if is_in_use() {
        Netlink::netfilter()?.dump(CT_GET, &HEADER, |message| {
            parse(message.payload).into_iter().for_each(|entry| each(entry, message.payload))
        })?;
    }
    Ok(())
}

fn parse(message: &[u8]) -> Option<Entry> {
    let attributes = message.get(HEADER.len()..)?;
    let byte_at = |path: [u16; 3]| path.into_iter().try_fold(attributes, attribute)?.first().copied();
    let tuple = |kind| attribute(attributes, kind).and_then(parse_tuple);
    Some(Entry {
        original: tuple(TUPLE_ORIGINAL)?,
        reply: tuple(TUPLE_REPLY)?,
        protocol: byte_at([TUPLE_ORIGINAL, TUPLE_PROTOCOL, PROTOCOL_NUMBER])?,
        status: u32::from_be_bytes(attribute(attributes, STATUS)?.try_into().ok()?),
        tcp_state: byte_at(PATH_TO_STATE),
    })
}

fn parse_tuple(tuple: &[u8]) -> Option<Tuple> {
    let (addresses, protocol) = (attribute(tuple, TUPLE_IP)?, attribute(tuple, TUPLE_PROTOCOL)?);
    let end = |[v4, v6, port]: [u16; 3]| {
        let address = ip_address(attribute(addresses, v4).or_else(|| attribute(addresses, v6))?)?;
        let port = attribute(protocol, port).and_then(<[u8]>::first_chunk);
        Some(SocketAddr::new(address, port.copied().map_or(0, u16::from_be_bytes)))
    };
    Some(Tuple { source: end(SOURCE)?, destination: end(DESTINATION)? })
}
