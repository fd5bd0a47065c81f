//! The groups and parts that are running, as the control socket, the metrics and the watchdog see them.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::parts::Handles;
use crate::config::Group;
use crate::driver::group::GroupHandle;
use crate::proxy::balancer;
use crate::status::{BalancerStatus, GroupStatus, Problem, ProcessStatus, STUCK_AFTER, metrics};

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
        let snapshot = timeout(STUCK_AFTER, self.handle.snapshot()).await.ok()?;
        let mut status = GroupStatus::new(&self.settings, &self.node_name, &snapshot);
        if let Some(known) = self.handle.cloud() {
            status.add_openstack(&known);
        }
        if let Some(balancer) = &self.balancer {
            let error = status.balancer.insert(BalancerStatus::of(balancer).await).error.clone();
            status.problems.extend(error.map(|message| Problem::new("balancer", message)));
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

    /// Asks every election and every part. The error names one whose thread is stuck.
    pub async fn poll(self) -> Result<Statuses, String> {
        let stuck = |group: &Running| format!("the election of {}", group.settings.name);
        let asked = self.running.iter().map(async |group| group.status().await.ok_or_else(|| stuck(group)));
        let (groups, process) = tokio::join!(join_all(asked), self.parts.status(false));
        Ok(Statuses { groups: groups.into_iter().collect::<Result<_, _>>()?, process: process?, roster: self })
    }
}

/// The status of everything in a roster.
pub struct Statuses {
    roster: Roster,
    groups: Vec<GroupStatus>,
    process: ProcessStatus,
}

impl Statuses {
    pub fn metrics(&self) -> String {
        let settings = Vec::from_iter(self.roster.running.iter().map(|group| &*group.settings));
        metrics::render(&self.groups, &settings, &self.process, &self.roster.spare_for)
    }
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
            let snapshot = timeout(STUCK_AFTER, group.handle.snapshot()).await.ok()?;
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
