//! Restart in place: a second instance waits for the first, and takes over with the address left on the link.
//!
//! ```text
//!  acting instance                       spare
//!                  ◀── wait_as_spare ──  finds the socket's name taken
//!  SIGTERM         ─── are_you_there ─▶
//!                  ◀────── here ───────
//!  stops in place,
//!  frees the name  ───── take_over ───▶  takes the name, starts the group
//!                  ◀───── acting ──────
//! ```
//!
//! Whoever has the name acts. If the spare fails on the way, the first takes the name back.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::base::BootTime;
use crate::base::logging::{about, one_line};
use crate::daemon::control::{self, Connection, Reply, Request};
use crate::driver::group::Handover;
use crate::election::HolderState;
use crate::net::sys::boot_time;
use crate::status::Instance;

const ANSWER_DEADLINE: Duration = Duration::from_millis(750);
/// After this long a spare must not use a handover, because the first instance may have taken it back.
const HANDOVER_VALID_FOR: Duration = Duration::from_millis(1500);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message {
    AreYouThere,
    Here,
    TakeOver(HandoverMessage),
    Acting,
}

/// A [`Handover`] on the wire. Times are nanoseconds of `CLOCK_BOOTTIME`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct HandoverMessage {
    valid_until: u64,
    drained: bool,
    held_since: Option<u64>,
    refreshed: Option<u64>,
    supported_until: Option<u64>,
}

impl HandoverMessage {
    fn new(Handover { holder_state, drained }: Handover, now: BootTime) -> Self {
        Self {
            valid_until: (now + HANDOVER_VALID_FOR).as_nanos(),
            drained,
            held_since: holder_state.map(|held| held.since.as_nanos()),
            refreshed: holder_state.map(|held| held.refreshed.as_nanos()),
            supported_until: holder_state.and_then(|held| held.supported_until).map(BootTime::as_nanos),
        }
    }

    fn open(self, now: BootTime) -> Handover {
        let held = self.held_since.zip(self.refreshed).filter(|_| now.as_nanos() < self.valid_until);
        let holder_state = held.map(|(since, refreshed)| HolderState {
            since: BootTime::from_nanos(since),
            refreshed: BootTime::from_nanos(refreshed),
            supported_until: self.supported_until.map(BootTime::from_nanos),
        });
        Handover { holder_state, drained: self.drained }
    }
}

/// A waiting instance, as the acting one knows it.
pub struct Spare {
    pub connection: Connection,
    pub instance: Instance,
    pub vips: Vec<IpAddr>,
}

impl Spare {
    pub async fn answers(&mut self) -> bool {
        self.exchange(Message::AreYouThere, ANSWER_DEADLINE).await == Some(Message::Here)
    }

    /// True once the spare acts. Otherwise it has died, or its time to use the handover has run out.
    pub async fn hand_over(&mut self, handover: Handover) -> bool {
        let message = Message::TakeOver(HandoverMessage::new(handover, boot_time()));
        self.exchange(message, HANDOVER_VALID_FOR).await == Some(Message::Acting)
    }

    async fn exchange(&mut self, message: Message, deadline: Duration) -> Option<Message> {
        self.connection.send(&message).await.ok()?;
        timeout(deadline, self.connection.receive()).await.ok()?.ok()
    }
}

/// The right to act for a group.
pub struct Takeover {
    /// `None` if something that is no vipd has the socket's name.
    pub listener: Option<UnixListener>,
    pub predecessor: Predecessor,
}

/// The instance that handed over, if one did.
#[derive(Default)]
pub struct Predecessor(Option<(Connection, HandoverMessage)>);

impl Predecessor {
    pub fn handover(&self) -> Handover {
        self.0.as_ref().map(|(_, message)| message.open(boot_time())).unwrap_or_default()
    }

    pub async fn confirm(self) {
        if let Some((mut connection, _)) = self.0 {
            let _ = connection.send(&Message::Acting).await;
        }
    }
}

pub enum Claim {
    Won(Option<UnixListener>),
    /// Another vipd acts.
    Taken(Connection),
}

/// Tries to take the socket's name.
pub async fn claim(name: &str, lead: IpAddr) -> Claim {
    let mut why = String::new();
    // A name that is taken but cannot be called is usually that of a vipd that is just starting or ending.
    for _ in 0..25 {
        if let Ok(listener) = control::bind(lead) {
            return Claim::Won(Some(listener));
        }
        match control::connect(lead).await {
            Ok(connection) => return Claim::Taken(connection),
            Err(error) => why = one_line(error),
        }
        sleep(Duration::from_millis(20)).await;
    }
    warn!(parent: &about(name), "running without a control socket, so `vipd status` and spares cannot reach it: {why}");
    Claim::Won(None)
}

/// Waits until the acting instance hands over or is gone.
pub async fn wait(name: &str, vips: &[IpAddr], mut acting: Connection) -> Takeover {
    info!(parent: &about(name), "another vipd acts for this group on this node");
    let mut predecessor = Predecessor::default();
    let mut refusal = None;
    loop {
        let request = Request::WaitAsSpare { release: Instance::this().version, vips: vips.to_vec() };
        match acting.request(&request).await {
            Ok(Reply::Failed(why)) => {
                if refusal.replace(why.clone()).is_none() {
                    warn!(parent: &about(name), "the acting vipd will not hand over in place: {}", one_line(why));
                }
                sleep(Duration::from_millis(250)).await;
            }
            Ok(_) => {
                // Until now, the other instance would not have handed over to this one.
                info!(parent: &about(name), "this vipd waits as a spare, and takes over when the other one stops");
                predecessor = wait_for_handover(acting).await;
            }
            Err(_) => sleep(Duration::from_millis(20)).await,
        }
        match claim(name, vips[0]).await {
            Claim::Won(listener) => return Takeover { listener, predecessor },
            Claim::Taken(connection) => acting = connection,
        }
    }
}

async fn wait_for_handover(mut acting: Connection) -> Predecessor {
    loop {
        match acting.receive().await {
            Ok(Message::AreYouThere) => drop(acting.send(&Message::Here).await),
            Ok(Message::TakeOver(message)) => return Predecessor(Some((acting, message))),
            Ok(Message::Here | Message::Acting) | Err(_) => return Predecessor::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handover_that_was_read_too_late_keeps_only_the_drain() {
        let at = |seconds| BootTime::default() + Duration::from_secs(seconds);
        let holder_state = Some(HolderState { since: at(1), refreshed: at(9), supported_until: Some(at(15)) });
        let handover = Handover { holder_state, drained: true };
        let sent = serde_json::to_string(&HandoverMessage::new(handover, at(10))).unwrap();
        let message: HandoverMessage = serde_json::from_str(&sent).unwrap();

        assert_eq!(message.open(at(11)), handover);
        assert_eq!(message.open(at(10) + HANDOVER_VALID_FOR), Handover { holder_state: None, drained: true });
    }
}
