//! Where each VIP belongs, worked out from the [`Topology`] with no I/O.

mod choice;
mod identity;
mod sites;
mod verify;
mod view;

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressFlags;

pub use self::choice::Choice;
pub use self::identity::{Candidates, Identity, IdentityKind, has_any_address, is_made_up};
pub use self::sites::{Sites, narrowest};
pub use self::verify::{verify, verify_routed};
pub use self::view::View;
use super::Settings;
use super::topology::{Address, Link, Topology};
use crate::base::Mac;
use crate::config::Vip;
use crate::election::Node;

/// A VIP and the link chosen for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub vip: IpAddr,
    pub choice: Option<Choice>,
    /// `None` while the chosen link is missing.
    pub site: Option<Site>,
    /// The subnet of the VIP's prefix, if its link lacks it.
    pub subnet: Option<IpNet>,
    tunnel: Option<Tunnel>,
    /// The copies that vipd may remove, on any link. If the VIP has become the node's address, they are only vipd's.
    pub copies: Vec<Copies>,
    /// The other links that have the VIP from kube-proxy or an operator, such as `lo` and `kube-ipvs0`.
    pub foreign: Vec<String>,
}

/// The VIP as it is on one link now, put there by vipd or by what ran before it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Copies {
    pub link: u32,
    pub link_name: String,
    pub addresses: Vec<Address>,
    /// One is the primary of an IPv4 subnet, whose other addresses the kernel would remove with it.
    pub leads_subnet: bool,
}

impl Copies {
    /// Groups the copies of one address, which must be in the order of their links.
    pub fn by_link(copies: Vec<(&Link, &Address)>) -> Vec<Self> {
        let on_one_link = |copies: &[(&Link, &Address)]| {
            let (link, _) = copies.first()?;
            let addresses = Vec::from_iter(copies.iter().map(|(_, copy)| **copy));
            let has_secondaries = addresses.iter().any(|copy| has_secondaries(copy, link));
            Some(Self { link: link.index, link_name: link.name.clone(), addresses, leads_subnet: has_secondaries })
        };
        copies.chunk_by(|(one, _), (next, _)| one.index == next.index).filter_map(on_one_link).collect()
    }
}

fn has_secondaries(copy: &Address, link: &Link) -> bool {
    let is_primary = !copy.is_ipv6() && !copy.is_host_prefix() && !copy.flags.contains(AddressFlags::Secondary);
    is_primary && link.addresses.iter().any(|other| other.net != copy.net && other.subnet() == copy.subnet())
}

/// A link without ARP and NDP that the settings name, such as a tunnel. The VIP goes there too.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Tunnel {
    index: u32,
    name: String,
    carrier: bool,
}

/// A link that gets the VIP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spot {
    pub link: u32,
    /// The subnet that the VIP brings there.
    pub subnet: Option<IpNet>,
}

impl Spot {
    /// The VIP with the prefix that it has on the link. An IPv6 VIP keeps a host prefix, and its subnet is only a route.
    pub fn net(self, vip: IpAddr) -> IpNet {
        let subnet = self.subnet.filter(|_| vip.is_ipv4());
        subnet.and_then(|subnet| IpNet::new(vip, subnet.prefix_len()).ok()).unwrap_or(vip.into())
    }
}

/// What matters about a link to one VIP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub index: u32,
    pub mac: Mac,
    pub carrier: bool,
    pub carrier_changes: u32,
    /// The node's own address there, in the VIP's family.
    pub own: Option<IpAddr>,
    pub has_tentative_address: bool,
    pub gateway: Option<IpAddr>,
    /// The VIP is IPv6, and the node forwards there.
    pub is_router: bool,
    /// The VIP is one of the node's own addresses, so it must not be touched.
    pub forbidden: bool,
}

impl Site {
    pub fn node(&self) -> Option<Node> {
        Some(Node { address: self.own?, mac: self.mac })
    }

