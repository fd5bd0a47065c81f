//! A packet socket for one link and family, and the filter that keeps other hosts' traffic from waking the daemon.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{self, RecvFlags};
use socket2::{Domain, Socket, Type};

use super::Interest;
use crate::net::bpf::{Field, Filter};
use crate::net::socket::{close_in_background, set_receive_buffer};
use crate::net::sys;
use crate::wire::frame::MARKER_OPTION;
use crate::wire::infiniband::{self, LinkAddress};
use crate::wire::marker::{self, GroupId};
use crate::wire::octets;

/// In place of a link's index, for a socket that receives from all links.
pub const ANY_LINK: u32 = 0;

pub const ARP_OPERATION: u32 = 20;
pub const ARP_SENDER: u32 = 28;
pub const ARP_MARKER: u32 = 32;
pub const ARP_TARGET: u32 = 38;
pub const IPV4_PROTOCOL: u32 = 23;
pub const IPV6_NEXT_HEADER: u32 = 20;
pub const NDP_TYPE: u32 = 54;
/// The last 32 bits of the target, which sort well enough for a filter.
const NDP_TARGET_END: u32 = 74;
pub const NDP_MARKER_OPTION: u32 = 86;

/// The most addresses and groups that a filter names. Older kernels allow a socket only 20 KiB for its filter.
const MAX_NAMED: usize = 34;

/// A packet socket for the ARP or the IPv6 of one link.
pub struct Receiver {
    socket: Socket,
    protocol: u16,
    /// Its packets are translated, and filters for Ethernet do not fit them.
    is_infiniband: bool,
}

impl Receiver {
    pub fn open(link: u32, ipv6: bool, filter: Filter, buffer: usize) -> io::Result<Self> {
        Self::bind(link, if ipv6 { libc::ETH_P_IPV6 } else { libc::ETH_P_ARP } as u16, filter, buffer)
    }

    /// Like [`open`](Self::open), but for IPv4 in place of ARP.
    pub fn open_for_ip(link: u32, ipv6: bool, filter: Filter, buffer: usize) -> io::Result<Self> {
        Self::bind(link, if ipv6 { libc::ETH_P_IPV6 } else { libc::ETH_P_IP } as u16, filter, buffer)
    }

    fn bind(link: u32, protocol: u16, filter: Filter, buffer: usize) -> io::Result<Self> {
        // While it is bound to no protocol, the socket receives nothing before its filter is in place.
        let open = |kind: Type| Socket::new(Domain::PACKET, kind.nonblocking(), None);
        let mut receiver = Self { socket: open(Type::RAW)?, protocol, is_infiniband: false };
        sys::bind_to_link(&receiver, link, 0)?;
        if sys::infiniband_address(&receiver).is_some() {
            close_in_background([std::mem::replace(&mut receiver.socket, open(Type::DGRAM)?)]);
            receiver.is_infiniband = true;
            infiniband_filter(link, protocol).attach(&receiver)?;
        }
        receiver.set_buffer(buffer)?;
        receiver.set_filter(filter)?;
        sys::bind_to_link(&receiver, link, protocol)?;
        Ok(receiver)
    }

    /// On InfiniBand, all ARP or ICMPv6 passes whatever the filter.
    pub fn set_filter(&self, mut filter: Filter) -> io::Result<()> {
        if self.is_infiniband { Ok(()) } else { filter.attach(self) }
    }

    pub fn set_buffer(&self, size: usize) -> io::Result<()> {
        set_receive_buffer(self, size)
    }

