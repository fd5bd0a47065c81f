//! The one buffer and the one pipe that all connections' bytes pass through. Both are empty between uses.

use std::io::{self, PipeReader, PipeWriter, Read};

use socket2::Socket;

use crate::net::sys;

pub const PASSAGE_BYTES: usize = 256 << 10;

pub struct Passage {
    buffer: Box<[u8]>,
    pipe: (PipeReader, PipeWriter),
    /// The most that may pass at once.
    pub room: usize,
}

impl Passage {
    pub fn new() -> io::Result<Self> {
        let pipe = io::pipe()?;
        // A smaller pipe is only slower.
        let _ = sys::set_pipe_size(&pipe.1, PASSAGE_BYTES);
        Ok(Self { buffer: vec![0; PASSAGE_BYTES].into(), pipe, room: PASSAGE_BYTES })
    }

    pub fn buffer(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.room]
    }

    /// Moves bytes without copying them. Returns how many `from` gave, and those that `to` did not take, whatever
    /// its reason. An error is `from`'s.
    pub fn splice(&mut self, from: &Socket, to: &Socket) -> io::Result<(usize, &[u8])> {
        let count = sys::splice(from, &self.pipe.1, self.room)?;
        let taken = if count == 0 { 0 } else { sys::splice(&self.pipe.0, to, count).unwrap_or(0) };
        let rest = &mut self.buffer[..count - taken];
        // Whatever stayed in the pipe would go to another client.
        self.pipe.0.read_exact(rest).expect("a pipe gives back what it was given");
        Ok((count, rest))
    }
}
