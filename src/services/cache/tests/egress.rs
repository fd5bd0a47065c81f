//! Where an address for egress goes, and whose connections get it.

use super::nodes::with_condition;
use super::*;
use crate::base::egress::{Plan, is_in};
use crate::services::egress::{Listed, Networks, Pod};

const ON: &str = "SERVICES_EGRESS=true KUBE_VIP_FREE_SHARING=true";

/// A Service at these addresses, for the pods with the label `app=web`.
fn sending(addresses: &str, annotations: Value) -> Value {
    let mut service = json!({ "metadata": { "annotations": { "vipd/egress": "true" } } });
    merge(&mut service, &asking(addresses));
    merge(
        &mut service,
        &json!({ "metadata": { "annotations": annotations }, "spec": { "selector": { "app": "web" } } }),
    );
    service
}

impl Cluster {
    /// This node has a pod with that label and one without, in each of the namespaces `x` and `y`.
    fn plan(&self) -> Plan {
        let pod = |app: &str, number: u8| Pod {
            labels: [("app".into(), app.into())].into(),
            addresses: vec![ip(&format!("10.244.0.{number}")), ip(&format!("fd00::{number}"))],
        };
        let pods = [("x".into(), vec![pod("web", 1), pod("db", 2)]), ("y".into(), vec![pod("web", 3), pod("db", 4)])];
        let networks = Networks { pods: Vec::new(), services: vec!["10.96.0.0/12".parse().unwrap()] };
        self.cache.egress_plan(&Listed { pods: pods.into(), networks: Some(networks) })
    }

    fn translations(&self) -> String {
        let all = self.plan().rules.translations;
        Vec::from_iter(all.iter().flat_map(|it| it.pods.iter().map(|pod| format!("{pod}>{}", it.address)))).join(" ")
    }
}

#[test]
fn the_address_goes_to_the_pods_even_if_none_is_ready() {
    let mut cluster = Cluster::new(ON);
    cluster.apply("x/a", sending("192.0.2.1", json!({})));
    for (endpoints, nodes, translations) in [
        ("", "", ""),
        ("n2 n3", "n2 n3", ""),
        ("!n1", "n1", "10.244.0.1>192.0.2.1"),
        ("~n1 !n2", "n1", "10.244.0.1>192.0.2.1"),
        ("~n1 n2", "n2", "10.244.0.1>192.0.2.1"),
    ] {
        cluster.endpoints("x/a", endpoints);
        assert_eq!([cluster.nodes_of("192.0.2.1"), cluster.translations()], [nodes, translations], "{endpoints}");
        assert_eq!(cluster.cache.take_egress_namespaces().0.is_empty(), translations.is_empty());
    }
    cluster.apply("x/a", annotated("vipd/egress", "false"));
    assert_eq!([cluster.nodes_of("192.0.2.1"), cluster.translations()], ["any", ""]);
}

#[test]
fn a_routed_address_is_on_one_node_and_stays_there_while_that_is_fit() {
    let mut cluster = Cluster::new(&format!("{ON} ROUTE_TABLE=198"));
    cluster.apply("x/a", sending("192.0.2.1", json!({})));
    cluster.endpoints("x/a", "n2 n3");
    assert_eq!(cluster.nodes_of("192.0.2.1"), "n2");
    let status = "192.0.2.1 is routed to n2 and any other eligible node since 2026-03-01T08:00:00Z";
    cluster.apply("x/a", annotated("vipd/status", status));
    cluster.endpoints("x/a", "n1 n2 n3");
    assert_eq!(cluster.nodes_of("192.0.2.1"), "n2");
    cluster.node("n2", with_condition("NetworkUnavailable", "True"));
    assert_eq!(cluster.nodes_of("192.0.2.1"), "n1");
}

#[test]
fn the_annotations_choose_the_families() {
    let (v4, v6) = ("10.244.0.1>192.0.2.1", "fd00::1>2001:db8::1");
    for (annotations, translations) in [
        (json!({ "vipd/egress": " True " }), format!("{v4} {v6}")),
        (json!({ "vipd/egress": "ipv4" }), v4.into()),
        (json!({ "vipd/egress": "", "kube-vip.io/egress": "true", "kube-vip.io/egress-ipv6": "true" }), v6.into()),
    ] {
        let mut cluster = Cluster::new(ON);
        cluster.apply("x/a", sending("192.0.2.1,2001:db8::1", annotations));
        cluster.endpoints("x/a", "n1");
        assert_eq!(cluster.translations(), translations);
    }
}

#[test]
fn the_filters_are_read_as_people_type_them() {
    let mut cluster = Cluster::new(ON);
    let annotations = json!({
        "kube-vip.io/egress-destination-ports": "TCP:443, udp:53,\r\n25,",
        "kube-vip.io/egress-allowed-networks": "198.51.100.7/24 2001:DB8::/32",
        "kube-vip.io/egress-denied-networks": "198.51.100.9",
        "kube-vip.io/egress-source-ports": "udp:5060",
        "kube-vip.io/flush-conntrack": "true",
    });
    cluster.apply("x/a", sending("192.0.2.1", annotations));
    cluster.endpoints("x/a", "n1");
    let filter = &cluster.plan().rules.translations[0].filter;
    assert_eq!(Vec::from_iter(filter.ports.0.clone()), [(6, 25), (6, 443), (17, 53)]);
    assert_eq!(
        format!("{:?} {:?}", filter.allowed, filter.denied),
        "[198.51.100.0/24, 2001:db8::/32] [198.51.100.9/32]"
    );
    let flush = cluster.wanted[&ip("192.0.2.1")].flush.clone().unwrap();
    assert_eq!((&flush.from_address, Vec::from_iter(flush.to_address.0.clone())), (&filter.ports, vec![(17, 5060)]));
}

