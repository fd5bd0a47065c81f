//! Lists the TCP connections that netfilter tracks. The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::net::SocketAddr;
use std::{fs, io};

use crate::net::netlink::{Netlink, attribute, ip_address};

const CT_GET: u16 = 1 << 8 | 1;
/// An `nfgenmsg` for all families.
const HEADER: [u8; 4] = [0; 4];

const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
/// The attributes that hold one end's IPv4 address, IPv6 address and port.
const SOURCE: [u16; 3] = [1, 3, 2];
const DESTINATION: [u16; 3] = [2, 4, 3];
/// `CTA_PROTOINFO`, `CTA_PROTOINFO_TCP` and `CTA_PROTOINFO_TCP_STATE`.
const PATH_TO_STATE: [u16; 3] = [4, 1, 1];

/// The status bit of a connection whose handshake has ended, so that the client's address is not forged.
const ASSURED: u32 = 1 << 2;
/// `ESTABLISHED`, `FIN_WAIT` and `CLOSE_WAIT`.
const OPEN_STATES: [u8; 3] = [3, 4, 5];

/// A connection as its first packet had it, and as a reply has it. The two differ by more than direction under NAT.
pub struct Entry {
    pub original: Tuple,
    pub reply: Tuple,
}

pub struct Tuple {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

pub fn list(mut each: impl FnMut(Entry)) -> io::Result<()> {
    // Asking would load the module on a node that has no use for it, and walks the whole table even if it is empty.
    if fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").is_ok_and(|count| count.trim() != "0") {
        Netlink::netfilter()?
            .dump(CT_GET, &HEADER, |message| parse(message.payload).into_iter().for_each(&mut each))?;
    }
    Ok(())
}

fn parse(message: &[u8]) -> Option<Entry> {
    let attributes = message.get(HEADER.len()..)?;
    let status = u32::from_be_bytes(attribute(attributes, STATUS)?.try_into().ok()?);
    // An entry that was offloaded to a flow table has no state.
    let state = PATH_TO_STATE.into_iter().try_fold(attributes, attribute).and_then(<[u8]>::first);
    if status & ASSURED == 0 || state.is_some_and(|state| !OPEN_STATES.contains(state)) {
        return None;
    }
    let tuple = |kind| attribute(attributes, kind).and_then(parse_tuple);
    Some(Entry { original: tuple(TUPLE_ORIGINAL)?, reply: tuple(TUPLE_REPLY)? })
}

fn parse_tuple(tuple: &[u8]) -> Option<Tuple> {
    let (addresses, protocol) = (attribute(tuple, TUPLE_IP)?, attribute(tuple, TUPLE_PROTOCOL)?);
    attribute(protocol, PROTOCOL_NUMBER).filter(|number| *number == [libc::IPPROTO_TCP as u8])?;
    let end = |[v4, v6, port]: [u16; 3]| {
        let address = ip_address(attribute(addresses, v4).or_else(|| attribute(addresses, v6))?)?;
        Some(SocketAddr::new(address, u16::from_be_bytes(attribute(protocol, port)?.try_into().ok()?)))
    };
    Some(Tuple { source: end(SOURCE)?, destination: end(DESTINATION)? })
}
