use rtnetlink::packet_route::link::LinkFlags;

use super::*;
use crate::net::Error;
use crate::net::topology::Route;

const VIP: &str = "192.0.2.100";

/// Each link is its name and its addresses, such as `eth0 192.0.2.11/24 192.0.2.100/32:deprecated,expires`.
fn node(links: &[&str], default_route: Option<&str>) -> Topology {
    let mut topology = Topology::default();
    for text in links {
        let mut words = text.split(' ');
        let name = words.next().unwrap();
        let link = topology.add_test_link(name, words.map(address));
        if default_route == Some(name) {
            let (to, gateway) = ("0.0.0.0/0".parse().unwrap(), "198.51.100.1".parse().ok());
            topology.default_routes.push(Route { to, metric: 0, link, gateway, is_direct: false });
        }
    }
    topology
}

fn address(text: &str) -> Address {
    let (net, traits) = text.rsplit_once(':').filter(|(net, _)| net.contains('/')).unwrap_or((text, ""));
    let mut flags = AddressFlags::empty();
    flags.set(AddressFlags::Permanent, !traits.contains("expires"));
    flags.set(AddressFlags::Deprecated, traits.contains("deprecated"));
    flags.set(AddressFlags::Secondary, traits.contains("secondary"));
    Address { net: net.parse().unwrap(), flags, global: true, marked: traits.contains("marked") }
}

fn vip() -> Vip {
    VIP.parse::<IpAddr>().unwrap().into()
}

fn settings() -> Settings {
    Settings { vips: vec![vip()], interface: None, peers: Vec::new(), ignore_macs: Vec::new() }
}

fn place(topology: &Topology, previous: Option<&Placement>) -> Placement {
    Placement::new(&vip(), &settings(), topology, previous)
}

fn link_of(placement: &Placement) -> &str {
    &placement.choice.as_ref().unwrap().name
}

#[test]
fn the_narrowest_subnet_comes_before_the_default_route() {
    let links = ["wan 198.51.100.7/24", "wide 192.0.0.9/16", "lan 192.0.2.11/24"];
    assert_eq!(link_of(&place(&node(&links, Some("wan")), None)), "lan");
    assert_eq!(link_of(&place(&node(&links[..1], Some("wan")), None)), "wan");
}

#[test]
fn a_link_that_loses_its_subnet_is_waited_for_and_one_that_gains_it_is_taken() {
    let (without, with) = (["wan 198.51.100.7/24", "lan"], ["wan 198.51.100.7/24", "lan 192.0.2.11/24"]);
    let at_boot = place(&node(&without, Some("wan")), None);
    let configured = place(&node(&with, Some("wan")), Some(&at_boot));
    let renewing = place(&node(&without, Some("wan")), Some(&configured));
    assert_eq!([&at_boot, &configured, &renewing].map(link_of), ["wan", "lan", "lan"]);
    assert_eq!(renewing.site.unwrap().own, None);
}

#[test]
fn the_node_goes_by_its_address_in_the_subnet_and_never_by_another_vip() {
    let own = |link| place(&node(&[link], Some("eth0")), None).site.unwrap().own.map(|own| own.to_string());
    assert_eq!(own("eth0 198.51.100.7/24 192.0.2.50/32 192.0.2.11/24").as_deref(), Some("192.0.2.11"));
    assert_eq!(own("eth0 192.0.2.50/32:marked 192.0.2.51/32:deprecated"), None);
}

#[test]
fn a_listed_or_previous_address_is_found_among_hundreds_that_are_alike() {
    let addresses = Vec::from_iter((1..=250).map(|host| format!("192.0.2.{host}/24:secondary")));
    let topology = node(&[&format!("eth0 {}", addresses.join(" "))], None);
    let host = |host| IpAddr::from([192, 0, 2, host]);
    let own = |placement: &Placement| placement.site.as_ref().unwrap().own;

    let listed = Settings { peers: vec![host(240)], ..settings() };
    let placement = Placement::new(&vip(), &listed, &topology, None);
    assert_eq!(own(&placement), Some(host(240)));
    assert_eq!(own(&place(&topology, Some(&placement))), Some(host(240)));

    let full_group = Settings { vips: (1..=32).map(host).map(Vip::from).collect(), ..settings() };
    assert_eq!(own(&Placement::new(&host(1).into(), &full_group, &topology, None)), Some(host(33)));
}

#[test]
fn leftovers_are_told_from_the_nodes_own_address() {
    let leftovers = [
        "eth0 192.0.2.11/24 192.0.2.100/32",
        "eth0 192.0.2.11/24 192.0.2.100/24:secondary",
        "eth0 192.0.2.100/24:deprecated 192.0.2.11/24:secondary",
        "eth0 192.0.2.100/32:marked",
        "eth0 192.0.2.100/32:deprecated,expires",
    ];
    for link in leftovers {
        let topology = node(&[link], Some("eth0"));
        assert!(verify(&settings(), &topology).is_ok() && place(&topology, None).is_present(), "{link}");
    }
    let own = [
        "eth0 192.0.2.100/24",
        "eth0 192.0.2.100/32",
        "eth0 192.0.2.100/24:deprecated",
        "eth0 192.0.2.100/24 192.0.2.11/24:secondary",
        "eth0 192.0.2.100/32:expires 198.51.100.7/24",
        "eth0 192.0.2.100/32 192.0.2.50/32:marked",
    ];
    for link in own {
        let topology = node(&[link], Some("eth0"));
        assert!(matches!(verify(&settings(), &topology), Err(Error::OwnAddress { .. })), "{link}");
        assert_eq!(place(&topology, None).link(), None, "{link}");
    }
}

