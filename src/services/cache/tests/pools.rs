//! Named pools, kube-vip-cloud-provider's, and changes to them.

use super::*;
use crate::base::Mac;
use crate::config::Labels;
use crate::services::node::Node;
use crate::services::published::{ANNOTATION, Reason, Verdict};

fn labels(text: &str) -> Labels {
    text.split_whitespace().map(|pair| pair.split_once('=').unwrap()).map(|(a, b)| (a.into(), b.into())).collect()
}

impl Cluster {
    pub(super) fn with_config_map(data: &[(&str, &str)]) -> Self {
        let mut cluster = Self::new("CONFIG_MAP=kube-system/kubevip");
        cluster.edit(data);
        cluster
    }

    fn edit(&mut self, data: &[(&str, &str)]) {
        let data = data.iter().map(|(key, text)| (key.to_string(), text.to_string())).collect();
        self.cache.set_pools(Pools::from_config_map(&data).unwrap(), None);
        self.settle();
    }

    pub(super) fn create(&mut self, key: &str, patch: Value) -> String {
        self.apply(key, patch);
        self.shows(key)
    }

    fn label_node(&mut self, name: &str, text: &str) {
        self.cache.set_node(name, Some(Node { labels: labels(text), ..Node::default() }));
        self.settle();
    }

    pub(super) fn pool_problems(&self) -> String {
        Vec::from_iter(self.cache.pool_problems().iter().map(|problem| problem.kind)).join(" ")
    }

    fn report_foreign_host(&mut self, key: &str) {
        let mut status = self.objects[key]["status"].clone();
        let verdict = Verdict::foreign_host(Mac([2, 0, 0, 0, 0, 9]), ip(&self.shows(key)));
        crate::services::writer::set_condition(&mut status, Some(&verdict));
        self.apply(key, json!({ "status": status }));
    }
}

#[test]
fn pools_are_tried_by_priority_then_those_for_some_services_then_those_for_all() {
    let mut cluster = Cluster::with_config_map(&[(
        "vipd.yaml",
        "pools:
        - {name: manual, addresses: 192.0.2.1, auto-assign: false}
        - {name: open, addresses: 192.0.2.2}
        - {name: listed, addresses: 192.0.2.3, namespaces: [a]}
        - {name: second, addresses: 192.0.2.4, namespace-selector: env=prod, priority: 20}
        - {name: first, addresses: 192.0.2.5, namespaces: a, service-selector: tier=web, priority: 10}
        - {name: others, addresses: 192.0.2.6, namespaces: b, namespace-selector: env=test, priority: 1}",
    )]);
    let web = json!({ "metadata": { "labels": { "tier": "web" } } });
    assert_eq!(cluster.create("a/plain", json!({})), "NoPool", "its Namespace has not been read");
    cluster.cache.set_namespace("a", Some(labels("env=prod")));
    cluster.settle();
    assert_eq!(cluster.shows("a/plain"), "192.0.2.4");
    let given = ["a/1", "a/2", "a/3", "a/4"].map(|key| cluster.create(key, web.clone()));
    assert_eq!(given, ["192.0.2.5", "192.0.2.3", "192.0.2.2", "PoolExhausted"]);

    assert_eq!(cluster.create("a/4", asking("192.0.2.6")), "BadRequest");
    assert_eq!(cluster.create("a/4", asking("192.0.2.1")), "192.0.2.1");
}

#[test]
fn a_service_moves_to_the_pool_that_it_names_and_keeps_its_address_until_it_can() {
    for name in ["vipd/pool", "metallb.io/address-pool", "metallb.universe.tf/address-pool"] {
        let mut cluster = Cluster::with_config_map(&[(
            "vipd.yaml",
            "pools:
            - {name: lan, addresses: 192.0.2.1-192.0.2.9}
            - {name: dmz, addresses: 203.0.113.1, auto-assign: false}
            - {name: theirs, addresses: 203.0.113.2, namespaces: y}",
        )]);
        assert_eq!(cluster.create("x/new", annotated(name, "typo")), "NoPool");
        cluster.apply("x/a", json!({}));
        let shown = ["typo", "theirs", "lan", "dmz"].map(|pool| cluster.create("x/a", annotated(name, pool)));
        assert_eq!(shown, ["192.0.2.1 NoPool", "192.0.2.1 NoPool", "192.0.2.1", "203.0.113.1"]);

        assert_eq!(cluster.create("x/new", annotated(name, "dmz")), "PoolExhausted");
        assert_eq!(cluster.create("x/new", asking("192.0.2.7")), "BadRequest");
    }
}

