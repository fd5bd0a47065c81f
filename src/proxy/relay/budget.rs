//! Divides the process's descriptors among its relays, so that a flood leaves some for the rest of the daemon.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::warn;

use super::Mode;

/// Left for the elections, the checks and the control socket.
const RESERVED_DESCRIPTORS: u64 = 512;

/// Both count connections, over all relays.
static REQUESTED: AtomicU64 = AtomicU64::new(0);
static AVAILABLE: AtomicU64 = AtomicU64::new(0);

/// The number of connections that one relay has asked for.
pub struct DescriptorBudget(u64);

impl DescriptorBudget {
    /// Raises the process's limit on descriptors as far as needed.
    pub fn reserve(connections: usize, mode: &Mode) -> Self {
        let budget = Self(connections as u64);
        let needed = 2 * (REQUESTED.fetch_add(budget.0, Relaxed) + budget.0) + RESERVED_DESCRIPTORS;
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let (current, raised) = (current.unwrap_or(u64::MAX), needed.min(maximum.unwrap_or(u64::MAX)));
        let raise = || setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok();
        let limit = if raised > current && raise() { raised } else { current };
        AVAILABLE.store((limit - RESERVED_DESCRIPTORS.min(limit / 2)) / 2, Relaxed);
        if limit < needed {
            let (fit, flag) = (budget.connections(), mode.limit_flag());
            warn!(
                "{mode} takes only {fit} connections, as the process may open {limit} files. \
                 Raise that limit to {needed}, or lower {flag}."
            );
        }
        budget
    }

    pub fn resize(&mut self, connections: usize, mode: &Mode) {
        *self = Self(0);
        *self = Self::reserve(connections, mode);
    }

    /// How many the relay may open. If the relays ask for more than fit, each is reduced in proportion.
    pub fn connections(&self) -> usize {
        let (requested, available) = (REQUESTED.load(Relaxed), AVAILABLE.load(Relaxed));
        (if requested <= available { self.0 } else { (self.0 * available).div_ceil(requested) }) as usize
    }
}

impl Drop for DescriptorBudget {
    fn drop(&mut self) {
        REQUESTED.fetch_sub(self.0, Relaxed);
    }
}
