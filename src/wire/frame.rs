//! ARP and NDP frames, reduced to what the two have in common: questions, answers and announcements.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use pnet::packet::Packet as _;
use pnet::packet::arp::{ArpHardwareTypes, ArpOperation, ArpOperations, ArpPacket, MutableArpPacket};
use pnet::packet::ethernet::{EtherType, EtherTypes, EthernetPacket};
use pnet::packet::icmpv6::ndp::NeighborAdvertFlags;
use pnet::packet::icmpv6::{self, Icmpv6Packet, Icmpv6Type, Icmpv6Types};
use pnet::packet::ip::IpNextHeaderProtocols;
use pnet::packet::ipv6::{Ipv6Packet, MutableIpv6Packet};

use super::assign::{self, BeaconPayload};
use super::marker::{self, Marker};
use super::{Packet, Reader};
use crate::base::Mac;
use crate::election::Node;

pub const BROADCAST: Mac = Mac([0xff; 6]);
pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

const ARP_LEN: usize = 28;
pub(super) const IPV6_LEN: usize = 40;
/// A solicitation or advertisement up to its options.
const NDP_LEN: usize = 24;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
/// Set aside for experiments by RFC 4727. Hosts skip options that they do not know.
pub const MARKER_OPTION: u8 = 253;

/// The longest frame that vipd sends is a solicitation with an extended marker.
pub type Frame = Packet<158>;
type NdpBody = Packet<104>;

/// A received frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parsed {
    /// The Ethernet source. It differs from `sender.mac` when a switch answers for a host.
    pub source: Mac,
    /// For an answer or an announcement, the address is the one that it is about.
    pub sender: Node,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An unmarked gratuitous ARP request is not a question but an announcement.
    Question {
        about: IpAddr,
        marker: Option<Marker>,
        /// It is an NS that was not sent to all nodes. Under OVN, such a one claims the address.
        claims: bool,
    },
    /// `to` is the MAC of the host that asked.
    Answer {
        to: Mac,
    },
    Announcement,
    /// From a node that shares the Services' addresses.
    Beacon(BeaconPayload),
}

/// Asks who has an address: everybody, or one MAC. `None` if the two addresses differ in family.
///
/// An NS goes to all nodes, even inside a unicast frame, as any other destination would claim the address under OVN.
pub fn probe(from: Node, to: Option<Mac>, about: IpAddr, marker: Option<Marker>) -> Option<Frame> {
    question(from, to, ALL_NODES, about, marker.map(|marker| marker.encode_with_extension()).as_deref())
}

/// A question to everybody about the sender's own address, which nobody answers.
pub fn beacon(from: Node, payload: BeaconPayload) -> Frame {
    question(from, None, ALL_NODES, from.address, Some(&payload.encode())).expect("an address has its own family")
}

/// A beacon that has only its magic number, so that no election acts on it.
pub fn empty_beacon(from: Node) -> Frame {
    let mut payload = [0; marker::LEN];
    payload[..assign::MAGIC.len()].copy_from_slice(&assign::MAGIC);
    question(from, None, ALL_NODES, from.address, Some(&payload)).expect("an address has its own family")
}

/// Asks who has an address in the way that any host does.
pub fn lookup(from: Node, to: Option<Mac>, about: IpAddr) -> Option<Frame> {
    let group = if let IpAddr::V6(about) = about { solicited_node(about) } else { ALL_NODES };
    question(from, to, group, about, None)
}

fn question(from: Node, to: Option<Mac>, group: Ipv6Addr, about: IpAddr, marker: Option<&[u8]>) -> Option<Frame> {
    match (from.address, about) {
        (IpAddr::V4(own), IpAddr::V4(about)) => {
            let (spare, extension) = marker.unwrap_or(&[0; marker::LEN]).split_first_chunk()?;
            Some(*arp(to.unwrap_or(BROADCAST), ArpOperations::Request, (from.mac, own), about, *spare).put(extension))
        }
        (IpAddr::V6(own), IpAddr::V6(about)) => {
            let mut body = ndp_body(Icmpv6Types::NeighborSolicit, 0, about);
            body.put([SOURCE_MAC_OPTION, 1]).put(from.mac.0);
            if let Some(marker) = marker {
                let units = (2 + marker.len()).div_ceil(8);
                body.put([MARKER_OPTION, units as u8]).put(marker).grow(units * 8 - 2 - marker.len());
            }
            Some(ndp((from.mac, own), (to.unwrap_or(multicast_mac(group)), group), body))
        }
        _ => None,
    }
}

