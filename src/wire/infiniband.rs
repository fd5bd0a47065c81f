//! ARP and NDP over InfiniBand (RFC 4391), translated to and from the Ethernet frames that the rest of vipd knows.
//!
//! The packets differ only in their link-layer addresses, which have 20 bytes. A host goes by a MAC that is derived
//! from its port's GUID. That cannot be turned back into an address, so every packet goes to the broadcast group.

use pnet::packet::icmpv6::{self, Icmpv6Packet};
use ring::digest::{SHA256, digest};

use super::frame::BROADCAST;
use super::{Packet, Reader};
use crate::base::Mac;

pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86dd;
/// The hardware and protocol types, and the lengths of their addresses.
const ETHERNET_ARP: [u8; 6] = [0, 1, 8, 0, 6, 4];
const INFINIBAND_ARP: [u8; 6] = [0, 32, 8, 0, 20, 4];
const REPLY: [u8; 2] = [0, 2];
const IPV6_LEN: usize = 40;
/// A solicitation or advertisement up to its options.
const NDP_LEN: usize = 24;
const LINK_ADDRESS_OPTIONS: [u8; 2] = [1, 2];
/// Longer packets are not translated. The result is at most 32 bytes longer.
const MAX_LEN: usize = 256;

pub type Translated = Packet<{ MAX_LEN + 32 }>;

/// Flags and a queue pair's number in 4 bytes, a subnet prefix in 8, and a port's GUID in 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkAddress(pub [u8; 20]);

impl LinkAddress {
    /// A locally administered unicast MAC. Only the GUID counts, as the rest changes with the link's mode and subnet.
    pub fn mac(self) -> Mac {
        let hash = digest(&SHA256, &self.0[12..]);
        let mut mac = Mac(std::array::from_fn(|byte| hash.as_ref()[byte]));
        mac.0[0] = (mac.0[0] & !1) | 2;
        mac
    }
}

/// One of the node's InfiniBand links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub address: LinkAddress,
    pub broadcast: LinkAddress,
}

/// The protocol and the packet for a frame that vipd has built. `None` if it is neither ARP nor NDP.
pub fn from_ethernet(frame: &[u8], own: LinkAddress) -> Option<(u16, Translated)> {
    let mut reader = Reader(frame.get(12..).filter(|rest| rest.len() <= MAX_LEN)?);
    let (protocol, mut packet) = (u16::from_be_bytes(reader.array()?), Translated::default());
    if protocol == IPV6 {
        // Two bytes of padding come before the address.
        let option = |kind, _: &[u8], packet: &mut Translated| {
            packet.put([kind, 3, 0, 0]).put(own.0);
            Some(())
        };
        return Some((IPV6, replace_link_address(reader.0, option)?));
    }
    reader.array::<6>().filter(|header| (protocol, *header) == (ARP, ETHERNET_ARP))?;
    let (operation, _, sender) = (reader.array::<2>()?, reader.bytes(6)?, reader.bytes(4)?);
    let (target_mac, target) = (reader.bytes(6)?, reader.bytes(4)?);
    packet.put(INFINIBAND_ARP).put(operation).put(own.0).put(sender);
    match operation {
        REPLY => packet.put(own.0).put(target),
        // A marker fills the target MAC and the padding. Here it follows the packet.
        _ => packet.put([0; 20]).put(target).put(target_mac).put(reader.0),
    };
    Some((ARP, packet))
}

/// The frame for a packet that the link with the address `own` has received.
pub fn to_ethernet(protocol: u16, packet: &[u8], own: LinkAddress) -> Option<Translated> {
    let (mut reader, mut frame) = (Reader(packet.get(..packet.len().min(MAX_LEN))?), Translated::default());
    if protocol == IPV6 {
        let mut source = None;
        let packet = replace_link_address(reader.0, |kind, value, packet| {
            let mac = LinkAddress(value.get(2..)?.try_into().ok()?).mac();
            packet.put([kind, 1]).put(source.insert(mac).0);
            Some(())
        })?;
        return Some(*frame.put(own.mac().0).put(source?.0).put(IPV6.to_be_bytes()).put(&*packet));
    }
    reader.array::<6>().filter(|header| *header == INFINIBAND_ARP)?;
    let (operation, source, sender) = (reader.array::<2>()?, LinkAddress(reader.array()?).mac(), reader.bytes(4)?);
    let (target_address, target) = (LinkAddress(reader.array()?), reader.bytes(4)?);
    let (destination, target_mac) = match operation {
        REPLY => (target_address.mac(), target_address.mac()),
        _ => (BROADCAST, Mac(reader.array().unwrap_or_default())),
    };
    frame.put(destination.0).put(source.0).put(ARP.to_be_bytes()).put(ETHERNET_ARP).put(operation);
    Some(*frame.put(source.0).put(sender).put(target_mac.0).put(target).put(reader.0))
}

