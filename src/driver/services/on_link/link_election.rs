//! The election on one link: feeds it from the link and the peers, and carries out its actions.

use std::mem;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use tracing::{error, info, warn};

use super::datagrams::{Datagrams, SharedPort};
use super::link::{LinkSettings, ServiceLink};
use super::placements::Placements;
use super::places::Places;
use crate::base::{BootTime, Mac};
use crate::driver::SetupError;
use crate::driver::effects::{Effects, NoRoutes, Step};
use crate::driver::peer_macs::own_macs_besides;
use crate::driver::services::running::{Context, Snapshot};
use crate::driver::services::{Counters, Plan, Problem};
use crate::driver::tunnels::TunnelEffect;
use crate::election::LinkState;
use crate::election::assign::{
    self, Action, Change, Election, Event, Location, MoveRefusal, MoveRequest, Probe, SyncState, View,
};
use crate::election::guards::ServicesGuard;
use crate::net::sys::boot_time;
use crate::net::udp::{self, LocalEndpoint};
use crate::net::{self, Network};
use crate::services::{DesiredState, Fitness};

/// How many other members the cache may try as API servers, and a node that has lost its address asks for theirs.
const FEW_PEERS: usize = 8;
const HOUSEKEEPING_EVERY: Duration = Duration::from_millis(250);
/// Two links count as being on one LAN for more than twice as long after both have heard a beacon.
const EMPTY_BEACON_EVERY: Duration = Duration::from_secs(4);
const ASK_PEERS_EVERY: Duration = Duration::from_secs(2);

pub struct LinkElection {
    election: Election,
    guard: ServicesGuard,
    effects: Effects<ServiceLink>,
    datagrams: Datagrams,
    /// Released since the last housekeeping. Local sockets may still use them.
    departed: Vec<IpAddr>,
    placements: Placements,
    housekeeping_due: BootTime,
    empty_beacon_due: BootTime,
    ask_peers_due: BootTime,
    /// What the election was last told, as it reviews every address when it is told again.
    sync_state: SyncState,
    is_leading: bool,
    /// Some of the other members, as of when this node last had its address.
    peers: Vec<IpAddr>,
}

impl LinkElection {
    /// Call [`Self::update_link`] next.
    pub fn new(
        link: u32,
        plan: &Plan,
        settings: LinkSettings,
        port: SharedPort,
        cx: &Context,
        network: &mut Network,
    ) -> Result<Self, SetupError> {
        let name = plan.shared.node_name.as_str().into();
        let rules = assign::Settings {
            name,
            heartbeat: plan.settings.heartbeat,
            rate: plan.settings.rate,
            rebalance_after: plan.settings.rebalance_after,
        };
        let datagrams = Datagrams::new(settings.realm, port, cx.waker.clone());
        let link = ServiceLink::open(link, settings, cx.filter.held_addresses(), cx.waker.clone(), network)?;
        Ok(Self {
            election: Election::new(rules, udp::random() as u32, boot_time()),
            guard: ServicesGuard::default(),
            effects: Effects::new(link, NoRoutes, &plan.shared)?
                .with_egress(&cx.egress)
                .with_tunnels(TunnelEffect::OfServices(plan.shared.tunnels.clone())),
            datagrams,
            departed: Vec::new(),
            placements: Placements::new(cx),
            housekeeping_due: BootTime::default(),
            empty_beacon_due: BootTime::default(),
            ask_peers_due: BootTime::default(),
            sync_state: SyncState::Missing,
            is_leading: false,
            peers: Vec::new(),
        })
    }

    pub fn is_leading(&self) -> bool {
        self.is_leading
    }

    /// This node's address, and some of the other members'.
    pub fn addresses(&self) -> Option<(IpAddr, Vec<IpAddr>)> {
        Some((self.datagrams.me()?.address, self.peers.clone()))
    }

    /// The addresses of this node and of those that it knows on the link.
    pub fn nodes(&self) -> impl Iterator<Item = IpAddr> {
        let members = self.election.view().members.into_iter().map(|member| member.address);
        members.chain(self.datagrams.contacts()).chain(self.datagrams.me().map(|me| me.address))
    }

    pub fn mac(&self) -> Option<Mac> {
        self.datagrams.me().map(|me| me.mac)
    }

    pub fn view(&self) -> View {
        self.election.view()
    }

    pub fn location(&self, address: IpAddr) -> Location {
        self.election.location(address)
    }

