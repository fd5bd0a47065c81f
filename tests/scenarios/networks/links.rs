//! Each VIP's link and prefix, and links that change under a holder.

use std::net::IpAddr;
use std::time::Instant;

use crate::lab::*;

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// The links on which the node has this address.
fn links_with(node: &Host, address: IpAddr) -> Vec<String> {
    let lines = node.ip(&format!("-oneline address show to {address}"));
    lines.lines().map(|line| line.split_whitespace().nth(1).unwrap().to_owned()).collect()
}

fn is_on_link(node: &Host, host: IpAddr) -> bool {
    !node.ip(&format!("route get {host}")).contains(" via ")
}

#[test]
fn a_prefix_that_the_link_lacks_brings_its_subnet_for_as_long_as_the_vip_is_there() {
    let vips = ["203.0.113.2", "203.0.113.3", "2001:db8:7::2"].map(address);
    let clients = ["203.0.113.5", "2001:db8:7::5"].map(address);
    let flags = ["--vip", "203.0.113.2/29%eth0,203.0.113.3/29,2001:db8:7::2/64"];
    let lab = Lab::with_nodes(["a", "b"]).vips([]).flags(flags).build();
    let [a, b] = lab.each_node();
    lab.client().ip("address add 203.0.113.5/29 dev eth0\naddress add 2001:db8:7::5/64 dev eth0 nodad");
    let is_served_by = |node: &Host| {
        wait_until(&format!("{node} has the VIPs"), || vips.iter().all(|vip| node.has_address(*vip)));
        vips.iter().for_each(|vip| lab.client().watching(*vip).wait_until_served_by(node));
    };
    a.start();
    is_served_by(&a);
    b.start();
    wait_until("a hears b", || a.hears(&b, "standby"));
    assert_eq!(clients.map(|client| is_on_link(&b, client)), [false; 2]);

    a.vipd(["move"]).expect_success();
    is_served_by(&b);
    assert_eq!(clients.map(|client| is_on_link(&a, client)), [false; 2]);

    b.kill();
    is_served_by(&a);
    wait_until("b's routes have gone", || !clients.iter().any(|client| is_on_link(&b, *client)));
}

#[test]
fn a_vip_that_leaves_a_subnet_takes_no_other_address_with_it() {
    let lab = Lab::with_nodes(["a"]).vips([]).build();
    let a = lab.node("a");
    ["all", "eth0"].iter().for_each(|link| a.sysctl(&format!("net/ipv4/conf/{link}/promote_secondaries"), "0"));
    let [first, second] = [("203.0.113.2/29", "7001"), ("203.0.113.3/29", "7002")].map(|(vip, port)| {
        let daemon = a.start_with(["--vip", vip, "--peer-port", port]);
        daemon.wait_for_log("holding");
        daemon
    });
    first.kill();
    wait_until("the first VIP has expired", || !a.has_address(address("203.0.113.2")));
    assert!(a.ip("route get 203.0.113.5").contains("203.0.113.5 dev eth0 src 203.0.113.3"));
    assert!(!second.log().contains("back on"), "{}", second.log());

    a.ip("address add 203.0.113.6/29 dev eth0");
    wait_until("the node's own address leads", || a.ip("route get 203.0.113.5").contains("src 203.0.113.6"));
    wait_until("the VIP is a host prefix", || a.ip("address show dev eth0").contains("203.0.113.3/32"));
    second.terminate();
    assert!(a.has_address(address("203.0.113.6")) && !a.has_address(address("203.0.113.3")));
}

#[test]
fn a_link_may_be_named_by_an_alternative_name_or_have_no_arp() {
    let lab = Lab::with_nodes(["a", "b", "c"]).vips([VIP, VIP6]).build();
    let [a, b, c] = lab.each_node();
    a.ip("link property add dev eth0 altname the-link-to-the-office");
    // kube-vip has left its VIP there.
    b.ip(&format!("address add {VIP} dev lo scope host"));
    lab.cable((&c, "tunnel"), (lab.router(), "tunnel"));
    c.ip("link set dev tunnel arp off");

    a.start_with(["--interface", "the-link-to-the-office"]);
    b.start_with(["--interface", "lo"]);
    c.start_with(["--interface", "tunnel"]);
    for (node, links) in [(&c, vec!["eth0", "tunnel"]), (&b, vec!["eth0"]), (&a, vec!["eth0"])] {
        let holder = lab.settle();
        if holder != *node {
            holder.vipd(["move", &node.address().to_string()]).expect_success();
        }
        lab.wait_until_held_by(node);
        lab.assert_clients_reach(node);
        [VIP, VIP6].iter().for_each(|vip| assert_eq!(links_with(node, *vip), links));
    }
    assert!(!c.has_address(VIP) && !b.has_address(VIP));
}

