//! Refuses settings that waiting cannot put right.

use std::fmt::Display;

use super::View;
use crate::base::list_some;
use crate::config::vips::is_link_local;
use crate::net::topology::{Link, Topology};
use crate::net::{Error, Settings};

pub fn verify(settings: &Settings, topology: &Topology) -> Result<(), Error> {
    let links = || topology.links.values().filter(|link| link.has_neighbours());
    let present = || summary(&Vec::from_iter(links().map(|link| &link.name)), "none");
    for name in settings.named_links().map(str::to_owned) {
        match topology.link_named(&name) {
            None => return Err(Error::NoSuchLink { name, present: present() }),
            Some(_) if links().next().is_none() => return Err(Error::NoNeighbours { name }),
            Some(_) => {}
        }
    }
    verify_not_own(settings, topology)?;
    for vip in &settings.vips {
        let named = settings.link_of(vip).and_then(|name| topology.link_named(name));
        if let Some(link) = named.filter(|link| !link.has_neighbours() && is_link_local(vip.address)) {
            return Err(Error::LinkLocalWithoutNdp { vip: vip.address, link: link.name.clone() });
        }
        let view = View::new(vip.address, settings, topology);
        let is_unconfigured = |link| !view.has_own_address(link) || !link.has_carrier();
        let may_get_a_link = || links().filter(|link| !link.is_port).any(is_unconfigured);
        if !named.is_some_and(Link::has_neighbours) && view.choose(None).is_none() && !may_get_a_link() {
            let subnets =
                links().flat_map(|link| view.own_addresses(link).map(|it| format!("{} has {}", link.name, it.net)));
            let subnets = summary(&Vec::from_iter(subnets), "this node has no link with ARP and NDP");
            let example = links().find(|link| !link.is_port).map_or("eth0", |link| &link.name).to_owned();
            return Err(Error::NoChoice { vip: vip.address, subnets, example });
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
    settings.vips.iter().try_for_each(|vip| {
        let view = View::new(vip.address, settings, topology);
        let choice = view.choose_for(settings.link_of(vip), None);
        match view.owner(choice.and_then(|choice| choice.link(topology)).map(|link| link.index)) {
            Some(link) => Err(Error::OwnAddress { vip: vip.address, link: link.name.clone() }),
            None => Ok(()),
        }
    })
}

/// A Kubernetes node has a link for each pod, which would bury the rest of a message.
fn summary(items: &[impl Display], if_empty: &str) -> String {
    if items.is_empty() { if_empty.to_owned() } else { list_some(items, 12) }
}
