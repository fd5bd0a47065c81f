//! The keys that sign and check datagrams.

use std::sync::Arc;

use ring::hmac;

use super::Rejection;
use crate::wire::datagram::TAG_LEN;

/// The first signs, and any is accepted.
pub type Keys = Arc<[Key]>;

pub struct Key {
    hmac: hmac::Key,
    /// It is soon to be the first, and signs already for a peer that signs with it.
    pub(super) is_next: bool,
}

impl Key {
    pub fn new(secret: &[u8], is_next: bool) -> Self {
        Self { hmac: hmac::Key::new(hmac::HMAC_SHA256, secret), is_next }
    }

    pub(super) fn sign(&self, bytes: &[u8]) -> hmac::Tag {
        hmac::sign(&self.hmac, bytes)
    }
}

/// Returns the position of the key that made the datagram's tag, or `None` if neither node has a key.
pub fn verify(keys: &[Key], is_signed: bool, datagram: &[u8]) -> Result<Option<usize>, Rejection> {
    let signer = || {
        let (content, tag) = datagram.split_last_chunk::<TAG_LEN>()?;
        keys.iter().position(|key| hmac::verify(&key.hmac, content, tag).is_ok())
    };
    match (!keys.is_empty(), is_signed) {
        (true, true) => signer().map(Some).ok_or(Rejection::WrongKey),
        (true, false) => Err(Rejection::PeerHasNoKey),
        (false, true) => Err(Rejection::NoKeyHere),
        (false, false) => Ok(None),
    }
}
