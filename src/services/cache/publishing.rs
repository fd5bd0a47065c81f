//! Decides which Service is next to be shown its [verdict](super::verdict), and when.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::Cache;
use super::verdict::Assessment;
use crate::election::assign::{Eligible, NodeName};
use crate::kubernetes::Key;
use crate::services::published::{Announcement, Medium, Published, Reason, Verdict};

/// One write in this time. Each wakes every kube-proxy, and after a failover the API server has better things to do.
pub const PACE: Duration = Duration::from_millis(50);
/// A move, or a pod's replacement, is over by then. So its steps are never written.
const SETTLE: Duration = Duration::from_secs(1);
/// Some node has claimed an address by then, if any announces it.
const CLAIMED_WITHIN: Duration = Duration::from_secs(5);
/// Other nodes leave the leader this long to claim a route first.
const LEADERS_HEAD_START: Duration = Duration::from_millis(500);
/// A write that fails or is undone is repeated at doubling gaps, up to this.
const LONGEST_GAP: Duration = Duration::from_secs(128);

/// What to write to one version of one Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Publication {
    pub key: Key,
    pub version: u64,
    pub published: Published,
    /// For `kube-vip.io/vipHost`. `None` leaves that as it is.
    pub host: Option<NodeName>,
    pub events: Vec<ServiceEvent>,
    /// How many nodes may be about to write the same. They share the pace.
    pub writers: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceEvent {
    pub is_warning: bool,
    pub reason: Box<str>,
    pub message: String,
}

impl ServiceEvent {
    pub fn log(&self, key: &str) {
        match self.is_warning {
            true => tracing::warn!("Service {key}: {}", self.message),
            false => tracing::info!("Service {key}: {}", self.message),
        }
    }
}

#[derive(Default)]
pub struct Publishing {
    pub is_leading: bool,
    to_review: HashSet<Key>,
    outdated: HashMap<Key, Outdated>,
    /// Announcements that are removed once. A node that does announce the address then writes it again.
    doubts: HashMap<Key, Vec<Announcement>>,
    attempts: HashMap<Key, Attempt>,
    /// Differs between nodes.
    hasher: RandomState,
}

struct Outdated {
    since: Instant,
    due: Instant,
    /// The least goes first: a change of the condition's status before a move, and then the newest Service.
    order: (bool, Reverse<i64>),
}

/// The last write to a Service.
struct Attempt {
    content: u64,
    at: Instant,
    /// How long the same must wait before it is written again.
    gap: Duration,
}

impl Publishing {
    pub fn is_doubted(&self, key: &Key, announcement: &Announcement) -> bool {
        self.doubts.get(key).is_some_and(|doubts| doubts.contains(announcement))
    }

    /// The last attempt, if it was recent and tried to write the same.
    fn repeated(&self, key: &Key, published: &Published, now: Instant) -> Option<&Attempt> {
        let attempt = self.attempts.get(key)?;
        (attempt.content == self.hasher.hash_one(published) && now < attempt.at + 2 * LONGEST_GAP).then_some(attempt)
    }
}

impl Cache {
    pub(super) fn review_publication(&mut self, key: &Key) {
        let Publishing { to_review, outdated, doubts, attempts, .. } = &mut self.publishing;
        if self.services.contains_key(key) {
            to_review.insert(key.clone());
        } else {
            to_review.remove(key);
            outdated.remove(key);
            doubts.remove(key);
            attempts.remove(key);
        }
    }

    pub(super) fn review_publications_at(&mut self, address: IpAddr) {
        self.publishing.to_review.extend(self.users.get(&address).into_iter().flatten().cloned());
    }

    pub(super) fn review_every_publication(&mut self) {
        self.publishing.to_review.extend(self.services.keys().cloned());
    }

    pub fn set_leading(&mut self, is_leading: bool) {
        if mem::replace(&mut self.publishing.is_leading, is_leading) == is_leading {
            return;
        }
        self.review_every_publication();
        if is_leading {
            let down = self.nodes.iter().filter(|(_, node)| node.is_not_ready);
            let down: HashSet<NodeName> = down.map(|(name, _)| name.clone()).collect();
            self.doubt(|announcement| down.contains(&announcement.node));
            Vec::from_iter(self.services.keys().cloned()).iter().for_each(|key| self.doubt_routes_without_node(key));
        } else {
            self.publishing.doubts.clear();
        }
    }

    /// A node that has failed cannot take back its announcements, so the leader does.
    pub(super) fn doubt_node(&mut self, name: &str) {
        if self.publishing.is_leading {
            self.doubt(|announcement| *announcement.node == *name);
        }
    }

    /// The Node may have been deleted while no leader watched, or the Service may be a copy from another cluster.
    pub(super) fn doubt_routes_without_node(&mut self, key: &Key) {
        let Some(service) = self.services.get(key).filter(|_| self.publishing.is_leading) else { return };
        let routes = service.published.announcements().into_iter().filter(|it| it.medium == Medium::Route);
        for route in routes.filter(|route| self.nodes.lacks(&route.node)) {
            self.publishing.doubts.entry(key.clone()).or_default().push(route);
        }
    }

    pub(super) fn doubt(&mut self, is_doubtful: impl Fn(&Announcement) -> bool) {
        for (key, service) in &self.services {
            for announcement in service.published.announcements().into_iter().filter(&is_doubtful) {
                self.publishing.doubts.entry(key.clone()).or_default().push(announcement);
                self.publishing.to_review.insert(key.clone());
            }
        }
    }

