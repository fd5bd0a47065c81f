//! Refuses a reload that would add another host's address to a running group.
//!
//! A group's VIPs are held all together or not at all, so such a reload would take the group's good VIPs down.

use std::io;
use std::net::IpAddr;

use super::registry::Running;
use crate::base::Mac;
use crate::config::{ConfigError, Group};
use crate::driver::agreement;
use crate::driver::group::link_settings;
use crate::election::{Node, PeerView, Role};
use crate::net::{Inspection, Prober};

/// A flood of forged answers must not hold the reload up.
const MAX_ANSWERERS: usize = 4;

/// Probes for each VIP of `new` that no running group has, if `new` replaces a running group.
pub async fn refuse_if_in_use(new: &Group, running: &[Running]) -> Result<(), ConfigError> {
    let has = |group: &Running, vip: &IpAddr| group.settings.election.vips.contains(vip);
    let vips = &new.election.vips;
    let replaced = running.iter().find(|group| vips.iter().any(|vip| has(group, vip)));
    let Some(replaced) = replaced.filter(|_| new.routed.is_none()) else { return Ok(()) };
    let added: Vec<_> = vips.iter().filter(|vip| !running.iter().any(|group| has(group, vip))).collect();
    if added.is_empty() {
        return Ok(());
    }
    let snapshot = replaced.handle.snapshot().await;
    let peers = &snapshot.view.peers;
    let holder = peers.iter().find(|peer| peer.live && peer.report.role == Role::Holder).map(|peer| peer.node);
    let holder_has_them = snapshot.peer_digests.iter().any(|(peer, digests)| {
        holder.is_some_and(|holder| holder.address == *peer) && digests.vips() == agreement::digests(new).vips()
    });
    if holder_has_them {
        return Ok(());
    }
    for &vip in added {
        // The holder may have been reloaded already. Its own address is no VIP, though.
        let is_peers_own = peers.iter().any(|PeerView { node, .. }| node.address == vip);
        let expected = holder.map(|holder| holder.mac).filter(|_| !is_peers_own);
        let user = find_user(new, vip, expected).await;
        if let Some(mac) = user.map_err(|error| ConfigError::new(format!("cannot probe for {vip}: {error}")))? {
            return Err(ConfigError::new(format!("{vip} is in use by another host, {mac}"))
                .note("Check the address for a typo, or free it and reload again.")
                .note(format!("To learn what that host is, run: sudo vipd doctor --vip {vip}")));
        }
    }
    Ok(())
}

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
