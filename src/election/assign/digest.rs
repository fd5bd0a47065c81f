//! Hashes that all nodes and releases must compute alike, so they are written out here and in `docs/internals/protocol.md`.

use std::net::IpAddr;
use std::ops::BitXorAssign;

use super::{Entry, Owner};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(pub u64);

impl Digest {
    /// A table's digest is the XOR of its entries', so it does not depend on the order in which they came.
    pub fn of_entry(entry: &Entry) -> Self {
        let start = Fnv::default();
        let hash = match entry {
            Entry::Address(_, None) | Entry::Member(_, None) => return Self(0),
            Entry::Address(key, Some(owner)) => {
                let start = start.address(*key);
                match *owner {
                    Owner::Unknown => start.bytes([1]),
                    Owner::Nobody => start.bytes([2]),
                    Owner::Member(node, session) => start.bytes([3]).address(node).bytes(session.0.to_be_bytes()),
                    Owner::Releasing(node) => start.bytes([4]).address(node),
                    Owner::ForeignHost(mac) => start.bytes([5]).bytes(mac.0),
                }
            }
            Entry::Member(key, Some(info)) => start.address(*key).bytes([7]).bytes(info.mac.0).bytes(&*info.name),
        };
        hash.finish()
    }

    /// Stands for a node's name in a beacon, where the name may not fit.
    pub fn of_name(name: &str) -> Self {
        Fnv::default().bytes(name).finish()
    }
}

impl BitXorAssign for Digest {
    fn bitxor_assign(&mut self, other: Self) {
        self.0 ^= other.0;
    }
}

/// The state of a 64-bit FNV-1a hash.
#[derive(Clone, Copy)]
struct Fnv(u64);

impl Default for Fnv {
    fn default() -> Self {
        Self(0xcbf2_9ce4_8422_2325)
    }
}

impl Fnv {
    fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().iter().fold(self.0, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)))
    }

    fn address(self, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.bytes([4]).bytes(address.octets()),
            IpAddr::V6(address) => self.bytes([16]).bytes(address.octets()),
        }
    }

    /// FNV hardly mixes the last bytes, so the hashes of similar entries could cancel out in an XOR. Hashing the hash
    /// mixes them.
    fn finish(self) -> Digest {
        Digest(Self::default().bytes(self.0.to_le_bytes()).0)
    }
}
