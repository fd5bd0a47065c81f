//! Announces Services by ARP and NDP: feeds their election, and carries out its actions.

mod frames;
#[cfg(test)]
mod in_a_namespace;
mod leftovers;
mod links;
mod placements;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::{iter, mem};

use tracing::{error, info, warn};

pub use self::leftovers::Leftovers;
use self::links::{ServiceLinks, ServiceSettings};
use self::placements::Placements;
use super::Plan;
use super::Problem;
use super::notice::Notice;
use super::running::{Context, Input, Mode, Snapshot};
use super::status::Counters;
use crate::base::BootTime;
use crate::clients::{Channel, Membership};
use crate::driver::SetupError;
use crate::driver::effects::{Effects, NoRoutes, Step};
use crate::election::LinkState;
use crate::election::assign::{
    self, Action, Change, Datagram, Election, Event, Location, MAX_MEMBERS, MoveRefusal, MoveRequest, SyncState,
};
use crate::election::guards::ServicesGuard;
use crate::net::sys::boot_time;
use crate::net::udp::{self, LocalEndpoint, Peers, Port};
use crate::net::{self, Network};
use crate::services::Fitness;
use crate::wire::assign::{BeaconPayload, Realm};

/// How many other members the cache may try as API servers.
const PEERS_TO_DIAL: usize = 8;
const HOUSEKEEPING_EVERY: Duration = Duration::from_millis(250);

pub struct OnLink {
    election: Election,
    guard: ServicesGuard,
    realm: Realm,
    effects: Effects<ServiceLinks>,
    port: Arc<Port>,
    /// That port or the next, from when the link was first up.
    port_in_use: Option<Arc<Port>>,
    /// Both are present while the link is up.
    local: Option<LocalEndpoint>,
    peers: Option<Peers<Datagram>>,
    /// Where other nodes receive datagrams.
    ports: HashMap<IpAddr, u16>,
    /// Released since the last housekeeping. Local sockets may still use them.
    departed: Vec<IpAddr>,
    placements: Placements,
    housekeeping_due: BootTime,
    /// What the election was last told, as it reviews every address when it is told again.
    sync_state: SyncState,
    /// This node and some of its peers, as the cache last heard.
    reported_peers: Option<(IpAddr, Vec<IpAddr>)>,
}

pub fn link_settings(Plan { settings, .. }: &Plan) -> ServiceSettings {
    ServiceSettings {
        interface: settings.interface.clone(),
        fallback_interface: settings.fallback_interface.clone(),
        pool: settings.pools.first_address(),
        prefix_lengths: settings.prefix_lengths,
        ignore_macs: settings.ignore_macs.clone(),
        succeeds_kube_vip: settings.kube_vip != Default::default(),
    }
}

impl OnLink {
    pub fn start(plan: &Plan, realm: u64, cx: &mut Context, network: &mut Network) -> Result<Self, SetupError> {
        let Plan { settings, shared } = plan;
        let (name, realm) = (shared.node_name.as_str().into(), Realm(realm));
        let rules = assign::Settings {
            name,
            heartbeat: settings.heartbeat,
            rate: settings.rate,
            rebalance_after: settings.rebalance_after,
        };
        let links =
            ServiceLinks::open(link_settings(plan), realm, cx.filter.held_addresses(), cx.waker.clone(), network)?;
        let mut mode = Self {
            election: Election::new(rules, udp::random() as u32, boot_time()),
            realm,
            effects: Effects::new(links, NoRoutes, shared)?,
            port: shared.port.clone(),
            port_in_use: None,
            local: None,
            peers: None,
            ports: HashMap::new(),
            guard: ServicesGuard::default(),
            departed: Vec::new(),
            placements: Placements::new(cx),
            housekeeping_due: BootTime::default(),
            sync_state: SyncState::Missing,
            reported_peers: None,
        };
        let _ = cx.notices.send(Notice::Leading(false));
        mode.deliver(cx, network);
        for address in Vec::from_iter(cx.wanted.keys().copied()) {
            mode.apply(cx, network, Input::Address(address));
        }
        mode.apply(cx, network, Input::NodeState);
        Ok(mode)
    }

    fn use_link(&mut self, cx: &Context, network: &mut Network, state: LinkState) {
        let me = if let LinkState::Up { me, .. } = state { Some(me) } else { None };
        let old = mem::replace(
            &mut self.local,
            me.zip(self.effects.links.election_link_index()).map(|(me, link)| LocalEndpoint { me, link }),
        );
        if me.is_some() && me == old.map(|old| old.me) {
            return;
        }
        self.peers = None;
        let Some(me) = me else { return warn!("waiting for the link: {}", self.effects.links.obstacle()) };
        info!("using {} as {}", self.effects.links.election_link().unwrap_or("the link"), me.address);
        // The lists of connections may be keeping the last one open.
        let port = self.port_in_use.get_or_insert_with(|| self.port.or_next(me.address.is_ipv6())).clone();
        if port.number != self.port.number {
            info!("another process has UDP port {}, so the Services use {}", self.port.number, port.number);
        }
        let peers = self.peers.insert(Peers::new(port, cx.waker.clone(), self.realm.group(), "", &[]));
        peers.open_port(me.address.is_ipv6(), &mut network.udp);
    }

