//! Transparent sockets stand in for pods, so that one namespace is enough.

use std::net::{Ipv6Addr, SocketAddr, UdpSocket};

use ipnet::IpNet;
use socket2::{Domain, Socket, Type};

use super::*;
use crate::base::egress::{Filter, KubeVipChains, Ports, Rules, Translation};
use crate::net::conntrack;
use crate::net::sandbox::{self, PATIENCE, SavedRuleset, ip, nft, wait_until};

const UDP: u8 = libc::IPPROTO_UDP as u8;
/// The pod, the Service's address, and the start of the outside hosts' addresses.
const FAMILIES: [[&str; 3]; 2] =
    [["10.244.0.2", "192.0.2.100", "198.18.0."], ["2001:db8:b::2", "2001:db8::64", "2001:db8:c::"]];

fn parse(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn enter() {
    sandbox::enter();
    ip("route add local 198.18.0.0/24 dev lo");
    ip("route add local 2001:db8:c::/64 dev lo");
    // As on any node, other NAT rules keep conntrack at work.
    nft("add table inet cni { chain out { type nat hook postrouting priority 100; udp dport 9 masquerade; }; }");
}

/// Datagrams from one port to another.
struct Flow {
    client: UdpSocket,
    server: UdpSocket,
}

impl Flow {
    fn new(from: &str, to: &str) -> Self {
        let (from, server) = (SocketAddr::new(parse(from), 0), UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).unwrap());
        let client = Socket::new(Domain::for_address(from), Type::DGRAM, None).unwrap();
        if from.is_ipv4() { client.set_ip_transparent_v4(true) } else { client.set_ip_transparent_v6(true) }.unwrap();
        client.bind(&from.into()).unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        let flow = Self { client: client.into(), server };
        flow.client.connect((parse(to), flow.port())).unwrap();
        flow
    }

    fn port(&self) -> u16 {
        self.server.local_addr().unwrap().port()
    }

    fn source(&self) -> IpAddr {
        self.client.send(b"?").unwrap();
        self.server.recv_from(&mut [0]).unwrap().1.ip().to_canonical()
    }

    #[track_caller]
    fn wait_for_source(&self, source: &str) {
        wait_until(&format!("the flow comes from {source}"), || self.source() == parse(source));
    }
}

fn plan(pod: &str, address: &str, filter: Filter, cluster: Vec<IpNet>) -> Arc<Plan> {
    let translation = Translation { address: parse(address), pods: [parse(pod)].into(), filter: filter.into() };
    Arc::new(Plan { rules: Rules { translations: vec![translation], cluster }, ..Plan::default() })
}

