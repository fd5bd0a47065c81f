//! Gives pods' outgoing connections a Service's address while this node holds it, and clears conntrack to match.
//!
//! Every node that has such a pod writes its [`rules`] in advance, on a thread of its own. A rule matches only while
//! [signals](super::signals) say that its address is held. So a takeover does not wait for nftables, and the rule
//! lapses together with the address of a frozen vipd. The table is owned, and ends with the process (P8).

#[cfg(test)]
mod in_a_namespace;
mod rules;
mod stale;
mod worker;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use tracing::Span;

use self::rules::Signal;
use self::worker::Worker;
use super::signals::SignalSockets;
use crate::base::egress::{Flush, Plan};
use crate::base::lock;
use crate::config::Installation;
use crate::election::ADDRESS_LIFETIME;

/// How long the rules outlast a stop that leaves their addresses in place, while a spare writes its own.
pub const LINGER: Duration = Duration::from_secs(4);
/// How long a stop waits for conntrack to be cleared.
const STOP_WITHIN: Duration = Duration::from_secs(1);

/// Clones are handles on the same rules. Only [`Egress::stop`] waits. There is no thread or socket until one is needed.
#[derive(Clone)]
pub struct Egress(Arc<Shared>);

struct Shared {
    installation: Installation,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    plan: Arc<Plan>,
    addresses: BTreeMap<IpAddr, Watched>,
    /// The addresses that have just been taken, and are to be flushed.
    flushes: BTreeMap<IpAddr, Arc<Flush>>,
    /// `Some` while there are rules that take signals.
    signals: Option<SignalSockets>,
    /// The thread has yet to see a change.
    is_outdated: bool,
    has_thread: bool,
    is_stopping: bool,
    error: Option<String>,
    signal_error: Option<String>,
}

#[derive(Default)]
struct Watched {
    flush: Option<Arc<Flush>>,
    held_until: Option<Instant>,
    /// The last vipd left it on the node, so its connections still work.
    is_inherited: bool,
}

impl Egress {
    pub fn new(installation: Installation) -> Self {
        Self(Arc::new(Shared { installation, state: Mutex::default(), changed: Condvar::new() }))
    }

    /// Follows the holding of this address from now on. All others are ignored.
    pub fn watch(&self, address: IpAddr, flush: Option<Arc<Flush>>, is_on_node: bool) {
        let mut state = self.0.state();
        if flush.is_some() {
            self.start(&mut state);
        }
        state.addresses.entry(address).or_insert(Watched { is_inherited: is_on_node, ..Watched::default() }).flush =
            flush;
    }

    pub fn forget(&self, address: IpAddr) {
        self.release([address]);
        self.0.state().addresses.remove(&address);
    }

    pub fn set_plan(&self, plan: Arc<Plan>) {
        let mut state = self.0.state();
        if state.plan != plan {
            state.plan = plan;
            self.start(&mut state);
            self.0.wake(&mut state);
        }
    }

    /// The addresses have come to this node. Those that were only adopted in place are not flushed.
    pub fn take(&self, addresses: impl IntoIterator<Item = IpAddr> + Clone) {
        let mut state = self.0.state();
        for address in addresses.clone() {
            let new = state.addresses.get(&address).filter(|watched| !watched.is_inherited && !watched.is_held());
            if let Some(flush) = new.and_then(|watched| watched.flush.clone()) {
                state.flushes.insert(address, flush);
            }
        }
        drop(state);
        self.hold(addresses);
    }

    /// They stay for another lifetime.
    pub fn hold(&self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.set_held(addresses, Signal::Hold, Some(Instant::now() + ADDRESS_LIFETIME));
    }

    /// No new connection gets these addresses once it returns.
    pub fn release(&self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.set_held(addresses, Signal::Release, None);
    }

    pub fn problem(&self) -> Option<String> {
        let state = self.0.state();
        let error = state.error.as_ref().or(state.signal_error.as_ref());
        error.map(|why| describe(why)).or_else(|| state.plan.problem.clone())
    }

    /// Returns whether the rules stay for [`LINGER`], which they do if one of their addresses is still held.
    pub fn stop(&self) -> bool {
        let mut state = self.0.state();
        state.is_stopping = true;
        self.0.changed.notify_all();
        let lingers = state.translates();
        if !lingers {
            drop(self.0.changed.wait_timeout_while(state, STOP_WITHIN, |state| state.has_thread));
        }
        lingers
    }

    fn set_held(&self, addresses: impl IntoIterator<Item = IpAddr>, signal: Signal, until: Option<Instant>) {
        let mut state = self.0.state();
        for address in addresses {
            let Some(watched) = state.addresses.get_mut(&address) else { continue };
            let was_held = watched.is_held();
            (watched.held_until, watched.is_inherited) = (until, false);
            state.signal(signal, address);
            if was_held != until.is_some() {
                self.0.wake(&mut state);
            }
        }
    }

    fn start(&self, state: &mut State) {
        if !state.has_thread && !state.is_stopping {
            let (worker, span) = (Worker::new(self.0.clone()), Span::current());
            let spawned = thread::Builder::new().name("egress".into()).spawn(move || span.in_scope(|| worker.run()));
            state.error = spawned.err().map(|error| format!("cannot start a thread: {error}"));
            state.has_thread = state.error.is_none();
        }
    }
}

fn describe(cause: &str) -> String {
    format!("cannot keep the rules and tracked connections for egress up to date: {cause}")
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn wake(&self, state: &mut State) {
        state.is_outdated = true;
        self.changed.notify_all();
    }
}

impl State {
    fn holds(&self, address: IpAddr) -> bool {
        self.addresses.get(&address).is_some_and(Watched::is_held)
    }

    fn translates(&self) -> bool {
        self.plan.rules.translations.iter().any(|translation| self.holds(translation.address))
    }

    /// Signals are sent under the lock, so that a late `Hold` cannot undo a `Release`.
    fn signal(&mut self, signal: Signal, address: IpAddr) {
        if let Some(sockets) = &self.signals {
            self.signal_error = sockets.send(signal as u8, address).err();
        }
    }
}

impl Watched {
    fn is_held(&self) -> bool {
        self.held_until.is_some_and(|until| Instant::now() < until)
    }
}
