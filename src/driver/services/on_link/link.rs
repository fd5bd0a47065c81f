//! One of the Services' links: its state, and the addresses on it.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::{io, mem};

use super::identity::OwnIdentity;
use crate::base::{Family, Mac};
use crate::config::PrefixLengths;
use crate::driver::effects::{Effect, Request, Step};
use crate::driver::peer_macs::PeerMacs;
use crate::election::assign::{Event, MAX_MEMBERS};
use crate::election::{ADDRESS_LIFETIME, LinkState, Node};
use crate::net::addresses::ServiceAddresses;
use crate::net::listener::{ServiceReceiver, Topic};
use crate::net::placement::Site;
use crate::net::poller::Waker;
use crate::net::socket::close_in_background;
use crate::net::sys::boot_time;
use crate::net::topology::Topology;
use crate::net::{Error, HeldAddresses, Network, Refusal};
use crate::wire::assign::Realm;

/// Refreshing this many takes a quarter of each second, and one batch of them less than a heartbeat.
pub const MAX_IPV6: usize = 750;

#[derive(Clone, Debug)]
pub struct LinkSettings {
    pub realm: Realm,
    pub prefix_lengths: PrefixLengths,
    pub ignore_macs: Vec<Mac>,
    /// The addresses that kube-vip may have left on the node.
    pub inherited: Arc<HashSet<IpAddr>>,
}

/// No method waits for the network. Call [`Self::update`] when the topology has changed, and [`Self::read_frames`]
/// whenever the poller wakes.
pub struct ServiceLink {
    pub index: u32,
    pub name: String,
    pub(super) settings: LinkSettings,
    pub(super) waker: Waker,
    pub writer: ServiceAddresses,
    /// For IPv4 and for IPv6, while the link has carrier.
    sites: Option<[Site; 2]>,
    pub identity: OwnIdentity,
    pub peer_macs: PeerMacs,
    /// The leftovers that were reported, until they are held or gone.
    found: BTreeSet<IpAddr>,
    /// `None` until it has first been told.
    state: Option<LinkState>,
    pub(super) receivers: Vec<ServiceReceiver>,
    /// Why a receiver is missing. A node that cannot hear must not take part.
    listen_error: Option<io::Error>,
    pub frames_sent: u64,
}

impl ServiceLink {
    pub fn open(
        index: u32,
        settings: LinkSettings,
        filter: HeldAddresses,
        waker: Waker,
        network: &mut Network,
    ) -> Result<Self, Error> {
        let mut writer = ServiceAddresses::new(MAX_IPV6, filter, network)?;
        (writer.prefix_lengths, writer.present_at_start) = (settings.prefix_lengths, settings.inherited.clone());
        Ok(Self {
            index,
            name: String::new(),
            settings,
            waker,
            writer,
            sites: None,
            identity: OwnIdentity::default(),
            peer_macs: PeerMacs::new(MAX_MEMBERS),
            found: BTreeSet::new(),
            state: None,
            receivers: Vec::new(),
            listen_error: None,
            frames_sent: 0,
        })
    }

    /// Reports the link's state, and each held address that it has lost or cannot serve. `sites` is `None` if it has gone.
    pub fn update(&mut self, sites: Option<&[Site; 2]>, network: &Network, events: &mut Vec<Event>) {
        let (topology, sites) = (network.topology(), sites.filter(|[site, _]| site.carrier));
        topology.links.get(&self.index).inspect(|link| self.name.clone_from(&link.name));
        let before = mem::replace(&mut self.sites, sites.cloned()).map(|[site, _]| site);
        let now = sites.map(|[site, _]| site);
        if before.as_ref().is_some_and(|then| now.is_none_or(|now| now.carrier_changes != then.carrier_changes)) {
            self.identity.lose_carrier();
            self.set_state(LinkState::NoCarrier, events);
            close_in_background(self.receivers.extract_if(.., |receiver| receiver.topic != Topic::Addresses));
        }
        self.update_state(topology, events);

        self.found.retain(|address| !self.writer.held().contains_key(address));
        let ended = self.found.extract_if(.., |address| {
            !topology.has_service(*address) && !self.writer.has_inherited(*address, topology)
        });
        events.extend(ended.map(Event::Gone));
        let is_gone = |address: &IpAddr| {
            !topology.services.contains(&(*address, self.index)) || self.check_can_serve(*address, topology).is_err()
        };
        events.extend(self.writer.held().keys().copied().filter(is_gone).map(Event::Gone));
        if before.zip(now).is_some_and(|(then, now)| then.mac != now.mac) {
            events.extend(self.writer.held().keys().copied().map(Event::Rewired));
            // Linux does not announce a new MAC, and the other nodes would send their datagrams to the old one.
            let own = Vec::from_iter(sites.into_iter().flatten().filter_map(|site| site.own));
            self.announce(&own, network);
        }
    }

