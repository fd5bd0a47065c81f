//! One machine: its kernel's addresses, its watch of the API, and the daemon's loop around the production code.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use crate::base::BootTime;
use crate::election::assign::{
    Action, Datagram, Election, Entry, Event, MAX_UPDATE_SIZE, NodeName, Settings, SyncState,
};
use crate::election::guards::ServicesGuard;
use crate::election::{ADDRESS_LIFETIME, LinkState};
use crate::fault::{ActionKind, Fault};
use crate::kernel::ExpiryTimer;
use crate::random::Random;
use crate::world::{MS, Step, World, host_at, node};

/// More waiting input than this is lost, as from a full socket.
const SOCKET: usize = 20_000;
/// A failed release is tried again on the first turn after this long.
const RETRY_EVERY: u64 = 250 * MS;

pub struct Daemon {
    pub election: Election,
    pub stopping: bool,
    guard: ServicesGuard,
    /// The actions that it had decided on, and not carried out, when it was stalled.
    postponed: Vec<Action>,
    next_retry: u64,
    waiting: Vec<Event>,
    wakes_at: Option<u64>,
    /// The addresses that its watch has shown.
    shown: BTreeSet<IpAddr>,
}

pub struct Host {
    pub name: NodeName,
    pub daemon: Option<Daemon>,
    /// When the kernel removes each address.
    pub addresses: BTreeMap<IpAddr, u64>,
    /// When the lifetime of each ends.
    pub lifetimes: BTreeMap<IpAddr, u64>,
    /// For IPv4 and for IPv6.
    expiry_timers: [ExpiryTimer; 2],
    /// None is removed before this.
    first_end: u64,
    pub powered: bool,
    pub carrier: bool,
    pub stalled_until: u64,
    pub stall_before: Option<(ActionKind, u64)>,
    pub refuses_addresses: bool,
    pub fails_release: bool,
    /// Hosts on different sides are partitioned.
    pub side: u8,
    pub deaf: bool,
    pub unheard: bool,
    /// The addresses from which its switch port lets nothing out.
    pub filtered: BTreeSet<IpAddr>,
    pub blocks_udp: bool,
    pub blocks_inbound_udp: bool,
    pub drops_echoes: bool,
    pub reaches_api: bool,
    /// Its clock's nanoseconds in one true microsecond.
    clock_rate: u64,
}

impl Host {
    pub fn new(number: usize, seed: u64, random: &mut Random) -> Self {
        let mut kernel = Random::new(seed.rotate_left(20) ^ number as u64);
        Self {
            name: format!("n{number}").into(),
            daemon: None,
            addresses: BTreeMap::new(),
            lifetimes: BTreeMap::new(),
            expiry_timers: [(); 2].map(|()| ExpiryTimer::new(&mut kernel)),
            first_end: u64::MAX,
            powered: true,
            carrier: true,
            stalled_until: 0,
            stall_before: None,
            refuses_addresses: false,
            fails_release: false,
            side: 0,
            deaf: false,
            unheard: false,
            filtered: BTreeSet::new(),
            blocks_udp: false,
            blocks_inbound_udp: false,
            drops_echoes: false,
            reaches_api: true,
            clock_rate: random.within(995..1006),
        }
    }

    pub fn is_attached(&self) -> bool {
        self.powered && self.carrier
    }

    pub fn can_send_from(&self, address: IpAddr) -> bool {
        self.is_attached() && !self.unheard && !self.filtered.contains(&address)
    }

    pub fn answers_for(&self, address: IpAddr, now: u64) -> bool {
        self.is_attached() && self.addresses.get(&address).is_some_and(|end| now < *end)
    }

    /// An address of this family has changed, so the kernel checks them all and sets its timer anew.
    fn schedule_removals(&mut self, now: u64, ipv6: bool) {
        self.lifetimes.retain(|address, _| self.addresses.get(address).is_some_and(|removal| now < *removal));
        let of_family = self.lifetimes.iter().filter(|(address, _)| address.is_ipv6() == ipv6);
        let mut by_end = Vec::from_iter(of_family.map(|(address, end)| (*end, *address)));
        by_end.sort();
        let mut checked = now;
        for (end, address) in by_end {
            checked = self.expiry_timers[usize::from(ipv6)].removal(checked, end);
            self.addresses.insert(address, checked);
            self.first_end = self.first_end.min(checked);
        }
    }

    fn clock(&self, now: u64) -> BootTime {
        BootTime::from_nanos((now + 10_000 * MS) * self.clock_rate)
    }

    fn true_time(&self, clock: BootTime) -> u64 {
        clock.as_nanos().div_ceil(self.clock_rate).saturating_sub(10_000 * MS)
    }
}

