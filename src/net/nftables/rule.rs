//! A rule: conditions, and then what to do with a packet that meets them all.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::octets;
use crate::base::Family;
use crate::net::attributes::Attributes;

/// The first of the registers of four bytes. A longer value runs on into the next ones.
pub(super) const REGISTER: u32 = libc::NFT_REG32_00 as u32;
const LOOPBACK_INDEX: u32 = 1;

/// Something that a rule can read from a packet.
#[derive(Clone, Copy)]
pub enum Field {
    Family,
    /// The index of the link that it came in on, in the host's byte order.
    Link,
    /// The same for the link that it leaves by.
    OutputLink,
    /// Whether it is for this host, or is a broadcast or a multicast.
    PacketType,
    Protocol,
    /// These three only after [`Rule::family`].
    Source(Family),
    Destination(Family),
    /// That of the connection's first packet, before any translation.
    OriginalDestination(Family),
    SourcePort,
    DestinationPort,
}

impl Field {
    pub(super) fn len(self) -> u32 {
        match self {
            Self::Family | Self::PacketType | Self::Protocol => 1,
            Self::SourcePort | Self::DestinationPort => 2,
            Self::Link | Self::OutputLink | Self::Source(Family::V4) | Self::Destination(Family::V4) => 4,
            Self::Source(Family::V6) | Self::Destination(Family::V6) => 16,
            Self::OriginalDestination(family) => Self::Destination(family).len(),
        }
    }

    /// The kernel only keeps this. It tells `nft list` how to print a set.
    pub(super) fn data_type(self) -> u32 {
        match self {
            Self::Family => 2,
            Self::Source(Family::V4) | Self::Destination(Family::V4) => 7,
            Self::Source(Family::V6) | Self::Destination(Family::V6) => 8,
            Self::OriginalDestination(family) => Self::Destination(family).data_type(),
            Self::Protocol => 12,
            Self::SourcePort | Self::DestinationPort => 13,
            Self::Link | Self::OutputLink => 20,
            Self::PacketType => 31,
        }
    }
}

#[derive(Default)]
pub struct Rule(Attributes);

/// Conditions.
impl Rule {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn family(self, family: Family) -> Self {
        self.with(Field::Family, &[protocol_family(family)])
    }

    pub fn protocol(self, protocol: i32) -> Self {
        self.with(Field::Protocol, &[protocol as u8])
    }

    pub fn destination(self, address: IpAddr) -> Self {
        let family = Family::of(address);
        self.family(family).with(Field::Destination(family), &octets(address))
    }

    pub fn on_loopback(self, link: Field) -> Self {
        self.with(link, &LOOPBACK_INDEX.to_ne_bytes())
    }

    pub fn with(self, field: Field, value: &[u8]) -> Self {
        self.load(field, REGISTER).equals(value)
    }

    pub fn in_set(self, set: &str, key: &[Field]) -> Self {
        self.lookup(set, key, 0)
    }

    /// Like [`Rule::in_set`], it is not met by a packet that lacks one of the fields.
    pub fn not_in_set(self, set: &str, key: &[Field]) -> Self {
        self.lookup(set, key, libc::NFT_LOOKUP_F_INV)
    }

    fn lookup(mut self, set: &str, key: &[Field], flags: i32) -> Self {
        let [name, source, lookup_flags] = [1, 2, 5];
        let mut register = REGISTER;
        for field in key {
            self = self.load(*field, register);
            register += field.len().div_ceil(4);
        }
        self.then(
            "lookup",
            Attributes::new().text(name, set).number(source, REGISTER).number(lookup_flags, flags as u32),
        )
    }

    /// The destination is one of this node's addresses at this moment.
    pub fn for_this_node(self) -> Self {
        const DESTINATION: u32 = 2;
        self.has_local_end(DESTINATION)
    }

    /// The source is.
    pub fn of_this_node(self) -> Self {
        const SOURCE: u32 = 1;
        self.has_local_end(SOURCE)
    }

    fn has_local_end(self, end: u32) -> Self {
        let [register, result, flags] = [1, 2, 3];
        let address_type = 3;
        let fib = Attributes::new().number(register, REGISTER).number(result, address_type);
        self.then("fib", fib.number(flags, end)).equals(&u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    /// It travels towards the end that opened its connection.
    pub fn reply(self) -> Self {
        let [register, key] = [1, 2];
        let direction = Attributes::new().number(register, REGISTER).number(key, libc::NFT_CT_DIRECTION as u32);
        self.then("ct", direction).equals(&[1])
    }
}

/// Actions.
impl Rule {
    pub fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT, None)
    }

