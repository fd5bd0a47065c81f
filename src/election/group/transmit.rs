//! Rule 2: how a node reports itself, by datagram where UDP works and by marked frame where it does not.

use std::net::IpAddr;
use std::time::Duration;

use super::budget::Urgency;
use super::context::Context;
use super::peers::Peer;
use super::port::{PortShare, Slot};
use crate::base::{BootTime, Mac};
use crate::election::common::timer::Timer;
use crate::election::timing::{BEACON_EVERY, PRESENCE_EVERY, REPORT_EVERY};
use crate::election::{Action, Ask, Ballot, Datagram, Message, Node, Note, Rank, Report, Role, Stamp, Tag, VipIndex};

/// Two nodes that have just met have exchanged datagrams after this long, if UDP works.
const UDP_CONFIRMED_WITHIN: Duration = Duration::from_millis(200);
/// They have usually done so after this long, so a frame that is only for peers without UDP waits until then.
const UDP_TRIAL: Duration = Duration::from_millis(40);

/// While a node listens for a holder, it asks this often those peers that frames may not reach.
const REMOTE_PEERS_ASKED_EVERY: Duration = Duration::from_millis(150);

/// The path by which a message came, and by which its reply goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Via {
    Udp,
    Link,
}

/// The parts of a report that depend on the role, and when the last reports were sent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Transmitter {
    /// Offsets this run's stamps, so that stamps of an earlier run or boot are rejected.
    seed: u64,
    started: BootTime,
    pub role: Role,
    epoch: u8,
    /// When this node last became, or stopped being, the holder.
    pub tenure_changed: BootTime,
    /// Two holders must compare the same two numbers, so the count stands still while a rival is seen.
    pub serving_frozen_at: Option<BootTime>,
    pub successor: Option<Tag>,
    pub sees_holder_until: BootTime,
    /// The holder's last message waited in a socket and may be old, so until then this node does not vouch for it.
    pub doubts_holder_until: BootTime,
    /// A newcomer does not know yet that this node sees a holder.
    pub owes_beacon: bool,
    udp_trial_ends: BootTime,
    last_by_udp: Option<Report>,
    last_on_link: Option<(Report, BootTime)>,
    /// From then, a peer that UDP does not reach is sent a frame without waiting for the group's slot.
    early_on_link: Option<BootTime>,
    next_by_udp: BootTime,
    next_to_silent: BootTime,
}

impl Transmitter {
    pub fn new(now: BootTime, seed: u64) -> Self {
        Self {
            seed,
            started: now,
            role: Role::Standby,
            epoch: 0,
            tenure_changed: now,
            serving_frozen_at: None,
            successor: None,
            sees_holder_until: now,
            doubts_holder_until: now,
            owes_beacon: false,
            udp_trial_ends: now,
            last_by_udp: None,
            last_on_link: None,
            early_on_link: None,
            next_by_udp: now,
            // Peers that are present answer the first beacon. Looking for absent ones now would cost ARP frames that a
            // claim needs.
            next_to_silent: now + BEACON_EVERY / 2,
        }
    }

    pub fn set_role(&mut self, now: BootTime, role: Role) {
        if role == self.role {
            return;
        }
        if role == Role::Holder || self.role == Role::Holder {
            (self.tenure_changed, self.sees_holder_until) = (now, now);
            (self.serving_frozen_at, self.successor) = (None, None);
        }
        (self.role, self.epoch) = (role, self.epoch.wrapping_add(1));
    }

    pub fn sees_holder(&self, now: BootTime) -> bool {
        (self.doubts_holder_until..self.sees_holder_until).contains(&now)
    }

    pub fn met_peer(&mut self, now: BootTime) {
        if now >= self.udp_trial_ends {
            self.udp_trial_ends = now + UDP_TRIAL;
        }
    }

    pub fn stamp(&self, now: BootTime) -> Stamp {
        Stamp(now.as_nanos().wrapping_add(self.seed))
    }

    /// When this run sent `stamp`, if it did.
    pub fn sent(&self, now: BootTime, stamp: Stamp) -> Option<BootTime> {
        Some(BootTime::from_nanos(stamp.0.wrapping_sub(self.seed))).filter(|sent| (self.started..=now).contains(sent))
    }
}

/// Whether the difference must be sent at once. The counters can wait for the next report.
fn has_changed(old: &Report, new: &Report) -> bool {
    let summary =
        |it: &Report| (it.role, it.readiness, it.drained, it.able, it.wants, it.successor, it.deaf, it.unreachable);
    // A holder's shortfall matters only in its offer, and a frame for it would take the budget that the offer needs.
    let links =
        |it: &Report| (it.links.down, it.links.unheard, (it.role != Role::Holder).then_some(it.links.shortfall));
    summary(old) != summary(new) || links(old) != links(new)
}

