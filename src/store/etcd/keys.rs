//! The keys of one election, laid out as etcd's own election library does for kube-vip.
//!
//! Each candidate has a key `NAME/ID` whose value is its node name, and the oldest leads. vipd adds one key,
//! `NAME.vipd`, which it writes in the same transaction as the leading key.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::election::Owner;
use crate::store::backend::{Claim, Entry, unmarked_owner};

const MARK_VERSION: u32 = 1;

/// It outlives its holder, so that terms keep rising.
#[derive(Serialize, Deserialize)]
struct Mark {
    version: u32,
    /// `None` after a release, which tells it from a key that expired or was deleted under its holder.
    address: Option<IpAddr>,
    /// Takes the place of `address` if the key must be left until etcd expires it. A vipd that does not know this field
    /// would take the key for abandoned, as it is never written again. This way it sees another program's key, and waits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    protected_address: Option<IpAddr>,
    term: u64,
    seconds: u64,
}

impl Mark {
    fn holder(&self) -> Option<IpAddr> {
        self.address.or(self.protected_address)
    }
}

/// The mark of a claim or a release. Its term is no lower than `least_term`.
pub fn mark_value(claim: Option<Claim>, least_term: u64, is_protected: bool) -> String {
    let term = claim.map_or(0, |claim| claim.term).max(least_term);
    let seconds = claim.map_or(0, |claim| claim.seconds().unsigned_abs().into());
    let holder = claim.map(|claim| claim.address);
    let (address, protected_address) = if is_protected { (None, holder) } else { (holder, None) };
    json!(Mark { version: MARK_VERSION, address, protected_address, term, seconds }).to_string()
}

/// The name of an election.
#[derive(Clone)]
pub struct Name(pub String);

impl Name {
    pub fn mark(&self) -> String {
        format!("{}.vipd", self.0)
    }

    pub fn prefix(&self) -> String {
        format!("{}/", self.0)
    }

    /// `.`, `/` and `0` are neighbours, so one range from the mark to here covers the candidates too.
    pub fn end(&self) -> String {
        format!("{}0", self.0)
    }

    pub fn candidate(&self, lease: i64) -> Vec<u8> {
        format!("{}/{lease:x}", self.0).into_bytes()
    }
}

#[derive(Clone, Debug)]
pub struct Stored {
    pub value: Vec<u8>,
    pub created: u64,
    pub written: u64,
    /// The etcd lease that it ends with, or 0.
    pub lease: i64,
}

/// A copy of the election's range.
#[derive(Clone, Debug, Default)]
pub struct Keys(pub BTreeMap<Vec<u8>, Stored>);

impl Keys {
    pub fn leader(&self, name: &Name) -> Option<(&Vec<u8>, &Stored)> {
        let prefix = name.prefix();
        self.0.iter().filter(|(key, _)| key.starts_with(prefix.as_bytes())).min_by_key(|(_, stored)| stored.created)
    }

    pub fn interpret(self, name: &Name, node_name: &str, as_of: u64) -> Entry<Self> {
        let mark = self.0.get(name.mark().as_bytes()).and_then(|stored| {
            let mark: Mark = serde_json::from_slice(&stored.value).ok()?;
            (mark.version == MARK_VERSION).then_some((mark, stored.written))
        });
        let mut entry = Entry::absent(as_of);
        // Whatever follows the last vipd's term is a later one.
        entry.term = mark.as_ref().map_or(0, |(mark, _)| mark.term.saturating_add(1));
        if mark.as_ref().is_some_and(|(mark, _)| mark.holder().is_none()) {
            entry.owner = Owner::Released;
        }
        if let Some((_, leader)) = self.leader(name) {
            let holder = String::from_utf8_lossy(&leader.value).into_owned();
            (entry.written, entry.renewal) = (leader.written, leader.written);
            let mark = mark.filter(|(_, written)| *written == leader.written);
            match mark.and_then(|(mark, _)| mark.holder().zip(Some(mark))) {
                Some((address, Mark { term, seconds, .. })) => {
                    (entry.owner, entry.term) = (Owner::Vipd(address), term);
                    entry.duration = Some(Duration::from_secs(seconds));
                }
                _ => entry.owner = unmarked_owner(&holder, node_name),
            }
            entry.holder = Some(holder);
        }
        Entry { basis: self, ..entry }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(keys: &[(&str, &str, u64, u64)]) -> Entry<Keys> {
        let stored = |&(key, value, created, written): &(&str, &str, _, _)| {
            (key.into(), Stored { value: value.into(), created, written, lease: 0 })
        };
        Keys(keys.iter().map(stored).collect()).interpret(&Name("lock".into()), "n1", 99)
    }

    #[test]
    fn the_oldest_key_leads_and_is_vipds_only_if_written_with_the_mark() {
        let address = "2001:db8::2".parse().unwrap();
        let mark = mark_value(Some(Claim { address, term: 3, duration: Duration::from_secs(15) }), 0, false);
        let (mark, queued) = (("lock.vipd", &*mark, 2, 9), ("lock/-1a", "n3", 7, 7));

        let marked = entry(&[mark, ("lock.x", "another election", 1, 1), ("lock/ff", "n2", 5, 9), queued]);
        assert_eq!((marked.owner, marked.term, marked.holder), (Owner::Vipd(address), 3, Some("n2".into())));
        let foreign = entry(&[mark, queued]);
        assert_eq!((foreign.owner, foreign.term, foreign.duration), (Owner::Foreign, 4, None));
        assert_eq!(entry(&[mark, ("lock/ff", "n1", 5, 10)]).owner, Owner::SameName);
        assert_eq!(entry(&[mark]).owner, Owner::Absent);
        assert_eq!(entry(&[("lock.vipd", &mark_value(None, 3, false), 2, 11)]).owner, Owner::Released);
    }

    #[test]
    fn a_protected_key_is_vipds_and_its_expiry_is_no_release() {
        let address = "192.0.2.11".parse().unwrap();
        let mark = mark_value(Some(Claim { address, term: 3, duration: Duration::from_secs(15) }), 0, true);
        assert_eq!(mark, r#"{"address":null,"protected_address":"192.0.2.11","seconds":15,"term":3,"version":1}"#);
        let mark = ("lock.vipd", &*mark, 2, 9);
        assert_eq!(entry(&[mark, ("lock/ff", "n2", 5, 9)]).owner, Owner::Vipd(address));
        assert_eq!(entry(&[mark]).owner, Owner::Absent);
    }
}
