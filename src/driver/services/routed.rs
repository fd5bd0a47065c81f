//! Announces Services by BGP or through a routing table. There is nothing to elect: every eligible node announces.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use tracing::error;

use super::Plan;
use super::thread::{Context, Engine, News, Snapshot};
use crate::base::BootTime;
use crate::config;
use crate::driver::group::SetupError;
use crate::driver::group::{Announcer, Owner};
use crate::driver::local_sockets::LocalSockets;
use crate::election::assign::{Eligible, NodeName, Place, SyncState};
use crate::net::sys::boot_time;
use crate::net::{Hand, Refusal};

/// Well within the 5 s by which an address outlives its route.
const REFRESH_EVERY: Duration = Duration::from_secs(2);
/// Refreshing this many takes a quarter of that time.
const MOST_IPV6: usize = 1000;
/// However often something changes on the node, the addresses are gone through no more often than this.
const RESTORE_AFTER: Duration = Duration::from_millis(100);
/// An address stays this long after its route is withdrawn, while routers still send to it.
const ROUTERS_LEARN_WITHIN: Duration = Duration::from_secs(1);

pub struct Routed {
    name: NodeName,
    interface: Option<String>,
    hand: Hand,
    announcer: Announcer,
    sockets: LocalSockets,
    /// What the last run left on the node, which is announced until the Services have been listed. `None` after that.
    leftovers: Option<BTreeSet<IpAddr>>,
    announced: BTreeSet<IpAddr>,
    /// Addresses without a route, and when each is to leave the node.
    leaving: BTreeMap<IpAddr, BootTime>,
    changed: BTreeSet<IpAddr>,
    refresh_at: BootTime,
    stopping: bool,
    /// Why the kernel refused the routes, until it takes them.
    trouble: Option<String>,
}

impl Routed {
    pub fn start(plan: &Plan, announcer: &config::Announcer, cx: &Context) -> Result<Self, SetupError> {
        let mut hand = Hand::open(MOST_IPV6)?;
        hand.use_port_filter(cx.filter.held_addresses());
        hand.set_routed(plan.settings.routed_addresses);
        cx.poller.watch(&hand)?;
        let leftovers = BTreeSet::from_iter(hand.leftovers());
        Ok(Self {
            name: plan.host.node_name.as_str().into(),
            interface: plan.settings.interface.clone(),
            hand,
            announcer: Announcer::open(announcer, Owner::Services, &[], &plan.host.sessions)?,
            sockets: LocalSockets::on(cx.runtime.clone()),
            announced: BTreeSet::new(),
            leaving: leftovers.iter().map(|address| (*address, BootTime::default())).collect(),
            leftovers: Some(leftovers),
            changed: BTreeSet::new(),
            refresh_at: BootTime::default(),
            stopping: false,
            trouble: None,
        })
    }

    fn should_announce(&self, cx: &Context, address: IpAddr) -> bool {
        let is_eligible = match &self.leftovers {
            Some(leftovers) => leftovers.contains(&address),
            None => cx.wanted.get(&address).is_some_and(|want| match &want.eligible {
                Eligible::AnyNode => true,
                Eligible::Only(nodes) => nodes.contains(&self.name),
            }),
        };
        is_eligible && !(cx.drained || cx.excluded || self.stopping)
    }

    /// Runs once, when the Services have been listed. Only now can kube-vip's leftovers be told from other addresses.
    fn clear_up(&mut self, cx: &Context) {
        let inherited = self.hand.adopt_from_kube_vip(|address| cx.wanted.contains_key(&address));
        self.leaving.extend(inherited.into_iter().map(|address| (address, BootTime::default())));
        // A table keeps the routes of kube-vip, and of a killed vipd that had no tap link.
        let mut unannounced = Vec::from_iter(cx.wanted.keys().copied());
        unannounced.retain(|address| !self.should_announce(cx, *address) && !self.announced.contains(address));
        let outcome = self.announcer.change(&[], &unannounced, 0);
        self.note(outcome, false);
    }

