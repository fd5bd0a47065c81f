//! The system calls that no safe wrapper offers. This is the only module with `unsafe`.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem::{self, size_of, size_of_val};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, ptr};

use libc::c_int;
use rustix::time::{ClockId, clock_gettime};
use socket2::{SockAddr, SockAddrStorage};

use crate::base::BootTime;

pub fn boot_time() -> BootTime {
    let now = clock_gettime(ClockId::Boottime);
    BootTime::from_nanos(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
}

fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn set_option<T>(socket: impl AsFd, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the pointer and the length describe `value`, which the kernel only reads.
    let result = unsafe { libc::setsockopt(socket, level, name, ptr::from_ref(value).cast(), size_of::<T>() as _) };
    checked(result as isize).map(drop)
}

fn empty_message() -> libc::msghdr {
    // SAFETY: all zeros is a valid `msghdr`: null pointers with no length.
    unsafe { mem::zeroed() }
}

fn link_address(link: u32, ether_type: u16) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: ether_type.to_be(),
        sll_ifindex: link as c_int,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}

/// Makes an `AF_PACKET` socket receive one protocol's frames from one link.
pub fn bind_to_link(socket: impl AsFd, link: u32, ether_type: u16) -> io::Result<()> {
    let address = link_address(link, ether_type);
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the pointer and the length describe `address`, which the kernel only reads.
    let result = unsafe { libc::bind(socket, ptr::from_ref(&address).cast(), size_of_val(&address) as _) };
    checked(result as isize).map(drop)
}

/// A `sockaddr_ll` with room for an InfiniBand address.
#[repr(C)]
#[derive(Default)]
struct LongLinkAddress {
    family: u16,
    protocol: u16,
    link: u32,
    hardware_type: u16,
    packet_type: u8,
    len: u8,
    address: [u8; 20],
}

/// The address of the link that a packet socket is bound to, if that is an InfiniBand link.
pub fn infiniband_address(socket: impl AsFd) -> Option<[u8; 20]> {
    let (mut name, mut len) = (LongLinkAddress::default(), size_of::<LongLinkAddress>() as libc::socklen_t);
    // SAFETY: the pointer and the length describe `name`, of which any bytes are valid.
    let result = unsafe { libc::getsockname(socket.as_fd().as_raw_fd(), ptr::from_mut(&mut name).cast(), &mut len) };
    (result == 0 && (name.hardware_type, name.len) == (libc::ARPHRD_INFINIBAND, 20)).then_some(name.address)
}

/// Sends a packet to an InfiniBand address. The socket must be one for which the kernel writes the link's header.
pub fn send_on_infiniband(socket: impl AsFd, link: u32, protocol: u16, to: [u8; 20], packet: &[u8]) -> io::Result<()> {
    let (family, protocol) = (libc::AF_PACKET as u16, protocol.to_be());
    let to = LongLinkAddress { family, protocol, link, len: 20, address: to, ..LongLinkAddress::default() };
    let (socket, name, len) = (socket.as_fd().as_raw_fd(), ptr::from_ref(&to).cast(), size_of_val(&to) as _);
    // SAFETY: the pointers and the lengths describe `packet` and `to`, which the kernel only reads.
    checked(unsafe { libc::sendto(socket, packet.as_ptr().cast(), packet.len(), libc::MSG_DONTWAIT, name, len) })
        .map(drop)
}

