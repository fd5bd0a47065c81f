//! One group's side of the peer protocol: signs, checks, and refuses replays. It owns no socket and reads no clock.
//!
//! A receiver believes in a sender's session only once the sender has returned a challenge of the receiver's, and
//! from then on needs only a rising counter. Nothing is stored on disk, and no clocks are compared.
//!
//! ```text
//!   A ── datagram, with A's challenge ──────────▶ B    new session: B drops it
//!   A ◀─ B's challenge, and A's returned ──────── B    A now believes in B's session
//!   A ── the datagram again, B's returned ──────▶ B    B now believes in A's
//! ```

use std::collections::HashMap;
use std::net::IpAddr;

use super::keys::{self, Key};
use super::rejection::Rejection;
use super::{Protocol, random};
use crate::base::BootTime;
use crate::election::{Datagram, MAX_PEERS, Node};
use crate::wire::Packet;
use crate::wire::datagram::{Bytes, Digests, Envelope, OtherMacs, Proof, TAG_LEN};

pub struct Endpoint<B = Datagram> {
    pub group: IpAddr,
    name: String,
    pub digests: Digests,
    pub other_macs: OtherMacs,
    /// `--peers`. If there are any, nobody else is heard.
    listed: Vec<IpAddr>,
    session: u64,
    counter: u64,
    contacts: HashMap<IpAddr, Contact<B>>,
}

/// A peer that has been sent to, or that has sent something authentic.
struct Contact<B> {
    used: BootTime,
    /// Kept in place, as a peer's first datagram may be its "go".
    name: Packet<256>,
    digests: Digests,
    other_macs: OtherMacs,
    /// The session that the peer has proved, and its highest counter.
    proven: Option<(u64, u64)>,
    /// Changed as soon as it has been met, so that it proves one session only.
    challenge: u64,
    response: u64,
    /// Its last datagram was signed with the key that is to sign next, and it may have no other.
    uses_next_key: bool,
    /// To send again if the peer answers it with a challenge.
    last_sent: Option<B>,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a box would put the allocator on the hot path")]
pub enum Outcome<B = Datagram> {
    Accepted(Node, B),
    /// Part of the first exchange: send this back.
    Reply(Bytes),
    /// The end of a first exchange, with nothing to send again.
    Settled,
    /// Malformed, replayed, or meant for somebody else.
    Dropped,
    Refused(Rejection),
}

/// Where a datagram came from, by its IP header.
#[derive(Clone, Copy)]
pub struct Origin {
    pub address: IpAddr,
    pub hop_limit: Option<u8>,
}

impl<B: Protocol> Endpoint<B> {
    pub fn new(group: IpAddr, name: &str, listed: &[IpAddr]) -> Self {
        let (name, listed, contacts) = (name.to_owned(), listed.to_vec(), HashMap::with_capacity(MAX_PEERS));
        let (digests, other_macs) = Default::default();
        Self { group, name, digests, other_macs, listed, session: random(), counter: 0, contacts }
    }

    pub fn seal(&mut self, keys: &[Key], me: Node, to: IpAddr, datagram: B, now: BootTime) -> Bytes {
        let contact = self.contact(to, now);
        contact.last_sent = keys.first().map(|_| datagram.clone());
        let challenges = (contact.challenge, contact.response);
        self.encode(keys, me, to, challenges, Some(datagram))
    }

    fn encode(
        &mut self,
        keys: &[Key],
        from: Node,
        to: IpAddr,
        (challenge, response): (u64, u64),
        datagram: Option<B>,
    ) -> Bytes {
        self.counter += 1;
        let proof = keys.first().map(|_| Proof { session: self.session, counter: self.counter, challenge, response });
        let Self { group, digests, other_macs, .. } = *self;
        let mut bytes = Envelope { group, from, to, name: &self.name, digests, other_macs, proof, datagram }.encode();
        let uses_next_key = || self.contacts.get(&to).is_some_and(|contact| contact.uses_next_key);
        if let Some(key) = keys.iter().find(|key| key.is_next && uses_next_key()).or(keys.first()) {
            let tag = key.sign(&bytes);
            bytes.put(tag);
        }
        bytes
    }

