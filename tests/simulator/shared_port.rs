//! Rule 13: many groups on one switch port. Time here is simulated, so these may check how long things take.

use std::collections::BTreeSet;

use crate::fault::Fault;
use crate::groups::Groups;
use crate::host::{Program, Vip};
use crate::scenario::NO_UDP;
use crate::wire::Block;
use crate::world::{MS, NEVER, Nanos, Network, SECOND, Setup, World};

impl Groups {
    /// n0 starts first, so it gets every group.
    pub fn started(setup: &Setup, count: u32, seed: u64, before: &[Fault]) -> Self {
        let mut groups = Self::new(setup, count, seed);
        groups.0.iter_mut().for_each(|world| world.timeline = Some(vec![format!("{:?}", world.setup)]));
        before.iter().for_each(|&fault| groups.inject(fault));
        for host in 0..setup.priorities.len() {
            groups.inject(Fault::PowerOn(host));
            groups.inject(Fault::Start(host, Program::Vipd));
            groups.run_until(groups.now() + 100 * MS);
        }
        groups
    }

    pub fn settled(setup: &Setup, count: u32, seed: u64, before: &[Fault]) -> Self {
        let mut groups = Self::started(setup, count, seed, before);
        // Without UDP, a standby knows when to expect the holder only once it has had a frame in a slot.
        let first_slots = if before.is_empty() { 0 } else { Nanos::from(count) * SECOND / 2 };
        groups.assert_holder_after(0, 10 * SECOND + first_slots + seed * 370 * MS);
        groups
    }

    #[track_caller]
    pub fn assert_holder_after(&mut self, holder: usize, time: Nanos) {
        self.run_until(self.now() + time);
        if let Some(world) = self.broken() {
            panic!("{}", timeline(world));
        }
        for world in &self.0 {
            assert_eq!(world.holders().collect::<Vec<_>>(), [holder], "{}", timeline(world));
        }
    }

    /// Within `time`, `holder` alone has every group, and has announced every VIP.
    #[track_caller]
    pub fn assert_announced_within(&mut self, holder: usize, time: Nanos) {
        let activities = self.record(time);
        self.assert_holder_after(holder, 0);
        for (world, activity) in self.0.iter().zip(activities) {
            let announced: BTreeSet<u16> = activity.announced.iter().map(|vip| vip.0).collect();
            assert_eq!(announced.len(), usize::from(world.setup.vips), "{}", timeline(world));
            assert_eq!(world.wire.last_announcer, Some(holder), "{}", timeline(world));
        }
    }
}

fn timeline(world: &World) -> String {
    world.timeline.as_deref().unwrap_or_default().join("\n")
}

#[test]
fn p9_holds_for_the_port_at_rest() {
    for (count, vips) in [(2, 32), (3, 1), (6, 32), (8, 1), (32, 2)] {
        for (machines, before) in [(1, &[][..]), (3, &[]), (3, &[NO_UDP])] {
            let setup = Setup { vips, gateway: true, drift: 500, ..Setup::of(machines) };
            let mut groups = Groups::settled(&setup, count, 0, before);
            assert!(groups.check_frames_at_rest(75 * SECOND));
            groups.assert_holder_after(0, 0);
        }
    }
}

#[test]
fn p9_holds_for_the_port_when_another_standby_becomes_the_successor() {
    let mut groups = Groups::settled(&Setup { gateway: true, ..Setup::of(3) }, 32, 0, &[]);
    groups.run_until(groups.now() + 160 * SECOND);
    groups.inject(Fault::Drain(1, true));
    assert!(groups.check_frames_at_rest(10 * SECOND));
    groups.assert_holder_after(0, 0);
}

#[test]
fn p9_holds_for_a_trunk_at_rest() {
    for count in [2, 3, 4, 7, 8] {
        let setup = Setup { vips: 4, network: Network::Trunk, drift: 500, ..Setup::of(3) };
        let mut groups = Groups::settled(&setup, count, 0, &[]);
        assert!(groups.check_frames_at_rest(40 * SECOND));
        groups.assert_holder_after(0, 0);
    }
}

