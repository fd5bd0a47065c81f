//! Debian's BIRD 2, FRR and GoBGP as a lab's router, behind one interface. Each is judged by its own table.

mod bird;
mod frr;
mod gobgp;

use std::net::IpAddr;

use crate::lab::*;

pub const ROUTER_AS: u32 = 65001;
pub const NODE_AS: u32 = 65000;

/// How one make of router is configured and asked.
pub trait Make: Sync {
    /// Starts its programs, with their files in the lab's directory under the host's name.
    fn start(&self, lab: &Lab, host: &Host, neighbours: &[Neighbour]) -> Vec<Process>;
    fn is_listening(&self, host: &Host) -> bool {
        host.run(host.command("ss").args(["-Htln", "sport = 179"])).stdout.contains("179")
    }
    fn paths(&self, host: &Host, vip: IpAddr) -> Vec<Path>;
    /// How many BFD sessions are up.
    fn bfd_sessions(&self, _: &Host) -> usize {
        0
    }
}

pub use {bird::Bird, frr::Frr, gobgp::GoBgp};

/// The router's side of a session. It enables both families, and leaves its timers at their defaults.
#[derive(Clone)]
pub struct Neighbour {
    pub address: IpAddr,
    /// The link of an unnumbered session. Only a router that cannot do without it is told `address`.
    pub unnumbered: Option<&'static str>,
    pub asn: u32,
    pub password: Option<&'static str>,
    /// The router's own address, for a session of more than one hop.
    pub multihop_from: Option<IpAddr>,
    pub bfd: bool,
    /// The router only waits to be dialled. BIRD also accepts the node again soon after a timer has expired, where by
    /// default it waits for a minute. This is only for tests that let a timer expire.
    pub tuned: bool,
}

impl Neighbour {
    pub fn at(address: IpAddr) -> Self {
        Self { address, unnumbered: None, asn: NODE_AS, password: None, multihop_from: None, bfd: false, tuned: false }
    }
}

/// One route in the router's table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Path {
    pub next_hop: Option<IpAddr>,
    pub as_path: Vec<u32>,
    pub med: Option<u32>,
    pub local_preference: Option<u32>,
    /// Standard and then large, written with colons.
    pub communities: Vec<String>,
}

pub struct Router {
    make: &'static dyn Make,
    pub host: Host,
    pub processes: Vec<Process>,
}

impl Router {
    /// Starts it on the lab's router, and returns once it listens.
    pub fn start(lab: &Lab, make: &'static dyn Make, neighbours: &[Neighbour]) -> Self {
        Self::start_on(lab.router(), lab, make, neighbours)
    }

    pub fn start_on(host: &Host, lab: &Lab, make: &'static dyn Make, neighbours: &[Neighbour]) -> Self {
        let host = host.clone();
        let processes = make.start(lab, &host, neighbours);
        wait_until("the router listens", || make.is_listening(&host));
        Self { make, host, processes }
    }

    pub fn paths(&self, vip: IpAddr) -> Vec<Path> {
        self.make.paths(&self.host, vip)
    }

    #[track_caller]
    pub fn wait_for_path(&self, vip: IpAddr) -> Path {
        wait_for(&format!("the router has a route to {vip}"), || self.paths(vip).pop())
    }

    /// The nodes that are next hops for the VIP, by either of their addresses.
    pub fn announcers(&self, lab: &Lab, vip: IpAddr) -> Vec<Host> {
        let hops: Vec<_> = self.paths(vip).into_iter().filter_map(|path| path.next_hop).collect();
        lab.nodes()
            .into_iter()
            .filter(|node| hops.contains(&node.address()) || hops.contains(&node.address6()))
            .collect()
    }

    /// Waits until exactly these nodes announce each of the lab's VIPs.
    #[track_caller]
    pub fn wait_for_announcers<const N: usize>(&self, lab: &Lab, nodes: [&Host; N]) {
        for &vip in lab.vips() {
            wait_until(&format!("{nodes:?} announce {vip}"), || self.announcers(lab, vip).iter().eq(nodes));
        }
    }

    #[track_caller]
    pub fn wait_for_bfd(&self, sessions: usize) {
        wait_until(&format!("the router has {sessions} BFD sessions"), || {
            self.make.bfd_sessions(&self.host) == sessions
        });
    }

    pub fn kill(self) {
        self.processes.iter().for_each(Process::kill);
    }
}

fn prefix(vip: IpAddr) -> String {
    ipnet::IpNet::from(vip).to_string()
}
