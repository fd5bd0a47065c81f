//! The leader's work: it adds grants to the allocation record, and writes each Service's status.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use hyper::{Method, StatusCode};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, info, warn};

use super::allocation_record::AllocationRecord;
use super::cache::{Grants, Job, ServiceEvent};
use super::dynamic::Binding;
use super::events;
use super::published::{Reason, Verdict};
use super::service::{CLEANUP_FINALIZER, CONDITION, JOINED, Problem};
use super::shared::{Component, Shared};
use crate::base::{Backoff, Family};
use crate::election::assign::SyncState;
use crate::kubernetes::{Api, ApiError, Key, escape, retry_while_busy};

const BATCH: usize = 64;
const AT_ONCE: usize = 8;
const DEADLINE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub async fn run(shared: Arc<Shared>) {
    let mut leading = shared.leading.subscribe();
    while shared.settings.writes_status && leading.wait_for(|leading| *leading).await.is_ok() {
        tokio::select! {
            () = lead(&shared) => {}
            _ = leading.wait_for(|leading| !leading) => {}
        }
        shared.set_error(Component::Writer, None);
    }
}

async fn lead(shared: &Shared) {
    // Otherwise a pool could give out the VIP of a group that has not been heard yet.
    let _ = shared.has_listened.subscribe().wait_for(|has_listened| *has_listened).await;
    let mut backoff = Backoff::new(FIRST_PAUSE, DEADLINE);
    loop {
        let started = Instant::now();
        let Err(error) = term(shared).await;
        if error.status() == Some(StatusCode::CONFLICT) {
            debug!("another node gave out addresses, so the Services are listed again");
        } else {
            let lease = shared.settings.pools_lease();
            let why = format!("cannot give out addresses: asked for the Lease {lease}, the API server {error}");
            shared.set_error(Component::Writer, Some(why));
        }
        match started.elapsed() > LONGEST_PAUSE {
            true => backoff.reset(),
            false => sleep(backoff.next_pause()).await,
        }
    }
}

/// Waits until the cache is current.
async fn api(shared: &Shared) -> Arc<Api> {
    loop {
        let _ = shared.sync_state.subscribe().wait_for(|sync_state| *sync_state == SyncState::Current).await;
        match shared.api() {
            Some(api) if !shared.lock().is_relisting => return api,
            _ => shared.wake_writer.notified().await,
        }
    }
}

/// Lasts for as long as this node is sure to have made the allocation record's last entry.
async fn term(shared: &Shared) -> Result<std::convert::Infallible, ApiError> {
    let mut record = None;
    if shared.settings.allocates() {
        let key = shared.settings.pools_lease().to_string();
        let api = api(shared).await;
        record = Some(AllocationRecord::read(&api, &key).await?);
        shared.lists_asked.send_modify(|asked| *asked += 1);
        let asked = *shared.lists_asked.borrow();
        let _ = shared.lists_done.subscribe().wait_for(|done| *done >= asked).await;
    }
    shared.lock().cache.take_over(record.as_ref().map_or_else(Grants::new, AllocationRecord::grants));
    shared.lock().cache.resume_search(record.as_ref().map_or_else(Vec::new, AllocationRecord::last_given));

    let (mut failed, mut retry_at) = (Vec::<Key>::new(), Instant::now());
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    loop {
        let api = api(shared).await;
        let (jobs, grants) = {
            let cache = &mut shared.lock().cache;
            if Instant::now() >= retry_at {
                failed.drain(..).for_each(|key| cache.reconsider(&key));
            }
            let jobs = cache.jobs(BATCH);
            let grants = jobs.iter().any(|job| job.is_grant).then(|| cache.grants().clone());
            (jobs, grants)
        };
        if jobs.is_empty() {
            if failed.is_empty() {
                backoff.reset();
                shared.set_error(Component::Writer, None);
            }
            tokio::select! {
                () = shared.wake_writer.notified() => {}
                () = sleep_until(retry_at), if !failed.is_empty() => {}
            }
            continue;
        }
        if let Some(grants) = grants
            && let Some(last) = record.take()
        {
            let last_given = shared.lock().cache.last_given();
            record = Some(last.write(&api, &grants, &last_given).await?);
        }
        let api = &*api;
        let attempt = |job: Job| async move {
            let outcome = retry_while_busy(DEADLINE, || write(api, &job)).await;
            if let Ok(Some(service)) = &outcome {
                report(shared, &job, service).await;
            }
            (outcome, job.key)
        };
        let mut outcomes = stream::iter(jobs).map(attempt).buffer_unordered(AT_ONCE);
        while let Some((outcome, key)) = outcomes.next().await {
            // After a conflict or a deletion, the watch brings the Service up again.
            let Some(error) =
                outcome.err().filter(|it| it.status() != Some(StatusCode::CONFLICT) && !it.is_not_found())
            else {
                continue;
            };
            shared.set_error(Component::Writer, Some(format!("cannot write to Service {key}: {} {error}", api.target)));
            if failed.is_empty() {
                retry_at = Instant::now() + backoff.next_pause();
            }
            failed.push(key);
        }
    }
}

