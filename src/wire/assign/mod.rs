//! The wire format of the Services' election: a beacon, and the body of a datagram.

use std::net::{IpAddr, Ipv6Addr};

use super::datagram::{self, Body, Bytes, MAX_NAME_LEN};
use super::{Packet, Reader, marker, octets};
use crate::base::Mac;
use crate::election::Stamp;
use crate::election::assign::{
    Beacon, Correction, CorrectionKind, Datagram, Digest, Eligibility, Entry, MAX_CORRECTIONS, MAX_UPDATE_SIZE,
    MemberInfo, MoveRequest, Owner, Precedence, Report, Session, Update, Version, VolunteerReport,
};

/// Like a marker's, these read as a locally administered unicast address in ARP's target MAC field.
pub const MAGIC: [u8; 2] = *b"vs";
/// Later versions keep this layout and only add to it, so every version is read as this one.
const VERSION: u8 = 1;
/// The unused bytes before a beacon's channel, and where that is.
const SPARE: usize = 4;
const CHANNEL_AT: usize = 22;

/// A value's number on the wire is its position here.
const ELIGIBILITIES: [Eligibility; 5] =
    [Eligibility::Leaving, Eligibility::Starting, Eligibility::Drained, Eligibility::Stale, Eligibility::Ready];
const CORRECTION_KINDS: [CorrectionKind; 3] = [CorrectionKind::Held, CorrectionKind::Missing, CorrectionKind::Refused];

const HAS_ECHO: u8 = 1 << 0;
const WANTS_REBALANCE: u8 = 1 << 1;

/// The fields that a report's trailer has.
const HAS_DIGEST: u8 = 1 << 0;
const WANTS_MOVE: u8 = 1 << 1;

/// Tells the clusters on one link apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Realm(pub u64);

impl Realm {
    /// What stands for the lead VIP in a datagram. It is in 100::/64, which RFC 6666 sets aside to be discarded.
    pub fn group(self) -> IpAddr {
        Ipv6Addr::from_bits(0x100 << 112 | u128::from(self.0)).into()
    }

    /// What takes its place in the datagrams of an election whose leader names this channel.
    pub fn on_channel(self, channel: u16) -> Self {
        Self(self.0 ^ u64::from(channel))
    }
}

/// A beacon as it goes in a frame, in place of a group's marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BeaconPayload {
    pub realm: Realm,
    /// Where the sender receives datagrams.
    pub port: u16,
    /// Zero if the sender goes by an address of this link alone. Otherwise it tells the sender's links apart.
    pub channel: u16,
    pub beacon: Beacon,
}

impl BeaconPayload {
    pub fn encode(&self) -> Packet<{ marker::MAX_LEN }> {
        let (kind, first, second) = match self.beacon {
            Beacon::Presence(Precedence { followers, serving_for }) => (1, followers, serving_for),
            Beacon::Claim(eligibility) => (2, number(&ELIGIBILITIES, eligibility).into(), 0),
            Beacon::Objection => (3, 0, 0),
            Beacon::Resigned => (4, 0, 0),
            Beacon::AnnounceAgain => (5, 0, 0),
            Beacon::ProbeAddressGone => (6, 0, 0),
            Beacon::Isolated => (7, 0, 0),
            Beacon::Volunteer(report) => (8, number(&ELIGIBILITIES, report.eligibility).into(), report.losses),
            Beacon::Offer { .. } => (9, 0, 0),
            Beacon::Revoke { .. } => (10, 0, 0),
        };
        let mut packet = Packet::default();
        packet.put(MAGIC).put([VERSION]).put(self.realm.0.to_be_bytes()).put(self.port.to_be_bytes());
        packet.put([kind]).put(u16::to_be_bytes(first)).put(u16::to_be_bytes(second)).put([0; SPARE]);
        packet.put(self.channel.to_be_bytes());
        match self.beacon {
            Beacon::Volunteer(report) => *packet.put(report.name.0.to_be_bytes()),
            Beacon::Offer { address, to: node } | Beacon::Revoke { address, from: node } => {
                *packet.put(octets(address)).put(octets(node))
            }
            _ => packet,
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        if reader.array()? != MAGIC || reader.u8()? < VERSION {
            return None;
        }
        let (realm, port) = (Realm(reader.u64()?), reader.u16()?);
        let mut extension = Reader(bytes.get(marker::LEN..).unwrap_or_default());
        let beacon = match (reader.u8()?, reader.u16()?, reader.u16()?) {
            (1, followers, serving_for) => Beacon::Presence(Precedence { followers, serving_for }),
            (2, eligibility, _) => Beacon::Claim(*ELIGIBILITIES.get(usize::from(eligibility))?),
            (3, ..) => Beacon::Objection,
            (4, ..) => Beacon::Resigned,
            (5, ..) => Beacon::AnnounceAgain,
            (6, ..) => Beacon::ProbeAddressGone,
            (7, ..) => Beacon::Isolated,
            (8, eligibility, losses) => {
                let eligibility = *ELIGIBILITIES.get(usize::from(eligibility))?;
                Beacon::Volunteer(VolunteerReport { name: Digest(extension.u64()?), eligibility, losses })
            }
            (9, ..) => Beacon::Offer { address: extension.address()?, to: extension.address()? },
            (10, ..) => Beacon::Revoke { address: extension.address()?, from: extension.address()? },
            _ => return None,
        };
        let channel = Reader(bytes.get(CHANNEL_AT..)?).u16()?;
        Some(Self { realm, port, channel, beacon })
    }
}

impl Body for Datagram {
    const KIND: u8 = 3;
    const MAX_LEN: usize = datagram::ROOM;

