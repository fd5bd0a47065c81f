//! Announces Services by BGP or through a routing table. There is nothing to elect: every eligible node announces.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tracing::error;

use super::Plan;
use super::route_reports::RouteReports;
use super::running::{Context, Input, Mode, Snapshot};
use crate::base::BootTime;
use crate::config::ListedSession;
use crate::driver::SetupError;
use crate::driver::effects::{Effect, Effects, Request, Step};
use crate::driver::routes::{Owner, Routes};
use crate::election::assign::{Location, NodeName, SyncState};
use crate::net::addresses::{ServiceAddresses, named_or_loopback, routed_link};
use crate::net::sys::boot_time;
use crate::net::{Network, Refusal};
use crate::services::Fitness;

/// Well within the 5 s by which an address outlives its route.
const REFRESH_EVERY: Duration = Duration::from_secs(2);
/// Refreshing this many takes a quarter of that time.
const MAX_IPV6: usize = 1000;
/// However often something changes on the node, the addresses are gone through no more often than this.
const RESTORE_AFTER: Duration = Duration::from_millis(100);
/// An address stays this long after its route is withdrawn, while routers still send to it.
const ROUTERS_LEARN_WITHIN: Duration = Duration::from_secs(1);

pub struct Routed {
    name: NodeName,
    effects: Effects<Addresses, Routes>,
    /// What the last run left on the node, which is announced until the Services have been listed. `None` after that.
    leftovers: Option<BTreeSet<IpAddr>>,
    /// A ConfigMap says which routers get a route, so the leftovers stay on the node without one.
    waits_for_pools: bool,
    /// The addresses that have a route, and those of them that are on the node for it. One that is also announced on a
    /// link is only on its holder there, as any node that had it would answer ARP for it.
    announced: BTreeSet<IpAddr>,
    on_node: BTreeSet<IpAddr>,
    /// Their pool is no longer on a link, but the election there has yet to release them.
    awaited: BTreeSet<IpAddr>,
    /// Addresses without a route, and when each is to leave the node.
    leaving: BTreeMap<IpAddr, BootTime>,
    changed: BTreeSet<IpAddr>,
    reports: RouteReports,
    refresh_at: BootTime,
    links_changed: bool,
    stopping: bool,
    /// Why the kernel refused the routes, until it takes them.
    error: Option<String>,
}

struct Addresses {
    writer: ServiceAddresses,
    /// The link for the addresses whose Services name none.
    interface: Option<String>,
    named: BTreeMap<IpAddr, Arc<str>>,
    lifetime: Duration,
}

impl Effect for Addresses {
    fn apply(&mut self, Request { step, addresses, network, refused }: &mut Request) -> io::Result<()> {
        match step {
            Step::Take | Step::Refresh => {
                let mut places = Vec::new();
                for &address in *addresses {
                    let named = self.named.get(&address).map(|name| &**name).filter(|name| *name != "auto");
                    match routed_link(address, named.or(self.interface.as_deref()), network.topology()) {
                        Ok(link) => places.push((address, link.index)),
                        Err(why) => refused.push((address, why)),
                    }
                }
                // An address that is on the node already, as an administrator may have put it there, needs only its route.
                let is_refused = |(_, why): &(IpAddr, Refusal)| !matches!(why, Refusal::Present);
                refused.extend(self.writer.put(&places, self.lifetime, network).into_iter().filter(is_refused));
            }
            Step::Release => refused.extend(self.writer.remove(addresses, network)),
            Step::Announce | Step::Linger(_) | Step::Withdraw | Step::Depart => {}
        }
        Ok(())
    }
}

