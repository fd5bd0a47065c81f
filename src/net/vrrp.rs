//! Listens for a VRRP master that advertises a VIP, as keepalived does.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};
use tokio::time::{Instant, sleep};

use super::bpf::Field;
use super::listener::{IPV4_PROTOCOL, IPV6_NEXT_HEADER, Receiver, arriving_on};
use crate::wire::vrrp::{self, Advertisement};

const IPV4_GROUP: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 18);
const IPV6_GROUP: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x12);
/// A master advertises once a second by default, and seldom less often than every 3 s.
const LISTEN_FOR: Duration = Duration::from_millis(3200);
const READ_EVERY: Duration = Duration::from_millis(50);
const MAX_FRAMES_AT_ONCE: usize = 1024;

pub struct VrrpListener {
    receiver: Receiver,
    opened: Instant,
    /// Lets the advertisements past the network card and snooping switches.
    _membership: Socket,
}

impl VrrpListener {
    pub fn open(link: u32, ipv6: bool) -> io::Result<Self> {
        let mut filter = arriving_on(link);
        filter.accept_if(&[(Field::Byte(if ipv6 { IPV6_NEXT_HEADER } else { IPV4_PROTOCOL }), vrrp::PROTOCOL.into())]);
        let receiver = Receiver::open_for_ip(link, ipv6, filter, 128 * 1024)?;
        let membership = Socket::new(if ipv6 { Domain::IPV6 } else { Domain::IPV4 }, Type::DGRAM, None)?;
        match ipv6 {
            true => membership.join_multicast_v6(&IPV6_GROUP, link)?,
            false => membership.join_multicast_v4_n(&IPV4_GROUP, &InterfaceIndexOrAddress::Index(link))?,
        }
        Ok(Self { receiver, opened: Instant::now(), _membership: membership })
    }

    /// The first advertisement of `vip` since the listener was opened. It waits for one only as long as needed.
    pub async fn master_of(&self, vip: IpAddr) -> Option<Advertisement> {
        let mut buffer = [0; 4200];
        loop {
            let is_over = self.opened.elapsed() >= LISTEN_FOR;
            let frames = std::iter::from_fn(|| self.receiver.receive(&mut buffer).map(vrrp::parse));
            let found = frames.take(MAX_FRAMES_AT_ONCE).flatten().find(|heard| heard.addresses.contains(&vip));
            if found.is_some() || is_over {
                return found;
            }
            sleep(READ_EVERY).await;
        }
    }
}
