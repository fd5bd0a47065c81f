//! Applies new settings to a running daemon, and says what became of them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;
use tracing::{error, info, warn};

use super::new_vips::{self, Change};
use super::triggers::Trigger;
use super::{Event, Supervisor, find};
use crate::base::logging::{self, about, one_line};
use crate::base::{Task, list_some};
use crate::config::{ConfigError, Group, Loaded, Settings};
use crate::daemon::active_group::ActiveGroup;
use crate::daemon::control::{Reloaded, Reply};
use crate::daemon::drains::{Drained, SavedDrains};
use crate::daemon::registry::{Registry, Running};
use crate::daemon::server::ReloadRequest;
use crate::daemon::{added_vips, overlap};
use crate::driver::group::{Handover, StopReason};
use crate::driver::{self, Owner, SetupError};
use crate::status::STUCK_AFTER;

/// How long `vipd reload` waits for a change of the lowest VIP to which all nodes have agreed.
const SWITCH_WAIT: Duration = Duration::from_secs(5);

/// What a reload has done so far.
#[derive(Default)]
struct Outcome {
    report: Reloaded,
    /// The lead VIPs of groups that wait for no peer, and so are about to change.
    switching: Vec<IpAddr>,
}

impl Outcome {
    fn changed(&mut self, group: &Group, what: String) {
        info!(parent: &about(&group.name), "{what}");
        self.report.changes.push(format!("{}: {what}", group.name));
    }

    fn failed(&mut self, what: String) {
        error!("{}", one_line(&what));
        self.report.failures.push(what);
    }
}

impl Supervisor {
    /// Fails only if a group that was running can be started with neither its new settings nor its old.
    pub(super) async fn reload(
        &mut self,
        read: Result<Loaded, ConfigError>,
        trigger: Trigger,
    ) -> Result<(), SetupError> {
        let is_retry = matches!(&trigger, Trigger::Name(name) if Some(name) == self.changed_name.as_ref());
        if let (Trigger::Name(name), false) = (&trigger, is_retry) {
            info!("{} now stands for {:?}", name.text, name.addresses);
            self.changed_name = Some(name.clone());
        }
        let (reply, switching) = match self.check(read).await {
            Ok(loaded) => {
                let Outcome { report, switching } = self.apply(loaded, matches!(trigger, Trigger::Name(_))).await?;
                self.set_reload_error(report.failures.first().cloned());
                (Reply::Reloaded(report), switching)
            }
            Err(_) if is_retry => return Ok(()),
            Err(why) => {
                error!("not reloaded, and the running settings stay in force: {}", one_line(&why));
                self.set_reload_error(Some(why.to_string()));
                let reply = if why.is_usage() { Reply::Refused } else { Reply::Failed };
                (reply(why.to_string()), Vec::new())
            }
        };
        if let Trigger::Command(request) = trigger {
            self.publish().await;
            self.answer(request, reply, switching);
        }
        Ok(())
    }

    fn answer(&self, request: ReloadRequest, reply: Reply, switching: Vec<IpAddr>) {
        let mut registry = self.registry.subscribe();
        let has_switched = move |registry: &Registry| {
            switching.iter().all(|lead| registry.running.iter().any(|group| group.settings.lead() == *lead))
        };
        tokio::spawn(async move {
            let _ = timeout(SWITCH_WAIT, registry.wait_for(has_switched)).await;
            let _ = request.send(reply);
        });
    }

    fn set_reload_error(&self, error: Option<String>) {
        self.in_effect.send_modify(|in_effect| in_effect.reload_error = error);
    }

    fn running(&self) -> Vec<Running> {
        self.active.values().map(ActiveGroup::running).collect()
    }

    async fn check(&self, read: Result<Loaded, ConfigError>) -> Result<Loaded, SetupError> {
        let (loaded, running) = (read?, self.running());
        let own = Vec::from_iter(running.iter().map(|group| group.settings.lead()));
        let is_changed = |group: &&Group| match self.active.get(&group.lead()) {
            Some(active_group) => *active_group.running().settings != **group,
            None => !self.waiting.contains_key(&group.lead()) || !self.settings.groups.contains(group),
        };
        let groups = self.components.leases.fill(&loaded.settings).groups;
        let changed = Vec::from_iter(groups.iter().filter(is_changed));
        driver::verify(&changed, loaded.settings.services.as_ref())?;
        overlap::refuse(&changed, &own).await?;
        for group in changed {
            added_vips::refuse_if_in_use(group, &running).await?;
        }
        Ok(loaded)
    }

