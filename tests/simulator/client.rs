//! A client with an ordinary ARP cache. It sends to the MAC that was announced last, and asks the link again only
//! after that MAC has long been silent.

use crate::wire::OUTSIDE;
use crate::world::{Nanos, SECOND, World};

/// Linux trusts an entry for about 30 s, and then waits 5 s before it checks.
const ENTRY_TRUSTED_FOR: Nanos = 35 * SECOND;

#[derive(Clone, Default)]
pub struct Client {
    /// The machine whose MAC it has for the lead VIP, and when that was last confirmed.
    cache: Option<(usize, Nanos)>,
}

impl Client {
    pub fn on_announcement(&mut self, now: Nanos, from: usize) {
        self.cache = Some((from, now));
    }
}

impl World {
    /// Sends a request to the VIP, and returns the machine whose reply arrives.
    pub fn client_request(&mut self) -> Option<usize> {
        let server = match self.client.cache {
            Some((cached, _)) if self.serves(cached) => cached,
            Some((_, confirmed)) if self.now < confirmed + ENTRY_TRUSTED_FOR => return None,
            _ => (0..self.hosts.len()).find(|&host| self.serves(host))?,
        };
        self.client.cache = Some((server, self.now));
        Some(server)
    }

    fn serves(&self, host: usize) -> bool {
        self.hosts[host].vip.is_some() && self.could_serve(host)
    }

    /// Whether the client's requests would reach this machine, and its replies from the VIP the client.
    pub fn could_serve(&self, host: usize) -> bool {
        self.hosts[host].is_attached() && !self.hosts[host].vip_filtered && self.wire.joins(host, OUTSIDE)
    }
}
