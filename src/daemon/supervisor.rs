//! Starts the groups, applies new settings on SIGHUP, and stops on SIGTERM.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::active_group::{ActiveGroup, NodeContext};
use super::components::Components;
use super::http::Listeners;
use super::registry::{Drains, Registry};
use super::takeover::group::{self as spare, Claim, Takeover};
use super::{added_vips, memory, overlap, server, systemd};
use crate::base::Task;
use crate::base::children::reap_orphans;
use crate::base::logging::{self, about, one_line};
use crate::clients::Progress;
use crate::config::{ConfigError, Group, Loaded, Name, Settings, Sources};
use crate::driver;
use crate::driver::group::{Handover, StopReason};
use crate::driver::{SetupError, Shared};
use crate::net::Table;

const LOOK_UP_EVERY: Duration = Duration::from_secs(3);

/// Checks that every group can run on this node, and changes nothing.
pub async fn verify(settings: &Settings) -> Result<(), SetupError> {
    let groups = Vec::from_iter(&settings.groups);
    driver::verify(&groups, settings.services.as_ref())?;
    Ok(overlap::refuse(&groups, &[]).await?)
}

/// Runs until SIGTERM or SIGINT. However it ends, the VIPs are handed over first.
pub async fn run(sources: Sources, loaded: &Loaded) -> Result<(), SetupError> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut show = signal(SignalKind::user_defined1())?;
    let hangup = signal(SignalKind::hangup())?;

    let (events, mut inbox) = mpsc::channel(1);
    let mut supervisor = Supervisor::new(loaded, events.clone());
    let _reader = Task::spawn(read_again(hangup, sources, supervisor.names.subscribe(), events));
    let _reaper = Task::spawn(reap_orphans());
    let _watchdog = Task::spawn(systemd::ping_watchdog(supervisor.registry.subscribe()));
    let _server =
        Task::spawn(server::serve_process(supervisor.registry.subscribe(), supervisor.description.subscribe()));

    let work = async {
        supervisor.node.shared.sessions.expect(&loaded.settings);
        supervisor.start_groups(&Drains::default()).await?;
        supervisor.components.apply(&loaded.settings, &supervisor.node.shared).await?;
        loop {
            supervisor.publish().await;
            memory::settle(&supervisor.settings);
            tokio::select! {
                biased;
                _ = terminate.recv() => return Ok("SIGTERM"),
                _ = interrupt.recv() => return Ok("SIGINT"),
                _ = show.recv() => supervisor.description.borrow().lines().for_each(|line| info!("in effect: {line}")),
                Some(event) = inbox.recv() => match event {
                    Event::Takeover(lead, takeover) => supervisor.take_over(lead, takeover).await?,
                    Event::Read { read, changed_name } => supervisor.reload(*read, changed_name).await?,
                },
            }
        }
    };
    let outcome = work.await.inspect(|signal| info!("stopping on {signal}"));
    drop(inbox);
    supervisor.stop(if matches!(outcome, Ok("SIGTERM")) { StopReason::Terminated } else { StopReason::ForGood }).await;
    outcome.map(drop)
}

enum Event {
    /// The instance that this one was a spare for, in the group with this lead VIP, has made way.
    Takeover(IpAddr, Takeover),
    /// The settings were read again, because of this DNS name or else on SIGHUP.
    Read { read: Box<Result<Loaded, ConfigError>>, changed_name: Option<Name> },
}

/// Reads the settings again on SIGHUP, and for as long as a VIP's DNS name has other addresses than those in force.
async fn read_again(
    mut hangup: Signal,
    sources: Sources,
    mut in_force: watch::Receiver<Vec<Name>>,
    events: mpsc::Sender<Event>,
) {
    loop {
        let names = in_force.borrow_and_update().clone();
        let changed_name = tokio::select! {
            _ = hangup.recv() => None,
            Ok(()) = in_force.changed() => continue,
            name = until_one_changes(&names) => Some(name),
        };
        systemd::reloading();
        let sources = sources.clone();
        let Ok(read) = spawn_blocking(move || sources.load()).await else { return };
        let _ = events.send(Event::Read { read: read.into(), changed_name }).await;
    }
}

async fn until_one_changes(names: &[Name]) -> Name {
    if names.is_empty() {
        return std::future::pending().await;
    }
    loop {
        sleep(LOOK_UP_EVERY).await;
        for mut name in names.iter().cloned() {
            if let Ok(Some(changed)) = spawn_blocking(move || name.refresh().then_some(name)).await {
                return changed;
            }
        }
    }
}

struct Supervisor {
    settings: Settings,
    description: watch::Sender<String>,
    /// The VIPs' DNS names, with the addresses that the running settings have for them.
    names: watch::Sender<Vec<Name>>,
    /// The last change of a DNS name that was logged, so that the retries of its reload log nothing more.
    changed_name: Option<Name>,
    node: NodeContext,
    /// Each group is in one of these two, by its lead VIP.
    active: BTreeMap<IpAddr, ActiveGroup>,
    waiting: BTreeMap<IpAddr, Task>,
    /// The hooks of groups that have stopped, and the routes that wait for a spare to replace them.
    last_hooks: JoinSet<()>,
    components: Components,
    listeners: Listeners,
    registry: watch::Sender<Registry>,
    events: mpsc::Sender<Event>,
}

