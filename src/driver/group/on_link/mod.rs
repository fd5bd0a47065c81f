//! A group that is announced by ARP or NDP: feeds its election from the link and the peers.

mod actions;
#[cfg(any(test, feature = "bench"))]
pub mod bench;
mod frames;
#[cfg(test)]
mod in_a_namespace;
mod links;
mod paths;
mod witnesses;

use std::net::IpAddr;
use std::time::Duration;

use self::links::Links;
use super::mail::Mail;
use super::running::{Context, Mode};
use super::{Counters, Handover, Snapshot, SwitchPorts, link_settings};
use crate::base::BootTime;
use crate::clients::{Channel, Membership};
use crate::config::Group;
use crate::driver::effects::{Effects, NoRoutes, Step};
use crate::driver::routes::Routes;
use crate::driver::tunnels::TunnelEffect;
use crate::driver::{Mailbox, SetupError, Shared, agreement, peer_macs};
use crate::election::guards::GroupGuard;
use crate::election::{ADDRESS_LIFETIME, Action, Datagram, Election, Event, LinkState, Node, Role, Start, View};
use crate::net::addresses::PrebuiltAddresses;
use crate::net::placement::Placement;
use crate::net::sys::boot_time;
use crate::net::topology::Change;
use crate::net::udp::{self, Echoes, LocalEndpoint, Peers};
use crate::net::{self, Network, neighbours};

/// The most echoes read in one turn. It is more than their socket holds.
const MAX_ECHOES: usize = 512;
/// Housekeeping is done on the first turn after this long. The election wakes at least once a second.
const HOUSEKEEPING_EVERY: Duration = Duration::from_millis(250);
/// Enough for any one event, so that the hot path never allocates.
const MAX_ACTIONS: usize = 256;

pub struct OnLink {
    election: Election,
    guard: GroupGuard,
    /// These two are kept between events only for their memory.
    actions: Vec<Action>,
    announced: Vec<IpAddr>,
    effects: Effects<Links>,
    mailbox: Mailbox<Mail>,
    switch_ports: SwitchPorts,
    peers: Peers,
    echoes: Option<Echoes>,
    /// Present while the link is up.
    local: Option<LocalEndpoint>,
    has_stopped: bool,
    /// A holder that was killed or lost its link has closed no sockets. That is done once another holder is known.
    may_have_old_sockets: bool,
    /// The digest of the VIPs that a holder last reported, since this node was one.
    holders_vips: Option<u16>,
    housekeeping_due: BootTime,
}

impl OnLink {
    pub fn new(
        group: &Group,
        shared: &Shared,
        handover: Handover,
        mailbox: Mailbox<Mail>,
        cx: &Context,
        network: &mut Network,
    ) -> Result<Self, SetupError> {
        let (settings, digests) = (&group.election, agreement::digests(group));
        let (lead, waker) = (settings.vips[0], mailbox.waker().clone());
        // A quorum counts them, and they probe a holder that frames do not reach.
        let needs_echoes = !settings.peers.is_empty();
        let echoes = needs_echoes.then(|| Echoes::open(lead, &settings.peers)).transpose()?;
        echoes.iter().try_for_each(|echoes| waker.watch(echoes))?;
        let links = Links::open(link_settings(group), waker.clone(), network)?;
        let start = match handover.holder_state {
            _ if links.present().is_empty() => Start::Clean,
            Some(holder_state) => Start::Inherited(holder_state),
            None => Start::Leftover,
        };
        let mut mode = Self {
            election: Election::new(settings.clone(), start, udp::random(), boot_time()),
            actions: Vec::with_capacity(MAX_ACTIONS),
            announced: Vec::with_capacity(settings.vips.len()),
            effects: Effects::new(links, NoRoutes, shared)?.with_tunnels(TunnelEffect::OfGroup(shared.tunnels.clone())),
            peers: Peers::new(shared.port.clone(), waker, lead, &shared.node_name, &settings.peers)
                .with_digests(digests),
            mailbox,
            switch_ports: shared.switch_ports.clone(),
            echoes,
            local: None,
            has_stopped: false,
            may_have_old_sockets: true,
            guard: GroupGuard::new(settings.heartbeat),
            holders_vips: None,
            housekeeping_due: BootTime::default(),
        };
        mode.effects.clients.reserve(settings.vips.len());
        mode.peers.open_port(lead.is_ipv6(), &mut network.udp);
        mode.tell_store_of_addresses(cx);
        Ok(mode)
    }

