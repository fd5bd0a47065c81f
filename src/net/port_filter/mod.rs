//! Drops what arrives for a Service's address on any port but the Service's. Without it, everything that listens on
//! all of a node's addresses, such as sshd, answers on that one too.
//!
//! The kernel filters an address while it knows two things:
//!
//! - The address's open ports. [`PortFilter`] lists them on every node in advance, by transactions, which may be slow.
//! - That this node holds the address. [`HeldAddresses`] says so before each addition or refresh, without waiting. That
//!   expires soon after the address would, so nothing that a dead vipd leaves behind does harm (P8).

mod held;
#[cfg(test)]
mod in_a_namespace;
mod rules;
mod tables;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, mem, thread};

use tracing::{error, info};

pub use self::held::HeldAddresses;
use self::held::Signals;
use self::tables::Tables;
use crate::base::lock;
use crate::config::Installation;

/// How soon the rules are put right after another program has changed them.
const CHECK_EVERY: Duration = Duration::from_millis(250);
/// How long a stop waits for nftables.
const STOP_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    /// The IP protocol's number.
    pub protocol: u8,
    pub number: u16,
}

/// Addresses, each with the ports that stay open, or with `None` if it is not filtered.
pub type OpenPorts = BTreeMap<IpAddr, Option<Vec<Port>>>;

/// Keeps the kernel's rules as it was last told, on a thread of its own.
pub struct PortFilter(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    signals: Signals,
}

#[derive(Default)]
struct State {
    /// What the thread has yet to see. It is `Some` whenever there is anything.
    pending: Option<Changes>,
    /// The thread is writing changes to the kernel.
    is_writing: bool,
    /// How long the held addresses last without a refresh, once one has been added.
    address_lifetime: Option<Duration>,
    is_stopping: bool,
    has_stopped: bool,
    error: Option<String>,
}

#[derive(Default)]
struct Changes {
    ports: OpenPorts,
    /// No Service has these any more.
    unwanted: BTreeSet<IpAddr>,
}

impl PortFilter {
    /// Leaves nftables alone until it is first told of an address, as until then the rules may be another vipd's.
    /// Calls `on_written` whenever [`Self::is_written`] may have become true.
    pub fn start(installation: Installation, on_written: impl Fn() + Send + 'static) -> io::Result<Self> {
        let shared = Arc::new(Shared { state: Mutex::default(), changed: Condvar::new(), signals: Signals::open() });
        let filter = Self(shared.clone());
        thread::Builder::new().name("port filter".into()).spawn(move || shared.run(installation, on_written))?;
        Ok(filter)
    }

    /// Sets the ports that are open on these addresses whenever this node holds them. Returns at once.
    pub fn set(&self, ports: OpenPorts) {
        self.0.change(|changes| {
            changes.unwanted.retain(|address| !ports.contains_key(address));
            changes.ports.extend(ports);
        });
    }

    /// The address stays filtered until it has left the node, and is then taken off the lists.
    pub fn forget(&self, address: IpAddr) {
        self.0.change(|changes| _ = changes.unwanted.insert(address));
    }

    /// Whether the kernel has taken or refused every change so far.
    pub fn is_written(&self) -> bool {
        let state = self.0.state();
        state.pending.is_none() && !state.is_writing
    }

    pub fn held_addresses(&self) -> HeldAddresses {
        HeldAddresses(self.0.clone())
    }

    /// Why the rules are not as they should be.
    pub fn error(&self) -> Option<String> {
        let error = self.0.state().error.clone();
        error.or_else(|| self.0.signals.error())
    }

    /// Removes the rules, unless addresses stay on the node. The next vipd then takes the rules over.
    pub fn stop(&self) {
        let mut state = self.0.state();
        if !mem::replace(&mut state.is_stopping, true) {
            self.0.changed.notify_all();
            drop(self.0.changed.wait_timeout_while(state, STOP_WITHIN, |state| !state.has_stopped));
        }
    }
}

fn describe(cause: impl Display) -> String {
    format!("cannot filter the Services' ports: {cause}. To do without the filter, set --services-port-filter=false")
}

impl Drop for PortFilter {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn change(&self, edit: impl FnOnce(&mut Changes)) {
        edit(self.state().pending.get_or_insert_default());
        self.changed.notify_all();
    }

    fn run(&self, installation: Installation, on_written: impl Fn()) {
        let mut tables: Option<Tables> = None;
        loop {
            let is_idle = |state: &mut State| state.pending.is_none() && !state.is_stopping;
            let pause = if tables.as_ref().is_some_and(Tables::is_in_use) { CHECK_EVERY } else { Duration::MAX };
            let waited = self.changed.wait_timeout_while(self.state(), pause, is_idle);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            if state.is_stopping {
                break;
            }
            let (changes, address_lifetime) = (state.pending.take(), state.address_lifetime);
            state.is_writing = changes.is_some();
            drop(state);

            let tables = tables.get_or_insert_with(|| Tables::new(installation));
            tables.update(changes.unwrap_or_default(), address_lifetime, &self.signals);
            self.report(tables.refusal().map(describe));
            if mem::take(&mut self.state().is_writing) {
                on_written();
            }
        }
        if let Some(tables) = &mut tables {
            tables.remove_unless_held();
        }
        self.state().has_stopped = true;
        self.changed.notify_all();
    }

    fn report(&self, error: Option<String>) {
        let before = mem::replace(&mut self.state().error, error.clone());
        match error {
            _ if error == before => {}
            Some(error) => error!("{error}"),
            None => info!("the Services' ports are filtered again"),
        }
    }
}