#[test]
fn the_cloud_providers_keys_mean_what_they_do_there() {
    let mut cluster = Cluster::with_config_map(&[
        ("range-global", "192.0.2.250-192.0.3.1"),
        ("cidr-edge", "192.0.2.203/30"),
        ("cidr-dhcp", "0.0.0.0/32"),
        ("search-order", "desc"),
        ("skip-end-ips-in-cidr", "true"),
        ("interface-global", "eth1"),
        ("interface-edge", "eth2"),
    ]);
    let given = ["x/a", "x/b", "edge/a", "edge/b", "edge/c", "dhcp/a"].map(|key| cluster.create(key, json!({})));
    assert_eq!(given, ["192.0.3.1", "192.0.2.254", "192.0.2.202", "192.0.2.201", "PoolExhausted", ""]);
    assert_eq!(cluster.create("edge/global", asking("192.0.2.250")), "192.0.2.250");
    assert_eq!(cluster.create("x/outside", asking("192.0.2.9")), "192.0.2.9");
    cluster.delete("edge/c");
    cluster.delete("edge/a");
    assert_eq!(cluster.create("x/greedy", asking("192.0.2.202")), "BadRequest");

    let links = ["192.0.3.1", "192.0.2.201", "192.0.2.250"].map(|it| cluster.wanted[&ip(it)].interface.as_deref());
    assert_eq!(links, [Some("eth1"), Some("eth2"), None]);
    assert_eq!(cluster.pool_problems(), "");
}

#[test]
fn an_edit_serves_those_that_wait_and_renumbers_nobody() {
    let mut cluster = Cluster::with_config_map(&[("range-global", "192.0.2.70-192.0.2.70")]);
    assert_eq!(["x/a", "x/b"].map(|key| cluster.create(key, json!({}))), ["192.0.2.70", "PoolExhausted"]);
    cluster.edit(&[("range-global", "192.0.2.80-192.0.2.89")]);
    assert_eq!([cluster.wanted(), cluster.pool_problems()], ["192.0.2.70 192.0.2.80", "outside_pools"]);

    cluster.cache.set_pools(Pools::default(), Some("it has a mistake".into()));
    cluster.own(Owner::NodeAlias, "192.0.2.80");
    assert_eq!(cluster.create("x/a", annotated("vipd/pool", "lan")), "192.0.2.70");
    assert_eq!([cluster.create("x/c", json!({})), cluster.wanted()], ["NoPool", "192.0.2.70 192.0.2.80"]);
}

#[test]
fn a_pools_addresses_go_to_its_nodes_and_its_links() {
    let pools = "pools: [{name: a, addresses: 192.0.2.1, node-selector: [rack=a, rack=b], interfaces: [eth1, ens5]}]";
    let mut cluster = Cluster::with_config_map(&[("vipd.yaml", pools)]);
    cluster.apply("x/a", json!({}));
    assert_eq!([cluster.nodes_of("192.0.2.1"), cluster.pool_problems()], ["", "pool_without_nodes"]);
    for (node, labels, nodes) in [("n1", "rack=a", "n1"), ("n2", "rack=b", "n1 n2"), ("n1", "rack=c", "n2")] {
        cluster.label_node(node, labels);
        assert_eq!(cluster.nodes_of("192.0.2.1"), nodes);
    }
    cluster.apply("x/a", json!({ "spec": { "externalTrafficPolicy": "Local" } }));
    for (endpoints, nodes) in [("n1 n2", "n2"), ("n1", "")] {
        cluster.endpoints("x/a", endpoints);
        assert_eq!(cluster.nodes_of("192.0.2.1"), nodes);
    }
    for (present, chosen) in [("eth0", "eth1"), ("ens5", "ens5")] {
        cluster.cache.set_links([present.into()].into(), BTreeSet::new());
        cluster.settle();
        assert_eq!(cluster.wanted[&ip("192.0.2.1")].interface.as_deref(), Some(chosen));
    }
}

#[test]
fn a_pool_outside_the_subnets_is_reported_unless_another_node_is_there() {
    let mut cluster = Cluster::new("POOL=192.0.2.64/27,203.0.113.64/27");
    cluster.cache.set_links(BTreeSet::new(), ["192.0.2.0/24".parse().unwrap()].into());
    assert!(cluster.cache.pool_problems()[0].message.ends_with("subnets: 203.0.113.64-203.0.113.95"));
    cluster.cache.set_node("n2", Some(Node { addresses: vec![ip("203.0.113.2")], ..Node::default() }));
    assert_eq!(cluster.pool_problems(), "");
}

