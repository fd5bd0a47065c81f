//! The one buffer and the one pipe that all connections' bytes pass through. Both are empty between uses.

use std::io::{self, PipeReader, PipeWriter, Read};

use socket2::Socket;

use crate::net::sys;

/// A flow that fills the buffer goes on through the pipe.
const BUFFER_BYTES: usize = 64 << 10;
/// The most that Linux grants by default without a capability. An empty pipe holds no pages.
pub const PIPE_BYTES: usize = 1 << 20;

pub struct SharedBuffer {
    bytes: Box<[u8]>,
    pipe: (PipeReader, PipeWriter),
    /// The most bytes that one read may take.
    pub limit: usize,
}

impl SharedBuffer {
    pub fn new() -> io::Result<Self> {
        let pipe = io::pipe()?;
        // A smaller pipe is only slower.
        let _ = sys::set_pipe_size(&pipe.1, PIPE_BYTES);
        Ok(Self { bytes: vec![0; BUFFER_BYTES].into(), pipe, limit: PIPE_BYTES })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.limit.min(BUFFER_BYTES)]
    }

    /// Moves bytes without copying them, and returns how many were read from `from`. Those that `to` does not accept,
    /// for any reason, are added to `kept`. An error is always from reading.
    pub fn splice(&mut self, from: &Socket, to: &Socket, at_most: usize, kept: &mut Vec<u8>) -> io::Result<usize> {
        let count = sys::splice(from, &self.pipe.1, at_most.min(self.limit))?;
        let taken = if count == 0 { 0 } else { sys::splice(&self.pipe.0, to, count).unwrap_or(0) };
        // Whatever stayed in the pipe would go to another client.
        let start = kept.len();
        kept.reserve_exact(count - taken);
        kept.resize(start + count - taken, 0);
        self.pipe.0.read_exact(&mut kept[start..]).expect("a pipe gives back what it was given");
        Ok(count)
    }
}