    pub fn open(&mut self, keys: &[Key], me: Node, origin: Origin, bytes: &[u8], now: BootTime) -> Outcome<B> {
        let is_for_me = |envelope: &Envelope<'_, B>| {
            (envelope.group, envelope.from.address, envelope.to) == (self.group, origin.address, me.address)
                && origin.address != me.address
        };
        let Some(envelope) = Envelope::decode(bytes).filter(is_for_me) else { return Outcome::Dropped };
        let signer = match self.authenticate(keys, origin, envelope.proof.is_some(), bytes) {
            Ok(signer) => signer,
            Err(reason) => return Outcome::Refused(reason),
        };
        let contact = self.contact(origin.address, now);
        contact.uses_next_key = signer.is_some_and(|position| keys[position].is_next);
        if let Some(proof) = envelope.proof {
            match contact.proven {
                Some((session, highest)) if session == proof.session && proof.counter <= highest => {
                    return Outcome::Dropped;
                }
                Some((session, _)) if session == proof.session => {}
                _ if proof.response == contact.challenge => contact.challenge = random(),
                // A challenge is never challenged, or two nodes could keep each other busy for ever.
                _ if envelope.datagram.is_none() => return Outcome::Dropped,
                _ => {
                    let challenges = (contact.challenge, proof.challenge);
                    return Outcome::Reply(self.encode(keys, me, origin.address, challenges, None));
                }
            }
            contact.proven = Some((proof.session, proof.counter));
            contact.response = proof.challenge;
        }
        contact.name = *Packet::default().put(envelope.name);
        (contact.digests, contact.other_macs) = (envelope.digests, envelope.other_macs);
        let challenges = (contact.challenge, contact.response);
        match envelope.datagram {
            Some(datagram) => Outcome::Accepted(envelope.from, datagram),
            None => match contact.last_sent.take() {
                Some(again) => Outcome::Reply(self.encode(keys, me, origin.address, challenges, Some(again))),
                None => Outcome::Settled,
            },
        }
    }

    /// Returns the position of the key that signed it.
    fn authenticate(
        &self,
        keys: &[Key],
        origin: Origin,
        signed: bool,
        bytes: &[u8],
    ) -> Result<Option<usize>, Rejection> {
        if !self.listed.is_empty() && !self.listed.contains(&origin.address) {
            return Err(Rejection::NotListed);
        }
        match keys::verify(keys, signed, bytes)? {
            None if origin.hop_limit != Some(super::ON_LINK) => Err(Rejection::NotOnLink),
            signer => Ok(signer),
        }
    }

    /// A challenge that the sender will refuse in turn, so that it learns of a key mismatch even if this node has nothing
    /// to send it. No key is used for it, and a challenge gets none.
    pub fn notice_of(&self, reason: Rejection, me: Node, origin: Origin, refused: &[u8]) -> Option<Bytes> {
        let proof = match reason {
            _ if origin.hop_limit != Some(super::ON_LINK) => return None,
            Rejection::WrongKey | Rejection::PeerHasNoKey => Some(Proof::default()),
            Rejection::NoKeyHere => None,
            Rejection::NotListed | Rejection::NotOnLink => return None,
        };
        Envelope::<B>::decode(refused)?.datagram?;
        let (group, to, (digests, other_macs)) = (self.group, origin.address, Default::default());
        let mut bytes =
            Envelope::<B> { group, from: me, to, name: "", digests, other_macs, proof, datagram: None }.encode();
        if proof.is_some() {
            bytes.put([0; TAG_LEN]);
        }
        Some(bytes)
    }

    /// Forgetting a contact is safe: it gets a new challenge, which nothing recorded earlier can meet.
    fn contact(&mut self, address: IpAddr, now: BootTime) -> &mut Contact<B> {
        if self.contacts.len() == B::MAX_PEERS
            && !self.contacts.contains_key(&address)
            && let Some((&oldest, _)) = self.contacts.iter().min_by_key(|(_, contact)| contact.used)
        {
            self.contacts.remove(&oldest);
        }
        let contact = self.contacts.entry(address).or_insert_with(|| {
            let (name, challenge) = (Packet::default(), random());
            Contact {
                used: now,
                name,
                digests: Digests::default(),
                other_macs: OtherMacs::default(),
                proven: None,
                challenge,
                response: 0,
                uses_next_key: false,
                last_sent: None,
            }
        });
        contact.used = now;
        contact
    }

    pub fn digests_of_peers(&self) -> impl Iterator<Item = (IpAddr, Digests)> {
        self.contacts.iter().map(|(address, contact)| (*address, contact.digests))
    }

    pub fn other_macs_of(&self, peer: IpAddr) -> OtherMacs {
        self.contacts.get(&peer).map(|contact| contact.other_macs).unwrap_or_default()
    }

    pub fn names(&self) -> impl Iterator<Item = (IpAddr, &str)> {
        let named = self.contacts.iter().filter(|(_, contact)| !contact.name.is_empty());
        named.filter_map(|(address, contact)| Some((*address, str::from_utf8(&contact.name).ok()?)))
    }
}
