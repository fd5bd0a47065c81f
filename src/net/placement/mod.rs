//! Where each VIP belongs, worked out from the [`Topology`] with no I/O.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressFlags;

use super::topology::{Address, Link, Topology};
use super::{Error, Settings};
use crate::base::Mac;
use crate::election::{LinkState, Node};

/// A VIP and the link chosen for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub vip: IpAddr,
    /// It outlasts the link, which may be created again.
    pub choice: Option<Choice>,
    /// `None` while the chosen link is missing.
    pub site: Option<Site>,
    /// The copies that vipd may remove, on any link. Only its own, if the VIP has become the node's address.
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub name: String,
    by_subnet: bool,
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
    pub gateway: Option<IpAddr>,
    /// The VIP is one of the node's own addresses, so it must not be touched.
    pub forbidden: bool,
}

impl Site {
    pub fn node(&self) -> Option<Node> {
        Some(Node { address: self.own?, mac: self.mac })
    }
}

impl Placement {
    /// Keeps to the `previous` link and own address while they will do, so that a passing change moves nothing.
    pub fn new(vip: IpAddr, settings: &Settings, topology: &Topology, previous: Option<&Self>) -> Self {
        let survey = Survey { vip, settings, topology };
        let choice = survey.choose(previous.and_then(|previous| previous.choice.as_ref()));
        let previous_own = previous.and_then(|previous| previous.site.as_ref()?.own);
        let site = choice.as_ref().and_then(|choice| survey.site(topology.link_named(&choice.name)?, previous_own));
        let (copies, foreign) = survey.sort_copies(site.as_ref().map(|site| site.index));
        Self { vip, choice, site, copies, foreign }
    }

    /// The link's index, unless the VIP must not be touched.
    pub fn link(&self) -> Option<u32> {
        self.site.as_ref().filter(|site| !site.forbidden).map(|site| site.index)
    }

    /// Whether the node answers for the VIP, as it does for a copy on any link.
    pub fn is_present(&self) -> bool {
        !self.copies.is_empty()
    }

    pub fn is_on_its_link(&self) -> bool {
        self.copies.iter().any(|copies| Some(copies.link) == self.link())
    }

    /// What keeps the VIP off its link, in words.
    pub fn obstacle(&self) -> Option<String> {
        let (vip, family) = (self.vip, if self.vip.is_ipv6() { "IPv6" } else { "IPv4" });
        let Some(Choice { name, .. }) = &self.choice else {
            return Some(format!("no link's subnet contains {vip}, and there is no default route"));
        };
        match &self.site {
            None => Some(format!("{name} is missing")),
            Some(site) if site.forbidden => Some(format!("{vip} has become this node's own address")),
            Some(site) if !site.carrier => Some(format!("{name} is down or has no carrier")),
            Some(site) if site.own.is_none() => Some(format!("{name} has no {family} address of its own")),
            Some(_) => None,
        }
    }
}

/// A link's site for any address of one family, and its subnets.
pub fn survey(
    link: &Link,
    ipv6: bool,
    topology: &Topology,
    previous_own: Option<IpAddr>,
) -> Option<(Site, Vec<IpNet>)> {
    let settings = Settings { vips: Vec::new(), interface: None, peers: Vec::new(), ignore_macs: Vec::new() };
    let vip = if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let survey = Survey { vip, settings: &settings, topology };
    let subnets = survey.own_addresses(link).filter(|own| !own.is_host_prefix()).map(|own| own.net.trunc());
    Some((survey.site(link, previous_own)?, subnets.collect()))
}

/// The worst state among the placements, of which the first is the lead VIP's.
pub fn state(placements: &[Placement]) -> LinkState {
    let sites = || placements.iter().map(|placement| placement.site.as_ref());
    if !sites().all(|site| site.is_some_and(|site| site.carrier)) {
        return LinkState::NoCarrier;
    }
    let addressed = sites().flatten().all(|site| site.own.is_some() && !site.forbidden);
    match sites().flatten().next().and_then(|lead| Some((lead.node()?, lead.gateway.is_some()))) {
        Some((me, gateway)) if addressed => LinkState::Up { me, gateway },
        _ => LinkState::NoAddress,
    }
}