impl Routed {
    pub fn start(plan: &Plan, cx: &Context, network: &mut Network) -> Result<Self, SetupError> {
        let mut writer = ServiceAddresses::new(MAX_IPV6, cx.filter.held_addresses(), network)?;
        writer.routed = Some(plan.settings.routed_addresses);
        let mut leftovers = writer.leftovers(network.topology());
        let leaving = leftovers.iter().map(|address| (*address, BootTime::default())).collect();
        let mut routes = Routes::open(plan.settings.announcer.as_ref(), Owner::Services, &[], &plan.shared.sessions)?;
        let waits_for_pools = plan.settings.config_map.is_some();
        let announcing = |address| {
            let of_pool = plan.settings.pools.containing(address).and_then(|pool| pool.announcing.as_ref());
            of_pool.unwrap_or(plan.settings.default_announcing())
        };
        leftovers.retain(|address| waits_for_pools || announcing(*address).routed);
        leftovers.iter().for_each(|address| routes.advertise(*address, announcing(*address).advertisements.clone()));
        let (interface, named, lifetime) = (interface(plan), BTreeMap::new(), routes.address_lifetime());
        let mut mode = Self {
            name: plan.shared.node_name.as_str().into(),
            effects: Effects::new(Addresses { writer, interface, named, lifetime }, routes, &plan.shared)?
                .with_egress(&cx.egress),
            waits_for_pools,
            announced: BTreeSet::new(),
            on_node: BTreeSet::new(),
            awaited: BTreeSet::new(),
            leaving,
            leftovers: Some(leftovers),
            changed: BTreeSet::new(),
            reports: RouteReports::default(),
            refresh_at: BootTime::default(),
            links_changed: false,
            stopping: false,
            error: None,
        };
        mode.effects.routes.set_listed(cx.bgp_peers.clone())?;
        cx.wanted.keys().for_each(|address| mode.read_desired_state(cx, *address));
        Ok(mode)
    }

    /// Goes on with new settings. Returns `None` if it has ended.
    pub fn reconfigure(mut self, plan @ Plan { settings, shared }: &Plan) -> Option<Self> {
        if !settings.may_route() {
            self.dial(Vec::new());
            self.effects.routes.close();
            return None;
        }
        self.effects.routes = self.effects.routes.reopen(settings.announcer.as_ref()).ok()?;
        self.effects.links.writer.routed = Some(settings.routed_addresses);
        (self.name, self.effects.links.interface) = (shared.node_name.as_str().into(), interface(plan));
        self.refresh_at = BootTime::default();
        Some(self)
    }

    /// Ends at once, and leaves the routes to the next instance on this node.
    pub fn abandon(self) {
        self.effects.routes.park();
    }

    pub fn announced(&self) -> impl Iterator<Item = IpAddr> {
        self.announced.iter().copied()
    }

    /// Whether it has anything to show. It runs wherever a pool could come to be routed.
    pub fn is_in_use(&self, cx: &Context) -> bool {
        !cx.bgp_peers.is_empty() || cx.default_announcing.routed || cx.routed().next().is_some()
    }

    fn read_desired_state(&mut self, cx: &Context, address: IpAddr) {
        let Effects { links, routes, .. } = &mut self.effects;
        links.named.remove(&address);
        links.named.extend(cx.wanted.get(&address).and_then(|want| Some((address, want.interface.clone()?))));
        routes.advertise(address, cx.announcing(address).and_then(|it| it.advertisements.clone()));
    }

    fn dial(&mut self, listed: Vec<ListedSession>) {
        let outcome = self.effects.routes.set_listed(listed);
        self.note(outcome, false);
    }

    /// Whether the node has the address because an election on a link put it there.
    fn is_held_on_link(&self, address: IpAddr, network: &Network) -> bool {
        let is_own = self.on_node.contains(&address) || self.leaving.contains_key(&address);
        !is_own && network.topology().has_service(address)
    }

    fn should_announce(&self, cx: &Context, address: IpAddr) -> bool {
        let is_eligible = match &self.leftovers {
            Some(leftovers) => leftovers.contains(&address),
            None => cx.wanted.get(&address).is_some_and(|want| {
                let is_fit = cx.fitness == Fitness::Fit || want.lacks_fit_node;
                cx.announcing_of(want).routed && want.eligible.allows(&self.name) && is_fit
            }),
        };
        is_eligible && !(cx.drained || cx.fitness == Fitness::Excluded || self.stopping)
    }