fn node(settings: &Settings, description: &watch::Sender<String>) -> NodeContext {
    let shared = Shared::new(&settings.node_name, settings.peer_port, &settings.keys);
    shared.set_wakes_clients(settings.wake_clients);
    NodeContext { shared, description: description.subscribe() }
}

fn find(settings: &Settings, lead: IpAddr) -> Option<&Group> {
    settings.groups.iter().find(|group| group.election.vips[0] == lead)
}

impl Supervisor {
    fn new(loaded: &Loaded, events: mpsc::Sender<Event>) -> Self {
        let description = watch::Sender::new(loaded.description.clone());
        Self {
            node: node(&loaded.settings, &description),
            settings: loaded.settings.clone(),
            description,
            names: watch::Sender::new(loaded.names.clone()),
            changed_name: None,
            active: BTreeMap::new(),
            waiting: BTreeMap::new(),
            last_hooks: JoinSet::new(),
            components: Components::default(),
            listeners: Listeners::default(),
            registry: watch::Sender::default(),
            events,
        }
    }

    /// Tells the listeners and systemd what runs now.
    async fn publish(&mut self) {
        let spare_for = self.waiting.keys().filter_map(|lead| find(&self.settings, *lead));
        self.registry.send_replace(Registry {
            running: self.active.values().map(ActiveGroup::running).collect(),
            spare_for: spare_for.map(|group| group.name.clone()).collect(),
            components: self.components.handles(),
        });
        self.listeners.update(&self.settings, self.registry.subscribe()).await;
        systemd::ready();
    }

    /// Starts each group that is not running, or waits as its spare.
    async fn start_groups(&mut self, drains: &Drains) -> Result<(), SetupError> {
        let mut outcome = Ok(());
        let is_started = |lead| self.active.contains_key(&lead) || self.waiting.contains_key(&lead);
        let groups = self.settings.groups.iter().filter(|group| !is_started(group.election.vips[0]));
        // Any user can take a socket's name and so delay its claim. These delays must not add up.
        let claims = groups.map(async |group| (group.clone(), spare::claim(&group.name, group.election.vips[0]).await));
        for (group, claim) in join_all(claims).await {
            let lead = group.election.vips[0];
            match claim {
                Claim::Won(listener) => {
                    let handover = Handover { holder_state: None, drained: drains.cover(&group) };
                    let taken = ActiveGroup::take(Arc::new(group), &self.node, listener, handover).await;
                    outcome = outcome.and(taken.map(|active_group| drop(self.active.insert(lead, active_group))));
                }
                Claim::Taken(acting) => {
                    let events = self.events.clone();
                    let waiter = Task::spawn(async move {
                        let takeover = spare::wait(&group.name, &group.election.vips, acting).await;
                        let _ = events.send(Event::Takeover(lead, takeover)).await;
                    });
                    self.waiting.insert(lead, waiter);
                }
            }
        }
        outcome
    }

    async fn take_over(
        &mut self,
        lead: IpAddr,
        Takeover { listener, predecessor }: Takeover,
    ) -> Result<(), SetupError> {
        let (Some(group), Some(_)) = (find(&self.settings, lead), self.waiting.remove(&lead)) else { return Ok(()) };
        info!(parent: &about(&group.name), "no longer a spare: this instance acts for the group");
        let active_group =
            ActiveGroup::take(Arc::new(group.clone()), &self.node, listener, predecessor.handover()).await?;
        self.active.insert(lead, active_group);
        predecessor.confirm().await;
        Ok(())
    }

