//! What can happen to the cluster.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::election::assign::{Action, Eligible, Event, SyncState};
use crate::host::Host;
use crate::world::{World, service};

#[derive(Clone, Debug)]
pub enum Fault {
    Start(usize),
    Stop(usize),
    Kill(usize),
    PowerOff(usize),
    Stall(usize, u64),
    /// Stalls the daemon for this long between its next decision on such an action and the action itself.
    StallBefore(usize, ActionKind, u64),
    /// Whether the kernel refuses to add or refresh addresses.
    RefuseAddresses(usize, bool),
    /// Whether the kernel refuses to remove addresses.
    FailRelease(usize, bool),
    Carrier(usize, bool),
    /// Somebody else removes the host's addresses.
    Flush(usize),
    Api(usize, bool),
    BlockUdp(usize, bool),
    BlockInboundUdp(usize, bool),
    Side(usize, u8),
    /// The switch drops every frame to the host.
    Deaf(usize, bool),
    /// The switch drops every frame from the host.
    Unheard(usize, bool),
    /// The switch drops what the host sends from these addresses, as Neutron does without an address pair.
    Filter(usize, BTreeSet<IpAddr>),
    FrameLoss(u64),
    /// Percent lost, and the longest delay.
    Datagrams(u64, u64),
    Drain(usize, bool),
    Rebalance(usize),
    /// `vipd move --service`, typed on the host `on`.
    Move {
        on: usize,
        address: IpAddr,
        to: Option<usize>,
    },
    Service(usize, Option<Eligible>),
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
            Action::Take { .. } => Some(Self::Take),
            Action::Refresh { .. } => Some(Self::Refresh),
            Action::Announce(_) | Action::Beacon(_) | Action::Send { .. } => Some(Self::Packet),
            _ => None,
        }
    }
}

impl World {
    pub fn inject(&mut self, fault: Fault) {
        self.log(|| format!("* {fault:?}"));
        let was_impaired = self.frames_are_lost();
        match fault {
            Fault::Start(host) if self.hosts[host].daemon.is_none() => self.start(host),
            Fault::Start(_) => {}
            Fault::Stop(host) => {
                self.hosts[host].daemon.iter_mut().for_each(|daemon| daemon.stopping = true);
                self.deliver(host, Event::Stop);
            }
            Fault::Kill(host) => self.hosts[host].daemon = None,
            Fault::PowerOff(host) => {
                let host = &mut self.hosts[host];
                (host.daemon, host.powered) = (None, false);
                host.addresses.clear();
            }
            Fault::Stall(host, span) => {
                self.hosts[host].stalled_until = self.hosts[host].stalled_until.max(self.now + span)
            }
            Fault::StallBefore(host, kind, span) => self.hosts[host].stall_before = Some((kind, span)),
            Fault::RefuseAddresses(host, refuses) => self.hosts[host].refuses_addresses = refuses,
            Fault::FailRelease(host, fails) => self.hosts[host].fails_release = fails,
            Fault::Carrier(host, carrier) => {
                // A daemon that is not running cannot drop its addresses, so they return with the carrier.
                let this = &mut self.hosts[host];
                if carrier && !this.carrier && this.addresses.values().any(|end| self.now < *end) {
                    self.checker.impaired_at = Some(self.now);
                }
                this.carrier = carrier;
                self.deliver_link(host);
            }
            Fault::Flush(host) => {
                let addresses = std::mem::take(&mut self.hosts[host].addresses);
                addresses.into_keys().for_each(|address| self.deliver(host, Event::Gone(address)));
            }
            Fault::Api(host, true) => {
                self.hosts[host].reaches_api = true;
                self.list(host);
            }
            Fault::Api(host, false) => {
                if std::mem::replace(&mut self.hosts[host].reaches_api, false) {
                    self.deliver(host, Event::SyncState(SyncState::Stale));
                }
            }
            Fault::BlockUdp(host, blocks) => self.hosts[host].blocks_udp = blocks,
            Fault::BlockInboundUdp(host, blocks) => self.hosts[host].blocks_inbound_udp = blocks,
            Fault::Side(host, side) => self.hosts[host].side = side,
            Fault::Deaf(host, deaf) => self.hosts[host].deaf = deaf,
            Fault::Unheard(host, unheard) => self.hosts[host].unheard = unheard,
            Fault::Filter(host, addresses) => self.hosts[host].filtered = addresses,
            Fault::FrameLoss(percent) => self.frame_loss = percent,
            Fault::Datagrams(percent, delay) => (self.datagram_loss, self.datagram_delay) = (percent, delay),
            Fault::Drain(host, drained) => self.deliver(host, Event::Drain(drained)),
            Fault::Rebalance(host) => self.deliver(host, Event::Rebalance),
            Fault::Move { on, address, to } => {
                let (daemon, to) = (self.hosts[on].daemon.as_ref(), to.map(|to| &*self.hosts[to].name));
                if let Some(Ok(request)) = daemon.map(|daemon| daemon.election.check_move(address, to)) {
                    self.deliver(on, Event::Move(request));
                }
            }
            Fault::Service(number, eligible) => self.edit(service(number), eligible),
        }
        if was_impaired {
            self.checker.impaired_at = Some(self.now);
        }
    }

    pub fn frames_are_lost(&self) -> bool {
        let is_impaired = |host: &Host| host.deaf || host.unheard || !host.filtered.is_empty() || host.side != 0;
        self.frame_loss > 0 || self.hosts.iter().any(is_impaired)
    }
}
