//! Waiting for things to happen, and doing things at intervals.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long a wait lasts before the test fails. It is generous, as tests judge outcomes and not speed.
/// One Neutron serves every OpenStack scenario, and on busy cores a single write can take it half a minute.
/// An emulated machine is as slow.
pub const TIMEOUT: Duration = match env!("CARGO_CRATE_NAME").as_bytes() {
    b"openstack" | b"vm" => secs(180),
    _ => secs(30),
};

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// `what` completes the sentence "timed out waiting until ...".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

#[track_caller]
pub fn wait_for<T>(what: &str, poll: impl FnMut() -> Option<T>) -> T {
    wait_for_within(TIMEOUT, what, poll)
}

#[track_caller]
pub fn wait_for_within<T>(timeout: Duration, what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(start.elapsed() < timeout, "timed out after {timeout:?} waiting until {what}");
        // A poll may start a program, so long waits poll less often.
        thread::sleep((start.elapsed() / 8).clamp(millis(10), millis(200)));
    }
}

/// A thread that works once a period until this is dropped. Periods that it misses are not made up.
pub struct Ticker(Option<(Sender<()>, JoinHandle<()>)>);

impl Ticker {
    pub fn start(period: Duration, mut work: impl FnMut() + Send + 'static) -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let mut next = Instant::now();
            while stopped.recv_timeout(next.saturating_duration_since(Instant::now())) == Err(RecvTimeoutError::Timeout)
            {
                work();
                next = (next + period).max(Instant::now() + period / 2);
            }
        });
        Self(Some((stop, thread)))
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}
