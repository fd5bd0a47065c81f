//! ICMP echoes that are sent to a chosen MAC, whatever this node's routes and neighbours say about the address.

use std::net::{IpAddr, Ipv6Addr};

use pnet::packet::ethernet::EtherTypes;
use pnet::packet::icmp::IcmpTypes;
use pnet::packet::icmpv6::Icmpv6Types;
use pnet::packet::ip::IpNextHeaderProtocols::{Icmp, Icmpv6};
use pnet::util;

use super::frame::{Frame, ethernet};
use super::{Packet, Reader};
use crate::base::Mac;
use crate::election::Node;

/// Fills the identifier and the sequence number, which a reply repeats. A quorum's echoes have another.
pub const TOKEN: [u8; 4] = *b"vipe";
/// A node that forwards, and no longer has the address, drops the echo and does not look for the address on the link.
const HOP_LIMIT: u8 = 1;
const MESSAGE_LEN: u8 = 8;
const IPV4_LEN: u8 = 20;
const DO_NOT_FRAGMENT: [u8; 2] = [0x40, 0];

/// `None` if the two addresses differ in family.
pub fn request(from: Node, to: Node) -> Option<Frame> {
    let message = |kind: u8, checksum: u16| {
        *Packet::<{ MESSAGE_LEN as usize }>::default().put([kind, 0]).put(checksum.to_be_bytes()).put(TOKEN)
    };
    match (from.address, to.address) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let header = |checksum: u16| {
                let mut header = Packet::<{ IPV4_LEN as usize }>::default();
                header.put([0x45, 0, 0, IPV4_LEN + MESSAGE_LEN, 0, 0]).put(DO_NOT_FRAGMENT).put([HOP_LIMIT, Icmp.0]);
                *header.put(checksum.to_be_bytes()).put(source.octets()).put(destination.octets())
            };
            let (mut frame, kind) = (ethernet(to.mac, from.mac, EtherTypes::Ipv4), IcmpTypes::EchoRequest.0);
            frame.put(&*header(util::checksum(&header(0), 5)));
            Some(*frame.put(&*message(kind, util::checksum(&message(kind, 0), 1))))
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let (mut frame, kind) = (ethernet(to.mac, from.mac, EtherTypes::Ipv6), Icmpv6Types::EchoRequest.0);
            frame
                .put([0x60, 0, 0, 0, 0, MESSAGE_LEN, Icmpv6.0, HOP_LIMIT])
                .put(source.octets())
                .put(destination.octets());
            let (source, destination) = (source.octets().into(), destination.octets().into());
            let checksum = util::ipv6_checksum(&message(kind, 0), 1, &[], &source, &destination, Icmpv6);
            Some(*frame.put(&*message(kind, checksum)))
        }
        _ => None,
    }
}

/// The sender of a frame that is a reply to a [`request`].
pub fn parse_reply(frame: &[u8]) -> Option<Node> {
    let mut reader = Reader(frame.get(6..)?);
    let (mac, ether_type) = (Mac(reader.array()?), reader.u16()?);
    let (address, reply) = if ether_type == EtherTypes::Ipv4.0 {
        let header @ [version_and_len, .., a, b, c, d, _, _, _, _] = reader.array::<{ IPV4_LEN as usize }>()?;
        ((version_and_len, header[9]) == (0x45, Icmp.0))
            .then_some((IpAddr::from([a, b, c, d]), IcmpTypes::EchoReply.0))?
    } else {
        let ([.., protocol, _], source, _) = (reader.array::<8>()?, reader.array::<16>()?, reader.bytes(16)?);
        let is_icmp = (ether_type, protocol) == (EtherTypes::Ipv6.0, Icmpv6.0);
        is_icmp.then_some((Ipv6Addr::from(source).into(), Icmpv6Types::EchoReply.0))?
    };
    let ([kind, ..], token) = (reader.array::<4>()?, reader.array()?);
    (kind == reply && token == TOKEN).then_some(Node { address, mac })
}
