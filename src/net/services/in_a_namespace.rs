use super::*;
use crate::net::PortFilter;
use crate::net::monitor::Monitor;
use crate::net::sandbox::{self, ip, nft, wait_until};

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A node with a subnet on each of two links, and its default route on the first.
fn node(before: &[&str]) -> (ServiceLinks, Vec<Event>) {
    node_with(before, |_| {})
}

fn node_with(before: &[&str], adjust: impl FnOnce(&mut ServiceSettings)) -> (ServiceLinks, Vec<Event>) {
    sandbox::enter();
    for (link, own) in [("eth0", "192.0.2.11/24"), ("eth1", "198.51.100.11/24")] {
        ip(&format!("link add name {link} up type veth peer name {link}-end"));
        ip(&format!("link set dev {link}-end up"));
        ip(&format!("address add {own} dev {link}"));
    }
    ip("address add 2001:db8::11/64 dev eth0 nodad");
    ip("route add default via 192.0.2.1");
    before.iter().for_each(|line| drop(ip(line)));
    // The kernel reports carrier a moment after it comes.
    wait_until("every link is up", || ip("-oneline link show").matches("state UP").count() == 4);
    let mut settings = ServiceSettings {
        interface: None,
        fallback_interface: None,
        pool: None,
        ignore_macs: Vec::new(),
        succeeds_kube_vip: true,
    };
    adjust(&mut settings);
    let mut links = ServiceLinks::open(settings, Realm(1), crate::net::poller::Poller::new().unwrap().waker()).unwrap();
    let events = changes(&mut links);
    (links, events)
}

fn changes(links: &mut ServiceLinks) -> Vec<Event> {
    let mut events = Vec::new();
    links.read_changes(&mut events);
    events
}

/// The link and prefix of each copy.
fn copies(address: IpAddr) -> Vec<String> {
    let lines = ip(&format!("-oneline address show to {address}"));
    let words = lines.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    words.map(|words| format!("{} {}", words[1], words[3])).collect()
}

#[test]
fn each_address_goes_on_its_own_link_and_follows_its_service_to_another() {
    let (mut links, _) = node(&[]);
    let all @ [_, _, elsewhere, _] = ["192.0.2.50", "198.51.100.50", "203.0.113.50", "2001:db8::50"].map(address);
    assert!(links.put(&all).is_empty());
    let expected = ["eth0 192.0.2.50/32", "eth1 198.51.100.50/32", "eth0 203.0.113.50/32", "eth0 2001:db8::50/128"];
    assert_eq!(all.map(copies).concat(), expected);
    assert_eq!(changes(&mut links), []);

    assert_eq!(links.want(elsewhere, Some("eth1".into())), Some(Event::Gone(elsewhere)));
    assert!(links.put(&[elsewhere]).is_empty());
    assert_eq!(copies(elsewhere), ["eth1 203.0.113.50/32"]);

    ip("address del 192.0.2.50/32 dev eth0");
    assert_eq!(changes(&mut links), [Event::Gone(all[0])]);
    assert!(links.release(&all).is_empty());
    assert_eq!(all.map(copies).concat(), [""; 0]);
}

#[test]
fn an_address_that_auto_finds_no_subnet_for_goes_on_the_link_in_the_settings() {
    let all = ["192.0.2.50", "203.0.113.50"].map(address);
    let (mut links, _) = node_with(&[], |settings| settings.fallback_interface = Some("eth1".into()));
    assert!(links.put(&all).is_empty());
    assert_eq!(all.map(copies).concat(), ["eth0 192.0.2.50/32", "eth1 203.0.113.50/32"]);
    assert_eq!(links.meeting_link(), Some("eth0"));

    let (mut links, _) = node_with(&[], |settings| settings.interface = Some("eth1".into()));
    all.iter().for_each(|address| _ = links.want(*address, Some("auto".into())));
    assert!(links.put(&all).is_empty());
    assert_eq!(all.map(copies).concat(), ["eth0 192.0.2.50/32", "eth1 203.0.113.50/32"]);
}

#[test]
fn the_port_filter_covers_no_address_that_the_node_has_for_another_purpose() {
    let (mut links, _) = node(&[
        "link add name kube-ipvs0 type bridge",
        "link set dev kube-ipvs0 arp off",
        "address add 192.0.2.51/32 dev kube-ipvs0",
        "address add 192.0.2.53/32 dev lo",
        "address add 192.0.2.100/32 dev eth0 valid_lft 60 preferred_lft 0",
    ]);
    let all = [50, 51, 53, 100, 11].map(|host| IpAddr::from([192, 0, 2, host]));
    let filter = PortFilter::start(|| {}).unwrap();
    filter.set(all.map(|address| (address, Some(Vec::new()))).into());
    wait_until("the ports are written", || filter.is_written());
    links.use_port_filter(filter.held_addresses());
    let held = || {
        let set = nft("list set inet vipd-ports held4");
        all.map(|address| set.contains(&format!("{address} ")))
    };
    links.put(&all);
    assert_eq!(held(), [true, true, false, false, false]);
    links.release(&all);
    assert_eq!(held(), [false; 5]);
}

#[test]
fn an_address_whose_subnet_has_gone_is_refused_and_not_put_on_the_default_link() {
    let (mut links, _) = node(&[]);
    let held = address("198.51.100.50");
    assert!(links.put(&[held]).is_empty());
    ip("address del 198.51.100.11/24 dev eth1");
    assert_eq!(changes(&mut links), [Event::Gone(held)]);
    assert_eq!(links.put(&[held])[0].1.to_string(), "eth1 has no IPv4 address of its own");
}

