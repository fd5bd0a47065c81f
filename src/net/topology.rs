//! The node's links, addresses and default routes, kept up to date from rtnetlink's messages.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use rtnetlink::packet_core::NLM_F_REPLACE;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressFlags, AddressHeader};
use rtnetlink::packet_route::link::{LinkFlags, LinkHeader, LinkLayerType};
use rtnetlink::packet_route::route::{RouteHeader, RouteType};

use super::netlink::{Message, Netlink, attribute};
use crate::base::Mac;

/// vipd's `IFA_PROTO`, which `ip address` shows as `proto 0x76`.
pub const ADDRESS_MARK: u8 = b'v';

/// The metric of a Service's address, which tells it from a group's VIP. A host prefix has no route for it to affect,
/// and unlike a protocol it is kept by kernels since 4.18.
pub const SERVICE_METRIC: u32 = 7446;

pub const IFA_RT_PRIORITY: u16 = 9;
const IFA_PROTO: u16 = 11;
const LINK_HEADER_LEN: usize = 16;
const ADDRESS_HEADER_LEN: usize = 8;
pub const ROUTE_HEADER_LEN: usize = 12;
const NEXT_HOP_HEADER_LEN: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub links: BTreeMap<u32, Link>,
    pub default_routes: Vec<DefaultRoute>,
    /// Services' addresses and their links. They may be thousands, so they are not among [`Link::addresses`].
    pub services: BTreeSet<(IpAddr, u32)>,
}

/// What one message changed in a [`Topology`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// The link came, went or changed. Its addresses and default routes may have gone too.
    Link(u32),
    Address {
        link: u32,
        address: IpAddr,
        /// The address is vipd's, before and after the change, so only the placement of that VIP can differ.
        is_vipds: bool,
    },
    DefaultRoute,
}

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// `None` unless it is an Ethernet link.
    pub mac: Option<Mac>,
    pub flags: LinkFlags,
    /// It is a port of a bridge or bond, so addresses belong elsewhere.
    pub is_port: bool,
    /// The kernel reports a quick loss and return of carrier as one event, in which only this has changed.
    pub carrier_changes: u32,
    pub addresses: Vec<Address>,
}

impl Link {
    pub fn has_carrier(&self) -> bool {
        self.flags.contains(LinkFlags::Up | LinkFlags::Running | LinkFlags::LowerUp)
    }

    /// Whether ARP and NDP work on it.
    pub fn has_neighbours(&self) -> bool {
        self.mac.is_some() && !self.flags.contains(LinkFlags::Noarp)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address with its prefix length.
    pub net: IpNet,
    pub flags: AddressFlags,
    pub global: bool,
    /// It has [`ADDRESS_MARK`], which kernels before 5.18 do not keep.
    pub marked: bool,
}

impl Address {
    pub fn is_host_prefix(&self) -> bool {
        self.net.prefix_len() == self.net.max_prefix_len()
    }

    /// Whether vipd added it. Kernels that drop the mark still show a shape that only vipd gives an address.
    pub fn is_vipds(&self) -> bool {
        let shape = self.flags & (AddressFlags::Deprecated | AddressFlags::Permanent);
        self.marked || (self.is_host_prefix() && shape == AddressFlags::Deprecated)
    }

    pub fn is_usable(&self) -> bool {
        !self.flags.intersects(AddressFlags::Tentative | AddressFlags::Dadfailed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DefaultRoute {
    pub ipv6: bool,
    pub metric: u32,
    pub link: u32,
    pub gateway: Option<IpAddr>,
}

impl Topology {
    pub fn read() -> io::Result<Self> {
        let netlink = Netlink::route()?;
        let mut topology = Self::default();
        // Gaps are rare, and a node whose links never stop changing must still start.
        for _ in 0..5 {
            topology = Self::default();
            let mut dump = |kind, request: &[u8]| netlink.dump(kind, request, |message| _ = topology.apply(message));
            let links = dump(libc::RTM_GETLINK, &[0; LINK_HEADER_LEN])?;
            let addresses = dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER_LEN])?;
            dump(libc::RTM_GETROUTE, &[0; ROUTE_HEADER_LEN])?;
            if links && addresses {
                break;
            }
        }
        Ok(topology)
    }

    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.values().find(|link| link.name == name)
    }

    pub fn owns(&self, mac: Mac) -> bool {
        self.links.values().any(|link| link.mac == Some(mac))
    }

    /// Returns `None` if nothing that is kept here has changed, as when an address's lifetime is refreshed.
    pub fn apply(&mut self, message: Message<'_>) -> Option<Change> {
        match message.kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => self.apply_link(message),
            libc::RTM_NEWADDR | libc::RTM_DELADDR => self.apply_address(message),
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => self.apply_route(message),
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
        // The kernel removes a link's IPv4 routes without a word.
        let is_down = message.kind == libc::RTM_DELLINK || !header.flags.contains(LinkFlags::Up);
        let lost_routes = is_down && self.remove_routes(|route| route.link == header.index);
        if message.kind == libc::RTM_DELLINK {
            return self.links.remove(&header.index).map(|link| Change::Link(link.index));
        }
        // Wireless drivers send events that have a name and little else.
        let carrier_changes = number(attribute(attributes, libc::IFLA_CARRIER_CHANGES)?)?;
        let name = attribute(attributes, libc::IFLA_IFNAME)?;
        let mac = attribute(attributes, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()).map(Mac);
        let link = self.links.entry(header.index).or_default();
        let state = |link: &Link| (link.name.clone(), link.mac, link.flags, link.is_port, link.carrier_changes);
        let before = state(link);
        *link = Link {
            index: header.index,
            name: String::from_utf8_lossy(name).trim_end_matches('\0').to_owned(),
            mac: mac.filter(|_| header.link_layer_type == LinkLayerType::Ether),
            flags: header.flags,
            is_port: attribute(attributes, libc::IFLA_MASTER).is_some(),
            carrier_changes,
            addresses: std::mem::take(&mut link.addresses),
        };
        (lost_routes || state(link) != before).then_some(Change::Link(header.index))
    }