impl Context {
    pub fn report(&self) -> Report {
        let (now, transmitter) = (self.now(), &self.transmitter);
        let holding = transmitter.role == Role::Holder;
        let serving = transmitter.serving_frozen_at.unwrap_or(now) - transmitter.tenure_changed;
        let settled_for = now - self.health.since.max(self.health.weight_rose).max(transmitter.tenure_changed);
        Report {
            instance: transmitter.seed as u16,
            epoch: transmitter.epoch,
            role: transmitter.role,
            readiness: self.health.readiness,
            priority: self.health.priority(&self.settings),
            drained: self.drained,
            able: self.is_able(),
            wants: self.settings.preempt_after.is_some_and(|delay| holding || settled_for >= delay),
            sees_holder: transmitter.sees_holder(now),
            has_quorum: holding && self.quorum.as_ref().is_some_and(|quorum| now < quorum.supported_until),
            deaf: self.is_deaf(),
            unreachable: self.unreachable,
            steady_for: self.health.steady_for(now),
            passed_ago: self.health.passed_ago(now),
            serving_for: if holding { u16::try_from(serving.as_secs()).unwrap_or(u16::MAX) } else { 0 },
            lease_term: self.lease.tenure().filter(|_| self.lease.is_mine()).map(|(_, term)| term as u32),
            successor: transmitter.successor,
            slowdown: self.port.slowdown(),
            links: self.links.report(transmitter.role),
        }
    }

    pub fn rank(&self) -> Option<Rank> {
        self.link.me().map(|me| self.report().rank(me.address))
    }

    /// Sends a frame. The caller must have checked the budget.
    pub fn frame(&mut self, to: Option<Mac>, ask: Ask, note: Option<Note>) {
        let is_on_every_link = matches!(ask, Ask::Nothing | Ask::Vip(VipIndex::LEAD));
        let is_broadcast_report = to.is_none() && is_on_every_link;
        if is_broadcast_report && self.links.is_active() {
            self.links.count_broadcast();
        }
        let (now, report) = (self.now(), self.report());
        self.budget.spend(now, if is_on_every_link { self.links.copies() } else { 1 });
        if is_broadcast_report {
            self.transmitter.last_on_link = Some((report, now));
            (self.transmitter.early_on_link, self.transmitter.owes_beacon) = (None, false);
        }
        self.act(Action::Frame { to, ask, message: Message { report, note } });
    }

    fn datagram(&self, to: IpAddr, message: Message, ballot: Option<Ballot>) -> Action {
        let echo = self.peers.get(to).and_then(|peer| peer.stamp).map(|(stamp, _)| stamp);
        let (heartbeat, stamp) = (self.intervals.heartbeat, self.transmitter.stamp(self.now()));
        let datagram = Datagram { message, heartbeat, stamp, echo, ballot };
        Action::Send { to, datagram }
    }

    pub fn send(&mut self, to: IpAddr, note: Option<Note>, ballot: Option<Ballot>) {
        self.act(self.datagram(to, Message { report: self.report(), note }, ballot));
    }

    /// The path that is known to reach a peer.
    pub fn way_to(&self, address: IpAddr) -> Via {
        // Datagrams may go by the link that is in trouble, so then the last one that could be confirmed must have been.
        let within = self.intervals.overdue() * if self.transmitter.role == Role::Holder { 1 } else { 2 };
        let is_prompt = |peer: &Peer| peer.confirmed.is_some_and(|sent| self.now() - sent < within);
        let works = |peer: &Peer| peer.udp_works(self.now()) && (is_prompt(peer) || !self.has_link_trouble(peer));
        if self.peers.get(address).is_some_and(works) { Via::Udp } else { Via::Link }
    }

    /// Sends a message to one node. Returns false if that needs a frame, and the budget has no room for it.
    pub fn send_to(&mut self, to: Node, via: Via, note: Option<Note>) -> bool {
        match via {
            Via::Udp => self.send(to.address, note, None),
            Via::Link if self.has_room(self.links.copies(), Urgency::Urgent) => {
                self.frame(Some(to.mac), Ask::Nothing, note)
            }
            Via::Link => return false,
        }
        true
    }

    /// Sends a datagram to every live peer. Silent `--peers` get one only now and then, as each makes the kernel send
    /// ARP requests.
    pub fn send_to_all(&mut self, ballot: Option<Ballot>) {
        let (now, report) = (self.now(), self.report());
        let message = Message { report, note: None };
        let silent_period = match self.links.layout.has_remote_peers {
            true if now < self.link.listened_by() => REMOTE_PEERS_ASKED_EVERY,
            true => PRESENCE_EVERY,
            false => BEACON_EVERY,
        };
        let to_silent = ballot.is_some() || self.timer.every(&mut self.transmitter.next_to_silent, silent_period);
        let mut actions = std::mem::take(&mut self.actions);
        let is_silent = |&address: &IpAddr| self.peers.get(address).is_none_or(|peer| !peer.is_live(now));
        let silent = self.settings.peers.iter().copied().filter(|it| to_silent && self.admits(*it) && is_silent(it));
        let addresses = self.peers.live(now).map(|peer| peer.node.address).chain(silent);
        actions.extend(addresses.map(|to| self.datagram(to, message, ballot)));
        self.actions = actions;
        self.transmitter.last_by_udp = Some(report);
        let interval = if report.role == Role::Holder { self.intervals.heartbeat } else { REPORT_EVERY };
        self.transmitter.next_by_udp = self.port.next_tick(now, interval);
        self.next_datagram_is_due();
    }

