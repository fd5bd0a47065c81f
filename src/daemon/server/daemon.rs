//! The socket by which `vipd reload` and `vipd ready` reach a daemon. Every daemon has one, even if it only waits as a spare.

use tokio::sync::{mpsc, oneshot};

use super::{accept, bind_first_free, callers, not_understood, read_request};
use crate::daemon::control::{Connection, ControlAddress, Peer, RELOAD_DEADLINE, Reply, Request};
use crate::daemon::readiness::Readiness;

/// Asks for a reload, and receives its outcome.
pub type ReloadRequest = oneshot::Sender<Reply>;

pub async fn serve_daemon(requests: mpsc::Sender<ReloadRequest>, readiness: Readiness) {
    let listener =
        bind_first_free(ControlAddress::Daemon, "`vipd reload` and `vipd ready` cannot reach this process").await;
    accept(listener, RELOAD_DEADLINE, |connection, peer| answer(requests.clone(), readiness.clone(), connection, peer))
        .await;
}

async fn answer(requests: mpsc::Sender<ReloadRequest>, readiness: Readiness, mut connection: Connection, peer: Peer) {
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
        Some(Request::Ready) => {
            callers::PROCESS_STATUS.wait(peer).await;
            readiness.check().await.map_or_else(|why| Reply::Failed(why.join("; ")), |()| Reply::Done("ready".into()))
        }
        Some(Request::Objections) => Reply::Objections(readiness.objections()),
        Some(_) => Reply::Failed(not_understood()),
    };
    let _ = connection.send(&reply).await;
}
