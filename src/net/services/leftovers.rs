//! Keeps the addresses that the last vipd left on the link, while this one waits for the Kubernetes API.
//!
//! Without a list of Services, the election cannot confirm them, and they would expire in five seconds. This only
//! extends the life of addresses that never stopped answering, so a node that probes for one finds it taken (P2).

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tracing::{info, warn};

use super::ears::{Ear, Topic};
use super::sites::Sites;
use super::{Hand, MOST_IPV6, ServiceSettings};
use crate::base::BootTime;
use crate::election::ADDRESS_LIFETIME;
use crate::election::timing::{LAPSES_AFTER, LISTEN, PRESENCE_EVERY, PRESENCE_OVERDUE, REFRESH_EVERY};
use crate::net::listener::MAX_FRAME_LEN;
use crate::net::netlink::PER_CALL;
use crate::net::poller::Waker;
use crate::net::sys::{self, boot_time};
use crate::net::topology::service_lifetimes;
use crate::net::{Error, HeldAddresses};
use crate::wire::frame::{self, Heard, Kind};

/// The most frames read from one socket in one turn. It is more than a socket holds.
const BUDGET: usize = 8192;
/// The kernel rounds what is left of a lifetime up to a whole second, and may end it a few ticks early.
const LIFETIME_ERROR: Duration = Duration::from_millis(1100);

struct Leftover {
    link: u32,
    /// After this it may have expired, and a refresh would create it again.
    refresh_by: BootTime,
}

pub struct Leftovers {
    settings: ServiceSettings,
    hand: Hand,
    sites: Sites,
    kept: BTreeMap<IpAddr, Leftover>,
    ears: Vec<Ear>,
    sender: Socket,
    /// What the current round has yet to refresh, and when the next round begins.
    round: Vec<IpAddr>,
    round_at: BootTime,
    /// Until then, other nodes count as holding an election.
    election_heard_until: BootTime,
    has_refreshed: bool,
    probed: Option<IpAddr>,
    probe_at: BootTime,
}

impl Leftovers {
    /// Returns `None` if there are none. It changes nothing at first, so a vipd that reaches the API in time starts as
    /// it would without this.
    pub fn find(settings: ServiceSettings, filter: HeldAddresses, poller: &Waker) -> Result<Option<Self>, Error> {
        let now = boot_time();
        let lifetimes = service_lifetimes().map_err(Error::during("list the node's addresses"))?;
        if lifetimes.is_empty() {
            return Ok(None);
        }
        let mut hand = Hand::open(MOST_IPV6)?;
        hand.use_port_filter(filter);
        let mut sites = Sites::new(settings.interface.clone(), settings.fallback_interface.clone());
        sites.update(hand.topology());
        // An address with a longer lifetime was announced by a route.
        let on_link = lifetimes.iter().filter(|found| found.left <= ADDRESS_LIFETIME);
        let kept = BTreeMap::from_iter(on_link.map(|found| {
            (found.address, Leftover { link: found.link, refresh_by: now + found.left.saturating_sub(LIFETIME_ERROR) })
        }));
        let mut leftovers = Self {
            settings,
            hand,
            sites,
            kept,
            ears: Vec::new(),
            sender: Socket::new(Domain::PACKET, Type::RAW, None).map_err(Error::during("open a packet socket"))?,
            round: Vec::new(),
            round_at: now + LISTEN,
            election_heard_until: now,
            has_refreshed: false,
            probed: None,
            probe_at: now,
        };
        leftovers.listen(poller).map_err(Error::during("listen for ARP and NDP"))?;
        Ok(Some(leftovers))
    }

    fn listen(&mut self, poller: &Waker) -> io::Result<()> {
        let meeting = self.sites.meeting_link(self.settings.pool).and_then(|name| self.sites.on(name, false));
        for (site, ipv6) in meeting.into_iter().flat_map(|site| [(site, false), (site, true)]) {
            self.ears.push(Ear::open(site.index, ipv6, Topic::Beacons, poller)?);
        }
        for (link, ipv6) in BTreeSet::from_iter(self.kept.iter().map(|(address, it)| (it.link, address.is_ipv6()))) {
            self.ears.push(Ear::open(link, ipv6, Topic::Addresses, poller)?);
        }
        poller.watch(&self.hand)
    }

    pub fn addresses(&self) -> impl ExactSizeIterator<Item = IpAddr> {
        self.kept.keys().copied()
    }

    /// For a node that takes part in the election, which releases what this node must not have. Returns when it is next
    /// needed.
    pub fn turn_in_election(&mut self) -> BootTime {
        for address in self.read_changes().into_iter().chain(self.read_frames()) {
            self.kept.remove(&address);
        }
        self.refresh()
    }

