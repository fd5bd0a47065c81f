use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use super::link::{LinkSettings, ServiceLink};
use super::other_subnets::{OtherSubnets, Request};
use super::places::{Place, Places};
use crate::base::BootTime;
use crate::config::PrefixLengths;
use crate::election::assign::{Eligible, Event};
use crate::election::{ADDRESS_LIFETIME, LinkState};
use crate::net::addresses::ServiceAddresses;
use crate::net::placement::Sites;
use crate::net::poller::Poller;
use crate::net::sandbox::{self, ip, nft, wait_until};
use crate::net::sys::boot_time;
use crate::net::{Network, PortFilter, Refusal};
use crate::services::{MainLeader, SubnetRecord};
use crate::wire::assign::Realm;

const LOOPBACK: u32 = 1;

/// The links without their elections.
struct Node {
    places: Places,
    /// By the names that they had at first.
    links: BTreeMap<&'static str, ServiceLink>,
    named: HashMap<IpAddr, &'static str>,
    network: Network,
    filter: PortFilter,
}

impl Node {
    fn changes(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        self.places.update(self.network.current_topology());
        for link in self.links.values_mut() {
            link.update(self.places.sites_at(link.index), &self.network, &mut events);
        }
        events
    }

    fn place(&self, address: IpAddr) -> Place {
        self.places.find(address, self.named.get(&address).copied())
    }

    fn find_inherited(&mut self, address: IpAddr) -> Option<Event> {
        self.links.get_mut("eth0").unwrap().find_inherited(address, self.network.topology())
    }

    fn on_each_link(&mut self, addresses: &[IpAddr], work: Work) -> Refusals {
        let places = Vec::from_iter(addresses.iter().map(|address| (*address, self.place(*address).link().unwrap())));
        let on_link = |link: &mut ServiceLink| {
            let own = places.iter().filter(|(_, index)| *index == link.index).map(|(address, _)| *address);
            let own = Vec::from_iter(own);
            work(link, &own, &mut self.network)
        };
        self.links.values_mut().flat_map(on_link).collect()
    }

    fn put(&mut self, addresses: &[IpAddr]) -> Refusals {
        self.on_each_link(addresses, ServiceLink::put)
    }

    fn release(&mut self, addresses: &[IpAddr]) -> Refusals {
        self.on_each_link(addresses, ServiceLink::release)
    }

    /// The address that it goes by on this link.
    fn goes_by(&mut self, link: &str) -> IpAddr {
        self.changes();
        self.links[link].me().unwrap().address
    }
}

type Refusals = Vec<(IpAddr, Refusal)>;
type Work = fn(&mut ServiceLink, &[IpAddr], &mut Network) -> Refusals;

#[derive(Default)]
struct Settings {
    interface: Option<String>,
    fallback_interface: Option<String>,
    prefix_lengths: PrefixLengths,
}

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A node with a subnet on each of two links, and its default route on the first.
fn start(before: &[&str]) -> (Node, Vec<Event>) {
    start_with(before, |_| {})
}

fn start_with(before: &[&str], adjust: impl FnOnce(&mut Settings)) -> (Node, Vec<Event>) {
    sandbox::enter();
    for (link, own) in [("eth0", "192.0.2.11/24"), ("eth1", "198.51.100.11/24")] {
        ip(&format!("link add name {link} type veth peer name {link}-end"));
        for end in [link, &format!("{link}-end")] {
            // A link-local address would change a moment later, when it has been checked for duplicates.
            ip(&format!("link set dev {end} addrgenmode none"));
            ip(&format!("link set dev {end} up"));
        }
        ip(&format!("address add {own} dev {link}"));
    }
    ip("address add 2001:db8::11/64 dev eth0 nodad");
    ip("route add default via 192.0.2.1");
    before.iter().for_each(|line| drop(ip(line)));
    // The kernel reports carrier a moment after it comes.
    wait_until("every link is up", || ip("-oneline link show").matches("state UP").count() == 4);
    let mut settings = Settings::default();
    adjust(&mut settings);
    let (poller, filter) = (Poller::new().unwrap(), PortFilter::start(Default::default(), || {}).unwrap());
    let mut network = Network::open(&poller).unwrap();
    let Settings { interface, fallback_interface, prefix_lengths } = settings;
    let inherited = ServiceAddresses::present_on_ethernet(network.topology());
    let settings = LinkSettings { realm: Realm(1), prefix_lengths, ignore_macs: Vec::new(), inherited };
    let links = BTreeMap::from(["eth0", "eth1"].map(|name| {
        let (index, held) = (network.topology().link_named(name).unwrap().index, filter.held_addresses());
        (name, ServiceLink::open(index, settings.clone(), held, poller.waker(), &mut network).unwrap())
    }));
    let places = Places::new(Sites::new(interface, fallback_interface), None);
    let mut node = Node { places, links, named: HashMap::new(), network, filter };
    let events = node.changes();
    (node, events)
}