    fn handle(&mut self, cx: &mut Context, network: &mut Network, event: Event) {
        let (mut actions, mut answers, now) = (Vec::new(), Vec::new(), boot_time());
        self.election.handle(now, event, &mut actions);
        self.guard.begin(now);
        for mut action in actions {
            if self.guard.allows(&mut action, boot_time()) {
                self.act(cx, network, action, &mut answers);
            }
        }
        self.guard.take_failures().into_iter().chain(answers).for_each(|event| self.handle(cx, network, event));
    }

    fn act(&mut self, cx: &mut Context, network: &mut Network, action: Action, answers: &mut Vec<Event>) {
        match action {
            Action::Take { mut addresses, by } => {
                // Each batch takes a while on a link that has thousands, so the clock is read between them.
                for batch in addresses.chunks(net::netlink::PER_CALL) {
                    if self.guard.may_take(batch, by, boot_time()) {
                        self.put(cx, network, Step::Take, batch);
                    }
                }
                addresses.retain(|address| self.effects.links.writer.held().contains_key(address));
                self.guard.taken(&addresses);
                cx.log.taken(&addresses);
            }
            Action::Refresh { addresses, by } => {
                self.put(cx, network, Step::Refresh, &addresses);
                self.guard.check_refresh(by, boot_time());
            }
            Action::Release(addresses) => {
                let held = |address: &IpAddr| self.effects.links.writer.held().contains_key(address);
                let departing = Vec::from_iter(addresses.iter().copied().filter(held));
                cx.log.released(&departing);
                self.departed.extend(departing);
                self.effects.run_each(Step::Withdraw, &addresses, network);
                for (address, why) in self.effects.run_each(Step::Release, &addresses, network) {
                    if self.guard.release_failed(address) {
                        error!("cannot remove {address}: {why}");
                    }
                }
            }
            Action::Announce(addresses) => _ = self.effects.run_each(Step::Announce, &addresses, network),
            Action::Probe(probes) => self.effects.links.probe(&probes, network, answers),
            Action::Echo(to) => self.effects.links.echo(to, network),
            Action::Beacon(beacon) => {
                let port = self.peers.as_ref().map_or(&self.port, Peers::port).number;
                self.effects.links.beacon(BeaconPayload { realm: self.realm, port, beacon }, network);
            }
            Action::AskGateway => self.effects.links.ask_gateway(network),
            Action::Send { to, datagram } => {
                let (Some(local), Some(peers)) = (self.local, &mut self.peers) else { return };
                let port = self.ports.get(&to).copied().unwrap_or(self.port.number);
                peers.send_to(local, SocketAddr::new(to, port), datagram, false, boot_time());
            }
            Action::Placed(address) => self.placements.note_change(address),
            Action::Departed(address, departure) => self.placements.note_departure(address, departure),
            Action::Tell(change) => {
                if let Change::Leading(leading) = change {
                    let _ = cx.notices.send(Notice::Leading(leading));
                }
                if change == Change::Leading(false) {
                    self.placements.withdraw();
                }
                cx.log.change(change);
            }
            Action::Stopped => self.depart(network),
        }
    }

    fn put(&mut self, cx: &mut Context, network: &mut Network, step: Step, addresses: &[IpAddr]) {
        for (address, why) in self.effects.run_each(step, addresses, network) {
            cx.log.refused(address, &why);
            self.guard.refused(address);
        }
    }

    fn housekeeping(&mut self, cx: &mut Context, network: &mut Network) {
        if let (Some(local), Some(peers)) = (self.local, &mut self.peers) {
            let own = local.me.address;
            peers.open_port(own.is_ipv6(), &mut network.udp);
            let view = self.election.view();
            self.placements.report(&self.election, &view);
            cx.log.members(&view.members);
            let others = Vec::from_iter(view.members.iter().map(|member| member.address).filter(|it| *it != own));
            let peer_ports = self.port.up_to_highest(self.ports.values().copied());
            let channel = Channel { port: peers.port().clone(), peer_ports, election: self.realm.group() };
            let peers = Vec::from_iter(others.iter().copied().take(PEERS_TO_DIAL));
            // Nodes that datagrams do not reach are no members, and one of them may still take over.
            self.effects.clients.registration.set_members(Membership {
                channel,
                local,
                peers: others,
                is_alone: false,
            });
            if self.reported_peers.replace((own, peers.clone())) != self.reported_peers {
                let _ = cx.notices.send(Notice::Peers { own, peers });
            }
        }
        for (address, _) in self.effects.run_each(Step::Release, &self.guard.take_unreleased(), network) {
            if network.topology().has_service(address) {
                self.guard.release_failed(address);
            }
        }
        self.depart(network);
    }

    fn depart(&mut self, network: &mut Network) {
        let mut departed = mem::take(&mut self.departed);
        departed.retain(|address| !self.election.holds(*address));
        self.effects.run_each(Step::Depart, &departed, network);
    }

