//! Answers calls to a group's control socket.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::{accept, callers, may_not_move, not_understood, read_request, settings};
use crate::base::lock;
use crate::base::logging::about;
use crate::daemon::control::{Connection, Peer, Reply, Request};
use crate::daemon::registry::Running;
use crate::daemon::takeover::group::Spare;
use crate::status::{GroupStatus, Instance, NodeStatus, Role};

const MAX_SPARES: usize = 8;
/// How long `drain` waits to see the VIP leave.
const DRAIN_WAIT: Duration = Duration::from_secs(3);

/// Answers for one group. It outlasts a restart of the group in place, and so do its spares.
pub struct GroupServer {
    running: Mutex<Running>,
    spares: Mutex<Vec<Spare>>,
    description: watch::Receiver<String>,
}

impl GroupServer {
    pub fn new(running: Running, description: watch::Receiver<String>) -> Arc<Self> {
        Arc::new(Self { running: Mutex::new(running), spares: Mutex::default(), description })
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
        accept(listener, move |connection, peer| self.clone().answer(connection, peer)).await;
    }

    async fn answer(self: Arc<Self>, mut connection: Connection, peer: Peer) {
        let Some(request) = read_request(&mut connection).await else { return };
        let reply = match request {
            Request::Status => {
                callers::GROUP_STATUS.wait(peer).await;
                self.status().await.map(|status| Reply::Status(status.into()))
            }
            Request::Settings => settings(peer, &self.description),
            Request::Unknown | Request::Rebalance | Request::MoveService { .. } => Err(not_understood()),
            Request::WaitAsSpare { release, vips } if peer.may_be_a_daemon() && self.spares().len() < MAX_SPARES => {
                let instance = Instance { pid: peer.pid, version: release };
                return self.add_spare(Spare { connection, instance, vips }).await;
            }
            Request::WaitAsSpare { .. } => Err("it has spares enough, or cannot verify this one".into()),
            _ if !peer.is_root_or_this_user() => Err(may_not_move(peer)),
            Request::Move { to } => self.move_to(to.as_deref()).await.map(Reply::Done),
            Request::Drain => self.drain().await.map(Reply::Done),
            Request::Undrain => self.undrain().await.map(Reply::Done),
        };
        let _ = connection.send(&reply.unwrap_or_else(Reply::Failed)).await;
    }

    async fn add_spare(&self, mut spare: Spare) {
        if spare.connection.send(&Reply::Done("waiting".into())).await.is_ok() {
            info!(parent: &about(&self.running().settings.name), version = spare.instance.version, "a spare is waiting");
            self.spares().push(spare);
        }
    }

    async fn status(&self) -> Result<GroupStatus, String> {
        let status = self.running().status().await.ok_or("the daemon's election is stuck\n  Restart the daemon.")?;
        Ok(GroupStatus { spares: self.spares().iter().map(|spare| spare.instance.clone()).collect(), ..status })
    }

    async fn move_to(&self, to: Option<&str>) -> Result<String, String> {
        let status = self.status().await?;
        let address = to.map(|to| address_of(to, &status.nodes)).transpose()?;
        if let Some(holder) = status.holder.as_ref().filter(|holder| address.is_some() && holder.address == address) {
            return Ok(format!("{} is already held by {}", status.name, holder.name));
        }
        match self.running().handle.move_to(address).await {
            Ok(holder) => {
                let known = status.nodes.iter().find(|node| node.address == Some(holder.address));
                let name = known.map_or_else(|| holder.address.to_string(), |node| node.name.clone());
                Ok(format!("{} moved to {name}", status.name))
            }
            Err(error) => Err(format!("cannot move {}: {error}\n  `vipd status` shows each node.", status.name)),
        }
    }

    /// Fails if the VIP stays, so that a script does not go on to stop the node.
    async fn drain(&self) -> Result<String, String> {
        self.running().handle.drain(true);
        let deadline = Instant::now() + DRAIN_WAIT;
        loop {
            let GroupStatus { name, role, holder, .. } = self.status().await?;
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

    async fn undrain(&self) -> Result<String, String> {
        self.running().handle.drain(false);
        Ok(format!("this node may hold {} again", self.status().await?.name))
    }
}

fn address_of(typed: &str, nodes: &[NodeStatus]) -> Result<IpAddr, String> {
    if let Ok(address) = typed.parse() {
        return Ok(address);
    }
    let named: Vec<&NodeStatus> = nodes.iter().filter(|node| node.name.eq_ignore_ascii_case(typed)).collect();
    // A machine that was replaced lingers under its name, silent.
    let heard: Vec<&NodeStatus> = named.iter().copied().filter(|node| node.role != Role::Silent).collect();
    match (&heard[..], &named[..]) {
        ([node], _) | ([], [node, ..]) => node.address.ok_or_else(|| format!("{typed} has no address on the link")),
        ([], []) => Err(format!(
            "no node is named {typed:?}\n  Name one of these, or give an address: {}",
            nodes.iter().map(|node| node.name.as_str()).collect::<Vec<_>>().join(", ")
        )),
        _ => Err(format!("{} nodes are named {typed:?}\n  Give the address that `vipd status` shows.", heard.len())),
    }
}
