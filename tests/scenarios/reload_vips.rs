//! A reload that adds or removes a VIP leaves the group's other VIPs where they are.

use std::net::IpAddr;
use std::time::Instant;

use serde_json::{Value, json};

use crate::commands::{group, wait_until_acquainted};
use crate::lab::*;

const HIGHER: IpAddr = ipv4(101);
const LOWER: IpAddr = ipv4(99);

/// Three nodes with one file each, of which `a` holds the lab's VIP.
struct Nodes {
    lab: Lab,
    settings: Value,
    since: Instant,
}

impl Nodes {
    fn start(lab: Lab, settings: Value) -> Self {
        let mut nodes = Self { lab, settings, since: Instant::now() };
        for node in nodes.lab.nodes() {
            nodes.start_node(&node, nodes.lab.vips());
        }
        let a = nodes.lab.node("a");
        nodes.lab.settle();
        let address = if nodes.lab.vips()[0].is_ipv6() { a.address6() } else { a.address() };
        wait_until("a holds the VIP", || nodes.lab.wait_for_holder().vipd(["move", &address.to_string()]).succeeded());
        nodes.lab.wait_until_held_by(&a);
        nodes.since = Instant::now();
        nodes
    }

    fn write(&self, node: &Host, vips: &[IpAddr]) -> String {
        let mut settings = self.settings.clone();
        settings["vip"] = json!(vips);
        self.lab.write(&format!("{node}.yaml"), settings.to_string())
    }

    fn start_node(&self, node: &Host, vips: &[IpAddr]) {
        node.start_daemon(node.command(vipd_path()).args(["run", "--config", &self.write(node, vips)]));
    }

    fn reload(&self, node: &Host, vips: &[IpAddr]) -> String {
        self.write(node, vips);
        node.vipd(["reload"]).expect_success()
    }

    /// Reloads the nodes in this order, and waits until they elect together with these VIPs.
    fn change_to(&self, vips: &[IpAddr], order: [&str; 3]) {
        for node in order.map(|name| self.lab.node(name)) {
            wait_until_acquainted(&self.lab, &node);
            self.reload(&node, vips);
        }
        self.wait_until_all_have(vips);
    }

    fn wait_until_all_have(&self, vips: &[IpAddr]) {
        let a = self.lab.node("a");
        wait_until("every node has the VIPs, and follows a", || {
            let has_them = |status: Value| status["vips"] == json!(vips) && !status["holder"].is_null();
            self.lab.nodes().iter().map(group).all(has_them) && vips.iter().all(|vip| a.has_address(*vip))
        });
        self.lab.assert_held_since(&a, self.since);
    }

    fn assert_failover_works(&self, vips: &[IpAddr]) {
        let a = self.lab.node("a");
        a.power_off();
        let successor = self.lab.wait_for_holder_other_than(&a);
        assert!(vips.iter().all(|vip| successor.has_address(*vip)));
        self.lab.assert_never_two_answerers();
    }
}

fn three_nodes() -> Plan {
    Lab::with_nodes(["a", "b", "c"])
}

#[test]
fn vips_come_and_go_in_any_order_of_nodes_even_the_lowest() {
    let nodes = Nodes::start(three_nodes().build(), json!({}));
    let [a, b, c] = nodes.lab.each_node();
    nodes.change_to(&[VIP, HIGHER], ["b", "a", "c"]);

    assert!(nodes.reload(&a, &[VIP, VIP6]).contains(&format!("adding {VIP6} and removing {HIGHER}")));
    assert!(a.has_address(VIP6) && !a.has_address(HIGHER));
    nodes.change_to(&[VIP, VIP6], ["c", "b", "a"]);

    wait_until_acquainted(&nodes.lab, &a);
    assert!(nodes.reload(&a, &[LOWER, VIP]).contains("wait until these nodes have the same VIPs: "));
    assert_eq!(group(&a)["problems"][0]["kind"], "reload_pending");
    nodes.change_to(&[LOWER, VIP], ["a", "c", "b"]);
    nodes.change_to(&[VIP], ["b", "c", "a"]);
    wait_until("the old lowest VIP has gone", || !a.has_address(LOWER));

    // A node that is restarted with the new list counts as reloaded, once it has left the old election.
    wait_until_acquainted(&nodes.lab, &a);
    for node in [&a, &b] {
        nodes.reload(node, &[LOWER, VIP]);
    }
    c.terminate();
    nodes.start_node(&c, &[LOWER, VIP]);
    nodes.wait_until_all_have(&[LOWER, VIP]);
    nodes.assert_failover_works(&[LOWER, VIP]);
}

#[test]
fn a_quorum_keeps_its_vip_when_a_lower_one_is_added() {
    let lab = three_nodes().build();
    let peers = Vec::from_iter(lab.nodes().iter().map(Host::address));
    // A slow heartbeat keeps a busy machine's stall from ending the quorum while the group restarts.
    let nodes = Nodes::start(lab, json!({"peers": peers, "require": "quorum", "heartbeat": "300ms"}));
    nodes.change_to(&[LOWER, VIP], ["c", "a", "b"]);
    nodes.assert_failover_works(&[LOWER, VIP]);
}

#[test]
fn an_ipv6_group_gains_an_ipv4_vip_and_then_elects_in_ipv4() {
    let nodes = Nodes::start(three_nodes().vips([VIP6]).build(), json!({}));
    nodes.change_to(&[VIP, VIP6], ["b", "c", "a"]);
    nodes.assert_failover_works(&[VIP, VIP6]);
}

#[test]
fn without_peer_udp_a_lower_vip_is_added_at_once() {
    let lab = three_nodes().build();
    lab.drop_udp();
    let nodes = Nodes::start(lab, json!({}));
    nodes.lab.settle();
    for name in ["b", "a", "c"] {
        nodes.reload(&nodes.lab.node(name), &[LOWER, VIP]);
    }
    nodes.wait_until_all_have(&[LOWER, VIP]);
}