    fn resync(&mut self, cx: &Context) {
        let leading = self.election.view().leading;
        let _ = cx.notices.send(Notice::Leading(leading));
        self.reported_peers = None;
        cx.wanted.keys().for_each(|address| self.placements.note_change(*address));
    }
}

impl Mode for OnLink {
    fn apply(&mut self, cx: &mut Context, network: &mut Network, input: Input) {
        if let Input::Address(address) = input {
            self.placements.note_change(address);
        }
        let events = match input {
            Input::Address(address) => match cx.wanted.get(&address) {
                Some(want) => {
                    let wanted = Event::Wanted(address, want.eligible.clone());
                    let preferred = Event::Preferred(address, want.preferred.clone());
                    [preferred, wanted]
                        .into_iter()
                        .chain(self.effects.links.want(address, want.interface.clone(), network.topology()))
                        .collect()
                }
                None => {
                    self.effects.links.unwant(address);
                    vec![Event::Unwanted(address)]
                }
            },
            Input::NodeState => {
                let sync_state = (mem::replace(&mut self.sync_state, cx.sync_state) != cx.sync_state)
                    .then_some(Event::SyncState(cx.sync_state));
                let excluded = Event::Excluded(cx.fitness == Fitness::Excluded);
                let drained = Event::Drain(cx.drained || cx.fitness == Fitness::LastResort);
                [excluded, drained].into_iter().chain(sync_state).collect()
            }
            Input::Rebalance => vec![Event::Rebalance],
            Input::Move(request) => vec![Event::Move(request)],
            Input::Stop => vec![Event::Stop],
            Input::Resync => return self.resync(cx),
        };
        events.into_iter().for_each(|event| self.handle(cx, network, event));
    }

    fn links_changed(&mut self) {
        self.effects.links.is_outdated = true;
    }

    /// The links' state comes first, as it decides what the rest means.
    fn deliver(&mut self, cx: &mut Context, network: &mut Network) {
        let mut events = Vec::new();
        self.effects.links.read_changes(network.topology(), &mut events);
        for event in events.drain(..) {
            match event {
                Event::Link(state) => self.use_link(cx, network, state),
                Event::Gone(address) if self.election.holds(address) => cx.log.missing(address),
                _ => {}
            }
            self.handle(cx, network, event);
        }
        if self.ports.len() > 2 * MAX_MEMBERS {
            self.ports.clear();
        }
        self.effects.links.read_frames(network.topology(), &mut events, |node, port| _ = self.ports.insert(node, port));
        events.extend(iter::from_fn(|| network.echoes.next_reply(&cx.waker)).map(Event::EchoReply));
        events.into_iter().for_each(|event| self.handle(cx, network, event));

        while let Some((from, port, datagram)) = self.peers.as_mut().and_then(|peers| peers.next(self.local)) {
            self.ports.insert(from.address, port);
            self.handle(cx, network, Event::Datagram { from: from.address, datagram });
        }
    }

    fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime> {
        let now = boot_time();
        if self.election.deadline()? <= now {
            self.handle(cx, network, Event::Timeout);
        }
        if self.housekeeping_due <= now {
            self.housekeeping_due = now + HOUSEKEEPING_EVERY;
            self.housekeeping(cx, network);
        }
        self.election.deadline()
    }

    fn location(&self, address: IpAddr) -> Location {
        self.election.location(address)
    }

    fn check_move(&self, address: IpAddr, to: Option<&str>) -> Result<MoveRequest, MoveRefusal> {
        self.election.check_move(address, to)
    }

    fn snapshot(&self) -> Snapshot {
        let (view, peers) = (self.election.view(), self.peers.as_ref());
        let mut problems = Vec::new();
        let mut add = |kind: &str, message| problems.push(Problem { kind: kind.into(), message });
        if let Some(leader) = view.leader.filter(|_| view.no_udp) {
            add("no_udp", Change::NoUdp(leader).to_string());
        }
        for (name, address) in self.election.unreachable_members() {
            add("service_unreachable", Change::Unreachable(name, address).to_string());
        }
        if let Some(error) = peers.and_then(Peers::port_error) {
            add("peer_port", error.to_owned());
        }
        for (sender, error) in peers.into_iter().flat_map(|peers| peers.rejections(boot_time())) {
            add(error.name(), format!("refusing datagrams from {sender}: {error}"));
        }
        let traffic = peers.map(|peers| peers.traffic).unwrap_or_default();
        Snapshot {
            waiting: self.local.is_none().then(|| self.effects.links.obstacle()),
            link: self.effects.links.election_link().map(str::to_owned),
            held: view.held,
            view: Some(view),
            problems,
            clients: self.effects.clients.registration.counts(),
            counters: Counters {
                frames_sent: self.effects.links.frames_sent,
                datagrams_sent: traffic.sent,
                datagrams_received: traffic.received,
                datagrams_refused: traffic.refused,
                ..Counters::default()
            },
            ..Snapshot::default()
        }
    }
}
