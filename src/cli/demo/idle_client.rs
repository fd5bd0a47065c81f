//! The demo's TCP client, which connects to the VIP and then only listens, and the service that greets it on each node.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{iter, thread};

use super::{NODES, Network, VIP};

const PORT: u16 = 7000;
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// A node has greeted the client on a new connection.
struct Greeting {
    at: Instant,
    server: usize,
}

pub struct IdleClient(Receiver<Greeting>);

impl IdleClient {
    /// The VIP should be up.
    pub fn start(network: &Network) -> io::Result<Self> {
        for node in 0..NODES.len() {
            let listener = network.on_node(node, || TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)))?;
            thread::Builder::new().spawn(move || greet(&listener, node))?;
        }
        let (sender, greetings) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            loop {
                if connect_and_listen(&sender).is_err() {
                    thread::sleep(RETRY_PAUSE);
                }
            }
        })?;
        Ok(Self(greetings))
    }

    /// When this node greeted the client, unless that takes longer than the timeout.
    pub fn served_by(&self, node: usize, timeout: Duration) -> Option<Instant> {
        let mut greetings = iter::from_fn(|| self.0.recv_timeout(timeout).ok());
        greetings.find(|greeting| greeting.server == node).map(|greeting| greeting.at)
    }
}

/// Fails if no node greets the client. Otherwise it returns when the connection ends.
fn connect_and_listen(sender: &Sender<Greeting>) -> io::Result<()> {
    let mut connection = TcpStream::connect((VIP, PORT))?;
    let mut node = [0];
    connection.read_exact(&mut node)?;
    sender.send(Greeting { at: Instant::now(), server: node[0].into() }).ok();
    // Nothing more is sent, and there is no keepalive, so only a reset ends this.
    connection.read_exact(&mut node).ok();
    Ok(())
}

/// Sends each client the node's number, and keeps the connection open.
fn greet(listener: &TcpListener, node: usize) {
    let mut connections = Vec::new();
    while let Ok((mut connection, _)) = listener.accept() {
        connection.write_all(&[node as u8]).ok();
        connections.push(connection);
    }
}
