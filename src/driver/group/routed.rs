//! A group that is announced by BGP or through a routing table.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use super::running::{Context, Mode};
use super::{Handover, Snapshot, link_settings};
use crate::base::{BootTime, Mac};
use crate::config::{self, Group};
use crate::driver::effects::{Effect, Effects, Request, Step};
use crate::driver::routes::Routes;
use crate::driver::{SetupError, Shared};
use crate::election::routed::{self, Action, Rules};
use crate::election::{Change, Event, LinkState, MoveError, Node, Start, Stop, View};
use crate::net::addresses::RoutedAddresses;
use crate::net::sys::boot_time;
use crate::net::topology::{self, Topology};
use crate::net::{self, Network};
use crate::store::StoreHandle;

pub struct Routed {
    election: routed::Routed,
    /// The address that stands for this node. It is chosen once, or the node would not know its own Lease.
    me: Option<IpAddr>,
    effects: Effects<Addresses, Routes>,
    /// Why the kernel refused the address or the route, until it takes them.
    refusal: Option<String>,
    /// The kernel refused to remove the addresses, so each turn tries again.
    unreleased: bool,
    departed: Option<Departed>,
    stop: Option<Stop>,
}

/// The VIPs that a reload took out of the group. They stay on the node while routers still send to them.
struct Departed {
    on_node: RoutedAddresses,
    leave_at: BootTime,
}

impl Departed {
    fn new(vips: &[IpAddr], topology: &Topology) -> Option<Self> {
        vips.first()?;
        let settings = net::Settings { vips: vips.iter().map(|vip| (*vip).into()).collect(), ..Default::default() };
        let on_node = RoutedAddresses::new(settings, Default::default(), topology).ok()?;
        Some(Self { on_node, leave_at: boot_time() + routed::CONVERGENCE })
    }
}

struct Addresses {
    on_node: RoutedAddresses,
    lifetime: Duration,
}

impl Effect for Addresses {
    fn apply(&mut self, request: &mut Request) -> io::Result<()> {
        match request.step {
            Step::Take | Step::Refresh => self.on_node.hold(self.lifetime, request.network),
            Step::Linger(lifetime) => self.on_node.hold(lifetime, request.network),
            Step::Release => self.on_node.release(request.network),
            Step::Announce | Step::Withdraw | Step::Depart => Ok(()),
        }
    }
}

impl Routed {
    pub fn new(
        group: &Group,
        settings: &config::Routed,
        shared: &Shared,
        handover: Handover,
        routes: Routes,
        cx: &Context,
        network: &mut Network,
    ) -> Result<Self, SetupError> {
        let topology = network.current_topology();
        let on_node = match RoutedAddresses::new(link_settings(group), settings.addresses, topology) {
            Ok(on_node) => on_node,
            Err(error) => {
                // The group may start again with its old settings. If not, the daemon withdraws what is parked.
                routes.park();
                return Err(error.into());
            }
        };
        let start = match handover.holder_state {
            Some(holder_state) if on_node.absent(topology).len() < cx.vips.len() => Start::Inherited(holder_state),
            _ if on_node.has_leftover(topology) => Start::Leftover,
            _ => Start::Clean,
        };
        let source = match &settings.announcer {
            config::Announcer::Bgp(bgp, _) => bgp.peers.iter().find_map(|peer| peer.source.filter(is_global)),
            config::Announcer::Table(_) => None,
        };
        let rules = Rules { elect: settings.elect };
        let mut mode = Self {
            election: routed::Routed::new(&group.election, rules, start, handover.drained, boot_time()),
            me: source.or(on_node.own_address(topology)),
            departed: Departed::new(&routes.departed, topology),
            effects: Effects::new(Addresses { on_node, lifetime: routes.address_lifetime() }, routes, shared)?,
            refusal: None,
            unreleased: false,
            stop: None,
        };
        mode.publish_identity(cx);
        Ok(mode)
    }

    fn publish_identity(&mut self, cx: &Context) {
        if let Some(store) = &cx.store {
            store.set_addresses(self.me.as_slice(), &[]);
        }
        self.me.into_iter().for_each(|me| self.election.set_identity(me));
    }

    fn tell_election(&mut self, cx: &mut Context, network: &mut Network, event: routed::Event) {
        let mut actions = Vec::new();
        self.election.handle(boot_time(), event, &mut actions);
        let answers = Vec::from_iter(actions.iter().filter_map(|action| self.act(cx, network, *action)));
        if actions.contains(&Action::Withdraw) {
            cx.log.standing_by();
        }
        answers.into_iter().for_each(|answer| self.tell_election(cx, network, answer));
    }

