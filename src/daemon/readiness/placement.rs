//! Compares which addresses two instances serve, by which means, and on which links.

use std::net::IpAddr;

use super::predecessor::Predecessor;
use super::{Objection, Subject};
use crate::config::{Announcer, Group, Services, Settings};
use crate::driver::group::link_settings;
use crate::net::placement::{Placement, Sites, View};
use crate::net::topology::Topology;
use crate::status::{RoutingStatus, ServicesStatus};

/// Anything is as good as a link or sessions that are down, unless the rollout `has_halted` while they worked.
pub fn compare(old: &Predecessor, new: &Settings, has_halted: bool) -> Vec<Objection> {
    let comparison = match Topology::read() {
        Ok(topology) => Comparison { topology, has_halted },
        Err(error) => return vec![Subject::Undecided.objection(format!("cannot list the node's links: {error}"))],
    };
    let of_groups = old.groups().map(|(old, status)| comparison.group(old, status.routing.as_ref(), new));
    let of_services = old.services().map(|(old, status)| comparison.services(old, status, new.services.as_ref()));
    of_groups.chain(of_services).filter_map(Result::err).map(|why| Subject::Placement.objection(why)).collect()
}

struct Comparison {
    topology: Topology,
    has_halted: bool,
}

/// How likely an address is to work on a link, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Down,
    OutsideSubnet,
    InSubnet,
}

/// An address that the new settings put on another link.
struct Move {
    address: IpAddr,
    from: (String, Fit),
    to: (String, Fit),
}

impl Comparison {
    fn group(&self, old: &Group, routing: Option<&RoutingStatus>, new: &Settings) -> Result<(), String> {
        let link_of = |group: &Group, address| {
            let vip = group.vips.iter().find(|vip| vip.address == address)?;
            Some(Placement::new(vip, &link_settings(group), &self.topology, None).choice?.name)
        };
        let mut moves = Vec::new();
        for &vip in &old.election.vips {
            let Some(new) = new.groups.iter().find(|group| group.has_vip(vip)) else {
                return Err(format!("the running vipd keeps {vip}, and these settings do not"));
            };
            let announcers = [old, new].map(|group| group.routed.as_ref().map(|routed| &routed.announcer));
            self.same_means(&vip.to_string(), announcers, routing)?;
            if announcers == [None, None] {
                moves.extend(self.move_of(vip, link_of(old, vip).as_deref(), link_of(new, vip).as_deref()));
            }
        }
        are_for_the_better(&moves)
    }

    fn services(&self, old: &Services, status: &ServicesStatus, new: Option<&Services>) -> Result<(), String> {
        let new = new.ok_or("the running vipd serves the Services, and these settings do not")?;
        self.same_means("the Services", [old, new].map(|it| it.announcer.as_ref()), status.routing.as_ref())?;
        if old.announcer.is_some() || new.announcer.is_some() {
            return Ok(());
        }
        let [old_sites, new_sites] = [old, new].map(|services| {
            let mut sites = Sites::new(services.interface.clone(), services.fallback_interface.clone());
            sites.update(&self.topology);
            sites
        });
        let in_use = status.services.iter().flat_map(|service| &service.addresses).map(|it| it.address);
        let addresses = in_use.chain(new.first_address_on_link());
        let move_of = |address| self.move_of(address, old_sites.link_for(address), new_sites.link_for(address));
        are_for_the_better(&Vec::from_iter(addresses.filter_map(move_of)))
    }

    /// Nothing on the node shows whether clients would be reached by other means.
    fn same_means(
        &self,
        what: &str,
        announcers: [Option<&Announcer>; 2],
        routing: Option<&RoutingStatus>,
    ) -> Result<(), String> {
        let [old, new] = announcers.map(|announcer| match announcer {
            None => "on a link".to_owned(),
            Some(Announcer::Bgp(..)) => "by BGP".to_owned(),
            Some(Announcer::Table(table)) => format!("in the routing table {}", table.id),
        });
        let has_a_session = routing.iter().flat_map(|routing| &routing.sessions).any(|it| it.is_established());
        let is_down = matches!(announcers[0], Some(Announcer::Bgp(..))) && !has_a_session;
        if old == new || is_down && !self.has_halted {
            return Ok(());
        }
        Err(format!("the running vipd announces {what} {old}, and this one would do so {new}"))
    }

    fn move_of(&self, address: IpAddr, from: Option<&str>, to: Option<&str>) -> Option<Move> {
        let (from, to) = (self.fit(address, from, self.has_halted), self.fit(address, to, false));
        (from.0 != to.0 && from.1 != Fit::Down).then_some(Move { address, from, to })
    }

    /// Also returns the link's main name, or that of the bridge or bond whose port it is.
    fn fit(&self, address: IpAddr, name: Option<&str>, counts_as_up: bool) -> (String, Fit) {
        let topology = &self.topology;
        let Some(link) = name.and_then(|name| topology.link_named(name)).map(|link| topology.above(link)) else {
            return (name.unwrap_or("no link").to_owned(), Fit::Down);
        };
        let has_subnet = View::of_family(address.is_ipv6(), topology).subnets(link).any(|net| net.contains(&address));
        let fit = match (counts_as_up || link.has_carrier(), has_subnet) {
            (false, _) => Fit::Down,
            (true, false) => Fit::OutsideSubnet,
            (true, true) => Fit::InSubnet,
        };
        (link.name.clone(), fit)
    }
}

/// A move between two links that look alike passes only together with one that is a repair.
fn are_for_the_better(moves: &[Move]) -> Result<(), String> {
    let is_a_repair = moves.iter().any(|it| it.to.1 > it.from.1);
    let worse = moves.iter().find(|it| it.to.1 < it.from.1);
    let Some(Move { address, from: (from, old_fit), to: (to, fit) }) = worse.or(moves.first().filter(|_| !is_a_repair))
    else {
        return Ok(());
    };
    let why = match fit {
        Fit::Down => "which is down or has no carrier",
        _ if fit < old_fit => "which does not have its subnet",
        _ => "and nothing shows that its clients are there",
    };
    Err(format!("{address} would move from {from} to {to}, {why}"))
}

#[cfg(test)]
mod tests {
    use super::Fit::*;
    use super::*;

    #[test]
    fn addresses_may_change_links_only_if_one_gains_and_none_loses() {
        let verdict = |fits: &[(Fit, Fit)]| {
            let address = IpAddr::from([192, 0, 2, 100]);
            let moves = fits.iter().map(|&(from, to)| Move { address, from: ("a".into(), from), to: ("b".into(), to) });
            are_for_the_better(&Vec::from_iter(moves)).err().unwrap_or_default()
        };
        assert_eq!(verdict(&[]), "");
        assert_eq!(verdict(&[(OutsideSubnet, OutsideSubnet), (OutsideSubnet, InSubnet)]), "");
        assert!(verdict(&[(OutsideSubnet, InSubnet), (InSubnet, OutsideSubnet)]).contains("not have its subnet"));
        assert!(verdict(&[(InSubnet, InSubnet)]).contains("nothing shows"));
        assert!(verdict(&[(OutsideSubnet, Down)]).contains("no carrier"));
    }
}