#[test]
fn having_no_link_to_choose_is_an_error_only_once_every_link_is_configured() {
    assert!(verify(&settings(), &node(&["eth0 198.51.100.7/24", "eth1"], None)).is_ok());
    let error = verify(&settings(), &node(&["eth0 198.51.100.7/24"], None)).unwrap_err().to_string();
    assert!(error.contains("eth0 has 198.51.100.7/24") && error.ends_with("--interface eth0"), "{error}");
}

#[test]
fn a_named_link_that_is_absent_is_an_error_that_lists_the_others() {
    let settings = Settings { interface: Some("eth0".into()), ..settings() };
    let error = verify(&settings, &node(&["ens3", "ens4"], None)).unwrap_err().to_string();
    assert!(error.contains("no link named eth0") && error.contains("ens3, ens4"), "{error}");
}

#[test]
fn a_copy_on_another_link_is_removable_only_if_it_is_a_leftover() {
    let sort = |other: &str, has_arp: bool| {
        let mut topology = node(&["eth0 192.0.2.11/24", other], Some("eth0"));
        topology.links.get_mut(&2).unwrap().flags.set(LinkFlags::Noarp, !has_arp);
        let placement = place(&topology, None);
        assert!(!placement.is_on_its_link());
        (placement.is_present(), !placement.foreign.is_empty())
    };
    let (removed, reported, the_nodes_own) = ((true, false), (false, true), (false, false));
    assert_eq!(sort("eth1 198.51.100.7/24 192.0.2.100/32", true), removed);
    assert_eq!(sort("eth1 192.0.2.100/32:marked", true), removed);
    assert_eq!(sort("lo 192.0.2.100/32:marked", false), removed);
    assert_eq!(sort("lo 198.51.100.7/24 192.0.2.100/32", false), reported);
    assert_eq!(sort("kube-ipvs0 10.96.0.1/32 192.0.2.100/32", false), reported);
    assert_eq!(sort("kube-ipvs0 10.96.0.1/32 192.0.2.100/32", true), reported);
    assert_eq!(sort("eth1 192.0.2.100/32", true), the_nodes_own);
    assert_eq!(sort("eth1 198.51.100.7/24 192.0.2.100/24", true), the_nodes_own);
}

#[test]
fn a_prefix_brings_its_subnet_only_to_a_link_that_lacks_it() {
    for (own, subnet, expected) in [
        ("198.51.100.7/24", "192.0.2.96/28", "192.0.2.100/28"),
        ("192.0.2.11/24", "192.0.2.0/24", "192.0.2.100/32"),
        ("192.0.2.11/24", "192.0.2.96/28", "192.0.2.100/32"),
        ("192.0.2.11/24", "192.0.0.0/16", "192.0.2.100/32"),
        ("192.0.2.11/32", "192.0.2.0/24", "192.0.2.100/32"),
        ("192.0.2.101/28:marked", "192.0.2.96/28", "192.0.2.100/28"),
    ] {
        let vip = Vip { subnet: subnet.parse().ok(), ..vip() };
        let placement = Placement::new(&vip, &settings(), &node(&[&format!("eth0 {own}")], Some("eth0")), None);
        assert_eq!(placement.spots().next().unwrap().net(vip.address).to_string(), expected, "{subnet} beside {own}");
    }
}

#[test]
fn a_link_local_vip_is_no_business_of_other_links() {
    let topology = node(&["eth0 fe80::11/64", "eth1 fe80::1/64", "eth2 fe80::12/64 fe80::1/128:marked"], None);
    let on = |link: &str| {
        let vip = Vip { address: "fe80::1".parse().unwrap(), subnet: None, link: Some(link.into()) };
        let settings = Settings { vips: vec![vip.clone()], ..settings() };
        let placement = Placement::new(&vip, &settings, &topology, None);
        (verify(&settings, &topology).is_ok(), placement.is_present(), placement.foreign.len())
    };
    assert_eq!(["eth0", "eth1", "eth2"].map(on), [(true, false, 0), (false, false, 0), (true, true, 0)]);
}

#[test]
fn a_named_link_is_followed_through_a_rename_and_into_a_bridge_and_out_again() {
    let mut topology = node(&["eth0 198.51.100.7/24", "br0"], None);
    let (settings, mut previous) = (Settings { interface: Some("eth0".into()), ..settings() }, None);
    for (name, master, expected) in
        [("eth0", None, "eth0"), ("lan", None, "lan"), ("lan", Some(2), "br0"), ("lan", None, "lan")]
    {
        let link = topology.links.get_mut(&1).unwrap();
        (link.name, link.master) = (name.into(), master);
        let placement = Placement::new(&vip(), &settings, &topology, previous.as_ref());
        assert_eq!((link_of(&placement), placement.link()), (expected, master.or(Some(1))));
        previous = Some(placement);
    }
}
