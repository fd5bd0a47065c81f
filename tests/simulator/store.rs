//! The Lease, and the task that stands between it and each election.

use std::time::Duration;

use crate::election::{Event, Owner, Record, StoreEvent, Write};
use crate::world::{MS, Nanos, Pending, SECOND, Setup, World};

const DEADLINE: Nanos = 2 * SECOND;
/// With nothing on the watch for this long, the task reads the record.
const QUIET: Nanos = 3 * SECOND;

/// How the store treats one machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Prompt,
    Slow,
    ReadOnly,
    Refused,
    /// Nothing is answered, but writes may land long after they were given up on.
    Hung,
}

impl Access {
    pub fn reads(self) -> bool {
        !matches!(self, Self::Refused | Self::Hung)
    }

    pub fn writes(self) -> bool {
        matches!(self, Self::Prompt | Self::Slow)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lease {
    pub holder: Option<usize>,
    pub by_vipd: bool,
    pub term: u64,
    pub duration: Nanos,
    pub written: Nanos,
}

#[derive(Clone, Default)]
pub struct Store {
    pub lease: Option<Lease>,
    pub revision: u64,
}

impl Store {
    fn record_for(&self, reader: usize) -> Record {
        let owner = match self.lease.map(|lease| (lease.holder, lease.by_vipd)) {
            None => Owner::Absent,
            Some((None, _)) => Owner::Released,
            Some((Some(holder), true)) => Owner::Vipd(Setup::address(holder)),
            Some((Some(holder), false)) if holder == reader => Owner::SameName,
            Some((Some(_), false)) => Owner::Foreign,
        };
        let (term, duration) = self.lease.map_or((0, 0), |lease| (lease.term, lease.duration));
        Record {
            revision: self.revision,
            renewal: self.revision,
            owner,
            term,
            duration: Some(Duration::from_nanos(duration)),
        }
    }
}

impl World {
    fn latency(&mut self, host: usize) -> Nanos {
        self.random.span(if self.hosts[host].store_access == Access::Slow { 200 * MS..1900 * MS } else { MS..20 * MS })
    }

    pub fn set_lease(&mut self, lease: Option<Lease>) {
        if self.logs_packets || lease.map(|it| it.holder) != self.store.lease.map(|it| it.holder) {
            self.log(None, || format!("the Lease is now {lease:?}"));
        }
        (self.store.lease, self.store.revision) = (lease, self.store.revision + 1);
        for host in 0..self.hosts.len() {
            let delay = self.latency(host);
            self.after(delay, Pending::Watch { host });
        }
    }

    pub fn delete_lease(&mut self) {
        self.checker.lease_deleted = Some(self.now);
        self.set_lease(None);
    }

    fn deliver_store_event(&mut self, host: usize, event: StoreEvent) {
        if let Some(daemon) = &mut self.hosts[host].daemon {
            daemon.next_store_check = self.now + QUIET;
            self.deliver(host, Event::Store(event));
        }
    }

    pub fn watch_fires(&mut self, host: usize) {
        if self.hosts[host].store_access.reads() {
            self.deliver_store_event(host, StoreEvent::Read(self.store.record_for(host)));
        }
    }

    pub fn check_store(&mut self, host: usize) {
        let reads = self.hosts[host].store_access.reads();
        self.deliver_store_event(
            host,
            if reads { StoreEvent::Read(self.store.record_for(host)) } else { StoreEvent::Unavailable },
        );
    }

    pub fn send_write(&mut self, host: usize, write: Write) {
        let (run, latency) = (self.hosts[host].run(), self.latency(host));
        let failed =
            Pending::Event { host, run: run.unwrap_or_default(), event: Event::Store(StoreEvent::WriteFailed) };
        match self.hosts[host].store_access {
            Access::Prompt | Access::Slow => self.after(latency, Pending::Write { host, run, write }),
            Access::ReadOnly | Access::Refused => self.after(latency, failed),
            Access::Hung => {
                self.after(DEADLINE, failed);
                if self.random.percent(50) {
                    let late = self.random.span(100 * MS..20 * SECOND);
                    self.after(late, Pending::Write { host, run: None, write });
                }
            }
        }
    }

    pub fn write_arrives(&mut self, host: usize, run: Option<u64>, write: Write) {
        let (Write::Hold { over, .. } | Write::Release { over }) = write;
        let wins = over == self.store.revision;
        if wins {
            self.check_write(host);
            let (holder, term, duration) = match write {
                Write::Hold { term, duration, .. } => (Some(host), term, duration.as_nanos() as Nanos),
                Write::Release { .. } => (None, self.store.lease.map_or(0, |lease| lease.term), SECOND),
            };
            self.set_lease(Some(Lease { holder, by_vipd: true, term, duration, written: self.now }));
        }
        if run.is_some() && run == self.hosts[host].run() {
            let record = self.store.record_for(host);
            if wins {
                self.deliver_store_event(host, StoreEvent::Written(record));
            } else {
                self.deliver_store_event(host, StoreEvent::Conflict);
                self.deliver_store_event(host, StoreEvent::Read(record));
            }
        }
    }
}