    pub fn discard(self) -> Self {
        self.verdict(libc::NF_DROP, None)
    }

    pub fn go_to(self, chain: &str) -> Self {
        self.verdict(libc::NFT_GOTO, Some(chain))
    }

    /// Puts the packet's `key` in the set, or keeps it there, for this long from now. `nft` could not read a constant
    /// key back.
    pub fn refresh(self, set: &str, key: Field, lifetime: Duration) -> Self {
        let [name, operation, source, timeout] = [1, 3, 4, 6];
        let update = Attributes::new().text(name, set).number(operation, libc::NFT_DYNSET_OP_UPDATE as u32);
        let update = update.number(source, REGISTER).bytes(timeout, &(lifetime.as_millis() as u64).to_be_bytes());
        self.load(key, REGISTER).then("dynset", update)
    }

    /// Takes the packet's `key` out of the set, if it is there.
    pub fn remove(self, set: &str, key: Field) -> Self {
        const DELETE: u32 = 2;
        let [name, operation, source] = [1, 3, 4];
        let delete = Attributes::new().text(name, set).number(operation, DELETE).number(source, REGISTER);
        self.load(key, REGISTER).then("dynset", delete)
    }

    /// Gives the packet, unchanged, to the transparent socket that listens there. If none does, it goes its usual way.
    pub fn divert(self, to: SocketAddr) -> Self {
        let [family, address, port] = [1, 2, 3];
        let port_register = REGISTER + 4;
        let tproxy = Attributes::new().number(family, protocol_family(Family::of(to.ip())).into());
        self.constant(REGISTER, &octets(to.ip()))
            .constant(port_register, &to.port().to_be_bytes())
            .then("tproxy", tproxy.number(address, REGISTER).number(port, port_register))
    }
}

/// The kernel's expressions.
impl Rule {
    pub(super) fn into_expressions(self) -> Attributes {
        self.0
    }

    pub(super) fn load(self, field: Field, register: u32) -> Self {
        let [destination, key, direction, base, offset, len] = [1, 2, 3, 2, 3, 4];
        let load = || Attributes::new().number(destination, register);
        let meta = |which: i32| ("meta", load().number(key, which as u32));
        let payload = |header: i32, at| {
            ("payload", load().number(base, header as u32).number(offset, at).number(len, field.len()))
        };
        let (name, data) = match field {
            Field::Family => meta(libc::NFT_META_NFPROTO),
            Field::Link => meta(libc::NFT_META_IIF),
            Field::OutputLink => meta(libc::NFT_META_OIF),
            Field::PacketType => meta(libc::NFT_META_PKTTYPE),
            Field::Protocol => meta(libc::NFT_META_L4PROTO),
            Field::Source(Family::V4) => payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 12),
            Field::Source(Family::V6) => payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 8),
            Field::Destination(Family::V4) => payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 16),
            Field::Destination(Family::V6) => payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 24),
            Field::OriginalDestination(family) => {
                let which = if family == Family::V4 { libc::NFT_CT_DST_IP } else { libc::NFT_CT_DST_IP6 };
                ("ct", load().number(key, which as u32).bytes(direction, &[0]))
            }
            Field::SourcePort => payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 0),
            Field::DestinationPort => payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2),
        };
        self.then(name, data)
    }

    pub(super) fn equals(self, value: &[u8]) -> Self {
        let [source, operation, data] = [1, 2, 3];
        let comparison = Attributes::new().number(source, REGISTER).number(operation, libc::NFT_CMP_EQ as u32);
        self.then("cmp", comparison.value(data, value))
    }

    pub(super) fn constant(self, register: u32, value: &[u8]) -> Self {
        let [destination, data] = [1, 2];
        self.then("immediate", Attributes::new().number(destination, register).value(data, value))
    }

    fn verdict(self, verdict: i32, chain: Option<&str>) -> Self {
        let [destination, data, data_verdict, code, chain_name] = [1, 2, 2, 1, 2];
        let mut verdict = Attributes::new().number(code, verdict as u32);
        if let Some(chain) = chain {
            verdict = verdict.text(chain_name, chain);
        }
        let verdict = Attributes::new().nested(data_verdict, verdict);
        self.then(
            "immediate",
            Attributes::new().number(destination, libc::NFT_REG_VERDICT as u32).nested(data, verdict),
        )
    }

    pub(super) fn then(self, expression: &str, attributes: Attributes) -> Self {
        let [name, data] = [1, 2];
        Self(self.0.item(Attributes::new().text(name, expression).nested(data, attributes)))
    }
}

pub(super) fn protocol_family(family: Family) -> u8 {
    (if family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }) as u8
}
