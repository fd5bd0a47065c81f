//! Who holds the VIP: survivors, priorities, pre-emption, restarts and nodes that hear each other badly.

use std::io::Read;
use std::net::IpAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use socket2::{Domain, Protocol, Socket, Type};

use crate::lab::*;

#[test]
fn the_last_survivor_holds_the_vip() {
    let lab = Lab::with_nodes(["a", "b", "c"]).start();
    let first = lab.settle();
    first.power_off();
    let second = lab.wait_for_holder_other_than(&first);
    second.power_off();
    let last = lab.wait_for_holder_other_than(&second);
    lab.assert_clients_reach(&last);
    lab.assert_promises_kept();
}

#[test]
fn a_node_that_loses_both_others_at_once_takes_the_vip() {
    let lab = Lab::with_nodes(["a", "b", "c"]).build();
    let [a, b, c] = lab.each_node();
    lab.start_with_holder(&a);
    lab.let_frame_budgets_refill();
    lab.drop_frames(&format!("iifname {{ {a}, {b} }}"));
    lab.wait_until_held_by(&c);
    // The frame budget does not hold for a kernel whose replies are being lost, as it is asked again.
    lab.assert_never_two_answerers();
    assert!(lab.busiest_second(&c).len() <= FRAME_BUDGET);
}

#[test]
fn seven_nodes_that_start_together_elect_one_holder_within_the_frame_budget() {
    let lab = Lab::with_nodes(["a", "b", "c", "d", "e", "f", "g"]).start();
    let holder = lab.settle();
    holder.kill();
    let successor = lab.wait_for_holder_other_than(&holder);
    lab.assert_holder_stays(&successor);
    lab.assert_promises_kept();
}

#[test]
fn health_outranks_priority_and_the_vip_does_not_move_back() {
    let lab = Lab::with_nodes(["a", "b"]).flags(CHECK_SERVICE).build();
    let [a, b] = lab.each_node();
    let (service, _other_service) = (a.serve(), b.serve());
    a.start_with(["--priority", "200"]);
    lab.wait_until_held_by(&a);
    b.start();
    lab.settle();

    drop(service);
    lab.wait_until_held_by(&b);
    let _service = a.serve();
    lab.assert_holder_stays_for(&b, secs(5));
    lab.assert_promises_kept();
}

#[test]
fn the_vip_is_held_even_when_no_node_is_ready() {
    let lab = Lab::with_nodes(["a", "b"]).flags(CHECK_SERVICE).start();
    let unready = lab.settle();
    lab.assert_holder_stays_for(&unready, secs(3));

    let other = lab.nodes_other_than(&unready).remove(0);
    let _service = other.serve();
    lab.wait_until_held_by(&other);
    lab.assert_promises_kept();
}

#[test]
fn the_highest_priority_succeeds_but_does_not_pre_empt() {
    // An offer lasts one heartbeat, and then goes to the next node.
    let lab = Lab::with_nodes(["a", "b", "c"]).flags(["--heartbeat", "500ms"]).build();
    let [a, b, c] = lab.each_node();
    a.start();
    lab.wait_until_held_by(&a);
    b.start();
    c.start_with(["--priority", "150"]);
    lab.settle();
    lab.assert_holder_stays_for(&a, secs(3));

    a.terminate();
    assert_eq!(lab.wait_for_holder_other_than(&a), c);
    lab.assert_promises_kept();
}

#[test]
fn a_higher_priority_pre_empts_after_its_delay_and_only_while_ready() {
    let lab = Lab::with_nodes(["a", "b"]).flags(CHECK_SERVICE).flags(["--preempt-after", "3s"]).build();
    let [a, b] = lab.each_node();
    let _service = a.serve();
    a.start();
    lab.wait_until_held_by(&a);
    b.start_with(["--priority", "150"]);
    lab.assert_holder_stays_for(&a, secs(5));

    let (ready, _service) = (Instant::now(), b.serve());
    lab.wait_until_held_by(&b);
    assert!(ready.elapsed() >= secs(3));
    a.daemon().wait_for_log("pre-empted");
    lab.assert_holder_stays_for(&b, secs(5));
    lab.assert_promises_kept();
}

#[test]
fn restarting_each_node_in_turn_leaves_the_vip_on_a_running_one() {
    let lab = Lab::with_nodes(["a", "b", "c"]).start();
    for node in lab.nodes().iter().cycle().take(6) {
        lab.settle();
        assert!(node.terminate().success());
        assert!(!node.has_address(VIP));
        lab.assert_clients_reach(&lab.wait_for_holder_other_than(node));
        lab.let_frame_budgets_refill();
        node.start();
    }
    lab.assert_promises_kept();
}

#[test]
fn a_daemon_that_is_killed_and_restarted_adopts_its_address() {
    let lab = Lab::with_nodes(["a", "b"]).start();
    let holder = lab.settle();
    let start = Instant::now();
    lab.let_frame_budgets_refill();
    holder.kill();
    holder.start();
    lab.assert_holder_stays_for(&holder, secs(7));
    lab.assert_held_since(&holder, start);
    lab.assert_promises_kept();
}

