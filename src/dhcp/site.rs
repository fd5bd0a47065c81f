//! What a client must know of the node: where its frames come from, and which addresses would harm the node.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressFlags;

use crate::base::{BootTime, Family, Mac};
use crate::config::parse;
use crate::net::IPVS_LINK;
use crate::net::topology::{Link, Topology};

const READ_AGAIN_AFTER: Duration = Duration::from_secs(1);

thread_local! {
    /// All sites share one reading, since each Service can name a link of its own.
    static READING: RefCell<Option<(BootTime, io::Result<Topology>)>> = const { RefCell::new(None) };
}

/// The link, as seen in one family.
#[derive(Clone, Copy)]
pub struct Port {
    pub index: u32,
    pub mac: Mac,
    /// Only and always for IPv6.
    pub link_local: Option<Ipv6Addr>,
    /// The node has an address there that expires, or none yet, so it probably has a DHCP client of its own.
    pub has_own_lease: bool,
}

pub struct Site {
    family: Family,
    /// The link's name.
    pub link: String,
    /// The error says why nothing can be sent.
    pub port: Result<Port, String>,
    own: BTreeSet<IpAddr>,
    gateways: Vec<IpAddr>,
    subnets: BTreeSet<IpNet>,
    other_subnets: BTreeSet<IpNet>,
}

impl Site {
    pub fn new(topology: &Topology, name: Option<&str>, family: Family) -> Self {
        let link = name.map_or_else(|| default_link(topology, family), |name| topology.link_named(name));
        let link = link.map(|link| topology.above(link));
        let name = link.map_or(name.unwrap_or_default(), |link| &link.name);
        let (mut own, mut subnets, mut other_subnets) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        let (mut link_local, mut lasts) = (None, Vec::new());
        for (its_link, address) in topology.all_addresses().filter(|(_, it)| Family::of(it.net.addr()) == family) {
            // kube-proxy's and kube-vip's copies of a leased address are not the node's own. kube-vip deprecates its.
            if address.is_vipds() || address.flags.contains(AddressFlags::Deprecated) || its_link.name == IPVS_LINK {
                continue;
            }
            own.insert(address.net.addr());
            match address.net.addr() {
                _ if link.is_none_or(|link| link.index != its_link.index) => other_subnets.extend(address.subnet()),
                IpAddr::V6(own) if own.is_unicast_link_local() => {
                    link_local = link_local.or(address.is_usable().then_some(own));
                }
                _ => {
                    subnets.extend(address.subnet());
                    lasts.push(address.flags.contains(AddressFlags::Permanent));
                }
            }
        }
        let has_own_lease = lasts.is_empty() || lasts.contains(&false);
        let port = match link.map(|link| (link, link.mac.filter(|_| link.infiniband.is_none()))) {
            None if name.is_empty() => Err("there is no default route to choose a link by, so name one".into()),
            None => Err(format!("there is no link named {name}")),
            Some((_, None)) => Err(format!("{name} is not an Ethernet link, which DHCP needs")),
            Some((link, _)) if !link.has_carrier() => Err(format!("{name} has no carrier")),
            Some(_) if family == Family::V6 && link_local.is_none() => {
                Err(format!("{name} has no link-local IPv6 address"))
            }
            Some((link, Some(mac))) => Ok(Port { index: link.index, mac, link_local, has_own_lease }),
        };
        let gateways = topology.default_routes.iter().filter_map(|route| route.gateway).collect();
        Self { family, link: name.to_owned(), port, own, gateways, subnets, other_subnets }
    }

    /// The error completes "the server gives this address, which".
    pub fn admit(&self, address: IpAddr) -> Result<(), String> {
        let subnet = self.subnets.iter().find(|subnet| subnet.contains(&address));
        let is_special = match address {
            IpAddr::V4(address) => address.is_link_local() || !(1..240).contains(&address.octets()[0]),
            IpAddr::V6(address) => address.is_unicast_link_local() || address.segments()[0] == 0,
        };
        let is_edge =
            |subnet: &IpNet| address == subnet.network() || address.is_ipv4() && address == subnet.broadcast();
        // A link often has IPv6 prefixes in which the node has no address.
        let is_elsewhere = self.family == Family::V4 && !self.subnets.is_empty()
            || self.other_subnets.iter().any(|subnet| subnet.contains(&address));
        let why = match address {
            _ if Family::of(address) != self.family => "is of the other family",
            _ if is_special || parse::unicast(&address.to_string()).is_err() || subnet.is_some_and(is_edge) => {
                "is not an address that a host can have"
            }
            _ if self.own.contains(&address) => "is this node's own address",
            _ if self.gateways.contains(&address) => "is the gateway's address",
            _ if subnet.is_none() && is_elsewhere => "is in none of the link's subnets",
            _ => return Ok(()),
        };
        Err(why.into())
    }
}

/// The default route's link, in this family if there is such a route, or else the only link with neighbours.
fn default_link(topology: &Topology, family: Family) -> Option<&Link> {
    let route = topology.default_routes.iter().min_by_key(|route| route.is_ipv6() != (family == Family::V6));
    let mut links = topology.links.values().filter(|it| it.has_neighbours() && it.has_carrier() && !it.is_port);
    route.and_then(|route| topology.links.get(&route.link)).or_else(|| links.next().filter(|_| links.next().is_none()))
}

/// A [`Site`] that is read again when it is used and no longer recent.
pub struct RecentSite {
    link: Option<String>,
    family: Family,
    latest: Option<(BootTime, Site)>,
}

impl RecentSite {
    pub fn new(link: Option<&str>, family: Family) -> Self {
        Self { link: link.map(str::to_owned), family, latest: None }
    }

    pub fn get(&mut self, now: BootTime) -> &Site {
        self.latest.take_if(|(read, _)| now - *read >= READ_AGAIN_AFTER);
        let (link, family) = (self.link.as_deref(), self.family);
        &self.latest.get_or_insert_with(|| read_site(link, family, now)).1
    }
}

/// Also returns when the node's links were read.
fn read_site(link: Option<&str>, family: Family, now: BootTime) -> (BootTime, Site) {
    READING.with_borrow_mut(|reading| {
        reading.take_if(|(read, _)| now - *read >= READ_AGAIN_AFTER);
        let (read, topology) = &*reading.get_or_insert_with(|| (now, Topology::read()));
        let site = match topology {
            Ok(topology) => Site::new(topology, link, family),
            Err(error) => Site {
                port: Err(format!("cannot list the node's links: {error}")),
                ..Site::new(&Topology::default(), link, family)
            },
        };
        (*read, site)
    })
}
