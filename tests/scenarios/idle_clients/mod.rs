//! Clients that sit on idle TCP connections. When their VIP moves, each is reset and then served by the new holder.

mod lists;
mod moves;
mod on_kubernetes;
mod routed;
mod undisturbed;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;

use crate::lab::*;

const SECOND_VIP: IpAddr = ipv4(101);
/// Each node has a listener for each family here, and one for both on the next port.
const PORT: u16 = 7000;
const DUAL_STACK_PORT: u16 = 7001;

const TARGETS: [SocketAddr; 4] = [
    SocketAddr::new(VIP, PORT),
    SocketAddr::new(VIP, DUAL_STACK_PORT),
    SocketAddr::new(VIP6, PORT),
    SocketAddr::new(SECOND_VIP, PORT),
];

/// Three nodes with one group, which has every target's address.
fn plan() -> Plan {
    Lab::with_nodes(["a", "b", "c"]).vips([VIP, SECOND_VIP, VIP6])
}

fn start_servers(hosts: &[Host]) -> Vec<TcpServer> {
    let start = |host: &Host| {
        let [ipv4, ipv6] = [(Ipv4Addr::UNSPECIFIED, PORT).into(), (Ipv6Addr::UNSPECIFIED, PORT).into()];
        [host.answer_on(ipv4), host.answer_on(ipv6), host.answer_dual_stack(DUAL_STACK_PORT)]
    };
    hosts.iter().flat_map(start).collect()
}

/// A host behind each kind of gateway and firewall.
fn remote_hosts(lab: &Lab) -> Vec<Host> {
    type Prepare = fn(&Site);
    let sites: [(&str, Prepare); 6] = [
        ("routed", |_| ()),
        ("masqueraded", |site| site.gateway.masquerade()),
        ("firewalled", |site| site.gateway.admit_only_replies(Tracking::Loose)),
        ("strictly-firewalled", |site| site.gateway.admit_only_replies(Tracking::Strict)),
        ("own-firewall", |site| site.client.admit_only_replies(Tracking::Loose)),
        ("own-strict-firewall", |site| site.client.admit_only_replies(Tracking::Strict)),
    ];
    let add = |(name, prepare): (&str, Prepare)| {
        let site = lab.add_site(name);
        prepare(&site);
        site.client
    };
    sites.map(add).into()
}

/// Those, and the client on the link.
fn outside_hosts(lab: &Lab) -> Vec<Host> {
    [vec![lab.client().clone()], remote_hosts(lab)].concat()
}

/// A client on each host for each target.
fn connect(hosts: &[Host], targets: &[SocketAddr]) -> Vec<IdleClient> {
    thread::scope(|scope| {
        let start = |host| scope.spawn(move || Vec::from_iter(targets.iter().map(|it| Host::idle_client(host, *it))));
        Vec::from_iter(hosts.iter().map(start)).into_iter().flat_map(|clients| clients.join().unwrap()).collect()
    })
}

/// Clients of the node's own addresses, which no move concerns.
fn connect_to_node(lab: &Lab, node: &Host) -> Vec<IdleClient> {
    connect(&[lab.client().clone()], &[(node.address(), PORT).into(), (node.address6(), PORT).into()])
}

/// Waits until the standbys know of the connections. Then each is used once more, so that whatever they have learnt
/// of its sequence numbers is out of date.
fn replicate(clients: &[IdleClient], standbys: &[Host]) {
    standbys.iter().for_each(|standby| standby.wait_until_replicated(clients.len()));
    clients.iter().for_each(IdleClient::ask_again);
}

/// A move is refused while the target is not ready, or the frame budget is spent.
fn move_to(lab: &Lab, from: &Host, to: &Host) {
    wait_until(&format!("the VIP moves to {to}"), || from.vipd(["move", to.name()]).succeeded());
    lab.wait_until_held_by(to);
}
