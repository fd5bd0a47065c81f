//! Reads the [`Topology`] from the kernel, and keeps it up to date from rtnetlink's messages.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use rtnetlink::packet_core::{NLM_F_REPLACE, NlasIterator};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressFlags, AddressHeader};
use rtnetlink::packet_route::link::{LinkFlags, LinkHeader, LinkLayerType};

use super::{
    ADDRESS_MARK, Address, Change, Link, Route, SERVICE_METRIC, SERVICE_METRIC_MASK, SUBNET_METRIC, Topology, routes,
    service_metric,
};
use crate::base::Mac;
use crate::config::Installation;
use crate::net::netlink::{Message, Netlink, attribute, ip_address, number};
use crate::wire::infiniband::{LinkAddress, Port};

pub const IFA_RT_PRIORITY: u16 = 9;
const IFA_PROTO: u16 = 11;
const IFLA_INET6_CONF: u16 = 2;
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_FORWARDING: u16 = 2;
const NETCONF_HEADER_LEN: usize = 4;
const LINK_HEADER_LEN: usize = 16;
const ADDRESS_HEADER_LEN: usize = 8;

impl Topology {
    pub fn read() -> io::Result<Self> {
        let netlink = Netlink::route()?;
        let mut topology = Self::default();
        // A list has gaps if it changes while it is read. A node whose links never stop changing must still start.
        for _ in 0..5 {
            topology = Self::default();
            let mut dump = |kind, request: &[u8]| netlink.dump(kind, request, |message| _ = topology.apply(message));
            let links = dump(libc::RTM_GETLINK, &[0; LINK_HEADER_LEN])?;
            let addresses = dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER_LEN])?;
            if links && addresses {
                break;
            }
        }
        topology.default_routes = routes::defaults(&topology)?;
        Ok(topology)
    }

    /// Returns `None` if nothing that is kept here has changed, as when an address's lifetime is refreshed.
    pub fn apply(&mut self, message: Message<'_>) -> Option<Change> {
        match message.kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => self.apply_link(message),
            libc::RTM_NEWADDR | libc::RTM_DELADDR => self.apply_address(message),
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => self.apply_route(message),
            libc::RTM_NEWNETCONF => self.apply_ipv6_settings(message),
            _ => None,
        }
    }

    fn apply_link(&mut self, message: Message<'_>) -> Option<Change> {
        let header = LinkHeader::parse(message.payload).ok()?;
        let attributes = message.payload.get(LINK_HEADER_LEN..)?;
        // Bridges use the same messages for their ports' state.
        if header.interface_family != AddressFamily::Unspec {
            return None;
        }
        // The kernel removes a link's IPv4 routes without a notification.
        let is_down = message.kind == libc::RTM_DELLINK || !header.flags.contains(LinkFlags::Up);
        let lost_routes = is_down && self.remove_routes(|route| route.link == header.index);
        if message.kind == libc::RTM_DELLINK {
            return self.remove_link(header.index).then_some(Change::Link(header.index));
        }
        // Wireless drivers send events that have a name and little else.
        let carrier_changes = number(attribute(attributes, libc::IFLA_CARRIER_CHANGES)?)?;
        let name = attribute(attributes, libc::IFLA_IFNAME)?;
        let mac = attribute(attributes, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()).map(Mac);
        let long_address = |kind| Some(LinkAddress(attribute(attributes, kind)?.try_into().ok()?));
        let addresses = long_address(libc::IFLA_ADDRESS).zip(long_address(libc::IFLA_BROADCAST));
        let infiniband = addresses.filter(|_| header.link_layer_type == LinkLayerType::Infiniband);
        let infiniband = infiniband.map(|(address, broadcast)| Port { address, broadcast });
        let changed = self.set_link(Link {
            index: header.index,
            name: text(name),
            alternative_names: alternative_names(attributes),
            mac: mac
                .filter(|_| header.link_layer_type == LinkLayerType::Ether)
                .or(infiniband.map(|port| port.address.mac())),
            infiniband,
            flags: header.flags,
            is_port: attribute(attributes, libc::IFLA_MASTER).is_some(),
            master: master(attributes),
            forwards_ipv6: forwards_ipv6(attributes).unwrap_or(false),
            carrier_changes,
            ..Link::default()
        });
        (changed || lost_routes).then_some(Change::Link(header.index))
    }

    fn apply_ipv6_settings(&mut self, message: Message<'_>) -> Option<Change> {
        let attributes = message.payload.get(NETCONF_HEADER_LEN..)?;
        let link = self.links.get_mut(&number(attribute(attributes, NETCONFA_IFINDEX)?)?)?;
        let forwards = number(attribute(attributes, NETCONFA_FORWARDING)?)? != 0;
        (std::mem::replace(&mut link.forwards_ipv6, forwards) != forwards).then_some(Change::Link(link.index))
    }

    fn apply_address(&mut self, message: Message<'_>) -> Option<Change> {
        let header = AddressHeader::parse(message.payload).ok()?;
        let attributes = message.payload.get(ADDRESS_HEADER_LEN..)?;
        let local = attribute(attributes, libc::IFA_LOCAL).or_else(|| attribute(attributes, libc::IFA_ADDRESS))?;
        let flags = attribute(attributes, libc::IFA_FLAGS).and_then(number).unwrap_or(header.flags.bits().into());
        let metric = attribute(attributes, IFA_RT_PRIORITY).and_then(number);
        let address = Address {
            net: IpNet::new(ip_address(local)?, header.prefix_len).ok()?,
            flags: AddressFlags::from_bits_retain(flags),
            global: u8::from(header.scope) < libc::RT_SCOPE_LINK,
            marked: attribute(attributes, IFA_PROTO) == Some(&[ADDRESS_MARK]) || metric == Some(SUBNET_METRIC),
        };
        let (link, ip) = (header.index, address.net.addr());
        let change = |is_vipds| Change::Address { link, address: ip, is_vipds };
        let after = (message.kind == libc::RTM_NEWADDR).then_some(address);
        if after.is_some()
            && address.is_host_prefix()
            && metric.is_some_and(|it| it & SERVICE_METRIC_MASK == SERVICE_METRIC)
        {
            return self.add_service(ip, link).then_some(change(true));
        }
        let was_a_services = address.is_host_prefix() && self.services.remove(&(ip, link));
        let before = self.set_address(link, address.net, after);
        if before == after {
            return was_a_services.then_some(change(true));
        }
        // IPv4 routes also go without a notification when their link loses its last address.
        let was_last = ip.is_ipv4() && after.is_none() && self.links.get(&link)?.addresses.iter().all(Address::is_ipv6);
        if was_last && self.remove_routes(|route| !route.is_ipv6() && route.link == link) {
            return Some(Change::Link(link));
        }
        Some(change(before.iter().chain(&after).all(Address::is_vipds)))
    }

    /// Returns whether there were any to remove.
    fn remove_routes(&mut self, is_gone: impl Fn(&Route) -> bool) -> bool {
        let before = self.default_routes.len();
        self.default_routes.retain(|route| !is_gone(route));
        self.default_routes.len() < before
    }

    fn apply_route(&mut self, message: Message<'_>) -> Option<Change> {
        let route = Route::parse(message.payload).filter(Route::is_default)?;
        let before = self.default_routes.clone();
        let replaces = message.flags & NLM_F_REPLACE != 0;
        self.remove_routes(|known| *known == route || replaces && (known.to, known.metric) == (route.to, route.metric));
        if message.kind == libc::RTM_NEWROUTE {
            self.default_routes.push(route);
            self.default_routes.sort_by_key(|route| route.metric);
        } else if route.is_ipv6()
            // It may have hidden a route with a higher metric, or have been only the first of several next hops.
            && let Ok(routes) = routes::defaults(self)
        {
            self.default_routes = routes;
        }
        (self.default_routes != before).then_some(Change::DefaultRoute)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}

