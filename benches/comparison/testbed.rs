//! A lab of three nodes that is used for trial after trial, and the API server that all such labs share.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use crate::lab::{API_PORT, Cluster, Host, Lab, VIP, millis};

/// How often the observer asks, and so the resolution of what it measures.
pub const ASK_EVERY: Duration = millis(10);

/// A real kube-apiserver and etcd, in a lab of their own.
pub struct Api {
    pub cluster: Cluster,
    /// A kubeconfig for clients, which names the VIP as its server.
    pub admin_through_vip: String,
    kubeconfig: String,
    uplinks: AtomicU8,
}

impl Api {
    pub fn start() -> Self {
        let cluster = Lab::with_nodes([""; 0]).cluster();
        cluster.lab.observer().pause();
        cluster.start_api(cluster.lab.router());
        cluster.grant(Cluster::kube_vip_rules());
        let kubeconfig = cluster.write_kubeconfig("vip.conf", "vip", cluster.lab.router().address());
        let admin_through_vip = cluster.write_kubeconfig("admin.conf", "admin", VIP);
        Self { cluster, admin_through_vip, kubeconfig, uplinks: AtomicU8::new(0) }
    }

    /// Makes the server answer at the lab's router, and on each node's loopback as if it ran there.
    /// Returns the address that the lab's requests come from.
    fn serve(&self, lab: &Lab) -> Ipv4Addr {
        let number = self.uplinks.fetch_add(1, Ordering::Relaxed);
        let [server, source] = [1, 2].map(|last| Ipv4Addr::new(198, 18, number, last));
        let (host, link) = (self.cluster.lab.router(), format!("lab{number}"));
        lab.cable((lab.router(), "api"), (host, &link));
        host.ip(&format!("address add {server}/24 dev {link}"));
        lab.router().ip(&format!("address add {source}/24 dev api"));

        let router = lab.router().address();
        let forward = |hook, from, to| {
            format!(
                "table ip api {{
                    chain to {{ type nat hook {hook} priority -100; ip daddr {from} tcp dport {API_PORT} dnat to {to}; }}
                    chain from {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
                }}"
            )
        };
        lab.router().nft(&forward("prerouting", router, server.into()));
        for node in lab.nodes() {
            node.sysctl("net/ipv4/conf/eth0/route_localnet", "1");
            node.nft(&forward("output", Ipv4Addr::LOCALHOST.into(), router));
        }
        source
    }
}

pub struct Testbed<'a> {
    pub lab: Lab,
    api: Option<(&'a Api, Ipv4Addr)>,
}

impl<'a> Testbed<'a> {
    pub fn build(api: Option<&'a Api>) -> Self {
        let lab = Lab::with_nodes(["a", "b", "c"]).ask_every(ASK_EVERY).build();
        // Unlike the tests' client, this one checks a doubtful MAC as Linux does by default.
        lab.client().sysctl("net/ipv4/neigh/eth0/delay_first_probe_time", "5");
        Self { api: api.map(|api| (api, api.serve(&lab))), lab }
    }

    pub fn kubeconfig(&self) -> &str {
        &self.api.expect("no API server was started").0.kubeconfig
    }

    /// How many requests the API server has had from this lab.
    pub fn api_requests(&self) -> usize {
        let Some((api, source)) = self.api else { return 0 };
        api.cluster.requests().iter().filter(|request| request["sourceIPs"][0] == source.to_string()).count()
    }

    /// Leaves the lab with no fault, no daemon and no VIP.
    pub fn reset(&self) {
        let nodes = self.lab.nodes();
        nodes.iter().for_each(Host::kill_everything);
        nodes.iter().for_each(Host::power_on);
        self.lab.heal();
        self.lab.client().ip("neighbour flush dev eth0");
    }
}
