//! Follows a store and writes to it: which server to use, when to ask, and what to tell the election.
//!
//! Reads and writes take turns, so each result is at least as new as all that was told before it. Only a watch can
//! lag, and the ledger drops what it brings late.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream, FuturesUnordered, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::backend::{Backend, Claim, Entry, Failure, Place, Server};
use super::ledger::Ledger;
use super::state::Shared;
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
/// Each place's entry, or `None` where it may not be read.
type Reading<Basis> = Vec<Option<Entry<Basis>>>;

pub struct Driver<B: Backend> {
    backend: B,
    places: Vec<String>,
    ledger: Ledger<Basis<B>>,
    shared: Arc<Shared>,
    tell: Box<dyn Fn(StoreEvent) + Send + Sync>,
    renew_every: Duration,
    /// The server that last answered, unless the store is unavailable.
    server: Option<B::Server>,
    /// Tried last at the next read.
    suspect: Option<B::Server>,
    watch: Option<Watch<Basis<B>>>,
    /// Changes that reads found and watches did not, since a watch last worked.
    missed: u32,
    /// The record's revision when a write failed. The store counts as troubled until some write lands.
    write_failed_at: Option<u64>,
    read_at: Instant,
    review_at: Instant,
    /// The pause before the next read after a failure. It doubles until the store has been calm for a while.
    pause: Duration,
    failed_at: Instant,
}

/// Yields `None` when the watch of any place ends.
type Watch<Basis> = BoxStream<'static, Option<(Place, Entry<Basis>)>>;

