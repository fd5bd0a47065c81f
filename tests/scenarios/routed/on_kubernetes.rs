//! Routed groups in front of real API servers: which nodes announce, with and without `--elect`.

use std::time::Instant;

use super::router::Bird;
use super::*;

const CONTROL_PLANE: &str =
    "--control-plane --kubeconfig vip.conf --lease-duration 8s --lease-renew-deadline 6s --lease-renew-interval 1s";

fn cluster(flags: &str) -> (Cluster, Router) {
    let flags = format!("{EBGP} {CONTROL_PLANE} {flags}");
    let cluster = Lab::with_nodes(["a", "b"]).vips([ROUTED]).flags(words(&flags)).ask_every(secs(60)).cluster();
    let router = router_for_all(&cluster.lab, &Bird, false);
    (cluster, router)
}

#[track_caller]
fn assert_announcers_stay(router: &Router, lab: &Lab, nodes: &[&Host], seconds: u64) {
    let start = Instant::now();
    while start.elapsed() < secs(seconds) {
        assert_eq!(Vec::from_iter(&router.announcers(lab, ROUTED)), nodes);
        std::thread::sleep(millis(200));
    }
}

#[test]
fn a_node_announces_while_its_api_server_serves_and_a_stalled_etcd_withdraws_none() {
    let (cluster, router) = cluster("");
    let (lab, [a, b]) = (&cluster.lab, cluster.lab.each_node());
    cluster.write_kubeconfig("vip.conf", "vip", ROUTED);
    for node in [&a, &b] {
        node.start_pod(&[]).wait_for_log("BGP session established");
    }
    // The credential has no rights yet (P1), and a node that is still joining must reach the VIP elsewhere.
    cluster.start_api(&a);
    router.wait_for_announcers(lab, [&a]);
    assert!(!b.has_address(ROUTED));
    cluster.grant(Cluster::kube_vip_rules());
    cluster.start_api(&b);
    [&a, &b].into_iter().for_each(|node| cluster.add_node_object(node));
    router.wait_for_announcers(lab, [&a, &b]);

    let etcd = cluster.etcd.member(lab.router());
    etcd.freeze();
    assert_announcers_stay(&router, lab, &[&a, &b], 20);
    etcd.thaw();
    [&a, &b].into_iter().for_each(|node| drop(node.wait_for_status("through")));

    cluster.api(&b).freeze();
    wait_for_within(secs(60), "the hung node withdraws", || {
        (router.announcers(lab, ROUTED) == [a.clone()]).then_some(())
    });
    cluster.api(&b).thaw();
    router.wait_for_announcers(lab, [&a, &b]);

    cluster.api(&a).kill();
    router.wait_for_announcers(lab, [&b]);
    assert!(cluster.try_lease().is_null());
}

#[test]
fn with_elect_all_announce_until_the_lease_names_one() {
    let (cluster, router) = cluster("--elect --check none");
    let (lab, [a, b]) = (&cluster.lab, cluster.lab.each_node());
    let far = behind_the_router(lab);
    [&a, &b].into_iter().for_each(|node| drop(node.start_pod(&[])));
    router.wait_for_announcers(lab, [&a, &b]); // P1

    let api = cluster.start_api(lab.router());
    cluster.grant(Cluster::kube_vip_rules());
    cluster.write_kubeconfig("vip.conf", "vip", lab.router().address());
    let [holder] = wait_for("one node announces", || <[Host; 1]>::try_from(router.announcers(lab, ROUTED)).ok());
    let standby = lab.nodes_other_than(&holder).remove(0);
    cluster.wait_until_lease_names(&holder);
    standby.wait_for_status(&format!("names {holder}"));
    let client = far.watching(ROUTED);
    client.wait_until_served_by(&holder);
    let since = Instant::now();

    // The handover below has one second for two writes.
    api.raise_priority();
    cluster.etcd.member(lab.router()).raise_priority();
    api.freeze();
    assert_announcers_stay(&router, lab, &[&holder], 12); // P4
    api.thaw();
    cluster.wait_until_lease_names(&holder);
    standby.wait_for_status("through");
    assert!(holder.vipd(["move"]).stderr.contains("vipd drain"));

    holder.terminate();
    router.wait_for_announcers(lab, [&standby]);
    client.assert_lost_nothing_since(since);

    holder.start_pod(&[]).wait_for_log("the Lease names another node");
    standby.kill();
    router.wait_for_announcers(lab, [&holder]);
}

#[test]
fn the_manager_waits_for_its_nodes_annotations() {
    let cluster = Lab::with_nodes(["a"]).vips([ROUTED]).cluster();
    let (lab, a) = (&cluster.lab, cluster.lab.node("a"));
    let router = Router::start(lab, &Bird, &[Neighbour { password: Some("sesame"), ..Neighbour::at(a.address()) }]);
    let settings = "cp_enable=true bgp_enable=true address=203.0.113.1 annotation=example.com k8s_config_file=vip.conf";
    let variables = words(settings).into_iter().filter_map(|word| word.split_once('='));
    let daemon = a.start_daemon(a.pod_command(vipd_path(), None).arg("manager").envs(variables));
    cluster.start_api(&a);
    cluster.grant(Cluster::kube_vip_rules());
    cluster.write_kubeconfig("vip.conf", "vip", ROUTED);
    cluster.add_node_object(&a);
    daemon.wait_for_log("example.com/node-asn is missing");

    let annotations = serde_json::json!({
        "example.com/node-asn": "65000",
        "example.com/src-ip": "192.0.2.11",
        "example.com/peer-asn": "65001",
        "example.com/peer-ip": "192.0.2.1",
        "example.com/bgp-pass": "c2VzYW1l",
    });
    cluster.insist("PATCH", "/api/v1/nodes/a", &serde_json::json!({ "metadata": { "annotations": annotations } }));
    router.wait_for_announcers(lab, [&a]);
    assert!(a.terminate().success());
}
