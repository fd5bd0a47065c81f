//! What the pools and `bgp-peers` ask of this node.

use super::*;
use crate::config::{Announcing, BfdTimes, Recipients, Secret};
use crate::services::node::Node;

const RACKS: &str = "
bgp-peers:
  - {name: tor-a, address: 192.0.2.1, as: 65001, local-as: 65000, node-selector: rack=a, password-key: a}
  - {name: tor-b, address: 192.0.2.2, as: any, local-as: 65002, node-selector: rack=b}
";

fn read(document: &str) -> Result<Pools, String> {
    Pools::from_config_map(&[("vipd.yaml".into(), document.into())].into()).map_err(|error| error.to_string())
}

fn cluster_with(document: &str) -> Cluster {
    let mut cluster = Cluster::new("CONFIG_MAP=k/pools");
    cluster.cache.set_pools(read(document).unwrap(), None);
    cluster
}

fn set_rack(cache: &mut Cache, rack: &str) {
    let node = serde_json::from_value(json!({ "metadata": { "name": "n1", "labels": { "rack": rack } } })).unwrap();
    cache.set_own_node(Some(Node::read(&node, &cache.settings)));
}

/// The names of the routers to dial, if the driver is told of any change in them.
fn dialled(cache: &mut Cache) -> Option<Vec<String>> {
    cache.changed_needs().into_iter().find_map(|update| match update {
        Update::BgpPeers(sessions) => Some(sessions.into_iter().map(|it| it.name).collect()),
        _ => None,
    })
}

#[test]
fn a_node_dials_the_routers_of_its_rack_once_it_has_their_passwords() {
    let cache = &mut cluster_with(RACKS).cache;
    assert_eq!(dialled(cache), Some(vec![]));
    set_rack(cache, "b");
    assert_eq!(dialled(cache), Some(vec!["tor-b".into()]));
    assert!(!cache.needs.needs_passwords);

    set_rack(cache, "a");
    assert!(dialled(cache).is_none() && cache.needs.needs_passwords);
    cache.add_passwords(BTreeMap::new());
    assert_eq!(dialled(cache), Some(vec![]));
    assert!(cache.pool_problems()[0].message.contains("under \"a\" in the Secret k/pools"));
    cache.add_passwords([("a".into(), Secret::new("sesame"))].into());
    assert_eq!(dialled(cache), Some(vec!["tor-a".into()]));
    cache.add_passwords(BTreeMap::new());
    assert!(dialled(cache).is_none() && cache.pool_problems().is_empty());
}

#[test]
fn a_listed_routers_address_is_never_given_out() {
    let mut cluster = cluster_with(&format!("{RACKS}pools: {{name: p, addresses: 192.0.2.1-192.0.2.3}}"));
    cluster.apply("a/web", json!({}));
    assert_eq!(cluster.shows("a/web"), "192.0.2.3");
}

#[test]
fn the_link_is_used_while_a_pool_or_an_address_is_on_it() {
    let pool = |addresses, way| format!("pools: {{name: p, addresses: {addresses}, announce: {way}}}");
    let mut cluster = cluster_with("");
    let mut uses_link_with = |document: String| {
        cluster.cache.set_pools(read(&document).unwrap(), None);
        cluster.apply("a/web", json!({}));
        cluster.cache.changed_needs();
        cluster.cache.needs.uses_link.unwrap()
    };
    for (way, uses_link) in [("bgp", false), ("Both", true), ("none", false), ("link", true), ("bgp", false)] {
        assert_eq!(uses_link_with(pool("192.0.2.64", way)), uses_link, "{way}");
    }
    assert!(uses_link_with(pool("192.0.2.65", "bgp")), "an address in no pool is announced as the settings say");
}

