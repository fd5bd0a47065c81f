//! Turns a seed into a cluster and its faults.

use std::ops::Range;

use crate::election::{Outcome, Require, Thresholds};
use crate::fault::{ActionKind, EVERYONE, Fault, Step};
use crate::host::Program;
use crate::random::Random;
use crate::store::Access;
use crate::wire::{Block, Noise};
use crate::world::{MS, Nanos, Network, SECOND, Setup};

const FAULTS_FROM: Nanos = 3 * SECOND;

/// Each run draws only a few kinds, so that rare ones still have an effect.
#[derive(Clone, Copy, Debug, PartialEq)]
enum FaultKind {
    Crash,
    PowerLoss,
    Restart,
    Stall,
    StallMidMove,
    Pause,
    Link,
    Health,
    Operator,
    Partition,
    Cut,
    Port,
    Filter,
    Noise,
    Store,
    Migration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Profile {
    /// Faults come and go, and all are repaired in the end.
    Transient,
    /// Whatever is broken at the end stays broken.
    Permanent,
    /// Only faults that must not disturb the VIP.
    Harmless,
    /// Every machine is replaced in turn.
    Replacement,
}

#[derive(Clone)]
pub struct Plan {
    pub profile: Profile,
    pub setup: Setup,
    pub steps: Vec<Step>,
    random: Random,
    machines: usize,
    programs: Vec<Program>,
    end: Nanos,
    /// How long a fault lasts at most, if it is repaired.
    longest: Nanos,
    /// The first machine is the likeliest holder, and successive faults often hit the same machine.
    target: usize,
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let mut random = Random::new(!seed);
        let profile = match random.within(0..100) {
            0..50 => Profile::Transient,
            50..85 => Profile::Permanent,
            85..96 => Profile::Harmless,
            _ => Profile::Replacement,
        };
        let require = match profile {
            Profile::Transient | Profile::Permanent => {
                random.pick(&[None, None, None, Some(Require::Quorum), Some(Require::Quorum), Some(Require::Lease)])
            }
            Profile::Harmless | Profile::Replacement => None,
        };
        let machines = match (profile, require) {
            (Profile::Replacement, _) => random.pick(&[1, 3]),
            (_, Some(Require::Quorum)) => random.pick(&[3, 3, 3, 3, 3, 4, 5, 5, 6, 7]),
            _ => random.pick(&[1, 2, 2, 2, 3, 3, 3, 3, 3, 4, 4, 5, 6, 7]),
        };
        let spares = if profile == Profile::Replacement { machines } else { 0 };
        let mut setup = Setup {
            priorities: (0..machines + spares).map(|_| random.pick(&[100, 100, 100, 50, 200])).collect(),
            vips: random.pick(&[1, 1, 1, 1, 1, 1, 1, 1, 2, 4]),
            heartbeat: if random.percent(1) { 10 * MS } else { random.pick(&[100, 100, 100, 250]) * MS },
            store: require == Some(Require::Lease) || random.percent(if require.is_none() { 60 } else { 20 }),
            require,
            preempt: profile != Profile::Harmless && random.percent(10),
            gateway: random.percent(30),
            caching_switch: random.percent(10),
            drift: random.pick(&[0, 500, 10_000]),
            ..Setup::of(machines)
        };
        // This draws no random number, so that the faults of a seed do not depend on it.
        if seed % 8 == 7 && !setup.caching_switch {
            let network = if seed % 16 == 7 { Network::TwoLinks } else { Network::Trunk };
            (setup.network, setup.vips) = (network, setup.vips.max(2));
        }
        let end = FAULTS_FROM + random.span(2 * SECOND..if setup.store { 40 * SECOND } else { 16 * SECOND });
        let programs = vec![Program::Vipd; machines + spares];
        let longest = if setup.store { 25 * SECOND } else { 8 * SECOND };
        let mut plan = Self { profile, setup, steps: Vec::new(), random, machines, programs, end, longest, target: 0 };
        plan.write();
        // These have random numbers of their own, so that the other faults of a seed do not depend on them.
        let mut random = Random::new(seed.rotate_left(32) ^ 1);
        if matches!(profile, Profile::Transient | Profile::Permanent) && random.percent(25) {
            (0..random.within(1..4)).for_each(|_| plan.failing_action(&mut random, SECOND..end));
        }
        if matches!(profile, Profile::Transient | Profile::Permanent) && seed % 5 == 4 {
            plan.use_own_checks(&mut Random::new(seed.rotate_left(32) ^ 2));
        }
        plan.steps.sort_by_key(|step| step.at);
        plan
    }

    fn add(&mut self, at: Nanos, fault: Fault) {
        self.steps.push(Step { at, fault, harmless: self.profile == Profile::Harmless && at >= FAULTS_FROM });
    }

