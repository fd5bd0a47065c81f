//! Addresses that belong to something else, and Services that would disturb one another.

use super::*;

const POOL: &str = "POOL=192.0.2.1-192.0.2.9";
const LINK: &str = "kube-vip.io/serviceInterface";

/// A status as k3s's ServiceLB writes it.
fn listing(addresses: &[&str]) -> Value {
    let ingress = Value::from_iter(addresses.iter().map(|address| json!({ "ip": address })));
    json!({ "status": { "loadBalancer": { "ingress": ingress } } })
}

fn on_port(port: u16) -> Value {
    json!({ "spec": { "ports": [{ "port": port }] } })
}

#[test]
fn a_status_that_lists_the_nodes_is_never_announced_even_before_the_leader_writes() {
    for (words, shown) in [("", "AddressInUse"), ("ROUTE_TABLE=198", "AddressInUse"), (POOL, "192.0.2.1")] {
        for owner in [Owner::Node, Owner::NodeAlias] {
            let mut cluster = Cluster::new(words);
            // The Node that had the first address has been deleted.
            cluster.own(owner, "192.0.2.12");
            cluster.write("x/a", listing(&["192.0.2.11", "192.0.2.12"]));
            assert_eq!(cluster.cache.updates(), [], "{words}");
            cluster.settle();
            assert!(cluster.shows("x/a").ends_with(shown), "{words}: {}", cluster.shows("x/a"));
            assert_eq!(cluster.wanted(), if words == POOL { shown } else { "" });
        }
    }
}

#[test]
fn a_nodes_address_in_another_controllers_status_is_refused_even_if_a_pool_covers_it_or_it_is_asked_for() {
    for (words, request, shown) in [(POOL, json!({}), "192.0.2.1"), ("", asking("192.0.2.5"), "AddressInUse")] {
        let mut cluster = Cluster::new(words);
        cluster.own(Owner::NodeAlias, "192.0.2.5");
        cluster.write("x/a", request);
        cluster.write("x/a", listing(&["192.0.2.5"]));
        assert_eq!(cluster.cache.updates(), [], "{words}");
        cluster.settle();
        assert_eq!(cluster.shows("x/a"), shown);
    }
}

#[test]
fn a_service_keeps_an_address_that_a_kubelet_lists_too_but_not_one_that_a_node_goes_by() {
    let mut cluster = Cluster::new(POOL);
    cluster.apply("x/a", json!({}));
    cluster.own(Owner::NodeAlias, "192.0.2.1");
    assert_eq!([cluster.shows("x/a"), cluster.wanted()], ["192.0.2.1", "192.0.2.1"]);
    cluster.own(Owner::Node, "192.0.2.1");
    assert_eq!([cluster.shows("x/a"), cluster.wanted()], ["192.0.2.2", "192.0.2.2"]);
}

#[test]
fn no_request_and_no_pool_gets_an_address_that_has_an_owner() {
    use Owner::*;
    for owner in [Node, Gateway, BgpPeer, ApiServer, Subnet, GroupOnLink, NodeAlias, ApiUrl] {
        for words in ["", "ROUTE_TABLE=198", POOL] {
            let mut cluster = Cluster::new(words);
            cluster.own(owner, "192.0.2.1");
            cluster.apply("x/any", json!({}));
            cluster.apply("x/asks", asking("192.0.2.1"));
            let given = if words == POOL { "192.0.2.2" } else { "" };
            assert_eq!([cluster.shows("x/asks"), cluster.wanted()], ["AddressInUse", given], "{owner:?} {words}");

            cluster.cache.set_owned(Source::ThisNode, Vec::new());
            cluster.settle();
            assert_eq!(cluster.shows("x/asks"), "192.0.2.1", "{owner:?} {words}");
        }
    }
}

#[test]
fn a_service_that_was_given_a_vip_lets_go_when_the_group_becomes_known() {
    for owner in [Owner::Group, Owner::GroupOnLink] {
        let mut cluster = Cluster::new(POOL);
        cluster.apply("x/given", json!({}));
        cluster.own(owner, "192.0.2.1");
        assert_eq!([cluster.shows("x/given"), cluster.wanted()], ["192.0.2.2", "192.0.2.2"]);

        let mut cluster = Cluster::new("");
        cluster.apply("x/asks", asking("192.0.2.1"));
        cluster.own(owner, "192.0.2.1");
        assert_eq!([cluster.shows("x/asks"), cluster.wanted()], ["192.0.2.1", ""]);
    }
}

#[test]
fn in_ipvs_mode_no_status_names_a_vip_even_under_a_leader_without_kube_proxy() {
    let mut cluster = Cluster::new("VIP=192.0.2.100");
    cluster.apply("x/a", asking("192.0.2.100"));
    for ipvs_mode in [true, false] {
        cluster.cache.set_ipvs_mode(ipvs_mode);
        cluster.settle();
        assert_eq!(cluster.shows("x/a"), "IpvsMode");
    }
    cluster.apply("x/a", asking("192.0.2.1"));
    assert_eq!(cluster.shows("x/a"), "192.0.2.1");
}

