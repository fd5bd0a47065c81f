//! One rule at a time, in situations that random seeds do not arrange or cannot time. Time here is simulated,
//! so these may check how long things take.

use crate::election::{Outcome, Require, VipIndex, Wait};
use crate::fault::{EVERYONE, Fault};
use crate::host::{Program, Vip};
use crate::store::Access;
use crate::wire::Block;
use crate::world::{MS, NEVER, Nanos, SECOND, Setup, World};

pub const NO_UDP: Fault = Fault::Block { from: EVERYONE, to: EVERYONE, block: Block::Ip };

/// A world that fails its test when a promise breaks, and then shows its timeline.
pub struct Scenario(pub World);

impl Scenario {
    fn unstarted(setup: Setup, seed: u64) -> Self {
        let mut world = World::new(setup, seed);
        world.timeline = Some(Vec::new());
        (0..world.hosts.len()).for_each(|host| world.inject(Fault::PowerOn(host)));
        Self(world)
    }

    /// n0 holds the VIP, and the seed chooses where in its heartbeat and its lifetime the scenario begins.
    pub fn settled(setup: Setup, seed: u64, before: &[Fault]) -> Self {
        let mut scenario = Self::unstarted(setup, seed);
        scenario.inject(before);
        (0..scenario.0.hosts.len()).for_each(|host| scenario.start(host));
        let phase = scenario.0.random.within(0..2 * SECOND);
        assert_eq!(scenario.holders_after(10 * SECOND + phase), [0]);
        scenario
    }

    pub fn start(&mut self, host: usize) {
        self.0.inject(Fault::Start(host, Program::Vipd));
    }

    pub fn inject(&mut self, faults: &[Fault]) {
        faults.iter().for_each(|&fault| self.0.inject(fault));
    }

    pub fn holders_after(&mut self, time: Nanos) -> Vec<usize> {
        self.0.run_until(self.0.now + time);
        assert_eq!(self.0.checker.broken, None);
        self.0.holders().collect()
    }

    /// For how long no reachable machine has the VIP, from now until another than n0 has it.
    fn outage(&mut self) -> Nanos {
        let (began, mut outage) = (self.0.now, 0);
        loop {
            let holders = self.holders_after(MS / 4);
            if holders.iter().any(|&holder| holder != 0) {
                return outage;
            }
            outage += if holders.is_empty() { MS / 4 } else { 0 };
            assert!(self.0.now < began + 30 * SECOND, "nobody took over");
        }
    }

    fn waiting(&self, host: usize) -> Option<Wait> {
        self.0.hosts[host].view(self.0.now)?.waiting
    }

    /// A host with no daemon has the address.
    fn add_foreign_address(&mut self, host: usize) {
        self.0.set_vip(host, Some(Vip { ends: NEVER, is_vipds: false, is_stuck: false }));
    }
}

impl Drop for Scenario {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.0.timeline.take().unwrap_or_default().join("\n"));
        }
    }
}

fn with_store(machines: usize) -> Setup {
    Setup { store: true, ..Setup::of(machines) }
}

#[test]
fn p6_bounds_every_outage_whatever_the_phase() {
    let lease = Setup { require: Some(Require::Lease), ..with_store(3) };
    let quorum = Setup { require: Some(Require::Quorum), ..Setup::of(3) };
    let cases: [(Setup, &[Fault], Fault, Nanos); 11] = [
        (with_store(3), &[], Fault::Stop(0), 10 * MS),
        (with_store(3), &[NO_UDP], Fault::Stop(0), 10 * MS),
        (with_store(3), &[], Fault::Service(0, Outcome::Down), 10 * MS),
        (with_store(3), &[], Fault::PowerOff(0), 350 * MS),
        (with_store(7), &[], Fault::PowerOff(0), 350 * MS),
        (with_store(3), &[], Fault::Kill(0), SECOND),
        (with_store(3), &[], Fault::Stall(0), SECOND),
        (with_store(3), &[NO_UDP], Fault::PowerOff(0), 1500 * MS),
        (quorum.clone(), &[], Fault::Stop(0), 10 * MS),
        (quorum, &[], Fault::PowerOff(0), 350 * MS),
        (lease, &[], Fault::PowerOff(0), 15_200 * MS),
    ];
    for (setup, before, fault, bound) in cases {
        for seed in 0..8 {
            let mut scenario = Scenario::settled(setup.clone(), seed, before);
            scenario.inject(&[fault]);
            let outage = scenario.outage();
            assert!(outage <= bound, "{fault:?} after {before:?} cost {} ms on {setup:?}", outage / MS);
        }
    }
}