    /// Brings these addresses and then their routes into line with the Services. With `all`, it renews them too.
    fn review(&mut self, cx: &mut Context, addresses: BTreeSet<IpAddr>, all: bool) {
        let (mut places, mut refused, mut withdrawn) = (Vec::new(), Vec::new(), Vec::new());
        for address in addresses {
            if !self.should_announce(cx, address) {
                withdrawn.push(address);
                continue;
            }
            let named = cx.wanted.get(&address).and_then(|want| want.interface.as_deref());
            let named = named.filter(|name| *name != "auto");
            match self.hand.routed_link(address, named.or(self.interface.as_deref())) {
                Ok(link) => places.push((address, link)),
                Err(why) => refused.push((address, why)),
            }
        }
        refused.extend(self.hand.put(&places, self.announcer.address_lifetime()));
        // An address that is on the node already, as an administrator may have put it there, needs only its route.
        let refused = BTreeMap::from_iter(refused.into_iter().filter(|(_, why)| !matches!(why, Refusal::Present)));
        refused.iter().for_each(|(address, why)| cx.journal.refused(*address, why));

        let mut added = Vec::from_iter(places.into_iter().map(|(address, _)| address));
        added.retain(|address| !refused.contains_key(address) && self.announced.insert(*address));
        withdrawn.extend(refused.keys());
        withdrawn.retain(|address| self.announced.remove(address));
        added.iter().for_each(|address| _ = self.leaving.remove(address));
        self.leaving.extend(withdrawn.iter().map(|address| (*address, boot_time() + ROUTERS_LEARN_WITHIN)));
        cx.journal.taken(&added);
        cx.journal.released(&withdrawn);

        let link = self.hand.link_or_loopback(self.interface.as_deref()).unwrap_or(0);
        let changed = self.announcer.change(&added, &withdrawn, link);
        let renewed = if all { self.announcer.announce(link) } else { Ok(()) };
        self.note(changed.and(renewed), all);
    }

    fn note(&mut self, outcome: io::Result<()>, is_complete: bool) {
        match outcome {
            Ok(()) => _ = self.trouble.take_if(|_| is_complete),
            Err(_) if self.trouble.is_some() => {}
            Err(cause) => error!("{}", self.trouble.insert(format!("cannot change the Services' routes: {cause}"))),
        }
    }

    /// Removes the addresses whose time has come. One that the kernel will not remove is left to expire.
    fn retire(&mut self, now: BootTime) {
        let due = self.leaving.extract_if(.., |_, leave_at| *leave_at <= now);
        let mut due = Vec::from_iter(due.map(|(address, _)| address));
        if !due.is_empty() {
            // A leftover may have a route in the table still.
            let outcome = self.announcer.change(&[], &due, 0);
            self.note(outcome, false);
            self.hand.remove(&due).first().inspect(|(address, why)| error!("cannot remove {address}: {why}"));
            due.retain(|address| !self.hand.has(*address) && self.hand.has_parked(*address).is_ok_and(|has| !has));
            self.sockets.close(due);
        }
    }
}

impl Engine for Routed {
    fn hear(&mut self, _: &mut Context, news: News) {
        self.stopping |= matches!(news, News::Stop);
        match news {
            News::Address(address) => _ = self.changed.insert(address),
            _ => self.refresh_at = BootTime::default(),
        }
    }

    fn turn(&mut self, cx: &mut Context) -> Option<BootTime> {
        let now = boot_time();
        if self.hand.catch_up() && self.hand.held().iter().any(|(address, link)| self.hand.has_lost(*address, *link)) {
            self.refresh_at = self.refresh_at.min(now + RESTORE_AFTER);
        }
        if self.leftovers.take_if(|_| cx.sync_state != SyncState::Missing).is_some() {
            self.clear_up(cx);
            self.refresh_at = now;
        }
        let is_due = self.refresh_at <= now;
        if is_due {
            self.refresh_at = now + REFRESH_EVERY;
            self.changed.extend(cx.wanted.keys().chain(&self.announced).chain(self.leftovers.iter().flatten()));
        }
        if is_due || !self.changed.is_empty() {
            let changed = std::mem::take(&mut self.changed);
            self.review(cx, changed, is_due);
        }
        if self.leftovers.is_none() {
            self.announcer.complete();
        }
        self.retire(now);
        let next = self.leaving.values().copied().min();
        if self.stopping && next.is_none() {
            self.sockets.wait();
        }
        if self.stopping { next } else { Some(next.map_or(self.refresh_at, |next| next.min(self.refresh_at))) }
    }

    /// A routed node knows only what it announces itself.
    fn place(&self, address: IpAddr) -> Place {
        if self.announced.contains(&address) { Place::On(self.name.clone()) } else { Place::Nowhere }
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            link: Some(self.interface.clone().unwrap_or("lo".into())),
            held: self.announced.len(),
            routing: Some(self.announcer.snapshot(self.trouble.clone())),
            ..Snapshot::default()
        }
    }

    fn reconfigure(mut self: Box<Self>, Plan { settings, host }: &Plan) -> Option<Box<dyn Engine>> {
        let Some(announcer) = &settings.announcer else {
            self.announcer.close();
            return None;
        };
        self.announcer = self.announcer.reopen(announcer).ok()?;
        self.hand.set_routed(settings.routed_addresses);
        (self.name, self.interface) = (host.node_name.as_str().into(), settings.interface.clone());
        self.refresh_at = BootTime::default();
        Some(self)
    }

    fn abandon(self: Box<Self>) {
        self.announcer.park();
    }
}