#[test]
fn leftovers_are_taken_or_cleared_and_what_is_not_vipds_stays() {
    let (mut links, events) = node(&[
        "address add 192.0.2.50/32 dev lo metric 7446 valid_lft 60 preferred_lft 0",
        "address add 192.0.2.51/24 dev eth0",
        "address add 192.0.2.52/32 dev eth0",
        "address add 192.0.2.53/32 dev lo",
        "address add 192.0.2.100/32 dev eth0 valid_lft 60 preferred_lft 0",
    ]);
    let [vipds, taken, cleared, parked, vip, own] = [50, 51, 52, 53, 100, 11].map(|host| [192, 0, 2, host].into());
    assert!(matches!(events[..], [Event::Link(LinkState::Up { .. }), Event::Found(found)] if found == vipds));
    let found = [taken, cleared, parked, vip, own].map(|address| links.want(address, None).is_some());
    assert_eq!(found, [true, true, false, false, false]);

    let refused = links.put(&[vipds, vip, taken, own, parked]);
    assert!(matches!(refused[..], [(one, Refusal::Vip), (other, Refusal::OwnAddress)] if [one, other] == [vip, own]));
    assert_eq!([vipds, taken].map(copies).concat(), ["eth0 192.0.2.50/32", "eth0 192.0.2.51/32"]);

    let all = [vipds, taken, cleared, parked, vip, own];
    assert!(links.release(&all).is_empty());
    assert_eq!(all.map(copies).concat(), ["lo 192.0.2.53/32", "eth0 192.0.2.100/32", "eth0 192.0.2.11/24"]);
}

#[test]
fn only_the_addresses_that_the_kernel_refuses_are_refused() {
    let (mut links, _) = node(&[]);
    let mut addresses = Vec::from_iter((20..220).map(|host| IpAddr::from([192, 0, 2, host])));
    addresses.insert(100, address("ff02::99"));
    links.want(addresses[100], Some("eth0".into()));
    assert!(matches!(links.put(&addresses)[..], [(refused, Refusal::Kernel(_))] if refused == addresses[100]));
    assert_eq!(links.hand().held().len(), 200);
}

#[test]
fn a_groups_election_is_not_woken_by_the_services_refreshes() {
    let (mut links, _) = node(&[]);
    let addresses = ["192.0.2.50", "2001:db8::50"].map(address);
    let mut groups_watch = Monitor::open().unwrap();
    for _ in 0..100 {
        assert!(links.put(&addresses).is_empty());
    }
    ip("address add 192.0.2.12/24 dev eth0");
    // The links' own IPv6 addresses may be settling meanwhile.
    let messages = std::iter::from_fn(|| groups_watch.advance().then_some(())).count();
    assert!((1..50).contains(&messages), "{messages} messages");
}

#[test]
fn a_node_with_its_fill_of_ipv6_addresses_renews_them_and_takes_only_ipv4() {
    sandbox::enter();
    let mut hand = Hand::open(2).unwrap();
    let lo = hand.link_or_loopback(None).unwrap();
    let places = ["2001:db8::1", "2001:db8::2", "2001:db8::3", "192.0.2.1"].map(|text| (address(text), lo));
    for _ in 0..2 {
        assert!(
            matches!(hand.put(&places, ADDRESS_LIFETIME)[..], [(refused, Refusal::Full(2))] if refused == places[2].0)
        );
    }
    assert!(hand.remove(&[places[0].0]).is_empty());
    assert!(hand.put(&places[1..], ADDRESS_LIFETIME).is_empty());
}

#[test]
fn an_address_that_somebody_else_adds_is_never_taken_for_a_leftover() {
    let (mut links, _) = node(&[]);
    ip("address add 192.0.2.12/24 dev eth0");
    ip("address add 192.0.2.13/32 dev lo");
    changes(&mut links);
    let (second, parked) = (address("192.0.2.12"), address("192.0.2.13"));
    assert_eq!(links.want(second, None), None);
    assert!(matches!(links.put(&[second])[..], [(_, Refusal::Present)]));
    let lo = links.hand.link_or_loopback(None).unwrap();
    assert!(matches!(links.hand.put(&[(parked, lo)], ADDRESS_LIFETIME)[..], [(_, Refusal::Present)]));
    assert!(links.release(&[second, parked]).is_empty());
    assert_eq!([second, parked].map(copies).concat(), ["eth0 192.0.2.12/24", "lo 192.0.2.13/32"]);
}

#[test]
fn a_leftover_that_ends_is_reported() {
    let (mut links, _) = node(&["address add 192.0.2.50/32 dev eth0 metric 7446 valid_lft 60 preferred_lft 0"]);
    ip("address del 192.0.2.50/32 dev eth0");
    assert_eq!(changes(&mut links), [Event::Gone(address("192.0.2.50"))]);
}

#[test]
fn a_member_that_cannot_be_asked_does_not_seem_silent() {
    let (mut links, _) = node(&[]);
    let (address, mac, mut events) = (address("192.0.2.50"), Mac([2, 0, 0, 0, 0, 12]), Vec::new());
    links.want(address, Some("vlan7".into()));
    links.probe(&[crate::election::assign::Probe { address, to: Some(mac) }], &mut events);
    assert_eq!(events, [Event::Answer { mac, address }]);
}
