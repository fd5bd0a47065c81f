//! From MetalLB's objects to a ConfigMap and remarks.

use std::path::Path;

use serde_json::{Value, json};

use super::*;
use crate::config::{parse, yaml};

/// One line of a file.
fn object(kind: &str, name: &str, spec: &str) -> String {
    let metadata = format!("{{name: {name}, labels: {{name: {name}}}}}");
    format!("--- {{apiVersion: metallb.io/v1beta1, kind: {kind}, metadata: {metadata}, spec: {{{spec}}}}}\n")
}

fn pool(name: &str, number: u8) -> String {
    object("IPAddressPool", name, &format!("addresses: [192.0.2.{number}/32]"))
}

fn peer(name: &str, number: u8, more: &str) -> String {
    object("BGPPeer", name, &format!("myASN: 65000, peerASN: 65001, peerAddress: 198.51.100.{number}, {more}"))
}

fn translated(objects: &[String]) -> Result<Translation, String> {
    let path = Path::new("m.yaml");
    let documents = yaml::parse(path, &objects.concat()).unwrap();
    translate(&Object::all_in(path, &documents), &parse::object_name("")("lb/pools").unwrap())
        .map_err(|it| it.to_string())
}

fn document(objects: &[String]) -> Value {
    let config_map: Value = serde_saphyr::from_str(&translated(objects).unwrap().yaml).unwrap();
    assert_eq!(config_map["metadata"], json!({ "namespace": "lb", "name": "pools" }));
    serde_saphyr::from_str(config_map["data"][KEY].as_str().unwrap()).unwrap()
}

fn losses(objects: &[String]) -> Vec<String> {
    let losses = translated(objects).unwrap().remarks.losses;
    losses.iter().map(|it| format!("{}: {}", it.place.line, it.text.split(" is not carried").next().unwrap())).collect()
}

#[test]
fn a_pool_keeps_its_addresses_its_services_and_its_nodes() {
    let allocation = "{priority: 5, namespaces: ['null'], serviceSelectors: [{matchLabels: {tier: web}, \
                      matchExpressions: [{key: zone, operator: NotIn, values: [a, b]}, {key: x, operator: DoesNotExist}]}]}";
    let spec = format!(
        "addresses: [192.0.2.9/24, '2001:db8::1 - 2001:db8::9'], autoAssign: False, serviceAllocation: {allocation}"
    );
    let advertisement = "interfaces: [eth1], nodeSelectors: [{matchLabels: {rack: a}}, {matchLabels: {rack: b}}]";
    let objects = [object("IPAddressPool", "dmz", &spec), object("L2Advertisement", "all", advertisement)];
    let expected = json!({
        "name": "dmz", "addresses": ["192.0.2.0/24", "2001:db8::1-2001:db8::9"], "auto-assign": false,
        "avoid-buggy-ips": false, "namespaces": ["null"], "service-selector": ["!x,tier=web,zone notin (a,b)"],
        "priority": 5, "node-selector": ["rack=a", "rack=b"], "interfaces": ["eth1"], "announce": "link",
    });
    assert_eq!((document(&objects), losses(&objects)), (json!({ "pools": [expected] }), vec![]));
}

#[test]
fn a_pool_is_announced_only_by_the_advertisements_that_choose_it() {
    let objects = [
        [pool("a", 1), pool("b", 2), pool("c", 3), pool("d", 4), peer("tor", 1, "")].concat(),
        object("L2Advertisement", "l", "ipAddressPools: [a, b]"),
        object("BGPAdvertisement", "r", "ipAddressPools: [b], ipAddressPoolSelectors: [{matchLabels: {name: c}}]"),
    ];
    let pools = document(&objects)["pools"].take();
    assert_eq!([0, 1, 2, 3].map(|at| pools[at]["announce"].clone()), ["link", "both", "bgp", "none"]);
}

#[test]
fn each_router_gets_the_communities_of_every_advertisement_that_reaches_it() {
    let objects = [
        [pool("a", 1), peer("one", 1, ""), peer("two", 2, ""), peer("three", 3, "")].concat(),
        object("Community", "names", "communities: [{name: quiet, value: '65535:65282'}]"),
        object("BGPAdvertisement", "all", "communities: ['large:1:2:3'], aggregationLength: 32"),
        object("BGPAdvertisement", "some", "communities: [quiet], localPref: 200, peers: [one, two]"),
        object("BGPAdvertisement", "wide", "communities: ['1:1'], aggregationLength: 24, aggregationLengthV6: 64"),
    ];
    let some = json!({ "peers": ["one", "two"], "communities": ["1:2:3", "65535:65282"], "local-preference": 200 });
    assert_eq!(document(&objects)["pools"][0]["bgp"], json!([some, { "communities": ["1:2:3"] }]));
    assert_eq!(losses(&objects), ["8: aggregationLength of BGPAdvertisement wide"]);
}