/// Copies an IPv6 packet with a solicitation or advertisement, and has `write` put the option with the link-layer
/// address, given its kind and value. `None` unless the packet is whole and has at most one such option.
fn replace_link_address(
    packet: &[u8],
    write: impl FnOnce(u8, &[u8], &mut Translated) -> Option<()>,
) -> Option<Translated> {
    let (header, body) = packet.split_first_chunk::<IPV6_LEN>()?;
    let body = body.get(..usize::from(u16::from_be_bytes([header[4], header[5]])))?;
    let [source, destination] = [8, 24].map(|at| std::array::from_fn::<u8, 16, _>(|byte| header[at + byte]).into());
    let checksum = |body: &[u8]| Some(icmpv6::checksum(&Icmpv6Packet::new(body)?, &source, &destination).to_be_bytes());
    let (mut options, mut copy, mut write) = (Reader(body), Translated::default(), Some(write));
    let fixed = options.array::<NDP_LEN>().filter(|fixed| matches!(fixed[0], 135 | 136))?;
    checksum(body).filter(|sum| *sum == fixed[2..4])?;
    copy.put(header).put(fixed);
    while let Some([kind, units]) = options.array::<2>() {
        let value = options.bytes((usize::from(units) * 8).checked_sub(2)?)?;
        if LINK_ADDRESS_OPTIONS.contains(&kind) {
            write.take()?(kind, value, &mut copy)?;
        } else {
            copy.put([kind, units]).put(value);
        }
    }
    let (len, sum) = ((copy.len - IPV6_LEN) as u16, checksum(&copy[IPV6_LEN..])?);
    copy.bytes[4..6].copy_from_slice(&len.to_be_bytes());
    copy.bytes[IPV6_LEN + 2..IPV6_LEN + 4].copy_from_slice(&sum);
    Some(copy)
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;
    use crate::election::Node;
    use crate::wire::frame::{self, Kind};

    fn port(last: u8) -> LinkAddress {
        LinkAddress([0x80, 0, 2, 8, 0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 2, 0xc9, 3, 0, 0, 0, last])
    }

    fn vips() -> [IpAddr; 2] {
        ["192.0.2.100", "2001:db8::64"].map(|text| text.parse().unwrap())
    }

    #[test]
    fn announcements_have_the_layout_of_rfc_4391() {
        let (own, [vip, vip6]) = (port(1), vips());
        let last = |vip| from_ethernet(&frame::announcements(own.mac(), vip, true).last().unwrap(), own).unwrap();
        let pair = [&own.0[..], &[192, 0, 2, 100]].concat();
        assert_eq!(
            (last(vip).0, last(vip).1.to_vec()),
            (0x0806, [&[0, 32, 8, 0, 20, 4, 0, 2][..], &pair, &pair].concat())
        );
        let (protocol, advertisement) = last(vip6);
        assert_eq!((protocol, &advertisement[4..6]), (0x86dd, &[0, 48][..]));
        assert_eq!(advertisement[64..], [&[2, 3, 0, 0][..], &own.0].concat());
    }

    #[test]
    fn a_frame_means_the_same_after_it_has_crossed_the_link() {
        let (sender, receiver) = (port(1), port(2));
        for (vip, own) in vips().into_iter().zip(["192.0.2.11", "2001:db8::b"]) {
            let me = Node { address: own.parse().unwrap(), mac: sender.mac() };
            for sent in frame::announcements(me.mac, vip, false).chain(frame::probe(me, None, vip, None)) {
                let (protocol, packet) = from_ethernet(&sent, sender).unwrap();
                let received = to_ethernet(protocol, &packet, receiver).unwrap();
                assert_eq!(frame::parse(&received).unwrap(), frame::parse(&sent).unwrap());
                // No part of a packet, and no surplus, may panic the daemon.
                let padded = [&packet[..], &[1; 512]].concat();
                (0..padded.len()).for_each(|len| _ = to_ethernet(protocol, &padded[..len], receiver));
            }
        }
    }

    #[test]
    fn what_fills_the_spare_bytes_of_a_request_arrives() {
        let me = Node { address: [192, 0, 2, 11].into(), mac: port(1).mac() };
        let mut sent = frame::probe(me, None, vips()[0], None).unwrap().to_vec();
        (32..38).chain(42..60).for_each(|at| sent[at] = at as u8);
        let (protocol, packet) = from_ethernet(&sent, port(1)).unwrap();
        assert_eq!(to_ethernet(protocol, &packet, port(2)).unwrap().to_vec(), sent);
    }

    #[test]
    fn a_kernels_reply_is_an_answer_to_the_port_that_asked() {
        let (holder, asker) = (port(1), port(2));
        let reply =
            [&[0, 32, 8, 0, 20, 4, 0, 2][..], &holder.0, &[192, 0, 2, 100], &asker.0, &[192, 0, 2, 12]].concat();
        let heard = frame::parse(&to_ethernet(ARP, &reply, asker).unwrap()).unwrap();
        assert_eq!((heard.sender.mac, heard.kind), (holder.mac(), Kind::Answer { to: asker.mac() }));
        assert_ne!(holder.mac(), asker.mac());
    }
}
