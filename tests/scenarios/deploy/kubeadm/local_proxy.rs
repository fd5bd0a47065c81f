//! An upgrade of the API servers, with every kubelet on its node's local proxy.

use serde_json::Value;

use super::cluster::{Kubeadm, NEW_IMAGE, eventually};
use super::host_files::files_seen_by;
use crate::deploy::generate;
use crate::lab::*;
use crate::local_proxy::{PROXY, proxy_status};

const KUBELET_CONF: &str = "/etc/kubernetes/kubelet.conf";
const API_SERVER: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";

pub fn kubelets_on_the_local_proxy_see_their_api_servers_replaced(cluster: &Kubeadm, _: &Client) {
    let nodes = cluster.lab().nodes();
    // A worker's pod, so it has nothing but the kubelet's own credential.
    let flags = ["--local-proxy=127.0.0.1:7445", "--local-proxy-seed=192.0.2.100"];
    let pod = generate(["pod", "--image", NEW_IMAGE].into_iter().chain(flags));
    // The other steps take every container named vipd for one that keeps the VIP.
    let pod = pod.replace("- name: vipd\n", "- name: proxy\n");
    nodes.iter().for_each(|node| cluster.place_static_pod(node, "vipd-proxy", &pod));
    for node in &nodes {
        wait_for_three_servers(node);
        assert_eq!(files_seen_by(cluster, node, "--local-proxy="), ["kubelet.conf"]);
        shell(
            cluster,
            node,
            &format!(
                "cp {KUBELET_CONF} {KUBELET_CONF}.before
                 kubectl --kubeconfig {KUBELET_CONF} config set-cluster \
                     \"$(kubectl --kubeconfig {KUBELET_CONF} config view -o 'jsonpath={{.clusters[0].name}}')\" \
                     --server https://{PROXY} --tls-server-name kubernetes
                 systemctl restart kubelet"
            ),
        );
    }
    for node in &nodes {
        wait_until_the_kubelet_uses_the_proxy(node);
        assert_eq!(shell(cluster, node, "cat /var/lib/vipd/api-servers").lines().count(), 3);
    }

    cluster.lab().write("ca.crt", shell(cluster, &nodes[0], "cat /etc/kubernetes/pki/ca.crt"));
    let calls =
        Vec::from_iter(nodes.iter().map(|it| ApiClient::new(it, PROXY, &cluster.lab().path("ca.crt")).keep_calling()));
    for node in &nodes {
        node.note("* replacing the API server's manifest, and restarting the kubelet");
        shell(
            cluster,
            node,
            &format!(
                "sed 's/^    - kube-apiserver$/&\\n    - --max-requests-inflight=401/' {API_SERVER} >/etc/.pod
                 mv /etc/.pod {API_SERVER}
                 systemctl restart kubelet"
            ),
        );
        // The kubelet reports this through the proxy.
        let get = format!(
            "kubectl --kubeconfig admin.conf -n kube-system get pods -o json --field-selector spec.nodeName={node}"
        );
        eventually(&format!("the static pods of {node} are ready, with the new API server"), || {
            let pods: Value = serde_json::from_str(&cluster.machines.run(node, &["sh", "-c", &get]).stdout).ok()?;
            let ready = |name: &str| {
                let mut pods = pods["items"].as_array()?.iter();
                let pod = pods.find(|pod| pod["metadata"]["name"] == format!("{name}-{node}"))?;
                (pod["status"]["containerStatuses"][0]["ready"] == true).then_some(pod)
            };
            ["etcd", "kube-controller-manager", "kube-scheduler", "vipd-proxy"]
                .into_iter()
                .try_for_each(|it| ready(it).map(drop))?;
            ready("kube-apiserver")?["spec"].to_string().contains("inflight=401").then_some(())
        });
        nodes.iter().for_each(wait_for_three_servers);
    }
    let count: usize = calls.iter().map(ApiCalls::assert_none_failed).sum();
    eprintln!("  {count} calls were made through the proxies, and none failed");
}

/// One node has booted since, with a kubelet that had to start its own proxy.
pub fn kubelets_are_still_on_the_local_proxy_and_can_leave_it(cluster: &Kubeadm, _: &Client) {
    let nodes = cluster.lab().nodes();
    for node in &nodes {
        wait_until_the_kubelet_uses_the_proxy(node);
        shell(cluster, node, &format!("mv {KUBELET_CONF}.before {KUBELET_CONF}; systemctl restart kubelet"));
        cluster.remove_static_pod(node, "vipd-proxy");
    }
    for node in &nodes {
        eventually(&format!("the proxy of {node} has gone"), || proxy_status(node).is_null().then_some(()));
    }
}

#[track_caller]
fn shell(cluster: &Kubeadm, node: &Host, script: &str) -> String {
    cluster.machines.run(node, &["sh", "-ec", script]).expect_success()
}

fn wait_until_the_kubelet_uses_the_proxy(node: &Host) {
    eventually(&format!("the kubelet of {node} uses the proxy"), || {
        // More than a handshake that failed would account for.
        let status = proxy_status(node);
        (status["connections"].as_u64()? > 0 && status["counters"]["bytes_to_servers"].as_u64()? > 8000).then_some(())
    });
}

fn wait_for_three_servers(node: &Host) {
    eventually(&format!("the proxy of {node} has three ready servers from the cluster"), || {
        let servers = proxy_status(node)["servers"].clone();
        let ready = servers.as_array()?.iter().filter(|it| it["source"] == "cluster" && it["health"] == "ready");
        (ready.count() == 3).then_some(())
    });
}
