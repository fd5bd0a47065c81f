//! Chooses the server for each connection.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::proxy::{Health, Server, View};

/// Long enough for the next health check of the server to finish.
const SUSPECT_FOR: Duration = Duration::from_secs(3);

pub struct ServerPicker {
    view: View,
    /// A server that has just failed a connection ranks below others of the same health until the given time.
    servers: Vec<(Server, Option<Instant>)>,
    turn: usize,
    prefers_local: bool,
}

impl ServerPicker {
    pub fn new(view: View, prefers_local: bool) -> Self {
        // A kubelet makes one connection. If every node began with the same turn, one server would get them all.
        Self { view, servers: Vec::new(), turn: fastrand::usize(..), prefers_local }
    }

    pub fn set(&mut self, servers: &[Server]) {
        let suspect_until = |new: &Server| {
            let same = self.servers.iter().find(|(old, _)| (old.address, old.health) == (new.address, new.health));
            same.and_then(|(_, until)| *until)
        };
        self.servers = servers.iter().map(|server| (server.clone(), suspect_until(server))).collect();
    }

    /// Picks the best server that has not been `tried`, with round robin among equals. A dead one is the last resort.
    pub fn pick(&mut self, tried: &[SocketAddr], now: Instant) -> Option<SocketAddr> {
        let ranked =
            self.servers.iter().filter(|(server, _)| !tried.contains(&server.address)).map(|(server, until)| {
                let nearness = self.prefers_local.then(|| server.rank());
                (server.address, (server.health, until.is_some_and(|until| now < until), nearness, server.source))
            });
        let best = ranked.clone().map(|(_, rank)| rank).min()?;
        let mut equals = ranked.filter(|(_, rank)| *rank == best);
        self.turn = self.turn.wrapping_add(1);
        equals.nth(self.turn % equals.clone().count()).map(|(address, _)| address)
    }

    pub fn suspect(&mut self, address: SocketAddr, now: Instant) {
        let Some((server, until)) = self.servers.iter_mut().find(|(server, _)| server.address == address) else {
            return;
        };
        if until.is_none_or(|until| now >= until) {
            *until = Some(now + SUSPECT_FOR);
            if server.health < Health::Unreachable {
                self.view.recheck();
            }
        }
    }

    /// The servers that do not answer, provided that another does. Otherwise leaving them would gain nothing, and the
    /// problem may well be on this node.
    pub fn to_leave(&self) -> Vec<Server> {
        let servers = self.servers.iter().map(|(server, _)| server);
        let has_alternative = servers.clone().any(|server| server.health <= Health::Unsure);
        servers.filter(|server| has_alternative && server.health >= Health::Unreachable).cloned().collect()
    }
}
