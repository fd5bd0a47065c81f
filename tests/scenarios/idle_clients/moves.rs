//! Each way for a group to move, with every kind of client at once.

use std::thread::sleep;
use std::time::Instant;

use super::*;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fault {
    Stop,
    PowerLoss,
    Kill,
}

/// One test for each row: its name, the fault, and the lab in which it happens.
macro_rules! cases {
    ($($name:ident: $fault:ident, $lab:expr;)+) => {
        $(#[test]
        fn $name() {
            every_client_follows_the_vip(&$lab, Fault::$fault);
        })+
    };
}

cases! {
    a_planned_stop: Stop, plan().build();
    a_planned_stop_without_peer_udp: Stop, without_peer_udp();
    a_planned_stop_with_firewalls_on_the_nodes: Stop, with_firewalls(Tracking::Strict);
    a_power_loss: PowerLoss, plan().build();
    a_power_loss_with_a_key: PowerLoss, plan().peers().build();
    a_power_loss_with_firewalls_on_the_nodes: PowerLoss, with_firewalls(Tracking::Loose);
    a_power_loss_with_strict_firewalls_on_the_nodes: PowerLoss, with_firewalls(Tracking::Strict);
    kill_9: Kill, plan().build();
}

fn without_peer_udp() -> Lab {
    let lab = plan().build();
    lab.drop_udp_for_good();
    lab
}

fn with_firewalls(tracking: Tracking) -> Lab {
    let lab = plan().build();
    lab.nodes().iter().for_each(|node| node.drop_invalid_packets(tracking));
    lab
}

fn every_client_follows_the_vip(lab: &Lab, fault: Fault) {
    let (old, _servers) = (lab.node("a"), start_servers(&lab.nodes()));
    let (standbys, outside) = (lab.nodes_other_than(&old), outside_hosts(lab));
    lab.start_with_holder(&old);
    let mut clients = connect(&[outside, standbys.clone()].concat(), &TARGETS);
    // A planned move must not depend on the standbys having heard of a connection.
    if fault != Fault::Stop {
        replicate(&clients, &standbys);
    }
    if fault != Fault::PowerLoss {
        clients.extend(connect(std::slice::from_ref(&old), &TARGETS));
    }
    let survivors = if fault == Fault::PowerLoss { standbys } else { lab.nodes() };
    let bystanders = Vec::from_iter(survivors.iter().map(|node| connect_to_node(lab, node)));

    match fault {
        Fault::Stop => assert!(old.terminate().success()),
        Fault::PowerLoss => old.power_off(),
        Fault::Kill => old.kill(),
    }
    let new = lab.wait_for_holder_other_than(&old);
    if fault == Fault::Kill {
        let (own, others): (Vec<_>, Vec<_>) = clients.iter().partition(|client| client.host() == &old);
        assert_served_in_turn(others, &[&old, &new]);
        // No other node can reach a client whose own address was the VIP, so those wait for their daemon's restart.
        old.start();
        assert_served_in_turn(own, &[&old, &new]);
    }
    assert_served_in_turn(&clients, &[&old, &new]);
    for (node, clients) in survivors.iter().zip(&bystanders) {
        assert_served_in_turn(clients, &[node]);
    }
    lab.assert_never_two_answerers();
}

#[test]
fn a_move_there_and_back() {
    let lab = plan().build();
    let ([a, b, _], _servers) = (lab.each_node(), start_servers(&lab.nodes()));
    let hosts = [outside_hosts(&lab), lab.nodes()].concat();
    lab.start_with_holder(&a);
    let (clients, bystanders) = (connect(&hosts, &TARGETS), connect_to_node(&lab, &a));

    move_to(&lab, &a, &b);
    assert_served_in_turn(&clients, &[&a, &b]);
    move_to(&lab, &b, &a);
    assert_served_in_turn(&clients, &[&a, &b, &a]);
    lab.assert_holder_stays(&a);
    assert_served_in_turn(&clients, &[&a, &b, &a]);
    assert_served_in_turn(&bystanders, &[&a]);
}

#[test]
fn a_healed_partition_wakes_the_losers_clients_and_leaves_the_winners() {
    let lab = plan().build();
    let ([a, b, c], _servers) = (lab.each_node(), start_servers(&lab.nodes()));
    let (near_a, near_b) = (lab.client().clone(), remote_hosts(&lab));
    lab.start_with_holder(&a);
    // Each side needs a second node or the gateway, or its holder would count as deaf.
    let (staying, moving) = (connect(&[near_a.clone(), c.clone()], &TARGETS), connect(&near_b, &TARGETS));
    b.wait_until_replicated(staying.len() + moving.len());

    lab.partition([&a, &c, &near_a], [&b, lab.router()]);
    assert_served_in_turn(&moving, &[&a, &b]);
    lab.heal();
    lab.wait_until_held_by(&a);
    assert_served_in_turn(&moving, &[&a, &b, &a]);
    lab.assert_holder_stays(&a);
    assert_served_in_turn(&staying, &[&a]);
}

#[test]
fn ten_thousand_connections_are_reset_after_a_move_and_after_a_power_loss() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let ([a, b], far) = (lab.each_node(), lab.add_site("far").client);
    lab.start_with_holder(&a);

    let crowd = Crowd::connect(&far, &a, (VIP, PORT).into());
    move_to(&lab, &a, &b);
    wait_until_reset(crowd);

    // On another port, so that no connection is taken for one of the first crowd.
    let crowd = Crowd::connect(&far, &b, (VIP, PORT + 1).into());
    a.wait_until_replicated(CROWD);
    b.power_off();
    wait_until_reset(crowd);
    assert!(a.client_count("woken_total") >= CROWD);
    assert_eq!(a.client_count("dropped_total"), 0);
}

#[track_caller]
fn wait_until_reset(mut crowd: Crowd) {
    let start = Instant::now();
    while !crowd.is_all_reset() {
        assert!(start.elapsed() < TIMEOUT, "{} of {CROWD} connections were not reset", crowd.still_waiting());
        sleep(millis(20));
    }
}