fn alternative_names(attributes: &[u8]) -> Vec<String> {
    let properties = NlasIterator::new(attribute(attributes, libc::IFLA_PROP_LIST).unwrap_or_default());
    properties
        .map_while(Result::ok)
        .filter(|it| it.kind() == libc::IFLA_ALT_IFNAME)
        .map(|it| text(it.value()))
        .collect()
}

/// A VRF's port keeps its own addresses, and the master of an Open vSwitch port is not its bridge.
fn master(attributes: &[u8]) -> Option<u32> {
    let kind = text(attribute(attribute(attributes, libc::IFLA_LINKINFO)?, libc::IFLA_INFO_SLAVE_KIND)?);
    number(attribute(attributes, libc::IFLA_MASTER)?).filter(|_| matches!(&*kind, "bridge" | "bond" | "team"))
}

/// It is the first of the link's IPv6 settings.
fn forwards_ipv6(attributes: &[u8]) -> Option<bool> {
    let ipv6 = attribute(attribute(attributes, libc::IFLA_AF_SPEC)?, libc::AF_INET6 as u16)?;
    Some(number(attribute(ipv6, IFLA_INET6_CONF)?.get(..4)?)? != 0)
}

/// A Service's address on a link, and what is left of its lifetime.
pub struct Lifetime {
    pub address: IpAddr,
    pub link: u32,
    pub left: Duration,
}

pub fn service_lifetimes(installation: Installation) -> io::Result<Vec<Lifetime>> {
    let parse = |message: Message<'_>| {
        let attributes = message.payload.get(ADDRESS_HEADER_LEN..)?;
        attribute(attributes, IFA_RT_PRIORITY)
            .and_then(number)
            .filter(|metric| *metric == service_metric(installation))?;
        // The preferred lifetime comes first, and then the valid one.
        let seconds = number(attribute(attributes, libc::IFA_CACHEINFO)?.get(4..8)?)?;
        Some(Lifetime {
            address: ip_address(attribute(attributes, libc::IFA_ADDRESS)?)?,
            link: AddressHeader::parse(message.payload).ok()?.index,
            left: Duration::from_secs(seconds.into()),
        })
    };
    let mut lifetimes = Vec::new();
    Netlink::route()?.dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER_LEN], |message| lifetimes.extend(parse(message)))?;
    Ok(lifetimes)
}