/// Both forms of gratuitous ARP, as some devices honour only one, or an unsolicited NA.
/// An IPv6 host stops routing through an address whose NA does not say that it `is_router` (RFC 4861, 7.2.5).
pub fn announcements(mac: Mac, vip: IpAddr, is_router: bool) -> impl Iterator<Item = Frame> {
    let frames = match vip {
        IpAddr::V4(vip) => {
            // RFC 5944 has the reply's target MAC equal the sender's, and Linux checks that it does.
            let mut own = [0; marker::LEN];
            own[..6].copy_from_slice(&mac.0);
            [(ArpOperations::Request, [0; marker::LEN]), (ArpOperations::Reply, own)]
                .map(|(operation, spare)| Some(arp(BROADCAST, operation, (mac, vip), vip, spare)))
        }
        IpAddr::V6(vip) => {
            let flags = NeighborAdvertFlags::Override | if is_router { NeighborAdvertFlags::Router } else { 0 };
            let mut body = ndp_body(Icmpv6Types::NeighborAdvert, flags, vip);
            body.put([TARGET_MAC_OPTION, 1]).put(mac.0);
            [Some(ndp((mac, vip), (multicast_mac(ALL_NODES), ALL_NODES), body)), None]
        }
    };
    frames.into_iter().flatten()
}

pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let [.., high, low] = address.segments();
    Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00 | high, low)
}

pub(super) fn multicast_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    Mac([0x33, 0x33, a, b, c, d])
}

pub(super) fn ethernet(to: Mac, from: Mac, ether_type: EtherType) -> Frame {
    let mut frame = Frame::default();
    frame.put(to.0).put(from.0).put(ether_type.0.to_be_bytes());
    frame
}

/// `spare` fills the target MAC, and then the padding up to Ethernet's minimum of 60 bytes.
fn arp(to: Mac, operation: ArpOperation, sender: (Mac, Ipv4Addr), target: Ipv4Addr, spare: [u8; marker::LEN]) -> Frame {
    let [a, b, c, d, e, f, padding @ ..] = spare;
    let mut frame = ethernet(to, sender.0, EtherTypes::Arp);
    let mut arp = MutableArpPacket::new(frame.grow(ARP_LEN)).expect("the buffer is as long as the header");
    arp.set_hardware_type(ArpHardwareTypes::Ethernet);
    arp.set_protocol_type(EtherTypes::Ipv4);
    arp.set_hw_addr_len(6);
    arp.set_proto_addr_len(4);
    arp.set_operation(operation);
    arp.set_sender_hw_addr(sender.0.0.into());
    arp.set_sender_proto_addr(sender.1.octets().into());
    arp.set_target_hw_addr([a, b, c, d, e, f].into());
    arp.set_target_proto_addr(target.octets().into());
    *frame.put(padding)
}

fn ndp_body(kind: Icmpv6Type, flags: u8, target: Ipv6Addr) -> NdpBody {
    *Packet::default().put([kind.0, 0, 0, 0, flags, 0, 0, 0]).put(target.octets())
}

fn ndp(from: (Mac, Ipv6Addr), to: (Mac, Ipv6Addr), mut body: NdpBody) -> Frame {
    let (source, destination) = (from.1.octets().into(), to.1.octets().into());
    let message = Icmpv6Packet::new(&body).expect("the body has a header");
    let checksum = icmpv6::checksum(&message, &source, &destination);
    body.bytes[2..4].copy_from_slice(&checksum.to_be_bytes());

    let mut frame = ethernet(to.0, from.0, EtherTypes::Ipv6);
    let mut header = MutableIpv6Packet::new(frame.grow(IPV6_LEN)).expect("the buffer is as long as the header");
    header.set_version(6);
    header.set_payload_length(body.len() as u16);
    header.set_next_header(IpNextHeaderProtocols::Icmpv6);
    header.set_hop_limit(255);
    header.set_source(source);
    header.set_destination(destination);
    *frame.put(&*body)
}

/// `None` for anything but well-formed ARP, or a neighbour solicitation or advertisement.
pub fn parse(frame: &[u8]) -> Option<Parsed> {
    let ethernet = EthernetPacket::new(frame)?;
    let (source, destination) = (Mac(ethernet.get_source().octets()), Mac(ethernet.get_destination().octets()));
    let (sender, kind) = match ethernet.get_ethertype() {
        EtherTypes::Arp => parse_arp(ethernet.payload(), destination)?,
        EtherTypes::Ipv6 => parse_ndp(ethernet.payload(), source, destination)?,
        _ => return None,
    };
    is_unicast(sender.mac).then_some(Parsed { source, sender, kind })
}

