//! Waiting until a lab has recovered from a fault, so that the next one is the only one.

use std::net::SocketAddr;
use std::time::Instant;

use serde_json::Value;

use super::setup::Store;
use super::testbed::{Flow, Testbed};
use crate::lab::*;

impl Testbed {
    /// Waits until every node could take over, and each flow is served by a node that may serve it.
    pub fn settle(&self) {
        let lab = self.lab();
        if let Some(router) = &self.router {
            router.wait_for_announcers(lab, lab.each_node::<3>().each_ref());
            router.wait_for_bfd(3);
        } else if self.setup.services {
            wait_until("the nodes agree on the Services", || lab.nodes().iter().all(is_member));
        } else {
            wait_until("the nodes are ready, and agree on the holder", || {
                lab.holder().is_some_and(|holder| lab.nodes().iter().all(|node| follows(node, &holder)))
            });
        }
        for flow in &self.flows {
            let now = Instant::now();
            wait_until(&format!("the client is served by the node that has {}", flow.vip), || {
                let server = flow.client.server_since(now);
                server.is_some() && (self.setup.bgp || server == lab.holder_of(flow.vip))
            });
        }
        if self.setup.store == Some(Store::ControlPlane) {
            self.wait_until_balanced();
        }
    }

    /// Gives each node its share of the Services' addresses again, as otherwise the next faults would hit none.
    pub fn rebalance(&self) {
        let (lab, share) = (self.lab(), self.setup.vips.len() / 3);
        let node = lab.node("a");
        wait_until("each node has its share", || {
            let nodes = node.services_status()["nodes"].take();
            let is_even = nodes.as_array().is_some_and(|nodes| nodes.iter().all(|member| member["held"] == share));
            if !is_even {
                node.vipd(["move", "--rebalance"]);
            }
            is_even
        });
        self.settle();
    }

    /// The host that answered each flow last.
    pub fn servers_since(&self, since: Instant) -> Vec<Host> {
        let server = |flow: &Flow| {
            wait_for(&format!("the client is served at {}", flow.vip), || flow.client.server_since(since))
        };
        self.flows.iter().map(server).collect()
    }

    /// A request to the VIP reaches an API server through the holder's balancer.
    fn wait_until_balanced(&self) {
        let (lab, address) = (self.lab(), SocketAddr::new(self.setup.vips[0], API_PORT));
        let (holder, client) = (lab.wait_for_holder(), ApiClient::new(lab.client(), address, &lab.path("ca.crt")));
        let accepted = || holder.status()["groups"][0]["balancer"]["counters"]["accepted"].as_u64().unwrap();
        wait_until("the balancer relays a request", || {
            let before = accepted();
            client.connect().and_then(|mut connection| ApiClient::request(&mut connection)).is_ok()
                && accepted() > before
        });
    }
}

/// The node hears the other two by UDP, finds all ready, and takes this one for the holder, as its store does.
fn follows(node: &Host, holder: &Host) -> bool {
    let group = node.status()["groups"][0].take();
    let is_in_order = |other: &&Value| {
        let is_holder = if other["this_node"] == true { node == holder } else { other["name"] == holder.name() };
        other["role"] == if is_holder { "holder" } else { "standby" }
            && other["ready"] == "yes"
            && other["drained"] == false
            && other["udp"] != false
    };
    let store = &group["store"];
    group["nodes"].as_array().is_some_and(|nodes| nodes.iter().filter(is_in_order).count() == 3)
        && (store.is_null() || (store["answers"] == true && store["holder"] == holder.name()))
}

/// The node is one of three members, reaches the API, and knows of no address that is moving.
fn is_member(node: &Host) -> bool {
    let status = node.services_status();
    status["settled"] == true
        && status["waiting"].is_null()
        && status["trouble"].is_null()
        && status["nodes"].as_array().is_some_and(|nodes| nodes.len() == 3)
}