impl World {
    pub fn start(&mut self, host: usize) {
        let (seed, this) = (self.random.next() as u32, &mut self.hosts[host]);
        let settings = Settings {
            name: this.name.clone(),
            heartbeat: Duration::from_millis(100),
            rate: self.rate,
            rebalance_after: self.rebalance_after,
        };
        let election = Election::new(settings, seed, this.clock(self.now));
        this.daemon = Some(Daemon {
            election,
            stopping: false,
            guard: ServicesGuard::default(),
            postponed: Vec::new(),
            next_retry: 0,
            waiting: Vec::new(),
            wakes_at: None,
            shown: BTreeSet::new(),
        });
        (this.powered, this.stalled_until) = (true, 0);
        this.addresses.retain(|_, end| self.now < *end);
        let leftovers: Vec<_> = this.addresses.keys().copied().collect();
        self.deliver_link(host);
        leftovers.into_iter().for_each(|address| self.deliver(host, Event::Found(address)));
        self.list(host);
    }

    pub fn deliver_link(&mut self, host: usize) {
        let up = LinkState::Up { me: node(host), gateway: self.has_gateway };
        self.deliver(host, Event::Link(if self.hosts[host].carrier { up } else { LinkState::NoCarrier }));
    }

    /// The watch starts, or starts again.
    pub fn list(&mut self, host: usize) {
        let Some(daemon) = self.hosts[host].daemon.as_ref().filter(|_| self.hosts[host].reaches_api) else { return };
        let addresses: BTreeSet<_> = self.services.keys().chain(&daemon.shown).copied().collect();
        addresses.into_iter().for_each(|address| self.show(host, address));
        self.deliver(host, Event::SyncState(SyncState::Current));
    }

    pub fn show(&mut self, host: usize, address: IpAddr) {
        let Host { daemon: Some(daemon), reaches_api: true, .. } = &mut self.hosts[host] else { return };
        if let Some(eligible) = self.services.get(&address).cloned() {
            daemon.shown.insert(address);
            self.deliver(host, Event::Wanted(address, eligible));
        } else if daemon.shown.remove(&address) {
            self.deliver(host, Event::Unwanted(address));
        }
    }

    pub fn deliver(&mut self, host: usize, event: Event) {
        let Some(daemon) = &mut self.hosts[host].daemon else { return };
        if daemon.waiting.len() < SOCKET || !matches!(event, Event::Datagram { .. }) {
            daemon.waiting.push(event);
        }
        self.wake_by(host, self.now + 20);
    }

    fn wake_by(&mut self, host: usize, time: u64) {
        let time = time.max(self.hosts[host].stalled_until);
        if let Some(daemon) = self.hosts[host].daemon.as_mut().filter(|it| it.wakes_at.is_none_or(|at| time < at)) {
            daemon.wakes_at = Some(time);
            self.schedule(time - self.now, Step::Wake(host));
        }
    }

    pub fn wake(&mut self, host: usize) {
        let (now, this) = (self.now, &mut self.hosts[host]);
        let Some(daemon) = this.daemon.as_mut().filter(|daemon| daemon.wakes_at == Some(now)) else { return };
        daemon.wakes_at = None;
        if now < this.stalled_until {
            return self.wake_by(host, now);
        }
        let (postponed, mut events) = (mem::take(&mut daemon.postponed), mem::take(&mut daemon.waiting));
        self.carry_out_guarded(host, postponed);
        let this = &mut self.hosts[host];
        if this.first_end <= now {
            events.extend(this.addresses.extract_if(.., |_, end| *end <= now).map(|(address, _)| Event::Gone(address)));
            this.first_end = this.addresses.values().min().copied().unwrap_or(u64::MAX);
        }
        for event in events.into_iter().chain([Event::Timeout]) {
            self.handle(host, event);
        }
        self.retry_release(host);
        let this = &self.hosts[host];
        if let Some(deadline) = this.daemon.as_ref().and_then(|daemon| daemon.election.deadline()) {
            let late = self.random.span(10..300);
            self.wake_by(host, this.true_time(deadline).max(now) + late);
        }
    }

    fn handle(&mut self, host: usize, event: Event) {
        let (clock, mut actions) = (self.hosts[host].clock(self.now), Vec::new());
        let is_stalled = self.now < self.hosts[host].stalled_until;
        let Some(daemon) = &mut self.hosts[host].daemon else { return };
        if is_stalled {
            return daemon.waiting.extend((event != Event::Timeout).then_some(event));
        }
        daemon.election.handle(clock, event, &mut actions);
        daemon.guard.begin(clock);
        self.carry_out_guarded(host, actions);
    }

