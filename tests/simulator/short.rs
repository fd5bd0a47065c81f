//! Short schedules: a few faults in quick succession, on a copy of a cluster that a whole run has led up to.
//!
//! Most of a whole run is rest, while races need faults that fall within milliseconds of each other. A short schedule
//! checks the same promises at every step, but only until shortly after its last fault. Few go on to settle.

use std::cell::RefCell;
use std::iter;

use crate::fault::Step;
use crate::groups::Groups;
use crate::plan::{Plan, Profile};
use crate::random::Random;
use crate::seeds::{assert_promises_hold, cluster, play_plan};
use crate::world::{MS, NEVER, Nanos, SECOND};

const SCHEDULES_PER_ORIGIN: u64 = 100;
/// This covers a failover, and then the second that P2 and P9 are measured over.
const WATCHED_FOR: Nanos = 2 * SECOND;
/// One schedule in so many plays every step that is left, and must settle as a whole run does.
const SETTLES_ONE_IN: u64 = 50;

/// A moment in a whole run. The plan has the steps that are still to come.
#[derive(Clone)]
struct Origin {
    plan: Plan,
    groups: Groups,
}

impl Origin {
    /// Passes over runs that have already broken a promise, so that what a short schedule finds is its own.
    fn numbered(number: u64, explained: bool) -> Self {
        let mut random = Random::new(number);
        let mut origins = iter::repeat_with(|| Self::pick(&mut random, explained)).flatten();
        origins.find(|origin| origin.groups.broken().is_none()).expect("the origins never end")
    }

    /// The cluster has settled, or it is somewhere between its start and its last fault.
    fn pick(random: &mut Random, explained: bool) -> Option<Self> {
        let seed = random.next();
        let mut plan = Some(Plan::new(seed)).filter(|plan| plan.profile != Profile::Replacement)?;
        if plan.profile == Profile::Harmless || random.percent(50) {
            let groups = play_plan(plan.clone(), seed, 1, explained);
            plan.steps.clear();
            return Some(Self { plan, groups });
        }
        let moment = random.pick(&plan.steps).at + random.span(MS..6 * SECOND);
        let mut origin = Self { groups: cluster(&plan, seed, 1, explained), plan };
        origin.play_until(moment);
        origin.groups.run_until(moment);
        Some(origin)
    }

    fn play_until(&mut self, end: Nanos) {
        let due = self.plan.steps.partition_point(|step| step.at <= end);
        for Step { at, fault, .. } in self.plan.steps.drain(..due) {
            self.groups.run_until(at);
            if self.groups.broken().is_some() {
                return;
            }
            self.groups.inject(fault);
        }
    }

    fn play_short_schedule(mut self, seed: u64) -> Groups {
        let world = &mut self.groups.0[0];
        world.random = Random::new(seed);
        world.log(None, || format!("short schedule {seed} begins"));
        let end = self.plan.add_short_schedule(seed, world.now, world.holders().next()) + WATCHED_FOR;
        if seed.is_multiple_of(SETTLES_ONE_IN) {
            self.play_until(NEVER);
            self.groups.settle();
        } else {
            self.play_until(end);
            self.groups.run_until(end);
        }
        self.groups
    }
}

pub fn play(seed: u64, explained: bool) -> Groups {
    thread_local!(static LATEST: RefCell<Option<((u64, bool), Origin)>> = const { RefCell::new(None) });
    let key = (seed / SCHEDULES_PER_ORIGIN, explained);
    let origin = LATEST.with_borrow_mut(|latest| {
        latest.take_if(|(known, _)| *known != key);
        latest.get_or_insert_with(|| (key, Origin::numbered(key.0, explained))).1.clone()
    });
    origin.play_short_schedule(seed)
}

#[test]
fn no_short_schedule_breaks_a_promise() {
    assert_promises_hold(0..4000, play);
}

/// In this seed a late answer of an earlier holder once made its next one look like a proxy's.
#[test]
fn a_successor_that_stalls_just_after_its_take_is_not_taken_for_a_proxy() {
    assert_eq!(play(4_074_459, false).0[0].checker.broken, None);
}

#[test]
fn a_short_schedule_depends_on_its_seed_alone() {
    let timeline = |seed| play(seed, true).0.remove(0).timeline;
    let first = timeline(1);
    assert_ne!(timeline(2), first);
    assert_eq!(timeline(1), first);
}
