//! The state that a node keeps in both roles.

use std::net::IpAddr;
use std::time::Duration;

use super::budget::{Budget, Urgency};
use super::link_watch::LinkWatch;
use super::peers::{Answerer, Peers};
use super::port::{PortShare, Slot};
use super::quorum::Quorum;
use super::reception::Reception;
use super::transmit::Transmitter;
use super::unverified::Unverified;
use super::warning::Warnings;
use crate::base::{BootTime, Mac};
use crate::election::common::health::Health;
use crate::election::common::lease::{Lease, LeaseState};
use crate::election::common::link::Link;
use crate::election::common::timer::Timer;
use crate::election::timing::{Intervals, REPORT_EVERY};
use crate::election::{Action, Change, Conflict, Require, Role, Settings, Stop, VipIndex};

/// A burst must not overflow the queue of a link of 100 Mbit/s.
const SHORTEST_PER_FRAME: Duration = Duration::from_micros(10);
const CONFLICTS: usize = 8;
const CONFLICT_LASTS: Duration = Duration::from_secs(10);
/// The holder probes for the other VIPs in turn, so each is asked for less often in a larger group.
const CONFLICT_LASTS_PER_VIP: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    pub settings: Settings,
    pub intervals: Intervals,
    pub timer: Timer,
    /// The caller's list, borrowed for the length of one event.
    pub actions: Vec<Action>,
    pub link: Link,
    pub links: LinkWatch,
    pub reception: Reception,
    pub unverified: Unverified,
    pub health: Health,
    pub peers: Peers,
    pub lease: Lease,
    pub quorum: Option<Quorum>,
    pub budget: Budget,
    pub port: PortShare,
    pub warnings: Warnings,
    pub transmitter: Transmitter,
    pub drained: bool,
    /// See [`Report::unreachable`](crate::election::Report::unreachable).
    pub unreachable: bool,
    pub stopping: Option<(Stop, BootTime)>,
    /// The kernel refused the address, so this node leaves the VIP to others until then.
    pub abstains_until: BootTime,
    /// When the latest stall ended.
    pub stalled: Option<BootTime>,
    conflicts: [Option<(Conflict, BootTime)>; CONFLICTS],
}

impl Context {
    pub fn new(settings: Settings, seed: u64, now: BootTime) -> Self {
        let intervals = Intervals { heartbeat: settings.heartbeat };

        let mut cx = Self {
            intervals,
            timer: Timer::new(now, REPORT_EVERY),
            actions: Vec::new(),
            link: Link::new(now),
            links: LinkWatch::default(),
            reception: Reception::new(now),
            unverified: Unverified::new(settings.vips.len()),
            health: Health::new(now, &settings),
            peers: Peers::new(),
            lease: Lease::new(now, settings.lease, settings.require == Some(Require::Lease)),
            quorum: (settings.require == Some(Require::Quorum)).then(|| Quorum::new(now, intervals, &settings.peers)),
            budget: Budget::default(),
            port: PortShare::ALONE,
            warnings: Warnings::default(),
            transmitter: Transmitter::new(now, seed),
            drained: false,
            unreachable: false,
            stopping: None,
            abstains_until: now,
            stalled: None,
            conflicts: [None; CONFLICTS],
            settings,
        };
        cx.share_port(PortShare::ALONE);
        cx
    }

    /// The groups on a port get equal parts of `--announce-rate`.
    pub fn share_port(&mut self, port: PortShare) {
        self.port = PortShare { has_trunk: self.links.layout.has_trunk, ..port };
        let by_rate = self.settings.rate.map(|rate| Duration::from_secs(port.groups.into()) / rate.get());
        self.budget.bursts.set_gap(by_rate.or(self.settings.is_large().then_some(SHORTEST_PER_FRAME)));
    }

    pub fn now(&self) -> BootTime {
        self.timer.now
    }

