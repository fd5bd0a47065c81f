//! The rules for one VIP: which link it belongs on, which address the node has there, and whose its copies are.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressFlags;

use super::{Choice, Copies, Site};
use crate::config::Vip;
use crate::net::Settings;
use crate::net::topology::{Address, Link, Topology, prefixes_of};

/// The node as seen from one VIP.
pub struct View<'a> {
    topology: &'a Topology,
    vip: IpAddr,
    /// All of the group's VIPs. None of them counts as the node's own address or as a gateway.
    vips: &'a [Vip],
    peers: &'a [IpAddr],
}

impl<'a> View<'a> {
    pub fn new(vip: IpAddr, settings: &'a Settings, topology: &'a Topology) -> Self {
        Self { topology, vip, vips: &settings.vips, peers: &settings.peers }
    }

    /// The view of any address of one family.
    pub fn of_family(ipv6: bool, topology: &'a Topology) -> Self {
        let vip = if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        Self { topology, vip, vips: &[], peers: &[] }
    }

    fn is_vip(&self, address: IpAddr) -> bool {
        self.vips.iter().any(|vip| vip.address == address)
    }

    /// Whether an address is the node's own in the VIP's family, and not a VIP of this group or another.
    fn is_own(&self, address: &Address) -> bool {
        address.is_ipv6() == self.vip.is_ipv6()
            && (address.global || address.net.contains(&self.vip))
            && !self.is_vip(address.net.addr())
            && !address.marked
            && !(address.is_host_prefix() && address.flags.contains(AddressFlags::Deprecated))
    }

    /// The first few of each kind among the link's own addresses.
    pub fn own_addresses(&self, link: &'a Link) -> impl Iterator<Item = &'a Address> {
        link.sample_of_addresses().iter().filter(|address| self.is_own(address))
    }

    pub fn has_own_address(&self, link: &'a Link) -> bool {
        self.own_addresses(link).next().is_some()
    }

    /// The link's subnets, some more than once.
    pub fn subnets(&self, link: &'a Link) -> impl Iterator<Item = IpNet> {
        self.own_addresses(link).filter_map(Address::subnet)
    }

    /// Whether a copy of the VIP is vipd's, kube-vip's or keepalived's, and not the node's own address.
    fn is_leftover(&self, copy: &Address, link: &'a Link) -> bool {
        let deprecated = copy.flags.contains(AddressFlags::Deprecated);
        let expires = !copy.flags.contains(AddressFlags::Permanent);
        let secondary = self.vip.is_ipv4() && copy.flags.contains(AddressFlags::Secondary);
        let failed = copy.flags.contains(AddressFlags::Dadfailed);
        // DHCP gives host prefixes that expire too, but does not deprecate them.
        let host_prefix = copy.is_host_prefix() && !expires;
        copy.is_vipds() || ((deprecated || secondary || failed || host_prefix) && self.has_own_address(link))
    }

    /// Returns the copies that vipd may remove, and the names of the links where another program keeps one.
    pub fn sort_copies(&self, chosen: Option<u32>) -> (Vec<Copies>, Vec<String>) {
        let forbidden = self.owner().is_some();
        let is_removable = |link: &'a Link, copy: &Address| {
            // Programs such as kube-proxy keep addresses on a link with nothing but host prefixes, even if ARP is on.
            let is_on_network = || Some(link.index) == chosen || self.subnets(link).next().is_some();
            copy.is_vipds() || !forbidden && link.has_neighbours() && is_on_network() && self.is_leftover(copy, link)
        };
        let (removable, others): (Vec<_>, Vec<_>) =
            self.topology.copies(self.vip).partition(|(link, copy)| is_removable(link, copy));
        let mut foreign = Vec::from_iter(others.iter().filter(|_| !forbidden).map(|(link, _)| link.name.clone()));
        foreign.dedup();
        (Copies::by_link(removable), foreign)
    }

    /// The link on which the VIP is the node's own address.
    pub fn owner(&self) -> Option<&'a Link> {
        let mut copies = self.topology.copies(self.vip);
        copies.find(|(link, copy)| link.has_neighbours() && !self.is_leftover(copy, link)).map(|(link, _)| link)
    }

    /// Chooses the VIP's link, if the settings name none.
    pub fn choose(&self, previous: Option<&Choice>) -> Option<Choice> {
        self.choose_among(prefixes_of(self.vip), previous)
    }

    /// Chooses a link in one of these subnets, or else that of the default route. The `previous` choice comes first
    /// while it will do, then the narrowest subnet, and then a link with carrier.
    pub fn choose_among(&self, subnets: impl IntoIterator<Item = IpNet>, previous: Option<&Choice>) -> Option<Choice> {
        let is_previous = |link: &Link| previous.is_some_and(|previous| previous.name == link.name);
        let best = (subnets.into_iter())
            .flat_map(|subnet| self.topology.links_in(subnet).map(move |link| (link, subnet)))
            .filter(|(link, subnet)| link.has_neighbours() && self.subnets(link).any(|own| own == *subnet))
            .min_by_key(|(link, subnet)| (!is_previous(link), Reverse(subnet.prefix_len()), !link.has_carrier()));
        if let Some((link, _)) = best {
            return Some(Choice { name: link.name.clone(), by_subnet: true });
        }
        // A subnet that has gone is likely to return, and meanwhile the default route's link is the wrong one.
        let is_addressed = |link: &'a Link| link.has_neighbours() && self.has_own_address(link);
        if previous.is_some_and(|it| it.by_subnet || self.topology.link_named(&it.name).is_some_and(is_addressed)) {
            return previous.cloned();
        }
        let routes = self.topology.default_routes.iter().filter(|route| route.is_ipv6() == self.vip.is_ipv6());
        let mut links = routes.filter_map(|route| self.topology.links.get(&route.link));
        let by_route = links.find(|link| link.has_neighbours());
        by_route.map(|link| Choice { name: link.name.clone(), by_subnet: false }).or_else(|| previous.cloned())
    }

    /// `None` unless ARP and NDP work on the link.
    pub fn site(&self, link: &'a Link, previous_own: Option<IpAddr>) -> Option<Site> {
        let mac = link.mac.filter(|_| link.has_neighbours())?;
        // The link's sample may lack the addresses that are preferred by name.
        let named = self.peers.iter().chain(&previous_own).flat_map(|address| self.topology.copies(*address));
        let named = named.filter(|(on, copy)| on.index == link.index && self.is_own(copy)).map(|(_, copy)| copy);
        let own = self.own_addresses(link).chain(named).filter(|address| address.is_usable()).min_by_key(|address| {
            let ip = address.net.addr();
            let (is_listed, is_in_subnet) = (self.peers.contains(&ip), address.net.contains(&self.vip));
            (!is_listed, !is_in_subnet, Some(ip) != previous_own, address.is_transient(), address.is_host_prefix())
        });
        let gateway = (self.topology.default_routes.iter())
            .filter(|route| (route.link, route.is_ipv6()) == (link.index, self.vip.is_ipv6()))
            .find_map(|route| route.gateway.filter(|gateway| !self.is_vip(*gateway)));
        Some(Site {
            index: link.index,
            mac,
            carrier: link.has_carrier(),
            carrier_changes: link.carrier_changes,
            own: own.map(|address| address.net.addr()),
            gateway,
            forbidden: self.owner().is_some(),
        })
    }
}