    /// Runs once, when the Services have been listed. Only now can kube-vip's leftovers be told from other addresses.
    fn clean_up(&mut self, cx: &Context, network: &mut Network) {
        let inherited = self.effects.links.writer.adopt_from_kube_vip(
            |address| cx.announcing(address).is_some_and(|it| !it.on_link),
            &mut network.monitor.topology,
        );
        self.leaving.extend(inherited.into_iter().map(|address| (address, BootTime::default())));
        // A table keeps the routes of kube-vip, and of a killed vipd that had no tap link.
        let mut unannounced = Vec::from_iter(cx.routed());
        unannounced.retain(|address| !self.should_announce(cx, *address) && !self.announced.contains(address));
        let outcome = self.effects.run(Step::Withdraw, &unannounced, network);
        self.note(outcome, false);
    }

    /// Brings these addresses and then their routes into line with the Services. With `all`, it renews them too.
    fn review(&mut self, cx: &mut Context, network: &mut Network, addresses: BTreeSet<IpAddr>, all: bool) {
        let (mut wanted, mut withdrawn): (Vec<_>, Vec<_>) =
            addresses.iter().partition(|it| self.should_announce(cx, **it));
        let (on_link, off_link): (Vec<IpAddr>, Vec<_>) =
            wanted.iter().partition(|it| cx.wanted_on_link(**it).is_some());
        let (awaited, to_hold): (Vec<IpAddr>, Vec<_>) =
            off_link.iter().partition(|it| self.is_held_on_link(**it, network));
        self.awaited.extend(awaited);
        let (kept, mut added): (Vec<_>, Vec<_>) = to_hold.iter().partition(|address| self.on_node.contains(*address));
        let Effects { links, routes, .. } = &mut self.effects;
        links.lifetime = routes.address_lifetime();
        routes.link = named_or_loopback(links.interface.as_deref(), network.topology()).map_or(0, |link| link.index);
        if !on_link.is_empty() {
            // Their routes bring traffic to this node, where kube-proxy's IPVS mode has made every address local.
            cx.filter.held_addresses().hold(on_link, links.lifetime);
        }
        let mut refused = BTreeMap::new();
        for (step, addresses) in [(Step::Take, &added), (Step::Refresh, &kept)] {
            refused.extend(self.effects.run_each(step, addresses, network));
        }
        refused.iter().for_each(|(address, why)| cx.log.refused(*address, why));

        added.retain(|address| !refused.contains_key(address) && self.on_node.insert(*address));
        withdrawn.extend(refused.keys());
        let released = Vec::from_iter(withdrawn.iter().copied().filter(|address| self.on_node.remove(address)));
        added.iter().for_each(|address| _ = self.leaving.remove(address));
        self.leaving.extend(released.iter().map(|address| (*address, boot_time() + ROUTERS_LEARN_WITHIN)));
        cx.log.taken(&added);
        cx.log.released(&released);
        if self.waits_for_pools && self.leftovers.is_some() {
            return;
        }

        withdrawn.retain(|address| self.announced.remove(address));
        wanted.retain(|address| !refused.contains_key(address));
        self.announced.extend(&wanted);
        let outcome = self.effects.run(Step::Withdraw, &withdrawn, network);
        let outcome = outcome.and(self.effects.run(Step::Announce, &wanted, network));
        self.note(outcome, all);
    }

    fn note(&mut self, outcome: io::Result<()>, is_complete: bool) {
        match outcome {
            Ok(()) => _ = self.error.take_if(|_| is_complete),
            Err(_) if self.error.is_some() => {}
            Err(cause) => error!("{}", self.error.insert(format!("cannot change the Services' routes: {cause}"))),
        }
    }

