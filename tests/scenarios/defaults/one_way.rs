//! Faults that pass one way only, judged by what a client gets.

use std::net::IpAddr;
use std::time::Instant;

use crate::lab::*;

/// The first node holds the VIP. The observer is paused, as a client does not ask every 20 ms.
fn start(nodes: &[&str], vip: IpAddr) -> (Lab, Host, Host) {
    let lab = Lab::with_nodes(nodes.iter().copied()).vips([vip]).build();
    let (a, b) = (lab.node("a"), lab.node("b"));
    lab.start_with_holder(&a);
    lab.assert_clients_reach(&a);
    lab.observer().pause();
    lab.let_frame_budgets_refill();
    (lab, a, b)
}

/// Runs a scenario with two nodes and with three, on IPv4 and on IPv6.
fn in_each_lab(scenario: fn(&Lab, IpAddr, &Host, &Host)) {
    std::thread::scope(|scope| {
        for (nodes, vip) in [&["a", "b"][..], &["a", "b", "c"]].into_iter().flat_map(|it| [(it, VIP), (it, VIP6)]) {
            scope.spawn(move || {
                let (lab, a, b) = start(nodes, vip);
                scenario(&lab, vip, &a, &b);
            });
        }
    });
}

fn deafen(lab: &Lab, node: &Host) {
    lab.drop_frames(&format!("oifname {node}"));
}

/// As a cloud's port does when it has no allowed address pair.
fn drop_what_is_sent_from(lab: &Lab, node: &Host, vip: IpAddr) {
    let sources: &[&str] = if vip.is_ipv4() { &["ip saddr", "arp saddr ip"] } else { &["ip6 saddr"] };
    sources.iter().for_each(|source| lab.drop_frames(&format!("iifname {node} {source} {vip}")));
}

fn wait_for_server_other_than(lab: &Lab, vip: IpAddr, node: &Host) -> Host {
    let (since, client) = (Instant::now(), lab.client().watching(vip));
    wait_for("another node serves the client", || client.server_since(since).filter(|server| server != node))
}

fn assert_keeps_serving(lab: &Lab, vip: IpAddr, node: &Host) {
    let (since, client) = (Instant::now(), lab.client().watching(vip));
    std::thread::sleep(secs(4));
    client.assert_lost_nothing_since(since);
    assert_eq!(client.servers_since(since), std::slice::from_ref(node));
}

#[test]
fn a_standby_that_receives_nothing_does_not_take_the_clients_from_the_holder() {
    in_each_lab(|lab, vip, a, b| {
        deafen(lab, b);
        b.daemon().wait_for_log("holding");
        lab.assert_clients_reach(a);
        assert_keeps_serving(lab, vip, a);
        a.wait_for_status("hears no other node");
        b.wait_for_status("b hears no other node");

        lab.heal();
        wait_until("b lets go", || !b.has_address(vip));
        lab.assert_clients_reach(a);
        assert!(!a.daemon().log().contains("released"));
    });
}

#[test]
fn a_holder_that_receives_nothing_is_replaced() {
    in_each_lab(|lab, vip, a, _| {
        deafen(lab, a);
        let successor = wait_for_server_other_than(lab, vip, a);
        assert_keeps_serving(lab, vip, &successor);
        successor.daemon().wait_for_log("hears no other node");

        lab.heal();
        let holders = || lab.nodes().into_iter().filter(|node| node.has_address(vip)).collect::<Vec<_>>();
        let [holder] = wait_for("one holder is left", || <[Host; 1]>::try_from(holders()).ok());
        lab.assert_clients_reach(&holder);
    });
}

#[test]
fn a_node_whose_port_drops_the_vip_passes_it_on_and_is_named() {
    in_each_lab(|lab, vip, a, b| {
        drop_what_is_sent_from(lab, b, vip);
        // If b were slow to accept the VIP, a third node would get it, unless that one is drained.
        let third = lab.nodes().into_iter().nth(2);
        if let Some(c) = &third {
            c.vipd(["drain"]).expect_success();
            a.wait_for_status("drained");
        }
        a.terminate();
        third.iter().for_each(|c| drop(c.vipd(["undrain"]).expect_success()));
        b.daemon().wait_for_log("handed it over");
        if lab.nodes().len() == 2 {
            a.start();
        }
        let successor = wait_for_server_other_than(lab, vip, b);
        assert_keeps_serving(lab, vip, &successor);

        let fault = "could not be reached at the VIP";
        successor.daemon().wait_for_log(&format!("b ({}) {fault}", if vip.is_ipv4() { ipv4(12) } else { ipv6(12) }));
        b.daemon().wait_for_log(fault);
        for node in [b, &successor] {
            node.wait_for_status(&format!("b {fault}"));
        }
        successor.doctor("").assert_says(&["vip_unreachable", &format!("b {fault}")]);

        lab.heal();
        successor.vipd(["move", "b"]).expect_success();
        lab.assert_clients_reach(b);
        wait_until("b is cleared", || !b.vipd(["status"]).stdout.contains(fault));
    });
}

#[test]
fn a_port_that_drops_only_the_second_vip_is_found_too() {
    let second = ipv4(101);
    let lab = Lab::with_nodes(["a", "b"]).vips([VIP, second]).build();
    let [a, b] = lab.each_node();
    lab.start_with_holder(&a);
    drop_what_is_sent_from(&lab, &b, second);
    lab.settle();
    crate::commands::assert_fails(a.vipd(["move"]), 1, "did not stay there\n  The network drops");
    a.wait_for_status("b could not be reached at the VIP");
    lab.assert_clients_reach(&a);
}
