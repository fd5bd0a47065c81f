//! Rules 11 and 12: faults that pass one way only, measured by what the client gets.

use crate::election::{LinkFault, LinkFaultKind, Outcome, VipIndex};
use crate::fault::{EVERYONE, Fault};
use crate::scenario::{NO_UDP, Scenario};
use crate::wire::{Block, Noise};
use crate::world::{MS, Nanos, SECOND, Setup};

const SEEDS: u64 = 24;
const HEAL: Fault = Fault::Block { from: EVERYONE, to: EVERYONE, block: Block::Nothing };

fn block_receiving(host: usize) -> Fault {
    Fault::Block { from: EVERYONE, to: 1 << host, block: Block::Everything }
}

fn block_sending(host: usize) -> Fault {
    Fault::Block { from: 1 << host, to: EVERYONE, block: Block::Everything }
}

/// Two and three nodes, with and without a gateway and a store, each in a few phases.
fn scenarios(before: &[Fault]) -> impl Iterator<Item = Scenario> {
    (0..SEEDS).map(|seed| {
        let setup = Setup { gateway: seed & 2 != 0, store: seed & 4 != 0, ..Setup::of(2 + seed as usize % 2) };
        Scenario::settled(setup, seed, before)
    })
}

impl Scenario {
    /// For how much of `time` the client gets no answer.
    fn unserved_during(&mut self, time: Nanos) -> Nanos {
        let mut is_unserved = || {
            self.holders_after(5 * MS);
            self.0.client_request().is_none()
        };
        (0..time / (5 * MS)).filter(|_| is_unserved()).count() as Nanos * 5 * MS
    }

    #[track_caller]
    fn assert_unserved_at_most(&mut self, bound: Nanos, time: Nanos) {
        let unserved = self.unserved_during(time);
        assert!(unserved <= bound, "the client got nothing for {} ms on {:?}", unserved / MS, self.0.setup);
    }

    fn reports(&self, reporter: usize, host: usize, kind: LinkFaultKind) -> bool {
        let fault = LinkFault { node: Setup::address(host), kind };
        self.0.hosts[reporter].view(self.0.now).unwrap().link_faults.contains(&fault)
    }
}

#[test]
fn a_deaf_standby_costs_the_client_nothing_but_the_time_to_counter_its_announcements() {
    for mut scenario in scenarios(&[]).chain(scenarios(&[NO_UDP])) {
        scenario.inject(&[block_receiving(1)]);
        scenario.assert_unserved_at_most(10 * MS, 80 * SECOND);
        assert!(scenario.reports(0, 1, LinkFaultKind::Deaf));
        scenario.inject(&[HEAL]);
        scenario.assert_unserved_at_most(0, 3 * SECOND);
        assert_eq!((scenario.holders_after(0), scenario.0.client_request()), (vec![0], Some(0)));
    }
}

#[test]
fn a_deaf_holder_is_replaced_within_a_second_or_three_without_udp() {
    for (before, bound) in [(&[][..], SECOND), (&[NO_UDP], 3 * SECOND)] {
        for mut scenario in scenarios(before) {
            scenario.inject(&[block_receiving(0)]);
            scenario.assert_unserved_at_most(bound, 80 * SECOND);
            scenario.inject(&[HEAL]);
            assert_eq!(scenario.holders_after(3 * SECOND).len(), 1);
            scenario.assert_unserved_at_most(0, 3 * SECOND);
        }
    }
}

#[test]
fn a_deaf_holder_does_not_win_the_client_back_wherever_its_announcements_fall() {
    for phase in 0..100 {
        for mut scenario in scenarios(&[]).take(4) {
            scenario.inject(&[Fault::Move { asked_on: 0, to: Some(1) }]);
            scenario.holders_after(SECOND + phase * 30 * MS);
            scenario.inject(&[block_receiving(1)]);
            let deadline = scenario.0.now + 2 * SECOND;
            while scenario.0.client_request().is_none_or(|server| server == 1) {
                assert!(scenario.0.now < deadline, "nobody took over");
                scenario.holders_after(MS);
            }
            scenario.assert_unserved_at_most(10 * MS, 4 * SECOND);
        }
    }
}

#[test]
fn a_deaf_standby_does_not_hinder_a_planned_move_or_a_failover() {
    for (fault, bound) in [(Fault::Stop(0), 10 * MS), (Fault::PowerOff(0), 850 * MS)] {
        for mut scenario in scenarios(&[]).filter(|scenario| scenario.0.hosts.len() == 3) {
            scenario.inject(&[block_receiving(1)]);
            scenario.holders_after(10 * SECOND);
            scenario.inject(&[fault]);
            scenario.assert_unserved_at_most(bound, 10 * SECOND);
        }
    }
}