#[test]
fn a_pools_bgp_entries_and_a_peers_options_are_read() {
    let document = "
pools:
  - name: p
    addresses: 203.0.113.0/28
    bgp: [{peers: [tor, '2001:DB8::1'], communities: [65000:1, 1:2:3], local-preference: 200}, {med: 5}]
bgp-peers: {name: tor, interface: eth1, as: 65001, bfd: True, hold-time: 30s}";
    let pools = read(document).unwrap();
    let Some(Announcing { on_link: false, routed: true, advertisements: Some(both) }) = &pools.list[0].announcing
    else {
        panic!("{pools:?}")
    };
    assert_eq!(both[0].recipients, Recipients::Named(vec!["tor".into(), "2001:db8::1".into()]));
    assert_eq!(
        (&both[0].attributes.communities[..], both[0].attributes.local_preference),
        (&[65000 << 16 | 1][..], Some(200))
    );
    assert_eq!((&both[1].recipients, both[1].attributes.med), (&Recipients::All, Some(5)));

    let session = pools.bgp_peers[0].session(&settings("CONFIG_MAP=k/p BGP_AS=65000"), None).unwrap();
    assert_eq!((session.local_as, session.hold_time.as_secs()), (65000, 30));
    assert_eq!((&*session.peer.to_string(), session.peer.bfd), ("unnumbered:eth1", Some(BfdTimes::DEFAULT)));
    for (words, cause) in
        [("CONFIG_MAP=k/p", "local-as is missing"), ("CONFIG_MAP=k/p ROUTE_TABLE=198", "--route-table")]
    {
        assert!(settings(words).check_bgp_peers(&pools.bgp_peers).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn a_listed_router_follows_the_flags_unless_it_says_otherwise() {
    let pools = read(
        "bgp-peers:
        - {name: plain, address: 192.0.2.1, as: 1, local-as: 2}
        - {name: own, address: 192.0.2.2, as: 1, local-as: 2, source: 192.0.2.12, bfd: false, multihop: false}",
    );
    let settings = settings("CONFIG_MAP=k/p BGP_SOURCE=192.0.2.11 BGP_NEXT_HOP=192.0.2.13 BFD=true BGP_MULTIHOP=true");
    let [plain, own] =
        [0, 1].map(|index| pools.as_ref().unwrap().bgp_peers[index].session(&settings, None).unwrap().peer);
    assert_eq!((plain.source, plain.bfd, plain.multihop), (Some(ip("192.0.2.11")), Some(BfdTimes::DEFAULT), true));
    assert_eq!((own.source, own.bfd, own.multihop), (Some(ip("192.0.2.12")), None, false));
    assert_eq!(own.next_hop_v4.map(IpAddr::V4), Some(ip("192.0.2.13")));
}

#[test]
fn mistakes_are_named_and_a_password_is_never_repeated() {
    let (pool, peer) = ("pools: {name: p, addresses: 192.0.2.64", "bgp-peers: [{name: tor-a, as: 1");
    for (document, cause) in [
        (format!("{pool}, announce: arp}}"), "link, bgp, both, none"),
        (format!("{pool}, announce: link, bgp: {{med: 1}}}}"), "Write both"),
        (format!("{pool}, bgp: {{community: '1:2'}}}}"), "Did you mean `communities`?"),
        (format!("{pool}, bgp: {{peers: tora}}}}\n{peer}, address: 192.0.2.1}}]"), "Did you mean `tor-a`?"),
        (format!("{peer}}}]"), "address is missing"),
        (format!("{peer}, address: 'fe80::1'}}]"), "interface is missing"),
        (format!("{peer}, address: 192.0.2.1, source: '2001:db8::1'}}]"), "the same kind of address"),
        (format!("{peer}, address: 192.0.2.1}}, {{name: tor-a, as: 1, address: 192.0.2.2}}]"), "two BGP peers"),
        (format!("{peer}, address: 192.0.2.1, password: sesame}}]"), "password-key"),
    ] {
        let error = read(&document).unwrap_err();
        assert!(error.contains(cause) && !error.contains("sesame"), "{document}: {error}");
    }
}
