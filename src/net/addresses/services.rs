//! Puts Services' addresses on the node and takes them off, many to a system call.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use rtnetlink::packet_route::address::{AddressFlags, AddressScope};

use super::subnets::SubnetRoute;
use super::{Addition, is_already_gone, put, remove, remove_leftovers, routed};
use crate::config::{AddressRules, Installation, PrefixLengths};
use crate::election::ADDRESS_LIFETIME;
use crate::net::netlink::{Batch, Failure, Netlink, PER_CALL};
use crate::net::placement::{self, Placement, View};
use crate::net::topology::{Address, Lifetime, Topology, service_lifetimes, service_metric};
use crate::net::{Error, HeldAddresses, IPVS_LINK, Network, Settings};

/// Where kube-proxy and kube-router keep every Service's address, for IPVS.
const IPVS_LINKS: [&str; 2] = [IPVS_LINK, "kube-dummy-if"];

/// Why an address cannot be added or removed.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it is this node's own address")]
    OwnAddress,
    #[error("it is a VIP that another vipd holds on this node")]
    Vip,
    #[error("this node has {0} IPv6 addresses for Services, which is as many as its kernel can keep refreshed")]
    Full(usize),
    #[error("something else put it on this node: if it is left over, remove it with `ip address del`")]
    Present,
    #[error("{0}")]
    Link(String),
    #[error("the kernel says: {0}")]
    Kernel(#[from] io::Error),
}

/// Which of the Services' addresses on a node are a process's own.
#[derive(Clone, Copy, Default)]
pub struct ServicesScope {
    pub installation: Installation,
    /// Some may be announced on their link while others are routed, so each way leaves the other's alone.
    pub has_both_ways: bool,
}

impl Lifetime {
    /// Whether the address was added to be announced on its link. A routed one lives longer, and is usually on `lo`.
    pub fn is_on_link(&self, topology: &Topology) -> bool {
        self.left <= ADDRESS_LIFETIME && topology.links.get(&self.link).is_some_and(|link| link.has_neighbours())
    }
}

/// The Services' addresses that this node holds.
pub struct ServiceAddresses {
    /// Each with the index of its link.
    held: BTreeMap<IpAddr, u32>,
    scope: ServicesScope,
    /// The installation's addresses that were on the node at the start, and whether each was announced on its link.
    found: BTreeMap<IpAddr, bool>,
    /// To refresh one IPv6 address, the kernel goes through them all. With too many, every address would lapse.
    max_ipv6: usize,
    /// The only addresses whose copies may be taken for kube-vip's leftovers. Anybody's Service can name any other.
    pub present_at_start: Arc<HashSet<IpAddr>>,
    /// It learns of each address before it is added, and after it is removed.
    port_filter: HeldAddresses,
    /// `None` for addresses that are announced on their link.
    pub routed: Option<AddressRules>,
    pub prefix_lengths: PrefixLengths,
}

impl ServiceAddresses {
    /// Changes nothing on the node.
    pub fn new(max_ipv6: usize, port_filter: HeldAddresses, network: &mut Network) -> Result<Self, Error> {
        // The monitor is not told when a Service's address is added, and another vipd may have added some.
        network.monitor.read_everything().map_err(Error::during("list the node's links"))?;
        let scope = network.services;
        let found = service_lifetimes(scope.installation).map_err(Error::during("list the node's addresses"))?;
        Ok(Self {
            held: BTreeMap::new(),
            scope,
            found: found.iter().map(|it| (it.address, it.is_on_link(network.topology()))).collect(),
            max_ipv6,
            present_at_start: Arc::default(),
            port_filter,
            routed: None,
            prefix_lengths: PrefixLengths::default(),
        })
    }

    /// The addresses that kube-vip may have left, for a vipd that replaces it now.
    pub fn present_on_ethernet(topology: &Topology) -> Arc<HashSet<IpAddr>> {
        let on_ethernet = topology.all_addresses().filter(|(link, _)| link.has_neighbours());
        Arc::new(on_ethernet.map(|(_, copy)| copy.net.addr()).collect())
    }