    /// For a node that cannot take part. Nodes that can know the Services better, so while any is heard, the addresses
    /// are left to expire. Returns when it is next needed.
    pub fn turn_alone(&mut self) -> BootTime {
        let offline = self.read_changes();
        self.release(&offline);
        let mut taken = self.read_frames();
        let hears_election = boot_time() < self.election_heard_until;
        if let Some(address) = taken.first() {
            warn!("another host has {address}, so this node releases it");
            if hears_election {
                // That election has given up on this node, and so has moved the other addresses too.
                taken = self.addresses().collect();
            }
            self.release(&taken);
        }
        if self.has_refreshed && self.probe_at <= boot_time() {
            self.probe_next();
        }
        let due = if hears_election { self.election_heard_until } else { self.refresh() };
        if self.has_refreshed { due.min(self.probe_at) } else { due }
    }

    pub fn release_all(mut self) {
        self.release(&Vec::from_iter(self.addresses()));
    }

    /// One that cannot be removed is refreshed no more, and expires.
    fn release(&mut self, addresses: &[IpAddr]) {
        addresses.iter().for_each(|address| _ = self.kept.remove(address));
        self.hand.remove(addresses);
    }

    /// Forgets the addresses that are gone. Returns those whose link has lost carrier, if only for a moment.
    fn read_changes(&mut self) -> Vec<IpAddr> {
        let carriers = |hand: &Hand| {
            let links = hand.topology().links.values().filter(|link| link.has_carrier() && link.has_neighbours());
            BTreeMap::from_iter(links.map(|link| (link.index, link.carrier_changes)))
        };
        let before = carriers(&self.hand);
        if !self.hand.catch_up() && self.has_refreshed {
            return Vec::new();
        }
        self.sites.update(self.hand.topology());
        self.kept.retain(|address, it| !self.hand.has_lost(*address, it.link));
        let after = carriers(&self.hand);
        let is_offline = |link| !after.contains_key(link) || after.get(link) != before.get(link);
        self.kept.iter().filter(|(_, it)| is_offline(&it.link)).map(|(address, _)| *address).collect()
    }

    /// Returns the addresses that another host has announced or answered for.
    fn read_frames(&mut self) -> Vec<IpAddr> {
        let (mut buffer, mut taken) = ([0; MAX_FRAME_LEN], Vec::new());
        for ear in &mut self.ears {
            for _ in 0..BUDGET {
                let Some(bytes) = ear.receiver.receive(&mut buffer) else { break };
                let Some(Heard { sender, kind, .. }) = frame::parse(bytes) else { continue };
                match kind {
                    _ if self.settings.ignore_macs.contains(&sender.mac) || self.hand.topology().owns(sender.mac) => {}
                    Kind::Beacon(_) => self.election_heard_until = boot_time() + PRESENCE_OVERDUE,
                    Kind::Announcement | Kind::Answer { .. } if self.kept.contains_key(&sender.address) => {
                        taken.push(sender.address)
                    }
                    _ => {}
                }
            }
        }
        taken
    }

    /// Asks who else has one address, as a host that took it during a partition will not announce it again.
    fn probe_next(&mut self) {
        self.probe_at = boot_time() + PRESENCE_EVERY;
        let next = self.addresses().find(|address| Some(*address) > self.probed);
        self.probed = next.or_else(|| self.addresses().next());
        let probe = self.probed.and_then(|address| {
            let link = self.hand.topology().links.get(&self.kept.get(&address)?.link)?;
            let me = self.sites.on(&link.name, address.is_ipv6())?.node()?;
            Some((link.index, frame::probe(me, None, address, None)?))
        });
        // A frame that cannot be sent is as good as lost, and another follows.
        let _ = sys::send_frames(&self.sender, probe.iter().map(|(link, frame)| (*link, &**frame)));
    }

    /// Refreshes one batch a turn, and returns when the next is due.
    fn refresh(&mut self) -> BootTime {
        let now = boot_time();
        if self.round.is_empty() && self.round_at <= now {
            (self.round, self.round_at) = (self.addresses().collect(), now + REFRESH_EVERY);
        }
        let batch = self.round.split_off(self.round.len().saturating_sub(PER_CALL));
        let in_time = |address| Some((address, self.kept.get(&address).filter(|it| now < it.refresh_by)?.link));
        let places = Vec::from_iter(batch.into_iter().filter_map(in_time));
        if !places.is_empty() && !std::mem::replace(&mut self.has_refreshed, true) {
            info!("keeping the addresses that the last vipd left, until the Services have been listed");
        }
        let mut failed = Vec::from_iter(self.hand.put(&places, ADDRESS_LIFETIME).into_iter().map(|(it, _)| it));
        let done = boot_time();
        for (address, _) in places {
            match self.kept.get_mut(&address) {
                Some(leftover) if done < leftover.refresh_by => leftover.refresh_by = now + LAPSES_AFTER,
                // The daemon was stalled after it read the clock, so it may have created the address again.
                _ => failed.push(address),
            }
        }
        self.release(&failed);
        if self.round.is_empty() { self.round_at } else { done }
    }
}
