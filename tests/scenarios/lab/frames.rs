//! ARP and NDP frames, and a socket for them. None of this is shared with vipd, so that it checks vipd independently.

use std::io::IoSliceMut;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::socket::{self, ControlMessageOwned, LinkAddr, MsgFlags, sockopt};
use nix::sys::time::TimeSpec;
use pnet::packet::ip::IpNextHeaderProtocols::Icmpv6;
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::{Host, MacAddr};

const ARP: [u8; 2] = [0x08, 0x06];
const IPV6: [u8; 2] = [0x86, 0xdd];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An ARP request or a neighbour solicitation.
    Question,
    /// An ARP reply or a neighbour advertisement.
    Answer,
}

/// An ARP or NDP frame.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// When the kernel saw it, however late it was read.
    pub at: Instant,
    pub from: MacAddr,
    pub to: MacAddr,
    pub kind: Kind,
    /// The address asked or answered for.
    pub subject: IpAddr,
    /// The address of whoever asks, or is answered.
    pub requester: IpAddr,
}

impl Frame {
    fn parse(at: Instant, bytes: &[u8]) -> Option<Self> {
        fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
            bytes.get(offset..)?.first_chunk().copied()
        }
        let v4 = |offset| field::<4>(bytes, offset).map(IpAddr::from);
        let v6 = |offset| field::<16>(bytes, offset).map(IpAddr::from);
        let (kind, subject, requester) = match (field(bytes, 12)?, field(bytes, 20)?, bytes.get(54)) {
            (ARP, [0, 1], _) => (Kind::Question, v4(38)?, v4(28)?),
            (ARP, [0, 2], _) => (Kind::Answer, v4(28)?, v4(38)?),
            (IPV6, [58, _], Some(135)) => (Kind::Question, v6(62)?, v6(22)?),
            (IPV6, [58, _], Some(136)) => (Kind::Answer, v6(62)?, v6(38)?),
            _ => return None,
        };
        Some(Self {
            at,
            to: field::<6>(bytes, 0)?.into(),
            from: field::<6>(bytes, 6)?.into(),
            kind,
            subject,
            requester,
        })
    }

    /// Gratuitous ARP of either form, or an unsolicited advertisement.
    pub fn announces(&self, vip: IpAddr) -> bool {
        self.subject == vip && self.to.is_multicast() && (self.kind == Kind::Answer || self.requester == vip)
    }

    /// The bytes of the answer to this ARP request, from the host with this MAC.
    pub fn arp_reply(&self, from: MacAddr) -> Vec<u8> {
        let (IpAddr::V4(subject), IpAddr::V4(requester)) = (self.subject, self.requester) else { panic!("not ARP") };
        let (from, to, reply) = (from.octets(), self.from.octets(), [0, 1, 8, 0, 6, 4, 0, 2]);
        [&to[..], &from, &ARP, &reply, &from, &subject.octets(), &to, &requester.octets()].concat()
    }

    /// The bytes of a question to the whole link.
    pub fn question(from: MacAddr, requester: IpAddr, subject: IpAddr) -> Vec<u8> {
        let from = from.octets();
        match (requester, subject) {
            (IpAddr::V4(requester), IpAddr::V4(subject)) => {
                let request = [0, 1, 8, 0, 6, 4, 0, 1];
                [&[0xff; 6][..], &from, &ARP, &request, &from, &requester.octets(), &[0; 6], &subject.octets()].concat()
            }
            (IpAddr::V6(requester), IpAddr::V6(subject)) => {
                // To all nodes: a holder announces after an ordinary solicitation, which would hide a missed one.
                let mut icmp = [&[135, 0, 0, 0, 0, 0, 0, 0][..], &subject.octets(), &[1, 1], &from].concat();
                let [source, destination] = [requester, ALL_NODES].map(|address| address.octets().into());
                let checksum = pnet::util::ipv6_checksum(&icmp, 1, &[], &source, &destination, Icmpv6);
                icmp[2..4].copy_from_slice(&checksum.to_be_bytes());
                let header = [0x60, 0, 0, 0, 0, icmp.len() as u8, 58, 255];
                let to = [0x33, 0x33, 0, 0, 0, 1];
                [&to[..], &from, &IPV6, &header, &requester.octets(), &ALL_NODES.octets(), &icmp].concat()
            }
            _ => panic!("{requester} cannot ask for {subject}"),
        }
    }
}

/// A packet socket that sends any frame, and receives the ARP and NDP frames that arrive.
pub struct PacketSocket(Socket);

impl PacketSocket {
    pub fn on_link(host: &Host, link: &str) -> Self {
        let wire = Self::on_every_link(host);
        socket::bind(wire.0.as_raw_fd(), &link_address(host, link)).unwrap();
        wire
    }

    pub(super) fn on_every_link(host: &Host) -> Self {
        let every_protocol = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
        let socket = host.enter(|| Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol))).unwrap();
        socket.attach_filter(&arriving_arp_and_icmpv6()).unwrap();
        socket.set_recv_buffer_size(4 << 20).unwrap();
        socket::setsockopt(&socket, sockopt::ReceiveTimestampns, &true).unwrap();
        Self(socket)
    }

    /// A frame that the link cannot take is lost, as on a real one.
    pub fn send(&self, frame: &[u8]) {
        self.0.send(frame).ok();
    }

    /// The next frame that has arrived, and the index of its link. It does not wait.
    pub fn receive(&self) -> Option<(Frame, usize)> {
        let (mut bytes, mut control) = ([0; 128], nix::cmsg_space!(TimeSpec));
        loop {
            let mut buffers = [IoSliceMut::new(&mut bytes)];
            let socket = self.0.as_raw_fd();
            let message =
                socket::recvmsg::<LinkAddr>(socket, &mut buffers, Some(&mut control), MsgFlags::MSG_DONTWAIT).ok()?;
            let Some(ControlMessageOwned::ScmTimestampns(stamp)) = message.cmsgs().ok()?.next() else { continue };
            let age = (SystemTime::UNIX_EPOCH + Duration::from(stamp)).elapsed().unwrap_or_default();
            let (length, link) = (message.bytes, message.address?.ifindex());
            if let Some(frame) = Frame::parse(Instant::now() - age, &bytes[..length]) {
                return Some((frame, link));
            }
        }
    }
}

pub(super) fn link_address(host: &Host, link: &str) -> LinkAddr {
    host.enter(|| {
        let mut addresses = nix::ifaddrs::getifaddrs().unwrap().filter(|entry| entry.interface_name == link);
        addresses.find_map(|entry| entry.address?.as_link_addr().copied())
    })
    .unwrap_or_else(|| panic!("{host} has no link {link}"))
}

fn arriving_arp_and_icmpv6() -> [SockFilter; 9] {
    use libc::{BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
    let load = |size: u32, offset: i32| SockFilter::new((BPF_LD | BPF_ABS | size) as u16, 0, 0, offset as u32);
    let skip_if = |value: u32, equal, unequal| SockFilter::new((BPF_JMP | BPF_JEQ) as u16, equal, unequal, value);
    let keep = |bytes| SockFilter::new(BPF_RET as u16, 0, 0, bytes);
    [
        load(BPF_B, libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE),
        skip_if(libc::PACKET_OUTGOING.into(), 6, 0),
        load(BPF_H, 12),
        skip_if(0x0806, 3, 0),
        skip_if(0x86dd, 0, 3),
        load(BPF_B, 20),
        skip_if(58, 0, 1),
        keep(128),
        keep(0),
    ]
}