    /// With many groups in a process, waking for heartbeats that go to nobody would be most of its work.
    fn next_datagram_is_due(&mut self) -> bool {
        let is_alone = self.settings.peers.is_empty() && self.peers.live(self.now()).next().is_none();
        !(self.port.is_shared() && is_alone) && self.due(self.transmitter.next_by_udp)
    }

    /// Whether a heartbeat, a standby's report, or a changed report is due by UDP.
    pub fn udp_report_is_due(&mut self) -> bool {
        self.next_datagram_is_due()
            || (self.links.layout.has_remote_peers && self.due(self.transmitter.next_to_silent))
            || self.transmitter.last_by_udp.is_none_or(|last| has_changed(&last, &self.report()))
    }

    /// Sends the holder's presence probe or a standby's beacon, if one is due.
    pub fn report_on_link(&mut self) {
        let (now, report) = (self.now(), self.report());
        // Rule 14: the holder learns from a standby's beacons that each of its ports receives.
        let is_watched = |peer: &Peer| peer.report.role == Role::Holder && peer.report.links.round.is_some();
        let is_watched = self.links.needs_beacons() && self.peers.live(now).any(is_watched);
        let needed = is_watched || self.peers.live(now).any(|peer| !peer.udp_works(now));
        let (period, ask, urgency) = match report.role {
            Role::Holder if self.transmitter.serving_frozen_at.is_some() => {
                (PRESENCE_EVERY, Ask::Vip(VipIndex::LEAD), Urgency::Vital)
            }
            Role::Holder => (PRESENCE_EVERY, Ask::Vip(VipIndex::LEAD), Urgency::Urgent),
            _ if self.stopping.is_some() => (BEACON_EVERY, Ask::Nothing, Urgency::Urgent),
            _ if is_watched => (PRESENCE_EVERY, Ask::Nothing, Urgency::Routine),
            _ if needed => (REPORT_EVERY, Ask::Nothing, Urgency::Routine),
            _ => (BEACON_EVERY, Ask::Nothing, Urgency::Routine),
        };
        // A peer that reports no slowdown may run a release that ignores this node's.
        let needs_usual_rate = |peer: &Peer| !peer.udp_works(now) && peer.report.slowdown == 0;
        let has_rival = self.transmitter.serving_frozen_at.is_some();
        let port = if has_rival || self.peers.live(now).any(needs_usual_rate) { PortShare::ALONE } else { self.port };
        let early = self.transmitter.early_on_link.is_some_and(|from| self.timer.due(from));
        if early && !needed {
            self.transmitter.early_on_link = None;
        }
        self.transmitter.owes_beacon &= needed;
        let due = self.transmitter.last_on_link.is_none_or(|(last, sent)| {
            let next =
                if early && needed { sent + PRESENCE_EVERY } else { port.next_frame(Slot::Presence, sent, period) };
            let took_over = report.role == Role::Holder && last.role != Role::Holder;
            // One frame carries both a doubt and its verdict, which saves the budget for a move.
            let is_news = has_changed(&last, &report) && !self.links.awaits_verdict();
            let has_news = needed && (is_news || self.transmitter.owes_beacon);
            let has_tried_udp =
                |timer: &mut Timer| self.stopping.is_some() || timer.due(self.transmitter.udp_trial_ends);
            self.timer.due(next) || took_over || (has_news && has_tried_udp(&mut self.timer))
        });
        if due && self.has_room(self.links.copies(), urgency) {
            self.frame(None, ask, None);
            self.due(port.next_frame(Slot::Presence, now, period));
        }
    }

    /// A peer is new or misses this node, and the next slot may be far off. No frame is sent if UDP turns out to work.
    pub fn report_before_slot(&mut self) {
        self.transmitter.early_on_link.get_or_insert(self.timer.now + UDP_CONFIRMED_WITHIN);
    }

    pub fn report_by_udp_now(&mut self) {
        (self.transmitter.last_by_udp, self.transmitter.next_to_silent) = (None, self.now());
    }

    /// For a reply to a frame, of which a copy comes on each link.
    pub fn report_on_link_unless_just_done(&mut self) {
        let earlier = self.now() - self.intervals.tenths(1);
        self.transmitter.last_on_link.take_if(|(_, sent)| *sent < earlier);
    }

    pub fn report_on_link_now(&mut self) {
        self.transmitter.last_on_link = None;
    }
}