/// Takes one waiting frame from a packet socket. Returns its length, and the index of its link.
pub fn receive_with_link(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<(usize, u32)> {
    let (mut from, mut len) = (LongLinkAddress::default(), size_of::<LongLinkAddress>() as libc::socklen_t);
    let (socket, name) = (socket.as_fd().as_raw_fd(), ptr::from_mut(&mut from).cast());
    // SAFETY: the pointers and the lengths describe `buffer` and `from`, of which any bytes are valid.
    let received =
        unsafe { libc::recvfrom(socket, buffer.as_mut_ptr().cast(), buffer.len(), libc::MSG_DONTWAIT, name, &mut len) };
    Ok((checked(received)?, from.link))
}

/// Makes the kernel apply the filters in a netlink socket's requests for lists, which it otherwise ignores.
pub fn filter_netlink_dumps(socket: impl AsFd) -> io::Result<()> {
    set_option::<c_int>(socket, libc::SOL_NETLINK, libc::NETLINK_GET_STRICT_CHK, &1)
}

/// The most frames in one [`send_frames`].
pub const MAX_FRAMES: usize = 64;

/// Sends Ethernet frames, each on its link, with one system call and no allocation. Returns how many were sent.
pub fn send_frames<'a>(socket: impl AsFd, frames: impl Iterator<Item = (u32, &'a [u8])>) -> io::Result<usize> {
    let mut parts = [(link_address(0, 0), libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }); MAX_FRAMES];
    let mut messages = [libc::mmsghdr { msg_hdr: empty_message(), msg_len: 0 }; MAX_FRAMES];
    let mut count = 0;
    for (((address, bytes), message), (link, frame)) in parts.iter_mut().zip(&mut messages).zip(frames) {
        let ether_type = frame.get(12..14).map_or(0, |field| u16::from_be_bytes([field[0], field[1]]));
        *address = link_address(link, ether_type);
        *bytes = libc::iovec { iov_base: frame.as_ptr().cast_mut().cast(), iov_len: frame.len() };
        message.msg_hdr.msg_name = ptr::from_mut(address).cast();
        message.msg_hdr.msg_namelen = size_of::<libc::sockaddr_ll>() as _;
        message.msg_hdr.msg_iov = bytes;
        message.msg_hdr.msg_iovlen = 1;
        count += 1;
    }
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the first `count` messages point into `parts` and at the frames, all of which outlive the call.
    checked(unsafe { libc::sendmmsg(socket, messages.as_mut_ptr(), count, libc::MSG_DONTWAIT as _) } as isize)
}

/// Room for one control message of any kind used here, aligned as `cmsghdr` must be.
type Control = [u64; 8];

/// Sends a packet from one of the node's addresses. `confirm` tells the kernel that the neighbour is reachable.
pub fn send_from(socket: impl AsFd, bytes: &[u8], from: IpAddr, to: SocketAddr, confirm: bool) -> io::Result<()> {
    fn attach<T>(message: &mut libc::msghdr, control: &mut Control, level: c_int, kind: c_int, value: T) {
        const { assert!(size_of::<libc::cmsghdr>() + size_of::<T>() <= size_of::<Control>()) };
        message.msg_control = control.as_mut_ptr().cast();
        // SAFETY: `control` is aligned for a header, and has room for one and for `value`, as asserted above.
        unsafe {
            message.msg_controllen = libc::CMSG_SPACE(size_of::<T>() as u32) as _;
            let header = libc::CMSG_FIRSTHDR(message);
            (*header).cmsg_level = level;
            (*header).cmsg_type = kind;
            (*header).cmsg_len = libc::CMSG_LEN(size_of::<T>() as u32) as _;
            libc::CMSG_DATA(header).cast::<T>().write_unaligned(value);
        }
    }

    let to = SockAddr::from(to);
    let mut bytes = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let mut control = Control::default();
    let mut message = empty_message();
    message.msg_name = to.as_ptr().cast_mut().cast();
    message.msg_namelen = to.len();
    message.msg_iov = &mut bytes;
    message.msg_iovlen = 1;
    match from {
        IpAddr::V4(from) => {
            let ipi_spec_dst = libc::in_addr { s_addr: from.to_bits().to_be() };
            let source = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst, ipi_addr: libc::in_addr { s_addr: 0 } };
            attach(&mut message, &mut control, libc::IPPROTO_IP, libc::IP_PKTINFO, source);
        }
        IpAddr::V6(from) => {
            let ipi6_ifindex = to.as_socket_ipv6().map_or(0, |to| to.scope_id());
            let source = libc::in6_pktinfo { ipi6_addr: libc::in6_addr { s6_addr: from.octets() }, ipi6_ifindex };
            attach(&mut message, &mut control, libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, source);
        }
    }
    let flags = libc::MSG_DONTWAIT | if confirm { libc::MSG_CONFIRM } else { 0 };
    // SAFETY: `message` points only at locals and at the caller's bytes, which the kernel only reads.
    checked(unsafe { libc::sendmsg(socket.as_fd().as_raw_fd(), &message, flags) }).map(drop)
}