/// The link and prefix of each copy.
fn copies(address: IpAddr) -> Vec<String> {
    let lines = ip(&format!("-oneline address show to {address}"));
    let words = lines.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    words.map(|words| format!("{} {}", words[1], words[3])).collect()
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn each_address_goes_on_its_own_link_and_follows_its_service_to_another() {
    let (mut node, _) = start(&[]);
    let all @ [_, _, elsewhere, _] = ["192.0.2.50", "198.51.100.50", "203.0.113.50", "2001:db8::50"].map(address);
    assert!(node.put(&all).is_empty());
    let expected = ["eth0 192.0.2.50/32", "eth1 198.51.100.50/32", "eth0 203.0.113.50/32", "eth0 2001:db8::50/128"];
    assert_eq!(all.map(copies).concat(), expected);
    assert_eq!(node.changes(), []);

    assert!(node.release(&[elsewhere]).is_empty());
    node.named.insert(elsewhere, "eth1");
    assert!(node.put(&[elsewhere]).is_empty());
    assert_eq!(copies(elsewhere), ["eth1 203.0.113.50/32"]);

    ip("address del 192.0.2.50/32 dev eth0");
    assert_eq!(node.changes(), [Event::Gone(all[0])]);
    assert!(node.release(&all).is_empty());
    assert_eq!(all.map(copies).concat(), [""; 0]);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn an_address_that_auto_finds_no_subnet_for_goes_on_the_link_in_the_settings() {
    let all = ["192.0.2.50", "203.0.113.50"].map(address);
    let (mut node, _) = start_with(&[], |settings| settings.fallback_interface = Some("eth1".into()));
    assert!(node.put(&all).is_empty());
    assert_eq!(all.map(copies).concat(), ["eth0 192.0.2.50/32", "eth1 203.0.113.50/32"]);
    assert_eq!(node.places.home_name(), Some("eth0"));

    let (mut node, _) = start_with(&[], |settings| settings.interface = Some("eth1".into()));
    all.iter().for_each(|address| _ = node.named.insert(*address, "auto"));
    assert!(node.put(&all).is_empty());
    assert_eq!(all.map(copies).concat(), ["eth0 192.0.2.50/32", "eth1 203.0.113.50/32"]);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn the_port_filter_covers_no_address_that_the_node_has_for_another_purpose() {
    let (mut node, _) = start(&[
        "link add name kube-ipvs0 type bridge",
        "link set dev kube-ipvs0 arp off",
        "address add 192.0.2.51/32 dev kube-ipvs0",
        "address add 192.0.2.53/32 dev lo",
        "address add 192.0.2.100/32 dev eth0 valid_lft 60 preferred_lft 0",
    ]);
    let all = [50, 51, 53, 100, 11].map(|host| IpAddr::from([192, 0, 2, host]));
    node.filter.set(all.map(|address| (address, Some(Vec::new()))).into());
    wait_until("the ports are written", || node.filter.is_written());
    let held = || {
        let set = nft("list set inet vipd-ports held4");
        all.map(|address| set.contains(&format!("{address} ")))
    };
    node.put(&all);
    assert_eq!(held(), [true, true, false, false, false]);
    node.release(&all);
    assert_eq!(held(), [false; 5]);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn an_address_whose_subnet_has_gone_is_refused_and_not_put_on_the_default_link() {
    let (mut node, _) = start(&[]);
    let held = address("198.51.100.50");
    assert!(node.put(&[held]).is_empty());
    ip("address del 198.51.100.11/24 dev eth1");
    assert_eq!(node.changes(), [Event::Gone(held)]);
    assert!(node.put(&[held])[0].1.to_string().starts_with("eth1 has lost its IPv4 address"));
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn leftovers_are_taken_or_cleared_and_what_is_not_vipds_stays() {
    let (mut node, events) = start(&[
        "address add 192.0.2.50/32 dev lo metric 7446 valid_lft 60 preferred_lft 0",
        "address add 192.0.2.51/24 dev eth0",
        "address add 192.0.2.52/32 dev eth0",
        "address add 192.0.2.53/32 dev lo",
        "address add 192.0.2.100/32 dev eth0 valid_lft 60 preferred_lft 0",
    ]);
    let [vipds, taken, cleared, parked, vip, own] = [50, 51, 52, 53, 100, 11].map(|host| [192, 0, 2, host].into());
    assert!(matches!(events[..], [Event::Link(LinkState::Up { .. }), Event::Link(LinkState::Up { .. })]));
    let found = [taken, cleared, parked, vip, own].map(|address| node.find_inherited(address).is_some());
    assert_eq!(found, [true, true, false, false, false]);

    let refused = node.put(&[vipds, vip, taken, own, parked]);
    assert!(matches!(refused[..], [(one, Refusal::Vip), (other, Refusal::OwnAddress)] if [one, other] == [vip, own]));
    assert_eq!([vipds, taken].map(copies).concat(), ["eth0 192.0.2.50/32", "eth0 192.0.2.51/32"]);

    let all = [vipds, taken, cleared, parked, vip, own];
    assert!(node.release(&all).is_empty());
    assert_eq!(all.map(copies).concat(), ["lo 192.0.2.53/32", "eth0 192.0.2.100/32", "eth0 192.0.2.11/24"]);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn only_the_addresses_that_the_kernel_refuses_are_refused() {
    let (mut node, _) = start(&[]);
    let mut addresses = Vec::from_iter((20..220).map(|host| IpAddr::from([192, 0, 2, host])));
    addresses.insert(100, address("ff02::99"));
    node.named.insert(addresses[100], "eth0");
    assert!(matches!(node.put(&addresses)[..], [(refused, Refusal::Kernel(_))] if refused == addresses[100]));
    assert_eq!(node.links["eth0"].writer.held().len(), 200);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_groups_election_is_not_woken_by_the_services_refreshes() {
    let (mut node, _) = start(&[]);
    let addresses = ["192.0.2.50", "2001:db8::50"].map(address);
    let (mut poller, mut ready) = (Poller::new().unwrap(), Vec::new());
    let _groups_network = Network::open(&poller).unwrap();
    let mut is_woken = || {
        ready.clear();
        poller.wait(BootTime::default(), &mut ready).unwrap();
        !ready.is_empty()
    };
    for _ in 0..100 {
        assert!(node.put(&addresses).is_empty());
    }
    assert!(!is_woken());
    ip("address add 192.0.2.12/24 dev eth0");
    assert!(is_woken());
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_node_with_its_fill_of_ipv6_addresses_renews_them_and_takes_only_ipv4() {
    let (Node { mut network, filter, .. }, _) = start(&[]);
    let mut addresses = ServiceAddresses::new(2, filter.held_addresses(), &mut network).unwrap();
    let places = ["2001:db8::1", "2001:db8::2", "2001:db8::3", "192.0.2.1"].map(|text| (address(text), LOOPBACK));
    for _ in 0..2 {
        let refused = addresses.put(&places, ADDRESS_LIFETIME, &mut network);
        assert!(matches!(refused[..], [(refused, Refusal::Full(2))] if refused == places[2].0));
    }
    assert!(addresses.remove(&[places[0].0], &mut network).is_empty());
    assert!(addresses.put(&places[1..], ADDRESS_LIFETIME, &mut network).is_empty());
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_spare_finds_the_addresses_that_were_added_while_it_waited() {
    let (Node { mut network, filter, .. }, _) = start(&[]);
    ip("address add 192.0.2.50/32 dev eth0 metric 7446 valid_lft 60 preferred_lft 0");
    let addresses = ServiceAddresses::new(0, filter.held_addresses(), &mut network).unwrap();
    assert_eq!(addresses.leftovers(network.topology()), [address("192.0.2.50")].into());
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn an_address_that_somebody_else_adds_is_never_taken_for_a_leftover() {
    let (mut node, _) = start(&[]);
    ip("address add 192.0.2.12/24 dev eth0");
    ip("address add 192.0.2.13/32 dev lo");
    node.changes();
    let (second, parked) = (address("192.0.2.12"), address("192.0.2.13"));
    assert_eq!(node.find_inherited(second), None);
    assert!(matches!(node.put(&[second])[..], [(_, Refusal::Present)]));
    let writer = &mut node.links.get_mut("eth0").unwrap().writer;
    let refused = writer.put(&[(parked, LOOPBACK)], ADDRESS_LIFETIME, &mut node.network);
    assert!(matches!(refused[..], [(_, Refusal::Present)]));
    assert!(node.release(&[second, parked]).is_empty());
    assert_eq!([second, parked].map(copies).concat(), ["eth0 192.0.2.12/24", "lo 192.0.2.13/32"]);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_leftover_that_ends_is_reported() {
    let (mut node, _) = start(&["address add 192.0.2.50/32 dev eth0 metric 7446 valid_lft 60 preferred_lft 0"]);
    assert!(node.links.get_mut("eth0").unwrap().find(address("192.0.2.50")).is_some());
    ip("address del 192.0.2.50/32 dev eth0");
    assert_eq!(node.changes(), [Event::Gone(address("192.0.2.50"))]);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn an_address_needs_no_address_of_the_nodes_own_beside_it_if_replies_have_a_route() {
    let (mut node, _) = start_with(&["address flush dev eth1"], |it| it.interface = Some("eth1".into()));
    let [v4, v6] = ["203.0.113.50", "2001:db8:7::50"].map(address);
    assert!(
        matches!(&node.put(&[v4, v6])[..], [(refused, why)] if *refused == v6 && why.to_string().contains("reply"))
    );
    ip("route add ::/0 via 2001:db8::1");
    node.changes();
    assert!(node.put(&[v6]).is_empty());
    assert_eq!([v4, v6].map(copies).concat(), ["eth1 203.0.113.50/32", "eth1 2001:db8:7::50/128"]);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_node_goes_by_its_own_address_or_a_borrowed_one_and_in_the_family_of_the_others() {
    let (mut node, _) = start(&["address flush dev eth1"]);
    assert_eq!(node.goes_by("eth1"), address("192.0.2.11"));
    assert!(node.links["eth1"].identity.is_borrowed());

    let (mut node, _) = start(&["address flush dev eth1", "address add 2001:db8:1::11/64 dev eth1 nodad"]);
    assert_eq!(node.goes_by("eth1"), address("2001:db8:1::11"));
    node.links.get_mut("eth1").unwrap().identity.heard_beacon(address("198.51.100.12"), boot_time());
    assert_eq!(node.goes_by("eth1"), address("192.0.2.11"));
    ip("address add 198.51.100.11/24 dev eth1");
    assert_eq!(node.goes_by("eth1"), address("198.51.100.11"));
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_node_that_loses_ipv4_keeps_its_ipv6_addresses_until_another_is_better_off() {
    let (mut node, _) = start(&["address flush dev eth1"]);
    assert!(node.put(&[address("2001:db8::50")]).is_empty());
    ip("address del 192.0.2.11/24 dev eth0");
    assert_eq!(node.goes_by("eth0"), address("192.0.2.11"));
    assert!(node.put(&[address("2001:db8::50")]).is_empty());
    node.links.get_mut("eth0").unwrap().identity.heard_answer();
    assert_eq!(node.goes_by("eth0"), address("2001:db8::11"));
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_subnet_that_the_link_lacks_has_a_route_until_its_last_address_goes() {
    let (mut node, _) =
        start_with(&["route add ::/0 via 2001:db8::1"], |it| it.prefix_lengths = PrefixLengths::new(&[28, 112]));
    let routes = || (ip("-4 route show proto 118") + &ip("-6 route show proto 118")).lines().count();
    assert!(node.put(&["192.0.2.50", "2001:db8::50"].map(address)).is_empty());
    assert_eq!(routes(), 0);

    let [first, second] =
        [["203.0.113.2", "2001:db8:7::2"], ["203.0.113.3", "2001:db8:7::3"]].map(|it| it.map(address));
    assert!(node.put(&[first, second].concat()).is_empty());
    assert!(node.release(&first).is_empty());
    assert_eq!(routes(), 2);
    assert!(ip("route get 203.0.113.9").contains("203.0.113.9 dev eth0 src 203.0.113.3"));
    assert!(node.release(&second).is_empty());
    assert_eq!(routes(), 0);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn an_address_stays_through_a_rename_and_is_announced_when_its_link_gets_a_new_mac() {
    let (mut node, _) = start(&["link property add dev eth1 altname the-storage-network"]);
    let all @ [_, named, by_alias, on_loopback] = [50, 51, 52, 53].map(|host| IpAddr::from([203, 0, 113, host]));
    for (address, link) in [(named, "eth1"), (by_alias, "the-storage-network"), (on_loopback, "lo")] {
        node.named.insert(address, link);
    }
    assert!(node.put(&all).is_empty());
    ip("link set dev eth1 address 02:00:00:00:07:07");
    assert_eq!(node.changes()[1..], [named, by_alias].map(Event::Rewired));

    for change in ["eth1 down", "eth1 name storage", "storage up"] {
        ip(&format!("link set dev {change}"));
    }
    wait_until("the addresses can be renewed", || {
        node.changes();
        node.put(&all).is_empty()
    });
    let expected =
        ["eth0 203.0.113.50/32", "storage 203.0.113.51/32", "storage 203.0.113.52/32", "eth0 203.0.113.53/32"];
    assert_eq!(all.map(copies).concat(), expected);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_service_that_names_another_link_does_not_record_its_subnet_there() {
    let (node, _) = start(&[]);
    let mut others = OtherSubnets::new("n1".into(), Arc::default());
    for (wanted, link) in [("198.51.100.50", None), ("198.51.100.51", Some("eth0"))] {
        let request = Request { address: address(wanted), link, eligible: &Eligible::AnyNode, is_new: false };
        assert_eq!(others.place(request, &node.places, boot_time()), node.places.find(address(wanted), link));
    }
    let witnesses = others.attachment(None, &node.places).subnets.into_values().map(|witness| witness.address);
    assert_eq!(Vec::from_iter(witnesses), [Some(address("198.51.100.11"))]);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn an_address_in_no_subnet_is_known_on_a_link_whose_other_nodes_meet_elsewhere() {
    let (node, _) = start(&[]);
    let mut places = Places::new(Sites::new(None, None), Some(address("198.51.100.64")));
    places.update(node.network.topology());
    let [uplink, home] = ["eth0", "eth1"].map(|name| node.links[name].index);
    let (own, members) = (address("198.51.100.11"), Some(["n1".into()].into()));
    let main = Some(MainLeader { node: "n1".into(), address: own, uplinks: [].into(), members });
    let mut others = OtherSubnets::new("n1".into(), Arc::new(SubnetRecord { main, ..SubnetRecord::default() }));
    others.set_members([(home, ["n1".into()].into()), (uplink, ["n1".into(), "n2".into()].into())].into());
    for (endpoint, place) in [("n2", Place::Link(uplink)), ("n3", Place::Elsewhere)] {
        let eligible = &Eligible::Only(vec![endpoint.into()]);
        let request = Request { address: address("203.0.113.50"), link: None, eligible, is_new: false };
        assert_eq!(others.place(request, &places, boot_time()), place);
    }
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn an_address_that_a_third_subnet_may_hold_too_is_reported() {
    let (node, _) = start(&[]);
    let (wanted, members) = (address("203.0.113.50"), Some(["main".into()].into()));
    let main = Some(MainLeader { node: "main".into(), address: address("10.0.0.1"), uplinks: [].into(), members });
    let mut others = OtherSubnets::new("n1".into(), Arc::new(SubnetRecord { main, ..SubnetRecord::default() }));
    others.set_members([(node.links["eth0"].index, ["n1".into(), "n2".into()].into())].into());
    for (nodes, is_reported) in [("far n1", true), ("n1 n2", false), ("far", false), ("far main n1", false)] {
        let eligible = &Eligible::Only(nodes.split(' ').map(Into::into).collect());
        others.forget(wanted);
        others.place(Request { address: wanted, link: None, eligible, is_new: false }, &node.places, boot_time());
        let found = others.problems().any(|it| it.kind == "held_in_two_subnets" && it.message.contains("203.0.113.50"));
        assert_eq!(found, is_reported, "{nodes}");
    }
}
