//! Rule 11: whether this node still receives anything from the link.
//!
//! A node cannot distinguish a port that delivers nothing from a link on which it is alone. So it keeps the VIP, and
//! reports that it is deaf. Any node that receives the report knows more than the sender does, and acts on it.

use std::time::Duration;

use super::budget::Urgency;
use super::context::Context;
use super::port::Slot;
use crate::base::BootTime;
use crate::election::timing::GATEWAY_TIMEOUT;
use crate::election::{Ask, Role};

/// The gateway is asked this many times in quick succession, and then once in [`GATEWAY_TIMEOUT`].
const QUICK_LOOKUPS: u8 = 3;
const LOOKUPS_APART: Duration = Duration::from_millis(50);
/// The first lookup is sent this long before the node would count as deaf.
const LOOKUPS_LEAD: Duration = LOOKUPS_APART.saturating_mul(QUICK_LOOKUPS as u32 - 1);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reception {
    /// The node is deaf from then on, unless it sees another host first.
    deaf_from: BootTime,
    unanswered_lookups: u8,
    last_lookup: BootTime,
}

impl Reception {
    pub fn new(now: BootTime) -> Self {
        Self { deaf_from: now, unanswered_lookups: 0, last_lookup: now }
    }

    /// Another host was seen, and the next should be by `next`.
    pub fn expect_by(&mut self, next: BootTime) {
        (self.deaf_from, self.unanswered_lookups) = (next, 0);
    }

    /// The holder stopped answering, and the cause may be this node's own port.
    pub fn assume_deaf(&mut self, now: BootTime) {
        self.deaf_from = now;
    }

    /// A stalled holder sent no heartbeats, so it got no replies.
    pub fn stalled(&mut self, time: Duration) {
        self.deaf_from = self.deaf_from + time;
    }

    /// Not even the gateway answers, though it did before.
    pub fn has_lost_gateway(&self) -> bool {
        self.unanswered_lookups > QUICK_LOOKUPS
    }
}

impl Context {
    /// With `--require`, the Lease or the majority decides whether a holder stays.
    pub fn is_deaf(&self) -> bool {
        self.transmitter.role != Role::Standby
            && self.settings.require.is_none()
            && self.now() >= self.reception.deaf_from
    }

    /// The gateway's answer counts until the next lookup. On a shared port that is in the group's slot, unless a live
    /// standby is due to be seen sooner.
    pub fn on_gateway_answer(&mut self) {
        let now = self.now();
        let next_lookup = match self.peers.live(now).map(|peer| peer.extra_gap).max() {
            Some(extra_gap) => now + GATEWAY_TIMEOUT - LOOKUPS_LEAD + extra_gap,
            None => self.port.next_frame(Slot::GatewayLookup, now, GATEWAY_TIMEOUT - LOOKUPS_LEAD),
        };
        self.reception.expect_by(next_lookup + LOOKUPS_LEAD);
    }

    /// Looks the gateway up on a new link, and again while its MAC is in doubt. On a shared port, those later lookups
    /// wait for the group's slot.
    pub fn identify_gateway(&mut self) {
        let now = self.now();
        let last = self.link.gateway_asked.filter(|_| now >= self.link.forwards_from());
        if self.link.should_ask_gateway(&mut self.timer)
            && last.is_none_or(|last| self.due(self.port.next_frame(Slot::GatewayLookup, last, Duration::ZERO)))
            && self.has_room(1, Urgency::Routine)
        {
            self.frame(None, Ask::Gateway, None);
            self.link.asked_gateway(now);
            self.timer.again();
        }
    }

    /// A holder that sees no standby looks up the gateway. An answer shows that the holder is alone, and not deaf.
    pub fn check_reception(&mut self) {
        if self.settings.require.is_some() {
            return;
        }
        let Reception { deaf_from, unanswered_lookups, last_lookup } = self.reception;
        self.due(deaf_from);
        let next = match unanswered_lookups {
            0 => deaf_from - LOOKUPS_LEAD,
            1..QUICK_LOOKUPS => last_lookup + LOOKUPS_APART,
            _ => self.port.next_frame(Slot::GatewayLookup, last_lookup, GATEWAY_TIMEOUT),
        };
        if self.link.knows_gateway() && self.due(next) && self.has_room(1, Urgency::Routine) {
            self.frame(None, Ask::Gateway, None);
            self.reception.unanswered_lookups = unanswered_lookups.saturating_add(1);
            self.reception.last_lookup = self.now();
            self.timer.again();
        }
    }
}