    /// Returns the next write, or else when one will be due. Pass it to [`Cache::attempted`] unless it loses a race.
    pub fn next_publication(&mut self, now: Instant) -> Result<Publication, Option<Instant>> {
        for key in mem::take(&mut self.publishing.to_review) {
            self.schedule(now, key);
        }
        loop {
            let outdated = &self.publishing.outdated;
            let due = outdated.iter().filter(|(_, it)| it.due <= now).min_by_key(|(key, it)| (it.order, *key));
            let Some(key) = due.map(|(key, _)| key.clone()) else {
                return Err(outdated.values().map(|it| it.due).min());
            };
            self.publishing.outdated.remove(&key);
            if let Some(publication) = self.publication(now, &key) {
                return Ok(publication);
            }
        }
    }

    /// The writes that take back this node's announcements as it stops. On a link, other nodes may take them over.
    pub fn retractions(&mut self, now: Instant, is_alone: bool) -> Vec<Publication> {
        self.set_leading(false);
        self.observations = Default::default();
        let own_name = self.nodes.own_name.clone();
        self.doubt(|it| it.node == own_name && (is_alone || it.medium == Medium::Route));
        self.publishing.doubts.keys().filter_map(|key| self.publication(now, key)).collect()
    }

    pub fn attempted(&mut self, now: Instant, Publication { key, published, .. }: &Publication, has_failed: bool) {
        let publishing = &mut self.publishing;
        let gap = publishing.repeated(key, published, now).map_or(SETTLE, |last| LONGEST_GAP.min(2 * last.gap));
        if self.services.contains_key(key) {
            let attempt = Attempt { content: publishing.hasher.hash_one(published), at: now, gap };
            publishing.attempts.insert(key.clone(), attempt);
        }
        if has_failed {
            self.review_publication(key);
        } else {
            publishing.doubts.remove(key);
        }
    }

    fn schedule(&mut self, now: Instant, key: Key) {
        let since = self.publishing.outdated.remove(&key).map_or(now, |outdated| outdated.since);
        let Some(Publication { published, writers, .. }) = self.publication(now, &key) else {
            self.publishing.doubts.remove(&key);
            return;
        };
        let service = &self.services[&key];
        let mut delay = match published.reason() {
            Some(Reason::NotAnnounced) => CLAIMED_WITHIN,
            Some(Reason::Announced) if !service.published.is_served() => Duration::ZERO,
            _ => SETTLE,
        };
        if writers > 1 {
            let place = self.publishing.hasher.hash_one(&key) % u64::from(writers);
            delay += LEADERS_HEAD_START + PACE * place as u32;
        }
        let not_before = self.publishing.repeated(&key, &published, now).map_or(since, |last| last.at + last.gap);
        let [old, new] = [&service.published, &published].map(|it| it.reason().map(Reason::is_served));
        let order = (old == new, Reverse(service.created));
        self.publishing.outdated.insert(key, Outdated { since, due: not_before.max(since + delay), order });
    }

    /// `None` if the Service shows all that it should, or if that is for another node to write.
    fn publication(&self, now: Instant, key: &Key) -> Option<Publication> {
        // A write would void the grant, which is for one version of the Service.
        let service = self.services.get(key).filter(|_| self.granted(key).is_empty())?;
        let Assessment { announcements, published, is_ours_to_write } = self.assess(key, service);
        let holder = announcements.iter().find(|it| it.medium == Medium::Link).map(|it| &it.node);
        let host = holder.filter(|holder| self.settings.kube_vip.names_host && service.host.as_ref() != Some(holder));
        if !is_ours_to_write || published == service.published && host.is_none() {
            return None;
        }
        let shown = service.published.announcements();
        let new = Vec::from_iter(announcements.iter().filter(|it| !shown.contains(it)));
        let is_sole_leader = self.publishing.is_leading && !self.every_node_leads;
        let claim = new.iter().find(|it| it.medium == Medium::Route && !is_sole_leader);
        let writers = claim.map_or(1, |claim| match self.eligible(key, service, claim.address) {
            Eligible::AnyNode => self.nodes.iter().len().max(2),
            Eligible::Only(nodes) => nodes.len().max(1),
        });
        let is_repeat = self.publishing.repeated(key, &published, now).is_some_and(|last| last.gap > SETTLE);
        Some(Publication {
            key: key.clone(),
            version: service.version,
            host: host.cloned(),
            events: if is_repeat { Vec::new() } else { events(&service.published, &published, &new) },
            published,
            writers: writers as u32,
        })
    }
}

/// One for each move, and one when the Service begins to be served or has a new fault.
fn events(old: &Published, new: &Published, new_announcements: &[&Announcement]) -> Vec<ServiceEvent> {
    let moves = new_announcements.iter().filter_map(|Announcement { address, node, moved_because, .. }| {
        let message = format!("{address} moved to {node}: {}", moved_because.as_ref()?);
        Some(ServiceEvent { is_warning: false, reason: "Moved".into(), message })
    });
    // Nothing has happened to the traffic if another node confirms a route.
    let is_news = |verdict: &&Verdict| match (old.reason(), verdict.reason) {
        (_, Reason::Unconfirmed) | (Some(Reason::Unconfirmed), Reason::Announced) => false,
        (old, new) => old != Some(new),
    };
    let change = new.verdict.as_ref().filter(is_news).map(|verdict| ServiceEvent {
        is_warning: verdict.is_fault(),
        reason: verdict.reason.name().into(),
        message: verdict.message.to_string(),
    });
    moves.chain(change).collect()
}