/// The holder is frozen between its heartbeats to b and to c. The second must not depose c when the holder wakes.
#[test]
fn a_holder_frozen_in_mid_sentence_does_not_finish_it() {
    let lab = Lab::with_nodes(["a", "b", "c"]).build();
    let [a, b, c] = lab.each_node();
    // With one core for both, and the daemon the lesser, a heartbeat wakes this test before the next is sent.
    let mut core = CpuSet::new();
    core.set(sched_getcpu());
    sched_setaffinity(None::<Pid>, &core).unwrap();
    let daemon = a.start().id().to_string();
    lab.wait_until_held_by(&a);
    b.start();
    lab.settle();
    c.start_with(["--priority", "200"]);
    lab.settle();

    assert!(Command::new("chrt").args(["--all-tasks", "--idle", "--pid", "0", &daemon]).status().unwrap().success());
    let mut tap = b.enter(|| Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP))).unwrap();
    let mut header = [0; 16];
    while header.last_chunk::<4>().copied().map(IpAddr::from) != Some(a.address()) {
        tap.read_exact(&mut header).unwrap();
    }
    a.freeze();
    let successor = lab.wait_for_holder_other_than(&a);
    a.thaw();
    lab.assert_holder_stays(&successor);
}

#[test]
fn arp_alone_keeps_one_holder_and_status_names_the_block() {
    for (from, to) in [("{ a, b }", "{ a, b }"), ("a", "b"), ("b", "a")] {
        let lab = Lab::with_nodes(["a", "b"]).build();
        let [a, b] = lab.each_node();
        lab.start_with_holder(&a);
        let start = Instant::now();
        lab.drop_frames(&format!("iifname {from} oifname {to} ether type != arp"));
        a.wait_for_status("UDP");
        b.wait_for_status("UDP");
        lab.assert_held_since(&a, start);

        a.terminate();
        lab.wait_until_held_by(&b);
        lab.assert_promises_kept();
    }
}

#[test]
fn a_standby_that_alone_cannot_hear_the_holder_defers_to_one_that_can() {
    // A claim waits about one heartbeat for an objection.
    let lab = Lab::with_nodes(["a", "b", "c"]).flags(["--heartbeat", "500ms"]).build();
    let [a, b, _] = lab.each_node();
    lab.start_with_holder(&a);
    lab.let_frame_budgets_refill();
    lab.block([&a], [&b]);
    b.daemon().wait_for_log("still hears the holder");
    lab.assert_holder_stays_for(&a, secs(3));
    lab.assert_promises_kept();
}

#[test]
fn a_node_whose_port_is_not_forwarding_yet_does_not_take_the_vip() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    a.start();
    lab.wait_until_held_by(&a);
    b.cut_off();
    b.start();
    b.wait_for_status("may not be forwarding");
    lab.assert_holder_stays(&a);

    b.reconnect();
    assert_eq!(lab.settle(), a);
    lab.assert_promises_kept();
}

#[test]
fn listed_peers_that_are_absent_do_not_break_the_frame_budget() {
    let peers: Vec<_> = (11..=12).chain(200..210).map(|host| ipv4(host).to_string()).collect();
    let lab = Lab::with_nodes(["a", "b"]).flags(["--peers", &peers.join(",")]).start();
    let holder = lab.settle();
    lab.assert_holder_stays_for(&holder, secs(6));
    lab.assert_frame_budget_kept();
}

#[test]
fn a_power_loss_is_survived_while_the_second_standby_is_stalled() {
    let lab = Lab::with_nodes(["a", "b", "c"]).build();
    let [a, b, c] = lab.each_node();
    lab.start_with_holder(&a);
    lab.let_frame_budgets_refill();
    c.freeze();
    lab.assert_holder_stays_for(&a, secs(1));
    a.power_off();
    lab.wait_until_held_by(&b);
    // The old holder's last heartbeats are still in its socket.
    c.thaw();
    lab.assert_holder_stays(&b);
    lab.assert_promises_kept();
}

#[test]
fn a_standby_that_wakes_to_two_holders_that_do_not_hear_each_other_leaves_the_first() {
    let lab = Lab::with_nodes(["a", "b", "c"]).build();
    let [a, b, c] = lab.each_node();
    lab.start_with_holder(&a);
    lab.let_frame_budgets_refill();
    c.freeze();
    lab.partition([&a], [&b]);
    wait_until("both answer", || lab.answerers(VIP).len() == 2);
    c.thaw();
    lab.wait_until_held_by(&a);
    lab.assert_clients_reach(&a);
    lab.assert_holder_stays(&a);
}

#[test]
fn carrier_flaps_of_any_length_leave_one_holder_that_clients_reach() {
    let lab = Lab::with_nodes(["a", "b", "c"]).start();
    for millis in [0, 50, 120, 190, 300] {
        let holder = lab.settle();
        lab.let_frame_budgets_refill();
        holder.lose_carrier();
        std::thread::sleep(Duration::from_millis(millis));
        holder.regain_carrier();
        lab.let_frame_budgets_refill();
        lab.assert_clients_reach(&lab.wait_for_holder());
    }
    lab.assert_promises_kept();
}

#[test]
fn a_killed_holders_ipv6_vip_is_not_taken_while_it_outlives_the_ipv4_one() {
    let lab = Lab::with_nodes(["a", "b"]).vips([VIP, VIP6]).start();
    let old = lab.settle();
    old.kill();
    old.ip(&format!("address change {VIP}/32 dev eth0 valid_lft 4 preferred_lft 4"));
    old.ip(&format!("address change {VIP6}/128 dev eth0 nodad valid_lft 5 preferred_lft 0"));
    lab.assert_clients_reach(&lab.wait_for_holder_other_than(&old));
    lab.assert_promises_kept();
}
