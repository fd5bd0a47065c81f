//! Pods whose network comes from the real CNI plugin `ptp`, which masquerades what leaves the pod network.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::{Cluster, Host};

const PLUGINS: &str = "/usr/lib/cni";

pub struct Pod {
    pub host: Host,
    pub node: Host,
    pub addresses: [IpAddr; 2],
}

impl Host {
    /// An address in each of this node's pod networks.
    fn pod_addresses(&self, number: usize) -> [IpAddr; 2] {
        let node = self.world().hosts().iter().position(|host| host == self).unwrap();
        [format!("10.244.{node}.{number}"), format!("2001:db8:b:{node}::{number}")].map(|it| it.parse().unwrap())
    }
}

impl Cluster {
    /// Registers every node with `podCIDRs`, and routes those between the nodes.
    pub fn add_pod_network(&self) {
        for node in self.lab.nodes() {
            let [v4, v6] = node.pod_addresses(0);
            let addresses = [node.address(), node.address6()].map(|it| json!({ "type": "InternalIP", "address": it }));
            let spec = json!({ "podCIDRs": [format!("{v4}/24"), format!("{v6}/64")] });
            let object =
                json!({ "metadata": { "name": node.name() }, "spec": spec, "status": { "addresses": addresses } });
            self.insist("POST", "/api/v1/nodes", &object);
            for other in self.lab.nodes_other_than(&node) {
                other.ip(&format!(
                    "route add {v4}/24 via {}\nroute add {v6}/64 via {}",
                    node.address(),
                    node.address6()
                ));
            }
            node.sysctl("net/ipv6/conf/default/accept_dad", "0");
        }
    }

    /// Starts the pod `NAMESPACE/NAME`, with the label `app`.
    pub fn start_pod(&self, key: &str, app: &str, node: &Host) -> Pod {
        let (_, name) = key.split_once('/').unwrap();
        let host = self.lab.add_host(name);
        host.sysctl("net/ipv6/conf/default/accept_dad", "0");
        let (addresses @ [v4, v6], gateways) = (node.pod_addresses(node.world().hosts().len()), node.pod_addresses(1));
        let own = [(format!("{v4}/16"), gateways[0]), (format!("{v6}/48"), gateways[1])];
        let own = own.map(|(address, gateway)| json!({ "address": address, "gateway": gateway }));
        let ipam = json!({ "type": "static", "addresses": own, "routes": [{ "dst": "0.0.0.0/0" }, { "dst": "::/0" }] });
        let network = json!({ "cniVersion": "1.0.0", "name": "lab", "type": "ptp", "ipMasq": true, "ipam": ipam });
        // The plugin looks itself up in `/proc`, which must therefore be that of the lab's processes.
        let script = r#"exec unshare --mount-proc "$CNI_PATH/ptp" <"$0" 3<"$1""#;
        let mut plugin = node.command("sh");
        plugin.args(["-c", script, &self.lab.write("cni.json", network.to_string()), &host.namespace_path()]);
        plugin.envs([("CNI_COMMAND", "ADD"), ("CNI_CONTAINERID", name), ("CNI_IFNAME", "eth0"), ("CNI_PATH", PLUGINS)]);
        node.run(plugin.env("CNI_NETNS", "/proc/self/fd/3")).expect_success();
        self.add_pod_object(key, app, json!({ "nodeName": node.name() }), addresses);
        Pod { host, node: node.clone(), addresses }
    }

    /// Writes a running Pod, as a scheduler and a kubelet would.
    pub fn add_pod_object(&self, key: &str, app: &str, mut spec: Value, addresses: [IpAddr; 2]) {
        let (namespace, name) = key.split_once('/').unwrap();
        let path = format!("/api/v1/namespaces/{namespace}");
        self.request("POST", &format!("{path}/serviceaccounts"), &json!({ "metadata": { "name": "default" } }));
        spec["containers"] = json!([{ "name": "main", "image": "none" }]);
        let metadata = json!({ "name": name, "labels": { "app": app } });
        self.insist("POST", &format!("{path}/pods"), &json!({ "metadata": metadata, "spec": spec }));
        let ips = addresses.map(|address| json!({ "ip": address }));
        let status = json!({ "phase": "Running", "podIP": addresses[0], "podIPs": ips });
        self.insist("PATCH", &format!("{path}/pods/{name}/status"), &json!({ "status": status }));
    }

    /// Writes the EndpointSlices of the Service `NAMESPACE/NAME`, as the controller would.
    pub fn set_pods(&self, key: &str, port: u16, pods: &[&Pod]) {
        let (namespace, name) = key.split_once('/').unwrap();
        let path = format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices");
        for (index, family) in ["IPv4", "IPv6"].into_iter().enumerate() {
            let conditions = json!({ "ready": true, "serving": true });
            let endpoint = |pod: &&Pod| json!({ "addresses": [pod.addresses[index]], "nodeName": pod.node.name(), "conditions": conditions });
            let slice = json!({
                "metadata": { "name": format!("{name}-{index}"), "labels": { "kubernetes.io/service-name": name } },
                "addressType": family,
                "endpoints": Vec::from_iter(pods.iter().map(endpoint)),
                "ports": [{ "port": port }],
            });
            super::wait_for("the slice is written", || {
                let patched = self.request("PATCH", &format!("{path}/{name}-{index}"), &slice);
                patched.or_else(|| self.request("POST", &path, &slice))
            });
        }
        self.lab.note(format!("* {key} has the pods {:?}", Vec::from_iter(pods.iter().map(|pod| &pod.host))));
    }
}
