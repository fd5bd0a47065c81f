//! What the nodes that share Services' addresses tell each other: a beacon in 24 bytes, and the body of a datagram.

use std::net::{IpAddr, Ipv6Addr};

use super::datagram::{self, Body, Bytes, MAX_NAME_LEN};
use super::{Packet, Reader, marker};
use crate::base::Mac;
use crate::election::Stamp;
use crate::election::assign::{
    Beacon, Datagram, Fitness, Keeper, MAX_REMARKS, PAGE_SIZE, Page, Profile, Remark, Report, Row, Session, Standing,
    Version,
};

/// Like a marker's, these read as a locally administered unicast address in ARP's target MAC field.
pub const MAGIC: [u8; 2] = *b"vs";
/// Later versions keep this layout and only add to it, so every version is read as this one.
const VERSION: u8 = 1;

/// A value's number on the wire is its position here.
const FITNESSES: [Fitness; 5] = [Fitness::Leaving, Fitness::Starting, Fitness::Drained, Fitness::Blind, Fitness::Fit];
const REMARKS: [Remark; 3] = [Remark::Held, Remark::Lacking, Remark::Refused];

const HAS_ECHO: u8 = 1 << 0;
const WANTS_REBALANCE: u8 = 1 << 1;

/// Tells the clusters on one link apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Realm(pub u64);

impl Realm {
    /// What stands for the lead VIP in a datagram. It is in 100::/64, which RFC 6666 sets aside to be discarded.
    pub fn group(self) -> IpAddr {
        Ipv6Addr::from_bits(0x100 << 112 | u128::from(self.0)).into()
    }
}

/// A beacon as it goes in a frame, in place of a group's marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sign {
    pub realm: Realm,
    /// Where the sender receives datagrams.
    pub port: u16,
    pub beacon: Beacon,
}

impl Sign {
    pub fn encode(&self) -> [u8; marker::LEN] {
        let (kind, first, second) = match self.beacon {
            Beacon::Presence(Standing { followers, serving_for }) => (1, followers, serving_for),
            Beacon::Claim(fitness) => (2, number(&FITNESSES, fitness).into(), 0),
            Beacon::Objection => (3, 0, 0),
            Beacon::Resigned => (4, 0, 0),
            Beacon::AnnounceAgain => (5, 0, 0),
            Beacon::WitnessGone => (6, 0, 0),
            Beacon::Isolated => (7, 0, 0),
        };
        let mut packet = Packet::<{ marker::LEN }>::default();
        packet.put(MAGIC).put([VERSION]).put(self.realm.0.to_be_bytes()).put(self.port.to_be_bytes());
        packet.put([kind]).put(u16::to_be_bytes(first)).put(u16::to_be_bytes(second)).bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        if reader.array()? != MAGIC || reader.u8()? < VERSION {
            return None;
        }
        let (realm, port) = (Realm(reader.u64()?), reader.u16()?);
        let beacon = match (reader.u8()?, reader.u16()?, reader.u16()?) {
            (1, followers, serving_for) => Beacon::Presence(Standing { followers, serving_for }),
            (2, fitness, _) => Beacon::Claim(*FITNESSES.get(usize::from(fitness))?),
            (3, ..) => Beacon::Objection,
            (4, ..) => Beacon::Resigned,
            (5, ..) => Beacon::AnnounceAgain,
            (6, ..) => Beacon::WitnessGone,
            (7, ..) => Beacon::Isolated,
            _ => return None,
        };
        Some(Self { realm, port, beacon })
    }
}

impl Body for Datagram {
    const KIND: u8 = 3;
    const MAX_LEN: usize = datagram::ROOM;

    fn encode(&self, _: IpAddr, bytes: &mut Bytes) {
        match self {
            Self::Report(report) => put_report(bytes.put([1]), report),
            Self::Page(page) => put_page(bytes.put([2]), page),
            Self::Unknown(session) => _ = bytes.put([3]).put(session.0.to_be_bytes()),
        }
    }

    fn decode(reader: &mut Reader<'_>, _: u8) -> Option<Self> {
        match reader.u8()? {
            1 => report(reader).map(Self::Report),
            2 => page(reader).map(Self::Page),
            3 => reader.u32().map(Session).map(Self::Unknown),
            _ => None,
        }
    }
}

