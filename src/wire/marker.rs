//! A [`Message`] in 24 bytes, which is all the room that a minimum-size ARP frame has to spare. A node with more to
//! say than a group on one link needs adds an [`Extension`].

use std::net::IpAddr;

use super::{Packet, Reader, octets};
use crate::base::Mac;
use crate::election::{LinkReport, LinkSet, Message, Node, Note, Readiness, Report, Role, Shortfall, Tag, Ticket};

pub const LEN: usize = 24;
/// With an extension.
pub const MAX_LEN: usize = 70;
const EXTENSION_MAGIC: [u8; 2] = *b"vx";
/// In ARP's target MAC field, these read as a locally administered unicast address.
pub const MAGIC: [u8; 2] = *b"vd";
/// Where the group is, for socket filters.
pub const GROUP_OFFSET: u32 = 3;
/// Later versions keep this layout and only add to it, so every version is read as this one.
const VERSION: u8 = 1;

const READINESS_SHIFT: u16 = 2;
const DRAINED: u16 = 1 << 4;
const ABLE: u16 = 1 << 5;
const WANTS: u16 = 1 << 6;
const SEES_HOLDER: u16 = 1 << 7;
const HAS_QUORUM: u16 = 1 << 8;
const HAS_LEASE_TERM: u16 = 1 << 9;
const HAS_SUCCESSOR: u16 = 1 << 10;
const DEAF: u16 = 1 << 11;
const UNREACHABLE: u16 = 1 << 12;
const SLOWDOWN_SHIFT: u16 = 13;

const HAS_ROUND: u8 = 1 << 0;
const UNCONFIGURED: u8 = 1 << 1;

/// Distinguishes the groups on one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupId(pub u16);

