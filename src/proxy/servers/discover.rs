//! Reads the cluster's own list of its API servers, from the best one known.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::members::Members;
use super::search::SearchState;
use super::{Found, Health, Server};
use crate::base::jitter;
use crate::kubernetes::{Api, ApiError, Event, Reflector, Target, endpoints_of};

const RETRY_EVERY: Duration = Duration::from_secs(2);
/// For a credential that may get the list but not watch it, such as a kubelet's.
const POLL_EVERY: Duration = Duration::from_secs(5);

pub async fn follow(state: &SearchState, members: &watch::Sender<Members>) {
    let (mut found, mut credential) = (state.found.subscribe(), state.credential.clone());
    let update = |list: &[SocketAddr]| {
        state.update(|found| found.discovery_error = None);
        let has_changed = members.send_if_modified(|members| {
            let before = members.clone();
            members.set_listed(list, Instant::now());
            *members != before
        });
        // A server takes itself off the list as soon as it is told to stop.
        if has_changed {
            state.recheck.send_replace(());
        }
    };
    for turn in 0.. {
        credential.mark_unchanged();
        let chosen = choose(&found.borrow_and_update(), turn);
        let Some(server) = chosen else {
            state.update(|found| found.discovery_error = Some("no API server is ready".into()));
            let _ = found.wait_for(|found| found.servers.iter().any(can_list)).await;
            continue;
        };
        let reading = async {
            let why = match state.credential_for(&server) {
                Ok(credential) => {
                    let error = read(&Api::new(Target::Address(server.address), credential), &update).await;
                    format!("{} {error}", server.address)
                }
                Err(why) => why,
            };
            state.update(|found| found.discovery_error = Some(why));
            sleep(jitter(RETRY_EVERY)).await;
        };
        let is_lost = |found: &Found| !found.servers.iter().any(|it| it.address == server.address && can_list(it));
        tokio::select! {
            () = reading => {}
            _ = found.wait_for(is_lost) => {}
            _ = credential.changed() => {}
        }
    }
}

fn can_list(server: &Server) -> bool {
    server.health <= Health::Unsure
}

/// Each takes its turn, so that one which is ready and yet cannot list them does not hide the others.
fn choose(found: &Found, turn: usize) -> Option<Server> {
    let mut able: Vec<&Server> = found.servers.iter().filter(|server| can_list(server)).collect();
    able.sort_by_key(|server| server.rank());
    Some(able[turn.checked_rem(able.len())?].clone())
}

/// Passes on the list after each change, until the server fails.
async fn read(api: &Api, update: impl Fn(&[SocketAddr]) + Send + Sync) -> ApiError {
    let mut list = Vec::new();
    let mut handle = |event: Event<Value>| match event {
        Event::Put(_, object) => list = endpoints_of(&object.body),
        Event::Deleted(_) => list.clear(),
        Event::Lost(_) => {}
        Event::Synced(_) => update(&list),
    };
    let mut reflector = Reflector::of_one("/api/v1/namespaces/default/endpoints", "kubernetes", Some(POLL_EVERY));
    reflector.run(api, &mut handle).await
}
