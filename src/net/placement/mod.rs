//! Where each VIP belongs, worked out from the [`Topology`] with no I/O.

mod sites;
mod view;

use std::net::IpAddr;

use rtnetlink::packet_route::address::AddressFlags;

pub use self::sites::Sites;
pub use self::view::View;
use super::topology::{Address, Link, Topology};
use super::{Error, Settings};
use crate::base::{Family, Mac};
use crate::config::Vip;
use crate::election::{LinkState, Node};

/// A VIP and the link chosen for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub vip: IpAddr,
    pub choice: Option<Choice>,
    /// `None` while the chosen link is missing.
    pub site: Option<Site>,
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

/// The link for a VIP. It goes by name, as a link that is created again has a new index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub name: String,
    /// The link was chosen because its subnet contains the VIP.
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
    /// Keeps the `previous` link and own address while they will do, so that a brief change moves nothing.
    pub fn new(vip: &Vip, settings: &Settings, topology: &Topology, previous: Option<&Self>) -> Self {
        let view = View::new(vip.address, settings, topology);
        let choice = match settings.link_of(vip) {
            Some(name) => Some(Choice { name: name.to_owned(), by_subnet: false }),
            None => view.choose(previous.and_then(|previous| previous.choice.as_ref())),
        };
        let previous_own = previous.and_then(|previous| previous.site.as_ref()?.own);
        let site = choice.as_ref().and_then(|choice| view.site(topology.link_named(&choice.name)?, previous_own));
        let (copies, foreign) = view.sort_copies(site.as_ref().map(|site| site.index));
        Self { vip: vip.address, choice, site, copies, foreign }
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

    pub fn is_on_its_link(&self) -> bool {
        self.copies.iter().any(|copies| Some(copies.link) == self.link())
    }

    /// What keeps the VIP off its link, in words.
    pub fn obstacle(&self) -> Option<String> {
        let (vip, family) = (self.vip, Family::of(self.vip));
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
    let links = || topology.links.values().filter(|link| link.has_neighbours());
    let present = || summary(&Vec::from_iter(links().map(|link| &link.name)), "none");
    for name in settings.named_links().map(str::to_owned) {
        match topology.link_named(&name) {
            None => return Err(Error::NoSuchLink { name, present: present() }),
            Some(link) if !link.has_neighbours() => return Err(Error::NoNeighbours { name, present: present() }),
            Some(_) => {}
        }
    }
    verify_not_own(settings, topology)?;
    for vip in settings.vips.iter().filter(|vip| settings.link_of(vip).is_none()).map(|vip| vip.address) {
        let view = View::new(vip, settings, topology);
        let is_unconfigured = |link| !view.has_own_address(link) || !link.has_carrier();
        if view.choose(None).is_none() && !links().filter(|link| !link.is_port).any(is_unconfigured) {
            let subnets =
                links().flat_map(|link| view.own_addresses(link).map(|it| format!("{} has {}", link.name, it.net)));
            let subnets = summary(&Vec::from_iter(subnets), "this node has no Ethernet link");
            let example = links().find(|link| !link.is_port).map_or("eth0", |link| &link.name).to_owned();
            return Err(Error::NoChoice { vip, subnets, example });
        }
    }
    Ok(())
}

/// Like [`verify`], for a routed group, whose VIPs may go on a link of any kind.
pub fn verify_routed(settings: &Settings, topology: &Topology) -> Result<(), Error> {
    if let Some(name) = settings.named_links().find(|name| topology.link_named(name).is_none()).map(str::to_owned) {
        let names: Vec<_> = topology.links.values().map(|link| &*link.name).collect();
        return Err(Error::NoSuchLink { name, present: summary(&names, "none") });
    }
    verify_not_own(settings, topology)
}

fn verify_not_own(settings: &Settings, topology: &Topology) -> Result<(), Error> {
    settings.addresses().try_for_each(|vip| match View::new(vip, settings, topology).owner() {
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

#[cfg(test)]
mod tests;