    fn encode(&self, _: IpAddr, bytes: &mut Bytes) {
        match self {
            Self::Report(report) => put_report(bytes.put([1]), report),
            Self::Update(update) => put_update(bytes.put([2]), update),
            Self::Unknown(session) => _ = bytes.put([3]).put(session.0.to_be_bytes()),
        }
    }

    fn decode(reader: &mut Reader<'_>, _: u8) -> Option<Self> {
        match reader.u8()? {
            1 => report(reader).map(Self::Report),
            2 => update(reader).map(Self::Update),
            3 => reader.u32().map(Session).map(Self::Unknown),
            _ => None,
        }
    }

    fn encode_trailer(&self, bytes: &mut Bytes) {
        let Self::Report(Report { digest, wants_move, .. }) = self else { return };
        let fields = digest.map_or(0, |_| HAS_DIGEST) | wants_move.map_or(0, |_| WANTS_MOVE);
        if fields != 0 {
            bytes.put([fields]);
        }
        if let Some(digest) = digest {
            bytes.put(digest.0.to_be_bytes());
        }
        if let Some(MoveRequest { address, from, to }) = *wants_move {
            [Some(address), Some(from), to].into_iter().fold(bytes, put_address);
        }
    }

    fn decode_trailer(&mut self, reader: &mut Reader<'_>) -> Option<()> {
        let (Self::Report(report), Some(fields)) = (self, reader.u8()) else { return Some(()) };
        if fields & HAS_DIGEST != 0 {
            report.digest = Some(Digest(reader.u64()?));
        }
        if fields & WANTS_MOVE != 0 {
            report.wants_move =
                Some(MoveRequest { address: address(reader)?, from: address(reader)?, to: optional_address(reader)? });
        }
        Some(())
    }
}

fn put_report(bytes: &mut Bytes, report: &Report) {
    let has_echo = if report.echo.is_some() { HAS_ECHO } else { 0 };
    let wants_rebalance = if report.wants_rebalance { WANTS_REBALANCE } else { 0 };
    bytes
        .put(report.session.0.to_be_bytes())
        .put([has_echo | wants_rebalance, number(&ELIGIBILITIES, report.eligibility)]);
    for field in [report.stamp.0, report.echo.map_or(0, |echo| echo.0), report.replicated.0, report.applied.0] {
        bytes.put(field.to_be_bytes());
    }
    put_info(put_address(bytes, report.probe_address), &report.info);
    let corrections = &report.corrections[..report.corrections.len().min(MAX_CORRECTIONS)];
    bytes.put([corrections.len() as u8]);
    for &Correction { address, kind } in corrections {
        put_address(bytes, Some(address)).put([number(&CORRECTION_KINDS, kind)]);
    }
}

fn report(reader: &mut Reader<'_>) -> Option<Report> {
    let (session, flags, eligibility) = (Session(reader.u32()?), reader.u8()?, one_of(reader, &ELIGIBILITIES)?);
    Some(Report {
        session,
        eligibility,
        wants_rebalance: flags & WANTS_REBALANCE != 0,
        stamp: Stamp(reader.u64()?),
        echo: Some(Stamp(reader.u64()?)).filter(|_| flags & HAS_ECHO != 0),
        replicated: Version(reader.u64()?),
        applied: Version(reader.u64()?),
        probe_address: optional_address(reader)?,
        info: info(reader)?,
        corrections: list(reader, correction).filter(|corrections| corrections.len() <= MAX_CORRECTIONS)?,
        digest: None,
        wants_move: None,
    })
}

fn correction(reader: &mut Reader<'_>) -> Option<Correction> {
    Some(Correction { address: address(reader)?, kind: one_of(reader, &CORRECTION_KINDS)? })
}

fn put_update(bytes: &mut Bytes, update: &Update) {
    bytes.put(update.session.0.to_be_bytes()).put([update.rank]);
    for field in [update.stamp.0, update.echo.0, update.after.0, update.through.0, update.latest.0] {
        bytes.put(field.to_be_bytes());
    }
    put_address(bytes, update.probe_address).put([update.entries.len() as u8]);
    update.entries.iter().for_each(|entry| put_entry(bytes, entry));
}

fn update(reader: &mut Reader<'_>) -> Option<Update> {
    Some(Update {
        session: Session(reader.u32()?),
        rank: reader.u8()?,
        stamp: Stamp(reader.u64()?),
        echo: Stamp(reader.u64()?),
        after: Version(reader.u64()?),
        through: Version(reader.u64()?),
        latest: Version(reader.u64()?),
        probe_address: optional_address(reader)?,
        entries: list(reader, entry)
            .filter(|entries| entries.iter().map(Entry::size).sum::<usize>() <= MAX_UPDATE_SIZE)?,
    })
}

fn put_entry(bytes: &mut Bytes, entry: &Entry) {
    let (Entry::Address(key, _) | Entry::Member(key, _)) = entry;
    put_address(bytes, Some(*key));
    match entry {
        Entry::Address(_, None) => bytes.put([0]),
        Entry::Address(_, Some(Owner::Unknown)) => bytes.put([1]),
        Entry::Address(_, Some(Owner::Nobody)) => bytes.put([2]),
        Entry::Address(_, Some(Owner::Member(member, session))) => {
            put_address(bytes.put([3]), Some(*member)).put(session.0.to_be_bytes())
        }
        Entry::Address(_, Some(Owner::Releasing(member))) => put_address(bytes.put([4]), Some(*member)),
        Entry::Address(_, Some(Owner::ForeignHost(mac))) => bytes.put([5]).put(mac.0),
        Entry::Member(_, None) => bytes.put([6]),
        Entry::Member(_, Some(info)) => put_info(bytes.put([7]), info),
    };
}

fn entry(reader: &mut Reader<'_>) -> Option<Entry> {
    let key = address(reader)?;
    let owned_by = |owner| Entry::Address(key, Some(owner));
    Some(match reader.u8()? {
        0 => Entry::Address(key, None),
        1 => owned_by(Owner::Unknown),
        2 => owned_by(Owner::Nobody),
        3 => owned_by(Owner::Member(address(reader)?, Session(reader.u32()?))),
        4 => owned_by(Owner::Releasing(address(reader)?)),
        5 => owned_by(Owner::ForeignHost(Mac(reader.array()?))),
        6 => Entry::Member(key, None),
        7 => Entry::Member(key, Some(info(reader)?)),
        _ => return None,
    })
}

fn put_info<'a>(bytes: &'a mut Bytes, MemberInfo { mac, name }: &MemberInfo) -> &'a mut Bytes {
    let name = &name[..name.floor_char_boundary(MAX_NAME_LEN)];
    bytes.put(mac.0).put([name.len() as u8]).put(name)
}

