//! Limits what unprivileged users can take of the daemon, over all of its control sockets together.
//!
//! Any local user may call. Each connection costs a descriptor, and each status costs an election's thread some time.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::base::lock;
use crate::daemon::control::Peer;

const MAX_PER_USER: usize = 16;
const MAX_IN_ALL: usize = 64;

/// The user of each unprivileged connection that is open.
static CONNECTED: Mutex<Vec<u32>> = Mutex::new(Vec::new());

pub static GROUP_STATUS: RateLimit = RateLimit::one_every(Duration::from_millis(2));
/// This status lists every Service.
pub static PROCESS_STATUS: RateLimit = RateLimit::one_every(Duration::from_millis(100));

/// An unprivileged user's connection, which is counted until this is dropped.
pub struct Admission {
    user: u32,
}

impl Admission {
    /// `None` if this user, or all users together, have too many connections.
    pub fn of(user: u32) -> Option<Self> {
        let mut connected = connected();
        let own = connected.iter().filter(|other| **other == user).count();
        (own < MAX_PER_USER && connected.len() < MAX_IN_ALL).then(|| {
            connected.push(user);
            Self { user }
        })
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut connected = connected();
        if let Some(index) = connected.iter().position(|user| *user == self.user) {
            connected.swap_remove(index);
        }
    }
}

fn connected() -> MutexGuard<'static, Vec<u32>> {
    lock(&CONNECTED)
}

pub struct RateLimit {
    interval: Duration,
    next: Mutex<Option<Instant>>,
}

impl RateLimit {
    const fn one_every(interval: Duration) -> Self {
        Self { interval, next: Mutex::new(None) }
    }

    /// Waits until this caller may be answered. Root and the daemon's own user never wait.
    pub async fn wait(&self, peer: Peer) {
        if !peer.is_root_or_this_user() {
            sleep_until(self.take_over()).await;
        }
    }

    fn take_over(&self) -> Instant {
        let mut next = lock(&self.next);
        let lock = next.unwrap_or_else(Instant::now).max(Instant::now());
        *next = Some(lock + self.interval);
        lock
    }
}
