//! The simulated cluster, and the loop that takes it through time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::time::Duration;

use crate::base::BootTime;
use crate::client::Client;
use crate::election::{
    Action, Event, LeaseTimes, LinkIndex, PortShare, Require, Settings, Thresholds, VipIndex, Warning, Write,
};
use crate::fault::Fault;
use crate::host::Host;
use crate::promises::Checker;
use crate::random::Random;
use crate::store::Store;
use crate::wire::{Packet, Wire};

/// True time, which no machine can read.
pub type Nanos = u64;
pub const MS: Nanos = 1_000_000;
pub const SECOND: Nanos = 1000 * MS;
pub const NEVER: Nanos = Nanos::MAX;
pub const MAX_HOSTS: usize = 14;

/// How the machines are set up.
#[derive(Clone, Debug)]
pub struct Setup {
    pub priorities: Vec<u8>,
    pub vips: u16,
    pub rate: Option<NonZeroU32>,
    pub heartbeat: Nanos,
    pub store: bool,
    pub require: Option<Require>,
    pub preempt: bool,
    pub thresholds: Thresholds,
    pub check_required: bool,
    pub witness: Option<usize>,
    pub gateway: bool,
    /// The switch answers broadcasts for the VIP from a cache, as an EVPN leaf does.
    pub caching_switch: bool,
    /// Each clock runs fast or slow by up to this many parts in a million.
    pub drift: u64,
    pub share: PortShare,
    /// This machine runs a release that has no slots, and ignores the slowdown that others report.
    pub earlier_release: Option<usize>,
    pub network: Network,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    OneLink,
    /// The second VIP has a link of its own. Datagrams go by the first.
    TwoLinks,
    /// The same, but both links are VLANs of one switch port.
    Trunk,
    /// Datagrams have a link of their own.
    HeartbeatLink,
    /// A router is between the machines, so no frame passes.
    Routed,
}

impl Setup {
    pub fn of(machines: usize) -> Self {
        Self {
            priorities: vec![100; machines],
            vips: 1,
            rate: None,
            heartbeat: 100 * MS,
            store: false,
            require: None,
            preempt: false,
            thresholds: Thresholds { rise: 1, fall: 2, is_patient: true, starts_failed: false },
            check_required: false,
            witness: None,
            gateway: false,
            caching_switch: false,
            drift: 0,
            share: PortShare::ALONE,
            earlier_release: None,
            network: Network::OneLink,
        }
    }

    /// The links with VIPs. Each one's first VIP has the link's index.
    pub fn links(&self) -> impl Iterator<Item = LinkIndex> + use<> {
        LinkIndex::all().take(if matches!(self.network, Network::TwoLinks | Network::Trunk) { 2 } else { 1 })
    }

    pub fn link_of(&self, vip: VipIndex) -> LinkIndex {
        self.links().find(|link| VipIndex(link.0.into()) == vip).unwrap_or(LinkIndex::LEAD)
    }

    pub fn address(host: usize) -> IpAddr {
        Ipv4Addr::new(192, 0, 2, host as u8 + 10).into()
    }

    pub fn host_at(address: IpAddr) -> usize {
        let IpAddr::V4(address) = address else { unreachable!("the simulated link is IPv4") };
        usize::from(address.octets()[3] - 10)
    }

    pub fn settings(&self, host: usize) -> Settings {
        let seconds = Duration::from_secs;
        let is_listed = matches!(self.network, Network::HeartbeatLink | Network::Routed);
        let members = if is_listed || self.require == Some(Require::Quorum) { self.priorities.len() } else { 0 };
        Settings {
            vips: (0..self.vips).map(|index| Ipv4Addr::from_bits(0xc000_0264 + u32::from(index)).into()).collect(),
            heartbeat: Duration::from_nanos(self.heartbeat),
            priority: self.priorities[host],
            preempt_after: self.preempt.then_some(seconds(2)),
            checked: self.witness != Some(host),
            check_required: self.check_required,
            witness: self.witness == Some(host),
            lease: self.store.then_some(LeaseTimes {
                duration: seconds(15),
                renew_deadline: seconds(9),
                renew_every: seconds(2),
            }),
            peers: (0..members).map(Self::address).collect(),
            require: self.require,
            rate: self.rate,
        }
    }
}

/// Something that is on its way.
#[derive(Clone)]
pub enum Pending {
    Packet {
        from: usize,
        to: usize,
        packet: Packet,
    },
    /// An event for the daemon whose run this is.
    Event {
        host: usize,
        run: u64,
        event: Event,
    },
    /// A write reaches the store. `run` is the daemon that still waits for the answer, if one does.
    Write {
        host: usize,
        run: Option<u64>,
        write: Write,
    },
    /// The watch delivers the record to a machine.
    Watch {
        host: usize,
    },
    /// A timed stall ends.
    Unstall {
        host: usize,
    },
}

