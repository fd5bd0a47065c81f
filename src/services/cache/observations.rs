//! What this node has seen for itself of where the addresses are announced.
//!
//! A link's leader sees every address of its election. With BGP or a routing table, each node sees only its own routes.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;

use super::Cache;
use crate::election::assign::{Cause, Departure, NodeName, Outcome};
use crate::services::Observation;
use crate::services::node::Fitness;
use crate::services::published::Medium;

#[derive(Default)]
pub struct Observations {
    pub on_link: HashMap<IpAddr, OnLink>,
    pub routes: HashMap<IpAddr, Route>,
    pub previous_leader: Option<NodeName>,
    /// The groups' VIPs whose holders this node has heard.
    pub heard_vips: BTreeSet<IpAddr>,
}

pub struct OnLink {
    pub outcome: Outcome,
    pub since: Timestamp,
    /// `None` if the address has not moved under this leader.
    pub moved_because: Option<Box<str>>,
    departure: Option<Departure>,
}

pub struct Route {
    /// Why this node does not route the address.
    pub obstacle: Option<&'static str>,
    pub since: Timestamp,
}

impl Observations {
    pub fn forget(&mut self, address: IpAddr) {
        self.on_link.remove(&address);
        self.routes.remove(&address);
    }
}

impl Cache {
    pub fn observe(&mut self, now: Timestamp, observation: Observation) {
        let since = Timestamp::from_second(now.as_second()).unwrap_or(now);
        match observation {
            Observation::OnLink { address, outcome, departure } => {
                let known = self.observations.on_link.get(&address).map(|known| &known.outcome);
                // An address that no node will take is offered to each again from time to time.
                if known == Some(&outcome) && (departure.is_none() || !matches!(outcome, Outcome::Held(_))) {
                    return;
                }
                let moved_because = departure.as_ref().map(|departure| self.explain(departure).into());
                self.observations.on_link.insert(address, OnLink { outcome, since, moved_because, departure });
                self.review_publications_at(address);
            }
            Observation::NotLeading(address) => {
                self.observations.on_link.remove(&address);
                self.review_publications_at(address);
            }
            Observation::Route { address, obstacle } => {
                self.observations.routes.insert(address, Route { obstacle, since });
                self.review_publications_at(address);
            }
            Observation::PreviousLeader(name) => {
                self.doubt(|announcement| announcement.medium == Medium::Route && announcement.node == name);
                self.observations.previous_leader = Some(name);
            }
        }
    }

    pub fn set_heard_vips(&mut self, vips: BTreeSet<IpAddr>) {
        let changed = Vec::from_iter(vips.symmetric_difference(&self.observations.heard_vips).copied());
        self.observations.heard_vips = vips;
        changed.into_iter().for_each(|vip| self.review_publications_at(vip));
    }

    /// A node can leave before this one's watch shows that it is unfit. A move that a Service shows keeps its reason.
    pub(super) fn explain_again(&mut self, unfit: &str) {
        let explain = |(address, on_link): (&IpAddr, &OnLink)| {
            let departure = on_link.departure.as_ref().filter(|departure| *departure.from == *unfit)?;
            (!self.is_shown(*address, on_link)).then(|| (*address, self.explain(departure).into()))
        };
        for (address, why) in Vec::from_iter(self.observations.on_link.iter().filter_map(explain)) {
            self.observations.on_link.entry(address).and_modify(|on_link| on_link.moved_because = Some(why));
        }
    }

    fn is_shown(&self, address: IpAddr, on_link: &OnLink) -> bool {
        let services = self.users.get(&address).into_iter().flatten().filter_map(|key| self.services.get(key));
        let mut shown = services.flat_map(|service| service.published.announcements());
        shown.any(|it| it.address == address && it.since == on_link.since && it.moved_because == on_link.moved_because)
    }

    /// The election sees only that a member is leaving or drained. Its Node may say why.
    pub(super) fn explain(&self, Departure { from, cause }: &Departure) -> String {
        let node = if *from == self.nodes.own_name { self.nodes.own() } else { self.nodes.get(from) };
        let unfitness = node.and_then(|node| node.unfitness).map(|unfitness| (unfitness, unfitness.fitness()));
        match (cause, unfitness) {
            (Cause::Leaving, Some((why, Fitness::Excluded))) | (Cause::Drained, Some((why, Fitness::LastResort))) => {
                format!("{from} {why}")
            }
            (Cause::Leaving, _) if node.is_none() && self.nodes.iter().len() > 0 => {
                format!("vipd on {from} stopped, or its Node was deleted")
            }
            (Cause::Leaving, _) => format!("vipd on {from} stopped"),
            (Cause::Drained, _) => format!("{from} was drained"),
            (Cause::Silent, _) => format!("{from} fell silent"),
            (Cause::Expired, _) => format!("vipd on {from} died or froze"),
            (Cause::Ineligible, _) => format!("{from} has no ready endpoint, or is otherwise not eligible"),
            (Cause::Unreachable, _) => format!("{from} did not answer for it"),
            (Cause::Refused, _) => format!("{from} could not hold it"),
            (Cause::Missing, _) => format!("{from} lost it in a restart or a fault of its link"),
            (Cause::Rebalance, _) => format!("a rebalance took it from {from}"),
            (Cause::Requested, _) => format!("`vipd move` took it from {from}"),
        }
    }
}
