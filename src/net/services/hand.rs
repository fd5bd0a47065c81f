//! Puts Services' addresses on the node and takes them off, many to a system call.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rtnetlink::packet_route::address::{AddressFlags, AddressScope};
use rtnetlink::packet_route::link::LinkFlags;

use crate::config::AddressRules;
use crate::net::monitor::Monitor;
use crate::net::netlink::{Batch, Failure, Netlink, PER_CALL};
use crate::net::placement::{self, Placement};
use crate::net::topology::{Address, Link, Topology};
use crate::net::{Error, HeldAddresses, Settings, addresses, routed};

/// The most messages read from the kernel in one turn.
const BUDGET: usize = 4096;
/// Where kube-proxy and kube-router keep every Service's address, for IPVS.
const IPVS_LINKS: [&str; 2] = ["kube-ipvs0", "kube-dummy-if"];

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

/// The Services' addresses that this node holds.
pub struct Hand {
    watch: Monitor,
    netlink: Netlink,
    /// Each with the index of its link.
    held: BTreeMap<IpAddr, u32>,
    /// To refresh one IPv6 address, the kernel goes through them all. With too many, every address would lapse.
    most_ipv6: usize,
    /// The only addresses whose copies may be taken for kube-vip's leftovers. Anybody's Service can name any other.
    estate: HashSet<IpAddr>,
    port_filter: Option<HeldAddresses>,
    /// `None` for addresses that are announced on their link.
    routed: Option<AddressRules>,
}

impl Hand {
    /// Changes nothing. Call [`Self::catch_up`] whenever it has input.
    pub fn open(most_ipv6: usize) -> Result<Self, Error> {
        crate::net::check_capabilities()?;
        let watch = Monitor::open().map_err(Error::during("watch the node's links"))?;
        let netlink = Netlink::route().map_err(Error::during("open a netlink socket"))?;
        Ok(Self {
            watch,
            netlink,
            held: BTreeMap::new(),
            most_ipv6,
            estate: HashSet::new(),
            port_filter: None,
            routed: None,
        })
    }

    /// From now on the port filter learns of each address before it is added, and after it is removed.
    pub fn use_port_filter(&mut self, port_filter: HeldAddresses) {
        self.port_filter = Some(port_filter);
    }

    /// For a vipd that replaces kube-vip, which may have left any of the addresses that are on the node now.
    pub fn succeed_kube_vip(&mut self) {
        let on_ethernet = self.topology().all_addresses().filter(|(link, _)| link.has_neighbours());
        self.estate = on_ethernet.map(|(_, copy)| copy.net.addr()).collect();
    }

    /// For addresses that are announced by BGP or through a routing table.
    pub fn set_routed(&mut self, rules: AddressRules) {
        self.routed = Some(rules);
    }

    /// Makes leftovers of the routed addresses that kube-vip left for these Services, and returns them.
    ///
    /// kube-vip's are host prefixes that are deprecated and never expire.
    pub fn adopt_from_kube_vip(&mut self, is_a_services: impl Fn(IpAddr) -> bool) -> Vec<IpAddr> {
        if !self.routed.is_some_and(|rules| rules.kube_vip_leftovers) {
            return Vec::new();
        }
        let is_kube_vips = |copy: &Address| {
            copy.is_host_prefix()
                && copy.flags.contains(AddressFlags::Deprecated | AddressFlags::Permanent)
                && is_a_services(copy.net.addr())
        };
        let copies = self.topology().all_addresses().filter(|(_, copy)| is_kube_vips(copy));
        let adopted = Vec::from_iter(copies.map(|(link, copy)| (copy.net.addr(), link.index)));
        adopted.iter().for_each(|&(address, link)| _ = self.watch.topology.add_service(address, link));
        adopted.into_iter().map(|(address, _)| address).collect()
    }

    /// Returns whether the node's links or addresses have changed.
    pub fn catch_up(&mut self) -> bool {
        (0..BUDGET).take_while(|_| self.watch.advance()).count() > 0
    }

    pub(super) fn topology(&self) -> &Topology {
        &self.watch.topology
    }

    /// The index of the link with this name, or else of the loopback link.
    pub fn link_or_loopback(&self, name: Option<&str>) -> Result<u32, Refusal> {
        let is_it = |link: &&Link| name.map_or(link.flags.contains(LinkFlags::Loopback), |name| link.name == name);
        let link = self.topology().links.values().find(is_it).map(|link| link.index);
        link.ok_or_else(|| Refusal::Link(format!("{} is missing", name.unwrap_or("the loopback link"))))
    }

