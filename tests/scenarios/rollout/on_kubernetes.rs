//! The life of a Helm release for Services, with a real API server. There is no kubelet, so the scenario runs the pods' programs.

use std::time::Instant;

use serde_json::{Value, json};

use super::*;
use crate::keys::{NEW_KEY, OLD_KEY};
use crate::lab::manual::{Page, sh};
use crate::monitoring::wait_for_metric;
use crate::routed::router::{Bird, Neighbour, Router};

#[test]
fn a_release_halts_a_bad_upgrade_follows_its_secret_and_is_uninstalled_as_printed() {
    let address = ipv4(64);
    let cluster = Lab::with_nodes(["a", "b"]).vips([address]).ask_every(millis(100)).cluster_for_services();
    let (lab, admin) = (&cluster.lab, cluster.lab.router());
    let [a, b] = lab.each_node();
    lab.add_lan("storage", [&a, &b]);
    lab.nodes().iter().for_each(|node| cluster.add_node_object(node));
    cluster.write_kubeconfig("admin.conf", "admin", admin.address());
    let programs = ["kubectl", "helm"].map(|name| format!("'{}'", kubernetes_program(name).display())).join(" ");
    sh(admin, &format!("mkdir bin; ln -s {programs} bin/; ln -s '{}/deploy' .", env!("CARGO_MANIFEST_DIR")));
    let values = json!({
        "controlPlane": false,
        "services": { "enabled": true, "pools": [{ "name": "lan", "addresses": ["192.0.2.64-192.0.2.65"] }] },
        "keySecret": "vipd",
        "env": [{ "name": "VIPD_KEY_ROTATION_DELAY", "value": "2s" }, { "name": "VIPD_METRICS_ADDRESS", "value": ":2112" }],
    });
    lab.write("values.json", values.to_string());
    let helm = |words: &str| sh(admin, &format!("helm --namespace kube-system {words}"));
    assert!(helm("install vipd deploy/helm/vipd --values values.json").contains("exec POD -- /vipd ready"));
    let mount = |node: &Host, key: &str| lab.write(&format!("{node}/key"), key);
    let mut pods = [&a, &b].map(|node| start_pod(&cluster, node, &mount(node, OLD_KEY)));
    cluster.add_service("web", &[address]);
    let holder = lab.wait_for_holder();
    let other = lab.nodes_other_than(&holder).remove(0);
    let wait_until_acquainted = || {
        for node in [&a, &b] {
            wait_until("both nodes share the Services", || node.services_status()["nodes"][1].is_object());
        }
    };
    wait_until_acquainted();
    let since = Instant::now();

    helm("upgrade vipd deploy/helm/vipd --reuse-values --set interface=storage");
    assert_halts(
        &other,
        start_pod(&cluster, &other, &mount(&other, OLD_KEY)),
        "192.0.2.64 would move from eth0 to storage",
    );
    helm("rollback vipd");
    for node in [&a, &b] {
        assert_halts(node, start_pod(&cluster, node, &lab.write("new", NEW_KEY)), "wrong key");
    }

    // The Secret changes, and a pod is replaced later.
    lab.nodes().iter().for_each(|node| drop(mount(node, NEW_KEY)));
    pods.iter().for_each(|pod| pod.wait_for_log("the old key is no longer accepted"));
    let index = usize::from(other == b);
    pods[index] = replace(&other, &pods[index], start_pod(&cluster, &other, &mount(&other, NEW_KEY)));
    wait_until_acquainted();
    lab.assert_held_since(&holder, since);

    pods[index].terminate();
    pods[index] = start_pod(&cluster, &other, &mount(&other, OLD_KEY));
    for node in [&a, &b] {
        wait_for_metric(node, "vipd_key_mismatch 1");
    }
    pods[index].wait_for_log("no datagram from");
    let diagnosis = other.doctor("");
    assert!(diagnosis.kinds().contains(&"wrong_key") && !diagnosis.kinds().contains(&"no_udp"), "{:#}", diagnosis.0);

    // Another installation is no predecessor. It leaves a Lease and a label, and a daemon that is killed leaves more.
    let group = run(&a, "--vip=192.0.2.100 --peer-port=7500 --kubeconfig=admin.conf --label-node");
    wait_until_ready(&a, &group);
    wait_until("the Node is labelled", || sh(admin, "kubectl get nodes --show-labels").contains("has-ip"));
    group.kill();
    sh(admin, "kubectl label node b service-provided.kube-vip.io/web.default=192.0.2.64");
    sh(
        admin,
        "kubectl annotate service web kube-vip.io/vipHost=b; kubectl wait --for=condition=vipd/Served service web",
    );
    uninstall(&cluster, &pods);
    routed_services_halt_on_a_wrong_router(&cluster, &a);
}

