//! The addresses of a routed group. They go on the loopback link unless another is named, and nothing is sent for them.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use rtnetlink::packet_route::address::{AddressFlags, AddressScope};
use rustix::io::Errno;

use super::{Addition, Refusal, execute, put, remove_leftovers};
use crate::config::AddressRules;
use crate::net::netlink::Batch;
use crate::net::placement::{self, Copies};
use crate::net::topology::{Address, Link, Topology};
use crate::net::{Error, Network, Settings};

/// It adds and removes only its own copies of the VIPs. One that an administrator added is used as it is.
pub struct RoutedAddresses {
    settings: Settings,
    rules: AddressRules,
    /// What kube-vip left on the node, with the index of its link, until the first change replaces or removes it.
    inherited: Vec<(IpNet, u32)>,
}

impl RoutedAddresses {
    /// Changes nothing.
    pub fn new(settings: Settings, rules: AddressRules, topology: &Topology) -> Result<Self, Error> {
        placement::verify_routed(&settings, topology)?;
        // kube-vip treats any copy on its link as its own, and its ARP mode leaves host prefixes on Ethernet.
        let home = named_or_loopback(settings.interface.as_deref(), topology).ok().map(|link| link.index);
        let copies = settings.addresses().filter(|_| rules.kube_vip_leftovers).flat_map(|vip| topology.copies(vip));
        let inherited = copies
            .filter(|(link, copy)| Some(link.index) == home || link.has_neighbours() && copy.is_host_prefix())
            .map(|(link, copy)| (copy.net, link.index))
            .collect();
        Ok(Self { settings, rules, inherited })
    }

    pub fn link<'a>(&self, topology: &'a Topology) -> Option<&'a Link> {
        named_or_loopback(self.settings.interface.as_deref(), topology).ok()
    }

    /// Whether an earlier vipd or kube-vip has left a VIP on the node.
    pub fn has_leftover(&self, topology: &Topology) -> bool {
        self.settings.addresses().any(|vip| !self.removable(vip, topology).is_empty())
    }

    /// The VIPs that are on none of the node's links, whoever might have added them.
    pub fn absent(&self, topology: &Topology) -> Vec<IpAddr> {
        self.settings.addresses().filter(|vip| topology.copies(*vip).next().is_none()).collect()
    }

    /// The node's own address on the link of its default route, or else on the first link that has one.
    pub fn own_address(&self, topology: &Topology) -> Option<IpAddr> {
        let by_route = topology.default_routes.iter().filter_map(|route| topology.links.get(&route.link));
        let mut addresses = by_route.chain(topology.links.values()).flat_map(|link| &link.addresses);
        let own = addresses.find(|address| {
            address.global
                && !address.flags.contains(AddressFlags::Deprecated)
                && !self.settings.has_vip(address.net.addr())
        });
        own.map(|address| address.net.addr())
    }

    /// Adds the addresses, or renews their lifetime. Leftovers that an addition does not replace are removed.
    pub fn hold(&mut self, lifetime: Duration, network: &mut Network) -> io::Result<()> {
        let (topology, mut batch) = (network.current_topology(), Batch::default());
        for (vip, name) in self.settings.vips.iter().map(|vip| (vip.address, self.settings.link_of(vip))) {
            let link = routed_link(vip, name, topology).map_err(|_| Errno::NODEV)?;
            let leftovers = self.removable(vip, topology);
            // An addition would replace the administrator's copy, and so make it expire.
            if topology.copies(vip).any(|(on, copy)| on.index == link.index && !self.is_removable(on, copy)) {
                remove_leftovers(&mut batch, &leftovers, Some(link.index));
            } else {
                let scope = scope(vip, link, self.rules);
                put(&mut batch, Addition { scope, ..Addition::new(vip, link.index, lifetime) }, &leftovers);
            }
        }
        execute(&network.netlink, &batch).inspect(|()| self.inherited.clear())
    }

    pub fn release(&mut self, network: &mut Network) -> io::Result<()> {
        let (topology, mut batch) = (network.current_topology(), Batch::default());
        self.settings.addresses().for_each(|vip| remove_leftovers(&mut batch, &self.removable(vip, topology), None));
        execute(&network.netlink, &batch).inspect(|()| self.inherited.clear())
    }

    fn removable(&self, vip: IpAddr, topology: &Topology) -> Vec<Copies> {
        Copies::by_link(topology.copies(vip).filter(|(link, copy)| self.is_removable(link, copy)).collect())
    }

    /// vipd's copies always expire. Older kernels keep its mark on one that an administrator has made permanent.
    fn is_removable(&self, link: &Link, copy: &Address) -> bool {
        copy.is_vipds() && !copy.flags.contains(AddressFlags::Permanent)
            || self.inherited.contains(&(copy.net, link.index))
    }
}

pub fn named_or_loopback<'a>(name: Option<&str>, topology: &'a Topology) -> Result<&'a Link, Refusal> {
    let link = topology.links.values().find(|link| name.map_or(link.is_loopback(), |name| link.is_named(name)));
    link.ok_or_else(|| Refusal::Link(format!("{} is missing", name.unwrap_or("the loopback link"))))
}

/// The link for a routed address that the settings put on the link with this name, or on none.
///
/// When a link loses its last IPv4 address, the kernel removes every IPv4 route through it. So an IPv4 address goes on
/// `lo` in place of an unnumbered Ethernet link. A dummy link carries no routes, and a VRF's port has no substitute.
pub fn routed_link<'a>(address: IpAddr, name: Option<&str>, topology: &'a Topology) -> Result<&'a Link, Refusal> {
    let named = named_or_loopback(name, topology)?;
    let stays = |it: &Address| it.net.addr().is_ipv4() && !it.is_vipds();
    if address.is_ipv6() || !named.has_neighbours() || named.is_port || named.addresses.iter().any(stays) {
        return Ok(named);
    }
    named_or_loopback(None, topology)
}

/// The scope that keeps a routed address from becoming the source of the node's own traffic.
///
/// IPv4 ignores deprecation. For a route through a link with no address, it takes the node's first global one, starting
/// with `lo`. Host scope prevents that, but also moves an address to the front of its link, where other programs take
/// it for the node's. So beside an address of the node's own, which is chosen first anyway, the scope is global.
pub(super) fn scope(address: IpAddr, link: &Link, rules: AddressRules) -> AddressScope {
    let is_own = |it: &Address| it.net.addr().is_ipv4() && it.global && !it.flags.contains(AddressFlags::Deprecated);
    let follows_own = !link.is_loopback() && link.addresses.iter().any(is_own);
    if address.is_ipv6() || rules.global_scope || follows_own { AddressScope::Universe } else { AddressScope::Host }
}

/// The node's addresses on the link with this name, or else on the one that has `address`. VIPs, which are
/// deprecated, and temporary addresses are left out: a next hop must not leave.
pub fn lasting_addresses_beside(address: IpAddr, name: Option<&str>) -> io::Result<Vec<IpAddr>> {
    let topology = Topology::read()?;
    let link = topology.links.values().find(|link| match name {
        Some(name) => link.is_named(name),
        None => link.addresses.iter().any(|own| own.net.addr() == address),
    });
    let addresses = link.into_iter().flat_map(|link| &link.addresses);
    let lasting = addresses.filter(|own| own.global && own.is_usable() && !own.is_transient());
    Ok(lasting.map(|own| own.net.addr()).collect())
}