    fn apply_address(&mut self, message: Message<'_>) -> Option<Change> {
        let header = AddressHeader::parse(message.payload).ok()?;
        let attributes = message.payload.get(ADDRESS_HEADER_LEN..)?;
        let local = attribute(attributes, libc::IFA_LOCAL).or_else(|| attribute(attributes, libc::IFA_ADDRESS))?;
        let flags = attribute(attributes, libc::IFA_FLAGS).and_then(number).unwrap_or(header.flags.bits().into());
        let address = Address {
            net: IpNet::new(ip_address(local)?, header.prefix_len).ok()?,
            flags: AddressFlags::from_bits_retain(flags),
            global: u8::from(header.scope) < libc::RT_SCOPE_LINK,
            marked: attribute(attributes, IFA_PROTO) == Some(&[ADDRESS_MARK]),
        };
        let metric = attribute(attributes, IFA_RT_PRIORITY).and_then(number);
        let key = (address.net.addr(), header.index);
        let change = |is_vipds| Change::Address { link: header.index, address: address.net.addr(), is_vipds };
        let is_new = message.kind == libc::RTM_NEWADDR;
        if is_new && address.is_host_prefix() && metric == Some(SERVICE_METRIC) {
            return self.services.insert(key).then_some(change(true));
        }
        let was_a_services = address.is_host_prefix() && self.services.remove(&key);
        let addresses = &mut self.links.get_mut(&header.index)?.addresses;
        let (before, after) = match (is_new, addresses.iter().position(|known| known.net == address.net)) {
            (true, Some(position)) => (Some(std::mem::replace(&mut addresses[position], address)), Some(address)),
            (true, None) => {
                addresses.push(address);
                (None, Some(address))
            }
            (false, position) => (position.map(|position| addresses.remove(position)), None),
        };
        if before == after {
            return was_a_services.then_some(change(true));
        }
        // IPv4 routes also go without a word when their link loses its last address.
        let was_last = key.0.is_ipv4() && !addresses.iter().any(|address| address.net.addr().is_ipv4());
        if was_last && self.remove_routes(|route| !route.ipv6 && route.link == header.index) {
            return Some(Change::Link(header.index));
        }
        Some(change(before.iter().chain(&after).all(Address::is_vipds)))
    }

    /// Returns whether there were any to remove.
    fn remove_routes(&mut self, is_gone: impl Fn(&DefaultRoute) -> bool) -> bool {
        let before = self.default_routes.len();
        self.default_routes.retain(|route| !is_gone(route));
        self.default_routes.len() < before
    }

    fn apply_route(&mut self, message: Message<'_>) -> Option<Change> {
        let header = RouteHeader::parse(message.payload).ok()?;
        let attributes = message.payload.get(ROUTE_HEADER_LEN..)?;
        if (header.destination_prefix_length, header.table, header.kind) != (0, libc::RT_TABLE_MAIN, RouteType::Unicast)
            || !matches!(header.address_family, AddressFamily::Inet | AddressFamily::Inet6)
        {
            return None;
        }
        let (link, hop) = match attribute(attributes, libc::RTA_MULTIPATH) {
            Some(hops) => {
                let first = hops.get(..usize::from(u16::from_ne_bytes(*hops.first_chunk()?)))?;
                (first.get(4..NEXT_HOP_HEADER_LEN)?, first.get(NEXT_HOP_HEADER_LEN..)?)
            }
            None => (attribute(attributes, libc::RTA_OIF)?, attributes),
        };
        let route = DefaultRoute {
            ipv6: header.address_family == AddressFamily::Inet6,
            metric: attribute(attributes, libc::RTA_PRIORITY).and_then(number).unwrap_or(0),
            link: number(link)?,
            gateway: attribute(hop, libc::RTA_GATEWAY).and_then(ip_address),
        };
        let before = self.default_routes.clone();
        let replaces = message.flags & NLM_F_REPLACE != 0;
        self.default_routes
            .retain(|known| *known != route && !(replaces && (known.ipv6, known.metric) == (route.ipv6, route.metric)));
        if message.kind == libc::RTM_NEWROUTE {
            self.default_routes.push(route);
            self.default_routes.sort_by_key(|route| route.metric);
        }
        (self.default_routes != before).then_some(Change::DefaultRoute)
    }
}

/// A Service's address on a link, and what is left of its lifetime.
pub struct Lifetime {
    pub address: IpAddr,
    pub link: u32,
    pub left: Duration,
}

pub fn service_lifetimes() -> io::Result<Vec<Lifetime>> {
    let parse = |message: Message<'_>| {
        let attributes = message.payload.get(ADDRESS_HEADER_LEN..)?;
        attribute(attributes, IFA_RT_PRIORITY).and_then(number).filter(|metric| *metric == SERVICE_METRIC)?;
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

pub fn number(bytes: &[u8]) -> Option<u32> {
    bytes.try_into().ok().map(u32::from_ne_bytes)
}

pub fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