    pub fn check_move(&self, address: IpAddr, to: Option<&str>) -> Result<MoveRequest, MoveRefusal> {
        self.election.check_move(address, to)
    }

    pub fn set_rate(&mut self, rate: NonZeroU32) {
        self.election.set_rate(rate);
    }

    pub fn want(&mut self, cx: &mut Context, network: &mut Network, address: IpAddr, want: DesiredState) {
        self.placements.note_change(address);
        let found = self.effects.links.find_inherited(address, network.topology());
        let events = [Event::Preferred(address, want.preferred), Event::Wanted(address, want.eligible)];
        events.into_iter().chain(found).for_each(|event| self.handle(cx, network, event));
    }

    pub fn unwant(&mut self, cx: &mut Context, network: &mut Network, address: IpAddr) {
        self.placements.forget(address);
        self.handle(cx, network, Event::Unwanted(address));
    }

    /// The address has moved to another link, or its lease has ended. The leader may not know, so it is released at once.
    pub fn give_up(&mut self, cx: &mut Context, network: &mut Network, address: IpAddr) {
        self.unwant(cx, network, address);
        if self.election.holds(address) {
            self.handle(cx, network, Event::Refused(address));
        }
    }

    /// The last vipd left this address.
    pub fn find(&mut self, cx: &mut Context, network: &mut Network, address: IpAddr) {
        self.effects.links.find(address).into_iter().for_each(|event| self.handle(cx, network, event));
    }

    pub fn update_node_state(&mut self, cx: &mut Context, network: &mut Network) {
        let sync_state = (mem::replace(&mut self.sync_state, cx.sync_state) != cx.sync_state)
            .then_some(Event::SyncState(cx.sync_state));
        let excluded = Event::Excluded(cx.fitness == Fitness::Excluded);
        let drained = Event::Drain(cx.drained || cx.fitness == Fitness::LastResort);
        for event in [excluded, drained].into_iter().chain(sync_state) {
            self.handle(cx, network, event);
        }
    }

    pub fn update_link(&mut self, cx: &mut Context, network: &mut Network, places: &Places) {
        let (link, mut events) = (&mut self.effects.links, Vec::new());
        link.identity.shares_subnet = places.is_second_in_subnet(link.index, network.topology());
        link.update(places.sites_at(link.index), network, &mut events);
        self.handle_link_events(cx, network, events);
        self.datagrams.other_macs = self.mac().map(|mac| own_macs_besides(mac, network.topology())).unwrap_or_default();
        self.ask_peers_if_address_is_lost(network);
    }

    fn update_link_state(&mut self, cx: &mut Context, network: &mut Network) {
        let mut events = Vec::new();
        self.effects.links.update_state(network.topology(), &mut events);
        self.handle_link_events(cx, network, events);
    }

    fn handle_link_events(&mut self, cx: &mut Context, network: &mut Network, events: Vec<Event>) {
        self.datagrams.needs_channel = self.effects.links.identity.needs_channel();
        for event in events {
            match event {
                Event::Link(state) => self.use_link(network, state),
                Event::Gone(address) if self.election.holds(address) => cx.log.missing(address),
                _ => {}
            }
            self.handle(cx, network, event);
        }
    }

    fn use_link(&mut self, network: &mut Network, state: LinkState) {
        let link = &self.effects.links;
        let me = if let LinkState::Up { me, .. } = state { Some(me) } else { None };
        let local = me.map(|me| LocalEndpoint { me, link: link.index });
        match (self.datagrams.set_local(local, network), me) {
            (true, Some(me)) => info!("using {} as {}", link.name, me.address),
            (true, None) => warn!("waiting for the link: {}", link.obstacle()),
            (false, _) => {}
        }
    }

    /// If one of them still has its own address, this node gives way to it.
    fn ask_peers_if_address_is_lost(&mut self, network: &Network) {
        let now = boot_time();
        if !self.effects.links.identity.is_lost() {
            self.ask_peers_due = now;
        } else if self.ask_peers_due <= now {
            self.ask_peers_due = now + ASK_PEERS_EVERY;
            let probes = Vec::from_iter(self.peers.iter().map(|&address| Probe { address, to: None }));
            self.effects.links.probe(&probes, network, &mut Vec::new());
        }
    }

