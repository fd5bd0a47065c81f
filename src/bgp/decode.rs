//! Reads the little that an announce-only speaker needs from a router's messages.
//!
//! The codec crate is not used here. It would build every route of a full table only for vipd to drop it, and a
//! capability that it misreads takes the following ones with it.

use std::net::Ipv4Addr;

use super::error::Notification;
use crate::base::Family;

pub const HEADER: usize = 19;
pub const MAX_MESSAGE: usize = 4096;

/// Reads an AFI, a reserved byte and a SAFI. Only unicast counts.
fn read_family(bytes: &[u8]) -> Option<Family> {
    match bytes {
        [0, 1, _, 1] => Some(Family::V4),
        [0, 2, _, 1] => Some(Family::V6),
        _ => None,
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    Open(Open),
    /// Its routes are never looked at.
    Update,
    Notification(Notification),
    Keepalive,
    /// The family to send again, if it is a request, and for one that vipd has.
    Refresh(Option<Family>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Open {
    pub asn: u32,
    pub hold_seconds: u16,
    pub router_id: Ipv4Addr,
    pub four_octet_as: bool,
    pub families: Vec<Family>,
    /// It takes IPv4 routes with an IPv6 next hop (RFC 8950).
    pub extended_next_hop: bool,
}

/// Takes the first message off `input`, or nothing if it has not all arrived. The error is what to tell the router.
pub fn message(input: &mut &[u8]) -> Result<Option<Message>, Notification> {
    let Some(&[ref marker @ .., high, low, kind]) = input.first_chunk::<HEADER>() else { return Ok(None) };
    if *marker != [0xff; 16] {
        return Err(Notification::new(1, 1, &[]));
    }
    let length = usize::from(u16::from_be_bytes([high, low]));
    let lengths = match kind {
        1 => 29..=MAX_MESSAGE,
        2 | 5 => 23..=MAX_MESSAGE,
        3 => 21..=MAX_MESSAGE,
        4 => HEADER..=HEADER,
        _ => return Err(Notification::new(1, 3, &[kind])),
    };
    if !lengths.contains(&length) {
        return Err(Notification::new(1, 2, &[high, low]));
    }
    let Some(whole) = input.split_off(..length) else { return Ok(None) };
    Ok(Some(match (kind, &whole[HEADER..]) {
        (1, body) => Message::Open(open(body)?),
        (2, body) => update(body).ok_or(Notification::new(3, 1, &[]))?,
        (3, [code, subcode, data @ ..]) => Message::Notification(Notification::new(*code, *subcode, data)),
        (5, body) => Message::Refresh(read_family(&body[..4]).filter(|_| body[2] == 0)),
        _ => Message::Keepalive,
    }))
}

/// The two lengths must fit the message (RFC 7606 section 4). Other errors affect only the routes, which vipd drops.
fn update(mut body: &[u8]) -> Option<Message> {
    counted(&mut body, 2)?;
    counted(&mut body, 2)?;
    Some(Message::Update)
}

fn open(body: &[u8]) -> Result<Open, Notification> {
    let error = |subcode| Notification::new(2, subcode, &[]);
    let (&[version, as_high, as_low, hold_high, hold_low, id @ ..], rest) =
        body.split_first_chunk::<9>().ok_or(error(0))?;
    if version != 4 {
        return Err(Notification::new(2, 1, &[0, 4]));
    }
    let mut open = Open {
        asn: u16::from_be_bytes([as_high, as_low]).into(),
        hold_seconds: u16::from_be_bytes([hold_high, hold_low]),
        router_id: id.into(),
        four_octet_as: false,
        families: Vec::new(),
        extended_next_hop: false,
    };
    // RFC 9072 widens the lengths of the parameters.
    let (mut rest, width) = match rest {
        [1..=255, 255, wide @ ..] => (wide, 2),
        _ => (rest, 1),
    };
    let mut parameters = counted(&mut rest, width).filter(|_| rest.is_empty()).ok_or(error(0))?;
    let mut multiprotocol = false;
    while let Some(&kind) = parameters.split_off_first() {
        let mut capabilities = counted(&mut parameters, width).ok_or(error(0))?;
        if kind != 2 {
            return Err(error(4));
        }
        while let Some(&code) = capabilities.split_off_first() {
            match (code, counted(&mut capabilities, 1).ok_or(error(0))?) {
                (1, family) => {
                    multiprotocol = true;
                    open.families.extend(read_family(family));
                }
                (5, triples) => open.extended_next_hop |= triples.chunks(6).any(|triple| triple == [0, 1, 0, 1, 0, 2]),
                (65, asn) => {
                    open.asn = u32::from_be_bytes(asn.try_into().map_err(|_| error(0))?);
                    open.four_octet_as = true;
                }
                _ => {}
            }
        }
    }
    if !multiprotocol {
        open.families.push(Family::V4);
    }
    match open {
        Open { asn: 0, .. } => Err(error(2)),
        Open { router_id: Ipv4Addr::UNSPECIFIED, .. } => Err(error(3)),
        Open { hold_seconds: 1 | 2, .. } => Err(error(6)),
        _ => Ok(open),
    }
}

/// Takes a length of `width` bytes, and then that many bytes.
fn counted<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = input.split_off(..width)?.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
    input.split_off(..length)
}
