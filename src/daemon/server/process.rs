//! The control socket of the process itself, which answers for its [`components`](crate::daemon::components).

use tokio::sync::watch;

use super::{
    CALL_DEADLINE, InEffect, accept, bind_first_free, callers, drain, may_not_move, not_understood, read_request,
    services, settings,
};
use crate::daemon::components::Handles;
use crate::daemon::control::{Connection, ControlAddress, Peer, Reply, Request};
use crate::daemon::drains::{Drained, SavedDrains};
use crate::daemon::leases;
use crate::daemon::registry::Registry;
use crate::status::ProcessStatus;

/// Keeps the socket open for as long as the process has a component.
pub async fn serve_process(mut registry: watch::Receiver<Registry>, in_effect: watch::Receiver<InEffect>) {
    while registry.wait_for(|registry| !registry.components.is_empty()).await.is_ok() {
        let (current, in_effect) = (registry.clone(), in_effect.clone());
        let answer =
            move |connection, peer| answer(current.borrow().components.clone(), in_effect.clone(), connection, peer);
        let listener = bind_first_free(ControlAddress::Process, "`vipd status` shows only this process's groups");
        tokio::select! {
            () = async { accept(listener.await, CALL_DEADLINE, answer).await } => {}
            _ = registry.wait_for(|registry| registry.components.is_empty()) => {}
        }
    }
}

async fn answer(components: Handles, in_effect: watch::Receiver<InEffect>, mut connection: Connection, peer: Peer) {
    let Some(request) = read_request(&mut connection).await else { return };
    let saved = in_effect.borrow().drains.clone();
    let reply = match request {
        Request::Status => {
            callers::PROCESS_STATUS.wait(peer).await;
            match components.status(true).await {
                Ok(status) => {
                    let reload_error = in_effect.borrow().reload_error_for(peer);
                    Ok(Reply::Process(ProcessStatus { reload_error, ..status }.into()))
                }
                Err(part) => Err(format!("{part} is stuck\n  Restart the daemon.")),
            }
        }
        Request::Settings => settings(peer, &in_effect),
        Request::Unknown
        | Request::Reload
        | Request::Ready
        | Request::Objections
        | Request::Move { .. }
        | Request::WaitAsSpare { .. } => Err(not_understood()),
        _ if !peer.is_root_or_this_user() => Err(may_not_move(peer)),
        Request::MoveService { addresses, to } => match components.active_services().await {
            Some(handle) => services::move_addresses(handle, &addresses, to.as_deref()).await.map(Reply::Done),
            None => Ok(Reply::Idle),
        },
        Request::Drain { whole_node: true } | Request::Undrain { whole_node: true }
            if components.services().is_none() && components.leases.iter().any(leases::Handle::has_no_address) =>
        {
            drain_before_a_lease(&saved, matches!(request, Request::Drain { .. })).await
        }
        Request::Drain { whole_node } => drain_services(&components, &saved, true, whole_node).await,
        Request::Undrain { whole_node } => drain_services(&components, &saved, false, whole_node).await,
        Request::Rebalance => match components.active_services().await {
            None => Ok(Reply::Idle),
            Some(handle) => services::rebalance(handle).await.map(Reply::Done),
        },
    };
    let _ = connection.send(&reply.unwrap_or_else(Reply::Failed)).await;
}

/// A group that has no lease does not run, and finds the drain when it starts.
async fn drain_before_a_lease(saved: &SavedDrains, drained: bool) -> Result<Reply, String> {
    let (changed, state) = match drained {
        true => (saved.add(Drained::Node).await, "drained"),
        false => (saved.remove(Drained::Node).await, "no longer drained"),
    };
    changed.map_err(|why| why.to_string())?;
    Ok(Reply::Done(format!("this node is {state} for the VIPs that have no DHCP lease yet")))
}

async fn drain_services(
    components: &Handles,
    saved: &SavedDrains,
    drained: bool,
    whole_node: bool,
) -> Result<Reply, String> {
    let Some(handle) = components.services() else { return Ok(Reply::Idle) };
    let note = match drained {
        true => drain::save(saved, Drained::Services, whole_node).await,
        false => drain::forget(saved, Drained::Services, whole_node).await.map(|()| String::new())?,
    };
    if components.active_services().await.is_none() {
        // A spare gets no handover if the acting instance is killed.
        handle.drain(drained);
        return Ok(Reply::Idle);
    }
    services::drain(handle, drained).await.map(|done| Reply::Done(done + &note)).map_err(|why| why + &note)
}
