//! Rule 4 for the VIPs after the first: which of them must be probed before this node takes them.
//!
//! A successor normally takes the VIPs without probing for each, as the last holder had them. That is unsafe if the two
//! have different settings, because this node's list may name another host's address.

use crate::election::{VipIndex, VipSet};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Vetting {
    /// `None` once this node, or one with the same list, has held the VIPs.
    doubtful: Option<VipSet>,
}

impl Vetting {
    pub fn new(vips: usize) -> Self {
        let mut doubtful = VipSet::default();
        (1..vips as u8).for_each(|vip| doubtful.insert(VipIndex(vip)));
        Self { doubtful: Some(doubtful) }
    }

    pub fn clear_all(&mut self) {
        self.doubtful = None;
    }

    /// A vipd node has this VIP, or a probe for it has been sent.
    pub fn clear(&mut self, vip: VipIndex) {
        self.doubtful.iter_mut().for_each(|doubtful| doubtful.remove(vip));
    }

    /// An unknown host answered for this VIP. Every claim probes for the lead VIP anyway.
    pub fn doubt(&mut self, vip: VipIndex) {
        if let Some(doubtful) = self.doubtful.as_mut().filter(|_| vip != VipIndex::LEAD) {
            doubtful.insert(vip);
        }
    }

    pub fn next_to_probe(&self) -> Option<VipIndex> {
        self.doubtful?.iter().next()
    }
}