/// Makes [`receive`] report each packet's TTL or hop limit.
pub fn report_hop_limit(socket: impl AsFd, ipv6: bool) -> io::Result<()> {
    let (level, name) =
        if ipv6 { (libc::IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT) } else { (libc::IPPROTO_IP, libc::IP_RECVTTL) };
    set_option::<c_int>(socket, level, name, &1)
}

#[derive(Clone, Copy, Debug)]
pub struct Received {
    /// How much of the buffer was filled. The rest of a longer packet is lost.
    pub len: usize,
    pub from: SocketAddr,
    pub hop_limit: Option<u8>,
}

/// Takes one waiting packet from an IP socket, without blocking.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<Received> {
    let mut from = SockAddrStorage::zeroed();
    let mut bytes = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let mut control = Control::default();
    let mut message = empty_message();
    message.msg_namelen = from.size_of();
    message.msg_name = ptr::from_mut(&mut from).cast();
    message.msg_iov = &mut bytes;
    message.msg_iovlen = 1;
    message.msg_control = control.as_mut_ptr().cast();
    message.msg_controllen = size_of::<Control>() as _;
    // SAFETY: each pointer in `message` is to a writable buffer of the stated length that outlives the call.
    let len = checked(unsafe { libc::recvmsg(socket.as_fd().as_raw_fd(), &mut message, libc::MSG_DONTWAIT) })?;

    // SAFETY: the kernel wrote the address and its length. A header, if there is one, lies at the start of
    // `control`, which has room for the `int` after it.
    let (from, hop_limit) = unsafe {
        let header = libc::CMSG_FIRSTHDR(&message);
        let is_hop_limit = !header.is_null()
            && matches!(
                ((*header).cmsg_level, (*header).cmsg_type),
                (libc::IPPROTO_IP, libc::IP_TTL) | (libc::IPPROTO_IPV6, libc::IPV6_HOPLIMIT)
            );
        let hop_limit = is_hop_limit.then(|| libc::CMSG_DATA(header).cast::<c_int>().read_unaligned() as u8);
        (SockAddr::new(from, message.msg_namelen), hop_limit)
    };
    Ok(Received { len, from: from.as_socket().ok_or(io::ErrorKind::InvalidData)?, hop_limit })
}

/// Signs the segments that a TCP socket exchanges with `peer`, and refuses unsigned ones (RFC 2385).
pub fn set_tcp_md5(socket: impl AsFd, peer: IpAddr, password: &[u8]) -> io::Result<()> {
    /// The kernel's `tcp_md5sig`.
    #[repr(C)]
    struct Signature {
        peer: SockAddrStorage,
        flags: u8,
        prefix_len: u8,
        key_len: u16,
        link: c_int,
        key: [u8; libc::TCP_MD5SIG_MAXKEYLEN],
    }

    let mut key = [0; _];
    key.get_mut(..password.len()).ok_or(io::ErrorKind::InvalidInput)?.copy_from_slice(password);
    let peer = SockAddr::from(SocketAddr::new(peer, 0)).as_storage();
    let signature = Signature { peer, flags: 0, prefix_len: 0, key_len: password.len() as u16, link: 0, key };
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_MD5SIG, &signature)
}

/// Moves up to `len` bytes between a pipe and a non-blocking socket, without copying them.
pub fn splice(from: impl AsFd, to: impl AsFd, len: usize) -> io::Result<usize> {
    let (from, to, no_offset) = (from.as_fd().as_raw_fd(), to.as_fd().as_raw_fd(), ptr::null_mut());
    // SAFETY: the only pointers are null, which the call allows.
    checked(unsafe { libc::splice(from, no_offset, to, no_offset, len, libc::SPLICE_F_NONBLOCK) })
}

pub fn set_pipe_size(pipe: impl AsFd, bytes: usize) -> io::Result<()> {
    // SAFETY: this command takes an integer, and touches no memory.
    checked(unsafe { libc::fcntl(pipe.as_fd().as_raw_fd(), libc::F_SETPIPE_SZ, bytes as c_int) } as isize).map(drop)
}

