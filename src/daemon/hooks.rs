//! Runs a group's hooks, one command at a time and in order.
//!
//! They are told this node's state as soon as the election knows it, and then each change. So they also undo what they
//! did for an earlier daemon that crashed.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::mpsc::Receiver;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{debug, info, warn};

use super::registry::Running;
use crate::base::logging::about;
use crate::config::{Command, Hook, HookKind};
use crate::driver::group::{HookEvent, Transition};
use crate::election::{Cause, Gain, Loss};
use crate::scripts::{self, Notice, State};

/// When more events than this wait for a slow command, the oldest are skipped. The newest is always run.
const MAX_BACKLOG: usize = 16;

#[derive(Default)]
pub struct Hooks {
    worker: Option<JoinHandle<Worker>>,
    /// Time for the commands that are under way, and for those of the last change.
    grace: Duration,
    /// Another instance on this node goes on with the group, so the group has not stopped.
    pub is_handed_over: bool,
}

impl Hooks {
    /// Follows a new run of the group, once the commands of the run before it are done.
    pub fn follow(&mut self, running: &Running) {
        let Some(events) = running.handle.hook_events() else { return };
        self.grace = self.grace.max(running.settings.hooks.iter().map(|hook| 2 * hook.timeout).sum());
        let (running, earlier) = (running.clone(), self.worker.take());
        self.worker = Some(tokio::spawn(async move {
            let told = match earlier {
                Some(earlier) => earlier.await.ok().map(|worker| worker.into_told_for(&running)),
                None => None,
            };
            Worker::new(running, told).run(events).await
        }));
    }

    /// After the group has stopped, runs and awaits its last commands.
    pub async fn finish(self) {
        let Some(worker) = self.worker else { return };
        let last_commands = async {
            // A VIP that is still held was left on the link for the next daemon.
            if let Ok(mut worker) = worker.await
                && !self.is_handed_over
                && worker.known.holds != Some(true)
            {
                worker.known.stop();
                worker.tell(false).await;
            }
        };
        if timeout(self.grace + Duration::from_secs(1), last_commands).await.is_err() {
            warn!("gave up waiting for hooks");
        }
    }
}

/// What the group has reported since it started.
#[derive(Default)]
struct Known {
    holds: Option<bool>,
    is_stopping: bool,
    /// Why `holds` is as it is, or why the node is a standby again.
    reason: String,
    link_fault: Option<String>,
    check_fault: Option<String>,
    /// The checks have yet to tell a standby from a node at fault.
    awaits_checks: bool,
}

impl Known {
    fn learn(&mut self, event: HookEvent) {
        let had_fault = self.fault().is_some();
        match event {
            HookEvent::Moved(Transition::Gained(gain)) => (self.holds, self.reason) = (Some(true), gain.to_string()),
            HookEvent::Moved(Transition::Lost(loss)) => {
                (self.holds, self.reason) = (Some(false), loss.to_string());
                self.is_stopping = matches!(
                    loss,
                    Loss::Stopping | Loss::HandedOver { cause: Cause::Stopping, .. } | Loss::Withdrawn(Cause::Stopping)
                );
            }
            HookEvent::StandingBy => {
                (self.holds, self.reason) = (Some(false), "vipd has started, and this node is a standby".into());
            }
            HookEvent::RivalYielded => self.reason = "another node may have held it too, and this one keeps it".into(),
            HookEvent::LinkFault(fault) => self.link_fault = fault,
            HookEvent::CheckFault(fault) => (self.check_fault, self.awaits_checks) = (fault, false),
        }
        if had_fault && self.fault().is_none() && self.holds == Some(false) {
            self.reason = "the link and the checks are good again".into();
        }
    }

    fn stop(&mut self) {
        (self.is_stopping, self.reason) = (true, Cause::Stopping.to_string());
    }

    fn fault(&self) -> Option<&String> {
        self.link_fault.as_ref().or(self.check_fault.as_ref())
    }

    fn state(&self) -> Option<State> {
        match self.holds {
            Some(true) => Some(State::Holder),
            _ if self.is_stopping => Some(State::Stopped),
            Some(false) if self.fault().is_some() => Some(State::Fault),
            Some(false) if !self.awaits_checks => Some(State::Standby),
            Some(false) | None => None,
        }
    }

