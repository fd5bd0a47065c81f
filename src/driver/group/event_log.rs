//! Logs each change once, with its reason, and remembers what `status` and hooks need of it.

use std::io;
use std::net::IpAddr;

use tokio::sync::mpsc;
use tracing::{error, info, warn};

use super::{Counters, HookEvent, Transition};
use crate::base::{BootTime, list_some};
use crate::driver::effects::Step;
use crate::election::{Change, LinkFault, Loss, Outcome, Wait};
use crate::health::CheckState;
use crate::http::status::CheckResult;
use crate::net::sys::boot_time;
use crate::net::udp::Peers;

/// Gains and losses that may wait for a slow hook.
pub const MAX_WAITING_TRANSITIONS: usize = 1024;

pub struct EventLog {
    vips: Vec<IpAddr>,
    /// The VIPs as they read in a sentence.
    subject: String,
    transitions: mpsc::Sender<HookEvent>,
    /// The hooks have been told this node's state since the group started.
    has_told_hooks: bool,
    pub counters: Counters,
    pub last_move: Option<(Transition, BootTime)>,
    /// What the checks amount to.
    pub check: Option<CheckResult>,
    pub checks: Vec<CheckState>,
    /// What the hooks were last told of the checks.
    has_check_fault: Option<bool>,
    pub command_obstacles: Vec<String>,
    link: Option<String>,
    foreign_copies: Vec<(IpAddr, String)>,
    link_faults: Vec<LinkFault>,
    /// The steps that failed when they were last tried.
    failing: Vec<Step>,
}

impl EventLog {
    pub fn new(vips: &[IpAddr], transitions: mpsc::Sender<HookEvent>) -> Self {
        Self {
            vips: vips.to_vec(),
            subject: list_some(vips, 8),
            transitions,
            has_told_hooks: false,
            counters: Counters::default(),
            last_move: None,
            check: None,
            checks: Vec::new(),
            has_check_fault: None,
            command_obstacles: Vec::new(),
            link: None,
            foreign_copies: Vec::new(),
            link_faults: Vec::new(),
            failing: Vec::new(),
        }
    }

    pub fn change(&mut self, change: Change, link: Option<&str>, peers: Option<&Peers>) {
        if matches!(change, Change::Following(_) | Change::Waiting(_) | Change::LeftoverCleared) {
            self.standing_by();
        }
        let (vips, link) = (&self.subject, link.unwrap_or("its link"));
        match change {
            Change::Gained(gain) => {
                info!("holding {vips} on {link}: {gain}");
                self.counters.gains += 1;
                self.moved(Transition::Gained(gain));
            }
            Change::Lost(loss) => {
                match loss {
                    Loss::HandedOver { .. } | Loss::Stopping | Loss::Withdrawn(_) => info!("released {vips}: {loss}"),
                    _ => warn!("released {vips}: {loss}"),
                }
                // A VIP that the kernel refused was never gained.
                self.counters.losses += u64::from(matches!(self.last_move, Some((Transition::Gained(_), _))));
                self.moved(Transition::Lost(loss));
            }
            Change::RivalYielded => self.tell_hooks(HookEvent::RivalYielded),
            Change::Following(holder) => info!("standing by: {} holds {vips}", name_of(holder.address, peers)),
            // The link's own line says more.
            Change::Waiting(Wait::Link) => {}
            Change::Waiting(wait @ Wait::ForeignHost(_)) => warn!("not taking {vips}: {wait}"),
            Change::Waiting(wait) => info!("not taking {vips}: {wait}"),
            Change::Conflict(conflict) => {
                warn!("conflict over {}: {conflict}", self.vips[usize::from(conflict.vip.0)]);
                self.counters.conflicts += 1;
            }
            Change::Restored => {
                warn!("put {vips} back on {link}: something else removed it");
                self.counters.restores += 1;
            }
            Change::LeftoverCleared => {
                info!("removed {vips} from {link}: it was left over, and is not this node's now")
            }
            Change::Lingering(lifetime) => {
                let lifetime = humantime::format_duration(lifetime);
                info!("leaving {vips} on {link} for {lifetime}: this is the only control-plane node");
            }
        }
    }

    fn moved(&mut self, transition: Transition) {
        self.last_move = Some((transition, boot_time()));
        self.tell_hooks(HookEvent::Moved(transition));
    }

    /// Notes that this node does not hold the VIP. That is news to the hooks only when the group has just started.
    pub fn standing_by(&mut self) {
        if !self.has_told_hooks {
            self.tell_hooks(HookEvent::StandingBy);
        }
    }