#[test]
fn a_peer_keeps_its_session_and_its_password_is_never_printed() {
    let more = "password: s3cret, holdTime: 1m30s, keepaliveTime: 0s, peerPort: 179, ebgpMultiHop: true, vrf: red, \
                bfdProfile: quick, enableGracefulRestart: true, disableMP: false";
    let objects = [
        pool("a", 1),
        peer("tor", 1, more),
        object("BFDProfile", "quick", "receiveInterval: 150, echoMode: false"),
        object(
            "BGPPeer",
            "leaf",
            "myASN: 65000, dynamicASN: external, interface: eth1, keepaliveTime: 4s, passwordSecret: {}",
        ),
    ];
    let tor = json!({
        "name": "tor", "address": "198.51.100.1", "interface": "red", "as": 65001, "local-as": 65000, "multihop": true,
        "password-key": "tor", "hold-time": "90s", "graceful-restart": "120s", "bfd": "300ms/150ms/3",
    });
    let leaf = json!({ "name": "leaf", "interface": "eth1", "as": "any", "local-as": 65000, "hold-time": "12s" });
    assert_eq!((document(&objects)["bgp-peers"].take(), losses(&objects)), (json!([tor, leaf]), vec![]));
    let printed = format!("{:?}", translated(&objects));
    assert!(!printed.contains("s3cret") && printed.contains("Secret lb/pools, under the key tor"), "{printed}");
}

#[test]
fn racks_lose_nothing_if_their_peers_choose_the_same_nodes() {
    let racks = |peers_choose: bool| {
        let rack = |name: &str, number| {
            let nodes = format!("nodeSelectors: [{{matchLabels: {{rack: {name}}}}}]");
            peer(name, number, if peers_choose { &nodes } else { "" })
                + &object("BGPAdvertisement", name, &format!("peers: [{name}], {nodes}"))
        };
        losses(&[pool("p", 1), rack("a", 1), rack("b", 2)])
    };
    assert_eq!(racks(true), [""; 0]);
    assert_eq!(racks(false), ["3: nodeSelectors of BGPAdvertisement a", "5: nodeSelectors of BGPAdvertisement b"]);
}

#[test]
fn each_setting_that_is_lost_is_named_and_other_programs_objects_are_passed_over() {
    let objects = [
        object("IPAddressPool", "a", "addresses: [192.0.2.0/28], colour: blue"),
        object("L2Advertisement", "l", "interfaces: [eth0, eth1], serviceSelectors: [{matchLabels: {a: b}}]"),
        peer("tor", 1, "connectTime: 5s, bfdProfile: absent"),
        object("AddressPool", "old", ""),
        object("IpAddressPool", "typo", ""),
        object("ServiceL2Status", "web", ""),
        object("BGPPeer", "calico", "").replace("metallb.io", "projectcalico.org"),
    ];
    let expected = [
        "1: colour of IPAddressPool a",
        "2: interfaces of L2Advertisement l",
        "2: serviceSelectors of L2Advertisement l",
        "3: bfdProfile of BGPPeer tor",
        "3: connectTime of BGPPeer tor",
        "4: AddressPool old",
        "5: IpAddressPool typo",
    ];
    assert_eq!(losses(&objects), expected);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let selector = "nodeSelectors: [{matchLabels: {a: 'b,c=d'}}]";
    for (second, words) in [
        (object("IPAddressPool", "b", "addresses: ['${RANGE}']"), "m.yaml:2: addresses of IPAddressPool b cannot be"),
        (pool("a", 2), "m.yaml:2: IPAddressPool a is there twice"),
        (pool("b", 1), "vipd would refuse the translation"),
        (object("L2Advertisement", "l", selector), "m.yaml:2: L2Advertisement l has a wrong selector"),
        (object("BGPAdvertisement", "r", "communities: [quiet]"), "No Community object"),
        (object("BGPPeer", "tor", "myASN: 65000"), "m.yaml:2: BGPPeer tor has no peerASN"),
    ] {
        let error = translated(&[pool("a", 1), second]).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}
