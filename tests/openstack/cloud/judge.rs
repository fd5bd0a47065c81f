//! Who has a project's VIPs: as the servers, OVN's database and the client behind the router each see it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use super::rest::id_of;
use super::{Project, Server};
use crate::lab::{Client, millis, secs, wait_for, wait_for_within, wait_until};

/// Binding needs no Neutron, and a longer wait would let a periodic announcement make up for a missing one.
const BINDING_TIMEOUT: Duration = secs(30);

/// Needs no API once it is made.
pub struct Judge<'a> {
    project: &'a Project,
    vips: Vec<Vip>,
}

struct Vip {
    address: IpAddr,
    port: String,
    client: Client,
}

impl Project {
    /// Starts the client's datagrams to each VIP. The VIPs must have their ports.
    pub fn judge(&self) -> Judge<'_> {
        let watch = |&address| Vip {
            address,
            port: id_of(&self.port_with(address).unwrap_or_else(|| panic!("{address} has no port"))),
            client: self.client().watching_every(address, millis(20)),
        };
        Judge { project: self, vips: self.lab.vips().iter().map(watch).collect() }
    }

    /// Waits until one server alone has the first VIP, and it and every other running daemon hear each other.
    #[track_caller]
    pub fn settle(&self) -> Server {
        wait_for("one server holds the VIP, and the others follow it", || {
            let (holders, standbys): (Vec<_>, Vec<_>) =
                self.servers().into_iter().partition(|server| server.has_address(self.lab.vips()[0]));
            let [holder] = <[Server; 1]>::try_from(holders).ok()?;
            let follows = |standby: &Server| standby.hears(&holder, "holder") && holder.hears(standby, "standby");
            (holder.has_daemon() && standbys.iter().filter(|it| it.has_daemon()).all(follows)).then_some(holder)
        })
    }
}

impl Judge<'_> {
    /// OVN binds each VIP's port to this server, and the client's datagrams and new connections reach it.
    #[track_caller]
    pub fn assert_served_by(&self, server: &Server) {
        self.assert_bound_within(BINDING_TIMEOUT, server);
        for Vip { address, client, .. } in &self.vips {
            client.wait_until_served_by(server);
            let reached = self.project.client().connect(*address).map(|connection| connection.server);
            assert_eq!(reached.as_ref(), Some(&server.host), "a connection to {address}");
        }
    }

    #[track_caller]
    pub fn assert_bound_within(&self, timeout: Duration, server: &Server) {
        for Vip { address, port, .. } in &self.vips {
            wait_for_within(timeout, &format!("OVN binds {address} to {server}"), || {
                (self.project.cloud.ovn.binding(port, "virtual_parent") == server.port).then_some(())
            });
        }
    }

    #[track_caller]
    pub fn wait_until_virtual(&self) {
        for Vip { address, port, .. } in &self.vips {
            let is_virtual = || self.project.cloud.ovn.binding(port, "type") == "virtual";
            wait_until(&format!("the port of {address} is virtual"), is_virtual);
        }
    }

    /// OVN may bind each VIP to every server of the project, and to no other port.
    pub fn has_every_parent(&self) -> bool {
        let servers = BTreeSet::from_iter(self.project.servers().into_iter().map(|server| server.port));
        self.vips.iter().all(|vip| self.project.cloud.ovn.parents(&vip.port) == servers)
    }

    /// Leaves this server as each VIP's only parent. A race in Neutron does that, but too rarely for a test.
    pub fn lose_parents_except(&self, server: &Server) {
        self.vips.iter().for_each(|vip| self.project.cloud.ovn.set_parent(&vip.port, &server.port));
    }

    /// How often OVN has bound a VIP to this server.
    pub fn claims_by(&self, server: &Server) -> usize {
        self.vips.iter().map(|vip| self.project.cloud.ovn.claims(&vip.port, &server.port)).sum()
    }

    /// The client has been answered by this server and no other since then.
    #[track_caller]
    pub fn assert_served_only_by(&self, server: &Server, since: Instant) {
        for Vip { address, client, .. } in &self.vips {
            client.wait_until_served_by(server);
            assert_eq!(client.servers_since(since), std::slice::from_ref(&server.host), "the servers of {address}");
        }
    }

    pub fn longest_outage_since(&self, since: Instant) -> Duration {
        self.vips.iter().map(|vip| vip.client.outage_since(since).length).max().unwrap_or_default()
    }
}

impl Drop for Judge<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            for Vip { address, port, .. } in &self.vips {
                eprintln!("--- OVN's port for {address} ---\n{}", self.project.cloud.ovn.describe(port));
            }
            for server in self.project.servers() {
                eprintln!("{server} has the port {}", server.port);
            }
        }
    }
}