    /// Chooses the node's address again, and tries again to listen if that has failed.
    pub fn update_state(&mut self, topology: &Topology, events: &mut Vec<Event>) {
        let Some(sites) = &self.sites else { return self.set_state(LinkState::NoCarrier, events) };
        let address = self.identity.choose(sites, topology, boot_time());
        let Site { mac, gateway, .. } = sites[usize::from(address.is_ipv6())];
        if self.me().is_some_and(|me| me.address != address) {
            self.set_state(LinkState::NoAddress, events);
        }
        self.listen_error = self.listen_for_beacons(address.is_ipv6()).err();
        let up = LinkState::Up { me: Node { address, mac }, gateway: gateway.is_some() };
        let state = if self.identity.must_stand_aside(boot_time()) { LinkState::NoAddress } else { up };
        self.set_state(if self.listen_error.is_none() { state } else { LinkState::NoCarrier }, events);
    }

    /// A node that elects over IPv6 listens in both families, to learn that the others use IPv4.
    fn listen_for_beacons(&mut self, uses_ipv6: bool) -> io::Result<()> {
        for ipv6 in [false, uses_ipv6] {
            if !self.receivers.iter().any(|receiver| receiver.ipv6 == ipv6 && receiver.topic != Topic::Addresses) {
                self.receivers.insert(0, ServiceReceiver::open(self.index, ipv6, Topic::Anything, &self.waker)?);
            }
        }
        self.listen(uses_ipv6)
    }

    fn set_state(&mut self, state: LinkState, events: &mut Vec<Event>) {
        if self.state.replace(state) != Some(state) {
            events.push(Event::Link(state));
        }
    }

    pub fn me(&self) -> Option<Node> {
        if let Some(LinkState::Up { me, .. }) = self.state { Some(me) } else { None }
    }

    /// The link as it is for this address's family, while it has carrier.
    pub(super) fn site_for(&self, address: IpAddr) -> Option<&Site> {
        Some(&self.sites.as_ref()?[usize::from(address.is_ipv6())])
    }

    /// Notes an address that the last vipd left. Returns the event that says so, unless it is known.
    pub fn find(&mut self, address: IpAddr) -> Option<Event> {
        (!self.writer.held().contains_key(&address) && self.found.insert(address)).then_some(Event::Found(address))
    }

    /// Notes the address if kube-vip left it.
    pub fn find_inherited(&mut self, address: IpAddr, topology: &Topology) -> Option<Event> {
        if self.writer.has_inherited(address, topology) { self.find(address) } else { None }
    }

    /// A node that has no route for its replies must leave the address to one that has.
    fn check_can_serve(&self, address: IpAddr, topology: &Topology) -> Result<(), String> {
        let (name, family) = (&self.name, Family::of(address));
        let site = self.site_for(address).ok_or_else(|| self.obstacle())?;
        let has_default_route = || topology.default_routes.iter().any(|route| route.is_ipv6() == address.is_ipv6());
        match site.own {
            Some(_) => Ok(()),
            None if self.identity.had_address(address.is_ipv6()) => {
                Err(format!("{name} has lost its {family} address: restore it, or restart vipd to do without"))
            }
            None if has_default_route() || self.settings.prefix_lengths.subnet_of(address).is_some() => Ok(()),
            None => Err(format!(
                "{name} has no {family} address and the node has no {family} default route, so it could not reply: \
                 add either, or set --services-prefix-length"
            )),
        }
    }

    /// Adds the addresses or renews them. Returns those that this node cannot have.
    pub fn put(&mut self, addresses: &[IpAddr], network: &mut Network) -> Vec<(IpAddr, Refusal)> {
        let (mut places, mut refused) = (Vec::with_capacity(addresses.len()), Vec::new());
        for &address in addresses {
            let can_serve = self.check_can_serve(address, network.topology()).map_err(Refusal::Link);
            match can_serve.and_then(|()| Ok(self.listen(address.is_ipv6())?)) {
                Ok(()) => places.push((address, self.index)),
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

    /// Why the state is not [`LinkState::Up`], in words.
    pub fn obstacle(&self) -> String {
        match (&self.sites, &self.listen_error) {
            (None, _) => format!("{} is down or has no carrier", self.name),
            (_, Some(error)) => format!("cannot listen for ARP or NDP on {}: {error}", self.name),
            _ if self.identity.must_stand_aside(boot_time()) => {
                format!("the nodes on {} use IPv4, and this one has no IPv4 address on any link", self.name)
            }
            _ => format!("{} changed, or lost carrier for a moment", self.name),
        }
    }
}

impl Drop for ServiceLink {
    fn drop(&mut self) {
        close_in_background(self.receivers.drain(..));
    }
}

impl Effect for ServiceLink {
    fn apply(&mut self, Request { step, addresses, network, refused }: &mut Request) -> io::Result<()> {
        match step {
            Step::Take | Step::Refresh => refused.extend(self.put(addresses, network)),
            Step::Announce => {
                let held = Vec::from_iter(addresses.iter().copied().filter(|it| self.writer.held().contains_key(it)));
                self.announce(&held, network)
            }
            Step::Release => refused.extend(self.release(addresses, network)),
            Step::Linger(_) | Step::Withdraw | Step::Depart => {}
        }
        Ok(())
    }
}
