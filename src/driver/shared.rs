//! What the groups and the Services of one process have in common.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::event_loop::EventLoop;
use super::group::SwitchPorts;
use super::routes::Sessions;
use crate::clients::{Clients, Progress};
use crate::config::{ConfigError, Secret};
use crate::net;
use crate::net::udp::{Key, Keyring, Port};
use crate::wireguard::Tunnels;

#[derive(Clone)]
pub struct Shared {
    pub node_name: String,
    pub port: Arc<Port>,
    pub keys: Keyring,
    pub sessions: Sessions,
    pub tunnels: Tunnels,
    pub(super) switch_ports: SwitchPorts,
    group_loop: Arc<OnceLock<EventLoop>>,
    clients: Arc<OnceLock<Clients>>,
    wakes_clients: Arc<AtomicBool>,
}

impl Shared {
    /// Opens nothing: the peer port is open only while an election runs.
    pub fn new(node_name: &str, peer_port: u16, keys: &[Secret]) -> Self {
        let keyring = Keyring::default();
        let shared = Self {
            node_name: node_name.to_owned(),
            port: Arc::new(Port::new(peer_port, keyring.clone())),
            keys: keyring,
            sessions: Sessions::default(),
            tunnels: Tunnels::default(),
            switch_ports: SwitchPorts::default(),
            group_loop: Arc::default(),
            clients: Arc::default(),
            wakes_clients: Arc::new(true.into()),
        };
        shared.set_keys(keys);
        shared
    }

    /// For the elections that start from now on.
    pub fn set_identity(&mut self, node_name: &str, peer_port: u16) {
        (self.node_name, self.port) = (node_name.to_owned(), Arc::new(Port::new(peer_port, self.keys.clone())));
    }

    /// Takes effect at once in every running election.
    pub fn set_keys(&self, keys: &[Secret]) {
        self.set_keys_with_next(keys, None);
    }

    /// The same, but `next`, which is among them, signs for the peers that sign with it.
    pub fn set_keys_with_next(&self, keys: &[Secret], next: Option<&Secret>) {
        self.keys.set(keys.iter().map(|key| Key::new(key.expose(), Some(key) == next)).collect());
    }

    pub fn set_wakes_clients(&self, is_on: bool) {
        self.wakes_clients.store(is_on, Ordering::Relaxed);
        self.clients.get().inspect(|clients| clients.set_enabled(is_on));
    }

    pub fn has_had_groups(&self) -> bool {
        self.group_loop.get().is_some()
    }

    /// Waits for the thread that wakes idle clients, if there is one.
    pub async fn wait_for_clients(&self, progress: Progress) {
        if let Some(clients) = self.clients.get() {
            clients.wait_for(progress).await;
        }
    }

    /// The thread starts with the first election, and then stays.
    pub(super) fn clients(&self) -> Result<&Clients, SetupError> {
        if let Some(running) = self.clients.get() {
            return Ok(running);
        }
        let started = Clients::spawn().map_err(SetupError::Thread)?;
        started.set_enabled(self.wakes_clients.load(Ordering::Relaxed));
        Ok(self.clients.get_or_init(|| started))
    }

    /// The groups' loop. Its thread starts with the first group and then stays, so a reload needs no new thread.
    pub(super) fn group_loop(&self) -> Result<&EventLoop, SetupError> {
        if let Some(running) = self.group_loop.get() {
            return Ok(running);
        }
        let started = EventLoop::spawn("election")?;
        Ok(self.group_loop.get_or_init(|| started))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Link(#[from] net::Error),
    #[error(transparent)]
    Settings(#[from] ConfigError),
    #[error("cannot start a thread: {0}\n  Raise the limit on processes (TasksMax, pids.max).")]
    Thread(io::Error),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

impl SetupError {
    /// True if the settings or the privileges are at fault (exit 2), and false if the system failed (exit 1).
    pub fn is_usage(&self) -> bool {
        !matches!(self, Self::System(_) | Self::Thread(_) | Self::Link(net::Error::System { .. }))
    }
}
