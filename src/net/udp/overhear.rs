//! Reads copies of the datagrams that peers send to another process on this node, to see how they are signed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, Type};
use tokio::time::{Instant, sleep};

use super::port::UDP_HEADER_LEN;
use super::{Port, Rejection, keys};
use crate::net::bpf::{Field, Filter};
use crate::net::sys;
use crate::wire::datagram::{self, MAGIC, ROOM};

/// Longer than the slowest heartbeat.
const LISTEN_FOR: Duration = Duration::from_millis(1500);
const READ_EVERY: Duration = Duration::from_millis(50);
const MAX_AT_ONCE: usize = 256;
/// vipd sets no IP options.
const IPV4_HEADER_LEN: u32 = 20;

/// How a peer's datagrams compare with this process's keys, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signature {
    /// They are signed as this process would sign.
    Same,
    /// They are signed with a key that this process only accepts.
    OtherKey,
    Refused(Rejection),
}

/// Has an entry for each of the `peers` that was heard. A node may run several daemons, so its best datagram counts.
pub async fn overhear(port: &Port, peers: &BTreeSet<IpAddr>) -> io::Result<BTreeMap<IpAddr, Signature>> {
    let families = BTreeSet::from_iter(peers.iter().map(IpAddr::is_ipv6));
    let sockets = families.into_iter().map(open).collect::<io::Result<Vec<_>>>()?;
    let (mut heard, mut buffer, start) = (BTreeMap::new(), [0; 2 * ROOM], Instant::now());
    while start.elapsed() < LISTEN_FOR && peers.iter().any(|peer| heard.get(peer) != Some(&Signature::Same)) {
        sleep(READ_EVERY).await;
        for socket in &sockets {
            for _ in 0..MAX_AT_ONCE {
                let Ok(received) = sys::receive(socket, &mut buffer) else { break };
                let sender = received.from.ip();
                let bytes = buffer.get(headers_len(sender.is_ipv6()) as usize..received.len).unwrap_or_default();
                let signature = match keys::verify(&port.keys.get(), datagram::is_signed(bytes), bytes) {
                    Ok(None | Some(0)) => Signature::Same,
                    Ok(Some(_)) => Signature::OtherKey,
                    Err(reason) => Signature::Refused(reason),
                };
                // Other packets may have come before the filter was attached.
                if peers.contains(&sender) && bytes.starts_with(&MAGIC) {
                    heard.entry(sender).and_modify(|best| *best = signature.min(*best)).or_insert(signature);
                }
            }
        }
    }
    Ok(heard)
}

fn open(ipv6: bool) -> io::Result<Socket> {
    let socket =
        Socket::new(if ipv6 { Domain::IPV6 } else { Domain::IPV4 }, Type::RAW.nonblocking(), Some(Protocol::UDP))?;
    Filter::default().accept_if(&[(Field::Word(headers_len(ipv6)), u32::from_be_bytes(MAGIC))]).attach(&socket)?;
    Ok(socket)
}

/// Only in IPv4 does a raw socket get the IP header.
fn headers_len(ipv6: bool) -> u32 {
    if ipv6 { UDP_HEADER_LEN } else { IPV4_HEADER_LEN + UDP_HEADER_LEN }
}
