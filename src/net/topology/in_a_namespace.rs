use std::io::Write;

use super::*;
use crate::net::netlink::{BUFFER_LEN, Message, Netlink};
use crate::net::sandbox::{self, ip, wait_until};

/// A topology that is kept up to date from every notification.
struct Follower {
    topology: Topology,
    events: Netlink,
}

impl Follower {
    fn start() -> Self {
        let addresses = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let groups = libc::RTMGRP_LINK | addresses | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        Self { events: Netlink::route_events(groups as u32).unwrap(), topology: Topology::read().unwrap() }
    }

    /// Runs `ip`, and returns what that changed.
    fn run(&mut self, command: &str) -> Vec<Change> {
        ip(command);
        let (mut buffer, mut changes) = (vec![0; BUFFER_LEN], Vec::new());
        while let Ok(bytes) = self.events.receive(&mut buffer) {
            changes.extend(Message::all(bytes).filter_map(|message| self.topology.apply(message)));
        }
        changes
    }

    /// Each default route as its link, gateway and metric.
    fn defaults(&self, ipv6: bool) -> Vec<String> {
        let routes = self.topology.default_routes.iter().filter(|route| route.is_ipv6() == ipv6);
        routes
            .map(|it| format!("{} {} {}", self.topology.links[&it.link].name, it.gateway.unwrap(), it.metric))
            .collect()
    }
}

/// Makes eth1 and eth2, with 10.N.0.2/24 and fd0N::2/64. Nothing changes by itself afterwards.
fn two_links() {
    sandbox::enter();
    for n in [1, 2] {
        ip(&format!("link add name eth{n} type veth peer name end{n}"));
        for link in [format!("eth{n}"), format!("end{n}")] {
            ip(&format!("link set dev {link} addrgenmode none"));
            ip(&format!("link set dev {link} up"));
        }
        ip(&format!("address add 10.{n}.0.2/24 dev eth{n}"));
        ip(&format!("address add fd0{n}::2/64 dev eth{n} nodad"));
    }
    wait_until("every link is up", || ip("-oneline link show").matches("state UP").count() == 4);
}

