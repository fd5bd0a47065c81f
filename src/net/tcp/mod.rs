//! The kernel's TCP connections on some addresses: finds them, notices when they change, ends them, and wakes their clients.

mod activity;
#[cfg(test)]
mod in_a_namespace;
mod sockets;
mod tickle;

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

pub use self::activity::Activity;
pub use self::sockets::{Socket, destroy};
pub use self::tickle::{Segment, Tickler};
use super::{conntrack, neighbours};
use crate::base::Connection;

#[derive(Default)]
pub struct Scan {
    /// The connections that this node serves with a socket, or passes on by NAT as kube-proxy does.
    pub served: BTreeSet<Connection>,
    /// All sockets whose own address is one of the addresses, but not those that listen.
    pub sockets: Vec<Socket>,
    /// The sockets of this node's programs that are connected to another holder.
    pub outgoing: Vec<Socket>,
    /// The connections that this node's containers have made to another holder.
    pub forwarded: BTreeSet<Connection>,
}

/// It walks through every socket and every conntrack entry, so keep it off the elections' threads.
pub fn scan(is_wanted: impl Fn(IpAddr) -> bool) -> io::Result<Scan> {
    let mut scan = Scan::default();
    sockets::list(|socket| {
        if is_wanted(socket.local.ip()) {
            scan.served.extend(socket.is_connected.then(|| Connection::new(socket.local, socket.remote)));
            scan.sockets.push(socket);
        } else if is_wanted(socket.remote.ip()) && socket.is_connected {
            scan.outgoing.push(socket);
        }
    })?;
    conntrack::list(|conntrack::Entry { original, reply, .. }| match original.destination {
        server if !is_wanted(server.ip()) => {}
        server if server != reply.source => _ = scan.served.insert(Connection::new(server, original.source)),
        // The server saw a masqueraded container under this node's address.
        server => _ = scan.forwarded.insert(Connection::new(server, reply.destination)),
    })?;
    let ends_here = BTreeSet::from_iter(scan.sockets.iter().map(|it| Connection::new(it.local, it.remote)));
    let is_elsewhere = |connection: &Connection| !ends_here.contains(connection) && !scan.served.contains(connection);
    scan.outgoing.retain(|socket| is_elsewhere(&Connection::new(socket.remote, socket.local)));
    scan.forwarded.retain(is_elsewhere);
    scan.served.retain(Connection::has_remote_client);
    if !scan.served.is_empty() {
        let macs = neighbours::macs()?;
        let with_mac = |it: Connection| Connection { client_mac: macs.get(&it.client.ip()).copied(), ..it };
        scan.served = scan.served.into_iter().map(with_mac).collect();
    }
    Ok(scan)
}
