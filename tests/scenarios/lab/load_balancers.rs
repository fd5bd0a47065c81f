//! Services of type LoadBalancer in a cluster's namespace `default`, and the daemons that serve them.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::client::{CLIENT_TCP_PORTS, CLIENT_UDP_PORTS};
use super::{Cluster, Host, Plan, Process, kubernetes_program, secs, vipd_path, wait_for, wait_for_within};

pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

impl Plan {
    /// A cluster whose dual-stack API server is on the router. The kubeconfig `vip.conf` has kube-vip's rights.
    pub fn cluster_for_services(self) -> Cluster {
        let cluster = self.cluster();
        cluster.start_api_for_services(cluster.lab.router());
        cluster.admit_services_daemons(cluster.lab.router().address());
        cluster
    }
}

/// A Service that asks for these addresses: one, or one of each family.
pub fn load_balancer(name: &str, addresses: &[IpAddr]) -> Value {
    let asked = Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(",");
    let families = Vec::from_iter(addresses.iter().map(|address| if address.is_ipv4() { "IPv4" } else { "IPv6" }));
    json!({
        "metadata": { "name": name, "annotations": { "kube-vip.io/loadbalancerIPs": asked } },
        "spec": {
            "type": "LoadBalancer",
            "allocateLoadBalancerNodePorts": false,
            "ports": [{ "port": 80 }],
            "ipFamilyPolicy": if families.len() > 1 { "RequireDualStack" } else { "SingleStack" },
            "ipFamilies": families,
        },
    })
}

/// Adds the ports that [`Host::watching`] and [`Host::connect`] use, which the port filter would otherwise close.
pub fn with_client_ports(mut service: Value) -> Value {
    let ports = service["spec"]["ports"].as_array_mut().unwrap();
    ports[0]["name"] = "first".into();
    for (protocol, numbers) in [("TCP", CLIENT_TCP_PORTS), ("UDP", CLIENT_UDP_PORTS)] {
        let name = |number| format!("{}-{number}", protocol.to_lowercase());
        ports.extend(numbers.map(|number| json!({ "name": name(number), "port": number, "protocol": protocol })));
    }
    service
}

impl Cluster {
    /// Starts a dual-stack API server.
    pub fn start_api_for_services(&self, host: &Host) {
        // With `WatchList` and Debian's etcd, kube-vip's watches of EndpointSlices deliver nothing.
        let flags = ["--service-cluster-ip-range=10.96.0.0/16,2001:db8:5::/112", "--feature-gates=WatchList=false"];
        self.start_api_with(host, &flags);
    }

    /// Writes the kubeconfig `vip.conf` for the API server at this address, and gives its user kube-vip's rights.
    pub fn admit_services_daemons(&self, server: IpAddr) {
        self.write_kubeconfig("vip.conf", "vip", server);
        let verbs = ["get", "list", "watch", "update"];
        let mut rules = Self::kube_vip_rules().as_array().unwrap().clone();
        rules.push(json!({ "apiGroups": [""], "resources": ["services", "services/status"], "verbs": verbs }));
        rules.push(json!({ "apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": verbs }));
        self.grant(rules.into());
    }

    /// Starts kube-proxy on a host that has a Node, and waits for its first rules. It is told to leave the conntrack
    /// settings alone, as some of them are the whole machine's.
    pub fn start_kube_proxy(&self, node: &Host, server: IpAddr) {
        self.write_kubeconfig("kube-proxy.conf", "admin", server);
        let mut command = node.command(kubernetes_program("kube-proxy"));
        command.args(["--kubeconfig=kube-proxy.conf", "--proxy-mode=nftables", "--conntrack-max-per-core=0"]);
        node.spawn(command.args(["--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0"]));
        wait_for_within(secs(90), "kube-proxy has written its rules", || {
            node.nft("list ruleset").contains("default/kubernetes").then_some(())
        });
    }

    pub fn add_service(&self, name: &str, addresses: &[IpAddr]) {
        self.insist("POST", SERVICES, &with_client_ports(load_balancer(name, addresses)));
        self.lab.note(format!("* created the Service {name}"));
    }

    /// A Service with `externalTrafficPolicy: Local`, and no endpoint yet.
    pub fn add_local_service(&self, name: &str, address: IpAddr) {
        let mut service = with_client_ports(load_balancer(name, &[address]));
        service["spec"]["externalTrafficPolicy"] = "Local".into();
        self.insist("POST", SERVICES, &service);
    }

    pub fn delete_service(&self, name: &str) {
        self.insist("DELETE", &format!("{SERVICES}/{name}"), &Value::Null);
        self.lab.note(format!("* deleted the Service {name}"));
    }

    /// Lets the daemons post events, which kube-vip's role does not.
    pub fn allow_events(&self) {
        let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/vip";
        let mut rules = self.insist("GET", path, &Value::Null)["rules"].take();
        rules.as_array_mut().unwrap().push(json!({ "apiGroups": [""], "resources": ["events"], "verbs": ["create"] }));
        self.grant(rules);
    }

    #[track_caller]
    pub fn wait_for_event(&self, service: &str, words: &str) {
        let path = format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name%3D{service}");
        wait_for(&format!("{service} has an event that says {words:?}"), || {
            self.request("GET", &path, &Value::Null).filter(|events| events.to_string().contains(words))
        });
    }

    /// Writes the Service's IPv4 EndpointSlice, as the controller would.
    pub fn set_endpoints(&self, name: &str, nodes: &[&Host]) {
        let conditions = json!({ "ready": true, "serving": true });
        let endpoint =
            |node: &&Host| json!({ "addresses": [node.address()], "nodeName": node.name(), "conditions": conditions });
        let slice = json!({
            "metadata": { "name": name, "labels": { "kubernetes.io/service-name": name } },
            "addressType": "IPv4",
            "endpoints": Vec::from_iter(nodes.iter().map(endpoint)),
            "ports": [{ "name": "first", "port": 80 }],
        });
        wait_for("the slice is written", || {
            self.request("PATCH", &format!("{SLICES}/{name}"), &slice).or_else(|| self.request("POST", SLICES, &slice))
        });
        self.lab.note(format!("* {name} has endpoints on {nodes:?}"));
    }
}

impl Host {
    /// Starts `vipd run --services` with these flags, and neither the lab's VIPs nor its flags.
    pub fn start_services(&self, flags: &str) -> Process {
        let mut command = self.command(vipd_path());
        self.start_daemon(command.args(["run", "--services", "--kubeconfig=vip.conf"]).args(flags.split_whitespace()))
    }

    /// The Services' part of `vipd status --json`, from the instance that acts.
    #[track_caller]
    pub fn services_status(&self) -> Value {
        wait_for(&format!("{self} reports on the Services"), || {
            let processes = self.status()["processes"].take();
            let mut parts = processes.as_array()?.iter().map(|process| &process["services"]);
            parts.find(|services| services["spare"] == false).cloned()
        })
    }
}
