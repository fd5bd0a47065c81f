//! Shows on each Service where its addresses are announced, one Service at a time. No address ever waits for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{self, StreamExt};
use hyper::{Method, StatusCode};
use serde_json::Value;
use tokio::time::{sleep, sleep_until, timeout};

use super::cache::{PACE, Publication};
use super::events;
use super::published::ANNOTATION;
use super::service::HOST;
use super::shared::{Component, Shared};
use super::writer::{field, service_path, set_condition};
use crate::base::jitter;
use crate::election::assign::SyncState;
use crate::kubernetes::{Api, ApiError, retry_while_busy};

const DEADLINE: Duration = Duration::from_secs(5);
const RETRACT_WITHIN: Duration = Duration::from_secs(1);
const RETRACT_AT_ONCE: usize = 8;

pub async fn run(shared: Arc<Shared>) {
    let mut leading = shared.leading.subscribe();
    if !shared.settings.writes_status {
        return;
    }
    loop {
        let is_leading = *leading.borrow_and_update();
        let api = shared.api().filter(|_| *shared.sync_state.borrow() == SyncState::Current);
        let next = match api.filter(|_| !shared.lock().is_relisting) {
            Some(api) => {
                let cache = &mut shared.lock().cache;
                cache.set_leading(is_leading);
                cache.next_publication(Instant::now()).map(|publication| (api, publication))
            }
            None => Err(None),
        };
        match next {
            Ok((api, publication)) => {
                let next_at = Instant::now() + PACE + jitter(PACE * (publication.writers - 1));
                publish(&shared, &api, &publication).await;
                sleep_until(next_at.into()).await;
            }
            Err(due) => {
                if due.is_none() {
                    shared.set_error(Component::Publisher, None);
                }
                tokio::select! {
                    () = shared.wake_publisher.notified() => {}
                    _ = leading.changed() => {}
                    () = sleep(due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()))) => {}
                }
            }
        }
    }
}

/// Takes back as many of this node's announcements as it can without holding up the stop.
pub async fn retract(shared: &Shared) {
    let Some(api) = shared.api().filter(|_| shared.settings.writes_status) else { return };
    let is_alone = shared.addresses.borrow().peers.is_empty();
    let retractions = shared.lock().cache.retractions(Instant::now(), is_alone);
    let api = &*api;
    let writing = stream::iter(retractions).for_each_concurrent(RETRACT_AT_ONCE, |publication| async move {
        let _ = write(api, &publication).await;
    });
    let _ = timeout(RETRACT_WITHIN, writing).await;
}

async fn publish(shared: &Shared, api: &Api, publication: &Publication) {
    let key = &publication.key;
    match retry_while_busy(DEADLINE, || write(api, publication)).await {
        Ok(Some(service)) => {
            shared.lock().cache.attempted(Instant::now(), publication, false);
            shared.set_error(Component::Publisher, None);
            for event in &publication.events {
                event.log(key);
                events::post(shared, &service, event).await;
            }
        }
        // After a conflict or a deletion, the watch brings the Service up again.
        Ok(None) => {}
        Err(error) if error.status() == Some(StatusCode::CONFLICT) || error.is_not_found() => {}
        Err(error) => {
            shared.lock().cache.attempted(Instant::now(), publication, true);
            let why = format!("cannot write to Service {key}: {} {error}", api.target);
            shared.set_error(Component::Publisher, Some(why));
        }
    }
}

/// Returns the Service, unless it has changed meanwhile. An update of the status also stores the annotations.
async fn write(api: &Api, publication: &Publication) -> Result<Option<Value>, ApiError> {
    let path = service_path(&publication.key);
    let mut service = api.get(&path).await?;
    if service["metadata"]["resourceVersion"].as_str() != Some(&publication.version.to_string()) {
        return Ok(None);
    }
    apply(&mut service, publication);
    api.write(Method::PUT, &format!("{path}/status"), &service).await.map(Some)
}

pub(super) fn apply(service: &mut Value, Publication { published, host, .. }: &Publication) {
    set_condition(field(service, "status"), published.verdict.as_ref());
    let annotations = field(field(service, "metadata"), "annotations");
    match &published.annotation {
        Some(text) => *field(annotations, ANNOTATION) = text.to_string().into(),
        None => _ = annotations.as_object_mut().map(|all| all.remove(ANNOTATION)),
    }
    if let Some(host) = host {
        *field(annotations, HOST) = host.to_string().into();
    }
}
