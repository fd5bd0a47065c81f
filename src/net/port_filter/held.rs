//! Tells the port filter's rules which addresses this node holds.
//!
//! It does so with packets on the loopback link, which a rule turns into elements of a set. A packet has taken effect
//! when the call that sends it returns. A transaction would wait for kube-proxy's, and would make that start over if
//! there were one for every refresh. Only a process with `CAP_NET_RAW` can send such a packet.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use socket2::{Domain, Protocol, Socket, Type};

use super::{Shared, describe};
use crate::base::lock;
use crate::election::ADDRESS_LIFETIME;

/// A failure is reported for longer than the time between two refreshes.
const REPORT_FOR: Duration = Duration::from_secs(5);

/// What a packet says of its destination. The value is its IP protocol, one that no program uses.
#[derive(Clone, Copy)]
pub enum Signal {
    /// Like `Hold`, but replaces the element. `Hold` keeps an element's old timeout, and `nft` cannot load one that
    /// expires later than its timeout allows.
    Reset = 252,
    Hold = 253,
    Release = 254,
}

/// The port filter's view of the addresses that this node holds. No method waits.
pub struct HeldAddresses(pub(super) Arc<Shared>);

impl HeldAddresses {
    /// Call it before the addresses are added or refreshed with this lifetime.
    pub fn hold(&self, addresses: impl IntoIterator<Item = IpAddr>, lifetime: Duration) {
        self.0.signals.send(Signal::Hold, addresses);
        let mut state = self.0.state();
        // Routed addresses live longer than those on a link, and a process may have both.
        let counts = state.address_lifetime.is_none_or(|known| lifetime != ADDRESS_LIFETIME || known < lifetime);
        if counts && state.address_lifetime.replace(lifetime) != Some(lifetime) {
            drop(state);
            self.0.change(|_| {});
        }
    }

    /// Call it after the addresses have been removed.
    pub fn release(&self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.0.signals.send(Signal::Release, addresses);
    }
}

pub struct Signals {
    /// A node may lack a family, which matters only if it is to hold such an address.
    ipv4: io::Result<Socket>,
    ipv6: io::Result<Socket>,
    /// False while there are known to be no rules that would take the packets.
    is_enabled: AtomicBool,
    last_failure: Mutex<Option<Failure>>,
}

struct Failure {
    at: Instant,
    message: String,
}

impl Signals {
    pub fn open() -> Self {
        let open = |domain| Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::from(libc::IPPROTO_RAW)));
        let (ipv4, ipv6) = (open(Domain::IPV4), open(Domain::IPV6));
        Self { ipv4, ipv6, is_enabled: AtomicBool::new(true), last_failure: Mutex::default() }
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.store(is_enabled, Ordering::SeqCst);
    }

    pub fn send(&self, signal: Signal, addresses: impl IntoIterator<Item = IpAddr>) {
        if !self.is_enabled.load(Ordering::SeqCst) {
            return;
        }
        for address in addresses {
            match address {
                IpAddr::V4(to) => self.send_one(&self.ipv4, &ipv4_header(signal, to), Ipv4Addr::LOCALHOST.into()),
                IpAddr::V6(to) => self.send_one(&self.ipv6, &ipv6_header(signal, to), Ipv6Addr::LOCALHOST.into()),
            }
        }
    }

    /// The kernel routes the packet to `loopback`, whatever its header says.
    fn send_one(&self, socket: &io::Result<Socket>, header: &[u8], loopback: IpAddr) {
        let sent = socket.as_ref().map(|socket| socket.send_to(header, &SocketAddr::new(loopback, 0).into()));
        let error = match &sent {
            Ok(Ok(_)) => return,
            // The rule drops the packet, which the kernel reports like this.
            Ok(Err(error)) if error.raw_os_error() == Some(libc::EPERM) => return,
            Ok(Err(error)) => error,
            Err(error) => *error,
        };
        let message = describe(format!("cannot send to {loopback}, which the loopback link must have: {error}"));
        *lock(&self.last_failure) = Some(Failure { at: Instant::now(), message });
    }

    pub fn error(&self) -> Option<String> {
        let failure = lock(&self.last_failure);
        failure.as_ref().filter(|failure| failure.at.elapsed() < REPORT_FOR).map(|failure| failure.message.clone())
    }
}

/// The kernel fills in the length and the checksum.
fn ipv4_header(signal: Signal, destination: Ipv4Addr) -> [u8; 20] {
    let mut header = [0; 20];
    let [version_and_length, time_to_live, protocol] = [0, 8, 9];
    (header[version_and_length], header[time_to_live], header[protocol]) = (0x45, 1, signal as u8);
    header[12..16].copy_from_slice(&Ipv4Addr::LOCALHOST.octets());
    header[16..].copy_from_slice(&destination.octets());
    header
}

fn ipv6_header(signal: Signal, destination: Ipv6Addr) -> [u8; 40] {
    let mut header = [0; 40];
    let [version, next_header, hop_limit] = [0, 6, 7];
    (header[version], header[next_header], header[hop_limit]) = (0x60, signal as u8, 1);
    header[8..24].copy_from_slice(&Ipv6Addr::LOCALHOST.octets());
    header[24..].copy_from_slice(&destination.octets());
    header
}