#[test]
fn p6_a_late_heartbeat_does_not_slow_the_detection_of_a_failure_just_after_it() {
    let mut scenario = Scenario::settled(Setup { heartbeat: 10 * MS, ..Setup::of(3) }, 0, &[]);
    scenario.inject(&[Fault::Stall(0)]);
    scenario.holders_after(25 * MS);
    scenario.inject(&[Fault::Unstall(0)]);
    scenario.holders_after(15 * MS);
    scenario.inject(&[Fault::PowerOff(0)]);
    assert!(scenario.outage() < 35 * MS);
}

#[test]
fn p1_an_unready_first_node_takes_the_vip_with_no_store_and_ends_on_the_lease() {
    let mut scenario = Scenario::unstarted(Setup { priorities: vec![100, 200], ..with_store(2) }, 0);
    scenario.inject(&[
        Fault::Store(EVERYONE, Access::Refused),
        Fault::Service(0, Outcome::Down),
        Fault::Service(1, Outcome::Down),
    ]);
    scenario.start(0);
    assert_eq!(scenario.holders_after(5 * SECOND), [0]);
    scenario.0.checker.steady = true;
    scenario.start(1);
    scenario.inject(&[Fault::Store(EVERYONE, Access::Prompt)]);
    assert_eq!(scenario.holders_after(20 * SECOND), [0]);
    assert_eq!(scenario.0.store.lease.and_then(|lease| lease.holder), Some(0));
}

#[test]
fn p2_the_longer_serving_holder_announces_again_when_a_partition_heals() {
    for (seed, before) in (0..16).zip([&[][..], &[NO_UDP]].into_iter().cycle()) {
        let mut scenario = Scenario::settled(Setup::of(3), seed, before);
        scenario.inject(&Fault::partition(1, Block::Everything));
        assert_eq!(scenario.holders_after(5 * SECOND + seed * 70 * MS), [0, 1]);
        scenario.inject(&Fault::partition(1, if before.is_empty() { Block::Nothing } else { Block::Ip }));
        assert_eq!(scenario.holders_after(SECOND), [0]);
        assert_eq!(scenario.0.wire.last_announcer, Some(0));
    }
}

#[test]
fn p3_a_stalled_majority_does_not_cost_the_holder_its_quorum() {
    let mut scenario = Scenario::settled(Setup { require: Some(Require::Quorum), ..Setup::of(3) }, 0, &[]);
    scenario.0.checker.steady = true;
    for stalled in [[1, 2], [0, 0]] {
        scenario.inject(&stalled.map(Fault::Stall));
        assert_eq!(scenario.holders_after(3 * SECOND), [0]);
        scenario.inject(&stalled.map(Fault::Unstall));
        assert_eq!(scenario.holders_after(3 * SECOND), [0]);
    }
}

#[test]
fn rule_3_a_fresh_link_with_a_gateway_is_not_silence() {
    let mut scenario = Scenario::unstarted(Setup { gateway: true, ..Setup::of(1) }, 0);
    scenario.0.wire.gateway_is_silent = true;
    scenario.start(0);
    assert_eq!(scenario.holders_after(39 * SECOND), []);
    assert_eq!(scenario.waiting(0), Some(Wait::FreshLink));
    assert_eq!(scenario.holders_after(3 * SECOND), [0]);
}

#[test]
fn rule_4_an_answer_from_a_cache_does_not_keep_a_dead_holder_alive() {
    let mut scenario = Scenario::settled(Setup { caching_switch: true, ..Setup::of(2) }, 0, &[]);
    scenario.inject(&[Fault::Kill(1), Fault::PowerOff(0), Fault::Service(1, Outcome::Down)]);
    scenario.start(1);
    assert_eq!(scenario.holders_after(5 * SECOND), [1]);
}

