//! Lets one instance of an installation serve Services in a network namespace, as two would clear each other's addresses.
//!
//! The acting instance has the socket `vipd/services`, with the number of its [`Installation`] if it has one. A spare
//! connects to it and waits for it to close.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::base::{Task, lock};
use crate::config::Installation;
use crate::daemon::control::{Connection, PREFIX, Peer};

const MAX_SPARES: usize = 16;
const RETRY_AFTER: Duration = Duration::from_millis(50);
/// A name that refuses this many connections in a row is not a vipd's.
const MAX_REFUSALS: usize = 40;

/// This instance's right to serve Services.
#[derive(Default)]
pub struct ServicesLock {
    spares: Arc<Mutex<Vec<Connection>>>,
    acceptor: Option<Task>,
}

impl ServicesLock {
    /// Waits until no other instance acts. Also returns that one's handover, if it had any.
    pub async fn wait<T: DeserializeOwned>(installation: Installation) -> (Self, Option<T>) {
        let name = installation.name(&format!("{PREFIX}services"));
        let (path, mut handover, mut refusals) = (format!("\0{name}"), None, 0);
        while refusals < MAX_REFUSALS {
            if let Ok(listener) = UnixListener::bind(&path) {
                let spares = Arc::default();
                return (
                    Self { acceptor: Some(Task::spawn(accept_spares(listener, Arc::clone(&spares)))), spares },
                    handover,
                );
            }
            match UnixStream::connect(&path).await {
                Ok(stream) if is_a_daemon(&stream) => {
                    info!(
                        "another vipd on this node serves the Services, so this one waits as a spare. \
                         To run beside it, give this one its own --services-class and --services-lease"
                    );
                    (handover, refusals) = (Connection::new(stream).receive().await.ok(), 0);
                }
                Ok(_) => break,
                Err(_) => refusals += 1,
            }
            if handover.is_none() {
                sleep(RETRY_AFTER).await;
            }
        }
        warn!("something that is not a vipd has the socket @{name}, so a second vipd would not wait for this one");
        (Self::default(), None)
    }

    pub fn has_spare(&self) -> bool {
        lock(&self.spares).iter().any(Connection::is_open)
    }

    /// Makes way for a spare.
    pub async fn release(self, handover: &impl Serialize) {
        if let Some(acceptor) = self.acceptor {
            acceptor.end().await;
        }
        let spares = std::mem::take(&mut *lock(&self.spares));
        for mut spare in spares.into_iter().rev() {
            let _ = timeout(RETRY_AFTER, spare.send(handover)).await;
        }
    }
}

fn is_a_daemon(stream: &UnixStream) -> bool {
    Peer::of(stream).is_ok_and(Peer::may_be_a_daemon)
}

async fn accept_spares(listener: UnixListener, spares: Arc<Mutex<Vec<Connection>>>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY_AFTER).await;
            continue;
        };
        let mut spares = lock(&spares);
        spares.retain(Connection::is_open);
        if spares.len() < MAX_SPARES && is_a_daemon(&stream) {
            spares.push(Connection::new(stream));
        }
    }
}
