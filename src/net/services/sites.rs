//! Which link each Service's address belongs on, and on which the nodes meet. It does no I/O.
//!
//! The rules are those of a group's VIP, worked out once for each subnet and not for each address.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::net::placement::{self, Site};
use crate::net::topology::Topology;

/// Subnets that have gone are remembered until there are this many in all.
const MAX_SUBNETS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sites {
    interface: Option<String>,
    /// For an address in no subnet, in place of the default route's link.
    fallback: Option<String>,
    /// The narrowest first. One that has gone is likely to return, and meanwhile the default route's link is the wrong one.
    subnets: Vec<(IpNet, String)>,
    /// For IPv4 and for IPv6, as are the sites of each link.
    default: [Option<String>; 2],
    links: BTreeMap<String, [Site; 2]>,
}

impl Sites {
    pub fn new(interface: Option<String>, fallback: Option<String>) -> Self {
        Self { interface, fallback, ..Self::default() }
    }

    /// These sites, brought up to date.
    pub fn review(&self, topology: &Topology) -> Self {
        let mut new = Self::new(self.interface.clone(), self.fallback.clone());
        let mut usable = Vec::from_iter(topology.links.values().filter(|link| link.has_neighbours()));
        usable.sort_by_key(|link| !link.has_carrier());
        for link in usable {
            let previous = |ipv6| self.on(&link.name, ipv6).and_then(|site| site.own);
            let [Some((v4, v4_subnets)), Some((v6, v6_subnets))] =
                [false, true].map(|ipv6| placement::survey(link, ipv6, topology, previous(ipv6)))
            else {
                continue;
            };
            new.links.insert(link.name.clone(), [v4, v6]);
            new.subnets.extend(v4_subnets.into_iter().chain(v6_subnets).map(|net| (net, link.name.clone())));
        }
        // Of two links in one subnet, the one in use stays.
        new.subnets.sort_by_key(|subnet| self.subnets.iter().position(|old| old == subnet).unwrap_or(usize::MAX));
        for gone in &self.subnets {
            if new.subnets.len() < MAX_SUBNETS && new.subnets.iter().all(|(net, _)| *net != gone.0) {
                new.subnets.push(gone.clone());
            }
        }
        new.subnets.sort_by_key(|(net, _)| Reverse(net.prefix_len()));
        new.default = [false, true].map(|ipv6| {
            let routes = topology.default_routes.iter().filter(|route| route.ipv6 == ipv6);
            let mut links = routes.filter_map(|route| topology.links.get(&route.link));
            let by_route = links.find(|link| link.has_neighbours()).map(|link| link.name.clone());
            let previous = self.default[usize::from(ipv6)].clone();
            previous
                .clone()
                .filter(|name| new.on(name, ipv6).is_some_and(|site| site.own.is_some()))
                .or(by_route)
                .or(previous)
        });
        new
    }

    pub fn on(&self, link: &str, ipv6: bool) -> Option<&Site> {
        Some(&self.links.get(link)?[usize::from(ipv6)])
    }

    /// The name of the link for an address whose Service names none.
    pub fn link_for(&self, address: IpAddr) -> Option<&str> {
        self.interface.as_deref().or_else(|| self.choose(address))
    }

    /// The name of the link whose subnet contains the address, or else the one in the settings, or else that of the
    /// default route.
    pub fn choose(&self, address: IpAddr) -> Option<&str> {
        self.by_subnet_or(self.interface.as_ref().or(self.fallback.as_ref()), address)
    }

    fn by_subnet_or<'a>(&'a self, named: Option<&'a String>, address: IpAddr) -> Option<&'a str> {
        let by_subnet = self.subnets.iter().find(|(net, _)| net.contains(&address)).map(|(_, link)| link);
        let by_route = self.default[usize::from(address.is_ipv6())].as_ref();
        by_subnet.or(named).or(by_route).map(String::as_str)
    }

    /// Every node must come to the same choice: the link of this pool address, or else that of the default route.
    /// The fallback plays no part, as nodes of every version must meet.
    pub fn meeting_link(&self, pool: Option<IpAddr>) -> Option<&str> {
        let any = || {
            self.subnets
                .iter()
                .map(|(_, link)| link)
                .min_by_key(|link| self.on(link, false).map_or(u32::MAX, |site| site.index))
        };
        let without_pool = || self.default.iter().flatten().next().or_else(any).map(String::as_str);
        let of_pool = || pool.and_then(|pool| self.by_subnet_or(None, pool));
        self.interface.as_deref().or_else(of_pool).or_else(without_pool)
    }
}
