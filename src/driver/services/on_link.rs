//! Announces Services by ARP and NDP: feeds their election, and carries out its actions.

use std::collections::HashMap;
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tracing::{debug, error, info, warn};

use super::Plan;
use super::controller::Command;
use super::status::Counters;
use super::thread::{Context, Engine, News, Snapshot};
use crate::base::BootTime;
use crate::daemon::status::Problem;
use crate::driver::group::SetupError;
use crate::election::LinkState;
use crate::election::assign::{
    self, Action, Change, Datagram, Election, Event, MAX_MEMBERS, NodeName, Place, SyncState,
};
use crate::net::sys::boot_time;
use crate::net::udp::{self, LocalEndpoint, Peers, Port};
use crate::net::{self, ServiceLinks, ServiceSettings};
use crate::wire::assign::{Realm, Sign};

/// The most datagrams read in one turn. It is more than the socket holds.
const BUDGET: usize = 4096;
/// If delivering took longer than this, the thread may have been stalled, and more may have arrived.
const SLOW_DELIVERY: Duration = Duration::from_millis(2);
/// The daemon can be stalled between a decision and its actions. After this long, what it meant to say may be false.
const STALE_AFTER: Duration = Duration::from_secs(1);
/// How many other members the cache may try as API servers.
const PEERS_TO_DIAL: usize = 8;
const CHORES_EVERY: Duration = Duration::from_millis(250);

pub struct OnLink {
    machine: Election,
    realm: Realm,
    links: ServiceLinks,
    port: Arc<Port>,
    /// Both are present while the link is up.
    local: Option<LocalEndpoint>,
    peers: Option<Peers<Datagram>>,
    /// Where other nodes receive datagrams.
    ports: HashMap<IpAddr, u16>,
    /// These may still be on the link, so no peer may be told that they are not.
    unreleased: Vec<IpAddr>,
    /// Released since the last chores. Local sockets may still use them.
    departed: Vec<IpAddr>,
    placed: Vec<(IpAddr, Option<NodeName>)>,
    chores_due: BootTime,
    /// What the machine was last told, as it reviews every address when it is told again.
    sync_state: SyncState,
    /// This node and some of its peers, as the cache last heard.
    company: Option<(IpAddr, Vec<IpAddr>)>,
}

pub fn link_settings(Plan { settings, .. }: &Plan) -> ServiceSettings {
    ServiceSettings {
        interface: settings.interface.clone(),
        fallback_interface: settings.fallback_interface.clone(),
        pool: settings.pools.first().map(|pool| pool.first),
        ignore_macs: settings.ignore_macs.clone(),
        succeeds_kube_vip: settings.kube_vip != Default::default(),
    }
}

impl OnLink {
    pub fn start(plan: &Plan, realm: u64, cx: &mut Context) -> Result<Self, SetupError> {
        let Plan { settings, host } = plan;
        let (name, realm) = (host.node_name.as_str().into(), Realm(realm));
        let rules = assign::Settings { name, heartbeat: settings.heartbeat, rate: settings.rate };
        let mut engine = Self {
            machine: Election::new(rules, udp::random() as u32, boot_time()),
            realm,
            links: ServiceLinks::open(link_settings(plan), realm, cx.poller.clone())?,
            port: host.port.clone(),
            local: None,
            peers: None,
            ports: HashMap::new(),
            unreleased: Vec::new(),
            departed: Vec::new(),
            placed: Vec::new(),
            chores_due: BootTime::default(),
            sync_state: SyncState::Missing,
            company: None,
        };
        engine.links.use_port_filter(cx.filter.held_addresses());
        let _ = cx.controller.send(Command::Leading(false));
        engine.deliver(cx);
        for address in Vec::from_iter(cx.wanted.keys().copied()) {
            engine.hear(cx, News::Address(address));
        }
        engine.hear(cx, News::Standing);
        Ok(engine)
    }

    /// The links' state comes first, as it decides what the rest means.
    fn deliver(&mut self, cx: &mut Context) {
        let mut events = Vec::new();
        self.links.read_changes(&mut events);
        for event in events.drain(..) {
            match event {
                Event::Link(state) => self.use_link(cx, state),
                Event::Gone(address) if self.machine.holds(address) => cx.journal.missing(address),
                _ => {}
            }
            self.handle(cx, event);
        }
        if self.ports.len() > 2 * MAX_MEMBERS {
            self.ports.clear();
        }
        self.links.read_frames(&mut events, |node, port| _ = self.ports.insert(node, port));
        events.into_iter().for_each(|event| self.handle(cx, event));

        let mut budget = BUDGET;
        while let Some((from, port, datagram)) =
            self.peers.as_mut().and_then(|it| it.next_with_port(self.local, &mut budget))
        {
            self.ports.insert(from.address, port);
            self.handle(cx, Event::Datagram { from: from.address, datagram });
        }
    }