    /// Takes one waiting frame.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        // A link that went down leaves one error on the socket, ahead of any frames.
        let mut receive = || net::recv(&self.socket, &mut *buffer, RecvFlags::empty());
        let (len, _) = match receive() {
            Err(rustix::io::Errno::NETDOWN) => receive().ok()?,
            received => received.ok()?,
        };
        if !self.is_infiniband {
            return Some(&buffer[..len]);
        }
        // A packet that cannot be translated gives an empty frame, as others may be waiting behind it.
        let own = sys::infiniband_address(self).map(LinkAddress);
        let frame = own.and_then(|own| infiniband::to_ethernet(self.protocol, &buffer[..len], own)).unwrap_or_default();
        let place = buffer.get_mut(..frame.len())?;
        place.copy_from_slice(&frame);
        Some(place)
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The start of a filter, which leaves the frames that other hosts send to this one on this link.
pub fn arriving_on(link: u32) -> Filter {
    let mut filter = Filter::default();
    // A socket is also offered the frames of VLANs and macvlans on top of its link.
    if link != ANY_LINK {
        filter.drop_unless(Field::Link, link);
    }
    filter.drop_if(Field::PacketType, libc::PACKET_OTHERHOST.into());
    filter.drop_if(Field::PacketType, libc::PACKET_OUTGOING.into());
    filter.drop_if(Field::PacketType, libc::PACKET_LOOPBACK.into());
    filter
}

/// There, a packet begins with its IPv6 or ARP header.
fn infiniband_filter(link: u32, protocol: u16) -> Filter {
    let mut filter = arriving_on(link);
    match protocol {
        infiniband::ARP => _ = filter.accept_if(&[]),
        infiniband::IPV6 => _ = filter.accept_if(&[(Field::Byte(6), libc::IPPROTO_ICMPV6 as u32)]),
        _ => {}
    }
    filter
}

/// The frames that a socket lets through for groups. The default is none.
#[derive(Debug, PartialEq, Eq)]
pub enum Selection {
    Named {
        vips: Vec<IpAddr>,
        gateways: Vec<IpAddr>,
        groups: Vec<GroupId>,
    },
    /// The same kinds of frames, about any address and group, as there are too many to name.
    AnyAddress,
    Everything,
}

impl Default for Selection {
    fn default() -> Self {
        Self::Named { vips: Vec::new(), gateways: Vec::new(), groups: Vec::new() }
    }
}

impl Selection {
    /// A selection that serves all these interests.
    pub fn of<'a>(interests: impl Iterator<Item = &'a Interest> + Clone) -> Self {
        if interests.clone().any(|interest| interest.everything) {
            return Self::Everything;
        }
        let vips = Vec::from_iter(interests.clone().flat_map(|interest| interest.vips.iter().copied()));
        let groups = Vec::from_iter(interests.clone().filter_map(|interest| interest.group));
        let mut gateways = Vec::from_iter(interests.filter_map(|interest| interest.gateway));
        gateways.dedup();
        let is_too_long = vips.len() + gateways.len() + groups.len() > MAX_NAMED;
        if is_too_long { Self::AnyAddress } else { Self::Named { vips, gateways, groups } }
    }

    /// Clients' ARP requests for a VIP are the kernel's business, so a flood of them is dropped here.
    pub fn filter(&self, link: u32, ipv6: bool) -> Filter {
        let mut filter = arriving_on(link);
        let [solicitation, advertisement] = [135, 136].map(|kind| (Field::Byte(NDP_TYPE), kind));
        let reply = (Field::Half(ARP_OPERATION), libc::ARPOP_REPLY.into());
        let magic_at = |start| (Field::Half(start), u16::from_be_bytes(marker::MAGIC).into());
        let group_at = |start: u32, group: GroupId| (Field::Half(start + marker::GROUP_OFFSET), group.0.into());
        if ipv6 && *self != Self::Everything {
            filter.drop_unless(Field::Byte(IPV6_NEXT_HEADER), libc::IPPROTO_ICMPV6 as u32);
        }
        match (self, ipv6) {
            (Self::Everything, _) => _ = filter.accept_if(&[]),
            (Self::AnyAddress, false) => {
                filter.accept_if(&[reply]).accept_if(&[magic_at(ARP_MARKER)]);
                filter.accept_if_alike(Field::Word(ARP_SENDER), Field::Word(ARP_TARGET));
            }
            (Self::AnyAddress, true) => _ = filter.accept_if(&[solicitation]).accept_if(&[advertisement]),
            (Self::Named { vips, gateways, groups }, false) => {
                let from = |address| (Field::Word(ARP_SENDER), last_word(address));
                vips.iter().for_each(|vip| _ = filter.accept_if(&[from(*vip)]));
                gateways.iter().for_each(|gateway| _ = filter.accept_if(&[reply, from(*gateway)]));
                groups.iter().for_each(|it| _ = filter.accept_if(&[magic_at(ARP_MARKER), group_at(ARP_MARKER, *it)]));
            }
            (Self::Named { vips, gateways, groups }, true) => {
                let about = |address| (Field::Word(NDP_TARGET_END), last_word(address));
                let (option, start) = ((Field::Byte(NDP_MARKER_OPTION), MARKER_OPTION.into()), NDP_MARKER_OPTION + 2);
                vips.iter().for_each(|vip| _ = filter.accept_if(&[solicitation, about(*vip)]));
                vips.iter().chain(gateways).for_each(|it| _ = filter.accept_if(&[advertisement, about(*it)]));
                for group in groups {
                    filter.accept_if(&[solicitation, option, magic_at(start), group_at(start, *group)]);
                }
            }
        }
        filter
    }
}

pub fn last_word(address: IpAddr) -> u32 {
    u128::from_be_bytes(octets(address)) as u32
}
