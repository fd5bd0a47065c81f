//! The groups and parts that are running, as the control socket, the metrics and the watchdog see them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::timeout;

use super::balancer;
use super::parts::{Handles, ProcessStatus};
use super::status::{GroupStatus, Problem};
use crate::config::Group;
use crate::driver::group::GroupHandle;

/// How long an election's thread may take to answer before it counts as stuck.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Running {
    pub settings: Arc<Group>,
    pub node_name: String,
    pub handle: GroupHandle,
    pub balancer: Option<balancer::Handle>,
}

impl Running {
    /// `None` if the election's thread is stuck.
    pub async fn status(&self) -> Option<GroupStatus> {
        let snapshot = timeout(PATIENCE, self.handle.snapshot()).await.ok()?;
        let mut status = GroupStatus::new(&self.settings, &self.node_name, &snapshot);
        if let Some(known) = self.handle.cloud() {
            super::openstack::add_to(&mut status, &known);
        }
        if let Some(balancer) = &self.balancer {
            let error = status.balancer.insert(balancer.status().await).error.clone();
            status.problems.extend(error.map(|message| Problem { kind: "balancer".into(), message }));
        }
        Some(status)
    }
}

#[derive(Clone, Default)]
pub struct Roster {
    pub running: Vec<Running>,
    /// The names of the groups for which this instance is a spare.
    pub spare_for: Vec<String>,
    pub parts: Handles,
}

impl Roster {
    pub fn is_only_a_spare(&self) -> bool {
        self.running.is_empty() && !self.spare_for.is_empty()
    }
}

/// Asks every election and every part. The error names one whose thread is stuck.
pub async fn poll(roster: &watch::Receiver<Roster>) -> Result<(Vec<GroupStatus>, ProcessStatus), String> {
    let Roster { running, parts, .. } = roster.borrow().clone();
    let stuck = |group: &Running| format!("the election of {}", group.settings.name);
    let asked = running.iter().map(async |group| group.status().await.ok_or_else(|| stuck(group)));
    let (groups, process) = tokio::join!(join_all(asked), parts.status(false));
    Ok((groups.into_iter().collect::<Result<_, _>>()?, process?))
}

/// What was drained before a reload, so that a group which the reload starts does not draw a VIP to this node.
#[derive(Default)]
pub struct Drains {
    groups: Vec<Arc<Group>>,
    whole_node: bool,
}

impl Drains {
    pub async fn of(running: impl Iterator<Item = Running>) -> Self {
        let asked = join_all(running.map(async |group| {
            let snapshot = timeout(PATIENCE, group.handle.snapshot()).await.ok()?;
            snapshot.view.drained.then_some(group.settings)
        }))
        .await;
        let whole_node = !asked.is_empty() && asked.iter().all(Option::is_some);
        Self { groups: asked.into_iter().flatten().collect(), whole_node }
    }

    pub fn cover(&self, new: &Group) -> bool {
        let shares_a_vip = |old: &Group| old.election.vips.iter().any(|vip| new.election.vips.contains(vip));
        self.whole_node || self.groups.iter().any(|old| old.name == new.name || shares_a_vip(old))
    }
}
