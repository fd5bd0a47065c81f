//! One group over several links and families (rule 14).

use std::thread;
use std::time::Instant;

use crate::hooks::{RECORD, events};
use crate::lab::*;

fn nat_pair() -> Lab {
    Lab::with_nodes(["a", "b"]).flags(["--vip", &WAN_VIP.to_string()]).flags(RECORD).build()
}

fn wait_until_forwarded_by(lab: &Lab, gateways: &Gateways, traffic: &Client, node: &Host) {
    wait_until(&format!("{node} alone has both VIPs"), || gateways.holder().as_ref() == Some(node));
    traffic.wait_until_served_by(&lab.node("server"));
}

fn wait_until_whole(lab: &Lab) {
    for node in lab.nodes() {
        wait_until("no link is lost", || !node.status().to_string().contains("link_lost"));
    }
}

#[test]
fn a_fault_on_a_standbys_port_costs_no_packet_and_runs_no_hook() {
    let lab = nat_pair();
    let (gateways, [a, b]) = (lab.make_gateways(), lab.each_node());
    lab.start_with_holder(&a);
    let traffic = lab.client().watching(Gateways::SERVER);
    wait_until_forwarded_by(&lab, &gateways, &traffic, &a);
    let since = Instant::now();
    for link in [LAN, WAN] {
        gateways.stop_forwarding(&b, link);
        a.wait_for_status("b cannot serve 1 of the group's VIPs");
        thread::sleep(secs(2));
        lab.heal();
        wait_until_whole(&lab);
    }
    traffic.assert_lost_nothing_since(since);
    assert_eq!([events(&lab, &a), events(&lab, &b)], ["gained", "lost"]);
    lab.assert_promises_kept();
}

#[test]
fn a_holder_whose_port_stops_forwarding_hands_both_vips_over() {
    let lab = nat_pair();
    let (gateways, [a, b]) = (lab.make_gateways(), lab.each_node());
    lab.start_with_holder(&a);
    let traffic = lab.client().watching(Gateways::SERVER);
    wait_until_forwarded_by(&lab, &gateways, &traffic, &a);
    // The LAN has no gateway, so the holder needs a moment to tell the standby of a host there.
    thread::sleep(secs(3));
    for (link, holder, standby) in [(LAN, &a, &b), (WAN, &b, &a)] {
        gateways.stop_forwarding(holder, link);
        wait_until_forwarded_by(&lab, &gateways, &traffic, standby);
        lab.assert_holder_stays(standby);
        lab.heal();
        wait_until_whole(&lab);
    }
    assert_eq!([events(&lab, &a), events(&lab, &b)], ["gained lost gained", "lost gained lost"]);
    lab.assert_promises_kept();
}

#[test]
fn a_link_that_every_node_has_lost_takes_no_other_vip_down() {
    let lab = nat_pair();
    let (gateways, [a, b]) = (lab.make_gateways(), lab.each_node());
    lab.start_with_holder(&a);
    let since = Instant::now();
    for node in [&b, &a] {
        gateways.set_carrier(node, WAN, false);
        a.wait_for_status(&format!("{node} cannot serve"));
    }
    wait_until("the VIP has left the dead link", || !a.has_address(WAN_VIP));
    lab.assert_held_since(&a, since);

    let traffic = lab.client().watching(Gateways::SERVER);
    gateways.set_carrier(&a, WAN, true);
    wait_until_forwarded_by(&lab, &gateways, &traffic, &a);
    assert_eq!(events(&lab, &a), "gained");

    gateways.set_carrier(&a, LAN, false);
    a.wait_for_status("a cannot serve");
    gateways.set_carrier(&b, WAN, true);
    wait_until_forwarded_by(&lab, &gateways, &traffic, &b);
}

#[test]
fn a_family_that_every_node_has_lost_takes_no_other_vip_down() {
    let lab = Lab::with_nodes(["a", "b"]).vips([VIP, VIP6]).build();
    let [a, b] = lab.each_node();
    lab.start_with_holder(&a);
    for node in [&b, &a] {
        node.sysctl("net/ipv6/conf/eth0/disable_ipv6", "1");
        a.wait_for_status(&format!("{node} cannot serve"));
    }
    let (traffic, since) = (lab.client().watching(VIP), Instant::now());
    thread::sleep(secs(2));
    traffic.assert_lost_nothing_since(since);
    assert_eq!(traffic.servers_since(since), [a]);

    b.sysctl("net/ipv6/conf/eth0/disable_ipv6", "0");
    b.configure_link();
    lab.wait_until_held_by(&b);

    // A node that has lost only its own address still serves more than one that lacks a family.
    b.ip(&format!("address del {}/24 dev eth0", b.address()));
    lab.wait_until_held_by(&b);
    lab.assert_holder_stays(&b);
    lab.assert_never_two_answerers();
}

#[test]
fn a_dead_vlan_of_a_trunk_moves_the_group_only_if_it_is_the_holders() {
    let lab = nat_pair();
    let (gateways, [a, b]) = (lab.make_gateways(), lab.each_node());
    // To vipd, two links with one MAC are the VLANs of one port.
    [&a, &b].into_iter().for_each(|node| _ = node.ip(&format!("link set dev wan address {}", node.mac())));
    lab.start_with_holder(&a);
    let traffic = lab.client().watching(Gateways::SERVER);
    wait_until_forwarded_by(&lab, &gateways, &traffic, &a);
    // The nodes' first frames, which may have used up a budget, must be more than a second old.
    thread::sleep(secs(3));
    let since = Instant::now();
    gateways.stop_forwarding(&b, LAN);
    a.wait_for_status("b cannot serve 1 of the group's VIPs");
    thread::sleep(secs(2));
    lab.heal();
    wait_until_whole(&lab);
    traffic.assert_lost_nothing_since(since);
    assert_eq!(events(&lab, &b), "lost");

    gateways.stop_forwarding(&a, WAN);
    wait_until_forwarded_by(&lab, &gateways, &traffic, &b);
    lab.heal();
    wait_until_whole(&lab);
    gateways.set_carrier(&b, LAN, false);
    wait_until_forwarded_by(&lab, &gateways, &traffic, &a);
}
