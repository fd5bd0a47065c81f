//! What nodes that share no link tell each other, in one Lease. This file has the record and its rules, with no I/O.
//!
//! The record lists the subnets and named links that have Services' addresses, so that a node which lacks one leaves
//! those addresses alone. It also names the *main* leader. That one writes to the Services, and its election serves the
//! addresses that lie in no node's subnet.
//!
//! Nobody renews the Lease, so a cluster with one leader writes nothing at rest. A leader that cannot hear the main one
//! asks it for a sign of life from time to time, and takes its place if none comes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// Keeps the Lease far below the size of an object.
const MAX_ENTRIES: usize = 1024;
/// A node's entries stay for this long after it has ceased to need them, as a link may come up late.
pub const KEEP_ENTRIES_FOR: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SubnetRecord {
    pub subnets: BTreeMap<IpNet, Witness>,
    pub links: BTreeMap<String, Witness>,
    pub main: Option<MainLeader>,
    /// Another leader waits for the main one to clear this.
    pub asked: bool,
    /// The role does not allow the Lease to be read or written, so the record may be incomplete.
    #[serde(skip)]
    pub is_forbidden: bool,
}

/// One of the nodes that have a subnet or a link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Witness {
    pub node: String,
    /// Its own address on that link, if it has one and the link has an election.
    pub address: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MainLeader {
    pub node: String,
    /// What it goes by in the election that it leads.
    pub address: IpAddr,
    /// Its addresses on the links that get the addresses which lie in no subnet.
    pub uplinks: BTreeSet<IpAddr>,
    /// The nodes in its election. They are listed only once another leader has asked.
    pub members: Option<BTreeSet<String>>,
}

impl MainLeader {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.uplinks.iter().copied().chain([self.address])
    }

    pub fn is(&self, other: &Self) -> bool {
        (&self.node, self.address) == (&other.node, other.address)
    }
}

/// What this node has to contribute.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attachment {
    pub subnets: BTreeMap<IpNet, Witness>,
    pub links: BTreeMap<String, Witness>,
    /// Present while this node leads the link where the nodes meet.
    pub leader: Option<MainLeader>,
    /// The address of the record's main leader, if that is or was in this node's election.
    pub succeeds: Option<IpAddr>,
}

/// What else a node's next write depends on.
pub struct Situation<'a> {
    pub node: &'a str,
    pub lease_duration: Duration,
    /// For how long the main leader's part of the record has been seen as it is.
    pub main_unchanged_for: Duration,
    pub attachment_unchanged_for: Duration,
    /// The record has named this node since it last became a leader. It need not say so again, or the two leaders of a
    /// partitioned link would take turns without end.
    pub has_been_main: bool,
    /// No node in its election may hold an address. As the main leader, it would leave those in no subnet unserved.
    pub are_all_excluded: bool,
    /// The witnesses whose Nodes have been deleted.
    pub deleted_nodes: &'a BTreeSet<String>,
}

impl SubnetRecord {
    /// What has been read stays in force after a refusal, or this node would take the other subnets' addresses.
    pub fn forbidden(&self) -> Self {
        Self { is_forbidden: true, ..self.clone() }
    }

    /// The record as this node would have it now.
    pub fn next(&self, attachment: &Attachment, situation: &Situation) -> Self {
        let mut next = self.clone();
        update_entries(&mut next.subnets, &attachment.subnets, situation);
        update_entries(&mut next.links, &attachment.links, situation);
        let Some(own) = attachment.leader.as_ref().filter(|_| !situation.are_all_excluded) else { return next };
        let ask_after = situation.lease_duration / 3;
        let takes_it = match &self.main {
            None => true,
            Some(main) if main.is(own) || main.node == own.node && !situation.has_been_main => true,
            Some(main) if attachment.succeeds == Some(main.address) => self.asked || !situation.has_been_main,
            Some(_) if self.asked => situation.main_unchanged_for >= situation.lease_duration - ask_after,
            Some(main) => {
                next.asked = main.members.is_none() || situation.main_unchanged_for >= ask_after;
                false
            }
        };
        if takes_it {
            let has_other_leaders = self.asked || self.main.as_ref().is_some_and(|main| main.members.is_some());
            let members = own.members.clone().filter(|_| has_other_leaders);
            (next.main, next.asked) = (Some(MainLeader { members, ..own.clone() }), false);
        }
        next
    }
}