    /// Adds the end of a fault, unless it falls after the freeze.
    fn repair(&mut self, at: Nanos, fault: Fault) {
        if self.profile != Profile::Permanent
            || at < self.end
            || matches!(fault, Fault::Noise(_) | Fault::Resume { .. })
        {
            self.add(at, fault);
        }
    }

    fn pick_kinds(&mut self) -> Vec<FaultKind> {
        use FaultKind::*;
        let mut kinds = vec![
            Crash,
            PowerLoss,
            Restart,
            Stall,
            StallMidMove,
            Pause,
            Link,
            Health,
            Operator,
            Partition,
            Cut,
            Port,
            Filter,
            Noise,
        ];
        if self.setup.store {
            kinds.extend([Store; 3]);
        }
        (0..self.random.within(1..5)).map(|_| self.random.pick(&kinds)).collect()
    }

    fn write(&mut self) {
        let mut kinds = self.pick_kinds();
        if self.profile == Profile::Transient
            && self.setup.store
            && self.setup.require.is_none()
            && self.random.percent(30)
        {
            kinds.push(FaultKind::Migration);
            self.programs.fill_with(|| self.random.pick(&[Program::Vipd, Program::KubeVip]));
        }
        if self.setup.require != Some(Require::Quorum) && self.random.percent(30) {
            self.add(0, Fault::Block { from: EVERYONE, to: EVERYONE, block: Block::Ip });
        }
        for host in 0..self.machines {
            let at = self.random.span(MS..2 * SECOND);
            self.boot(at, host);
        }
        match self.profile {
            Profile::Harmless => {
                self.harmless_faults(FAULTS_FROM, 100 * MS..6 * SECOND);
                self.stall_etcd();
            }
            Profile::Replacement => self.replace_all(),
            Profile::Transient | Profile::Permanent => {
                self.target = (0..self.machines).rev().max_by_key(|&host| self.setup.priorities[host]).unwrap_or(0);
                let mut at = self.random.within(SECOND..FAULTS_FROM);
                while at < self.end {
                    let kind = self.random.pick(&kinds);
                    self.add_fault(at, kind);
                    at += self.random.span(10 * MS..10 * SECOND);
                }
            }
        }
        self.boot_all_in_the_end();
    }

    /// Adds a short schedule: two to five faults in quick succession, from `now` on. Returns the time of the last.
    pub fn add_short_schedule(&mut self, seed: u64, now: Nanos, holder: Option<usize>) -> Nanos {
        (self.random, self.longest, self.target) = (Random::new(!seed), SECOND, holder.unwrap_or(0));
        let (kinds, first) = (self.pick_kinds(), now + self.random.within(0..200 * MS));
        let mut times = vec![first];
        for _ in 0..self.random.within(1..5) {
            times.push(times[times.len() - 1] + self.random.span(MS / 10..400 * MS));
        }
        let last = times[times.len() - 1];
        self.end = last + self.random.span(MS..SECOND);
        if self.profile == Profile::Harmless {
            self.end = last;
            self.harmless_faults(first, MS..200 * MS);
        } else {
            for at in times {
                let kind = self.random.pick(&kinds);
                self.add_fault(at, kind);
            }
            if self.random.percent(25) {
                self.failing_action(&mut Random::new(seed.rotate_left(32) ^ 1), first..last);
            }
            self.boot_all_in_the_end();
        }
        self.steps.sort_by_key(|step| step.at);
        last
    }

    fn boot_all_in_the_end(&mut self) {
        if self.profile == Profile::Transient {
            let last = self.steps.iter().map(|step| step.at).max().unwrap_or(0);
            (0..self.machines).for_each(|host| self.boot(last + 3 * SECOND, host));
        }
    }

    fn boot(&mut self, at: Nanos, host: usize) {
        self.repair(at, Fault::PowerOn(host));
        self.repair(at, Fault::Start(host, self.programs[host]));
    }

