//! Announces Services by ARP and NDP.
//!
//! Each link that has Services' addresses has an election of its own, among the nodes on that link. So a leader can
//! always ask who has an address, and a link that fails takes no other link's addresses with it. [`OnLink`] gives each
//! address to the election of its link.

mod datagrams;
mod frames;
mod identity;
#[cfg(test)]
mod in_a_namespace;
mod leftovers;
mod link;
mod link_election;
mod placements;
mod places;
mod snapshot;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use tracing::{Span, error_span};

use self::datagrams::SharedPort;
pub use self::leftovers::Leftovers;
use self::link::LinkSettings;
use self::link_election::LinkElection;
use self::places::{Place, Places};
use super::Plan;
use super::notice::Notice;
use super::running::{Context, Input, Mode, Snapshot};
use crate::base::BootTime;
use crate::base::logging::one_line;
use crate::driver::SetupError;
use crate::election::assign::{Event, Location, MoveRefusal, MoveRequest};
use crate::net::addresses::ServiceAddresses;
use crate::net::sys::boot_time;
use crate::net::{Network, Refusal};
use crate::wire::assign::Realm;

const MAX_ELECTIONS: usize = 256;
const HOUSEKEEPING_EVERY: Duration = Duration::from_millis(250);
/// An election with no addresses goes on for this long, as a new one takes seconds to assign its first.
const IDLE_FOR: Duration = Duration::from_secs(60);

pub struct OnLink {
    plan: Plan,
    settings: LinkSettings,
    port: SharedPort,
    places: Places,
    /// The link of each wanted address that has one.
    links: HashMap<IpAddr, u32>,
    /// By the index of their link.
    elections: BTreeMap<u32, Running>,
    /// The topology has changed since it was last read.
    is_outdated: bool,
    /// Some address or the home link may lack the election that it needs.
    needs_placing: bool,
    is_stopping: bool,
    housekeeping_due: BootTime,
    /// What the cache last heard: whether this node leads, and its address with some of its peers'.
    reported_leading: Option<bool>,
    reported_peers: Option<(IpAddr, Vec<IpAddr>)>,
}

struct Running {
    election: LinkElection,
    /// It names the link in the log, unless that is the home link.
    span: Span,
    /// How many wanted addresses belong on its link.
    addresses: usize,
    last_needed: BootTime,
}

impl Running {
    fn with<T>(&mut self, work: impl FnOnce(&mut LinkElection) -> T) -> T {
        self.span.in_scope(|| work(&mut self.election))
    }
}

impl OnLink {
    pub fn start(plan: &Plan, realm: u64, cx: &mut Context, network: &mut Network) -> Result<Self, SetupError> {
        let leftovers = ServiceAddresses::new(0, cx.filter.held_addresses(), network)?.leftovers(network.topology());
        let succeeds_kube_vip = plan.settings.kube_vip != Default::default();
        let inherited = succeeds_kube_vip.then(|| ServiceAddresses::present_on_ethernet(network.topology()));
        let mut mode = Self {
            plan: plan.clone(),
            settings: LinkSettings {
                realm: Realm(realm),
                prefix_lengths: plan.settings.prefix_lengths,
                ignore_macs: plan.settings.ignore_macs.clone(),
                inherited: inherited.unwrap_or_default(),
            },
            port: SharedPort::new(plan.shared.port.clone()),
            places: Places::of(plan),
            links: HashMap::new(),
            elections: BTreeMap::new(),
            is_outdated: true,
            needs_placing: false,
            is_stopping: false,
            housekeeping_due: BootTime::default(),
            reported_leading: None,
            reported_peers: None,
        };
        mode.places.update(network.topology());
        leftovers.into_iter().try_for_each(|address| mode.find_leftover(address, cx, network))?;
        mode.place_all(cx, network);
        Ok(mode)
    }

    /// Gives it to the election of the link that it is on, which takes or releases it.
    fn find_leftover(&mut self, address: IpAddr, cx: &mut Context, network: &mut Network) -> Result<(), SetupError> {
        let link = network.topology().service_links(address).find(|link| self.places.sites_at(*link).is_some());
        if let Some(link) = link.or(self.places.home().link()) {
            self.election_on(link, cx, network)?.with(|election| election.find(cx, network, address));
        }
        Ok(())
    }

