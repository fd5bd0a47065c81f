//! Finds an API server, notices when it stops answering, and learns the realm from it.

use std::sync::Arc;
use std::time::Duration;

use ring::digest::{Context, SHA256};
use tokio::time::{sleep, sleep_until};

use super::cache::{Owner, Source};
use super::shared::{Component, Shared};
use crate::base::{Backoff, first_answer};
use crate::config::Services;
use crate::http::dial::host_of;
use crate::kubernetes::{Api, ApiError, Candidate, Credential, InUse, List, MAX_RETRIES, NoBody, ServerList, within};

const DEADLINE: Duration = Duration::from_secs(3);
/// A watch cannot tell a quiet server from a dead one, so one small read does.
const ASK_EVERY: Duration = Duration::from_secs(3);
const HEAD_START: Duration = Duration::from_millis(100);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub async fn run(shared: Arc<Shared>) {
    if let Some(name) = &shared.settings.realm {
        shared.set_realm(digest([name.as_bytes()]));
    }
    let mut servers = ServerList::new(&shared.settings.access);
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    let mut next = None;
    loop {
        let connected = match next.take() {
            Some(server) => Ok(server),
            None => connect(&shared, &mut servers).await,
        };
        match connected {
            Ok(server) => {
                let address = server.api.credential.server.as_ref().and_then(|url| host_of(url).parse().ok());
                shared.lock().cache.set_owned(Source::Kubeconfig, Owner::ApiUrl.of(address).collect());
                shared.set_error(Component::Connection, None);
                shared.server.send_replace(Some(server.clone()));
                backoff.reset();
                next = monitor(&shared, &server.api, &mut servers).await;
                servers.discovery.server_left(&server.api);
                server.api.disconnect();
            }
            Err(why) => {
                shared.set_error(Component::Connection, Some(format!("cannot read the Services: {why}")));
                shared.server.send_if_modified(|server| server.take().is_some());
                sleep(backoff.next_pause()).await;
            }
        }
    }
}

async fn connect(shared: &Shared, servers: &mut ServerList) -> Result<InUse, String> {
    let (settings, addresses) = (&shared.settings, shared.addresses.borrow().clone());
    let candidates = servers.candidates(&addresses)?;
    let attempts = candidates.iter().map(|server| within(DEADLINE, ask(&server.api, settings))).collect();
    let (index, answer) = first_answer(attempts, HEAD_START).await.map_err(|errors| {
        let failed = candidates.iter().zip(&errors).filter(|(_, error)| !matches!(error, ApiError::Busy(_)));
        failed.for_each(|(server, _)| server.api.disconnect());
        // An error with an HTTP status is reported in preference to a failed connection.
        let best = candidates.iter().zip(errors).min_by_key(|(_, error)| error.status().is_none());
        best.map_or("no API server is known".into(), |(Candidate { api, .. }, why)| format!("{} {why}", api.target))
    })?;
    let api = candidates[index].api.clone();
    if !shared.knows_realm() {
        let missing = || format!("{} has not created the Service default/kubernetes yet", api.target);
        shared.set_realm(realm(settings, &api.credential, &answer).ok_or_else(missing)?);
    }
    Ok(InUse { api, version: answer.metadata.version() })
}

/// Returns when the server fails or the credential is replaced. One that has vanished is used for as long as it works.
///
/// A busy server is waited for, so its watches stay open. If it is still busy after that, the other servers are asked,
/// and the first that answers is returned.
async fn monitor(shared: &Shared, api: &Arc<Api>, servers: &mut ServerList) -> Option<InUse> {
    loop {
        servers.discovery.server_answered(api);
        sleep(ASK_EVERY).await;
        if servers.credentials.current().is_ok_and(|current| !Arc::ptr_eq(&current, &api.credential)) {
            return None;
        }
        for retries in 0.. {
            let busy = match within(DEADLINE, ask(api, &shared.settings)).await {
                Ok(_) => break,
                Err(ApiError::Busy(busy)) if retries < MAX_RETRIES => busy,
                Err(_) => return None,
            };
            if retries > 0
                && let Ok(other) = connect(shared, servers).await
            {
                return Some(other);
            }
            sleep_until(busy.until).await;
        }
    }
}

async fn ask(api: &Api, settings: &Services) -> Result<List<NoBody>, ApiError> {
    let namespace = settings.namespace.as_deref().unwrap_or("default");
    api.get_as(&format!("/api/v1/namespaces/{namespace}/services?fieldSelector=metadata.name%3Dkubernetes")).await
}

fn realm(settings: &Services, credential: &Credential, answer: &List<NoBody>) -> Option<u64> {
    let authority = credential.authority.as_deref().unwrap_or_default();
    let cluster = cluster_id(settings.namespace.as_deref(), authority, answer)?;
    Some(digest([cluster].into_iter().chain(scope(settings))))
}

/// The namespace and the classes, which say what Services an installation serves.
pub(super) fn scope(settings: &Services) -> impl Iterator<Item = &[u8]> {
    let names = [&settings.namespace].into_iter().chain(&settings.classes);
    names.map(|name| name.as_deref().unwrap_or_default().as_bytes())
}

/// A cluster is known by the UID of the Service `default/kubernetes`. A role for one namespace cannot read that, and
/// goes by the cluster's certificate authority.
///
/// A new API server answers before it has created that Service. A node that went by anything else then would never
/// meet the nodes that start later, and both would hold every address.
fn cluster_id<'a>(namespace: Option<&str>, authority: &'a [u8], answer: &'a List<NoBody>) -> Option<&'a [u8]> {
    match namespace {
        Some(_) => Some(authority),
        None => answer.items.iter().flatten().next().map(|service| service.metadata.uid.as_bytes()),
    }
}

/// The same in every version of vipd.
pub(super) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(part);
        context.update(&[0]);
    }
    context.finish().as_ref().first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cluster_has_no_id_until_its_first_service_exists() {
        let list = |items| serde_json::from_value(json!({ "metadata": {}, "items": items })).unwrap();
        let (empty, created) = (list(json!([])), list(json!([{ "metadata": { "uid": "1" } }])));
        assert_eq!(cluster_id(None, b"ca", &empty), None);
        assert_eq!(cluster_id(None, b"ca", &created), Some(&b"1"[..]));
        assert_eq!(cluster_id(Some("team-a"), b"ca", &empty), Some(&b"ca"[..]));
    }
}
