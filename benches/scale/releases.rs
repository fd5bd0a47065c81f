//! Notes when a node's kernel deletes each IPv4 address.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use nix::sys::socket::{setsockopt, sockopt};
use rtnetlink::packet_core::{NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::address::AddressAttribute;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, SocketType, bind, recv, socket};

use crate::lab::{Host, millis};

/// Runs `work`, which must not panic, and returns the addresses that the node deleted meanwhile.
pub fn during(node: &Host, work: impl FnOnce()) -> BTreeMap<IpAddr, Instant> {
    let socket = node.enter(|| socket(AddressFamily::NETLINK, SocketType::RAW, None)).unwrap();
    bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_IPV4_IFADDR as u32)).unwrap();
    setsockopt(&socket, sockopt::RcvBuf, &(4 << 20)).unwrap();
    set_socket_timeout(&socket, Timeout::Recv, Some(millis(50))).unwrap();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let reader = scope.spawn(|| read(&socket, &is_over));
        thread::sleep(millis(10));
        work();
        is_over.store(true, Ordering::Relaxed);
        reader.join().unwrap()
    })
}

fn read(socket: &OwnedFd, is_over: &AtomicBool) -> BTreeMap<IpAddr, Instant> {
    // Netlink has no time stamps, so a late reader would make the gaps look shorter. Only root may do this.
    rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20).ok();
    let (mut releases, mut buffer) = (BTreeMap::new(), [0; 1024]);
    while !is_over.load(Ordering::Relaxed) {
        match recv(socket, &mut buffer, RecvFlags::empty()) {
            Ok((length, _)) => {
                let now = Instant::now();
                releases.extend(deleted_address(&buffer[..length]).map(|address| (address, now)));
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => panic!("cannot follow the node's addresses: {error}"),
        }
    }
    releases
}

fn deleted_address(bytes: &[u8]) -> Option<IpAddr> {
    let payload = NetlinkMessage::deserialize(bytes).ok()?.payload;
    let NetlinkPayload::InnerMessage(RouteNetlinkMessage::DelAddress(message)) = payload else { return None };
    message.attributes.into_iter().find_map(|attribute| match attribute {
        AddressAttribute::Local(address) => Some(address),
        _ => None,
    })
}