/// Refuses settings that waiting cannot put right.
pub fn verify(settings: &Settings, topology: &Topology) -> Result<(), Error> {
    let present = || {
        let names: Vec<_> =
            topology.links.values().filter(|link| link.has_neighbours()).map(|link| &*link.name).collect();
        summary(&names, "none")
    };
    if let Some(name) = settings.interface.clone() {
        match topology.link_named(&name) {
            None => return Err(Error::NoSuchLink { name, present: present() }),
            Some(link) if !link.has_neighbours() => return Err(Error::NoNeighbours { name, present: present() }),
            Some(_) => {}
        }
    }
    settings.vips.iter().try_for_each(|&vip| Survey { vip, settings, topology }.verify())
}

/// The same for a routed group, whose VIPs may go on a link of any kind.
pub fn verify_routed(settings: &Settings, topology: &Topology) -> Result<(), Error> {
    if let Some(name) = settings.interface.clone().filter(|name| topology.link_named(name).is_none()) {
        let names: Vec<_> = topology.links.values().map(|link| &*link.name).collect();
        return Err(Error::NoSuchLink { name, present: summary(&names, "none") });
    }
    settings.vips.iter().try_for_each(|&vip| match (Survey { vip, settings, topology }).owner() {
        Some(link) => Err(Error::OwnAddress { vip, link: link.name.clone() }),
        None => Ok(()),
    })
}

/// A Kubernetes node has a link for each pod, which would bury the rest of a message.
fn summary(items: &[impl AsRef<str>], if_empty: &str) -> String {
    const SHOWN: usize = 12;
    let shown = items.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    match items.len() {
        0 => if_empty.to_owned(),
        1..=SHOWN => shown,
        len => format!("{shown} and {} more", len - SHOWN),
    }
}

fn leads_subnet(copy: &Address, link: &Link) -> bool {
    let is_follower = |other: &Address| other.net != copy.net && other.net.trunc() == copy.net.trunc();
    !copy.flags.contains(AddressFlags::Secondary) && link.addresses.iter().any(is_follower)
}

/// The node as one VIP sees it.
struct Survey<'a> {
    vip: IpAddr,
    settings: &'a Settings,
    topology: &'a Topology,
}

impl<'a> Survey<'a> {
    fn links(&self) -> impl Iterator<Item = &'a Link> + use<'a> {
        self.topology.links.values().filter(|link| link.has_neighbours())
    }