impl GroupId {
    /// The CRC-16 of the lead VIP. Unlike a hash, it differs for any two VIPs in one IPv4 /16 or IPv6 /112.
    pub fn of(lead: IpAddr) -> Self {
        let shift = |crc: u16, _| if crc & 0x8000 == 0 { crc << 1 } else { (crc << 1) ^ 0x1021 };
        Self(octets(lead).into_iter().fold(0xffff, |crc, byte| (0..8).fold(crc ^ (u16::from(byte) << 8), shift)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub group: GroupId,
    pub message: Message,
    /// Without one, the message's [`LinkReport`] is not sent, and the frame's own source names the sender.
    pub extension: Option<Extension>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extension {
    pub sender: Node,
    /// A host on the frame's link that is not a vipd node (rule 14).
    pub witness: Option<IpAddr>,
}

impl Marker {
    pub fn new(group: GroupId, message: Message) -> Self {
        Self { group, message, extension: None }
    }

    pub fn encode_with_extension(&self) -> Packet<MAX_LEN> {
        let mut packet = Packet::default();
        packet.put(self.encode());
        if let Some(Extension { sender, witness }) = self.extension {
            packet.put(EXTENSION_MAGIC).put(octets(sender.address)).put(sender.mac.0);
            packet.put(encode_links(self.message.report.links)).put(witness.map(octets).unwrap_or_default());
        }
        packet
    }

    pub fn encode(&self) -> [u8; LEN] {
        let report = &self.message.report;
        let (note, argument) = match self.message.note {
            None => (0, 0),
            Some(Note::Offer(Ticket(ticket))) => (1, ticket),
            Some(Note::Accept(Ticket(ticket))) => (2, ticket),
            Some(Note::Go(Ticket(ticket))) => (3, ticket),
            Some(Note::Move(None)) => (4, 0),
            Some(Note::Move(Some(Tag(tag)))) => (5, tag),
            Some(Note::AnnounceAgain) => (6, 0),
            Some(Note::Unanswered) => (7, 0),
            Some(Note::Answered) => (8, 0),
            Some(Note::SecondHolder) => (9, 0),
        };
        let mut packet = Packet::<LEN>::default();
        packet
            .put(MAGIC)
            .put([VERSION])
            .put(self.group.0.to_be_bytes())
            .put(flags(report).to_be_bytes())
            .put([report.priority])
            .put(report.serving_for.to_be_bytes())
            .put(report.lease_term.unwrap_or(0).to_be_bytes())
            .put([report.steady_for, report.passed_ago])
            .put(report.successor.map_or(0, |successor| successor.0).to_be_bytes())
            .put([note])
            .put(argument.to_be_bytes())
            .put(report.instance.to_be_bytes())
            .put([report.epoch]);
        packet.bytes
    }

    /// Ignores what a later version may add: more bytes, more flags and more kinds of note.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        if reader.array()? != MAGIC || reader.u8()? < VERSION {
            return None;
        }
        let group = GroupId(reader.u16()?);
        let flags = reader.u16()?;
        let has = |flag| flags & flag != 0;
        let (priority, serving_for, lease_term) = (reader.u8()?, reader.u16()?, reader.u32()?);
        let (steady_for, passed_ago, successor) = (reader.u8()?, reader.u8()?, reader.u16()?);
        let note = match (reader.u8()?, reader.u16()?) {
            (1, ticket) => Some(Note::Offer(Ticket(ticket))),
            (2, ticket) => Some(Note::Accept(Ticket(ticket))),
            (3, ticket) => Some(Note::Go(Ticket(ticket))),
            (4, _) => Some(Note::Move(None)),
            (5, tag) => Some(Note::Move(Some(Tag(tag)))),
            (6, _) => Some(Note::AnnounceAgain),
            (7, _) => Some(Note::Unanswered),
            (8, _) => Some(Note::Answered),
            (9, _) => Some(Note::SecondHolder),
            _ => None,
        };
        let mut report = Report {
            instance: reader.u16()?,
            epoch: reader.u8()?,
            role: *[Role::Standby, Role::Claimant, Role::Holder].get(usize::from(flags & 3))?,
            readiness: *[Readiness::Failed, Readiness::Unsure, Readiness::Ready]
                .get(usize::from((flags >> READINESS_SHIFT) & 3))?,
            priority,
            drained: has(DRAINED),
            able: has(ABLE),
            wants: has(WANTS),
            sees_holder: has(SEES_HOLDER),
            has_quorum: has(HAS_QUORUM),
            deaf: has(DEAF),
            unreachable: has(UNREACHABLE),
            steady_for,
            passed_ago,
            serving_for,
            lease_term: has(HAS_LEASE_TERM).then_some(lease_term),
            successor: has(HAS_SUCCESSOR).then_some(Tag(successor)),
            slowdown: (flags >> SLOWDOWN_SHIFT) as u8,
            links: LinkReport::default(),
        };
        let (extension, links) = decode_extension(&mut reader).unzip();
        report.links = links.unwrap_or_default();
        Some(Self { group, message: Message { report, note }, extension })
    }
}

fn decode_extension(reader: &mut Reader<'_>) -> Option<(Extension, LinkReport)> {
    if reader.array()? != EXTENSION_MAGIC {
        return None;
    }
    let (sender, links) = (Node { address: reader.address()?, mac: Mac(reader.array()?) }, decode_links(reader)?);
    let witness = Some(reader.address()?).filter(|witness| !witness.is_unspecified());
    Some((Extension { sender, witness }, links))
}

pub(super) fn encode_links(LinkReport { round, down, unheard, shortfall }: LinkReport) -> [u8; 6] {
    let flags = if round.is_some() { HAS_ROUND } else { 0 } | if shortfall.unconfigured { UNCONFIGURED } else { 0 };
    let [high, low] = shortfall.vips.to_be_bytes();
    [flags, round.unwrap_or(0), down.0, unheard.0, high, low]
}

pub(super) fn decode_links(reader: &mut Reader<'_>) -> Option<LinkReport> {
    let [flags, round, down, unheard] = reader.array()?;
    Some(LinkReport {
        round: (flags & HAS_ROUND != 0).then_some(round),
        down: LinkSet(down),
        unheard: LinkSet(unheard),
        shortfall: Shortfall { vips: reader.u16()?, unconfigured: flags & UNCONFIGURED != 0 },
    })
}

fn flags(report: &Report) -> u16 {
    let role = match report.role {
        Role::Standby => 0,
        Role::Claimant => 1,
        Role::Holder => 2,
    };
    let readiness = match report.readiness {
        Readiness::Failed => 0,
        Readiness::Unsure => 1,
        Readiness::Ready => 2,
    };
    let bits = [
        (DRAINED, report.drained),
        (ABLE, report.able),
        (WANTS, report.wants),
        (SEES_HOLDER, report.sees_holder),
        (HAS_QUORUM, report.has_quorum),
        (HAS_LEASE_TERM, report.lease_term.is_some()),
        (HAS_SUCCESSOR, report.successor.is_some()),
        (DEAF, report.deaf),
        (UNREACHABLE, report.unreachable),
    ];
    let bits: u16 = bits.into_iter().filter_map(|(bit, set)| set.then_some(bit)).sum();
    role | (readiness << READINESS_SHIFT) | bits | (u16::from(report.slowdown) << SLOWDOWN_SHIFT)
}