fn routed_services_halt_on_a_wrong_router(cluster: &Cluster, node: &Host) {
    let router = Router::start(&cluster.lab, &Bird, &[Neighbour::at(node.address())]);
    let good = "--bgp-as 65000 --bgp-peer 192.0.2.1:65001";
    let old = node.start_services(good);
    router.wait_for_announcers(&cluster.lab, [node]);
    assert_halts(node, node.start_services(&good.replace(":65001", ":65002")), "the router is in AS 65001");
    assert_halts(node, node.start_services(""), "announces the Services by BGP, and this one would do so on a link");
    replace(node, &old, node.start_services(good)).wait_for_log("BGP session established");
    router.wait_for_announcers(&cluster.lab, [node]);
}

/// Runs the DaemonSet's command with its variables, and only the rights of its service account.
fn start_pod(cluster: &Cluster, node: &Host, key_file: &str) -> Process {
    let set = cluster.insist("GET", "/apis/apps/v1/namespaces/kube-system/daemonsets/vipd", &Value::Null);
    let request = json!({ "spec": {} });
    let token = cluster.insist("POST", "/api/v1/namespaces/kube-system/serviceaccounts/vipd/token", &request);
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(cluster.lab.path("admin.conf")).unwrap()).unwrap();
    kubeconfig["users"][0]["user"] = json!({ "token": token["status"]["token"] });
    cluster.lab.write("pod.conf", kubeconfig.to_string());

    let (container, mut command) = (&set["spec"]["template"]["spec"]["containers"][0], node.command(vipd_path()));
    let items = |field: &str| container[field].as_array().unwrap().iter();
    command.args(items("args").map(|argument| argument.as_str().unwrap().replace("/etc/vipd/key", key_file)));
    command.envs(items("env").filter_map(|variable| variable["name"].as_str().zip(variable["value"].as_str())));
    node.start_daemon(command.arg("--kubeconfig=pod.conf"))
}

fn uninstall(cluster: &Cluster, pods: &[Process]) {
    let (lab, admin) = (&cluster.lab, cluster.lab.router());
    let mut other_class = load_balancer("other", &[ipv4(70)]);
    other_class["metadata"] = json!({ "name": "other" });
    other_class["spec"]["loadBalancerClass"] = "example.org/other".into();
    cluster.insist("POST", SERVICES, &other_class);
    let status = json!({ "status": { "loadBalancer": { "ingress": [{ "ip": ipv4(70) }] } } });
    cluster.insist("PATCH", &format!("{SERVICES}/other/status"), &status);
    lab.write("var/lib/vipd/a-drain", "");

    let [remove, clean_cluster, clean_node] =
        Page::read("reference/installing.md").section("Uninstalling").blocks("sh").try_into().unwrap();
    sh(admin, &remove);
    pods.iter().for_each(|pod| assert!(pod.terminate().success()));
    sh(admin, &clean_cluster);
    sh(&lab.node("a"), &clean_node.replace(" /var/", " var/"));
    sh(admin, &clean_cluster);

    lab.wait_until_vacant();
    assert!(!lab.path("var/lib/vipd").exists());
    let kinds =
        "leases,nodes,services,daemonsets,secrets,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings";
    let left = sh(admin, &format!("kubectl get --all-namespaces --output yaml {kinds}"));
    let is_left = |line: &&str| {
        ["vipd", "plndr", "kube-vip.io", "finalizer", "ip: 192.0.2.64"].iter().any(|it| line.contains(it))
    };
    // The Service's owner asked for its address.
    let lines =
        left.lines().filter(is_left).filter(|line| !line.contains("loadbalancerIPs") && !line.contains("/finalizers"));
    assert_eq!(Vec::from_iter(lines), [""; 0]);
    assert!(left.contains("ip: 192.0.2.70"));
}
