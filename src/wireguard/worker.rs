//! The thread that makes the tunnels' links, repairs them, and makes the holder's handshakes.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tracing::{error, info, warn};

use super::handshake::Handshakes;
use super::tunnels::{TunnelReport, TunnelState, Tunnels};
use crate::base::BootTime;
use crate::config::wireguard::Tunnel;
use crate::net::sys::boot_time;
use crate::net::wireguard::{KernelTunnel, Routing};

const REPAIR_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Eq)]
pub struct Wanted {
    pub tunnel: Tunnel,
    pub endpoint: SocketAddr,
    pub replaces_link: bool,
}

struct Managed {
    wanted: Wanted,
    kernel: KernelTunnel,
    /// `None` before the first repair.
    routing: Option<Result<Arc<Routing>, String>>,
    repair_at: BootTime,
    /// Present while this process holds the tunnel.
    handshakes: Option<Handshakes>,
    reported: Option<TunnelReport>,
}

pub fn run(tunnels: &Tunnels) {
    let (mut wanted, mut managed, mut due) = (Vec::new(), Vec::<Managed>::new(), boot_time());
    loop {
        let (new, is_stopping) = tunnels.wait(due, &wanted);
        if let Some(new) = new {
            wanted = new;
            managed = replace(managed, &wanted, tunnels);
        }
        if is_stopping {
            // A tunnel that still has its route was left to the next vipd.
            return managed.into_iter().for_each(|tunnel| tunnel.remove(false, tunnels));
        }
        managed.iter_mut().for_each(|tunnel| tunnel.follow_election(tunnels));
        // One repair a turn, so that a takeover waits for no more than that.
        let next = managed.iter_mut().min_by_key(|tunnel| tunnel.repair_at);
        if let Some(tunnel) = next.filter(|tunnel| tunnel.repair_at <= boot_time()) {
            tunnel.repair(tunnels);
        }
        let reports = managed.iter_mut().filter_map(Managed::report).collect();
        tunnels.change_report(|report| report.tunnels = reports);
        due = managed.iter().map(Managed::deadline).min().unwrap_or(boot_time() + REPAIR_EVERY);
    }
}

/// A tunnel keeps its link if it keeps its name and its address.
fn replace(mut old: Vec<Managed>, wanted: &[Wanted], tunnels: &Tunnels) -> Vec<Managed> {
    let manage = |wanted: &Wanted| match old.extract_if(.., |it| it.has_link_of(&wanted.tunnel)).next() {
        Some(same) if same.wanted == *wanted => same,
        Some(changed) => {
            info!("{} has new settings", wanted.tunnel.name);
            Managed { handshakes: changed.handshakes, reported: changed.reported, ..Managed::new(wanted) }
        }
        None => Managed::new(wanted),
    };
    let new = wanted.iter().map(manage).collect();
    for tunnel in old {
        info!("removing {}", tunnel.wanted.tunnel.name);
        let is_held = tunnel.handshakes.is_some();
        tunnel.remove(is_held, tunnels);
    }
    new
}

impl Managed {
    fn new(wanted: &Wanted) -> Self {
        let kernel = KernelTunnel::new(wanted.tunnel.clone(), wanted.endpoint);
        Self { wanted: wanted.clone(), kernel, routing: None, repair_at: boot_time(), handshakes: None, reported: None }
    }

    fn has_link_of(&self, tunnel: &Tunnel) -> bool {
        self.wanted.tunnel.name == tunnel.name && self.wanted.tunnel.address() == tunnel.address()
    }

    fn deadline(&self) -> BootTime {
        let handshake = self.handshakes.as_ref().filter(|_| self.is_prepared()).and_then(Handshakes::deadline);
        handshake.map_or(self.repair_at, |at| at.min(self.repair_at))
    }

    fn is_prepared(&self) -> bool {
        matches!(self.routing, Some(Ok(_)))
    }

    fn follow_election(&mut self, tunnels: &Tunnels) {
        let (demand, now) = (tunnels.take_demand(self.wanted.tunnel.address()), boot_time());
        if demand.held_until <= now {
            if self.handshakes.take().is_some() {
                // A repair takes the key and the peer off the link.
                self.repair_at = now;
            }
            return;
        }
        if demand.was_taken || self.handshakes.is_none() {
            self.handshakes = Some(Handshakes::new(now));
        }
        if self.is_prepared()
            && let Err(error) = self.shake_hands(now, demand.was_announced)
        {
            warn!("cannot begin a handshake on {}: {error}", self.wanted.tunnel.name);
        }
    }

    fn shake_hands(&mut self, now: BootTime, was_announced: bool) -> io::Result<()> {
        let received = || self.kernel.received().ok().flatten().unwrap_or(0);
        let Some(handshakes) = &mut self.handshakes else { return Ok(()) };
        if was_announced {
            handshakes.doubt(now, received());
        }
        let is_due = handshakes.deadline().is_some_and(|at| at <= now) && handshakes.on_deadline(now, received());
        if is_due { self.kernel.connect() } else { Ok(()) }
    }

    fn repair(&mut self, tunnels: &Tunnels) {
        let Wanted { tunnel, replaces_link, .. } = &self.wanted;
        let routing = self.kernel.prepare(self.handshakes.is_some(), *replaces_link);
        let routing = routing.map_err(|why| format!("the tunnel {} cannot work: {why}", tunnel.name));
        tunnels.set_routing(tunnel.address(), routing.clone());
        let is_unchanged = match (self.routing.replace(routing.clone()), routing) {
            (Some(Ok(before)), Ok(now)) => Arc::ptr_eq(&before, &now),
            _ => false,
        };
        let has_lost_peer = || self.kernel.received().is_ok_and(|received| received.is_none());
        if self.handshakes.is_some() && (!is_unchanged || has_lost_peer()) {
            self.handshakes = Some(Handshakes::new(boot_time()));
        }
        self.repair_at = boot_time() + REPAIR_EVERY;
    }

    /// Logs it too, if it has changed.
    fn report(&mut self) -> Option<TunnelReport> {
        let Tunnel { name, endpoint, .. } = &self.wanted.tunnel;
        let (state, problem) = match (&self.routing, &self.handshakes) {
            (None, _) => return self.reported.clone(),
            (Some(Err(why)), _) => (TunnelState::Failed, Some(why.clone())),
            (_, None) => (TunnelState::Standby, None),
            (_, Some(handshakes)) if handshakes.is_up() => (TunnelState::Up, None),
            (_, Some(handshakes)) => {
                let fix = "check the keys, the firewalls, and that the nodes' clocks agree";
                let silent = || format!("{endpoint} does not answer the handshakes of {name}: {fix}");
                (TunnelState::Connecting, handshakes.is_silent().then(silent))
            }
        };
        let (address, endpoint) = (self.wanted.tunnel.address(), endpoint.to_string());
        let report = TunnelReport { name: name.clone(), address, endpoint, state, problem };
        if self.reported.replace(report.clone()).as_ref() != Some(&report) {
            match (state, &report.problem) {
                (_, Some(problem)) => error!("{problem}"),
                (TunnelState::Up, _) => info!("{name} is up: {} sends {address} to this node", report.endpoint),
                (TunnelState::Standby, _) => info!("{name} is standing by for {address}"),
                _ => {}
            }
        }
        Some(report)
    }

    fn remove(self, is_held: bool, tunnels: &Tunnels) {
        tunnels.forget(self.wanted.tunnel.address());
        if let Err(error) = self.kernel.remove(is_held) {
            warn!("cannot remove the tunnel {}: {error}", self.wanted.tunnel.name);
        }
    }
}
