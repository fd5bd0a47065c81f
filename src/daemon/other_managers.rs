//! Names keepalived or vip-manager in the log when it has a VIP too, on this node or on another host.
//!
//! The election only sees a MAC that answers. Finding out more takes seconds, so it is done here, once for each sign.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::warn;

use super::registry::{Registry, Running};
use crate::base::logging::about;
use crate::base::other_managers::{self, OtherManager};
use crate::config::Group;
use crate::driver::group::link_settings;
use crate::election::Role;
use crate::net::{Inspection, VrrpListener};

const LOOK_EVERY: Duration = Duration::from_secs(2);

/// A reason to look for another manager of a group's VIPs.
#[derive(Clone, Copy, PartialEq)]
enum Sign {
    /// The group with this lead VIP is a standby, yet the node has one of its VIPs.
    OnThisNode(IpAddr),
    /// Another host answers for this VIP.
    Conflict(IpAddr),
}

pub async fn watch(mut registry: watch::Receiver<Registry>) {
    let Ok(first) = registry.wait_for(|it| !it.running.is_empty()).await.map(|it| it.running.clone()) else { return };
    name_local(first.iter().flat_map(|group| group.settings.election.vips.clone()).collect()).await;
    let mut known = Vec::new();
    loop {
        sleep(LOOK_EVERY).await;
        let (running, mut current) = (registry.borrow().running.clone(), Vec::new());
        for group in running.iter().filter(|group| group.settings.routed.is_none()) {
            for sign in signs(group).await {
                match sign {
                    _ if known.contains(&sign) || current.contains(&sign) => {}
                    Sign::OnThisNode(_) => name_local(group.settings.election.vips.clone()).await,
                    Sign::Conflict(vip) => name_vrrp_master(group.settings.clone(), vip).await,
                }
                current.push(sign);
            }
        }
        known = current;
    }
}

async fn signs(Running { settings, handle, .. }: &Running) -> Vec<Sign> {
    let snapshot = handle.snapshot().await;
    let conflicts = snapshot.view.conflicts.iter().map(|it| settings.election.vips[usize::from(it.vip.0)]);
    let is_stray = snapshot.has_a_vip && snapshot.view.role == Role::Standby;
    is_stray.then_some(Sign::OnThisNode(settings.lead())).into_iter().chain(conflicts.map(Sign::Conflict)).collect()
}

async fn name_local(vips: Vec<IpAddr>) {
    let running = spawn_blocking(move || other_managers::running(&vips)).await.unwrap_or_default();
    for OtherManager { name, vip, evidence } in running {
        warn!(
            "{name} runs on this node too, and may take {vip} whichever node vipd elects ({evidence}). \
             Once vipd runs on every node, end it with: systemctl disable --now {name}"
        );
    }
}

async fn name_vrrp_master(group: Arc<Group>, vip: IpAddr) {
    let links = link_settings(&group);
    let Ok(Ok(Some(home))) = spawn_blocking(move || Inspection::read(links).map(|links| links.home(vip))).await else {
        return;
    };
    let Ok(listener) = VrrpListener::open(home.index, vip.is_ipv6()) else { return };
    if let Some(master) = listener.master_of(vip).await {
        warn!(
            parent: &about(&group.name),
            "{} ({}) is the VRRP master for {vip}, in virtual router {}: keepalived or another VRRP router runs there. \
             If vipd is to replace it, end it there with: systemctl disable --now keepalived",
            master.router, master.mac, master.virtual_router
        );
    }
}
