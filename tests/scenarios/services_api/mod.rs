//! What vipd makes of the Services in a real API server, and what it writes to them.

mod beside_kube_vip;
mod config_map;
mod dhcp;
mod events;
mod kubectl;
mod lifecycle;
mod manager;
mod overload;
mod owners;
mod pod_egress;
mod roles;

use std::net::IpAddr;
use std::thread;
use std::time::Instant;

use serde_json::{Value, json};

use crate::lab::*;

const DUAL_STACK: &str = "--service-cluster-ip-range=198.51.100.0/24,2001:db8:5::/112";
/// The reasons of the condition that say where an address is, and nothing against the Service's request.
const VERDICTS: [&str; 7] =
    ["Announced", "Unconfirmed", "NoAddress", "NoEndpoints", "NoNode", "ForeignHost", "NotAnnounced"];

/// A cluster whose one API server is on the router, with the namespaces `x` and `y`.
fn cluster(plan: Plan) -> Cluster {
    cluster_with(plan, &[])
}

fn cluster_with(plan: Plan, api_flags: &[&str]) -> Cluster {
    let cluster = plan.cluster();
    cluster.start_api_with(cluster.lab.router(), &[&[DUAL_STACK], api_flags].concat());
    cluster.write_kubeconfig("vip.conf", "vip", cluster.lab.router().address());
    for name in ["x", "y"] {
        cluster.insist("POST", "/api/v1/namespaces", &json!({ "metadata": { "name": name } }));
    }
    cluster
}

/// kube-vip's published role. Older copies have no EndpointSlices.
fn kube_vips_rules(with_slices: bool) -> Value {
    let verbs = ["get", "list", "watch", "update"];
    let mut rules = Cluster::kube_vip_rules().as_array().unwrap().clone();
    rules.push(json!({ "apiGroups": [""], "resources": ["services"], "verbs": verbs }));
    rules.push(json!({ "apiGroups": [""], "resources": ["services/status"], "verbs": ["update"] }));
    let slices = json!({ "apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": verbs });
    rules.extend(with_slices.then_some(slices));
    rules.into()
}

/// Gives the user `vip` the rights that `vipd manifest rbac` prints for these flags.
fn grant_generated_roles(cluster: &Cluster, flags: &[&str]) {
    let roles = cluster.lab.client().vipd([&["manifest", "rbac"], flags].concat()).expect_success();
    for mut object in serde_saphyr::from_multiple::<Value>(&roles).unwrap() {
        let kind = object["kind"].as_str().unwrap().to_lowercase();
        if kind.ends_with("binding") {
            object["subjects"] = json!([{ "kind": "User", "name": "vip" }]);
        }
        let namespace = object["metadata"]["namespace"].as_str().map(|name| format!("namespaces/{name}/"));
        if kind != "serviceaccount" {
            let path = format!("/apis/rbac.authorization.k8s.io/v1/{}{kind}s", namespace.unwrap_or_default());
            cluster.insist("POST", &path, &object);
        }
    }
}

struct LoadBalancer<'a> {
    cluster: &'a Cluster,
    namespace: &'a str,
    name: String,
}

impl<'a> LoadBalancer<'a> {
    /// `more` has further `metadata` and `spec`.
    fn create(cluster: &'a Cluster, namespace: &'a str, name: &str, port: u16, mut more: Value) -> Self {
        more["metadata"]["name"] = name.into();
        more["spec"]["type"] = "LoadBalancer".into();
        more["spec"]["ports"] = json!([{ "port": port }]);
        cluster.insist("POST", &format!("/api/v1/namespaces/{namespace}/services"), &more);
        cluster.lab.note(format!("* created {namespace}/{name}"));
        Self { cluster, namespace, name: name.to_owned() }
    }

    fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/services/{}", self.namespace, self.name)
    }

    fn get(&self) -> Value {
        self.cluster.insist("GET", &self.path(), &Value::Null)
    }

    fn patch(&self, patch: Value) {
        self.cluster.insist("PATCH", &self.path(), &patch);
    }

    fn delete(self) {
        self.cluster.insist("DELETE", &self.path(), &Value::Null);
        self.cluster.lab.note(format!("* deleted {}/{}", self.namespace, self.name));
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let ingress = self.get()["status"]["loadBalancer"]["ingress"].take();
        ingress.as_array().into_iter().flatten().map(|it| it["ip"].as_str().unwrap().parse().unwrap()).collect()
    }

    #[track_caller]
    fn wait_for_addresses(&self) -> Vec<IpAddr> {
        wait_for(&format!("{} has an address", self.name), || Some(self.addresses()).filter(|it| !it.is_empty()))
    }

    /// Waits until its status has these addresses, and its request is not refused.
    #[track_caller]
    fn wait_until_at(&self, addresses: &[IpAddr]) {
        wait_until(&format!("{} has {addresses:?}", self.name), || {
            let reason = self.get()["status"]["conditions"][0]["reason"].clone();
            self.addresses() == addresses && reason.as_str().is_none_or(|reason| VERDICTS.contains(&reason))
        });
    }

    #[track_caller]
    fn wait_for_problem(&self, reason: &str) {
        wait_until(&format!("{} shows {reason}", self.name), || {
            self.get()["status"]["conditions"][0]["reason"] == reason
        });
    }

    /// Writes its EndpointSlice and its Endpoints, as the controllers would.
    fn serve_on(&self, node: &Host) {
        let (Self { cluster, namespace, name }, pod) = (self, "203.0.113.9");
        let metadata = json!({ "name": name, "labels": { "kubernetes.io/service-name": name } });
        let endpoint =
            json!({ "addresses": [pod], "nodeName": node.name(), "conditions": { "ready": true, "serving": true } });
        let slice =
            json!({ "metadata": metadata, "addressType": "IPv4", "endpoints": [endpoint], "ports": [{ "port": 80 }] });
        let slices = format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices");
        wait_for("the slice is written", || {
            let patched = cluster.request("PATCH", &format!("{slices}/{name}"), &slice);
            patched.or_else(|| cluster.request("POST", &slices, &slice))
        });
        let subset = json!({ "addresses": [{ "ip": pod, "nodeName": node.name() }], "ports": [{ "port": 80 }] });
        let endpoints = json!({ "metadata": { "name": name }, "subsets": [subset] });
        cluster.put(&format!("/api/v1/namespaces/{namespace}/endpoints/{name}"), &endpoints);
    }

    fn lease(&self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases/kubevip-{}", self.namespace, self.name)
    }
}

fn asking(address: IpAddr) -> Value {
    json!({ "metadata": { "annotations": { "kube-vip.io/loadbalancerIPs": address } } })
}

/// The observer must be watching the address.
#[track_caller]
fn holder(lab: &Lab, address: IpAddr) -> Host {
    wait_for(&format!("one node answers for {address}"), || lab.holder_of(address))
}

#[track_caller]
fn wait_until_on(lab: &Lab, address: IpAddr, node: &Host) {
    wait_until(&format!("{node} alone answers for {address}"), || lab.holder_of(address).as_ref() == Some(node));
}

#[track_caller]
fn wait_until_gone(lab: &Lab, address: IpAddr) {
    wait_until(&format!("nobody answers for {address}"), || lab.answerers(address).is_empty());
}

/// This node, and no other, has answered every question since then.
#[track_caller]
fn assert_stayed(lab: &Lab, address: IpAddr, node: &Host, since: Instant) {
    // One more round lets late answers arrive.
    let until = Instant::now();
    lab.answerers(address);
    let rounds = lab.observer().rounds_since(since);
    let wrong =
        rounds.iter().find(|round| round.asked <= until && round.vip == address && round.answerers != [node.mac()]);
    assert_eq!(wrong.map(|round| (round.asked - since, &round.answerers)), None, "{address} did not stay on {node}");
}

/// How many writes the user `vip` has asked for, leaving out the control plane's Lease.
fn writes(cluster: &Cluster) -> usize {
    let is_write = |request: &&Value| !["get", "list", "watch"].contains(&request["verb"].as_str().unwrap());
    cluster.requests().iter().filter(is_write).filter(|request| request["objectRef"]["name"] != "plndr-cp-lock").count()
}

/// Statuses and events are written some time after the addresses have settled. Then nothing is.
#[track_caller]
fn assert_writes_end(cluster: &Cluster) {
    let mut last_change = (writes(cluster), Instant::now());
    wait_until("nothing is written for 11 s", || {
        thread::sleep(secs(1));
        let count = writes(cluster);
        if count != last_change.0 {
            last_change = (count, Instant::now());
        }
        last_change.1.elapsed() > secs(11)
    });
}

fn lease_holder(cluster: &Cluster, path: &str) -> Value {
    cluster.request("GET", path, &Value::Null).unwrap_or_default()["spec"]["holderIdentity"].take()
}

#[track_caller]
fn wait_for_note(node: &Host, words: &str) {
    let notes = || node.status()["processes"][0]["services"]["services"].to_string();
    wait_until(&format!("{node} notes of a Service: {words}"), || notes().contains(words));
}
