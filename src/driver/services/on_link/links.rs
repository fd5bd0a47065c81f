//! The Services' links: which one each address belongs on, the one on which the nodes elect, and the addresses on them.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::{io, mem};

use crate::base::Mac;
use crate::config::PrefixLengths;
use crate::driver::effects::{Effect, Request, Step};
use crate::election::assign::Event;
use crate::election::{ADDRESS_LIFETIME, LinkState, Node};
use crate::net::addresses::ServiceAddresses;
use crate::net::listener::{ServiceReceiver, Topic};
use crate::net::placement::{Site, Sites};
use crate::net::poller::Waker;
use crate::net::socket::close_in_background;
use crate::net::topology::Topology;
use crate::net::{Error, HeldAddresses, Network, Refusal};
use crate::wire::assign::Realm;

/// Refreshing this many takes a quarter of each second, and one batch of them less than a heartbeat.
pub const MAX_IPV6: usize = 750;

#[derive(Clone, Debug)]
pub struct ServiceSettings {
    pub interface: Option<String>,
    /// The link for an address that is to be placed by subnet, and lies in none.
    pub fallback_interface: Option<String>,
    /// An address of the first pool, on whose link the nodes elect.
    pub pool: Option<IpAddr>,
    pub prefix_lengths: PrefixLengths,
    pub ignore_macs: Vec<Mac>,
    pub succeeds_kube_vip: bool,
}

/// No method waits for the network. Whenever the poller wakes, call [`Self::read_changes`] and then [`Self::read_frames`].
pub struct ServiceLinks {
    pub(super) settings: ServiceSettings,
    pub(super) realm: Realm,
    pub(super) waker: Waker,
    pub writer: ServiceAddresses,
    sites: Sites,
    /// The addresses whose Services name a link.
    named: HashMap<IpAddr, Arc<str>>,
    /// The leftovers that were reported, until they are held or gone.
    found: BTreeSet<IpAddr>,
    /// Where the nodes elect, while that link has carrier.
    pub(super) election_site: Option<Site>,
    /// The nodes elect over IPv6 only if this one has never had an IPv4 address there.
    had_ipv4: bool,
    /// `None` until it has first been told.
    state: Option<LinkState>,
    pub(super) receivers: Vec<ServiceReceiver>,
    /// Why a receiver is missing. A node that cannot hear must not take part.
    listen_error: Option<io::Error>,
    /// The topology has changed since it was last read.
    pub is_outdated: bool,
    pub frames_sent: u64,
}

impl ServiceLinks {
    pub fn open(
        settings: ServiceSettings,
        realm: Realm,
        filter: HeldAddresses,
        waker: Waker,
        network: &mut Network,
    ) -> Result<Self, Error> {
        let mut writer = ServiceAddresses::new(MAX_IPV6, filter, network)?;
        writer.prefix_lengths = settings.prefix_lengths;
        if settings.succeeds_kube_vip {
            writer.succeed_kube_vip(network.topology());
        }
        Ok(Self {
            sites: Sites::new(settings.interface.clone(), settings.fallback_interface.clone()),
            settings,
            realm,
            waker,
            writer,
            named: HashMap::new(),
            found: BTreeSet::new(),
            election_site: None,
            had_ipv4: false,
            state: None,
            receivers: Vec::new(),
            listen_error: None,
            is_outdated: true,
            frames_sent: 0,
        })
    }

    /// Reports the state of the link where the nodes elect, and each held address that is no longer in its place.
    pub fn read_changes(&mut self, topology: &Topology, events: &mut Vec<Event>) {
        let first = self.state.is_none();
        if !mem::take(&mut self.is_outdated) && self.listen_error.is_none() {
            return;
        }
        let macs_before = self.sites.macs();
        let moved = self.sites.update(topology);
        close_in_background(self.receivers.extract_if(.., |receiver| !topology.links.contains_key(&receiver.link)));
        self.update_election_site(events);
        if first {
            self.found.extend(self.writer.leftovers(topology));
            events.extend(self.found.iter().copied().map(Event::Found));
        }
        self.found.retain(|address| !self.writer.held().contains_key(address));
        let ended = self.found.extract_if(.., |address| {
            !topology.has_service(*address) && !self.writer.has_inherited(*address, topology)
        });
        events.extend(ended.map(Event::Gone));
        let is_gone = |&(&address, &link): &(&IpAddr, &u32)| {
            !topology.services.contains(&(address, link)) || moved && self.is_misplaced(address)
        };
        events.extend(self.writer.held().iter().filter(is_gone).map(|(address, _)| Event::Gone(*address)));
        let rewired = Vec::from_iter(self.sites.macs().difference(&macs_before).map(|(link, _)| *link));
        if !rewired.is_empty() {
            let held = self.writer.held().iter().filter(|(_, link)| rewired.contains(link));
            events.extend(held.map(|(address, _)| Event::Rewired(*address)));
        }
    }

