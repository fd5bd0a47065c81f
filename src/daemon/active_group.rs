//! A group for which this instance acts: its election, its control socket, its hooks and its balancer.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::control;
use super::drains::Drained;
use super::hooks::Hooks;
use super::overlap::{self, Marks};
use super::registry::Running;
use super::server::{GroupServer, InEffect};
use super::takeover::group::Spare;
use crate::base::Task;
use crate::base::logging::{about, one_line};
use crate::config::Group;
use crate::driver::group::{self, Handover, StopReason};
use crate::driver::{SetupError, Shared};
use crate::health::History;
use crate::proxy::balancer::Balancer;

/// How long a group that was taken back from a spare runs, to meet a successor, before it stops.
const TIME_TO_MEET_PEERS: Duration = Duration::from_millis(700);

/// What every group of the process runs with.
#[derive(Clone)]
pub struct NodeContext {
    pub shared: Shared,
    pub in_effect: watch::Receiver<InEffect>,
}

impl NodeContext {
    async fn start(
        &self,
        settings: Arc<Group>,
        handover: Handover,
        history: History,
        balancer: &mut Option<Balancer>,
    ) -> Result<Running, SetupError> {
        let balancer = Balancer::apply(balancer, &settings)?;
        let handle = group::start(&settings, &self.shared, handover, history, balancer.clone()).await?;
        Ok(Running { settings, node_name: self.shared.node_name.clone(), handle, balancer })
    }

    /// Saves the drain of a group that is new, or has a new name or new VIPs.
    async fn save_drain(&self, group: &Group) {
        let (saved, drained) = (self.in_effect.borrow().drains.clone(), Drained::group(group));
        if !saved.list().contains(&drained) {
            saved.add_or_warn(drained).await;
        }
    }
}

pub struct ActiveGroup {
    control_server: Arc<GroupServer>,
    server: Option<Task>,
    marks: Marks,
    hooks: Hooks,
    balancer: Option<Balancer>,
}

impl ActiveGroup {
    pub async fn take(
        settings: Arc<Group>,
        node: &NodeContext,
        listener: Option<UnixListener>,
        mut handover: Handover,
    ) -> Result<Self, SetupError> {
        handover.drained |= node.in_effect.borrow().drains.covers(&Drained::group(&settings));
        let marks = Marks::set(&settings);
        // A successor's VIPs were its predecessor's a moment ago, and the peers are waiting for its heartbeat.
        if handover.holder_state.is_none() {
            overlap::refuse(&[&settings], &[]).await?;
        }
        let mut balancer = None;
        let running = node.start(settings, handover, History::default(), &mut balancer).await?;
        let mut hooks = Hooks::default();
        hooks.follow(&running);
        if handover.drained {
            node.save_drain(&running.settings).await;
        }
        let control_server = GroupServer::new(running, node.in_effect.clone());
        let server = serve(control_server.clone(), listener);
        Ok(Self { control_server, server: Some(server), marks, hooks, balancer })
    }

    pub fn running(&self) -> Running {
        self.control_server.running()
    }

    pub fn lead(&self) -> IpAddr {
        self.running().settings.lead()
    }

    pub async fn stop(&self, stop_reason: StopReason) -> Handover {
        self.running().handle.stop(stop_reason).await
    }

    /// Runs the group again after [`ActiveGroup::stop`].
    pub async fn restart(
        &mut self,
        settings: Arc<Group>,
        node: &NodeContext,
        handover: Handover,
    ) -> Result<(), SetupError> {
        let stopped = self.running();
        let history =
            History { checks: stopped.settings.checks.clone(), states: stopped.handle.snapshot().await.checks };
        let running = node.start(settings, handover, history, &mut self.balancer).await?;
        self.hooks.follow(&running);
        let (old, new) = (stopped.settings, running.settings.clone());
        self.control_server.replace(running);
        if new.election.vips != old.election.vips {
            self.marks.remove().await;
            self.marks = Marks::set(&new);
        }
        if new.lead() != old.lead() {
            self.server = Some(serve(self.control_server.clone(), control::bind(new.lead()).ok()));
        }
        if handover.drained && Drained::group(&new) != Drained::group(&old) {
            node.save_drain(&new).await;
        }
        Ok(())
    }

    /// The newest spare that is awake and has the same VIPs. In a rollout, that is the new version.
    pub async fn find_successor(&self) -> Option<Spare> {
        let settings = self.running().settings;
        let mut spares = std::mem::take(&mut *self.control_server.spares());
        let fit = spares.iter_mut().map(async |spare| spare.vips == settings.election.vips && spare.answers().await);
        let successor = join_all(fit).await.into_iter().rposition(|fit| fit).map(|index| spares.remove(index));
        if successor.is_none() && !spares.is_empty() {
            warn!(parent: &about(&settings.name), "not handing over in place: the spare does not answer, or has other VIPs");
        }
        // Closing their connections now would set them racing the successor for the socket's name.
        self.control_server.spares().extend(spares);
        successor
    }

    /// After a stop in place, passes the group to the spare. If that fails, passes the VIP to another node.
    pub async fn hand_over_to(
        &mut self,
        mut successor: Spare,
        handover: Handover,
        node: &NodeContext,
        stop_reason: StopReason,
    ) {
        let settings = self.running().settings;
        self.close().await;
        if successor.hand_over(handover).await {
            self.hooks.is_handed_over = true;
            return info!(parent: &about(&settings.name), "handed over to the spare in place");
        }
        let Ok(_name) = control::bind(self.lead()) else {
            return warn!(parent: &about(&settings.name), "the spare took the group, but has not said that it acts");
        };
        warn!(parent: &about(&settings.name), "the spare did not take over");
        if handover.holder_state.is_some() {
            match self.restart(settings.clone(), node, handover).await {
                Ok(()) => sleep(TIME_TO_MEET_PEERS).await,
                Err(why) => error!(parent: &about(&settings.name), "the VIP is left to expire: {}", one_line(why)),
            }
            self.stop(stop_reason).await;
        }
    }

    /// Frees the sockets' names.
    async fn close(&mut self) {
        self.marks.remove().await;
        if let Some(server) = self.server.take() {
            server.end().await;
        }
    }

    /// After a stop, makes way for any spare. The hooks may still be running.
    pub async fn remove(mut self) -> Hooks {
        self.close().await;
        self.control_server.spares().clear();
        if let Some(balancer) = self.balancer {
            balancer.stop().await;
        }
        self.hooks
    }
}

fn serve(control_server: Arc<GroupServer>, listener: Option<UnixListener>) -> Task {
    match listener {
        Some(listener) => Task::spawn(control_server.serve(listener)),
        None => Task::spawn(serve_when_free(control_server)),
    }
}

async fn serve_when_free(control_server: Arc<GroupServer>) {
    let settings = control_server.running().settings;
    loop {
        sleep(Duration::from_secs(1)).await;
        if let Ok(listener) = control::bind(settings.lead()) {
            info!(parent: &about(&settings.name), "the control socket is open again");
            return control_server.serve(listener).await;
        }
    }
}
