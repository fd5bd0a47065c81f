//! Services whose address comes from DHCP. The tests play the clients' part.

use super::*;
use crate::base::Family;
use crate::dhcp::{Lease, Start, State};
use crate::services::node::Node;

const START: u64 = 1_000_000;
const SECONDS: u32 = 100;
const MAC: &str = "00:00:6c:01:02:03";

fn v4(key: &str) -> ClientKey {
    (key.into(), Family::V4)
}

/// Each pair is one of kube-vip's annotations.
fn with_dhcp(more: &[(&str, &str)]) -> Value {
    let mut patch = annotated("kube-vip.io/loadbalancerIPs", "0.0.0.0");
    more.iter().for_each(|(name, text)| merge(&mut patch, &annotated(&format!("kube-vip.io/{name}"), text)));
    patch
}

impl Cluster {
    fn leading(words: &str) -> Self {
        let mut cluster = Self::new(words);
        cluster.cache.set_dhcp_leading(true);
        cluster.cache.set_unix_time(START);
        cluster
    }

    /// Another node, which has just listed the Services.
    fn join(&self, second: u64, is_leading: bool) -> Self {
        let cache = Cache::new(&self.cache.settings, "n2", Vec::new());
        let mut node = Self { cache, objects: self.objects.clone(), version: self.version, ..Self::new("") };
        node.cache.set_dhcp_leading(is_leading);
        node.cache.set_unix_time(START + second);
        self.objects.keys().for_each(|key| node.write(key, json!({})));
        node
    }

    fn orders_at(&mut self, second: u64) -> BTreeMap<ClientKey, Order> {
        self.cache.dhcp_orders(START + second);
        self.settle();
        self.cache.dhcp_orders(START + second)
    }

    /// With no address, the client has no lease. Nothing is written yet.
    fn hear(&mut self, second: u64, key: &str, address: &str) {
        let id = (key.into(), if address.contains(':') { Family::V6 } else { Family::V4 });
        let requester = self.cache.dhcp_orders(START + second)[&id].requester.clone();
        let expires = START + second + u64::from(SECONDS);
        let lease = address.parse().ok().map(|address| Lease { address, server: vec![1], seconds: SECONDS, expires });
        let problem = lease.is_none().then(|| "no DHCP server answers".into());
        self.cache.set_client_state(&id, &requester, State { lease, problem });
        self.cache.dhcp_orders(START + second);
    }

    fn lease(&mut self, second: u64, key: &str, address: &str) -> String {
        self.hear(second, key, address);
        self.settle();
        self.shows(key)
    }

    /// What a node announces at this time, if it cannot write.
    fn announces_at(&mut self, second: u64) -> String {
        self.cache.dhcp_orders(START + second);
        self.cache.updates();
        Vec::from_iter(BTreeSet::from_iter(self.cache.wanted.keys()).iter().map(ToString::to_string)).join(" ")
    }

    fn kube_vips(&self, key: &str, name: &str) -> &str {
        self.objects[key]["metadata"]["annotations"][format!("kube-vip.io/{name}")].as_str().unwrap_or_default()
    }
}

#[test]
fn a_service_has_its_address_for_as_long_as_it_has_the_lease() {
    for more in ["", "POOL=dhcp,192.0.2.1-192.0.2.9", "ROUTE_TABLE=198"] {
        let mut cluster = Cluster::leading(more);
        assert_eq!(cluster.create("x/a", with_dhcp(&[])), "");
        assert_eq!(cluster.lease(0, "x/a", ""), "NoLease");
        for round in 0..5 {
            let (second, address) = (round * 1000, format!("192.0.2.15{round}"));
            assert_eq!(cluster.lease(second + 1, "x/a", &address), address, "{more}");
            let writes = cluster.version;
            cluster.orders_at(second + 49);
            cluster.lease(second + 50, "x/a", &address);
            cluster.orders_at(second + 149);
            assert_eq!((cluster.version - writes, cluster.wanted()), (1, address.clone()), "one write for a renewal");
            assert_eq!(cluster.kube_vips("x/a", "requestedIP"), address);

            assert_eq!(cluster.orders_at(second + 150)[&v4("x/a")].start, Start::Wanting(ip(&address)));
            assert_eq!([cluster.shows("x/a"), cluster.wanted()], ["", ""], "{more}");
        }
        cluster.lease(9000, "x/a", "192.0.2.160");
        assert_eq!([cluster.lease(9010, "x/a", "192.0.2.161"), cluster.wanted()], ["192.0.2.161"; 2]);
        assert_eq!([cluster.lease(9020, "x/a", ""), cluster.wanted()], ["NoLease", ""]);
    }
}

