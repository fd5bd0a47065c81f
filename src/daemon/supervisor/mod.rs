//! Starts the groups, applies new settings at a reload, and stops on SIGTERM.

mod new_vips;
mod reload;
mod triggers;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tracing::info;

use self::triggers::Trigger;
use super::active_group::{ActiveGroup, NodeContext};
use super::components::Components;
use super::drains::{Drained, SavedDrains};
use super::http::Listeners;
use super::readiness::Readiness;
use super::registry::Registry;
use super::server::InEffect;
use super::takeover::group::{self as spare, Claim, Takeover};
use super::{key_rotation, memory, other_managers, overlap, server, systemd};
use crate::base::Task;
use crate::base::children::reap_orphans;
use crate::base::logging::about;
use crate::clients::Progress;
use crate::config::{ConfigError, Group, Loaded, Name, Settings, Sources};
use crate::driver;
use crate::driver::group::{Handover, StopReason};
use crate::driver::{SetupError, Shared};
use crate::net::{self, Table};

/// Checks that every group can run on this node, and changes nothing.
pub async fn verify(settings: &Settings) -> Result<(), SetupError> {
    let groups = Vec::from_iter(&settings.groups);
    if !settings.dhcp_groups.is_empty() {
        net::check_capabilities()?;
    }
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
    let (reloads, commands) = mpsc::channel(1);
    let _daemon_server = Task::spawn(server::serve_daemon(reloads, supervisor.readiness.clone()));
    let _reader = Task::spawn(triggers::read_again(hangup, commands, sources, supervisor.names.subscribe(), events));
    let _reaper = Task::spawn(reap_orphans());
    let _watchdog = Task::spawn(systemd::ping_watchdog(supervisor.registry.subscribe()));
    let _server = Task::spawn(server::serve_process(supervisor.registry.subscribe(), supervisor.in_effect.subscribe()));
    let _other_managers = Task::spawn(other_managers::watch(supervisor.registry.subscribe()));

    let work = async {
        supervisor.node.shared.sessions.expect(&loaded.settings);
        supervisor.start_groups(&[]).await?;
        supervisor.components.leases.apply(&loaded.settings, &supervisor.node.shared.keys);
        supervisor.components.apply(&loaded.settings, &supervisor.node.shared).await?;
        supervisor.compare_with_predecessor();
        supervisor.follow_key_files();
        loop {
            supervisor.publish().await;
            memory::settle(&supervisor.settings);
            tokio::select! {
                biased;
                _ = terminate.recv() => return Ok("SIGTERM"),
                _ = interrupt.recv() => return Ok("SIGINT"),
                _ = show.recv() => supervisor.log_settings(),
                () = supervisor.components.leases.changed() => supervisor.follow_leases().await?,
                Some(event) = inbox.recv() => match event {
                    Event::Takeover(lead, takeover) => supervisor.take_over(lead, takeover).await?,
                    Event::Read { read, trigger } => supervisor.reload(*read, trigger).await?,
                    Event::PeersAgree(lead) => supervisor.switch(lead).await?,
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
    /// The settings were read again.
    Read { read: Box<Result<Loaded, ConfigError>>, trigger: Trigger },
    /// All nodes have been reloaded with the group that has this new lead VIP.
    PeersAgree(IpAddr),
}

struct Supervisor {
    settings: Settings,
    in_effect: watch::Sender<InEffect>,
    /// The VIPs' DNS names, with the addresses that the running settings have for them.
    names: watch::Sender<Vec<Name>>,
    /// The last change of a DNS name that was logged, so that the retries of its reload log nothing more.
    changed_name: Option<Name>,
    node: NodeContext,
    /// Each group is in one of these two, by the lead VIP that the settings give it.
    active: BTreeMap<IpAddr, ActiveGroup>,
    waiting: BTreeMap<IpAddr, Task>,
    /// The active groups that keep their old lead VIP until their peers have been reloaded too.
    switching: BTreeMap<IpAddr, Task>,
    /// The hooks of groups that have stopped, and the routes that wait for a spare to replace them.
    last_hooks: JoinSet<()>,
    components: Components,
    listeners: Listeners,
    registry: watch::Sender<Registry>,
    readiness: Readiness,
    /// These two start again with each reload's settings.
    comparison: Option<Task>,
    key_rotation: Option<Task>,
    events: mpsc::Sender<Event>,
}

fn node(settings: &Settings, in_effect: &watch::Sender<InEffect>) -> NodeContext {
    let shared = Shared::new(&settings.node_name, settings.peer_port, &settings.keys);
    shared.set_wakes_clients(settings.wake_clients);
    NodeContext { shared, in_effect: in_effect.subscribe() }
}

fn find(settings: &Settings, lead: IpAddr) -> Option<&Group> {
    settings.groups.iter().find(|group| group.lead() == lead)
}

impl Supervisor {
    fn new(loaded: &Loaded, events: mpsc::Sender<Event>) -> Self {
        let in_effect = watch::Sender::new(InEffect {
            description: loaded.description.clone(),
            reload_error: None,
            drains: SavedDrains::of(&loaded.settings),
        });
        let registry = watch::Sender::default();
        Self {
            node: node(&loaded.settings, &in_effect),
            settings: loaded.settings.clone(),
            in_effect,
            names: watch::Sender::new(loaded.names.clone()),
            changed_name: None,
            active: BTreeMap::new(),
            waiting: BTreeMap::new(),
            switching: BTreeMap::new(),
            last_hooks: JoinSet::new(),
            components: Components::default(),
            listeners: Listeners::default(),
            readiness: Readiness::new(registry.subscribe()),
            registry,
            comparison: None,
            key_rotation: None,
            events,
        }
    }

    /// Tells the listeners and systemd what runs now.
    async fn publish(&mut self) {
        let spare_for = self.waiting.keys().filter_map(|lead| find(&self.settings, *lead));
        self.registry.send_replace(Registry {
            running: self.active.values().map(ActiveGroup::running).collect(),
            spare_for: spare_for.map(|group| group.clone().into()).collect(),
            components: self.components.handles(),
            reload_error: self.in_effect.borrow().reload_error.clone(),
        });
        self.listeners.update(&self.settings, self.registry.subscribe()).await;
        systemd::ready();
    }

    fn compare_with_predecessor(&mut self) {
        self.comparison = Some(self.readiness.compare(&self.settings, &self.node.shared));
    }

    fn follow_key_files(&mut self) {
        self.key_rotation = key_rotation::follow(&self.settings, &self.node.shared);
    }

    fn log_settings(&self) {
        self.in_effect.borrow().description.lines().for_each(|line| info!("in effect: {line}"));
    }

    fn is_started(&self, group: &Group) -> bool {
        self.active.contains_key(&group.lead()) || self.waiting.contains_key(&group.lead())
    }

    /// Starts each group that is not running, or waits as its spare. `drained` adds to the drains that are saved.
    async fn start_groups(&mut self, drained: &[Drained]) -> Result<(), SetupError> {
        let mut outcome = Ok(());
        let groups = self.settings.groups.iter().filter(|group| !self.is_started(group));
        // Any user can take a socket's name and so delay its claim. These delays must not add up.
        let claims = groups.map(async |group| (group.clone(), spare::claim(&group.name, group.lead()).await));
        for (group, claim) in join_all(claims).await {
            let lead = group.lead();
            match claim {
                Claim::Won(listener) => {
                    let drained = drained.iter().any(|drained| drained.covers(&Drained::group(&group)));
                    let handover = Handover { drained, ..Handover::default() };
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
        (self.comparison, self.key_rotation) = (None, None);
        self.waiting.clear();
        self.switching.clear();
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
