//! How a running group takes a new list of VIPs, so that those in both lists stay where they are.
//!
//! A restart in place is enough, unless the lowest VIP changes. Nodes know their group by that one, so a node that
//! changed it alone would leave the election. It therefore runs on as it was, and tells its peers of the new list. Once
//! all have the same one, the holder restarts in place with it, and the standbys follow.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::config::Group;
use crate::config::vips::is_link_local;
use crate::daemon::registry::Running;
use crate::driver::group::Snapshot;
use crate::election::Role;

/// Standbys report to each other once a second, so after this long they all know that the nodes agree.
const HOLDER_WAITS: Duration = Duration::from_millis(1200);
/// A standby stops waiting for the holder to go first.
const STANDBY_WAITS: Duration = Duration::from_secs(3);

/// What becomes of a running group that has a successor in the new settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    InPlace,
    /// The same, after [`until_all_nodes_agree`].
    WithPeers,
    /// It hands its VIPs over and stops, and its successor starts afresh.
    Restart,
}

/// The new group that continues `old`.
///
/// A group that gains another running group's VIP continues none, as a peer may hold that VIP for the other group.
pub fn successor<'a>(old: &Group, running: &[Arc<Group>], new_groups: &'a [Group]) -> Option<&'a Group> {
    let continues = |new: &&Group| {
        let is_merged = running.iter().any(|other| other.lead() != old.lead() && share_a_vip(other, new));
        let is_split = new_groups.iter().any(|other| other.lead() != new.lead() && share_a_vip(other, old));
        let is_related = new.lead() == old.lead() || (share_a_vip(old, new) && !is_split);
        new.election.vips == old.election.vips
            || (is_related && !is_merged && new.routed.is_some() == old.routed.is_some())
    };
    new_groups.iter().find(continues)
}

/// Two groups may have one link-local address, each on its own link.
fn share_a_vip(one: &Group, other: &Group) -> bool {
    one.election.vips.iter().any(|vip| !is_link_local(*vip) && other.has_vip(*vip))
}

pub async fn plan(group: &Running, new: &Group) -> Change {
    let old_lead = group.settings.lead();
    if new.lead() == old_lead || new.routed.is_some() {
        return Change::InPlace;
    }
    let peers = group.handle.snapshot().await.view.peers;
    match peers.iter().any(|peer| peer.live && !peer.udp) {
        false => Change::WithPeers,
        // That peer cannot say when it has been reloaded. It waits for as long as its own lowest VIP is answered for.
        true if new.has_vip(old_lead) => Change::InPlace,
        true => Change::Restart,
    }
}

/// Returns when this node must switch to the list that it has told its peers of.
pub async fn until_all_nodes_agree(group: Running) {
    let heartbeat = group.settings.election.heartbeat;
    let mut agreed_since = None;
    loop {
        let snapshot = group.handle.snapshot().await;
        agreed_since = snapshot.not_reloaded.is_empty().then(|| agreed_since.unwrap_or_else(Instant::now));
        let wait = match holder_silent_for(&snapshot) {
            None => HOLDER_WAITS,
            Some(silence) if silence > heartbeat * 3 / 2 => Duration::ZERO,
            Some(_) => STANDBY_WAITS,
        };
        if agreed_since.is_some_and(|since| since.elapsed() >= wait) {
            return;
        }
        sleep(Duration::from_millis(if agreed_since.is_some() { 10 } else { 100 })).await;
    }
}

/// `None` unless another node is the holder.
fn holder_silent_for(snapshot: &Snapshot) -> Option<Duration> {
    let holders = snapshot.view.peers.iter().filter(|peer| peer.live && peer.report.role == Role::Holder);
    holders.map(|peer| snapshot.now - peer.last_seen).min().filter(|_| snapshot.view.role != Role::Holder)
}

/// The VIPs of `one` that `other` lacks.
pub fn only_in(one: &Group, other: &Group) -> Vec<IpAddr> {
    one.election.vips.iter().copied().filter(|vip| !other.has_vip(*vip)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::load_with;

    fn groups(lists: &[&[u8]]) -> Vec<Group> {
        let group = |hosts: &&[u8]| {
            let flags: String = hosts.iter().map(|host| format!(" 192.0.2.{host}")).collect();
            load_with(&format!("--vip{flags}"), &[]).unwrap().settings.groups.remove(0)
        };
        lists.iter().map(group).collect()
    }

    /// For each old group, the position of its successor.
    fn successors(old: &[&[u8]], new: &[&[u8]]) -> Vec<Option<usize>> {
        let (old, new) = (Vec::from_iter(groups(old).into_iter().map(Arc::new)), groups(new));
        let position = |group: &Group| new.iter().position(|it| it == group);
        old.iter().map(|group| successor(group, &old, &new).and_then(position)).collect()
    }

    #[test]
    fn a_group_continues_while_it_keeps_a_vip_and_takes_none_from_another_group() {
        assert_eq!(successors(&[&[5], &[7, 8]], &[&[8, 9], &[4, 5]]), [Some(1), Some(0)]);
        assert_eq!(successors(&[&[5]], &[&[6]]), [None]);
        assert_eq!(successors(&[&[5, 6]], &[&[6], &[5]]), [Some(1)]);
        assert_eq!(successors(&[&[5, 6]], &[&[6], &[4, 5]]), [None]);
        assert_eq!(successors(&[&[5], &[6]], &[&[5, 6]]), [None, None]);
        assert_eq!(successors(&[&[5, 6], &[7]], &[&[5], &[6, 7]]), [Some(0), None]);
    }
}