#[test]
fn a_new_leader_resumes_the_lease_and_writes_nothing() {
    let mut old = Cluster::leading("");
    old.write("x/a", annotated("vipd/dhcp-host-name", "web"));
    old.apply("x/a", asking("0.0.0.0"));
    old.lease(0, "x/a", "192.0.2.150");
    assert_eq!(old.kube_vips("x/a", "hwaddr"), "");
    let mut new = old.join(10, true);
    let version = new.version;
    let (before, after) = (&old.orders_at(10)[&v4("x/a")], &new.orders_at(10)[&v4("x/a")]);
    assert!(matches!(&after.start, Start::Keeping(lease) if lease.expires == START + 100));
    assert_eq!(after.requester.host_name.as_deref(), Some("web"));
    assert_eq!((&after.requester, new.version, &*new.wanted()), (&before.requester, version, "192.0.2.150"));
}

#[test]
fn with_no_api_every_node_keeps_the_address_while_the_server_renews_it_and_no_longer() {
    let mut leader = Cluster::leading("");
    leader.apply("x/a", with_dhcp(&[]));
    leader.lease(0, "x/a", "192.0.2.150");
    assert_eq!(leader.join(100, false).cache.updates(), [Update::Fitness(Fitness::Fit)], "it starts after the expiry");

    let mut node = leader.join(0, false);
    assert!(node.cache.dhcp_orders(START + 74).is_empty());
    node.hear(75, "x/a", "192.0.2.150");
    assert!(node.cache.check_lease(&v4("x/a"), ip("192.0.2.151")).is_err());
    assert_eq!(node.announces_at(174), "192.0.2.150");
    node.cache.dhcp_orders(START + 175);
    assert_eq!(node.cache.updates(), [Update::Expired(ip("192.0.2.150"))]);

    leader.hear(50, "x/a", "192.0.2.151");
    assert_eq!(leader.announces_at(50), "", "a new address waits for the status");
}

#[test]
fn two_leaders_do_not_take_turns_to_write() {
    let mut one = Cluster::leading("");
    one.apply("x/a", with_dhcp(&[]));
    one.lease(0, "x/a", "192.0.2.150");
    let mut other = one.join(5, true);
    other.lease(5, "x/a", "192.0.2.150");
    one.write("x/a", json!({ "status": other.objects["x/a"]["status"] }));
    assert_eq!(one.cache.jobs(1), []);
}

#[test]
fn a_lease_is_released_once_the_service_no_longer_shows_it() {
    let edits = [
        (annotated("kube-vip.io/loadbalancerIPs", ""), true, ""),
        (annotated("kube-vip.io/loadbalancerIPs", "192.0.2.7"), true, "192.0.2.7"),
        (annotated("kube-vip.io/loadbalancerHostname", "web"), true, ""),
        (json!({ "spec": { "type": "ClusterIP" } }), true, ""),
        (annotated("kube-vip.io/ignore", "true"), false, ""),
        (annotated("kube-vip.io/loadbalancerIPs", "0.0.0.O"), false, "192.0.2.150"),
        (annotated("kube-vip.io/loadbalancerHostname", "n1"), false, "192.0.2.150"),
        (annotated("kube-vip.io/hwaddr", "nonsense"), false, "192.0.2.150"),
        (annotated("kube-vip.io/hwaddr", ""), false, "192.0.2.150"),
        (annotated("kube-vip.io/serviceInterface", "eth1"), false, "192.0.2.150"),
    ];
    for (edit, is_released, wanted) in edits {
        let mut cluster = Cluster::leading("");
        cluster.apply("x/a", with_dhcp(&[("hwaddr", MAC)]));
        cluster.lease(0, "x/a", "192.0.2.150");
        let requester = cluster.orders_at(0)[&v4("x/a")].requester.clone();
        cluster.write("x/a", edit.clone());
        assert!(!cluster.cache.is_abandoned(&v4("x/a"), &requester), "{edit}");
        let is_running = cluster.orders_at(1).get(&v4("x/a")).is_some_and(|order| order.requester == requester);
        assert_eq!(cluster.cache.is_abandoned(&v4("x/a"), &requester), is_released, "{edit}");
        assert_eq!((is_running, &*cluster.wanted()), (wanted == "192.0.2.150", wanted), "{edit}");
        cluster.delete("x/a");
        assert!(cluster.orders_at(2).is_empty() && cluster.cache.is_abandoned(&v4("x/a"), &requester));
    }
}

