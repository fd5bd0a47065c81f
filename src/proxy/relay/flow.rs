//! One direction of a connection. Bytes go through a buffer that all connections share, and a flow keeps only what
//! its receiver would not take. So an idle connection has no buffer at all.

use std::io::ErrorKind;
use std::net::Shutdown;

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::Socket;

use super::buffer::SharedBuffer;

/// How much a flow may always buffer, whatever the others use. A TLS ClientHello is about half of it.
pub const OWN_BYTES: usize = 4 << 10;
/// After a read of this size, the next is likely to be large enough to gain from not being copied.
const BULK_BYTES: usize = 32 << 10;
/// How much a socket that is writable is taken to have room for, however small its send buffer.
const LEAST_ROOM: usize = 256 << 10;
/// After this many reads, the other connections have their turn.
const READS_PER_TURN: usize = 4;

/// A socket and its readiness. That must be remembered, because epoll is edge-triggered here.
pub struct Side {
    pub socket: Socket,
    readable: bool,
    writable: bool,
    hung_up: bool,
    /// How much can be spliced to it before the kernel must be asked again.
    room: usize,
}

impl Side {
    pub fn new(socket: Socket) -> Self {
        Self { socket, readable: false, writable: true, hung_up: false, room: 0 }
    }

    pub fn set_ready(&mut self, events: EventFlags) {
        self.hung_up |= events.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        self.readable |= self.hung_up || events.contains(EventFlags::IN);
        self.writable |= events.intersects(EventFlags::OUT | EventFlags::HUP | EventFlags::ERR);
    }

    /// Whether it is worth splicing to, or has failed. If not, epoll will tell when.
    fn has_room(&mut self) -> bool {
        if self.writable && self.room < LEAST_ROOM {
            // The kernel calls a socket writable while a third of its send buffer is free.
            self.writable = poll(&mut [PollFd::new(&self.socket, PollFlags::OUT)], Some(&Timespec::default())) != Ok(0);
            if self.writable {
                self.room = (self.socket.send_buffer_size().unwrap_or(0) / 3).max(LEAST_ROOM);
            }
        }
        self.writable
    }

    /// Returns how much was taken.
    fn write(&mut self, bytes: &[u8]) -> Result<usize, Broken> {
        if !self.writable {
            return Ok(0);
        }
        let count = match send(&self.socket, bytes, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN) => 0,
            count => count.map_err(|_| Broken::Receiver)?,
        };
        (self.writable, self.room) = (count == bytes.len(), 0);
        Ok(count)
    }
}

pub enum Broken {
    Sender,
    Receiver,
}

#[derive(Default)]
pub struct Flow {
    kept: Vec<u8>,
    /// How much of `kept` the receiver has.
    sent: usize,
    /// Everything so far is in `kept`, and could be sent to another receiver.
    is_recording: bool,
    is_bulk: bool,
    has_begun: bool,
    has_ended: bool,
    /// The receiver's socket has been shut down for writing.
    is_shut: bool,
}

impl Flow {
    /// A flow that can be rewound until it has carried [`OWN_BYTES`].
    pub fn recording() -> Self {
        Self { is_recording: true, ..Self::default() }
    }

    pub fn can_rewind(&self) -> bool {
        self.is_recording
    }

    pub fn rewind(&mut self) {
        (self.sent, self.is_shut) = (0, false);
    }

    pub fn stop_recording(&mut self) {
        self.is_recording = false;
        if self.sent == self.kept.len() {
            (self.kept, self.sent) = (Vec::new(), 0);
        }
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// The sender has no more, and the receiver has it all.
    pub fn is_over(&self) -> bool {
        self.has_ended && self.sent == self.kept.len()
    }

    pub fn memory(&self) -> usize {
        self.kept.capacity()
    }

    /// Copies what it can, and adds the count to `total`. Returns whether bytes are left that epoll will not report.
    pub fn pump(
        &mut self,
        from: &mut Side,
        to: &mut Side,
        shared: &mut SharedBuffer,
        total: &mut u64,
    ) -> Result<bool, Broken> {
        for _ in 0..READS_PER_TURN {
            if self.sent < self.kept.len() {
                self.sent += to.write(&self.kept[self.sent..])?;
                if self.sent < self.kept.len() {
                    return Ok(false);
                }
                if !self.is_recording || self.sent == OWN_BYTES {
                    self.stop_recording();
                }
            }
            // What a full receiver left in the pipe would have to be copied out, and kept.
            if self.has_ended || !from.readable || (self.is_bulk && !to.has_room()) {
                return Ok(false);
            }
            let count = if self.is_bulk { self.splice(from, to, shared)? } else { self.copy(from, to, shared)? };
            // A sender with nothing to read just now may be in the middle of a large transfer.
            if count > 0 || from.readable {
                self.is_bulk = count >= BULK_BYTES;
            }
            self.has_begun |= count > 0;
            *total += count as u64;
        }
        Ok(true)
    }

    /// Returns how much was read, and keeps what the receiver has not taken of it.
    fn copy(&mut self, from: &mut Side, to: &mut Side, shared: &mut SharedBuffer) -> Result<usize, Broken> {
        let buffer = shared.bytes();
        let room = if self.is_recording { OWN_BYTES - self.kept.len() } else { buffer.len() };
        let count = match recv(&from.socket, &mut buffer[..room], RecvFlags::empty()) {
            Err(Errno::AGAIN) => {
                from.readable = false;
                return Ok(0);
            }
            count => count.map_err(|_| Broken::Sender)?.0,
        };
        // A short read has emptied the socket, which saves asking again.
        from.readable = count == room || from.hung_up;
        self.has_ended = count == 0;
        let taken = if self.is_recording || count == 0 { 0 } else { to.write(&buffer[..count])? };
        self.kept.reserve_exact(count - taken);
        self.kept.extend_from_slice(&buffer[taken..count]);
        Ok(count)
    }

    /// Like [`Self::copy`], but it leaves the sender's EOF to that function, and a receiver's error to the next write.
    fn splice(&mut self, from: &mut Side, to: &mut Side, shared: &mut SharedBuffer) -> Result<usize, Broken> {
        let count = match shared.splice(&from.socket, &to.socket, to.room, &mut self.kept) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                from.readable = false;
                return Ok(0);
            }
            count => count.map_err(|_| Broken::Sender)?,
        };
        to.room -= count;
        Ok(count)
    }

    /// Sends EOF to the receiver once the flow is over.
    pub fn forward_eof(&mut self, to: &Side) {
        if self.is_over() && !std::mem::replace(&mut self.is_shut, true) {
            let _ = to.socket.shutdown(Shutdown::Write);
        }
    }
}
