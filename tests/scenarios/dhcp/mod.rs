//! A group whose VIPs are leased from real DHCP servers.

mod beside_kube_vip;

use std::net::{IpAddr, UdpSocket};
use std::time::Instant;

use crate::keys::{NEW_KEY, OLD_KEY};
use crate::lab::*;
use crate::monitoring::wait_for_metric;

fn lab(nodes: &[&str], flags: &str) -> Lab {
    Lab::with_nodes(nodes.to_vec()).vips([]).flags(flags.split(' ')).build()
}

/// The server's leases for the name `api`.
fn leased(server: &DhcpServer) -> Vec<ServerLease> {
    server.leases().into_iter().filter(|lease| lease.client_id.ends_with("61:70:69")).collect()
}

fn addresses(server: &DhcpServer) -> Vec<IpAddr> {
    leased(server).iter().map(|lease| lease.address).collect()
}

/// The one node that answers for these addresses, if every running node is in its group.
#[track_caller]
fn holder_of(lab: &Lab, vips: &[IpAddr]) -> Option<Host> {
    lab.observer().watch_only(vips);
    let holder = lab.holder_of(*vips.first()?)?;
    let has_joined = |node: &Host| {
        node.status()["groups"][0]["vips"] == serde_json::json!(vips)
            && (*node == holder || node.hears(&holder, "holder") && holder.hears(node, "standby"))
    };
    let is_whole = vips.iter().all(|vip| lab.answerers(*vip) == [holder.mac()]);
    (is_whole && lab.nodes().iter().filter(|node| node.has_daemon()).all(has_joined)).then_some(holder)
}

#[track_caller]
fn settle_on(lab: &Lab, vips: &[IpAddr]) -> Host {
    wait_for(&format!("one node holds {vips:?}"), || holder_of(lab, vips))
}

/// Waits until the server has just this many leases for the group, and a node holds their addresses.
#[track_caller]
fn settle(lab: &Lab, server: &DhcpServer, count: usize) -> (Host, Vec<IpAddr>) {
    wait_for_within(secs(60), "one node holds the leased addresses", || {
        let vips = Some(addresses(server)).filter(|vips| vips.len() == count)?;
        Some((holder_of(lab, &vips)?, vips))
    })
}

#[track_caller]
fn wait_for_renewal(server: &DhcpServer) {
    let expires = || leased(server).first().map(|lease| lease.expires);
    let before = wait_for("the server has a lease", expires);
    wait_until("the IPv4 lease is renewed", || expires() > Some(before + 2));
}

#[track_caller]
fn assert_held_since(lab: &Lab, holder: &Host, since: Instant) {
    let rounds = lab.observer().rounds_since(since);
    assert!(!rounds.is_empty());
    assert_eq!(rounds.iter().find(|round| round.answerers != [holder.mac()]).map(|round| round.vip), None);
}

#[test]
fn the_lease_and_the_name_outlive_every_node_and_the_server() {
    let page = manual::Page::read("reference/dhcp.md");
    let example = &page.blocks("sh")[0];
    let lab = lab(&["a", "b"], example.trim().strip_prefix("vipd run ").unwrap());
    let mut server = DhcpServer::dnsmasq(&lab);
    // The nodes' own clients have these ports.
    let bind = |node: &Host| node.enter(|| ["0.0.0.0:68", "[::]:546"].map(|port| UdpSocket::bind(port).unwrap()));
    let _ports = Vec::from_iter(lab.nodes().iter().map(bind));
    lab.start_all();
    let (first, vips) = settle(&lab, &server, 2);
    assert_eq!(server.resolve(lab.client(), "api.lab.test"), vips);
    first.doctor("").assert_nothing();
    let is_saved = |family| lab.path(&format!("state-of-{first}/dhcp-api-{family}.json")).exists();
    wait_until("both leases are on the disk", || is_saved("IPv4") && is_saved("IPv6"));

    server.stop();
    first.power_off();
    let second = settle_on(&lab, &vips);
    // A new node has nothing on its disk, and learns the lease from the holder.
    let third = lab.add_node("c");
    third.start();
    settle_on(&lab, &vips);
    second.power_off();
    assert_eq!(settle_on(&lab, &vips), third);
    // A node that is alone has the lease on its disk.
    third.power_off();
    first.power_on();
    first.start();
    assert_eq!(settle_on(&lab, &vips), first);
    lab.client().watching(vips[0]).wait_until_served_by(&first);

    let since = Instant::now();
    server.start();
    wait_for_renewal(&server);
    assert_held_since(&lab, &first, since);
    wait_until("the server has the same leases", || addresses(&server) == vips);

    server.restart_with_pool(200..=200);
    let vips = [ipv4(200), vips[1]];
    wait_until("the name follows the address", || {
        first.has_address(vips[0]) && server.resolve(lab.client(), "api.lab.test").first() == Some(&vips[0])
    });
    first.kill();
    wait_until("the addresses end by themselves", || vips.iter().all(|vip| !first.has_address(*vip)));
    assert_eq!(first.ip("-oneline link show").lines().count(), 2);
}

