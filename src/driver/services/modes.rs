//! The two ways of announcing, which run side by side when the pools need both.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tracing::{error, info};

use super::Plan;
use super::on_link::OnLink;
use super::routed::Routed;
use super::running::{Context, Input, Mode, Snapshot};
use crate::base::BootTime;
use crate::base::logging::one_line;
use crate::driver::SetupError;
use crate::election::assign::Location;
use crate::net::Network;
use crate::net::sys::boot_time;

pub const RETRY_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Modes {
    pub link: Option<OnLink>,
    routed: Option<Routed>,
    /// No pool is on a link any more, and the elections have been told to stop.
    link_is_stopping: bool,
    failure: Option<Failure>,
}

/// Why a mode did not start.
struct Failure {
    why: String,
    retry_at: BootTime,
}

impl Modes {
    /// The routed mode comes first, as it must take an address off `lo` before the link is asked who has it.
    pub fn each(&mut self) -> impl Iterator<Item = &mut dyn Mode> {
        let routed = self.routed.iter_mut().map(|mode| mode as &mut dyn Mode);
        routed.chain(self.link.iter_mut().map(|mode| mode as &mut dyn Mode))
    }

    /// Starts the modes that are needed, and stops the elections if they are not.
    pub fn follow(&mut self, plan: &Plan, realm: Option<u64>, cx: &mut Context, network: &mut Network) {
        if let Some(link) = self.link.as_mut().filter(|_| !cx.uses_link && !self.link_is_stopping) {
            info!("no pool is announced on a link, so the Services' election stops");
            self.link_is_stopping = true;
            link.apply(cx, network, Input::Stop);
        }
        if self.failure.as_ref().is_some_and(|failure| boot_time() < failure.retry_at) {
            return;
        }
        let mut outcome = Ok::<(), SetupError>(());
        if self.routed.is_none() && plan.settings.may_route() {
            outcome = Routed::start(plan, cx, network).map(|mode| self.routed = Some(mode));
        }
        if let Some(realm) = realm.filter(|_| self.link.is_none() && cx.uses_link) {
            self.link_is_stopping = false;
            outcome = outcome.and(OnLink::start(plan, realm, cx, network).map(|mode| self.link = Some(mode)));
        }
        let failure = outcome.err().map(|why| Failure { why: one_line(why), retry_at: boot_time() + RETRY_EVERY });
        if let (None, Some(failure)) = (&self.failure, &failure) {
            error!("{}", failure.why);
        }
        self.failure = failure;
    }

    /// A mode that cannot go on with the new settings ends, and leaves its addresses to the next.
    pub fn reconfigure(&mut self, old: &Plan, new: &Plan) {
        let restarts_link = self.link.take_if(|_| !elect_alike(old, new)).is_some();
        let restarts_routed = self.routed.is_some() && !route_alike(old, new);
        if restarts_routed {
            self.routed = self.routed.take().and_then(|mode| mode.reconfigure(new));
        }
        if restarts_link || restarts_routed {
            info!("restarting in place, as the settings have changed");
        }
    }

    /// Ends at once, and leaves what it can to the next instance on this node.
    pub fn abandon(&mut self) {
        if self.each().next().is_some() {
            info!("leaving the addresses in place, for the spare");
        }
        self.link = None;
        self.routed.take().into_iter().for_each(Routed::abandon);
    }

    /// Returns when a mode is next due, or `None` if none is left to wait for.
    pub fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime> {
        // The link comes first, so that a routed address replaces the one that it releases within this turn.
        let link = self.link.as_mut().and_then(|mode| mode.advance(cx, network));
        self.link.take_if(|_| self.link_is_stopping && link.is_none());
        link.into_iter().chain(self.routed.as_mut().and_then(|mode| mode.advance(cx, network))).min()
    }

    /// Where the address is, and why this node does not have it. The link speaks for one that is announced both ways.
    pub fn place(&self, cx: &Context, address: IpAddr) -> Option<(Location, Option<Arc<str>>)> {
        let (announcing, refusal) = (cx.announcing(address)?, cx.log.refusal(address));
        if announcing.on_link {
            return Some((self.link.as_ref()?.location(address), refusal));
        }
        let otherwise = if announcing.routed { "not announced by this node" } else { "its pool has `announce: none`" };
        Some(match self.routed.as_ref()?.location(address) {
            Location::Nowhere => (Location::Nowhere, refusal.or_else(|| Some(otherwise.into()))),
            location => (location, refusal),
        })
    }

    pub fn snapshot(&self, cx: &Context) -> Snapshot {
        let routed = self.routed.as_ref().map(|mode| (mode, mode.snapshot()));
        let mut snapshot = match (&self.link, routed) {
            (None, None) => Snapshot::default(),
            (None, Some((_, snapshot))) => snapshot,
            (Some(link), Some((routed, of_routes))) if routed.is_in_use(cx) => {
                let of_link = link.snapshot();
                let is_counted_twice = |address: &IpAddr| {
                    cx.announcing(*address).is_some_and(|it| it.on_link)
                        && link.location(*address) == routed.location(*address)
                };
                let held = of_link.held + routed.announced().filter(|address| !is_counted_twice(address)).count();
                let clients = of_link.clients + of_routes.clients;
                let problems = [of_link.problems, of_routes.problems].concat();
                Snapshot { held, clients, problems, routing: of_routes.routing, ..of_link }
            }
            (Some(link), _) => link.snapshot(),
        };
        if let Some(failure) = &self.failure {
            snapshot.waiting = Some(failure.why.clone());
        }
        snapshot
    }
}

fn elect_alike(old: &Plan, new: &Plan) -> bool {
    let [old_key, new_key] = [old, new].map(|Plan { settings, shared }| {
        let placing = (settings.first_address_on_link(), &settings.interface, &settings.fallback_interface);
        let rules = (
            settings.prefix_lengths,
            &settings.ignore_macs,
            settings.heartbeat,
            settings.rate,
            settings.rebalance_after,
        );
        (settings.may_be_on_link(), placing, rules, Arc::as_ptr(&shared.port))
    });
    old_key == new_key
}

fn route_alike(old: &Plan, new: &Plan) -> bool {
    let [old_key, new_key] = [old, new].map(|Plan { settings, shared }| {
        (settings.may_route(), &settings.announcer, settings.routed_addresses, &settings.interface, &shared.node_name)
    });
    old_key == new_key
}
