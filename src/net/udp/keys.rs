//! The keys that sign and check what nodes send each other.

use std::sync::{Arc, Mutex};

use ring::hmac;

use super::Rejection;
use crate::base::lock;
use crate::wire::datagram::TAG_LEN;

/// The first signs, and any is accepted.
pub type Keys = Arc<[Key]>;

/// The keys that are in force. Every copy sees the change when a reload or a rotation replaces them.
#[derive(Clone, Default)]
pub struct Keyring(Arc<Mutex<Keys>>);

impl Keyring {
    pub fn set(&self, keys: Keys) {
        *lock(&self.0) = keys;
    }

    pub fn get(&self) -> Keys {
        lock(&self.0).clone()
    }
}

pub struct Key {
    hmac: hmac::Key,
    /// It is soon to be the first, and signs already for a peer that signs with it.
    pub(super) is_next: bool,
}

impl Key {
    pub fn new(secret: &[u8], is_next: bool) -> Self {
        Self { hmac: hmac::Key::new(hmac::HMAC_SHA256, secret), is_next }
    }

    pub fn sign(&self, bytes: &[u8]) -> hmac::Tag {
        hmac::sign(&self.hmac, bytes)
    }

    pub fn has_signed(&self, bytes: &[u8], tag: &[u8]) -> bool {
        hmac::verify(&self.hmac, bytes, tag).is_ok()
    }
}

/// Returns the position of the key that made the datagram's tag, or `None` if neither node has a key.
pub fn verify(keys: &[Key], is_signed: bool, datagram: &[u8]) -> Result<Option<usize>, Rejection> {
    let signer = || {
        let (content, tag) = datagram.split_last_chunk::<TAG_LEN>()?;
        keys.iter().position(|key| key.has_signed(content, tag))
    };
    match (!keys.is_empty(), is_signed) {
        (true, true) => signer().map(Some).ok_or(Rejection::WrongKey),
        (true, false) => Err(Rejection::PeerHasNoKey),
        (false, true) => Err(Rejection::NoKeyHere),
        (false, false) => Ok(None),
    }
}
