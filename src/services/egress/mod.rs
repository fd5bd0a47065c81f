//! Works out which of this node's pods get a Service's address for their outgoing connections.
//!
//! The pods are those of the Service's namespace that its selector matches. An EndpointSlice says only when to look, as
//! a tenant can write any address there. Nothing is asked of the API while no such Service has an endpoint on this node.

mod annotations;
mod cluster;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

pub use self::annotations::{Request, left_to_kube_vip, problem};
pub use self::cluster::{Networks, Pod};
use super::Update;
use super::shared::Shared;
use crate::base::egress::Plan;
use crate::base::{Backoff, jitter};
use crate::election::assign::SyncState;
use crate::kubernetes::ApiError;

/// All is read again this often, as a pod's end does not always show in a slice, and its address may be given out again.
const REFRESH_EVERY: Duration = Duration::from_secs(20);
/// However often the endpoints change, the API is asked and the rules are written no more often than this.
const PACE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// What the API last said. It stays as it is while the API fails.
#[derive(Default)]
pub struct Listed {
    /// This node's, by their namespace.
    pub pods: BTreeMap<String, Vec<Pod>>,
    pub networks: Option<Networks>,
}

struct Failure {
    message: String,
    is_forbidden: bool,
}

pub async fn run(shared: Arc<Shared>) {
    let _ = shared.sync_state.subscribe().wait_for(|sync_state| *sync_state != SyncState::Missing).await;
    let (mut listed, mut sent) = (Listed::default(), None::<Arc<Plan>>);
    let (mut due, mut backoff) = (Instant::now(), Backoff::new(PACE, LONGEST_PAUSE));
    loop {
        let is_due = due <= Instant::now();
        let (in_use, changed) = shared.lock().cache.take_egress_namespaces();
        listed.pods.retain(|namespace, _| in_use.contains(namespace));
        let is_outdated = |it: &&String| is_due || changed.contains(*it) || !listed.pods.contains_key(*it);
        let outdated = BTreeSet::from_iter(in_use.iter().filter(is_outdated));
        let failure = listed.update(&shared, outdated, is_due).await.err();
        if failure.is_some() {
            due = Instant::now() + backoff.next_pause();
        } else if is_due {
            backoff.reset();
            due = Instant::now() + jitter(REFRESH_EVERY);
        }

        // After a reload, the kernel has rules that an incomplete plan would take away.
        let may_send = sent.is_some() || failure.as_ref().is_none_or(|failure| failure.is_forbidden);
        let mut plan = shared.lock().cache.egress_plan(&listed);
        plan.problem = failure.map(|failure| failure.message).or(plan.problem);
        if may_send && sent.as_deref() != Some(&plan) {
            let is_news = |problem: &&String| sent.as_ref().is_none_or(|sent| sent.problem.as_ref() != Some(problem));
            plan.problem.as_ref().filter(is_news).inspect(|problem| warn!("{problem}"));
            shared.notify(Update::Egress(sent.insert(Arc::new(plan)).clone()));
        }
        sleep(PACE).await;
        tokio::select! {
            () = shared.wake_egress.notified() => {}
            () = sleep_until(due), if !in_use.is_empty() => {}
        }
    }
}

impl Listed {
    /// A namespace that cannot be listed does not hold up the others.
    async fn update(&mut self, shared: &Shared, namespaces: BTreeSet<&String>, is_due: bool) -> Result<(), Failure> {
        if namespaces.is_empty() {
            return Ok(());
        }
        let no_server = || Failure {
            message: "cannot list the Pods for egress: no API server answers".into(),
            is_forbidden: false,
        };
        let api = shared.api().ok_or_else(no_server)?;
        let failure = |what: &str, error: ApiError| {
            let is_forbidden = error.status() == Some(StatusCode::FORBIDDEN);
            let fix = if is_forbidden { ". Allow vipd's role to list Pods" } else { "" };
            Failure { message: format!("cannot list the {what} for egress: {} {error}{fix}", api.target), is_forbidden }
        };
        let mut outcome = Ok(());
        if is_due || self.networks.is_none() {
            let networks = cluster::networks(&api).await.map_err(|error| failure("cluster's networks", error));
            outcome = networks.map(|networks| self.networks = Some(networks));
        }
        for namespace in namespaces {
            let pods = cluster::pods(&api, namespace, &shared.node_name).await.map_err(|error| failure("Pods", error));
            outcome = outcome.and(pods.map(|pods| _ = self.pods.insert(namespace.clone(), pods)));
        }
        outcome
    }
}
