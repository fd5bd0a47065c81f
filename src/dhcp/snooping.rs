//! Chooses the MACs in a DHCPv4 frame.
//!
//! Normally the frame comes from the node's MAC, which every port admits, and its `chaddr` is the identity's, so that no
//! server takes it for the node's own client. A switch with DHCP snooping drops a frame in which the two differ. So while
//! a client gets no answer, the same discovery is sent both ways, which changes no lease. If only the one with the node's
//! `chaddr` is answered, twice, the two MACs are kept equal from then on.

use std::time::Duration;

use super::site::Port;
use crate::base::{BootTime, Family, Mac};
use crate::wire::dhcp::{Answer, Identity, Kind, Message, Source};

const TEST_EVERY: Duration = Duration::from_secs(1);
const TESTS_NEEDED: u8 = 2;

pub struct Snooping {
    /// The transactions of the tests. No client's has so many bits.
    normal: u32,
    equal: u32,
    next_test: BootTime,
    awaits_answer: bool,
    /// In how many tests in a row only the frame with equal MACs was answered.
    failures: u8,
}

impl Snooping {
    pub fn new() -> Self {
        let [normal, equal] = [(); 2].map(|()| fastrand::u32(1 << 24..));
        Self { normal, equal, next_test: BootTime::default(), awaits_answer: false, failures: 0 }
    }

    fn is_found(&self) -> bool {
        self.failures >= TESTS_NEEDED
    }

    pub fn source(&self, port: Port, identity: Mac) -> Source {
        match self.is_found() {
            false => Source::V4 { mac: port.mac, chaddr: identity },
            true if port.has_own_lease => {
                // A Service can name any MAC, and the switch would send that host's frames to this port.
                let mac = Identity::new(Family::V4, &identity.to_string(), None).mac;
                Source::V4 { mac, chaddr: mac }
            }
            true => Source::V4 { mac: port.mac, chaddr: port.mac },
        }
    }

    /// What to send after a message that repeats an unanswered one.
    pub fn test(&mut self, repeated: &Message, port: Port, identity: Mac, now: BootTime) -> Vec<(Message, Source)> {
        if now < self.next_test {
            return Vec::new();
        }
        (self.next_test, self.awaits_answer) = (now + TEST_EVERY, true);
        let discovery = |(transaction, chaddr)| {
            (Message { kind: Kind::Discover, transaction, ..repeated.clone() }, Source::V4 { mac: port.mac, chaddr })
        };
        [(self.normal, identity), (self.equal, port.mac)].map(discovery).into()
    }

    /// Returns whether the switch has just been found to compare the MACs.
    pub fn handle_answer(&mut self, answer: &Answer) -> bool {
        let was_found = self.is_found();
        if answer.transaction == self.normal {
            (self.failures, self.awaits_answer) = (0, false);
        } else if answer.transaction == self.equal && std::mem::take(&mut self.awaits_answer) {
            self.failures = self.failures.saturating_add(1);
        }
        self.is_found() && !was_found
    }
}
