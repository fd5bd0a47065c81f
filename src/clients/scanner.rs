//! Decides when to read the kernel's connections, and reads them.

use std::net::IpAddr;
use std::time::Duration;
use std::{io, mem};

use rustix::time::{ClockId, clock_gettime};
use tracing::warn;

use crate::base::{BootTime, Family};
use crate::net::poller::{Token, Waker};
use crate::net::socket::close_in_background;
use crate::net::sys::boot_time;
use crate::net::tcp::{self, Activity, Scan};

/// A scan follows a SYN by this long, which is enough for a nearby client to end its handshake.
pub const AFTER_ACTIVITY: Duration = Duration::from_millis(20);
/// One more follows after this long, for a distant client.
const FOLLOW_UP: Duration = Duration::from_secs(1);
/// This finds the connections that timed out, and those that got no packet to notice.
const AT_REST: Duration = Duration::from_secs(300);
/// The pause after a scan is this many times the CPU time that it took, within these bounds.
const PAUSE_PER_COST: u32 = 50;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct Scanner {
    waker: Waker,
    /// One for each family that has addresses.
    activities: Vec<Activity>,
    addresses: Vec<IpAddr>,
    saw_activity: bool,
    due: BootTime,
    pub pause_until: BootTime,
    last_error: Option<io::ErrorKind>,
}

impl Scanner {
    pub fn new(waker: Waker) -> Self {
        let (activities, addresses, saw_activity, due, pause_until, last_error) = Default::default();
        Self { waker, activities, addresses, saw_activity, due, pause_until, last_error }
    }

    /// Sets the addresses whose connections call for a scan when they open or close.
    pub fn watch(&mut self, addresses: Vec<IpAddr>) {
        if addresses == self.addresses {
            return;
        }
        self.addresses = addresses;
        self.due = self.due.min(boot_time() + AFTER_ACTIVITY);
        for family in Family::BOTH {
            if let Err(error) = self.watch_family(family) {
                warn!(
                    "cannot watch for new {family} connections, so only older ones are woken after a failure: {error}"
                );
            }
        }
    }

    fn watch_family(&mut self, family: Family) -> io::Result<()> {
        let addresses = Vec::from_iter(self.addresses.iter().copied().filter(|address| Family::of(*address) == family));
        let open = self.activities.extract_if(.., |activity| activity.family == family).next();
        if addresses.is_empty() {
            close_in_background(open);
            return Ok(());
        }
        let activity = open.map_or_else(|| Activity::open(family, &self.waker), Ok)?;
        activity.set_addresses(&addresses).map(|()| self.activities.push(activity))
    }

    pub fn notice_activity(&mut self, ready: &[Token]) {
        if ready.contains(&self.waker.token()) {
            (self.saw_activity, self.due) = (true, self.due.min(boot_time() + AFTER_ACTIVITY));
        }
    }

    /// When the next routine scan is due.
    pub fn deadline(&self) -> Option<BootTime> {
        (!self.addresses.is_empty()).then(|| self.due.max(self.pause_until))
    }

    pub fn scan(&mut self, is_wanted: impl Fn(IpAddr) -> bool) -> Option<Scan> {
        self.activities.iter().for_each(Activity::clear);
        let started = cpu_time();
        let scan = tcp::scan(is_wanted);
        let (cost, now) = (cpu_time().saturating_sub(started), boot_time());
        self.pause_until = now + (PAUSE_PER_COST * cost).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.due = now + if mem::take(&mut self.saw_activity) || scan.is_err() { FOLLOW_UP } else { AT_REST };

        let last_error = mem::replace(&mut self.last_error, scan.as_ref().err().map(io::Error::kind));
        if let Some(error) = scan.as_ref().err().filter(|_| last_error != self.last_error) {
            warn!(
                "cannot list the TCP connections, so idle clients will not learn of a move: {error}. \
                 The kernel needs the modules tcp_diag and nf_conntrack_netlink"
            );
        }
        scan.ok()
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
