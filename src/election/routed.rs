//! Decides whether this node announces a routed group. It owns no socket and reads no clock.
//!
//! The nodes share no link and exchange no messages. Every ready node announces, or with `--elect` the one that the
//! store names. When in doubt a node announces: two routes only share the traffic, while no route loses it.

use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use crate::base::BootTime;
use crate::election::common::health::{Health, STRUGGLE_TOLERATED};
use crate::election::common::lease::{Lease, LeaseState};
use crate::election::common::timer::Timer;
use crate::election::timing::{LINGER, REFRESH_EVERY};
use crate::election::{
    Cause, Change, Gain, HolderState, LinkState, Loss, Outcome, Readiness, Role, Settings, Start, Stop, StoreEvent,
    View, Wait, Write,
};

/// How long the address outlasts a withdrawn route, for the packets of routers that have yet to learn of it.
pub const CONVERGENCE: Duration = Duration::from_secs(1);
/// How long a holder that is leaving goes on announcing while no other node has taken the Lease.
const SUCCESSOR_WAIT: Duration = Duration::from_secs(1);
/// How long it goes on once one has, so that the new route is there before the old one goes.
const OVERLAP: Duration = Duration::from_millis(250);
/// Longer than a session takes to come back after a passing fault.
const NO_ROUTER_TOLERATED: Duration = Duration::from_secs(10);
const STOP_DEADLINE: Duration = Duration::from_secs(3);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// Longer than a store takes to go back to a local server that has recovered.
const REMOTE_ANSWERS_FOR: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// [`Routed::deadline`] has come.
    Timeout,
    Check(Outcome),
    /// `remote` means that the store is being read through another node's API server.
    Store {
        event: StoreEvent,
        remote: bool,
    },
    /// The answer to [`Action::Hold`]: whether the kernel took the addresses. `false` also answers an
    /// [`Action::Announce`] that failed.
    Held(bool),
    /// Whether any router would receive an announcement. That is assumed until this event comes.
    Reachable(bool),
    Drain(bool),
    /// Answered by exactly one [`Action::Stopped`], within a few seconds.
    Stop(Stop),
}

/// Carried out in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Add the addresses, or renew their lifetime.
    Hold,
    /// Start announcing, or renew the announcement. It follows each successful `Hold`.
    Announce,
    /// Also comes first on a node that has decided not to announce.
    Withdraw,
    /// Remove the addresses, leftovers too.
    Release,
    /// Give the addresses this lifetime, to outlast the daemon.
    Linger(Duration),
    Write(Write),
    Log(Change),
    Stopped(Option<HolderState>),
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// Only the store's holder announces. Without this, the store is never written.
    pub elect: bool,
}

#[derive(Clone, Debug)]
pub struct Routed {
    rules: Rules,
    settings: Settings,
    start: Start,
    health: Health,
    /// Whether the checks so far allow announcing. `None` until the first has ended.
    healthy: Option<bool>,
    /// Since when the check has struggled while another node's API server answered.
    remote_answers_since: Option<BootTime>,
    unreachable_since: Option<BootTime>,
    lease: Lease,
    drained: bool,
    refused_until: BootTime,
    stop: Option<(Stop, BootTime)>,
    /// A holder that is drained or stopping announces until then.
    leaving_until: Option<BootTime>,
    announcing_since: Option<BootTime>,
    /// This node began to announce before the store had elected anybody, so others may have done so too.
    unelected: bool,
    /// This run has announced or withdrawn the route at least once.
    has_set_route: bool,
    refresh_at: BootTime,
    /// The addresses are on the node, and once they are not wanted may go at this time.
    release_at: Option<BootTime>,
    waiting: Option<Wait>,
    deadline: Option<BootTime>,
}

impl Routed {
    pub fn new(settings: &Settings, rules: Rules, start: Start, drained: bool, now: BootTime) -> Self {
        let inherited = matches!(start, Start::Inherited(_));
        Self {
            rules,
            settings: settings.clone(),
            start,
            health: Health::new(now, settings),
            healthy: (inherited || !settings.checked).then_some(true),
            remote_answers_since: None,
            unreachable_since: None,
            lease: Lease::new(now, settings.lease, false),
            drained,
            refused_until: now,
            stop: None,
            leaving_until: None,
            announcing_since: None,
            unelected: false,
            has_set_route: false,
            refresh_at: now,
            release_at: (start != Start::Clean).then_some(now),
            waiting: None,
            deadline: Some(now),
        }
    }

    /// Gives the address that stands for this node in the Lease. Without one, it cannot be elected.
    pub fn set_identity(&mut self, address: IpAddr) {
        self.lease.me = Some(address);
    }

