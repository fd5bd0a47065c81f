//! Refuses a reload that would add another host's address to a running group.
//!
//! A group's VIPs are held all together or not at all, so such a reload would take the group's good VIPs down.

use std::net::IpAddr;

use super::in_use::find_user;
use super::registry::Running;
use crate::config::{ConfigError, Group};
use crate::driver::agreement;
use crate::election::{PeerView, Role};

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
