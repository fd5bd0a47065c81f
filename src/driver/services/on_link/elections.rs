//! The links' elections: starts and stops them, and knows which has each address.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use tracing::{Span, error_span};

use super::datagrams::SharedPort;
use super::link::LinkSettings;
use super::link_election::LinkElection;
use super::places::{Place, Places};
use crate::base::BootTime;
use crate::base::logging::one_line;
use crate::driver::SetupError;
use crate::driver::services::Plan;
use crate::driver::services::running::Context;
use crate::election::assign::Event;
use crate::net::Network;
use crate::net::addresses::ServiceAddresses;
use crate::net::sys::boot_time;
use crate::net::topology::Topology;
use crate::wire::assign::Realm;

const MAX_ELECTIONS: usize = 256;
/// An election with no addresses goes on for this long, as a new one takes seconds to assign its first.
const IDLE_FOR: Duration = Duration::from_secs(60);

pub struct Elections {
    plan: Plan,
    settings: LinkSettings,
    port: SharedPort,
    /// By the index of their link.
    running: BTreeMap<u32, Running>,
    /// The link of each address that an election has been given.
    links: HashMap<IpAddr, u32>,
    is_stopping: bool,
    /// An election has ended or failed to start, so some address may lack the one that it needs.
    pub one_is_missing: bool,
}

struct Running {
    election: LinkElection,
    /// It names the link in the log, unless that is the home link.
    span: Span,
    /// How many addresses it has been given.
    addresses: usize,
    last_needed: BootTime,
}

impl Running {
    fn with<T>(&mut self, work: impl FnOnce(&mut LinkElection) -> T) -> T {
        self.span.in_scope(|| work(&mut self.election))
    }
}

impl Elections {
    pub fn new(plan: &Plan, realm: Realm, topology: &Topology) -> Self {
        let succeeds_kube_vip = plan.settings.kube_vip != Default::default();
        let inherited = succeeds_kube_vip.then(|| ServiceAddresses::present_on_ethernet(topology));
        Self {
            plan: plan.clone(),
            settings: LinkSettings {
                realm,
                prefix_lengths: plan.settings.prefix_lengths,
                ignore_macs: plan.settings.ignore_macs.clone(),
                inherited: inherited.unwrap_or_default(),
            },
            port: SharedPort::new(plan.shared.port.clone()),
            running: BTreeMap::new(),
            links: HashMap::new(),
            is_stopping: false,
            one_is_missing: false,
        }
    }

    pub fn on(&self, link: u32) -> Option<&LinkElection> {
        Some(&self.running.get(&link)?.election)
    }

    pub fn of(&self, address: IpAddr) -> Option<&LinkElection> {
        self.on(*self.links.get(&address)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &LinkElection)> {
        self.running.iter().map(|(link, running)| (*link, &running.election))
    }

    pub fn has_addresses_on(&self, link: u32) -> bool {
        self.running.get(&link).is_some_and(|running| running.addresses > 0)
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    pub fn with_election_on(&mut self, link: u32, work: impl FnOnce(&mut LinkElection)) {
        if let Some(running) = self.running.get_mut(&link) {
            running.with(work);
        }
    }

    pub fn with_election_of(&mut self, address: IpAddr, work: impl FnOnce(&mut LinkElection)) {
        if let Some(&link) = self.links.get(&address) {
            self.with_election_on(link, work);
        }
    }

    pub fn for_each(&mut self, mut work: impl FnMut(&mut LinkElection)) {
        self.running.values_mut().for_each(|running| running.with(&mut work));
    }

    /// Makes sure that a place on a link has an election, or says why it cannot have one.
    pub fn prepare(&mut self, place: Place, places: &Places, cx: &mut Context, network: &mut Network) -> Place {
        let Some(link) = place.link().filter(|link| !self.running.contains_key(link)) else { return place };
        if self.is_stopping {
            return Place::Elsewhere;
        }
        if self.running.len() >= MAX_ELECTIONS {
            return Place::Missing(format!("the Services use {MAX_ELECTIONS} other links, which is the limit"));
        }
        let failure = self.start(link, places, cx, network).err();
        self.one_is_missing |= failure.is_some();
        failure.map_or(place, |error| Place::Missing(one_line(error)))
    }

    fn start(&mut self, link: u32, places: &Places, cx: &mut Context, network: &mut Network) -> Result<(), SetupError> {
        let name = network.topology().links.get(&link).map(|link| &link.name);
        let is_home = places.home() == Place::Link(link);
        let span = name.filter(|_| !is_home).map_or_else(Span::none, |name| error_span!("link", %name));
        let election = LinkElection::new(link, &self.plan, self.settings.clone(), self.port.clone(), cx, network)?;
        self.running.insert(link, Running { election, span, addresses: 0, last_needed: boot_time() });
        self.with_election_on(link, |election| {
            election.update_link(cx, network, places);
            election.update_node_state(cx, network);
        });
        Ok(())
    }

    /// Notes which link's election is to have the address, and takes it from any other. Returns whether that is a change.
    pub fn set_link(&mut self, address: IpAddr, link: Option<u32>, cx: &mut Context, network: &mut Network) -> bool {
        let before = match link {
            Some(link) => self.links.insert(address, link),
            None => self.links.remove(&address),
        };
        if before == link {
            return false;
        }
        link.and_then(|link| self.running.get_mut(&link)).into_iter().for_each(|running| running.addresses += 1);
        if let Some(running) = before.and_then(|link| self.running.get_mut(&link)) {
            running.addresses -= 1;
            // While the API is down, an election keeps an address that is merely unwanted.
            let must_go = cx.wanted_on_link(address).is_some() || cx.expired == Some(address);
            running.with(|election| match must_go {
                true => election.give_up(cx, network, address),
                false => election.unwant(cx, network, address),
            });
        }
        true
    }

    pub fn stop(&mut self, cx: &mut Context, network: &mut Network) {
        self.is_stopping = true;
        self.for_each(|election| election.handle(cx, network, Event::Stop));
    }

    pub fn stop_idle(&mut self, places: &Places, cx: &mut Context, network: &mut Network) {
        let (home, now) = (places.home().link(), boot_time());
        for (&link, running) in &mut self.running {
            if home == Some(link) || running.addresses > 0 || running.election.view().held > 0 {
                running.last_needed = now;
            } else if now - running.last_needed > IDLE_FOR || places.sites_at(link).is_none() {
                running.with(|election| election.handle(cx, network, Event::Stop));
            }
        }
    }

    /// Links with one MAC, such as the VLANs of a trunk, share a switch port, and so get equal parts of its rate.
    pub fn share_rate(&mut self) {
        let Some(rate) = self.plan.settings.rate else { return };
        let macs = Vec::from_iter(self.iter().filter_map(|(_, election)| election.mac()));
        self.for_each(|election| {
            let sharers = macs.iter().filter(|mac| Some(**mac) == election.mac()).count().max(1);
            election.set_rate(NonZeroU32::new(rate.get() / sharers as u32).unwrap_or(NonZeroU32::MIN));
        });
    }

    /// Returns when one is next due, unless all have stopped.
    pub fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime> {
        let (mut due, before) = (None, self.running.len());
        self.running.retain(|_, running| {
            let next = running.with(|election| election.advance(cx, network));
            due = due.into_iter().chain(next).min();
            next.is_some()
        });
        if self.running.len() < before {
            // An address may have come while its election was stopping.
            self.links.retain(|_, link| self.running.contains_key(link));
            self.one_is_missing = true;
        }
        due
    }
}
