//! Which tickle to send when.

use std::collections::VecDeque;
use std::time::Duration;

use super::MAX_CONNECTIONS;
use crate::base::{BootTime, Connection};
use crate::net::tcp::Segment;

/// At most this many segments are sent in each [`PACE`].
const BURST: usize = 100;
const PACE: Duration = Duration::from_millis(1);

/// Each connection gets these segments, each so long after the last. They are repeated because a router may not have
/// learnt of the move yet. A Linux client answers at most once in 500 ms, so an earlier repeat would be wasted.
const STEPS: [(Duration, Segment); 6] = [
    (Duration::ZERO, Segment::SynAck),
    (Duration::ZERO, Segment::Ack),
    (Duration::from_millis(600), Segment::SynAck),
    (Duration::ZERO, Segment::Ack),
    (Duration::from_millis(2400), Segment::SynAck),
    (Duration::ZERO, Segment::Ack),
];
const STEPS_BEFORE_EXIT: usize = 4;

#[derive(Default)]
pub struct Schedule {
    /// For each step, the connections that wait for it, in the order in which they are due.
    queues: [VecDeque<(BootTime, Connection)>; STEPS.len()],
    next_burst: BootTime,
}

impl Schedule {
    /// Returns how many found room.
    pub fn add(&mut self, now: BootTime, connections: impl Iterator<Item = Connection>) -> usize {
        let before = self.len();
        self.queues[0].extend(connections.take(MAX_CONNECTIONS - before).map(|connection| (now, connection)));
        self.len() - before
    }

    pub fn cancel(&mut self, is_cancelled: impl Fn(&Connection) -> bool) {
        self.queues.iter_mut().for_each(|queue| queue.retain(|(_, connection)| !is_cancelled(connection)));
    }

    /// What to send now. No connection gets a segment while another waits for an earlier one.
    pub fn poll(&mut self, now: BootTime) -> Vec<(Connection, Segment)> {
        if now < self.next_burst {
            return Vec::new();
        }
        let burst = Vec::from_iter((0..BURST).map_while(|_| self.pop(now)));
        if !burst.is_empty() {
            self.next_burst = now + PACE;
        }
        burst
    }

    fn pop(&mut self, now: BootTime) -> Option<(Connection, Segment)> {
        let step = self.queues.iter().position(|queue| queue.front().is_some_and(|(due, _)| *due <= now))?;
        let (_, connection) = self.queues[step].pop_front()?;
        if self.queues[step].is_empty() {
            self.queues[step].shrink_to_fit();
        }
        if let Some((pause, _)) = STEPS.get(step + 1) {
            self.queues[step + 1].push_back((now + *pause, connection));
        }
        Some((connection, STEPS[step].1))
    }

    pub fn deadline(&self) -> Option<BootTime> {
        self.queues.iter().filter_map(VecDeque::front).map(|(due, _)| self.next_burst.max(*due)).min()
    }

    /// Whether some connection has yet to get its first segment.
    pub fn is_urgent(&self) -> bool {
        !self.queues[0].is_empty()
    }

    pub fn allows_exit(&self) -> bool {
        self.queues[..STEPS_BEFORE_EXIT].iter().all(VecDeque::is_empty)
    }

    fn len(&self) -> usize {
        self.queues.iter().map(VecDeque::len).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clients::tracker::tests::connection;

    #[test]
    fn a_long_list_is_cut_to_the_limit_paced_and_sent_three_times_in_each_form() {
        let (mut schedule, start) = (Schedule::default(), BootTime::default());
        let connections = [100, 101].into_iter().flat_map(|host| (1..=40_000).map(move |port| connection(host, port)));
        assert_eq!(schedule.add(start, connections), MAX_CONNECTIONS);

        let mut sent = Vec::new();
        while let Some(now) = schedule.deadline() {
            let burst = schedule.poll(now);
            assert!(burst.len() <= BURST && schedule.poll(now + PACE / 2).is_empty());
            sent.extend(burst.into_iter().map(|(connection, segment)| (now - start, connection, segment)));
        }
        assert_eq!(sent.len(), 6 * MAX_CONNECTIONS);
        assert!(sent[..MAX_CONNECTIONS].iter().all(|(.., segment)| *segment == Segment::SynAck));
        assert!(sent[10_000 - 1].0 < Duration::from_millis(100));

        sent.retain(|(_, to, _)| *to == connection(100, 1));
        assert!(sent.iter().map(|(.., segment)| *segment).eq([Segment::SynAck, Segment::Ack].repeat(3)));
        assert!(sent[2].0 - sent[1].0 > Duration::from_millis(500));
    }
}
