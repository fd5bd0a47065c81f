//! Services on links that have no address, that change under their holders, or that share a LAN.

use super::*;

#[test]
fn services_are_served_on_any_link() {
    let cluster = cluster();
    steps![&cluster;
        a_link_with_no_address_fails_over_by_itself,
        a_new_mac_is_announced_with_the_router_flag_and_nothing_moves,
        a_second_nic_is_no_rival_and_hides_no_dead_port,
        two_nics_in_one_subnet_elect_apart,
        addresses_follow_their_link_into_a_bridge,
        ipv6_addresses_outlast_every_nodes_ipv4,
    ];
}

fn gains(lab: &Lab) -> Vec<u64> {
    lab.nodes().iter().map(|node| node.services_status()["counters"]["gains"].as_u64().unwrap()).collect()
}

fn a_link_with_no_address_fails_over_by_itself(cluster: &Cluster) {
    let (lab, public) = (&cluster.lab, ["203.0.113.5", "2001:db8:7::5"].map(|text| text.parse().unwrap()));
    lab.add_lan("dmz", lab.nodes().iter().chain([lab.client()]));
    lab.client().ip("address add 203.0.113.1/28 dev dmz\naddress add 2001:db8:7::1/64 dev dmz nodad");
    let mut service = with_client_ports(load_balancer("public", &public));
    service["metadata"]["annotations"]["kube-vip.io/serviceInterface"] = "dmz".into();
    cluster.insist("POST", SERVICES, &service);
    lab.nodes().iter().for_each(|node| drop(node.start_services("--services-prefix-length 28,64")));
    let served_by_one_of = |nodes: &[Host]| {
        public.map(|address| {
            let holder = wait_for("one node has it", || sole_holder(lab, address).filter(|it| nodes.contains(it)));
            lab.client().watching(address).wait_until_served_by(&holder);
            holder
        })
    };
    let [first, _] = served_by_one_of(&lab.nodes());
    lab.nodes().iter().for_each(|node| wait_until_settled(node, 3));
    let before = wait_for("the LAN's addresses are served", || Some(spread(lab)).filter(|it| it.len() == 12));

    let since = Instant::now();
    first.set_port("dmz", "down");
    let [second, _] = served_by_one_of(&lab.nodes_other_than(&first));
    // This port keeps its carrier, and the node's datagrams still arrive by the LAN.
    second.set_port("dmz", "nomaster");
    let last = lab.nodes().into_iter().find(|node| ![&first, &second].contains(&node)).unwrap();
    public.iter().for_each(|address| lab.client().watching(*address).wait_until_served_by(&last));
    assert_stayed(lab, &before, None, since);

    cluster.delete_service("public");
    wait_until("no node has it", || lab.nodes().iter().all(|node| !node.has_address(public[0])));
}

fn a_new_mac_is_announced_with_the_router_flag_and_nothing_moves(Cluster { lab, .. }: &Cluster) {
    let (before, gains_before, first_leader) =
        (rebalance(lab, &lab.node("a")), gains(lab), leader(lab, &lab.node("a")));
    assert_clients_reach(lab, &before);
    for node in lab.nodes() {
        node.sysctl("net/ipv6/conf/eth0/forwarding", "1");
        for mac in [MacAddr::new(2, 0, 0, 0, 7, node.mac().5), node.mac()] {
            node.ip(&format!("link set dev eth0 address {mac}"));
            for (address, _) in before.iter().filter(|(_, holder)| **holder == node) {
                wait_until(&format!("the client has {mac} for {address}"), || {
                    let entry = lab.client().ip(&format!("neighbour show to {address} dev eth0"));
                    entry.contains(&mac.to_string()) && entry.contains("router") == address.is_ipv6()
                });
            }
        }
    }
    lab.nodes().iter().for_each(|node| wait_until_settled(node, 3));
    assert_eq!((gains(lab), leader(lab, &lab.node("a"))), (gains_before, first_leader));
}

