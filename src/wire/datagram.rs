//! The peer datagram. Its tag is made and checked by `peer`; here it is only the last 32 bytes.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::marker::{self, GroupId, Marker};
use super::{Packet, Reader, octets};
use crate::base::Mac;
use crate::election::{Ballot, Datagram, LinkReport, Node, Stamp};

pub const MAGIC: [u8; 4] = *b"vipd";
/// Later versions keep this layout and only add fields before the tag, so every version is read as this one.
const VERSION: u8 = 1;
/// A group's longer datagrams are refused. This version's are at most 502 bytes.
pub const MAX_LEN: usize = 512;
/// Enough for a datagram of any kind.
pub const ROOM: usize = 1400;
pub const TAG_LEN: usize = 32;
/// The longest DNS name, and so the longest name of a Kubernetes Node.
pub(super) const MAX_NAME_LEN: usize = 253;
/// What `--heartbeat` allows. Timers scale with a peer's heartbeat, so a datagram with any other is refused.
pub const HEARTBEATS: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_secs(1);
/// What a majority grants at the slowest heartbeat. A claim to more is cut to this.
pub const MAX_SUPPORT: Duration = Duration::from_millis(2500);

const SIGNED: u8 = 1 << 0;
const HAS_ECHO: u8 = 1 << 1;
const EXTENDED: u8 = 1 << 2;

const CHALLENGE: u8 = 2;

pub type Bytes = Packet<ROOM>;

/// What an [`Envelope`] carries: a group's datagram, or the Services'.
pub trait Body: Clone {
    const KIND: u8;
    /// Of the whole datagram.
    const MAX_LEN: usize;

    /// Its bits among the envelope's flags.
    fn flags(&self) -> u8 {
        0
    }

    /// What goes after the digests, as the first version had no place for it in the body.
    fn links(&self) -> LinkReport {
        LinkReport::default()
    }

    fn set_links(&mut self, _: LinkReport) {}

    fn encode(&self, group: IpAddr, bytes: &mut Bytes);

    fn decode(reader: &mut Reader<'_>, flags: u8) -> Option<Self>;

    /// Fields that go last before the tag, where a release that does not know them ignores them.
    fn encode_trailer(&self, _: &mut Bytes) {}

    fn decode_trailer(&mut self, _: &mut Reader<'_>) -> Option<()> {
        Some(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope<'a, B = Datagram> {
    /// The lead VIP.
    pub group: IpAddr,
    pub from: Node,
    pub to: IpAddr,
    pub name: &'a str,
    pub digests: Digests,
    pub other_macs: OtherMacs,
    /// Present exactly when a tag follows.
    pub proof: Option<Proof>,
    /// `None` for a challenge, which only asks the receiver to prove that it is live.
    pub datagram: Option<B>,
}

/// A digest of each setting that nodes must agree on, so that a difference can be named. Zero means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests(pub [u16; 9]);

impl Digests {
    const NEXT_VIPS: usize = 8;

    /// The digest of the list of VIPs.
    pub fn vips(self) -> u16 {
        self.0[0]
    }

    /// The digest of the list that the sender will change to once its peers have it too, or 0.
    pub fn next_vips(self) -> u16 {
        self.0[Self::NEXT_VIPS]
    }

    pub fn with_next_vips(mut self, digest: u16) -> Self {
        self.0[Self::NEXT_VIPS] = digest;
        self
    }
}

/// Some of the MACs that the sender has besides the one in its [`Node`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OtherMacs(pub [Option<Mac>; 8]);

/// Shows that a signed datagram is not a replay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Proof {
    /// Random for each run of the sender's group.
    pub session: u64,
    /// Rises with each datagram of a session.
    pub counter: u64,
    /// What the receiver must send back before the sender accepts a new session of its.
    pub challenge: u64,
    /// The last challenge that the sender had from the receiver.
    pub response: u64,
}

/// The group that a datagram claims to be for.
pub fn group(bytes: &[u8]) -> Option<IpAddr> {
    Reader(bytes.get(7..)?).address()
}

/// Whether a datagram claims to end in a tag.
pub fn is_signed(bytes: &[u8]) -> bool {
    bytes.get(6).is_some_and(|flags| flags & SIGNED != 0)
}

/// The node that a datagram claims to be for.
pub fn receiver(bytes: &[u8]) -> Option<IpAddr> {
    Reader(bytes.get(45..)?).address()
}

impl<'a, B: Body> Envelope<'a, B> {
    /// Everything but the tag.
    pub fn encode(&self) -> Bytes {
        let kind = if self.datagram.is_some() { B::KIND } else { CHALLENGE };
        let signed = if self.proof.is_some() { SIGNED } else { 0 };
        let links = self.datagram.as_ref().map(B::links).unwrap_or_default();
        let extended = if (links, self.other_macs) == Default::default() { 0 } else { EXTENDED };
        let flags = signed | extended | self.datagram.as_ref().map_or(0, B::flags);
        let name = &self.name[..self.name.floor_char_boundary(MAX_NAME_LEN)];

        let mut bytes = Bytes::default();
        bytes.put(MAGIC).put([VERSION, kind, flags]).put(octets(self.group));
        bytes.put(octets(self.from.address)).put(self.from.mac.0).put(octets(self.to));
        if let Some(proof) = self.proof {
            for field in [proof.session, proof.counter, proof.challenge, proof.response] {
                bytes.put(field.to_be_bytes());
            }
        }
        self.datagram.iter().for_each(|datagram| datagram.encode(self.group, &mut bytes));
        bytes.put([name.len() as u8]).put(name).put(self.digests.0.map(u16::to_be_bytes).as_flattened());
        if extended != 0 {
            let macs = || self.other_macs.0.iter().flatten();
            bytes.put(marker::encode_links(links)).put([macs().count() as u8]);
            macs().for_each(|mac| _ = bytes.put(mac.0));
        }
        self.datagram.iter().for_each(|datagram| datagram.encode_trailer(&mut bytes));
        bytes
    }

    /// Takes a whole datagram, with its tag if it has one.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        if bytes.len() > B::MAX_LEN || reader.array()? != MAGIC || reader.u8()? < VERSION {
            return None;
        }
        let (kind, flags, group) = (reader.u8()?, reader.u8()?, reader.address()?);
        let from = Node { address: reader.address()?, mac: Mac(reader.array()?) };
        let to = reader.address()?;
        let mut proof = None;
        if flags & SIGNED != 0 {
            reader.0 = reader.0.split_last_chunk::<TAG_LEN>()?.0;
            let (session, counter) = (reader.u64()?, reader.u64()?);
            proof = Some(Proof { session, counter, challenge: reader.u64()?, response: reader.u64()? });
        }
        let mut datagram = match kind {
            CHALLENGE => None,
            _ if kind == B::KIND => Some(B::decode(&mut reader, flags)?),
            _ => return None,
        };
        let name_len = usize::from(reader.u8()?);
        let name = printable_name(reader.bytes(name_len)?).unwrap_or("");
        let mut digests = Digests::default();
        for digest in &mut digests.0 {
            *digest = reader.u16()?;
        }
        let mut other_macs = OtherMacs::default();
        if flags & EXTENDED != 0 {
            let links = marker::decode_links(&mut reader)?;
            datagram.iter_mut().for_each(|datagram| datagram.set_links(links));
            for mac in other_macs.0.iter_mut().take(reader.u8()?.into()) {
                *mac = Some(Mac(reader.array()?));
            }
        }
        if let Some(datagram) = &mut datagram {
            datagram.decode_trailer(&mut reader)?;
        }
        Some(Self { group, from, to, name, digests, other_macs, proof, datagram })
    }
}