    async fn apply(&mut self, loaded: Loaded, is_automatic: bool) -> Result<Outcome, SetupError> {
        let Loaded { settings, mut warnings, description, names, .. } = loaded;
        let removed_leases = self.components.leases.apply(&settings, &self.node.shared.keys);
        let old = std::mem::replace(&mut self.settings, self.components.leases.fill(&settings));
        self.in_effect.send_modify(|in_effect| in_effect.description = description);
        self.names.send_replace(names);
        self.changed_name = None;
        logging::set_level(self.settings.log.level);
        if self.settings.log.format != old.log.format {
            warnings.push("the log format changes at the next start".into());
        }
        warnings.iter().for_each(|warning| warn!("{warning}"));
        let mut outcome = Outcome { report: Reloaded { warnings, ..Reloaded::default() }, switching: Vec::new() };

        let identity_changed = (&old.node_name, old.peer_port) != (&self.settings.node_name, self.settings.peer_port);
        if identity_changed {
            self.node.shared.set_identity(&self.settings.node_name, self.settings.peer_port);
        }
        self.node.shared.sessions.expect(&self.settings);
        // Only an operator ends a rotation early, as other nodes may still sign with the old key.
        if !(is_automatic && self.key_rotation.is_some() && old.key_rotation == self.settings.key_rotation) {
            self.node.shared.set_keys(&self.settings.keys);
            self.follow_key_files();
        }
        self.compare_with_predecessor();
        self.node.shared.set_wakes_clients(self.settings.wake_clients);
        self.move_saved_drains().await;
        self.change_groups(&old, identity_changed, &mut outcome).await?;
        for lease in removed_leases {
            self.last_hooks.spawn(lease.release_if_unused());
        }
        info!("reloaded the settings");
        Ok(outcome)
    }

    /// Starts, changes and stops the groups whose DHCP leases have begun, changed or ended.
    pub(super) async fn follow_leases(&mut self) -> Result<(), SetupError> {
        let Some(settings) = self.components.leases.settings() else { return Ok(()) };
        let old = std::mem::replace(&mut self.settings, settings);
        self.change_groups(&old, false, &mut Outcome::default()).await
    }

    async fn change_groups(&mut self, old: &Settings, all: bool, outcome: &mut Outcome) -> Result<(), SetupError> {
        let drained = drained_among(self.running(), &SavedDrains::of(&self.settings)).await;
        let later = self.stop_removed(old, outcome).await;
        self.restart_changed(all, &later, outcome).await?;
        self.wait_for_peers(&later, outcome).await;
        self.node.shared.sessions.withdraw_parked();
        self.start_added(&drained, outcome).await;
        Ok(())
    }

    /// The node may have a new name, or a new `--state-dir`.
    async fn move_saved_drains(&self) {
        let (old, new) = (self.in_effect.borrow().drains.clone(), SavedDrains::of(&self.settings));
        if old != new {
            for drained in old.list() {
                new.add_or_warn(drained).await;
            }
            let _ = old.remove(Drained::Node).await;
            self.in_effect.send_modify(|in_effect| in_effect.drains = new);
        }
    }

    /// Stops the groups that no new group continues, and files the others under their new lead VIPs. Returns the leads of
    /// those that must wait for their peers.
    async fn stop_removed(&mut self, old: &Settings, outcome: &mut Outcome) -> Vec<IpAddr> {
        let vips = |settings, lead| find(settings, lead).map(|group| &group.election.vips);
        self.waiting.retain(|lead, _| vips(&self.settings, *lead) == vips(old, *lead));
        self.switching.clear();

        let running = Vec::from_iter(self.running().into_iter().map(|group| group.settings));
        let (mut gone, mut later) = (Vec::new(), Vec::new());
        for active_group in std::mem::take(&mut self.active).into_values() {
            let group = active_group.running();
            let successor = match new_vips::successor(&group.settings, &running, &self.settings.groups) {
                Some(new) => Some((new.lead(), new_vips::plan(&group, new).await)),
                None => None,
            };
            match successor {
                None | Some((_, Change::Restart)) => {
                    outcome.changed(&group.settings, "stopping the group".into());
                    gone.push(active_group);
                }
                Some((lead, change)) => {
                    later.extend((change == Change::WithPeers).then_some(lead));
                    self.active.insert(lead, active_group);
                }
            }
        }
        self.stop_groups(gone, StopReason::ForGood).await;
        later
    }

    /// Restarts in place the groups whose settings have changed, or `all`. Those in `later` keep their old settings.
    async fn restart_changed(&mut self, all: bool, later: &[IpAddr], outcome: &mut Outcome) -> Result<(), SetupError> {
        let mut changed = Vec::new();
        for (lead, active_group) in &self.active {
            let old = active_group.running().settings;
            let new = find(&self.settings, *lead).filter(|_| !later.contains(lead)).unwrap_or(&old);
            if all || *new != *old {
                changed.push((*lead, Arc::new(new.clone())));
            }
        }
        // All stop before any starts, so that the peer port is free if it has to be opened again.
        let handovers = join_all(changed.iter().map(|(lead, _)| self.active[lead].stop(StopReason::InPlace))).await;
        for ((lead, new), handover) in changed.into_iter().zip(handovers) {
            self.restart(lead, new, handover, outcome).await?;
        }
        Ok(())
    }