#[test]
fn no_service_takes_the_identity_of_another_or_of_a_node_or_group() {
    let mut cluster = Cluster::leading("DHCP=api");
    cluster.apply("evil/older", json!({}));
    cluster.apply("x/a", with_dhcp(&[("loadbalancerHostname", "web")]));
    cluster.lease(0, "x/a", "192.0.2.150");
    let mac = cluster.kube_vips("x/a", "hwaddr").to_uppercase();
    for (mac, name) in [(&*mac, ""), ("", "WEB"), ("", "worker"), ("", "api")] {
        cluster.apply("evil/older", with_dhcp(&[("hwaddr", mac), ("loadbalancerHostname", name)]));
        for node in [&mut cluster.join(1, true), &mut cluster] {
            node.cache.set_node("worker.example.com", Some(Node::default()));
            assert_eq!(Vec::from_iter(node.orders_at(1).into_keys()), [v4("x/a")], "{mac} {name}");
            assert_eq!([node.shows("evil/older"), node.shows("x/a")], ["IdentityInUse", "192.0.2.150"]);
        }
    }
}

#[test]
fn no_client_asks_for_or_accepts_an_address_that_belongs_to_something_else() {
    let mut cluster = Cluster::leading("POOL=dhcp,192.0.2.1-192.0.2.9 VIP=192.0.2.100");
    cluster.own(Owner::Node, "192.0.2.11");
    cluster.apply("x/a", with_dhcp(&[]));
    cluster.lease(0, "x/a", "192.0.2.150");
    for address in ["192.0.2.5", "192.0.2.11", "192.0.2.100", "192.0.2.150", "192.0.2.151"] {
        cluster.apply("evil/b", with_dhcp(&[("requestedIP", address)]));
        let is_free = address == "192.0.2.151";
        let start = if is_free { Start::Wanting(ip(address)) } else { Start::Fresh };
        assert_eq!(cluster.orders_at(1)[&v4("evil/b")].start, start);
        assert_eq!(cluster.cache.check_lease(&v4("evil/b"), ip(address)).is_ok(), is_free, "{address}");
    }
    cluster.own(Owner::Node, "192.0.2.150");
    assert!(cluster.orders_at(2)[&v4("x/a")].is_disputed);
    assert_eq!([cluster.shows("x/a"), cluster.wanted()], ["AddressInUse", ""]);
}

#[test]
fn the_number_of_leases_is_limited_for_each_namespace_and_for_all() {
    let mut cluster = Cluster::leading("");
    let keys = (0..5).flat_map(|namespace| (0..65).map(move |name| format!("n{namespace}/s{name}")));
    keys.for_each(|key| cluster.write(&key, with_dhcp(&[])));
    assert_eq!(cluster.orders_at(0).len(), 256);
    assert_eq!(["n0/s63", "n0/s64", "n4/s0"].map(|key| cluster.shows(key)), ["", "TooManyLeases", "TooManyLeases"]);
    cluster.delete("n0/s0");
    assert!(cluster.orders_at(1).contains_key(&v4("n0/s64")));

    cluster.lease(1, "n0/s1", "192.0.2.150");
    cluster.apply("n0/s1", annotated("kube-vip.io/ignore", "true"));
    cluster.orders_at(2);
    cluster.delete("n0/s1");
    cluster.apply("n0/s1", with_dhcp(&[]));
    cluster.orders_at(3);
    assert_eq!(cluster.shows("n0/s1"), "TooManyLeases", "a lease that was not released counts");
}

#[test]
fn a_service_from_kube_vip_keeps_its_address_and_identity_but_not_for_ever_without_a_server() {
    let mut cluster = Cluster::leading("KUBE_VIP_SERVICES_LEASE=k/lock");
    let set_holder = |cluster: &mut Cluster, author| {
        let lease = LeaseState { version: 1, renewal: 1, author, holder: Holder::AnotherNode, duration: Duration::MAX };
        cluster.cache.set_lease(Instant::now(), &"k/lock".into(), Some(lease));
    };
    cluster.write("x/a", json!({ "status": { "loadBalancer": { "ingress": [{ "ip": "192.0.2.150" }] } } }));
    cluster.apply("x/a", with_dhcp(&[("hwaddr", MAC), ("requestedIP", "192.0.2.150")]));
    assert!(cluster.orders_at(1000).is_empty(), "kube-vip still serves it");

    set_holder(&mut cluster, Author::Realm);
    let order = cluster.orders_at(1299)[&v4("x/a")].clone();
    assert_eq!((&*order.requester.mac.to_string(), order.start), (MAC, Start::Wanting(ip("192.0.2.150"))));
    assert_eq!(cluster.wanted(), "192.0.2.150");
    cluster.orders_at(1300);
    assert_eq!([cluster.shows("x/a"), cluster.wanted()], ["", ""]);

    cluster.lease(1400, "x/a", "192.0.2.150");
    set_holder(&mut cluster, Author::Other);
    assert!(cluster.orders_at(1401).is_empty() && !cluster.cache.is_abandoned(&v4("x/a"), &order.requester));
    assert_eq!((&*cluster.shows("x/a"), cluster.cache.services["x/a"].recorded_leases()), ("192.0.2.150", &[][..]));
}