    fn housekeeping(&mut self, cx: &mut Context, network: &mut Network) {
        self.peers.open_port(cx.vips[0].is_ipv6(), &mut network.udp);
        self.finish_release(cx, network);
        self.effects.links.repair(network);
        cx.log.foreign_copies(self.effects.links.foreign_copies());
        let view = self.view();
        if view.role == Role::Holder {
            self.effects.links.find_witnesses(boot_time());
            self.holders_vips = None;
        }
        self.tell_peers_of_macs(network);
        self.tell_clients_of_peers(cx, &view);
        cx.log.link_faults(view.link_faults, self.local.map(|local| local.me.address), &self.peers);
        self.tell_store_of_addresses(cx);
    }

    fn receive(&mut self, cx: &mut Context, network: &mut Network, event: Event) {
        let links = &self.effects.links;
        match event {
            Event::Link(state) => {
                let me = if let LinkState::Up { me, .. } = state { Some(me) } else { None };
                self.local = me.map(|me| LocalEndpoint { me, link: links.lead_index().unwrap_or_default() });
                self.switch_ports.set(&self.mailbox, links.lead_mac());
                cx.log.link(me.map(|me| me.address).ok_or_else(|| links.obstacle()), links.lead_name());
                self.tell_peers_of_macs(network);
            }
            Event::Datagram { from, .. } => links.heard_peer(from.address, Some(from.mac), boot_time(), network),
            Event::EchoReply { from, .. } => links.heard_peer(from, None, boot_time(), network),
            _ => {}
        }
        self.handle(cx, network, event);
    }

    /// A challenge would cost both kernels an ARP frame (P9). What it answers may be a replay with an old MAC, so a
    /// neighbour entry that exists is left alone.
    fn next_datagram(&mut self, network: &Network) -> Option<(Node, Datagram)> {
        let links = &mut self.effects.links;
        let introduce = |peer: Node| {
            if links.link_to(peer.address, &network.monitor.topology).is_some() {
                neighbours::add_if_missing(&network.netlink, peer.address, peer.mac);
            }
        };
        let (from, _, datagram) = self.peers.next_introducing(self.local, introduce)?;
        links.peer_macs.record_datagram(from.mac, self.peers.other_macs_of(from.address));
        Some((from, datagram))
    }

    fn tell_peers_of_macs(&mut self, network: &Network) {
        if let Some(LocalEndpoint { me, .. }) = self.local {
            self.peers.set_other_macs(peer_macs::own_macs_besides(me.mac, &network.monitor.topology));
        }
    }

    fn compare_vips_with(&mut self, cx: &mut Context, network: &mut Network, holder: IpAddr) {
        let Some((_, theirs)) = self.peers.digests().find(|(peer, _)| *peer == holder) else { return };
        if self.holders_vips.replace(theirs.vips()) != Some(theirs.vips()) {
            let is_same = theirs.vips() == self.peers.own_digests().vips();
            self.handle(cx, network, if is_same { Event::HolderHasSameVips } else { Event::HolderHasOtherVips });
        }
    }

    /// The live peers that have not reported the same next list of VIPs as this node.
    fn not_reloaded(&self, view: &View) -> Vec<IpAddr> {
        let next = self.peers.own_digests().next_vips();
        let agrees = |peer| self.peers.digests().any(|(it, digests)| it == peer && digests.next_vips() == next);
        let live = view.peers.iter().filter(|peer| peer.live).map(|peer| peer.node.address);
        live.filter(|peer| next != 0 && !agrees(*peer)).collect()
    }

    fn tell_clients_of_peers(&mut self, cx: &Context, view: &View) {
        let (Some(local), port) = (self.local, self.peers.port()) else { return };
        let peers = view.peers.iter().filter(|peer| peer.live && peer.udp).map(|peer| peer.node.address).collect();
        let channel = Channel { port: port.clone(), peer_ports: port.number..=port.number, election: cx.vips[0] };
        let is_alone = !view.peers.iter().any(|peer| peer.live);
        self.effects.clients.registration.set_members(Membership { channel, local, peers, is_alone });
    }

