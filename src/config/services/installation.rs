//! Tells apart the installations that serve different Services on one node.

use ring::digest::{SHA256, digest};

use crate::config::LeaseName;

/// Processes with the same number replace each other on a node. Those with different numbers run side by side, each
/// with its own lock, port filter and mark on the addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Installation(pub u16);

impl Installation {
    /// For an installation with a Lease and Services of its own. It is the same in every version of vipd, and never
    /// the default.
    pub(super) fn of(lease: &LeaseName) -> Self {
        let hash = digest(&SHA256, lease.to_string().as_bytes());
        Self(hash.as_ref().first_chunk().map_or(0, |bytes| u16::from_be_bytes(*bytes)).max(1))
    }

    /// This installation's name for something of which each has one.
    pub fn name(self, base: &str) -> String {
        if self == Self::default() { base.to_owned() } else { format!("{base}.{}", self.0) }
    }
}
