//! Posts Kubernetes events. One that the API cannot take just now is kept and sent again, with its first time and name.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, StatusCode};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::info;

use super::cache::ServiceEvent;
use super::shared::Shared;
use super::writer::service_path;
use crate::base::Backoff;
use crate::kubernetes::{ApiError, escape, within};

const DEADLINE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A starting server refuses everyone until it has loaded the roles and the tokens.
const SERVER_START: Duration = Duration::from_secs(20);
/// Beyond either limit, an event is dropped. The log still has it.
const MAX_UNSENT: usize = 1000;
const MAX_AGE: SignedDuration = SignedDuration::from_mins(10);

/// Each event has the earliest time of its next try.
pub type Unsent = VecDeque<(Event, Instant)>;

pub struct Event {
    subject: Subject,
    content: ServiceEvent,
    /// The API refuses a second event of this name, so a lost answer does not lead to two.
    name: String,
    at: Timestamp,
}

enum Subject {
    Reference(Value),
    /// The path of a Service whose uid has yet to be read.
    Service(String),
}

/// Posts the event on this object, of which only the kind and the metadata are needed.
pub async fn post(shared: &Shared, object: &Value, content: &ServiceEvent) {
    send_or_keep(shared, Subject::Reference(reference_to(object)), content).await;
}

/// Logs an event and posts it on the Service, whose condition stays as it is.
pub async fn report(shared: &Shared, key: &str, content: &ServiceEvent) {
    content.log(key);
    send_or_keep(shared, Subject::Service(service_path(key)), content).await;
}

/// Sends the kept events again, one at a time. One that fails goes to the back, so that it cannot hold up the others.
pub async fn run(shared: Arc<Shared>) {
    let mut unsent = shared.unsent_events.subscribe();
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    let mut refused_since = None;
    while unsent.wait_for(|unsent| !unsent.is_empty()).await.is_ok() {
        let Some((event, due)) = take_next(&shared.unsent_events) else { continue };
        sleep_until(due).await;
        let error = within(DEADLINE, send(&shared, &event)).await.err();
        refused_since = error.as_ref().is_some_and(is_refusal).then(|| refused_since.unwrap_or_else(Instant::now));
        match error {
            Some(error) if is_temporary(&error) || refused_since.is_some_and(|at| at.elapsed() < SERVER_START) => {
                keep(&shared.unsent_events, event, &error);
                sleep(backoff.next_pause()).await;
            }
            _ => backoff.reset(),
        }
    }
}

/// An event that is refused at the first try is dropped silently, as kube-vip's role has no right to make events.
async fn send_or_keep(shared: &Shared, subject: Subject, content: &ServiceEvent) {
    let name = format!("vipd-{:016x}", fastrand::u64(..));
    let event = Event { subject, content: content.clone(), name, at: Timestamp::now() };
    let Some(error) = within(DEADLINE, send(shared, &event)).await.err().filter(is_temporary) else { return };
    if shared.unsent_events.borrow().is_empty() {
        info!("an event will be posted later, as the API server {error}");
    }
    keep(&shared.unsent_events, event, &error);
}

fn keep(unsent: &watch::Sender<Unsent>, event: Event, error: &ApiError) {
    let due = match error {
        ApiError::Busy(busy) => busy.until,
        _ => Instant::now() + FIRST_PAUSE,
    };
    unsent.send_modify(|unsent| {
        if unsent.len() == MAX_UNSENT {
            unsent.pop_front();
        }
        unsent.push_back((event, due));
    });
}

/// `None` if the first event is too old, and was dropped.
fn take_next(unsent: &watch::Sender<Unsent>) -> Option<(Event, Instant)> {
    let mut next = None;
    unsent.send_modify(|unsent| next = unsent.pop_front());
    next.filter(|(event, _)| Timestamp::now().duration_since(event.at) < MAX_AGE)
}

fn is_temporary(error: &ApiError) -> bool {
    error.status().is_none_or(|status| status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS)
}

fn is_refusal(error: &ApiError) -> bool {
    matches!(error.status(), Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN))
}

async fn send(shared: &Shared, Event { subject, content, name, at }: &Event) -> Result<(), ApiError> {
    let api = shared.api().ok_or_else(|| ApiError::Setup("none has been found".into()))?;
    let reference = match subject {
        Subject::Reference(reference) => reference.clone(),
        Subject::Service(path) => reference_to(&api.get(path).await?),
    };
    let path = format!("/api/v1/namespaces/{}/events", escape(reference["namespace"].as_str().unwrap_or_default()));
    let event = json!({
        "metadata": { "name": name },
        "involvedObject": reference,
        "type": if content.is_warning { "Warning" } else { "Normal" },
        "reason": content.reason,
        "message": content.message,
        "source": { "component": "vipd", "host": shared.node_name },
        "firstTimestamp": format!("{at:.0}"),
        "lastTimestamp": format!("{at:.0}"),
        "count": 1,
    });
    api.write(Method::POST, &path, &event).await.map(drop)
}

fn reference_to(object: &Value) -> Value {
    let [namespace, name, uid] = ["namespace", "name", "uid"].map(|name| &object["metadata"][name]);
    json!({ "apiVersion": "v1", "kind": object["kind"], "namespace": namespace, "name": name, "uid": uid })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keep_event(unsent: &watch::Sender<Unsent>, name: impl ToString, at: Timestamp) {
        let content = ServiceEvent { is_warning: false, reason: "Test".into(), message: String::new() };
        let event = Event { subject: Subject::Reference(Value::Null), content, name: name.to_string(), at };
        keep(unsent, event, &ApiError::Late);
    }

    #[test]
    fn an_event_is_kept_for_a_server_that_is_failing_or_shutting_down() {
        let answer = |code| ApiError::Status { status: StatusCode::from_u16(code).unwrap(), message: String::new() };
        let kept = [403, 404, 409, 422, 429, 500, 503].into_iter().filter(|code| is_temporary(&answer(*code)));
        assert_eq!(Vec::from_iter(kept), [429, 500, 503]);
        assert!(is_temporary(&ApiError::Late));
    }

    #[test]
    fn a_full_queue_drops_its_first_event() {
        let unsent = watch::Sender::default();
        (0..=MAX_UNSENT).for_each(|number| keep_event(&unsent, number, Timestamp::now()));
        assert_eq!(unsent.borrow().len(), MAX_UNSENT);
        assert_eq!(take_next(&unsent).unwrap().0.name, "1");
    }

    #[test]
    fn an_event_that_is_too_old_is_dropped() {
        let unsent = watch::Sender::default();
        keep_event(&unsent, "old", Timestamp::now() - MAX_AGE);
        keep_event(&unsent, "recent", Timestamp::now() - MAX_AGE / 2);
        assert!(take_next(&unsent).is_none());
        assert_eq!(take_next(&unsent).unwrap().0.name, "recent");
    }
}
