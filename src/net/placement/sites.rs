//! Which link each Service's address belongs on, and on which link the nodes meet.
//!
//! The rules are those of a group's VIP, applied once for each subnet and not for each address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::{Choice, Site, View};
use crate::net::topology::Topology;

/// Subnets that have gone are remembered until there are this many in all.
const MAX_SUBNETS: usize = 256;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Sites {
    interface: Option<String>,
    /// The link for an address in no subnet, in place of the default route's.
    fallback: Option<String>,
    by_subnet: BTreeMap<IpNet, Choice>,
    /// The default route's link, for IPv4 and for IPv6.
    by_route: [Option<Choice>; 2],
    /// The index for each name that a link has, or had before it was renamed.
    names: BTreeMap<String, u32>,
    /// The sites for IPv4 and for IPv6 of each link with ARP and NDP. A port has those of its bridge or bond.
    links: BTreeMap<u32, [Site; 2]>,
}

impl Sites {
    pub fn new(interface: Option<String>, fallback: Option<String>) -> Self {
        Self { interface, fallback, ..Self::default() }
    }

    /// Returns whether anything has changed.
    pub fn update(&mut self, topology: &Topology) -> bool {
        let mut new = Self::new(self.interface.clone(), self.fallback.clone());
        let view = |ipv6| View::of_family(ipv6, topology);
        let mut subnets = BTreeSet::new();
        new.names = self.names.clone();
        new.names.retain(|_, index| topology.links.contains_key(index));
        for link in topology.links.values() {
            new.names.extend(link.alternative_names.iter().chain([&link.name]).map(|name| (name.clone(), link.index)));
            let site = |ipv6| {
                view(ipv6).site(topology.above(link), self.on(&link.name, ipv6).and_then(|previous| previous.own))
            };
            let (Some(v4), Some(v6)) = (site(false), site(true)) else { continue };
            new.links.insert(link.index, [v4, v6]);
            subnets.extend(view(false).subnets(link).chain(view(true).subnets(link)));
        }
        for subnet in self.by_subnet.keys() {
            if subnets.len() < MAX_SUBNETS {
                subnets.insert(*subnet);
            }
        }
        for subnet in subnets {
            let choice = view(subnet.addr().is_ipv6()).choose_among([subnet], self.by_subnet.get(&subnet));
            new.by_subnet.extend(choice.map(|choice| (subnet, choice)));
        }
        new.by_route = [false, true].map(|ipv6| view(ipv6).choose_among([], self.by_route[usize::from(ipv6)].as_ref()));
        std::mem::replace(self, new) != *self
    }

    pub fn on(&self, link: &str, ipv6: bool) -> Option<&Site> {
        Some(&self.links.get(self.names.get(link)?)?[usize::from(ipv6)])
    }

    /// The sites for IPv4 and for IPv6 of the link with this index, unless it is a port.
    pub fn at(&self, index: u32) -> Option<&[Site; 2]> {
        self.links.get(&index).filter(|[site, _]| site.index == index)
    }

    /// The narrowest of the node's subnets that contains the address, with the name of its link.
    pub fn subnet_of(&self, address: IpAddr) -> Option<(IpNet, &str)> {
        narrowest(&self.by_subnet, address).map(|(subnet, choice)| (*subnet, &*choice.name))
    }

    /// The name, unless it is that of a link without ARP and NDP, such as `lo`. Such a link counts as none.
    pub fn unless_without_arp<'a>(&self, name: Option<&'a str>) -> Option<&'a str> {
        name.filter(|name| self.names.get(*name).is_none_or(|index| self.links.contains_key(index)))
    }

    /// The name of the link for an address whose Service names none.
    pub fn link_for(&self, address: IpAddr) -> Option<&str> {
        self.unless_without_arp(self.interface.as_deref()).or_else(|| self.choose(address))
    }

    /// The name of the link whose subnet contains the address, or else the one in the settings, or else that of the
    /// default route.
    pub fn choose(&self, address: IpAddr) -> Option<&str> {
        self.by_subnet_or(self.unless_without_arp(self.interface.as_deref().or(self.fallback.as_deref())), address)
    }

    fn by_subnet_or<'a>(&'a self, named: Option<&'a str>, address: IpAddr) -> Option<&'a str> {
        let by_subnet = self.subnet_of(address).map(|(_, link)| link);
        let by_route = self.by_route[usize::from(address.is_ipv6())].as_ref().map(|it| &*it.name);
        by_subnet.or(named).or(by_route)
    }

    /// The link on which the nodes elect: that of this pool address, or else that of the default route. The fallback
    /// plays no part, as nodes of every version must come to the same choice.
    pub fn election_link(&self, pool: Option<IpAddr>) -> Option<&str> {
        let index = |choice: &&Choice| self.on(&choice.name, false).map_or(u32::MAX, |site| site.index);
        let first_with_subnet = || self.by_subnet.values().min_by_key(index);
        let without_pool = || self.by_route.iter().flatten().next().or_else(first_with_subnet).map(|it| &*it.name);
        let of_pool = || pool.and_then(|pool| self.by_subnet_or(None, pool));
        self.unless_without_arp(self.interface.as_deref()).or_else(of_pool).or_else(without_pool)
    }
}

/// The entry of the narrowest subnet that contains the address. Of two that do, that one sorts later.
pub fn narrowest<T>(subnets: &BTreeMap<IpNet, T>, address: IpAddr) -> Option<(&IpNet, &T)> {
    subnets.iter().rfind(|(subnet, _)| subnet.contains(&address))
}
