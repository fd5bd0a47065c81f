//! Services beside other things: a switch that counts frames, a group, kube-proxy's addresses, and a link without IPv4.

use std::thread::sleep;
use std::time::Instant;

use super::*;

const RATE: usize = 20;

#[test]
fn services_make_do_with_what_is_on_the_node_and_the_link() {
    let cluster = cluster();
    steps![&cluster;
        a_rate_paces_probes_and_announcements,
        a_reload_leaves_the_addresses_in_place,
        a_group_in_another_process_keeps_its_port_and_its_vip,
        a_vip_that_only_the_leaders_node_holds_is_not_dealt,
        addresses_that_every_node_answers_for_are_reported_and_served,
        another_hosts_address_is_left_to_it,
        without_ipv4_the_nodes_meet_over_ipv6,
    ];
}

fn a_rate_paces_probes_and_announcements(Cluster { lab, .. }: &Cluster) {
    let (a, since) = (lab.node("a"), Instant::now());
    lab.write("vipd.yaml", format!("announce-rate: {RATE}"));
    a.start_services("--config vipd.yaml");
    wait_for_shares(lab, [12, 0, 0]);
    wait_until("each was announced twice", || {
        lab.vips().iter().all(|vip| lab.announcements(&a, *vip, since).len() >= if vip.is_ipv4() { 4 } else { 2 })
    });
    let mut frames = lab.frames();
    frames.retain(|frame| frame.from == a.mac() && lab.vips().contains(&frame.subject));
    // Unpaced, the first second would have 60. The margin is for frames that a busy machine sends late.
    let crowded = frames.windows(RATE * 3 / 2).find(|run| run[run.len() - 1].at - run[0].at < secs(1));
    assert!(frames.len() >= 60 && crowded.is_none(), "{} frames, of which in one second: {crowded:?}", frames.len());
}

fn a_reload_leaves_the_addresses_in_place(cluster: &Cluster) {
    let (lab, a) = (&cluster.lab, cluster.lab.node("a"));
    let (before, since) = (wait_for_shares(lab, [12, 0, 0]), Instant::now());
    lab.write("vipd.yaml", "pool: 192.0.2.160");
    a.daemon().signal(Signal::HUP);
    a.daemon().wait_for_log("restarting in place");
    let mut service = with_client_ports(load_balancer("pooled", &[ipv4(160)]));
    service["metadata"]["annotations"].take();
    cluster.insist("POST", SERVICES, &service);
    lab.client().watching(ipv4(160)).wait_until_served_by(&a);
    wait_until("a holds them all again", || a.services_status()["counters"]["gains"] == 25);
    assert_stayed(lab, &before, None, since);
    cluster.delete_service("pooled");
    assert!(a.terminate().success());
    assert_eq!(spread(lab), Spread::new());
}

/// As with a static pod for the control plane and a DaemonSet for Services. On `a`, one process does both.
fn a_group_in_another_process_keeps_its_port_and_its_vip(cluster: &Cluster) {
    let lab = &cluster.lab;
    let [a, b, c] = lab.each_node();
    lab.observer().watch(VIP);
    let groups = [&b, &c].map(|node| node.start_daemon(node.command(vipd_path()).args(["run", "--vip=192.0.2.100"])));
    let (holder, since) = (wait_for("a node holds the VIP", || lab.holder_of(VIP)), Instant::now());
    groups.iter().for_each(|group| group.wait_for_log("using eth0"));
    a.start_services("--vip=192.0.2.100");
    [&b, &c].map(|node| node.start_services("")).iter().for_each(|daemon| daemon.wait_for_log("the Services use 7447"));
    assert_clients_reach(lab, &rebalance(lab, &a));

    cluster.add_service("on-the-vip", &[VIP]);
    holder.wait_for_status("default/on-the-vip");
    sleep(secs(1));
    cluster.delete_service("on-the-vip");
    sleep(secs(1));
    assert_stayed(lab, &Spread::from([(VIP, holder)]), None, since);
    groups.iter().for_each(|group| assert!(group.terminate().success()));
}

