//! What a node reports of its group's links (rule 14).

/// The most links on which one group elects. VIPs on further links are held, but those links are not watched.
pub const MAX_LINKS: usize = 8;

/// One of a group's links, counted in the order of their first VIPs, so that all nodes use the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkIndex(pub u8);

impl LinkIndex {
    pub const LEAD: Self = Self(0);

    pub fn all() -> impl Iterator<Item = Self> {
        (0..MAX_LINKS as u8).map(Self)
    }

    pub fn position(self) -> usize {
        self.0.into()
    }
}

/// Some of a group's links, as one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LinkSet(pub u8);

impl LinkSet {
    pub fn insert(&mut self, link: LinkIndex) {
        self.0 |= 1 << link.0;
    }

    pub fn contains(self, link: LinkIndex) -> bool {
        self.0 & (1 << link.0) != 0
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// How far a node is from serving its whole group. Less is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shortfall {
    /// How many VIPs it cannot serve.
    pub vips: u16,
    /// It has lost an address of its own, or has none at all, so it may lack its routes too.
    pub unconfigured: bool,
}

/// The default is what a node reports if it has one working link and goes by its address there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LinkReport {
    /// Counts the broadcasts that it has sent on all its links. Absent unless it watches them.
    pub round: Option<u8>,
    /// The links on which it sends nothing, as they are missing or have no carrier or address.
    pub down: LinkSet,
    /// The links on which a holder misses all standbys' broadcasts, or a standby misses the holder's.
    pub unheard: LinkSet,
    pub shortfall: Shortfall,
}

impl LinkReport {
    pub fn has_trouble(self) -> bool {
        !self.unheard.is_empty() || self.shortfall.vips > 0
    }
}
