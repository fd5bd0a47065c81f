//! The checks of `vipd openstack check`, for a node that has credentials.

use std::time::Duration;

use tokio::time::timeout;

use super::{Case, Finding, Report};
use crate::base::logging::one_line;
use crate::config::Group;
use crate::driver::group::link_settings;
use crate::openstack::{self, Entry, Error, Members, Mode, Pass, Piece, State, Wanted};

const CHECK: &str = "OpenStack";
const DEADLINE: Duration = Duration::from_secs(60);

pub async fn examine(case: &Case<'_>, report: &mut Report) {
    for group in case.groups().iter().filter(|group| group.routed.is_none()) {
        let is_kept = group.openstack.is_some();
        let is_installed = case.status(group).is_some();
        let late = |_| Err(Error::Unavailable(format!("the cloud took more than {}s", DEADLINE.as_secs())));
        match timeout(DEADLINE, look(group, case.loaded.settings.peer_port)).await.unwrap_or_else(late) {
            Ok(Some(entries)) => {
                report.checked(CHECK);
                let will_be_made = |entry: &Entry| entry.state == State::Missing && is_kept && !is_installed;
                let wrong = entries.iter().filter(|entry| entry.state != State::Fine && !will_be_made(entry));
                wrong.for_each(|entry| report.found(finding(entry)));
            }
            Ok(None) if is_kept => report.skipped(CHECK, "this command found no credentials"),
            Ok(None) => {}
            Err(error) if is_kept && !is_installed => report.found(
                Finding::new("openstack_api", "the cloud cannot be asked")
                    .seen(one_line(error))
                    .fix("Correct the credentials, or let this node reach Keystone and Neutron."),
            ),
            // Credentials that were merely lying about may be for another cloud. A daemon reports on its own.
            Err(error) => report.skipped(CHECK, one_line(error)),
        }
    }
}

/// `None` without credentials.
async fn look(group: &Group, peer_port: u16) -> Result<Option<Vec<Entry>>, Error> {
    let access = group.openstack.as_ref().map(|settings| settings.access.clone()).unwrap_or_default();
    let Some(mut cloud) = openstack::connect(&access).await? else { return Ok(None) };
    let wanted = Wanted::new(group, Members::ThisNode(link_settings(group)), peer_port);
    let mut found = openstack::Report::default();
    Pass::new(&mut cloud, Mode::Check, &mut found).ensure(&wanted).await?;
    Ok(Some(found.entries))
}

fn finding(Entry { piece, vip, text, advice, .. }: &Entry) -> Finding {
    let (kind, summary) = match piece {
        Piece::Pair => ("openstack_pair", format!("this node's port lacks a plain pair for {vip}")),
        Piece::Reservation => ("openstack_port", format!("{vip} has no proper port of its own in Neutron")),
        Piece::FloatingIp => ("openstack_floating_ip", format!("the floating IP does not lead to {vip}")),
        Piece::PeerRule => ("openstack_security_group", "the security groups do not admit peer UDP".into()),
    };
    let ensure = "Run `vipd openstack ensure` with the same settings. If Neutron refuses, it says what to ask for.";
    Finding::new(kind, summary).seen(text).fix(advice.as_deref().unwrap_or(ensure))
}
