//! The node's links, addresses and default routes, with indexes so that no question about one VIP scans them all.

#[cfg(test)]
mod in_a_namespace;
mod messages;
pub mod routes;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressFlags;
use rtnetlink::packet_route::link::LinkFlags;

pub use self::messages::{IFA_RT_PRIORITY, Lifetime, service_lifetimes};
pub use self::routes::Route;
use crate::base::Mac;
use crate::config::{Installation, Vip};
use crate::wire::infiniband;

/// vipd's `IFA_PROTO`, which `ip address` shows as `proto 0x76`.
pub const ADDRESS_MARK: u8 = b'v';

/// The metric of a Service's address, which tells it from a group's VIP. A host prefix has no route for it to affect,
/// and unlike a protocol it is kept by kernels since 4.18.
pub const SERVICE_METRIC: u32 = 7446;
/// The bits of a metric that say so. The others tell the installations apart.
pub const SERVICE_METRIC_MASK: u32 = 0xffff;
/// The metric of a VIP that has a subnet's prefix.
pub const SUBNET_METRIC: u32 = 7445;

pub fn service_metric(installation: Installation) -> u32 {
    u32::from(installation.0) << 16 | SERVICE_METRIC
}

#[derive(Debug, Default)]
pub struct Topology {
    /// By their index. Change them only through the methods here, which keep the indexes up to date.
    pub links: BTreeMap<u32, Link>,
    /// Those of the main table, with the lowest metric first.
    pub default_routes: Vec<Route>,
    /// The Services' addresses of every installation, each with the index of its link. They are not among [`Link::addresses`].
    pub services: BTreeSet<(IpAddr, u32)>,
    /// Each link's MAC and index.
    macs: BTreeSet<(Mac, u32)>,
    /// Every link's addresses, by address, link and prefix length.
    by_address: BTreeMap<(IpAddr, u32, u8), Address>,
    /// How many addresses there are in each subnet on each link. Host prefixes are left out.
    by_subnet: BTreeMap<(IpNet, u32), usize>,
}

/// What one message changed in a [`Topology`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// The link came, went or changed. Its addresses and default routes may have gone too.
    Link(u32),
    Address {
        link: u32,
        address: IpAddr,
        /// The address is vipd's, before and after the change, so only the placement of that VIP can differ.
        is_vipds: bool,
    },
    DefaultRoute,
    /// Messages were lost, and everything was read again.
    Unknown,
}

impl Change {
    /// Whether the placement of one of these VIPs can differ now.
    pub fn may_concern(&self, vips: &[Vip]) -> bool {
        !matches!(self, Self::Address { address, is_vipds: true, .. } if vips.iter().all(|vip| vip.address != *address))
    }
}

#[derive(Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alternative_names: Vec<String>,
    /// `None` unless it is an Ethernet or an InfiniBand link.
    pub mac: Option<Mac>,
    pub infiniband: Option<infiniband::Port>,
    /// Its switch port passes nothing, whatever the kernel says of its carrier.
    pub is_dead: bool,
    pub flags: LinkFlags,
    /// It is a port of a bridge or bond, so addresses belong elsewhere.
    pub is_port: bool,
    /// The bridge or bond that receives its frames.
    pub master: Option<u32>,
    /// The node is an IPv6 router there.
    pub forwards_ipv6: bool,
    /// The kernel reports a quick loss and return of carrier as one event, in which only this has changed.
    pub carrier_changes: u32,
    /// In the order in which the kernel reported them.
    pub addresses: Vec<Address>,
    sample: OnceCell<Vec<Address>>,
}

impl Link {
    pub fn has_carrier(&self) -> bool {
        self.flags.contains(LinkFlags::Up | LinkFlags::Running | LinkFlags::LowerUp) && !self.is_dead
    }

    /// Whether ARP and NDP work on it.
    pub fn has_neighbours(&self) -> bool {
        self.mac.is_some() && !self.flags.contains(LinkFlags::Noarp)
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name == name || self.alternative_names.iter().any(|other| other == name)
    }

    pub fn is_loopback(&self) -> bool {
        self.flags.contains(LinkFlags::Loopback)
    }

