//! Sends ARP and NDP frames.

use std::io;

use socket2::{Domain, Socket, Type};

use super::sys;
use crate::net::socket::set_send_buffer;
use crate::wire::frame::Frame;

/// A takeover's announcements are written faster than a link sends them.
const SEND_BUFFER: usize = 4 << 20;

/// Its socket is bound to no protocol, so it receives nothing and can send on any link.
pub struct FrameSender(Socket);

impl FrameSender {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
        set_send_buffer(&socket, SEND_BUFFER)?;
        Ok(Self(socket))
    }

    /// Sends up to [`sys::MAX_FRAMES`] frames, each on the link with that index. Returns how many were sent.
    pub fn send<'a>(&self, frames: impl IntoIterator<Item = (u32, &'a Frame)>) -> io::Result<usize> {
        sys::send_frames(&self.0, frames.into_iter().map(|(link, frame)| (link, &**frame)))
    }
}
