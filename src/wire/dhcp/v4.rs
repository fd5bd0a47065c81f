//! DHCPv4 (RFC 2131 and RFC 2132).
//!
//! The node that asks need not have the address, so every message is a broadcast from 0.0.0.0 and asks for a broadcast in
//! return. A lease is therefore renewed in the way of a host that has just rebooted (RFC 2131, 3.2).

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use pnet::packet::dhcp::{DhcpHardwareTypes, DhcpOperations, DhcpPacket, MutableDhcpPacket};
use pnet::packet::ethernet::EtherTypes;
use pnet::packet::ip::IpNextHeaderProtocols::Udp;
use pnet::packet::ipv4::{self, Ipv4Packet, MutableIpv4Packet};
use pnet::packet::udp;

use super::{Answer, Grant, Identity, Kind, Message, datagram, labels, payload_for};
use crate::base::Mac;
use crate::wire::Reader;
use crate::wire::frame::{BROADCAST, ethernet};

pub const CLIENT_PORT: u16 = 68;
const SERVER_PORT: u16 = 67;

const IPV4_LEN: usize = 20;
const HEADER_LEN: usize = 236;
const COOKIE: [u8; 4] = [99, 130, 83, 99];
/// Some relays drop a shorter message (RFC 1542, 2.1).
const MIN_LEN: usize = 300;
const BROADCAST_FLAG: u16 = 0x8000;

const PAD: u8 = 0;
const SUBNET_MASK: u8 = 1;
const ROUTERS: u8 = 3;
const HOST_NAME: u8 = 12;
const REQUESTED_ADDRESS: u8 = 50;
const LEASE_TIME: u8 = 51;
const OVERLOAD: u8 = 52;
const MESSAGE_TYPE: u8 = 53;
const SERVER_ID: u8 = 54;
const PARAMETER_LIST: u8 = 55;
const RENEWAL_TIME: u8 = 58;
const CLIENT_ID: u8 = 61;
const FQDN: u8 = 81;
const END: u8 = 255;

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const DECLINE: u8 = 4;
const ACK: u8 = 5;
const NAK: u8 = 6;
const RELEASE: u8 = 7;

/// The server is to update DNS, and the name is written as in DNS (RFC 4702, 2.1). Two unused bytes follow.
const FQDN_FLAGS: &[u8] = &[0x05, 0, 0];

pub fn encode(message: &Message, identity: &Identity, mac: Mac, chaddr: Mac) -> Vec<u8> {
    let (from, to) = (Ipv4Addr::UNSPECIFIED.octets().into(), Ipv4Addr::BROADCAST.octets().into());
    let payload = payload(message, identity, chaddr);
    let datagram = datagram(CLIENT_PORT, SERVER_PORT, &payload, |it| udp::ipv4_checksum(it, &from, &to));
    let mut header = [0; IPV4_LEN];
    let mut ip = MutableIpv4Packet::new(&mut header).expect("the buffer is as long as the header");
    ip.set_version(4);
    ip.set_header_length(IPV4_LEN as u8 / 4);
    ip.set_total_length((IPV4_LEN + datagram.len()) as u16);
    ip.set_ttl(64);
    ip.set_next_level_protocol(Udp);
    ip.set_destination(to);
    ip.set_checksum(ipv4::checksum(&ip.to_immutable()));
    [&*ethernet(BROADCAST, mac, EtherTypes::Ipv4), &header, &datagram].concat()
}

