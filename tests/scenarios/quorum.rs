//! `--require quorum`: one holder at most, even in a partition (P3). The observer reaches both sides of each.

use std::net::IpAddr;
use std::time::Instant;

use crate::lab::*;

fn start(vip: IpAddr) -> (Lab, Host, Vec<Host>) {
    start_with(vip, &[])
}

fn start_with(vip: IpAddr, flags: &[&str]) -> (Lab, Host, Vec<Host>) {
    let lab = Lab::with_nodes(["a", "b", "c"]).vips([vip]).quorum().flags(flags.iter().copied()).start();
    let holder = lab.settle();
    let standbys = lab.nodes_other_than(&holder);
    (lab, holder, standbys)
}

#[test]
fn a_holder_that_is_cut_off_lets_go_before_the_majority_takes_over() {
    for vip in [VIP, VIP6] {
        let (lab, old, majority) = start(vip);
        lab.partition([&old], &majority);
        let successor = lab.wait_for_holder_other_than(&old);
        old.wait_for_status("no majority");

        lab.heal();
        lab.assert_holder_stays(&successor);
        lab.assert_clients_reach(&successor);
        lab.assert_promises_kept();
    }
}

#[test]
fn a_holder_that_nobody_hears_lets_go_first() {
    let (lab, old, majority) = start(VIP);
    lab.let_frame_budgets_refill();
    lab.block([&old], &majority);
    lab.wait_for_holder_other_than(&old);
    lab.assert_promises_kept();
}

#[test]
fn a_holder_that_hears_nobody_lets_go_first() {
    let (lab, old, majority) = start(VIP);
    lab.block(&majority, [&old]);
    lab.wait_for_holder_other_than(&old);
    lab.assert_promises_kept();
}

#[test]
fn a_standby_that_is_cut_off_takes_nothing() {
    let (lab, holder, standbys) = start(VIP);
    let start = Instant::now();
    lab.partition([&standbys[0]], [&holder, &standbys[1]]);
    standbys[0].wait_for_status("no majority");
    lab.heal();
    lab.assert_holder_stays(&holder);
    lab.assert_held_since(&holder, start);
    lab.assert_promises_kept();
}

#[test]
fn stalled_peers_drop_nothing() {
    for vip in [VIP, VIP6] {
        // Frozen peers cannot confirm a holder that a busy machine has stalled too.
        let (lab, holder, standbys) = start_with(vip, &["--heartbeat", "500ms"]);
        let (start, client) = (Instant::now(), lab.client().watching(vip));
        standbys.iter().for_each(Host::freeze);
        lab.assert_holder_stays_for(&holder, secs(3));
        standbys.iter().for_each(Host::thaw);
        lab.assert_holder_stays(&holder);
        client.assert_lost_nothing_since(start);
        lab.assert_promises_kept();
    }
}

#[test]
fn a_stalled_holder_drops_nothing() {
    let (lab, holder, _) = start(VIP);
    let start = Instant::now();
    holder.freeze();
    lab.assert_holder_stays_for(&holder, secs(3));
    holder.thaw();
    lab.assert_holder_stays(&holder);
    lab.assert_held_since(&holder, start);
}

#[test]
fn a_frozen_holder_is_replaced_and_two_never_answer() {
    let (lab, frozen, _) = start(VIP);
    frozen.freeze();
    let successor = lab.wait_for_holder_other_than(&frozen);
    frozen.thaw();
    lab.assert_holder_stays(&successor);
    lab.assert_promises_kept();
}

#[test]
fn a_planned_move_needs_no_new_vote() {
    let (lab, old, _) = start(VIP);
    old.terminate();
    let successor = lab.wait_for_holder_other_than(&old);
    successor.daemon().wait_for_log("handed it over");
    lab.assert_holder_stays(&successor);
    lab.assert_promises_kept();
}

#[test]
fn a_lone_survivor_lets_go_says_why_and_recovers_with_a_majority() {
    let (lab, survivor, standbys) = start(VIP);
    standbys.iter().for_each(Host::power_off);
    lab.wait_until_vacant();
    survivor.wait_for_status("no majority");
    lab.assert_vacant_for(secs(1));

    standbys[0].power_on();
    standbys[0].start();
    lab.assert_clients_reach(&lab.wait_for_holder());
    lab.assert_promises_kept();
}

#[test]
fn seven_voters_replace_a_holder_that_has_just_announced() {
    let lab = Lab::with_nodes(["a", "b", "c", "d", "e", "f", "g"]).quorum().start();
    let old = lab.settle();
    lab.let_frame_budgets_refill();
    let since = Instant::now();
    wait_until("the holder repeats its announcement", || !lab.announcements(&old, VIP, since).is_empty());
    old.power_off();
    lab.assert_clients_reach(&lab.wait_for_holder_other_than(&old));
    lab.assert_promises_kept();
}