#[test]
fn a_host_keeps_its_default_route_through_a_vip_that_moves() {
    // Linux drops only the default routes that it has learnt from advertisements. For any route, it notes the flag.
    let vips = [VIP6, address("fe80::1")];
    let lab = Lab::with_nodes(["a", "b"]).vips([VIP6]).flags(["--vip", "fe80::1%eth0"]).build();
    let [a, b] = lab.each_node();
    let host = lab.add_node("host");
    a.start();
    lab.wait_until_held_by(&a);
    b.start();
    lab.settle();
    [&a, &b].iter().for_each(|node| node.sysctl("net/ipv6/conf/all/forwarding", "1"));
    host.ip("-6 route del default");
    a.enter(|| advertise_router(vips[1]));
    wait_until("the host has learnt the route", || host.ip("-6 route show default").contains("via fe80::1"));
    host.ip(&format!("-6 route add default via {VIP6} metric 2000"));
    for vip in vips {
        host.ip(&format!("neighbour replace {vip} dev eth0 lladdr {} router nud stale", a.mac()));
    }

    a.vipd(["move"]).expect_success();
    for vip in vips {
        let entry = || host.ip(&format!("neighbour show to {vip} dev eth0"));
        wait_until("the host knows the new holder", || entry().contains(&b.mac().to_string()));
        assert!(entry().contains("router"), "{}", entry());
    }
    assert_eq!(host.ip("-6 route show default").lines().count(), 2);
}

/// Sends one router advertisement from this address on `eth0`.
fn advertise_router(from: IpAddr) {
    use std::net::SocketAddrV6;

    use socket2::{Domain, Protocol, Socket, Type};

    let IpAddr::V6(from) = from else { panic!("{from} is not IPv6") };
    let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)).unwrap();
    socket.bind_device(Some(b"eth0")).unwrap();
    socket.bind(&SocketAddrV6::new(from, 0, 0, 0).into()).unwrap();
    socket.set_multicast_hops_v6(255).unwrap();
    let advertisement = [[134, 0, 0, 0, 64, 0, 7, 8], [0; 8]].concat();
    socket.send_to(&advertisement, &SocketAddrV6::new("ff02::1".parse().unwrap(), 0, 0, 0).into()).unwrap();
}

#[test]
fn a_link_local_vip_belongs_to_its_link() {
    let one_group = "vip: [192.0.2.100, fe80::1%eth0, fe80::1%eth1]";
    let two_groups = "groups: [{vip: [192.0.2.100, fe80::1%eth0]}, {vip: [2001:db8:1::9, fe80::1%eth1]}]";
    let lab = Lab::with_nodes(["a"]).vips([]).build();
    let (a, vip) = (lab.node("a"), address("fe80::1"));
    for link in ["eth1", "eth2"] {
        lab.cable((&a, link), (lab.router(), link));
    }
    a.ip("address add 2001:db8:1::2/64 dev eth1 nodad\naddress add fe80::1/64 dev eth2 nodad");
    for settings in [one_group, two_groups] {
        a.start_with(["--config", &lab.write("vipd.yaml", settings)]);
        wait_until("each link has it", || links_with(&a, vip) == ["eth0", "eth1", "eth2"]);
        assert!(a.terminate().success());
        assert_eq!(links_with(&a, vip), ["eth2"]);
    }
}

