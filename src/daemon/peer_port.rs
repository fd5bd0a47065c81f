//! Moves the Services off the peer port when another process on the node needs it for a group.
//!
//! The Services' nodes tell each other their ports, so any will do. A group's nodes all use the same.

use std::time::Duration;

use tokio::time::sleep;
use tracing::info;

use super::control::{self, Reply, Request, SocketName};
use crate::driver::services::Mail;
use crate::driver::{Mailbox, Shared};

const ASK_EVERY: Duration = Duration::from_secs(2);
/// A process's groups share one port, so a few stand for all.
const GROUPS_ASKED: usize = 8;

/// Returns once the Services have been told to move.
pub async fn make_way(shared: Shared, services: Mailbox<Mail>) {
    let port = &shared.port;
    while !(port.is_open() && !shared.has_had_groups() && is_awaited(port.number).await) {
        sleep(ASK_EVERY).await;
    }
    info!("another vipd needs UDP port {} for a group, so the Services leave it", port.number);
    port.leave_to_others();
    services.post(Mail::RestartElections);
}

async fn is_awaited(port: u16) -> bool {
    let leads = control::socket_names().unwrap_or_default().into_iter().filter(|name| name.lead == name.vip);
    for SocketName { lead, .. } in leads.take(GROUPS_ASKED) {
        if let Ok(Reply::Status(group)) = control::ask(lead, &Request::Status).await
            && group.awaited_port == Some(port)
        {
            return true;
        }
    }
    false
}
