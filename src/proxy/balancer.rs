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
    /// The relays of earlier settings, which serve the connections that they had.
    earlier: Vec<Task>,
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
    activity: Activity,
    /// Why the kernel refuses the rules.
    rules_error: Option<String>,
}

/// The result of the last keepalive.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Activity {
    #[default]
    Idle,
    Redirecting,
    Blocked,
}

impl Balancer {
    /// Connections survive any change of the settings, unless it turns the balancer off.
    pub fn apply(running: &mut Option<Self>, group: &Group) -> io::Result<Option<Handle>> {
        let vips = &group.election.vips;
        let is_outdated =
            |it: &mut Self| (&it.handle.vips, Some(&it.handle.settings)) != (vips, group.balance.as_ref());
        let earlier = running.take_if(is_outdated).map(Self::retire).unwrap_or_default();
        if let (None, Some(settings)) = (&running, &group.balance) {
            *running = Some(Self { earlier, ..about(&group.name).in_scope(|| Self::start(vips, settings))? });
        }
        Ok(running.as_ref().map(|balancer| balancer.handle.clone()))
    }

    /// Removes the rules, and keeps the relay until its last connection has ended.
    fn retire(self) -> Vec<Task> {
        let Self { relay, _servers: servers, mut earlier, .. } = self;
        earlier.retain(|task| !task.is_finished());
        earlier.push(Task::spawn(async move {
            // Connections that were diverted just before the rules went are still admitted.
            sleep(Keepalive::PERIOD).await;
            relay.set_max_connections(0);
            while relay.handle().report().await.is_some_and(|it| it.connections.values().any(|open| *open > 0)) {
                sleep(RETRY_AFTER).await;
            }
            drop(servers);
        }));
        earlier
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
        let ((rules, dropped), for_thread, span) = (mpsc::channel(), handle.clone(), Span::current());
        let maintain_rules = move || span.in_scope(|| for_thread.maintain_rules(&redirect, &dropped));
        thread::Builder::new().name("balancer rules".into()).spawn(maintain_rules)?;
        let keepalive = Task::spawn(handle.clone().renew_keepalive(keepalive).in_current_span());
        Ok(Self { handle, relay, _servers: servers, _keepalive: keepalive, _rules: rules, earlier: Vec::new() })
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
        self.state().activity == Activity::Redirecting
    }

    /// Why the balancer cannot work.
    pub fn error(&self) -> Option<String> {
        let state = self.state();
        state.rules_error.clone().or((state.activity == Activity::Blocked).then(|| BLOCKED.into()))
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

    /// A keepalive needs both the relay's thread and this one, on which the servers are checked.
    async fn renew_keepalive(self, keepalive: Keepalive) {
        let port = self.settings.port;
        while self.relay.report().await.is_some() {
            // With nothing to spread over, as while a cluster is bootstrapped, clients are better off without vipd.
            let is_useful = !self.settings.shares_the_servers_port() || self.has_other(Health::Unsure);
            let should_redirect = is_useful && self.state().has_rules;
            let activity = match should_redirect.then(|| keepalive.beat()) {
                None => Activity::Idle,
                Some(Ok(())) => Activity::Redirecting,
                Some(Err(_)) => Activity::Blocked,
            };
            match activity {
                _ if std::mem::replace(&mut self.state().activity, activity) == activity => {}
                Activity::Idle => info!("not balancing: no other node's API server is ready"),
                Activity::Redirecting => info!("balancing port {port} whenever this node holds the VIP"),
                Activity::Blocked => error!("{BLOCKED}"),
            }
            sleep(Keepalive::PERIOD).await;
        }
        self.state().activity = Activity::Idle;
    }

    /// A refusal is no reason to give up the VIP, whose connections then reach the local server.
    fn maintain_rules(&self, redirect: &Redirect, dropped: &mpsc::Receiver<()>) {
        let mut table = None;
        loop {
            let outcome = match &table {
                Some(table) => redirect.move_to_front(table),
                None => redirect.install().map(|new| table = Some(new)),
            };
            let rules_error = outcome.err().map(|refusal| format!("cannot balance: {refusal}"));
            let pause = if rules_error.is_some() { RETRY_AFTER } else { MOVE_TO_FRONT_EVERY };
            let mut state = self.state();
            if let Some(rules_error) = rules_error.as_ref().filter(|_| rules_error != state.rules_error) {
                error!("{rules_error}");
            }
            (state.has_rules, state.rules_error) = (table.is_some(), rules_error);
            drop(state);
            if dropped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }
}