#[test]
fn a_new_leader_gives_an_unused_address_whether_or_not_it_has_the_record() {
    for (has_record, deleted_before) in [(true, "x/c"), (false, "x/a")] {
        let mut cluster = Cluster::new("POOL=192.0.2.1-192.0.2.9");
        ["x/a", "x/b", "x/c"].iter().for_each(|key| cluster.apply(key, json!({})));
        cluster.delete(deleted_before);
        let recorded = if has_record { cluster.cache.last_given() } else { Vec::new() };
        cluster.cache.resume_search(recorded);
        cluster.delete("x/c");
        assert_eq!(cluster.create("x/d", json!({})), "192.0.2.4");
    }
}

#[test]
fn only_a_new_address_is_replaced_when_another_host_answers_for_it() {
    let mut cluster = Cluster::new("POOL=192.0.2.1-192.0.2.99");
    cluster.apply("x/inherited", json!({ "status": { "loadBalancer": { "ingress": [{ "ip": "192.0.2.50" }] } } }));
    cluster.apply("x/asks", asking("192.0.2.60"));
    cluster.apply("x/served", json!({}));
    cluster.apply("x/served", annotated(ANNOTATION, "192.0.2.1 is on n1 since 2026-03-01T09:30:00Z"));
    cluster.apply("x/new", json!({}));
    let all = ["x/inherited", "x/asks", "x/served", "x/new"];
    all.iter().for_each(|key| cluster.report_foreign_host(key));
    assert_eq!(all.map(|key| cluster.shows(key)), ["192.0.2.50", "192.0.2.60", "192.0.2.1", "192.0.2.3"]);

    (0..20).for_each(|_| cluster.report_foreign_host("x/new"));
    assert_eq!(cluster.shows("x/new"), "192.0.2.10", "a router with proxy ARP answers for all of them");
}

#[test]
fn a_route_does_not_keep_a_new_address_that_another_host_answers_for() {
    let pools = r#"POOLS=[{"name":"all","addresses":"192.0.2.1-192.0.2.9","announce":"both"}]"#;
    let mut cluster = Cluster::new(&format!("BGP_AS=65000 BGP_PEER=198.51.100.1:65001 {pools}"));
    cluster.apply("x/a", json!({}));
    let route = "192.0.2.1 is routed to n1 and any other eligible node since 2026-03-01T09:30:00Z";
    cluster.apply("x/a", annotated(ANNOTATION, route));
    cluster.report_foreign_host("x/a");
    assert_eq!([cluster.shows("x/a"), cluster.wanted()], ["192.0.2.2"; 2]);
}

#[test]
fn a_service_at_another_hosts_address_gets_the_next_one_that_is_freed() {
    let mut cluster = Cluster::new("POOL=192.0.2.1-192.0.2.2");
    ["x/a", "x/b"].iter().for_each(|key| cluster.apply(key, json!({})));
    cluster.report_foreign_host("x/b");
    assert_eq!(cluster.cache.services["x/b"].published.reason(), Some(Reason::ForeignHost));
    cluster.delete("x/a");
    assert_eq!(cluster.shows("x/b"), "192.0.2.1");
}

#[test]
fn an_address_that_was_left_to_another_program_is_not_replaced_when_vipd_takes_over() {
    let pools = |way| format!("pools: {{name: p, addresses: 192.0.2.1-192.0.2.9, announce: {way}}}");
    let mut cluster = Cluster::with_config_map(&[("vipd.yaml", &pools("none"))]);
    cluster.apply("x/a", json!({}));
    cluster.edit(&[("vipd.yaml", &pools("link"))]);
    cluster.report_foreign_host("x/a");
    assert_eq!(cluster.shows("x/a"), "192.0.2.1");
}

#[test]
fn an_address_in_use_keeps_a_pool_that_says_how_it_is_announced() {
    let pools = |text: &str| Pools::from_config_map(&[("vipd.yaml".into(), format!("pools: {text}"))].into()).unwrap();
    for (rule, is_needed) in [
        ("announce: link", false),
        ("announce: bgp", true),
        ("announce: none", true),
        ("node-selector: edge", true),
        ("interfaces: eth1", true),
    ] {
        let old = pools(&format!("{{name: p, addresses: 192.0.2.1-192.0.2.9, {rule}}}"));
        let mut cluster = Cluster::with_config_map(&[]);
        cluster.cache.set_pools(old.clone(), None);
        cluster.apply("x/a", json!({}));
        assert_eq!(cluster.cache.check_removals(&old, &pools("[]")).is_err(), is_needed, "{rule}");
        assert_eq!(cluster.cache.check_removals(&old, &pools("{name: renamed, addresses: 192.0.2.1}")), Ok(()));
        cluster.delete("x/a");
        assert_eq!(cluster.cache.check_removals(&old, &pools("[]")), Ok(()));
    }
}
