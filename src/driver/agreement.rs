//! The settings that a group's nodes must share. Peers exchange a digest of each, so a difference can be named.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use ring::digest::{SHA256, digest};

use crate::config::{Group, Store};
use crate::election::Require;
use crate::wire::datagram::Digests;

const PEERS: &str = "--peers";

/// Each setting's name, and its value if it applies. The order and the values' spelling are part of the protocol.
fn shared(group: &Group) -> [(&'static str, Option<String>); 8] {
    let election = &group.election;
    let millis = |time: Duration| format!("{}ms", time.as_millis());
    let require = match election.require {
        Some(Require::Lease) => "lease",
        Some(Require::Quorum) => "quorum",
        None => "none",
    };
    let store = match &group.store {
        Some(Store::Kubernetes { lease, .. }) => format!("Lease {lease}"),
        Some(Store::Etcd(etcd)) => format!("etcd {}", etcd.election),
        None => "none".into(),
    };
    let timers = election.lease.map(|it| [it.duration, it.renew_deadline, it.renew_every].map(millis).join(","));
    let unless_a_witness = |value: &str| (!election.witness).then(|| value.to_owned());
    [
        ("--vip", Some(list(&election.vips))),
        (PEERS, Some(list(&election.peers))),
        ("--heartbeat", Some(millis(election.heartbeat))),
        ("--require", Some(require.into())),
        ("the store", Some(store)),
        ("the Lease's timers", timers),
        ("--check", unless_a_witness(if election.checked { "set" } else { "none" })),
        ("--check-required", unless_a_witness(if election.check_required { "set" } else { "not set" })),
    ]
}

fn list<'a>(addresses: impl IntoIterator<Item = &'a IpAddr>) -> String {
    let addresses: Vec<String> = addresses.into_iter().map(IpAddr::to_string).collect();
    if addresses.is_empty() { "none".into() } else { addresses.join(",") }
}

fn digest_of(value: &str) -> u16 {
    let digest = digest(&SHA256, value.as_bytes());
    u16::from_be_bytes([digest.as_ref()[0], digest.as_ref()[1]]).max(1)
}

pub fn digests(group: &Group) -> Digests {
    let mut digests = Digests::default();
    for (place, (_, value)) in digests.0.iter_mut().zip(shared(group)) {
        *place = value.as_deref().map_or(0, digest_of);
    }
    digests
}

/// The settings in which a peer differs, each with its value on this node.
pub fn differences(group: &Group, me: IpAddr, peer: IpAddr, theirs: Digests) -> Vec<(&'static str, String)> {
    let listed = &group.election.peers;
    // A node may leave itself out of its own list.
    let everybody: BTreeSet<&IpAddr> = listed.iter().chain([&me]).collect();
    let lists = [list(everybody.iter().copied()), list(everybody.into_iter().filter(|node| **node != peer))];
    let agrees = |name, value: &str, theirs| match name {
        PEERS if !listed.is_empty() => lists.iter().any(|list| digest_of(list) == theirs),
        _ => digest_of(value) == theirs,
    };
    let stated = shared(group).into_iter().zip(theirs.0).filter(|(_, theirs)| *theirs != 0);
    stated.filter_map(|((name, value), theirs)| Some((name, value.filter(|it| !agrees(name, it, theirs))?))).collect()
}
