//! Looks up the names that Services give as their addresses, on the leader.
//!
//! A lookup takes a thread for as long as the resolver waits. So only a few run at once, and one for each namespace,
//! which keeps one tenant's unanswered names from holding up another's.

use std::collections::VecDeque;
use std::io;
use std::mem;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::services::shared::Shared;

const LOOK_UP_EVERY: Duration = Duration::from_secs(3);
const AT_ONCE: usize = 4;
/// At most 100 lookups start in a second.
const GAP: Duration = Duration::from_millis(10);

/// A namespace, and a name that one of its Services asks for.
pub type Question = (Box<str>, Box<str>);

pub async fn run(shared: Arc<Shared>) {
    let mut leading = shared.leading.subscribe();
    let (mut lookups, mut under_way) = (JoinSet::new(), Vec::<Question>::new());
    // Each name with the time of its last answer, the longest ago first.
    let mut queue = VecDeque::<(Option<Instant>, Question)>::new();
    let mut is_outdated = true;
    loop {
        if mem::take(&mut is_outdated) {
            // If no status is written, each node must find the addresses for itself.
            let resolves = *leading.borrow_and_update() || !shared.settings.writes_status;
            let mut questions = shared.lock().cache.questions(resolves);
            questions.retain(|question| !under_way.contains(question));
            queue.retain(|(_, question)| questions.remove(question));
            questions.into_iter().for_each(|question| queue.push_front((None, question)));
        }
        let is_free = |question: &Question| under_way.len() < AT_ONCE && under_way.iter().all(|it| it.0 != question.0);
        let next = queue.iter().position(|(_, question)| is_free(question));
        let due = next.and_then(|next| queue[next].0).map_or_else(Instant::now, |last| last + LOOK_UP_EVERY);
        tokio::select! {
            () = sleep_until(due), if next.is_some() => {
                let Some((_, question)) = next.and_then(|next| queue.remove(next)) else { continue };
                under_way.push(question.clone());
                lookups.spawn_blocking(move || (look_up(&question.1), question));
                sleep(GAP).await;
            }
            Some(Ok((answer, question))) = lookups.join_next() => {
                let mut state = shared.lock();
                if state.cache.set_answer(&question, answer.map_err(|error| error.to_string())) {
                    shared.publish(&mut state);
                }
                under_way.retain(|other| *other != question);
                is_outdated = !state.cache.is_asked(&question) || !*leading.borrow() && shared.settings.writes_status;
                queue.push_back((Some(Instant::now()), question));
            }
            () = shared.wake_resolver.notified() => is_outdated = true,
            _ = leading.changed() => is_outdated = true,
        }
    }
}

fn look_up(name: &str) -> io::Result<Vec<IpAddr>> {
    Ok((name, 0).to_socket_addrs()?.map(|answer| answer.ip()).collect())
}
