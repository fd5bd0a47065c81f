//! The loop that runs elections: sleep, read the shared sockets, and give a turn to each driver that has input or a
//! deadline. All groups share one loop. The Services have their own, as refreshing thousands of addresses takes long.

use std::sync::mpsc::{self, TryRecvError};
use std::time::Duration;
use std::{io, panic, process, thread};

use tokio::sync::oneshot;
use tracing::Span;
use tracing::span::EnteredSpan;

use super::SetupError;
use crate::base::BootTime;
use crate::net::Network;
use crate::net::poller::{Poller, Token, Waker};
use crate::net::sys::boot_time;
use crate::net::topology::Change;

/// Sockets that were read longer ago than this may hold more, as the thread may have been stalled.
const READ_LASTS: Duration = Duration::from_millis(2);
/// A wake-up costs more than a turn. So for each further driver, the loop may sleep this much past a deadline, and
/// then serves all that have come due. One driver alone is never late.
const SLACK_PER_DRIVER: Duration = Duration::from_micros(20);
const IDLE: Duration = Duration::from_secs(3600);

/// Connects one election to the node. A group's driver must never wait, as all groups share its thread.
pub trait Driver: Send {
    /// Notes what has changed on the node's links. Returns whether that calls for a turn.
    fn links_changed(&mut self, changes: &[Change]) -> bool;

    /// Gives the election all that has arrived for it.
    fn deliver(&mut self, _: &mut Network) {}

    /// Does what is due. Returns the next deadline, or `None` once the election has stopped.
    fn advance(&mut self, network: &mut Network) -> Option<BootTime>;

    /// How long after a deadline its turn may come without harm.
    fn tolerance(&self) -> Duration {
        Duration::ZERO
    }

    /// Called once, after it has stopped.
    fn finish(self: Box<Self>, _: &mut Network) {}
}

/// The way to a loop's thread, which ends when this is dropped and its last driver has stopped.
pub struct EventLoop {
    additions: mpsc::Sender<Addition>,
    waker: Waker,
}

type Addition = Box<dyn FnOnce(&mut Network) -> Option<Entry> + Send>;

struct Entry {
    driver: Box<dyn Driver>,
    token: Token,
    span: Span,
    due: BootTime,
    tolerance: Duration,
}

impl EventLoop {
    pub fn spawn(name: &str) -> Result<Self, SetupError> {
        let poller = Poller::new()?;
        let (network, waker, (additions, inbox)) = (Network::open(&poller)?, poller.waker(), mpsc::channel());
        let (entries, ready, changes, read_at, read_again_at) = Default::default();
        let mut state = Loop { poller, network, inbox, entries, ready, changes, read_at, read_again_at };
        let run = move || {
            // A daemon that lived on without its elections would look healthy and never hold a VIP again.
            match panic::catch_unwind(panic::AssertUnwindSafe(|| state.run())) {
                Ok(Ok(())) => return,
                Ok(Err(error)) => eprintln!("error: the elections cannot wait for their sockets: {error}"),
                Err(_panic) => {}
            }
            process::exit(1);
        };
        thread::Builder::new().name(name.into()).spawn(run).map_err(SetupError::Thread)?;
        Ok(Self { additions, waker })
    }

    /// A waker for a driver that is about to be added.
    pub fn new_waker(&self) -> Waker {
        self.waker.sibling()
    }

    /// Builds a driver on the loop's thread, and runs it until it stops. It logs in the caller's span.
    pub fn add<D: Driver + 'static, F: FnOnce(&mut Network) -> Result<D, SetupError> + Send + 'static>(
        &self,
        token: Token,
        build: F,
    ) -> oneshot::Receiver<Result<(), SetupError>> {
        let ((reply, outcome), span, due) = (oneshot::channel(), Span::current(), BootTime::default());
        let _ = self.additions.send(Box::new(move |network| {
            let (entry, outcome) = match span.in_scope(|| build(network)) {
                Ok(driver) => {
                    (Some(Entry { tolerance: driver.tolerance(), driver: Box::new(driver), token, span, due }), Ok(()))
                }
                Err(error) => (None, Err(error)),
            };
            let _ = reply.send(outcome);
            entry
        }));
        self.waker.wake();
        outcome
    }
}

