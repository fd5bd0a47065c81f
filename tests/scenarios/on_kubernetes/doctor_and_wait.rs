//! `vipd wait` and `vipd doctor` through the life of one cluster. Each step puts right what it broke.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::commands::assert_fails;
use crate::lab::*;

const FLAGS: [&str; 3] = ["--control-plane", "--kubeconfig", "vip.conf"];
const BEFORE_INSTALLING: &str = "--vip 192.0.2.100 --control-plane --kubeconfig admin.conf";

#[test]
fn wait_follows_a_bootstrap_and_doctor_finds_each_fault_of_the_cluster() {
    let cluster = Lab::with_nodes(["a", "b"]).cluster();
    let [a, b] = cluster.lab.each_node();
    cluster.write_kubeconfig("admin.conf", "admin", a.address());
    cluster.write_kubeconfig("vip.conf", "vip", VIP);

    wait_ends_only_when_the_api_is_ready(&cluster, &a);
    missing_rights_are_listed(&cluster, &a);
    a_healthy_cluster_has_no_finding(&cluster, &a);
    a_node_with_the_vip_for_its_address_is_found(&cluster, &b);
    a_vip_in_the_clusters_networks_is_found(&cluster, &b);
    a_certificate_that_lacks_the_endpoint_is_found(&cluster, &b);
    a_refused_credential_is_found(&cluster, &b);
    a_service_that_gets_no_address_is_found(&cluster, &b);
    a_workers_local_proxy_is_waited_for_and_examined(&cluster, &b);
    wait_is_not_content_with_a_server_that_is_shutting_down(&cluster, &a);
}

fn wait(host: &Host, flags: &str) -> Finished {
    host.run(host.pod_command(vipd_path(), None).arg("wait").args(flags.split_whitespace()))
}

fn wait_ends_only_when_the_api_is_ready(cluster: &Cluster, a: &Host) {
    let start = |host: &Host, flags: &[&str]| {
        host.spawn(host.pod_command(vipd_path(), None).args(["wait", "--timeout", "10m"]).args(flags))
    };
    let waiters = [start(a, &[]), start(cluster.lab.client(), &["--vip", "192.0.2.100", "--control-plane"])];
    a.start_pod(&FLAGS);
    cluster.lab.wait_until_held_by(a);
    assert_fails(wait(a, "--timeout 3s"), 1, "missing  192.0.2.100:6443 accepts connections");
    assert!(waiters.iter().all(Process::is_running));

    cluster.start_api(a);
    for waiter in waiters {
        assert!(waiter.wait_for_exit().success());
        waiter.wait_for_log("The API at 192.0.2.100:6443 is ready.");
    }
    assert!(wait(cluster.lab.client(), "--vip 192.0.2.100").expect_success().contains("is ready"));

    // As with k3s, which lets nobody in without a credential.
    let binding = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/system:public-info-viewer";
    cluster.insist("DELETE", binding, &Value::Null);
    let anonymous = || wait(cluster.lab.client(), "--vip 192.0.2.100 --timeout 2s").stderr;
    wait_until("an anonymous wait is refused", || anonymous().contains("give --kubeconfig"));
    wait(cluster.lab.client(), "--vip 192.0.2.100 --kubeconfig admin.conf").expect_success();
}

fn missing_rights_are_listed(cluster: &Cluster, a: &Host) {
    a.wait_for_findings(&["missing_rights", "store_down"]).assert_says(&["get, list, watch, update leases", "403"]);
    let mut rules = Cluster::kube_vip_rules();
    rules[0] = Cluster::lease_rule(&["get", "list", "create", "update"]);
    cluster.grant(rules);
    a.wait_for_findings(&["missing_rights"]).assert_says(&["may not watch leases/plndr-cp-lock in kube-system"]);
    cluster.grant(Cluster::kube_vip_rules());
}

