//! The rules for one VIP: which address the node has on its link, and whose its copies are.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressFlags;

use super::{Copies, Site};
use crate::config::Vip;
use crate::config::vips::is_link_local;
use crate::net::Settings;
use crate::net::topology::{Address, Link, Topology};

/// The node as seen from one VIP.
pub struct View<'a> {
    pub(super) topology: &'a Topology,
    pub(super) vip: IpAddr,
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
        self.vips.binary_search_by_key(&address, |vip| vip.address).is_ok()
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

    /// Whether the VIP must bring this subnet to the link. It need not if one of the link's subnets contains the VIP, or
    /// the node has an address in it there. The node's own address then stays the source, and its routes stay as they are.
    pub fn lacks(&self, subnet: IpNet, link: &'a Link) -> bool {
        let covers = |own: &Address| own.net.contains(&self.vip) || subnet.contains(&own.net.addr());
        !is_link_local(self.vip) && !self.own_addresses(link).any(covers)
    }

    /// On any link but the `chosen` one, a link-local address is a different address.
    fn copies(&self, chosen: Option<u32>) -> impl Iterator<Item = (&'a Link, &'a Address)> {
        let is_anywhere = !is_link_local(self.vip);
        self.topology.copies(self.vip).filter(move |(link, _)| is_anywhere || Some(link.index) == chosen)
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
    /// kube-vip leaves its copy on the link that the settings name, even if that is one `without_arp`.
    pub fn sort_copies(&self, chosen: Option<u32>, without_arp: Option<&Link>) -> (Vec<Copies>, Vec<String>) {
        let forbidden = self.owner(chosen).is_some();
        let is_kube_vips = |link: &Link, copy: &Address| {
            without_arp.is_some_and(|named| named.index == link.index)
                && (link.is_loopback() || copy.flags.contains(AddressFlags::Deprecated))
        };
        let is_removable = |link: &'a Link, copy: &Address| {
            // Programs such as kube-proxy keep addresses on a link with nothing but host prefixes, even if ARP is on.
            let is_on_network = || Some(link.index) == chosen || self.subnets(link).next().is_some();
            let is_leftover = || link.has_neighbours() && is_on_network() && self.is_leftover(copy, link);
            copy.is_vipds() || !forbidden && (is_leftover() || is_kube_vips(link, copy))
        };
        let (removable, others): (Vec<_>, Vec<_>) =
            self.copies(chosen).partition(|(link, copy)| is_removable(link, copy));
        let mut foreign = Vec::from_iter(others.iter().filter(|_| !forbidden).map(|(link, _)| link.name.clone()));
        foreign.dedup();
        (Copies::by_link(removable), foreign)
    }

    /// The link on which the VIP is the node's own address.
    pub fn owner(&self, chosen: Option<u32>) -> Option<&'a Link> {
        let mut copies = self.copies(chosen);
        copies.find(|(link, copy)| link.has_neighbours() && !self.is_leftover(copy, link)).map(|(link, _)| link)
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
            has_tentative_address: self.own_addresses(link).any(Address::is_tentative),
            gateway,
            is_router: self.vip.is_ipv6() && link.forwards_ipv6,
            forbidden: self.owner(Some(link.index)).is_some(),
        })
    }
}
