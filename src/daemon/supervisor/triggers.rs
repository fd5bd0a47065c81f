//! Reads the settings again when something calls for it, off the main thread.

use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Event;
use crate::config::{Name, Sources};
use crate::daemon::server::ReloadRequest;
use crate::daemon::systemd;

const LOOK_UP_EVERY: Duration = Duration::from_secs(3);

pub enum Trigger {
    Signal,
    /// `vipd reload`, which waits for the outcome.
    Command(ReloadRequest),
    /// A VIP's DNS name has other addresses than those in force. This repeats for as long as it does.
    Name(Name),
}

pub async fn read_again(
    mut hangup: Signal,
    mut commands: mpsc::Receiver<ReloadRequest>,
    sources: Sources,
    mut in_force: watch::Receiver<Vec<Name>>,
    events: mpsc::Sender<Event>,
) {
    loop {
        let names = in_force.borrow_and_update().clone();
        let trigger = tokio::select! {
            _ = hangup.recv() => Trigger::Signal,
            Some(request) = commands.recv() => Trigger::Command(request),
            Ok(()) = in_force.changed() => continue,
            name = until_one_changes(&names) => Trigger::Name(name),
        };
        // If systemd runs the command, its exit code is all that systemd needs.
        if !matches!(trigger, Trigger::Command(_)) {
            systemd::reloading();
        }
        let sources = sources.clone();
        let Ok(read) = spawn_blocking(move || sources.load()).await else { return };
        let _ = events.send(Event::Read { read: read.into(), trigger }).await;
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
