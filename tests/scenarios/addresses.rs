//! The VIP among the node's links, addresses and routes, while other programs change them.

use std::io::{ErrorKind, Read};
use std::net::IpAddr;
use std::time::Instant;

use crate::lab::*;

fn lab_held_by_a(vip: IpAddr) -> (Lab, Host, Host) {
    let lab = Lab::with_nodes(["a", "b"]).vips([vip]).build();
    let [a, b] = lab.each_node();
    lab.start_with_holder(&a);
    (lab, a, b)
}

/// Adds the VIP for ever, as kube-vip does.
fn plant(node: &Host, vip: IpAddr) {
    node.ip(&format!("address add {vip} dev eth0 {}", if vip.is_ipv6() { "nodad" } else { "" }));
}

fn source_toward(node: &Host, destination: IpAddr) -> IpAddr {
    let route = node.ip(&format!("route get {destination}"));
    route.split_whitespace().skip_while(|word| *word != "src").nth(1).unwrap().parse().unwrap()
}

#[test]
fn a_permanent_leftover_is_cleared_when_another_node_holds_the_vip() {
    for vip in [VIP, VIP6] {
        let lab = Lab::with_nodes(["a", "b"]).vips([vip]).build();
        let [a, b] = lab.each_node();
        a.start();
        lab.wait_until_held_by(&a);
        plant(&b, vip);
        b.start();
        wait_until("the leftover is gone", || !b.has_address(vip));
        lab.assert_holder_stays(&a);
        lab.assert_clients_reach(&a);
    }
}

#[test]
fn a_permanent_leftover_is_adopted_with_no_gap_and_then_dies_with_the_daemon() {
    let lab = Lab::with_nodes(["a"]).vips([VIP, VIP6]).build();
    let a = lab.node("a");
    plant(&a, VIP);
    plant(&a, VIP6);
    let start = Instant::now();
    a.start().wait_for_log("on the link at start");
    lab.assert_held_since(&a, start);

    a.kill();
    lab.wait_until_vacant();
}

#[test]
fn a_deleted_vip_is_restored_and_announced_with_no_move() {
    for vip in [VIP, VIP6] {
        // A holder that a busy machine has just stalled for half a heartbeat lets go instead.
        let lab = Lab::with_nodes(["a", "b"]).vips([vip]).flags(["--heartbeat", "500ms"]).build();
        let [a, b] = lab.each_node();
        lab.start_with_holder(&a);
        let start = Instant::now();
        a.ip(&format!("address del {vip}/{} dev eth0", if vip.is_ipv4() { 32 } else { 128 }));
        lab.wait_until_held_by(&a);
        wait_until("a announces", || !lab.announcements(&a, vip, start).is_empty());
        lab.assert_holder_stays(&a);
        assert!(lab.announcements(&b, vip, start).is_empty());
        lab.assert_promises_kept();
    }
}

#[test]
fn a_restart_of_the_network_manager_moves_nothing() {
    // The slow heartbeat keeps a busy machine's `ip` quicker than the standby.
    let lab = Lab::with_nodes(["a", "b"]).flags(["--heartbeat", "500ms"]).build();
    let a = lab.node("a");
    lab.start_with_holder(&a);
    a.ip(&format!("address flush dev eth0\naddress add {}/24 dev eth0", a.address()));
    assert_eq!(lab.wait_for_holder(), a);
    lab.assert_holder_stays(&a);
    lab.assert_promises_kept();
}

#[test]
fn the_vip_waits_for_the_nodes_own_address_and_stays_behind_it() {
    let lab = Lab::with_nodes(["a"]).start();
    let a = lab.wait_for_holder();
    a.ip(&format!("address del {}/24 dev eth0", a.address()));
    wait_until("the VIP is gone too", || !a.has_address(VIP));
    a.wait_for_status("no address of its own");

    a.configure_link();
    lab.wait_until_held_by(&a);
    let addresses = a.ip("-4 -oneline address show dev eth0");
    assert!(addresses.lines().next().unwrap().contains(&format!("{}/24", a.address())), "{addresses}");
    assert_eq!(source_toward(&a, lab.client().address()), a.address());
}

