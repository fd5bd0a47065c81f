//! A lease as it is stored, and as the client times it.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::base::BootTime;
use crate::wire::dhcp::Grant;

/// The address goes this long before the server may give it to another host.
const MARGIN: Duration = Duration::from_secs(1);
const MIN_RENEWAL: Duration = Duration::from_secs(2);
/// Even an endless lease is renewed, so that a new reservation is noticed and a lost record is restored.
const MAX_RENEWAL: Duration = Duration::from_secs(12 * 60 * 60);
const MAX_SERVER_LEN: usize = 130;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub address: IpAddr,
    /// The server's identifier: its IPv4 address, or its DUID.
    pub server: Vec<u8>,
    /// How long it was granted for.
    pub seconds: u32,
    /// In seconds since 1970.
    pub expires: u64,
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Lease {
    pub fn ending_in(left: Duration, address: IpAddr, server: Vec<u8>, seconds: u32) -> Self {
        Self { address, server, seconds, expires: unix_time().saturating_add(left).as_secs() }
    }

    /// It is at most the whole lease, even if the clock has been set back.
    pub fn time_left(&self) -> Duration {
        Duration::from_secs(self.expires).saturating_sub(unix_time()).min(Duration::from_secs(self.seconds.into()))
    }

    /// Whether a lease that was read from somewhere is whole and has not expired.
    pub fn is_usable(&self) -> bool {
        self.server.len() <= MAX_SERVER_LEN && !self.time_left().is_zero()
    }
}

/// A lease on a clock that is never set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub address: IpAddr,
    pub server: Vec<u8>,
    seconds: u32,
    pub renews: BootTime,
    pub expires: BootTime,
}

impl Binding {
    /// `asked` is when the request was sent.
    pub fn granted(Grant { address, seconds, renew_after }: Grant, server: Vec<u8>, asked: BootTime) -> Self {
        let (whole, wish) = (Duration::from_secs(seconds.into()), Duration::from_secs(renew_after.into()));
        let renewal = if wish.is_zero() { whole / 2 } else { wish.min(whole / 2) };
        let renews = asked + renewal.clamp(MIN_RENEWAL, MAX_RENEWAL);
        Self { address, server, seconds, renews, expires: asked + whole - MARGIN }
    }

    pub fn of(lease: &Lease, now: BootTime) -> Self {
        let Lease { address, server, seconds, .. } = lease.clone();
        let (left, half) = (lease.time_left(), Duration::from_secs(seconds.into()) / 2);
        Self { address, server, seconds, renews: now + left.saturating_sub(half).min(MAX_RENEWAL), expires: now + left }
    }

    pub fn to_lease(&self, now: BootTime) -> Lease {
        Lease::ending_in(self.expires - now, self.address, self.server.clone(), self.seconds)
    }

    /// In the last eighth of a lease, any server may renew it or refuse it.
    pub fn is_rebinding(&self, now: BootTime) -> bool {
        self.expires - now <= Duration::from_secs(self.seconds.into()) / 8
    }
}
