//! Rule 9 with a user's own checks: `fall`, weights, `--check-required` and a witness.

use crate::election::{Ineligible, Outcome, Thresholds, Wait};
use crate::fault::Fault;
use crate::scenario::{NO_UDP, Scenario, with_quorum, with_store};
use crate::world::{MS, SECOND, Setup};

const OWN: Thresholds = Thresholds { rise: 1, fall: 2, is_patient: false, starts_failed: false };

fn required(setup: Setup) -> Setup {
    Setup { thresholds: OWN, check_required: true, ..setup }
}

#[test]
fn the_vip_moves_after_fall_failures_of_any_kind_and_no_sooner() {
    for (seed, failure) in (0..12).zip([Outcome::Struggling, Outcome::Unauthorised, Outcome::Down].repeat(4)) {
        let fall = [1, 2, 5, 15][seed as usize % 4];
        let mut scenario =
            Scenario::settled(Setup { thresholds: Thresholds { fall, ..OWN }, ..Setup::of(2) }, seed, &[]);
        scenario.inject(&[Fault::Service(0, failure)]);
        assert_eq!(scenario.holders_after(u64::from(fall - 1) * SECOND), [0]);
        assert_eq!(scenario.holders_after(1200 * MS), [1]);
    }
}

#[test]
fn with_a_required_check_the_vip_waits_for_a_node_that_passes() {
    let replicas = [Fault::Service(1, Outcome::Struggling), Fault::Service(2, Outcome::Struggling)];
    for (seed, setup) in (0..24).zip([Setup::of(3), with_quorum(3), with_store(3)].iter().cycle()) {
        let mut scenario = Scenario::settled(required(setup.clone()), seed, &replicas);
        scenario.inject(&[if seed % 2 == 0 { Fault::PowerOff(0) } else { Fault::Service(0, Outcome::Struggling) }]);
        assert_eq!(scenario.holders_after(2100 * MS), []);
        assert_eq!(scenario.holders_after(seed * 700 * MS + 2 * SECOND), []);
        assert_eq!(scenario.waiting(1), Some(Wait::Ineligible(Ineligible::CheckFails)));
        scenario.inject(&[Fault::Service(2, Outcome::Passed)]);
        assert_eq!(scenario.holders_after(1200 * MS), [2]);
    }
}

#[test]
fn the_vip_follows_a_switchover_within_two_and_a_half_seconds() {
    for seed in 0..48 {
        let setup = required(if seed % 3 == 0 { with_quorum(3) } else { Setup::of(3) });
        let replicas = [Fault::Service(1, Outcome::Struggling), Fault::Service(2, Outcome::Struggling), NO_UDP];
        let mut scenario = Scenario::settled(setup, seed, &replicas[..if seed % 3 == 1 { 3 } else { 2 }]);
        scenario.inject(&[Fault::Service(0, Outcome::Struggling)]);
        let promotion = seed * 25 * MS;
        scenario.holders_after(promotion);
        scenario.inject(&[Fault::Service(2, Outcome::Passed)]);
        assert_eq!(scenario.holders_after(2500 * MS), [2]);
    }
}

#[test]
fn a_leftover_is_adopted_only_if_the_required_check_passes() {
    for (service, holders) in [(Outcome::Passed, &[0][..]), (Outcome::Struggling, &[])] {
        let mut scenario = Scenario::settled(required(Setup::of(1)), 0, &[]);
        scenario.inject(&[Fault::Kill(0), Fault::Service(0, service)]);
        scenario.start(0);
        assert_eq!(scenario.holders_after(SECOND), holders);
    }
}

#[test]
fn a_holder_that_restarts_in_place_keeps_the_vip_until_its_checks_have_a_result() {
    let setup = Setup { thresholds: Thresholds { rise: 3, ..OWN }, ..required(Setup::of(2)) };
    for seed in 0..16 {
        let mut scenario = Scenario::settled(Setup { preempt: true, ..setup.clone() }, seed, &[]);
        scenario.inject(&[Fault::Weight(0, 20), Fault::Weight(1, 20)]);
        scenario.holders_after(3 * SECOND);
        scenario.0.checker.steady = true;
        scenario.inject(&[Fault::RestartInPlace(0)]);
        assert_eq!(scenario.holders_after(5 * SECOND), [0]);
    }
}

#[test]
fn a_weight_moves_the_vip_only_by_pre_emption_and_a_recovered_node_waits_its_time() {
    for (preempt, holder) in [(false, 0), (true, 1)] {
        let mut scenario = Scenario::settled(Setup { preempt, priorities: vec![110, 100], ..Setup::of(2) }, 0, &[]);
        scenario.inject(&[Fault::Weight(0, -20)]);
        assert_eq!(scenario.holders_after(500 * MS), [holder]);
        scenario.holders_after(5 * SECOND);
        scenario.inject(&[Fault::Weight(0, 0)]);
        assert_eq!(scenario.holders_after(1900 * MS), [holder]);
        assert_eq!(scenario.holders_after(500 * MS), [0]);
    }
}

#[test]
fn a_witness_makes_the_majority_and_never_holds() {
    for seed in 0..16 {
        let setup = Setup { witness: Some(2), priorities: vec![100, 100, 255], preempt: true, ..with_quorum(3) };
        let mut scenario = Scenario::settled(setup, seed, &[]);
        scenario.inject(&[Fault::PowerOff(0)]);
        assert_eq!(scenario.holders_after(500 * MS), [1]);
        scenario.inject(&[Fault::Service(1, Outcome::Down), Fault::Drain(1, true)]);
        assert_eq!(scenario.holders_after(15 * SECOND), [1]);
        scenario.inject(&[Fault::Stop(1)]);
        assert_eq!(scenario.holders_after(15 * SECOND), []);
    }
}
