//! Sends the echoes of an election's `ExpiryWatch`, and reads the replies.
//!
//! Both bypass this node's routes and firewall. A socket for the replies sees every IP packet of its link, so it is open
//! only while echoes are being sent.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use super::bpf::{Field, Filter};
use super::listener::{IPV4_PROTOCOL, IPV6_NEXT_HEADER, MAX_FRAME_LEN, Receiver, arriving_on};
use super::poller::{Token, Waker};
use super::sender::FrameSender;
use super::socket::close_in_background;
use super::sys::boot_time;
use super::udp::LocalEndpoint;
use crate::base::BootTime;
use crate::election::Node;
use crate::wire::echo;

const IPV4_TOKEN: u32 = 38;
const IPV6_TOKEN: u32 = 58;
/// The kernel doubles it, and then has room for a reply to each of 256 groups.
const RECEIVE_BUFFER: usize = 256 * 1024;
const REPLIES_PER_READ: usize = 1024;
const REPLY_AWAITED_FOR: Duration = Duration::from_secs(1);

/// The elections of one thread share it.
pub struct Echoes {
    waker: Waker,
    /// By their link, and whether they are for IPv6.
    receivers: BTreeMap<(u32, bool), Receiver>,
    /// The last echo to each address.
    requests: BTreeMap<IpAddr, Request>,
}

struct Request {
    waker: Waker,
    to: Node,
    sent: BootTime,
    has_reply: bool,
}

impl Echoes {
    pub(super) fn new(waker: Waker) -> Self {
        Self { waker, receivers: BTreeMap::new(), requests: BTreeMap::new() }
    }

    /// Sends an echo for the address of `to`, to its MAC. The reply wakes `waker`.
    pub fn send(&mut self, from: LocalEndpoint, to: Node, waker: &Waker, sender: &FrameSender) -> io::Result<()> {
        let (link, ipv6) = (from.link, to.address.is_ipv6());
        if let Entry::Vacant(place) = self.receivers.entry((link, ipv6)) {
            let receiver = Receiver::open_for_ip(link, ipv6, filter(link, ipv6), RECEIVE_BUFFER)?;
            self.waker.watch(&receiver)?;
            place.insert(receiver);
        }
        self.requests.insert(to.address, Request { waker: waker.clone(), to, sent: boot_time(), has_reply: false });
        sender.send(echo::request(from.me, to).iter().map(|frame| (link, frame))).map(drop)
    }

    /// An address that has replied to an echo that was sent for this waker.
    pub fn next_reply(&mut self, waker: &Waker) -> Option<IpAddr> {
        let request = self.requests.values_mut().find(|it| it.has_reply && it.waker.token() == waker.token())?;
        request.has_reply = false;
        Some(request.to.address)
    }

    pub(super) fn read(&mut self, ready: &[Token]) {
        if self.receivers.is_empty() {
            return;
        }
        let mut buffer = [0; MAX_FRAME_LEN];
        for receiver in self.receivers.values().filter(|_| ready.contains(&self.waker.token())) {
            let frames = (0..REPLIES_PER_READ).map_while(|_| receiver.receive(&mut buffer).map(echo::parse_reply));
            for from in frames.flatten() {
                if let Some(request) = self.requests.get_mut(&from.address).filter(|request| request.to == from) {
                    request.has_reply = true;
                    request.waker.wake();
                }
            }
        }
        let now = boot_time();
        self.requests.retain(|_, request| now - request.sent < REPLY_AWAITED_FOR);
        if self.requests.is_empty() {
            close_in_background(std::mem::take(&mut self.receivers).into_values());
        }
    }
}

fn filter(link: u32, ipv6: bool) -> Filter {
    let (protocol, icmp, token) = if ipv6 {
        (IPV6_NEXT_HEADER, libc::IPPROTO_ICMPV6, IPV6_TOKEN)
    } else {
        (IPV4_PROTOCOL, libc::IPPROTO_ICMP, IPV4_TOKEN)
    };
    let mut filter = arriving_on(link);
    filter.accept_if(&[(Field::Byte(protocol), icmp as u32), (Field::Word(token), u32::from_be_bytes(echo::TOKEN))]);
    filter
}
