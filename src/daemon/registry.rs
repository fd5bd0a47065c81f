//! The groups and components that are running, as the control socket, the metrics and the watchdog see them.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::components::Handles;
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
pub struct Registry {
    pub running: Vec<Running>,
    /// The groups for which this instance is a spare.
    pub spare_for: Vec<Arc<Group>>,
    pub components: Handles,
    /// Why the last reload failed.
    pub reload_error: Option<String>,
}

impl Registry {
    pub fn is_only_a_spare(&self) -> bool {
        self.running.is_empty() && !self.spare_for.is_empty()
    }

    /// Asks every election and every component. The error names one whose thread is stuck.
    pub async fn poll(self) -> Result<Statuses, String> {
        let stuck = |group: &Running| format!("the election of {}", group.settings.name);
        let asked = self.running.iter().map(async |group| group.status().await.ok_or_else(|| stuck(group)));
        let (groups, process) = tokio::join!(join_all(asked), self.components.status(false));
        let groups = groups.into_iter().collect::<Result<_, _>>()?;
        let process = ProcessStatus { reload_error: self.reload_error.clone(), ..process? };
        Ok(Statuses { groups, process, registry: self })
    }
}

/// The status of everything in a registry.
pub struct Statuses {
    registry: Registry,
    pub groups: Vec<GroupStatus>,
    pub process: ProcessStatus,
}

impl Statuses {
    pub fn metrics(&self) -> String {
        let settings = Vec::from_iter(self.registry.running.iter().map(|group| &*group.settings));
        let spare_for = Vec::from_iter(self.registry.spare_for.iter().map(|group| group.name.clone()));
        metrics::render(&self.groups, &settings, &self.process, &spare_for)
    }
}
