//! Reads routes from the kernel. A node may have a million, and no filter selects the default ones.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use rtnetlink::packet_core::Emitable;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteType};

use super::Topology;
use crate::net::netlink::{Netlink, attribute, ip_address, number};
use crate::net::sys;

pub const HEADER_LEN: usize = 12;
const NEXT_HOP_HEADER_LEN: usize = 8;
/// The most IPv6 routes that are read in search of the default ones.
pub(super) const MAX_LISTED: usize = 2000;
/// The IETF keeps this address's range in reserve, so only a default route should lead to it.
const UNASSIGNED: Ipv6Addr = Ipv6Addr::new(0x4000, 0, 0, 0, 0, 0, 0, 1);

/// A unicast route of the main table. Of several next hops, it has only the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub to: IpNet,
    pub metric: u32,
    pub link: u32,
    /// `None` also if the gateway is of the other family.
    pub gateway: Option<IpAddr>,
    /// It has no gateway of either family.
    pub is_direct: bool,
}

impl Route {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (header, attributes) = (RouteHeader::parse(payload).ok()?, payload.get(HEADER_LEN..)?);
        let anywhere: IpAddr = match (header.address_family, header.table, header.kind) {
            (AddressFamily::Inet, libc::RT_TABLE_MAIN, RouteType::Unicast) => Ipv4Addr::UNSPECIFIED.into(),
            (AddressFamily::Inet6, libc::RT_TABLE_MAIN, RouteType::Unicast) => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let (link, hop) = match attribute(attributes, libc::RTA_MULTIPATH) {
            Some(hops) => {
                let first = hops.get(..usize::from(u16::from_ne_bytes(*hops.first_chunk()?)))?;
                (first.get(4..NEXT_HOP_HEADER_LEN)?, first.get(NEXT_HOP_HEADER_LEN..)?)
            }
            None => (attribute(attributes, libc::RTA_OIF)?, attributes),
        };
        let to = attribute(attributes, libc::RTA_DST).and_then(ip_address).unwrap_or(anywhere);
        let gateway = attribute(hop, libc::RTA_GATEWAY).and_then(ip_address);
        Some(Self {
            to: IpNet::new(to, header.destination_prefix_length).ok()?,
            metric: attribute(attributes, libc::RTA_PRIORITY).and_then(number).unwrap_or(0),
            link: number(link)?,
            gateway,
            is_direct: gateway.is_none() && attribute(hop, libc::RTA_VIA).is_none(),
        })
    }

    pub fn is_ipv6(&self) -> bool {
        self.to.addr().is_ipv6()
    }

    pub fn is_default(&self) -> bool {
        self.to.prefix_len() == 0
    }
}

/// The default routes of both families, with the lowest metric first. The time does not grow with the other routes.
pub fn defaults(topology: &Topology) -> io::Result<Vec<Route>> {
    let mut routes = Vec::new();
    // The kernel lists IPv4 routes in the order of their destination, so the default ones come first.
    list(&main_table(AddressFamily::Inet), |payload| {
        let route = Route::parse(payload);
        routes.extend(route.filter(Route::is_default));
        let is_main = RouteHeader::parse(payload).is_ok_and(|header| header.table == libc::RT_TABLE_MAIN);
        let to = payload.get(HEADER_LEN..).and_then(|attributes| attribute(attributes, libc::RTA_DST));
        !is_main || to.is_none_or(|to| to == [0; 4])
    })?;

    // It lists an IPv6 route after all that are narrower, so the default ones come last.
    let (mut ipv6, mut listed) = (Vec::new(), 0);
    list(&main_table(AddressFamily::Inet6), |payload| {
        ipv6.extend(Route::parse(payload).filter(|route| route.is_ipv6() && route.is_default()));
        listed += 1;
        listed < MAX_LISTED
    })?;
    routes.extend(if listed < MAX_LISTED { ipv6 } else { look_up_ipv6_defaults(topology)? });
    routes.sort_by_key(|route| route.metric);
    Ok(routes)
}

/// Asks which route the kernel would take through each link. That finds only the best default route of each.
fn look_up_ipv6_defaults(topology: &Topology) -> io::Result<Vec<Route>> {
    let (netlink, mut buffer) = (Netlink::route()?, [0; 8192]);
    let look_up = |&link: &u32| {
        let mut request = RouteMessage::default();
        request.header.address_family = AddressFamily::Inet6;
        request.header.flags = RouteFlags::FibMatch;
        request.attributes = vec![RouteAttribute::Destination(UNASSIGNED.into()), RouteAttribute::Oif(link)];
        Route::parse(netlink.get(libc::RTM_GETROUTE, &request, &mut buffer).ok()?).filter(Route::is_default)
    };
    Ok(topology.links.keys().filter_map(look_up).collect())
}

/// The routes that lead to any of these addresses. It reads the whole main table, so keep it off the elections' threads.
pub fn leading_to(addresses: &[IpAddr]) -> io::Result<Vec<Route>> {
    let mut routes = Vec::new();
    list(&main_table(AddressFamily::Unspec), |payload| {
        routes.extend(Route::parse(payload).filter(|route| addresses.iter().any(|address| route.to.contains(address))));
        true
    })?;
    Ok(routes)
}

/// Whether a table has a route of this protocol through this link.
pub fn any_through(link: u32, table: u32, protocol: u8) -> io::Result<bool> {
    let mut filter = RouteMessage::default();
    filter.header.protocol = protocol.into();
    filter.attributes = vec![RouteAttribute::Table(table), RouteAttribute::Oif(link)];
    let mut found = false;
    list(&filter, |payload| {
        let through = payload.get(HEADER_LEN..).and_then(|attributes| attribute(attributes, libc::RTA_OIF));
        found = through.and_then(number) == Some(link)
            && RouteHeader::parse(payload).is_ok_and(|header| header.protocol == filter.header.protocol);
        !found
    })?;
    Ok(found)
}

fn main_table(family: AddressFamily) -> RouteMessage {
    let mut filter = RouteMessage::default();
    filter.header.address_family = family;
    filter.header.table = libc::RT_TABLE_MAIN;
    filter
}

/// Gives routes to `wants_more` until it returns false. Kernels before 4.20 filter them only by family.
fn list(filter: &RouteMessage, mut wants_more: impl FnMut(&[u8]) -> bool) -> io::Result<()> {
    // Only closing its socket ends a list early.
    let netlink = Netlink::route()?;
    let _ = sys::filter_netlink_dumps(&netlink);
    let mut request = vec![0; filter.buffer_len()];
    filter.emit(&mut request);
    match netlink.dump_while(libc::RTM_GETROUTE, &request, |message| wants_more(message.payload)) {
        // A table exists only once it has had a route.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.map(drop),
    }
}
