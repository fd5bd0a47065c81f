//! One lab of the soak, with its servers, its daemons and its client.

use std::collections::HashMap;
use std::net::IpAddr;

use super::flood::flood;
use super::setup::{Setup, Store};
use crate::lab::*;
use crate::routed::router::{Bird, Neighbour, Router};

/// Enough flows to each routed address that most nodes have one.
const ROUTED_FLOWS: usize = 3;

pub struct Testbed {
    pub setup: &'static Setup,
    pub flows: Vec<Flow>,
    /// What the nodes' checks connect to, by the nodes' names.
    pub checked: HashMap<String, Service>,
    pub router: Option<Router>,
    _flood: Option<Ticker>,
    servers: Servers,
}

/// Datagrams from one port of the client to one address, 100 a second.
pub struct Flow {
    pub vip: IpAddr,
    pub client: Client,
}

enum Servers {
    None(Lab),
    Etcd(Lab, Etcd),
    Kubernetes(Cluster),
}

impl Testbed {
    pub fn start(setup: &'static Setup, random: Random) -> Self {
        let servers = Servers::start(setup);
        let lab = servers.lab();
        let (client, copies) = if setup.bgp {
            (lab.add_host_behind(lab.router(), "far"), ROUTED_FLOWS)
        } else {
            (lab.client().clone(), 1)
        };
        let flow = |vip| Flow { vip, client: client.watching(vip) };
        let checked = lab.nodes().into_iter().filter(|_| setup.check).map(|node| (node.to_string(), node.serve()));
        let testbed = Self {
            setup,
            flows: setup.vips.repeat(copies).into_iter().map(flow).collect(),
            checked: checked.collect(),
            router: setup.bgp.then(|| start_router(lab)),
            _flood: setup.flood.then(|| flood(lab, random)),
            servers,
        };
        testbed.lab().nodes().iter().for_each(|node| drop(testbed.start_daemon(node)));
        testbed
    }

    pub fn lab(&self) -> &Lab {
        self.servers.lab()
    }

    pub fn start_daemon(&self, node: &Host) -> Process {
        let flags = self.setup.flags();
        let words = flags.split_whitespace().map(String::from);
        match &self.servers {
            _ if self.setup.services => node.start_services(&flags),
            Servers::Etcd(_, etcd) => node.start_with(words.chain(etcd.vipd_flags())),
            _ => node.start_with(words),
        }
    }

    pub fn etcd(&self) -> Process {
        match &self.servers {
            Servers::Etcd(lab, etcd) | Servers::Kubernetes(Cluster { lab, etcd, .. }) => etcd.member(lab.router()),
            Servers::None(_) => panic!("this lab has no etcd"),
        }
    }

    /// The API server that this node uses first.
    pub fn api_server(&self, node: &Host) -> Process {
        let Servers::Kubernetes(cluster) = &self.servers else { panic!("this lab has no API server") };
        cluster.api(if self.setup.store == Some(Store::ControlPlane) { node } else { cluster.lab.router() })
    }
}

impl Servers {
    fn start(setup: &Setup) -> Self {
        // Nobody answers the observer for a routed address.
        let period = if setup.bgp { secs(60) } else { millis(20) };
        let plan = Lab::with_nodes(["a", "b", "c"]).vips(setup.vips.iter().copied()).ask_every(period);
        match setup.store {
            None => Self::None(plan.build()),
            Some(Store::Etcd) => {
                let lab = plan.build();
                let etcd = Etcd::start(std::slice::from_ref(lab.router()), &[]);
                Self::Etcd(lab, etcd)
            }
            Some(Store::ApiServer) => {
                let cluster = plan.cluster_for_services();
                for (number, pair) in setup.vips.chunks(2).enumerate().filter(|_| setup.services) {
                    cluster.add_service(&format!("web-{number}"), pair);
                }
                Self::Kubernetes(cluster)
            }
            Some(Store::ControlPlane) => {
                let cluster = plan.cluster();
                for node in cluster.lab.nodes() {
                    cluster.start_api(&node);
                    cluster.add_node_object(&node);
                }
                cluster.grant(Cluster::kube_vip_rules());
                cluster.write_kubeconfig("vip.conf", "vip", setup.vips[0]);
                Self::Kubernetes(cluster)
            }
        }
    }

    fn lab(&self) -> &Lab {
        let (Self::None(lab) | Self::Etcd(lab, _) | Self::Kubernetes(Cluster { lab, .. })) = self;
        lab
    }
}

/// It spreads the flows by their ports.
fn start_router(lab: &Lab) -> Router {
    const PASSWORD: &str = "a password for this lab";
    lab.write("bgp-password", PASSWORD);
    for family in ["ipv4", "ipv6"] {
        lab.router().sysctl(&format!("net/{family}/fib_multipath_hash_policy"), "1");
    }
    let neighbour =
        |node: Host| Neighbour { password: Some(PASSWORD), bfd: true, tuned: true, ..Neighbour::at(node.address()) };
    let router = Router::start(lab, &Bird, &Vec::from_iter(lab.nodes().into_iter().map(neighbour)));
    // A real router does not share its cores with a dozen labs.
    router.processes.iter().for_each(Process::raise_priority);
    router
}
