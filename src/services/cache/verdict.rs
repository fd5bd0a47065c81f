//! Works out what a Service should show: who announces each of its addresses, and whether it gets its traffic.
//!
//! A node corrects the announcements that it can see for itself, and believes the Service about the others. So every
//! node that writes comes to the same verdict.

use std::net::IpAddr;

use super::Cache;
use super::observations::{OnLink, Route};
use crate::election::assign::{Cause, Departure, Eligible, NodeName, Outcome};
use crate::kubernetes::Key;
use crate::services::published::{Announcement, Medium, Published, Reason, Verdict};
use crate::services::service::{Role, Service};

/// The most nodes that a message names.
const NODES_NAMED: usize = 3;

/// What this node would have a Service show.
pub struct Assessment {
    pub announcements: Vec<Announcement>,
    pub published: Published,
    /// This node leads, or knows something that the Service does not show.
    pub is_ours_to_write: bool,
}

impl Cache {
    /// How the address is announced.
    fn media(&self, address: IpAddr) -> impl Iterator<Item = Medium> {
        let announcing = self.announcing(address);
        [announcing.on_link.then_some(Medium::Link), announcing.routed.then_some(Medium::Route)].into_iter().flatten()
    }

    pub(super) fn assess(&self, key: &Key, service: &Service) -> Assessment {
        let is_served_here = service.role == Role::Served && !self.kube_vip_leases.blocks(service);
        let addresses = if is_served_here { &service.assigned[..] } else { &[] };
        let shown = service.published.announcements();
        let (mut announcements, mut is_ours_to_write) = (Vec::new(), self.publishing.is_leading);
        for &address in addresses {
            is_ours_to_write |= self.observations.on_link.contains_key(&address);
            for medium in self.media(address) {
                let old = shown.iter().find(|it| it.address == address && it.medium == medium);
                let is_withdrawn = self.publishing.is_leading && !self.wanted.contains_key(&address);
                let believed = old.filter(|old| !is_withdrawn && !self.publishing.is_doubted(key, old));
                let new = match medium {
                    Medium::Link => self.on_link(address, old, believed),
                    Medium::Route => self.routed(key, service, address, believed),
                };
                is_ours_to_write |= new.as_ref() != old;
                announcements.extend(new);
            }
        }
        let has_verdict = is_served_here && service.status_problem.is_none();
        let verdict = has_verdict.then(|| self.verdict(key, service, &announcements)).flatten();
        let problem =
            service.status_problem.as_ref().filter(|_| matches!(service.role, Role::Served | Role::Unsupported));
        let fault = verdict.as_ref().filter(|verdict| verdict.is_fault()).map(|verdict| &verdict.message);
        let fault = fault.or(problem.map(|problem| &problem.message)).map(|why| format!("Not served: {why}"));
        let lines = Vec::from_iter(announcements.iter().map(ToString::to_string).chain(fault));
        let annotation = (!lines.is_empty()).then(|| lines.join("\n").into());
        Assessment { announcements, published: Published { annotation, verdict }, is_ours_to_write }
    }

    fn on_link(
        &self,
        address: IpAddr,
        old: Option<&Announcement>,
        believed: Option<&Announcement>,
    ) -> Option<Announcement> {
        let Some(OnLink { outcome, since, moved_because, .. }) = self.observations.on_link.get(&address) else {
            return believed.cloned();
        };
        let Outcome::Held(node) = outcome else { return None };
        let moved_because = match (moved_because, old) {
            (None, Some(old)) if old.node == *node => return Some(old.clone()),
            // A leader that stops hands over its addresses, and is gone before it can say so.
            (None, Some(old)) if self.observations.previous_leader.as_ref() == Some(&old.node) => {
                Some(self.explain(&Departure { from: old.node.clone(), cause: Cause::Leaving }).into())
            }
            (None, Some(old)) => Some(format!("it left {} under another leader", old.node).into()),
            (known, _) => known.clone(),
        };
        Some(Announcement { address, medium: Medium::Link, node: node.clone(), since: *since, moved_because })
    }

    /// The Service names one of the nodes that route the address. That stays while it is true, unless this one is better.
    fn routed(
        &self,
        key: &Key,
        service: &Service,
        address: IpAddr,
        believed: Option<&Announcement>,
    ) -> Option<Announcement> {
        let own_name = &self.nodes.own_name;
        match self.observations.routes.get(&address) {
            None => believed.cloned(),
            Some(Route { obstacle: Some(_), .. }) => believed.filter(|old| old.node != *own_name).cloned(),
            Some(Route { obstacle: None, since }) => {
                let eligible = self.within_pool(address, self.eligible(key, service, address));
                let rank = |name: &str| (eligible.allows(name), self.nodes.is_fit(name), !self.nodes.lacks(name));
                let kept = believed.filter(|old| rank(&old.node) >= rank(own_name)).cloned();
                let node = own_name.clone();
                kept.or(Some(Announcement { address, medium: Medium::Route, node, since: *since, moved_because: None }))
            }
        }
    }

