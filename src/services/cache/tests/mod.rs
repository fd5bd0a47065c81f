//! From objects, as the API spells them, to updates and jobs.

mod annotations;
mod announcing;
mod dhcp;
mod egress;
mod names;
mod nodes;
mod owners;
mod pools;
mod publishing;
mod racing;
mod sharing;
mod upnp;
mod vlans;

use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::config::{Layer, Sources};
use crate::election::assign::Eligible;
use crate::services::lease::{Author, Holder};
use crate::services::{Fitness, Update};

/// Each word is a variable without its `VIPD_`.
fn settings(words: &str) -> Services {
    let variables = words.split_whitespace().chain(["SERVICES=true"]).map(|word| word.split_once('=').unwrap());
    let variables = variables.map(|(name, value)| (format!("VIPD_{name}").into(), value.into()));
    Sources::new(Layer::default(), variables).unwrap().load().unwrap().settings.services.unwrap()
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn merge(into: &mut Value, patch: &Value) {
    match patch.as_object() {
        Some(fields) => fields.iter().for_each(|(name, value)| merge(&mut into[name], value)),
        None => into.clone_from(patch),
    }
}

fn asking(addresses: &str) -> Value {
    annotated("vipd/addresses", addresses)
}

fn annotated(name: &str, text: &str) -> Value {
    json!({ "metadata": { "annotations": { name: text } } })
}

/// A leader whose writes land at once.
struct Cluster {
    cache: Cache,
    objects: BTreeMap<String, Value>,
    wanted: BTreeMap<IpAddr, DesiredState>,
    fitness: Fitness,
    version: u64,
}

impl Cluster {
    fn new(words: &str) -> Self {
        let cache = Cache::new(&settings(words), "n1", Vec::new());
        Self { cache, objects: BTreeMap::new(), wanted: BTreeMap::new(), fitness: Fitness::Fit, version: 0 }
    }

    /// A new Service has a port of its own, and is younger than all before it.
    fn apply(&mut self, key: &str, patch: Value) {
        self.write(key, patch);
        self.settle();
    }

    fn write(&mut self, key: &str, patch: Value) {
        self.version += 1;
        let (namespace, name) = key.split_once('/').unwrap();
        let created = k8s_openapi::jiff::Timestamp::from_second(self.version as i64).unwrap().to_string();
        let object = self.objects.entry(key.into()).or_insert(json!({
            "metadata": { "namespace": namespace, "name": name, "uid": key, "creationTimestamp": created },
            "spec": { "type": "LoadBalancer", "ports": [{ "port": self.version }] },
        }));
        merge(object, &patch);
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let service = Service::read(serde_json::from_value(object.clone()).unwrap(), &self.cache.settings);
        self.cache.set_service(&key.into(), service);
    }

    fn delete(&mut self, key: &str) {
        self.objects.remove(key);
        self.cache.set_service(&key.into(), None);
        self.settle();
    }

    /// Replaces the one address that belongs to something else.
    fn own(&mut self, owner: Owner, address: &str) {
        self.cache.set_owned(Source::ThisNode, owner.of([ip(address)]).collect());
        self.settle();
    }

    fn settle(&mut self) {
        for round in 0.. {
            let Some(job) = self.cache.jobs(1).pop() else { break };
            assert!(round < 100, "the leader never stops writing: {job:?}");
            let mut status = self.objects[&*job.key].get("status").cloned().unwrap_or(json!({ "conditions": [] }));
            crate::services::writer::set_status(&mut status, &job);
            let mut patch = json!({ "status": status });
            crate::services::writer::set_annotations(&mut patch, &job);
            self.write(&job.key, patch);
        }
        for update in self.cache.updates() {
            match update {
                Update::Wanted(address, want) => assert_ne!(self.wanted.insert(address, want.clone()), Some(want)),
                Update::Unwanted(address) | Update::Expired(address) => assert!(self.wanted.remove(&address).is_some()),
                Update::Fitness(fitness) => self.fitness = fitness,
                other => panic!("{other:?}"),
            }
        }
    }

    /// Its addresses, and then the reason of its problem.
    fn shows(&self, key: &str) -> String {
        let Service { assigned, status_problem, .. } = &*self.cache.services[key];
        let reason = status_problem.iter().map(|problem| problem.reason.to_string());
        Vec::from_iter(assigned.iter().map(IpAddr::to_string).chain(reason)).join(" ")
    }

    fn wanted(&self) -> String {
        Vec::from_iter(self.wanted.keys().map(IpAddr::to_string)).join(" ")
    }

    /// Each word is a node, with `~` in front if its endpoint is terminating and `!` if it does not serve.
    fn endpoints(&mut self, service: &str, nodes: &str) {
        let (namespace, name) = service.split_once('/').unwrap();
        let endpoints = nodes.split_whitespace().map(|word| {
            let (terminating, serving) = (word.starts_with('~'), !word.starts_with('!'));
            let conditions =
                json!({ "ready": serving && !terminating, "serving": serving, "terminating": terminating });
            json!({ "nodeName": word.trim_start_matches(['~', '!']), "conditions": conditions })
        });
        let metadata = json!({ "namespace": namespace, "labels": { "kubernetes.io/service-name": name } });
        let slice = json!({ "metadata": metadata, "addressType": "IPv4", "endpoints": Value::from_iter(endpoints) });
        self.cache.set_slice(&format!("{service}-x").into(), Slice::read(serde_json::from_value(slice).unwrap()));
        self.settle();
    }

    fn nodes_of(&self, address: &str) -> String {
        match &self.wanted[&ip(address)].eligible {
            Eligible::AnyNode => "any".into(),
            Eligible::Only(nodes) => nodes.join(" "),
        }
    }
}

#[test]
fn a_pool_gives_out_each_free_address_once_and_the_oldest_waiter_gets_a_freed_one() {
    let mut cluster = Cluster::new("POOL=192.0.2.1-192.0.2.5 VIP=192.0.2.2");
    cluster.own(Owner::Node, "192.0.2.3");
    let status = json!({ "loadBalancer": { "ingress": [{ "ip": "192.0.2.4" }] } });
    cluster.apply("x/theirs", json!({ "spec": { "loadBalancerClass": "metallb" }, "status": status }));
    for name in ["x/a", "x/b", "x/z", "x/c"] {
        cluster.apply(name, json!({}));
    }
    let all = |cluster: &Cluster| ["x/b", "x/z", "x/c"].map(|key| cluster.shows(key));
    assert_eq!(all(&cluster), ["192.0.2.5", "PoolExhausted", "PoolExhausted"]);
    assert_eq!(cluster.wanted(), "192.0.2.1 192.0.2.5");
    let report = cluster.cache.report(true);
    assert_eq!(
        (report.count, report.unserved["PoolExhausted"], report.pools[0].size, report.pools[0].used),
        (4, 2, 5, 3)
    );

    cluster.delete("x/a");
    assert_eq!(all(&cluster), ["192.0.2.5", "192.0.2.1", "PoolExhausted"]);
    cluster.cache.set_owned(Source::ThisNode, Vec::new());
    cluster.settle();
    assert_eq!(all(&cluster), ["192.0.2.5", "192.0.2.1", "192.0.2.3"]);
}

#[test]
fn a_freed_address_is_not_reused_while_the_pool_has_others() {
    let mut cluster = Cluster::new("POOL=192.0.2.0/24");
    cluster.apply("x/a", json!({}));
    cluster.delete("x/a");
    cluster.apply("x/b", json!({}));
    assert_eq!(cluster.wanted(), "192.0.2.2");
}

#[test]
fn a_namespace_with_a_pool_uses_no_other_and_keeps_it_to_itself() {
    let mut cluster = Cluster::new("POOL=192.0.2.1-192.0.2.9,team=192.0.2.20");
    cluster.apply("x/greedy", asking("192.0.2.20"));
    cluster.write("x/ignored", asking("192.0.2.20"));
    cluster.apply("x/ignored", annotated("kube-vip.io/ignore", "true"));
    cluster.apply("team/a", json!({}));
    cluster.apply("team/b", json!({}));
    assert_eq!(
        ["x/greedy", "team/a", "team/b"].map(|key| cluster.shows(key)),
        ["BadRequest", "192.0.2.20", "PoolExhausted"]
    );
}

#[test]
fn a_namespaces_services_share_an_address_only_while_each_asks_for_it() {
    let mut cluster = Cluster::new("POOL=192.0.2.1-192.0.2.9 SERVICES_PORT_FILTER=true");
    cluster.apply("x/a", json!({}));
    cluster.apply("x/b", asking("192.0.2.1"));
    assert_eq!(["x/a", "x/b"].map(|key| cluster.shows(key)), ["192.0.2.1", "AddressInUse"]);

    cluster.apply("x/a", json!({ "spec": { "loadBalancerIP": "192.0.2.1" } }));
    cluster.apply("x/c", json!({ "spec": { "loadBalancerIP": "192.0.2.1", "ports": [{ "port": 1 }] } }));
    assert_eq!(["x/a", "x/b", "x/c"].map(|key| cluster.shows(key)), ["192.0.2.1", "192.0.2.1", "PortInUse"]);
    cluster.apply("x/c", json!({ "spec": { "ports": [{ "port": 1, "protocol": "UDP" }] } }));
    assert_eq!(cluster.wanted[&ip("192.0.2.1")].ports.as_ref().unwrap().len(), 3);

    cluster.apply("x/b", asking("192.0.2.l"));
    cluster.apply("x/a", json!({ "spec": { "loadBalancerIP": "" } }));
    assert_eq!(["x/a", "x/b", "x/c"].map(|key| cluster.shows(key)), ["192.0.2.2", "192.0.2.1 BadRequest", "192.0.2.1"]);
    cluster.delete("x/b");
    assert_eq!(cluster.wanted(), "192.0.2.1 192.0.2.2");
}

#[test]
fn a_service_keeps_its_address_outside_the_pools_but_not_one_that_an_older_has() {
    let mut cluster = Cluster::new("POOL=192.0.2.1-192.0.2.9");
    let restored = json!({ "status": { "loadBalancer": { "ingress": [{ "ip": "203.0.113.7" }] } } });
    cluster.write("x/old", restored.clone());
    cluster.apply("x/copy", restored);
    cluster.apply("x/old", asking("203.0.113.8"));
    assert_eq!(["x/old", "x/copy"].map(|key| cluster.shows(key)), ["203.0.113.7 BadRequest", "192.0.2.1"]);
}

#[test]
fn each_family_is_served_as_the_policy_says() {
    let dual = |policy| json!({ "spec": { "ipFamilies": ["IPv6", "IPv4"], "ipFamilyPolicy": policy } });
    let mut cluster = Cluster::new("POOL=192.0.2.1-192.0.2.9,2001:db8::/64,four=203.0.113.0/24");
    cluster.apply("x/both", dual("RequireDualStack"));
    cluster.apply("four/prefers", dual("PreferDualStack"));
    cluster.apply("four/requires", dual("RequireDualStack"));
    cluster.apply("x/stray", asking("2001:db8::9"));
    let shown = ["x/both", "four/prefers", "four/requires", "x/stray"].map(|key| cluster.shows(key));
    assert_eq!(shown, ["2001:db8::1 192.0.2.1", "203.0.113.1", "NoPool", "BadRequest"]);

    cluster.apply("x/both", json!({ "spec": { "ipFamilies": ["IPv6"], "ipFamilyPolicy": "SingleStack" } }));
    assert_eq!(cluster.wanted(), "203.0.113.1 2001:db8::1");
}

#[test]
fn a_service_on_a_groups_vip_shows_it_and_never_wants_it() {
    for pool in ["", "POOL=192.0.2.1-192.0.2.9"] {
        let mut cluster = Cluster::new(&format!("VIP=192.0.2.100 {pool}"));
        cluster.apply("x/a", asking("192.0.2.100"));
        assert_eq!((cluster.shows("x/a"), cluster.wanted()), ("192.0.2.100".into(), String::new()));
        cluster.delete("x/a");
    }
}

#[test]
fn no_service_captures_the_api_or_a_node() {
    for more in ["", "POOL=192.0.2.1-192.0.2.9", "ROUTE_TABLE=198"] {
        let mut cluster = Cluster::new(&format!("SERVICES_RESERVED=192.0.2.100 {more}"));
        cluster.own(Owner::Node, "192.0.2.1");
        cluster.write("x/node", asking("192.0.2.1"));
        assert!(cluster.cache.updates().is_empty(), "{more}");
        cluster.apply("x/api", asking("192.0.2.100"));
        cluster.apply("x/api", json!({ "spec": { "ports": [{ "port": 6443 }] } }));
        let shown = [cluster.shows("x/node"), cluster.shows("x/api"), cluster.wanted()];
        assert_eq!(shown, ["AddressInUse", "PortInUse", ""], "{more}");
    }
}

#[test]
fn a_port_that_comes_to_clash_costs_the_younger_sharer_the_address() {
    let mut cluster = Cluster::new("POOL=192.0.2.1");
    cluster.apply("x/old", asking("192.0.2.1"));
    cluster.apply("x/new", asking("192.0.2.1"));
    for key in ["x/new", "x/old"] {
        cluster.apply(key, json!({ "spec": { "ports": [{ "port": 80 }] } }));
    }
    assert_eq!(["x/old", "x/new"].map(|key| cluster.shows(key)), ["192.0.2.1", "PortInUse"]);
}

#[test]
fn with_no_pool_a_service_has_what_it_asks_for_or_was_given() {
    let mut cluster = Cluster::new("");
    cluster.apply("x/none", json!({}));
    cluster.apply("x/given", json!({ "status": { "loadBalancer": { "ingress": [{ "ip": "192.0.2.1" }] } } }));
    cluster.apply("x/asks", annotated("kube-vip.io/loadbalancerIPs", " 192.0.2.2, 2001:DB8::2,"));
    cluster.apply("x/ignored", json!({ "metadata": { "annotations": { "kube-vip.io/ignore": "true" } }, "spec": { "loadBalancerIP": "192.0.2.3" } }));
    assert_eq!(cluster.wanted(), "192.0.2.1 192.0.2.2 2001:db8::2");
    assert_eq!(["x/none", "x/asks", "x/ignored"].map(|key| cluster.shows(key)), ["", "192.0.2.2 2001:db8::2", ""]);

    cluster.apply("x/given", json!({ "spec": { "loadBalancerIP": "192.0.2.4" } }));
    cluster.apply("x/asks", json!({ "spec": { "type": "ClusterIP" } }));
    assert_eq!(cluster.wanted(), "192.0.2.4");
}

#[test]
fn a_service_that_needs_what_vipd_lacks_is_reported_and_left_alone() {
    let mut cluster = Cluster::new("POOL=192.0.2.1");
    cluster.write("x/a", json!({ "status": { "loadBalancer": { "ingress": [{ "ip": "192.0.2.1" }] } } }));
    cluster.apply("x/a", annotated("kube-vip.io/egress", "true"));
    cluster.apply("x/b", json!({}));
    assert_eq!(
        [cluster.shows("x/a"), cluster.shows("x/b"), cluster.wanted()],
        ["192.0.2.1 Unsupported", "PoolExhausted", ""]
    );

    cluster.apply("x/a", json!({ "spec": { "type": "ClusterIP" } }));
    assert!(!cluster.cache.services.contains_key("x/a"), "its condition is gone");
}

#[test]
fn a_local_service_follows_a_rollout_and_a_sharer_without_endpoints_does_not_hinder_it() {
    let mut cluster = Cluster::new("");
    let local = json!({ "spec": { "externalTrafficPolicy": "Local", "loadBalancerIP": "192.0.2.1" } });
    cluster.apply("x/a", local.clone());
    for (endpoints, nodes) in [("", ""), ("n1 !n2", "n1"), ("~n1 !n2", "n1"), ("~n1 n2", "n2"), ("n3 n2", "n2 n3")] {
        cluster.endpoints("x/a", endpoints);
        assert_eq!(cluster.nodes_of("192.0.2.1"), nodes, "{endpoints}");
    }
    cluster.apply("x/b", local);
    for (endpoints, nodes) in [("", "n2 n3"), ("n3 n4", "n3"), ("n4", "n2 n3")] {
        cluster.endpoints("x/b", endpoints);
        assert_eq!(cluster.nodes_of("192.0.2.1"), nodes, "{endpoints}");
    }
    assert!(cluster.cache.report(true).services[1].note.as_ref().unwrap().contains("other nodes"));
}

#[test]
fn a_cluster_service_waits_for_an_endpoint_only_if_asked_to() {
    let mut cluster = Cluster::new("SERVICES_NEED_ENDPOINTS=true");
    cluster.apply("x/a", asking("192.0.2.1"));
    assert_eq!(cluster.nodes_of("192.0.2.1"), "");
    cluster.endpoints("x/a", "n1");
    assert_eq!(cluster.nodes_of("192.0.2.1"), "any");
}

#[test]
fn as_under_kube_vip_an_unready_endpoint_will_do_for_a_cluster_service() {
    for (more, nodes) in [("", ""), ("KUBE_VIP_UNREADY_ENDPOINTS=true", "any")] {
        let mut cluster = Cluster::new(&format!("SERVICES_NEED_ENDPOINTS=true {more}"));
        cluster.apply("x/a", asking("192.0.2.1"));
        cluster.endpoints("x/a", "!n1");
        assert_eq!(cluster.nodes_of("192.0.2.1"), nodes);
        cluster.endpoints("x/a", "");
        assert_eq!(cluster.nodes_of("192.0.2.1"), "");
    }
}

#[test]
fn the_annotation_that_waives_endpoints_is_read_in_any_case() {
    let mut cluster = Cluster::new("SERVICES_NEED_ENDPOINTS=true");
    cluster.write("x/a", annotated("kube-vip.io/allow-reconcile-without-endpoints", "True"));
    cluster.apply("x/a", asking("192.0.2.1"));
    assert_eq!(cluster.nodes_of("192.0.2.1"), "any");
}

#[test]
fn the_older_endpoints_stand_for_both_families_and_with_neither_kind_any_node_will_do() {
    let mut cluster = Cluster::new("");
    cluster.write("x/a", json!({ "spec": { "ipFamilies": ["IPv4", "IPv6"], "externalTrafficPolicy": "Local" } }));
    let subsets = json!([{ "addresses": [{ "ip": "203.0.113.9", "nodeName": "n1" }] }]);
    let endpoints = json!({ "metadata": { "namespace": "x", "name": "a" }, "subsets": subsets });
    cluster.cache.set_slice(&"x/a".into(), Slice::read(serde_json::from_value(endpoints).unwrap()));
    cluster.apply("x/a", asking("192.0.2.1,2001:db8::1"));
    assert_eq!([cluster.nodes_of("192.0.2.1"), cluster.nodes_of("2001:db8::1")], ["n1", "n1"]);

    cluster.cache.set_endpoints_forbidden(true);
    cluster.settle();
    assert_eq!(cluster.nodes_of("2001:db8::1"), "any");
}

#[test]
fn what_was_wanted_before_a_reload_and_is_gone_is_unwanted() {
    let mut cache = Cache::new(&settings(""), "n1", vec![ip("192.0.2.1")]);
    assert_eq!(cache.updates(), [Update::Fitness(Fitness::Fit), Update::Unwanted(ip("192.0.2.1"))]);
}

/// kube-vip's Leases, at its default timers.
struct LeaseHarness {
    cluster: Cluster,
    start: Instant,
}

impl LeaseHarness {
    fn new(words: &str) -> Self {
        let mut cluster = Cluster::new(words);
        cluster.apply("x/a", asking("192.0.2.1"));
        cluster.apply("x/b", asking("192.0.2.2"));
        Self { cluster, start: Instant::now() }
    }

    fn written(&mut self, second: u64, key: &str, author: Author, holder: Holder) {
        let lease = LeaseState { version: second, renewal: second, author, holder, duration: Duration::from_secs(15) };
        self.cluster.cache.set_lease(self.start + Duration::from_secs(second), &key.into(), Some(lease));
        self.cluster.settle();
    }

    /// Makes the writes, and names them.
    fn lead(&mut self, second: u64) -> String {
        let mut writes = self.cluster.cache.lease_writes(self.start + Duration::from_secs(second));
        writes.sort_by_key(|write| write.key.clone());
        for LeaseWrite { key, step, .. } in &writes {
            self.written(
                second,
                key,
                Author::Realm,
                if *step == Step::Hold { Holder::ThisNode } else { Holder::Nobody },
            );
        }
        Vec::from_iter(writes.iter().map(|LeaseWrite { key, step, .. }| format!("{step:?} {key}"))).join(", ")
    }
}

#[test]
fn the_one_lease_is_waited_for_and_then_always_held() {
    let mut harness = LeaseHarness::new("KUBE_VIP_SERVICES_LEASE=k/lock");
    harness.written(1, "k/lock", Author::Other, Holder::AnotherNode);
    assert_eq!([harness.lead(15), harness.cluster.wanted()], ["", ""]);
    assert_eq!([harness.lead(16), harness.cluster.wanted()], ["Hold k/lock", "192.0.2.1 192.0.2.2"]);
    assert_eq!([harness.lead(17), harness.lead(1000)], ["", "Hold k/lock"]);

    harness.written(1001, "k/lock", Author::Other, Holder::Nobody);
    assert_eq!([harness.cluster.wanted(), harness.lead(1002)], ["192.0.2.1 192.0.2.2", "Hold k/lock"]);
    harness.written(1003, "k/lock", Author::Other, Holder::AnotherNode);
    assert_eq!(harness.cluster.wanted(), "");
}

#[test]
fn a_lease_for_each_service_is_held_only_while_a_kube_vip_contends() {
    let mut harness = LeaseHarness::new("KUBE_VIP_SERVICE_ELECTION=all");
    assert_eq!([harness.lead(0), harness.cluster.wanted()], ["", "192.0.2.1 192.0.2.2"]);

    harness.written(1, "x/kubevip-b", Author::Other, Holder::AnotherNode);
    assert_eq!([harness.lead(2), harness.cluster.wanted()], ["Hold x/kubevip-a", "192.0.2.1"]);
    harness.cluster.apply("x/c", asking("192.0.2.3"));
    assert_eq!([harness.cluster.wanted(), harness.lead(3)], ["192.0.2.1", "Hold x/kubevip-c"]);
    harness.cluster.delete("x/c");
    harness.written(4, "x/kubevip-b", Author::Other, Holder::Nobody);
    assert_eq!(harness.lead(5), "Hold x/kubevip-a, Hold x/kubevip-b, Release x/kubevip-c");

    assert_eq!(harness.lead(20), "Release x/kubevip-a, Hold x/kubevip-b");
    harness.written(21, "x/kubevip-a", Author::Other, Holder::AnotherNode);
    assert_eq!([harness.lead(35), harness.cluster.wanted()], ["Hold x/kubevip-b", "192.0.2.2"]);

    assert_eq!([harness.lead(36), harness.cluster.wanted()], ["Release x/kubevip-a", "192.0.2.1 192.0.2.2"]);
    assert_eq!([harness.lead(51), harness.lead(1000)], ["Release x/kubevip-b", ""]);
    assert_eq!(harness.cluster.wanted(), "192.0.2.1 192.0.2.2");
}

#[test]
fn a_groups_lease_is_never_written() {
    let mut harness = LeaseHarness::new("VIP=192.0.2.100 LEASE=k/lock KUBE_VIP_SERVICES_LEASE=k/lock");
    harness.written(1, "k/lock", Author::Other, Holder::AnotherNode);
    assert_eq!([harness.lead(99), harness.cluster.wanted()], ["", ""]);
    harness.written(100, "k/lock", Author::Group, Holder::AnotherNode);
    assert_eq!([harness.lead(200), harness.cluster.wanted()], ["", "192.0.2.1 192.0.2.2"]);
}
