//! Tells the port filter's rules which addresses this node holds, by [signals](crate::net::signals) that a rule turns
//! into elements of a set.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Shared, describe};
use crate::base::lock;
use crate::election::ADDRESS_LIFETIME;
use crate::net::signals::SignalSockets;

/// A failure is reported for longer than the time between two refreshes.
const REPORT_FOR: Duration = Duration::from_secs(5);

/// What a packet says of its destination. The value is its IP protocol, one that no program uses.
#[derive(Clone, Copy)]
pub enum Signal {
    /// Like `Hold`, but replaces the element. `Hold` keeps an element's old timeout, and `nft` cannot load one that
    /// expires later than its timeout allows.
    Reset = 252,
    Hold = 253,
    Release = 254,
}

/// The port filter's view of the addresses that this node holds. No method waits.
pub struct HeldAddresses(pub(super) Arc<Shared>);

impl HeldAddresses {
    /// Call it before the addresses are added or refreshed with this lifetime.
    pub fn hold(&self, addresses: impl IntoIterator<Item = IpAddr>, lifetime: Duration) {
        self.0.signals.send(Signal::Hold, addresses);
        let mut state = self.0.state();
        // Routed addresses live longer than those on a link, and a process may have both.
        let counts = state.address_lifetime.is_none_or(|known| lifetime != ADDRESS_LIFETIME || known < lifetime);
        if counts && state.address_lifetime.replace(lifetime) != Some(lifetime) {
            drop(state);
            self.0.change(|_| {});
        }
    }

    /// Call it after the addresses have been removed.
    pub fn release(&self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.0.signals.send(Signal::Release, addresses);
    }
}

pub struct Signals {
    sockets: SignalSockets,
    /// False while there are known to be no rules that would take the packets.
    is_enabled: AtomicBool,
    last_failure: Mutex<Option<Failure>>,
}

struct Failure {
    at: Instant,
    message: String,
}

impl Signals {
    pub fn open() -> Self {
        Self { sockets: SignalSockets::open(), is_enabled: AtomicBool::new(true), last_failure: Mutex::default() }
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.store(is_enabled, Ordering::SeqCst);
    }

    pub fn send(&self, signal: Signal, addresses: impl IntoIterator<Item = IpAddr>) {
        if !self.is_enabled.load(Ordering::SeqCst) {
            return;
        }
        for why in addresses.into_iter().filter_map(|address| self.sockets.send(signal as u8, address).err()) {
            *lock(&self.last_failure) = Some(Failure { at: Instant::now(), message: describe(why) });
        }
    }

    pub fn error(&self) -> Option<String> {
        let failure = lock(&self.last_failure);
        failure.as_ref().filter(|failure| failure.at.elapsed() < REPORT_FOR).map(|failure| failure.message.clone())
    }
}
