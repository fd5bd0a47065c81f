//! Writes BGP messages. Each function appends whole messages to `out`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use netgauze_bgp_pkt::BgpMessage;
use netgauze_bgp_pkt::capabilities::{
    BgpCapability, ExtendedNextHopEncoding, ExtendedNextHopEncodingCapability, FourOctetAsCapability,
    GracefulRestartAddressFamily, GracefulRestartCapability, MultiProtocolExtensionsCapability,
};
use netgauze_bgp_pkt::community::{Community, LargeCommunity};
use netgauze_bgp_pkt::nlri::{Ipv4Unicast, Ipv4UnicastAddress, Ipv6Unicast, Ipv6UnicastAddress};
use netgauze_bgp_pkt::open::{BgpOpenMessage, BgpOpenMessageParameter};
use netgauze_bgp_pkt::path_attribute::{
    As2PathSegment, As4Path, As4PathSegment, AsPath, AsPathSegmentType::AsSequence, Communities, LargeCommunities,
    LocalPreference, MpReach, MpUnreach, MultiExitDiscriminator, NextHop, Origin, PathAttribute,
    PathAttributeValue as Value,
};
use netgauze_bgp_pkt::update::BgpUpdateMessage;
use netgauze_iana::address_family::{AddressFamily, AddressType};
use netgauze_parse_utils::WritablePdu;

use super::decode::{HEADER, MAX_MESSAGE};
use super::error::Notification;
use crate::base::Family;
use crate::config::{Attributes, BgpSession};

/// Stands in for an AS number that does not fit two bytes (RFC 6793).
const AS_TRANS: u16 = 23456;
const DEFAULT_LOCAL_PREFERENCE: u32 = 100;

/// How one session's routes of one family are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub family: Family,
    /// Never IPv4 for IPv6 routes.
    pub next_hop: IpAddr,
    pub local_as: u32,
    pub internal: bool,
    pub four_octet_as: bool,
}

/// Offers both families, whatever is announced now, so that a new VIP never needs a new session.
pub fn open(settings: &BgpSession, router_id: Ipv4Addr, extended_next_hop: bool, out: &mut Vec<u8>) {
    let families = [AddressType::Ipv4Unicast, AddressType::Ipv6Unicast];
    let mut capabilities = Vec::from(
        families.map(|family| BgpCapability::MultiProtocolExtensions(MultiProtocolExtensionsCapability::new(family))),
    );
    capabilities.push(BgpCapability::RouteRefresh);
    capabilities.push(BgpCapability::FourOctetAs(FourOctetAsCapability::new(settings.local_as)));
    if extended_next_hop {
        let encoding = ExtendedNextHopEncoding::new(AddressType::Ipv4Unicast, AddressFamily::IPv6);
        capabilities.push(BgpCapability::ExtendedNextHopEncoding(ExtendedNextHopEncodingCapability::new([encoding])));
    }
    if let Some(time) = settings.graceful_restart {
        // Forwarding is always preserved: the kernel does it, and the address outlasts the restart time.
        let preserved = families.map(|family| GracefulRestartAddressFamily::new(true, family));
        let capability = GracefulRestartCapability::new(false, false, time.as_secs() as u16, preserved);
        capabilities.push(BgpCapability::GracefulRestartCapability(capability));
    }
    let parameters = [BgpOpenMessageParameter::new_capabilities(capabilities)];
    let hold_time = settings.hold_time.as_secs() as u16;
    write(&BgpMessage::Open(BgpOpenMessage::new(two_octets(settings.local_as), hold_time, router_id, parameters)), out);
}

pub fn keepalive(out: &mut Vec<u8>) {
    write(&BgpMessage::KeepAlive, out);
}

pub fn notification(notification: &Notification, out: &mut Vec<u8>) {
    out.extend([0xff; 16]);
    out.extend(((HEADER + 2 + notification.data.len()) as u16).to_be_bytes());
    out.extend([3, notification.code, notification.subcode]);
    out.extend(&notification.data);
}

pub fn announce(path: &Path, attributes: &Attributes, vips: &[IpAddr], out: &mut Vec<u8>) {
    pack(path.family, vips, out, |vips| {
        let mut values = describe(path, attributes);
        let reach = match (path.next_hop, path.family) {
            (IpAddr::V4(next_hop), _) => {
                values.insert(2, Value::NextHop(NextHop::new(next_hop)));
                return BgpUpdateMessage::new([], flagged(values), prefixes_v4(vips));
            }
            (IpAddr::V6(hop), Family::V4) => {
                MpReach::Ipv4Unicast { next_hop: hop.into(), next_hop_local: link_local(hop), nlri: prefixes_v4(vips) }
            }
            (IpAddr::V6(hop), Family::V6) => {
                MpReach::Ipv6Unicast { next_hop_global: hop, next_hop_local: link_local(hop), nlri: prefixes_v6(vips) }
            }
        };
        // RFC 7606 section 5.1 puts it first.
        values.insert(0, Value::MpReach(reach));
        BgpUpdateMessage::new([], flagged(values), [])
    });
}

