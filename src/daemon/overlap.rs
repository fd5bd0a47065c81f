//! Keeps two processes on a node from acting for one VIP in groups that differ.
//!
//! Groups with the same lead VIP meet at its control socket, where one becomes a spare. For each further VIP, the
//! acting instance has a socket of which only the name and the owner matter. An instance takes its own names before it
//! looks for others', so two that start together may both be refused, and never both act.
//! A group with more VIPs than it may spend descriptors on is asked for the rest.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::UnixListener;
use tokio::time::sleep;

use super::control::{self, Reply, Request, SocketName};
use crate::base::Task;
use crate::config::vips::is_link_local;
use crate::config::{ConfigError, Group};

const MAX_MARKS: usize = 32;

/// Shows other processes a group's VIPs besides its lead.
#[derive(Default)]
pub struct Marks(Vec<Task>);

impl Marks {
    pub fn set(group: &Group) -> Self {
        let vips = &group.election.vips;
        let names = vips[1..].iter().take(MAX_MARKS).map(|&vip| SocketName { lead: vips[0], vip });
        Self(names.map(|name| Task::spawn(keep(name, control::bind(name).ok()))).collect())
    }

    pub async fn remove(&mut self) {
        join_all(self.0.drain(..).map(Task::end)).await;
    }
}

/// The name may still be that of an instance that is dying.
async fn keep(name: SocketName, mut listener: Option<UnixListener>) {
    loop {
        match &listener {
            Some(listener) if listener.accept().await.is_ok() => continue,
            Some(_) => {}
            None => listener = control::bind(name).ok(),
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// Fails if another vipd acts for one of the groups' VIPs under another lead. `own` are this process's leads.
pub async fn refuse(groups: &[&Group], own: &[IpAddr]) -> Result<(), ConfigError> {
    let mut marks = BTreeMap::<IpAddr, usize>::new();
    // The other may have a link-local address on another link.
    let overlaps = |lead, vip| {
        !is_link_local(vip) && groups.iter().any(|it| it.election.vips[0] != lead && it.election.vips.contains(&vip))
    };
    for name @ SocketName { lead, vip } in control::socket_names().unwrap_or_default() {
        // Any user can take such a name, and only one who could be a vipd is believed.
        if !own.contains(&lead) && overlaps(lead, vip) && control::connect(name).await.is_ok() {
            return Err(already_kept(name));
        }
        *marks.entry(lead).or_default() += 1;
    }
    let is_other = |lead: &IpAddr| !own.contains(lead) && groups.iter().any(|group| group.election.vips[0] != *lead);
    for (lead, _) in marks.into_iter().filter(|(lead, count)| *count > MAX_MARKS && is_other(lead)) {
        if let Ok(Reply::Status(status)) = control::ask(lead, &Request::Status).await
            && let Some(vip) = status.vips.into_iter().find(|vip| overlaps(lead, *vip))
        {
            return Err(already_kept(SocketName { lead, vip }));
        }
    }
    Ok(())
}

fn already_kept(SocketName { lead, vip }: SocketName) -> ConfigError {
    ConfigError::new(format!("another vipd on this node already keeps {vip}, in a different group"))
        .note(format!("See it with: vipd status --group {lead}"))
        .note("Stop that one first, or give both the same VIPs, and this one will wait as its spare.")
}
