//! Which of this node's links each address belongs on, and so in which election.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::driver::services::Plan;
use crate::net::placement::{Site, Sites};
use crate::net::topology::{Topology, prefixes_of};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// On the link with this index.
    Link(u32),
    /// This node has no link for it, for this reason.
    Missing(String),
    /// It is for the nodes of another subnet or link.
    Elsewhere,
}

pub struct Places {
    sites: Sites,
    /// An address of the first pool.
    pool: Option<IpAddr>,
}

impl Places {
    pub fn new(sites: Sites, pool: Option<IpAddr>) -> Self {
        Self { sites, pool }
    }

    pub fn of(Plan { settings, .. }: &Plan) -> Self {
        let sites = Sites::new(settings.interface.clone(), settings.fallback_interface.clone());
        Self::new(sites, settings.first_address_on_link())
    }

    /// Returns whether anything has changed.
    pub fn update(&mut self, topology: &Topology) -> bool {
        self.sites.update(topology)
    }

    /// The link's sites for IPv4 and IPv6, unless it has gone, has no ARP and NDP, or has become another link's port.
    pub fn sites_at(&self, link: u32) -> Option<&[Site; 2]> {
        self.sites.at(link)
    }

    /// The link whose election always runs, and whose leader writes to the Services.
    pub fn home_name(&self) -> Option<&str> {
        self.sites.election_link(self.pool)
    }

    pub fn home(&self) -> Place {
        self.link_named(self.home_name())
    }

    /// `named` is the link that the address's Service names.
    pub fn find(&self, address: IpAddr, named: Option<&str>) -> Place {
        let link = match named {
            Some("auto") => self.sites.choose(address),
            named => self.sites.unless_without_arp(named).or_else(|| self.sites.link_for(address)),
        };
        // A leader must know the address even if it has no route in that family, as its members may have one.
        self.link_named(link.or(self.home_name()))
    }

    /// The links for an IPv4 and an IPv6 address that lies in no subnet.
    pub fn uplinks(&self) -> impl Iterator<Item = u32> {
        let in_no_subnet = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        in_no_subnet.into_iter().filter_map(|address| self.find(address, None).link())
    }

    /// The node's subnet that contains the address, with the index of its link.
    pub fn subnet_of(&self, address: IpAddr) -> Option<(IpNet, u32)> {
        let (subnet, name) = self.sites.subnet_of(address)?;
        Some((subnet, self.sites.on(name, false)?.index))
    }

    /// The node's IPv4 address on the link, or else its IPv6 address.
    pub fn own_address(&self, link: u32) -> Option<IpAddr> {
        self.sites_at(link)?.iter().find_map(|site| site.own)
    }

    /// Whether the link is a second NIC in the subnet of the home link, or of one with a lower index.
    pub fn is_second_in_subnet(&self, link: u32, topology: &Topology) -> bool {
        let home = self.home().link();
        let comes_first = |other: u32| Some(other) == home || other < link;
        let mut subnets = self.own_address(link).into_iter().flat_map(prefixes_of).map(|net| topology.links_in(net));
        let sharers = subnets.find_map(|links| {
            let links = Vec::from_iter(links.map(|it| it.index));
            links.contains(&link).then_some(links)
        });
        Some(link) != home && sharers.into_iter().flatten().any(comes_first)
    }

    fn link_named(&self, name: Option<&str>) -> Place {
        match name.map(|name| (name, self.sites.on(name, false))) {
            Some((_, Some(site))) => Place::Link(site.index),
            Some((name, None)) => Place::Missing(format!("{name} is missing, or has no ARP and NDP")),
            None => Place::Missing("no link's subnet will do, and there is no default route: set --interface".into()),
        }
    }
}

impl Place {
    pub fn link(&self) -> Option<u32> {
        if let Self::Link(link) = self { Some(*link) } else { None }
    }
}
