//! Finds an API server, notices when it stops answering, and learns the realm from it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use ring::digest::{Context, SHA256};
use tokio::sync::watch;
use tokio::time::sleep;

use super::cache::{Owner, Source};
use super::shared::{Part, Server, Shared};
use super::watches::Nothing;
use crate::config::Services;
use crate::kubernetes::{self, Api, ApiError, Credential, Credentials, Discovered, List, within};

const DEADLINE: Duration = Duration::from_secs(3);
/// A watch cannot tell a quiet server from a dead one, so one small read does.
const ASK_EVERY: Duration = Duration::from_secs(3);
const HEAD_START: Duration = Duration::from_millis(100);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub async fn keep(shared: Arc<Shared>) {
    if let Some(name) = &shared.settings.realm {
        shared.set_realm(digest([name.as_bytes()]));
    }
    let (found, discovered) = watch::channel(Discovered::default());
    tokio::join!(kubernetes::discover(shared.server.subscribe(), found, |_| {}), connect(&shared, discovered));
}

async fn connect(shared: &Shared, discovered: watch::Receiver<Discovered>) {
    let settings = &shared.settings;
    let mut credentials = Credentials::new(&settings.access);
    let mut pause = FIRST_PAUSE;
    loop {
        let found = async {
            let credential = credentials.current().await?;
            let addresses = shared.addresses.borrow().clone();
            let targets = kubernetes::targets(&settings.access, &credential, &addresses, &discovered.borrow());
            let apis = targets.into_iter().map(|(target, _)| Api::new(target, credential.clone()));
            let (api, answer) = first_answer(apis.collect(), settings).await?;
            if !shared.knows_realm() {
                let missing = || format!("{} has not created the Service default/kubernetes yet", api.target);
                shared.set_realm(realm(settings, &api.credential, &answer).ok_or_else(missing)?);
            }
            Ok::<_, String>((api, answer))
        };
        match found.await {
            Ok((api, answer)) => {
                let api = Arc::new(api);
                let host = api.credential.server.as_ref().and_then(|url| url.host());
                let address = host.and_then(|host| host.trim_matches(['[', ']']).parse().ok());
                shared.lock().cache.set_owned(Source::Kubeconfig, Owner::ApiUrl.of(address).collect());
                shared.set_trouble(Part::Connection, None);
                shared.server.send_replace(Some(Server { api: api.clone(), version: answer.metadata.version() }));
                pause = FIRST_PAUSE;
                while is_still_good(&api, &mut credentials, settings).await {}
            }
            Err(why) => {
                shared.set_trouble(Part::Connection, Some(format!("cannot read the Services: {why}")));
                shared.server.send_if_modified(|server| server.take().is_some());
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
    }
}

/// A credential that has vanished is used for as long as it works.
async fn is_still_good(api: &Api, credentials: &mut Credentials, settings: &Services) -> bool {
    sleep(ASK_EVERY).await;
    let is_replaced = credentials.current().await.is_ok_and(|current| !Arc::ptr_eq(&current, &api.credential));
    !is_replaced && ask(api, settings).await.is_ok()
}

async fn ask(api: &Api, settings: &Services) -> Result<List<Nothing>, ApiError> {
    let namespace = settings.namespace.as_deref().unwrap_or("default");
    let path = format!("/api/v1/namespaces/{namespace}/services?fieldSelector=metadata.name%3Dkubernetes");
    within(DEADLINE, api.get_as(&path)).await
}

async fn first_answer(apis: Vec<Api>, settings: &Services) -> Result<(Api, List<Nothing>), String> {
    let ask_in_turn = |(turn, api): (u32, Api)| async move {
        sleep(turn * HEAD_START).await;
        let answer = ask(&api, settings).await;
        (turn, api, answer)
    };
    let mut asked: FuturesUnordered<_> = (0..).zip(apis).map(ask_in_turn).collect();
    let mut failures = Vec::new();
    while let Some((turn, api, answer)) = asked.next().await {
        match answer {
            Ok(answer) => return Ok((api, answer)),
            // A refusal says more than silence.
            Err(error) => failures.push((error.status().is_none(), turn, format!("{} {error}", api.target))),
        }
    }
    Err(failures.into_iter().min().map_or("no API server is known".into(), |(.., why)| why))
}

fn realm(settings: &Services, credential: &Credential, answer: &List<Nothing>) -> Option<u64> {
    let cluster = cluster_id(settings.namespace.as_deref(), credential.authority(), answer)?;
    let names = [&settings.namespace].into_iter().chain(&settings.classes);
    Some(digest([cluster].into_iter().chain(names.map(|name| name.as_deref().unwrap_or_default().as_bytes()))))
}

/// A cluster is known by the UID of the Service `default/kubernetes`. A role for one namespace cannot read that, and
/// goes by the cluster's certificate authority.
///
/// A new API server answers before it has created that Service. A node that went by anything else then would never
/// meet the nodes that start later, and both would hold every address.
fn cluster_id<'a>(namespace: Option<&str>, authority: &'a [u8], answer: &'a List<Nothing>) -> Option<&'a [u8]> {
    match namespace {
        Some(_) => Some(authority),
        None => answer.items.iter().flatten().next().map(|service| service.metadata.uid.as_bytes()),
    }
}

/// The same in every version of vipd.
fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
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