#[test]
fn p9_holds_for_the_port_while_no_node_may_take_the_vips() {
    let mut groups = Groups::started(&Setup { witness: Some(0), ..Setup::of(1) }, 32, 0, &[]);
    groups.run_until(10 * SECOND);
    assert!(groups.check_frames_at_rest(20 * SECOND));
    assert_eq!(groups.broken().map(timeline), None);
}

#[test]
fn p9_holds_for_256_groups_whose_holders_are_split_between_two_nodes() {
    let mut groups = Groups::settled(&Setup { gateway: true, ..Setup::of(2) }, 256, 0, &[]);
    for world in groups.0.iter_mut().step_by(2) {
        world.inject(Fault::Move { asked_on: 0, to: None });
    }
    groups.run_until(groups.now() + 3 * SECOND);
    assert!(groups.check_frames_at_rest(65 * SECOND));
    assert_eq!(groups.broken().map(|world| &world.checker.broken), None);
    assert!(groups.0.iter().enumerate().all(|(index, world)| world.holders().eq([1 - index % 2])));
}

#[test]
fn on_a_lone_node_256_groups_keep_p9_and_wake_together() {
    let mut groups = Groups::settled(&Setup { gateway: true, ..Setup::of(1) }, 256, 0, &[]);
    assert!(groups.check_frames_at_rest(70 * SECOND));
    let wakeups: Vec<_> = groups.record(10 * SECOND).into_iter().flat_map(|activity| activity.wakeups).collect();
    let instants: BTreeSet<_> = wakeups.iter().collect();
    assert!((2560..3000).contains(&wakeups.len()), "{} wake-ups in 10 s", wakeups.len());
    assert!(instants.len() <= 500, "{} instants in 10 s", instants.len());
    groups.assert_holder_after(0, 0);
}

#[test]
fn p9_holds_while_a_foreign_host_has_every_vip_and_they_are_all_taken_when_it_goes() {
    let mut groups = Groups::new(&Setup { gateway: true, ..Setup::of(2) }, 64, 0);
    [Fault::PowerOn(0), Fault::PowerOn(1), Fault::Start(0, Program::Vipd)].into_iter().for_each(|it| groups.inject(it));
    let foreign = Vip { ends: NEVER, is_vipds: false, is_stuck: false };
    groups.0.iter_mut().for_each(|world| world.set_vip(1, Some(foreign)));
    groups.assert_holder_after(1, 5 * SECOND);
    assert!(groups.check_frames_at_rest(150 * SECOND));
    groups.inject(Fault::PowerOff(1));
    groups.assert_announced_within(0, 1500 * MS);
}

#[test]
fn six_groups_of_32_vips_start_within_five_seconds() {
    for seed in 0..8 {
        let setup = Setup { vips: 32, gateway: seed % 2 == 0, ..Setup::of(2) };
        Groups::started(&setup, 6, seed, &[]).assert_announced_within(0, 4800 * MS);
    }
}

#[test]
fn a_planned_stop_moves_the_groups_one_after_another_and_each_within_p6() {
    let mut groups = Groups::settled(&Setup::of(2), 256, 0, &[]);
    groups.inject(Fault::Stop(0));
    for _ in 0..270 {
        let served_before = Vec::from_iter(groups.0.iter().map(|world| world.holders().eq([0])));
        groups.run_until(groups.now() + MS);
        let is_served = |world: &World| world.holders().eq(world.wire.last_announcer);
        let released = groups.0.iter().zip(served_before).filter(|(world, was)| *was && !world.holders().eq([0]));
        assert!(released.count() <= 3);
        // The groups move in order, so one that stayed unserved for 10 ms would leave more than this many behind.
        let unserved = Vec::from_iter((0..256).filter(|&index| !is_served(&groups.0[index])));
        let moved = groups.0.iter().filter(|world| !world.holders().eq([0])).count();
        assert!(unserved.first().is_none_or(|first| first + 10 > moved), "{unserved:?} of {moved}");
    }
    groups.assert_holder_after(1, 0);
}