pub fn is_unicast(mac: Mac) -> bool {
    mac.0[0] & 1 == 0 && mac.0 != [0; 6]
}

fn parse_arp(bytes: &[u8], destination: Mac) -> Option<(Node, Kind)> {
    let arp = ArpPacket::new(bytes)?;
    if (arp.get_protocol_type(), arp.get_hw_addr_len(), arp.get_proto_addr_len()) != (EtherTypes::Ipv4, 6, 4) {
        return None;
    }
    let sender =
        Node { address: arp.get_sender_proto_addr().octets().into(), mac: Mac(arp.get_sender_hw_addr().octets()) };
    let (about, target_mac) =
        (IpAddr::from(arp.get_target_proto_addr().octets()), Mac(arp.get_target_hw_addr().octets()));
    let mut spare = Packet::<{ marker::MAX_LEN }>::default();
    spare.put(target_mac.0).put(&bytes[ARP_LEN..bytes.len().min(ARP_LEN + marker::MAX_LEN - 6)]);
    let marker = Marker::decode(&spare);
    let gratuitous = about == sender.address;
    let kind = match arp.get_operation() {
        ArpOperations::Request if marker.is_some() || !gratuitous => Kind::Question { about, marker, claims: false },
        ArpOperations::Request if gratuitous => BeaconPayload::decode(&spare).map_or(Kind::Announcement, Kind::Beacon),
        ArpOperations::Reply if gratuitous => Kind::Announcement,
        ArpOperations::Reply if is_unicast(destination) => Kind::Answer { to: destination },
        // RFC 5227 lets a host broadcast its answers.
        ArpOperations::Reply if is_unicast(target_mac) && target_mac != sender.mac => Kind::Answer { to: target_mac },
        ArpOperations::Reply => Kind::Announcement,
        _ => return None,
    };
    Some((sender, kind))
}

fn parse_ndp(bytes: &[u8], source: Mac, destination: Mac) -> Option<(Node, Kind)> {
    let ip = Ipv6Packet::new(bytes)?;
    if (ip.get_version(), ip.get_next_header(), ip.get_hop_limit()) != (6, IpNextHeaderProtocols::Icmpv6, 255) {
        return None;
    }
    let body = bytes.get(IPV6_LEN..IPV6_LEN + usize::from(ip.get_payload_length()))?;
    let (header, options) = body.split_at_checked(NDP_LEN)?;
    let message = Icmpv6Packet::new(body)?;
    let checksum = icmpv6::checksum(&message, &ip.get_source(), &ip.get_destination());
    if message.get_icmpv6_code().0 != 0 || message.get_checksum() != checksum {
        return None;
    }
    let target = IpAddr::from(*header.last_chunk::<16>()?);
    let options = Options::parse(options)?;
    match message.get_icmpv6_type() {
        Icmpv6Types::NeighborSolicit => {
            let sender = Node { address: ip.get_source().octets().into(), mac: options.source_mac.unwrap_or(source) };
            let claims = ip.get_destination().octets() != ALL_NODES.octets();
            let question = Kind::Question { about: target, marker: options.marker, claims };
            Some((sender, options.payload.filter(|_| target == sender.address).map_or(question, Kind::Beacon)))
        }
        Icmpv6Types::NeighborAdvert => {
            let solicited = header[4] & NeighborAdvertFlags::Solicited != 0;
            let kind = if solicited { Kind::Answer { to: destination } } else { Kind::Announcement };
            Some((Node { address: target, mac: options.target_mac.unwrap_or(source) }, kind))
        }
        _ => None,
    }
}

#[derive(Default)]
struct Options {
    source_mac: Option<Mac>,
    target_mac: Option<Mac>,
    marker: Option<Marker>,
    payload: Option<BeaconPayload>,
}

impl Options {
    /// pnet's own iterator overflows on an option of 256 bytes or more.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (mut options, mut reader) = (Self::default(), Reader(bytes));
        while let Some(kind) = reader.u8() {
            let len = (usize::from(reader.u8()?) * 8).checked_sub(2)?;
            let value = reader.bytes(len)?;
            match kind {
                SOURCE_MAC_OPTION => options.source_mac = value.first_chunk().copied().map(Mac),
                TARGET_MAC_OPTION => options.target_mac = value.first_chunk().copied().map(Mac),
                MARKER_OPTION => {
                    options.marker = options.marker.or(Marker::decode(value));
                    options.payload = options.payload.or(BeaconPayload::decode(value));
                }
                _ => {}
            }
        }
        Some(options)
    }
}
