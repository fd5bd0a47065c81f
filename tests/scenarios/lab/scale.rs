//! Many groups on one link, and nodes that have many routes, links or addresses of their own.

use std::net::{IpAddr, Ipv4Addr};

use super::{Host, Lab, Process, vipd_path};

/// The usual limit on a service's open descriptors.
pub const DESCRIPTOR_LIMIT: usize = 1024;

impl Lab {
    /// Adds 198.18.0.0/16 to the nodes' link, and plans `count` groups of `size` VIPs in it. It returns each group's
    /// VIPs. The observer does not ask for them, so use a [`Scanner`](super::Scanner).
    pub fn add_groups(&self, count: usize, size: usize) -> Vec<Vec<IpAddr>> {
        for (node, number) in self.nodes().iter().zip(1..) {
            node.ip(&format!("address add 198.18.0.{number}/16 dev eth0"));
        }
        let vips = Vec::from_iter(addresses_from(Ipv4Addr::new(198, 18, 1, 0), count * size));
        let groups = Vec::from_iter(vips.chunks(size).map(<[_]>::to_vec));
        let entries = groups.iter().map(|vips| format!("  - vip: {vips:?}\n"));
        self.write("groups.yaml", format!("groups:\n{}", String::from_iter(entries)));
        groups
    }
}

impl Host {
    /// Starts vipd with the groups of [`Lab::add_groups`], under [`DESCRIPTOR_LIMIT`].
    pub fn start_groups(&self) -> Process {
        let mut command = self.command("prlimit");
        command.arg(format!("--nofile={DESCRIPTOR_LIMIT}")).arg(vipd_path());
        self.start_daemon(command.args(["run", "--config", "groups.yaml"]))
    }

    /// Adds host routes, as a router's daemon does.
    pub fn add_routes(&self, count: usize) {
        let destinations = addresses_from(Ipv4Addr::new(10, 0, 0, 0), count);
        self.ip(&String::from_iter(destinations.map(|address| format!("route add {address}/32 dev eth0\n"))));
    }

    /// Adds links that lead to another host, as a CNI does for each pod.
    pub fn add_links(&self, count: usize, far: &Host) {
        let namespace = far.namespace_path();
        let add =
            |number| format!("link add name pod{number} up type veth peer name {self}{number} netns {namespace}\n");
        self.ip(&String::from_iter((0..count).map(add)));
        far.ip(&String::from_iter((0..count).map(|number| format!("link set dev {self}{number} up\n"))));
    }

    /// Adds addresses to a link that is down, as kube-proxy does in IPVS mode.
    pub fn add_addresses(&self, count: usize) {
        self.ip("link add name kube-ipvs0 type bridge");
        let addresses = addresses_from(Ipv4Addr::new(10, 96, 0, 0), count);
        self.ip(&String::from_iter(addresses.map(|address| format!("address add {address}/32 dev kube-ipvs0\n"))));
    }
}

fn addresses_from(first: Ipv4Addr, count: usize) -> impl Iterator<Item = IpAddr> {
    (first.to_bits()..).take(count).map(|bits| Ipv4Addr::from_bits(bits).into())
}