    /// The index of the link for a routed address that the settings put on the link with this name.
    pub fn routed_link(&self, address: IpAddr, name: Option<&str>) -> Result<u32, Refusal> {
        let index = self.link_or_loopback(name)?;
        let named = self.topology().links.get(&index);
        Ok(named.map_or(index, |named| routed::safe_link(address, named, self.topology()).index))
    }

    /// Each address with the index of its link.
    pub fn held(&self) -> &BTreeMap<IpAddr, u32> {
        &self.held
    }

    /// Whether something else has removed an address that was put on this link.
    pub fn has_lost(&self, address: IpAddr, link: u32) -> bool {
        !self.topology().services.contains(&(address, link))
    }

    /// Whether the address is on the node for a Service, be it only as a leftover.
    pub fn has(&self, address: IpAddr) -> bool {
        self.links_with(address).next().is_some()
    }

    /// What an earlier vipd left on the node.
    pub fn leftovers(&self) -> Vec<IpAddr> {
        let addresses = self.topology().services.iter().map(|(address, _)| *address);
        let mut leftovers = Vec::from_iter(addresses.filter(|address| !self.held.contains_key(address)));
        leftovers.dedup();
        leftovers
    }

    /// Whether kube-vip left this address on the node.
    pub fn has_inherited(&mut self, address: IpAddr) -> bool {
        self.copies(address).is_ok_and(|copies| copies.is_some_and(|copies| copies.is_present()))
    }

    /// Whether somebody keeps this address on a link such as `kube-ipvs0`. It fails for one that the node uses itself.
    pub fn has_parked(&mut self, address: IpAddr) -> Result<bool, Refusal> {
        Ok(match self.copies(address)? {
            None => self.topology().copies(address).next().is_some(),
            Some(copies) => !copies.foreign.is_empty(),
        })
    }

    /// Adds each address to its link or renews it there, in place of any leftover. Returns those that it could not.
    pub fn put(&mut self, places: &[(IpAddr, u32)], lifetime: Duration) -> Vec<(IpAddr, Refusal)> {
        let mut refused = Vec::new();
        let mut ipv6 = self.held.range(IpAddr::from(Ipv6Addr::UNSPECIFIED)..).count();
        for places in places.chunks(PER_CALL) {
            let (mut batch, earlier, mut filtered) = (Batch::default(), refused.len(), Vec::new());
            for (label, &(address, link)) in (0..).zip(places) {
                batch.label = label;
                let is_one_more = address.is_ipv6() && !self.held.contains_key(&address);
                match self.copies(address) {
                    Ok(_) if is_one_more && ipv6 >= self.most_ipv6 => {
                        refused.push((address, Refusal::Full(self.most_ipv6)))
                    }
                    Ok(None) if self.is_parked_on(address, link) => refused.push((address, Refusal::Present)),
                    Ok(copies) => {
                        ipv6 += usize::from(is_one_more);
                        filtered.extend((copies.is_some() || !self.has_other_use(address)).then_some(address));
                        self.add(&mut batch, address, link, copies, lifetime);
                    }
                    Err(refusal) => refused.push((address, refusal)),
                }
            }
            if let Some(port_filter) = &self.port_filter {
                port_filter.hold(filtered, lifetime);
            }
            refused.extend(self.execute(&batch, &Vec::from_iter(places.iter().map(|(address, _)| *address))));
            for &(address, link) in places {
                if refused[earlier..].iter().all(|(other, _)| *other != address) {
                    self.record(address, Some(link));
                }
            }
        }
        refused
    }

    /// Removes the addresses and their leftovers. Returns those that may still be there.
    pub fn remove(&mut self, doomed: &[IpAddr]) -> Vec<(IpAddr, Refusal)> {
        let mut stuck = Vec::new();
        for doomed in doomed.chunks(PER_CALL) {
            let mut batch = Batch::default();
            for (label, &address) in (0..).zip(doomed) {
                batch.label = label;
                let (held, copies) = (self.held.remove(&address), self.copies(address));
                // An administrator may have replaced it with a copy that is to stay.
                let held = held.filter(|link| copies.is_ok() && !self.is_parked_on(address, *link));
                // A notice of an earlier removal may have struck it off, after it was put back.
                self.watch.topology.services.extend(held.map(|link| (address, link)));
                self.remove_from(&mut batch, address, None);
                copies.iter().flatten().for_each(|copies| addresses::remove_misfits(&mut batch, copies, None));
            }
            let failed = self.execute(&batch, doomed);
            for &address in doomed.iter().filter(|address| failed.iter().all(|(other, _)| other != *address)) {
                self.record(address, None);
                if let Some(port_filter) = &self.port_filter {
                    port_filter.release([address]);
                }
            }
            stuck.extend(failed);
        }
        stuck
    }