    /// Makes leftovers of the routed addresses that kube-vip left for these Services, and returns them.
    ///
    /// kube-vip's are host prefixes that are deprecated and never expire.
    pub fn adopt_from_kube_vip(&self, is_a_services: impl Fn(IpAddr) -> bool, topology: &mut Topology) -> Vec<IpAddr> {
        if !self.routed.is_some_and(|rules| rules.kube_vip_leftovers) {
            return Vec::new();
        }
        let is_kube_vips = |copy: &Address| {
            copy.is_host_prefix()
                && copy.flags.contains(AddressFlags::Deprecated | AddressFlags::Permanent)
                && is_a_services(copy.net.addr())
        };
        let copies = topology.all_addresses().filter(|(_, copy)| is_kube_vips(copy));
        let adopted = Vec::from_iter(copies.map(|(link, copy)| (copy.net.addr(), link.index)));
        adopted.iter().for_each(|&(address, link)| _ = topology.add_service(address, link));
        adopted.into_iter().map(|(address, _)| address).collect()
    }

    /// Each address with the index of its link.
    pub fn held(&self) -> &BTreeMap<IpAddr, u32> {
        &self.held
    }

    /// What an earlier vipd of this installation left on the node.
    pub fn leftovers(&self, topology: &Topology) -> BTreeSet<IpAddr> {
        let own =
            self.found.iter().filter(|(_, on_link)| !self.scope.has_both_ways || **on_link == self.routed.is_none());
        own.map(|(address, _)| *address).filter(|it| topology.has_service(*it) && !self.held.contains_key(it)).collect()
    }

    /// Whether kube-vip left this address on the node.
    pub fn has_inherited(&self, address: IpAddr, topology: &Topology) -> bool {
        self.copies(address, topology).is_ok_and(|copies| copies.is_some_and(|copies| copies.is_present()))
    }

    /// Whether somebody keeps this address on a link such as `kube-ipvs0`. It fails for one that the node uses itself.
    pub fn has_foreign_copy(&self, address: IpAddr, topology: &Topology) -> Result<bool, Refusal> {
        Ok(match self.copies(address, topology)? {
            None => topology.copies(address).next().is_some(),
            Some(copies) => !copies.foreign.is_empty(),
        })
    }

    /// Adds each address to its link or renews it there, in place of any leftover. Returns those that it could not.
    pub fn put(
        &mut self,
        places: &[(IpAddr, u32)],
        lifetime: Duration,
        network: &mut Network,
    ) -> Vec<(IpAddr, Refusal)> {
        let (topology, mut refused) = (&mut network.monitor.topology, Vec::new());
        let metric = Some(service_metric(self.scope.installation));
        let mut ipv6 = topology.services.range((IpAddr::from(Ipv6Addr::UNSPECIFIED), 0)..).count();
        for places in places.chunks(PER_CALL) {
            let (mut batch, earlier, mut filtered) = (Batch::default(), refused.len(), Vec::new());
            for (label, &(address, link)) in (0..).zip(places) {
                batch.label = label;
                let is_one_more =
                    address.is_ipv6() && !self.held.contains_key(&address) && !topology.has_service(address);
                match self.copies(address, topology) {
                    Ok(_) if is_one_more && ipv6 >= self.max_ipv6 => {
                        refused.push((address, Refusal::Full(self.max_ipv6)))
                    }
                    Ok(None) if has_copy_on(address, link, topology) => refused.push((address, Refusal::Present)),
                    Ok(copies) => {
                        ipv6 += usize::from(is_one_more);
                        filtered.extend((copies.is_some() || !has_other_use(address, topology)).then_some(address));
                        let routed = self.routed.zip(topology.links.get(&link));
                        let scope =
                            routed.map_or(AddressScope::Universe, |(rules, on)| routed::scope(address, on, rules));
                        let addition =
                            Addition { scope, service_metric: metric, ..Addition::new(address, link, lifetime) };
                        put(&mut batch, addition, copies.as_ref().map_or(&[], |it| &it.copies));
                        let elsewhere = topology.service_links(address).filter(|other| *other != link);
                        elsewhere.for_each(|other| remove(&mut batch, address, other));
                    }
                    Err(refusal) => refused.push((address, refusal)),
                }
            }
            self.port_filter.hold(filtered, lifetime);
            refused.extend(execute(
                &network.netlink,
                &batch,
                &Vec::from_iter(places.iter().map(|(address, _)| *address)),
            ));
            for &(address, link) in places {
                if refused[earlier..].iter().all(|(other, _)| *other != address) {
                    self.held.insert(address, link);
                    topology.set_service_link(address, Some(link));
                }
            }
        }
        self.route_subnets(places, lifetime, network);
        refused
    }

