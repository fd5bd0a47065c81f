//! The control socket of the process itself, which answers for its [`parts`](crate::daemon::parts).

use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::{accept, callers, may_not_move, not_understood, read_request, services, settings};
use crate::daemon::control::{Connection, Door, Peer, Reply, Request};
use crate::daemon::parts::Handles;
use crate::daemon::running::Roster;

/// Keeps the socket open for as long as the process has a part.
pub async fn serve_process(mut roster: watch::Receiver<Roster>, description: watch::Receiver<String>) {
    while roster.wait_for(|roster| !roster.parts.is_empty()).await.is_ok() {
        let (current, description) = (roster.clone(), description.clone());
        let answer =
            move |connection, peer| answer(current.borrow().parts.clone(), description.clone(), connection, peer);
        tokio::select! {
            () = async { accept(bind().await, answer).await } => {}
            _ = roster.wait_for(|roster| roster.parts.is_empty()) => {}
        }
    }
}

/// Several processes may share a network namespace, so each takes the first number that is free.
async fn bind() -> UnixListener {
    loop {
        if let Some(listener) = (0..=u8::MAX).find_map(|number| UnixListener::bind(Door::Process(number).path()).ok()) {
            return listener;
        }
        warn!("cannot open the process's control socket, so `vipd status` shows only its groups");
        sleep(Duration::from_secs(60)).await;
    }
}

async fn answer(parts: Handles, description: watch::Receiver<String>, mut connection: Connection, peer: Peer) {
    let Some(request) = read_request(&mut connection).await else { return };
    let reply = match request {
        Request::Status => {
            callers::PROCESS_STATUS.wait(peer).await;
            match parts.status(true).await {
                Ok(status) => Ok(Reply::Process(status.into())),
                Err(part) => Err(format!("{part} is stuck\n  Restart the daemon.")),
            }
        }
        Request::Settings => settings(peer, &description),
        Request::Unknown | Request::Move { .. } | Request::WaitAsSpare { .. } => Err(not_understood()),
        _ if !peer.is_root_or_this_user() => Err(may_not_move(peer)),
        Request::Drain | Request::Undrain | Request::Rebalance => match (parts.active_services().await, request) {
            (None, _) => Ok(Reply::Idle),
            (Some(handle), Request::Rebalance) => services::rebalance(handle).await.map(Reply::Done),
            (Some(handle), request) => {
                services::drain(handle, matches!(request, Request::Drain)).await.map(Reply::Done)
            }
        },
    };
    let _ = connection.send(&reply.unwrap_or_else(Reply::Failed)).await;
}
