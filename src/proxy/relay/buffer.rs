//! The one buffer and the one pipe that all connections' bytes pass through. Both are empty between uses.

use std::io::{self, PipeReader, PipeWriter, Read};

use socket2::Socket;

use crate::net::sys;

pub const BUFFER_BYTES: usize = 256 << 10;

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
        let _ = sys::set_pipe_size(&pipe.1, BUFFER_BYTES);
        Ok(Self { bytes: vec![0; BUFFER_BYTES].into(), pipe, limit: BUFFER_BYTES })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.limit]
    }

    /// Moves bytes without copying them. Returns how many were read from `from`, and those that `to` did not accept for
    /// any reason. An error is always from reading.
    pub fn splice(&mut self, from: &Socket, to: &Socket) -> io::Result<(usize, &[u8])> {
        let count = sys::splice(from, &self.pipe.1, self.limit)?;
        let taken = if count == 0 { 0 } else { sys::splice(&self.pipe.0, to, count).unwrap_or(0) };
        let rest = &mut self.bytes[..count - taken];
        // Whatever stayed in the pipe would go to another client.
        self.pipe.0.read_exact(rest).expect("a pipe gives back what it was given");
        Ok((count, rest))
    }
}