/// The span that the loop logs in. It stays entered until another driver has a turn, since entering and leaving it
/// is a noticeable part of a heartbeat's cost.
#[derive(Default)]
struct TurnSpan(Option<EnteredSpan>);

impl TurnSpan {
    fn enter(&mut self, span: &Span) {
        if self.0.as_deref() != Some(span) {
            self.exit();
            self.0 = Some(span.clone().entered());
        }
    }

    fn exit(&mut self) {
        self.0 = None;
    }
}

struct Loop {
    poller: Poller,
    network: Network,
    inbox: mpsc::Receiver<Addition>,
    entries: Vec<Entry>,
    read_at: BootTime,
    read_again_at: BootTime,
    /// These two are kept between reads only for their memory.
    ready: Vec<Token>,
    changes: Vec<Change>,
}

impl Loop {
    fn run(&mut self) -> io::Result<()> {
        let mut span = TurnSpan::default();
        loop {
            loop {
                match self.inbox.try_recv() {
                    Ok(addition) => {
                        span.exit();
                        self.read()?;
                        self.entries.extend(addition(&mut self.network));
                    }
                    Err(TryRecvError::Disconnected) if self.entries.is_empty() => return Ok(()),
                    Err(_) => break,
                }
            }
            if !self.network.has_unreported_changes() {
                self.poller.wait(self.wake_at(), &mut self.ready)?;
            }
            self.read()?;
            let mut index = 0;
            while let Some(entry) = self.entries.get(index) {
                let is_due = entry.due <= self.read_at;
                if is_due {
                    span.enter(&entry.span);
                }
                let keeps_running = !is_due || self.turn(index)?;
                index += usize::from(keeps_running);
            }
        }
    }

    fn wake_at(&self) -> BootTime {
        let slack = SLACK_PER_DRIVER * self.entries.len().saturating_sub(1) as u32;
        let latest = |entry: &Entry| entry.due + slack.min(entry.tolerance);
        self.entries.iter().map(latest).min().unwrap_or_else(|| boot_time() + IDLE)
    }

    /// Reads the shared sockets, and makes due each driver that has input.
    fn read(&mut self) -> io::Result<()> {
        let mut took = self.read_once()?;
        if took > READ_LASTS {
            took = self.read_once()?;
        }
        // A flood makes every read slow, and the drivers must still get their share of the time.
        self.read_again_at = boot_time() + took.max(READ_LASTS);
        Ok(())
    }

    /// Returns how long it took. Whatever arrived before `read_at` has been read, even if the thread is stalled here.
    fn read_once(&mut self) -> io::Result<Duration> {
        self.read_at = boot_time();
        self.poller.wait(BootTime::default(), &mut self.ready)?;
        self.network.read(&self.ready, &mut self.changes);
        self.poller.take_woken(&mut self.ready);
        for entry in &mut self.entries {
            let is_affected = !self.changes.is_empty() && entry.driver.links_changed(&self.changes);
            if is_affected || self.ready.contains(&entry.token) {
                entry.due = BootTime::default();
            }
        }
        self.ready.clear();
        self.changes.clear();
        Ok(boot_time() - self.read_at)
    }

    /// An election that was told the time before a heartbeat that had arrived would take its own delay for the holder's
    /// silence. So the sockets are read again after turns that took long. Returns whether they were.
    fn read_if_old(&mut self) -> io::Result<bool> {
        if boot_time() > self.read_again_at { self.read().map(|()| true) } else { Ok(false) }
    }

    /// Returns false if the driver has stopped and is removed.
    fn turn(&mut self, index: usize) -> io::Result<bool> {
        self.read_if_old()?;
        self.entries[index].driver.deliver(&mut self.network);
        if self.read_if_old()? {
            self.entries[index].driver.deliver(&mut self.network);
        }
        let next = self.entries[index].driver.advance(&mut self.network);
        match next {
            Some(due) => self.entries[index].due = due,
            None => self.entries.remove(index).driver.finish(&mut self.network),
        }
        Ok(next.is_some())
    }
}
