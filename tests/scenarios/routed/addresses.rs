//! What a routed group does to the node's addresses: it removes only its own, and changes no packet's source.

use std::fs;

use super::router::Bird;
use super::*;

#[test]
fn an_administrators_address_stays_while_its_route_goes_and_returns() {
    let lab = lab(["a"], EBGP);
    let (a, router) = (lab.node("a"), router_for_all(&lab, &Bird, false));
    a.ip(&format!("address add {ROUTED}/32 dev lo"));
    start_checked(&a);
    router.wait_for_announcers(&lab, [&a]);
    let [on_the_administrators, on_vipds] = [ROUTED, ROUTED6].map(|vip| connect_to_itself(&a, vip));

    let down = lab.write("a.down", "");
    router.wait_for_announcers(&lab, []);
    wait_until("vipd's own address has gone", || !a.has_address(ROUTED6) && !is_open(&on_vipds));
    assert!(has_for_good(&a, ROUTED) && is_open(&on_the_administrators));

    // This one comes while vipd runs, and is deprecated as vipd's own are.
    a.ip(&format!("address add {ROUTED6}/128 dev lo preferred_lft 0"));
    fs::remove_file(down).unwrap();
    router.wait_for_announcers(&lab, [&a]);
    assert!(a.terminate().success());
    router.wait_for_announcers(&lab, []);
    assert!(has_for_good(&a, ROUTED) && has_for_good(&a, ROUTED6));
}

#[test]
fn only_in_place_of_kube_vip_is_a_host_prefix_on_another_link_taken_for_a_leftover() {
    let lab = lab(["a"], "");
    let a = lab.node("a");
    a.ip(&format!("address add {ROUTED}/32 dev eth0\naddress add {ROUTED6}/128 dev eth0 nodad"));
    a.start_with(["--route-table", "198"]).wait_for_log("holding");
    assert!(a.terminate().success());
    assert!(has_for_good(&a, ROUTED) && has_for_good(&a, ROUTED6));

    let mut manager = a.pod_command(vipd_path(), None);
    manager.arg("manager").env("address", format!("{ROUTED},{ROUTED6}"));
    manager.envs([("cp_enable", "true"), ("vip_routingtable", "true"), ("VIPD_CHECK", "none")]);
    a.start_daemon(manager.env("vip_interfaceloglobal", "true")).wait_for_log("holding");
    assert!(a.ip("-oneline address show dev lo scope global").contains(&ROUTED.to_string()));
    assert!(a.terminate().success());
    assert!(!a.has_address(ROUTED) && !a.has_address(ROUTED6));
}

#[test]
fn a_vip_never_becomes_the_source_of_an_unnumbered_nodes_traffic() {
    let lab = lab([], "--route-table 198");
    let node = lab.add_host("unnumbered");
    lab.cable((lab.router(), "eth1"), (&node, "fabric"));
    node.ip("link add name own up type veth peer name spare\nlink set dev spare up");
    node.ip("address add 198.51.100.7/32 dev own\naddress add 2001:db8:2::7/128 dev own nodad");
    node.ip("route add default dev fabric\nroute add default via fe80::1 dev fabric");
    // The second IPv6 destination has a longer prefix in common with the VIP than with the node's own address.
    let sources = || {
        ["192.0.2.1", "2001:db8::1", "2001:db8:1::2"].map(|destination| {
            let socket = |any| node.enter(|| std::net::UdpSocket::bind((any, 0)).unwrap());
            let socket = socket(if destination.contains(':') { "::" } else { "0.0.0.0" });
            socket.connect((destination, 9)).unwrap();
            socket.local_addr().unwrap().ip().to_string()
        })
    };
    let own = ["198.51.100.7", "2001:db8:2::7", "2001:db8:2::7"];
    assert_eq!(sources(), own);
    for link in ["lo", "fabric", "own"] {
        node.start_with(["--interface", link]).wait_for_log("holding");
        assert!(node.has_address(ROUTED) && node.has_address(ROUTED6));
        assert_eq!(sources(), own, "with the VIPs on {link}");
        // Programs take a link's first address for the node's.
        assert!(node.ip("-4 -oneline address show dev own").lines().next().unwrap().contains(own[0]));
        assert!(node.terminate().success());
        // A link that loses its last IPv4 address loses its routes too.
        assert_eq!(sources(), own, "after the VIPs have left {link}");
    }
}