#[test]
fn a_dhcp_pool_makes_its_services_ask_and_other_pools_forbid_it() {
    let mut cluster = Cluster::with_config_map(&[(
        "vipd.yaml",
        "pools:
        - {name: lan, addresses: [DHCP, '2001:db8::/64'], namespaces: x, interfaces: eth1}
        - {name: fixed, addresses: 192.0.2.1}",
    )]);
    cluster.cache.set_dhcp_leading(true);
    cluster.apply("x/a", json!({ "spec": { "ipFamilies": ["IPv4", "IPv6"] } }));
    assert_eq!(cluster.lease(0, "x/a", "192.0.2.150"), "192.0.2.150 2001:db8::1");
    assert_eq!(cluster.orders_at(0)[&v4("x/a")].link.as_deref(), Some("eth1"));
    cluster.apply("x/a", annotated("kube-vip.io/loadbalancerIPs", ""));
    assert_eq!(cluster.kube_vips("x/a", "loadbalancerIPs"), "0.0.0.0");
    assert_eq!([cluster.shows("x/a"), cluster.pool_problems()], ["192.0.2.150 2001:db8::1", ""]);

    assert_eq!(
        [cluster.create("y/b", json!({})), cluster.create("y/b", with_dhcp(&[]))],
        ["192.0.2.1", "192.0.2.1 BadRequest"]
    );
    assert_eq!(cluster.orders_at(50).len(), 1);

    let mut cluster = Cluster::with_config_map(&[("cidr-global", "0.0.0.0/32")]);
    cluster.apply("x/a", json!({}));
    assert_eq!(cluster.kube_vips("x/a", "loadbalancerIPs"), "0.0.0.0");
}

#[test]
fn ddns_leases_in_each_family_under_the_first_label_of_the_name() {
    let mut cluster = Cluster::leading("");
    cluster.write("x/a", json!({ "spec": { "ipFamilies": ["IPv4", "IPv6"] } }));
    cluster.apply("x/a", with_dhcp(&[("loadbalancerIPs", "web.example.com"), ("ddns", "True")]));
    let names = Vec::from_iter(cluster.orders_at(0).into_values().filter_map(|order| order.requester.host_name));
    assert_eq!(names, ["web", "web"]);
    assert!(cluster.cache.questions(true).is_empty());
    cluster.lease(0, "x/a", "2001:db8::150");
    assert_eq!(cluster.lease(0, "x/a", "192.0.2.150"), "192.0.2.150 2001:db8::150");
    assert_eq!(cluster.kube_vips("x/a", "requestedIP"), "192.0.2.150,2001:db8::150");
}

#[test]
fn where_there_are_pools_a_service_cannot_choose_its_own_server() {
    let mut cluster = Cluster::leading(r#"POOLS=[{"name":"lan","addresses":"dhcp","interfaces":"eth1"}]"#);
    assert_eq!(cluster.create("x/a", with_dhcp(&[("serviceInterface", "cni0")])), "BadRequest");
    assert!(cluster.orders_at(0).is_empty());
    cluster.apply("x/a", annotated("kube-vip.io/serviceInterface", "eth1"));
    assert_eq!(cluster.lease(0, "x/a", "192.0.2.150"), "192.0.2.150");
    cluster.apply("x/a", annotated("kube-vip.io/serviceInterface", "cni0"));
    assert_eq!(cluster.orders_at(0)[&v4("x/a")].link, None);
}

#[test]
fn a_bad_value_is_named_and_starts_no_client() {
    for (more, named) in [
        (&[("hwaddr", "ff:ff:ff:ff:ff:ff")][..], "hwaddr"),
        (&[("requestedIP", "192.0.2")], "requestedIP"),
        (&[("loadbalancerHostname", "a b")], "loadbalancerHostname"),
        (&[("loadbalancerIPs", "DHCP")], "write 0.0.0.0"),
        (&[("loadbalancerIPs", "0.0.0.0,web.example.com")], "both DHCP and a name"),
        (&[("loadbalancerIPs", "web"), ("ddns", "perhaps")], "ddns"),
        (&[("loadbalancerIPs", "a,b"), ("ddns", "true")], "one name"),
    ] {
        let mut cluster = Cluster::leading("");
        assert_eq!(cluster.create("x/a", with_dhcp(more)), "BadRequest");
        let message = &cluster.cache.services["x/a"].status_problem.as_ref().unwrap().message;
        assert!(message.contains(named), "{message}");
        assert!(cluster.orders_at(0).is_empty());
    }
}