    /// Gives a route to each subnet of these addresses that its link lacks, or removes it if the last address has gone.
    fn route_subnets(&self, changed: &[(IpAddr, u32)], lifetime: Duration, network: &Network) {
        let subnet_of =
            |&(address, link): &(IpAddr, u32)| Some(((self.prefix_lengths.subnet_of(address)?, link), address));
        let (topology, no_vips, mut batch) = (network.topology(), Settings::default(), Batch::default());
        for ((subnet, link), address) in BTreeMap::<(IpNet, u32), _>::from_iter(changed.iter().filter_map(subnet_of)) {
            let is_lacking =
                topology.links.get(&link).is_some_and(|on| View::new(address, &no_vips, topology).lacks(subnet, on));
            let route = SubnetRoute { subnet, link, metric: service_metric(self.scope.installation) };
            match self.held.range(subnet.network()..=subnet.broadcast()).find(|(_, on)| **on == link) {
                _ if !is_lacking => {}
                Some((source, _)) => route.put(&mut batch, *source, lifetime),
                None => route.remove(&mut batch),
            }
        }
        // The next refresh tries again.
        let _ = super::execute(&network.netlink, &batch);
    }

    /// Removes the addresses and their leftovers. Returns those that may still be there.
    pub fn remove(&mut self, addresses: &[IpAddr], network: &mut Network) -> Vec<(IpAddr, Refusal)> {
        let places = Vec::from_iter(addresses.iter().filter_map(|address| Some((*address, *self.held.get(address)?))));
        let (topology, mut stuck) = (&mut network.monitor.topology, Vec::new());
        for addresses in addresses.chunks(PER_CALL) {
            let mut batch = Batch::default();
            for (label, &address) in (0..).zip(addresses) {
                batch.label = label;
                let (held, copies) = (self.held.remove(&address), self.copies(address, topology));
                // An administrator may have replaced it with a copy that is to stay.
                let held = held.filter(|link| copies.is_ok() && !has_copy_on(address, *link, topology));
                // A notice of an earlier removal may have been read after the address was put back.
                topology.services.extend(held.map(|link| (address, link)));
                topology.service_links(address).for_each(|link| remove(&mut batch, address, link));
                copies.iter().flatten().for_each(|it| remove_leftovers(&mut batch, &it.copies, None));
            }
            let failed = execute(&network.netlink, &batch, addresses);
            for &address in addresses.iter().filter(|address| failed.iter().all(|(other, _)| other != *address)) {
                topology.set_service_link(address, None);
                self.port_filter.release([address]);
            }
            stuck.extend(failed);
        }
        self.route_subnets(&places, ADDRESS_LIFETIME, network);
        stuck
    }

    /// The copies of an address that were not added for a Service, unless it plainly has none.
    fn copies(&self, address: IpAddr, topology: &Topology) -> Result<Option<Placement>, Refusal> {
        if topology.copies(address).any(|(_, copy)| copy.is_vipds()) {
            return Err(Refusal::Vip);
        }
        if !topology.copies(address).any(|(link, _)| link.has_neighbours()) {
            return Ok(None);
        }
        let settings = Settings { vips: vec![address.into()], ..Settings::default() };
        placement::verify_routed(&settings, topology).map_err(|_| Refusal::OwnAddress)?;
        let copies = Placement::new(&address.into(), &settings, topology, None);
        let is_foreign = copies.is_present() && !self.present_at_start.contains(&address);
        if is_foreign { Err(Refusal::Present) } else { Ok(Some(copies)) }
    }
}

/// Whether the node also has the address for a purpose of its own, such as an anycast address on `lo`. A Service must
/// not close the ports of that.
fn has_other_use(address: IpAddr, topology: &Topology) -> bool {
    topology.copies(address).any(|(link, _)| !IPVS_LINKS.contains(&&*link.name))
}

/// An addition would replace such a copy, and so make it expire.
fn has_copy_on(address: IpAddr, link: u32, topology: &Topology) -> bool {
    topology.copies(address).any(|(on, _)| on.index == link)
}

/// A request's label is the position of its address.
fn execute(netlink: &Netlink, batch: &Batch, labelled: &[IpAddr]) -> Vec<(IpAddr, Refusal)> {
    let mut failures = BTreeMap::new();
    let outcome = netlink.execute_each(batch, |Failure { kind, label, error }| {
        if let Some(address) = labelled.get(label as usize).filter(|_| !is_already_gone(kind, error)) {
            failures.insert(*address, Refusal::Kernel(error.into()));
        }
    });
    match outcome {
        Ok(()) => failures.into_iter().collect(),
        Err(error) => labelled.iter().map(|address| (*address, io::Error::from(error.kind()).into())).collect(),
    }
}