    /// Runs a group that has stopped in place with its new settings, or else with its old ones.
    async fn restart(
        &mut self,
        lead: IpAddr,
        new: Arc<Group>,
        handover: Handover,
        outcome: &mut Outcome,
    ) -> Result<(), SetupError> {
        let Some(active_group) = self.active.get_mut(&lead) else { return Ok(()) };
        let (old, sessions) = (active_group.running().settings, &self.node.shared.sessions);
        sessions.rename(Owner::Group(old.lead()), Owner::Group(new.lead()));
        if let Err(why) = active_group.restart(new.clone(), &self.node, handover).await {
            outcome.failed(format!("the group {} keeps its old settings: {why}", old.name));
            sessions.rename(Owner::Group(new.lead()), Owner::Group(old.lead()));
            return active_group.restart(old, &self.node, handover).await;
        }
        outcome.changed(&new, describe_restart(&old, &new));
        if handover.holder_state.is_some() && new.election.vips != old.election.vips {
            // Another group may take a VIP over. The old lead VIP is left to expire, as a standby that is slow to
            // follow would take all the VIPs if nothing answered for it.
            let mut removed = Group::clone(&old);
            let is_wanted = |vip| vip == old.lead() || self.settings.groups.iter().any(|group| group.has_vip(vip));
            removed.vips.retain(|vip| !is_wanted(vip.address));
            active_group.running().handle.vips_changed(&removed).await;
        }
        Ok(())
    }

    /// Has the groups in `later` tell their peers of their new VIPs, and the others that they have none.
    async fn wait_for_peers(&mut self, later: &[IpAddr], outcome: &mut Outcome) {
        for (&lead, active_group) in &self.active {
            let (group, new) = (active_group.running(), find(&self.settings, lead).filter(|_| later.contains(&lead)));
            group.handle.set_next_vips(new);
            let Some(new) = new else { continue };
            let snapshot = group.handle.snapshot().await;
            let what = match snapshot.pending_reload() {
                Some(pending) => pending,
                None => {
                    outcome.switching.push(lead);
                    format!("{}, together with the other nodes", describe_restart(&group.settings, new))
                }
            };
            outcome.changed(&group.settings, what);
            let events = self.events.clone();
            let waiter = Task::spawn(async move {
                new_vips::until_all_nodes_agree(group).await;
                let _ = events.send(Event::PeersAgree(lead)).await;
            });
            self.switching.insert(lead, waiter);
        }
    }

    /// Gives a group the settings that were waiting for its peers.
    pub(super) async fn switch(&mut self, lead: IpAddr) -> Result<(), SetupError> {
        let (Some(new), Some(_)) = (find(&self.settings, lead), self.switching.remove(&lead)) else { return Ok(()) };
        let (new, mut outcome) = (Arc::new(new.clone()), Outcome::default());
        let handover = self.active[&lead].stop(StopReason::InPlace).await;
        self.restart(lead, new, handover, &mut outcome).await?;
        if let Some(failure) = outcome.report.failures.pop() {
            self.set_reload_error(Some(failure));
        }
        Ok(())
    }

    async fn start_added(&mut self, drained: &[Drained], outcome: &mut Outcome) {
        for group in self.settings.groups.iter().filter(|group| !self.is_started(group)) {
            outcome.changed(group, "starting the group".into());
        }
        if let Err(why) = self.start_groups(drained).await {
            outcome.failed(format!("a new group did not start, and will be tried at the next reload: {why}"));
        }
        // A new routed group that did not start has parked its routes.
        self.node.shared.sessions.withdraw_parked();
        if let Err(why) = self.components.apply(&self.settings, &self.node.shared).await {
            outcome.failed(format!("not everything started, and the rest will be tried at the next reload: {why}"));
        }
    }
}

fn describe_restart(old: &Group, new: &Group) -> String {
    let lists = [("adding", new_vips::only_in(new, old)), ("removing", new_vips::only_in(old, new))];
    let parts = lists.iter().filter(|(_, vips)| !vips.is_empty());
    match Vec::from_iter(parts.map(|(verb, vips)| format!("{verb} {}", list_some(vips, 8)))) {
        parts if parts.is_empty() => "restarting the group in place, as its settings have changed".into(),
        parts => parts.join(" and "),
    }
}

/// What is drained now, so that a group which the reload starts draws no VIP to this node even if nothing was saved.
async fn drained_among(running: Vec<Running>, saved: &SavedDrains) -> Vec<Drained> {
    let asked = running.iter().map(async |group| {
        let snapshot = timeout(STUCK_AFTER, group.handle.snapshot()).await.ok()?;
        snapshot.view.drained.then(|| Drained::group(&group.settings))
    });
    let drained = Vec::from_iter(join_all(asked).await.into_iter().flatten());
    // Only a saved drain tells whether it was of the node or of its groups by name.
    let is_unsaved = |group| !saved.covers(group);
    if drained.len() == running.len() && drained.iter().any(is_unsaved) { vec![Drained::Node] } else { drained }
}
