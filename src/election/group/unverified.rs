//! Rule 4 for the VIPs after the first: which of them must be probed before this node takes them.
//!
//! A successor normally takes the VIPs without probing for each, as the last holder had them. That is unsafe if the two
//! have different settings, because this node's list may name another host's address.

use crate::election::{VipIndex, VipSet};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Unverified {
    /// `None` once this node, or one with the same list, has held the VIPs.
    remaining: Option<VipSet>,
}

impl Unverified {
    pub fn new(vips: usize) -> Self {
        let mut remaining = VipSet::default();
        remaining.extend((1..vips as u16).map(VipIndex));
        Self { remaining: Some(remaining) }
    }

    pub fn clear_all(&mut self) {
        self.remaining = None;
    }

    /// A vipd node has this VIP, or a probe for it has been sent.
    pub fn clear(&mut self, vip: VipIndex) {
        self.remaining.iter_mut().for_each(|remaining| remaining.remove(vip));
    }

    /// An unknown host answered for this VIP. Every claim probes for the lead VIP anyway.
    pub fn insert(&mut self, vip: VipIndex) {
        if let Some(remaining) = self.remaining.as_mut().filter(|_| vip != VipIndex::LEAD) {
            remaining.insert(vip);
        }
    }

    pub fn next_to_probe(&self) -> Option<VipIndex> {
        self.remaining?.iter().next()
    }
}