    fn act(&mut self, cx: &mut Context, network: &mut Network, action: Action) -> Option<routed::Event> {
        match action {
            Action::Hold => {
                self.unreleased = false;
                return Some(routed::Event::Held(self.require(cx, network, Step::Take)));
            }
            Action::Announce => {
                let is_announced = self.require(cx, network, Step::Announce);
                self.effects.routes.complete();
                return (!is_announced).then_some(routed::Event::Held(false));
            }
            Action::Withdraw => {
                _ = cx.run(&mut self.effects, Step::Withdraw, network);
                self.effects.routes.complete();
            }
            Action::Release => self.release(cx, network),
            Action::Linger(lifetime) => _ = cx.run(&mut self.effects, Step::Linger(lifetime), network),
            Action::Write(write) => cx.store.iter().for_each(|store| store.write(write)),
            Action::Log(Change::Gained(_)) if self.refusal.is_some() => {}
            Action::Log(change) => {
                cx.log.change(change, self.effects.links.on_node.link(network.topology()).map(|link| &*link.name), None)
            }
            Action::Stopped(holder_state) => cx.holder_state = holder_state,
        }
        None
    }

    /// Runs a step without which the node cannot announce, and returns whether it worked.
    fn require(&mut self, cx: &mut Context, network: &mut Network, step: Step) -> bool {
        let Effects { links, routes, .. } = &mut self.effects;
        (routes.link, links.lifetime) =
            (links.on_node.link(network.topology()).map_or(0, |link| link.index), routes.address_lifetime());
        let outcome = cx.run(&mut self.effects, step, network);
        self.refusal = outcome.err().map(|cause| format!("cannot {} the VIP: {cause}", step.verb()));
        self.refusal.is_none()
    }

    fn release(&mut self, cx: &mut Context, network: &mut Network) {
        self.unreleased = cx.run(&mut self.effects, Step::Release, network).is_err();
        let absent = self.effects.links.on_node.absent(network.current_topology());
        _ = cx.log.attempt(Step::Depart, self.effects.run(Step::Depart, &absent, network));
    }
}

impl Mode for Routed {
    const WHEN_DRAINED: &str = "this node announces nothing";

    fn view(&self) -> View {
        self.election.view(boot_time())
    }

    fn handle(&mut self, cx: &mut Context, network: &mut Network, event: Event) {
        let event = match event {
            Event::Store(event) => {
                let remote = cx.store.as_ref().is_some_and(StoreHandle::uses_another_control_plane);
                routed::Event::Store { event, remote }
            }
            Event::Check(outcome) => routed::Event::Check(outcome),
            Event::Drain(drained) => routed::Event::Drain(drained),
            Event::Stop(stop) => {
                self.stop.get_or_insert(stop);
                routed::Event::Stop(stop)
            }
            Event::Move { .. } => {
                cx.mover.take().into_iter().for_each(|reply| _ = reply.send(Err(MoveError::Routed)));
                return;
            }
            _ => return,
        };
        self.tell_election(cx, network, event);
    }

    /// A routed VIP does not depend on the links.
    fn links_changed(&mut self, _: &[topology::Change]) -> bool {
        false
    }

    fn deliver(&mut self, _: &mut Context, _: &mut Network) {}

    fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime> {
        // A node may get its first address after vipd has started.
        if self.me.is_none() && cx.store.is_some() {
            self.me = self.effects.links.on_node.own_address(network.topology());
            self.publish_identity(cx);
        }
        let is_reachable = self.effects.routes.reach_a_router(&cx.vips);
        self.tell_election(cx, network, routed::Event::Reachable(is_reachable));
        self.tell_election(cx, network, routed::Event::Timeout);
        if self.unreleased {
            self.release(cx, network);
        }
        if let Some(mut departed) = self.departed.take_if(|it| it.leave_at <= boot_time()) {
            _ = cx.log.attempt(Step::Release, departed.on_node.release(network));
        }
        self.election.deadline()
    }

    fn complete_snapshot(&self, snapshot: Snapshot, network: &Network) -> Snapshot {
        let me = Node { address: self.me.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), mac: Mac([0; 6]) };
        let holder = self.election.announcing_since().map(|since| (me, since));
        Snapshot {
            view: View { link: LinkState::Up { me, gateway: false }, holder, ..snapshot.view },
            link: self.effects.links.on_node.link(network.topology()).map(|link| link.name.clone()),
            clients: self.effects.clients.registration.counts(),
            routing: Some(self.effects.routes.snapshot(self.refusal.clone())),
            ..snapshot
        }
    }

    fn finish(self, _: &mut Network) -> Option<Routes> {
        if self.stop != Some(Stop::InPlace) {
            return Some(self.effects.routes);
        }
        self.effects.routes.park();
        None
    }
}

/// Other nodes may have the same loopback or link-local address.
fn is_global(address: &IpAddr) -> bool {
    !address.is_loopback() && !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}
