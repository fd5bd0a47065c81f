//! Finds out whether the nodes that the predecessor exchanges datagrams with would do so with this instance.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::predecessor::Predecessor;
use super::{Objection, Subject};
use crate::base::list_some;
use crate::config::Settings;
use crate::net::udp::{Port, Signature, overhear};
use crate::status::GroupStatus;

/// If none of those nodes is heard, that is an objection only if it `must_hear` one.
pub async fn compare(old: &Predecessor, new: &Settings, port: &Port, must_hear: bool) -> Vec<Objection> {
    let mut reasons = Vec::from_iter(old.groups.iter().filter_map(|group| left_out(group, new)));
    let mut peers = BTreeSet::from_iter(old.groups.iter().flat_map(peers_of));
    let (old_port, new_port) = (old.settings.peer_port, new.peer_port);
    if old_port != new_port && !peers.is_empty() {
        reasons.push(format!("the other nodes use the peer port {old_port}, and the settings say {new_port}"));
    }
    let services = old.services.iter().filter(|services| services.problems.iter().all(|it| it.kind != "no_udp"));
    peers.extend(services.flat_map(|it| &it.nodes).filter(|node| !node.this_node).filter_map(|node| node.address));
    let mut objections = Vec::from_iter(reasons.into_iter().map(|reason| Subject::Peers.objection(reason)));
    objections.extend(match overhear(port, &peers).await {
        Ok(heard) if heard.is_empty() && !peers.is_empty() && must_hear => {
            Some(Subject::Undecided.objection("it has yet to hear the other nodes"))
        }
        Ok(heard) => compare_keys(heard, old.settings.keys.len() > 1).map(|why| Subject::Peers.objection(why)),
        Err(error) => Some(Subject::Peers.objection(format!("cannot listen to the other nodes: {error}"))),
    });
    objections
}

fn peers_of(group: &GroupStatus) -> impl Iterator<Item = IpAddr> {
    group.nodes.iter().filter(|node| node.udp == Some(true)).filter_map(|node| node.address)
}

fn left_out(old: &GroupStatus, new: &Settings) -> Option<String> {
    let listed = &new.groups.iter().find(|group| old.vips.iter().any(|vip| group.has_vip(*vip)))?.election.peers;
    let peer = peers_of(old).find(|peer| !listed.is_empty() && !listed.contains(peer))?;
    Some(format!("{peer} takes part in the election for {}, and is not among these --peers", old.name))
}

/// A peer accepts the key that it signs with. It accepts another only during a rotation, when the predecessor has two.
fn compare_keys(heard: BTreeMap<IpAddr, Signature>, is_rotating: bool) -> Option<String> {
    let fault = |signature: Signature| match signature {
        Signature::Same => None,
        Signature::OtherKey if is_rotating => None,
        Signature::OtherKey => Some("it does not sign with the first key yet, and may not accept it".to_owned()),
        Signature::Refused(reason) => Some(reason.to_string()),
    };
    let faults = Vec::from_iter(heard.into_iter().filter_map(|(peer, signature)| Some((peer, fault(signature)?))));
    let (peers, (_, why)) = (Vec::from_iter(faults.iter().map(|(peer, _)| peer)), faults.first()?);
    Some(format!("it would be cut off from {}: {why}", list_some(&peers, 3)))
}
