//! Nodes that have no address on the VIP's link, that talk by another link, or that answer with another MAC.

use std::net::IpAddr;
use std::thread;

use crate::hooks::{RECORD, events, wait_for_events};
use crate::lab::*;

/// Joins two nodes by a link of their own, on which they are .1 and .2.
fn add_crossover(lab: &Lab, [a, b]: &[Host; 2]) {
    lab.cable((a, "cross"), (b, "cross"));
    a.ip("address add 10.9.0.1/24 dev cross");
    b.ip("address add 10.9.0.2/24 dev cross");
}

fn wait_for_udp(node: &Host) {
    wait_until(&format!("{node} has UDP with its peer"), || node.status()["groups"][0]["nodes"][1]["udp"] == true);
}

/// The nodes have no address on `eth0`. With `has_udp`, they must find a way to exchange datagrams.
fn fails_over_without_addresses(vips: &[IpAddr], has_udp: bool, prepare: fn(&Lab, &[Host; 2])) {
    let lab = Lab::with_nodes(["a", "b"]).vips(vips.to_vec()).flags(["--interface", "eth0"]).build();
    let nodes = lab.each_node();
    for node in &nodes {
        node.ip("address flush dev eth0 scope global");
    }
    let assert_serves = |node: &Host| {
        node.ip("route replace 192.0.2.0/24 dev eth0\nroute replace 2001:db8::/64 dev eth0");
        lab.assert_clients_reach(node);
    };
    prepare(&lab, &nodes);
    lab.start_all();
    let first = lab.settle();
    assert_serves(&first);
    if has_udp {
        wait_for_udp(&first);
    } else {
        first.wait_for_status("no IPv4 address of its own");
    }
    first.vipd(["move"]).expect_success();
    let second = lab.wait_for_holder_other_than(&first);
    assert_serves(&second);
    second.kill();
    lab.wait_until_held_by(&first);
    assert_serves(&first);
    lab.assert_promises_kept();
}

#[test]
fn nodes_without_an_address_on_the_link_go_by_that_of_another() {
    fails_over_without_addresses(&[VIP, VIP6], true, add_crossover);
}

#[test]
fn nodes_without_an_ipv6_address_go_by_their_link_local_one() {
    fails_over_without_addresses(&[VIP6], true, |_, _| {});
}

#[test]
fn nodes_whose_only_address_is_the_same_on_all_make_one_up() {
    let lab = Lab::with_nodes(["a", "b"]).flags(["--interface", "eth0"]).build();
    for node in lab.nodes() {
        node.ip("-4 address flush dev eth0");
        node.ip("link add name nat up type veth peer name far\nlink set dev far up\naddress add 10.0.2.15/24 dev nat");
    }
    lab.start_all();
    let first = lab.settle();
    first.power_off();
    lab.wait_for_holder_other_than(&first);
    lab.assert_promises_kept();
}

#[test]
fn nodes_with_no_address_at_all_still_elect() {
    fails_over_without_addresses(&[VIP], false, |_, _| {});
}

#[test]
fn a_node_that_is_not_configured_yet_gives_the_vip_to_one_that_is() {
    let lab = Lab::with_nodes(["a", "b"]).flags(["--interface", "eth0"]).build();
    let [a, b] = lab.each_node();
    a.ip("address flush dev eth0 scope global");
    a.start();
    a.wait_for_status("no address of its own");
    lab.wait_until_held_by(&a);
    b.start();
    lab.wait_until_held_by(&b);
    a.configure_link();
    wait_for_udp(&a);
    lab.assert_holder_stays(&b);
    lab.assert_promises_kept();
}

#[test]
fn peers_on_a_heartbeat_link_fail_over_with_it_and_without_it() {
    let flags = ["--peers", "10.9.0.1,10.9.0.2", "--key-file", "key"];
    let lab = Lab::with_nodes(["a", "b"]).flags(flags).flags(CHECK_SERVICE).build();
    let nodes = lab.each_node();
    add_crossover(&lab, &nodes);
    let [a, b] = &nodes;
    let (on_a, on_b) = (a.serve(), b.serve());
    lab.start_with_holder(a);
    wait_for_udp(a);
    drop(on_a);
    lab.wait_until_held_by(b);

    let _on_a = a.serve();
    a.ip("link set dev cross down");
    lab.assert_holder_stays(b);
    drop(on_b);
    lab.wait_until_held_by(a);
    lab.assert_promises_kept();

    // Heartbeats go on while the holder's port on the VIP's link is dead.
    let _on_b = b.serve();
    a.ip("link set dev cross up");
    wait_for_udp(a);
    a.cut_off();
    lab.wait_until_held_by(b);
    assert!(!a.has_address(VIP));
}

