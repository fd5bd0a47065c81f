//! Finds the groups and processes that run on this node, for the commands that talk to them.

use std::collections::BTreeSet;
use std::io::{self, Write};

use anyhow::{anyhow, bail};
use futures_util::future::join_all;

use crate::config::ConfigError;
use crate::daemon::control::{self, ControlAddress, Reply, Request};
use crate::status::{DhcpStatus, GroupStatus, ProcessStatus};

#[derive(clap::Args, Default)]
pub struct Choice {
    /// Only this group, by its name or one of its VIPs
    #[arg(long, env = "VIPD_GROUP")]
    pub group: Option<String>,
}

/// The groups and processes that answered, and the errors of those that did not.
#[derive(Default)]
pub struct Found {
    pub groups: Vec<GroupStatus>,
    /// Those that run something besides groups. There are none if a group was named.
    pub processes: Vec<(ControlAddress, ProcessStatus)>,
    pub errors: Vec<anyhow::Error>,
}

/// Asks every group and process on this node, of which there may be none.
pub async fn all() -> anyhow::Result<Found> {
    let sockets = control::discover().map_err(|error| anyhow!("cannot list the sockets in /proc: {error}"))?;
    let Found { mut groups, mut processes, mut errors } = Found::default();
    let asked = sockets.into_iter().map(async |socket| (socket, control::ask(socket, &Request::Status).await));
    for (socket, reply) in join_all(asked).await {
        match reply {
            Ok(Reply::Status(status)) if !status.vips.is_empty() => groups.push(*status),
            Ok(Reply::Process(status)) => processes.push((socket, *status)),
            Ok(Reply::Failed(why)) => errors.push(anyhow!(why)),
            Ok(_) => errors.push(anyhow!("the daemon's answer is not a status")),
            // Any user can open such a socket, and must not be able to make commands fail by it.
            Err(error @ control::Error::Untrusted(..)) => super::warn(error),
            Err(error) => errors.push(error.into()),
        }
    }
    Ok(Found { groups, processes, errors })
}

impl Choice {
    pub fn named(&self) -> Option<&str> {
        self.group.as_deref().filter(|name| !name.is_empty())
    }

    /// Finds at least one group or process.
    pub async fn find(&self) -> anyhow::Result<Found> {
        let Found { mut groups, mut processes, mut errors } = all().await?;
        let all = names(&groups);
        if let Some(wanted) = self.named() {
            groups.retain(|group| group.name == wanted || wanted.parse().is_ok_and(|vip| group.vips.contains(&vip)));
            let lease = processes.iter().flat_map(|(_, process)| &process.dhcp).find(|lease| lease.group == wanted);
            if !groups.is_empty() {
                errors.clear();
            } else if let Some(lease) = lease {
                bail!("{}, so it does not run", lease.summary());
            } else if errors.is_empty() && !(all.is_empty() && processes.is_empty()) {
                let all = if all.is_empty() { "no group" } else { &all };
                bail!(ConfigError::new(format!("there is no group {wanted:?}")).note(format!("This node runs: {all}")));
            }
            processes.clear();
        }
        if groups.is_empty() && processes.is_empty() {
            return Err(errors.pop().unwrap_or_else(|| {
                anyhow!("no vipd is running here\n  Run this on a node, in the network namespace of its `vipd run`.")
            }));
        }
        Ok(Found { groups, processes, errors })
    }
}

pub fn names(groups: &[GroupStatus]) -> String {
    groups.iter().map(|group| group.name.as_str()).collect::<Vec<_>>().join(", ")
}

impl Found {
    pub fn leases(&self) -> impl Iterator<Item = &DhcpStatus> {
        self.processes.iter().flat_map(|(_, process)| &process.dhcp)
    }

    /// The groups that do not run, as they have no lease.
    pub fn unleased(&self) -> impl Iterator<Item = &DhcpStatus> {
        self.leases().filter(|lease| self.groups.iter().all(|group| group.name != lease.group))
    }

    /// For a question whose answer must not depend on which of several groups has answered.
    pub fn into_one_group(mut self) -> anyhow::Result<GroupStatus> {
        if self.groups.len() > 1 {
            let fix = format!("Say which with --group: {}", names(&self.groups));
            bail!(ConfigError::new("this node runs several groups").note(fix));
        }
        let group = self.groups.pop();
        self.outcome()?;
        group.ok_or_else(|| anyhow!("the vipd here keeps no VIP\n  Run this on a node whose vipd has --vip."))
    }

    /// Why each daemon's last reload failed, if it did.
    pub fn reload_errors(&self) -> Vec<&str> {
        let of_groups = self.groups.iter().map(|group| &group.reload_error);
        let errors = of_groups.chain(self.processes.iter().map(|(_, process)| &process.reload_error));
        Vec::from_iter(BTreeSet::from_iter(errors.filter_map(Option::as_deref)))
    }

    /// The control socket of each group and process.
    pub fn sockets(&self) -> impl Iterator<Item = ControlAddress> {
        let groups = self.groups.iter().map(|group| ControlAddress::Group(group.vips[0]));
        groups.chain(self.processes.iter().map(|(socket, _)| *socket))
    }

    /// Sends `request` to every group and process at once, and prints the answers. Fails if any did.
    pub async fn send(mut self, request: &Request) -> anyhow::Result<()> {
        let replies = join_all(self.sockets().map(|socket| control::ask(socket, request))).await;
        if replies.iter().all(|reply| matches!(reply, Ok(Reply::Idle))) {
            let _ = writeln!(io::stdout(), "the vipd here holds no such addresses, so there is nothing to do");
        }
        for reply in replies {
            match reply {
                Ok(Reply::Done(what)) => drop(writeln!(io::stdout(), "{what}")),
                Ok(Reply::Idle) => {}
                Ok(Reply::Failed(why)) => self.errors.push(anyhow!(why)),
                Ok(_) => self.errors.push(anyhow!("the daemon's answer does not fit the request")),
                Err(error) => self.errors.push(error.into()),
            }
        }
        self.outcome()
    }

    pub fn outcome(self) -> anyhow::Result<()> {
        let errors: Vec<String> = self.errors.iter().map(ToString::to_string).collect();
        if errors.is_empty() { Ok(()) } else { Err(anyhow!(errors.join("\nerror: "))) }
    }
}
