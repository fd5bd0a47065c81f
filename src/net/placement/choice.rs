//! Which link a VIP belongs on, while links are renamed, created again, or made the port of a bridge or bond.

use std::cmp::Reverse;

use ipnet::IpNet;

use super::View;
use crate::net::topology::{Link, Topology, prefixes_of};

/// The link on which a VIP is announced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// A link that is created again keeps its name, and one that is renamed keeps its index.
    pub name: String,
    /// That of the link that was chosen. If it is a port, `name` is its bridge's or bond's.
    index: Option<u32>,
    reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reason {
    Name,
    Subnet,
    DefaultRoute,
}

impl Choice {
    fn of(link: &Link, reason: Reason, topology: &Topology) -> Self {
        Self { name: topology.above(link).name.clone(), index: Some(link.index), reason }
    }

    pub fn link<'a>(&self, topology: &'a Topology) -> Option<&'a Link> {
        Some(topology.above(self.chosen(topology)?))
    }

    fn chosen<'a>(&self, topology: &'a Topology) -> Option<&'a Link> {
        self.index.and_then(|index| topology.links.get(&index)).or_else(|| topology.link_named(&self.name))
    }

    /// The same choice, with the name and index that its link has now.
    fn updated(&self, topology: &Topology) -> Self {
        self.chosen(topology).map_or_else(|| self.clone(), |link| Self::of(link, self.reason, topology))
    }
}

impl<'a> View<'a> {
    /// Chooses the link with this name, or the `previous` one if it has been renamed. If no link is named, or one
    /// without ARP and NDP, it chooses by subnet.
    pub fn choose_for(&self, name: Option<&str>, previous: Option<&Choice>) -> Option<Choice> {
        let Some(name) = name else { return self.choose(previous) };
        let renamed = || self.topology.links.get(&previous.filter(|it| it.reason == Reason::Name)?.index?);
        match self.topology.link_named(name).or_else(renamed) {
            Some(link) if link.has_neighbours() => Some(Choice::of(link, Reason::Name, self.topology)),
            Some(_) => self.choose(previous),
            None => Some(Choice { name: name.to_owned(), index: None, reason: Reason::Name }),
        }
    }

    pub fn choose(&self, previous: Option<&Choice>) -> Option<Choice> {
        self.choose_among(prefixes_of(self.vip), previous)
    }

    /// Chooses a link in one of these subnets, or else that of the default route. The `previous` choice comes first
    /// while it will do, then the narrowest subnet, and then a link with carrier.
    pub fn choose_among(&self, subnets: impl IntoIterator<Item = IpNet>, previous: Option<&Choice>) -> Option<Choice> {
        let (topology, previous) = (self.topology, previous.map(|previous| previous.updated(self.topology)));
        let is_previous = |link: &Link| previous.as_ref().is_some_and(|it| it.name == topology.above(link).name);
        let best = (subnets.into_iter())
            .flat_map(|subnet| topology.links_in(subnet).map(move |link| (link, subnet)))
            .filter(|(link, subnet)| link.has_neighbours() && self.subnets(link).any(|own| own == *subnet))
            .min_by_key(|(link, subnet)| (!is_previous(link), Reverse(subnet.prefix_len()), !link.has_carrier()));
        if let Some((link, _)) = best {
            return Some(Choice::of(link, Reason::Subnet, topology));
        }
        // A subnet that has gone is likely to return, and meanwhile the default route's link is the wrong one.
        let is_addressed = |link: &'a Link| link.has_neighbours() && self.has_own_address(link);
        if previous
            .as_ref()
            .is_some_and(|it| it.reason == Reason::Subnet || it.link(topology).is_some_and(is_addressed))
        {
            return previous;
        }
        let routes = topology.default_routes.iter().filter(|route| route.is_ipv6() == self.vip.is_ipv6());
        let mut links = routes.filter_map(|route| topology.links.get(&route.link));
        links
            .find(|link| link.has_neighbours())
            .map(|link| Choice::of(link, Reason::DefaultRoute, topology))
            .or(previous)
    }
}
