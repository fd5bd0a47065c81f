//! The clock, the link and the API. Times are in microseconds.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU32;
use std::time::Duration;

use crate::base::Mac;
use crate::checker::Checker;
use crate::client::{Client, SIDES};
use crate::election::Node;
use crate::election::assign::{Eligible, Event, Probe};
use crate::host::Host;
use crate::random::Random;

pub const MS: u64 = 1000;
pub const SECOND: u64 = 1000 * MS;
const GATEWAY: Mac = Mac([2, 0, 0, 1, 0, 0]);

pub fn node(host: usize) -> Node {
    let [.., high, low] = (host + 1).to_be_bytes();
    Node { address: Ipv4Addr::new(10, 0, high, low).into(), mac: Mac([2, 0, 0, 0, high, low]) }
}

pub fn host_at(address: IpAddr) -> usize {
    let IpAddr::V4(address) = address else { unreachable!("nodes meet over IPv4") };
    usize::from(address.to_bits() as u16) - 1
}

/// The address of a Service. Every third is IPv6.
pub fn service(number: usize) -> IpAddr {
    match number % 3 {
        2 => Ipv6Addr::from_bits((0xfd00 << 112) + number as u128).into(),
        _ => Ipv4Addr::from_bits(0x0a01_0000 + number as u32).into(),
    }
}

pub enum Step {
    Arrival(usize, Event),
    Wake(usize),
    /// A probe from this host reaches the kernels.
    Probe(usize, Probe),
    /// An echo from this host reaches the one with that MAC.
    Echo(usize, Node),
    /// A watch shows this host the present state of an address.
    Watch(usize, IpAddr),
}

/// What was sent, by all nodes together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub datagrams: usize,
    pub beacons: usize,
    pub probes: usize,
    pub echoes: usize,
    pub announcements: usize,
}

pub struct World {
    pub now: u64,
    pub random: Random,
    pub hosts: Vec<Host>,
    /// The Services' addresses, as the API has them.
    pub services: BTreeMap<IpAddr, Eligible>,
    /// The hosts that were last given each address. It may have ended since.
    pub given: BTreeMap<IpAddr, BTreeSet<usize>>,
    pub clients: [Client; SIDES],
    /// The nodes have a gateway, which is on side 0 of a partition.
    pub has_gateway: bool,
    /// No other host sends a frame unasked.
    pub is_silent: bool,
    pub rate: Option<NonZeroU32>,
    pub rebalance_after: Option<Duration>,
    /// Every kernel answers for every address, as under kube-proxy's IPVS mode without `strictARP`.
    pub all_answer: bool,
    pub frame_loss: u64,
    pub datagram_loss: u64,
    pub datagram_delay: u64,
    pub has_lost_a_datagram: bool,
    pub traffic: Traffic,
    pub checker: Checker,
    pub timeline: Option<Vec<String>>,
    pub logs_packets: bool,
    queue: BTreeMap<(u64, u64), Step>,
    scheduled: u64,
}

impl World {
    /// No daemon runs yet.
    pub fn new(hosts: usize, services: usize, seed: u64) -> Self {
        let mut random = Random::new(seed);
        Self {
            now: 0,
            hosts: (0..hosts).map(|host| Host::new(host, seed, &mut random)).collect(),
            random,
            services: (0..services).map(|number| (service(number), Eligible::AnyNode)).collect(),
            given: BTreeMap::new(),
            clients: Default::default(),
            has_gateway: false,
            is_silent: true,
            rate: None,
            rebalance_after: None,
            all_answer: false,
            frame_loss: 0,
            datagram_loss: 0,
            datagram_delay: 0,
            has_lost_a_datagram: false,
            traffic: Traffic::default(),
            checker: Checker::default(),
            timeline: None,
            logs_packets: false,
            queue: BTreeMap::new(),
            scheduled: 0,
        }
    }

    pub fn log(&mut self, line: impl FnOnce() -> String) {
        let seconds = self.now as f64 / SECOND as f64;
        if let Some(timeline) = &mut self.timeline {
            timeline.push(format!("{seconds:9.4}  {}", line()));
        }
    }

    pub fn schedule(&mut self, after: u64, step: Step) {
        self.scheduled += 1;
        self.queue.insert((self.now + after, self.scheduled), step);
    }

    pub fn run_for(&mut self, span: u64) {
        let end = self.now + span;
        while self.checker.broken.is_none()
            && let Some(next) = self.queue.first_entry().filter(|next| next.key().0 <= end)
        {
            self.now = next.key().0;
            match next.remove() {
                Step::Arrival(host, event) => self.deliver(host, event),
                Step::Wake(host) => self.wake(host),
                Step::Probe(from, probe) => self.answer(from, probe),
                Step::Echo(from, to) => self.reply_to_echo(from, to),
                Step::Watch(host, address) => self.show(host, address),
            }
        }
        self.now = self.now.max(end);
    }

    /// Runs until `done`, looking every `step`, and returns how long that took if it was within `limit`.
    pub fn run_until(&mut self, step: u64, limit: u64, done: impl Fn(&Self) -> bool) -> Option<u64> {
        let start = self.now;
        while !done(self) {
            if self.now - start >= limit || self.checker.broken.is_some() {
                return None;
            }
            self.run_for(step);
        }
        Some(self.now - start)
    }

