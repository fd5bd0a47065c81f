//! Stands in for a node's own API server, by passing each connection to the one that all labs share.
//!
//! A NAT rule would be simpler, but would leave the node without the socket that a real server has for each client.

use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::{io, thread};

use socket2::Socket;

use crate::lab::{Host, OpenSockets, Registry, tcp_socket};

/// Its connections end when it is dropped.
pub struct Relay {
    _sockets: OpenSockets,
}

impl Relay {
    /// It listens on the server's port, at every address of the node.
    pub fn start(node: &Host, server: SocketAddr) -> Self {
        let sockets = OpenSockets::default();
        let (node, registry) = (node.clone(), sockets.registry());
        let listener = registry.add(node.enter(|| tcp_socket(server))).unwrap();
        listener.set_reuse_address(true).unwrap();
        listener.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, server.port())).into()).unwrap();
        listener.listen(128).unwrap();
        thread::spawn(move || {
            while let Ok((client, _)) = listener.accept() {
                let (upstream, registry) = (node.enter(|| tcp_socket(server)), registry.clone());
                thread::spawn(move || relay(client, upstream, server, &registry));
            }
        });
        Self { _sockets: sockets }
    }
}

fn relay(client: Socket, upstream: Socket, server: SocketAddr, registry: &Registry) -> Option<()> {
    let (client, upstream) = (registry.add(client)?, registry.add(upstream)?);
    upstream.connect(&server.into()).ok()?;
    let copy = |mut from: &Socket, mut to: &Socket| {
        io::copy(&mut from, &mut to).ok();
        to.shutdown(Shutdown::Both).ok();
    };
    thread::scope(|scope| {
        scope.spawn(|| copy(&client, &upstream));
        copy(&upstream, &client);
    });
    Some(())
}