    fn carry_out_guarded(&mut self, host: usize, actions: Vec<Action>) {
        let mut actions = actions.into_iter();
        while let Some(mut action) = actions.next() {
            let (clock, this) = (self.hosts[host].clock(self.now), &mut self.hosts[host]);
            let Some(daemon) = &mut this.daemon else { return };
            if let Some((_, span)) = this.stall_before.take_if(|(kind, _)| ActionKind::of(&action) == Some(*kind)) {
                daemon.postponed = [action].into_iter().chain(actions).collect();
                self.inject(Fault::Stall(host, span));
                return self.wake_by(host, self.now);
            }
            if daemon.guard.allows(&mut action, clock) {
                self.carry_out(host, action);
            } else if matches!(action, Action::Beacon(_)) {
                // To the other nodes, this is a lost frame.
                self.checker.impaired_at = Some(self.now);
            }
        }
        for failure in self.guard(host).map(ServicesGuard::take_failures).unwrap_or_default() {
            self.log(|| format!("n{host}: the guard reports {failure:?}"));
            self.handle(host, failure);
        }
    }

    fn guard(&mut self, host: usize) -> Option<&mut ServicesGuard> {
        self.hosts[host].daemon.as_mut().map(|daemon| &mut daemon.guard)
    }

    fn retry_release(&mut self, host: usize) {
        let (now, this) = (self.now, &mut self.hosts[host]);
        if let Some(daemon) = this.daemon.as_mut().filter(|daemon| this.stalled_until.max(daemon.next_retry) <= now) {
            daemon.next_retry = now + RETRY_EVERY;
            daemon.guard.take_unreleased().into_iter().for_each(|address| self.release(host, address));
        }
    }

    fn add(&mut self, host: usize, addresses: &[IpAddr]) {
        let last_end = self.hosts[host].lifetimes.values().copied().max().unwrap_or(0);
        let mut end = last_end.max(self.now + ADDRESS_LIFETIME.as_micros() as u64);
        for &address in addresses {
            self.check_adding(host, address);
            // Each request takes the kernel a moment, so many addresses may expire in two parts.
            end += self.random.within(0..400);
            self.hosts[host].addresses.insert(address, end);
            self.hosts[host].lifetimes.insert(address, end);
            self.given.entry(address).or_default().insert(host);
        }
        for ipv6 in BTreeSet::from_iter(addresses.iter().map(IpAddr::is_ipv6)) {
            self.hosts[host].schedule_removals(self.now, ipv6);
        }
    }

    fn release(&mut self, host: usize, address: IpAddr) {
        if self.hosts[host].fails_release && self.hosts[host].addresses.contains_key(&address) {
            self.guard(host).map(|guard| guard.release_failed(address));
        } else {
            self.check_removal(host, address);
            self.hosts[host].addresses.remove(&address);
        }
    }

    fn carry_out(&mut self, host: usize, action: Action) {
        let is_notable = matches!(action, Action::Take { .. } | Action::Release(_) | Action::Tell(_) | Action::Stopped);
        if is_notable || self.logs_packets {
            self.log(|| format!("n{host}: {action:?}"));
        }
        match action {
            Action::Take { addresses, .. } | Action::Refresh { addresses, .. }
                if self.hosts[host].refuses_addresses =>
            {
                let Some(guard) = self.guard(host) else { return };
                addresses.into_iter().for_each(|address| guard.refused(address));
            }
            Action::Take { addresses, .. } => {
                self.add(host, &addresses);
                self.guard(host).into_iter().for_each(|guard| guard.taken(&addresses));
            }
            Action::Refresh { addresses, .. } => self.add(host, &addresses),
            Action::Release(addresses) => addresses.into_iter().for_each(|address| self.release(host, address)),
            Action::Announce(addresses) => addresses.into_iter().for_each(|address| self.announce(host, address)),
            Action::Probe(probes) => probes.into_iter().for_each(|probe| self.send_probe(host, probe)),
            Action::Echo(to) => self.send_echo(host, to),
            Action::Beacon(beacon) => {
                self.traffic.beacons += 1;
                (0..self.hosts.len())
                    .for_each(|to| self.send_frame(host, to, Event::Beacon { from: node(host), beacon }));
            }
            Action::Send { to, datagram } => {
                if let Datagram::Update(update) = &datagram {
                    assert!(update.entries.iter().map(Entry::size).sum::<usize>() <= MAX_UPDATE_SIZE);
                }
                self.send_datagram(host, host_at(to), Event::Datagram { from: node(host).address, datagram });
            }
            Action::Stopped => {
                self.check_stop(host);
                self.hosts[host].daemon = None;
            }
            Action::Tell(change) => self.checker.changes.push(change),
            Action::AskGateway => self.ask_gateway(host),
            Action::Departed(address, departure) => _ = self.checker.departures.insert(address, departure),
            Action::Placed(..) => {}
        }
    }
}