    /// The hosts whose kernels answer for `address`.
    pub fn holders(&self, address: IpAddr) -> impl Iterator<Item = usize> {
        let given = self.given.get(&address).into_iter().flatten().copied();
        given.filter(move |host| self.hosts[*host].answers_for(address, self.now))
    }

    fn reaches(&self, from: usize, to: usize) -> bool {
        let (sender, receiver) = (&self.hosts[from], &self.hosts[to]);
        let are_connected = sender.is_attached() && receiver.is_attached() && sender.side == receiver.side;
        from != to && are_connected && !sender.unheard && !receiver.deaf
    }

    fn latency(&mut self) -> u64 {
        self.random.span(50..1000)
    }

    pub fn send_frame(&mut self, from: usize, to: usize, event: Event) {
        if self.reaches(from, to) && !self.random.percent(self.frame_loss) {
            let latency = self.latency();
            self.schedule(latency, Step::Arrival(to, event));
        }
    }

    pub fn send_datagram(&mut self, from: usize, to: usize, event: Event) {
        self.traffic.datagrams += 1;
        let (sender, receiver) = (&self.hosts[from], &self.hosts[to]);
        if !self.reaches(from, to) || sender.blocks_udp || receiver.blocks_udp || receiver.blocks_inbound_udp {
            return;
        }
        // A link that loses datagrams also repeats some.
        for _ in 0..=u8::from(self.random.percent(self.datagram_loss / 4)) {
            if self.random.percent(self.datagram_loss) {
                self.has_lost_a_datagram = true;
            } else {
                let latency = self.latency() + self.random.within(0..self.datagram_delay + 1);
                self.schedule(latency, Step::Arrival(to, event.clone()));
            }
        }
    }

    pub fn send_probe(&mut self, from: usize, probe: Probe) {
        self.traffic.probes += 1;
        let latency = self.latency();
        self.schedule(latency, Step::Probe(from, probe));
    }

    fn answer(&mut self, from: usize, Probe { address, to }: Probe) {
        let answerers: Vec<_> = match (0..self.hosts.len()).find(|host| node(*host).address == address) {
            Some(owner) => vec![owner],
            None if self.all_answer => (0..self.hosts.len()).collect(),
            None => self.holders(address).collect(),
        };
        for host in answerers {
            let (mac, answer) = (node(host).mac, Event::Answer { mac: node(host).mac, address });
            if host == from && self.all_answer {
                self.deliver(from, answer);
            } else if to.is_none_or(|to| to == mac)
                && self.reaches(from, host)
                && self.hosts[host].can_send_from(address)
                && !self.random.percent(self.frame_loss)
            {
                self.send_frame(host, from, answer);
            }
        }
    }

    pub fn send_echo(&mut self, from: usize, to: Node) {
        self.traffic.echoes += 1;
        let latency = self.latency();
        self.schedule(latency, Step::Echo(from, to));
    }

    fn reply_to_echo(&mut self, from: usize, Node { address, mac }: Node) {
        let Some(host) = self.holders(address).find(|host| node(*host).mac == mac) else { return };
        let replies = !self.hosts[host].drops_echoes && self.hosts[host].can_send_from(address);
        if replies && self.reaches(from, host) && !self.random.percent(self.frame_loss) {
            self.send_frame(host, from, Event::EchoReply(address));
        }
    }

    pub fn announce(&mut self, from: usize, address: IpAddr) {
        self.traffic.announcements += if address.is_ipv4() { 2 } else { 1 };
        if !self.hosts[from].can_send_from(address) {
            return;
        }
        self.announce_to_client(from, address);
        // In a large cluster, time is saved by telling only the holders and the first few nodes, which lead it.
        let listeners = BTreeSet::from_iter(self.holders(address).chain((0..self.hosts.len()).take(8)));
        for to in listeners {
            self.send_frame(from, to, Event::Announcement { mac: node(from).mac, address });
        }
    }

    /// A node that asks its gateway also listens for any other host.
    pub fn ask_gateway(&mut self, from: usize) {
        let host = &self.hosts[from];
        if !host.is_attached() || host.deaf {
            return;
        }
        if host.side == 0 && !host.unheard && !self.random.percent(self.frame_loss) {
            let latency = self.latency();
            self.schedule(latency, Step::Arrival(from, Event::GatewayAnswered(GATEWAY)));
        }
        if !self.is_silent && self.random.percent(50) {
            let latency = self.latency();
            self.schedule(latency, Step::Arrival(from, Event::HostHeard));
        }
    }

    /// Creates, changes or deletes a Service.
    pub fn edit(&mut self, address: IpAddr, eligible: Option<Eligible>) {
        match eligible {
            Some(eligible) => self.services.insert(address, eligible),
            None => self.services.remove(&address),
        };
        for host in 0..self.hosts.len() {
            let lag = self.random.span(MS..20 * MS);
            self.schedule(lag, Step::Watch(host, address));
        }
    }
}
