//! Follows a store and writes to it: which server to use, when to ask, and what to tell the election.
//!
//! Reads and writes take turns, so each result is at least as new as all that was reported before it. Only a watch can
//! lag, and what it brings late is dropped.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::backend::{Backend, Changes, Claim, Entry, Failure, Latest, Server};
use super::state::SharedState;
use crate::base::{Backoff, first_answer};
use crate::election::{Record, StoreEvent, Write};
use crate::http::dial::excerpt;

const READ_DEADLINE: Duration = Duration::from_secs(2);
const WRITE_DEADLINE: Duration = Duration::from_secs(3);
/// A renewal may be this late before a read asks whether the store still answers.
const RENEWAL_GRACE: Duration = Duration::from_secs(1);
/// The pause between reads while nobody renews, and the longest pause after a failure.
const READ_EVERY: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(125);
/// How long a read waits for one server before it asks the next as well.
const HEAD_START: Duration = Duration::from_millis(500);
/// How often to look for a new credential, or for the local server's return.
const REVIEW_EVERY: Duration = Duration::from_secs(10);

type Basis<B> = <<B as Backend>::Server as Server>::Basis;

pub struct Driver<B: Backend> {
    backend: B,
    latest: Latest<Basis<B>>,
    shared: Arc<SharedState>,
    report: Box<dyn Fn(StoreEvent) + Send + Sync>,
    renew_every: Duration,
    /// The server that last answered, unless the store is unavailable.
    server: Option<B::Server>,
    /// Tried last at the next read.
    suspect: Option<B::Server>,
    watch: Option<Changes<Basis<B>>>,
    /// Changes that reads found and watches did not, since a watch last worked.
    missed: u32,
    /// The record's revision when a write failed. The store counts as failing until some write succeeds.
    write_failed_at: Option<u64>,
    read_at: Instant,
    review_at: Instant,
    backoff: Backoff,
    failed_at: Instant,
}

impl<B: Backend> Driver<B> {
    pub fn new(
        backend: B,
        renew_every: Duration,
        shared: Arc<SharedState>,
        report: impl Fn(StoreEvent) + Send + Sync + 'static,
    ) -> Self {
        let now = Instant::now();
        Self {
            latest: Latest::default(),
            backend,
            shared,
            report: Box::new(report),
            renew_every,
            server: None,
            suspect: None,
            watch: None,
            missed: 0,
            write_failed_at: None,
            read_at: now,
            review_at: now + REVIEW_EVERY,
            backoff: Backoff::new(FIRST_PAUSE, READ_EVERY),
            failed_at: now,
        }
    }

    pub async fn run(mut self, mut writes: UnboundedReceiver<Write>) {
        loop {
            tokio::select! {
                biased;
                write = writes.recv() => match write {
                    Some(write) => self.write(write).await,
                    None => return,
                },
                change = next_change(&mut self.watch) => self.on_watch(change),
                () = sleep_until(self.read_at) => self.read(false).await,
                () = sleep_until(self.review_at) => self.review().await,
            }
        }
    }

    fn on_watch(&mut self, change: Option<Entry<Basis<B>>>) {
        let now = Instant::now();
        let Some(entry) = change else {
            self.watch = None;
            self.read_at = self.read_at.min(now + self.next_pause());
            return;
        };
        if self.latest.is_older_than(&entry) && self.latest.set(Some(entry)) {
            self.missed = 0;
            self.read_at = now + self.renew_every + RENEWAL_GRACE;
            self.publish(StoreEvent::Read);
        }
    }

    async fn review(&mut self) {
        self.review_at = Instant::now() + REVIEW_EVERY;
        let Some(current) = self.server.clone() else { return };
        // A credential that has vanished is used for as long as it works.
        let Ok(servers) = self.backend.servers() else { return };
        let local_first = servers.first().is_some_and(Server::is_local);
        if !servers.contains(&current) || local_first && !current.is_local() {
            self.read(true).await;
        }
    }

    /// Ends in `Read` or `Unavailable`. The server in use is asked first, unless `afresh`.
    async fn read(&mut self, afresh: bool) {
        let started = Instant::now();
        let answer = match self.backend.servers() {
            Ok(mut servers) => {
                let (current, suspect) = (self.server.as_ref().filter(|_| !afresh), self.suspect.take());
                servers.sort_by_key(|server| (Some(server) == suspect.as_ref(), Some(server) != current));
                read_any(servers).await
            }
            Err(why) => Err(Failure::Broken(why)),
        };
        match answer {
            Ok((server, entry)) => self.on_read(server, entry),
            Err(failure) => {
                // A busy server still serves its watches.
                if !matches!(failure, Failure::Busy(_)) {
                    (self.server, self.watch) = (None, None);
                }
                self.read_at = started + self.next_pause().max(FIRST_PAUSE);
                self.shared.report_failure(failure.to_string());
                (self.report)(StoreEvent::Unavailable);
            }
        }
    }