    fn tell_hooks(&mut self, event: HookEvent) {
        self.has_told_hooks = true;
        self.send_to_hooks(event);
    }

    fn send_to_hooks(&self, event: HookEvent) {
        // The queue is full for good if nobody runs hooks, so this is not worth a line.
        let _ = self.transitions.try_send(event);
    }

    /// `own` is the node's address on the link, or why the link cannot be used.
    pub fn link(&mut self, own: Result<IpAddr, String>, name: Option<&str>) {
        let line = match &own {
            Ok(own) => format!("using {} as {own}", name.unwrap_or("the link")),
            Err(obstacle) => format!("waiting for the link: {obstacle}"),
        };
        if self.link.as_ref() != Some(&line) {
            if own.is_ok() {
                info!("{line}")
            } else {
                warn!("{line}")
            }
            self.link = Some(line);
            self.send_to_hooks(HookEvent::LinkFault(own.err()));
        }
    }

    pub fn foreign_copies<'a>(&mut self, copies: impl Iterator<Item = (IpAddr, &'a str)>) {
        let copies: Vec<_> = copies.map(|(vip, link)| (vip, link.to_owned())).collect();
        for (vip, link) in copies.iter().filter(|copy| !self.foreign_copies.contains(copy)) {
            warn!(
                "{vip} is also on {link}, where vipd leaves it alone: this node may answer for it even as a standby. \
                 Remove it there or, for IPv4, set net.ipv4.conf.all.arp_ignore=1 (kube-proxy's strictARP)"
            );
        }
        self.foreign_copies = copies;
    }

    pub fn link_faults(&mut self, faults: Vec<LinkFault>, me: Option<IpAddr>, peers: &Peers) {
        for LinkFault { node, kind } in faults.iter().filter(|fault| !self.link_faults.contains(fault)) {
            let name = if Some(*node) == me { format!("this node ({node})") } else { name_of(*node, Some(peers)) };
            warn!("{name} {kind}");
        }
        self.link_faults = faults;
    }

    pub fn checked(&mut self, result: CheckResult, checks: Vec<CheckState>) {
        let CheckResult { outcome, reason } = &result;
        if self.check.as_ref().is_none_or(|last| last.outcome != *outcome) {
            match outcome {
                Outcome::Passed => info!("ready: {reason}"),
                Outcome::Unauthorised => warn!("readiness unknown: {reason}"),
                Outcome::Failing | Outcome::Struggling => warn!("not ready: {reason}"),
                Outcome::Down => warn!("not ready, and counted as down: {reason}"),
            }
        }
        // Fewer than `fall` failures are no fault, unless the check has never passed.
        let is_fault = if *outcome == Outcome::Failing {
            self.has_check_fault != Some(false)
        } else {
            *outcome != Outcome::Passed
        };
        if self.has_check_fault.replace(is_fault) != Some(is_fault) {
            self.send_to_hooks(HookEvent::CheckFault(is_fault.then(|| reason.clone())));
        }
        for (index, check) in checks.iter().enumerate().filter(|(_, check)| check.weight != 0) {
            let was_up = self.checks.get(index).filter(|old| old.result.is_some()).map(|old| old.is_up);
            if let Some(result) = check.result.as_ref().filter(|_| was_up != Some(check.is_up)) {
                let verb = if check.weight_applies() { "applies" } else { "does not apply" };
                info!("the weight of {:+} {verb}: {}", check.weight, result.reason);
            }
        }
        (self.check, self.checks) = (Some(result), checks);
    }

    pub fn command_obstacles(&mut self, obstacles: Vec<String>) {
        obstacles.iter().filter(|it| !self.command_obstacles.contains(it)).for_each(|obstacle| warn!("{obstacle}"));
        self.command_obstacles = obstacles;
    }

    /// Logs a step's failure, unless it also failed the last time.
    pub fn attempt(&mut self, step: Step, outcome: io::Result<()>) -> io::Result<()> {
        match &outcome {
            Ok(()) => self.failing.retain(|failing| *failing != step),
            Err(_) if self.failing.contains(&step) => {}
            // The link's own line follows.
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::ENETDOWN | libc::ENODEV | libc::ENXIO)) => {}
            Err(cause) => {
                error!("cannot {} {}: {cause}", step.verb(), self.subject);
                self.failing.push(step);
            }
        }
        outcome
    }
}

/// A peer that is heard only by ARP or NDP has no name.
fn name_of(peer: IpAddr, peers: Option<&Peers>) -> String {
    match peers.into_iter().flat_map(Peers::names).find(|(address, _)| *address == peer) {
        Some((_, name)) => format!("{name} ({peer})"),
        None => peer.to_string(),
    }
}