fn a_healthy_cluster_has_no_finding(cluster: &Cluster, a: &Host) {
    cluster.add_node_object(a);
    cluster.insist("PATCH", "/api/v1/nodes/a", &json!({ "spec": { "podCIDRs": ["10.244.0.0/24"] } }));
    cluster.wait_until_lease_names(a);
    a.wait_for_findings(&[]).assert_healthy();
    let joining = cluster.lab.node("b").doctor(BEFORE_INSTALLING);
    joining.assert_nothing();
    assert_eq!(joining.0["skipped"].as_array().unwrap().len(), 1, "more than the daemon is skipped: {}", joining.0);
}

/// Runs `look` while the object exists.
fn with_object(cluster: &Cluster, collection: &str, object: Value, look: impl FnOnce()) {
    cluster.insist("POST", collection, &object);
    look();
    cluster.insist("DELETE", &format!("{collection}/{}", object["metadata"]["name"].as_str().unwrap()), &Value::Null);
}

fn a_node_with_the_vip_for_its_address_is_found(cluster: &Cluster, b: &Host) {
    // It is on the list's second page.
    for number in 0..50 {
        cluster.insist("POST", "/api/v1/nodes", &json!({ "metadata": { "name": format!("worker-{number}") } }));
    }
    let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    let definition = json!({
        "metadata": { "name": "ciliumnodes.cilium.io" },
        "spec": {
            "group": "cilium.io",
            "scope": "Cluster",
            "names": { "plural": "ciliumnodes", "kind": "CiliumNode" },
            "versions": [{ "name": "v2", "served": true, "storage": true, "schema": schema }],
        },
    });
    cluster.insist("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
    let (metadata, spec) = (json!({ "name": "z" }), json!({ "addresses": [{ "type": "InternalIP", "ip": VIP }] }));
    let node = json!({ "metadata": metadata, "status": { "addresses": [{ "type": "InternalIP", "address": VIP }] } });
    let cilium_node = json!({ "apiVersion": "cilium.io/v2", "kind": "CiliumNode", "metadata": metadata, "spec": spec });
    with_object(cluster, "/api/v1/nodes", node, || {
        with_object(cluster, "/apis/cilium.io/v2/ciliumnodes", cilium_node, || {
            let evidence = ["the Node z has it as its InternalIP", "the CiliumNode z", "--node-ip"];
            b.doctor(BEFORE_INSTALLING).assert_only("node_address", &evidence);
        });
    });
}

fn a_vip_in_the_clusters_networks_is_found(cluster: &Cluster, b: &Host) {
    let maps = "/api/v1/namespaces/kube-system/configmaps";
    let map = |name: &str, data: Value| json!({ "metadata": { "name": name }, "data": data });
    let kubeadm = map("kubeadm-config", json!({ "ClusterConfiguration": "networking:\n  podSubnet: 192.0.0.0/16\n" }));
    let cilium = map("cilium-config", json!({ "ipam": "cluster-pool", "cluster-pool-ipv4-cidr": "192.0.0.0/8" }));
    let node = json!({ "metadata": { "name": "z" }, "spec": { "podCIDRs": ["192.0.2.0/25"] } });
    let evidence = ["podSubnet has 192.0.0.0/16", "cilium-config", "the Node z has 192.0.2.0/25"];
    with_object(cluster, maps, kubeadm, || {
        with_object(cluster, maps, cilium, || {
            with_object(cluster, "/api/v1/nodes", node, || {
                b.doctor(BEFORE_INSTALLING).assert_only("in_pod_cidr", &evidence)
            });
        });
    });

    let inside = "--vip 198.51.100.7 --route-table 198 --lease a/b --kubeconfig admin.conf --elect";
    b.doctor(inside).assert_only("in_service_cidr", &["the ServiceCIDR kubernetes has 198.51.100.0/24"]);
    // Beside the API server, no credential is needed.
    let beside = cluster.lab.node("a").doctor("--vip 198.51.100.7 --route-table 198");
    beside.assert_only("in_service_cidr", &["kube-apiserver's --service-cluster-ip-range"]);
}

fn a_certificate_that_lacks_the_endpoint_is_found(cluster: &Cluster, b: &Host) {
    let flags = "--vip 192.0.2.101 --control-plane --kubeconfig admin.conf";
    let evidence = ["does not name 192.0.2.101", "192.0.2.11:6443 has one for kubernetes, 192.0.2.100", "certSANs"];
    b.doctor(flags).assert_only("certificate", &evidence);

    // Clients that dial a name need only that name.
    cluster.lab.write("hosts", "192.0.2.101 kubernetes api.example.com\n");
    b.doctor(&flags.replace("192.0.2.101", "kubernetes")).assert_nothing();
    b.doctor(&flags.replace("192.0.2.101", "api.example.com")).assert_only("certificate", &["name api.example.com"]);
}

fn a_refused_credential_is_found(cluster: &Cluster, b: &Host) {
    Authority::new(b, "another-ca").issue("foreign", "/CN=admin", "DNS:admin");
    cluster.write_kubeconfig("foreign.conf", "foreign", VIP);
    b.doctor(&BEFORE_INSTALLING.replace("admin", "foreign")).assert_only("credential_refused", &["401"]);
}

fn a_service_that_gets_no_address_is_found(cluster: &Cluster, b: &Host) {
    let start = |user: &str| {
        cluster.write_kubeconfig("services.conf", user, VIP);
        let flags = ["run", "--services", "--pool=192.0.2.200-192.0.2.200", "--kubeconfig=services.conf"];
        b.start_daemon(b.pod_command(vipd_path(), None).args(flags))
    };
    start("vip");
    b.wait_for_findings(&["services_api"]).assert_says(&["403"]);
    b.terminate();
    start("admin");
    b.wait_for_findings(&["no_node"]).assert_says(&["no Node named b"]);
    cluster.add_node_object(b);
    b.wait_for_findings(&[]).assert_healthy();
    for name in ["first", "second"] {
        let service =
            json!({ "metadata": { "name": name }, "spec": { "type": "LoadBalancer", "ports": [{ "port": 80 }] } });
        cluster.insist("POST", "/api/v1/namespaces/default/services", &service);
    }
    b.wait_for_findings(&["service_not_served"]).assert_says(&["default/second"]);
    b.terminate();
}

fn a_workers_local_proxy_is_waited_for_and_examined(cluster: &Cluster, b: &Host) {
    let start = |kubeconfig: &str, cache: &str| {
        let mut command = b.pod_command(vipd_path(), None);
        command.args(["run", "--local-proxy=7445", "--local-proxy-seed=192.0.2.100", "--kubeconfig", kubeconfig]);
        b.start_daemon(command.arg("--local-proxy-cache").arg(cluster.lab.path(cache)))
    };
    let other_program = b.enter(|| TcpListener::bind("127.0.0.1:7445")).unwrap();
    start("vip.conf", "vip.conf/not-a-directory");
    b.wait_for_findings(&["proxy_port", "proxy_cache"]);
    assert_fails(wait(b, "--timeout 2s"), 1, "missing  the local proxy listens");
    drop(other_program);
    b.terminate();

    start("vip.conf", "cache");
    assert!(wait(b, "--kubeconfig admin.conf").expect_success().contains("127.0.0.1:7445 is ready"));
    b.wait_for_findings(&[]).assert_healthy();
    cluster.grant(json!([Cluster::kube_vip_rules()[0]]));
    b.terminate();
    start("vip.conf", "cache");
    b.wait_for_findings(&["proxy_discovery"]).assert_says(&["403"]);
}

fn wait_is_not_content_with_a_server_that_is_shutting_down(cluster: &Cluster, a: &Host) {
    cluster.api(a).signal(Signal::TERM);
    a.wait_for_status("shutting down");
    let finished = wait(cluster.lab.client(), "--vip 192.0.2.100 --kubeconfig admin.conf --timeout 5s");
    assert_fails(finished, 1, "the server is shutting down");
    cluster.lab.node("b").wait_for_findings(&["proxy_no_server"]).assert_says(&["shutting down"]);
}
