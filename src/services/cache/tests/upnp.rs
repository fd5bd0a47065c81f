//! Which ports are to be forwarded, and which addresses in a status are a gateway's.

use super::*;

const ON: &str = "POOL=192.0.2.1-192.0.2.9 SERVICES_UPNP=true";

fn upnp() -> Value {
    annotated("vipd/upnp", "true")
}

fn ports(numbers: &[u16]) -> Value {
    json!({ "spec": { "ports": Value::from_iter(numbers.iter().map(|port| json!({ "port": port }))) } })
}

/// Each Service with its ports, as of the last change.
fn forwards(cluster: &mut Cluster) -> String {
    let all = cluster.cache.changed_forwardings().unwrap_or_default();
    let describe = |it: &Forward| format!("{}{:?}", it.key, Vec::from_iter(it.ports.iter().map(|port| port.number)));
    Vec::from_iter(all.values().flat_map(|it| &it.services).map(describe)).join(" ")
}

#[test]
fn a_port_needs_the_operators_switch_and_its_own_services_request() {
    for (words, expected) in [(ON, "x/b[81]"), ("POOL=192.0.2.1", "x/b[]")] {
        let mut cluster = Cluster::new(words);
        for (key, port) in [("x/a", 80), ("x/b", 81)] {
            cluster.write(key, ports(&[port]));
            cluster.apply(key, asking("192.0.2.1"));
        }
        assert_eq!(cluster.cache.changed_forwardings(), None);
        cluster.apply("x/b", upnp());
        assert_eq!(forwards(&mut cluster), expected);

        // The leader has not yet refused the port that the other Service has.
        cluster.write("x/b", ports(&[80, 81]));
        cluster.cache.updates();
        assert!(!forwards(&mut cluster).contains("80"));
    }
}

#[test]
fn annotations_are_read_as_kube_vip_reads_them_and_a_bad_value_is_named() {
    let (switch, lease) = ("kube-vip.io/forwardUPNP", "kube-vip.io/upnp-lease-duration");
    for (annotations, expected) in [
        (json!({ switch: "true" }), Some((true, 600, false))),
        (json!({ switch: "False" }), None),
        (json!({ switch: "True" }), Some((false, 600, true))),
        (json!({ switch: "true", "vipd/upnp": "no" }), None),
        (json!({ "vipd/upnp": " True ", "vipd/upnp-lease": "1s" }), Some((true, 10, false))),
        (json!({ "vipd/upnp": "maybe" }), Some((false, 600, true))),
        (json!({ switch: "true", lease: "0" }), Some((true, 0, false))),
        (json!({ switch: "true", lease: "1.5h" }), Some((true, 5400, false))),
        (json!({ switch: "true", lease: "1h30m" }), Some((true, 5400, false))),
        (json!({ switch: "true", lease: "9999h" }), Some((true, 604_800, false))),
        (json!({ switch: "true", lease: "-1h" }), Some((true, 600, true))),
        (json!({ switch: "true", lease: "3600" }), Some((true, 600, true))),
    ] {
        let mut cluster = Cluster::new(ON);
        cluster.apply("x/a", json!({ "metadata": { "annotations": annotations } }));
        let request = cluster.cache.services["x/a"].upnp.as_ref();
        assert_eq!(request.map(|it| (it.is_on, it.lease_seconds, it.problem.is_some())), expected, "{annotations}");
        assert_eq!(cluster.shows("x/a"), "192.0.2.1", "it is served all the same");
    }
}

#[test]
fn an_address_outlasts_its_service_with_no_open_port_until_the_gateway_has_been_told() {
    let mut cluster = Cluster::new(ON);
    cluster.apply("x/a", upnp());
    cluster.apply("x/b", json!({}));
    cluster.delete("x/a");
    cluster.delete("x/b");
    assert_eq!((cluster.wanted(), forwards(&mut cluster)), ("192.0.2.1".into(), String::new()));
    assert_eq!(cluster.wanted[&ip("192.0.2.1")].ports, Some(Vec::new()));
    cluster.cache.end_forwarding(ip("192.0.2.1"));
    cluster.settle();
    assert_eq!(cluster.wanted(), "");
}

#[test]
fn an_address_that_turns_out_to_be_a_nodes_goes_at_once() {
    let mut cluster = Cluster::new("POOL=192.0.2.1 SERVICES_UPNP=true");
    cluster.apply("x/a", upnp());
    cluster.own(Owner::Node, "192.0.2.1");
    assert_eq!(cluster.wanted(), "");
}

#[test]
fn the_gateways_address_in_a_status_is_never_held_and_goes_with_the_request() {
    for words in [ON, "SERVICES_UPNP=true"] {
        let mut cluster = Cluster::new(words);
        let entry = |address: &str, mode: &str| json!({ "ip": address, "ipMode": mode, "ports": [{ "port": 80 }] });
        let status = |entries: Value| json!({ "status": { "loadBalancer": { "ingress": entries } } });
        let listed = |cluster: &Cluster| cluster.objects["x/a"]["status"]["loadBalancer"]["ingress"].to_string();
        cluster.write("x/a", json!({ "spec": { "loadBalancerIP": "192.0.2.1", "ports": [{ "port": 80 }] } }));
        cluster.write("x/a", annotated("kube-vip.io/forwardUPNP", "true"));
        // kube-vip may list it first, and vipd marks it.
        for entries in [
            json!([entry("203.0.113.1", "VIP"), entry("192.0.2.1", "VIP")]),
            json!([entry("192.0.2.1", "VIP"), entry("203.0.113.1", "Proxy")]),
        ] {
            cluster.apply("x/a", status(entries));
            assert!(cluster.wanted() == "192.0.2.1" && listed(&cluster).contains("203.0.113.1"));
        }
        cluster.apply("x/a", annotated("kube-vip.io/forwardUPNP", "false"));
        assert!(cluster.wanted() == "192.0.2.1" && !listed(&cluster).contains("203.0.113.1"));
    }
}
