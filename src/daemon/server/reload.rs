//! The socket by which `vipd reload` reaches a daemon. Every daemon has one, even if it only waits as a spare.

use tokio::sync::{mpsc, oneshot};

use super::{accept, bind_first_free, not_understood, read_request};
use crate::daemon::control::{Connection, ControlAddress, Peer, RELOAD_DEADLINE, Reply, Request};

/// Asks for a reload, and receives its outcome.
pub type ReloadRequest = oneshot::Sender<Reply>;

pub async fn serve_reloads(requests: mpsc::Sender<ReloadRequest>) {
    let listener = bind_first_free(ControlAddress::Daemon, "only SIGHUP can reload the settings").await;
    accept(listener, RELOAD_DEADLINE, |connection, peer| answer(requests.clone(), connection, peer)).await;
}

async fn answer(requests: mpsc::Sender<ReloadRequest>, mut connection: Connection, peer: Peer) {
    let reply = match read_request(&mut connection).await {
        None => return,
        Some(Request::Reload) if peer.is_root_or_this_user() => {
            let (request, outcome) = oneshot::channel();
            let _ = requests.send(request).await;
            outcome.await.unwrap_or_else(|_| Reply::Failed("the daemon is stopping\n  See its log.".into()))
        }
        Some(Request::Reload) => Reply::Failed(format!(
            "user {} may not reload the settings\n  Only root and the daemon's own user may. Try sudo.",
            peer.user
        )),
        Some(_) => Reply::Failed(not_understood()),
    };
    let _ = connection.send(&reply).await;
}