    fn add_fault(&mut self, at: Nanos, kind: FaultKind) {
        if self.random.percent(50) {
            self.target = self.random.below(self.machines);
        }
        let (host, other) = (self.target, self.random.below(self.machines));
        let until = at + self.random.span(20 * MS..self.longest);
        let side = self.random.next() as u16 | 1 << host;
        let temporarily = |fault, repaired| [(at, fault), (until, repaired)].to_vec();
        let restart = Fault::Start(host, self.programs[host]);
        let steps = match kind {
            FaultKind::Crash => temporarily(Fault::Kill(host), restart),
            FaultKind::PowerLoss => vec![(at, Fault::PowerOff(host)), (until, Fault::PowerOn(host)), (until, restart)],
            FaultKind::Restart if self.random.percent(30) => temporarily(Fault::RestartInPlace(host), restart),
            FaultKind::Restart
                if self.machines <= 2 && self.profile == Profile::Transient && self.random.percent(50) =>
            {
                temporarily(Fault::StopAlone(host), restart)
            }
            FaultKind::Restart => temporarily(Fault::Stop(host), restart),
            FaultKind::Stall if self.random.percent(10) => {
                vec![(at, Fault::Stall(host)), (at, Fault::DeleteVip(host)), (until, Fault::Unstall(host))]
            }
            FaultKind::Stall => temporarily(Fault::Stall(host), Fault::Unstall(host)),
            FaultKind::StallMidMove => {
                let trigger =
                    self.random.pick(&[Fault::Move { asked_on: host, to: None }, Fault::Carrier(host, false)]);
                let stall_mid_move = Fault::StallMidMove(other, self.random.span(10 * MS..2 * SECOND));
                vec![(at, stall_mid_move), (at, trigger), (until, Fault::Carrier(host, true))]
            }
            FaultKind::Pause => {
                temporarily(Fault::Pause(host), Fault::Resume { host, clock_stood_still: self.random.percent(50) })
            }
            FaultKind::Link => match self.random.below(3) {
                0 => temporarily(Fault::Carrier(host, false), Fault::Carrier(host, true)),
                1 => temporarily(Fault::OwnAddress(host, false), Fault::OwnAddress(host, true)),
                _ => vec![(at, Fault::DeleteVip(host))],
            },
            FaultKind::Health => {
                let outcome =
                    self.random.pick(&[Outcome::Down, Outcome::Down, Outcome::Struggling, Outcome::Unauthorised]);
                temporarily(Fault::Service(host, outcome), Fault::Service(host, Outcome::Passed))
            }
            FaultKind::Operator if self.random.percent(30) => {
                temporarily(Fault::Drain(host, true), Fault::Drain(host, false))
            }
            FaultKind::Operator => {
                vec![(at, Fault::Move { asked_on: host, to: self.random.percent(50).then_some(other) })]
            }
            FaultKind::Partition => {
                let side = if self.random.percent(50) { 1 << host } else { side };
                let cuts = Fault::partition(side, Block::Everything).map(|cut| (at, cut));
                [cuts, Fault::partition(side, Block::Nothing).map(|repaired| (until, repaired))].concat()
            }
            FaultKind::Cut | FaultKind::Filter => {
                let block =
                    if kind == FaultKind::Cut { Block::Everything } else { self.random.pick(&[Block::Udp, Block::Ip]) };
                let (one, two) = (1 << host, 1 << other);
                let (from, to) =
                    self.random.pick(&[(one, two), (one | two, one | two), (one, EVERYONE), (EVERYONE, one)]);
                temporarily(Fault::Block { from, to, block }, Fault::Block { from, to, block: Block::Nothing })
            }
            FaultKind::Port if self.random.percent(40) => {
                temporarily(Fault::FilterVip(host, true), Fault::FilterVip(host, false))
            }
            FaultKind::Port => {
                let (from, to) =
                    self.random.pick(&[(EVERYONE, 1 << host), (EVERYONE, 1 << host), (1 << host, EVERYONE)]);
                let [broken, repaired] =
                    [Block::Everything, Block::Nothing].map(|block| Fault::Block { from, to, block });
                temporarily(broken, repaired)
            }
            FaultKind::Noise => {
                let noise = Noise {
                    loss_percent: self.random.pick(&[0, 1, 10, 30, 60]),
                    duplicate_percent: self.random.pick(&[0, 0, 20]),
                    delay: self.setup.heartbeat / 100 * self.random.pick(&[0, 10, 40, 400]),
                    ip_only: self.random.percent(40),
                };
                temporarily(Fault::Noise(noise), Fault::Noise(Noise::default()))
            }
            FaultKind::Store if self.random.percent(15) => vec![(at, Fault::DeleteLease)],
            FaultKind::Store => {
                let (hosts, access) = (self.random.pick(&[1 << host, side, EVERYONE]), self.bad_access());
                temporarily(Fault::Store(hosts, access), Fault::Store(hosts, Access::Prompt))
            }
            FaultKind::Migration => {
                self.programs[host] =
                    if self.programs[host] == Program::Vipd { Program::KubeVip } else { Program::Vipd };
                let end = self.random.pick(&[Fault::Stop(host), Fault::Kill(host)]);
                temporarily(end, Fault::Start(host, self.programs[host]))
            }
        };
        steps.into_iter().for_each(|(at, fault)| self.repair(at, fault));
    }