    /// The state as far as this kind of hook tells states apart.
    fn state_for(&self, kind: HookKind) -> Option<State> {
        match kind {
            HookKind::Change => self.holds.map(|holds| if holds { State::Holder } else { State::Standby }),
            _ => self.state(),
        }
    }
}

/// Each hook's command, and the last state that it has seen. After a reload, only a new command is told the state again.
type Told = HashMap<HookKind, (Command, State)>;

/// Runs the hooks for one run of the group.
struct Worker {
    running: Running,
    known: Known,
    told: Told,
    is_first_run: bool,
}

impl Worker {
    fn new(running: Running, told: Option<Told>) -> Self {
        let known = Known { awaits_checks: running.settings.election.checked, ..Known::default() };
        let (is_first_run, mut told) = (told.is_none(), told.unwrap_or_default());
        told.retain(|kind, _| running.settings.hooks.iter().any(|hook| hook.kind == *kind));
        Self { running, known, told, is_first_run }
    }

    /// `--on-change` may act on each VIP, so it is told the state again when they have changed.
    fn into_told_for(mut self, next: &Running) -> Told {
        if self.running.settings.election.vips != next.settings.election.vips {
            self.told.remove(&HookKind::Change);
        }
        self.told
    }

    async fn run(mut self, mut events: Receiver<HookEvent>) -> Self {
        while let Some(event) = events.recv().await {
            let is_inherited = event == HookEvent::Moved(Transition::Gained(Gain::Inherited));
            let is_gain = matches!(event, HookEvent::Moved(Transition::Gained(_)) | HookEvent::RivalYielded);
            self.known.learn(event);
            if is_inherited && self.is_first_run {
                // The instance before this one has told them.
                let hooks = self.running.settings.hooks.iter();
                self.told = hooks.map(|hook| (hook.kind, (hook.command.clone(), State::Holder))).collect();
            } else if events.len() >= MAX_BACKLOG {
                // A skipped event may have been the only sign of a change, so the next one must run.
                self.told.clear();
            } else {
                self.tell(is_gain && !is_inherited).await;
            }
        }
        self
    }

    /// Runs the hooks for which the state is news, or with `again` all that are for this state.
    async fn tell(&mut self, again: bool) {
        for hook in &self.running.settings.clone().hooks {
            let Some(state) = self.known.state_for(hook.kind) else { continue };
            let seen = (hook.command.clone(), state);
            let is_news = self.told.insert(hook.kind, seen.clone()) != Some(seen);
            if (is_news || again) && runs_in(hook.kind, state) {
                self.run_hook(hook).await;
            }
        }
    }

    async fn run_hook(&self, hook: &Hook) {
        let Running { settings: group, node_name, handle, .. } = &self.running;
        let state = self.known.state().unwrap_or(State::Standby);
        let fault = self.known.fault().filter(|_| state == State::Fault && hook.kind != HookKind::Change);
        let priority = if hook.kind == HookKind::Notify { handle.snapshot().await.view.priority } else { None };
        let notice = Notice {
            hook: hook.kind,
            state,
            reason: fault.unwrap_or(&self.known.reason).clone(),
            group: group.name.clone(),
            vips: group.election.vips.clone(),
            node_name: node_name.clone(),
            priority: priority.unwrap_or(group.election.priority),
        };
        let (span, name, state) = (about(&group.name), hook.kind.name(), state.name());
        let log_line = |line| info!(parent: &span, "{name}: {line}");
        match scripts::run(&hook.command, Some(&notice), hook.timeout, log_line).await {
            Ok(()) => debug!(parent: &span, state, "the {name} command ran"),
            Err(error) => warn!(parent: &span, state, "the {name} command failed: {error}"),
        }
    }
}

fn runs_in(kind: HookKind, state: State) -> bool {
    match kind {
        HookKind::Change | HookKind::Notify => true,
        HookKind::Holder => state == State::Holder,
        HookKind::Standby => state == State::Standby,
        HookKind::Fault => state == State::Fault,
        HookKind::Stop => state == State::Stopped,
    }
}
