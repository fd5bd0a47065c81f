//! DHCPv6 (RFC 8415), for one address that is not temporary.

use std::net::{IpAddr, Ipv6Addr};

use pnet::packet::ethernet::EtherTypes;
use pnet::packet::ip::IpNextHeaderProtocols::Udp;
use pnet::packet::ipv6::{Ipv6Packet, MutableIpv6Packet};
use pnet::packet::udp;

use super::{Answer, Grant, Identity, Kind, Message, datagram, labels, payload_for};
use crate::base::Mac;
use crate::wire::Reader;
use crate::wire::frame::{IPV6_LEN, ethernet, multicast_mac};

pub const CLIENT_PORT: u16 = 546;
const SERVER_PORT: u16 = 547;
const ALL_SERVERS_AND_RELAYS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);
const MAX_DUID_LEN: usize = 130;

const CLIENT_ID: u16 = 1;
const SERVER_ID: u16 = 2;
const IA_NA: u16 = 3;
const IA_ADDRESS: u16 = 5;
const OPTION_REQUEST: u16 = 6;
const ELAPSED_TIME: u16 = 8;
const STATUS: u16 = 13;
const FQDN: u16 = 39;
const SOL_MAX_RT: u16 = 82;

const SOLICIT: u8 = 1;
const ADVERTISE: u8 = 2;
const REQUEST: u8 = 3;
const RENEW: u8 = 5;
const REBIND: u8 = 6;
const REPLY: u8 = 7;
const RELEASE: u8 = 8;
const DECLINE: u8 = 9;

/// NoAddrsAvail, NoBinding and NotOnLink. Any other failure says nothing about the address.
const REFUSALS: [u16; 3] = [2, 3, 4];
/// The server is to update DNS (RFC 4704, 4.1).
const FQDN_FLAGS: &[u8] = &[0x01];

pub fn encode(message: &Message, identity: &Identity, mac: Mac, link_local: Ipv6Addr) -> Vec<u8> {
    let (from, to) = (link_local.octets().into(), ALL_SERVERS_AND_RELAYS.octets().into());
    let payload = payload(message, identity);
    let datagram = datagram(CLIENT_PORT, SERVER_PORT, &payload, |it| udp::ipv6_checksum(it, &from, &to));
    let mut header = [0; IPV6_LEN];
    let mut ip = MutableIpv6Packet::new(&mut header).expect("the buffer is as long as the header");
    ip.set_version(6);
    ip.set_payload_length(datagram.len() as u16);
    ip.set_next_header(Udp);
    ip.set_hop_limit(1);
    ip.set_source(from);
    ip.set_destination(to);
    [&*ethernet(multicast_mac(ALL_SERVERS_AND_RELAYS), mac, EtherTypes::Ipv6), &header, &datagram].concat()
}

pub(super) fn option(code: u16, parts: &[&[u8]]) -> Vec<u8> {
    let value = parts.concat();
    [&code.to_be_bytes()[..], &(value.len() as u16).to_be_bytes(), &value].concat()
}

fn payload(message: &Message, identity: &Identity) -> Vec<u8> {
    /// The two times of an association or an address, both left to the server.
    const ANY_TIMES: &[u8] = &[0; 8];
    let kind = match message.kind {
        Kind::Discover => SOLICIT,
        Kind::Request => REQUEST,
        Kind::Renew => RENEW,
        Kind::Rebind => REBIND,
        Kind::Decline => DECLINE,
        Kind::Release => RELEASE,
    };
    let address = match message.address {
        Some(IpAddr::V6(address)) => option(IA_ADDRESS, &[&address.octets(), ANY_TIMES]),
        _ => Vec::new(),
    };
    let hundredths = u16::try_from(message.elapsed.as_millis() / 10).unwrap_or(u16::MAX);
    let mut bytes = message.transaction.to_be_bytes().to_vec();
    bytes[0] = kind;
    bytes.extend(option(CLIENT_ID, &[&identity.client_id]));
    bytes.extend(option(ELAPSED_TIME, &[&hundredths.to_be_bytes()]));
    bytes.extend(option(IA_NA, &[&identity.iaid.to_be_bytes(), ANY_TIMES, &address]));
    if !matches!(kind, SOLICIT | REBIND) {
        bytes.extend(option(SERVER_ID, &[&message.server]));
    }
    if !matches!(kind, DECLINE | RELEASE) {
        bytes.extend(option(OPTION_REQUEST, &[&FQDN.to_be_bytes(), &SOL_MAX_RT.to_be_bytes()]));
        bytes.extend(identity.host_name.iter().flat_map(|name| option(FQDN, &[FQDN_FLAGS, &labels(name)])));
    }
    bytes
}

pub fn parse(packet: &[u8]) -> Option<Answer> {
    let ip = Ipv6Packet::new(packet).filter(|ip| ip.get_next_header() == Udp)?;
    let mut reader = Reader(payload_for(CLIENT_PORT, packet.get(IPV6_LEN..)?)?);
    let [kind @ (ADVERTISE | REPLY), a, b, c] = reader.array()? else { return None };
    let options = Options::read(reader)?;
    let (grants, is_refused) = options.first(IA_NA).map_or(Some((Vec::new(), false)), association)?;
    (is_refused || options.is_refusal() || !grants.is_empty()).then_some(Answer {
        transaction: u32::from_be_bytes([0, a, b, c]),
        client_id: Some(options.first(CLIENT_ID)?.to_vec()),
        server: options.first(SERVER_ID).filter(|duid| (1..=MAX_DUID_LEN).contains(&duid.len()))?.to_vec(),
        is_offer: kind == ADVERTISE,
        grants,
        hosts: vec![ip.get_source().octets().into()],
    })
}

/// The addresses that may be used, and whether the server has refused any. A deprecated address is left out if another
/// can replace it.
fn association(bytes: &[u8]) -> Option<(Vec<Grant>, bool)> {
    let mut reader = Reader(bytes);
    let (_iaid, renew_after, _rebind_after) = (reader.u32()?, reader.u32()?, reader.u32()?);
    let options = Options::read(reader)?;
    let (mut preferred, mut deprecated, mut is_refused) = (Vec::new(), Vec::new(), options.is_refusal());
    for mut reader in options.all(IA_ADDRESS).map(Reader) {
        let (address, is_preferred, seconds) = (reader.array::<16>()?.into(), reader.u32()? > 0, reader.u32()?);
        let grant = Grant { address, seconds, renew_after };
        match (seconds, is_preferred) {
            (0, _) => is_refused = true,
            (_, true) => preferred.push(grant),
            (_, false) => deprecated.push(grant),
        }
    }
    Some((if preferred.is_empty() { deprecated } else { preferred }, is_refused))
}

struct Options<'a>(Vec<(u16, &'a [u8])>);

impl<'a> Options<'a> {
    fn read(mut reader: Reader<'a>) -> Option<Self> {
        let mut options = Vec::new();
        while let Some(code) = reader.u16() {
            let len = reader.u16()?;
            options.push((code, reader.bytes(len.into())?));
        }
        Some(Self(options))
    }

    fn all(&self, code: u16) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |(its_code, _)| *its_code == code).map(|(_, value)| *value)
    }

    fn first(&self, code: u16) -> Option<&'a [u8]> {
        self.all(code).next()
    }

    fn is_refusal(&self) -> bool {
        self.first(STATUS).and_then(|value| Reader(value).u16()).is_some_and(|status| REFUSALS.contains(&status))
    }
}
