//! A small network that exists only while a test runs. Start at [`Lab::with_nodes`].
//!
//! ```text
//!   nodes .11, .12, ...     router .1     client .2     observer .224 to .239
//!      |                       |             |             |
//!   ---+-----------------------+-------------+-------------+---  br0, in the switch's namespace
//! ```
//!
//! Each host has `eth0` in 192.0.2.0/24 and 2001:db8::/64, and the switch's port bears the host's name.
//! No route leads out, and nothing has a name outside the test process, so nothing can be left behind.

mod api_client;
mod assertions;
mod client;
mod cluster;
mod crowd;
mod daemon;
mod dhcp;
mod etcd;
mod faults;
mod frames;
mod gateways;
mod host;
mod idle_client;
mod informer;
mod kube_vip;
mod lans;
mod load_balancers;
pub mod manual;
mod namespace;
mod observer;
mod pki;
mod plan;
mod pods;
mod process;
mod random;
mod scale;
mod scanner;
mod service;
mod sites;
mod sockets;
mod tap;
mod timeline;
mod usage;
mod wait;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{env, fs, thread};

pub use api_client::{ApiCalls, ApiClient, ApiConnection};
pub use assertions::FRAME_BUDGET;
pub use client::{Client, Connection, Outage};
pub use cluster::{API_PORT, Cluster, LEASE, allow_clusters, kubernetes_program};
pub use crowd::{CROWD, Crowd};
pub use daemon::vipd_path;
pub use dhcp::{DhcpServer, ServerLease};
pub use etcd::Etcd;
pub use frames::{Frame, Kind, PacketSocket};
pub use gateways::{Gateways, LAN, WAN, WAN_VIP};
pub use host::{Host, find_program};
pub use idle_client::{IdleClient, Session, TcpServer, assert_served_in_turn};
pub use informer::Informer;
pub use kube_vip::{Configuration, Manager};
pub use load_balancers::{SERVICES, SLICES, load_balancer, with_client_ports};
pub use observer::{Observer, Round};
pub use pki::Authority;
pub use plan::{Plan, allow_labs};
pub use pnet::util::MacAddr;
pub use pods::Pod;
pub use process::{DAEMON_NICENESS, Finished, Process, Signal};
pub use random::Random;
pub use scale::DESCRIPTOR_LIMIT;
pub use scanner::Scanner;
pub use service::{CHECK_SERVICE, Service};
pub use sites::{Site, Tracking};
pub use sockets::{OpenSockets, Registry, tcp_socket};
pub use wait::{TIMEOUT, Ticker, millis, secs, wait_for, wait_for_within, wait_until};

use namespace::PidNamespace;
use tap::Tap;
use timeline::Timeline;

pub const VIP: IpAddr = ipv4(100);
pub const VIP6: IpAddr = ipv6(100);

/// The lab's IPv4 address that ends in `number`.
pub const fn ipv4(number: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, number))
}

/// The lab's IPv6 address that ends in `number`.
pub const fn ipv6(number: u8) -> IpAddr {
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number as u16))
}

const ROUTER: u8 = 1;
const CLIENT: u8 = 2;
const FIRST_NODE: u8 = 11;
const OBSERVER: u8 = 224;

pub struct Lab {
    // The threads of these two end before the world does.
    observer: Observer,
    tap: Tap,
    world: Arc<World>,
    switch: Host,
    router: Host,
    client: Host,
    _permit: plan::Permit,
}

/// What a lab's hosts share.
struct World {
    vips: Vec<IpAddr>,
    /// Every daemon's flags besides `--vip`.
    flags: Vec<String>,
    hosts: Mutex<Vec<Host>>,
    processes: PidNamespace,
    timeline: Timeline,
    directory: tempfile::TempDir,
}

impl World {
    fn hosts(&self) -> Vec<Host> {
        self.hosts.lock().unwrap().clone()
    }

