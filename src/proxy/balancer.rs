//! Runs `--balance` for one group: a relay to the ready API servers, and the rules that lead connections to it.
//!
//! It runs on standbys too, so that a new holder balances from its first connection.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{Instrument, Span, error, info};

use super::{Health, Mode, Relay, RelayHandle, Search, Server, Servers, View};
use crate::base::logging::about;
use crate::base::{Task, lock};
use crate::config::{Balance, Group};
use crate::net::{Keepalive, Redirect};

const RETRY_AFTER: Duration = Duration::from_secs(5);
const MOVE_TO_FRONT_EVERY: Duration = Duration::from_secs(60);
const STUCK_AFTER: Duration = Duration::from_secs(3);
const BLOCKED: &str = "cannot balance: a UDP datagram cannot be sent to 127.0.0.1. Let the firewall pass it";

pub struct Balancer {
    handle: Handle,
    relay: Relay,
    _servers: Arc<Servers>,
    _keepalive: Task,
    /// The rules go when this does.
    _rules: mpsc::Sender<()>,
}

#[derive(Clone)]
pub struct Handle {
    vips: Vec<IpAddr>,
    settings: Balance,
    mode: Mode,
    pub view: View,
    pub relay: RelayHandle,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    has_rules: bool,
    pace: Pace,
    /// Why the kernel refuses the rules.
    trouble: Option<String>,
}

/// What became of the last beat.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Pace {
    #[default]
    Idle,
    Diverting,
    Blocked,
}

impl Balancer {
    /// Connections survive a change to any of the group's other settings.
    pub fn apply(running: &mut Option<Self>, group: &Group) -> io::Result<Option<Handle>> {
        let vips = &group.election.vips;
        running.take_if(|Self { handle, .. }| (&handle.vips, Some(&handle.settings)) != (vips, group.balance.as_ref()));
        if let (None, Some(settings)) = (&running, &group.balance) {
            *running = Some(about(&group.name).in_scope(|| Self::start(vips, settings))?);
        }
        Ok(running.as_ref().map(|balancer| balancer.handle.clone()))
    }

    fn start(vips: &[IpAddr], settings: &Balance) -> io::Result<Self> {
        let (redirect, listeners, keepalive) = Redirect::open(vips, settings.port)?;
        let search = Search { access: settings.access.clone(), seeds: Vec::new(), cache: None, proxy: None };
        let servers = Servers::shared(&search);
        let mode = Mode::Balance { fronts: vips.iter().map(|vip| SocketAddr::new(*vip, settings.port)).collect() };
        let relay = Relay::start_on(listeners, mode.clone(), settings.max_connections, servers.view())?;
        let handle = Handle {
            vips: vips.to_vec(),
            settings: settings.clone(),
            mode,
            view: servers.view(),
            relay: relay.handle(),
            state: Arc::default(),
        };
        let ((rules, dropped), keeper, span) = (mpsc::channel(), handle.clone(), Span::current());
        let keep_rules = move || span.in_scope(|| keeper.keep_rules(&redirect, &dropped));
        thread::Builder::new().name("balancer rules".into()).spawn(keep_rules)?;
        let keepalive = Task::spawn(handle.clone().renew_keepalive(keepalive).in_current_span());
        Ok(Self { handle, relay, _servers: servers, _keepalive: keepalive, _rules: rules })
    }

    /// New connections go straight to the local server, and requests that are under way get a moment to end.
    pub async fn stop(self) {
        let _ = timeout(STUCK_AFTER, self.relay.stop()).await;
    }
}

impl Handle {
    /// Whether the VIP's clients are served even if the local API server is not ready.
    pub fn stands_in(&self) -> bool {
        self.settings.shares_the_servers_port() && self.is_active() && self.has_other(Health::Ready)
    }

    pub fn port(&self) -> u16 {
        self.settings.port
    }

    /// Whether new connections are spread whenever this node holds the VIP.
    pub fn is_active(&self) -> bool {
        self.state().pace == Pace::Diverting
    }

    /// Why the balancer cannot work.
    pub fn error(&self) -> Option<String> {
        let state = self.state();
        state.trouble.clone().or((state.pace == Pace::Blocked).then(|| BLOCKED.into()))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn servers(&self) -> Vec<Server> {
        self.mode.usable(&self.view.found.borrow().servers)
    }

    fn has_other(&self, at_worst: Health) -> bool {
        self.servers().iter().any(|server| !server.local && server.health <= at_worst)
    }

    /// A beat takes both the relay's thread and this one, on which the servers are checked.
    async fn renew_keepalive(self, keepalive: Keepalive) {
        let port = self.settings.port;
        while self.relay.report().await.is_some() {
            // With nothing to spread over, as while a cluster is bootstrapped, clients are better off without vipd.
            let is_useful = !self.settings.shares_the_servers_port() || self.has_other(Health::Unsure);
            let beat = is_useful && self.state().has_rules;
            let pace = match beat.then(|| keepalive.beat()) {
                None => Pace::Idle,
                Some(Ok(())) => Pace::Diverting,
                Some(Err(_)) => Pace::Blocked,
            };
            match pace {
                _ if std::mem::replace(&mut self.state().pace, pace) == pace => {}
                Pace::Idle => info!("not balancing: no other node's API server is ready"),
                Pace::Diverting => info!("balancing port {port} whenever this node holds the VIP"),
                Pace::Blocked => error!("{BLOCKED}"),
            }
            sleep(Keepalive::PERIOD).await;
        }
        self.state().pace = Pace::Idle;
    }

    /// A refusal is no reason to give up the VIP, whose connections then reach the local server.
    fn keep_rules(&self, redirect: &Redirect, dropped: &mpsc::Receiver<()>) {
        let mut table = None;
        loop {
            let outcome = match &table {
                Some(table) => redirect.move_to_front(table),
                None => redirect.install().map(|new| table = Some(new)),
            };
            let trouble = outcome.err().map(|refusal| format!("cannot balance: {refusal}"));
            let pause = if trouble.is_some() { RETRY_AFTER } else { MOVE_TO_FRONT_EVERY };
            let mut state = self.state();
            if let Some(trouble) = trouble.as_ref().filter(|_| trouble != state.trouble) {
                error!("{trouble}");
            }
            (state.has_rules, state.trouble) = (table.is_some(), trouble);
            drop(state);
            if dropped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }
}
