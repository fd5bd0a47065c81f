//! What vipd says, as each router's own table shows it.

use super::router::{Bird, Frr, Path, ROUTER_AS};
use super::*;

against! {
    ebgp_carries_both_families_and_every_attribute: bird = Bird, frr = Frr, gobgp = GoBgp;
    ibgp_over_ipv6_carries_ipv4_and_a_local_preference: bird = Bird, frr = Frr, gobgp = GoBgp;
    an_unnumbered_peer_is_found: bird = Bird, frr = Frr, gobgp = GoBgp;
    a_session_crosses_another_router: bird = Bird, frr = Frr, gobgp = GoBgp;
    graceful_restart_keeps_the_route_through_a_crash_but_not_a_stop: bird = Bird, frr = Frr, gobgp = GoBgp;
    bfd_withdraws_a_frozen_node_over_ipv6: bird = Bird, frr = Frr;
    bfd_crosses_another_router: bird = Bird, frr = Frr;
}

/// FRR advertises its prefix on such a link, which soon gives the node a second address for the kernel to dial from.
const OVER_IPV6: &str = "[2001:db8::1]:65001+source=2001:db8::b";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn ebgp_carries_both_families_and_every_attribute(make: &'static dyn Make) {
    let lab = lab(["a"], "--bgp-as 4200000000 --bgp-peer 192.0.2.1:65001");
    let (a, source) = (lab.node("a"), ipv4(77));
    a.ip(&format!("address add {source}/24 dev eth0"));
    // As another group's VIP would be, which must not become the next hop.
    a.ip(&format!("address add {VIP6}/128 dev eth0 nodad preferred_lft 0"));
    let neighbour = Neighbour { asn: 4_200_000_000, password: Some("sesame"), ..Neighbour::at(source) };
    let router = Router::start(&lab, make, &[neighbour]);
    lab.write("password", "sesame\r\n");
    a.start_with(words(
        "--bgp-source 192.0.2.77 --bgp-password-file password --bgp-med 50 --bgp-prepend 2 \
         --bgp-community 65000:100,65000:200,4200000000:1:2",
    ));
    for (vip, next_hop) in [(ROUTED, source), (ROUTED6, a.address6())] {
        let expected = Path {
            next_hop: Some(next_hop),
            as_path: vec![4_200_000_000; 3],
            med: Some(50),
            local_preference: None,
            communities: ["65000:100", "65000:200", "4200000000:1:2"].map(String::from).into(),
        };
        assert_eq!(Path { local_preference: None, ..router.wait_for_path(vip) }, expected);
    }
    assert!(!(a.daemon().log() + &a.status().to_string()).contains("sesame"));
    assert!(a.terminate().success());
    router.wait_for_announcers(&lab, []);
}

fn ibgp_over_ipv6_carries_ipv4_and_a_local_preference(make: &'static dyn Make) {
    let lab = lab(["a"], &format!("--bgp-as 65001 --bgp-peer {OVER_IPV6}+password-file=password"));
    let a = lab.node("a");
    let neighbour = Neighbour { asn: ROUTER_AS, password: Some("sesame"), ..Neighbour::at(a.address6()) };
    let router = Router::start(&lab, make, &[neighbour]);
    lab.write("password", "sesame");
    a.start_with(["--bgp-local-preference", "250"]);
    for vip in [ROUTED, ROUTED6] {
        let path = router.wait_for_path(vip);
        assert_eq!((path.next_hop, path.local_preference, path.as_path), (Some(a.address6()), Some(250), vec![]));
    }
}

fn an_unnumbered_peer_is_found(make: &'static dyn Make) {
    let lab = lab(["a"], "--bgp-as 65000 --bgp-peer unnumbered:fabric:any");
    let a = lab.node("a");
    a.sysctl("net/ipv6/conf/default/addr_gen_mode", "1");
    lab.cable((lab.router(), "fabric"), (&a, "fabric"));
    a.ip("address add fe80::a/64 dev fabric nodad");
    let router = Router::start(&lab, make, &[Neighbour { unnumbered: Some("fabric"), ..Neighbour::at(ip("fe80::a")) }]);
    a.start();
    for vip in [ROUTED, ROUTED6] {
        assert_eq!(router.wait_for_path(vip).next_hop, Some(ip("fe80::a")));
    }
}

/// A node that reaches the router's 198.51.100.1 from 198.51.100.6, through a host between them.
fn two_hops_away(lab: &Lab, make: &'static dyn Make, bfd: bool) -> (Host, Router) {
    let (between, node) = (lab.add_host("between"), lab.add_host("distant"));
    lab.cable((lab.router(), "eth1"), (&between, "eth0"));
    lab.cable((&between, "eth1"), (&node, "eth0"));
    lab.router().ip("address add 198.51.100.1/30 dev eth1\nroute add 198.51.100.4/30 via 198.51.100.2");
    between.ip("address add 198.51.100.2/30 dev eth0\naddress add 198.51.100.5/30 dev eth1");
    between.sysctl("net/ipv4/ip_forward", "1");
    node.ip("address add 198.51.100.6/30 dev eth0\nroute add default via 198.51.100.5");
    let neighbour = Neighbour { multihop_from: Some(ip("198.51.100.1")), bfd, ..Neighbour::at(ip("198.51.100.6")) };
    (node, Router::start(lab, make, &[neighbour]))
}

fn a_session_crosses_another_router(make: &'static dyn Make) {
    let lab = lab([], "--bgp-as 65000 --bgp-peer 198.51.100.1:65001 --bgp-multihop");
    let (node, router) = two_hops_away(&lab, make, false);
    node.start();
    assert_eq!(router.wait_for_path(ROUTED).next_hop, Some(ip("198.51.100.6")));
    node.wait_for_status("no IPv6 address on the session's link");
}

