//! Which VLAN links are needed, and which link each address then goes on.

use super::*;

fn needed(cluster: &Cluster) -> String {
    Vec::from_iter(cluster.cache.needed_vlans().iter().map(|(vlan, _)| vlan.to_string())).join(" ")
}

fn link<'a>(cluster: &'a Cluster, address: &str) -> Option<&'a str> {
    cluster.wanted[&ip(address)].interface.as_deref()
}

#[test]
fn a_link_is_needed_for_as_long_as_a_service_of_vipds_names_it() {
    let mut cluster = Cluster::new("SERVICES_VLANS=true POOL=192.0.2.1-192.0.2.9");
    cluster.write("x/b", annotated("kube-vip.io/serviceInterface", "eth1"));
    cluster.apply("x/b", annotated("kube-vip.io/serviceVLAN", " eth0.0200 "));
    cluster.apply("x/a", annotated("vipd/vlan", "eth0.7"));
    cluster.apply("x/c", annotated("vipd/vlan", "eth0.7"));
    cluster.write("x/other", json!({ "spec": { "loadBalancerClass": "other" } }));
    cluster.apply("x/other", annotated("vipd/vlan", "eth0.9"));
    assert_eq!((&*needed(&cluster), link(&cluster, "192.0.2.1")), ("eth0.200 eth0.7", Some("eth0.200")));
    cluster.delete("x/a");
    cluster.apply("x/b", annotated("kube-vip.io/serviceVLAN", ""));
    assert_eq!((&*needed(&cluster), link(&cluster, "192.0.2.1")), ("eth0.7", Some("eth1")));
    cluster.delete("x/c");
    assert_eq!(needed(&cluster), "");
}

#[test]
fn a_bad_value_is_a_problem_and_does_not_move_the_address_to_the_default_link() {
    for text in ["200", "eth0.0", "eth0.4095", "eth0.1.2", ".5", "eth0.x", "../x.1", "eth%d.1", "enx001122334455.10"] {
        let mut cluster = Cluster::new("SERVICES_VLANS=true POOL=192.0.2.1");
        cluster.apply("x/a", annotated("vipd/vlan", "eth0.7"));
        cluster.apply("x/a", annotated("vipd/vlan", text));
        assert_eq!((&*cluster.shows("x/a"), &*needed(&cluster)), ("192.0.2.1 BadRequest", ""), "{text}");
        assert_eq!(link(&cluster, "192.0.2.1"), Some(text));
    }
}

#[test]
fn by_default_a_service_cannot_put_the_node_on_a_vlan() {
    let mut cluster = Cluster::new("POOL=192.0.2.1");
    cluster.apply("x/a", annotated("vipd/vlan", "eth0.7"));
    assert!(cluster.shows("x/a").ends_with("Unsupported"));
    assert_eq!((&*needed(&cluster), cluster.wanted.len()), ("", 0));
}

#[test]
fn a_pools_link_is_needed_while_the_pool_has_a_service() {
    let mut cluster = Cluster::new(r#"POOLS=[{"name":"dmz","addresses":"192.0.2.1","vlan":"eth0.7"}]"#);
    assert_eq!(needed(&cluster), "");
    cluster.apply("x/a", json!({}));
    assert_eq!((&*needed(&cluster), link(&cluster, "192.0.2.1")), ("eth0.7", Some("eth0.7")));
    cluster.delete("x/a");
    assert_eq!(needed(&cluster), "");
}

#[test]
fn a_dhcp_pools_link_needs_no_flag() {
    let mut cluster = Cluster::new(r#"POOLS=[{"name":"dmz","addresses":"dhcp","vlan":"eth0.7"}]"#);
    cluster.apply("x/a", json!({}));
    assert!(!cluster.shows("x/a").ends_with("Unsupported"));
    assert_eq!(needed(&cluster), "eth0.7");
    cluster.delete("x/a");
    assert_eq!(needed(&cluster), "");
}
