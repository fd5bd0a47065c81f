//! Asks the link whether another host has an address that a group is about to get.

use std::io;
use std::net::IpAddr;

use crate::base::Mac;
use crate::config::Group;
use crate::driver::group::link_settings;
use crate::election::{Node, Role};
use crate::net::{Inspection, Prober};

/// A flood of forged answers must not hold the caller up.
const MAX_ANSWERERS: usize = 4;

/// A live host that answers for `vip`, by the election's rule 4.
pub async fn find_user(group: &Group, vip: IpAddr, expected: Option<Mac>) -> io::Result<Option<Mac>> {
    let links = Inspection::read(link_settings(group))?;
    // The election probes for it once the link is up.
    let Some((home, me)) = links.home(vip).and_then(|home| home.me.map(|me| (home, me))) else { return Ok(None) };
    let mut prober = Prober::open(home.index, me, group.election.vips[0])?;
    prober.ask(None, vip).await?;
    for mac in prober.answerers(vip).into_iter().take(MAX_ANSWERERS) {
        let is_known = Some(mac) == expected || links.owns(mac) || group.ignore_macs.contains(&mac);
        if is_known || !prober.has(Some(mac), vip, mac).await? {
            continue;
        }
        let is_proxy = match home.gateway {
            Some(gateway) => prober.has(None, gateway, mac).await?,
            None => false,
        };
        let holds_new_group =
            |(node, role): &(Node, Role)| node.mac == mac && node.address != vip && *role == Role::Holder;
        if !is_proxy && !prober.nodes.iter().any(holds_new_group) {
            return Ok(Some(mac));
        }
    }
    Ok(None)
}