    /// Replaces `/readyz` by a user's check, which may be required or have a weight, and may make one machine a witness.
    fn use_own_checks(&mut self, random: &mut Random) {
        let (rise, fall) = (random.pick(&[1, 1, 3]), random.pick(&[1, 2, 3]));
        self.setup.thresholds = Thresholds { rise, fall, is_patient: false, starts_failed: random.percent(20) };
        self.setup.check_required = random.percent(60);
        self.setup.witness = random.percent(50).then(|| random.below(self.machines));
        for _ in 0..random.within(1..5) {
            let (host, at) = (random.below(self.machines), random.within(SECOND..self.end));
            if random.percent(30) {
                self.add(at, Fault::Weight(host, random.pick(&[-120, 0, 120])));
            } else {
                self.add(at, Fault::Service(host, random.pick(&[Outcome::Down, Outcome::Struggling])));
                self.repair(at + random.span(500 * MS..8 * SECOND), Fault::Service(host, Outcome::Passed));
            }
        }
    }

    /// Makes an action late, or has the kernel refuse it for a while. A planned move gives the nodes something to do.
    fn failing_action(&mut self, random: &mut Random, within: Range<Nanos>) {
        let (host, at) = (random.below(self.machines), random.within(within));
        let time = if random.percent(50) { random.span(10 * MS..2 * SECOND) } else { random.within(MS..8 * SECOND) };
        let mut temporarily = |fault: fn(usize, bool) -> Fault| {
            self.add(at, fault(host, true));
            self.add(at + time, fault(host, false));
        };
        match random.below(5) {
            0 => temporarily(Fault::RefuseVip),
            1 => temporarily(Fault::FailRelease),
            kind => {
                let kind = [ActionKind::Take, ActionKind::Refresh, ActionKind::Packet][kind - 2];
                self.add(at, Fault::StallBefore(host, kind, time));
            }
        }
        if random.percent(70) {
            self.add(at, Fault::Move { asked_on: host, to: random.percent(50).then_some(host) });
        }
    }

    fn bad_access(&mut self) -> Access {
        self.random.pick(&[Access::Slow, Access::ReadOnly, Access::Refused, Access::Hung, Access::Hung])
    }

    /// P4's faults, and others that are no reason to move either.
    fn harmless_faults(&mut self, mut at: Nanos, gaps: Range<Nanos>) {
        let mut free_at = vec![0; self.machines];
        while at < self.end {
            let (host, until) = (self.random.below(self.machines), at + self.random.span(100 * MS..40 * SECOND));
            match self.random.below(6) {
                0 | 1 if free_at[host] <= at => {
                    let until = at + self.random.span(50 * MS..3 * SECOND);
                    self.add(at, Fault::Stall(host));
                    self.add(until, Fault::Unstall(host));
                    free_at[host] = until + MS;
                }
                2 if free_at[host] <= at => self.add(at, Fault::RestartInPlace(host)),
                3 => {
                    let (to, block) =
                        (self.random.next() as u16, self.random.pick(&[Block::Nothing, Block::Udp, Block::Ip]));
                    self.add(at, Fault::Block { from: 1 << host, to, block });
                }
                4 if self.setup.store => self.add(at, Fault::DeleteLease),
                _ => {
                    let (hosts, access) = (self.random.pick(&[1 << host, EVERYONE]), self.bad_access());
                    self.add(at, Fault::Store(hosts, access));
                    self.add(until, Fault::Store(hosts, Access::Prompt));
                }
            }
            at += self.random.span(gaps.clone());
        }
    }

    /// A stalled etcd fails every check, and they recover seconds apart.
    fn stall_etcd(&mut self) {
        if self.random.percent(30) {
            let (from, until) = (FAULTS_FROM, self.end + 5 * SECOND);
            for host in 0..self.machines {
                let (fails, recovers) = (self.random.within(0..2 * SECOND), self.random.within(0..4 * SECOND));
                self.add(from + fails, Fault::Service(host, Outcome::Struggling));
                self.add(until + recovers, Fault::Service(host, Outcome::Passed));
            }
        }
    }

    /// 1-2-1 or 3-4-3: a new machine joins unready and becomes ready, and then an old one goes.
    fn replace_all(&mut self) {
        let mut at = FAULTS_FROM;
        for old in 0..self.machines {
            let new = self.machines + old;
            self.add(at, Fault::Service(new, Outcome::Down));
            self.add(at, Fault::Store(1 << new, Access::Refused));
            self.boot(at, new);
            at += self.random.span(SECOND..6 * SECOND);
            self.add(at, Fault::Service(new, Outcome::Passed));
            self.add(at, Fault::Store(1 << new, Access::Prompt));
            at += self.random.span(SECOND..4 * SECOND);
            let removal = self.random.pick(&[
                Fault::Service(old, Outcome::Struggling),
                Fault::Service(old, Outcome::Down),
                Fault::Stop(old),
            ]);
            self.add(at, removal);
            at += self.random.span(MS..4 * SECOND);
            self.add(at, Fault::PowerOff(old));
        }
    }
}