#[test]
fn the_vip_is_never_the_source_of_the_nodes_own_traffic() {
    let lab = Lab::with_nodes(["a"]).vips([VIP, VIP6]).start();
    let a = lab.wait_for_holder();
    // The first of each is the VIP's closest neighbour, which the rule of the longest match would favour.
    for destination in [ipv6(101), "2001:db8:1::1".parse().unwrap()] {
        assert_eq!(source_toward(&a, destination), a.address6());
    }
    for destination in [ipv4(101), "198.51.100.1".parse().unwrap()] {
        assert_eq!(source_toward(&a, destination), a.address());
    }
}

#[test]
fn a_holder_whose_link_is_set_down_gives_way_and_a_daemon_waits_for_its_link() {
    let (lab, a, b) = lab_held_by_a(VIP);
    a.ip("link set dev eth0 down");
    lab.wait_until_held_by(&b);

    assert!(a.terminate().success());
    lab.let_frame_budgets_refill();
    a.start();
    a.wait_for_status("the link is down");
    a.configure_link();
    assert_eq!(lab.settle(), b);
    b.power_off();
    lab.wait_until_held_by(&a);
    lab.assert_promises_kept();
}

#[test]
fn a_daemon_follows_a_link_that_is_deleted_and_made_again() {
    let lab = Lab::with_nodes(["a"]).start();
    let a = lab.wait_for_holder();
    a.ip("link del dev eth0");
    lab.wait_until_vacant();
    a.plug_into(lab.switch());
    lab.wait_until_held_by(&a);
    lab.assert_clients_reach(&a);
}

#[test]
fn the_nodes_own_address_is_refused_as_a_vip_and_left_alone() {
    let lab = Lab::with_nodes(["a"]).vips([]).build();
    let a = lab.node("a");
    for (own, prefix) in [(a.address(), 24), (a.address(), 32), (a.address6(), 64), (a.address6(), 128)] {
        let nodad = if own.is_ipv6() { "nodad" } else { "" };
        a.ip(&format!("address flush dev eth0 scope global\naddress add {own}/{prefix} dev eth0 {nodad}"));
        let before = a.ip("address show dev eth0 scope global");

        let daemon = a.start_with(["--vip", &own.to_string()]);
        assert_eq!(daemon.wait_for_exit().code(), Some(2), "{own}/{prefix}");
        daemon.wait_for_log("own address");
        assert_eq!(a.ip("address show dev eth0 scope global"), before);
    }
}

#[test]
fn moves_during_dhcp_renewals_leave_no_route_behind() {
    let lab = Lab::with_nodes(["a", "b"]).vips([VIP, VIP6]).build();
    let routes = |node: &Host| node.ip("-4 route show") + &node.ip("-6 route show");
    let before: Vec<_> = lab.nodes().iter().map(routes).collect();
    lab.start_all();
    for _ in 0..4 {
        let holder = lab.settle();
        for node in lab.nodes() {
            node.ip(&format!("address replace {}/24 dev eth0 valid_lft 600 preferred_lft 600", node.address()));
        }
        lab.assert_holder_stays_for(&holder, millis(700));
        holder.vipd(["move"]).expect_success();
        lab.wait_for_holder_other_than(&holder);
        assert_eq!(lab.nodes().iter().map(routes).collect::<Vec<_>>(), before);
    }
    lab.assert_promises_kept();
}

#[test]
fn the_vip_goes_on_its_subnets_link_and_not_the_default_routes() {
    let lab = Lab::with_nodes(["a"]).build();
    let a = lab.node("a");
    lab.cable((&a, "uplink"), (lab.router(), "eth1"));
    a.ip("address add 198.51.100.2/24 dev uplink\nroute replace default via 198.51.100.1");
    a.start();
    lab.wait_until_held_by(&a);
    assert!(a.ip(&format!("-oneline address show to {VIP}")).contains("eth0"));
}

#[test]
fn links_are_found_whatever_their_names_and_a_wrong_name_lists_them() {
    let lab = Lab::with_nodes(["a", "b", "c"]).build();
    let [a, b, c] = lab.each_node();
    b.ip("link set dev eth0 down\nlink set dev eth0 name ens3 up");
    c.ip("link set dev eth0 down\nlink set dev eth0 name enp3s0 up");

    let mistaken = b.start_with(["--interface", "eth0"]);
    assert_eq!(mistaken.wait_for_exit().code(), Some(2));
    mistaken.wait_for_log("ens3");

    lab.start_with_holder(&a);
    for node in [&b, &c] {
        a.vipd(["move", &node.address().to_string()]).expect_success();
        lab.wait_until_held_by(node);
    }
}

