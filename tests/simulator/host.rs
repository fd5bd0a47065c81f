//! A machine: its clock, its kernel's address lifetimes, and the daemon that drives the real election.

use std::collections::VecDeque;

use crate::base::{BootTime, Mac};
use crate::election::guards::GroupGuard;
use crate::election::{
    Action, Change, Datagram, Election, Event, Forms, Layout, LinkIndex, LinkState, Node, Outcome, Role, Start, Stop,
    Tally, View,
};
use crate::fault::{ActionKind, Fault};
use crate::kube_vip::KubeVip;
use crate::random::Random;
use crate::store::Access;
use crate::wire::Port;
use crate::world::{MS, NEVER, Nanos, Network, Pending, SECOND, Setup, World};

/// More turns than this at one instant is a busy loop.
const SPINS: u32 = 50;
/// A full socket drops what comes next.
const SOCKET_HOLDS: usize = 200;
/// A failed release is tried again on the first turn after this long.
const RETRY_EVERY: Nanos = 250 * MS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Vipd,
    KubeVip,
}

#[derive(Clone, Copy, Debug)]
pub struct Vip {
    pub ends: Nanos,
    /// vipd added it, and has not left it behind on purpose.
    pub is_vipds: bool,
    /// The kernel has refused to remove it.
    pub is_stuck: bool,
}

#[derive(Clone)]
pub struct Daemon {
    election: Election,
    guard: GroupGuard,
    /// The actions that it had decided on, and not carried out, when it was stalled.
    postponed: Vec<Action>,
    next_retry: Nanos,
    run: u64,
    inbox: VecDeque<Event>,
    wake: Nanos,
    /// Its deadline was in the future when it last handled an event.
    is_asleep: bool,
    spins: u32,
    next_check: Nanos,
    tally: Tally,
    /// Since when the tally has said that the service is down.
    pub down_since: Option<Nanos>,
    pub next_store_check: Nanos,
    pub holds: bool,
    pub stopping: Option<Stop>,
    /// The outcome with which the check last began to pass or to fail, and when.
    pub checked: (Outcome, Nanos),
}

#[derive(Clone)]
pub struct Host {
    pub node: Node,
    pub powered: bool,
    pub paused_at: Option<Nanos>,
    pub stalled: bool,
    pub stall_mid_move: Option<Nanos>,
    pub stall_before: Option<(ActionKind, Nanos)>,
    pub refuses_vip: bool,
    pub fails_release: bool,
    pub carrier: bool,
    pub has_address: bool,
    pub ports: [Port; 2],
    pub proxy_arp: bool,
    /// Its port drops whatever it sends from the VIP.
    pub vip_filtered: bool,
    pub service: Outcome,
    pub weight: i16,
    pub store_access: Access,
    pub vip: Option<Vip>,
    pub daemon: Option<Box<Daemon>>,
    pub kube_vip: Option<KubeVip>,
    /// When a daemon here last began to run, or to run again.
    pub running_since: Nanos,
    /// When the machine last began to send and receive.
    pub attached_since: Nanos,
    pub clock: Clock,
}

#[derive(Clone, Copy)]
pub struct Clock {
    rate: f64,
    /// The reading at true time zero.
    origin: f64,
}

impl Host {
    pub fn new(index: usize, drift: u64, random: &mut Random) -> Self {
        Self {
            node: Node { address: Setup::address(index), mac: Mac([2, 0, 0, 0, 0, index as u8]) },
            powered: false,
            paused_at: None,
            stalled: false,
            stall_mid_move: None,
            stall_before: None,
            refuses_vip: false,
            fails_release: false,
            carrier: true,
            has_address: true,
            ports: [Port::Works; 2],
            proxy_arp: false,
            vip_filtered: false,
            service: Outcome::Passed,
            weight: 0,
            store_access: Access::Prompt,
            vip: None,
            daemon: None,
            kube_vip: None,
            running_since: 0,
            attached_since: 0,
            clock: Clock { rate: 1.0 + (random.within(0..2 * drift + 1) as f64 - drift as f64) / 1e6, origin: 0.0 },
        }
    }

    fn clock(&self, now: Nanos) -> BootTime {
        BootTime::from_nanos((self.clock.origin + now as f64 * self.clock.rate) as u64)
    }

