//! The daemon's end of the control sockets.

mod callers;
mod group;
mod process;
mod services;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::Either;
use tokio::net::UnixListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use self::callers::Admission;
pub use self::group::GroupServer;
pub use self::process::serve_process;
use super::control::{Connection, Peer, Reply, Request};
use crate::status::Instance;

/// For each socket. Other users are [limited apart](callers), so that they cannot lock root or a spare out.
const MAX_PRIVILEGED_CALLERS: usize = 32;
const REQUEST_DEADLINE: Duration = Duration::from_secs(2);
const CALL_DEADLINE: Duration = Duration::from_secs(15);

/// Answers each caller in a task of its own.
async fn accept<Call>(listener: UnixListener, answer: impl Fn(Connection, Peer) -> Call)
where
    Call: Future<Output = ()> + Send + 'static,
{
    let privileged = Arc::new(Semaphore::new(MAX_PRIVILEGED_CALLERS));
    loop {
        // A flood of calls must not hold up the checks and the store, which share this thread.
        yield_now().await;
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(peer) = Peer::of(&stream) else { continue };
        let place = match peer.may_be_a_daemon() {
            true => privileged.clone().try_acquire_owned().ok().map(Either::Left),
            false => Admission::of(peer.user).map(Either::Right),
        };
        let Some(place) = place else { continue };
        let call = answer(Connection::new(stream), peer);
        tokio::spawn(async move {
            let _ = timeout(CALL_DEADLINE, call).await;
            drop(place);
        });
    }
}

/// `None` if the caller says nothing.
async fn read_request(connection: &mut Connection) -> Option<Request> {
    timeout(REQUEST_DEADLINE, connection.receive_request()).await.ok()
}

fn not_understood() -> String {
    let version = Instance::this().version;
    format!("the daemon does not understand the request\n  It is vipd {version}. Use the same version to talk to it.")
}

fn may_not_move(peer: Peer) -> String {
    format!("user {} may not move the VIP\n  Only root and the daemon's own user may. Try sudo.", peer.user)
}

/// A check's URL or a hook's arguments may be secret.
fn settings(peer: Peer, description: &watch::Receiver<String>) -> Result<Reply, String> {
    match peer.is_root_or_this_user() {
        true => Ok(Reply::Done(description.borrow().clone())),
        false => Err("only root and the daemon's own user may read its settings\n  Try sudo.".into()),
    }
}
