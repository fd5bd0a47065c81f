//! Nodes behind a firewall that drops peer UDP.

use serde_json::Value;

use super::*;

/// The address of a `Local` Service for each node, which has that node's name.
const ADDRESSES: [IpAddr; 3] = [ipv4(150), ipv4(151), ipv4(152)];

#[test]
fn every_node_serves_its_local_services() {
    let cluster = Lab::with_nodes(["a", "b", "c"]).vips(ADDRESSES).ask_every(millis(50)).cluster_for_services();
    steps![&cluster;
        each_service_is_served_and_names_its_node,
        an_address_follows_its_endpoints_and_leaves_a_drained_node,
        the_other_addresses_stay_when_the_leader_loses_power,
    ];
    cluster.lab.assert_never_two_answerers();
}

fn wait_until_named(cluster: &Cluster, service: &Host, node: &Host) {
    wait_until(&format!("the Service {service} names {node}"), || {
        let service = cluster.request("GET", &format!("{SERVICES}/{service}"), &Value::Null).unwrap_or_default();
        service["metadata"]["annotations"]["kube-vip.io/vipHost"] == node.name()
    });
}

/// No other node knows the leader's name.
fn lone_leader(lab: &Lab) -> Host {
    wait_for("there is a leader", || lab.nodes().into_iter().find(|node| node.services_status()["leading"] == true))
}

fn each_service_is_served_and_names_its_node(cluster: &Cluster) {
    let lab = &cluster.lab;
    lab.drop_udp();
    for (node, address) in lab.nodes().iter().zip(ADDRESSES) {
        cluster.add_local_service(node.name(), address);
        cluster.set_endpoints(node.name(), &[node]);
    }
    for node in lab.nodes() {
        let mut command = node.manager_command(Manager::Vipd, None);
        command.env_remove("address").envs([("cp_enable", "false"), ("svc_enable", "true"), ("svc_election", "true")]);
        node.start_daemon(&mut command);
    }
    assert_clients_reach(lab, &wait_for_shares(lab, [1, 1, 1]));
    lab.nodes().iter().for_each(|node| wait_until_named(cluster, node, node));
}

fn an_address_follows_its_endpoints_and_leaves_a_drained_node(cluster: &Cluster) {
    let lab = &cluster.lab;
    let [first, second] = &lab.nodes_other_than(&lone_leader(lab))[..] else { unreachable!() };
    let before = wait_for_shares(lab, [1, 1, 1]);
    let client = lab.client().watching(*before.iter().find(|(_, node)| *node == first).unwrap().0);
    cluster.set_endpoints(first.name(), &[second]);
    client.wait_until_served_by(second);
    wait_until_named(cluster, first, second);

    cluster.set_endpoints(first.name(), &[first, second]);
    let said = second.vipd(["drain"]).expect_success();
    assert!(said.starts_with("Services: drained, but this node keeps"), "{said}");
    client.wait_until_served_by(first);
    second.vipd(["undrain"]).expect_success();
}

fn the_other_addresses_stay_when_the_leader_loses_power(cluster: &Cluster) {
    let lab = &cluster.lab;
    let (lost, before, since) = (lone_leader(lab), wait_for_shares(lab, [1, 1, 1]), Instant::now());
    let client = lab.client().watching(*before.iter().find(|(_, node)| **node == lost).unwrap().0);
    lost.power_off();
    // Whichever of the two leads next, the address is on the other at some point.
    for node in lab.nodes_other_than(&lost) {
        cluster.set_endpoints(lost.name(), &[&node]);
        client.wait_until_served_by(&node);
    }
    assert_stayed(lab, &before, Some(&lost), since);
}
