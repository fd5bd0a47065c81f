//! The demo's client, which sends the VIP a numbered datagram every millisecond, and the echo service on each node.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::{NODES, Network, VIP};

const PERIOD: Duration = Duration::from_millis(1);
const ECHO_PORT: u16 = 7;

/// The client began to get its answers from another node.
#[derive(Clone, Copy)]
pub struct Switch {
    pub at: Instant,
    pub server: usize,
    pub lost: u32,
    /// From the first datagram without an answer to the new server's first answer.
    pub outage: Duration,
}

pub struct Client(Receiver<Switch>);

impl Client {
    pub fn start(network: &Network) -> io::Result<Self> {
        let services = (0..NODES.len()).map(|node| network.on_node(node, || open(ECHO_PORT)));
        let (services, socket) = (services.collect::<io::Result<Vec<_>>>()?, open(0)?);
        let (sender, switches) = mpsc::channel();
        thread::Builder::new().spawn(move || run_client(&socket, &services, &sender))?;
        Ok(Self(switches))
    }

    pub fn next_switch(&self, timeout: Duration) -> Option<Switch> {
        self.0.recv_timeout(timeout).ok()
    }
}

fn open(port: u16) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// The kernel carries a datagram across the bridge within the call that sends it, so one thread plays both ends.
fn run_client(socket: &UdpSocket, services: &[UdpSocket], sender: &Sender<Switch>) {
    let (mut server, mut expected, mut waiting_since) = (None, 0, None);
    let mut due = Instant::now();
    for number in 0u32.. {
        waiting_since.get_or_insert_with(Instant::now);
        socket.send_to(&number.to_be_bytes(), (VIP, ECHO_PORT)).ok();
        echo(services);

        let mut answer = [0; 5];
        while socket.recv(&mut answer).is_ok() {
            let [answered @ .., node] = answer;
            let (answered, node) = (u32::from_be_bytes(answered), usize::from(node));
            let waited = waiting_since.take().map(|since| since.elapsed()).unwrap_or_default();
            if server.replace(node) != Some(node) {
                let lost = answered.saturating_sub(expected);
                let outage = if lost == 0 && answered == number { Duration::ZERO } else { waited };
                sender.send(Switch { at: Instant::now(), server: node, lost, outage }).ok();
            }
            expected = answered + 1;
        }
        due = (due + PERIOD).max(Instant::now());
        thread::sleep(due.saturating_duration_since(Instant::now()));
    }
}

/// Each node answers with the number that it got, and its own.
fn echo(services: &[UdpSocket]) {
    let mut datagram = [0; 5];
    for (node, service) in services.iter().enumerate() {
        while let Ok((_, client)) = service.recv_from(&mut datagram) {
            datagram[4] = node as u8;
            service.send_to(&datagram, client).ok();
        }
    }
}
