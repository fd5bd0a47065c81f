//! Consent to share an address, and Services as MetalLB left them.

use super::*;

const POOL: &str = "POOL=192.0.2.64/27";

fn with_key(key: &str) -> Value {
    annotated("vipd/sharing-key", key)
}

#[test]
fn metallbs_services_keep_what_they_have_and_get_what_they_ask_for() {
    for prefix in ["metallb.io", "metallb.universe.tf"] {
        let mut cluster = Cluster::new(POOL);
        for key in ["x/tcp", "y/udp"] {
            cluster.write(key, annotated(&format!("{prefix}/allow-shared-ip"), "dns"));
            cluster.write(key, json!({ "status": { "loadBalancer": { "ingress": [{ "ip": "192.0.2.68" }] } } }));
        }
        cluster.apply("x/web", annotated(&format!("{prefix}/loadBalancerIPs"), "192.0.2.77"));
        assert_eq!(
            ["x/tcp", "y/udp", "x/web"].map(|key| cluster.shows(key)),
            ["192.0.2.68", "192.0.2.68", "192.0.2.77"]
        );
    }
}

#[test]
fn metallbs_new_prefix_hides_its_old_one_even_if_it_is_empty() {
    for (newer, shown) in [("192.0.2.80", "192.0.2.80"), ("", "192.0.2.64")] {
        let mut cluster = Cluster::new(POOL);
        cluster.write("x/a", annotated("metallb.universe.tf/loadBalancerIPs", "192.0.2.77"));
        assert_eq!(cluster.create("x/a", annotated("metallb.io/loadBalancerIPs", newer)), shown);
    }
}

#[test]
fn a_service_stays_where_it_is_if_metallbs_annotation_contradicts_its_spec() {
    for (words, held) in [(POOL, "192.0.2.70"), ("", "192.0.2.70"), (POOL, "192.0.2.77")] {
        let mut cluster = Cluster::new(words);
        cluster.write("x/a", annotated("metallb.universe.tf/loadBalancerIPs", "192.0.2.77"));
        let status = json!({ "loadBalancer": { "ingress": [{ "ip": held }] } });
        cluster.apply("x/a", json!({ "spec": { "loadBalancerIP": "192.0.2.70" }, "status": status }));
        assert_eq!([cluster.shows("x/a"), cluster.wanted()], [held; 2], "{words}");
        assert_eq!(cluster.create("x/a", json!({ "spec": { "loadBalancerIP": "" } })), "192.0.2.77", "{words}");
    }
}

#[test]
fn another_namespace_needs_the_owners_key() {
    for words in [POOL, ""] {
        let mut cluster = Cluster::new(words);
        cluster.write("team-a/web", asking("192.0.2.70"));
        assert_eq!(cluster.create("team-b/mail", asking("192.0.2.70")), "AddressInUse", "{words}");
        assert_eq!(cluster.create("team-b/mail", with_key("guess")), "AddressInUse", "{words}");
        cluster.apply("team-a/web", with_key("ours"));
        assert_eq!(cluster.shows("team-b/mail"), "AddressInUse", "{words}");
        assert_eq!(cluster.create("team-b/mail", with_key("ours")), "192.0.2.70", "{words}");

        // A guest cannot invite others.
        assert_eq!(cluster.create("team-b/more", asking("192.0.2.70")), "AddressInUse", "{words}");
        assert_eq!(cluster.create("team-a/more", asking("192.0.2.70")), "192.0.2.70", "{words}");
    }
}

#[test]
fn sharing_that_began_without_a_key_goes_on() {
    let mut cluster = Cluster::new("KUBE_VIP_FREE_SHARING=true");
    let both = ["team-a/web", "team-b/mail"];
    assert_eq!(both.map(|key| cluster.create(key, asking("192.0.2.70"))), ["192.0.2.70"; 2]);
    for words in [POOL, ""] {
        let mut upgraded = Cluster::new(words);
        both.iter().for_each(|key| upgraded.write(key, cluster.objects[*key].clone()));
        upgraded.apply("team-a/web", with_key("for-a-third"));
        assert_eq!(both.map(|key| upgraded.shows(key)), ["192.0.2.70"; 2]);
    }
}

#[test]
fn an_owner_that_withdraws_its_key_keeps_the_address() {
    let mut cluster = Cluster::new(POOL);
    cluster.apply("team-a/web", with_key("k"));
    cluster.write("team-b/mail", with_key("k"));
    assert_eq!(cluster.create("team-b/mail", asking("192.0.2.64")), "192.0.2.64");
    assert_eq!(
        [cluster.create("team-a/web", with_key("")), cluster.shows("team-b/mail")],
        ["192.0.2.64", "AddressInUse"]
    );
}

#[test]
fn without_pools_a_withdrawn_key_evicts_only_a_guest_that_needed_it() {
    for (words, guest, shown) in [
        ("", "team-b/mail", "AddressInUse"),
        ("", "team-a/mail", "192.0.2.64"),
        ("KUBE_VIP_FREE_SHARING=true", "team-b/mail", "192.0.2.64"),
    ] {
        let mut cluster = Cluster::new(words);
        cluster.write("team-a/web", json!({ "status": { "loadBalancer": { "ingress": [{ "ip": "192.0.2.64" }] } } }));
        cluster.apply("team-a/web", with_key("k"));
        cluster.write(guest, with_key("k"));
        assert_eq!(cluster.create(guest, asking("192.0.2.64")), "192.0.2.64");
        assert_eq!([cluster.create("team-a/web", with_key("")), cluster.shows(guest)], ["192.0.2.64", shown]);
    }
}

#[test]
fn services_with_one_key_get_one_address_if_their_ports_and_nodes_allow() {
    let mut cluster = Cluster::new(POOL);
    let local = |app| json!({ "externalTrafficPolicy": "Local", "selector": { "app": app } });
    for (key, spec, last_byte) in [
        ("x/a", json!({ "ports": [{ "port": 80 }] }), 64),
        ("y/b", json!({}), 64),
        ("x/same-port", json!({ "ports": [{ "port": 80 }] }), 65),
        ("x/local", local("dns"), 66),
        ("x/same-pods", local("dns"), 66),
        ("x/other-pods", local("web"), 67),
    ] {
        cluster.write(key, with_key("k"));
        assert_eq!(cluster.create(key, json!({ "spec": spec })), format!("192.0.2.{last_byte}"), "{key}");
    }
    assert_eq!(cluster.create("y/b", with_key("other")), "192.0.2.68");
}

#[test]
fn allow_share_puts_the_services_of_its_namespaces_together() {
    let data = [("cidr-global", "192.0.2.64/27"), ("allow-share-global", "True"), ("allow-share-apart", "false")];
    let mut cluster = Cluster::with_config_map(&data);
    let given = ["apart/a", "x/a", "y/a", "apart/b"].map(|key| cluster.create(key, json!({})));
    assert_eq!(given, ["192.0.2.64", "192.0.2.65", "192.0.2.65", "192.0.2.66"]);
}