    fn update_election_site(&mut self, events: &mut Vec<Event>) {
        let site = |ipv6| self.sites.on(self.election_link()?, ipv6).filter(|site| site.carrier).cloned();
        let (v4, v6) = (site(false), site(true));
        self.had_ipv4 |= v4.as_ref().is_some_and(|site| site.own.is_some());
        let (ipv6, site) = if self.had_ipv4 { (false, v4) } else { (true, v6) };

        let attachment = |site: &Option<Site>| site.as_ref().map(|site| (site.index, site.carrier_changes));
        let is_beacons = |receiver: &ServiceReceiver| receiver.topic != Topic::Addresses;
        if attachment(&site) != attachment(&self.election_site)
            || self.receivers.iter().any(|it| is_beacons(it) && it.ipv6 != ipv6)
        {
            if self.election_site.is_some() {
                self.set_state(LinkState::NoCarrier, events);
            }
            close_in_background(self.receivers.extract_if(.., |receiver| is_beacons(receiver)));
        }
        self.listen_error = site.as_ref().and_then(|site| self.listen_for_beacons(site.index, ipv6).err());
        self.election_site = site.filter(|_| self.listen_error.is_none());
        let state = self.election_site.as_ref().map_or(LinkState::NoCarrier, |site| {
            site.node().map_or(LinkState::NoAddress, |me| LinkState::Up { me, gateway: site.gateway.is_some() })
        });
        self.set_state(state, events);
    }

    fn listen_for_beacons(&mut self, link: u32, ipv6: bool) -> io::Result<()> {
        if self.receivers.iter().all(|receiver| receiver.topic == Topic::Addresses) {
            self.receivers.insert(0, ServiceReceiver::open(link, ipv6, Topic::Anything, &self.waker)?);
        }
        self.listen(link, ipv6).map(drop)
    }

    fn set_state(&mut self, state: LinkState, events: &mut Vec<Event>) {
        if self.state.replace(state) != Some(state) {
            events.push(Event::Link(state));
        }
    }

    /// Notes the link that an address's Service names, if any. Returns what that, or a leftover of kube-vip's, calls for.
    pub fn want(&mut self, address: IpAddr, link: Option<Arc<str>>, topology: &Topology) -> Option<Event> {
        match link {
            Some(link) => self.named.insert(address, link),
            None => self.named.remove(&address),
        };
        if self.writer.held().contains_key(&address) {
            self.is_misplaced(address).then_some(Event::Gone(address))
        } else {
            (self.writer.has_inherited(address, topology) && self.found.insert(address))
                .then_some(Event::Found(address))
        }
    }

    pub fn unwant(&mut self, address: IpAddr) {
        self.named.remove(&address);
    }

    fn is_misplaced(&self, address: IpAddr) -> bool {
        self.site_for(address).ok().map(|(link, _)| link) != self.writer.held().get(&address).copied()
    }

    /// The index of the address's link, and this node as it is there.
    pub(super) fn site_for(&self, address: IpAddr) -> Result<(u32, Node), Refusal> {
        let link = match self.named.get(&address).map(|name| &**name) {
            Some("auto") => self.sites.choose(address),
            named => self.sites.unless_without_arp(named).or_else(|| self.sites.link_for(address)),
        };
        self.site_on(link, address.is_ipv6()).map_err(Refusal::Link)
    }

    fn site_on(&self, link: Option<&str>, ipv6: bool) -> Result<(u32, Node), String> {
        let link = link.ok_or("no link's subnet will do, and there is no default route: set --interface")?;
        let site = self.sites.on(link, ipv6).ok_or_else(|| format!("{link} is missing, or has no ARP and NDP"))?;
        let family = if ipv6 { "IPv6" } else { "IPv4" };
        match site.node() {
            _ if !site.carrier => Err(format!("{link} is down or has no carrier")),
            None => Err(format!("{link} has no {family} address of its own")),
            Some(me) => Ok((site.index, me)),
        }
    }

    /// Adds the addresses or renews them. Returns those that this node cannot have.
    pub fn put(&mut self, addresses: &[IpAddr], network: &mut Network) -> Vec<(IpAddr, Refusal)> {
        let (mut places, mut refused) = (Vec::with_capacity(addresses.len()), Vec::new());
        for &address in addresses {
            match self.site_for(address).and_then(|(link, _)| Ok(self.listen(link, address.is_ipv6())?.link)) {
                Ok(link) => places.push((address, link)),
                Err(refusal) => refused.push((address, refusal)),
            }
        }
        refused.extend(self.writer.put(&places, ADDRESS_LIFETIME, network));
        refused
    }

    /// Returns those that may still be there.
    pub fn release(&mut self, addresses: &[IpAddr], network: &mut Network) -> Vec<(IpAddr, Refusal)> {
        addresses.iter().for_each(|address| _ = self.found.remove(address));
        self.writer.remove(addresses, network)
    }

    pub fn election_link(&self) -> Option<&str> {
        self.sites.election_link(self.settings.pool)
    }

    pub fn election_link_index(&self) -> Option<u32> {
        self.election_site.as_ref().map(|site| site.index)
    }

    /// Why the state is not [`LinkState::Up`], in words.
    pub fn obstacle(&self) -> String {
        let ipv6 = !self.had_ipv4 && self.site_on(self.election_link(), true).is_ok();
        (self.site_on(self.election_link(), ipv6).err())
            .or_else(|| self.listen_error.as_ref().map(|error| format!("cannot listen for ARP or NDP: {error}")))
            .unwrap_or_else(|| "the link changed, or lost carrier for a moment".to_owned())
    }
}

impl Effect for ServiceLinks {
    fn apply(&mut self, Request { step, addresses, network, refused }: &mut Request) -> io::Result<()> {
        match step {
            Step::Take | Step::Refresh => refused.extend(self.put(addresses, network)),
            Step::Announce => self.announce(addresses, network),
            Step::Release => refused.extend(self.release(addresses, network)),
            Step::Linger(_) | Step::Withdraw | Step::Depart => {}
        }
        Ok(())
    }
}
