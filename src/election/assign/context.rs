//! The state that all components of [`Election`](super::Election) share, and their way to emit actions.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use super::reception::Reception;
use super::volunteers::Volunteers;
use super::{Action, Beacon, Change, Datagram, Eligible, NodeName, Settings, SyncState};
use crate::base::BootTime;
use crate::election::Stamp;
use crate::election::common::link::Link;
use crate::election::common::pacer::Pacer;
use crate::election::common::timer::Timer;
use crate::election::timing::Intervals;

/// The probes in quick succession that a silent member may leave unanswered. With fewer, the first moments of loss on a
/// link could move a healthy member's addresses.
const QUICK_PROBES: u8 = 6;

pub struct Context {
    pub settings: Settings,
    pub intervals: Intervals,
    pub timer: Timer,
    pub link: Link,
    pub reception: Reception,
    /// Each list of names is sorted, as a pool may select hundreds of nodes.
    pub wanted: BTreeMap<IpAddr, Eligible>,
    pub preferred: BTreeMap<IpAddr, Vec<NodeName>>,
    pub sync_state: SyncState,
    pub volunteers: Volunteers,
    pub actions: Vec<Action>,
    /// Datagrams between this node's member and its own leader.
    pub loopback: Vec<Datagram>,
    pacer: Pacer,
}

impl Context {
    pub fn new(settings: Settings, now: BootTime) -> Self {
        let intervals = Intervals { heartbeat: settings.heartbeat };
        let mut pacer = Pacer::default();
        pacer.set_gap(settings.rate.map(|rate| Duration::from_secs(1) / rate.get()));
        Self {
            intervals,
            settings,
            timer: Timer::new(now, Duration::ZERO),
            link: Link::new(now),
            reception: Reception::new(intervals),
            wanted: BTreeMap::new(),
            preferred: BTreeMap::new(),
            sync_state: SyncState::Missing,
            volunteers: Volunteers::default(),
            actions: Vec::new(),
            loopback: Vec::new(),
            pacer,
        }
    }

    pub fn now(&self) -> BootTime {
        self.timer.now
    }

    pub fn stamp(&self) -> Stamp {
        Stamp(self.now().as_nanos())
    }

    /// Whether `time` was less than `span` ago.
    pub fn within(&self, span: Duration, time: Option<BootTime>) -> bool {
        time.is_some_and(|time| self.now() - time < span)
    }

    /// Another host was heard on the link where the nodes meet.
    pub fn heard_host(&mut self) {
        self.link.record_traffic(self.timer.now);
        self.reception.heard_host(self.timer.now);
    }

    pub fn is_me(&self, address: IpAddr) -> bool {
        self.link.me().is_some_and(|me| me.address == address)
    }

    pub fn want(&mut self, address: IpAddr, mut eligible: Eligible) {
        if let Eligible::Only(names) = &mut eligible {
            names.sort_unstable();
        }
        self.volunteers.learn_names(&eligible);
        self.wanted.insert(address, eligible);
    }

    /// Only a current list shows that no Service has an address.
    pub fn is_unwanted(&self, address: IpAddr) -> bool {
        self.sync_state == SyncState::Current && !self.wanted.contains_key(&address)
    }

    /// Whether the node called `name` may have `address`, as far as this node knows.
    pub fn allows(&self, address: IpAddr, name: &str) -> bool {
        match self.wanted.get(&address) {
            None | Some(Eligible::AnyNode) => true,
            Some(Eligible::Only(names)) => names.binary_search_by(|eligible| (**eligible).cmp(name)).is_ok(),
        }
    }

    pub fn prefers(&self, address: IpAddr, name: &str) -> bool {
        self.preferred.get(&address).is_some_and(|names| names.iter().any(|preferred| **preferred == *name))
    }

    /// Whether a current list says that the node called `name` must give up `address`.
    pub fn forbids(&self, address: IpAddr, name: &str) -> bool {
        self.is_unwanted(address) || (self.sync_state == SyncState::Current && !self.allows(address, name))
    }

    pub fn send(&mut self, to: IpAddr, datagram: Datagram) {
        if self.is_me(to) {
            self.loopback.push(datagram);
        } else {
            self.actions.push(Action::Send { to, datagram });
        }
    }

    pub fn beacon(&mut self, beacon: Beacon) {
        self.actions.push(Action::Beacon(beacon));
    }

    pub fn tell(&mut self, change: Change) {
        self.actions.push(Action::Tell(change));
    }

    /// A switch that limits the rate of ARP gets half as many in the same time.
    pub fn quick_probes(&self) -> u8 {
        if self.settings.rate.is_some() { QUICK_PROBES / 2 } else { QUICK_PROBES }
    }

    pub fn quick_probe_gap(&self) -> Duration {
        self.intervals.probe_wait() * 3 / self.quick_probes().into()
    }

    pub fn set_rate(&mut self, rate: NonZeroU32) {
        self.settings.rate = Some(rate);
        self.pacer.set_gap(Some(Duration::from_secs(1) / rate.get()));
    }

    /// Takes `frames` from the rate setting's allowance, or else sets the timer for when it can.
    pub fn take_frames(&mut self, frames: usize) -> bool {
        self.pacer.admit(&mut self.timer, frames)
    }

    /// Takes `frames`, which are sent without waiting, from that allowance.
    pub fn charge_frames(&mut self, frames: usize) {
        self.pacer.charge(self.timer.now, frames);
    }
}
