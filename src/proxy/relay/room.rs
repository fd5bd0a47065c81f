//! Shares the process's descriptors out among its relays, so that a flood of all of them leaves some for the rest.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::warn;

use super::Mode;

/// Left for the elections, the checks and the control socket.
const RESERVED_DESCRIPTORS: u64 = 512;

/// In connections, over all relays.
static WANTED: AtomicU64 = AtomicU64::new(0);
static FITTING: AtomicU64 = AtomicU64::new(0);

/// One relay's claim to a number of connections.
pub struct Room(u64);

impl Room {
    /// Raises the process's limit on descriptors as far as needed.
    pub fn make(connections: usize, mode: &Mode) -> Self {
        let room = Self(connections as u64);
        let needed = 2 * (WANTED.fetch_add(room.0, Relaxed) + room.0) + RESERVED_DESCRIPTORS;
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let (current, raised) = (current.unwrap_or(u64::MAX), needed.min(maximum.unwrap_or(u64::MAX)));
        let raise = || setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok();
        let limit = if raised > current && raise() { raised } else { current };
        FITTING.store((limit - RESERVED_DESCRIPTORS.min(limit / 2)) / 2, Relaxed);
        if limit < needed {
            let (fit, flag) = (room.connections(), mode.limit_flag());
            warn!(
                "{mode} takes only {fit} connections, as the process may open {limit} files. \
                 Raise that limit to {needed}, or lower {flag}."
            );
        }
        room
    }

    pub fn resize(&mut self, connections: usize, mode: &Mode) {
        *self = Self(0);
        *self = Self::make(connections, mode);
    }

    /// If not all claims fit, each is cut down in proportion.
    pub fn connections(&self) -> usize {
        let (wanted, fitting) = (WANTED.load(Relaxed), FITTING.load(Relaxed));
        (if wanted <= fitting { self.0 } else { (self.0 * fitting).div_ceil(wanted) }) as usize
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        WANTED.fetch_sub(self.0, Relaxed);
    }
}
