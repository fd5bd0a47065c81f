//! Netlink attributes as netfilter wants them, with numbers in network order.
//!
//! Their kinds are named where they are used.

use rtnetlink::packet_core::NLA_F_NESTED;

#[derive(Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let len = u16::try_from(4 + value.len()).expect("MAX_ELEMENTS keeps the longest attribute below 64 KiB");
        self.0.extend(len.to_ne_bytes().iter().chain(&kind.to_ne_bytes()).chain(value));
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | NLA_F_NESTED, &inner.0)
    }

    /// Data for a register or a set, as `NFTA_DATA_VALUE`.
    pub fn value(self, kind: u16, value: &[u8]) -> Self {
        self.nested(kind, Self::new().bytes(1, value))
    }

    /// One more entry of a list, as `NFTA_LIST_ELEM`.
    pub fn item(self, inner: Self) -> Self {
        self.nested(1, inner)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}
