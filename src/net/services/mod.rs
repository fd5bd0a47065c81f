//! The Services' side of the kernel: thousands of addresses, each on its own link. [`ServiceLinks`] is the way in, and
//! routed Services need only its [`Hand`].

mod ears;
mod frames;
mod hand;
mod leftovers;
mod sites;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use rustix::net::sockopt;
use socket2::{Domain, Socket, Type};

use self::ears::{Ear, Topic};
pub use self::hand::{Hand, Refusal};
pub use self::leftovers::Leftovers;
use self::sites::Sites;
use super::placement::Site;
use super::{Error, HeldAddresses};
use crate::base::Mac;
use crate::election::assign::Event;
use crate::election::{ADDRESS_LIFETIME, LinkState, Node};
use crate::net::poller::Waker;
use crate::wire::assign::Realm;

/// A takeover's announcements are written faster than a link sends them.
const SEND_BUFFER: usize = 4 << 20;
/// Refreshing this many takes a quarter of each second, and one batch of them less than a heartbeat.
const MOST_IPV6: usize = 750;

#[derive(Clone, Debug)]
pub struct ServiceSettings {
    pub interface: Option<String>,
    /// The link for an address that is to be placed by subnet, and lies in none.
    pub fallback_interface: Option<String>,
    /// An address of the first pool, on whose link the nodes meet.
    pub pool: Option<IpAddr>,
    pub ignore_macs: Vec<Mac>,
    pub succeeds_kube_vip: bool,
}

/// No method waits for the network. Whenever the poller wakes, call [`Self::read_changes`] and then [`Self::read_frames`].
pub struct ServiceLinks {
    settings: ServiceSettings,
    realm: Realm,
    poller: Waker,
    hand: Hand,
    sites: Sites,
    /// The addresses whose Services name a link.
    named: HashMap<IpAddr, Arc<str>>,
    /// The leftovers that were reported, until they are held or gone.
    found: BTreeSet<IpAddr>,
    /// Where the nodes meet, while that link has carrier.
    meeting: Option<Site>,
    /// The nodes meet over IPv6 only if this one has never had an IPv4 address there.
    had_ipv4: bool,
    /// `None` until it has first been told.
    state: Option<LinkState>,
    ears: Vec<Ear>,
    /// Why an ear is missing. A node that cannot hear must not take part.
    deaf: Option<io::Error>,
    /// It is bound to no protocol, so it receives nothing and can send on any link.
    mouth: Socket,
    pub frames_sent: u64,
}

impl ServiceLinks {
    pub fn open(settings: ServiceSettings, realm: Realm, poller: Waker) -> Result<Self, Error> {
        let mut hand = Hand::open(MOST_IPV6)?;
        if settings.succeeds_kube_vip {
            hand.succeed_kube_vip();
        }
        poller.watch(&hand).map_err(Error::during("watch the node's links"))?;
        let mouth = Socket::new(Domain::PACKET, Type::RAW, None).map_err(Error::during("open a packet socket"))?;
        let _ = sockopt::set_socket_send_buffer_size_force(&mouth, SEND_BUFFER)
            .or_else(|_| mouth.set_send_buffer_size(SEND_BUFFER));
        Ok(Self {
            sites: Sites::new(settings.interface.clone(), settings.fallback_interface.clone()),
            settings,
            realm,
            poller,
            hand,
            named: HashMap::new(),
            found: BTreeSet::new(),
            meeting: None,
            had_ipv4: false,
            state: None,
            ears: Vec::new(),
            deaf: None,
            mouth,
            frames_sent: 0,
        })
    }

    pub fn use_port_filter(&mut self, port_filter: HeldAddresses) {
        self.hand.use_port_filter(port_filter);
    }

    /// Reports the state of the link where the nodes meet, and each held address that is no longer in its place.
    pub fn read_changes(&mut self, events: &mut Vec<Event>) {
        let first = self.state.is_none();
        if !self.hand.catch_up() && !first && self.deaf.is_none() {
            return;
        }
        let moved = self.sites.update(self.hand.topology());
        self.ears.retain(|ear| self.hand.topology().links.contains_key(&ear.link));
        self.meet(events);
        if first {
            self.found.extend(self.hand.leftovers());
            events.extend(self.found.iter().copied().map(Event::Found));
        }
        self.found.retain(|address| !self.hand.held().contains_key(address));
        let ended = self.found.extract_if(.., |address| !self.hand.has(*address) && !self.hand.has_inherited(*address));
        events.extend(ended.map(Event::Gone));
        let is_gone = |&(&address, &link): &(&IpAddr, &u32)| {
            self.hand.has_lost(address, link) || moved && self.is_misplaced(address)
        };
        events.extend(self.hand.held().iter().filter(is_gone).map(|(address, _)| Event::Gone(*address)));
    }

