//! The daemon's end of the control sockets.

mod callers;
mod daemon;
mod drain;
mod group;
mod moves;
mod process;
mod services;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::Either;
use tokio::net::UnixListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};
use tracing::warn;

use self::callers::Admission;
pub use self::daemon::{ReloadRequest, serve_daemon};
pub use self::group::GroupServer;
pub use self::process::serve_process;
use super::control::{Connection, ControlAddress, Peer, Reply, Request};
use super::drains::SavedDrains;
use crate::status::Instance;

/// For each socket. Other users are [limited apart](callers), so that they cannot lock root or a spare out.
const MAX_PRIVILEGED_CALLERS: usize = 32;
const REQUEST_DEADLINE: Duration = Duration::from_secs(2);
const CALL_DEADLINE: Duration = Duration::from_secs(15);

/// What the control sockets need to know of the daemon's settings.
pub struct InEffect {
    /// The settings, for `vipd doctor`.
    pub description: String,
    /// Why the last reload failed.
    pub reload_error: Option<String>,
    pub drains: SavedDrains,
}

impl InEffect {
    /// The error may quote the settings, which not every user may read.
    fn reload_error_for(&self, peer: Peer) -> Option<String> {
        let error = self.reload_error.as_ref()?;
        Some(if peer.is_root_or_this_user() { error } else { "only root may see why. Try sudo" }.into())
    }
}

/// Several processes may share a network namespace, so each takes the first number that is free.
async fn bind_first_free(name: fn(u8) -> ControlAddress, consequence: &str) -> UnixListener {
    loop {
        if let Some(listener) = (0..=u8::MAX).find_map(|number| UnixListener::bind(name(number).path()).ok()) {
            return listener;
        }
        warn!("cannot open a control socket, so {consequence}");
        sleep(Duration::from_secs(60)).await;
    }
}

/// Answers each caller in a task of its own, for at most `deadline`.
async fn accept<Call>(listener: UnixListener, deadline: Duration, answer: impl Fn(Connection, Peer) -> Call)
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
            let _ = timeout(deadline, call).await;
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
fn settings(peer: Peer, in_effect: &watch::Receiver<InEffect>) -> Result<Reply, String> {
    match peer.is_root_or_this_user() {
        true => Ok(Reply::Done(in_effect.borrow().description.clone())),
        false => Err("only root and the daemon's own user may read its settings\n  Try sudo.".into()),
    }
}