    /// Where probes come from. A probe from `::` would count as duplicate address detection, so that is never used.
    pub fn source(&self, ipv6: bool) -> Node {
        let without_own = || if ipv6 { identity::link_local_of(self.mac).into() } else { Ipv4Addr::UNSPECIFIED.into() };
        Node { address: self.own.unwrap_or_else(without_own), mac: self.mac }
    }
}

impl Placement {
    /// Keeps the `previous` link and own address while they will do, so that a brief change moves nothing.
    pub fn new(vip: &Vip, settings: &Settings, topology: &Topology, previous: Option<&Self>) -> Self {
        let (view, name) = (View::new(vip.address, settings, topology), settings.link_of(vip));
        let choice = view.choose_for(name, previous.and_then(|previous| previous.choice.as_ref()));
        let link = choice.as_ref().and_then(|choice| choice.link(topology));
        let without_arp = name.and_then(|name| topology.link_named(name)).filter(|link| !link.has_neighbours());
        let tunnel = without_arp.filter(|link| !link.is_loopback());
        let previous_own = previous.and_then(|previous| previous.site.as_ref()?.own);
        let mut site = link.and_then(|link| view.site(link, previous_own));
        site.iter_mut().for_each(|site| site.carrier &= tunnel.is_none_or(Link::has_carrier));
        let (copies, foreign) = view.sort_copies(site.as_ref().map(|site| site.index), without_arp);
        Self {
            vip: vip.address,
            choice,
            site,
            subnet: vip.subnet.filter(|subnet| tunnel.or(link).is_some_and(|link| view.lacks(*subnet, link))),
            // An addition would replace another program's copy, and so make it expire.
            tunnel: (tunnel.filter(|link| !foreign.contains(&link.name))).map(|link| Tunnel {
                index: link.index,
                name: link.name.clone(),
                carrier: link.has_carrier(),
            }),
            copies,
            foreign,
        }
    }

    /// Where the VIP goes: first its link, and then any tunnel. There are none if it must not be touched.
    pub fn spots(&self) -> impl Iterator<Item = Spot> {
        let tunnel = self.tunnel.as_ref().map(|tunnel| Spot { link: tunnel.index, subnet: self.subnet });
        let home = self.link().map(|link| Spot { link, subnet: self.subnet.filter(|_| tunnel.is_none()) });
        home.into_iter().chain(home.and(tunnel))
    }

    /// The link's index, unless the VIP must not be touched.
    pub fn link(&self) -> Option<u32> {
        self.site.as_ref().filter(|site| !site.forbidden).map(|site| site.index)
    }

    pub fn is_at(&self, link: u32) -> bool {
        self.site.as_ref().is_some_and(|site| site.index == link)
    }

    /// Whether the node answers for the VIP, as it does for a copy on any link.
    pub fn is_present(&self) -> bool {
        !self.copies.is_empty()
    }

    /// Whether it is there with the prefix that it should have.
    pub fn is_on_its_link(&self) -> bool {
        let Some(spot) = self.spots().next() else { return false };
        let on_link = self.copies.iter().filter(|copies| copies.link == spot.link);
        on_link.flat_map(|copies| &copies.addresses).any(|copy| copy.net == spot.net(self.vip))
    }

    /// What keeps the VIP off its link, in words.
    pub fn obstacle(&self) -> Option<String> {
        let vip = self.vip;
        let Some(Choice { name, .. }) = &self.choice else {
            return Some(format!("no link's subnet contains {vip}, and there is no default route"));
        };
        let name = self.tunnel.as_ref().filter(|tunnel| !tunnel.carrier).map_or(name, |tunnel| &tunnel.name);
        match &self.site {
            None => Some(format!("{name} is missing")),
            Some(site) if site.forbidden => Some(format!("{vip} has become this node's own address")),
            Some(site) if !site.carrier => Some(format!("{name} is down or has no carrier")),
            Some(_) => None,
        }
    }
}

#[cfg(test)]
mod tests;