#[test]
fn peers_on_different_subnets_run_their_hooks_in_turn() {
    let lab = Lab::with_nodes([""; 0]).flags(RECORD).flags(CHECK_SERVICE).build();
    let [a, b] = ["a", "b"].map(|name| lab.add_host_behind(lab.router(), name));
    let peers = [&a, &b].map(|node| lab.addresses_behind(node)[0].to_string()).join(",");
    let flags = ["--peers", &peers, "--key-file", "key"];
    let (on_a, _on_b) = (a.serve(), b.serve());
    a.start_with(flags);
    wait_for_events(&lab, &a, "gained");
    b.start_with(flags);
    wait_for_events(&lab, &b, "lost");
    thread::sleep(secs(1));
    drop(on_a);
    wait_for_events(&lab, &b, "lost gained");
    wait_for_events(&lab, &a, "gained lost");

    let _on_a = a.serve();
    b.kill();
    wait_until("a has the VIP", || a.has_address(VIP));
    assert!(!b.has_address(VIP));
    assert_eq!(events(&lab, &b), "lost gained");
}

#[test]
fn a_quorum_on_different_subnets_waits_for_a_killed_holders_address_with_echoes_or_without() {
    let fail_over = |blocks_echoes: bool| {
        let lab = Lab::with_nodes([""; 0]).flags(["--require", "quorum", "--key-file", "key"]).build();
        let nodes = ["a", "b", "c"].map(|name| lab.add_host_behind(lab.router(), name));
        let peers = nodes.each_ref().map(|node| lab.addresses_behind(node)[0].to_string()).join(",");
        for node in &nodes {
            node.sysctl("net/ipv4/icmp_echo_ignore_all", if blocks_echoes { "1" } else { "0" });
            node.start_with(["--peers", &peers]);
        }
        let holder = wait_for("a node has the VIP", || nodes.iter().find(|node| node.has_address(VIP)));
        let standbys = Vec::from_iter(nodes.iter().filter(|node| *node != holder));
        standbys.iter().for_each(|node| node.daemon().wait_for_log("standing by"));
        if blocks_echoes {
            standbys[0].wait_for_status("answers no ICMP echo");
            standbys[0].doctor("").assert_only("echo_blocked", &["ICMP echo"]);
        }
        holder.kill();
        wait_until("a standby has the VIP", || standbys.iter().any(|node| node.has_address(VIP)));
        assert!(!holder.has_address(VIP));
    };
    thread::scope(|scope| [false, true].map(|blocks_echoes| _ = scope.spawn(move || fail_over(blocks_echoes))));
}

#[test]
fn an_answer_from_a_peers_second_port_on_the_lan_is_no_conflict() {
    let lab = Lab::with_nodes(["a", "b"]).vips([VIP, ipv4(101)]).build();
    let [a, b] = lab.each_node();
    lab.cable((lab.switch(), "a2"), (&a, "eth1"));
    lab.switch().ip("link set dev a2 master br0");
    // As with a balance-alb bond, every answer names the second port.
    let mac = "02:00:00:00:01:0b";
    a.ip(&format!("link set dev eth1 address {mac}"));
    lab.switch().nft(&format!("add rule bridge lab faults iifname a arp operation reply arp saddr ether set {mac}"));
    a.start().wait_for_log("holding");
    let standby = b.start();
    standby.wait_for_log("standing by");
    thread::sleep(secs(6));
    let log = standby.log() + &a.daemon().log();
    assert!(!log.contains("--ignore-mac") && !log.contains("released") && !b.has_address(VIP), "{log}");
    assert_eq!(b.status()["groups"][0]["problems"], serde_json::json!([]));
    b.doctor("").assert_nothing();
}