    fn meet(&mut self, events: &mut Vec<Event>) {
        let site = |ipv6| self.sites.on(self.meeting_link()?, ipv6).filter(|site| site.carrier).cloned();
        let (v4, v6) = (site(false), site(true));
        self.had_ipv4 |= v4.as_ref().is_some_and(|site| site.own.is_some());
        let (ipv6, site) = if self.had_ipv4 { (false, v4) } else { (true, v6) };

        let attachment = |site: &Option<Site>| site.as_ref().map(|site| (site.index, site.carrier_changes));
        let is_beacons = |ear: &Ear| ear.topic != Topic::Addresses;
        if attachment(&site) != attachment(&self.meeting)
            || self.ears.iter().any(|it| is_beacons(it) && it.ipv6 != ipv6)
        {
            if self.meeting.is_some() {
                self.set_state(LinkState::NoCarrier, events);
            }
            self.ears.retain(|ear| !is_beacons(ear));
        }
        self.deaf = site.as_ref().and_then(|site| self.listen_for_beacons(site.index, ipv6).err());
        self.meeting = site.filter(|_| self.deaf.is_none());
        let state = self.meeting.as_ref().map_or(LinkState::NoCarrier, |site| {
            site.node().map_or(LinkState::NoAddress, |me| LinkState::Up { me, gateway: site.gateway.is_some() })
        });
        self.set_state(state, events);
    }

    fn listen_for_beacons(&mut self, link: u32, ipv6: bool) -> io::Result<()> {
        if self.ears.iter().all(|ear| ear.topic == Topic::Addresses) {
            self.ears.insert(0, Ear::open(link, ipv6, Topic::Anything, &self.poller)?);
        }
        self.listen(link, ipv6).map(drop)
    }

    fn set_state(&mut self, state: LinkState, events: &mut Vec<Event>) {
        if self.state.replace(state) != Some(state) {
            events.push(Event::Link(state));
        }
    }

    /// Notes the link that an address's Service names, if any. Returns what that, or a leftover of kube-vip's, calls for.
    pub fn want(&mut self, address: IpAddr, link: Option<Arc<str>>) -> Option<Event> {
        match link {
            Some(link) => self.named.insert(address, link),
            None => self.named.remove(&address),
        };
        if self.hand.held().contains_key(&address) {
            self.is_misplaced(address).then_some(Event::Gone(address))
        } else {
            (self.hand.has_inherited(address) && self.found.insert(address)).then_some(Event::Found(address))
        }
    }

    pub fn unwant(&mut self, address: IpAddr) {
        self.named.remove(&address);
    }

    fn is_misplaced(&self, address: IpAddr) -> bool {
        self.site_for(address).ok().map(|(link, _)| link) != self.hand.held().get(&address).copied()
    }

    /// The index of the address's link, and this node as it is there.
    fn site_for(&self, address: IpAddr) -> Result<(u32, Node), Refusal> {
        let link = match self.named.get(&address).map(|name| &**name) {
            Some("auto") => self.sites.choose(address),
            named => named.or_else(|| self.sites.link_for(address)),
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
    pub fn put(&mut self, addresses: &[IpAddr]) -> Vec<(IpAddr, Refusal)> {
        let (mut places, mut refused) = (Vec::with_capacity(addresses.len()), Vec::new());
        for &address in addresses {
            match self.site_for(address).and_then(|(link, _)| Ok(self.listen(link, address.is_ipv6())?.link)) {
                Ok(link) => places.push((address, link)),
                Err(refusal) => refused.push((address, refusal)),
            }
        }
        refused.extend(self.hand.put(&places, ADDRESS_LIFETIME));
        refused
    }

    /// Returns those that may still be there.
    pub fn release(&mut self, addresses: &[IpAddr]) -> Vec<(IpAddr, Refusal)> {
        addresses.iter().for_each(|address| _ = self.found.remove(address));
        self.hand.remove(addresses)
    }

    pub fn hand(&self) -> &Hand {
        &self.hand
    }

    pub fn meeting_link(&self) -> Option<&str> {
        self.sites.meeting_link(self.settings.pool)
    }

    pub fn meeting_index(&self) -> Option<u32> {
        self.meeting.as_ref().map(|site| site.index)
    }

    /// Why the state is not [`LinkState::Up`], in words.
    pub fn obstacle(&self) -> String {
        let ipv6 = !self.had_ipv4 && self.site_on(self.meeting_link(), true).is_ok();
        (self.site_on(self.meeting_link(), ipv6).err())
            .or_else(|| self.deaf.as_ref().map(|error| format!("cannot listen for ARP or NDP: {error}")))
            .unwrap_or_else(|| "the link changed, or lost carrier for a moment".to_owned())
    }
}

#[cfg(test)]
mod in_a_namespace;
