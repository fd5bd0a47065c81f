//! Tells the thread that wakes idle clients what happens to an election's addresses.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use super::effects::{Effect, Request, Step};
use crate::clients::{Event, Registration};
use crate::net::IPVS_LINK;

pub struct ClientEvents {
    pub registration: Registration,
    /// What was last reported of each address on this node, as announcements and refreshes are repeated.
    held: HashMap<IpAddr, Event>,
}

impl ClientEvents {
    pub fn new(registration: Registration) -> Self {
        Self { registration, held: HashMap::new() }
    }

    /// Makes room for a group's VIPs, as taking them must not allocate.
    pub fn reserve(&mut self, vips: usize) {
        self.held.reserve(2 * vips);
    }
}

impl Effect for ClientEvents {
    fn apply(&mut self, Request { step, addresses, refused, network }: &mut Request) -> io::Result<()> {
        let event = match step {
            Step::Take => Event::Taken,
            Step::Announce => Event::Announced,
            Step::Refresh => Event::Kept,
            Step::Release => Event::Released,
            Step::Depart => Event::Departed,
            Step::Linger(_) | Step::Withdraw => return Ok(()),
        };
        if event == Event::Departed && !addresses.is_empty() {
            network.current_topology();
        }
        let is_news = |address: &IpAddr| match (event, self.held.get(address)) {
            (Event::Taken | Event::Kept, None) if refused.iter().any(|(it, _)| it == address) => false,
            (Event::Taken | Event::Kept, None) | (Event::Announced, Some(Event::Taken)) => {
                self.held.insert(*address, event);
                true
            }
            (Event::Released, _) => self.held.remove(address).is_some(),
            // The node may have the address on another link, where its connections go on working.
            (Event::Departed, None) => network.topology().copies(*address).all(|(link, _)| link.name == IPVS_LINK),
            _ => false,
        };
        self.registration.report(event, addresses.iter().copied().filter(is_news));
        Ok(())
    }
}
