//! Answers `vipd ready`, for which a DaemonSet waits before it stops the pod that this instance is to replace.
//!
//! An instance that has such a [`predecessor`] is ready once it has shown that it would serve no worse. One that has
//! none is judged [`alone`]. Either then stays ready, because Kubernetes replaces an unready pod at once, even by one
//! that cannot serve.

mod alone;
mod peers;
mod placement;
mod predecessor;
mod sessions;
mod tunnels;

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::registry::Registry;
use crate::base::{Backoff, Task, lock};
use crate::config::{Group, Settings};
use crate::driver::Shared;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// After this long, a daemon or a peer that is silent counts as absent.
const WAIT_FOR_SILENT: Duration = Duration::from_secs(30);

/// A reason why this instance should not replace its predecessor.
#[derive(Clone, Debug, PartialEq)]
struct Objection {
    subject: Subject,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Subject {
    /// Which addresses are served, and where.
    Placement,
    Sessions,
    Peers,
    Tunnels,
    /// Nothing is known to be wrong, but it is too soon to say.
    Undecided,
}

impl Subject {
    fn objection(self, message: impl Into<String>) -> Objection {
        Objection { subject: self, message: message.into() }
    }
}

#[derive(Clone)]
enum State {
    /// It has a predecessor, or has yet to look for one.
    Comparing(Vec<Objection>),
    /// With the objections that remained when its predecessor ended, if it had one.
    Alone(Vec<Objection>),
    Ready,
}

#[derive(Clone)]
pub struct Readiness {
    state: Arc<Mutex<State>>,
    started: Instant,
    registry: watch::Receiver<Registry>,
}

impl Readiness {
    pub fn new(registry: watch::Receiver<Registry>) -> Self {
        let starting = Subject::Undecided.objection("it is still starting");
        Self { state: Arc::new(Mutex::new(State::Comparing(vec![starting]))), started: Instant::now(), registry }
    }

    /// Compares these settings with what the predecessors serve, until they are no worse or none is left.
    pub fn compare(&self, settings: &Settings, shared: &Shared) -> Task {
        let (readiness, settings, shared) = (self.clone(), settings.clone(), shared.clone());
        Task::spawn(async move {
            let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
            while let State::Comparing(known) = readiness.state() {
                let next = match readiness.find_objections(&settings, &shared, &known).await {
                    None => State::Alone(known),
                    Some(objections) if objections.is_empty() => {
                        info!("ready to replace the vipd that is running on this node");
                        State::Ready
                    }
                    Some(objections) => {
                        for new in decided(&objections).filter(|objection| !known.contains(objection)) {
                            warn!("not ready to replace the vipd that is running on this node: {}", new.message);
                        }
                        State::Comparing(objections)
                    }
                };
                *lock(&readiness.state) = next;
                sleep(backoff.next_pause()).await;
            }
        })
    }

    /// Why this instance is not ready to replace one that still runs.
    pub fn objections(&self) -> Vec<String> {
        let State::Comparing(objections) = self.state() else { return Vec::new() };
        decided(&objections).map(|objection| objection.message.clone()).collect()
    }

    /// The error has the reasons why it is not ready.
    pub async fn check(&self) -> Result<(), Vec<String>> {
        let remaining = match self.state() {
            State::Ready => return Ok(()),
            State::Comparing(objections) => return Err(objections.into_iter().map(|it| it.message).collect()),
            State::Alone(remaining) => remaining,
        };
        let registry = self.registry.borrow().clone();
        let statuses = registry.poll().await.map_err(|what| vec![format!("{what} is stuck")])?;
        let faults =
            alone::faults(&statuses.groups, statuses.process.services.as_ref(), &remaining, self.started.elapsed());
        if !faults.is_empty() {
            return Err(faults);
        }
        *lock(&self.state) = State::Ready;
        Ok(())
    }

    fn state(&self) -> State {
        lock(&self.state).clone()
    }

    /// `None` if there is no predecessor. `known` are the objections of the last time.
    async fn find_objections(&self, new: &Settings, shared: &Shared, known: &[Objection]) -> Option<Vec<Objection>> {
        let (predecessors, one_is_silent) = predecessor::find(new).await;
        let is_early = self.started.elapsed() < WAIT_FOR_SILENT;
        let mut objections = Vec::new();
        if one_is_silent && (is_early || decided(known).next().is_some()) {
            objections.push(Subject::Undecided.objection("another vipd on this node has yet to say what it serves"));
        } else if predecessors.is_empty() {
            return None;
        }
        // A rollout that has halted must not go on because a router or a switch restarts.
        let has_halted = |subject| known.iter().any(|objection| objection.subject == subject);
        for old in &predecessors {
            let new = &old.with_its_leases(new);
            let spare_for = self.registry.borrow().spare_for.clone();
            let is_awaited =
                |group: &&Group| group.dhcp.is_some() && old.groups.iter().any(|it| it.vips == group.election.vips);
            let is_leased = |vip: &IpAddr| spare_for.iter().any(|group| group.has_vip(*vip));
            if let Some(group) = new.groups.iter().filter(is_awaited).find(|it| !it.election.vips.iter().all(is_leased))
            {
                objections.push(Subject::Undecided.objection(format!("it has no DHCP lease for {} yet", group.name)));
            }
            objections.extend(placement::compare(old, new, has_halted(Subject::Placement)));
            objections.extend(tunnels::compare(&old.tunnels, new, &shared.tunnels.report()));
            let (of_sessions, of_peers) = tokio::join!(
                sessions::compare(old, new, known),
                peers::compare(old, new, &shared.port, is_early || has_halted(Subject::Peers)),
            );
            objections.extend(of_sessions.into_iter().chain(of_peers));
        }
        if objections.iter().any(|objection| objection.subject == Subject::Undecided) {
            let is_unanswered = |old: &&Objection| objections.iter().all(|new| new.subject != old.subject);
            let unanswered = Vec::from_iter(decided(known).filter(is_unanswered).cloned());
            objections.extend(unanswered);
        }
        Some(objections)
    }
}

fn decided(objections: &[Objection]) -> impl Iterator<Item = &Objection> {
    objections.iter().filter(|objection| objection.subject != Subject::Undecided)
}
