//! Copies a list of connections to one peer, as a stream of changes.
//!
//! Only one update is under way at a time, so a long list cannot crowd the heartbeats out of the peer's socket.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::base::{BootTime, Connection};
use crate::wire::clients::{Change, Datagram, MAX_CHANGES, Position};

/// The wait for an acknowledgement. It doubles with each miss, up to [`CONFIRM_EVERY`].
const FIRST_TIMEOUT: Duration = Duration::from_millis(20);
/// An unchanged list is confirmed this often, which finds a peer that has restarted. An empty one is not.
const CONFIRM_EVERY: Duration = Duration::from_secs(1);

/// Sorted, and shared by the senders of all peers.
pub type List = Arc<[Connection]>;

/// The changes that turn one list into another.
#[derive(Default)]
struct Diff {
    old: List,
    new: List,
    old_index: usize,
    new_index: usize,
}

impl Iterator for Diff {
    type Item = Change;

    fn next(&mut self) -> Option<Change> {
        loop {
            match (self.old.get(self.old_index), self.new.get(self.new_index)) {
                (Some(old), Some(new)) if old == new => {
                    (self.old_index, self.new_index) = (self.old_index + 1, self.new_index + 1);
                }
                (Some(&old), new) if new.is_none_or(|new| old < *new) => {
                    self.old_index += 1;
                    return Some(Change::Closed(old));
                }
                (_, new) => return new.copied().inspect(|_| self.new_index += 1).map(Change::Opened),
            }
        }
    }
}

pub struct Sender {
    position: Position,
    diff: Diff,
    unacknowledged: Option<Vec<Change>>,
    /// How often that update has been sent.
    attempts: u32,
    last_sent: BootTime,
    ports: RangeInclusive<u16>,
    pub port: u16,
}

impl Sender {
    /// Until the peer answers, its possible ports are tried in turn.
    pub fn new(stream: u32, ports: RangeInclusive<u16>) -> Self {
        let (position, port) = (Position { stream, sequence: 0 }, *ports.start());
        let last_sent = BootTime::default();
        Self { position, diff: Diff::default(), unacknowledged: None, attempts: 0, last_sent, ports, port }
    }

    /// The update that is due, if any.
    pub fn poll(&mut self, now: BootTime, list: &List) -> Option<Datagram> {
        let is_due = self.deadline().is_some_and(|deadline| deadline <= now);
        if self.unacknowledged.is_none() {
            self.unacknowledged = Some(self.next_changes(list)).filter(|changes| is_due || !changes.is_empty());
        } else if is_due {
            self.port = if self.port < *self.ports.end() { self.port + 1 } else { *self.ports.start() };
        } else {
            return None;
        }
        let changes = self.unacknowledged.clone()?;
        (self.attempts, self.last_sent) = (self.attempts.saturating_add(1), now);
        Some(Datagram::Update(self.position, changes))
    }

    /// A list is sent to its end before a newer one is begun.
    fn next_changes(&mut self, list: &List) -> Vec<Change> {
        let changes = Vec::from_iter(self.diff.by_ref().take(MAX_CHANGES));
        if !changes.is_empty() || Arc::ptr_eq(&self.diff.new, list) {
            return changes;
        }
        self.diff = Diff { old: self.diff.new.clone(), new: list.clone(), ..Diff::default() };
        self.next_changes(list)
    }

    pub fn deadline(&self) -> Option<BootTime> {
        match self.unacknowledged {
            Some(_) => Some(self.last_sent + (FIRST_TIMEOUT * (1 << (self.attempts - 1).min(8))).min(CONFIRM_EVERY)),
            None => (!self.diff.new.is_empty()).then(|| self.last_sent + CONFIRM_EVERY),
        }
    }

    /// Whether an update is under way to a peer that has been answering.
    pub fn is_busy(&self) -> bool {
        self.unacknowledged.is_some() && self.attempts <= 2
    }