    /// Whether the node also has the address for a purpose of its own, such as an anycast address on `lo`. A Service
    /// must not close the ports of that.
    fn has_other_use(&self, address: IpAddr) -> bool {
        self.topology().copies(address).any(|(link, _)| !IPVS_LINKS.contains(&&*link.name))
    }

    /// An addition would replace such a copy, and so make it expire.
    fn is_parked_on(&self, address: IpAddr, link: u32) -> bool {
        self.topology().copies(address).any(|(on, _)| on.index == link)
    }

    fn add(&self, batch: &mut Batch, address: IpAddr, link: u32, copies: Option<Placement>, lifetime: Duration) {
        let clear = |batch: &mut Batch| copies.iter().for_each(|it| addresses::remove_misfits(batch, it, Some(link)));
        // IPv4 allows an address twice with two prefixes, so the new one goes on first and there is no gap.
        if address.is_ipv6() {
            clear(batch);
        }
        let routed = self.routed.zip(self.topology().links.get(&link));
        let scope = routed.map_or(AddressScope::Universe, |(rules, link)| routed::scope(address, link, rules));
        addresses::add_for_service(batch, link, address, lifetime, scope);
        if address.is_ipv4() {
            clear(batch);
        }
        self.remove_from(batch, address, Some(link));
    }

    /// Removes vipd's copies, but for the one on the link to `keep`.
    fn remove_from(&self, batch: &mut Batch, address: IpAddr, keep: Option<u32>) {
        for link in self.links_with(address).filter(|link| Some(*link) != keep) {
            batch.push(libc::RTM_DELADDR, 0, &addresses::message(link, address.into()));
        }
    }

    fn links_with(&self, address: IpAddr) -> impl Iterator<Item = u32> {
        self.topology().service_links(address)
    }

    /// Notes where vipd now has the address. The kernel's notices of additions are filtered out.
    fn record(&mut self, address: IpAddr, link: Option<u32>) {
        for old in Vec::from_iter(self.links_with(address).filter(|old| Some(*old) != link)) {
            self.watch.topology.services.remove(&(address, old));
        }
        let Some(link) = link else { return };
        self.held.insert(address, link);
        self.watch.topology.add_service(address, link);
    }

    /// A request's label is the position of its address.
    fn execute(&self, batch: &Batch, labelled: &[IpAddr]) -> Vec<(IpAddr, Refusal)> {
        let mut failures = BTreeMap::new();
        let outcome = self.netlink.execute_each(batch, |Failure { kind, label, error }| {
            if let Some(address) = labelled.get(label as usize).filter(|_| !addresses::is_already_gone(kind, error)) {
                failures.insert(*address, Refusal::Kernel(error.into()));
            }
        });
        match outcome {
            Ok(()) => failures.into_iter().collect(),
            Err(error) => labelled.iter().map(|address| (*address, io::Error::from(error.kind()).into())).collect(),
        }
    }

    /// The copies of an address that were not added for a Service, unless it plainly has none.
    fn copies(&self, address: IpAddr) -> Result<Option<Placement>, Refusal> {
        if self.topology().copies(address).any(|(_, copy)| copy.is_vipds()) {
            return Err(Refusal::Vip);
        }
        if !self.topology().copies(address).any(|(link, _)| link.has_neighbours()) {
            return Ok(None);
        }
        let settings = Settings { vips: vec![address], interface: None, peers: Vec::new(), ignore_macs: Vec::new() };
        placement::verify_routed(&settings, self.topology()).map_err(|_| Refusal::OwnAddress)?;
        let copies = Placement::new(address, &settings, self.topology(), None);
        if copies.is_present() && !self.estate.contains(&address) { Err(Refusal::Present) } else { Ok(Some(copies)) }
    }
}

impl AsFd for Hand {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watch.as_fd()
    }
}
