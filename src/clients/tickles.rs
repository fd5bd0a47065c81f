//! Sends the tickles that the schedule says are due.

use std::io;

use tracing::debug;

use super::schedule::Schedule;
use crate::base::{BootTime, Connection};
use crate::net::tcp::{Segment, Tickler};

#[derive(Default)]
pub struct Tickles {
    pub schedule: Schedule,
    /// Open while anything is scheduled.
    tickler: Option<Tickler>,
}

impl Tickles {
    pub fn send_due(&mut self, now: BootTime) {
        let burst = self.schedule.poll(now);
        // A segment that cannot be sent is as good as lost, which the repeats allow for.
        let errors = burst.into_iter().filter_map(|(connection, segment)| self.send(connection, segment).err());
        if let Some(error) = errors.reduce(|first, _| first) {
            debug!("cannot send a TCP segment to an idle client: {error}");
        }
        if self.schedule.deadline().is_none() {
            self.tickler = None;
        }
    }

    fn send(&mut self, connection: Connection, segment: Segment) -> io::Result<()> {
        match &mut self.tickler {
            Some(tickler) => tickler,
            closed => closed.insert(Tickler::open()?),
        }
        .send(connection, segment)
    }
}
