//! Which of this node's links each address belongs on, and so in which election.

use std::net::IpAddr;

use crate::driver::services::Plan;
use crate::net::placement::{Site, Sites};
use crate::net::topology::Topology;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// On the link with this index.
    Link(u32),
    /// This node has no link for it, for this reason.
    Missing(String),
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