    pub fn run(&self) -> Option<u64> {
        self.daemon.as_ref().map(|daemon| daemon.run)
    }

    pub fn is_attached(&self) -> bool {
        self.powered && self.paused_at.is_none() && self.carrier && self.has_address
    }

    pub fn is_running(&self) -> bool {
        self.daemon.is_some() && !self.stalled && self.paused_at.is_none()
    }

    pub fn has_postponed_actions(&self) -> bool {
        self.daemon.as_ref().is_some_and(|daemon| !daemon.postponed.is_empty())
    }

    pub fn view(&self, now: Nanos) -> Option<View> {
        self.daemon.as_ref().map(|daemon| daemon.election.view(self.clock(now)))
    }

    pub fn next_wake(&self) -> Nanos {
        let program = match (&self.daemon, &self.kube_vip) {
            _ if self.paused_at.is_some() => return NEVER,
            _ if self.stalled => NEVER,
            (Some(daemon), _) => daemon.wake.min(daemon.next_check).min(daemon.next_store_check),
            (_, Some(kube_vip)) => kube_vip.next_wake(),
            (None, None) => NEVER,
        };
        self.vip.map_or(program, |vip| program.min(vip.ends))
    }
}

/// After a stall the daemon empties its sockets one by one, in this order, and not in the order of arrival.
fn source(event: &Event) -> u8 {
    match event {
        Event::Link(_) | Event::Layout(_) | Event::LinkReturned | Event::AddressGone => 0,
        Event::Marked { .. } | Event::Answer { .. } | Event::Announcement { .. } | Event::VipEchoed(_) => 1,
        Event::Datagram { .. } => 2,
        Event::EchoRequest { .. } | Event::EchoReply { .. } => 3,
        _ => 4,
    }
}

fn is_claim_or_move_step(action: &Action) -> bool {
    let (Action::Frame { message, .. } | Action::Send { datagram: Datagram { message, .. }, .. }) = action else {
        return false;
    };
    message.note.is_some() || message.report.role == Role::Claimant
}

impl World {
    pub fn power_on(&mut self, index: usize) {
        let (now, host) = (self.now, &mut self.hosts[index]);
        if !host.powered {
            (host.powered, host.attached_since) = (true, now);
            host.clock.origin = self.random.within(SECOND..30 * SECOND) as f64 - now as f64 * host.clock.rate;
        }
    }

    pub fn power_off(&mut self, index: usize) {
        self.kill(index);
        self.set_vip(index, None);
        (self.hosts[index].powered, self.hosts[index].paused_at) = (false, None);
    }

    pub fn start(&mut self, index: usize, program: Program) {
        let host = &self.hosts[index];
        if !host.powered || host.paused_at.is_some() || host.daemon.is_some() || host.kube_vip.is_some() {
            return;
        }
        match program {
            Program::Vipd => {
                self.checker.forget_frames(index);
                self.start_vipd(index, if host.vip.is_some() { Start::Leftover } else { Start::Clean });
            }
            Program::KubeVip => self.start_kube_vip(index),
        }
    }

    fn start_vipd(&mut self, index: usize, start: Start) {
        let (now, run, host) = (self.now, self.random.next(), &mut self.hosts[index]);
        host.running_since = now;
        host.daemon = Some(Box::new(Daemon {
            election: Election::new(self.setup.settings(index), start, run, host.clock(now)),
            run,
            guard: GroupGuard::new(self.setup.settings(index).heartbeat),
            postponed: Vec::new(),
            next_retry: now,
            inbox: VecDeque::new(),
            wake: now,
            is_asleep: false,
            spins: 0,
            next_check: if self.setup.witness == Some(index) { NEVER } else { now + self.random.span(MS..100 * MS) },
            tally: Tally::new(self.setup.thresholds),
            down_since: None,
            next_store_check: if self.setup.store { now + self.random.span(5 * MS..200 * MS) } else { NEVER },
            holds: false,
            stopping: None,
            checked: (Outcome::Down, now),
        }));
        self.deliver_layout(index);
        self.change_link(index, |_| {});
        if self.setup.share.groups > 1 && self.setup.earlier_release != Some(index) {
            self.deliver(index, Event::PortShared(self.setup.share));
        }
    }