#[test]
fn a_holder_follows_its_link_through_a_new_mac_a_rename_and_into_a_bridge() {
    let vip = address("198.51.100.100");
    let lab = Lab::with_nodes(["a"]).flags(["--vip", "198.51.100.100%eth1"]).build();
    let a = lab.node("a");
    lab.add_second_nic(&a);
    a.ip("address add 198.51.100.11/24 dev eth1");
    a.start();
    wait_until("a has the VIP", || a.has_address(vip));

    let is_announced_after = |change: &str, last_byte: u8, link: &str| {
        let (since, mac) = (Instant::now(), MacAddr::new(2, 0, 0, 0, 7, last_byte));
        a.ip(&change.replace("MAC", &mac.to_string()));
        let is_announced = || lab.frames().iter().any(|it| it.at >= since && it.from == mac && it.announces(vip));
        wait_until(&format!("a announces the VIP from {mac}"), is_announced);
        assert_eq!(links_with(&a, vip), [link]);
    };
    // Routine announcements come at doubling gaps, so they alone would not get through so many changes.
    (1..=9).for_each(|last_byte| is_announced_after("link set dev eth1 address MAC", last_byte, "eth1"));
    is_announced_after("link set dev eth1 down\nlink set dev eth1 name wan address MAC up", 10, "wan");
    let into_bridge = "link add name br1 up address MAC type bridge\nlink set dev wan master br1\n\
                       address del 198.51.100.11/24 dev wan\naddress add 198.51.100.11/24 dev br1";
    is_announced_after(into_bridge, 11, "br1");
}

#[test]
fn a_holder_stays_while_the_kernel_checks_an_ipv6_address_that_a_network_manager_has_put_back() {
    for vips in [&[VIP, VIP6][..], &[VIP6]] {
        // A longer heartbeat gives a busy machine time for the two commands.
        let lab = Lab::with_nodes(["a", "b"]).vips(vips.to_vec()).flags(["--heartbeat", "400ms"]).build();
        let [a, b] = lab.each_node();
        lab.start_with_holder(&a);
        for (setting, value) in [("accept_dad", "1"), ("dad_transmits", "3")] {
            a.sysctl(&format!("net/ipv6/conf/eth0/{setting}"), value);
        }
        let own = format!("{}/64 dev eth0", a.address6());
        a.ip(&format!("address del {own}\naddress add {own}"));
        let is_tentative = || a.ip("address show dev eth0 scope global").contains("tentative");
        assert!(is_tentative());
        wait_until("the kernel has checked the address", || !is_tentative());
        lab.assert_clients_reach(&a);
        assert!(!b.daemon().log().contains("holding"));
    }
}

#[test]
fn a_second_nic_on_the_lan_does_not_hide_a_dead_port() {
    // The second NIC has no address, or one that makes it the way to the LAN.
    for setup in ["link set dev eth1 up", "address add 192.0.2.77/24 dev eth1\nroute prepend 192.0.2.0/24 dev eth1"] {
        let lab = Lab::with_nodes(["a", "b"]).build();
        let [a, b] = lab.each_node();
        lab.add_second_nic(&a);
        a.ip(setup);
        a.start().wait_for_log("holding");
        b.start();
        wait_until("a and b hear each other", || a.hears(&b, "standby") && b.hears(&a, "holder"));
        assert_eq!(lab.answerers(VIP).len(), 2, "both of a's links answer");

        a.cut_off();
        lab.wait_until_held_by(&b);
        lab.assert_clients_reach(&b);

        a.reconnect();
        a.daemon().wait_for_log("eth0 receives again");
        b.power_off();
        wait_until("a has the VIP again", || a.has_address(VIP));
    }
}

#[test]
fn a_second_nic_on_the_lan_does_not_hide_a_port_that_cannot_send() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    lab.add_second_nic(&a);
    a.start().wait_for_log("holding");
    b.start();
    wait_until("a and b hear each other", || a.hears(&b, "standby") && b.hears(&a, "holder"));
    // The holder that has served for longer would win an ordinary contest.
    std::thread::sleep(secs(2));
    lab.drop_frames("iifname a");
    wait_until("b has the VIP", || b.has_address(VIP));
    lab.assert_clients_reach(&b);
    wait_until("a has let go, as its second NIC would answer for the VIP", || !a.has_address(VIP));
    lab.assert_clients_reach(&b);
}