    fn use_link(&mut self, cx: &Context, state: LinkState) {
        let me = if let LinkState::Up { me, .. } = state { Some(me) } else { None };
        let old = mem::replace(
            &mut self.local,
            me.zip(self.links.meeting_index()).map(|(me, link)| LocalEndpoint { me, link }),
        );
        if me.is_some() && me == old.map(|old| old.me) {
            return;
        }
        self.peers = None;
        let Some(me) = me else { return warn!("waiting for the link: {}", self.links.obstacle()) };
        info!("using {} as {}", self.links.meeting_link().unwrap_or("the link"), me.address);
        let port = self.port.or_next(me.address.is_ipv6());
        if port.number != self.port.number {
            info!("another process has UDP port {}, so the Services use {}", self.port.number, port.number);
        }
        let peers = self.peers.insert(Peers::new(port, cx.poller.clone(), self.realm.group(), "", &[]));
        peers.open_port_for(me.address.is_ipv6());
    }

    fn handle(&mut self, cx: &mut Context, event: Event) {
        let (mut actions, mut answers, now) = (Vec::new(), Vec::new(), boot_time());
        self.machine.handle(now, event, &mut actions);
        for action in actions {
            let speaks = matches!(action, Action::Send { .. } | Action::Beacon(_) | Action::Announce(_));
            // A lost packet is expected, while a false one could give an address two holders.
            let is_false = !self.unreleased.is_empty() || boot_time() - now > STALE_AFTER;
            if !(speaks && is_false) {
                self.act(cx, action, &mut answers);
            }
        }
        answers.into_iter().for_each(|answer| self.handle(cx, answer));
    }

    fn act(&mut self, cx: &mut Context, action: Action, answers: &mut Vec<Event>) {
        match action {
            Action::Take { mut addresses, by } => {
                // Each few take a while on a link that has thousands, so the clock is read between them.
                let mut rest = &addresses[..];
                while !rest.is_empty() && boot_time() <= by {
                    let few = rest.split_off(..rest.len().min(net::netlink::PER_CALL)).unwrap_or_default();
                    self.put(cx, few, answers);
                }
                answers.extend(rest.iter().copied().map(Event::NotTaken));
                addresses.retain(|address| self.links.hand().held().contains_key(address));
                self.unreleased.retain(|address| !addresses.contains(address));
                cx.journal.taken(&addresses);
            }
            Action::Refresh { addresses, by } => {
                if boot_time() <= by {
                    self.put(cx, &addresses, answers);
                }
                answers.extend((boot_time() > by).then_some(Event::RefreshLate));
            }
            Action::Release(addresses) => {
                let held = |address: &IpAddr| self.links.hand().held().contains_key(address);
                let departing = Vec::from_iter(addresses.iter().copied().filter(held));
                cx.journal.released(&departing);
                self.departed.extend(departing);
                for (address, why) in self.links.release(&addresses) {
                    if self.unreleased.is_empty() {
                        error!("cannot remove {address}: {why}");
                    }
                    self.unreleased.push(address);
                }
            }
            Action::Announce(addresses) => self.links.announce(&addresses),
            Action::Probe(probes) => self.links.probe(&probes, answers),
            Action::Beacon(beacon) => {
                let port = self.peers.as_ref().map_or(self.port.number, Peers::port);
                self.links.beacon(Sign { realm: self.realm, port, beacon });
            }
            Action::AskGateway => self.links.ask_gateway(),
            Action::Send { to, datagram } => {
                let (Some(local), Some(peers)) = (self.local, &mut self.peers) else { return };
                let port = self.ports.get(&to).copied().unwrap_or(self.port.number);
                peers.send_to(local, SocketAddr::new(to, port), datagram, false, boot_time());
            }
            Action::Placed(address, node) => self.placed.push((address, node)),
            Action::Tell(change) => {
                if let Change::Leading(leading) = change {
                    let _ = cx.controller.send(Command::Leading(leading));
                }
                cx.journal.change(change);
            }
            Action::Stopped => {}
        }
    }

    fn put(&mut self, cx: &mut Context, addresses: &[IpAddr], answers: &mut Vec<Event>) {
        for (address, why) in self.links.put(addresses) {
            cx.journal.refused(address, &why);
            answers.push(Event::Refused(address));
        }
    }