    pub fn terminate(&mut self, index: usize, stop: Stop) {
        if let Some(daemon) = &mut self.hosts[index].daemon {
            daemon.stopping.get_or_insert(stop);
        }
        self.deliver(index, Event::Stop(stop));
        self.terminate_kube_vip(index);
    }

    pub fn kill(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        (host.daemon, host.kube_vip, host.stalled) = (None, None, false);
    }

    pub fn set_stalled(&mut self, index: usize, stalled: bool) {
        let host = &mut self.hosts[index];
        if host.stalled && !stalled {
            host.running_since = self.now;
        }
        host.stalled = stalled && host.daemon.is_some();
        self.drain_inbox(index);
    }

    pub fn pause(&mut self, index: usize) {
        // No guard can notice a pause in which the clock stands still, so none falls between a decision and its
        // actions.
        if self.hosts[index].has_postponed_actions() {
            self.set_stalled(index, false);
        }
        if self.hosts[index].powered {
            self.hosts[index].paused_at.get_or_insert(self.now);
        }
    }

    pub fn resume(&mut self, index: usize, clock_stood_still: bool) {
        let (now, host) = (self.now, &mut self.hosts[index]);
        let Some(paused) = host.paused_at.take().map(|since| now - since) else { return };
        (host.running_since, host.attached_since) = (now, now);
        self.checker.resumed[index] = Some(now);
        // Address lifetimes count ticks, which a paused machine never gets.
        host.vip.iter_mut().for_each(|vip| vip.ends = vip.ends.saturating_add(paused));
        if clock_stood_still {
            host.clock.origin -= paused as f64 * host.clock.rate;
            host.daemon.iter_mut().for_each(|daemon| daemon.wake += paused);
            self.checker.warned[index].iter_mut().for_each(|warned| *warned += paused);
        }
        self.drain_inbox(index);
    }

    pub fn change_link(&mut self, index: usize, change: impl FnOnce(&mut Host)) {
        let host = &mut self.hosts[index];
        let was_attached = host.is_attached();
        change(host);
        if !was_attached {
            host.attached_since = self.now;
        }
        let link = match (host.carrier, host.has_address) {
            (false, _) => LinkState::NoCarrier,
            (true, false) => LinkState::NoAddress,
            (true, true) => LinkState::Up { me: host.node, gateway: self.setup.gateway },
        };
        self.deliver(index, Event::Link(link));
    }

    pub fn change_port(&mut self, index: usize, link: LinkIndex, port: Port) {
        let before = std::mem::replace(&mut self.hosts[index].ports[link.position()], port);
        self.deliver_layout(index);
        if before == Port::NoCarrier {
            self.deliver(index, Event::LinkReturned);
        }
    }

    fn deliver_layout(&mut self, index: usize) {
        let network = self.setup.network;
        if network == Network::OneLink || self.setup.earlier_release == Some(index) {
            return;
        }
        let mut layout = Layout {
            has_remote_peers: matches!(network, Network::HeartbeatLink | Network::Routed),
            has_routed_peers: network == Network::Routed,
            has_trunk: network == Network::Trunk,
            ..Layout::default()
        };
        for link in self.setup.links().filter(|_| network != Network::Routed) {
            if self.hosts[index].ports[link.position()] == Port::NoCarrier {
                layout.down.insert(link);
                layout.shortfall.vips += 1;
            } else {
                layout.watched[link.position()] = 1;
            }
        }
        self.deliver(index, Event::Layout(layout));
    }

    pub fn lose_vip(&mut self, index: usize) {
        if self.hosts[index].vip.is_some() && self.hosts[index].paused_at.is_none() {
            self.set_vip(index, None);
            self.deliver(index, Event::AddressGone);
        }
    }

    pub fn set_vip(&mut self, index: usize, vip: Option<Vip>) {
        let had = std::mem::replace(&mut self.hosts[index].vip, vip).is_some();
        if had != vip.is_some() {
            self.log(Some(index), || if had { "the VIP leaves its link" } else { "the VIP is on its link" }.to_owned());
            self.vip_changed(index);
        }
    }