/// Holds the address until the flow has it.
#[track_caller]
fn hold_until_translated(egress: &Egress, address: &str, flow: &Flow) {
    egress.watch(parse(address), None, false);
    wait_until(&format!("the flow comes from {address}"), || {
        egress.hold([parse(address)]);
        assert_eq!(egress.problem(), None);
        flow.source() == parse(address)
    });
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_steady_flow_follows_the_address_and_the_filters() {
    enter();
    for [pod, address, outside] in FAMILIES {
        let egress = Egress::new(Installation::default());
        let host = |number: u8| format!("{outside}{number}");
        let hosts = |numbers: &[u8]| Vec::from_iter(numbers.iter().map(|it| IpNet::from(parse(&host(*it)))));
        let flows = [1, 2, 3, 4, 1].map(|number| Flow::new(pod, &host(number)));
        let [allowed, denied, inside, unlisted, other_port] = &flows;
        flows.iter().for_each(|flow| assert_eq!(flow.source(), parse(pod)));

        let everything = vec!["0.0.0.0/0".parse().unwrap(), "::/0".parse().unwrap()];
        egress.set_plan(plan(pod, address, Filter { allowed: everything, ..Filter::default() }, Vec::new()));
        flows.iter().for_each(|flow| hold_until_translated(&egress, address, flow));

        // A large cluster has more networks than one transaction takes.
        let nodes =
            (0..5000).flat_map(|it| [format!("10.{}.{}.1/32", it / 250, it % 250), format!("fd00:{it}::1/128")]);
        let cluster = nodes.map(|node| node.parse().unwrap()).chain(hosts(&[3])).collect();
        let ports = Ports(flows[..4].iter().map(|flow| (UDP, flow.port())).collect());
        egress.set_plan(plan(pod, address, Filter { ports, allowed: hosts(&[1, 2, 3]), denied: hosts(&[2]) }, cluster));
        for flow in [denied, inside, unlisted, other_port] {
            wait_until("the flow is left alone", || {
                egress.hold([parse(address)]);
                flow.source() == parse(pod) && allowed.source() == parse(address)
            });
        }

        egress.release([parse(address)]);
        allowed.wait_for_source(pod);
        assert!(!egress.stop());
        wait_until("the table is gone", || !nft("list tables").contains("vipd-egress"));
    }
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn the_nodes_own_traffic_is_never_translated_and_a_saved_ruleset_loads() {
    enter();
    let ([pod, address, _], egress) = (FAMILIES[0], Egress::new(Installation::default()));
    let flow = Flow::new(pod, "198.18.0.1");
    let networks = |text: &str| vec![text.parse().unwrap(), "fd00::/8".parse().unwrap()];
    let ports = Ports([(UDP, flow.port())].into());
    let filter = Filter { ports, allowed: networks("198.18.0.0/24"), denied: networks("198.18.0.128/25") };
    egress.set_plan(plan(pod, address, filter, networks("10.0.0.0/8")));
    hold_until_translated(&egress, address, &flow);

    let saved = SavedRuleset::when(|ruleset| ruleset.contains("snat ip to 192.0.2.100"));
    saved.load_after_flush();
    wait_until("the copy is gone", || nft("list tables").matches("vipd-egress").count() == 1);
    conntrack::delete(|_| true).unwrap();
    hold_until_translated(&egress, address, &flow);

    ip(&format!("address add {pod} dev lo"));
    conntrack::delete(|_| true).unwrap();
    egress.hold([parse(address)]);
    assert_eq!(flow.source(), parse(pod));
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn taking_an_address_flushes_the_given_ports_and_adopting_one_does_not() {
    enter();
    let (address, inherited, egress) = ("198.18.0.100", "198.18.0.2", Egress::new(Installation::default()));
    let pairs = [("198.18.0.1", address), ("198.18.0.1", address), (address, "198.18.0.1"), ("198.18.0.1", inherited)];
    let flows = pairs.map(|(from, to)| Flow::new(from, to));
    flows.iter().for_each(|flow| _ = flow.source());
    let [listed, other_port, _outgoing, adopted] = flows.each_ref().map(Flow::port);

    let flush = Flush { from_address: Ports::default(), to_address: Ports([(UDP, listed)].into()) };
    egress.watch(parse(address), Some(flush.into()), false);
    egress.watch(parse(inherited), Some(Arc::default()), true);
    egress.take([inherited, address].map(parse));
    wait_until("only the others are tracked", || {
        let mut tracked = Vec::new();
        let note = |entry: &conntrack::Entry| {
            tracked.push(entry.original.destination.port());
            false
        };
        conntrack::delete(note).unwrap();
        tracked.len() == 2 && tracked.contains(&other_port) && tracked.contains(&adopted)
    });
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn only_the_chains_that_kube_vip_left_for_served_services_are_removed() {
    enter();
    for table in ["ip kube_vip_v4", "ip6 kube_vip_v6"] {
        let chain =
            |uid| format!("chain kube_vip_snat_{uid} {{ type nat hook postrouting priority 100; masquerade; }};");
        nft(&format!("add table {table} {{ {} {} }}", chain("served"), chain("other")));
    }
    let chains = KubeVipChains { table: "kube_vip".into(), service_uids: ["absent".into(), "served".into()].into() };
    Egress::new(Installation::default()).set_plan(Arc::new(Plan { kube_vip: Some(chains), ..Plan::default() }));
    wait_until("the chains are gone", || !nft("list ruleset").contains("served"));
    assert_eq!(nft("list ruleset").matches("kube_vip_snat_other").count(), 2);
}
