//! Switches, routers and other hosts that treat ARP and NDP in their own ways.

use std::time::Instant;

use crate::lab::*;

#[test]
fn a_router_that_heeds_only_one_form_of_gratuitous_arp_follows_a_move() {
    for ignored in ["request", "reply"] {
        let lab = Lab::with_nodes(["a", "b"]).start();
        let old = lab.settle();
        lab.assert_clients_reach(&old);
        lab.drop_frames(&format!("oifname client arp operation {ignored} arp saddr ip {VIP}"));
        old.terminate();
        lab.assert_clients_reach(&lab.wait_for_holder_other_than(&old));
    }
}

#[test]
fn announcements_are_repeated_for_more_than_ten_seconds() {
    let lab = Lab::with_nodes(["a"]).vips([VIP, VIP6]).build();
    let start = Instant::now();
    lab.start_all();
    let a = lab.wait_for_holder();
    for vip in [VIP, VIP6] {
        wait_until("a late announcement", || match lab.announcements(&a, vip, start)[..] {
            [first, .., last] => last.at - first.at > secs(10),
            _ => false,
        });
    }
    lab.assert_frame_budget_kept();
}

#[test]
fn a_switch_that_forgets_quickly_keeps_an_idle_holders_mac() {
    let lab = Lab::with_nodes(["a"]).start();
    let a = lab.wait_for_holder();
    lab.observer().pause();
    lab.client().ip(&format!("neighbour replace {VIP} lladdr {} dev eth0 nud permanent", a.mac()));
    lab.switch().ip("link set dev br0 type bridge ageing_time 300\nlink set dev a type bridge_slave flood off");

    // The gaps between announcements have outgrown the switch's three seconds by then.
    std::thread::sleep(secs(12));
    let (start, client) = (Instant::now(), lab.client().watching(VIP));
    client.assert_lost_nothing_since(start);
    client.wait_until_served_by(&a);
    client.assert_lost_nothing_since(start);
}

#[test]
fn ipv6_fails_over_on_a_switch_that_snoops_multicast() {
    let lab = Lab::with_nodes(["a", "b", "c"]).vips([VIP6]).build();
    let switch = lab.switch();
    switch.sysctl("net/ipv6/conf/br0/accept_dad", "0");
    switch.sysctl("net/ipv6/conf/br0/disable_ipv6", "0");
    switch.ip("link set dev br0 type bridge mcast_query_response_interval 50 mcast_startup_query_interval 100");
    switch.ip("link set dev br0 type bridge mcast_snooping 1 mcast_querier 1");
    wait_until("the switch has learnt the nodes' groups", || {
        switch.run(switch.command("bridge").args(["mdb", "show"])).stdout.contains("port c grp ff02::1:ff00:d")
    });
    lab.drop_udp();
    lab.start_all();
    let old = lab.settle();
    lab.assert_clients_reach(&old);

    old.power_off();
    let successor = lab.wait_for_holder_other_than(&old);
    lab.assert_clients_reach(&successor);
    lab.client().ip("neighbour flush dev eth0");
    lab.assert_clients_reach(&successor);
    lab.assert_never_two_answerers();
}

#[test]
fn an_address_in_use_is_not_taken_until_its_owner_gives_it_up() {
    for (vip, copy) in [(VIP, format!("{VIP}/32 dev eth0")), (VIP6, format!("{VIP6}/128 dev eth0 nodad"))] {
        let lab = Lab::with_nodes(["a", "b"]).vips([vip]).build();
        let owner = lab.client();
        owner.ip(&format!("address add {copy}"));
        lab.start_all();
        lab.node("a").wait_for_status(&owner.mac().to_string());
        lab.assert_holder_stays(owner);

        owner.ip(&format!("address del {copy}"));
        lab.wait_for_holder_other_than(owner);
        lab.assert_promises_kept();
    }
}

/// kube-proxy's IPVS mode puts Service addresses on a link of every node, where the kernel answers ARP for them.
#[test]
fn standbys_that_answer_for_the_vip_are_reported_with_the_fix() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    for node in lab.nodes() {
        node.ip(&format!("address add {VIP}/32 dev lo"));
    }
    let start = Instant::now();
    lab.start_all();
    let announced = |node: &Host| !lab.announcements(node, VIP, start).is_empty();
    let holder = wait_for("a node announces the VIP", || lab.nodes().into_iter().find(announced));
    holder.wait_for_status("strictARP");
    assert_eq!(lab.nodes().into_iter().filter(announced).count(), 1);
    assert!(lab.nodes().iter().all(|node| node.ip("address show dev lo").contains(&VIP.to_string()))); // P8
    lab.assert_frame_budget_kept();
}

fn answer_all_arp(host: &Host) {
    host.sysctl("net/ipv4/ip_forward", "1");
    host.sysctl("net/ipv4/conf/eth0/proxy_arp_pvlan", "1");
}

#[test]
fn proxy_arp_on_a_standby_is_reported_and_does_not_keep_the_vip_down() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    lab.observer().pause();
    answer_all_arp(&b);
    lab.start_all();
    wait_until("a node has the VIP", || a.has_address(VIP) || b.has_address(VIP));
    wait_until("a has the VIP", || a.has_address(VIP) || b.vipd(["move", "a"]).succeeded());
    a.wait_for_status(&b.mac().to_string());
    assert!(!b.has_address(VIP));
    assert!(lab.busiest_second(&a).len() <= FRAME_BUDGET);
    // b's kernel answers every question on the link, which vipd cannot limit.
    assert!(lab.busiest_second(&b).iter().filter(|frame| frame.to != a.mac()).count() <= FRAME_BUDGET);
}

#[test]
fn proxy_arp_on_the_gateway_hinders_neither_the_start_nor_a_failover() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    lab.observer().pause();
    answer_all_arp(lab.router());
    lab.start_all();
    let old = wait_for("a node has the VIP", || lab.nodes().into_iter().find(|node| node.has_address(VIP)));
    let other = lab.nodes_other_than(&old).remove(0);
    other.wait_for_status(&format!("held by {old}"));

    old.power_off();
    wait_until("the other has the VIP", || other.has_address(VIP));
    lab.assert_frame_budget_kept();
}

#[test]
fn proxy_arp_on_another_host_is_overcome_by_ignoring_its_mac() {
    let lab = Lab::with_nodes(["a"]).build();
    let (a, proxy) = (lab.node("a"), lab.client().mac().to_string());
    lab.observer().pause();
    answer_all_arp(lab.client());
    lab.client().sysctl("net/ipv4/neigh/eth0/proxy_delay", "0");
    a.start();
    a.wait_for_status(&format!("{proxy} answers for the VIP"));
    a.doctor("").assert_says(&[&format!("--ignore-mac {proxy}")]);
    assert!(!a.has_address(VIP));

    a.terminate();
    a.start_with(["--ignore-mac", &proxy]);
    wait_until("a has the VIP", || a.has_address(VIP));
}