    /// Fails only if a group that was running can be started with neither its new settings nor its old.
    async fn reload(
        &mut self,
        read: Result<Loaded, ConfigError>,
        changed_name: Option<Name>,
    ) -> Result<(), SetupError> {
        let is_retry = changed_name.is_some() && changed_name == self.changed_name;
        if let Some(name) = changed_name.filter(|_| !is_retry) {
            info!("{} now stands for {:?}", name.text, name.addresses);
            self.changed_name = Some(name);
        }
        let Loaded { settings, warnings, description, names, .. } = match self.check_reload(read).await {
            Ok(checked) => checked,
            Err(_) if is_retry => return Ok(()),
            Err(why) => {
                error!("not reloaded, and the running settings stay in force: {why}");
                return Ok(());
            }
        };
        let old = std::mem::replace(&mut self.settings, settings);
        self.description.send_replace(description);
        self.names.send_replace(names);
        self.changed_name = None;
        logging::set_level(self.settings.log.level);
        warnings.iter().for_each(|warning| warn!("{warning}"));
        if self.settings.log.format != old.log.format {
            warn!("the log format changes at the next start");
        }
        let identity_changed = (&old.node_name, old.peer_port) != (&self.settings.node_name, self.settings.peer_port);
        if identity_changed {
            self.node.shared.set_identity(&self.settings.node_name, self.settings.peer_port);
        }
        self.node.shared.sessions.expect(&self.settings);
        self.node.shared.set_keys(&self.settings.keys);
        self.node.shared.set_wakes_clients(self.settings.wake_clients);

        let drains = Drains::of(self.active.values().map(ActiveGroup::running)).await;
        let new = &self.settings;
        let keeps_vips = |lead| find(new, lead).map(|g| &g.election.vips) == find(&old, lead).map(|g| &g.election.vips);
        self.waiting.retain(|lead, _| keeps_vips(*lead));
        let gone: Vec<ActiveGroup> =
            self.active.extract_if(.., |lead, _| !keeps_vips(*lead)).map(|(_, active_group)| active_group).collect();
        self.stop_groups(gone, StopReason::ForGood).await;
        self.restart_changed(identity_changed).await?;
        self.node.shared.sessions.withdraw_parked();
        if let Err(why) = self.start_groups(&drains).await {
            error!("a new group did not start, and will be tried at the next reload: {}", one_line(why));
        }
        // A new routed group that did not start has parked its routes.
        self.node.shared.sessions.withdraw_parked();
        if let Err(why) = self.components.apply(&self.settings, &self.node.shared).await {
            error!("not everything started, and the rest will be tried at the next reload: {}", one_line(why));
        }
        info!("reloaded the settings");
        Ok(())
    }

    async fn check_reload(&self, read: Result<Loaded, ConfigError>) -> Result<Loaded, String> {
        let loaded = read.map_err(one_line)?;
        let own: Vec<IpAddr> = self.active.keys().copied().collect();
        let running: Vec<_> = self.active.values().map(ActiveGroup::running).collect();
        let changed =
            Vec::from_iter(loaded.settings.groups.iter().filter(|group| !self.settings.groups.contains(group)));
        driver::verify(&changed, loaded.settings.services.as_ref()).map_err(one_line)?;
        overlap::refuse(&changed, &own).await.map_err(one_line)?;
        for group in changed {
            added_vips::refuse_if_in_use(group, &running).await.map_err(one_line)?;
        }
        Ok(loaded)
    }

    /// Restarts in place the groups whose settings have changed, or `all`.
    async fn restart_changed(&mut self, all: bool) -> Result<(), SetupError> {
        let with_settings = self
            .active
            .iter_mut()
            .filter_map(|(lead, active_group)| Some((active_group, find(&self.settings, *lead)?)));
        let changed: Vec<_> =
            with_settings.filter(|(active_group, new)| all || *active_group.running().settings != **new).collect();
        // All stop before any starts, so that the peer port is free if it has to be opened again.
        let handovers = join_all(changed.iter().map(|(active_group, _)| active_group.stop(StopReason::InPlace))).await;
        for ((active_group, new), handover) in changed.into_iter().zip(handovers) {
            info!(parent: &about(&new.name), "restarting the group in place, as its settings have changed");
            if let Err(why) = active_group.restart(Arc::new(new.clone()), &self.node, handover).await {
                error!(parent: &about(&new.name), "the group keeps its old settings: {}", one_line(why));
                active_group.restart(active_group.running().settings, &self.node, handover).await?;
            }
        }
        Ok(())
    }

    /// Stops groups for good, each in favour of a spare if it has one.
    async fn stop_groups(&mut self, mut active: Vec<ActiveGroup>, stop_reason: StopReason) {
        let successors = join_all(active.iter().map(ActiveGroup::find_successor)).await;
        let (inherited, left): (Vec<_>, Vec<_>) =
            active.iter_mut().zip(successors).partition(|(_, successor)| successor.is_some());
        // A spare must find the peer port free, so every group stops first: the slow stops, then those in place.
        join_all(left.iter().map(|(active_group, _)| active_group.stop(stop_reason))).await;

        let handovers =
            join_all(inherited.iter().map(|(active_group, _)| active_group.stop(StopReason::InPlace))).await;
        let tables = self.node.shared.sessions.hand_over_parked();
        if !tables.is_empty() {
            self.last_hooks.spawn_blocking(|| Table::wait_until_replaced(tables));
        }
        let takeovers = inherited.into_iter().zip(handovers);
        join_all(takeovers.filter_map(|((active_group, successor), handover)| {
            Some(active_group.hand_over_to(successor?, handover, &self.node, stop_reason))
        }))
        .await;

        while self.last_hooks.try_join_next().is_some() {}
        for active_group in active {
            self.last_hooks.spawn(active_group.remove().await.finish());
        }
    }

    async fn stop(mut self, stop_reason: StopReason) {
        systemd::stopping();
        self.waiting.clear();
        self.listeners.close().await;
        let active = std::mem::take(&mut self.active).into_values().collect();
        let components = std::mem::take(&mut self.components);
        components.hand_over_in_place().await;
        tokio::join!(self.stop_groups(active, stop_reason), components.stop());
        components.finish().await;
        self.last_hooks.join_all().await;
        self.node.shared.wait_for_clients(Progress::Woken).await;
    }
}