/// What one group did while it was recorded.
#[derive(Clone, Default)]
pub struct Activity {
    pub frames: Vec<SentFrame>,
    pub announced: Vec<VipIndex>,
    /// The deadlines for which a daemon had to wake.
    pub wakeups: Vec<BootTime>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SentFrame {
    pub host: usize,
    pub at: Nanos,
}

#[derive(Clone)]
pub struct World {
    pub now: Nanos,
    pub setup: Setup,
    /// The holder's datagrams say that it has other VIPs than the standbys.
    pub lists_differ: bool,
    pub random: Random,
    pub hosts: Vec<Host>,
    pub wire: Wire,
    pub client: Client,
    pub store: Store,
    pub checker: Checker,
    pub spare_actions: Vec<Action>,
    /// The warnings that machines have yet to pass to their other groups.
    pub warnings: Vec<(usize, Warning)>,
    pub activity: Option<Activity>,
    /// Arrival times, the order of sending, and places in `pending`.
    queue: BinaryHeap<Reverse<(Nanos, u32, u32)>>,
    pending: Vec<Option<Pending>>,
    free: Vec<u32>,
    sent: u32,
    /// Kept only when a run is repeated to explain it.
    pub timeline: Option<Vec<String>>,
    pub logs_packets: bool,
}

impl World {
    pub fn new(setup: Setup, seed: u64) -> Self {
        let mut random = Random::new(seed);
        let hosts = (0..setup.priorities.len()).map(|index| Host::new(index, setup.drift, &mut random)).collect();
        Self {
            now: 0,
            setup,
            random,
            hosts,
            wire: Wire::default(),
            client: Client::default(),
            store: Store::default(),
            checker: Checker::default(),
            spare_actions: Vec::new(),
            warnings: Vec::new(),
            activity: None,
            lists_differ: false,
            queue: BinaryHeap::new(),
            pending: Vec::new(),
            free: Vec::new(),
            sent: 0,
            timeline: None,
            logs_packets: false,
        }
    }

    pub fn after(&mut self, delay: Nanos, pending: Pending) {
        let place = self.free.pop().unwrap_or_else(|| {
            self.pending.push(None);
            self.pending.len() as u32 - 1
        });
        self.pending[place as usize] = Some(pending);
        self.sent += 1;
        self.queue.push(Reverse((self.now + delay, self.sent, place)));
    }

    fn next_arrival(&self) -> Nanos {
        self.queue.peek().map_or(NEVER, |Reverse((at, ..))| *at)
    }

    /// When something next happens.
    pub fn next_due(&self) -> Nanos {
        self.hosts.iter().map(Host::next_wake).fold(self.next_arrival(), Nanos::min)
    }

    /// Runs until `end`, or until a promise is broken or a warning must be passed on.
    pub fn run_until(&mut self, end: Nanos) {
        while self.checker.broken.is_none() && self.warnings.is_empty() {
            let arrival = self.next_arrival();
            let (wake, host) = self.hosts.iter().map(Host::next_wake).zip(0..).min().unwrap_or((NEVER, 0));
            self.now = self.now.max(arrival.min(wake).min(end));
            self.check_overlap();
            if arrival.min(wake) > end {
                return;
            }
            if arrival <= wake {
                self.arrive();
            } else {
                self.wake(host);
            }
        }
    }

    fn arrive(&mut self) {
        let Some(Reverse((.., place))) = self.queue.pop() else { return };
        self.free.push(place);
        match self.pending[place as usize].take().expect("a queued place is filled") {
            Pending::Packet { from, to, packet } => self.receive(from, to, packet),
            Pending::Event { host, run, event } if self.hosts[host].run() == Some(run) => self.deliver(host, event),
            Pending::Event { .. } => {}
            Pending::Write { host, run, write } => self.write_arrives(host, run, write),
            Pending::Unstall { host } => self.inject(Fault::Unstall(host)),
            Pending::Watch { host } => self.watch_fires(host),
        }
    }

    /// The machines that have the VIP on their link.
    pub fn holders(&self) -> impl Iterator<Item = usize> {
        self.hosts.iter().enumerate().filter(|(_, host)| host.vip.is_some()).map(|(index, _)| index)
    }

    pub fn log(&mut self, host: Option<usize>, line: impl FnOnce() -> String) {
        if let Some(timeline) = &mut self.timeline {
            let who = host.map_or("--".to_owned(), |host| format!("n{host}"));
            timeline.push(format!("{:10.4} s  {who:3} {}", self.now as f64 / SECOND as f64, line()));
        }
    }
}