    pub fn deliver(&mut self, cx: &mut Context, network: &mut Network) {
        let mut events = Vec::new();
        for (sender, payload) in self.effects.links.read_frames(network.topology(), &mut events) {
            self.datagrams.heard_beacon(sender, payload, network);
        }
        let is_peers = |event: &Event| matches!(event, Event::Answer { address, .. } if self.peers.contains(address));
        if self.effects.links.identity.is_lost() && events.iter().any(is_peers) {
            self.effects.links.identity.heard_answer();
            self.update_link_state(cx, network);
        }
        events.into_iter().for_each(|event| self.handle(cx, network, event));

        while let Some((from, datagram)) = self.datagrams.next() {
            if let Some(macs) = self.datagrams.other_macs_of(from.address) {
                self.effects.links.peer_macs.record_datagram(from.mac, macs);
            }
            self.handle(cx, network, Event::Datagram { from: from.address, datagram });
        }
    }

    /// Returns when it is next needed, unless it has stopped.
    pub fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime> {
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

    pub fn handle(&mut self, cx: &mut Context, network: &mut Network, event: Event) {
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
            Action::Beacon(beacon) => self.effects.links.beacon(self.datagrams.payload(beacon), network),
            Action::AskGateway => self.effects.links.ask_gateway(network),
            Action::Send { to, datagram } => self.datagrams.send(to, datagram),
            Action::Placed(address) => self.placements.note_change(address),
            Action::Departed(address, departure) => self.placements.note_departure(address, departure),
            Action::Tell(change) => {
                match change {
                    Change::Following(leader) => self.datagrams.follow(Some(leader), network),
                    Change::Leading(leading) => {
                        self.is_leading = leading;
                        self.datagrams.follow(None, network);
                    }
                    _ => {}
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
        self.update_link_state(cx, network);
        self.ask_peers_if_address_is_lost(network);
        self.datagrams.open(network);
        if let Some(me) = self.datagrams.me() {
            self.note_members(me.address, network);
        }
        for (address, _) in self.effects.run_each(Step::Release, &self.guard.take_unreleased(), network) {
            if network.topology().has_service(address) {
                self.guard.release_failed(address);
            }
        }
        self.depart(network);
    }

    fn note_members(&mut self, own: IpAddr, network: &Network) {
        let (view, now) = (self.election.view(), boot_time());
        self.placements.report(&self.election, &view);
        let members = || view.members.iter().map(|member| member.address);
        // A node learns that two of its links are on one LAN from other nodes' broadcasts, and a leader hears none.
        if members().find(|member| Some(*member) != view.leader) == Some(own) && self.empty_beacon_due <= now {
            self.empty_beacon_due = now + EMPTY_BEACON_EVERY;
            self.effects.links.send_empty_beacon(network);
        }
        let others = Vec::from_iter(members().filter(|member| *member != own));
        if !self.effects.links.identity.is_lost() {
            self.peers = others.iter().copied().take(FEW_PEERS).collect();
        }
        if let Some(membership) = self.datagrams.membership(others) {
            self.effects.clients.registration.set_members(membership);
        }
    }

    fn depart(&mut self, network: &mut Network) {
        let mut departed = mem::take(&mut self.departed);
        departed.retain(|address| !self.election.holds(*address));
        self.effects.run_each(Step::Depart, &departed, network);
    }

    /// Tells a new cache where the leader has put this address.
    pub fn resync(&mut self, address: IpAddr) {
        self.placements.note_change(address);
    }

    pub fn snapshot(&self) -> Snapshot {
        let (view, link, traffic) = (self.election.view(), &self.effects.links, self.datagrams.traffic());
        let mut problems = Vec::new();
        let mut add = |kind: &str, message| problems.push(Problem { kind: kind.into(), message });
        if let Some(leader) = view.leader.filter(|leader| view.no_udp && !self.datagrams.refuses(*leader)) {
            add("no_udp", Change::NoUdp(leader).to_string());
        }
        for (name, address) in self.election.unreachable_members() {
            add("service_unreachable", Change::Unreachable(name, address).to_string());
        }
        problems.extend(self.datagrams.problems());
        Snapshot {
            waiting: link.me().is_none().then(|| link.obstacle()),
            link: Some(link.name.clone()),
            held: view.held,
            view: Some(view),
            problems,
            clients: self.effects.clients.registration.counts(),
            counters: Counters {
                frames_sent: link.frames_sent,
                datagrams_sent: traffic.sent,
                datagrams_received: traffic.received,
                datagrams_refused: traffic.refused,
                ..Counters::default()
            },
            ..Snapshot::default()
        }
    }
}