#[test]
fn p6_bounds_the_takeover_of_every_vip_of_every_group() {
    // After a stop, a group is served until its turn comes. The test above bounds its outage.
    let cases: [(&[Fault], Fault, Nanos); 4] = [
        (&[], Fault::PowerOff(0), 350 * MS),
        (&[], Fault::Stop(0), 75 * MS),
        (&[NO_UDP], Fault::PowerOff(0), 1500 * MS),
        (&[NO_UDP], Fault::Stop(0), 75 * MS),
    ];
    for (before, fault, bound) in cases {
        for (count, vips, seeds) in [(2, 32, 4), (6, 32, 12), (64, 1, 2)] {
            for seed in 0..seeds {
                let setup = Setup { vips, ..Setup::of(2 + seed as usize % 2) };
                let mut groups = Groups::settled(&setup, count, seed, before);
                groups.inject(fault);
                groups.assert_announced_within(1, bound);
            }
        }
    }
}

#[test]
fn p6_holds_for_256_groups_and_just_after_a_start() {
    for (count, vips, after) in [(256, 1, 3 * SECOND), (6, 32, 5 * SECOND)] {
        let mut groups = Groups::started(&Setup { vips, ..Setup::of(2) }, count, 0, &[]);
        groups.assert_holder_after(0, after);
        groups.inject(Fault::PowerOff(0));
        groups.assert_announced_within(1, 350 * MS);
    }
}

#[test]
fn a_group_that_moves_by_itself_keeps_its_own_budget() {
    let mut groups = Groups::settled(&Setup { vips: 32, ..Setup::of(2) }, 6, 0, &[]);
    groups.0[0].inject(Fault::Move { asked_on: 0, to: None });
    groups.run_until(groups.now() + 30 * SECOND);
    let moved = &groups.0[0];
    assert_eq!((&moved.checker.broken, moved.checker.warned[1]), (&None, None));
    assert!(moved.holders().eq([1]));
}

#[test]
fn p2_every_group_has_one_holder_a_second_after_a_partition_heals() {
    for (before, healed) in [(&[][..], Block::Nothing), (&[NO_UDP], Block::Ip)] {
        for (seed, (count, vips)) in (0..6).zip([(3, 1), (6, 32), (32, 1)].into_iter().cycle()) {
            let mut groups = Groups::settled(&Setup { vips, ..Setup::of(3) }, count, seed, before);
            Fault::partition(1, Block::Everything).into_iter().for_each(|fault| groups.inject(fault));
            groups.run_until(groups.now() + 8 * SECOND);
            assert!(groups.0.iter().all(|world| world.holders().eq([0, 1])));
            Fault::partition(1, healed).into_iter().for_each(|fault| groups.inject(fault));
            groups.assert_announced_within(0, SECOND);
        }
    }
}

#[test]
fn a_release_without_slots_elects_with_this_one_in_either_role() {
    for (before, bound) in [(&[][..], 350 * MS), (&[NO_UDP], 1500 * MS)] {
        for earlier in [0, 1] {
            let setup = Setup { earlier_release: Some(earlier), ..Setup::of(2) };
            let mut groups = Groups::settled(&setup, 16, 0, before);
            groups.0.iter_mut().for_each(|world| world.checker.steady = true);
            groups.assert_holder_after(0, 30 * SECOND);
            for world in &mut groups.0 {
                assert_eq!(world.hosts[1].view(world.now).unwrap().waiting, None);
                world.checker.steady = false;
            }
            groups.inject(Fault::PowerOff(0));
            groups.assert_announced_within(1, bound);
        }
    }
}
