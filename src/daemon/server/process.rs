//! The control socket of the process itself, which answers for its [`components`](crate::daemon::components).

use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::{accept, callers, may_not_move, not_understood, read_request, services, settings};
use crate::daemon::components::Handles;
use crate::daemon::control::{Connection, ControlAddress, Peer, Reply, Request};
use crate::daemon::registry::Registry;

/// Keeps the socket open for as long as the process has a component.
pub async fn serve_process(mut registry: watch::Receiver<Registry>, description: watch::Receiver<String>) {
    while registry.wait_for(|registry| !registry.components.is_empty()).await.is_ok() {
        let (current, description) = (registry.clone(), description.clone());
        let answer =
            move |connection, peer| answer(current.borrow().components.clone(), description.clone(), connection, peer);
        tokio::select! {
            () = async { accept(bind().await, answer).await } => {}
            _ = registry.wait_for(|registry| registry.components.is_empty()) => {}
        }
    }
}

/// Several processes may share a network namespace, so each takes the first number that is free.
async fn bind() -> UnixListener {
    loop {
        if let Some(listener) =
            (0..=u8::MAX).find_map(|number| UnixListener::bind(ControlAddress::Process(number).path()).ok())
        {
            return listener;
        }
        warn!("cannot open the process's control socket, so `vipd status` shows only its groups");
        sleep(Duration::from_secs(60)).await;
    }
}

async fn answer(components: Handles, description: watch::Receiver<String>, mut connection: Connection, peer: Peer) {
    let Some(request) = read_request(&mut connection).await else { return };
    let reply = match request {
        Request::Status => {
            callers::PROCESS_STATUS.wait(peer).await;
            match components.status(true).await {
                Ok(status) => Ok(Reply::Process(status.into())),
                Err(part) => Err(format!("{part} is stuck\n  Restart the daemon.")),
            }
        }
        Request::Settings => settings(peer, &description),
        Request::Unknown | Request::Move { .. } | Request::WaitAsSpare { .. } => Err(not_understood()),
        _ if !peer.is_root_or_this_user() => Err(may_not_move(peer)),
        Request::MoveService { addresses, to } => match components.active_services().await {
            Some(handle) => services::move_addresses(handle, &addresses, to.as_deref()).await.map(Reply::Done),
            None => Ok(Reply::Idle),
        },
        Request::Drain | Request::Undrain | Request::Rebalance => match (components.active_services().await, request) {
            (None, _) => Ok(Reply::Idle),
            (Some(handle), Request::Rebalance) => services::rebalance(handle).await.map(Reply::Done),
            (Some(handle), request) => {
                services::drain(handle, matches!(request, Request::Drain)).await.map(Reply::Done)
            }
        },
    };
    let _ = connection.send(&reply.unwrap_or_else(Reply::Failed)).await;
}
