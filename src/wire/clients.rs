//! The wire format of the lists of connections that nodes copy to each other.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::datagram::{self, Body, Bytes};
use super::{Reader, octets};
use crate::base::{Connection, Mac};

/// These keep a signed datagram within the smallest IPv6 packet.
pub const MAX_CHANGES: usize = 24;
pub const MAX_ADDRESSES: usize = 64;

const NO_MAC: [u8; 6] = [0; 6];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Datagram {
    /// The next changes to the sender's list. With none, it shows that the list is still current.
    Update(Position, Vec<Change>),
    /// That update has been applied.
    Ack(Position),
    /// The receiver lacks the updates before that one, so the sender must begin a new stream.
    Restart(Position),
    /// The sender has taken these addresses and is waking their clients, so the receiver need not.
    Waking(Vec<IpAddr>),
}

/// An update's place in a stream. A stream begins with an empty list, at sequence number 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub stream: u32,
    pub sequence: u32,
}

impl Position {
    pub fn next(self) -> Self {
        Self { sequence: self.sequence.wrapping_add(1), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Opened(Connection),
    Closed(Connection),
}

/// What stands for the lead VIP in the lists of an election. It differs from the election's own, so the two have
/// queues of their own, and a release that has no lists ignores them.
pub fn group(election: IpAddr) -> IpAddr {
    let bits = u128::from_be_bytes(octets(election));
    Ipv6Addr::from_bits(0x0100_0000_0000_0001 << 64 | u128::from((bits >> 64) as u64 ^ bits as u64)).into()
}

impl Body for Datagram {
    const KIND: u8 = 4;
    const MAX_LEN: usize = datagram::ROOM;

    fn encode(&self, _: IpAddr, bytes: &mut Bytes) {
        match self {
            Self::Update(position, changes) => {
                put_position(bytes.put([1]), *position).put([changes.len() as u8]);
                changes.iter().for_each(|change| put_change(bytes, *change));
            }
            Self::Ack(position) => _ = put_position(bytes.put([2]), *position),
            Self::Restart(position) => _ = put_position(bytes.put([3]), *position),
            Self::Waking(addresses) => {
                bytes.put([4, addresses.len() as u8]);
                addresses.iter().for_each(|address| _ = bytes.put(octets(*address)));
            }
        }
    }

    fn decode(reader: &mut Reader<'_>, _: u8) -> Option<Self> {
        Some(match reader.u8()? {
            1 => Self::Update(position(reader)?, list(reader, MAX_CHANGES, change)?),
            2 => Self::Ack(position(reader)?),
            3 => Self::Restart(position(reader)?),
            4 => Self::Waking(list(reader, MAX_ADDRESSES, |reader| reader.address())?),
            _ => return None,
        })
    }
}

fn put_position(bytes: &mut Bytes, Position { stream, sequence }: Position) -> &mut Bytes {
    bytes.put(stream.to_be_bytes()).put(sequence.to_be_bytes())
}

fn position(reader: &mut Reader<'_>) -> Option<Position> {
    Some(Position { stream: reader.u32()?, sequence: reader.u32()? })
}

fn put_change(bytes: &mut Bytes, change: Change) {
    let (Change::Opened(connection) | Change::Closed(connection)) = change;
    bytes.put([u8::from(matches!(change, Change::Opened(_)))]);
    for end in [connection.server, connection.client] {
        bytes.put(octets(end.ip())).put(end.port().to_be_bytes());
    }
    bytes.put(connection.client_mac.map_or(NO_MAC, |mac| mac.0));
}

fn change(reader: &mut Reader<'_>) -> Option<Change> {
    let kind = [Change::Closed, Change::Opened].get(usize::from(reader.u8()?)).copied()?;
    let mut end = || Some(SocketAddr::new(reader.address()?, reader.u16()?));
    let (server, client, mac) = (end()?, end()?, reader.array()?);
    Some(kind(Connection { server, client, client_mac: (mac != NO_MAC).then_some(Mac(mac)) }))
}

fn list<T>(reader: &mut Reader<'_>, most: usize, item: fn(&mut Reader<'_>) -> Option<T>) -> Option<Vec<T>> {
    let count = reader.u8().filter(|count| usize::from(*count) <= most)?;
    (0..count).map(|_| item(reader)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::election::Node;
    use crate::wire::datagram::{Envelope, Proof, TAG_LEN};

    const POSITION: Position = Position { stream: 0x0a0b_0c0d, sequence: 2 };

    fn connection() -> Connection {
        let connection = Connection::new("192.0.2.100:443".parse().unwrap(), "192.0.2.7:4660".parse().unwrap());
        Connection { client_mac: Some(Mac([2, 0, 0, 0, 0, 7])), ..connection }
    }

    fn body(datagram: &Datagram) -> Vec<u8> {
        let mut bytes = Bytes::default();
        datagram.encode([0; 4].into(), &mut bytes);
        bytes.to_vec()
    }

    #[test]
    fn the_bytes_of_version_1_do_not_change() {
        let mapped = |host| [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 192, 0, 2, host];
        let update = [&[1, 10, 11, 12, 13, 0, 0, 0, 2, 1, 1][..], &mapped(100), &[1, 187], &mapped(7), &[18, 52]];
        let update = [&update.concat()[..], &[2, 0, 0, 0, 0, 7]].concat();
        assert_eq!(body(&Datagram::Update(POSITION, vec![Change::Opened(connection())])), update);
        assert_eq!(body(&Datagram::Ack(POSITION)), [2, 10, 11, 12, 13, 0, 0, 0, 2]);
        assert_eq!(body(&Datagram::Restart(POSITION)), [3, 10, 11, 12, 13, 0, 0, 0, 2]);
        assert_eq!(body(&Datagram::Waking(vec![connection().server.ip()])), [&[4, 1][..], &mapped(100)].concat());
        assert_eq!(group(connection().server.ip()).to_string(), "100::1:0:ffff:c000:264");
    }

    #[test]
    fn the_largest_datagrams_fit_the_smallest_ipv6_packet_and_no_part_of_one_is_read() {
        let address = connection().server.ip();
        let changes = [Change::Opened(connection()), Change::Closed(Connection { client_mac: None, ..connection() })];
        let largest = [
            Datagram::Update(POSITION, changes.repeat(MAX_CHANGES / 2)),
            Datagram::Waking(vec![address; MAX_ADDRESSES]),
        ];
        for datagram in largest {
            let bytes = body(&datagram);
            assert!((0..bytes.len()).all(|len| Datagram::decode(&mut Reader(&bytes[..len]), 0).is_none()));
            let envelope = Envelope {
                group: group(address),
                from: Node { address, mac: Mac([2; 6]) },
                to: address,
                name: "",
                digests: Default::default(),
                other_macs: Default::default(),
                proof: Some(Proof::default()),
                datagram: Some(datagram),
            };
            let signed = *envelope.encode().put([0; TAG_LEN]);
            assert!(signed.len() <= 1280 - 48);
            assert_eq!(Envelope::decode(&signed), Some(envelope));
        }
        let too_many = body(&Datagram::Waking(vec![address; MAX_ADDRESSES + 1]));
        assert_eq!(Datagram::decode(&mut Reader(&too_many), 0), None);
    }
}
