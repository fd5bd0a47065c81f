//! Everything that can be done to the simulated cluster.

use crate::election::{Action, Event, LinkIndex, Outcome, Stop};
use crate::host::Program;
use crate::store::Access;
use crate::wire::{Block, Noise, Port};
use crate::world::{Nanos, World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    PowerOn(usize),
    PowerOff(usize),
    /// Starts a program on a machine that runs none.
    Start(usize, Program),
    /// SIGTERM.
    Stop(usize),
    /// SIGTERM on the only control-plane Node.
    StopAlone(usize),
    /// SIGTERM with a spare waiting.
    RestartInPlace(usize),
    Kill(usize),
    /// The daemon stands still, and its kernel does not.
    Stall(usize),
    Unstall(usize),
    /// Stalls the daemon for this long, right after it next claims or takes a step in a planned move.
    StallMidMove(usize, Nanos),
    /// Stalls the daemon for this long between its next decision on such an action and the action itself.
    StallBefore(usize, ActionKind, Nanos),
    /// Whether the kernel refuses to add or refresh the VIP.
    RefuseVip(usize, bool),
    /// Whether the kernel refuses to remove the VIP.
    FailRelease(usize, bool),
    /// The whole machine stands still.
    Pause(usize),
    Resume {
        host: usize,
        clock_stood_still: bool,
    },
    Carrier(usize, bool),
    OwnAddress(usize, bool),
    /// The state of a machine's port on one link, where there is another way between the machines.
    Port(usize, LinkIndex, Port),
    /// Somebody runs `ip address del` on the VIP.
    DeleteVip(usize),
    /// The machine answers for the VIP whether it holds it or not.
    ProxyArp(usize),
    /// Whether the machine's port drops what it sends from the VIP.
    FilterVip(usize, bool),
    /// What the machine's health check returns from now on.
    Service(usize, Outcome),
    /// What the checks' weights add to the priority from now on.
    Weight(usize, i16),
    Move {
        asked_on: usize,
        to: Option<usize>,
    },
    Drain(usize, bool),
    /// Sets what passes from each of one set of machines to each of another. A set is a bit mask, in which the
    /// client and the gateway are [`OUTSIDE`](crate::wire::OUTSIDE).
    Block {
        from: u16,
        to: u16,
        block: Block,
    },
    Noise(Noise),
    /// Sets how the store treats a set of machines.
    Store(u16, Access),
    DeleteLease,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ActionKind {
    Take,
    Refresh,
    Packet,
}

impl ActionKind {
    pub fn of(action: &Action) -> Option<Self> {
        match action {
            Action::Take => Some(Self::Take),
            Action::Refresh { .. } => Some(Self::Refresh),
            Action::Announce(..) | Action::Frame { .. } | Action::Send { .. } => Some(Self::Packet),
            _ => None,
        }
    }
}

pub const EVERYONE: u16 = u16::MAX;

impl Fault {
    pub fn partition(side: u16, block: Block) -> [Self; 2] {
        [Self::Block { from: side, to: !side, block }, Self::Block { from: !side, to: side, block }]
    }
}

/// A fault and its time. A harmless one must neither move nor drop the VIP (P4).
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub at: Nanos,
    pub fault: Fault,
    pub harmless: bool,
}

impl World {
    pub fn inject(&mut self, fault: Fault) {
        self.log(None, || format!("{fault:?}"));
        match fault {
            Fault::PowerOn(host) => self.power_on(host),
            Fault::PowerOff(host) => self.power_off(host),
            Fault::Start(host, program) => self.start(host, program),
            Fault::Stop(host) => self.terminate(host, Stop::Leave),
            Fault::StopAlone(host) => self.terminate(host, Stop::LeaveAlone),
            Fault::RestartInPlace(host) => self.terminate(host, Stop::InPlace),
            Fault::Kill(host) => self.kill(host),
            Fault::Stall(host) => self.set_stalled(host, true),
            Fault::Unstall(host) => self.set_stalled(host, false),
            Fault::StallMidMove(host, time) => self.hosts[host].stall_mid_move = Some(time),
            Fault::StallBefore(host, kind, time) => self.hosts[host].stall_before = Some((kind, time)),
            Fault::RefuseVip(host, refuses) => self.hosts[host].refuses_vip = refuses,
            Fault::FailRelease(host, fails) => self.hosts[host].fails_release = fails,
            Fault::Pause(host) => self.pause(host),
            Fault::Resume { host, clock_stood_still } => self.resume(host, clock_stood_still),
            Fault::Carrier(host, carrier) => self.change_link(host, |host| host.carrier = carrier),
            Fault::Port(host, link, port) => self.change_port(host, link, port),
            Fault::OwnAddress(host, present) => self.change_link(host, |host| host.has_address = present),
            // A postponed refresh would put the VIP back until the daemon has read of its removal.
            Fault::DeleteVip(host) if self.hosts[host].has_postponed_actions() => {}
            Fault::DeleteVip(host) => self.lose_vip(host),
            Fault::ProxyArp(host) => self.hosts[host].proxy_arp = true,
            Fault::FilterVip(host, filtered) => self.hosts[host].vip_filtered = filtered,
            Fault::Service(host, outcome) => self.hosts[host].service = outcome,
            Fault::Weight(host, weight) => {
                self.hosts[host].weight = weight;
                self.deliver(host, Event::Weight(weight));
            }
            Fault::Move { asked_on, to } => {
                let to = to.map(|to| self.hosts[to].node.address);
                self.deliver(asked_on, Event::Move { to });
            }
            Fault::Drain(host, drained) => self.deliver(host, Event::Drain(drained)),
            Fault::Block { from, to, block } => self.block(from, to, block),
            Fault::Noise(noise) => self.wire.noise = noise,
            Fault::Store(hosts, access) => {
                let chosen = self.hosts.iter_mut().enumerate().filter(|(index, _)| hosts & (1 << index) != 0);
                chosen.for_each(|(_, host)| host.store_access = access);
            }
            Fault::DeleteLease => self.delete_lease(),
        }
    }
}