    /// The first address with a fault decides. `None` while there is nothing to say yet.
    fn verdict(&self, key: &Key, service: &Service, announcements: &[Announcement]) -> Option<Verdict> {
        if service.assigned.is_empty() {
            let why = "it asks for no address, and vipd has no pool";
            let gets_none = !self.settings.allocates() && service.asks_for_nothing();
            return gets_none.then(|| Verdict::new(Reason::NoAddress, why));
        }
        let mut summaries = Vec::from_iter(announcements.iter().map(Announcement::summary));
        for &address in &service.assigned {
            if self.is_vip(address) {
                if !self.observations.heard_vips.contains(&address) {
                    let why = format!("it shares the VIP {address}, whose holder the leader for Services cannot hear");
                    return Some(Verdict::new(Reason::Unconfirmed, why));
                }
                summaries.push(format!("a group holds {address} as its VIP"));
                continue;
            }
            if let Some(why) = self.missing_tunnels.why(address) {
                return Some(Verdict::new(Reason::NoTunnel, why));
            }
            if self.media(address).next().is_none() {
                let why = format!("the pool of {address} leaves it to another program to announce");
                return Some(Verdict::new(Reason::Unconfirmed, why));
            }
            let eligible = self.eligible(key, service, address);
            if eligible == Eligible::Only(Vec::new()) {
                return Some(Verdict::new(Reason::NoEndpoints, format!("it has no ready endpoint for {address}")));
            }
            let pool = self.pools.containing(address);
            if let Some(pool) =
                pool.filter(|_| self.within_pool(address, eligible.clone()) == Eligible::Only(Vec::new()))
            {
                let with_endpoints = if service.local { " that has its endpoints" } else { "" };
                let why = format!("the node-selector of the pool {} matches no Node{with_endpoints}", pool.name);
                return Some(Verdict::new(Reason::NoNode, why));
            }
            let own = || announcements.iter().filter(|it| it.address == address);
            if let Some(medium) = self.media(address).find(|medium| own().all(|it| it.medium != *medium)) {
                return self.why_unannounced(service, address, medium, &eligible);
            }
            if let Some(fault) = own().find_map(|announcement| self.misses_endpoints(key, announcement, &eligible)) {
                return Some(fault);
            }
        }
        Some(Verdict::new(Reason::Announced, summaries.join(", and ")))
    }

    /// A `Local` Service gets no traffic through a node without its pods.
    fn misses_endpoints(&self, key: &Key, announcement: &Announcement, eligible: &Eligible) -> Option<Verdict> {
        let (Announcement { address, medium, node, .. }, Eligible::Only(own)) = (announcement, eligible) else {
            return None;
        };
        let other = self.sharers(*address).into_iter().map(|(other, _)| other).find(|other| *other != key)?;
        let place = match (medium, &self.wanted.get(address)?.as_ref()?.eligible) {
            (Medium::Link, _) if eligible.allows(node) => return None,
            (Medium::Link, _) => format!("on {node}"),
            (Medium::Route, Eligible::Only(all)) if all.iter().all(|node| eligible.allows(node)) => return None,
            (Medium::Route, _) => "routed to other nodes".into(),
        };
        let why =
            format!("its endpoints are on {}, but it shares {address} with {other}, which has it {place}", list(own));
        Some(Verdict::new(Reason::EndpointsElsewhere, why))
    }

    fn why_unannounced(
        &self,
        service: &Service,
        address: IpAddr,
        medium: Medium,
        eligible: &Eligible,
    ) -> Option<Verdict> {
        let endpoints = match eligible {
            Eligible::Only(nodes) => Some(format!("its endpoints are on {}, where no vipd", list(nodes))),
            Eligible::AnyNode => None,
        };
        let on_link = self.observations.on_link.get(&address).filter(|_| medium == Medium::Link);
        let verdict = match on_link.map(|known| &known.outcome) {
            Some(Outcome::ForeignHost(mac)) => Verdict::foreign_host(*mac, address),
            Some(Outcome::Unreachable(node)) => Verdict::new(
                Reason::Unreachable,
                format!(
                    "{node} holds {address} and is not heard to answer: let its switch port send from that address"
                ),
            ),
            Some(Outcome::Nowhere | Outcome::Held(_)) => {
                let subject = endpoints.unwrap_or("no node".into());
                Verdict::new(Reason::NoNode, format!("{subject} can hold {address}"))
            }
            None => return self.why_unheard_of(service, address, medium, endpoints),
        };
        Some(verdict)
    }

    /// No node says that it announces the address, and this one cannot see all that might.
    fn why_unheard_of(
        &self,
        service: &Service,
        address: IpAddr,
        medium: Medium,
        endpoints: Option<String>,
    ) -> Option<Verdict> {
        let what = if medium == Medium::Link { address.to_string() } else { format!("a route to {address}") };
        if service.published.is_served() {
            return Some(Verdict::new(Reason::Unconfirmed, format!("no node has confirmed that it announces {what}")));
        }
        let is_from_a_links_leader = medium == Medium::Link
            && matches!(service.published.reason(), Some(Reason::ForeignHost | Reason::Unreachable | Reason::NoNode));
        if is_from_a_links_leader || !self.publishing.is_leading {
            return service.published.verdict.clone();
        }
        // If every node leads, each would put its own obstacle in place of the others'.
        let route =
            self.observations.routes.get(&address).filter(|_| medium == Medium::Route && !self.every_node_leads);
        let why = match (endpoints, route.and_then(|route| route.obstacle)) {
            (Some(subject), _) => format!("{subject} announces {what}"),
            (None, Some(why)) => format!("no node announces {what}. {} does not, as {why}", self.nodes.own_name),
            (None, None) => format!("no node announces {what}"),
        };
        Some(Verdict::new(Reason::NotAnnounced, why))
    }
}

fn list(nodes: &[NodeName]) -> String {
    let named = nodes[..nodes.len().min(NODES_NAMED)].join(", ");
    if nodes.len() > NODES_NAMED { format!("{named} and {} more", nodes.len() - NODES_NAMED) } else { named }
}
