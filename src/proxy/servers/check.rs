//! Asks one server for `/readyz` again and again, on a connection that is kept open.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::search::SearchState;
use super::{Health, Server, Source};
use crate::election::Outcome;
use crate::http::dial::DialError;
use crate::kubernetes::{Api, ApiError, Credential, Target, judge_page};

const EVERY: Duration = Duration::from_secs(1);
/// The local server has all of this node's connections, and only this node asks it so often.
const LOCAL_EVERY: Duration = Duration::from_millis(250);
const LEAST_PAUSE: Duration = Duration::from_millis(50);
/// A server waits 2 s for etcd before it says that it is not ready.
const DEADLINE: Duration = Duration::from_secs(3);
const PING_DEADLINE: Duration = Duration::from_secs(2);
const DEAD_AFTER: Duration = Duration::from_secs(5);

pub async fn follow(address: SocketAddr, state: SearchState) {
    let anonymous = Api::new(Target::Address(address), Arc::new(Credential::anonymous()));
    let mut checker = Checker { anonymous, known: None };
    let mut recheck = state.recheck.subscribe();
    let mut unreachable_since = None;
    loop {
        recheck.mark_unchanged();
        let server = state.found.borrow().servers.iter().find(|server| server.address == address).cloned();
        let Some(server) = server else { return };
        checker.known = state.credential_for(&server).ok().map(|it| Api::new(Target::Address(address), it));

        let started = Instant::now();
        let (mut health, why) = match timeout(DEADLINE, checker.ask_if_ready()).await {
            Ok(answer) => answer,
            Err(_) => {
                let why = "does not answer".to_owned();
                // New connections should not wait for the ping.
                if server.health == Health::Ready {
                    report(&state, address, Health::Unreachable, why.clone());
                }
                match checker.is_alive().await {
                    true => (Health::Unready, "is slow to answer /readyz".into()),
                    false => (Health::Unreachable, why),
                }
            }
        };
        if health != Health::Unreachable {
            unreachable_since = None;
        } else if unreachable_since.get_or_insert(started).elapsed() >= DEAD_AFTER {
            health = Health::Dead;
        }
        report(&state, address, health, why);

        let period = if server.local && health < Health::Unreachable { LOCAL_EVERY } else { EVERY };
        sleep(LEAST_PAUSE).await;
        let _ = timeout(period - LEAST_PAUSE, recheck.changed()).await;
    }
}

fn report(state: &SearchState, address: SocketAddr, health: Health, why: String) {
    state.update(|found| {
        let Some(server) = found.servers.iter_mut().find(|server| server.address == address) else { return };
        if is_worth_logging(server, health) {
            info!("the API server {address} {why}");
        }
        (server.health, server.why) = (health, why);
    });
}

/// A worker is expected to have no API server of its own.
fn is_worth_logging(server: &Server, health: Health) -> bool {
    match (server.health, health) {
        (Health::Unchecked, Health::Unreachable) => server.source != Source::Loopback,
        (Health::Unreachable, Health::Dead) => false,
        (old, new) => old != new,
    }
}

struct Checker {
    anonymous: Api,
    known: Option<Api>,
}

impl Checker {
    async fn ask_if_ready(&self) -> (Health, String) {
        if let Some(api) = &self.known {
            match api.page("/readyz").await {
                // The credential has expired or is broken, and the page may well be public.
                Ok((StatusCode::UNAUTHORIZED, _)) | Err(ApiError::Setup(_)) => {}
                answer => return judge(answer),
            }
        }
        judge(self.anonymous.page("/readyz").await)
    }

    /// Whether it gives any answer, on a new connection, to a question that does not involve etcd.
    async fn is_alive(&self) -> bool {
        self.known.iter().chain([&self.anonymous]).for_each(Api::disconnect);
        matches!(timeout(PING_DEADLINE, self.anonymous.probe("/livez/ping")).await, Ok(Ok(_)))
    }
}

fn judge(answer: Result<(StatusCode, String), ApiError>) -> (Health, String) {
    match answer {
        Ok((status, page)) => {
            let result = judge_page(status, &page);
            match result.outcome {
                Outcome::Passed => (Health::Ready, "is ready".into()),
                Outcome::Unauthorised => (Health::Unsure, result.reason),
                Outcome::Down if status.is_server_error() => (Health::ShuttingDown, "is shutting down".into()),
                _ => (Health::Unready, result.reason),
            }
        }
        Err(error @ ApiError::Dial(DialError::Tls(_))) => (Health::Untrusted, error.to_string()),
        Err(error @ ApiError::Dial(_)) => (Health::Unreachable, error.to_string()),
        Err(error) => (Health::Unready, error.to_string()),
    }
}
