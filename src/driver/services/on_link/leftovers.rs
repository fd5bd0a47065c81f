//! Keeps the addresses that the last vipd left on the link, while this one waits for the Kubernetes API.
//!
//! Without a list of Services, the election cannot confirm them, and they would expire in five seconds. This only
//! extends the life of addresses that never stopped answering, so a node that probes for one finds it taken (P2).

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;
use std::{io, mem};

use tracing::{info, warn};

use super::link::MAX_IPV6;
use super::places::Places;
use crate::base::{BootTime, Mac};
use crate::driver::services::Plan;
use crate::election::ADDRESS_LIFETIME;
use crate::election::timing::{LAPSES_AFTER, LISTEN, PRESENCE_EVERY, PRESENCE_OVERDUE, REFRESH_EVERY};
use crate::net::addresses::ServiceAddresses;
use crate::net::listener::{MAX_FRAME_LEN, ServiceReceiver, Topic};
use crate::net::netlink::PER_CALL;
use crate::net::poller::Waker;
use crate::net::sys::boot_time;
use crate::net::topology::{Topology, service_lifetimes};
use crate::net::{Error, HeldAddresses, Network};
use crate::wire::frame::{self, Kind, Parsed};
use crate::wireguard::Tunnels;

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
    ignore_macs: Vec<Mac>,
    writer: ServiceAddresses,
    tunnels: Tunnels,
    places: Places,
    kept: BTreeMap<IpAddr, Leftover>,
    receivers: Vec<ServiceReceiver>,
    /// The topology has changed since it was last read.
    pub is_outdated: bool,
    carriers: BTreeMap<u32, u32>,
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
    pub fn find(
        plan: &Plan,
        filter: HeldAddresses,
        waker: &Waker,
        network: &mut Network,
    ) -> Result<Option<Self>, Error> {
        let now = boot_time();
        let lifetimes =
            service_lifetimes(network.services.installation).map_err(Error::during("list the node's addresses"))?;
        if lifetimes.is_empty() {
            return Ok(None);
        }
        let mut writer = ServiceAddresses::new(MAX_IPV6, filter, network)?;
        writer.prefix_lengths = plan.settings.prefix_lengths;
        let mut places = Places::of(plan);
        places.update(network.topology());
        let on_link = lifetimes.iter().filter(|found| found.is_on_link(network.topology()));
        let kept = BTreeMap::from_iter(on_link.map(|found| {
            (found.address, Leftover { link: found.link, refresh_by: now + found.left.saturating_sub(LIFETIME_ERROR) })
        }));
        let mut leftovers = Self {
            ignore_macs: plan.settings.ignore_macs.clone(),
            writer,
            tunnels: plan.shared.tunnels.clone(),
            places,
            kept,
            receivers: Vec::new(),
            is_outdated: false,
            carriers: carriers(network.topology()),
            round: Vec::new(),
            round_at: now + LISTEN,
            election_heard_until: now,
            has_refreshed: false,
            probed: None,
            probe_at: now,
        };
        leftovers.listen(waker).map_err(Error::during("listen for ARP and NDP"))?;
        Ok(Some(leftovers))
    }

    fn listen(&mut self, waker: &Waker) -> io::Result<()> {
        let links = BTreeSet::from_iter(self.kept.values().map(|it| it.link).chain(self.places.home().link()));
        for (link, ipv6) in links.into_iter().flat_map(|link| [(link, false), (link, true)]) {
            self.receivers.push(ServiceReceiver::open(link, ipv6, Topic::Beacons, waker)?);
        }
        for (link, ipv6) in BTreeSet::from_iter(self.kept.iter().map(|(address, it)| (it.link, address.is_ipv6()))) {
            self.receivers.push(ServiceReceiver::open(link, ipv6, Topic::Addresses, waker)?);
        }
        Ok(())
    }

    pub fn addresses(&self) -> impl ExactSizeIterator<Item = IpAddr> {
        self.kept.keys().copied()
    }

    /// For a node that takes part in the election, which releases what this node must not have. Returns when it is next
    /// needed.
    pub fn turn_in_election(&mut self, network: &mut Network) -> BootTime {
        for address in self.read_changes(network.topology()).into_iter().chain(self.read_frames(network.topology())) {
            self.kept.remove(&address);
        }
        self.refresh(network)
    }

    /// For a node that cannot take part. Nodes that can know the Services better, so while any is heard, the addresses
    /// are left to expire. Returns when it is next needed.
    pub fn turn_alone(&mut self, network: &mut Network) -> BootTime {
        let offline = self.read_changes(network.topology());
        self.release(&offline, network);
        let mut taken = self.read_frames(network.topology());
        let hears_election = boot_time() < self.election_heard_until;
        if let Some(address) = taken.first() {
            warn!("another host has {address}, so this node releases it");
            if hears_election {
                // That election has given up on this node, and so has moved the other addresses too.
                taken = self.addresses().collect();
            }
            self.release(&taken, network);
        }
        if self.has_refreshed && self.probe_at <= boot_time() {
            self.probe_next(network);
        }
        let due = if hears_election { self.election_heard_until } else { self.refresh(network) };
        if self.has_refreshed { due.min(self.probe_at) } else { due }
    }

    pub fn release_all(mut self, network: &mut Network) {
        self.release(&Vec::from_iter(self.addresses()), network);
    }

    /// One that cannot be removed is refreshed no more, and expires.
    fn release(&mut self, addresses: &[IpAddr], network: &mut Network) {
        addresses.iter().for_each(|address| _ = self.kept.remove(address));
        addresses.iter().for_each(|address| _ = self.tunnels.release(*address, &network.netlink));
        self.writer.remove(addresses, network);
    }

    /// Forgets the addresses that are gone. Returns those whose link has lost carrier, if only for a moment.
    fn read_changes(&mut self, topology: &Topology) -> Vec<IpAddr> {
        if !mem::take(&mut self.is_outdated) && self.has_refreshed {
            return Vec::new();
        }
        self.places.update(topology);
        self.kept.retain(|address, it| topology.services.contains(&(*address, it.link)));
        let (before, after) = (mem::replace(&mut self.carriers, carriers(topology)), &self.carriers);
        let is_offline = |link| !after.contains_key(link) || after.get(link) != before.get(link);
        self.kept.iter().filter(|(_, it)| is_offline(&it.link)).map(|(address, _)| *address).collect()
    }

    /// Returns the addresses that another host has announced or answered for.
    fn read_frames(&mut self, topology: &Topology) -> Vec<IpAddr> {
        let (mut buffer, mut taken) = ([0; MAX_FRAME_LEN], Vec::new());
        for receiver in &mut self.receivers {
            for _ in 0..BUDGET {
                let Some(bytes) = receiver.socket.receive(&mut buffer) else { break };
                let Some(Parsed { sender, kind, .. }) = frame::parse(bytes) else { continue };
                match kind {
                    _ if self.ignore_macs.contains(&sender.mac) || topology.owns(sender.mac) => {}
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
    fn probe_next(&mut self, network: &Network) {
        self.probe_at = boot_time() + PRESENCE_EVERY;
        let next = self.addresses().find(|address| Some(*address) > self.probed);
        self.probed = next.or_else(|| self.addresses().next());
        let probe = self.probed.and_then(|address| {
            let (link, ipv6) = (self.kept.get(&address)?.link, address.is_ipv6());
            let me = self.places.sites_at(link)?[usize::from(ipv6)].source(ipv6);
            Some((link, frame::probe(me, None, address, None)?))
        });
        // A frame that cannot be sent is as good as lost, and another follows.
        let _ = network.sender.send(probe.iter().map(|(link, frame)| (*link, frame)));
    }

    /// Refreshes one batch a turn, and returns when the next is due.
    fn refresh(&mut self, network: &mut Network) -> BootTime {
        let now = boot_time();
        if self.round.is_empty() && self.round_at <= now {
            (self.round, self.round_at) = (self.addresses().collect(), now + REFRESH_EVERY);
        }
        let batch = self.round.split_off(self.round.len().saturating_sub(PER_CALL));
        let in_time = |address| Some((address, self.kept.get(&address).filter(|it| now < it.refresh_by)?.link));
        let places = Vec::from_iter(batch.into_iter().filter_map(in_time));
        if !places.is_empty() && !mem::replace(&mut self.has_refreshed, true) {
            info!("keeping the addresses that the last vipd left, until the Services have been listed");
        }
        let mut failed =
            Vec::from_iter(self.writer.put(&places, ADDRESS_LIFETIME, network).into_iter().map(|(it, _)| it));
        places.iter().for_each(|(address, _)| _ = self.tunnels.hold(*address, ADDRESS_LIFETIME, &network.netlink));
        let done = boot_time();
        for (address, _) in places {
            match self.kept.get_mut(&address) {
                Some(leftover) if done < leftover.refresh_by => leftover.refresh_by = now + LAPSES_AFTER,
                // The daemon was stalled after it read the clock, so it may have created the address again.
                _ => failed.push(address),
            }
        }
        self.release(&failed, network);
        if self.round.is_empty() { self.round_at } else { done }
    }
}

/// How often each link that has carrier has gained or lost it, by the link's index.
fn carriers(topology: &Topology) -> BTreeMap<u32, u32> {
    let links = topology.links.values().filter(|link| link.has_carrier() && link.has_neighbours());
    links.map(|link| (link.index, link.carrier_changes)).collect()
}
