//! Carries out `vipd drain` and `vipd move` for the Services. Each returns what to tell the operator.

use std::net::IpAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::daemon::services::Handle;
use crate::driver::services::addresses;
use crate::election::assign::{Location, MoveRefusal, NodeName, View};

/// How long a command waits for addresses to move. Its caller waits for longer.
const MOVES_WITHIN: Duration = Duration::from_secs(15);
/// The same for each address of one Service. The leader does not answer a request that it cannot meet.
const ONE_MOVES_WITHIN: Duration = Duration::from_secs(4);
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Returns once the addresses that can leave have left.
pub async fn drain(services: &Handle, drained: bool) -> Result<String, String> {
    services.drain(drained);
    let before = services.snapshot(false).await.ok_or_else(stuck)?;
    match (drained, before.view) {
        (false, None) => Ok("Services: no longer drained".into()),
        (false, Some(_)) => Ok("Services: no longer drained. `vipd move --rebalance` gives this node its share".into()),
        (true, None) => Ok("Services: drained, so this node announces none".into()),
        (true, Some(view)) if view.held > 0 && view.leader.is_none() => Err(no_leader()),
        (true, Some(_)) => match settle(services, |view| view.held == 0).await?.held {
            0 => Ok("Services: drained, and this node holds no address".into()),
            held => Ok(format!("Services: drained, but this node keeps {}, which no other can take", addresses(held))),
        },
    }
}

/// Returns once the addresses are spread evenly.
pub async fn rebalance(services: &Handle) -> Result<String, String> {
    let before = services.snapshot(false).await.ok_or_else(stuck)?;
    match before.view {
        None if before.routing.is_some() => {
            return Err("there is nothing to rebalance\n  Every eligible node announces each routed Service.".into());
        }
        Some(View { leader: Some(_), no_udp: false, .. }) => services.rebalance(),
        _ => return Err(no_leader()),
    }
    let members = settle(services, |_| true).await?.members;
    let shares = || members.iter().map(|member| member.held);
    let (least, most) = (shares().min().unwrap_or(0), shares().max().unwrap_or(0));
    let each = if least == most { most.to_string() } else { format!("{least} to {most}") };
    Ok(format!("rebalanced {}: each node has {each}", addresses(shares().sum())))
}

/// Moves the addresses in turn, and stops at the first that does not move.
pub async fn move_addresses(services: &Handle, addresses: &[IpAddr], to: Option<&str>) -> Result<String, String> {
    let mut lines = Vec::new();
    for &address in addresses {
        match move_address(services, address, to).await {
            Ok(line) => lines.push(line),
            Err(why) => return Err(lines.into_iter().fold(why, |why, line| format!("{why}\n  Before that: {line}."))),
        }
    }
    Ok(lines.join("\n"))
}

async fn move_address(services: &Handle, address: IpAddr, to: Option<&str>) -> Result<String, String> {
    let (began, before) = (Instant::now(), holder(services, address).await?);
    match services.move_address(address, to.map(str::to_owned)).await.ok_or_else(stuck)? {
        Ok(()) => {}
        Err(MoveRefusal::AlreadyThere(node)) => return Ok(format!("{address} is already on {node}")),
        Err(why) => return Err(format!("cannot move {address}: {why}\n  See where it is with: vipd status")),
    }
    while began.elapsed() < ONE_MOVES_WITHIN {
        sleep(LOOK_EVERY).await;
        let Some(node) = holder(services, address).await?.filter(|node| Some(node) != before.as_ref()) else {
            continue;
        };
        return match to.filter(|to| **to != *node && to.parse::<IpAddr>().is_err()) {
            None => Ok(format!("moved {address} to {node}")),
            Some(to) => Err(format!(
                "{to} could not take {address}, so it went to {node}\n  See why on {to}, with: vipd status"
            )),
        };
    }
    Err(format!(
        "{address} did not move\n  It goes only to a node that runs, can hold it, and is neither drained nor excluded. \
         The leader for Services must run a release that has this command."
    ))
}

async fn holder(services: &Handle, address: IpAddr) -> Result<Option<NodeName>, String> {
    match services.snapshot(true).await.ok_or_else(stuck)?.places.remove(&address) {
        Some((Location::On(node), _)) => Ok(Some(node)),
        _ => Ok(None),
    }
}

/// Waits until nothing is on its way, and either that is as `expected` or it has been so for a while.
async fn settle(services: &Handle, expected: impl Fn(&View) -> bool) -> Result<View, String> {
    const AT_REST_FOR: Duration = Duration::from_secs(2);
    let (began, mut changed, mut held) = (Instant::now(), Instant::now(), None);
    while began.elapsed() < MOVES_WITHIN {
        let view = services.snapshot(false).await.ok_or_else(stuck)?.view.ok_or_else(no_leader)?;
        // A node without peer UDP knows only its own addresses.
        let is_settled = view.settled || view.no_udp;
        if held.replace(view.held) != Some(view.held) || !is_settled {
            changed = Instant::now();
        }
        if is_settled && (expected(&view) || changed.elapsed() > AT_REST_FOR) {
            return Ok(view);
        }
        sleep(LOOK_EVERY).await;
    }
    Err("the Services' addresses are still moving\n  Follow them with: vipd status --watch".into())
}

fn stuck() -> String {
    "the Services' thread is stuck\n  Restart the daemon.".into()
}

fn no_leader() -> String {
    "this node is not in touch with the leader for Services\n  See why with: vipd status".into()
}
