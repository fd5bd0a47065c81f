//! The thread. A turn reads the notices, scans if that is due, lets each election exchange its lists, and sends tickles.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;
use tracing::{debug, error};

use super::election::Election;
use super::scanner::{AFTER_ACTIVITY, Scanner};
use super::tickles::Tickles;
use super::{ElectionId, Event, MAX_CONNECTIONS, Notice, Progress};
use crate::base::{BootTime, Connection, lock};
use crate::net::poller::{Poller, Waker};
use crate::net::sys::boot_time;
use crate::net::tcp::{self, Socket};

/// Closing an IPv6 socket resets its client. If that came before the successor's announcement, the client would send
/// its next SYN here, and lose a second.
const CLOSE_AFTER: Duration = Duration::from_millis(30);
/// So many sockets are closed in a turn, which leaves time for the lists and the tickles.
const CLOSES_PER_TURN: usize = 128;
/// How often the port is read for an election that has stopped.
const STOPPED_POLL: Duration = Duration::from_millis(1);
const IDLE: Duration = Duration::from_secs(3600);

pub struct Worker {
    waker: Waker,
    is_enabled: bool,
    elections: BTreeMap<ElectionId, Election>,
    scanner: Scanner,
    tickles: Tickles,
    /// Since the last scan: the addresses that have left for good, and those that were taken and announced.
    departed: BTreeMap<IpAddr, ElectionId>,
    arrived: BTreeSet<IpAddr>,
    /// An arrival need not wait for the pause after a routine scan, but does for that after another arrival's.
    next_arrival_scan: BootTime,
    /// Sockets whose address has left, and which could only hang. The last is closed first.
    to_close: Vec<Socket>,
    close_from: BootTime,
    waiters: Vec<(Progress, oneshot::Sender<()>)>,
}

impl Worker {
    pub fn new(waker: Waker) -> Self {
        let (elections, tickles, departed, arrived, next_arrival_scan, to_close, close_from, waiters) =
            Default::default();
        let scanner = Scanner::new(waker.sibling());
        Self {
            waker,
            is_enabled: true,
            elections,
            scanner,
            tickles,
            departed,
            arrived,
            next_arrival_scan,
            to_close,
            close_from,
            waiters,
        }
    }

    pub fn run(mut self, mut poller: Poller, queue: &Arc<Mutex<Vec<Notice>>>) {
        let (mut ready, mut notices) = (Vec::new(), Vec::new());
        // It ends when the last handle has gone.
        while Arc::weak_count(queue) > 0 {
            if let Err(error) = poller.wait(self.deadline(), &mut ready) {
                return error!("idle clients will no longer be woken, as their thread cannot wait: {error}");
            }
            self.scanner.notice_activity(&mem::take(&mut ready));
            notices.append(&mut lock(queue));
            if !notices.is_empty() {
                self.read(mem::take(&mut notices));
            }
            self.turn();
        }
    }

    fn read(&mut self, notices: Vec<Notice>) {
        let (mut taken, mut released) = (BTreeSet::new(), BTreeSet::new());
        for notice in notices {
            match notice {
                Notice::Started(id, counts, span) => _ = self.elections.insert(id, Election::new(counts, span)),
                Notice::Members(id, members) => {
                    self.elections.entry(id).and_modify(|election| election.set_members(*members, &self.waker));
                }
                Notice::Address(id, address, event) => {
                    self.elections.entry(id).and_modify(|it| it.tracker.address_changed(boot_time(), address, event));
                    match event {
                        Event::Taken | Event::Kept => {
                            self.departed.remove(&address);
                            taken.insert(address);
                        }
                        Event::Announced if self.is_enabled => self.note_arrival(address),
                        Event::Announced => {}
                        Event::Released => _ = released.insert(address),
                        Event::Departed => _ = self.departed.insert(address, id),
                    }
                }
                Notice::Stopped(id) => _ = self.elections.entry(id).and_modify(|election| election.has_stopped = true),
                Notice::Enabled(is_enabled) => self.is_enabled = is_enabled,
                Notice::WaitFor(progress, reply) => self.waiters.push((progress, reply)),
            }
        }
        let held = self.elections.values().filter(|it| !it.has_stopped).flat_map(|election| election.tracker.held());
        self.scanner.watch(held.filter(|_| self.is_enabled).collect());
        self.to_close.retain(|socket| !taken.contains(&socket.local.ip()));
        self.tickles.schedule.cancel(|connection| released.contains(&connection.server.ip()));
    }

    /// The scan waits a moment, which leaves the CPU to the takeover and to the first clients.
    fn note_arrival(&mut self, address: IpAddr) {
        if self.arrived.is_empty() {
            self.next_arrival_scan = self.next_arrival_scan.max(boot_time() + AFTER_ACTIVITY);
        }
        self.arrived.insert(address);
    }