    fn on_read(&mut self, server: B::Server, entry: Entry<Basis<B>>) {
        let (now, changed) = (Instant::now(), self.latest.set(Some(entry)));
        let same_server = self.server.as_ref() == Some(&server);
        self.missed = if same_server { self.missed + u32::from(changed && self.watch.is_some()) } else { 0 };
        if self.missed >= 2 {
            self.suspect = Some(server.clone());
        }
        if changed || !same_server || self.watch.is_none() {
            self.watch = Some(watch(server.clone()));
        }
        if let Some(former) = self.server.replace(server).filter(|_| !same_server) {
            former.disconnect();
        }
        self.read_at = now + if changed { self.renew_every + RENEWAL_GRACE } else { READ_EVERY };
        self.publish(StoreEvent::Read);
    }

    async fn write(&mut self, write: Write) {
        let (over, claim) = match write {
            Write::Hold { over, address, term, duration } => (over, Some(Claim { address, term, duration })),
            Write::Release { over } => (over, None),
        };
        let (Some(server), Some(entry)) = (self.server.clone(), &self.latest.entry) else {
            return (self.report)(StoreEvent::WriteFailed);
        };
        if over != self.latest.revision {
            (self.report)(StoreEvent::Conflict);
            return self.publish(StoreEvent::Read);
        }
        let written = timeout(WRITE_DEADLINE, server.write(entry, claim)).await;
        match written.unwrap_or_else(|_| Err(too_slow(WRITE_DEADLINE))) {
            Ok(entry) => {
                self.latest.set(Some(entry));
                (self.write_failed_at, self.missed) = (None, 0);
                self.read_at = Instant::now() + self.renew_every + RENEWAL_GRACE;
                self.publish(StoreEvent::Written);
            }
            Err(Failure::Conflict) => {
                (self.report)(StoreEvent::Conflict);
                self.read(false).await;
            }
            Err(failure) => {
                self.write_failed_at = Some(self.latest.revision);
                self.shared.report_failure(format!("asked to write, {server} {failure}"));
                if let Failure::Broken(_) = failure {
                    server.disconnect();
                }
                self.suspect = Some(server).filter(|_| !matches!(failure, Failure::Denied(_)));
                (self.report)(StoreEvent::WriteFailed);
                self.read(false).await;
            }
        }
    }

    fn publish(&mut self, event: fn(Record) -> StoreEvent) {
        let (Some(server), Some(entry)) = (&self.server, &self.latest.entry) else { return };
        let Entry { renewal, owner, term, duration, .. } = *entry;
        let (record, name) =
            (Record { revision: self.latest.revision, renewal, owner, term, duration }, self.backend.name());
        {
            let mut shared = self.shared.lock();
            shared.server_is_remote = !server.is_local();
            let state = &mut shared.state;
            (state.name, state.holder, state.term) = (name, entry.holder.as_deref().map(excerpt), Some(term));
        }
        if self.write_failed_at != Some(record.revision) {
            self.shared.report_answering(server.to_string());
        }
        (self.report)(event(record));
        self.backend.observe(server, &record);
    }

    /// The first failure after a time without any is retried at once.
    fn next_pause(&mut self) -> Duration {
        let now = Instant::now();
        if now - std::mem::replace(&mut self.failed_at, now) > REVIEW_EVERY {
            self.backoff.reset();
            return Duration::ZERO;
        }
        self.backoff.next_pause()
    }
}

/// Reads from whichever server answers first. The failure begins with a server's name.
async fn read_any<S: Server>(servers: Vec<S>) -> Result<(S, Entry<S::Basis>), Failure> {
    let deadline = Instant::now() + READ_DEADLINE;
    let head_start = HEAD_START.min(READ_DEADLINE.div_f32(2.0 * servers.len().max(1) as f32));
    let read =
        |server: S| async move { timeout_at(deadline, server.read()).await.unwrap_or(Err(too_slow(READ_DEADLINE))) };
    let failures = match first_answer(servers.iter().cloned().map(read).collect(), head_start).await {
        Ok((index, entry)) => {
            servers[..index].iter().for_each(S::disconnect);
            return Ok((servers[index].clone(), entry));
        }
        Err(failures) => Vec::from_iter(servers.iter().zip(failures)),
    };
    let is_broken = |failure: &Failure| matches!(failure, Failure::Broken(_));
    failures.iter().filter(|(_, failure)| is_broken(failure)).for_each(|(server, _)| server.disconnect());
    // A server's own error is reported in preference to a failed connection.
    Err(match failures.into_iter().min_by_key(|(_, failure)| is_broken(failure)) {
        Some((server, Failure::Busy(why))) => Failure::Busy(format!("{server} {why}")),
        Some((server, failure)) => Failure::Broken(format!("{server} {failure}")),
        None => Failure::Broken("no server is known but the VIP".into()),
    })
}

fn watch<S: Server>(server: S) -> Changes<S::Basis> {
    let opening = async move {
        let opened = timeout(2 * READ_DEADLINE, server.watch()).await.unwrap_or(Err(too_slow(2 * READ_DEADLINE)));
        opened.inspect_err(|failure| tracing::debug!("asked to watch, {server} {failure}")).ok()
    };
    stream::once(opening).flat_map(stream::iter).flatten().boxed()
}

/// `None` when the watch ends.
async fn next_change<Basis>(watch: &mut Option<Changes<Basis>>) -> Option<Entry<Basis>> {
    match watch {
        Some(watch) => watch.next().await,
        None => std::future::pending().await,
    }
}

fn too_slow(deadline: Duration) -> Failure {
    Failure::Broken(format!("did not answer in {}", humantime::format_duration(deadline)))
}
