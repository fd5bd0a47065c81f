//! The driver against faults that a real store will not produce on demand.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::stream::{self, StreamExt};
use tokio::sync::{broadcast, mpsc};

use super::backend::{Backend, Changes, Claim, Entry, Failure, Server};
use super::driver::Driver;
use super::state::{SharedState, StoreKind};
use crate::election::{Owner, Record, StoreEvent, Write};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    Hangs,
    ClosesWatches,
    WatchesAreSilent,
    WritesHang,
}

/// The term of a record is also its revision.
fn entry(term: u64) -> Entry<()> {
    Entry { written: term, renewal: term, term, owner: Owner::Foreign, holder: Some("x".into()), ..Entry::absent(term) }
}

struct Store {
    term: Mutex<u64>,
    events: broadcast::Sender<u64>,
    requests: Mutex<usize>,
}

#[derive(Clone)]
struct Fake {
    name: usize,
    fault: Fault,
    store: Arc<Store>,
}

impl PartialEq for Fake {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for Fake {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(out)
    }
}

impl Fake {
    async fn request(&self, hangs: Fault) {
        *self.store.requests.lock().unwrap() += 1;
        if self.fault == hangs {
            std::future::pending::<()>().await;
        }
    }
}

impl Server for Fake {
    type Basis = ();

    fn disconnect(&self) {}

    async fn read(&self) -> Result<Entry<()>, Failure> {
        self.request(Fault::Hangs).await;
        Ok(entry(*self.store.term.lock().unwrap()))
    }

    async fn watch(&self) -> Result<Changes<()>, Failure> {
        self.request(Fault::Hangs).await;
        let next = async |mut events: broadcast::Receiver<u64>| Some((entry(events.recv().await.ok()?), events));
        Ok(match self.fault {
            Fault::ClosesWatches => stream::empty().boxed(),
            Fault::WatchesAreSilent => stream::pending().boxed(),
            _ => stream::unfold(self.store.events.subscribe(), next).boxed(),
        })
    }

    async fn write(&self, over: &Entry<()>, _: Option<Claim>) -> Result<Entry<()>, Failure> {
        self.request(Fault::WritesHang).await;
        let mut term = self.store.term.lock().unwrap();
        if *term != over.term {
            return Err(Failure::Conflict);
        }
        *term += 1;
        Ok(entry(*term))
    }
}

impl Backend for Vec<Fake> {
    type Server = Fake;

    fn name(&self) -> String {
        "lock".into()
    }

    fn servers(&mut self) -> Result<Vec<Fake>, String> {
        Ok(self.clone())
    }
}

struct Fixture {
    store: Arc<Store>,
    shared: Arc<SharedState>,
    writes: mpsc::UnboundedSender<Write>,
    events: mpsc::UnboundedReceiver<StoreEvent>,
}

impl Fixture {
    fn start(faults: &[Fault]) -> Self {
        let store = Arc::new(Store { term: Mutex::new(5), events: broadcast::Sender::new(8), requests: Mutex::new(0) });
        let server = |(name, &fault)| Fake { name, fault, store: store.clone() };
        let servers: Vec<_> = faults.iter().enumerate().map(server).collect();
        let shared = Arc::new(SharedState::new(StoreKind::Kubernetes, "lock".into()));
        let ((writes, queue), (report, events)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let report = move |event| report.send(event).unwrap();
        tokio::spawn(Driver::new(servers, Duration::from_millis(100), shared.clone(), report).run(queue));
        Self { store, shared, writes, events }
    }

    async fn next(&mut self) -> StoreEvent {
        tokio::time::timeout(Duration::from_secs(30), self.events.recv()).await.unwrap().unwrap()
    }

    async fn read(&mut self) -> Record {
        let event = self.next().await;
        let StoreEvent::Read(record) = event else { panic!("{event:?}") };
        record
    }

    /// The event that ends the write.
    async fn write_over(&mut self, record: Record) -> StoreEvent {
        self.writes.send(Write::Release { over: record.revision }).unwrap();
        loop {
            match self.next().await {
                StoreEvent::Read(_) => {}
                outcome => return outcome,
            }
        }
    }

    fn server(&self) -> String {
        self.shared.lock().state.server.clone().unwrap()
    }
}

#[tokio::test]
async fn a_watch_that_lags_behind_a_write_never_brings_an_older_record() {
    let mut fixture = Fixture::start(&[Fault::None]);
    let first = fixture.read().await;
    assert!(matches!(fixture.write_over(first).await, StoreEvent::Written(Record { term: 6, .. })));
    fixture.store.events.send(5).unwrap();
    assert_eq!(fixture.read().await.term, 6);
    assert_eq!(fixture.write_over(first).await, StoreEvent::Conflict);
    assert_eq!(fixture.read().await.term, 6);
}

#[tokio::test]
async fn a_write_that_loses_a_race_is_followed_by_the_winners_record() {
    let mut fixture = Fixture::start(&[Fault::WatchesAreSilent]);
    let first = fixture.read().await;
    *fixture.store.term.lock().unwrap() = 9;
    assert_eq!(fixture.write_over(first).await, StoreEvent::Conflict);
    assert_eq!(fixture.read().await.term, 9);
}

#[tokio::test]
async fn a_server_whose_watches_miss_changes_is_left_for_the_next() {
    let mut fixture = Fixture::start(&[Fault::WatchesAreSilent, Fault::None]);
    for _ in 0..4 {
        fixture.read().await;
        *fixture.store.term.lock().unwrap() += 1;
    }
    assert_eq!(fixture.server(), "1");
}

#[tokio::test]
async fn hung_servers_are_passed_over_within_one_read() {
    let mut fixture = Fixture::start(&[Fault::Hangs, Fault::Hangs, Fault::Hangs, Fault::Hangs, Fault::None]);
    while fixture.next().await == StoreEvent::Unavailable {}
    assert_eq!(fixture.server(), "4");
    let mut fixture = Fixture::start(&[Fault::Hangs]);
    assert_eq!(fixture.next().await, StoreEvent::Unavailable);
    assert_eq!(fixture.shared.lock().state.trouble.as_ref().unwrap().why, "0 did not answer in 2s");
}

#[tokio::test]
async fn after_a_write_hangs_the_next_goes_to_another_server() {
    let mut fixture = Fixture::start(&[Fault::WritesHang, Fault::None]);
    let record = fixture.read().await;
    assert_eq!(fixture.write_over(record).await, StoreEvent::WriteFailed);
    let record = fixture.read().await;
    assert!(matches!(fixture.write_over(record).await, StoreEvent::Written(_)));
}

#[tokio::test]
async fn watches_that_close_at_once_are_reopened_ever_more_slowly() {
    let (mut fixture, start) = (Fixture::start(&[Fault::ClosesWatches]), Instant::now());
    while start.elapsed() < Duration::from_secs(4) {
        fixture.read().await;
    }
    let requests = *fixture.store.requests.lock().unwrap();
    assert!(requests <= 20, "{requests} requests");
}