    pub fn due(&mut self, time: BootTime) -> bool {
        self.timer.due(time)
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn log(&mut self, change: Change) {
        self.act(Action::Log(change));
    }

    /// Whether the budget has room for `frames` now. If not, the timer fires when it has.
    pub fn has_room(&mut self, frames: usize, urgency: Urgency) -> bool {
        self.timer.due(self.budget.room_at(frames, urgency))
    }

    /// Whether `frames` may go now as part of a burst, which is outside the budget. If not, the timer fires when they may.
    pub fn admit_to_burst(&mut self, frames: usize) -> bool {
        self.budget.bursts.admit(&mut self.timer, frames)
    }

    /// Charges the budget for the kernel's reply to a probe. Probes that queued up during a stall were answered long
    /// before they are read, so only a few of those are charged.
    pub fn count_reply(&mut self, has_address: bool) {
        let now = self.now();
        let is_old = self.stalled.is_some_and(|ended| now - ended <= self.intervals.tenths(1));
        let counts = if is_old { self.budget.room_at(1, Urgency::Routine) <= now } else { has_address };
        if counts {
            self.budget.spend(now, 1);
        }
    }

    pub fn requires_lease(&self) -> bool {
        self.settings.require == Some(Require::Lease)
    }

    pub fn was_just_stalled(&self) -> bool {
        self.stalled.is_some_and(|ended| self.now() - ended <= self.intervals.heartbeat)
    }

    /// With `--peers`, nobody else takes part.
    pub fn admits(&self, address: IpAddr) -> bool {
        let listed = self.settings.peers.is_empty() || self.settings.peers.contains(&address);
        listed && self.link.me().is_none_or(|me| me.address != address)
    }

    pub fn is_fit(&self) -> bool {
        self.health.is_ready() && !self.drained && !self.settings.witness
    }

    pub fn is_able(&self) -> bool {
        let now = self.now();
        self.link.me().is_some()
            && now >= self.link.forwards_from().max(self.abstains_until)
            && self.stopping.is_none()
            && (self.transmitter.role == Role::Holder || self.health.bars_taking(&self.settings).is_none())
            && (!self.requires_lease() || self.lease.answers(now))
            && self.reaches_majority()
    }

    /// True unless `--require quorum` is set and datagrams pass to and from too few peers.
    pub fn reaches_majority(&self) -> bool {
        let reached = || self.peers.iter().filter(|peer| peer.udp_works(self.now())).count();
        self.quorum.as_ref().is_none_or(|quorum| reached() >= quorum.needed())
    }

    pub fn lease_state(&mut self) -> LeaseState {
        self.lease.state(&mut self.timer)
    }

    pub fn hold_lease(&mut self) {
        let write = self.lease.hold(&mut self.timer);
        self.actions.extend(write.map(Action::Write));
    }

    pub fn identify(&self, mac: Mac) -> Answerer {
        self.peers.identify(self.now(), mac, self.link.gateway)
    }

    /// Records a conflict, and reports it unless it is already known.
    pub fn conflict(&mut self, mac: Mac, vip: VipIndex, standby: Option<IpAddr>) {
        let (now, conflict) = (self.now(), Conflict { mac, vip, standby });
        let lasts = self.conflict_lasts();
        for slot in &mut self.conflicts {
            slot.take_if(|(_, seen)| now - *seen > lasts);
        }
        if let Some(known) = self.conflicts.iter_mut().flatten().find(|(it, _)| (it.mac, it.vip) == (mac, vip)) {
            *known = (conflict, now);
        } else if let Some(free) = self.conflicts.iter_mut().find(|slot| slot.is_none()) {
            *free = Some((conflict, now));
            self.log(Change::Conflict(conflict));
        }
    }

    fn conflict_lasts(&self) -> Duration {
        let per_vip = CONFLICT_LASTS_PER_VIP + self.port.period(Slot::Probe) * 2;
        CONFLICT_LASTS + self.port.period(Slot::Presence) * 2 + per_vip * (self.settings.vips.len() as u32 - 1)
    }

    pub fn current_conflicts(&self, now: BootTime) -> Vec<Conflict> {
        let current = self.conflicts.iter().flatten().filter(|(_, seen)| now - *seen <= self.conflict_lasts());
        current.map(|(conflict, _)| *conflict).collect()
    }
}