    /// Takes one event and appends what must be done.
    pub fn handle(&mut self, now: BootTime, event: Event, actions: &mut Vec<Action>) {
        if self.deadline.is_none() {
            return;
        }
        match event {
            Event::Timeout => {}
            Event::Check(outcome) => self.on_check(now, outcome),
            Event::Store { event, remote } => {
                self.lease.handle(now, event);
                let remote_answers = remote && self.lease.answers(now) && self.health.readiness == Readiness::Failed;
                self.remote_answers_since = remote_answers.then(|| self.remote_answers_since.unwrap_or(now));
            }
            Event::Held(true) => self.announce(now, actions),
            Event::Held(false) => self.refused_until = now + RETRY_AFTER_REFUSAL,
            Event::Reachable(true) => self.unreachable_since = None,
            Event::Reachable(false) => _ = self.unreachable_since.get_or_insert(now),
            Event::Drain(drained) => self.drained = drained,
            Event::Stop(Stop::InPlace) if self.stop.is_none() => return self.leave_in_place(now, actions),
            Event::Stop(stop) => self.stop = self.stop.or(Some((stop, now + STOP_DEADLINE))),
        }
        let mut timer = Timer::new(now, REFRESH_EVERY);
        self.settle(&mut timer, actions);
        self.deadline = Some(timer.next);
        if let Some((_, by)) = self.stop.filter(|_| self.release_at.is_none())
            && !(self.rules.elect && self.lease.is_busy() && now < by)
        {
            self.finish(None, actions);
        }
    }

    /// When [`Event::Timeout`] is next due. `None` once it has stopped.
    pub fn deadline(&self) -> Option<BootTime> {
        self.deadline
    }

    /// `link` and `holder` are left for the caller, which knows the node.
    pub fn view(&self, now: BootTime) -> View {
        View {
            link: LinkState::NoAddress,
            role: if self.announcing_since.is_some() { Role::Holder } else { Role::Standby },
            readiness: self.health.readiness,
            priority: None,
            drained: self.drained,
            holder: None,
            reaches_holder: false,
            waiting: self.waiting,
            conflicts: Vec::new(),
            link_faults: Vec::new(),
            store_answers: self.lease.answers(now),
            holds_lease: self.lease.is_mine(),
            peers: Vec::new(),
        }
    }

    pub fn announcing_since(&self) -> Option<BootTime> {
        self.announcing_since
    }

    /// Records a check. Where a stalled etcd fails every node's check at once, a node that times out keeps announcing
    /// until another node's server answers.
    fn on_check(&mut self, now: BootTime, outcome: Outcome) {
        self.health.observe(now, outcome);
        if self.health.readiness != Readiness::Failed {
            self.remote_answers_since = None;
        }
        let remote_answers =
            self.remote_answers_since.is_some_and(|since| now - since >= REMOTE_ANSWERS_FOR) && self.lease.answers(now);
        let lasting = now - self.health.since >= STRUGGLE_TOLERATED;
        self.healthy = Some(match outcome {
            Outcome::Passed => true,
            _ if self.settings.check_required => {
                self.may_go_on_announcing() && self.health.bars_holding(now, &self.settings).is_none()
            }
            // A starting server answers 401 or 403 for a few seconds. If that lasts, vipd's credential is wrong, not
            // the server.
            Outcome::Unauthorised if lasting => true,
            _ if self.health.is_down() || remote_answers => false,
            // An address that is already there shows that the node was announcing until vipd restarted.
            _ => self.healthy.unwrap_or(self.start == Start::Leftover && outcome != Outcome::Failing),
        });
    }

    /// Whether this node announces, or did until a restart in place, and its checks have allowed that so far.
    fn may_go_on_announcing(&self) -> bool {
        self.healthy == Some(true) && (self.announcing_since.is_some() || matches!(self.start, Start::Inherited(_)))
    }

    /// Why this node may not announce, whichever node the store names.
    fn objection(&self, timer: &mut Timer) -> Option<Loss> {
        match self.healthy {
            _ if !timer.due(self.refused_until) => Some(Loss::AddressRefused),
            Some(false) => Some(Loss::Withdrawn(Cause::Unhealthy)),
            _ if self.stop.is_some() => Some(Loss::Withdrawn(Cause::Stopping)),
            _ if self.drained => Some(Loss::Withdrawn(Cause::Drained)),
            // Its Lease would keep the nodes that have a router from announcing.
            _ if self.rules.elect && self.lease.answers(timer.now) => {
                self.unreachable_since.filter(|since| timer.due(*since + NO_ROUTER_TOLERATED)).map(|_| Loss::NoRouter)
            }
            _ => None,
        }
    }