fn graceful_restart_keeps_the_route_through_a_crash_but_not_a_stop(make: &'static dyn Make) {
    let lab = lab(["a"], &format!("{EBGP} --bgp-graceful-restart 90s"));
    let (a, router) = (lab.node("a"), router_for_all(&lab, make, false));
    a.start();
    router.wait_for_announcers(&lab, [&a]);

    a.kill();
    // Longer than the address would last without graceful restart.
    std::thread::sleep(secs(15));
    assert!(router.announcers(&lab, ROUTED) == [a.clone()] && a.has_address(ROUTED));

    a.start_with(["--bgp-med", "7"]);
    wait_until("the route is the new daemon's", || router.wait_for_path(ROUTED).med == Some(7));
    a.terminate();
    router.wait_for_announcers(&lab, []);
}

/// The hold time is longer than the lab's timeout, so only BFD can do it. A busy machine gets ten packets' grace.
const ONLY_BFD: &str = "--bgp-hold-time 90s --bfd --bfd-multiplier 10";

fn bfd_withdraws_a_frozen_node_over_ipv6(make: &'static dyn Make) {
    let lab = lab(["a"], &format!("--bgp-as 65000 --bgp-peer {OVER_IPV6} {ONLY_BFD}"));
    let a = lab.node("a");
    let router = Router::start(&lab, make, &[Neighbour { bfd: true, tuned: true, ..Neighbour::at(a.address6()) }]);
    a.start();
    router.wait_for_announcers(&lab, [&a]);
    router.wait_for_bfd(1);
    a.freeze();
    router.wait_for_announcers(&lab, []);
    a.thaw();
    router.wait_for_announcers(&lab, [&a]);
    router.wait_for_bfd(1);
}

fn bfd_crosses_another_router(make: &'static dyn Make) {
    let lab = lab([], &format!("--bgp-as 65000 --bgp-peer 198.51.100.1:65001+multihop {ONLY_BFD}"));
    let (node, router) = two_hops_away(&lab, make, true);
    let daemon = node.start();
    router.wait_for_path(ROUTED);
    router.wait_for_bfd(1);
    daemon.wait_for_log("BFD is up");
    lab.node("between").sysctl("net/ipv4/ip_forward", "0");
    wait_until("the route has gone", || router.paths(ROUTED).is_empty());
    daemon.wait_for_log("BGP session lost: BFD went down");
}

#[test]
fn a_next_hop_that_comes_after_the_session_is_used() {
    let lab = lab(["a"], EBGP);
    let (a, router) = (lab.node("a"), router_for_all(&lab, &Bird, false));
    a.ip(&format!("address delete {}/64 dev eth0", a.address6()));
    let daemon = a.start();
    a.wait_for_status("no IPv6 address on the session's link");
    a.configure_link();
    router.wait_for_announcers(&lab, [&a]);
    assert_eq!(daemon.log().matches("BGP session established").count(), 1);
}

#[test]
fn a_refresh_request_is_answered() {
    let asked_twice = |make: &'static dyn Make, ask: fn(&Host), answered: fn(&Host) -> bool| {
        let lab = lab(["a"], EBGP);
        let router = router_for_all(&lab, make, false);
        let daemon = lab.node("a").start();
        router.wait_for_announcers(&lab, [&lab.node("a")]);
        assert!(!answered(&router.host));
        ask(&router.host);
        wait_until("the routes come again", || answered(&router.host));
        assert!(!daemon.log().contains("lost"));
    };
    asked_twice(
        &Bird,
        |router| drop(Bird::ask(router, "reload in node0")),
        |router| {
            let counts = Bird::ask(router, "show protocols all node0");
            counts.lines().filter(|line| words(line).starts_with(&["Import", "updates:", "2"])).count() == 2
        },
    );
    asked_twice(
        &Frr,
        |router| drop(Frr::ask(router, "clear bgp ipv4 unicast * soft in")),
        |router| {
            let all: serde_json::Value = serde_json::from_str(&Frr::ask(router, "show bgp neighbors json")).unwrap();
            // A route and an end-of-RIB marker for each family came at first.
            all["192.0.2.11"]["messageStats"]["updatesRecv"].as_u64().unwrap() > 4
        },
    );
}

#[test]
fn groups_share_a_session_and_keep_their_own_attributes() {
    let lab = lab(["a"], "");
    let (a, router) = (lab.node("a"), router_for_all(&lab, &Bird, false));
    let file =
        |groups: &str| lab.write("vipd.yaml", format!("bgp-as: 65000\nbgp-peer: 192.0.2.1:65001\ngroups:\n{groups}"));
    let path = file(&format!("- {{vip: {ROUTED}, bgp-med: 1}}\n- {{vip: '{ROUTED6}', bgp-med: 2}}\n"));
    let daemon = a.start_daemon(a.command(vipd_path()).args(["run", "--config", &path]));
    assert_eq!([ROUTED, ROUTED6].map(|vip| router.wait_for_path(vip).med), [Some(1), Some(2)]);

    file(&format!("- {{vip: {ROUTED}, bgp-med: 3}}\n"));
    daemon.signal(Signal::HUP);
    wait_until("the file is in force", || {
        router.paths(ROUTED6).is_empty() && router.wait_for_path(ROUTED).med == Some(3)
    });
    assert_eq!(daemon.log().matches("BGP session established").count(), 1);
}