/// Turns an open `/dev/net/tun` into a tap link that lasts until it is closed, and returns the link's index.
/// The kernel puts a free number in place of a `%d` in the name.
pub fn create_tap(device: impl AsFd, name: &CStr) -> io::Result<u32> {
    // SAFETY: all zeros is a valid `ifreq`: an empty name, and a union of integers and a null pointer.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.to_bytes()) {
        *place = *byte as _;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as _;
    // SAFETY: `TUNSETIFF` reads and writes one `ifreq`.
    checked(unsafe { libc::ioctl(device.as_fd().as_raw_fd(), libc::TUNSETIFF, &mut request) } as isize)?;
    // SAFETY: the kernel wrote the link's name there, with its terminating zero.
    match unsafe { libc::if_nametoindex(request.ifr_name.as_ptr()) } {
        0 => Err(io::Error::last_os_error()),
        index => Ok(index),
    }
}

/// The addresses of the parts of this program that `layout.ld` sets apart for failovers. Each is next to empty in a
/// build that does not use that file.
pub struct FailoverCode {
    pub of_groups: Range<usize>,
    pub of_the_api_client: Range<usize>,
    pub of_services_and_routes: Range<usize>,
    pub constants: Range<usize>,
    /// The code that reads the settings, and that of other commands. No failover needs it.
    unneeded: Range<usize>,
}

impl FailoverCode {
    pub fn find() -> Self {
        // The linker puts these at the edges of the parts. Their values differ so that none is merged with another.
        // SAFETY: functions are in sections for code, and immutable values in sections for constants.
        #[unsafe(link_section = ".text.rare_start")]
        fn rare_start() -> u8 {
            6
        }
        #[unsafe(link_section = ".text.api_start")]
        fn api_start() -> u8 {
            0
        }
        #[unsafe(link_section = ".text.services_and_routes_start")]
        fn services_and_routes_start() -> u8 {
            1
        }
        #[unsafe(link_section = ".text.locked_start")]
        fn code_start() -> u8 {
            2
        }
        #[unsafe(link_section = ".text.locked_end")]
        fn code_end() -> u8 {
            3
        }
        #[unsafe(link_section = ".rodata.locked_start")]
        static CONSTANTS_START: u8 = 4;
        #[unsafe(link_section = ".rodata.locked_end")]
        static CONSTANTS_END: u8 = 5;

        let address = |function: fn() -> u8| function as usize;
        Self {
            of_groups: address(code_start)..address(code_end),
            of_the_api_client: address(api_start)..address(services_and_routes_start),
            of_services_and_routes: address(services_and_routes_start)..address(code_start),
            constants: (&raw const CONSTANTS_START).addr()..(&raw const CONSTANTS_END).addr(),
            unneeded: address(rare_start)..address(api_start),
        }
    }

    /// Unmaps the code that only the start has needed. The kernel maps a page of it again when that is next used.
    pub fn unmap_the_rest(&self) {
        // SAFETY: the pages lie between two functions, so they hold only code, which comes back unchanged from the file.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let (start, end) = (self.unneeded.start.next_multiple_of(page), self.unneeded.end / page * page);
            libc::madvise(ptr::without_provenance_mut(start), end.saturating_sub(start), libc::MADV_DONTNEED);
        }
    }
}

/// Reads these addresses' pages into memory, and keeps them there. If the limit on locked memory forbids that, it
/// returns the error and only reads them.
pub fn lock_in_memory(addresses: &Range<usize>) -> io::Result<()> {
    // SAFETY: none of these calls changes what any memory holds, and the kernel checks the range.
    unsafe {
        let start = addresses.start - addresses.start % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let (pages, len) = (ptr::without_provenance_mut(start), addresses.end.saturating_sub(start));
        let locked = checked(libc::mlock(pages, len) as isize);
        locked.map(drop).inspect_err(|_| _ = libc::madvise(pages, len, libc::MADV_WILLNEED))
    }
}

/// Gives the heap's free pages back to the kernel. glibc would keep those that lie below a block in use.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
