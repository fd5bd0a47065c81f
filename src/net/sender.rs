//! Sends ARP and NDP frames.

use std::collections::BTreeMap;
use std::io;

use socket2::{Domain, Socket, Type};

use super::sys;
use super::topology::Topology;
use crate::net::socket::set_send_buffer;
use crate::wire::frame::Frame;
use crate::wire::infiniband;

/// A takeover's announcements are written faster than a link sends them.
const SEND_BUFFER: usize = 4 << 20;

/// Its socket is bound to no protocol, so it receives nothing and can send on any link.
pub struct FrameSender {
    socket: Socket,
    /// By their index.
    infiniband_links: BTreeMap<u32, infiniband::Port>,
    /// The kernel writes the link's header for this one. It is opened for the first InfiniBand link.
    infiniband_socket: Option<Socket>,
}

impl FrameSender {
    pub fn open(topology: &Topology) -> io::Result<Self> {
        let mut sender = Self { socket: open(Type::RAW)?, infiniband_links: BTreeMap::new(), infiniband_socket: None };
        sender.follow(topology);
        Ok(sender)
    }

    /// Call it when links have changed.
    pub fn follow(&mut self, topology: &Topology) {
        self.infiniband_links = topology.links.values().filter_map(|it| Some((it.index, it.infiniband?))).collect();
        if self.infiniband_socket.is_none() && !self.infiniband_links.is_empty() {
            // The next change tries again.
            self.infiniband_socket = open(Type::DGRAM).ok();
        }
    }

    /// Sends each frame on the link with that index. Returns how many were sent.
    pub fn send<'a>(&self, frames: impl IntoIterator<Item = (u32, &'a Frame)>) -> io::Result<usize> {
        let (mut frames, mut sent) = (frames.into_iter().map(|(link, frame)| (link, &**frame)).peekable(), 0);
        while self.infiniband_links.is_empty() && frames.peek().is_some() {
            sent += sys::send_frames(&self.socket, frames.by_ref().take(sys::MAX_FRAMES))?;
        }
        for (link, frame) in frames {
            match self.send_one(link, frame) {
                Ok(()) => sent += 1,
                Err(error) if sent == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(sent)
    }

    fn send_one(&self, link: u32, frame: &[u8]) -> io::Result<()> {
        let Some(port) = self.infiniband_links.get(&link) else {
            return sys::send_frames(&self.socket, [(link, frame)].into_iter()).map(drop);
        };
        let socket = self.infiniband_socket.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let (protocol, packet) = infiniband::from_ethernet(frame, port.address).ok_or(io::ErrorKind::Unsupported)?;
        sys::send_on_infiniband(socket, link, protocol, port.broadcast.0, &packet)
    }
}

fn open(kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::PACKET, kind, None)?;
    set_send_buffer(&socket, SEND_BUFFER)?;
    Ok(socket)
}