    /// The link's addresses in the VIP's family that are not VIPs, of this group or another.
    fn own_addresses(&self, link: &'a Link) -> impl Iterator<Item = &'a Address> {
        link.addresses.iter().filter(|address| {
            address.net.addr().is_ipv6() == self.vip.is_ipv6()
                && (address.global || address.net.contains(&self.vip))
                && !self.settings.vips.contains(&address.net.addr())
                && !address.marked
                && !(address.is_host_prefix() && address.flags.contains(AddressFlags::Deprecated))
        })
    }

    fn copies(&self, link: &'a Link) -> impl Iterator<Item = &'a Address> {
        link.addresses.iter().filter(|address| address.net.addr() == self.vip)
    }

    /// Whether a copy of the VIP is vipd's, kube-vip's or keepalived's, and not the node's own address.
    fn is_leftover(&self, copy: &Address, link: &'a Link) -> bool {
        let deprecated = copy.flags.contains(AddressFlags::Deprecated);
        let expires = !copy.flags.contains(AddressFlags::Permanent);
        let secondary = self.vip.is_ipv4() && copy.flags.contains(AddressFlags::Secondary);
        let failed = copy.flags.contains(AddressFlags::Dadfailed);
        // DHCP gives host prefixes that expire too, but does not deprecate them.
        let host_prefix = copy.is_host_prefix() && !expires;
        copy.is_vipds()
            || ((deprecated || secondary || failed || host_prefix) && self.own_addresses(link).next().is_some())
    }

    /// The copies that vipd may remove, and the names of the links with one that is neither that nor the node's own.
    fn sort_copies(&self, chosen: Option<u32>) -> (Vec<Copies>, Vec<String>) {
        let (mut removable, mut foreign) = (Vec::new(), Vec::new());
        let forbidden = self.owner().is_some();
        for link in self.topology.links.values().filter(|link| self.copies(link).next().is_some()) {
            // A link with nothing but host prefixes is a place to park addresses, even if ARP is on.
            let on_a_subnet = self.own_addresses(link).any(|own| !own.is_host_prefix());
            let has_leftovers = !forbidden && link.has_neighbours() && (on_a_subnet || Some(link.index) == chosen);
            let (addresses, others): (Vec<Address>, Vec<Address>) = self
                .copies(link)
                .copied()
                .partition(|copy| copy.is_vipds() || has_leftovers && self.is_leftover(copy, link));
            if !others.is_empty() && !forbidden {
                foreign.push(link.name.clone());
            }
            if !addresses.is_empty() {
                let leads_subnet = self.vip.is_ipv4() && addresses.iter().any(|copy| leads_subnet(copy, link));
                removable.push(Copies { link: link.index, link_name: link.name.clone(), addresses, leads_subnet });
            }
        }
        (removable, foreign)
    }

    /// The link on which the VIP is the node's own address.
    fn owner(&self) -> Option<&'a Link> {
        self.links().find(|link| self.copies(link).any(|copy| !self.is_leftover(copy, link)))
    }

    fn choose(&self, previous: Option<&Choice>) -> Option<Choice> {
        if let Some(name) = &self.settings.interface {
            return Some(Choice { name: name.clone(), by_subnet: false });
        }
        let is_previous = |link: &Link| previous.is_some_and(|previous| previous.name == link.name);
        let on_subnet = self.links().filter_map(|link| {
            let subnets = self.own_addresses(link).filter(|address| address.net.contains(&self.vip));
            Some((link, subnets.map(|address| address.net.prefix_len()).max()?))
        });
        let best = on_subnet.min_by_key(|(link, prefix)| (!is_previous(link), Reverse(*prefix), !link.has_carrier()));
        if let Some((link, _)) = best {
            return Some(Choice { name: link.name.clone(), by_subnet: true });
        }
        // A subnet that has gone is likely to return, and meanwhile the default route's link is the wrong one.
        let still_addressed = self.links().any(|link| is_previous(link) && self.own_addresses(link).next().is_some());
        if still_addressed || previous.is_some_and(|previous| previous.by_subnet) {
            return previous.cloned();
        }
        let routes = self.topology.default_routes.iter().filter(|route| route.ipv6 == self.vip.is_ipv6());
        let mut links = routes.filter_map(|route| self.topology.links.get(&route.link));
        let by_route = links.find(|link| link.has_neighbours());
        by_route.map(|link| Choice { name: link.name.clone(), by_subnet: false }).or_else(|| previous.cloned())
    }

    fn site(&self, link: &'a Link, previous_own: Option<IpAddr>) -> Option<Site> {
        let own = self.own_addresses(link).filter(|address| address.is_usable()).min_by_key(|address| {
            let ip = address.net.addr();
            // For IPv6, the flag `Secondary` means a temporary address.
            let passing = address.flags.intersects(AddressFlags::Deprecated | AddressFlags::Secondary);
            let listed = self.settings.peers.contains(&ip);
            (!listed, !address.net.contains(&self.vip), Some(ip) != previous_own, passing, address.is_host_prefix())
        });
        let gateway = (self.topology.default_routes.iter())
            .filter(|route| (route.link, route.ipv6) == (link.index, self.vip.is_ipv6()))
            .find_map(|route| route.gateway.filter(|gateway| !self.settings.vips.contains(gateway)));
        Some(Site {
            index: link.index,
            mac: link.mac.filter(|_| link.has_neighbours())?,
            carrier: link.has_carrier(),
            carrier_changes: link.carrier_changes,
            own: own.map(|address| address.net.addr()),
            gateway,
            forbidden: self.owner().is_some(),
        })
    }

    fn verify(&self) -> Result<(), Error> {
        let vip = self.vip;
        if let Some(link) = self.owner() {
            return Err(Error::OwnAddress { vip, link: link.name.clone() });
        }
        let is_unconfigured =
            |link: &'a Link| !link.is_port && (!link.has_carrier() || self.own_addresses(link).next().is_none());
        if self.choose(None).is_some() || self.links().any(is_unconfigured) {
            return Ok(());
        }
        let subnets: Vec<_> = (self.links())
            .flat_map(|link| self.own_addresses(link).map(|address| format!("{} has {}", link.name, address.net)))
            .collect();
        let example = self.links().find(|link| !link.is_port).map_or("eth0", |link| &link.name).to_owned();
        Err(Error::NoChoice { vip, subnets: summary(&subnets, "this node has no Ethernet link"), example })
    }
}

#[cfg(test)]
mod tests;