    fn turn(&mut self) {
        self.exchange_lists();
        self.tickles.send_due(boot_time());
        if !self.departed.is_empty() || self.next_scan().is_some_and(|due| due <= boot_time()) {
            self.scan();
            self.exchange_lists();
        }
        self.close_sockets();
        self.elections.retain(|_, election| !(election.has_stopped && election.tracker.has_handed_over()));

        let is_clean = self.to_close.is_empty() && !self.elections.values().any(|election| election.has_stopped);
        let has_reached =
            |progress| is_clean && (progress == Progress::CleanedUp || self.tickles.schedule.allows_exit());
        self.waiters.extract_if(.., |(progress, _)| has_reached(*progress)).for_each(|(_, reply)| _ = reply.send(()));
    }

    /// Only the last list of an address that has left comes before the tickles.
    fn next_scan(&self) -> Option<BootTime> {
        let due = if self.arrived.is_empty() { self.scanner.deadline() } else { Some(self.next_arrival_scan) };
        due.filter(|_| !self.tickles.schedule.is_urgent())
    }

    fn exchange_lists(&mut self) {
        let replicated: usize = self.elections.values().map(|election| election.tracker.replicated_count()).sum();
        let mut room = MAX_CONNECTIONS - replicated;
        for election in self.elections.values_mut() {
            match self.is_enabled {
                true => election.turn(boot_time(), &mut room, &mut self.tickles.schedule),
                false => election.forget_connections(),
            }
        }
    }

    fn scan(&mut self) {
        let (departed, arrived) = (mem::take(&mut self.departed), mem::take(&mut self.arrived));
        let held = self.elections.iter().flat_map(|(id, it)| it.tracker.held().map(|address| (address, *id)));
        let mut owners = BTreeMap::from_iter(held);
        owners.extend(&departed);
        let Some(scan) = self.scanner.scan(|address| owners.contains_key(&address)) else { return };
        if !arrived.is_empty() {
            self.next_arrival_scan = self.scanner.pause_until;
        }

        // A tickle would not do for these: in IPv6, their answer would follow a cached route to the old holder.
        let stranded = Vec::from_iter(scan.outgoing.into_iter().filter(|socket| arrived.contains(&socket.remote.ip())));
        close(&stranded);
        if self.to_close.is_empty() {
            self.close_from = boot_time() + CLOSE_AFTER;
        }
        self.to_close.extend(scan.sockets.into_iter().filter(|socket| departed.contains_key(&socket.local.ip())));
        // A client on this node has the address at both ends, and no tickle can reach it.
        self.to_close.sort_by_key(|socket| socket.local.ip() == socket.remote.ip());

        let by_election = |connections: BTreeSet<Connection>| {
            let mut lists = BTreeMap::<ElectionId, Vec<Connection>>::new();
            for connection in connections.into_iter().filter(|_| self.is_enabled) {
                lists.entry(owners[&connection.server.ip()]).or_default().push(connection);
            }
            lists
        };
        let (mut served, mut forwarded) = (by_election(scan.served), by_election(scan.forwarded));
        let mut room = MAX_CONNECTIONS;
        for (id, election) in &mut self.elections {
            let mut listed = served.remove(id).unwrap_or_default();
            let unlisted = listed.split_off(room.min(listed.len())).len();
            room -= listed.len();
            election.set_connections(listed, unlisted);
            // This node drops a segment that the old holder sends from an address that is now its own.
            let mut own = forwarded.remove(id).unwrap_or_default();
            own.retain(|connection| arrived.contains(&connection.server.ip()));
            election.wake(boot_time(), own, &mut self.tickles.schedule);
        }
    }

    fn close_sockets(&mut self) {
        if self.to_close.is_empty() || boot_time() < self.close_from {
            return;
        }
        close(&self.to_close.split_off(self.to_close.len().saturating_sub(CLOSES_PER_TURN)));
    }

    fn deadline(&self) -> BootTime {
        let now = boot_time();
        let elections = self.elections.values().map(|election| match election.has_stopped {
            true => Some(now + STOPPED_POLL),
            false => election.tracker.deadline().filter(|_| self.is_enabled),
        });
        let own = [
            self.next_scan(),
            self.tickles.schedule.deadline(),
            (!self.to_close.is_empty()).then_some(self.close_from),
        ];
        elections.chain(own).flatten().min().unwrap_or(now + IDLE)
    }
}

fn close(sockets: &[Socket]) {
    if !sockets.is_empty()
        && let Err(error) = tcp::destroy(sockets)
    {
        debug!("cannot close the local sockets that a move has broken: {error}");
    }
}