fn payload(message: &Message, identity: &Identity, chaddr: Mac) -> Vec<u8> {
    let address = if let Some(IpAddr::V4(address)) = message.address { Some(address.octets()) } else { None };
    let mut bytes = vec![0; HEADER_LEN];
    let mut header = MutableDhcpPacket::new(&mut bytes).expect("the buffer is as long as the header");
    header.set_op(DhcpOperations::Request);
    header.set_htype(DhcpHardwareTypes::Ethernet);
    header.set_hlen(6);
    header.set_xid(message.transaction);
    header.set_secs(message.elapsed.as_secs().try_into().unwrap_or(u16::MAX));
    header.set_chaddr(chaddr.0.into());
    match message.kind {
        Kind::Release => header.set_ciaddr(address.unwrap_or_default().into()),
        Kind::Decline => {}
        _ => header.set_flags(BROADCAST_FLAG),
    }
    bytes.extend(COOKIE);

    // An empty value is left out, and a long one is split (RFC 3396).
    let mut put = |code: u8, value: &[u8]| {
        value.chunks(255).for_each(|part| bytes.extend([code, part.len() as u8].iter().chain(part)));
    };
    let (kind, names_server) = match message.kind {
        Kind::Discover => (DISCOVER, false),
        Kind::Request => (REQUEST, true),
        Kind::Renew | Kind::Rebind => (REQUEST, false),
        Kind::Decline => (DECLINE, true),
        Kind::Release => (RELEASE, true),
    };
    put(MESSAGE_TYPE, &[kind]);
    put(CLIENT_ID, &identity.client_id);
    if let Some(address) = address.filter(|_| kind != RELEASE) {
        put(REQUESTED_ADDRESS, &address);
    }
    if names_server {
        put(SERVER_ID, &message.server);
    }
    if matches!(kind, DISCOVER | REQUEST) {
        put(PARAMETER_LIST, &[SUBNET_MASK, ROUTERS, LEASE_TIME, RENEWAL_TIME]);
        if let Some(name) = &identity.host_name {
            put(HOST_NAME, name.split('.').next().unwrap_or(name).as_bytes());
            put(FQDN, &[FQDN_FLAGS, &labels(name)].concat());
        }
    }
    bytes.push(END);
    bytes.resize(bytes.len().max(MIN_LEN), PAD);
    bytes
}

pub fn parse(packet: &[u8]) -> Option<Answer> {
    let ip = Ipv4Packet::new(packet).filter(|ip| ip.get_next_level_protocol() == Udp)?;
    let bytes = payload_for(CLIENT_PORT, packet.get(4 * usize::from(ip.get_header_length())..)?)?;
    let (header, rest) = bytes.split_at_checked(HEADER_LEN)?;
    let header = DhcpPacket::new(header).filter(|header| header.get_op() == DhcpOperations::Reply)?;
    let mut options = BTreeMap::new();
    read_options(rest.strip_prefix(&COOKIE)?, &mut options)?;
    let overload = options.get(&OVERLOAD).and_then(|value| value.first().copied()).unwrap_or(0);
    for (_, field) in [(1, header.get_file()), (2, header.get_sname())].iter().filter(|(bit, _)| overload & bit != 0) {
        read_options(field, &mut options)?;
    }

    let value = |code: u8| options.get(&code).map_or(&[][..], Vec::as_slice);
    let (&[kind @ (OFFER | ACK | NAK)], server @ [_, _, _, _]) = (value(MESSAGE_TYPE), value(SERVER_ID)) else {
        return None;
    };
    let seconds = |code| Reader(value(code)).u32().unwrap_or(0);
    let address = header.get_yiaddr().octets().into();
    let grant = Grant { address, seconds: seconds(LEASE_TIME), renew_after: seconds(RENEWAL_TIME) };
    let hosts = [server, &header.get_giaddr().octets(), &ip.get_source().octets(), value(ROUTERS)].concat();
    Some(Answer {
        transaction: header.get_xid(),
        client_id: options.get(&CLIENT_ID).cloned(),
        server: server.to_vec(),
        is_offer: kind == OFFER,
        grants: Vec::from_iter((kind != NAK).then_some(grant)),
        hosts: hosts.as_chunks::<4>().0.iter().map(|octets| IpAddr::from(*octets)).collect(),
    })
}

/// The parts of an option that comes several times are joined (RFC 3396).
fn read_options(bytes: &[u8], options: &mut BTreeMap<u8, Vec<u8>>) -> Option<()> {
    let mut reader = Reader(bytes);
    while let Some(code) = reader.u8().filter(|code| *code != END) {
        if code != PAD {
            let len = reader.u8()?;
            options.entry(code).or_default().extend(reader.bytes(len.into())?);
        }
    }
    Some(())
}
