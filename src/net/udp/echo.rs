//! ICMP echoes, which a peer's kernel answers even while its daemon is stalled. A quorum counts them, and a
//! standby probes with them a holder on another subnet.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use ring::hmac;
use socket2::{Domain, Protocol, Socket, Type};

use super::{ON_LINK, random};
use crate::election::{Event, Stamp};
use crate::net::bpf::{Field, Filter};
use crate::net::sys;
use crate::wire::datagram::MAGIC;
use crate::wire::{Packet, Reader, octets};

const ICMP_HEADER_LEN: usize = 8;
/// vipd's echoes have no IP options.
const IPV4_HEADER_LEN: usize = 20;
const TAG_LEN: usize = 16;

pub struct Echoes {
    socket: Socket,
    group: IpAddr,
    peers: Vec<IpAddr>,
    /// Known to this run alone. A reply must carry its tag, so nobody can invent one or change its stamp.
    key: hmac::Key,
}

impl Echoes {
    pub fn open(group: IpAddr, peers: &[IpAddr]) -> io::Result<Self> {
        let (domain, protocol) =
            if group.is_ipv6() { (Domain::IPV6, Protocol::ICMPV6) } else { (Domain::IPV4, Protocol::ICMPV4) };
        let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
        super::size_buffers(&socket)?;
        super::use_hop_limit(&socket, group.is_ipv6())?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, [(); 4].map(|()| random().to_ne_bytes()).as_flattened());
        let echoes = Self { socket, group, peers: peers.to_vec(), key };

        let payload = (echoes.start() + ICMP_HEADER_LEN) as u32;
        let group_end = u128::from_be_bytes(octets(group)) as u32;
        let tests = [(Field::Word(payload), u32::from_be_bytes(MAGIC)), (Field::Word(payload + 16), group_end)];
        Filter::default().accept_if(&tests).attach(&echoes.socket)?;
        Ok(echoes)
    }

    /// Where ICMP starts in what the socket receives.
    fn start(&self) -> usize {
        if self.group.is_ipv6() { 0 } else { IPV4_HEADER_LEN }
    }

    /// The ICMP types of a request and of a reply.
    fn types(&self) -> (u8, u8) {
        if self.group.is_ipv6() { (128, 129) } else { (8, 0) }
    }

    fn tag(&self, peer: IpAddr, stamp: Stamp) -> [u8; TAG_LEN] {
        let tag = hmac::sign(&self.key, Packet::<24>::default().put(octets(peer)).put(stamp.0.to_be_bytes()));
        std::array::from_fn(|index| tag.as_ref()[index])
    }

    pub fn send(&self, from: IpAddr, to: SocketAddr, stamp: Stamp, confirm: bool) -> io::Result<()> {
        let request = |checksum: u16| {
            let mut packet = Packet::<64>::default();
            packet.put([self.types().0, 0]).put(checksum.to_be_bytes()).put(MAGIC);
            *packet.put(MAGIC).put(octets(self.group)).put(stamp.0.to_be_bytes()).put(self.tag(to.ip(), stamp))
        };
        // The kernel fills in ICMPv6's checksum.
        let checksum = if self.group.is_ipv6() { 0 } else { pnet::util::checksum(&request(0), 1) };
        sys::send_from(&self.socket, &request(checksum), from, to, confirm)
    }

    /// The next [`Event::EchoRequest`] or [`Event::EchoReply`]. Each packet read is taken off `budget`.
    pub fn next(&self, budget: &mut usize) -> Option<Event> {
        let mut buffer = [0; 128];
        loop {
            *budget = budget.checked_sub(1)?;
            let received = sys::receive(&self.socket, &mut buffer).ok()?;
            if let Some(event) = self.interpret(received.from.ip(), received.hop_limit, &buffer[..received.len]) {
                return Some(event);
            }
        }
    }

    fn interpret(&self, from: IpAddr, hop_limit: Option<u8>, bytes: &[u8]) -> Option<Event> {
        let mut reader = Reader(bytes.get(self.start()..)?);
        let [kind, ..] = reader.array::<ICMP_HEADER_LEN>()?;
        if reader.array()? != MAGIC || reader.address()? != self.group || !self.peers.contains(&from) {
            return None;
        }
        let (stamp, tag) = (Stamp(reader.u64()?), u128::from_ne_bytes(reader.array()?));
        match self.types() {
            // A request binds this node's vote, and its tag cannot be checked here.
            (request, _) if kind == request && hop_limit == Some(ON_LINK) => Some(Event::EchoRequest { from }),
            (_, reply) if kind == reply && tag == u128::from_ne_bytes(self.tag(from, stamp)) => {
                Some(Event::EchoReply { from, stamp })
            }
            _ => None,
        }
    }
}

impl AsFd for Echoes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod in_a_namespace {
    use super::*;

    #[test]
    #[ignore = "needs a network namespace: tests/run runs it"]
    fn a_request_counts_only_if_it_has_crossed_no_router() {
        crate::net::sandbox::enter();
        for address in ["127.0.0.1", "::1"].map(|text| text.parse::<IpAddr>().unwrap()) {
            let echoes = Echoes::open(address, &[address]).unwrap();
            let requests_heard = || {
                echoes.send(address, (address, 0).into(), Stamp(1), false).unwrap();
                let started = std::time::Instant::now();
                let mut requests = 0;
                loop {
                    match echoes.next(&mut 8) {
                        Some(Event::EchoReply { .. }) => return requests,
                        Some(_) => requests += 1,
                        None => assert!(started.elapsed().as_secs() < 10, "no reply from {address}"),
                    }
                }
            };
            assert_eq!(requests_heard(), 1, "{address}");
            let socket = &echoes.socket;
            if address.is_ipv6() { socket.set_unicast_hops_v6(254) } else { socket.set_ttl_v4(254) }.unwrap();
            assert_eq!(requests_heard(), 0, "{address}");
        }
    }
}