#[test]
fn all_nodes_follow_a_changed_address_and_only_the_last_to_leave_releases_it() {
    let lab = lab(&["a", "b"], "--key-file key");
    let [a, b] = lab.each_node();
    let mut server = DhcpServer::kea(&lab, 20);
    for node in [&a, &b] {
        node.start_with(["--config", &lab.write(&format!("{node}.yaml"), "{dhcp: api, dhcp-family: dual}")]);
    }
    let (_, old) = settle(&lab, &server, 2);

    // A lease is followed whatever has become of the file, and a drain outlasts the address.
    a.vipd(["drain"]).expect_success();
    lab.write("b.yaml", "half an edit: [");
    server.restart_with_pool(200..=209);
    wait_until("the old addresses go", || old.iter().all(|vip| !a.has_address(*vip) && !b.has_address(*vip)));
    let new = wait_for("b holds what the server has leased in their place", || {
        let new = Vec::from_iter(addresses(&server).into_iter().filter(|vip| !old.contains(vip)));
        (new.len() == 2 && holder_of(&lab, &new)? == b).then_some(new)
    });
    assert_eq!(b.daemon().log().matches(&format!("leased {} ", old[1])).count(), 1);
    a.vipd(["undrain"]).expect_success();

    let reload = |node: &Host, settings: &str| {
        lab.write(&format!("{node}.yaml"), settings);
        node.vipd(["reload"]).expect_success();
    };
    let since = Instant::now();
    reload(&b, "{dhcp: api, dhcp-family: dual, priority: 7}");
    a.terminate();
    a.start_with(["--config", "a.yaml"]);
    let replaced = b.daemon();
    crate::rollout::replace(&b, &replaced, b.start_with(["--config", "b.yaml"]));
    settle_on(&lab, &new);
    assert_held_since(&lab, &b, since);
    reload(&b, "{vip: 192.0.2.100}");
    b.terminate();
    assert_eq!(settle_on(&lab, &new), a);
    assert!(!server.log().contains("RELEASE"));
    reload(&a, "{vip: 192.0.2.100}");
    wait_until("the leases are released", || addresses(&server).iter().all(|address| !new.contains(address)));
}

#[test]
fn after_a_key_rotation_a_new_node_learns_the_lease_with_the_new_key() {
    let lab = lab(&["a"], "--dhcp api --key-file mounted --key-rotation-delay 1s");
    let [a] = lab.each_node();
    let mut server = DhcpServer::dnsmasq(&lab);
    lab.write("mounted", OLD_KEY);
    a.start();
    let (_, vips) = settle(&lab, &server, 1);

    server.stop();
    lab.write("mounted", NEW_KEY);
    a.daemon().wait_for_log("the old key is no longer accepted");
    let b = lab.add_node("b");
    b.start();
    settle_on(&lab, &vips);
    a.power_off();
    assert_eq!(settle_on(&lab, &vips), b);
}

