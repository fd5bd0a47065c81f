//! Shows which connections have been copied to a standby.
//!
//! The count in `vipd status` cannot show it where other programs open and close connections to the VIP too.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV4};
use std::sync::{Arc, Mutex};

use socket2::{Domain, Protocol, Socket, Type};

use crate::lab::*;

/// The clients of one server in the lists that a node has received, over IPv4.
pub struct ListedClients {
    server: SocketAddrV4,
    clients: Arc<Mutex<BTreeSet<SocketAddr>>>,
    _reader: Ticker,
}

impl ListedClients {
    pub fn record(standby: &Host, server: SocketAddr) -> Self {
        let SocketAddr::V4(server) = server else { panic!("{server} is not IPv4") };
        let socket = standby.enter(|| Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(Protocol::UDP))).unwrap();
        let clients = Arc::<Mutex<BTreeSet<_>>>::default();
        let (record, mut datagram) = (clients.clone(), [0; 2048]);
        let _reader = Ticker::start(millis(20), move || {
            while let Ok(length) = (&socket).read(&mut datagram) {
                record.lock().unwrap().extend(opened(&datagram[..length], server));
            }
        });
        Self { server, clients, _reader }
    }

    /// Waits until each client that the holder's kernel has, but for the holder itself, has been listed.
    #[track_caller]
    pub fn wait_for_clients_of(&self, holder: &Host) {
        let filter = format!("state established src {} and not dst {}", self.server, self.server.ip());
        wait_until(&format!("every client of {holder} has been listed"), || {
            let sockets = holder.run(holder.command("ss").arg("-Htn").args(filter.split(' '))).expect_success();
            let connected = sockets.lines().map(|line| line.split_whitespace().last().unwrap().parse().unwrap());
            let connected = BTreeSet::from_iter(connected);
            !connected.is_empty() && connected.is_subset(&self.clients.lock().unwrap())
        });
    }
}

/// An entry is a 1 for "opened", then the server's end and the client's. Each has 16 bytes of address, and a port.
fn opened(datagram: &[u8], server: SocketAddrV4) -> Vec<SocketAddr> {
    let start = [&[1][..], &server.ip().to_ipv6_mapped().octets(), &server.port().to_be_bytes()].concat();
    let client = |entry: &[u8]| {
        let (address, port) = entry.strip_prefix(&*start)?.split_first_chunk::<16>()?;
        Some((Ipv6Addr::from(*address).to_canonical(), u16::from_be_bytes(*port.first_chunk()?)).into())
    };
    datagram.windows(start.len() + 18).filter_map(client).collect()
}
