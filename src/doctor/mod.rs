//! Looks for what would keep a VIP from working, and changes nothing. [`examine`] is the way in.
//!
//! Each family of checks is a file here. None may open a connection to an IPv6 VIP: under OVN, the kernel's
//! solicitation for it would take the port's binding from the holder.

mod answerers;
mod certificate;
mod cluster;
pub mod components;
pub mod daemon;
mod leftovers;
mod node;
mod openstack;
mod other_managers;
mod ranges;
mod report;
mod services;

use self::cluster::Clusters;
pub use self::ranges::{Range, Use};
pub use self::report::{Finding, Report};
use crate::base::processes;
use crate::config::vips::is_link_local;
use crate::config::{Group, Loaded};
use crate::scripts;
use crate::services::PoolReport;
use crate::status::GroupStatus;

/// The settings of one daemon, which runs here or is about to.
pub struct Case<'a> {
    pub loaded: &'a Loaded,
    /// What every daemon on this node says of its groups.
    pub running: &'a [GroupStatus],
    /// The pools that they have, which may come from a ConfigMap.
    pub running_pools: &'a [PoolReport],
    /// Some vipd runs on this node, with or without a group.
    pub has_daemon: bool,
    /// The cluster's networks, if the operator named them.
    pub ranges: &'a [Range],
}

impl Case<'_> {
    pub fn groups(&self) -> &[Group] {
        &self.loaded.settings.groups
    }

    /// `None` before the group is installed.
    pub fn status(&self, group: &Group) -> Option<&GroupStatus> {
        self.running.iter().find(|status| describes(status, group))
    }
}

/// Whether the status is this group's. It has the old lowest VIP while a reload waits for other nodes.
pub fn describes(status: &GroupStatus, group: &Group) -> bool {
    status.vips.first() == Some(&group.lead())
        || status.vips.iter().any(|vip| !is_link_local(*vip) && group.has_vip(*vip))
}

/// Runs every family that needs the settings.
pub async fn examine(case: &Case<'_>, report: &mut Report) {
    let mut clusters = Clusters::default();
    other_managers::examine(case, report);
    for group in case.groups() {
        let cluster = clusters.reach(case, group.kube_access(), report).await;
        if let Some(links) = node::examine(case, group, report) {
            leftovers::examine(case, group, &links, cluster, report).await;
            answerers::examine(case, group, &links, cluster, report).await;
        }
        let vips = Vec::from_iter(group.election.vips.iter().map(|&vip| (vip.to_string(), vip..=vip)));
        ranges::examine(case, &vips, group.kube_access().is_some(), cluster, report).await;
        certificate::examine(case, group, cluster, report).await;
        if let Some(cluster) = cluster {
            cluster.examine(case, group, report).await;
        }
        if case.status(group).is_none() {
            for obstacle in scripts::obstacles_before_start(group.commands()) {
                report.found(daemon::of_command(&group.name, &obstacle));
            }
            report.skipped(daemon::CHECK, format!("no vipd runs here for {}", group.name));
        }
    }
    if let Some(services) = &case.loaded.settings.services {
        services::examine(case, services, clusters.reach(case, Some(&services.access), report).await, report).await;
    }
    if !case.has_daemon {
        let settings = &case.loaded.settings;
        let absent = [
            settings.dhcp_groups.first().map(|_| components::DHCP),
            settings.local_proxy.as_ref().map(|_| components::PROXY),
            settings.services.as_ref().map(|_| components::SERVICES),
        ];
        absent.into_iter().flatten().for_each(|check| report.skipped(check, "no vipd runs here"));
    }
    openstack::examine(case, report).await;
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