    pub fn wake(&mut self, index: usize) {
        let (now, host) = (self.now, &mut self.hosts[index]);
        if host.vip.is_some_and(|vip| vip.ends <= now) {
            return self.lose_vip(index);
        }
        let Some(daemon) = &mut host.daemon else { return self.wake_kube_vip(index) };
        if daemon.next_check <= now {
            daemon.next_check = now + SECOND;
            let outcome = daemon.tally.count(host.service);
            if (daemon.checked.0 == Outcome::Passed) != (outcome == Outcome::Passed) {
                daemon.checked = (outcome, now);
            }
            daemon.down_since = (outcome == Outcome::Down).then(|| daemon.down_since.unwrap_or(now));
            let weight = host.weight;
            if weight != 0 {
                self.deliver(index, Event::Weight(weight));
            }
            self.check_eligibility(index);
            self.deliver(index, Event::Check(outcome));
        } else if daemon.next_store_check <= now {
            self.check_store(index);
        } else {
            if let Some(activity) = self.activity.as_mut().filter(|_| daemon.is_asleep) {
                activity.wakeups.push(daemon.election.deadline());
            }
            self.handle(index, Event::Timeout);
            self.retry_release(index);
        }
    }

    fn retry_release(&mut self, index: usize) {
        let (now, host) = (self.now, &mut self.hosts[index]);
        if let Some(daemon) = host.daemon.as_mut().filter(|daemon| !host.stalled && daemon.next_retry <= now) {
            daemon.next_retry = now + RETRY_EVERY;
            if daemon.guard.is_unreleased() {
                self.carry_out(index, Action::Release);
            }
        }
    }

    pub fn deliver(&mut self, index: usize, event: Event) {
        if self.hosts[index].is_running() {
            return self.handle(index, event);
        }
        let Some(daemon) = &mut self.hosts[index].daemon else { return };
        let ahead = daemon.inbox.partition_point(|waiting| source(waiting) <= source(&event));
        let is_packet = matches!(event, Event::Marked { .. } | Event::Datagram { .. } | Event::EchoRequest { .. });
        if !is_packet || daemon.inbox.len() < SOCKET_HOLDS {
            daemon.inbox.insert(ahead, event);
        }
    }

    fn drain_inbox(&mut self, index: usize) {
        if self.hosts[index].is_running()
            && let Some(postponed) = self.hosts[index].daemon.as_mut().map(|it| std::mem::take(&mut it.postponed))
        {
            self.carry_out_guarded(index, &postponed);
            // The frame budget counts a frame when it is decided on, so a late one can share a second with too many.
            if !postponed.is_empty() {
                self.checker.forget_frames(index);
            }
        }
        while self.hosts[index].is_running()
            && let Some(event) = self.hosts[index].daemon.as_mut().and_then(|daemon| daemon.inbox.pop_front())
        {
            self.handle(index, event);
        }
    }

    fn handle(&mut self, index: usize, event: Event) {
        let (now, host) = (self.now, &mut self.hosts[index]);
        let clock = host.clock(now);
        let Some(daemon) = &mut host.daemon else { return };
        let mut actions = std::mem::take(&mut self.spare_actions);
        daemon.election.handle(clock, event, &mut actions);
        daemon.guard.begin(clock);
        let wait = daemon.election.deadline().as_nanos().saturating_sub(clock.as_nanos());
        // A timer never fires early, and seldom on time.
        let late = if wait == 0 { 0 } else { self.random.within(1000..self.setup.heartbeat / 100) };
        daemon.wake = now + (wait as f64 / host.clock.rate) as u64 + late;
        daemon.is_asleep = wait > 0;
        daemon.spins = if wait == 0 && event == Event::Timeout { daemon.spins + 1 } else { 0 };
        if daemon.spins > SPINS {
            self.fail(format!("n{index} asks for timeouts in a busy loop"));
        }
        if let Event::Warned(warning) = event {
            self.checker.warned[index] = Some(now);
            self.log(Some(index), || format!("another group warns: {warning:?}"));
        }
        let stall_mid_move = self.hosts[index].stall_mid_move.take_if(|_| actions.iter().any(is_claim_or_move_step));
        self.carry_out_guarded(index, &actions);
        actions.clear();
        self.spare_actions = actions;
        if let Some(time) = stall_mid_move {
            self.stall_for(index, time);
        }
    }

    pub fn stall_for(&mut self, index: usize, time: Nanos) {
        self.inject(Fault::Stall(index));
        self.after(time, Pending::Unstall { host: index });
    }