#[test]
fn a_bad_value_is_named_and_costs_only_that_services_egress() {
    let too_many = Vec::from_iter((1..300).map(|port| port.to_string())).join(",");
    for (name, text) in [
        ("vipd/egress", "maybe"),
        ("vipd/egress-ports", "icmp:1"),
        ("vipd/egress-ports", "tcp:65536"),
        ("vipd/egress-ports", &too_many),
        ("vipd/egress-allowed-networks", "10.0.0.0/33"),
        ("vipd/egress-allowed-networks", ","),
        ("kube-vip.io/egress-denied-networks", "example.com"),
    ] {
        let mut cluster = Cluster::new(ON);
        cluster.apply("x/a", sending("192.0.2.1", json!({ name: text })));
        cluster.apply("y/b", sending("192.0.2.2", json!({})));
        ["x/a", "y/b"].into_iter().for_each(|key| cluster.endpoints(key, "n1"));
        assert_eq!([cluster.shows("x/a"), cluster.wanted()], ["192.0.2.1 BadEgress", "192.0.2.1 192.0.2.2"], "{text}");
        assert!(cluster.cache.services["x/a"].status_problem.as_ref().unwrap().message.starts_with(name));
        assert_eq!(cluster.translations(), "10.244.0.3>192.0.2.2");
    }
}

#[test]
fn a_service_is_told_why_it_cannot_have_egress() {
    let mut without_selector = asking("192.0.2.1");
    merge(&mut without_selector, &annotated("vipd/egress", "true"));
    for (words, service, why) in [
        ("", sending("192.0.2.1", json!({})), "--services-egress"),
        (ON, without_selector, "spec.selector"),
        ("SERVICES_EGRESS=true VIP=192.0.2.1", sending("192.0.2.1", json!({})), "a group's VIP"),
    ] {
        let mut cluster = Cluster::new(words);
        cluster.apply("x/a", service);
        cluster.endpoints("x/a", "n1");
        assert_eq!([cluster.shows("x/a"), cluster.translations()], ["192.0.2.1 BadEgress", ""]);
        assert!(cluster.cache.services["x/a"].status_problem.as_ref().unwrap().message.contains(why), "{why}");
    }
}

#[test]
fn another_namespace_sends_from_an_address_only_with_the_first_services_key() {
    let mut cluster = Cluster::new(ON);
    cluster.apply("x/a", asking("192.0.2.1"));
    cluster.apply("y/b", sending("192.0.2.1", json!({ "vipd/flush-conntrack": "true" })));
    cluster.endpoints("y/b", "n1");
    assert_eq!([cluster.shows("y/b"), cluster.translations()], ["192.0.2.1 BadEgress", ""]);
    assert_eq!(cluster.wanted[&ip("192.0.2.1")].flush, None);

    ["y/b", "x/a"].into_iter().for_each(|key| cluster.apply(key, annotated("vipd/sharing-key", "k")));
    assert_eq!([cluster.shows("y/b"), cluster.translations()], ["192.0.2.1", "10.244.0.3>192.0.2.1"]);
    cluster.apply("x/a", annotated("vipd/sharing-key", "other"));
    assert_eq!(cluster.translations(), "");
}

#[test]
fn the_cluster_is_learnt_from_the_nodes_unless_the_settings_name_it() {
    let node = |network| json!({ "spec": { "podCIDRs": [network] }, "status": { "addresses": [{ "address": "192.0.2.12" }] } });
    let named = "EGRESS_POD_NETWORK=10.244.0.0/24 EGRESS_SERVICE_NETWORK=172.16.0.0/16";
    for (words, inside) in [("", [true, true, false, true, true]), (named, [false, false, true, true, true])] {
        let mut cluster = Cluster::new(&format!("{ON} {words}"));
        cluster.apply("x/a", sending("192.0.2.1", json!({})));
        cluster.endpoints("x/a", "n1");
        assert_eq!(cluster.plan().problem.is_some_and(|why| why.contains("--egress-pod-network")), words.is_empty());
        cluster.node("n1", node("10.244.0.0/24"));
        cluster.node("n2", node("10.244.1.0/24"));
        let Plan { rules, problem, .. } = cluster.plan();
        let hosts = ["10.244.1.5", "10.96.0.1", "172.16.0.1", "192.0.2.12", "169.254.169.254"];
        assert_eq!((hosts.map(|host| is_in(&rules.cluster, ip(host))), problem), (inside, None));

        // Some CNIs let a pod choose its address.
        cluster.own(Owner::Gateway, "10.244.0.1");
        assert_eq!(cluster.translations(), "");
    }
}