    fn tell_store_of_addresses(&self, cx: &Context) {
        let Some(store) = &cx.store else { return };
        let peers: Vec<_> = self.view().peers.iter().map(|peer| peer.node.address).collect();
        store.set_addresses(&self.effects.links.own_addresses(), &peers);
    }
}

impl Mode for OnLink {
    const WHEN_DRAINED: &str = "other nodes come first";

    fn view(&self) -> View {
        self.election.view(boot_time())
    }

    fn handle(&mut self, cx: &mut Context, network: &mut Network, event: Event) {
        let mut next = Some(event);
        while let Some(event) = next.filter(|_| !self.has_stopped) {
            let (mut actions, now) = (std::mem::take(&mut self.actions), boot_time());
            self.election.handle(now, event, &mut actions);
            self.carry_out(cx, network, &actions, now);
            next = self.guard.next_failure();
            actions.clear();
            self.actions = actions;
        }
    }

    fn links_changed(&mut self, changes: &[Change]) -> bool {
        self.effects.links.note_changes(changes)
    }

    /// The links' state comes first, as it decides what the rest means.
    fn deliver(&mut self, cx: &mut Context, network: &mut Network) {
        while let Some(event) = self.effects.links.next_change(network) {
            self.receive(cx, network, event);
        }
        while let Some(event) = self.effects.links.next_frame(network) {
            self.receive(cx, network, event);
        }
        while let Some((from, datagram)) = self.next_datagram(network) {
            self.receive(cx, network, Event::Datagram { from, datagram });
            if datagram.message.report.role == Role::Holder {
                self.compare_vips_with(cx, network, from.address);
            }
        }
        let mut budget = MAX_ECHOES;
        while let Some(event) = self.echoes.as_ref().and_then(|echoes| echoes.next(&mut budget)) {
            self.receive(cx, network, event);
        }
    }

    fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime> {
        let now = boot_time();
        if self.election.deadline() <= now {
            self.handle(cx, network, Event::Timeout);
        }
        if self.has_stopped {
            self.finish_release(cx, network);
            return None;
        }
        if self.housekeeping_due <= now {
            self.housekeeping_due = now + HOUSEKEEPING_EVERY;
            self.housekeeping(cx, network);
        }
        Some(self.election.deadline())
    }

    fn remove_vips(&mut self, cx: &mut Context, network: &mut Network, removed: &net::Settings) {
        let topology = network.current_topology();
        let placements = Vec::from_iter(removed.vips.iter().map(|vip| Placement::new(vip, removed, topology, None)));
        _ = cx
            .log
            .attempt(Step::Release, PrebuiltAddresses::new(&placements, ADDRESS_LIFETIME).release(&network.netlink));
        _ = self.effects.run(Step::Depart, &Vec::from_iter(removed.addresses()), network);
    }

    fn set_next_vips(&mut self, digest: u16) {
        self.peers.set_digests(self.peers.own_digests().with_next_vips(digest));
    }

    fn complete_snapshot(&self, snapshot: Snapshot, _: &Network) -> Snapshot {
        let traffic = self.peers.traffic;
        Snapshot {
            link: self.effects.links.lead_name().map(str::to_owned),
            peer_names: self.peers.names().map(|(address, name)| (address, name.to_owned())).collect(),
            peer_digests: self.peers.digests().collect(),
            not_reloaded: self.not_reloaded(&snapshot.view),
            has_a_vip: !self.effects.links.present().is_empty(),
            peer_macs: self.effects.links.peer_macs.list(),
            rejected_peers: self.peers.rejections(snapshot.now),
            awaited_port: self.peers.awaited_port(),
            port_error: self.peers.port_error().map(str::to_owned),
            clients: self.effects.clients.registration.counts(),
            counters: Counters {
                frames_sent: self.effects.links.frames_sent,
                datagrams_sent: traffic.sent,
                datagrams_received: traffic.received,
                datagrams_refused: traffic.refused,
                ..snapshot.counters
            },
            ..snapshot
        }
    }

    fn finish(self, network: &mut Network) -> Option<Routes> {
        self.switch_ports.set(&self.mailbox, None);
        network.listeners.unsubscribe(self.mailbox.waker());
        None
    }
}