    fn carry_out_guarded(&mut self, index: usize, actions: &[Action]) {
        for (position, action) in actions.iter().enumerate() {
            let (clock, host) = (self.hosts[index].clock(self.now), &mut self.hosts[index]);
            let Some(daemon) = &mut host.daemon else { return };
            if let Some((_, time)) = host.stall_before.take_if(|(kind, _)| ActionKind::of(action) == Some(*kind)) {
                daemon.postponed = actions[position..].to_vec();
                return self.stall_for(index, time);
            }
            if daemon.guard.allows(action, clock) {
                self.carry_out(index, *action);
            }
        }
        if let Some(failure) = self.hosts[index].daemon.as_mut().and_then(|daemon| daemon.guard.next_failure()) {
            self.log(Some(index), || format!("the guard reports {failure:?}"));
            self.handle(index, failure);
        }
    }

    fn carry_out(&mut self, index: usize, action: Action) {
        self.check_reports(index, action);
        let (clock, host) = (self.hosts[index].clock(self.now), &mut self.hosts[index]);
        let is_refused = match action {
            Action::Take | Action::Refresh { .. } => host.refuses_vip,
            Action::Release => host.fails_release && host.vip.is_some(),
            _ => false,
        };
        host.daemon.iter_mut().for_each(|daemon| daemon.guard.record(&action, !is_refused, clock));
        match action {
            _ if is_refused => {
                host.vip.iter_mut().for_each(|vip| vip.is_stuck |= action == Action::Release);
                if action != Action::Release {
                    self.checker.refused[index] = Some(self.now);
                }
                self.log(Some(index), || format!("the kernel refuses {action:?}"));
            }
            Action::Take | Action::Refresh { .. } => {
                self.check_take(index, action);
                let ends = self.now + self.random.within(4980 * MS..5400 * MS);
                self.set_vip(index, Some(Vip { ends, is_vipds: true, is_stuck: false }));
            }
            Action::Release => self.set_vip(index, None),
            Action::Linger(time) => {
                self.set_vip(
                    index,
                    Some(Vip { ends: self.now + time.as_nanos() as Nanos, is_vipds: false, is_stuck: false }),
                );
            }
            Action::Announce(vips, forms) => {
                vips.iter().for_each(|vip| self.announce(index, vip, if forms == Forms::Both { 2 } else { 1 }));
            }
            Action::Frame { to, ask, message } => self.send_frame(index, to, ask, message),
            Action::Send { to, datagram } => self.send_datagram(index, Setup::host_at(to), datagram),
            Action::Echo { to, stamp } => self.send_echo(index, Setup::host_at(to), stamp),
            Action::EchoVip { mac, vip } => self.send_vip_echo(index, mac, vip),
            Action::Write(write) => self.send_write(index, write),
            Action::Log(change) => self.log_change(index, change),
            Action::Moved(outcome) => self.log(Some(index), || format!("move: {outcome:?}")),
            Action::WarnOtherGroups(warning) => self.warnings.push((index, warning)),
            Action::ResetConnections => {}
            Action::Stopped(holder_state) => {
                self.log(Some(index), || "stopped".to_owned());
                if self.hosts[index].daemon.take().is_some_and(|daemon| daemon.stopping == Some(Stop::InPlace)) {
                    match holder_state {
                        Some(holder_state) => {
                            self.start_vipd(index, Start::Inherited(holder_state));
                            if self.setup.vips > 1 && self.random.percent(50) {
                                self.deliver(index, Event::VipsChanged);
                            }
                        }
                        None => self.start(index, Program::Vipd),
                    }
                }
            }
        }
    }

    fn log_change(&mut self, index: usize, change: Change) {
        self.log(Some(index), || match change {
            Change::Gained(why) => format!("gained: {why}"),
            Change::Lost(why) => format!("lost: {why}"),
            Change::Following(holder) => format!("follows n{}", Setup::host_at(holder.address)),
            Change::Waiting(why) => format!("waits: {why}"),
            Change::Conflict(conflict) => format!("conflict: {conflict}"),
            other => format!("{other:?}"),
        });
        if let (Some(daemon), Change::Gained(_) | Change::Lost(_)) = (&mut self.hosts[index].daemon, change) {
            daemon.holds = matches!(change, Change::Gained(_));
        }
        self.check_change(index, change);
    }
}
