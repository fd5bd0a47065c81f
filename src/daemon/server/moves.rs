//! Carries out `vipd move` for a group, and reports a move only if it lasts.

use std::net::IpAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::group::status_of;
use crate::daemon::registry::Running;
use crate::election::{self, LinkFault, LinkFaultKind};
use crate::status::{GroupStatus, NodeStatus, Ready, Role};

/// A new holder whose port drops a VIP has given it up by then (rule 12).
const TRIAL: Duration = Duration::from_secs(4);
/// The new holder itself gets no sign that it can be reached, so it waits only for the check of the first VIP.
const OWN_TRIAL: Duration = Duration::from_millis(1500);

/// `force` moves the VIP even if another node will take it back.
pub async fn move_to(group: &Running, to: Option<&str>, force: bool) -> Result<String, String> {
    let status = status_of(group).await?;
    let name = &status.name;
    let address = to.map(|to| address_of(to, &status.nodes)).transpose()?;
    if let Some(holder) = status.holder.as_ref().filter(|holder| address.is_some() && holder.address == address) {
        return Ok(format!("{name} is already held by {}", holder.name));
    }
    let preemptor = preemptor(&status, address).map(|node| &node.name);
    if let Some(preemptor) = preemptor.filter(|_| !force) {
        return Err(format!(
            "cannot move {name}: {preemptor} would take it back, as it has a higher priority and --preempt-after\n  \
             To keep the VIP off {preemptor}, run `vipd drain` there. To move it only until then, add --force."
        ));
    }
    let moved = group.handle.move_to(address).await;
    let holder = moved.map_err(|error| format!("cannot move {name}: {error}\n  `vipd status` shows each node."))?;
    let known = status.nodes.iter().find(|node| node.address == Some(holder.address));
    let holder_name = known.map_or_else(|| holder.address.to_string(), |node| node.name.clone());
    if let Some(preemptor) = preemptor {
        return Ok(format!("{name} moved to {holder_name}, until {preemptor} takes it back"));
    }
    match watch_new_holder(group, holder.address).await {
        Ok(()) => Ok(format!("{name} moved to {holder_name}")),
        Err(why) => Err(format!("{name} moved to {holder_name}, but did not stay there\n  {why}")),
    }
}

/// The node that would take the VIP from `to`, or from the best standby.
fn preemptor(status: &GroupStatus, to: Option<IpAddr>) -> Option<&NodeStatus> {
    let fit = || status.nodes.iter().filter(|node| node.ready == Ready::Yes && !node.drained);
    let successors = fit().filter(|node| node.role != Role::Holder && to.is_none_or(|to| node.address == Some(to)));
    let priority = successors.filter_map(|node| node.priority).max()?;
    fit().filter(|node| node.preempts && node.priority > Some(priority)).max_by_key(|node| node.priority)
}

/// Waits until the new holder is known to answer for the VIPs, or has kept them for a while. Fails if it loses them.
async fn watch_new_holder(group: &Running, node: IpAddr) -> Result<(), &'static str> {
    let (fault, moved) = (LinkFault { node, kind: LinkFaultKind::Unreachable }, Instant::now());
    loop {
        let view = group.handle.snapshot().await.view;
        let is_unreachable = view.link_faults.contains(&fault);
        let is_over = moved.elapsed() > TRIAL;
        // With `--check-required`, the new holder may let go with no node to follow it.
        if view.holder.map_or(is_over, |(holder, _)| holder.address != node) {
            return Err(match is_unreachable {
                true => "The network drops what that node sends from the VIP. `vipd doctor` has the fix.",
                false => "That node's log says why, and `vipd status` shows who has the VIP now.",
            });
        }
        let has_passed = view.reaches_holder || (view.role == election::Role::Holder && moved.elapsed() > OWN_TRIAL);
        if (has_passed && !is_unreachable) || is_over {
            return Ok(());
        }
        sleep(Duration::from_millis(20)).await;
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