fn info(reader: &mut Reader<'_>) -> Option<MemberInfo> {
    let (mac, len) = (Mac(reader.array()?), reader.u8()?);
    Some(MemberInfo { mac, name: datagram::printable_name(reader.bytes(len.into())?)?.into() })
}

/// Its length and then its bytes, as a table of IPv4 addresses would otherwise take three times the updates.
fn put_address(bytes: &mut Bytes, address: Option<IpAddr>) -> &mut Bytes {
    match address {
        None => bytes.put([0]),
        Some(IpAddr::V4(address)) => bytes.put([4]).put(address.octets()),
        Some(IpAddr::V6(address)) => bytes.put([16]).put(address.octets()),
    }
}

fn optional_address(reader: &mut Reader<'_>) -> Option<Option<IpAddr>> {
    match reader.u8()? {
        0 => Some(None),
        4 => Some(Some(reader.array::<4>()?.into())),
        16 => Some(Some(reader.array::<16>()?.into())),
        _ => None,
    }
}

fn address(reader: &mut Reader<'_>) -> Option<IpAddr> {
    optional_address(reader)?
}

fn list<T>(reader: &mut Reader<'_>, item: impl Fn(&mut Reader<'_>) -> Option<T>) -> Option<Vec<T>> {
    (0..reader.u8()?).map(|_| item(reader)).collect()
}

fn number<T: PartialEq>(values: &[T], value: T) -> u8 {
    values.iter().take_while(|other| **other != value).count() as u8
}

fn one_of<T: Copy>(reader: &mut Reader<'_>, values: &[T]) -> Option<T> {
    values.get(usize::from(reader.u8()?)).copied()
}

#[cfg(test)]
mod tests;