#[test]
fn rule_4_a_foreign_host_keeps_its_address_unless_the_lease_has_been_won_for_35_seconds() {
    let mut scenario = Scenario::unstarted(with_store(2), 0);
    scenario.add_foreign_address(1);
    scenario.inject(&[Fault::Store(EVERYONE, Access::Refused)]);
    scenario.start(0);
    assert_eq!(scenario.holders_after(100 * SECOND), [1]);
    assert_eq!(scenario.waiting(0), Some(Wait::ForeignHost(scenario.0.hosts[1].node.mac)));
    scenario.inject(&[Fault::Store(EVERYONE, Access::Prompt)]);
    assert_eq!(scenario.holders_after(34 * SECOND), [1]);
    assert_eq!(scenario.holders_after(8 * SECOND), [0, 1]);
}

#[test]
fn rule_4_standbys_that_answer_for_the_vip_are_reported_and_block_nobody() {
    let mut scenario = Scenario::settled(Setup::of(3), 0, &[0, 1, 2].map(Fault::ProxyArp));
    let conflicts = scenario.0.hosts[0].view(scenario.0.now).unwrap().conflicts;
    assert!(!conflicts.is_empty() && conflicts.iter().all(|conflict| conflict.standby.is_some()));
    scenario.inject(&[Fault::PowerOff(0)]);
    assert_eq!(scenario.holders_after(10 * SECOND), [1]);
}

#[test]
fn rule_5_an_objection_stands_while_the_objector_is_slow() {
    let mut scenario = Scenario::settled(Setup::of(3), 0, &[]);
    scenario.inject(&[Fault::Block { from: 1 << 0, to: 1 << 1, block: Block::Everything }]);
    assert_eq!(scenario.holders_after(3 * SECOND), [0]);
    scenario.inject(&[Fault::Stall(2)]);
    assert_eq!(scenario.holders_after(1500 * MS), [0]);
    scenario.inject(&[Fault::Unstall(2), Fault::PowerOff(0)]);
    assert_eq!(scenario.holders_after(3 * SECOND).len(), 1);
}

#[test]
fn rule_5_a_slow_standby_or_a_late_heartbeat_makes_no_second_holder() {
    // n1 claims between 110 and 210 ms after the block.
    for (slow, stall) in [(2, 400 * MS), (0, 90 * MS)] {
        for (seed, wait) in (0..40).zip((0..).step_by(5 * MS as usize)) {
            let mut scenario = Scenario::settled(Setup::of(3), seed, &[]);
            scenario.0.checker.steady = true;
            scenario.inject(&[Fault::Block { from: 1 << 0, to: 1 << 1, block: Block::Everything }]);
            scenario.holders_after(wait);
            scenario.inject(&[Fault::Stall(slow)]);
            scenario.holders_after(stall);
            scenario.inject(&[Fault::Unstall(slow)]);
            assert_eq!(scenario.holders_after(3 * SECOND), [0]);
        }
    }
}

#[test]
fn rule_5_a_standby_that_fails_with_the_holder_costs_half_a_second() {
    for seed in 0..8 {
        let mut scenario = Scenario::settled(Setup::of(3), seed, &[]);
        scenario.inject(&[Fault::PowerOff(0), Fault::PowerOff(2)]);
        assert!(scenario.outage() <= 850 * MS);
    }
}

#[test]
fn rule_3_a_node_that_always_wakes_late_still_takes_a_vacant_vip() {
    let mut scenario = Scenario::unstarted(Setup { heartbeat: 10 * MS, ..Setup::of(1) }, 0);
    scenario.start(0);
    for _ in 0..100 {
        scenario.inject(&[Fault::Stall(0)]);
        scenario.holders_after(20 * MS);
        scenario.inject(&[Fault::Unstall(0)]);
        scenario.holders_after(MS);
    }
    assert_eq!(scenario.holders_after(0), [0]);
}

#[test]
fn rule_6_a_node_that_receives_nothing_leaves_a_renewed_lease_alone() {
    let mut scenario = Scenario::settled(with_store(3), 0, &[]);
    scenario.inject(&Fault::partition(1 << 1, Block::Everything));
    assert_eq!(scenario.holders_after(30 * SECOND), [0, 1]);
    assert_eq!(scenario.0.store.lease.and_then(|lease| lease.holder), Some(0));
}