    fn host(&self, name: &str) -> Host {
        self.hosts().into_iter().find(|host| host.name() == name).unwrap_or_else(|| panic!("no host is called {name}"))
    }

    fn add_host(self: &Arc<Self>, name: &str, number: Option<u8>) -> Host {
        let host = Host::new(Arc::downgrade(self), name, number);
        self.hosts.lock().unwrap().push(host.clone());
        host
    }
}

impl Lab {
    /// Plans a lab whose nodes will run `vipd run --vip 192.0.2.100`.
    pub fn with_nodes(names: impl IntoIterator<Item = impl Into<String>>) -> Plan {
        Plan::new(names.into_iter().map(Into::into).collect())
    }

    pub fn vips(&self) -> &[IpAddr] {
        &self.world.vips
    }

    /// Any host, by name.
    pub fn node(&self, name: &str) -> Host {
        self.world.host(name)
    }

    /// The nodes on the bridge, in the order of their addresses.
    pub fn nodes(&self) -> Vec<Host> {
        self.world.hosts().into_iter().filter(Host::is_node).collect()
    }

    /// The nodes, for `let [a, b, c] = lab.each_node()`.
    pub fn each_node<const N: usize>(&self) -> [Host; N] {
        self.nodes().try_into().expect("the lab has another number of nodes")
    }

    pub fn nodes_other_than(&self, node: &Host) -> Vec<Host> {
        self.nodes().into_iter().filter(|other| other != node).collect()
    }

    /// The host with the bridge, `br0`.
    pub fn switch(&self) -> &Host {
        &self.switch
    }

    /// Every other host's default gateway. It forwards.
    pub fn router(&self) -> &Host {
        &self.router
    }

    pub fn client(&self) -> &Host {
        &self.client
    }

    pub fn observer(&self) -> &Observer {
        &self.observer
    }

    /// Plugs one more node into the bridge. It runs nothing yet.
    pub fn add_node(&self, name: &str) -> Host {
        let node = self.world.add_host(name, Some(FIRST_NODE + self.nodes().len() as u8));
        node.plug_into(&self.switch);
        node
    }

    /// Makes a host with only a loopback link, for [`Lab::cable`] to build another topology from.
    pub fn add_host(&self, name: &str) -> Host {
        self.world.add_host(name, None)
    }

    /// Joins two hosts by a new link at each. The links are up and have no addresses.
    pub fn cable(&self, (near, near_link): (&Host, &str), (far, far_link): (&Host, &str)) {
        near.ip(&format!("link add name {near_link} up type veth peer name {far_link} netns {}", far.namespace_path()));
        far.ip(&format!("link set dev {far_link} up"));
    }

    /// A path in the lab's own temporary directory, which all its hosts see.
    pub fn path(&self, name: &str) -> PathBuf {
        self.world.directory.path().join(name)
    }

    /// Writes or replaces a file in the lab's directory at one stroke, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let (draft, path) = (self.path(&format!("{name}.draft")), self.path(name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, contents).unwrap();
        fs::rename(&draft, &path).unwrap();
        path.display().to_string()
    }

    /// Adds a line to the timeline that a failure prints.
    pub fn note(&self, text: impl Into<String>) {
        self.world.timeline.note("lab", text);
    }

    /// Every ARP and NDP frame that reached the switch, except the observer's questions and their answers.
    pub fn frames(&self) -> Vec<Frame> {
        self.tap.frames()
    }

    /// Makes [`Lab::frames`], and so the frame budget, start again from now.
    pub fn forget_frames(&self) {
        self.tap.forget();
    }

    /// The part of the timeline that begins then.
    pub fn timeline_since(&self, since: Instant) -> String {
        self.world.timeline.since(since).to_string()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for host in self.world.hosts() {
            host.kill_everything();
        }
        if thread::panicking() || env::var_os("LAB_LOG").is_some() {
            eprintln!("{}", self.world.timeline);
        }
    }
}