/// Adds more routes of each family than are read in search of the default ones.
fn add_many_routes() {
    let mut script = tempfile::NamedTempFile::new().unwrap();
    for n in 0..routes::MAX_LISTED + 500 {
        writeln!(script, "route add 1.{}.{}.0/24 via 10.1.0.9", n / 256, n % 256).unwrap();
        writeln!(script, "route add 2001:db8:{n:x}::/48 via fd01::9").unwrap();
    }
    ip(&format!("-batch {}", script.path().display()));
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn default_routes_are_found_among_few_routes_and_among_many() {
    for has_many in [false, true] {
        two_links();
        if has_many {
            add_many_routes();
        }
        assert_eq!(Topology::read().unwrap().default_routes, []);
        for route in [
            "default via 10.1.0.1 metric 20",
            "default via 10.2.0.1 metric 10",
            "default via 10.1.0.7 table 7",
            "unreachable default metric 5",
            "0.0.0.0/1 via 10.1.0.9",
            "default via fd01::1 metric 20",
            "default via fd02::1 metric 10",
            "default via fd01::7 table 7",
            "unreachable ::/0 metric 5",
            "2000::/3 via fd01::9",
        ] {
            ip(&format!("route add {route}"));
        }
        let mut node = Follower::start();
        assert_eq!(node.defaults(false), ["eth2 10.2.0.1 10", "eth1 10.1.0.1 20"], "{has_many}");
        assert_eq!(node.defaults(true), ["eth2 fd02::1 10", "eth1 fd01::1 20"], "{has_many}");

        // The route that a better one on its link has hidden is found when that one goes.
        ip("route add default via fd02::3 metric 30");
        node = Follower::start();
        assert_eq!(node.run("route del default via fd02::1"), [Change::DefaultRoute]);
        assert_eq!(node.defaults(true), ["eth1 fd01::1 20", "eth2 fd02::3 30"], "{has_many}");
    }
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn default_routes_with_several_next_hops_or_a_nexthop_object_are_found() {
    for has_many in [false, true] {
        two_links();
        if has_many {
            add_many_routes();
        }
        ip("route add default metric 10 nexthop via 10.1.0.1 nexthop via 10.2.0.1");
        ip("-6 route add default metric 10 nexthop via fd01::1 nexthop via fd02::1");
        let mut node = Follower::start();
        assert_eq!(node.defaults(false), ["eth1 10.1.0.1 10"]);
        assert_eq!(node.defaults(true)[0], "eth1 fd01::1 10");
        node.run("route del default via fd01::1");
        assert_eq!(node.defaults(true), ["eth2 fd02::1 10"], "{has_many}");

        ip("nexthop add id 4 via 10.2.0.4 dev eth2");
        ip("nexthop add id 6 via fd02::6 dev eth2");
        ip("route add default nhid 4 metric 5");
        ip("-6 route add default nhid 6 metric 5");
        node = Follower::start();
        assert_eq!([&node.defaults(false)[0], &node.defaults(true)[0]], ["eth2 10.2.0.4 5", "eth2 fd02::6 5"]);
    }
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_node_that_has_never_had_a_route_can_be_read() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    assert_eq!(Topology::read().unwrap().default_routes, []);
    assert!(!routes::any_through(1, 198, 248).unwrap());
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn routes_are_found_by_their_link_and_protocol_or_by_their_destination() {
    two_links();
    let link = Topology::read().unwrap().link_named("eth1").unwrap().index;
    ip("route add 192.0.2.1 dev eth1 table 1000 protocol 247");
    ip("route add 192.0.2.2 dev eth2 table 1000 protocol 248");
    assert!(!routes::any_through(link, 1000, 248).unwrap());
    ip("route add 2001:db8::1 dev eth1 table 1000 protocol 248");
    assert!(routes::any_through(link, 1000, 248).unwrap());

    let routes = routes::leading_to(&["10.1.0.50", "fd02::50", "192.0.2.1"].map(|it| it.parse().unwrap())).unwrap();
    assert_eq!(Vec::from_iter(routes.iter().map(|route| route.to.to_string())), ["10.1.0.0/24", "fd02::/64"]);
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn only_real_changes_are_reported_and_the_indexes_follow_them() {
    two_links();
    let mut node = Follower::start();
    let (link, old_mac) = node.topology.link_named("eth1").map(|link| (link.index, link.mac.unwrap())).unwrap();
    let (address, subnet) = (IpAddr::from([10, 3, 0, 5]), "10.3.0.0/24".parse().unwrap());
    let change = |is_vipds| [Change::Address { link, address, is_vipds }];

    let hold = "address replace 10.3.0.5/32 dev eth1 valid_lft 60 preferred_lft 0";
    assert_eq!(node.run(hold), change(true));
    assert_eq!(node.run(hold), []);
    assert_eq!(node.run("address add 10.3.0.5/24 dev eth1"), change(false));
    assert_eq!((node.topology.copies(address).count(), node.topology.links_in(subnet).count()), (2, 1));
    assert!(node.topology.links[&link].sample_of_addresses().iter().any(|it| it.subnet() == Some(subnet)));
    assert_eq!(node.run("address del 10.3.0.5/24 dev eth1"), change(false));
    assert_eq!((node.topology.copies(address).count(), node.topology.links_in(subnet).count()), (1, 0));
    assert!(node.topology.links[&link].sample_of_addresses().iter().all(|it| it.subnet() != Some(subnet)));

    assert_eq!(node.run("link set dev eth1 mtu 1400"), []);
    assert_eq!(node.run("link set dev eth1 address 02:00:00:00:00:01"), [Change::Link(link)]);
    let new_mac = Mac([2, 0, 0, 0, 0, 1]);
    assert!(node.topology.owns(new_mac) && !node.topology.owns(old_mac));
    node.run("link del eth1");
    assert!(!node.topology.owns(new_mac) && node.topology.copies(address).next().is_none());
}
