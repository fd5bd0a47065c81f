//! Restarts in place with another list of VIPs, and what a holder says about pre-emption.

use crate::election::{Event, VipIndex};
use crate::fault::Fault;
use crate::scenario::{NO_UDP, Scenario, with_quorum, with_store};
use crate::world::{Activity, MS, SECOND, Setup};

#[test]
fn a_holder_that_gains_a_vip_keeps_the_others_and_announces_all() {
    for (seed, setup) in (0..24).zip([Setup::of(3), with_store(3), with_quorum(3)].into_iter().cycle()) {
        let mut scenario = Scenario::settled(Setup { vips: 3, ..setup }, seed, &[]);
        scenario.0.checker.steady = true;
        scenario.0.activity = Some(Activity::default());
        scenario.inject(&[Fault::RestartInPlace(0)]);
        assert_eq!(scenario.holders_after(MS), [0]);
        scenario.0.deliver(0, Event::VipsChanged);
        assert_eq!(scenario.holders_after(4 * SECOND), [0]);
        let announced = scenario.0.activity.take().unwrap().announced;
        assert!((0..3).all(|vip| announced.contains(&VipIndex(vip))), "seed {seed}");
    }
}

#[test]
fn a_successor_probes_for_its_vips_again_once_the_holder_has_other_ones() {
    let outage = |seed, has_other_vips| {
        let mut scenario = Scenario::settled(Setup { vips: 3, ..Setup::of(2) }, seed, &[]);
        scenario.0.lists_differ = has_other_vips;
        assert_eq!(scenario.holders_after(200 * MS), [0]);
        scenario.inject(&[Fault::Move { asked_on: 0, to: Some(1) }]);
        scenario.outage()
    };
    for seed in 0..16 {
        assert!(outage(seed, false) < 10 * MS, "seed {seed}");
        // Each probe waits 30 ms for an answer.
        assert!((30 * MS..SECOND).contains(&outage(seed, true)), "seed {seed}");
    }
}

#[test]
fn a_holder_says_whether_it_would_take_the_vip_back() {
    for (preempt, before) in [(true, &[][..]), (true, &[NO_UDP]), (false, &[])] {
        let scenario = Scenario::settled(Setup { preempt, ..Setup::of(2) }, 0, before);
        let view = scenario.0.hosts[1].view(scenario.0.now).unwrap();
        assert_eq!(view.peers[0].report.wants, preempt);
    }
}
