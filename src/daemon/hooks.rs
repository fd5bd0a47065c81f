//! Runs `--on-change` for one group, one command at a time and in order.
//!
//! The command is told this node's state as soon as the election knows it, and then each change. So it also undoes
//! what it did for an earlier daemon that crashed.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::Receiver;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{debug, warn};

use super::registry::Running;
use crate::base::logging::about;
use crate::config::{Command, Group};
use crate::driver::group::{HookEvent, Transition};
use crate::election::Gain;
use crate::health::run_command;

/// When more events than this wait for a slow command, the oldest are skipped. The newest is always run.
const MAX_BACKLOG: usize = 16;

#[derive(Default)]
pub struct Hooks {
    worker: Option<JoinHandle<LastRun>>,
    /// Time for a command that is under way, and for that of the last loss.
    grace: Duration,
}

/// The last state that the group reported, and the command that was told of it.
#[derive(Default, PartialEq)]
struct LastRun {
    /// `None` until this process has learnt the state.
    holds: Option<bool>,
    command: Option<Command>,
}

impl Hooks {
    /// Follows a new run of the group, once the commands of the run before it are done.
    pub fn follow(&mut self, running: &Running) {
        let Some(events) = running.handle.hook_events() else { return };
        let (group, node_name, earlier) = (running.settings.clone(), running.node_name.clone(), self.worker.take());
        self.grace = self.grace.max(group.on_change.as_ref().map_or(Duration::ZERO, |hook| 2 * hook.timeout));
        self.worker = Some(tokio::spawn(async move {
            let last = match earlier {
                Some(earlier) => earlier.await.unwrap_or_default(),
                None => LastRun::default(),
            };
            run_all(group, node_name, events, last).await
        }));
    }

    /// After the group has stopped, waits for its last commands.
    pub async fn finish(self) {
        if let Some(worker) = self.worker
            && timeout(self.grace + Duration::from_secs(1), worker).await.is_err()
        {
            warn!("gave up waiting for on-change commands");
        }
    }
}

async fn run_all(group: Arc<Group>, node_name: String, mut events: Receiver<HookEvent>, mut last: LastRun) -> LastRun {
    while let Some(event) = events.recv().await {
        if events.len() >= MAX_BACKLOG {
            // A skipped event may have been the only sign of a change, so the next one must run.
            last.holds = None;
            continue;
        }
        let (holds, reason) = describe(event);
        let this = LastRun { holds: Some(holds), command: group.on_change.as_ref().map(|hook| hook.command.clone()) };
        let has_changed = match event {
            // After a restart in place, the node holds what it held before. Only a new command has to be told.
            HookEvent::Moved(Transition::Gained(Gain::Inherited)) => last.holds.is_some() && last != this,
            HookEvent::Moved(Transition::Gained(_)) | HookEvent::RivalYielded => true,
            HookEvent::Moved(Transition::Lost(_)) | HookEvent::StandingBy => last != this,
        };
        last = this;
        if has_changed {
            run(&group, &node_name, if holds { "gained" } else { "lost" }, reason).await;
        }
    }
    last
}

/// Whether this node holds the VIP after the event, and why.
fn describe(event: HookEvent) -> (bool, String) {
    match event {
        HookEvent::Moved(Transition::Gained(gain)) => (true, gain.to_string()),
        HookEvent::Moved(Transition::Lost(loss)) => (false, loss.to_string()),
        HookEvent::StandingBy => (false, "vipd has started, and this node is a standby".into()),
        HookEvent::RivalYielded => (true, "another node may have held it too, and this one keeps it".into()),
    }
}

async fn run(group: &Group, node_name: &str, event: &str, reason: String) {
    let Some(hook) = &group.on_change else { return };
    let vips: Vec<String> = group.election.vips.iter().map(ToString::to_string).collect();
    let variables = [
        ("VIPD_EVENT", event.to_owned()),
        ("VIPD_REASON", reason),
        ("VIPD_GROUP", group.name.clone()),
        ("VIPD_VIP", vips.join(" ")),
        ("VIPD_NODE_NAME", node_name.to_owned()),
    ];
    match run_command(&hook.command, &variables, hook.timeout).await {
        Ok(()) => debug!(parent: &about(&group.name), event, "the on-change command ran"),
        Err(error) => warn!(parent: &about(&group.name), event, "the on-change command failed: {error}"),
    }
}
