//! Building a lab, and limiting how many exist at once.

use std::env;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::{
    CLIENT, FIRST_NODE, Lab, OBSERVER, Observer, PidNamespace, ROUTER, Tap, Timeline, VIP, World, ipv4, ipv6, millis,
};

/// A lab that has yet to be built.
pub struct Plan {
    nodes: Vec<String>,
    vips: Vec<IpAddr>,
    flags: Vec<String>,
    ask_every: Duration,
}

impl Plan {
    pub(super) fn new(nodes: Vec<String>) -> Self {
        Self { nodes, vips: vec![VIP], flags: Vec::new(), ask_every: millis(20) }
    }

    /// The addresses that the daemons keep and the observer asks for.
    pub fn vips(mut self, vips: impl IntoIterator<Item = IpAddr>) -> Self {
        self.vips = vips.into_iter().collect();
        self
    }

    /// More flags for every `vipd run`.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.flags.extend(flags.into_iter().map(Into::into));
        self
    }

    /// Lists every node in `--peers`. Call it after [`Plan::vips`]. The key is the lab's file `key`.
    pub fn peers(self) -> Self {
        let address = if self.vips.iter().any(IpAddr::is_ipv4) { ipv4 } else { ipv6 };
        let peers: Vec<_> = (FIRST_NODE..).take(self.nodes.len()).map(|number| address(number).to_string()).collect();
        self.flags(["--peers", &peers.join(","), "--key-file", "key"])
    }

    pub fn quorum(self) -> Self {
        self.peers().flags(["--require", "quorum"])
    }

    /// How often the observer asks who has each VIP.
    pub fn ask_every(mut self, period: Duration) -> Self {
        self.ask_every = period;
        self
    }

    /// Builds the network and starts vipd on every node.
    pub fn start(self) -> Lab {
        let lab = self.build();
        lab.start_all();
        lab
    }

    /// Builds the network and starts nothing.
    pub fn build(self) -> Lab {
        let permit = Permit::take();
        let world = Arc::new(World {
            vips: self.vips,
            flags: self.flags,
            hosts: Mutex::default(),
            processes: PidNamespace::new(),
            timeline: Timeline::new(),
            directory: tempfile::Builder::new().prefix("vipd-lab-").tempdir().unwrap(),
        });

        let switch = world.add_host("switch", None);
        switch.sysctl("net/ipv6/conf/default/disable_ipv6", "1");
        switch.ip("link add name br0 up type bridge mcast_snooping 0");
        switch.nft("add table bridge lab; add chain bridge lab faults { type filter hook forward priority 0; }");
        let tap = Tap::start(&switch);

        let [router, client, observer] =
            [("router", ROUTER), ("client", CLIENT), ("observer", OBSERVER)].map(|(name, number)| {
                let host = world.add_host(name, Some(number));
                host.sysctl("net/ipv6/conf/default/accept_dad", "0");
                host.plug_into(&switch);
                host
            });
        client.trust_neighbours_for_ever();
        router.sysctl("net/ipv4/ip_forward", "1");
        router.sysctl("net/ipv6/conf/all/forwarding", "1");

        let observer = Observer::start(&observer, self.ask_every);
        let lab = Lab { world, switch, router, client, observer, tap, _permit: permit };
        lab.write("key", "a key that protects nothing but this lab");
        for name in &self.nodes {
            lab.add_node(name);
        }
        lab
    }
}

/// Leave for one lab to exist. Labs mostly wait, but too many at once would stall each other's daemons.
pub(super) struct Permit;

static DEFAULT_LIMIT: AtomicUsize = AtomicUsize::new(16);
static IN_USE: Mutex<usize> = Mutex::new(0);
static FREED: Condvar = Condvar::new();

/// Changes how many labs may exist at once, unless `LAB_LIMIT` says.
pub fn allow_labs(count: usize) {
    DEFAULT_LIMIT.store(count, Ordering::Relaxed);
}

impl Permit {
    fn take() -> Self {
        let limit = env::var("LAB_LIMIT")
            .map_or(DEFAULT_LIMIT.load(Ordering::Relaxed), |limit| limit.parse().expect("LAB_LIMIT must be a number"));
        *FREED.wait_while(IN_USE.lock().unwrap(), |taken| *taken >= limit).unwrap() += 1;
        Self
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        *IN_USE.lock().unwrap() -= 1;
        FREED.notify_one();
    }
}
