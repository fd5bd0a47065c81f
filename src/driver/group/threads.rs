//! Starts the groups' threads.
//!
//! A reload stops a group before it starts it again, and by then the system may refuse a new thread. So the reload
//! reserves its threads first, while it can still be called off.

use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, thread};

type Work = Box<dyn FnOnce() + Send>;

/// Each of these threads waits for its work, and ends if its sender is dropped.
static RESERVED: Mutex<Vec<Sender<Work>>> = Mutex::new(Vec::new());

/// Threads that are kept for groups that are about to start. Those that go unused end when this is dropped.
pub struct ReservedThreads(());

impl ReservedThreads {
    pub fn new(count: usize) -> io::Result<Self> {
        *reserved() = (0..count).map(|_| idle_thread()).collect::<io::Result<_>>()?;
        Ok(Self(()))
    }
}

impl Drop for ReservedThreads {
    fn drop(&mut self) {
        reserved().clear();
    }
}

/// Runs the work on a reserved thread, or else on a new one.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let thread = reserved().pop().map_or_else(idle_thread, Ok)?;
    thread.send(Box::new(work)).map_err(|_| io::Error::other("the group's thread has ended"))
}

fn idle_thread() -> io::Result<Sender<Work>> {
    let (sender, work) = mpsc::channel::<Work>();
    thread::Builder::new().name("election".into()).spawn(move || work.recv().map(|work| work()))?;
    Ok(sender)
}

fn reserved() -> MutexGuard<'static, Vec<Sender<Work>>> {
    RESERVED.lock().unwrap_or_else(PoisonError::into_inner)
}
