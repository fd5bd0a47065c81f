//! The status of one group.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{BalancerStatus, Instance, OpenStackStatus, Problem, RoutingStatus, routing, seconds};
use crate::clients;
use crate::config::{Group, Store};
use crate::driver::agreement;
use crate::driver::group::{Counters, Snapshot, Transition};
use crate::election::{self, Ineligible, LinkFault, LinkFaultKind, LinkState, Outcome, PeerView};
use crate::health::CheckState;
use crate::http::status::CheckResult;
use crate::net::placement::is_made_up;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupStatus {
    pub name: String,
    pub vips: Vec<IpAddr>,
    pub link: Option<String>,
    /// This node's role.
    pub role: Role,
    pub holder: Option<Holder>,
    /// Why this node does not take a VIP that no vipd holds.
    pub waiting: Option<String>,
    /// `lease` or `quorum`.
    pub require: Option<String>,
    pub check_required: bool,
    /// This node votes, and never holds the VIP.
    pub witness: bool,
    /// The API servers' port, for a control plane.
    pub api_port: Option<u16>,
    pub store: Option<StoreStatus>,
    /// Present with BGP or a routing table. The holder is then this node while it announces, and otherwise unknown.
    pub routing: Option<RoutingStatus>,
    /// Present with `--openstack`.
    pub openstack: Option<OpenStackStatus>,
    /// Present with `--balance`.
    pub balancer: Option<BalancerStatus>,
    pub last_move: Option<LastMove>,
    /// This node's checks, in the order of the settings, once there is a result.
    pub checks: Vec<CheckStatus>,
    /// This node is the first.
    pub nodes: Vec<NodeStatus>,
    pub problems: Vec<Problem>,
    /// Present while the peer port cannot be opened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub awaited_port: Option<u16>,
    pub daemon: Instance,
    /// Why the daemon's last reload failed.
    pub reload_error: Option<String>,
    pub spares: Vec<Instance>,
    pub counters: Counters,
    pub clients: clients::Counts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Holder,
    Claimant,
    Standby,
    /// The node has not been heard for too long to know its role.
    #[default]
    #[serde(other)]
    Silent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ready {
    Yes,
    Unsure,
    No,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    pub name: String,
    pub address: Option<IpAddr>,
    pub this_node: bool,
    pub for_seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoreStatus {
    /// `kubernetes` or `etcd`.
    pub kind: String,
    pub name: String,
    pub answers: bool,
    pub names_this_node: bool,
    pub holder: Option<String>,
    pub term: Option<u64>,
    pub server: Option<String>,
    pub trouble: Option<String>,
    pub trouble_for_seconds: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckStatus {
    pub name: Option<String>,
    /// It has passed, and has not failed `fall` times in a row since.
    pub up: bool,
    pub weight: i16,
    /// What its last run found.
    pub reason: Option<String>,
}

impl From<&CheckState> for CheckStatus {
    fn from(check: &CheckState) -> Self {
        let reason = check.result.as_ref().map(|result| result.reason.clone());
        let is_in_doubt = |result: &CheckResult| matches!(result.outcome, Outcome::Unauthorised | Outcome::Struggling);
        let up = check.is_up && !check.result.as_ref().is_some_and(is_in_doubt);
        Self { name: check.name.clone(), up, weight: check.weight, reason }
    }
}

/// This node's last gain or loss.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastMove {
    /// `gained` or `lost`.
    pub event: String,
    pub reason: String,
    pub seconds_ago: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    /// The address, for a node that has not sent its name.
    pub name: String,
    pub address: Option<IpAddr>,
    pub mac: Option<String>,
    /// A peer's MACs on its other links and ports.
    pub other_macs: Vec<String>,
    pub this_node: bool,
    pub role: Role,
    pub ready: Ready,
    /// Why this node is not ready. Other nodes do not report a reason.
    pub reason: Option<String>,
    pub drained: bool,
    pub priority: Option<u8>,
    /// It takes the VIP from a node of lower priority. A standby says so only once its delay has passed.
    pub preempts: bool,
    pub heard_seconds_ago: Option<f64>,
    /// Peer datagrams pass in both directions.
    pub udp: Option<bool>,
}

impl From<election::Role> for Role {
    fn from(role: election::Role) -> Self {
        match role {
            election::Role::Holder => Self::Holder,
            election::Role::Claimant => Self::Claimant,
            election::Role::Standby => Self::Standby,
        }
    }
}

impl From<election::Readiness> for Ready {
    fn from(readiness: election::Readiness) -> Self {
        match readiness {
            election::Readiness::Ready => Self::Yes,
            election::Readiness::Unsure => Self::Unsure,
            election::Readiness::Failed => Self::No,
        }
    }
}

impl GroupStatus {
    pub fn new(group: &Group, node_name: &str, snapshot: &Snapshot) -> Self {
        let view = &snapshot.view;
        let holder = view.holder.map(|(node, since)| {
            let this_node = view.role == election::Role::Holder;
            Holder {
                name: if this_node { node_name.to_owned() } else { snapshot.name_of(node.address) },
                address: Some(node.address),
                this_node,
                for_seconds: seconds(snapshot.now - since),
            }
        });
        let last_move = snapshot.last_move.map(|(transition, at)| {
            let (event, reason) = match transition {
                Transition::Gained(gain) => ("gained", gain.to_string()),
                Transition::Lost(loss) => ("lost", loss.to_string()),
            };
            LastMove { event: event.into(), reason, seconds_ago: seconds(snapshot.now - at) }
        });
        let require = group.election.require.map(|require| match require {
            election::Require::Lease => "lease".into(),
            election::Require::Quorum => "quorum".into(),
        });
        Self {
            name: group.name.clone(),
            vips: group.election.vips.clone(),
            link: snapshot.link.clone(),
            role: view.role.into(),
            holder,
            waiting: view.waiting.map(|wait| wait.to_string()),
            require,
            check_required: group.election.check_required,
            witness: group.election.witness,
            api_port: group.control_plane().map(|access| access.port),
            store: store(group, snapshot),
            routing: RoutingStatus::new(group, snapshot),
            openstack: None,
            balancer: None,
            last_move,
            checks: snapshot.checks.iter().map(Into::into).collect(),
            nodes: nodes(group, node_name, snapshot),
            problems: [
                problems(group, node_name, snapshot),
                disagreements(group, node_name, snapshot),
                snapshot.routing.as_ref().map(|it| routing::problems(it, &group.election.vips)).unwrap_or_default(),
            ]
            .concat(),
            daemon: Instance::this(),
            awaited_port: snapshot.awaited_port,
            reload_error: None,
            spares: Vec::new(),
            counters: snapshot.counters,
            clients: snapshot.clients,
        }
    }
}

fn store(group: &Group, snapshot: &Snapshot) -> Option<StoreStatus> {
    let state = snapshot.store.as_ref()?;
    Some(StoreStatus {
        kind: if matches!(group.store, Some(Store::Etcd(_))) { "etcd" } else { "kubernetes" }.into(),
        name: state.name.clone(),
        answers: snapshot.view.store_answers,
        names_this_node: snapshot.view.holds_lease,
        holder: state.holder.clone(),
        term: state.term,
        server: state.server.clone(),
        trouble: state.trouble.as_ref().map(|trouble| trouble.why.clone()),
        trouble_for_seconds: state.trouble.as_ref().map(|trouble| seconds(trouble.since.elapsed())),
    })
}

fn nodes(group: &Group, node_name: &str, snapshot: &Snapshot) -> Vec<NodeStatus> {
    let view = &snapshot.view;
    let (me, ready, reason) = match (view.link, view.readiness.into()) {
        (LinkState::NoCarrier, _) => (None, Ready::No, Some("the link is missing or has no carrier".into())),
        (LinkState::NoAddress, _) => (None, Ready::No, Some("the node has no address on the link".into())),
        (LinkState::Up { me, .. }, _) if group.election.witness => {
            (Some(me), Ready::No, Some(Ineligible::Witness.to_string()))
        }
        (LinkState::Up { me, .. }, Ready::Yes) => (Some(me), Ready::Yes, None),
        (LinkState::Up { me, .. }, ready) => (Some(me), ready, snapshot.check_reason.clone()),
    };
    let mut nodes = vec![NodeStatus {
        name: node_name.to_owned(),
        address: me.map(|me| me.address),
        mac: me.filter(|_| group.routed.is_none()).map(|me| me.mac.to_string()),
        other_macs: Vec::new(),
        this_node: true,
        role: view.role.into(),
        ready,
        reason,
        drained: view.drained,
        priority: view.priority,
        preempts: group.routed.is_none() && group.election.preempt_after.is_some(),
        heard_seconds_ago: None,
        udp: None,
    }];
    nodes.extend(view.peers.iter().map(|heard| peer(heard, snapshot)));
    // Without an address of its own, this node cannot tell which of the listed peers it is.
    for &listed in group.election.peers.iter().filter(|_| me.is_some() && group.routed.is_none()) {
        if nodes.iter().all(|node| node.address != Some(listed)) {
            nodes.push(NodeStatus { name: snapshot.name_of(listed), address: Some(listed), ..Default::default() });
        }
    }
    nodes[1..].sort_by_key(|node| node.address);
    nodes
}

fn peer(peer: &PeerView, snapshot: &Snapshot) -> NodeStatus {
    let macs = snapshot.peer_macs.iter().filter(|(mac, _)| *mac == peer.node.mac);
    NodeStatus {
        name: snapshot.name_of(peer.node.address),
        address: Some(peer.node.address),
        mac: Some(peer.node.mac.to_string()),
        other_macs: macs.flat_map(|(_, others)| others).map(ToString::to_string).collect(),
        this_node: false,
        role: if peer.live { peer.report.role.into() } else { Role::Silent },
        ready: if peer.live { peer.report.readiness.into() } else { Ready::Unknown },
        reason: None,
        drained: peer.report.drained,
        priority: Some(peer.report.priority),
        preempts: peer.report.wants,
        heard_seconds_ago: Some(seconds(snapshot.now - peer.last_seen)),
        udp: peer.live.then_some(peer.udp),
    }
}

fn problems(group: &Group, node_name: &str, snapshot: &Snapshot) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut add = |kind, message: String| problems.push(Problem::new(kind, message));
    snapshot.command_obstacles.iter().for_each(|obstacle| add("command", obstacle.clone()));
    for conflict in &snapshot.view.conflicts {
        add("conflict", format!("{}: {conflict}", group.election.vips[usize::from(conflict.vip.0)]));
    }
    for LinkFault { node, kind } in &snapshot.view.link_faults {
        let is_me = matches!(snapshot.view.link, LinkState::Up { me, .. } if me.address == *node);
        let name = if is_me { node_name.to_owned() } else { snapshot.name_of(*node) };
        let problem = match kind {
            LinkFaultKind::Deaf => "receives_nothing",
            LinkFaultKind::Unreachable => "vip_unreachable",
            LinkFaultKind::LostLink(_) => "link_lost",
            LinkFaultKind::EchoesBlocked => "echo_blocked",
        };
        add(problem, format!("{name} {kind}"));
    }
    for (peer, trouble) in &snapshot.rejected_peers {
        add(trouble.name(), format!("{}: {trouble}", snapshot.name_of(*peer)));
    }
    snapshot.pending_reload().into_iter().for_each(|message| add("reload_pending", message));
    if let Some(trouble) = &snapshot.port_error {
        add("peer_port", trouble.clone());
        return problems;
    }
    if matches!(snapshot.view.link, LinkState::Up { me, .. } if is_made_up(me.address))
        && !snapshot.view.peers.is_empty()
    {
        add("no_own_address", "this node has no IPv4 address of its own for peer UDP, so failover is slower".into());
        return problems;
    }
    let is_refused = |address| snapshot.rejected_peers.iter().any(|(peer, _)| *peer == address);
    let blocked = snapshot.view.peers.iter().filter(|peer| peer.live && !peer.udp && !is_refused(peer.node.address));
    let names: Vec<String> = blocked.map(|peer| snapshot.name_of(peer.node.address)).collect();
    if !names.is_empty() {
        let fix = "Failover is slower until the firewall lets the peer port through.";
        add("udp_blocked", format!("peer UDP is blocked between this node and {}. {fix}", names.join(", ")));
    }
    problems
}

fn disagreements(group: &Group, node_name: &str, snapshot: &Snapshot) -> Vec<Problem> {
    let LinkState::Up { me, .. } = snapshot.view.link else { return Vec::new() };
    let is_heard = |address| snapshot.view.peers.iter().any(|it| it.node.address == address && it.live && it.udp);
    let mut problems = Vec::new();
    let mut add = |kind, message: String| problems.push(Problem::new(kind, message));
    for &(peer, digests) in snapshot.peer_digests.iter().filter(|(peer, _)| is_heard(*peer)) {
        let name = snapshot.name_of(peer);
        for (setting, here) in agreement::differences(group, me.address, peer, digests) {
            add("settings_differ", format!("{name} differs from this node in {setting}, which here is {here}"));
        }
        if name == node_name {
            add("same_name", format!("{peer} is called {name} too"));
        }
    }
    problems
}