/// No daemon for Services is told of this VIP, and the leader's own kernel does not answer its probes.
fn a_vip_that_only_the_leaders_node_holds_is_not_dealt(cluster: &Cluster) {
    let (lab, vip) = (&cluster.lab, ipv4(101));
    let holder = leader(lab, &lab.node("a"));
    let group = holder.spawn(holder.command(vipd_path()).args(["run", "--vip=192.0.2.101", "--peer-port=7500"]));
    lab.observer().watch(vip);
    wait_for("the group holds its VIP", || lab.holder_of(vip));
    let since = Instant::now();
    cluster.add_service("untold", &[vip]);
    wait_until("the Service is told of the VIP", || holder.services_status()["services"].to_string().contains("VIP"));
    cluster.delete_service("untold");
    assert_stayed(lab, &Spread::from([(vip, holder)]), None, since);
    assert!(group.terminate().success());
}

/// kube-proxy's IPVS mode puts each address on every node, and without `strictARP` they all answer.
fn addresses_that_every_node_answers_for_are_reported_and_served(cluster: &Cluster) {
    let (lab, address) = (&cluster.lab, ipv4(170));
    lab.observer().watch(address);
    lab.nodes().iter().for_each(|node| drop(node.ip(&format!("address add {address}/32 dev lo"))));
    cluster.add_service("ipvs", &[address]);
    leader(lab, &lab.node("a")).wait_for_status("strictARP");

    lab.nodes().iter().for_each(|node| node.sysctl("net/ipv4/conf/all/arp_ignore", "1"));
    let holder = wait_for("one node answers", || lab.holder_of(address));
    lab.client().watching(address).wait_until_served_by(&holder);
    cluster.delete_service("ipvs");
    wait_until("nobody answers", || lab.answerers(address).is_empty());
    assert!(lab.nodes().iter().all(|node| node.has_address(address)));
}

fn another_hosts_address_is_left_to_it(cluster: &Cluster) {
    let (lab, address) = (&cluster.lab, ipv4(180));
    let (other_host, since) = (lab.client(), Instant::now());
    other_host.ip(&format!("address add {address}/32 dev eth0"));
    lab.observer().watch(address);
    cluster.add_service("typo", &[address]);
    lab.node("b").wait_for_status(&format!("{} answers for it", other_host.mac()));
    let rounds = lab.observer().rounds_since(since);
    assert!(rounds.iter().filter(|round| round.vip == address).all(|round| round.answerers == [other_host.mac()]));

    other_host.ip(&format!("address del {address}/32 dev eth0"));
    wait_for("a node takes it", || lab.holder_of(address).filter(|holder| holder != other_host));
    cluster.delete_service("typo");
}

fn without_ipv4_the_nodes_meet_over_ipv6(cluster: &Cluster) {
    let lab = &cluster.lab;
    lab.nodes().iter().for_each(Host::power_off);
    cluster.write_kubeconfig("vip.conf", "vip", lab.router().address6());
    let since = Instant::now();
    for node in lab.nodes() {
        node.power_on();
        node.ip("-4 address flush dev eth0");
        node.start_services("");
    }
    let [a, ..] = lab.each_node::<3>();
    a.daemon().wait_for_log("using eth0 as 2001:db8::b");
    let before = wait_for("the IPv6 addresses are served", || Some(spread(lab)).filter(|spread| spread.len() == 6));
    assert!(before.keys().all(IpAddr::is_ipv6));
    a.wait_for_status("this node cannot hold");
    assert_clients_reach(lab, &before);

    let lost = &before[&ipv6(130)];
    lost.power_off();
    let after =
        wait_for("they are served again", || Some(spread(lab)).filter(|it| it.len() == 6 && share(it, lost) == 0));
    assert_clients_reach(lab, &after);
    lab.assert_never_two_answerers_since(since);
}