    /// Removes the addresses whose time has come. One that the kernel will not remove is left to expire.
    fn remove_due(&mut self, network: &mut Network, now: BootTime) {
        let due = self.leaving.extract_if(.., |_, leave_at| *leave_at <= now);
        let mut due = Vec::from_iter(due.map(|(address, _)| address));
        if !due.is_empty() {
            // A leftover may have a route in the table still.
            let outcome = self.effects.run(Step::Withdraw, &due, network);
            self.note(outcome, false);
            let stuck = self.effects.run_each(Step::Release, &due, network);
            stuck.first().inspect(|(address, why)| error!("cannot remove {address}: {why}"));
            let (writer, topology) = (&self.effects.links.writer, network.topology());
            due.retain(|it| !topology.has_service(*it) && writer.has_foreign_copy(*it, topology).is_ok_and(|has| !has));
            self.effects.run_each(Step::Depart, &due, network);
        }
    }
}

/// The link in the settings is for the addresses that are announced as the settings say.
fn interface(Plan { settings, .. }: &Plan) -> Option<String> {
    settings.interface.clone().filter(|_| settings.announcer.is_some())
}

impl Mode for Routed {
    fn apply(&mut self, cx: &mut Context, network: &mut Network, input: Input) {
        self.stopping |= matches!(input, Input::Stop);
        match input {
            Input::Address(address) => {
                self.read_desired_state(cx, address);
                let is_on_link = cx.wanted_on_link(address).is_some();
                if is_on_link && (self.on_node.remove(&address) || self.leaving.remove(&address).is_some()) {
                    self.leftovers.iter_mut().for_each(|leftovers| _ = leftovers.remove(&address));
                    self.effects.run_each(Step::Release, &[address], network);
                }
                self.changed.insert(address);
                self.reports.note_change(address, boot_time());
            }
            _ => {
                if matches!(input, Input::Resync) {
                    self.reports = RouteReports::default();
                }
                self.refresh_at = BootTime::default();
                self.reports.report_soon(boot_time());
            }
        }
    }

    fn links_changed(&mut self) {
        self.links_changed = true;
    }

    fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime> {
        let (now, held) = (boot_time(), self.effects.links.writer.held());
        let is_lost = |(address, link): (&IpAddr, &u32)| !network.topology().services.contains(&(*address, *link));
        if std::mem::take(&mut self.links_changed) && held.iter().any(is_lost) {
            self.refresh_at = self.refresh_at.min(now + RESTORE_AFTER);
        }
        if self.leftovers.take_if(|_| cx.sync_state != SyncState::Missing).is_some() {
            self.clean_up(cx, network);
            self.refresh_at = now;
        }
        let is_due = self.refresh_at <= now;
        if is_due {
            self.refresh_at = now + REFRESH_EVERY;
            self.changed.extend(cx.routed());
            self.changed.extend(self.announced.iter().chain(&self.on_node).chain(self.leftovers.iter().flatten()));
            self.dial(if self.stopping { Vec::new() } else { cx.bgp_peers.clone() });
        }
        self.changed.extend(self.awaited.extract_if(.., |address| !network.topology().has_service(*address)));
        if is_due || !self.changed.is_empty() {
            let changed = std::mem::take(&mut self.changed);
            self.review(cx, network, changed, is_due);
        }
        if self.leftovers.is_none() {
            self.effects.routes.complete();
        }
        self.remove_due(network, now);
        if self.reports.due <= now {
            let (routing, is_bgp) = (self.effects.routes.snapshot(self.error.clone()), self.effects.routes.is_bgp());
            self.reports.report(cx, now, &routing, is_bgp, |address| self.announced.contains(&address));
        }
        let running = [self.refresh_at, self.reports.due].into_iter().filter(|_| !self.stopping);
        self.leaving.values().copied().chain(running).min()
    }

    /// A routed node knows only what it announces itself.
    fn location(&self, address: IpAddr) -> Location {
        if self.announced.contains(&address) { Location::On(self.name.clone()) } else { Location::Nowhere }
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            link: Some(self.effects.links.interface.clone().unwrap_or("lo".into())),
            held: self.announced.len(),
            clients: self.effects.clients.registration.counts(),
            routing: Some(self.effects.routes.snapshot(self.error.clone())),
            ..Snapshot::default()
        }
    }
}