    fn settle(&mut self, timer: &mut Timer, actions: &mut Vec<Action>) {
        let loss = match self.objection(timer) {
            None if self.healthy.is_none() => return,
            None => {
                self.leaving_until = None;
                let Some(chosen) = self.run_election(timer, actions) else { return };
                (!chosen).then_some(Loss::LeaseTaken)
            }
            Some(loss) => Some(loss).filter(|loss| !self.step_down(*loss, timer, actions)),
        };
        let Some(loss) = loss else {
            self.waiting = None;
            if timer.every(&mut self.refresh_at, REFRESH_EVERY) {
                self.release_at = Some(timer.now + CONVERGENCE);
                actions.push(Action::Hold);
            }
            return;
        };
        let waiting = (loss == Loss::LeaseTaken).then_some(Wait::Lease);
        if mem::replace(&mut self.waiting, waiting) != waiting && self.announcing_since.is_none() {
            actions.extend(waiting.map(|wait| Action::Log(Change::Waiting(wait))));
        }
        self.withdraw(loss, timer, actions);
    }

    /// Whether a node that could announce should do so. `None` until the store has first answered or failed.
    fn run_election(&mut self, timer: &mut Timer, actions: &mut Vec<Action>) -> Option<bool> {
        if !self.rules.elect {
            return Some(true);
        }
        self.lease.releasing = false;
        let state = self.lease.state(timer);
        if matches!(state, LeaseState::Free | LeaseState::Mine) {
            actions.extend(self.lease.hold(timer).map(Action::Write));
        }
        let announcing = self.announcing_since.is_some() || matches!(self.start, Start::Inherited(_));
        // A record that nobody was seen to write may be left over from before an outage.
        let elected_another = self.lease.names_another() && self.lease.owner_is_active;
        Some(match state {
            LeaseState::Unknown if !announcing => return None,
            LeaseState::Unknown | LeaseState::Mine => true,
            LeaseState::Peer(_) | LeaseState::Foreign => announcing && !elected_another,
            LeaseState::Free if self.lease.answers(timer.now) && self.lease.me.is_some() => announcing,
            LeaseState::Free | LeaseState::Unreadable => announcing || !elected_another,
        })
    }

    /// Gives up the Lease. Returns true while this node should go on announcing, so that a successor has time to start.
    fn step_down(&mut self, loss: Loss, timer: &mut Timer, actions: &mut Vec<Action>) -> bool {
        if !self.rules.elect {
            return false;
        }
        let now = timer.now;
        if self.lease.is_mine() && self.lease.answers(now) && !self.lease.releasing {
            self.lease.start_releasing(now);
            self.leaving_until.get_or_insert(now + SUCCESSOR_WAIT);
        }
        actions.extend(self.lease.release(timer).map(Action::Write));
        if self.lease.names_another() {
            self.leaving_until = self.leaving_until.map(|until| until.min(now + OVERLAP));
        }
        let planned = matches!(loss, Loss::Withdrawn(Cause::Stopping | Cause::Drained));
        planned && self.announcing_since.is_some() && self.leaving_until.is_some_and(|until| !timer.due(until))
    }

    fn announce(&mut self, now: BootTime, actions: &mut Vec<Action>) {
        actions.push(Action::Announce);
        if self.announcing_since.is_none() {
            let (since, gain) = match self.start {
                Start::Inherited(holder_state) => (holder_state.since, Gain::Inherited),
                _ if !self.rules.elect => (now, Gain::Ready),
                _ if self.lease.is_mine() => (now, Gain::Elected),
                _ => (now, Gain::NoneElected),
            };
            (self.announcing_since, self.has_set_route, self.start) = (Some(since), true, Start::Clean);
            self.unelected = gain == Gain::NoneElected;
            actions.push(Action::Log(Change::Gained(gain)));
        } else if self.lease.is_mine() && mem::take(&mut self.unelected) {
            actions.push(Action::Log(Change::RivalYielded));
        }
    }

    fn withdraw(&mut self, loss: Loss, timer: &mut Timer, actions: &mut Vec<Action>) {
        let announced = self.announcing_since.take().is_some();
        if announced || !self.has_set_route {
            actions.push(Action::Withdraw);
            actions.extend(announced.then_some(Action::Log(Change::Lost(loss))));
            self.release_at = self.release_at.map(|_| timer.now + CONVERGENCE);
            (self.has_set_route, self.start) = (true, Start::Clean);
        }
        self.refresh_at = timer.now;
        if self.release_at.take_if(|at| timer.due(*at)).is_some() {
            match (self.stop, loss) {
                (Some((Stop::LeaveAlone, _)), Loss::Withdrawn(Cause::Stopping)) => {
                    actions.extend([Action::Linger(LINGER), Action::Log(Change::Lingering(LINGER))]);
                }
                _ => actions.push(Action::Release),
            }
        }
    }

    fn leave_in_place(&mut self, now: BootTime, actions: &mut Vec<Action>) {
        let holder_state =
            self.announcing_since.map(|since| HolderState { since, refreshed: now, supported_until: None });
        self.finish(holder_state, actions);
    }

    fn finish(&mut self, holder_state: Option<HolderState>, actions: &mut Vec<Action>) {
        self.deadline = None;
        actions.push(Action::Stopped(holder_state));
    }
}
