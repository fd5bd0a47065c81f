//! The Leases that the Services hold, with a mark that shows which renewals are vipd's.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::kubernetes::{self, Api, ApiError, GROUP_MARK, GROUP_VIPS};

/// kube-vip keeps annotations that it does not know, so this repeats the renewal's time, and is void after the next.
const MARK: &str = "vipd/services";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseState {
    pub version: u64,
    /// Differs after any change of the spec.
    pub renewal: u64,
    pub author: Author,
    pub holder: Holder,
    pub duration: Duration,
}

/// Who wrote the spec.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Author {
    /// A vipd that serves these Services.
    Realm,
    /// A vipd that elects a group's holder on it.
    Group,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Nobody,
    ThisNode,
    AnotherNode,
}

/// Reads and writes Leases in the name of this node.
pub struct LeaseWriter<'a> {
    pub node_name: &'a str,
    pub realm: u64,
    pub duration: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Hold,
    Release,
}

impl LeaseWriter<'_> {
    fn mark(&self, lease: &kubernetes::Lease) -> String {
        format!("{:016x} {}", self.realm, lease.renew_time().unwrap_or("never"))
    }

    pub fn read(&self, lease: &kubernetes::Lease) -> LeaseState {
        let annotations = &lease.metadata.annotations;
        LeaseState {
            version: lease.metadata.version(),
            renewal: lease.renewal(),
            author: match (annotations.get(MARK), annotations.get(GROUP_MARK)) {
                (Some(mark), _) if *mark == self.mark(lease) => Author::Realm,
                (_, Some(mark)) if lease.renew_time().is_some_and(|time| mark.contains(time)) => Author::Group,
                // A Service may name any Lease as its own, and must not get a group's while that is between holders.
                _ if lease.holder().is_none() && annotations.contains_key(GROUP_VIPS) => Author::Group,
                _ => Author::Other,
            },
            holder: match lease.holder() {
                None => Holder::Nobody,
                Some(name) if name.eq_ignore_ascii_case(self.node_name) => Holder::ThisNode,
                Some(_) => Holder::AnotherNode,
            },
            duration: lease.duration(),
        }
    }

    /// Writes over the version `over`, or creates the Lease. It does nothing if the Lease has changed since.
    pub async fn write(&self, api: &Api, key: &str, over: Option<u64>, step: Step) -> Result<(), ApiError> {
        let mut lease = match over {
            Some(_) => kubernetes::Lease::read(api, key).await?,
            None => kubernetes::Lease::absent(key),
        };
        if lease.metadata.version() != over.unwrap_or(0) {
            return Ok(());
        }
        let changes_hands = lease.holder() != Some(self.node_name);
        let transitions = lease.transitions().map_or(0, |count| count.saturating_add(changes_hands.into()));
        match step {
            Step::Hold => lease.hold(self.node_name, self.duration.as_secs(), transitions, Timestamp::now()),
            Step::Release => lease.release(Timestamp::now()),
        }
        let mark = self.mark(&lease);
        lease.metadata.annotations.insert(MARK.into(), mark);
        lease.write(api).await.map(drop)
    }
}
