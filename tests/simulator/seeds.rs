//! Runs seeds, and explains the ones that fail.

use std::env;
use std::ops::Range;

use crate::groups::Groups;
use crate::plan::{Plan, Profile};
use crate::runs::assert_no_seed_fails;
use crate::world::SECOND;

const USUAL_SEEDS: Range<u64> = 0..2000;
const USUAL_SEEDS_OF_SLOW_RUNS: Range<u64> = 0..100;

fn play(seed: u64, count: u32, explained: bool) -> Groups {
    play_plan(Plan::new(seed), seed, count, explained)
}

/// The machines of a plan, before any has been switched on.
pub fn cluster(plan: &Plan, seed: u64, count: u32, explained: bool) -> Groups {
    let mut groups = Groups::new(&plan.setup, count, seed);
    for world in &mut groups.0 {
        world.timeline =
            explained.then(|| vec![format!("seed {seed}: {:?} faults on {:?}", plan.profile, world.setup)]);
        world.logs_packets = explained && env::var_os("SIM_PACKETS").is_some();
    }
    groups
}

pub fn play_plan(plan: Plan, seed: u64, count: u32, explained: bool) -> Groups {
    let mut groups = cluster(&plan, seed, count, explained);
    let mut delay = 0;
    for step in plan.steps {
        if step.harmless && !groups.0[0].checker.steady {
            groups.settle();
            groups.0.iter_mut().for_each(|world| world.checker.steady = true);
            delay = groups.now();
        }
        groups.run_until(step.at + delay);
        if groups.broken().is_some() {
            return groups;
        }
        groups.inject(step.fault);
    }
    groups.settle();
    if count > 1 && plan.profile != Profile::Permanent {
        // Without UDP, it takes the groups two slots to find that a node has left.
        groups.run_until(groups.now() + u64::from(count) * SECOND);
        // A kube-vip whose Lease was deleted can let go long after the VIP seemed settled.
        if !(0..3).any(|_| groups.check_frames_at_rest(10 * SECOND)) {
            groups.0[0].fail("the groups never came to rest".to_owned());
        }
    }
    groups
}

pub fn assert_promises_hold(default: Range<u64>, play: fn(u64, bool) -> Groups) {
    assert_no_seed_fails(
        default,
        |seed| play(seed, false).broken()?.checker.broken.clone(),
        |seed| play(seed, true).broken().and_then(|world| world.timeline.clone()).unwrap_or_default(),
    );
}

#[test]
fn no_seed_breaks_a_promise() {
    assert_promises_hold(USUAL_SEEDS, |seed, explained| play(seed, 1, explained));
}

#[test]
fn groups_on_a_shared_port_keep_the_promises() {
    assert_promises_hold(USUAL_SEEDS_OF_SLOW_RUNS, |seed, explained| {
        play(seed, [2, 3, 4, 6, 9][seed as usize % 5], explained)
    });
}

#[test]
fn a_group_of_several_vips_keeps_the_promises() {
    assert_promises_hold(USUAL_SEEDS_OF_SLOW_RUNS, |seed, explained| {
        let mut plan = Plan::new(seed);
        plan.setup.vips = [3, 4, 5, 12][seed as usize % 4];
        play_plan(plan, seed, 1, explained)
    });
}

/// In this seed a daemon with a heartbeat of 10 ms stalls for less than 50 ms, just before it adds the VIP.
#[test]
fn a_short_stall_before_a_take_makes_no_second_holder_at_a_short_heartbeat() {
    assert_eq!(play(4945, 2, false).broken().and_then(|world| world.checker.broken.clone()), None);
}

/// Replays runs that once broke a promise.
#[track_caller]
fn assert_kept(seeds: &[u64]) {
    for &seed in seeds {
        assert_eq!(play(seed, 1, false).0[0].checker.broken, None, "seed {seed}");
    }
}

#[test]
fn a_daemon_that_stalls_after_a_take_until_the_address_has_expired_reports_no_gain() {
    assert_kept(&[45836]);
}

/// Each is on a trunk without UDP, where the old holder has no frame left to report that it has let go.
#[test]
fn standbys_that_miss_the_end_of_a_move_do_not_claim_against_the_new_holder() {
    assert_kept(&[72239, 116959, 136367, 205343]);
}

#[test]
fn a_take_waits_for_the_budget_after_an_address_that_could_not_be_removed_has_answered_probes() {
    assert_kept(&[58894, 66944]);
}

#[test]
fn a_filtered_holder_without_udp_hands_over_although_two_deaf_nodes_announce() {
    let mut plan = Plan::new(39960);
    plan.setup.vips = 3;
    assert_eq!(play_plan(plan, 39960, 1, false).0[0].checker.broken, None);
}

/// In these seeds a node whose kernel had stopped answering claims the VIP again, adds it, and stalls at once.
#[test]
fn a_claimants_kernel_is_believed_again() {
    assert_kept(&[474_761, 492_616]);
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in 0..20 {
        assert_eq!(play(seed, 1, true).0[0].timeline, play(seed, 1, true).0[0].timeline);
    }
}
