//! Services' addresses on a link, with a real API server. The lab's VIPs are those addresses, and no node has a group.
//!
//! An API server takes long to start, so each test is a series of steps that start from what the last one left.

mod installations;
mod links;
mod neighbours;
mod no_udp;
mod one_way;
mod port_filter;
mod spreading;
mod subnets;
mod upnp;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use crate::lab::*;

/// The node that answers for each address.
type Spread = BTreeMap<IpAddr, Host>;

/// A cluster with six dual-stack Services, in which no daemon runs yet.
fn cluster() -> Cluster {
    let pairs = Vec::from_iter((130..136).map(|number| [ipv4(number), ipv6(number)]));
    let cluster = Lab::with_nodes(["a", "b", "c"]).vips(pairs.concat()).ask_every(millis(50)).cluster_for_services();
    for (number, pair) in pairs.iter().enumerate() {
        cluster.add_service(&format!("web-{number}"), pair);
    }
    cluster
}

type Step = fn(&Cluster);

fn run_steps(cluster: &Cluster, steps: &[(&str, Step)]) {
    for (name, step) in steps {
        cluster.lab.note(format!("=== {}", name.replace('_', " ")));
        step(cluster);
    }
}

macro_rules! steps {
    ($cluster:expr; $($step:ident),* $(,)?) => { super::run_steps($cluster, &[$((stringify!($step), $step)),*]) };
}
use steps;

/// Those of the lab's addresses for which one node alone answers now.
fn spread(lab: &Lab) -> Spread {
    let since = Instant::now();
    lab.vips().first().into_iter().chain(lab.vips().last()).for_each(|vip| drop(lab.answerers(*vip)));
    let rounds = lab.observer().rounds_since(since);
    let holder = |vip: &IpAddr| {
        let round = rounds.iter().rfind(|round| round.vip == *vip)?;
        Some((*vip, lab.nodes().into_iter().find(|node| round.answerers == [node.mac()])?))
    };
    lab.vips().iter().filter_map(holder).collect()
}

/// The node that alone has this address, on a link where the observer is not.
fn sole_holder(lab: &Lab, address: IpAddr) -> Option<Host> {
    let mut nodes = lab.nodes();
    nodes.retain(|node| node.has_address(address));
    nodes.pop().filter(|_| nodes.is_empty())
}

fn share(spread: &Spread, node: &Host) -> usize {
    spread.values().filter(|holder| *holder == node).count()
}

/// Waits until the nodes have this many addresses each, in the order of their names.
#[track_caller]
fn wait_for_shares(lab: &Lab, shares: [usize; 3]) -> Spread {
    wait_for(&format!("the nodes have {shares:?} addresses"), || {
        Some(spread(lab)).filter(|spread| lab.each_node().map(|node| share(spread, &node)) == shares)
    })
}

/// Waits until every address is on one node, and none on this.
#[track_caller]
fn wait_until_all_leave(lab: &Lab, node: &Host) -> Spread {
    wait_for(&format!("every address is on another node than {node}"), || {
        Some(spread(lab)).filter(|spread| spread.len() == lab.vips().len() && share(spread, node) == 0)
    })
}

/// Waits until this node is one of `count` members, with nothing on its way.
#[track_caller]
fn wait_until_settled(node: &Host, count: usize) {
    wait_until(&format!("{node} is settled among {count} nodes"), || {
        let status = node.services_status();
        status["settled"] == true && status["waiting"].is_null() && status["nodes"].as_array().unwrap().len() == count
    });
}

/// Asks until every node has four addresses, as one that has only just joined is assigned nothing.
#[track_caller]
fn rebalance(lab: &Lab, node: &Host) -> Spread {
    lab.nodes().iter().for_each(|node| wait_until_settled(node, 3));
    wait_until("the rebalance is even", || {
        node.vipd(["move", "--rebalance"]).expect_success() == "rebalanced 12 addresses: each node has 4\n"
    });
    wait_for_shares(lab, [4, 4, 4])
}

fn leader(lab: &Lab, ask: &Host) -> Host {
    wait_for("there is a leader", || {
        let nodes = ask.services_status()["nodes"].take();
        Some(lab.node(nodes.as_array()?.iter().find(|node| node["dealer"] == true)?["name"].as_str()?))
    })
}

/// Each address has had its node, and no other, at every question since then, unless that node is `lost`.
#[track_caller]
fn assert_stayed(lab: &Lab, spread: &Spread, lost: Option<&Host>, since: Instant) {
    lab.answerers(lab.vips()[0]);
    for Round { vip, answerers, asked } in lab.observer().rounds_since(since) {
        if let Some(node) = spread.get(&vip).filter(|node| Some(*node) != lost) {
            assert_eq!(answerers, [node.mac()], "{vip} was not on {node} after {:?}", asked - since);
        }
    }
}

/// The client never checks a MAC that it has learnt, so after a move this shows that the announcements came.
#[track_caller]
fn assert_clients_reach(lab: &Lab, spread: &Spread) {
    let clients = Vec::from_iter(spread.iter().map(|(address, node)| (lab.client().watching(*address), node)));
    clients.iter().for_each(|(client, node)| client.wait_until_served_by(node));
}