pub fn withdraw(family: Family, vips: &[IpAddr], out: &mut Vec<u8>) {
    pack(family, vips, out, |vips| withdrawal(family, vips));
}

/// A withdrawal of nothing says that the first routes are complete (RFC 4724 section 2).
pub fn end_of_rib(family: Family, out: &mut Vec<u8>) {
    write(&BgpMessage::Update(withdrawal(family, &[])), out);
}

fn withdrawal(family: Family, vips: &[IpAddr]) -> BgpUpdateMessage {
    match family {
        Family::V4 => BgpUpdateMessage::new(prefixes_v4(vips), [], []),
        Family::V6 => {
            let unreach = Value::MpUnreach(MpUnreach::Ipv6Unicast { nlri: prefixes_v6(vips) });
            BgpUpdateMessage::new([], flagged(vec![unreach]), [])
        }
    }
}

/// Writes as few messages as hold the VIPs.
fn pack(family: Family, vips: &[IpAddr], out: &mut Vec<u8>, update: impl Fn(&[IpAddr]) -> BgpUpdateMessage) {
    let prefix = if family == Family::V4 { 1 + 4 } else { 1 + 16 };
    let room = MAX_MESSAGE - BgpMessage::Update(update(&[])).len();
    for vips in vips.chunks(room / prefix) {
        write(&BgpMessage::Update(update(vips)), out);
    }
}

/// Every attribute but the next hop, in the order of their type codes.
fn describe(path: &Path, attributes: &Attributes) -> Vec<Value> {
    let hops = usize::from(attributes.prepend) + 1;
    let external = !path.internal;
    let wide = Vec::from_iter(external.then(|| As4PathSegment::new(AsSequence, vec![path.local_as; hops])));
    let narrow = external.then(|| As2PathSegment::new(AsSequence, vec![two_octets(path.local_as); hops]));
    let as_path = match path.four_octet_as {
        true => AsPath::as4_path_segments(wide.clone()),
        false => AsPath::as2_path_segments(Vec::from_iter(narrow)),
    };
    let mut values = vec![Value::Origin(Origin::IGP), Value::AsPath(as_path)];
    values.extend(attributes.med.map(|med| Value::MultiExitDiscriminator(MultiExitDiscriminator::new(med))));
    if path.internal {
        let preference = attributes.local_preference.unwrap_or(DEFAULT_LOCAL_PREFERENCE);
        values.push(Value::LocalPreference(LocalPreference::new(preference)));
    }
    if !attributes.communities.is_empty() {
        let communities = Vec::from_iter(attributes.communities.iter().map(|&value| Community::new(value)));
        values.push(Value::Communities(Communities::new(communities)));
    }
    if external && !path.four_octet_as && path.local_as > u16::MAX.into() {
        values.push(Value::As4Path(As4Path::new(wide)));
    }
    if !attributes.large_communities.is_empty() {
        let large = Vec::from_iter(attributes.large_communities.iter().map(|&[a, b, c]| LargeCommunity::new(a, b, c)));
        values.push(Value::LargeCommunities(LargeCommunities::new(large)));
    }
    values
}

/// Gives each attribute the flags of its type. Lists that may pass 255 bytes get a two-byte length.
fn flagged(values: Vec<Value>) -> Vec<PathAttribute> {
    let flag = |value: Value| {
        let (optional, transitive, long) = match value {
            Value::MpReach(_) | Value::MpUnreach(_) => (true, false, true),
            Value::Communities(_) | Value::LargeCommunities(_) | Value::As4Path(_) => (true, true, true),
            Value::MultiExitDiscriminator(_) => (true, false, false),
            _ => (false, true, false),
        };
        PathAttribute::from(optional, transitive, false, long, value).expect("the flags are those of the type")
    };
    values.into_iter().map(flag).collect()
}

/// An unnumbered session has only a link-local address, which then fills both places of the next hop.
fn link_local(next_hop: Ipv6Addr) -> Option<Ipv6Addr> {
    next_hop.is_unicast_link_local().then_some(next_hop)
}

fn prefixes_v4(vips: &[IpAddr]) -> Box<[Ipv4UnicastAddress]> {
    let prefix = |vip: &IpAddr| match *vip {
        IpAddr::V4(vip) => Ipv4Unicast::from_net(vip.into()).ok().map(Ipv4UnicastAddress::new_no_path_id),
        IpAddr::V6(_) => None,
    };
    vips.iter().filter_map(prefix).collect()
}

fn prefixes_v6(vips: &[IpAddr]) -> Box<[Ipv6UnicastAddress]> {
    let prefix = |vip: &IpAddr| match *vip {
        IpAddr::V4(_) => None,
        IpAddr::V6(vip) => Ipv6Unicast::from_net(vip.into()).ok().map(|net| Ipv6UnicastAddress::new(None, net)),
    };
    vips.iter().filter_map(prefix).collect()
}

fn two_octets(asn: u32) -> u16 {
    asn.try_into().unwrap_or(AS_TRANS)
}

fn write(message: &BgpMessage, out: &mut Vec<u8>) {
    message.write(out).expect("a message of vipd's own is valid, and memory takes any write");
}
