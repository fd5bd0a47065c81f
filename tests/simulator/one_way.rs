//! Rules 11 and 12: faults that pass one way only, judged by what the client gets.

use crate::election::{LinkFault, LinkFaultKind, Outcome};
use crate::fault::{EVERYONE, Fault};
use crate::rules::{NO_UDP, Story};
use crate::wire::{Block, Noise};
use crate::world::{MS, Nanos, SECOND, Setup};

const SEEDS: u64 = 24;
const HEAL: Fault = Fault::Block { from: EVERYONE, to: EVERYONE, block: Block::Nothing };

fn deafen(host: usize) -> Fault {
    Fault::Block { from: EVERYONE, to: 1 << host, block: Block::Everything }
}

fn mute(host: usize) -> Fault {
    Fault::Block { from: 1 << host, to: EVERYONE, block: Block::Everything }
}

/// Two and three nodes, with and without a gateway and a store, each in a few phases.
fn stories(before: &[Fault]) -> impl Iterator<Item = Story> {
    (0..SEEDS).map(|seed| {
        let setup = Setup { gateway: seed & 2 != 0, store: seed & 4 != 0, ..Setup::of(2 + seed as usize % 2) };
        Story::settled(setup, seed, before)
    })
}

impl Story {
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
    for mut story in stories(&[]).chain(stories(&[NO_UDP])) {
        story.suffer(&[deafen(1)]);
        story.assert_unserved_at_most(10 * MS, 80 * SECOND);
        assert!(story.reports(0, 1, LinkFaultKind::Deaf));
        story.suffer(&[HEAL]);
        story.assert_unserved_at_most(0, 3 * SECOND);
        assert_eq!((story.holders_after(0), story.0.client_request()), (vec![0], Some(0)));
    }
}

#[test]
fn a_deaf_holder_is_replaced_within_a_second_or_three_without_udp() {
    for (before, bound) in [(&[][..], SECOND), (&[NO_UDP], 3 * SECOND)] {
        for mut story in stories(before) {
            story.suffer(&[deafen(0)]);
            story.assert_unserved_at_most(bound, 80 * SECOND);
            story.suffer(&[HEAL]);
            assert_eq!(story.holders_after(3 * SECOND).len(), 1);
            story.assert_unserved_at_most(0, 3 * SECOND);
        }
    }
}

#[test]
fn a_deaf_standby_does_not_hinder_a_planned_move_or_a_failover() {
    for (fault, bound) in [(Fault::Stop(0), 10 * MS), (Fault::PowerOff(0), 850 * MS)] {
        for mut story in stories(&[]).filter(|story| story.0.hosts.len() == 3) {
            story.suffer(&[deafen(1)]);
            story.holders_after(10 * SECOND);
            story.suffer(&[fault]);
            story.assert_unserved_at_most(bound, 10 * SECOND);
        }
    }
}

#[test]
fn a_mute_standby_costs_nothing_and_takes_nothing_if_the_holder_hears_any_other_host() {
    for mut story in stories(&[]) {
        story.0.referee.steady = story.0.setup.gateway || story.0.hosts.len() > 2;
        story.suffer(&[mute(1)]);
        story.assert_unserved_at_most(0, 30 * SECOND);
    }
}

#[test]
fn the_last_survivor_announces_even_if_the_gateway_fails_with_the_holder() {
    let mut story = Story::settled(Setup { gateway: true, ..Setup::of(2) }, 0, &[]);
    story.0.wire.gateway_is_silent = true;
    story.suffer(&[Fault::PowerOff(0)]);
    story.assert_unserved_at_most(350 * MS, 10 * SECOND);
}

#[test]
fn a_node_whose_vip_is_filtered_passes_it_on_and_is_not_given_it_again() {
    for (before, bound) in [(&[][..], 1500 * MS), (&[NO_UDP], 3 * SECOND)] {
        for mut story in stories(before) {
            story.suffer(&[Fault::FilterVip(1, true), Fault::Move { asked_on: 0, to: None }]);
            story.assert_unserved_at_most(bound, 10 * SECOND);
            assert!((0..story.0.hosts.len()).all(|host| story.reports(host, 1, LinkFaultKind::Unreachable)));

            let holder = story.holders_after(0)[0];
            story.suffer(&[Fault::Drain(holder, true)]);
            story.assert_unserved_at_most(10 * MS, 40 * SECOND);
        }
    }
}

#[test]
fn a_holder_whose_vip_becomes_filtered_is_found_within_nine_seconds() {
    for mut story in stories(&[]) {
        story.suffer(&[Fault::FilterVip(0, true)]);
        story.assert_unserved_at_most(9 * SECOND, 20 * SECOND);
    }
}

#[test]
fn a_repaired_node_is_cleared_once_a_move_or_a_failing_holder_has_tried_it() {
    for reason in [Fault::Move { asked_on: 0, to: Some(1) }, Fault::Service(0, Outcome::Down)] {
        let mut story = Story::settled(Setup::of(2), 0, &[]);
        story.suffer(&[Fault::FilterVip(1, true), Fault::Move { asked_on: 0, to: None }]);
        assert_eq!(story.holders_after(5 * SECOND), [0]);
        story.suffer(&[Fault::FilterVip(1, false), reason]);
        assert_eq!(story.holders_after(35 * SECOND), [1]);
        assert!(!story.reports(0, 1, LinkFaultKind::Unreachable));
    }
}

#[test]
fn random_loss_does_not_get_a_node_reported_as_unreachable() {
    for mut story in stories(&[]) {
        story.suffer(&[Fault::Noise(Noise { loss_percent: 10, ..Noise::default() })]);
        story.holders_after(120 * SECOND);
        assert!((0..story.0.hosts.len()).all(|host| !story.reports(host, host, LinkFaultKind::Unreachable)));
    }
}
