//! Services with real kube-proxy, and a real pod on a network of its own.

use std::io::Read;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Instant;

use serde_json::json;

use super::cluster::{Kubeadm, NEW_IMAGE, eventually};
use crate::deploy::generate;
use crate::lab::*;

const FLAGS: [&str; 3] = ["--services", "--services-on-excluded-nodes", "--pool=192.0.2.200-192.0.2.202"];
const ADDRESSES: [IpAddr; 3] = [ipv4(200), ipv4(201), ipv4(202)];
const GREETING: &str = "hello from the pod";

/// The control plane's VIP stays with its static pods, so each node runs two vipd processes.
pub fn a_client_reaches_a_pod_through_its_services_across_a_power_loss(cluster: &Kubeadm, _: &Client) {
    let (lab, nodes) = (cluster.lab(), cluster.lab().nodes());
    let kube_proxies = Vec::from_iter(nodes.iter().map(|node| start_pod_network(cluster, node)));
    let manifests = [
        generate(["rbac"].into_iter().chain(FLAGS)),
        generate(["daemonset", "--image", NEW_IMAGE].into_iter().chain(FLAGS)),
    ];
    lab.write("services.yaml", manifests.join("\n---\n"));
    cluster.kubectl("taint nodes --all node-role.kubernetes.io/control-plane-");
    cluster.kubectl("apply --filename services.yaml");
    for node in &nodes {
        eventually(&format!("{node} shares the Services with two others"), || {
            let processes = node.status()["processes"].take();
            processes.as_array()?.iter().find(|it| it["services"]["nodes"][2].is_object()).map(drop)
        });
    }

    let home = lab.wait_for_holder();
    start_pod(cluster, &home);
    for (number, address) in ADDRESSES.into_iter().enumerate() {
        lab.observer().watch(address);
        cluster
            .kubectl(&format!("expose pod web --name web-{number} --type LoadBalancer --port 80 --target-port 8080"));
    }
    ADDRESSES.into_iter().for_each(|address| reach_the_pod(lab, address));
    let before = ADDRESSES.map(|address| eventually("one node answers", || lab.holder_of(address)));
    assert!(nodes.iter().all(|node| before.contains(node)), "the addresses are on {before:?}");

    let lost = before.iter().position(|node| *node != home).unwrap();
    let since = Instant::now();
    before[lost].power_off();
    reach_the_pod(lab, ADDRESSES[lost]);
    eprintln!("  the pod was reached again within {:.0?}", since.elapsed());
    for (address, old) in ADDRESSES.into_iter().zip(&before) {
        reach_the_pod(lab, address);
        assert_eq!(lab.holder_of(address).unwrap() == *old, *old != before[lost], "{address} was on {old}");
    }
    assert!(lab.observer().rounds_since(since).iter().all(|round| round.answerers.len() <= 1));

    cluster.machines.power_off(&before[lost]);
    cluster.machines.power_on(&before[lost]);
    eventually("the API answers", || cluster.is_renewing(&lab.holder()?).then_some(()));
    cluster.kubectl("delete --wait=false --filename services.yaml");
    cluster.kubectl("delete --wait=false pod/web service/web-0 service/web-1 service/web-2");
    kube_proxies.iter().filter(|kube_proxy| kube_proxy.is_running()).for_each(Process::kill);
}

/// Gives the node a subnet for pods with routes to the others', and starts its kube-proxy.
fn start_pod_network(cluster: &Kubeadm, node: &Host) -> Process {
    let subnet = |node: &Host| format!("10.244.{}.0/24", &node.name()[1..]);
    let ipam = json!({ "type": "host-local", "subnet": subnet(node), "routes": [{ "dst": "0.0.0.0/0" }] });
    cluster
        .lab()
        .write("cni.conf", json!({ "cniVersion": "1.0.0", "name": "lab", "type": "ptp", "ipam": ipam }).to_string());
    cluster.machines.run(node, &["install", "-D", "cni.conf", "/etc/cni/net.d/lab.conf"]).expect_success();
    for other in cluster.lab().nodes_other_than(node) {
        node.ip(&format!("route replace {} via {}", subnet(&other), other.address()));
    }
    let mut kube_proxy = node.command(kubernetes_program("kube-proxy"));
    kube_proxy.args(["--kubeconfig=admin.conf", "--proxy-mode=nftables", "--cluster-cidr=10.244.0.0/16"]);
    // These would change settings of the real machine's.
    kube_proxy.args(["--conntrack-max-per-core=0", "--oom-score-adj=0"]);
    node.spawn(&mut kube_proxy)
}

/// The lab's `pause` image is BusyBox.
fn start_pod(cluster: &Kubeadm, node: &Host) {
    let command = ["/busybox", "nc", "-ll", "-p", "8080", "-e", "/busybox", "echo", GREETING];
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": "web", "labels": { "app": "web" } },
        "spec": {
            "nodeName": node.name(),
            "tolerations": [{ "operator": "Exists" }],
            "terminationGracePeriodSeconds": 0,
            "containers": [{ "name": "web", "image": "localhost/lab/pause:3.10.1", "command": command }],
        },
    });
    cluster.apply(&pod.to_string());
}

#[track_caller]
fn reach_the_pod(lab: &Lab, address: IpAddr) {
    wait_for_within(secs(120), &format!("the pod answers at {address}"), || {
        let mut stream =
            lab.client().enter(|| TcpStream::connect_timeout(&SocketAddr::new(address, 80), millis(200))).ok()?;
        let mut answer = String::new();
        stream.set_read_timeout(Some(secs(2))).and_then(|()| stream.read_to_string(&mut answer)).ok()?;
        (answer.trim() == GREETING).then_some(())
    });
}
