//! The bytes that nodes exchange, as `docs/internals/protocol.md` describes them. Nothing here does I/O, and nothing
//! allocates but DHCP, and the reading of a Services' datagram, a list of connections or a VRRP advertisement.

pub mod assign;
pub mod clients;
pub mod datagram;
pub mod dhcp;
pub mod echo;
pub mod frame;
pub mod infiniband;
pub mod marker;
#[cfg(test)]
mod tests;
pub mod vrrp;

use std::net::{IpAddr, Ipv6Addr};
use std::ops::Deref;

/// A packet of at most `N` bytes, built on the stack.
#[derive(Clone, Copy, Debug)]
pub struct Packet<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

impl<const N: usize> Default for Packet<N> {
    fn default() -> Self {
        Self { bytes: [0; N], len: 0 }
    }
}

impl<const N: usize> Packet<N> {
    /// Appends bytes. Each format's size is fixed or capped, so they always fit.
    pub fn put(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.grow(bytes.as_ref().len()).copy_from_slice(bytes.as_ref());
        self
    }

    /// Appends zeros, to be filled in.
    fn grow(&mut self, len: usize) -> &mut [u8] {
        self.len += len;
        &mut self.bytes[self.len - len..self.len]
    }
}

impl<const N: usize> Deref for Packet<N> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// Reads big-endian fields in order. Each read is `None` if the input is too short.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    pub fn address(&mut self) -> Option<IpAddr> {
        self.array::<16>().map(|octets| Ipv6Addr::from(octets).to_canonical())
    }
}

/// An address of either family in 16 bytes: IPv4 is mapped into IPv6.
pub fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}