    /// Starts the election if need be.
    fn election_on(&mut self, link: u32, cx: &mut Context, network: &mut Network) -> Result<&mut Running, SetupError> {
        let vacancy = match self.elections.entry(link) {
            Entry::Occupied(running) => return Ok(running.into_mut()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let name = network.topology().links.get(&link).map(|link| &link.name);
        let is_home = self.places.home() == Place::Link(link);
        let span = name.filter(|_| !is_home).map_or_else(Span::none, |name| error_span!("link", %name));
        let election = LinkElection::new(link, &self.plan, self.settings.clone(), self.port.clone(), cx, network)?;
        let running = vacancy.insert(Running { election, span, addresses: 0, last_needed: boot_time() });
        running.with(|election| {
            election.update_link(cx, network, self.places.sites_at(link));
            election.update_node_state(cx, network);
        });
        Ok(running)
    }

    /// Makes sure that the place has an election, or says why it cannot have one.
    fn prepare(&mut self, place: Place, cx: &mut Context, network: &mut Network) -> Place {
        match place {
            Place::Link(link) if self.elections.contains_key(&link) => place,
            Place::Link(_) if self.is_stopping => Place::Missing("vipd is stopping".into()),
            Place::Link(_) if self.elections.len() >= MAX_ELECTIONS => {
                Place::Missing(format!("the Services use {MAX_ELECTIONS} other links, which is the limit"))
            }
            Place::Link(link) => match self.election_on(link, cx, network).err() {
                None => place,
                Some(error) => {
                    self.needs_placing = true;
                    Place::Missing(one_line(error))
                }
            },
            _ => place,
        }
    }

    fn place_all(&mut self, cx: &mut Context, network: &mut Network) {
        self.needs_placing = false;
        self.prepare(self.places.home(), cx, network);
        for address in Vec::from_iter(cx.wanted.keys().copied()) {
            if self.place(address, cx, network) {
                self.tell_election_of(address, cx, network);
            }
        }
    }

    /// Finds the address's link, and takes it from any other's election. Returns whether the link has changed.
    fn place(&mut self, address: IpAddr, cx: &mut Context, network: &mut Network) -> bool {
        let place = cx.wanted_on_link(address).map(|want| self.places.find(address, want.interface.as_deref()));
        let place = place.map(|place| self.prepare(place, cx, network));
        let link = place.as_ref().and_then(Place::link);
        let before = match link {
            Some(link) => self.links.insert(address, link),
            None => self.links.remove(&address),
        };
        if before != link {
            cx.log.forget(address);
            link.and_then(|link| self.elections.get_mut(&link)).into_iter().for_each(|it| it.addresses += 1);
            if let Some(running) = before.and_then(|link| self.elections.get_mut(&link)) {
                running.addresses -= 1;
                running.with(|election| match place {
                    Some(_) => election.give_up(cx, network, address),
                    None => election.unwant(cx, network, address),
                });
            }
        }
        if let Some(Place::Missing(why)) = place {
            cx.log.refused(address, &Refusal::Link(why));
        }
        before != link
    }

    fn tell_election_of(&mut self, address: IpAddr, cx: &mut Context, network: &mut Network) {
        if let (Some(want), Some(running)) = (cx.wanted_on_link(address).cloned(), self.election_of(address)) {
            running.with(|election| election.want(cx, network, address, want));
        }
    }

    fn election_of(&mut self, address: IpAddr) -> Option<&mut Running> {
        self.elections.get_mut(self.links.get(&address)?)
    }

    fn home(&self) -> Option<&LinkElection> {
        Some(&self.elections.get(&self.places.home().link()?)?.election)
    }

    fn for_each(&mut self, mut work: impl FnMut(&mut LinkElection)) {
        self.elections.values_mut().for_each(|running| running.with(&mut work));
    }

    fn read_changes(&mut self, cx: &mut Context, network: &mut Network) {
        let has_moved = self.places.update(network.topology());
        for (link, running) in &mut self.elections {
            running.with(|election| election.update_link(cx, network, self.places.sites_at(*link)));
        }
        if has_moved {
            self.place_all(cx, network);
        }
    }

    fn housekeeping(&mut self, cx: &mut Context, network: &mut Network) {
        if self.needs_placing {
            self.place_all(cx, network);
        }
        self.stop_idle_elections(cx, network);
        self.share_rate();
        self.home().inspect(|home| cx.log.members(&home.view().members));
        if let Some((own, peers)) = self.home().and_then(LinkElection::addresses)
            && self.reported_peers.replace((own, peers.clone())) != self.reported_peers
        {
            let _ = cx.notices.send(Notice::Peers { own, peers });
        }
    }

    fn stop_idle_elections(&mut self, cx: &mut Context, network: &mut Network) {
        let (home, now) = (self.places.home().link(), boot_time());
        for (&link, running) in &mut self.elections {
            if home == Some(link) || running.addresses > 0 || running.election.view().held > 0 {
                running.last_needed = now;
            } else if now - running.last_needed > IDLE_FOR || self.places.sites_at(link).is_none() {
                running.with(|election| election.handle(cx, network, Event::Stop));
            }
        }
    }

    /// Links with one MAC, such as the VLANs of a trunk, share a switch port, and so get equal parts of its rate.
    fn share_rate(&mut self) {
        let Some(rate) = self.plan.settings.rate else { return };
        let macs = Vec::from_iter(self.elections.values().filter_map(|running| running.election.mac()));
        self.for_each(|election| {
            let sharers = macs.iter().filter(|mac| Some(**mac) == election.mac()).count().max(1);
            election.set_rate(NonZeroU32::new(rate.get() / sharers as u32).unwrap_or(NonZeroU32::MIN));
        });
    }

    fn report_leading(&mut self, cx: &Context) {
        let is_leading = self.home().is_some_and(LinkElection::is_leading);
        if self.reported_leading.replace(is_leading) != Some(is_leading) {
            let _ = cx.notices.send(Notice::Leading(is_leading));
        }
    }
}

impl Mode for OnLink {
    fn apply(&mut self, cx: &mut Context, network: &mut Network, input: Input) {
        match input {
            Input::Address(address) => {
                self.place(address, cx, network);
                self.tell_election_of(address, cx, network);
            }
            Input::NodeState => self.for_each(|election| election.update_node_state(cx, network)),
            Input::Rebalance => self.for_each(|election| election.handle(cx, network, Event::Rebalance)),
            Input::Move(request) => {
                if let Some(running) = self.election_of(request.address) {
                    running.with(|election| election.handle(cx, network, Event::Move(request)));
                }
            }
            Input::Stop => {
                self.is_stopping = true;
                self.for_each(|election| election.handle(cx, network, Event::Stop));
            }
            Input::Resync => {
                (self.reported_leading, self.reported_peers) = (None, None);
                self.report_leading(cx);
                for &address in cx.wanted.keys() {
                    self.election_of(address).into_iter().for_each(|running| running.election.resync(address));
                }
            }
        }
    }

    fn links_changed(&mut self) {
        self.is_outdated = true;
    }

    /// The links' state comes first, as it decides what the rest means.
    fn deliver(&mut self, cx: &mut Context, network: &mut Network) {
        if mem::take(&mut self.is_outdated) {
            self.read_changes(cx, network);
        }
        while let Some(address) = network.echoes.next_reply(&cx.waker) {
            self.for_each(|election| election.handle(cx, network, Event::EchoReply(address)));
        }
        self.for_each(|election| election.deliver(cx, network));
    }

    fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime> {
        let now = boot_time();
        if self.housekeeping_due <= now && !self.is_stopping {
            self.housekeeping_due = now + HOUSEKEEPING_EVERY;
            self.housekeeping(cx, network);
        }
        let (mut due, mut stopped) = (None, BTreeSet::new());
        for (&link, running) in &mut self.elections {
            match running.with(|election| election.advance(cx, network)) {
                Some(next) => due = Some(due.map_or(next, |due: BootTime| due.min(next))),
                None => _ = stopped.insert(link),
            }
        }
        if !stopped.is_empty() {
            self.elections.retain(|link, _| !stopped.contains(link));
            // An address may have come while its election was stopping.
            self.links.retain(|_, link| !stopped.contains(link));
            self.needs_placing = true;
        }
        self.report_leading(cx);
        due
    }

    fn location(&self, address: IpAddr) -> Location {
        let running = self.links.get(&address).and_then(|link| self.elections.get(link));
        // Until the Services have been listed, only the elections know where an address belongs.
        let mut locations = running.into_iter().chain(self.elections.values()).map(|it| it.election.location(address));
        let known = if running.is_some() { locations.next() } else { locations.find(|it| *it != Location::Pending) };
        known.unwrap_or(Location::Pending)
    }

    fn check_move(&self, address: IpAddr, to: Option<&str>) -> Result<MoveRequest, MoveRefusal> {
        let running = self.links.get(&address).and_then(|link| self.elections.get(link));
        running.ok_or(MoveRefusal::NotOnALink)?.election.check_move(address, to)
    }

    fn snapshot(&self) -> Snapshot {
        let home = self.places.home();
        let others = self.elections.iter().filter(|(link, it)| home.link() != Some(**link) && it.addresses > 0);
        let others = others.map(|(_, running)| running.election.snapshot());
        let without_home = || Snapshot {
            waiting: Some(if let Place::Missing(why) = &home {
                why.clone()
            } else {
                "its election has not begun".into()
            }),
            link: self.places.home_name().map(str::to_owned),
            ..Snapshot::default()
        };
        others.fold(self.home().map_or_else(without_home, LinkElection::snapshot), snapshot::merge)
    }
}
