//! The state of this node's link, and whether it has been up long enough for silence on it to mean anything (rule 3).

use std::time::Duration;

use super::timer::Timer;
use super::timing::{FRESH_LINK, LISTEN, PRESENCE_EVERY};
use crate::base::{BootTime, Mac};
use crate::election::{LinkState, Node};

const GATEWAY_RECHECK: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    pub state: LinkState,
    carrier_since: BootTime,
    up_since: BootTime,
    first_traffic: Option<BootTime>,
    pub gateway: Option<Mac>,
    pub gateway_asked: Option<BootTime>,
    gateway_in_doubt: bool,
}

impl Link {
    pub fn new(now: BootTime) -> Self {
        Self {
            state: LinkState::NoCarrier,
            carrier_since: now,
            up_since: now,
            first_traffic: None,
            gateway: None,
            gateway_asked: None,
            gateway_in_doubt: false,
        }
    }

    pub fn change(&mut self, now: BootTime, state: LinkState) {
        if self.state == LinkState::NoCarrier {
            *self = Self::new(now);
        }
        if self.me().is_none() {
            self.up_since = now;
        }
        self.state = state;
    }

    pub fn me(&self) -> Option<Node> {
        match self.state {
            LinkState::Up { me, .. } => Some(me),
            LinkState::NoCarrier | LinkState::NoAddress => None,
        }
    }

    fn has_gateway(&self) -> bool {
        matches!(self.state, LinkState::Up { gateway: true, .. })
    }

    /// The link has a gateway, which has answered since the link got carrier.
    pub fn knows_gateway(&self) -> bool {
        self.has_gateway() && self.gateway.is_some()
    }

    pub fn record_traffic(&mut self, now: BootTime) {
        self.first_traffic.get_or_insert(now);
    }

    /// The time from which the switch port is assumed to forward.
    pub fn forwards_from(&self) -> BootTime {
        let at_the_latest = self.carrier_since + FRESH_LINK;
        if self.has_gateway() {
            self.first_traffic.unwrap_or(at_the_latest).min(at_the_latest)
        } else {
            self.carrier_since
        }
    }

    pub fn has_seen_traffic(&self) -> bool {
        self.first_traffic.is_some()
    }

    pub fn listening_since(&self) -> BootTime {
        self.forwards_from().max(self.up_since)
    }

    /// The time by which a holder would have been seen, if there is one.
    pub fn listened_by(&self) -> BootTime {
        self.listening_since() + LISTEN
    }

    /// A foreign host answers for the VIP. It may be the gateway with a new MAC, so the gateway is looked up again.
    pub fn doubt_gateway(&mut self) {
        self.gateway_in_doubt = true;
    }

    /// The gateway's answer shows that the port forwards, and gives the MAC whose proxy ARP is to be ignored.
    pub fn should_ask_gateway(&self, timer: &mut Timer) -> bool {
        self.has_gateway()
            && match self.gateway_asked {
                None => true,
                Some(asked) if timer.now < self.forwards_from() => timer.due(asked + PRESENCE_EVERY),
                Some(asked) => self.gateway_in_doubt && timer.due(asked + GATEWAY_RECHECK),
            }
    }

    pub fn asked_gateway(&mut self, now: BootTime) {
        (self.gateway_asked, self.gateway_in_doubt) = (Some(now), false);
    }
}