/// Names reach logs and terminals, so one with control characters counts as none.
pub(super) fn printable_name(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|name| name.len() <= MAX_NAME_LEN && !name.contains(char::is_control))
}

impl Body for Datagram {
    const KIND: u8 = 1;
    const MAX_LEN: usize = MAX_LEN;

    fn flags(&self) -> u8 {
        if self.echo.is_some() { HAS_ECHO } else { 0 }
    }

    fn links(&self) -> LinkReport {
        self.message.report.links
    }

    fn set_links(&mut self, links: LinkReport) {
        self.message.report.links = links;
    }

    fn encode(&self, group: IpAddr, bytes: &mut Bytes) {
        let (ballot, support) = match self.ballot {
            None => (0, Duration::ZERO),
            Some(Ballot::Ask) => (1, Duration::ZERO),
            Some(Ballot::Vote) => (2, Duration::ZERO),
            Some(Ballot::Support(support)) => (3, support),
        };
        bytes
            .put(Marker::new(GroupId::of(group), self.message).encode())
            .put(micros(self.heartbeat))
            .put(self.stamp.0.to_be_bytes())
            .put(self.echo.map_or(0, |echo| echo.0).to_be_bytes())
            .put([ballot])
            .put(micros(support));
    }

    fn decode(reader: &mut Reader<'_>, flags: u8) -> Option<Self> {
        let message = Marker::decode(reader.bytes(marker::LEN)?)?.message;
        let heartbeat = Duration::from_micros(reader.u32()?.into());
        if !HEARTBEATS.contains(&heartbeat) {
            return None;
        }
        let (stamp, echo) = (Stamp(reader.u64()?), Stamp(reader.u64()?));
        let ballot = match (reader.u8()?, reader.u32()?) {
            (1, _) => Some(Ballot::Ask),
            (2, _) => Some(Ballot::Vote),
            (3, support) => Some(Ballot::Support(Duration::from_micros(support.into()).min(MAX_SUPPORT))),
            _ => None,
        };
        Some(Self { message, heartbeat, stamp, echo: (flags & HAS_ECHO != 0).then_some(echo), ballot })
    }
}

/// Rounds down, so that a majority's support is never overstated.
fn micros(duration: Duration) -> [u8; 4] {
    u32::try_from(duration.as_micros()).unwrap_or(u32::MAX).to_be_bytes()
}
