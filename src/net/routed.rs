//! The addresses of a routed group. They go on the loopback link unless another is named, and nothing is sent for them.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use rtnetlink::packet_route::address::{AddressFlags, AddressScope};

use super::monitor::Monitor;
use super::netlink::{Batch, Netlink};
use super::topology::{Address, Link, Topology};
use super::{Error, Settings, addresses, placement};
use crate::config::AddressRules;

/// It adds and removes only its own copies of the VIPs. One that an administrator added is used as it is.
pub struct RoutedAddresses {
    settings: Settings,
    rules: AddressRules,
    netlink: Netlink,
    /// It is read before each change, and wakes nobody, since a routed VIP does not depend on the links.
    watch: Monitor,
    /// What kube-vip left on the node, until the first change replaces or removes it.
    inherited: Vec<Located>,
}

/// A VIP as it is on one link.
#[derive(Clone, Copy, PartialEq)]
struct Located {
    link: u32,
    net: IpNet,
}

impl RoutedAddresses {
    /// Changes nothing.
    pub fn open(settings: Settings) -> Result<Self, Error> {
        super::check_capabilities()?;
        let watch = Monitor::open().map_err(Error::during("watch the node's links"))?;
        placement::verify_routed(&settings, &watch.topology)?;
        let netlink = Netlink::route().map_err(Error::during("open a netlink socket"))?;
        Ok(Self { settings, rules: AddressRules::default(), netlink, watch, inherited: Vec::new() })
    }

    pub fn with_rules(mut self, rules: AddressRules) -> Self {
        self.rules = rules;
        if rules.kube_vip_leftovers {
            // kube-vip treats any copy on its link as its own, and its ARP mode leaves host prefixes on Ethernet.
            let home = self.link().map(|(index, _)| index);
            self.inherited =
                self.copies(|link, copy| Some(link.index) == home || link.has_neighbours() && copy.is_host_prefix());
        }
        self
    }

    /// Reads what has changed on the node's links.
    pub fn review(&mut self) {
        while self.watch.advance() {}
    }

    /// The index and name of the VIPs' link.
    pub fn link(&self) -> Option<(u32, &str)> {
        self.home().map(|link| (link.index, link.name.as_str()))
    }

    /// Whether an earlier vipd or kube-vip has left a VIP on the node.
    pub fn has_leftover(&self) -> bool {
        !self.removable().is_empty()
    }

    /// Whether a VIP is on the node, whoever added it.
    pub fn is_present(&self) -> bool {
        !self.copies(|_, _| true).is_empty()
    }

    /// The VIPs that are on none of the node's links.
    pub fn absent(&mut self) -> Vec<IpAddr> {
        self.review();
        let copies = self.copies(|_, _| true);
        self.settings.vips.iter().copied().filter(|vip| copies.iter().all(|copy| copy.net.addr() != *vip)).collect()
    }

    /// The node's own address on the link of its default route, or else on the first link that has one.
    pub fn own_address(&self) -> Option<IpAddr> {
        let topology = &self.watch.topology;
        let by_route = topology.default_routes.iter().filter_map(|route| topology.links.get(&route.link));
        let links = by_route.chain(topology.links.values());
        let mut addresses = links.flat_map(|link| &link.addresses);
        let own = addresses.find(|address| {
            address.global
                && !address.flags.contains(AddressFlags::Deprecated)
                && !self.settings.vips.contains(&address.net.addr())
        });
        own.map(|address| address.net.addr())
    }

    /// Adds the addresses, or renews their lifetime. Leftovers that an addition does not replace are removed.
    pub fn hold(&mut self, lifetime: Duration) -> io::Result<()> {
        self.review();
        let home = self.home().ok_or(io::Error::from_raw_os_error(libc::ENODEV))?;
        let (mut batch, removable) = (Batch::default(), self.removable());
        for &vip in &self.settings.vips {
            let link = safe_link(vip, home, &self.watch.topology);
            let wanted = Located { link: link.index, net: vip.into() };
            for copy in removable.iter().filter(|copy| copy.net.addr() == vip && **copy != wanted) {
                batch.push(libc::RTM_DELADDR, 0, &addresses::message(copy.link, copy.net));
            }
            // An addition would replace the administrator's copy, and so make it expire.
            let mut copies = link.addresses.iter().filter(|copy| copy.net.addr() == vip);
            if copies.all(|copy| removable.contains(&Located { net: copy.net, ..wanted })) {
                addresses::add_in_scope(&mut batch, link.index, vip, lifetime, scope(vip, link, self.rules));
            }
        }
        self.execute(&batch)
    }

    pub fn release(&mut self) -> io::Result<()> {
        self.review();
        let mut batch = Batch::default();
        for copy in self.removable() {
            batch.push(libc::RTM_DELADDR, 0, &addresses::message(copy.link, copy.net));
        }
        self.execute(&batch)
    }

    fn execute(&mut self, batch: &Batch) -> io::Result<()> {
        addresses::execute(&self.netlink, batch).inspect(|()| self.inherited.clear())
    }

    fn home(&self) -> Option<&Link> {
        self.watch.topology.links.values().find(|link| match &self.settings.interface {
            Some(name) => link.name == *name,
            None => link.is_loopback(),
        })
    }

    /// vipd's copies always expire. Older kernels keep its mark on one that an administrator has made permanent.
    fn removable(&self) -> Vec<Located> {
        self.copies(|link, copy| {
            copy.is_vipds() && !copy.flags.contains(AddressFlags::Permanent)
                || self.inherited.contains(&Located { link: link.index, net: copy.net })
        })
    }

    fn copies(&self, matches: impl Fn(&Link, &Address) -> bool) -> Vec<Located> {
        let copies = self.settings.vips.iter().flat_map(|vip| self.watch.topology.copies(*vip));
        let copies = copies.filter(|(link, copy)| matches(link, copy));
        copies.map(|(link, copy)| Located { link: link.index, net: copy.net }).collect()
    }
}

/// The link for an address that the settings put on `named`.
///
/// When a link loses its last IPv4 address, the kernel removes every IPv4 route through it. So an IPv4 address goes on
/// `lo` in place of an unnumbered Ethernet link. A dummy link carries no routes, and a VRF's port has no substitute.
pub(super) fn safe_link<'a>(address: IpAddr, named: &'a Link, topology: &'a Topology) -> &'a Link {
    let stays = |it: &Address| it.net.addr().is_ipv4() && !it.is_vipds();
    if address.is_ipv6() || !named.has_neighbours() || named.is_port || named.addresses.iter().any(stays) {
        return named;
    }
    topology.links.values().find(|link| link.is_loopback()).unwrap_or(named)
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
        Some(name) => link.name == name,
        None => link.addresses.iter().any(|own| own.net.addr() == address),
    });
    let addresses = link.into_iter().flat_map(|link| &link.addresses);
    let lasting = addresses.filter(|own| own.global && own.is_usable() && !own.is_transient());
    Ok(lasting.map(|own| own.net.addr()).collect())
}
