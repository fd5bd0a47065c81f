//! Credentials in every state, and the ways to an API server.

use std::fs;
use std::time::Instant;

use serde_json::json;

use super::{SHORT_LEASE, delete_lease, wait_until_ready};
use crate::lab::*;

#[test]
fn a_lone_node_keeps_the_vip_whatever_its_credential_and_across_a_restart() {
    let cluster = Lab::with_nodes(["a"]).flags(["--control-plane", "--kubeconfig=admin.conf"]).cluster();
    let (lab, a) = (&cluster.lab, cluster.lab.node("a"));
    // Nothing listens on the loopback address, and the certificate does not name this one.
    cluster.start_api_with(&a, &["--bind-address", &a.address().to_string()]);
    cluster.grant(Cluster::kube_vip_rules());
    cluster.add_node_object(&a);
    fs::create_dir(lab.path("admin.conf")).unwrap();
    a.start_pod(&[]);
    lab.wait_until_held_by(&a);
    let since = Instant::now();

    a.wait_for_status("admin.conf is a directory");
    wait_until_ready(&lab.nodes());
    fs::remove_dir(lab.path("admin.conf")).unwrap();
    lab.write("admin.conf", "");
    a.wait_for_status("admin.conf is empty");

    Authority::new(&a, "other-ca").issue("impostor", "/CN=vip", "DNS:vip");
    cluster.write_kubeconfig("admin.conf", "impostor", VIP);
    a.wait_for_status("401 Unauthorized");
    let good = fs::read_to_string(cluster.write_kubeconfig("good.conf", "vip", VIP)).unwrap();
    lab.write("admin.conf", good.replace("/ca.crt", "/other-ca.crt"));
    a.wait_for_status("failed TLS");
    lab.write("admin.conf", &good);
    cluster.wait_until_lease_names(&a);
    wait_until_ready(&lab.nodes());

    // The only control-plane Node leaves the address for its replacement, which here is a DaemonSet's pod.
    cluster.wait_until_lease_names(&a);
    assert!(a.terminate().success());
    lab.assert_holder_stays_for(&a, secs(7));
    fs::remove_file(lab.path("admin.conf")).unwrap();
    lab.write("account/token", "vip-token");
    lab.write("account/ca.crt", fs::read(lab.path("ca.crt")).unwrap());
    let vipd = a.run_command();
    let mut pod = a.pod_command(vipd.get_program(), Some("account"));
    let (unused, proxy) = (ipv4(99).to_string(), format!("http://{}:3128", ipv4(99)));
    pod.args(vipd.get_args()).envs([("KUBERNETES_SERVICE_HOST", &unused), ("HTTPS_PROXY", &proxy)]);
    a.start_daemon(&mut pod);
    cluster.wait_until_lease_names(&a);

    // It needs no more rights than client-go's election does, and backs off when it may not watch.
    cluster.grant(json!([Cluster::lease_rule(&["get", "create", "update"])]));
    a.kill();
    let daemon = a.start_daemon(&mut pod);
    cluster.wait_until_lease_names(&a);
    let (before, counting) = ((cluster.requests().len(), daemon.log().lines().count()), Instant::now());
    lab.assert_holder_stays_for(&a, secs(10));
    let requests = cluster.requests().len() - before.0;
    assert!(requests as u64 <= 4 * counting.elapsed().as_secs(), "{requests} requests");
    assert!(daemon.log().lines().count() - before.1 <= 4, "{}", daemon.log());
    delete_lease(&cluster);
    cluster.wait_until_lease_names(&a);

    cluster.grant(json!([Cluster::lease_rule(&["get", "list", "watch"])]));
    a.wait_for_status("cannot update resource");
    lab.assert_held_since(&a, since);
    assert!(!daemon.log().contains("vip-token"));
}

#[test]
fn a_node_whose_api_server_vanishes_finds_another_and_standbys_only_watch() {
    let plan =
        Lab::with_nodes(["a", "b", "c", "d"]).flags(["--kubeconfig=vip.conf", "--lease=kube-system/plndr-cp-lock"]);
    let cluster = plan.flags(SHORT_LEASE).cluster();
    let lab = &cluster.lab;
    let [a, b, first_api, second_api] = lab.each_node();
    cluster.start_api(&first_api);
    cluster.start_api(&second_api);
    cluster.grant(Cluster::kube_vip_rules());
    // The second server can be known only from the cluster's endpoints.
    let kubeconfig = fs::read_to_string(cluster.write_kubeconfig("vip.conf", "vip", first_api.address())).unwrap();
    lab.write("vip.conf", kubeconfig.replace(r#""server":"#, r#""tls-server-name":"kubernetes","server":"#));
    a.start_pod(&[]);
    cluster.wait_until_lease_names(&a);
    b.start_pod(&[]).wait_for_log("the store answers");
    cluster.wait_until_lease_names(&a);

    let asked_by_standby = || cluster.requests().iter().filter(|it| it["sourceIPs"][0] == json!(b.address())).count();
    wait_until("the standby follows three renewals without asking", || {
        let before = asked_by_standby();
        (0..3).for_each(|_| cluster.wait_until_lease_names(&a));
        before > 0 && asked_by_standby() == before
    });

    // No connection is reset, so the watches just fall silent.
    first_api.power_off();
    a.power_off();
    lab.wait_until_held_by(&b);
    cluster.wait_until_lease_names(&b);

    // The survivor of a pair holds the VIP with no store at all.
    a.power_on();
    a.start_pod(&[]);
    a.wait_until_following(&b);
    second_api.power_off();
    b.power_off();
    lab.wait_until_held_by(&a);
    lab.assert_never_two_answerers();
}