#[test]
fn nodes_that_start_together_share_one_lease_which_ends_when_nobody_renews_it() {
    let lab = lab(&["a", "b", "c"], "--dhcp api --dhcp-family dual --metrics-address :2112");
    let mut server = DhcpServer::kea(&lab, 20);
    lab.start_all();
    let (holder, vips) = settle(&lab, &server, 2);
    assert!(leased(&server).iter().all(|lease| lease.host_name == "api"), "{:?}", leased(&server));

    let since = Instant::now();
    server.restart_without_leases();
    wait_until("the server has the leases again", || addresses(&server) == vips);
    assert_held_since(&lab, &holder, since);

    server.stop();
    for node in lab.nodes() {
        node.wait_for_status("api has no DHCP lease for IPv4");
    }
    wait_until("nobody answers", || vips.iter().all(|vip| lab.answerers(*vip).is_empty()));
    wait_for_metric(&holder, r#"vipd_dhcp_lease_seconds{group="api",family="IPv4"} 0"#);
    holder.doctor("").assert_says(&["dhcp_lease", "has expired", "61:70:69"]);
    assert_eq!(holder.vipd(["holds"]).code, Some(3));
    holder.vipd(["drain"]).expect_success();

    server.start();
    assert_eq!(settle(&lab, &server, 2).1, vips);
    assert_eq!(holder.status()["groups"][0]["nodes"][0]["drained"], true);
}

#[test]
fn the_nodes_own_address_is_ignored_and_another_hosts_is_declined() {
    let lab = lab(&["a"], "--dhcp api");
    let [a] = lab.each_node();
    let mut server = DhcpServer::kea(&lab, 60);
    server.restart_with_pool(11..=11);
    a.start();
    a.wait_for_status("gives 192.0.2.11, which is this node's own address");
    assert!(server.leases().is_empty() && a.has_address(a.address()));

    lab.client().ip(&format!("address add {}/24 dev eth0", ipv4(150)));
    server.restart_with_pool(150..=151);
    a.daemon().wait_for_log("192.0.2.150 was declined");
    assert_eq!(settle_on(&lab, &[ipv4(151)]), a);
    assert!(server.log().contains("DHCP4_DECLINE_LEASE") && !a.daemon().log().contains("leased 192.0.2.150 by"));
}

#[test]
fn it_works_through_a_relay_and_a_snooping_switch_and_leaves_the_nodes_own_lease_alone() {
    let lab = lab(&["fixed", "leased"], "--dhcp api --dhcp-family dual");
    let [fixed, leased] = lab.each_node();
    let server = DhcpServer::behind_a_relay(&lab);
    for node in [&fixed, &leased] {
        let (mac, chaddr) = (node.mac(), "@th,288,48");
        lab.drop_frames(&format!("ether saddr {mac} udp dport 67 {chaddr} != 0x{}", mac.to_string().replace(':', "")));
    }
    // dhclient sends no client identifier, so dnsmasq would give its lease to any client with the node's MAC.
    let files = ["-cf", "/dev/null", "-lf", &lab.write("dhclient.leases", ""), "-sf", "/bin/true", "--no-pid"];
    leased.spawn(leased.command("dhclient").arg("-d").args(files).arg("eth0")).wait_for_log("bound to");
    let own = wait_for("the node has a lease", || server.leases().pop()).address;
    leased.ip(&format!("address add {own}/24 dev eth0 valid_lft 120 preferred_lft 120"));

    let mut seen = Vec::new();
    for node in [&leased, &fixed] {
        node.start().wait_for_log("drops DHCP frames whose MACs differ");
        let (_, vips) = settle(&lab, &server, 2);
        assert_eq!(server.resolve(lab.client(), "api.lab.test"), vips);
        wait_for_renewal(&server);
        node.terminate();
        seen.push(vips);
    }
    assert_eq!(seen[0], seen[1]);
    wait_until("the node still has its own lease", || {
        server.leases().iter().any(|lease| lease.address == own && lease.client_id == "*")
    });
}

#[test]
fn a_manifest_gives_the_pod_a_place_for_the_lease() {
    let lab = Lab::with_nodes(["a"]).build();
    let pod = lab.node("a").vipd(["manifest", "pod", "--control-plane", "--dhcp", "api"]).expect_success();
    assert!(pod.contains("--dhcp=api") && pod.contains("/var/lib/vipd"), "{pod}");
}