    fn chores(&mut self, cx: &Context) {
        if let (Some(local), Some(peers)) = (self.local, &mut self.peers) {
            let own = local.me.address;
            peers.open_port_for(own.is_ipv6());
            let members = self.machine.view().members.into_iter().map(|member| member.address);
            let peers = Vec::from_iter(members.filter(|member| *member != own).take(PEERS_TO_DIAL));
            if self.company.replace((own, peers.clone())) != self.company {
                let _ = cx.controller.send(Command::Company { own, peers });
            }
        }
        self.unreleased = self.links.release(&self.unreleased).into_iter().map(|(address, _)| address).collect();
        self.unreleased.retain(|address| self.links.hand().has(*address));

        let mut departed = mem::take(&mut self.departed);
        departed.retain(|address| !self.machine.holds(*address));
        if !departed.is_empty() {
            cx.runtime.spawn_blocking(move || {
                net::reset_connections(&departed).inspect_err(|error| debug!("cannot close local sockets: {error}"))
            });
        }
    }

    fn resync(&mut self, cx: &Context) {
        let leading = self.machine.view().leading;
        let _ = cx.controller.send(Command::Leading(leading));
        self.company = None;
        for &address in cx.wanted.keys().filter(|_| leading) {
            if let Place::On(node) = self.machine.place(address) {
                self.placed.push((address, Some(node)));
            }
        }
    }
}

impl Engine for OnLink {
    fn hear(&mut self, cx: &mut Context, news: News) {
        let events = match news {
            News::Address(address) => match cx.wanted.get(&address) {
                Some(want) => {
                    let wanted = Event::Wanted(address, want.eligible.clone());
                    let preferred = Event::Preferred(address, want.preferred.clone());
                    [preferred, wanted].into_iter().chain(self.links.want(address, want.interface.clone())).collect()
                }
                None => {
                    self.links.unwant(address);
                    vec![Event::Unwanted(address)]
                }
            },
            News::Standing => {
                let sync_state = (mem::replace(&mut self.sync_state, cx.sync_state) != cx.sync_state)
                    .then_some(Event::SyncState(cx.sync_state));
                [Event::Excluded(cx.excluded), Event::Drain(cx.drained)].into_iter().chain(sync_state).collect()
            }
            News::Rebalance => vec![Event::Rebalance],
            News::Stop => vec![Event::Stop],
            News::Resync => return self.resync(cx),
        };
        events.into_iter().for_each(|event| self.handle(cx, event));
    }

    fn turn(&mut self, cx: &mut Context) -> Option<BootTime> {
        let began = boot_time();
        self.deliver(cx);
        if boot_time() - began > SLOW_DELIVERY {
            self.deliver(cx);
        }
        if self.machine.deadline()? <= boot_time() {
            self.handle(cx, Event::Timeout);
        }
        if !self.placed.is_empty() {
            let _ = cx.controller.send(Command::Placed(mem::take(&mut self.placed)));
        }
        if self.chores_due <= began {
            self.chores_due = began + CHORES_EVERY;
            self.chores(cx);
        }
        self.machine.deadline()
    }

    fn place(&self, address: IpAddr) -> Place {
        self.machine.place(address)
    }

    fn snapshot(&self) -> Snapshot {
        let (view, peers) = (self.machine.view(), self.peers.as_ref());
        let mut problems = Vec::new();
        let mut add = |kind: &str, message| problems.push(Problem { kind: kind.into(), message });
        if let Some(leader) = view.leader.filter(|_| view.mute) {
            add("no_udp", Change::Mute(leader).to_string());
        }
        for (name, address) in self.machine.unreachable_members() {
            add("service_unreachable", Change::Unreachable(name, address).to_string());
        }
        if let Some(trouble) = peers.and_then(Peers::port_trouble) {
            add("peer_port", trouble.to_owned());
        }
        for (sender, trouble) in peers.into_iter().flat_map(|peers| peers.troubles(boot_time())) {
            add(trouble.name(), format!("refusing datagrams from {sender}: {trouble}"));
        }
        let traffic = peers.map(|peers| peers.traffic).unwrap_or_default();
        Snapshot {
            waiting: self.local.is_none().then(|| self.links.obstacle()),
            link: self.links.meeting_link().map(str::to_owned),
            held: view.held,
            view: Some(view),
            problems,
            counters: Counters {
                frames_sent: self.links.frames_sent,
                datagrams_sent: traffic.sent,
                datagrams_received: traffic.received,
                datagrams_refused: traffic.refused,
                ..Counters::default()
            },
            ..Snapshot::default()
        }
    }
}