#[test]
fn rule_6_a_holder_that_is_cut_off_lets_go_when_the_lease_names_its_successor() {
    let mut scenario = Scenario::settled(with_store(3), 0, &[]);
    scenario.inject(&Fault::partition(1, Block::Everything));
    assert_eq!(scenario.holders_after(3 * SECOND), [1]);
    scenario.0.checker.steady = true;
    assert_eq!(scenario.holders_after(30 * SECOND), [1]);
}

#[test]
fn rule_7_a_holder_yields_only_to_an_announcer_that_answers() {
    let mut scenario = Scenario::unstarted(Setup::of(2), 0);
    scenario.start(0);
    assert_eq!(scenario.holders_after(5 * SECOND), [0]);
    scenario.0.announce(1, VipIndex::LEAD, 1);
    assert_eq!(scenario.holders_after(5 * SECOND), [0]);
    assert_eq!(scenario.0.wire.last_announcer, Some(0));
    scenario.add_foreign_address(1);
    scenario.0.announce(1, VipIndex::LEAD, 1);
    assert_eq!(scenario.holders_after(2 * SECOND), [1]);
}

#[test]
fn rule_8_a_successor_that_dies_after_accepting_costs_one_claim() {
    let mut scenario = Scenario::settled(Setup::of(2), 0, &[]);
    scenario.inject(&[Fault::Move { asked_on: 0, to: None }]);
    while scenario.holders_after(MS / 100) == [0] {}
    scenario.inject(&[Fault::Kill(1)]);
    assert_eq!(scenario.holders_after(150 * MS), [0]);
}

#[test]
fn rule_9_a_slow_service_keeps_the_vip_for_ten_seconds_and_it_does_not_come_back() {
    let mut scenario = Scenario::settled(Setup { priorities: vec![200, 100], ..Setup::of(2) }, 0, &[]);
    scenario.inject(&[Fault::Service(0, Outcome::Struggling)]);
    assert_eq!(scenario.holders_after(9900 * MS), [0]);
    assert_eq!(scenario.holders_after(2 * SECOND), [1]);
    scenario.inject(&[Fault::Service(0, Outcome::Passed)]);
    assert_eq!(scenario.holders_after(60 * SECOND), [1]);
}

#[test]
fn rule_10_a_restart_after_a_crash_or_alone_leaves_the_address_on_the_link() {
    for (machines, end, pause) in [(3, Fault::Kill(0), 2 * SECOND), (1, Fault::StopAlone(0), 100 * SECOND)] {
        let mut scenario = Scenario::settled(with_store(machines), 0, &[]);
        scenario.0.checker.steady = true;
        scenario.inject(&[end]);
        scenario.holders_after(pause);
        scenario.start(0);
        assert_eq!(scenario.holders_after(130 * SECOND), [0]);
    }
}

#[test]
fn rule_10_an_address_left_by_a_lone_node_is_safe_from_a_node_that_is_joining() {
    for (joins_first, service) in [(true, Outcome::Down), (false, Outcome::Down), (false, Outcome::Passed)] {
        let mut scenario = Scenario::unstarted(with_store(2), 0);
        scenario.inject(&[Fault::Service(1, service)]);
        scenario.start(0);
        assert_eq!(scenario.holders_after(5 * SECOND), [0]);
        scenario.0.checker.steady = true;
        if joins_first {
            scenario.start(1);
            scenario.holders_after(2 * SECOND);
        }
        scenario.inject(&[Fault::StopAlone(0)]);
        scenario.holders_after(SECOND);
        scenario.start(1);
        // A ready node that never saw n0 takes it for a foreign host, and overrides it in the end.
        scenario.holders_after(if service == Outcome::Passed { 30 } else { 100 } * SECOND);
        scenario.start(0);
        assert_eq!(scenario.holders_after(60 * SECOND), [0]);
        assert_eq!(scenario.0.store.lease.and_then(|lease| lease.holder), Some(0));
    }
}

#[test]
fn rule_10_a_leftover_is_cleared_when_another_node_answers() {
    let mut scenario = Scenario::settled(Setup::of(2), 0, &[]);
    scenario.inject(&[Fault::Kill(1)]);
    scenario.add_foreign_address(1);
    scenario.start(1);
    assert_eq!(scenario.holders_after(SECOND), [0]);
}
