//! A daemon is killed or frozen, and its kernel serves the addresses until they expire.

use std::num::NonZeroU32;

use crate::election::assign::Eligible;
use crate::fault::Fault;
use crate::world::{MS, SECOND, World};

/// Kills or freezes the leader or a member, by turns, in clusters that `prepare` has changed. Returns the longest gap
/// of each run, in rising order. Any run with two answerers fails.
fn gaps(services: usize, runs: u64, prepare: impl Fn(&mut World, usize)) -> Vec<u64> {
    let run = |seed: u64| {
        let mut world = World::new(3, services, seed).start_all();
        let phase = world.random.within(0..SECOND);
        world.run_for(phase);
        let host = (world.leader() + seed as usize) % 3;
        prepare(&mut world, host);
        world.inject(if seed.is_multiple_of(2) { Fault::Kill(host) } else { Fault::Stall(host, 20 * SECOND) });
        world.run_for(3500 * MS);
        let gap = world.outages(&[0], 4 * MS, 4 * SECOND).into_values().max().unwrap();
        assert_eq!(world.checker.broken, None, "seed {seed}");
        gap
    };
    let mut gaps = Vec::from_iter((0..runs).map(run));
    gaps.sort();
    gaps
}

#[test]
fn each_address_moves_within_80_ms_of_its_expiry() {
    for (services, runs) in [(3, 30), (12, 30), (900, 6)] {
        let gaps = gaps(services, runs, |_, _| {});
        assert!(gaps.iter().all(|gap| *gap < 80 * MS), "{services} addresses: {gaps:?}");
    }
}

#[test]
fn without_echoes_the_probes_find_the_expiry() {
    let gaps = gaps(12, 30, |world, host| world.hosts[host].drops_echoes = true);
    assert!(gaps[15] < 300 * MS && gaps[29] < 1500 * MS, "{gaps:?}");
}

/// They expire up to two seconds after the others.
#[test]
fn addresses_that_were_taken_after_the_last_refresh_move_only_when_they_too_have_expired() {
    let gaps = gaps(12, 60, |world, _| {
        (12..24).for_each(|number| world.inject(Fault::Service(number, Some(Eligible::AnyNode))));
        world.run_for(100 * MS);
    });
    assert!(gaps.iter().all(|gap| *gap < 80 * MS), "{gaps:?}");
}

#[test]
fn addresses_that_the_last_refresh_did_not_reach_move_first() {
    let gaps = gaps(900, 3, |world, host| {
        let is_refreshing = |world: &World| {
            let mut ends = world.hosts[host].lifetimes.values();
            ends.next().zip(ends.next_back()).is_some_and(|(first, last)| first > last)
        };
        assert!(world.run_until(5, 2 * SECOND, is_refreshing).is_some());
    });
    assert!(gaps.iter().all(|gap| *gap < 80 * MS), "{gaps:?}");
}

/// The rate leaves no time to probe each address, so most move when all must have expired.
#[test]
fn under_a_low_rate_no_address_moves_before_it_has_expired() {
    for seed in 0..30 {
        let mut world = World::new(2, 8, seed);
        world.rate = NonZeroU32::new(10);
        let mut world = world.start_all();
        (8..12).for_each(|number| world.inject(Fault::Service(number, Some(Eligible::AnyNode))));
        world.run_for(SECOND);
        world.inject(Fault::Kill((world.leader() + 1) % 2));
        world.run_for(7 * SECOND);
        assert_eq!((world.misplaced(), world.checker.broken), (None, None), "seed {seed}");
    }
}

#[test]
fn neither_loss_nor_a_short_outage_of_the_link_is_taken_for_expiry() {
    for seed in 0..60 {
        let mut world = World::new(3, 60, seed).start_all();
        let host = (world.leader() + 1) % 3;
        world.inject(Fault::Kill(host));
        let wait = world.random.within(3700 * MS..4500 * MS);
        world.run_for(wait);
        if seed % 2 == 0 {
            world.inject(Fault::FrameLoss(10));
        } else {
            world.inject(Fault::Side(host, 1));
            world.run_for(150 * MS);
            world.inject(Fault::Side(host, 0));
        }
        assert_eq!(world.run_until(5 * MS, 4 * SECOND, |world| world.held_twice().is_some()), None, "seed {seed}");
        assert_eq!(world.misplaced(), None, "seed {seed}");
    }
}

#[test]
fn echoes_are_sent_only_while_an_address_may_expire() {
    let mut world = World::new(3, 12, 1).start_all();
    world.inject(Fault::Kill((world.leader() + 1) % 3));
    assert_eq!(world.traffic_in(3500 * MS).echoes, 0);
    assert!((1..=4 * 250).contains(&world.traffic_in(3 * SECOND).echoes));
    assert_eq!(world.traffic_in(3 * SECOND).echoes, 0);
}