#[test]
fn two_holders_that_both_hear_a_deaf_node_do_not_spend_their_frames_on_countering_each_other() {
    let between_holders = |block| Fault::Block { from: 0b101, to: 0b101, block };
    for phase in 0..30 {
        let mut scenario = Scenario::settled(Setup::of(3), phase, &[]);
        scenario.inject(&[block_receiving(1), between_holders(Block::Everything)]);
        assert_eq!(scenario.holders_after(4 * SECOND + phase * 50 * MS), [0, 1, 2]);
        scenario.inject(&[between_holders(Block::Nothing)]);
        assert_eq!(scenario.holders_after(SECOND).len(), 2);
    }
}

#[test]
fn a_standby_that_cannot_send_costs_nothing_and_takes_nothing_if_the_holder_sees_any_other_host() {
    for mut scenario in scenarios(&[]) {
        scenario.0.checker.steady = scenario.0.setup.gateway || scenario.0.hosts.len() > 2;
        scenario.inject(&[block_sending(1)]);
        scenario.assert_unserved_at_most(0, 30 * SECOND);
    }
}

#[test]
fn a_holder_that_cannot_send_yields_to_a_successor_that_sees_any_other_host() {
    for mut scenario in scenarios(&[]).filter(|it| it.0.setup.gateway || it.0.hosts.len() > 2) {
        scenario.inject(&[block_sending(0)]);
        scenario.assert_unserved_at_most(350 * MS, 6 * SECOND);
        assert_eq!(scenario.holders_after(0), [1]);
        scenario.inject(&[HEAL]);
        scenario.assert_unserved_at_most(0, 3 * SECOND);
        assert_eq!(scenario.holders_after(0), [1]);
    }
}

#[test]
fn a_lone_holder_whose_announcements_wait_for_the_budget_does_not_stay_deaf() {
    for vips in 1..=4 {
        let mut scenario = Scenario::settled(Setup { gateway: true, vips, ..Setup::of(1) }, 0, &[]);
        scenario.0.activity = Some(Default::default());
        scenario.holders_after(130 * SECOND);
        let announced = scenario.0.activity.take().unwrap().announced;
        assert!((0..vips).all(|vip| announced.contains(&VipIndex(vip))), "only {announced:?} of {vips}");
    }
}

#[test]
fn the_last_survivor_announces_even_if_the_gateway_fails_with_the_holder() {
    let mut scenario = Scenario::settled(Setup { gateway: true, ..Setup::of(2) }, 0, &[]);
    scenario.0.wire.gateway_is_silent = true;
    scenario.inject(&[Fault::PowerOff(0)]);
    scenario.assert_unserved_at_most(350 * MS, 10 * SECOND);
}

#[test]
fn a_node_whose_vip_is_filtered_passes_it_on_and_is_not_given_it_again() {
    for (before, bound) in [(&[][..], 1500 * MS), (&[NO_UDP], 3 * SECOND)] {
        for mut scenario in scenarios(before) {
            scenario.inject(&[Fault::FilterVip(1, true), Fault::Move { asked_on: 0, to: None }]);
            scenario.assert_unserved_at_most(bound, 10 * SECOND);
            assert!((0..scenario.0.hosts.len()).all(|host| scenario.reports(host, 1, LinkFaultKind::Unreachable)));

            let holder = scenario.holders_after(0)[0];
            scenario.inject(&[Fault::Drain(holder, true)]);
            scenario.assert_unserved_at_most(10 * MS, 40 * SECOND);
        }
    }
}

#[test]
fn a_holder_whose_vip_becomes_filtered_is_found_within_nine_seconds() {
    for mut scenario in scenarios(&[]) {
        scenario.inject(&[Fault::FilterVip(0, true)]);
        scenario.assert_unserved_at_most(9 * SECOND, 20 * SECOND);
    }
}

#[test]
fn a_repaired_node_is_cleared_once_a_move_or_a_failing_holder_has_tried_it() {
    for reason in [Fault::Move { asked_on: 0, to: Some(1) }, Fault::Service(0, Outcome::Down)] {
        let mut scenario = Scenario::settled(Setup::of(2), 0, &[]);
        scenario.inject(&[Fault::FilterVip(1, true), Fault::Move { asked_on: 0, to: None }]);
        assert_eq!(scenario.holders_after(5 * SECOND), [0]);
        scenario.inject(&[Fault::FilterVip(1, false), reason]);
        assert_eq!(scenario.holders_after(35 * SECOND), [1]);
        assert!(!scenario.reports(0, 1, LinkFaultKind::Unreachable));
    }
}

#[test]
fn random_loss_does_not_get_a_node_reported_as_unreachable() {
    for mut scenario in scenarios(&[]) {
        scenario.inject(&[Fault::Noise(Noise { loss_percent: 10, ..Noise::default() })]);
        scenario.holders_after(120 * SECOND);
        assert!((0..scenario.0.hosts.len()).all(|host| !scenario.reports(host, host, LinkFaultKind::Unreachable)));
    }
}
