//! The node's links as `vipd doctor` sees them. Nothing here changes them, or needs a privilege.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressFlags;

use super::placement::{self, Placement};
use super::topology::{Link, Route, Topology, routes};
use super::{Error, Settings};
use crate::base::Mac;
use crate::config::vips::is_link_local;
use crate::election::Node;

pub struct Inspection {
    settings: Settings,
    topology: Topology,
    routes: Vec<Route>,
}

/// The link that vipd would choose for a VIP.
pub struct Home {
    pub index: u32,
    pub name: String,
    /// `None` while the link cannot send.
    pub me: Option<Node>,
    pub gateway: Option<IpAddr>,
    /// The link's own addresses in the VIP's family.
    pub addresses: Vec<IpNet>,
    /// The subnet that puts the VIP on this link.
    pub subnet: Option<IpNet>,
}

/// A VIP that something other than vipd has put on a link.
pub struct Stray {
    pub link: String,
    pub address: IpNet,
    pub is_permanent: bool,
}

impl Inspection {
    /// Reads all of the main table's routes, which may take a second.
    pub fn read(settings: Settings) -> io::Result<Self> {
        Ok(Self {
            routes: routes::leading_to(&Vec::from_iter(settings.addresses()))?,
            topology: Topology::read()?,
            settings,
        })
    }

    /// Why the daemon would refuse to start, its privileges aside.
    pub fn refusal(&self, routed: bool) -> Option<Error> {
        let verify = if routed { placement::verify_routed } else { placement::verify };
        verify(&self.settings, &self.topology).err()
    }

    /// What keeps the VIP off its link, in words.
    pub fn obstacle(&self, vip: IpAddr) -> Option<String> {
        let placement = self.place(vip);
        let lacks_family = placement.link().is_some_and(|link| vip.is_ipv6() && !self.topology.has_ipv6(link));
        placement.obstacle().or(lacks_family.then(|| "IPv6 is disabled on its link".to_owned()))
    }

    pub fn home(&self, vip: IpAddr) -> Option<Home> {
        let Placement { site, subnet: brought, .. } = self.place(vip);
        let site = site?;
        let link = self.topology.links.get(&site.index)?;
        let own = link.addresses.iter().filter(|address| address.global).map(|address| address.net);
        let addresses: Vec<_> = own.filter(|net| net.addr().is_ipv6() == vip.is_ipv6() && net.addr() != vip).collect();
        // DHCPv6 and some clouds give the node a host prefix, and its subnet as a route.
        let direct = self.routes.iter().filter(|route| route.link == link.index && route.is_direct).map(|it| it.to);
        let subnets = addresses.iter().map(IpNet::trunc).chain(direct);
        let mut subnets = subnets.chain(is_link_local(vip).then(|| IpNet::new_assert(vip, 64).trunc()));
        let subnet = subnets.find(|net| net.contains(&vip) && *net != vip.into()).or(brought);
        let me = site.carrier.then(|| site.source(vip.is_ipv6()));
        Some(Home { index: link.index, name: link.name.clone(), me, gateway: site.gateway, addresses, subnet })
    }

    pub fn strays(&self, vip: IpAddr) -> Vec<Stray> {
        let on = |link: &Link| {
            let copy = link.addresses.iter().find(|copy| copy.net.addr() == vip && !copy.is_vipds())?;
            let is_permanent = copy.flags.contains(AddressFlags::Permanent);
            Some(Stray { link: link.name.clone(), address: copy.net, is_permanent })
        };
        let home = self.place(vip).site.map(|site| site.index);
        let links = self.topology.links.values().filter(|link| !is_link_local(vip) || Some(link.index) == home);
        links.filter_map(on).collect()
    }

    /// The link by which the node would forward a packet for the VIP.
    pub fn way_to(&self, vip: IpAddr) -> Option<&str> {
        let routes = self.routes.iter().filter(|route| route.to.contains(&vip));
        let best = routes.min_by_key(|route| (u8::MAX - route.to.prefix_len(), route.metric))?;
        Some(&self.topology.links.get(&best.link)?.name)
    }

    pub fn has_routed_peers(&self) -> bool {
        self.settings.peers.iter().any(|peer| self.topology.is_behind_router(*peer))
    }

    pub fn has_link(&self, name: &str) -> bool {
        self.topology.link_named(name).is_some()
    }

    pub fn owns(&self, mac: Mac) -> bool {
        self.topology.owns(mac)
    }

    fn place(&self, vip: IpAddr) -> Placement {
        let listed = self.settings.vips.iter().find(|listed| listed.address == vip);
        Placement::new(listed.unwrap_or(&vip.into()), &self.settings, &self.topology, None)
    }
}