fn put_report(bytes: &mut Bytes, report: &Report) {
    let has_echo = if report.echo.is_some() { HAS_ECHO } else { 0 };
    let wants_rebalance = if report.wants_rebalance { WANTS_REBALANCE } else { 0 };
    bytes.put(report.session.0.to_be_bytes()).put([has_echo | wants_rebalance, number(&FITNESSES, report.fitness)]);
    for field in [report.stamp.0, report.echo.map_or(0, |echo| echo.0), report.copied.0, report.obeyed.0] {
        bytes.put(field.to_be_bytes());
    }
    put_profile(put_address(bytes, report.witness), &report.profile);
    let remarks = &report.remarks[..report.remarks.len().min(MAX_REMARKS)];
    bytes.put([remarks.len() as u8]);
    for &(address, remark) in remarks {
        put_address(bytes, Some(address)).put([number(&REMARKS, remark)]);
    }
}

fn report(reader: &mut Reader<'_>) -> Option<Report> {
    let (session, flags, fitness) = (Session(reader.u32()?), reader.u8()?, one_of(reader, &FITNESSES)?);
    Some(Report {
        session,
        fitness,
        wants_rebalance: flags & WANTS_REBALANCE != 0,
        stamp: Stamp(reader.u64()?),
        echo: Some(Stamp(reader.u64()?)).filter(|_| flags & HAS_ECHO != 0),
        copied: Version(reader.u64()?),
        obeyed: Version(reader.u64()?),
        witness: optional_address(reader)?,
        profile: profile(reader)?,
        remarks: list(reader, |reader| Some((address(reader)?, one_of(reader, &REMARKS)?)))
            .filter(|remarks| remarks.len() <= MAX_REMARKS)?,
    })
}

fn put_page(bytes: &mut Bytes, page: &Page) {
    bytes.put(page.session.0.to_be_bytes()).put([page.place]);
    for field in [page.stamp.0, page.echo.0, page.after.0, page.through.0, page.latest.0] {
        bytes.put(field.to_be_bytes());
    }
    put_address(bytes, page.witness).put([page.rows.len() as u8]);
    page.rows.iter().for_each(|row| put_row(bytes, row));
}

fn page(reader: &mut Reader<'_>) -> Option<Page> {
    Some(Page {
        session: Session(reader.u32()?),
        place: reader.u8()?,
        stamp: Stamp(reader.u64()?),
        echo: Stamp(reader.u64()?),
        after: Version(reader.u64()?),
        through: Version(reader.u64()?),
        latest: Version(reader.u64()?),
        witness: optional_address(reader)?,
        rows: list(reader, row).filter(|rows| rows.iter().map(Row::size).sum::<usize>() <= PAGE_SIZE)?,
    })
}

fn put_row(bytes: &mut Bytes, row: &Row) {
    let (Row::Address(key, _) | Row::Member(key, _)) = row;
    put_address(bytes, Some(*key));
    match row {
        Row::Address(_, None) => bytes.put([0]),
        Row::Address(_, Some(Keeper::Unknown)) => bytes.put([1]),
        Row::Address(_, Some(Keeper::Nobody)) => bytes.put([2]),
        Row::Address(_, Some(Keeper::Member(member, session))) => {
            put_address(bytes.put([3]), Some(*member)).put(session.0.to_be_bytes())
        }
        Row::Address(_, Some(Keeper::Leaving(member))) => put_address(bytes.put([4]), Some(*member)),
        Row::Address(_, Some(Keeper::Stranger(mac))) => bytes.put([5]).put(mac.0),
        Row::Member(_, None) => bytes.put([6]),
        Row::Member(_, Some(profile)) => put_profile(bytes.put([7]), profile),
    };
}

fn row(reader: &mut Reader<'_>) -> Option<Row> {
    let key = address(reader)?;
    let kept_by = |keeper| Row::Address(key, Some(keeper));
    Some(match reader.u8()? {
        0 => Row::Address(key, None),
        1 => kept_by(Keeper::Unknown),
        2 => kept_by(Keeper::Nobody),
        3 => kept_by(Keeper::Member(address(reader)?, Session(reader.u32()?))),
        4 => kept_by(Keeper::Leaving(address(reader)?)),
        5 => kept_by(Keeper::Stranger(Mac(reader.array()?))),
        6 => Row::Member(key, None),
        7 => Row::Member(key, Some(profile(reader)?)),
        _ => return None,
    })
}

fn put_profile<'a>(bytes: &'a mut Bytes, Profile { mac, name }: &Profile) -> &'a mut Bytes {
    let name = &name[..name.floor_char_boundary(MAX_NAME_LEN)];
    bytes.put(mac.0).put([name.len() as u8]).put(name)
}

fn profile(reader: &mut Reader<'_>) -> Option<Profile> {
    let (mac, len) = (Mac(reader.array()?), reader.u8()?);
    Some(Profile { mac, name: datagram::printable_name(reader.bytes(len.into())?)?.into() })
}

/// Its length and then its bytes, as a ledger of IPv4 addresses would otherwise take three times the pages.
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
