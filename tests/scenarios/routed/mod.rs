//! BGP, BFD and routing tables, against real routers. The VIPs are outside the link's subnets.

/// Runs scenarios that take a make of router once for each of these makes.
macro_rules! against {
    ($($scenario:ident: $($name:ident = $make:ident),+;)+) => {
        $(mod $scenario {
            $(#[test]
            fn $name() {
                super::$scenario(&crate::routed::router::$make);
            })+
        })+
    };
}

mod addresses;
mod failover;
mod features;
mod manager;
mod on_kubernetes;
mod pools_on_kubernetes;
mod restarts;
mod restarts_on_kubernetes;
pub mod router;
mod services_on_kubernetes;
mod table;
mod trouble;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};

use self::router::{Make, Neighbour, Router};
use crate::lab::*;

const ROUTED: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1));
const ROUTED6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1));
const EBGP: &str = "--bgp-as 65000 --bgp-peer 192.0.2.1:65001";

fn words(text: &str) -> Vec<&str> {
    text.split_whitespace().collect()
}

/// A lab with both VIPs, in which nothing runs yet.
fn lab<const N: usize>(nodes: [&str; N], flags: &str) -> Lab {
    Lab::with_nodes(nodes).vips([ROUTED, ROUTED6]).flags(words(flags)).ask_every(secs(60)).build()
}

/// A router that has every node as a neighbour.
fn router_for_all(lab: &Lab, make: &'static dyn Make, bfd: bool) -> Router {
    let neighbours = lab.nodes().into_iter().map(|node| Neighbour { bfd, ..Neighbour::at(node.address()) });
    Router::start(lab, make, &Vec::from_iter(neighbours))
}

/// The same for a test that lets a timer expire. See [`Neighbour::tuned`].
fn tuned_router_for_all(lab: &Lab, make: &'static dyn Make, bfd: bool) -> Router {
    let neighbour = |node: Host| Neighbour { bfd, tuned: true, ..Neighbour::at(node.address()) };
    Router::start(lab, make, &Vec::from_iter(lab.nodes().into_iter().map(neighbour)))
}

/// Records the changes to a host's kernel routes.
struct RouteLog {
    host: Host,
    monitor: Process,
}

impl RouteLog {
    fn start(host: &Host) -> Self {
        let log = Self { host: host.clone(), monitor: host.spawn(host.command("ip").args(["monitor", "route"])) };
        log.catch_up();
        log
    }

    /// Changes a route of its own until that is in the log, and so all that came before.
    fn catch_up(&self) {
        let marks = || self.monitor.log().matches("Deleted blackhole 198.51.100.255").count();
        let before = marks();
        wait_until("the monitor reports a change", || {
            self.host.ip("route add blackhole 198.51.100.255\nroute delete blackhole 198.51.100.255");
            marks() > before
        });
    }

    #[track_caller]
    fn assert_never_deleted(&self, destinations: &[IpAddr]) {
        self.catch_up();
        for line in self.monitor.log().lines().filter(|line| line.contains("Deleted")) {
            let mut addresses = line.split_whitespace().filter_map(|word| word.parse().ok());
            assert!(!addresses.any(|address| destinations.contains(&address)), "{line}");
        }
    }
}

/// Sends SIGHUP, and returns once the daemon has applied its file.
#[track_caller]
fn reload(daemon: &Process) {
    let reloads = || daemon.log().matches("reloaded the settings").count();
    let before = reloads();
    daemon.signal(Signal::HUP);
    wait_until("the daemon has reloaded", || reloads() > before);
}

/// Both ends of a connection that the node has made to an address of its own.
fn connect_to_itself(node: &Host, address: IpAddr) -> [TcpStream; 2] {
    node.enter(|| {
        let listener = TcpListener::bind((address, 0)).unwrap();
        [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
    })
}

fn is_open(connection: &[TcpStream; 2]) -> bool {
    connection.iter().all(|end| end.peer_addr().is_ok())
}

/// Whether the node has the address with no end to its lifetime, as an administrator adds one.
fn has_for_good(node: &Host, address: IpAddr) -> bool {
    node.ip(&format!("-oneline address show to {address}")).contains("valid_lft forever")
}

/// A host on another link of the router's, which spreads its flows by their ports.
fn behind_the_router(lab: &Lab) -> Host {
    let (router, far) = (lab.router(), lab.add_host("far"));
    far.sysctl("net/ipv6/conf/default/accept_dad", "0");
    lab.cable((router, "eth1"), (&far, "eth0"));
    router.ip("address add 198.51.100.1/24 dev eth1\naddress add 2001:db8:2::1/64 dev eth1 nodad");
    far.ip("address add 198.51.100.2/24 dev eth0\naddress add 2001:db8:2::2/64 dev eth0");
    far.ip("route add default via 198.51.100.1\nroute add default via 2001:db8:2::1");
    for family in ["ipv4", "ipv6"] {
        router.sysctl(&format!("net/{family}/fib_multipath_hash_policy"), "1");
    }
    far
}

/// Starts vipd with a check that passes unless the lab has a file `NODE.down`.
fn start_checked(node: &Host) {
    node.start_with(["--check-interval", "200ms", "--check", &format!("exec:test ! -e {node}.down")]);
}

#[track_caller]
fn wait_until_no_vip_is_on(node: &Host) {
    wait_until(&format!("{node} has no VIP"), || !node.has_address(ROUTED) && !node.has_address(ROUTED6));
}