impl<B: Backend> Driver<B> {
    pub fn new(
        backend: B,
        renew_every: Duration,
        shared: Arc<Shared>,
        tell: impl Fn(StoreEvent) + Send + Sync + 'static,
    ) -> Self {
        let (places, now) = (backend.places(), Instant::now());
        Self {
            ledger: Ledger::new(places.len()),
            backend,
            places,
            shared,
            tell: Box::new(tell),
            renew_every,
            server: None,
            suspect: None,
            watch: None,
            missed: 0,
            write_failed_at: None,
            read_at: now,
            review_at: now + REVIEW_EVERY,
            pause: Duration::ZERO,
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

    fn on_watch(&mut self, change: Option<(Place, Entry<Basis<B>>)>) {
        let now = Instant::now();
        let Some((place, entry)) = change else {
            self.watch = None;
            self.read_at = self.read_at.min(now + self.next_pause());
            return;
        };
        if self.ledger.offer(place, entry, now) {
            self.missed = 0;
            self.read_at = now + self.renew_every + RENEWAL_GRACE;
            self.publish(StoreEvent::Read);
        }
    }

    async fn review(&mut self) {
        self.review_at = Instant::now() + REVIEW_EVERY;
        let Some(current) = self.server.clone() else { return };
        // A credential that has vanished is used for as long as it works.
        let Ok(servers) = self.backend.servers().await else { return };
        let local_first = servers.first().is_some_and(Server::is_local);
        if !servers.contains(&current) || local_first && !current.is_local() {
            self.read(true).await;
        }
    }

    /// Ends in `Read` or `Unavailable`. The server in use is asked first, unless `afresh`.
    async fn read(&mut self, afresh: bool) {
        let started = Instant::now();
        let answer = match self.backend.servers().await {
            Ok(mut servers) => {
                let (current, suspect) = (self.server.as_ref().filter(|_| !afresh), self.suspect.take());
                servers.sort_by_key(|server| (Some(server) == suspect.as_ref(), Some(server) != current));
                first_answer(servers, self.places.len()).await
            }
            Err(why) => Err(why),
        };
        match answer {
            Ok((server, reading)) => self.on_reading(server, reading),
            Err(why) => {
                (self.server, self.watch) = (None, None);
                self.read_at = started + self.next_pause().max(FIRST_PAUSE);
                self.shared.report_trouble(why);
                (self.tell)(StoreEvent::Unavailable);
            }
        }
    }

    fn on_reading(&mut self, server: B::Server, reading: Reading<Basis<B>>) {
        let now = Instant::now();
        let mut changed = false;
        for (place, entry) in reading.into_iter().enumerate() {
            changed |= self.ledger.set(place, entry, now);
        }
        let same_server = self.server.as_ref() == Some(&server);
        self.missed = if same_server { self.missed + u32::from(changed && self.watch.is_some()) } else { 0 };
        if self.missed >= 2 {
            self.suspect = Some(server.clone());
        }
        if changed || !same_server || self.watch.is_none() {
            let readable = (0..self.places.len()).filter(|&place| self.ledger.entry(place).is_some());
            self.watch = Some(stream::select_all(readable.map(|place| watch(server.clone(), place))).boxed());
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
        let Some(server) = self.server.clone() else {
            return (self.tell)(StoreEvent::WriteFailed);
        };
        if over != self.ledger.revision() {
            (self.tell)(StoreEvent::Conflict);
            return self.publish(StoreEvent::Read);
        }
        let written = timeout(WRITE_DEADLINE, write_in_use(&server, &mut self.ledger, claim)).await;
        match written.unwrap_or_else(|_| Err(too_slow(WRITE_DEADLINE))) {
            Ok(()) => {
                (self.write_failed_at, self.missed) = (None, 0);
                self.read_at = Instant::now() + self.renew_every + RENEWAL_GRACE;
                self.publish(StoreEvent::Written);
            }
            Err(Failure::Conflict) => {
                (self.tell)(StoreEvent::Conflict);
                self.read(false).await;
            }
            Err(failure) => {
                self.write_failed_at = Some(self.ledger.revision());
                self.shared.report_trouble(format!("asked to write, {server} {failure}"));
                if let Failure::Broken(_) = failure {
                    server.disconnect();
                    self.suspect = Some(server);
                }
                (self.tell)(StoreEvent::WriteFailed);
                self.read(false).await;
            }
        }
    }

    fn publish(&mut self, event: fn(Record) -> StoreEvent) {
        let now = Instant::now();
        let (Some(server), Some((record, holder))) = (&self.server, self.ledger.record(now)) else { return };
        let names: Vec<_> = self.ledger.in_use(now).iter().map(|(place, _)| &*self.places[*place]).collect();
        {
            let state = &mut self.shared.lock().state;
            (state.name, state.holder, state.term) = (names.join(" and "), holder.map(excerpt), Some(record.term));
        }
        self.shared.lock().server_is_remote = !server.is_local();
        if self.write_failed_at != Some(record.revision) {
            self.shared.report_answering(server.to_string());
        }
        (self.tell)(event(record));
        self.backend.observe(server, &record);
    }

    fn next_pause(&mut self) -> Duration {
        let now = Instant::now();
        let calm = now - std::mem::replace(&mut self.failed_at, now) > REVIEW_EVERY;
        self.pause = if calm { Duration::ZERO } else { (self.pause * 2).clamp(FIRST_PAUSE, READ_EVERY) };
        self.pause
    }
}

/// Every node writes the places in one order, so the first of them settles a race.
async fn write_in_use<S: Server>(
    server: &S,
    ledger: &mut Ledger<S::Basis>,
    claim: Option<Claim>,
) -> Result<(), Failure> {
    let in_use: Vec<_> = ledger.in_use(Instant::now()).into_iter().map(|(place, over)| (place, over.clone())).collect();
    for (place, over) in in_use {
        let entry = server.write(place, &over, claim).await?;
        ledger.set(place, Some(entry), Instant::now());
    }
    Ok(())
}

/// Asks the servers in order, each as soon as the one before has failed or has had its head start.
async fn first_answer<S: Server>(servers: Vec<S>, places: usize) -> Result<(S, Reading<S::Basis>), String> {
    let deadline = Instant::now() + READ_DEADLINE;
    let head_start = HEAD_START.min(READ_DEADLINE.div_f32(2.0 * servers.len().max(1) as f32));
    let mut failures: Vec<_> = servers.iter().map(|_| too_slow(READ_DEADLINE)).collect();
    let mut waiting = servers.iter().cloned().enumerate();
    let mut asked = FuturesUnordered::new();
    let answer = loop {
        asked.extend(waiting.next().map(|(index, server)| async move { (index, read_all(&server, places).await) }));
        tokio::select! {
            biased;
            answer = asked.next() => match answer {
                Some((index, Ok(reading))) => break Some((index, reading)),
                Some((index, Err(failure))) => failures[index] = failure,
                None => break None,
            },
            () = sleep_until(deadline) => break None,
            () = sleep(head_start), if waiting.len() > 0 => {}
        }
    };
    let tried = servers.len() - waiting.len();
    for (index, server) in servers.iter().enumerate().take(tried) {
        if answer.as_ref().is_none_or(|(winner, _)| *winner != index) && !matches!(failures[index], Failure::Denied(_))
        {
            server.disconnect();
        }
    }
    if let Some((index, reading)) = answer {
        return Ok((servers[index].clone(), reading));
    }
    // A refusal says more than silence.
    let telling = servers.iter().zip(&failures).min_by_key(|(_, failure)| !matches!(failure, Failure::Denied(_)));
    Err(telling.map_or("no server is known but the VIP".into(), |(server, failure)| format!("{server} {failure}")))
}

/// A role may cover only one of the places, and that is enough.
async fn read_all<S: Server>(server: &S, places: usize) -> Result<Reading<S::Basis>, Failure> {
    let results = join_all((0..places).map(|place| server.read(place))).await;
    let any_read = results.iter().any(Result::is_ok);
    let tolerate = |result| match result {
        Ok(entry) => Ok(Some(entry)),
        Err(Failure::Denied(_)) if any_read => Ok(None),
        Err(failure) => Err(failure),
    };
    results.into_iter().map(tolerate).collect()
}

fn watch<S: Server>(server: S, place: Place) -> Watch<S::Basis> {
    let opening = async move {
        match timeout(2 * READ_DEADLINE, server.watch(place)).await.unwrap_or_else(|_| Err(too_slow(2 * READ_DEADLINE)))
        {
            Ok(changes) => changes,
            Err(failure) => {
                tracing::debug!("asked to watch, {server} {failure}");
                stream::empty().boxed()
            }
        }
    };
    stream::once(opening).flatten().map(move |entry| Some((place, entry))).chain(stream::once(async { None })).boxed()
}

async fn next_change<Basis>(watch: &mut Option<Watch<Basis>>) -> Option<(Place, Entry<Basis>)> {
    match watch {
        Some(watch) => watch.next().await.flatten(),
        None => std::future::pending().await,
    }
}

fn too_slow(deadline: Duration) -> Failure {
    Failure::Broken(format!("did not answer in {}", humantime::format_duration(deadline)))
}
