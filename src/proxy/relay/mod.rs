//! Passes TCP connections on to the best API server, without looking at what they carry. Start at [`Relay::start`].
//!
//! One thread does all of it, so a flood can take one core and no more, and shares no lock or queue with an election.

mod budget;
mod buffer;
mod connection;
mod engine;
mod flow;
mod mode;
mod picker;
mod port;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use self::engine::Engine;
pub use self::mode::Mode;
use super::{Server, View};
use crate::base::Task;

/// Totals since the relay started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub accepted: u64,
    /// Connections that were reset because too many were open.
    pub rejected: u64,
    /// Connections that reached no server.
    pub failed: u64,
    /// Times that a connection was retried on another server.
    pub retries: u64,
    /// Connections that were reset because their server was dead.
    pub cut: u64,
    pub bytes_to_servers: u64,
    pub bytes_to_clients: u64,
}

pub struct Report {
    /// Why it is not listening.
    pub error: Option<String>,
    /// The limit in force, which is lower than the one asked for if descriptors are short.
    pub max_connections: usize,
    /// How many are open to each address.
    pub connections: BTreeMap<SocketAddr, usize>,
    pub counters: Counters,
}

enum Command {
    Servers(Vec<Server>),
    Limit(usize),
    Report(oneshot::Sender<Report>),
    /// The sender is dropped when the thread ends.
    Stop(oneshot::Sender<()>),
}

/// Dropping it stops it as [`Relay::stop`] does, without the wait.
pub struct Relay {
    handle: RelayHandle,
    /// Passes each new list of servers to the relay's thread.
    _forwarder: Task,
}

impl Relay {
    /// Starts the local proxy. If it cannot listen on the address, it keeps trying and returns no error.
    pub fn start(address: SocketAddr, max_connections: usize, view: View) -> io::Result<Self> {
        Self::start_on(Vec::new(), Mode::LocalProxy(address), max_connections, view)
    }

    /// Starts a relay that accepts its connections from these listeners.
    pub fn start_on(
        listeners: Vec<TcpListener>,
        mode: Mode,
        max_connections: usize,
        mut view: View,
    ) -> io::Result<Self> {
        let waker = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (commands, receiver) = mpsc::channel();
        let mut engine = Engine::new(mode, max_connections, view.clone(), receiver, waker.clone())?;
        if !listeners.is_empty() {
            engine.adopt(listeners)?;
        }
        thread::Builder::new().name("proxy".into()).spawn(move || engine.run())?;

        let handle = RelayHandle { commands, waker };
        let relay = handle.clone();
        let _forwarder = Task::spawn(async move {
            loop {
                relay.send(Command::Servers(view.found.borrow_and_update().servers.clone()));
                let Ok(()) = view.found.changed().await else { return };
            }
        });
        Ok(Self { handle, _forwarder })
    }

    pub fn set_max_connections(&self, limit: usize) {
        self.handle.send(Command::Limit(limit));
    }

    pub fn handle(&self) -> RelayHandle {
        self.handle.clone()
    }

    /// Stops listening, gives the requests that are under way a moment to end, and closes every connection.
    pub async fn stop(&self) {
        let (alive, ended) = oneshot::channel();
        self.handle.send(Command::Stop(alive));
        let _ = ended.await;
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.handle.send(Command::Stop(oneshot::channel().0));
    }
}

#[derive(Clone)]
pub struct RelayHandle {
    commands: mpsc::Sender<Command>,
    waker: Arc<OwnedFd>,
}

impl RelayHandle {
    /// Returns `None` once the relay has stopped.
    pub async fn report(&self) -> Option<Report> {
        let (reply, answer) = oneshot::channel();
        self.send(Command::Report(reply));
        answer.await.ok()
    }

    fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
        }
    }
}