    pub fn acknowledged(&mut self, position: Position, port: u16) {
        if position == self.position && self.unacknowledged.take().is_some() {
            (self.position, self.attempts, self.port) = (position.next(), 0, port);
        }
    }

    pub fn restart(&mut self, position: Position, port: u16) {
        if position == self.position {
            *self = Self { port, ..Self::new(position.stream.wrapping_add(1), self.ports.clone()) };
        }
    }
}

/// The copy of one peer's list.
#[derive(Default)]
pub struct Replica {
    pub connections: BTreeSet<Connection>,
    last: Option<Position>,
}

/// What an update did.
#[derive(Default)]
pub struct Applied {
    pub opened: Vec<Connection>,
    /// Those that were opened and found no room.
    pub dropped: usize,
}

impl Replica {
    /// Adds at most `room` connections. Returns `None` if updates before this one are missing.
    pub fn apply(&mut self, position: Position, changes: Vec<Change>, room: usize) -> Option<Applied> {
        let mut applied = Applied::default();
        let most = self.connections.len() + room;
        match self.last.filter(|last| last.stream == position.stream) {
            Some(last) if position.sequence <= last.sequence => return Some(applied),
            Some(last) if position == last.next() => {}
            None if position.sequence == 0 => self.connections.clear(),
            _ => return None,
        }
        self.last = Some(position);
        for change in changes {
            match change {
                Change::Closed(connection) => _ = self.connections.remove(&connection),
                Change::Opened(_) if self.connections.len() >= most => applied.dropped += 1,
                Change::Opened(connection) => {
                    applied.opened.extend(self.connections.insert(connection).then_some(connection))
                }
            }
        }
        Some(applied)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clients::tracker::tests::connection;

    #[test]
    fn a_replica_catches_up_whatever_was_lost_repeated_reordered_or_restarted() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut sender, mut replica) = (Sender::new(7, 7446..=7447), Replica::default());
            let (mut now, mut list, mut in_flight) = (BootTime::default(), List::default(), Vec::new());
            for step in 0..1500 {
                let is_faulty = step < 1000;
                now = now + Duration::from_millis(10);
                if is_faulty && random.u8(..) < 8 {
                    list =
                        (1..random.u16(1..200)).filter(|_| random.bool()).map(|port| connection(100, port)).collect();
                }
                if is_faulty && random.u8(..) < 2 {
                    replica = Replica::default();
                }
                in_flight.extend(sender.poll(now, &list).filter(|_| sender.port == 7447));
                if in_flight.is_empty() || is_faulty && random.bool() {
                    continue;
                }
                let datagram = in_flight.remove(if is_faulty { random.usize(..in_flight.len()) } else { 0 });
                match (is_faulty.then(|| random.u8(..5)), datagram) {
                    (Some(0), _) => {}
                    (Some(1), datagram) => in_flight.extend([datagram.clone(), datagram]),
                    (_, Datagram::Update(position, changes)) => {
                        let applied = replica.apply(position, changes, usize::MAX / 2);
                        in_flight.push(applied.map_or(Datagram::Restart(position), |_| Datagram::Ack(position)));
                    }
                    (_, Datagram::Ack(position)) => sender.acknowledged(position, 7447),
                    (_, Datagram::Restart(position)) => sender.restart(position, 7447),
                    (_, Datagram::Waking(_)) => unreachable!(),
                }
            }
            assert!(replica.connections.iter().eq(&*list), "seed {seed}");
        }
    }

    #[test]
    fn an_empty_list_costs_nothing_and_an_unchanged_one_a_datagram_a_second() {
        for (list, expected) in [(List::default(), 0), (List::from([connection(100, 1)]), 10)] {
            let mut sender = Sender::new(7, 7446..=7446);
            let sent = (0..1000).filter_map(|step| {
                let update = sender.poll(BootTime::default() + step * Duration::from_millis(10), &list)?;
                sender.acknowledged(sender.position, 7446);
                Some(update)
            });
            assert_eq!(sent.count(), expected);
        }
    }
}
