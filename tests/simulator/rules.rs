//! One rule at a time, in situations that random seeds do not arrange.

use crate::election::{Outcome, VipIndex, Wait};
use crate::fault::{EVERYONE, Fault};
use crate::scenario::{NO_UDP, Scenario, with_quorum, with_store};
use crate::store::Access;
use crate::wire::Block;
use crate::world::{MS, SECOND, Setup};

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
    let mut scenario = Scenario::settled(with_quorum(3), 0, &[]);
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

/// Each fault begins when the VIP may expire, and it has not.
#[test]
fn rule_3_lost_echoes_or_a_short_gap_do_not_pass_for_an_expiry() {
    for (block, time) in [(Block::Ip, 200 * MS), (Block::Everything, 45 * MS)] {
        for seed in 0..16 {
            let mut scenario = Scenario::settled(Setup::of(3), seed, &[]);
            scenario.inject(&[Fault::Kill(0)]);
            scenario.add_foreign_address(0);
            scenario.0.checker.steady = true;
            scenario.holders_after(4 * SECOND + seed * 7 * MS);
            for _ in 0..5 {
                scenario.inject(&Fault::partition(1, block));
                scenario.holders_after(time);
                scenario.inject(&Fault::partition(1, Block::Nothing));
                assert_eq!(scenario.holders_after(200 * MS), [0]);
            }
        }
    }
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
    for (slow, stall) in [(2, 100 * MS), (0, 90 * MS)] {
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
fn rule_5_an_objection_that_comes_after_the_take_leaves_one_holder() {
    let (n0, n1) = (1 << 0, 1 << 1);
    for (from, to) in [(n0, n1), (n0 | n1, n0 | n1)] {
        for (seed, stall) in (0..).zip([400 * MS, SECOND, 3 * SECOND]) {
            let mut scenario = Scenario::settled(Setup::of(3), seed, &[]);
            scenario.inject(&[Fault::Block { from, to, block: Block::Everything }, Fault::Stall(2)]);
            assert_eq!(scenario.holders_after(stall), [0, 1]);
            scenario.inject(&[Fault::Unstall(2)]);
            assert_eq!(scenario.holders_after(400 * MS), [0]);
            scenario.0.checker.steady = true;
            scenario.holders_after(10 * SECOND);
            assert_eq!(scenario.0.wire.last_announcer, Some(0));
        }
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