    /// The first few addresses of each kind, in order and without vipd's. A link may have thousands that are alike.
    ///
    /// Addresses are of one kind if they have the same flags and subnet, or are all host prefixes. Another program's
    /// copies of the VIPs may come before the node's own address, so the sample keeps many of each kind.
    pub fn sample_of_addresses(&self) -> &[Address] {
        const OF_EACH_KIND: usize = 64;
        self.sample.get_or_init(|| {
            let mut counts = BTreeMap::new();
            let is_among_the_first = |address: &Address| {
                let kind = (address.is_ipv6(), address.subnet(), address.flags.bits(), address.global);
                let count = counts.entry(kind).or_insert(0);
                *count += 1;
                *count <= OF_EACH_KIND
            };
            self.addresses.iter().copied().filter(|address| !address.is_vipds()).filter(is_among_the_first).collect()
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address with its prefix length.
    pub net: IpNet,
    pub flags: AddressFlags,
    pub global: bool,
    /// It has [`ADDRESS_MARK`], which kernels before 5.18 do not keep, or [`SUBNET_METRIC`].
    pub marked: bool,
}

impl Address {
    pub fn is_ipv6(&self) -> bool {
        self.net.addr().is_ipv6()
    }

    /// `None` for a host prefix.
    pub fn subnet(&self) -> Option<IpNet> {
        (!self.is_host_prefix()).then(|| self.net.trunc())
    }

    pub fn is_host_prefix(&self) -> bool {
        self.net.prefix_len() == self.net.max_prefix_len()
    }

    /// Whether vipd added it. Kernels that drop the mark still show a shape that only vipd gives an address.
    pub fn is_vipds(&self) -> bool {
        let shape = self.flags & (AddressFlags::Deprecated | AddressFlags::Permanent);
        self.marked || (self.is_host_prefix() && shape == AddressFlags::Deprecated)
    }

    /// Whether it is deprecated, an IPv4 secondary or an IPv6 temporary address. The last two share a flag.
    pub fn is_transient(&self) -> bool {
        self.flags.intersects(AddressFlags::Deprecated | AddressFlags::Secondary)
    }

    /// The kernel is still checking that no other host has it, which takes a second or two.
    pub fn is_tentative(&self) -> bool {
        self.flags.contains(AddressFlags::Tentative) && !self.flags.contains(AddressFlags::Dadfailed)
    }

    pub fn is_usable(&self) -> bool {
        !self.flags.intersects(AddressFlags::Tentative | AddressFlags::Dadfailed)
    }
}

/// Every prefix that contains the address, from the narrowest to the widest.
pub fn prefixes_of(address: IpAddr) -> impl Iterator<Item = IpNet> {
    std::iter::successors(Some(address.into()), IpNet::supernet)
}

impl Topology {
    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.values().find(|link| link.is_named(name))
    }

    /// The link that carries this one's addresses: itself, or the bridge or bond at the top of it.
    pub fn above<'a>(&'a self, link: &'a Link) -> &'a Link {
        // The kernel allows no deeper nesting. The limit also ends a loop among links that are about to be updated.
        const MAX_DEPTH: usize = 8;
        let masters = std::iter::successors(Some(link), |link| self.links.get(&link.master?));
        masters.take(MAX_DEPTH).last().unwrap_or(link)
    }

    /// Whether IPv6 is enabled on the link. Netlink reports no change of that, but all its addresses go with it.
    pub fn has_ipv6(&self, link: u32) -> bool {
        let Some(link) = self.links.get(&link) else { return false };
        let setting = || std::fs::read_to_string(format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", link.name));
        link.sample_of_addresses().iter().any(Address::is_ipv6) || setting().is_ok_and(|value| value.trim() == "0")
    }

    /// Whether one of the node's links has this MAC.
    pub fn owns(&self, mac: Mac) -> bool {
        self.links_with(mac).next().is_some()
    }

    pub fn links_with(&self, mac: Mac) -> impl Iterator<Item = &Link> {
        self.macs.range((mac, 0)..=(mac, u32::MAX)).filter_map(|(_, link)| self.links.get(link))
    }

    /// Every link's addresses, each with its link. They may be thousands.
    pub fn all_addresses(&self) -> impl Iterator<Item = (&Link, &Address)> {
        self.links.values().flat_map(|link| link.addresses.iter().map(move |address| (link, address)))
    }

    /// Each copy of an address with its link, in the links' order. Those that were added for Services are left out.
    pub fn copies(&self, address: IpAddr) -> impl Iterator<Item = (&Link, &Address)> {
        let copies = self.by_address.range((address, 0, 0)..=(address, u32::MAX, u8::MAX));
        copies.filter_map(|((_, link, _), copy)| Some((self.links.get(link)?, copy)))
    }

    /// The links that have an address in exactly this subnet.
    pub fn links_in(&self, subnet: IpNet) -> impl Iterator<Item = &Link> {
        self.by_subnet.range((subnet, 0)..=(subnet, u32::MAX)).filter_map(|((_, link), _)| self.links.get(link))
    }

    /// Whether the address is outside all of the node's subnets.
    pub fn is_behind_router(&self, address: IpAddr) -> bool {
        prefixes_of(address).all(|subnet| self.links_in(subnet).next().is_none())
    }

    /// The links on which a Service has this address.
    pub fn service_links(&self, address: IpAddr) -> impl Iterator<Item = u32> {
        self.services.range((address, 0)..=(address, u32::MAX)).map(|(_, link)| *link)
    }

    /// Notes that a Service has the address on this link, in place of any other host prefix. Returns whether that is new.
    pub fn add_service(&mut self, address: IpAddr, link: u32) -> bool {
        self.set_address(link, address.into(), None);
        self.services.insert((address, link))
    }

    /// Whether a Service has the address on the node, if only as a leftover.
    pub fn has_service(&self, address: IpAddr) -> bool {
        self.service_links(address).next().is_some()
    }

    /// Notes the one link on which vipd now has a Service's address, if any. The monitor is not told of additions.
    pub fn set_service_link(&mut self, address: IpAddr, link: Option<u32>) {
        for old in Vec::from_iter(self.service_links(address).filter(|old| Some(*old) != link)) {
            self.services.remove(&(address, old));
        }
        link.into_iter().for_each(|link| _ = self.add_service(address, link));
    }

    /// Adds a link or updates it, in which case its addresses stay. Returns whether anything has changed.
    fn set_link(&mut self, new: Link) -> bool {
        let link = self.links.entry(new.index).or_default();
        let [before, after] = [&*link, &new].map(|it| {
            (
                &it.name,
                &it.alternative_names,
                (it.mac, it.infiniband),
                it.flags,
                it.is_port,
                it.master,
                it.forwards_ipv6,
                it.carrier_changes,
            )
        });
        if before == after {
            return false;
        }
        link.mac.inspect(|mac| _ = self.macs.remove(&(*mac, new.index)));
        self.macs.extend(new.mac.map(|mac| (mac, new.index)));
        *link = Link { addresses: std::mem::take(&mut link.addresses), is_dead: link.is_dead, ..new };
        true
    }

    /// Returns whether the link was known.
    fn remove_link(&mut self, index: u32) -> bool {
        let Some(link) = self.links.remove(&index) else { return false };
        link.mac.inspect(|mac| _ = self.macs.remove(&(*mac, index)));
        for Address { net, .. } in link.addresses {
            self.by_address.remove(&(net.addr(), index, net.prefix_len()));
            self.by_subnet.remove(&(net.trunc(), index));
        }
        true
    }

    /// Adds or updates an address, or removes it if `new` is `None`. Returns the address as it was before.
    fn set_address(&mut self, index: u32, net: IpNet, new: Option<Address>) -> Option<Address> {
        let link = self.links.get_mut(&index)?;
        let key = (net.addr(), index, net.prefix_len());
        let old = match new {
            Some(new) => self.by_address.insert(key, new),
            None => self.by_address.remove(&key),
        };
        if old == new {
            return old;
        }
        let position = old.and_then(|_| link.addresses.iter().rposition(|known| known.net == net));
        match (position, new) {
            (Some(position), Some(new)) => link.addresses[position] = new,
            (Some(position), None) => _ = link.addresses.remove(position),
            (None, _) => link.addresses.extend(new),
        }
        if !old.iter().chain(&new).all(Address::is_vipds) {
            link.sample.take();
        }
        if let Some(subnet) = old.xor(new).and_then(|address| address.subnet()) {
            let count = self.by_subnet.entry((subnet, index)).or_default();
            *count = if new.is_some() { *count + 1 } else { count.saturating_sub(1) };
            if *count == 0 {
                self.by_subnet.remove(&(subnet, index));
            }
        }
        old
    }
}

#[cfg(test)]
impl Topology {
    /// Adds an Ethernet link that is up, with the next index.
    pub fn add_test_link(&mut self, name: &str, addresses: impl Iterator<Item = Address>) -> u32 {
        let index = self.links.len() as u32 + 1;
        let (mac, flags) = (Mac([2, 0, 0, 0, 0, index as u8]), LinkFlags::Up | LinkFlags::Running | LinkFlags::LowerUp);
        self.set_link(Link { index, name: name.into(), mac: Some(mac), flags, ..Link::default() });
        addresses.for_each(|address| _ = self.set_address(index, address.net, Some(address)));
        index
    }
}