#[test]
fn only_the_holder_raises_address_events_and_at_most_one_a_second() {
    let (lab, a, b) = lab_held_by_a(VIP);
    let start = Instant::now();
    let [on_holder, on_standby] =
        [&a, &b].map(|node| node.spawn(node.command("ip").args(["-4", "-o", "monitor", "address"])));
    lab.assert_holder_stays_for(&a, secs(6));
    let events = on_holder.log().lines().count() as u64;
    assert!((1..=start.elapsed().as_secs() + 1).contains(&events), "{events} events");
    assert_eq!(on_standby.log(), "");
}

#[test]
fn a_planned_move_ends_the_old_holders_own_connections_to_the_vip() {
    for vip in [VIP, VIP6] {
        let (lab, a, b) = lab_held_by_a(vip);
        let mut kubelet = a.connect(vip).unwrap();
        let mut remote = lab.client().connect(vip).unwrap();
        let mut unrelated = lab.client().connect(if vip.is_ipv4() { a.address() } else { a.address6() }).unwrap();

        a.vipd(["move"]).expect_success();
        lab.wait_until_held_by(&b);
        for end in [&mut kubelet.client_end, &mut remote.server_end] {
            end.set_read_timeout(Some(TIMEOUT)).unwrap();
            assert_ne!(end.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        }
        unrelated.server_end.set_nonblocking(true).unwrap();
        assert_eq!(unrelated.server_end.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert_eq!(a.connect(vip).unwrap().server, b);
    }
}

#[test]
fn an_ipv6_vip_works_after_a_move_that_overlaps_another_hosts_copy() {
    let (lab, a, b) = lab_held_by_a(VIP6);
    plant(lab.router(), VIP6);
    a.vipd(["move"]).expect_success();
    std::thread::sleep(secs(2));
    lab.router().ip(&format!("address del {VIP6}/128 dev eth0"));
    lab.wait_until_held_by(&b);
    lab.assert_clients_reach(&b);
}

#[test]
fn an_ipv6_leftover_that_failed_duplicate_detection_is_repaired() {
    let lab = Lab::with_nodes(["a"]).vips([VIP6]).build();
    let a = lab.node("a");
    plant(lab.router(), VIP6);
    a.ip(&format!("address add {VIP6}/128 dev eth0"));
    wait_until("detection has failed", || a.ip("address show dev eth0").contains("dadfailed"));
    lab.router().ip(&format!("address del {VIP6}/128 dev eth0"));

    a.start();
    lab.wait_until_held_by(&a);
    lab.assert_clients_reach(&a);
}

#[test]
fn both_families_move_together_twenty_times_with_the_metrics_port_taken() {
    let lab = Lab::with_nodes(["a", "b"]).vips([VIP, VIP6]).flags(["--metrics-address", "127.0.0.1:8080"]).build();
    let _squatters = lab.each_node::<2>().map(|node| node.serve());
    lab.start_all();
    let mut holder = lab.settle();
    for _ in 0..20 {
        holder.vipd(["move"]).expect_success();
        holder = lab.wait_for_holder_other_than(&holder);
        lab.assert_clients_reach(&holder);
    }
    lab.assert_promises_kept();
}

#[test]
fn replacing_a_leftover_that_leads_the_subnet_keeps_the_nodes_own_address() {
    let lab = Lab::with_nodes(["a"]).vips([VIP, VIP6]).build();
    let a = lab.node("a");
    // The kernel would now remove a subnet's other addresses along with its first.
    a.sysctl("net/ipv4/conf/all/promote_secondaries", "0");
    a.sysctl("net/ipv4/conf/eth0/promote_secondaries", "0");
    a.ip(&format!("address del {}/24 dev eth0", a.address()));
    a.ip(&format!("address add {VIP}/24 dev eth0 preferred_lft 0\naddress add {}/24 dev eth0", a.address()));
    a.ip(&format!("address add {VIP6}/64 dev eth0 nodad preferred_lft 0"));

    a.start().wait_for_log("on the link at start");
    lab.assert_holder_stays(&a);
    let addresses = a.ip("address show dev eth0");
    assert!(!addresses.contains(&format!("{VIP}/24")) && !addresses.contains(&format!("{VIP6}/64")), "{addresses}");
    a.terminate();
    assert!(a.has_address(a.address()) && a.has_address(a.address6()));
    let setting = a.enter(|| std::fs::read_to_string("/proc/sys/net/ipv4/conf/eth0/promote_secondaries").unwrap());
    assert_eq!(setting.trim(), "0");
}

#[test]
fn a_node_that_returns_with_another_mac_is_reached_and_a_permanent_entry_is_left_alone() {
    for vip in [VIP, VIP6] {
        let (lab, a, b) = lab_held_by_a(vip);
        let peer = if vip.is_ipv4() { b.address() } else { b.address6() };
        let entry = || a.ip(&format!("neighbour show to {peer} dev eth0"));
        let replace_b = |mac: &str| {
            b.kill();
            b.ip(&format!("link set dev eth0 address {mac}"));
            b.start();
            wait_until("a hears the new MAC", || a.status().to_string().contains(mac));
        };
        wait_until("a knows b's MAC", || entry().contains(&b.mac().to_string()));
        replace_b("02:00:00:00:01:01");
        wait_until("a uses the new MAC", || entry().contains("02:00:00:00:01:01"));

        a.ip(&format!("neighbour replace {peer} dev eth0 lladdr 02:00:00:00:01:01 nud permanent"));
        replace_b("02:00:00:00:01:02");
        lab.assert_holder_stays(&a);
        assert!(entry().contains("02:00:00:00:01:01 PERMANENT"), "{}", entry());
    }
}

#[test]
fn a_leftover_on_another_link_is_cleared_by_holder_and_standby_alike() {
    for (vip, own) in [(VIP, "198.51.100.2/24"), (VIP6, "2001:db8:1::2/64")] {
        let lab = Lab::with_nodes(["a", "b"]).vips([vip]).build();
        let [a, b] = lab.each_node();
        let nodad = if vip.is_ipv6() { "nodad" } else { "" };
        for node in [&a, &b] {
            lab.cable((node, "eth1"), (lab.router(), &format!("to-{node}")));
            node.ip(&format!("address add {own} dev eth1 {nodad}\naddress add {vip} dev eth1 {nodad}"));
            node.start();
            wait_until("the leftover is gone", || node.ip(&format!("address show dev eth1 to {vip}")).is_empty());
            assert!(node.ip("address show dev eth1").contains(own));
            lab.wait_until_held_by(&a);
        }
        assert!(!b.has_address(vip));
    }
}

#[test]
fn an_operators_copy_on_the_loopback_link_is_reported_and_kept() {
    let lab = Lab::with_nodes(["a"]).build();
    let a = lab.node("a");
    a.ip(&format!("address add {VIP} dev lo"));
    let daemon = a.start();
    daemon.wait_for_log("is also on lo");
    daemon.wait_for_log("holding");
    a.terminate();
    let copies = a.ip(&format!("-oneline address show to {VIP}"));
    assert!(copies.contains(": lo ") && !copies.contains("eth0"), "{copies}");
}

#[test]
fn a_vip_that_becomes_the_nodes_own_address_loses_only_vipds_copy() {
    for (vip, prefix) in [(VIP, 24), (VIP6, 64)] {
        let (lab, a, _) = lab_held_by_a(vip);
        lab.cable((&a, "eth1"), (lab.router(), "eth1"));
        a.ip(&format!("address add {vip}/{prefix} dev eth1"));
        a.daemon().wait_for_log("released");
        let copies = a.ip(&format!("-oneline address show to {vip}"));
        assert!(copies.contains("eth1") && !copies.contains("eth0"), "{copies}");
    }
}

/// Under OVN the asker may have taken the port's binding. Elsewhere it is one of many clients.
#[test]
fn solicitations_from_a_host_with_no_vipd_bring_announcements_but_no_flood() {
    let lab = Lab::with_nodes(["a"]).vips([VIP6]).start();
    let holder = lab.wait_for_holder();
    let (since, mut solicitations) = (Instant::now(), 0);
    while since.elapsed() < secs(4) || solicitations < 100 {
        lab.client().ip("neighbour flush dev eth0");
        lab.client().connect(VIP6).expect("the holder answers");
        solicitations += 1;
    }
    // A new holder announces seven times in its first minute anyway.
    wait_until("the holder announces for the client's sake", || lab.announcements(&holder, VIP6, since).len() > 7);
    let announcements = lab.announcements(&holder, VIP6, since).len() as u64;
    assert!(announcements <= 8 + 3 * (since.elapsed().as_secs() + 1), "{announcements} for {solicitations}");
}
