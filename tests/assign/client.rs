//! Checks what a client with an ordinary ARP cache gets. There is one on each side of a partition.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::world::{SECOND, World};

/// A client goes on sending to a host that does not serve it for this long, and then asks the link again.
pub const CACHE_LASTS: u64 = 30 * SECOND;
/// The number of sides that a partition can have.
pub const SIDES: usize = 3;

#[derive(Default)]
pub struct Client {
    cache: BTreeMap<IpAddr, Entry>,
}

struct Entry {
    host: usize,
    /// When the host last announced the address, or served the client.
    confirmed: u64,
}

impl World {
    /// The client on this host's side believes every announcement that reaches it.
    pub fn announce_to_client(&mut self, host: usize, address: IpAddr) {
        if self.hosts[host].can_send_from(address) {
            let entry = Entry { host, confirmed: self.now };
            self.clients[usize::from(self.hosts[host].side)].cache.insert(address, entry);
        }
    }

    /// The host to which the client on this side sends its packets for `address`.
    pub fn cached_host(&self, side: u8, address: IpAddr) -> Option<usize> {
        Some(self.clients[usize::from(side)].cache.get(&address)?.host)
    }

    /// Whether a packet from that side reaches this host's address, and the reply gets back.
    fn serves(&self, host: usize, side: u8, address: IpAddr) -> bool {
        let host = &self.hosts[host];
        host.side == side && !host.deaf && host.answers_for(address, self.now) && host.can_send_from(address)
    }

    /// The client on this side sends one request. Returns whether it is answered.
    fn request(&mut self, side: u8, address: IpAddr) -> bool {
        let cached = self.clients[usize::from(side)].cache.get(&address);
        let server = match cached.filter(|entry| self.now < entry.confirmed + CACHE_LASTS) {
            Some(entry) => Some(entry.host).filter(|host| self.serves(*host, side, address)),
            None => self.holders(address).find(|host| self.serves(*host, side, address)),
        };
        if let Some(host) = server {
            self.clients[usize::from(side)].cache.insert(address, Entry { host, confirmed: self.now });
        }
        server.is_some()
    }

    /// Runs for `span`, while the clients on these sides send a request to every address each `step`.
    /// Returns the longest time for which each address left one of them unanswered.
    pub fn outages(&mut self, sides: &[u8], step: u64, span: u64) -> BTreeMap<IpAddr, u64> {
        let addresses = Vec::from_iter(self.services.keys().copied());
        let mut longest = vec![0; addresses.len()];
        let mut answered = vec![[self.now; SIDES]; addresses.len()];
        let end = self.now + span;
        while self.now < end && self.checker.broken.is_none() {
            self.run_for(step);
            for (index, &address) in addresses.iter().enumerate() {
                for &side in sides {
                    let answered = &mut answered[index][usize::from(side)];
                    if self.request(side, address) {
                        *answered = self.now;
                    }
                    longest[index] = longest[index].max(self.now - *answered);
                }
            }
        }
        addresses.into_iter().zip(longest).collect()
    }

    /// Like [`Self::outages`], and fails if an address is unanswered for longer than `allowed` says.
    pub fn check_outages(&mut self, sides: &[u8], step: u64, span: u64, allowed: impl Fn(IpAddr) -> u64) {
        let outages = self.outages(sides, step, span);
        if let Some((address, outage)) = outages.into_iter().find(|(address, outage)| *outage > allowed(*address)) {
            self.fail(format!("client: {address} was unanswered for {} ms", outage / 1000));
        }
    }
}