/// kube-vip's role may update a Service but not patch it, so the whole object is read and sent back.
/// Returns the Service, unless it has changed meanwhile.
async fn write(api: &Api, job: &Job) -> Result<Option<Value>, ApiError> {
    let path = service_path(&job.key);
    let mut service = api.get(&path).await?;
    if service["metadata"]["resourceVersion"].as_str() != Some(&job.version.to_string()) {
        return Ok(None);
    }
    set_status(field(&mut service, "status"), job);
    set_annotations(&mut service, job);
    if job.removes_finalizer {
        // The status subresource takes changes to finalizers too, and is how the controller added this one.
        let others =
            items(&service["metadata"]["finalizers"]).filter(|it| **it != CLEANUP_FINALIZER).cloned().collect();
        *field(field(&mut service, "metadata"), "finalizers") = others;
    }
    api.write(Method::PUT, &format!("{path}/status"), &service).await.map(Some)
}

/// Logs what a written job has changed, and posts its problem as an event.
async fn report(shared: &Shared, job: &Job, service: &Value) {
    if let Some((addresses, _)) =
        job.ingress.as_ref().filter(|(all, _)| job.is_grant || job.bindings.is_some() && !all.is_empty())
    {
        info!("gave {} to Service {}", Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(" and "), job.key);
    }
    if job.removes_finalizer {
        info!("removed kube-vip-cloud-provider's finalizer from Service {}, which is being deleted", job.key);
    }
    if let Some(problem) = job.problem.as_ref().filter(|_| job.problem_is_news) {
        warn!("Service {}: {}", job.key, problem.message);
        let event =
            ServiceEvent { is_warning: true, reason: problem.reason.clone(), message: problem.message.to_string() };
        events::post(shared, service, &event).await;
    }
}

pub(super) fn service_path(key: &str) -> String {
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    format!("/api/v1/namespaces/{}/services/{}", escape(namespace), escape(name))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The field of that name, which is made if need be. Unlike indexing, it cannot panic on what a server sent.
pub(super) fn field<'a>(object: &'a mut Value, name: &str) -> &'a mut Value {
    if !object.is_object() {
        *object = json!({});
    }
    &mut object[name]
}

fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

/// An update of the status also stores the annotations.
pub(super) fn set_annotations(service: &mut Value, job: &Job) {
    for (name, text) in &job.annotations {
        *field(field(field(service, "metadata"), "annotations"), name) = text.as_str().into();
    }
}

fn set_bindings(status: &mut Value, bindings: &[Binding]) {
    let is_lease = |it: &Value| Family::BOTH.iter().any(|family| it["type"] == Binding::condition_type(*family));
    let (old, others): (Vec<_>, Vec<_>) = items(&status["conditions"]).cloned().partition(is_lease);
    let new = bindings.iter().map(Binding::condition).map(|mut new| {
        let unchanged = old.iter().find(|old| old["type"] == new["type"] && old["status"] == new["status"]);
        new["lastTransitionTime"] = unchanged.map_or_else(|| now().into(), |old| old["lastTransitionTime"].clone());
        new
    });
    *field(status, "conditions") = others.into_iter().chain(new).collect();
}

pub(super) fn set_status(status: &mut Value, job: &Job) {
    if let Some((addresses, ports)) = &job.ingress {
        let ports =
            Value::from_iter(ports.iter().map(|it| json!({ "port": it.number, "protocol": it.protocol.name() })));
        let ingress = Value::from_iter(addresses.iter().map(|address| json!({ "ip": address, "ports": ports })));
        let listed = |ingress: &Value| Vec::from_iter(items(ingress).map(|it| it["ip"].clone()));
        if listed(&status["loadBalancer"]["ingress"]) != listed(&ingress) {
            // The verdict was on the old addresses.
            set_condition(status, None);
        }
        *field(status, "loadBalancer") = json!({ "ingress": ingress });
    }
    if job.problem_is_news {
        let others =
            status["conditions"].as_array().into_iter().flatten().filter(|it| it["type"] != CONDITION).cloned();
        let own = job.problem.iter().map(|Problem { reason, message }| {
            json!({ "type": CONDITION, "status": "False", "reason": reason, "message": message, "lastTransitionTime": now() })
        });
        *field(status, "conditions") = own.chain(others).collect();
    }
    if let Some(bindings) = &job.bindings {
        set_bindings(status, bindings);
    }
    if let Some(second) = job.joins_after {
        let at = Timestamp::from_second(second + 1).unwrap_or_default().max(Timestamp::now());
        let joined = json!({
            "type": JOINED,
            "status": "True",
            "reason": "SharedAddress",
            "message": "it shares an address that a newer Service had first",
            "lastTransitionTime": format!("{at:.0}"),
        });
        let others = status["conditions"].as_array().into_iter().flatten().filter(|it| it["type"] != JOINED).cloned();
        *field(status, "conditions") = others.chain([joined]).collect();
    }
}

/// Shows the verdict in the condition, unless that shows a problem.
pub(super) fn set_condition(status: &mut Value, verdict: Option<&Verdict>) {
    let (own, others): (Vec<_>, Vec<_>) = items(&status["conditions"]).cloned().partition(|it| it["type"] == CONDITION);
    if own.iter().any(|it| it["reason"].as_str().and_then(Reason::named).is_none()) {
        return;
    }
    let condition = verdict.map(|Verdict { reason, message }| {
        let value = reason.is_served().map_or("Unknown", |is_served| if is_served { "True" } else { "False" });
        let unchanged = own.first().filter(|old| old["status"] == value);
        let since = unchanged.map_or_else(|| now().into(), |old| old["lastTransitionTime"].clone());
        json!({ "type": CONDITION, "status": value, "reason": reason.name(), "message": message, "lastTransitionTime": since })
    });
    *field(status, "conditions") = condition.into_iter().chain(others).collect();
}
