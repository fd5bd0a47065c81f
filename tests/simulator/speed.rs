//! How long a start and a failover take (P6). Time here is simulated, so these may check it.

use crate::election::{Outcome, Require};
use crate::fault::Fault;
use crate::scenario::{NO_UDP, Scenario, with_quorum, with_store};
use crate::wire::{Block, Noise};
use crate::world::{MS, Nanos, SECOND, Setup};

/// P6's bound for a power loss at the default heartbeat.
const POWER_LOSS: Nanos = 350 * MS;

#[test]
fn p6_bounds_every_outage_whatever_the_phase() {
    let lease = Setup { require: Some(Require::Lease), ..with_store(3) };
    let quorum = with_quorum(3);
    let cases: [(Setup, &[Fault], Fault, Nanos); 13] = [
        (with_store(3), &[], Fault::Stop(0), 10 * MS),
        (with_store(3), &[NO_UDP], Fault::Stop(0), 10 * MS),
        (with_store(3), &[], Fault::Service(0, Outcome::Down), 10 * MS),
        (with_store(3), &[], Fault::PowerOff(0), 350 * MS),
        (with_store(7), &[], Fault::PowerOff(0), 350 * MS),
        (with_store(3), &[], Fault::Kill(0), SECOND),
        (with_store(3), &[], Fault::Stall(0), SECOND),
        (with_store(3), &[NO_UDP], Fault::Kill(0), SECOND),
        (quorum.clone(), &[], Fault::Kill(0), SECOND),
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
fn p6_many_late_heartbeats_leave_frames_for_a_failure_just_after_them() {
    for (nodes, stalls) in [2, 3].into_iter().flat_map(|nodes| (1..20).map(move |stalls| (nodes, stalls))) {
        let mut scenario = Scenario::settled(Setup { heartbeat: 10 * MS, ..Setup::of(nodes) }, stalls, &[]);
        for _ in 0..stalls {
            scenario.inject(&[Fault::Stall(0)]);
            scenario.holders_after(18 * MS);
            scenario.inject(&[Fault::Unstall(0)]);
            scenario.holders_after(55 * MS);
        }
        scenario.inject(&[Fault::PowerOff(0)]);
        let outage = scenario.outage();
        assert!(outage < 60 * MS, "{} ms after {stalls} stalls", outage / MS);
    }
}

#[test]
fn a_power_loss_costs_less_than_the_three_heartbeats_of_vrrp() {
    for (heartbeat, seed) in [10 * MS, 100 * MS].into_iter().flat_map(|it| (0..8).map(move |seed| (it, seed))) {
        let mut scenario = Scenario::settled(Setup { heartbeat, ..Setup::of(3) }, seed, &[]);
        scenario.inject(&[Fault::PowerOff(0)]);
        assert!(scenario.outage() < heartbeat * 27 / 10);
    }
}

#[test]
fn the_successor_of_a_dead_daemon_answers_soon_after_the_vip_has_expired() {
    let cases = [
        (Setup::of(2), 75 * MS),
        (Setup::of(7), 75 * MS),
        (with_store(3), 75 * MS),
        (Setup { vips: 4, ..Setup::of(3) }, 75 * MS),
        (Setup { heartbeat: 10 * MS, ..Setup::of(3) }, 20 * MS),
        (Setup { caching_switch: true, ..Setup::of(3) }, 75 * MS),
        (with_quorum(3), 110 * MS),
        (with_quorum(7), 110 * MS),
    ];
    for (setup, bound) in cases {
        for (seed, fault) in (0..16).zip([Fault::Kill(0), Fault::Stall(0)].into_iter().cycle()) {
            let mut scenario = Scenario::settled(setup.clone(), seed, &[]);
            scenario.inject(&[fault]);
            let outage = scenario.outage();
            assert!(outage <= bound, "{fault:?} cost {} ms on {setup:?}", outage / MS);
        }
    }
}

#[test]
fn nodes_that_start_together_have_the_vip_on_the_best_one_at_once() {
    let cases: [(Setup, &[Fault], Nanos); 8] = [
        (Setup::of(1), &[], 240 * MS),
        (Setup::of(3), &[], 240 * MS),
        (Setup::of(7), &[], 240 * MS),
        (Setup::of(3), &[NO_UDP], 240 * MS),
        (with_store(1), &[], 280 * MS),
        (with_store(3), &[], 280 * MS),
        (with_quorum(3), &[], 400 * MS),
        (with_quorum(7), &[], 400 * MS),
    ];
    for (setup, before, bound) in cases {
        for seed in 0..16 {
            let mut scenario = Scenario::unstarted(Setup { gateway: seed % 2 == 0, ..setup.clone() }, seed);
            scenario.inject(before);
            for host in 0..setup.priorities.len() {
                scenario.start(host);
                scenario.holders_after(seed * MS / 2);
            }
            scenario.time_until_held();
            assert!(scenario.0.now <= bound, "{} ms after {before:?} on {setup:?}", scenario.0.now / MS);
            assert_eq!(scenario.holders_after(2 * SECOND), [0]);
        }
    }
}

/// Each newcomer outranks those before it, and the holder has just spent most of its frames on taking the VIP.
#[test]
fn nodes_that_start_beside_a_new_holder_leave_it_its_vip_and_its_frame_budget() {
    for before in [&[][..], &[NO_UDP]] {
        for (seed, gap) in (0..30).zip((0..).step_by(10 * MS as usize)) {
            let mut scenario = Scenario::unstarted(Setup { gateway: true, ..with_store(7) }, seed);
            scenario.inject(before);
            scenario.start(6);
            scenario.time_until_held();
            scenario.0.checker.steady = true;
            for host in (0..6).rev() {
                scenario.start(host);
                scenario.holders_after(gap);
            }
            assert_eq!(scenario.holders_after(2 * SECOND), [6]);
        }
    }
}

#[test]
fn a_second_standby_that_stalls_across_a_power_loss_keeps_it_within_p6() {
    for (heartbeat, bound) in [(10 * MS, 80 * MS), (30 * MS, 130 * MS), (100 * MS, POWER_LOSS)] {
        for (seed, tenths) in (0..).zip((2..50).step_by(2).chain([100, 300])) {
            let mut scenario = Scenario::settled(Setup { heartbeat, ..Setup::of(3) }, seed, &[]);
            // The holder's last heartbeat waits in the standby's socket.
            scenario.0.stall_for(2, heartbeat + heartbeat * tenths / 10);
            scenario.holders_after(heartbeat);
            scenario.inject(&[Fault::PowerOff(0)]);
            let outage = scenario.outage();
            assert!(outage <= bound, "{} ms at a heartbeat of {} ms", outage / MS, heartbeat / MS);
            scenario.0.checker.steady = true;
            assert_eq!(scenario.holders_after(4 * SECOND), [1]);
        }
    }
}

#[test]
fn a_second_standby_that_fails_with_the_holder_keeps_it_within_p6() {
    for seed in 0..8 {
        let mut scenario = Scenario::settled(Setup::of(3), seed, &[]);
        scenario.inject(&[Fault::PowerOff(0), Fault::PowerOff(2)]);
        assert!(scenario.outage() <= POWER_LOSS);
    }
}

#[test]
fn any_number_of_voters_replace_a_holder_that_has_just_announced_within_p6() {
    for voters in [3, 4, 5, 6, 7, 9, 13] {
        for (seed, wait) in (0..).zip([0, 150 * MS, 420 * MS, 790 * MS]) {
            let mut scenario = Scenario::settled(with_quorum(voters), seed, &[]);
            scenario.0.wire.last_announcer = None;
            while scenario.0.wire.last_announcer.is_none() {
                scenario.holders_after(MS);
            }
            scenario.holders_after(wait);
            scenario.inject(&[Fault::PowerOff(0)]);
            let outage = scenario.outage();
            assert!(outage <= POWER_LOSS, "{} ms with {voters} voters", outage / MS);
        }
    }
}

#[test]
fn a_carrier_flap_costs_no_more_than_a_power_loss() {
    let cases = [
        (Setup::of(2), 275 * MS),
        (Setup::of(3), 275 * MS),
        (with_store(3), 275 * MS),
        (Setup { priorities: vec![200, 100, 100], ..Setup::of(3) }, 275 * MS),
        (Setup { heartbeat: 10 * MS, ..Setup::of(3) }, 30 * MS),
        (with_quorum(3), POWER_LOSS),
        (with_quorum(7), POWER_LOSS),
    ];
    for (setup, bound) in cases {
        for seed in 0..40 {
            let flap = setup.heartbeat * (2 * seed + 1) / 20;
            let mut scenario = Scenario::settled(Setup { gateway: seed % 2 == 0, ..setup.clone() }, seed, &[]);
            scenario.inject(&[Fault::Carrier(0, false)]);
            let mut outage = 0;
            while outage < flap && scenario.holders_after(MS / 4).is_empty() {
                outage += MS / 4;
            }
            scenario.holders_after(flap.saturating_sub(outage));
            scenario.inject(&[Fault::Carrier(0, true)]);
            outage += scenario.time_until_held();
            assert!(outage <= bound, "a flap of {} ms cost {} ms on {setup:?}", flap / MS, outage / MS);
            scenario.0.checker.steady = true;
            assert_eq!(scenario.holders_after(2 * SECOND).len(), 1);
        }
    }
}

#[test]
fn replies_to_its_last_heartbeat_do_not_hold_back_a_holder_whose_carrier_flapped() {
    for seed in 0..40 {
        let mut scenario = Scenario::settled(Setup::of(3), seed, &[]);
        scenario.inject(&[Fault::Noise(Noise { delay: 12 * MS, ..Noise::default() })]);
        scenario.holders_after(SECOND);
        scenario.inject(&[Fault::Carrier(0, false), Fault::Carrier(0, true)]);
        assert!(scenario.time_until_held() <= POWER_LOSS);
    }
}

#[test]
fn a_lone_holder_has_the_vip_back_soon_after_its_carrier() {
    for (flap, bound) in [(5 * MS, 35 * MS), (190 * MS, 35 * MS), (SECOND, 230 * MS)] {
        let mut scenario = Scenario::settled(Setup::of(1), 0, &[]);
        scenario.inject(&[Fault::Carrier(0, false)]);
        scenario.holders_after(flap);
        scenario.inject(&[Fault::Carrier(0, true)]);
        assert!(scenario.time_until_held() <= bound);
    }
}

#[test]
fn a_holder_whose_port_does_not_forward_yet_leaves_the_vip_to_its_successor() {
    let mut scenario = Scenario::settled(Setup::of(3), 0, &[]);
    scenario.inject(&[Fault::Carrier(0, false), Fault::Carrier(0, true)]);
    scenario.inject(&Fault::partition(1, Block::Everything));
    assert_eq!(scenario.holders_after(500 * MS), [1]);
    scenario.0.checker.steady = true;
    scenario.inject(&Fault::partition(1, Block::Nothing));
    assert_eq!(scenario.holders_after(2 * SECOND), [1]);
}