/// The leader's port is the hard case, as no other node has anything to broadcast.
fn a_second_nic_is_no_rival_and_hides_no_dead_port(Cluster { lab, .. }: &Cluster) {
    let (before, node) = (wait_for_shares(lab, [4, 4, 4]), leader(lab, &lab.node("a")));
    lab.add_second_nic(&node);
    wait_until("both NICs answer", || before.keys().any(|address| lab.answerers(*address).len() == 2));
    let since = Instant::now();
    wait_until("another node broadcasts", || {
        let (frames, others) = (lab.frames(), lab.nodes_other_than(&node));
        let is_beacon = |frame: &Frame| others.iter().any(|it| frame.from == it.mac() && frame.announces(it.address()));
        frames.iter().any(|frame| frame.at > since && is_beacon(frame))
    });
    assert_eq!(node.services_status()["held"], 4);
    assert!(lab.nodes().iter().all(|node| !node.daemon().log().contains("so no node takes it")));

    node.cut_off();
    assert_clients_reach(lab, &wait_until_all_leave(lab, &node));
    node.reconnect();
    node.daemon().wait_for_log("eth0 receives again");
    node.ip("link del dev eth1");
}

fn two_nics_in_one_subnet_elect_apart(cluster: &Cluster) {
    let (lab, address) = (&cluster.lab, ipv6(140));
    let (before, [_, b, c]) = (rebalance(lab, &lab.node("a")), lab.each_node());
    for (node, number) in [(&b, 72), (&c, 73)] {
        // Otherwise both NICs would answer the observer.
        node.sysctl("net/ipv4/conf/all/arp_ignore", "1");
        lab.add_second_nic(node);
        node.ip(&format!("address add {}/24 dev eth1\naddress add {}/64 dev eth1 nodad", ipv4(number), ipv6(number)));
    }
    let (mut service, since) = (load_balancer("second-nic", &[address]), Instant::now());
    service["metadata"]["annotations"]["kube-vip.io/serviceInterface"] = "eth1".into();
    cluster.insist("POST", SERVICES, &service);
    let first = wait_for("one node has it", || sole_holder(lab, address));
    assert!(first.ip("address show dev eth1").contains(&format!("{address}/128")));
    first.ip("link del dev eth1");
    let second = if first == b { &c } else { &b };
    wait_until(&format!("{second} has it"), || sole_holder(lab, address).as_ref() == Some(second));
    assert_stayed(lab, &before, None, since);
    cluster.delete_service("second-nic");
    second.ip("link del dev eth1");
}

fn addresses_follow_their_link_into_a_bridge(Cluster { lab, .. }: &Cluster) {
    let a = lab.node("a");
    rebalance(lab, &a);
    a.ip(&format!(
        "link add name br1 up address {} type bridge mcast_snooping 0\nlink set dev eth0 master br1
         address flush dev eth0\naddress add {}/24 dev br1\naddress add {}/64 dev br1 nodad",
        a.mac(),
        a.address(),
        a.address6(),
    ));
    a.daemon().wait_for_log(&format!("using br1 as {}", a.address()));
    assert_clients_reach(lab, &rebalance(lab, &a));
    assert_eq!(a.ip("-oneline address show dev br1").matches("metric 7446").count(), 4);
}

fn ipv6_addresses_outlast_every_nodes_ipv4(Cluster { lab, .. }: &Cluster) {
    let [a, b, c] = lab.each_node();
    for (node, link) in [(&a, "br1"), (&b, "eth0")] {
        node.ip(&format!("address del {}/24 dev {link}", node.address()));
        wait_until_all_leave(lab, node);
        node.wait_for_status("this one has no IPv4 address on any link");
    }
    let (mut before, since) = (wait_for_shares(lab, [0, 0, 12]), Instant::now());
    c.ip(&format!("address del {}/24 dev eth0", c.address()));
    c.wait_for_status("eth0 has lost its IPv4 address");
    before.retain(|address, _| address.is_ipv6());
    assert_clients_reach(lab, &before);
    assert_stayed(lab, &before, None, since);
}