#[test]
fn a_status_that_another_controller_keeps_overwriting_is_left_to_it() {
    let mut cluster = Cluster::new(POOL);
    cluster.own(Owner::Node, "192.0.2.11");
    let shown = [(); 5].map(|()| {
        cluster.apply("x/a", listing(&["192.0.2.11"]));
        cluster.shows("x/a")
    });
    let left = "192.0.2.11 OtherController";
    assert_eq!(shown, ["192.0.2.1", "192.0.2.2", "192.0.2.3", left, left]);
    assert_eq!(cluster.wanted(), "");
}

#[test]
fn without_pools_another_controllers_address_is_refused() {
    let mut cluster = Cluster::new("ROUTE_TABLE=198");
    cluster.write("x/theirs", json!({ "spec": { "loadBalancerClass": "metallb" } }));
    cluster.apply("x/theirs", listing(&["192.0.2.1"]));
    cluster.apply("y/a", asking("192.0.2.1"));
    assert_eq!([cluster.shows("y/a"), cluster.wanted()], ["AddressInUse", ""]);
}

/// The second Service may be the newer, or an older one that comes to the address later.
#[test]
fn nothing_in_a_second_service_changes_how_the_firsts_address_is_held() {
    let mut typo_and_clash = asking("192.0.2.l");
    merge(&mut typo_and_clash, &on_port(80));
    let edits = [
        (annotated(LINK, "eth9"), "192.0.2.1 LinkIgnored"),
        (annotated("kube-vip.io/ignore-service-security", "true"), "192.0.2.1"),
        (annotated("kube-vip.io/leaseName", "held"), "192.0.2.1"),
        (annotated("kube-vip.io/egress", "true"), "192.0.2.1 Unsupported"),
        (json!({ "spec": { "externalTrafficPolicy": "Local" } }), "192.0.2.1"),
        (on_port(80), "PortInUse"),
        (typo_and_clash, "BadRequest"),
    ];
    for (pool, is_older) in [("", false), ("", true), (POOL, false), (POOL, true)] {
        for (edit, shown) in &edits {
            let mut cluster = Cluster::new(&format!("SERVICES_PORT_FILTER=true KUBE_VIP_SERVICE_ELECTION=all {pool}"));
            let (author, holder) = (Author::Other, Holder::AnotherNode);
            let held = LeaseState { version: 1, renewal: 1, author, holder, duration: Duration::from_secs(15) };
            cluster.cache.set_lease(Instant::now(), &"y/held".into(), Some(held));
            if is_older {
                cluster.apply("y/second", asking("192.0.2.2"));
            }
            cluster.write("x/first", on_port(80));
            for key in ["x/first", "y/second"] {
                cluster.write(key, annotated("vipd/sharing-key", "k"));
            }
            cluster.write("y/second", asking("192.0.2.2"));
            cluster.apply("x/first", asking("192.0.2.1"));
            cluster.endpoints("y/second", "elsewhere");
            cluster.apply("y/second", asking("192.0.2.1"));
            cluster.apply("y/second", edit.clone());

            let (case, want) = (format!("{pool} {is_older} {edit}"), &cluster.wanted[&ip("192.0.2.1")]);
            assert_eq!([cluster.shows("x/first"), cluster.shows("y/second")], ["192.0.2.1", shown], "{case}");
            let how = (&want.eligible, &want.interface, want.ports.is_some());
            assert_eq!(how, (&Eligible::AnyNode, &None, true), "{case}");
            let is_local = edit["spec"]["externalTrafficPolicy"] == "Local";
            assert_eq!(want.preferred, Vec::from_iter(is_local.then(|| "elsewhere".into())), "{case}");
        }
    }
}

#[test]
fn a_sharer_is_told_of_its_link_only_while_the_first_service_names_another() {
    let mut cluster = Cluster::new("");
    for key in ["x/first", "y/second"] {
        cluster.write(key, annotated(LINK, "eth1"));
        cluster.write(key, annotated("vipd/sharing-key", "k"));
        cluster.apply(key, asking("192.0.2.1"));
    }
    assert_eq!(cluster.shows("y/second"), "192.0.2.1");
    cluster.apply("x/first", annotated(LINK, "eth2"));
    assert_eq!(cluster.shows("y/second"), "192.0.2.1 LinkIgnored");
    cluster.delete("x/first");
    assert_eq!(cluster.shows("y/second"), "192.0.2.1");
    assert_eq!(cluster.wanted[&ip("192.0.2.1")].interface.as_deref(), Some("eth1"));
}
