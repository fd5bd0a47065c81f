//! Passes TCP connections on to the best API server, without looking at what they carry. Start at [`Relay::start`].
//!
//! One thread does all of it, so a flood can take one core and no more, and shares no lock or queue with an election.

mod choice;
mod connection;
mod engine;
mod flow;
mod mode;
mod passage;
mod port;
mod room;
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
use tokio::task::JoinHandle;

use self::engine::Engine;
pub use self::mode::Mode;
use super::{Server, View};

/// Since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub accepted: u64,
    /// Connections that were reset because too many were open.
    pub rejected: u64,
    /// Connections that reached no server.
    pub failed: u64,
    /// Times that a connection was taken on to another server.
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

enum Mail {
    Servers(Vec<Server>),
    Limit(usize),
    Report(oneshot::Sender<Report>),
    /// The sender is dropped when the thread ends.
    Stop(oneshot::Sender<()>),
}

/// Dropping it stops it as [`Relay::stop`] does, without the wait.
pub struct Relay {
    handle: RelayHandle,
    courier: JoinHandle<()>,
}

impl Relay {
    /// An address that cannot be listened on is no error: it is tried until it can.
    pub fn start(address: SocketAddr, max_connections: usize, view: View) -> io::Result<Self> {
        Self::start_on(Vec::new(), Mode::LocalProxy(address), max_connections, view)
    }

    /// Takes its connections from these listeners.
    pub fn start_on(
        listeners: Vec<TcpListener>,
        mode: Mode,
        max_connections: usize,
        mut view: View,
    ) -> io::Result<Self> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (mailbox, inbox) = mpsc::channel();
        let mut engine = Engine::new(mode, max_connections, view.clone(), inbox, bell.clone())?;
        if !listeners.is_empty() {
            engine.adopt(listeners)?;
        }
        thread::Builder::new().name("proxy".into()).spawn(move || engine.run())?;

        let handle = RelayHandle { mailbox, bell };
        let relay = handle.clone();
        let courier = tokio::spawn(async move {
            loop {
                relay.post(Mail::Servers(view.found.borrow_and_update().servers.clone()));
                let Ok(()) = view.found.changed().await else { return };
            }
        });
        Ok(Self { handle, courier })
    }

    pub fn set_max_connections(&self, limit: usize) {
        self.handle.post(Mail::Limit(limit));
    }

    pub fn handle(&self) -> RelayHandle {
        self.handle.clone()
    }

    /// Stops listening, gives the requests that are under way a moment to end, and closes every connection.
    pub async fn stop(&self) {
        let (alive, ended) = oneshot::channel();
        self.handle.post(Mail::Stop(alive));
        let _ = ended.await;
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.courier.abort();
        self.handle.post(Mail::Stop(oneshot::channel().0));
    }
}

#[derive(Clone)]
pub struct RelayHandle {
    mailbox: mpsc::Sender<Mail>,
    bell: Arc<OwnedFd>,
}

impl RelayHandle {
    /// `None` once it has stopped.
    pub async fn report(&self) -> Option<Report> {
        let (reply, answer) = oneshot::channel();
        self.post(Mail::Report(reply));
        answer.await.ok()
    }

    fn post(&self, mail: Mail) {
        if self.mailbox.send(mail).is_ok() {
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }
}
