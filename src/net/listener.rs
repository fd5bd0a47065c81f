//! Receives the ARP or NDP frames of one link.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{self, RecvFlags, sockopt};
use socket2::{Domain, Socket, Type};

use crate::net::bpf::{Field, Filter};
use crate::net::sys;
use crate::wire::frame::{self, MARKER_OPTION};
use crate::wire::marker::{self, GroupId};
use crate::wire::octets;

/// The kernel doubles it, and then has room for about 300 frames.
const RECEIVE_BUFFER: usize = 128 * 1024;

pub const ARP_OPERATION: u32 = 20;
pub const ARP_SENDER: u32 = 28;
pub const ARP_MARKER: u32 = 32;
pub const IPV6_NEXT_HEADER: u32 = 20;
pub const NDP_TYPE: u32 = 54;
/// The last 32 bits of the target, which sort well enough for a filter.
const NDP_TARGET_END: u32 = 74;
pub const NDP_MARKER_OPTION: u32 = 86;

/// The frames that one listener is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interest {
    pub link: u32,
    pub ipv6: bool,
    pub vips: Vec<IpAddr>,
    /// Only the lead VIP's listener has these three.
    pub group: Option<GroupId>,
    pub gateway: Option<IpAddr>,
    /// Any frame of the protocol will do, to show that the switch port forwards.
    pub everything: bool,
}

pub struct Listener {
    socket: Receiver,
    interest: Interest,
    /// Keeps the node in the VIPs' solicited-node groups while it is a standby, past NICs and snooping bridges.
    _memberships: Option<Socket>,
}

impl Listener {
    pub fn open(interest: Interest) -> io::Result<Self> {
        let socket = Receiver::open(interest.link, interest.ipv6, interest.filter(), RECEIVE_BUFFER)?;
        Ok(Self { socket, _memberships: interest.join_groups()?, interest })
    }

    pub fn interest(&self) -> &Interest {
        &self.interest
    }

    /// Whether [`Self::set_interest`] can turn it into a listener for `other`.
    pub fn can_serve(&self, other: &Interest) -> bool {
        (self.interest.link, &self.interest.vips) == (other.link, &other.vips)
    }

    pub fn set_interest(&mut self, interest: Interest) -> io::Result<()> {
        if interest != self.interest {
            interest.filter().attach(&self.socket)?;
            self.interest = interest;
        }
        Ok(())
    }

    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        self.socket.receive(buffer)
    }
}

/// A packet socket for the ARP or the IPv6 of one link.
pub struct Receiver(Socket);

impl Receiver {
    pub fn open(link: u32, ipv6: bool, mut filter: Filter, buffer: usize) -> io::Result<Self> {
        // With no protocol until it is bound, the socket receives nothing before its filter is in place.
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        sockopt::set_socket_recv_buffer_size_force(&socket, buffer).or_else(|_| socket.set_recv_buffer_size(buffer))?;
        filter.attach(&socket)?;
        let protocol = if ipv6 { libc::ETH_P_IPV6 } else { libc::ETH_P_ARP };
        sys::bind_to_link(&socket, link, protocol as u16)?;
        Ok(Self(socket))
    }

    /// Takes one waiting frame.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        // A link that went down leaves one error on the socket, ahead of any frames.
        let mut receive = || net::recv(&self.0, &mut *buffer, RecvFlags::empty());
        let (len, _) = match receive() {
            Err(rustix::io::Errno::NETDOWN) => receive().ok()?,
            received => received.ok()?,
        };
        Some(&buffer[..len])
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The start of a filter, which leaves the frames that other hosts send to this one on this link.
pub fn arriving_on(link: u32) -> Filter {
    let mut filter = Filter::default();
    // A socket is also offered the frames of VLANs and macvlans on top of its link.
    filter.drop_unless(Field::Link, link);
    filter.drop_if(Field::PacketType, libc::PACKET_OTHERHOST.into());
    filter.drop_if(Field::PacketType, libc::PACKET_OUTGOING.into());
    filter.drop_if(Field::PacketType, libc::PACKET_LOOPBACK.into());
    filter
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Interest {
    fn join_groups(&self) -> io::Result<Option<Socket>> {
        if !self.ipv6 {
            return Ok(None);
        }
        let socket = Socket::new(Domain::IPV6, Type::DGRAM, None)?;
        for vip in &self.vips {
            match socket.join_multicast_v6(&frame::solicited_node(octets(*vip).into()), self.link) {
                // Two VIPs may share a group.
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => return Err(error),
                _ => {}
            }
        }
        Ok(Some(socket))
    }

    fn filter(&self) -> Filter {
        let mut filter = arriving_on(self.link);
        if self.everything {
            filter.accept_if(&[]);
        } else if self.ipv6 {
            self.add_ndp_rules(&mut filter);
        } else {
            self.add_arp_rules(&mut filter);
        }
        filter
    }

    /// Clients' requests for a VIP are the kernel's business, so a flood of them is dropped here.
    fn add_arp_rules(&self, filter: &mut Filter) {
        for vip in &self.vips {
            filter.accept_if(&[(Field::Word(ARP_SENDER), last_word(*vip))]);
        }
        if let Some(gateway) = self.gateway {
            let reply = (Field::Half(ARP_OPERATION), libc::ARPOP_REPLY.into());
            filter.accept_if(&[reply, (Field::Word(ARP_SENDER), last_word(gateway))]);
        }
        if let Some(group) = self.group {
            filter.accept_if(&marker_tests(ARP_MARKER, group));
        }
    }

    fn add_ndp_rules(&self, filter: &mut Filter) {
        let [solicitation, advertisement] = [135, 136].map(|kind| (Field::Byte(NDP_TYPE), kind));
        let about = |address| (Field::Word(NDP_TARGET_END), last_word(address));
        filter.drop_unless(Field::Byte(IPV6_NEXT_HEADER), libc::IPPROTO_ICMPV6 as u32);
        for vip in &self.vips {
            filter.accept_if(&[solicitation, about(*vip)]).accept_if(&[advertisement, about(*vip)]);
        }
        if let Some(gateway) = self.gateway {
            filter.accept_if(&[advertisement, about(gateway)]);
        }
        if let Some(group) = self.group {
            let [magic, group] = marker_tests(NDP_MARKER_OPTION + 2, group);
            filter.accept_if(&[solicitation, (Field::Byte(NDP_MARKER_OPTION), MARKER_OPTION.into()), magic, group]);
        }
    }
}

fn marker_tests(start: u32, group: GroupId) -> [(Field, u32); 2] {
    let magic = u16::from_be_bytes(marker::MAGIC);
    [(Field::Half(start), magic.into()), (Field::Half(start + marker::GROUP_OFFSET), group.0.into())]
}

fn last_word(address: IpAddr) -> u32 {
    u128::from_be_bytes(octets(address)) as u32
}
