//! What vipd asks of Neutron, judged by whether the client is then served.

use std::thread;
use std::time::Instant;

use serde_json::{Value, json};

use super::{PROMPTLY, openstack};
use crate::cloud::*;
use crate::lab::*;

const WITH_OPENSTACK: [&str; 3] = ["--openstack", "--openstack-interval", "2s"];

#[test]
fn ensure_on_three_nodes_at_once_lets_clients_through_port_security() {
    let project = Project::new(Lab::with_nodes(["a", "b", "c"]).vips([VIP, VIP6]));
    let [a, b, c] = project.each_server();
    let (client, outsider) = (project.client(), project.add_outsider());
    let group = project.default_group();
    let from_outside =
        json!({ "security_group_id": group, "direction": "ingress", "remote_ip_prefix": "203.0.113.0/24" });
    project.member.create("security_group_rule", from_outside);

    a.start();
    wait_until("a holds the VIP", || a.has_address(VIP));
    client.watching(a.address()).wait_until_served_by(&a);
    assert!(client.connect(VIP).is_none(), "port security is off");
    a.terminate();

    thread::scope(|scope| {
        for server in [&a, &b, &c] {
            let ensure = format!("ensure --vip {VIP} --vip {VIP6} --floating-ip public");
            scope.spawn(move || openstack(server, &ensure));
        }
    });
    let judge = project.judge();
    judge.wait_until_virtual();
    assert!(judge.has_every_parent());
    for server in [&a, &b, &c] {
        assert_eq!(project.pairs_of(server), [VIP.to_string(), VIP6.to_string()]);
    }
    let floating = project.member.neutron("GET", "floatingips", Value::Null)["floatingips"].take();
    assert_eq!(floating.as_array().unwrap().len(), 1, "{floating}");
    let floating = floating[0]["floating_ip_address"].as_str().unwrap().parse().unwrap();

    project.cloud.ovn.sync();
    project.lab.start_all();
    let first = project.settle();
    let second = if first.hypervisor() == b.hypervisor() { &a } else { &b };
    let serves_everybody = |holder: &Server| {
        judge.assert_served_by(holder);
        // Members dial the floating IP too when it is the cluster's endpoint.
        for host in [&outsider, &a, &b, &c] {
            let reached = || host.connect(floating).is_some_and(|connection| connection.server == holder.host);
            wait_until(&format!("{host} reaches {holder} at {floating}"), reached);
        }
    };
    serves_everybody(&first);
    first.vipd(["move", &second.address().to_string()]).expect_success();
    serves_everybody(second);
}

#[test]
fn a_parent_that_neutron_has_lost_is_restored_by_ensure_and_by_a_starting_daemon() {
    let project = Project::new(Lab::with_nodes(["a", "b"]).vips([VIP, VIP6]));
    let [a, b] = project.each_server();
    let ensure = format!("ensure --vip {VIP} --vip {VIP6}");
    openstack(&a, &ensure);
    project.member.update_port(&b.port, project.pairs_for_vips());
    project.cloud.ovn.sync();
    let judge = project.judge();
    a.start();
    judge.assert_served_by(&a);

    judge.lose_parents_except(&a);
    assert!(!judge.has_every_parent());
    openstack(&b, &ensure);
    assert!(judge.has_every_parent());

    judge.lose_parents_except(&a);
    b.start_with(WITH_OPENSTACK);
    wait_until("b is a parent again", || judge.has_every_parent());
    project.cloud.ovn.sync();
    b.wait_until_ready();
    assert_eq!(project.settle().host, a.host);

    // Neutron 21 notes the holder's hypervisor in the VIP's port. Updating the port must not tie it there.
    a.terminate();
    judge.assert_served_by(&b);
}

#[test]
fn a_pair_that_someone_removes_is_reported_and_restored() {
    let project = Project::new(Lab::with_nodes(["a", "b"]).flags(WITH_OPENSTACK));
    project.client();
    project.lab.start_all();
    wait_for_pairs(&project);
    let judge = project.judge();
    judge.assert_served_by(&project.settle());

    // First from the holder's port, and then from both, which makes the VIP's port an ordinary one again.
    for victims in [vec![project.settle()], project.servers()] {
        let repairs = |server: &Server| server.status()["groups"][0]["openstack"]["repairs"].as_u64().unwrap();
        let before = Vec::from_iter(victims.iter().map(repairs));
        for server in &victims {
            project.member.update_port(&server.port, json!({ "allowed_address_pairs": [] }));
            server.note("* lost its pair");
        }
        for (server, before) in victims.iter().zip(before) {
            wait_until(&format!("{server} repairs its pair"), || repairs(server) > before);
            server.daemon().wait_for_log(&format!("lacks the pair for {VIP}"));
            assert_eq!(project.pairs_of(server), [VIP.to_string()]);
        }
        wait_for_pairs(&project);
        project.cloud.ovn.sync();
        judge.assert_served_by(&project.settle());
    }
}

#[test]
fn failover_needs_neither_keystone_nor_neutron() {
    let project = Project::alone(Lab::with_nodes(["a", "b"]).flags(WITH_OPENSTACK));
    let [a, b] = project.each_server();
    project.client();
    a.start();
    wait_until("a holds the VIP", || a.has_address(VIP));
    b.start();
    wait_for_pairs(&project);
    let judge = project.judge();
    let first = project.settle();
    let second = if first.host == a.host { &b } else { &a };
    judge.assert_served_by(&first);

    let since = Instant::now();
    project.stop_services();
    for server in [&a, &b] {
        let has_noticed = || server.status()["groups"][0]["openstack"]["answers"] == false;
        wait_until(&format!("{server} misses the API"), has_noticed);
    }
    judge.assert_served_only_by(&first, since);

    first.power_off();
    assert_eq!(project.settle().host, second.host);
    judge.assert_bound_within(PROMPTLY, second);
    judge.assert_served_by(second);

    // This daemon has never had an answer from Neutron.
    first.power_on();
    first.start();
    project.settle();
    second.terminate();
    judge.assert_bound_within(PROMPTLY, &first);
    judge.assert_served_by(&first);
}

/// The election learns of a pair up to a second after the status shows it, and until then may still move the VIP.
fn wait_for_pairs(project: &Project) {
    for server in project.servers() {
        let has_pair = || server.status()["groups"][0]["openstack"]["pair"] == "present";
        wait_until(&format!("{server} has its pair"), has_pair);
        server.wait_until_ready();
    }
    wait_until("the VIP has its port", || project.port_with(VIP).is_some());
}
