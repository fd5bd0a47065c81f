//! Announces Services by BGP or through a routing table. There is nothing to elect: every eligible node announces.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use tracing::error;

use super::Plan;
use super::thread::{Context, Engine, News, Snapshot};
use crate::config;
use crate::daemon::SetupError;
use crate::daemon::group::Announcer;
use crate::election::BootTime;
use crate::election::shares::{Eligible, NodeName, Place, Sight};
use crate::link::{Hand, Refusal};
use crate::services::Want;
use crate::sys::boot_time;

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
        cx.poller.watch(&hand)?;
        let leftovers = hand.leftovers();
        Ok(Self {
            name: plan.host.node_name.as_str().into(),
            interface: plan.settings.interface.clone(),
            hand,
            announcer: Announcer::open(announcer, &[], &plan.host.sessions)?,
            announced: BTreeSet::new(),
            leaving: leftovers.into_iter().map(|address| (address, BootTime::default())).collect(),
            changed: BTreeSet::new(),
            refresh_at: BootTime::default(),
            stopping: false,
            trouble: None,
        })
    }

    fn should_announce(&self, cx: &Context, want: &Want) -> bool {
        let is_eligible = match &want.eligible {
            Eligible::AnyNode => true,
            Eligible::Only(nodes) => nodes.contains(&self.name),
        };
        is_eligible && !(cx.drained || cx.excluded || self.stopping)
    }

    /// Brings these addresses and then their routes into line with the Services. With `all`, it renews them too.
    fn review(&mut self, cx: &mut Context, addresses: BTreeSet<IpAddr>, all: bool) {
        let (mut places, mut refused, mut withdrawn) = (Vec::new(), Vec::new(), Vec::new());
        for address in addresses {
            let Some(want) = cx.wanted.get(&address).filter(|want| self.should_announce(cx, want)) else {
                withdrawn.push(address);
                continue;
            };
            let named = want.interface.as_deref().filter(|name| *name != "auto");
            match self.hand.link_or_loopback(named.or(self.interface.as_deref())) {
                Ok(link) => places.push((address, link)),
                Err(why) => refused.push((address, why)),
            }
        }
        refused.extend(self.hand.put(&places, self.announcer.address_lifetime()));
        // An address that is on the node already, as kube-vip may have left it, needs only its route.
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
        let due = Vec::from_iter(due.map(|(address, _)| address));
        if !due.is_empty() {
            // A leftover may have a route in the table still.
            let outcome = self.announcer.change(&[], &due, 0);
            self.note(outcome, false);
            self.hand.remove(&due).first().inspect(|(address, why)| error!("cannot remove {address}: {why}"));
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
        // A session that opened before the first list would end a graceful restart with no routes.
        if cx.sight == Sight::Missing {
            return (!self.stopping).then_some(now + REFRESH_EVERY);
        }
        let is_due = self.refresh_at <= now;
        if is_due {
            self.refresh_at = now + REFRESH_EVERY;
            self.changed.extend(cx.wanted.keys().chain(&self.announced));
        }
        if is_due || !self.changed.is_empty() {
            let changed = std::mem::take(&mut self.changed);
            self.review(cx, changed, is_due);
        }
        self.retire(now);
        let next = self.leaving.values().copied().min();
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

    fn abandon(self: Box<Self>) {
        self.announcer.park();
    }
}
