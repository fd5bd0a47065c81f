//! Finds the daemons on this node that this one is to replace. It asks them only what every release can answer.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::debug;

use crate::base::Family;
use crate::base::logging::one_line;
use crate::config::{Group, Services, Settings};
use crate::daemon::control::{self, ControlAddress, Reply, Request};
use crate::status::{GroupStatus, RoutingStatus, ServicesStatus};
use crate::wireguard::TunnelReport;

const ANSWER_DEADLINE: Duration = Duration::from_secs(5);

/// Another process, with the status of what it acts for.
pub struct Predecessor {
    /// Only those that [`Settings::of_another_daemon`] reads.
    pub settings: Settings,
    pub groups: Vec<GroupStatus>,
    pub services: Option<ServicesStatus>,
    pub tunnels: Vec<TunnelReport>,
}

impl Predecessor {
    pub fn groups(&self) -> impl Iterator<Item = (&Group, &GroupStatus)> {
        let settings_of = |status: &GroupStatus| {
            self.settings.groups.iter().find(|group| status.vips.iter().any(|vip| group.has_vip(*vip)))
        };
        self.groups.iter().filter_map(move |status| Some((settings_of(status)?, status)))
    }

    pub fn services(&self) -> Option<(&Services, &ServicesStatus)> {
        self.settings.services.as_ref().zip(self.services.as_ref())
    }

    /// The settings as they are with the addresses that this daemon has leased by DHCP.
    pub fn with_its_leases(&self, settings: &Settings) -> Settings {
        settings.with_leases(|dhcp, family| {
            let group = self.settings.dhcp_groups.iter().find(|group| host_name(group) == Some(&dhcp.host_name))?;
            let status = self.groups.iter().find(|status| status.name == group.name)?;
            status.vips.iter().copied().find(|vip| Family::of(*vip) == family)
        })
    }

    pub fn routing(&self) -> impl Iterator<Item = &RoutingStatus> {
        let of_groups = self.groups.iter().map(|group| &group.routing);
        of_groups.chain(self.services.iter().map(|services| &services.routing)).flatten()
    }
}

/// A daemon did not answer, or stopped while it was asked.
struct Silent;

/// Also returns whether a daemon that may be one has not answered.
pub async fn find(new: &Settings) -> (Vec<Predecessor>, bool) {
    let sockets = control::discover().unwrap_or_default();
    let answers = join_all(sockets.into_iter().map(async |socket| (socket, description_of_other(socket).await))).await;
    let mut one_is_silent = answers.iter().any(|(_, answer)| answer.is_err());
    // Containers do not see each other's process IDs, so the sockets of one process are known by their settings.
    let mut processes = BTreeMap::<String, Vec<ControlAddress>>::new();
    for (socket, answer) in answers {
        answer.into_iter().flatten().for_each(|description| processes.entry(description).or_default().push(socket));
    }
    let mut found = Vec::new();
    for (description, sockets) in processes {
        match spawn_blocking(move || Settings::of_another_daemon(&description)).await {
            Ok(Ok(old)) if is_replaced_by(&old, new) => match read_status(old, sockets).await {
                Ok(old) if old.groups.is_empty() && old.services.is_none() => {}
                Ok(old) => found.push(old),
                Err(Silent) => one_is_silent = true,
            },
            Ok(Err(why)) => debug!("not comparing with another vipd on this node: {}", one_line(why)),
            Ok(Ok(_)) | Err(_) => {}
        }
    }
    (found, one_is_silent)
}

/// The Lease tells a mistyped VIP from a second installation.
fn is_replaced_by(old: &Settings, new: &Settings) -> bool {
    let is_same_group = |old: &Group, new: &Group| {
        old.election.vips.iter().any(|vip| new.has_vip(*vip))
            || old.leases().iter().any(|lease| new.leases().contains(lease))
            || host_name(old).is_some_and(|name| host_name(new) == Some(name))
    };
    let installation = |settings: &Settings| Some(settings.services.as_ref()?.installation);
    let [old_groups, new_groups] = [old, new].map(|it| Vec::from_iter(it.groups.iter().chain(&it.dhcp_groups)));
    old_groups.iter().any(|old| new_groups.iter().any(|new| is_same_group(old, new)))
        || installation(old).is_some_and(|it| installation(new) == Some(it))
}

fn host_name(group: &Group) -> Option<&String> {
    Some(&group.dhcp.as_ref()?.host_name)
}

/// `None` for a socket of this process, or of something that is not a vipd or does not show this user its settings.
async fn description_of_other(socket: ControlAddress) -> Result<Option<String>, Silent> {
    match control::pid_of(socket).await {
        Ok(pid) if pid != Some(std::process::id()) => {}
        Ok(_) | Err(control::Error::Untrusted(..)) => return Ok(None),
        Err(_) => return Err(Silent),
    }
    Ok(if let Reply::Done(description) = ask(socket, &Request::Settings).await? { Some(description) } else { None })
}

async fn read_status(settings: Settings, sockets: Vec<ControlAddress>) -> Result<Predecessor, Silent> {
    let mut old = Predecessor { settings, groups: Vec::new(), services: None, tunnels: Vec::new() };
    for reply in join_all(sockets.into_iter().map(|socket| ask(socket, &Request::Status))).await {
        match reply? {
            Reply::Status(group) => old.groups.push(*group),
            Reply::Process(process) => {
                old.tunnels.extend(process.wireguard.iter().flat_map(|it| it.tunnels.clone()));
                old.services = process.services.filter(|it| !it.spare).or(old.services);
            }
            _ => return Err(Silent),
        }
    }
    old.settings = old.with_its_leases(&old.settings);
    Ok(old)
}

async fn ask(socket: ControlAddress, request: &Request) -> Result<Reply, Silent> {
    timeout(ANSWER_DEADLINE, control::ask(socket, request)).await.ok().and_then(Result::ok).ok_or(Silent)
}
