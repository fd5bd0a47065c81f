//! A group's VIPs, by their position in its settings.

use crate::election::MAX_VIPS;

/// A position in [`Settings::vips`](crate::election::Settings::vips).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VipIndex(pub u16);

impl VipIndex {
    pub const LEAD: Self = Self(0);
}

const WORD_BITS: usize = u64::BITS as usize;

/// Some of the group's VIPs. It has a fixed size, so that a takeover never allocates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct VipSet([u64; MAX_VIPS.div_ceil(WORD_BITS)]);

impl VipSet {
    pub fn insert(&mut self, vip: VipIndex) {
        let (word, bit) = place(vip);
        self.0[word] |= bit;
    }

    pub fn remove(&mut self, vip: VipIndex) {
        let (word, bit) = place(vip);
        self.0[word] &= !bit;
    }

    pub fn contains(&self, vip: VipIndex) -> bool {
        let (word, bit) = place(vip);
        self.0[word] & bit != 0
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn iter(self) -> impl Iterator<Item = VipIndex> {
        let end = |last: usize| (last + 1) * WORD_BITS - self.0[last].leading_zeros() as usize;
        let end = self.0.iter().rposition(|word| *word != 0).map_or(0, end);
        (0..end as u16).map(VipIndex).filter(move |vip| self.contains(*vip))
    }
}

impl Extend<VipIndex> for VipSet {
    fn extend<I: IntoIterator<Item = VipIndex>>(&mut self, vips: I) {
        vips.into_iter().for_each(|vip| self.insert(vip));
    }
}

fn place(vip: VipIndex) -> (usize, u64) {
    (usize::from(vip.0) / WORD_BITS, 1 << (usize::from(vip.0) % WORD_BITS))
}
