//! Answers calls to a group's control socket.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::{
    CALL_DEADLINE, InEffect, accept, callers, drain, may_not_move, moves, not_understood, read_request, settings,
};
use crate::base::lock;
use crate::base::logging::about;
use crate::daemon::control::{Connection, Peer, Reply, Request};
use crate::daemon::drains::Drained;
use crate::daemon::registry::Running;
use crate::daemon::takeover::group::Spare;
use crate::scripts;
use crate::status::{GroupStatus, Instance, Role};

const MAX_SPARES: usize = 8;
/// How long `drain` waits to see the VIP leave.
const DRAIN_WAIT: Duration = Duration::from_secs(3);

/// Answers for one group. It outlasts a restart of the group in place, and so do its spares.
pub struct GroupServer {
    running: Mutex<Running>,
    spares: Mutex<Vec<Spare>>,
    in_effect: watch::Receiver<InEffect>,
}

impl GroupServer {
    pub fn new(running: Running, in_effect: watch::Receiver<InEffect>) -> Arc<Self> {
        Arc::new(Self { running: Mutex::new(running), spares: Mutex::default(), in_effect })
    }

    pub fn running(&self) -> Running {
        lock(&self.running).clone()
    }

    pub fn replace(&self, running: Running) {
        *lock(&self.running) = running;
    }

    /// The spares that are still connected, the longest-waiting first.
    pub fn spares(&self) -> MutexGuard<'_, Vec<Spare>> {
        let mut spares = lock(&self.spares);
        spares.retain(|spare| spare.connection.is_open());
        spares
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        accept(listener, CALL_DEADLINE, move |connection, peer| self.clone().answer(connection, peer)).await;
    }

    async fn answer(self: Arc<Self>, mut connection: Connection, peer: Peer) {
        let Some(request) = read_request(&mut connection).await else { return };
        let reply = match request {
            Request::Status => {
                callers::GROUP_STATUS.wait(peer).await;
                self.status(peer).await.map(|status| Reply::Status(status.into()))
            }
            Request::Settings => settings(peer, &self.in_effect),
            Request::Unknown
            | Request::Reload
            | Request::Ready
            | Request::Objections
            | Request::Rebalance
            | Request::MoveService { .. } => Err(not_understood()),
            Request::WaitAsSpare { release, vips } if peer.may_be_a_daemon() && self.spares().len() < MAX_SPARES => {
                let instance = Instance { pid: peer.pid, version: release };
                return self.add_spare(Spare { connection, instance, vips }).await;
            }
            Request::WaitAsSpare { .. } => Err("it has spares enough, or cannot verify this one".into()),
            _ if !peer.is_root_or_this_user() => Err(may_not_move(peer)),
            Request::Move { to, force } => moves::move_to(&self.running(), to.as_deref(), force).await.map(Reply::Done),
            Request::Drain { whole_node } => self.drain(whole_node).await.map(Reply::Done),
            Request::Undrain { whole_node } => self.undrain(whole_node).await.map(Reply::Done),
        };
        let _ = connection.send(&reply.unwrap_or_else(Reply::Failed)).await;
    }

    async fn add_spare(&self, mut spare: Spare) {
        if spare.connection.send(&Reply::Done("waiting".into())).await.is_ok() {
            info!(parent: &about(&self.running().settings.name), version = spare.instance.version, "a spare is waiting");
            self.spares().push(spare);
        }
    }

    async fn status(&self, peer: Peer) -> Result<GroupStatus, String> {
        let mut status = status_of(&self.running()).await?;
        if !peer.is_root_or_this_user() {
            hide_output_of_checks(&mut status);
        }
        let spares = self.spares().iter().map(|spare| spare.instance.clone()).collect();
        Ok(GroupStatus { spares, reload_error: self.in_effect.borrow().reload_error_for(peer), ..status })
    }

    async fn drain(&self, whole_node: bool) -> Result<String, String> {
        self.running().handle.drain(true);
        let saved = self.in_effect.borrow().drains.clone();
        let note = drain::save(&saved, Drained::group(&self.running().settings), whole_node).await;
        self.until_vip_has_left().await.map(|done| done + &note).map_err(|why| why + &note)
    }

    /// Fails if the VIP stays, so that a script does not go on to stop the node.
    async fn until_vip_has_left(&self) -> Result<String, String> {
        let deadline = Instant::now() + DRAIN_WAIT;
        loop {
            let GroupStatus { name, role, holder, .. } = status_of(&self.running()).await?;
            let is_late = Instant::now() > deadline;
            match holder {
                Some(holder) if role != Role::Holder => {
                    return Ok(format!("this node is drained, and {name} is held by {}", holder.name));
                }
                Some(_) if is_late => {
                    return Err(format!(
                        "this node is drained, but still holds {name}\n  \
                         No other node is fit to take it, and it will move when one is. `vipd status` shows each node."
                    ));
                }
                None if is_late => return Ok(format!("this node is drained, and no vipd holds {name}")),
                _ => sleep(Duration::from_millis(20)).await,
            }
        }
    }

    async fn undrain(&self, whole_node: bool) -> Result<String, String> {
        let saved = self.in_effect.borrow().drains.clone();
        drain::forget(&saved, Drained::group(&self.running().settings), whole_node).await?;
        self.running().handle.drain(false);
        Ok(format!("this node may hold {} again", status_of(&self.running()).await?.name))
    }
}

/// A command may print what only its user may read.
fn hide_output_of_checks(status: &mut GroupStatus) {
    let of_checks = status.checks.iter_mut().map(|check| &mut check.reason);
    for reason in of_checks.chain(status.nodes.iter_mut().map(|node| &mut node.reason)).flatten() {
        if let Some(failure) = scripts::without_output(reason) {
            *reason = format!("{failure}, and only root may see its output. Try sudo");
        }
    }
}

pub(super) async fn status_of(group: &Running) -> Result<GroupStatus, String> {
    group.status().await.ok_or_else(|| "the daemon's election is stuck\n  Restart the daemon.".into())
}
