//! Turns the seeds into addresses. A slow resolver holds up nothing but the other names.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use hyper::Uri;
use tokio::net::lookup_host;
use tokio::sync::watch;
use tokio::time::timeout;

use super::search::SearchState;
use super::{Health, Search};
use crate::config::Seed;
use crate::http::dial::{host_of, port_of};

const MAX_ADDRESSES_OF_A_NAME: usize = 8;
const LOOK_UP_EVERY: Duration = Duration::from_secs(30);
const LOOK_UP_IN_NEED_EVERY: Duration = Duration::from_secs(2);

pub async fn follow(search: &Search, state: &SearchState, addresses: &watch::Sender<Vec<SocketAddr>>) {
    let (mut credential, mut found) = (state.credential.clone(), state.found.subscribe());
    // A name keeps its last answer while the resolver is away.
    let mut answers = BTreeMap::<Seed, Vec<SocketAddr>>::new();
    let publish = |answers: &BTreeMap<Seed, Vec<SocketAddr>>| {
        let all: Vec<_> = answers.values().flatten().copied().collect();
        addresses.send_if_modified(|old| std::mem::replace(old, all.clone()) != all);
    };
    loop {
        let of_credential = credential.borrow_and_update().as_ref().ok().and_then(|it| it.server.clone());
        let configured = search.access.server.clone().or(of_credential).and_then(seed_at);
        let seeds: Vec<Seed> = search.seeds.iter().cloned().chain(configured).collect();
        answers.retain(|seed, _| seeds.contains(seed));

        let mut names = Vec::new();
        for seed in seeds {
            match seed.host.parse() {
                Ok(address) => drop(answers.insert(seed.clone(), vec![SocketAddr::new(address, seed.port)])),
                Err(_) => names.push(seed),
            }
        }
        publish(&answers);
        for name in names {
            if let Ok(answer) = lookup_host((name.host.clone(), name.port)).await {
                let mut answer: Vec<_> = answer.filter(|address| !address.ip().is_unspecified()).collect();
                answer.sort();
                answer.truncate(MAX_ADDRESSES_OF_A_NAME);
                answers.insert(name, answer);
                publish(&answers);
            }
        }

        let in_need = async {
            tokio::time::sleep(LOOK_UP_IN_NEED_EVERY).await;
            let _ = found.wait_for(|found| found.servers.iter().all(|server| server.health != Health::Ready)).await;
        };
        tokio::select! {
            _ = timeout(LOOK_UP_EVERY, in_need) => {}
            _ = credential.changed() => {}
        }
    }
}

fn seed_at(url: Uri) -> Option<Seed> {
    (url.scheme_str() == Some("https")).then(|| Seed { host: host_of(&url).to_owned(), port: port_of(&url) })
}