fn update_entries<K: Clone + Ord>(entries: &mut BTreeMap<K, Witness>, own: &BTreeMap<K, Witness>, at: &Situation) {
    let may_drop_own = at.attachment_unchanged_for >= KEEP_ENTRIES_FOR;
    entries.retain(|key, witness| match witness.node == at.node {
        true => own.contains_key(key) || !may_drop_own,
        false => !at.deleted_nodes.contains(&witness.node),
    });
    for (key, witness) in own {
        // A new address is written only while it is news, or two nodes with one name would take turns without end.
        let is_outdated = |known: &Witness| known.node == at.node && !may_drop_own;
        let says_more = |known: &Witness| witness.address.is_some() && (known.address.is_none() || is_outdated(known));
        if entries.get(key).map_or(entries.len() < MAX_ENTRIES, says_more) {
            entries.insert(key.clone(), witness.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOBODY: &BTreeSet<String> = &BTreeSet::new();

    /// Node `n` is 10.0.`subnet`.`n`.
    fn leader(n: u8, subnet: u8) -> Attachment {
        let (node, address) = (format!("n{n}"), IpAddr::from([10, 0, subnet, n]));
        let witness = Witness { node: node.clone(), address: Some(address) };
        Attachment {
            subnets: [(IpNet::new_assert(address, 24).trunc(), witness)].into(),
            leader: Some(MainLeader { members: Some([node.clone()].into()), node, address, uplinks: [].into() }),
            ..Attachment::default()
        }
    }

    fn after(seconds: u64, node: &str) -> Situation<'_> {
        Situation {
            node,
            lease_duration: Duration::from_secs(15),
            main_unchanged_for: Duration::from_secs(seconds),
            attachment_unchanged_for: Duration::from_secs(seconds),
            has_been_main: false,
            are_all_excluded: false,
            deleted_nodes: NOBODY,
        }
    }

    fn main(record: &SubnetRecord) -> &str {
        &record.main.as_ref().unwrap().node
    }

    #[test]
    fn one_subnet_writes_once_for_each_leader_even_if_it_is_partitioned() {
        let first = SubnetRecord::default().next(&leader(1, 1), &after(0, "n1"));
        assert_eq!(first.next(&leader(1, 1), &after(3600, "n1")), first);

        let succeeds = |record: &SubnetRecord| record.main.as_ref().map(|main| main.address);
        let second = first.next(&Attachment { succeeds: succeeds(&first), ..leader(2, 1) }, &after(0, "n2"));
        assert_eq!((main(&second), &second.subnets), ("n2", &first.subnets));
        let still_leads = Attachment { succeeds: succeeds(&second), ..leader(1, 1) };
        assert_eq!(second.next(&still_leads, &Situation { has_been_main: true, ..after(3600, "n1") }), second);
    }

    #[test]
    fn another_subnets_leader_takes_over_only_if_it_gets_no_answer() {
        let asked = SubnetRecord::default().next(&leader(1, 1), &after(0, "n1")).next(&leader(2, 2), &after(0, "n2"));
        assert_eq!((main(&asked), asked.asked, asked.subnets.len()), ("n1", true, 2));
        assert_eq!(asked.next(&leader(2, 2), &after(9, "n2")), asked);
        assert_eq!(main(&asked.next(&leader(2, 2), &after(10, "n2"))), "n2");

        let answered = asked.next(&leader(1, 1), &after(0, "n1"));
        assert_eq!(answered.main, leader(1, 1).leader);
        assert_eq!(answered.next(&leader(2, 2), &after(4, "n2")), answered);
        assert!(answered.next(&leader(2, 2), &after(3600, "n2")).asked);
    }

    #[test]
    fn a_subnet_of_excluded_nodes_leaves_it_to_another_to_be_the_main_one() {
        let (empty, excluded) = (SubnetRecord::default(), Situation { are_all_excluded: true, ..after(0, "n1") });
        assert_eq!(empty.next(&leader(1, 1), &excluded).main, None);

        let asked = empty.next(&leader(1, 1), &after(0, "n1")).next(&leader(2, 2), &after(0, "n2"));
        let unanswered = asked.next(&leader(1, 1), &excluded);
        assert_eq!(main(&unanswered.next(&leader(2, 2), &after(10, "n2"))), "n2");
    }

    #[test]
    fn a_witness_records_its_new_address() {
        let record = SubnetRecord::default().next(&leader(1, 1), &after(0, "n1"));
        let recorded = |address, seconds| {
            let mut attachment = leader(1, 1);
            attachment.subnets.values_mut().for_each(|witness| witness.address = address);
            record.next(&attachment, &after(seconds, "n1")).subnets.into_values().next().unwrap().address
        };
        let [old, new] = [1, 9].map(|host| Some(IpAddr::from([10, 0, 1, host])));
        assert_eq!([recorded(new, 0), recorded(None, 0), recorded(new, 60)], [new, old, old]);
    }

    #[test]
    fn a_refusal_leaves_what_has_been_read() {
        let record = SubnetRecord::default().next(&leader(1, 1), &after(0, "n1"));
        let refused = record.forbidden();
        assert_eq!((refused.is_forbidden, main(&refused), &refused.subnets), (true, "n1", &record.subnets));
    }

    #[test]
    fn a_subnet_is_forgotten_when_its_witness_has_long_lacked_it_or_is_deleted() {
        let (record, nothing) = (SubnetRecord::default().next(&leader(1, 1), &after(0, "n1")), Attachment::default());
        let subnets = |situation| record.next(&nothing, &situation).subnets.len();
        assert_eq!([after(59, "n1"), after(3600, "n2"), after(60, "n1")].map(subnets), [1, 1, 0]);
        let deleted_nodes = &["n1".to_owned()].into();
        assert!(record.next(&nothing, &Situation { deleted_nodes, ..after(0, "n2") }).subnets.is_empty());
    }
}
