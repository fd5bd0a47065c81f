//! The status of the Services.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Problem, RoutingStatus, routing};
use crate::clients;
use crate::driver::services::{Counters, Plan, Snapshot};
use crate::election::assign::Location;
use crate::net::sys::boot_time;
use crate::services::{PoolReport, Report, ServiceReport};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServicesStatus {
    /// Another instance on this node serves the Services, and this one waits.
    pub spare: bool,
    /// Why this node can announce nothing.
    pub waiting: Option<String>,
    /// The link on which the election runs, or that of routed addresses.
    pub link: Option<String>,
    pub drained: bool,
    /// The Node is excluded from load balancers.
    pub excluded: bool,
    /// Why it is excluded, or else why it announces only what no other node may.
    pub unfit: Option<String>,
    /// How many addresses this node announces.
    pub held: usize,
    /// No address is moving.
    pub settled: bool,
    /// The nodes that share the addresses on the link.
    pub nodes: Vec<MemberStatus>,
    pub routing: Option<RoutingStatus>,
    /// The API server in use.
    pub server: Option<String>,
    /// Why the Services cannot be read or written.
    pub trouble: Option<String>,
    /// This node gives out addresses and writes to Services.
    pub leading: bool,
    /// How many Services are vipd's to serve, and how many of those have a problem.
    pub count: usize,
    pub with_problems: usize,
    /// The latter, by the problem's reason.
    pub unserved: BTreeMap<String, usize>,
    pub pools: Vec<PoolReport>,
    pub problems: Vec<Problem>,
    pub counters: Counters,
    pub clients: clients::Counts,
    pub services: Vec<ServiceStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberStatus {
    pub name: String,
    pub address: Option<IpAddr>,
    pub this_node: bool,
    #[serde(rename = "dealer")]
    pub leader: bool,
    pub held: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceStatus {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub addresses: Vec<AddressStatus>,
    /// What its owner must fix.
    pub problem: Option<String>,
    /// Why vipd does not announce it, although nothing is wrong with it.
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddressStatus {
    pub address: IpAddr,
    /// With BGP or a routing table, it is only ever this node.
    pub node: Option<String>,
    /// Why there is no node.
    pub reason: Option<String>,
}

impl ServicesStatus {
    /// A spare has no report.
    pub fn new(plan: &Plan, mut snapshot: Snapshot, report: Option<Report>) -> Self {
        let Some(report) = report else { return Self { spare: true, ..Self::default() } };
        let members = snapshot.view.iter().flat_map(|view| {
            view.members.iter().map(|member| MemberStatus {
                name: member.name.to_string(),
                address: Some(member.address),
                this_node: *member.name == plan.shared.node_name,
                leader: view.leader == Some(member.address),
                held: member.held,
            })
        });
        let routed = snapshot.routing.as_ref();
        // The first and the last stand for both families.
        let announced = Vec::from_iter(routed.iter().flat_map(|routing| &routing.sessions).flat_map(|peer| {
            let routes = &peer.session.routes;
            routes.keys().next().into_iter().chain(routes.keys().next_back()).copied()
        }));
        snapshot.problems.extend(routed.into_iter().flat_map(|routing| routing::problems(routing, &announced)));
        let mismatches = report.mismatch.into_iter().chain(report.pool_problems);
        snapshot.problems.extend(mismatches.map(|mismatch| Problem::new(mismatch.kind, mismatch.message)));
        Self {
            spare: false,
            nodes: members.collect(),
            routing: routed
                .map(|routing| RoutingStatus::of(plan.settings.announcer.as_ref(), routing, &[], boot_time())),
            settled: snapshot.view.as_ref().map_or(snapshot.waiting.is_none(), |view| view.settled),
            services: report.services.into_iter().map(|service| ServiceStatus::new(service, &snapshot)).collect(),
            waiting: snapshot.waiting,
            link: snapshot.link,
            drained: snapshot.drained,
            excluded: snapshot.excluded,
            held: snapshot.held,
            server: report.server,
            trouble: report.trouble,
            leading: report.leading,
            count: report.count,
            with_problems: report.unserved.values().sum(),
            unserved: report.unserved,
            unfit: report.unfit,
            pools: report.pools,
            problems: snapshot.problems,
            counters: snapshot.counters,
            clients: snapshot.clients,
        }
    }
}

impl ServiceStatus {
    fn new(ServiceReport { name, addresses, problem, note }: ServiceReport, snapshot: &Snapshot) -> Self {
        let status = |address| {
            let reason = match snapshot.places.get(&address) {
                Some((Location::On(node), _)) => {
                    return AddressStatus { address, node: Some(node.to_string()), reason: None };
                }
                Some((Location::ForeignHost(mac), _)) => Some(format!("{mac} answers for it")),
                Some((_, Some(refusal))) => Some(refusal.to_string()),
                Some((Location::Elsewhere, _)) => Some("left to the nodes of another subnet or link".into()),
                Some((Location::Pending, _)) => Some("not assigned yet".into()),
                Some((Location::Nowhere, _)) => Some("no node has a serving endpoint, or can hold it".into()),
                None => None,
            };
            AddressStatus { address, node: None, reason }
        };
        Self { name, addresses: addresses.into_iter().map(status).collect(), problem, note }
    }
}
