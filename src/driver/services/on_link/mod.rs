//! Announces Services by ARP and NDP.
//!
//! Each link that has Services' addresses has an election of its own, among the nodes on that link. So a leader can
//! always ask who has an address, and a link that fails takes no other link's addresses with it. [`OnLink`] gives each
//! address to the election of its link.

mod datagrams;
mod elections;
mod frames;
mod identity;
#[cfg(test)]
mod in_a_namespace;
mod leftovers;
mod link;
mod link_election;
mod other_subnets;
mod placements;
mod places;
mod snapshot;

use std::collections::HashSet;
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use self::elections::Elections;
pub use self::leftovers::Leftovers;
use self::link_election::LinkElection;
use self::other_subnets::{OtherSubnets, Request};
use self::places::{Place, Places};
use super::Plan;
use super::notice::Notice;
use super::running::{Context, Input, Mode, Snapshot};
use crate::base::BootTime;
use crate::driver::SetupError;
use crate::election::assign::{Event, Location, MoveRefusal, MoveRequest, SyncState};
use crate::net::addresses::ServiceAddresses;
use crate::net::sys::boot_time;
use crate::net::{Network, Refusal};
use crate::services::Attachment;
use crate::wire::assign::Realm;

const HOUSEKEEPING_EVERY: Duration = Duration::from_millis(250);

pub struct OnLink {
    places: Places,
    other_subnets: OtherSubnets,
    elections: Elections,
    /// The wanted addresses that are for other nodes.
    elsewhere: HashSet<IpAddr>,
    /// The topology has changed since it was last read.
    is_outdated: bool,
    housekeeping_due: BootTime,
    /// What the cache last heard: whether this node writes, its attachment, and its address with some of its peers'.
    reported_leading: Option<bool>,
    reported_attachment: Option<Attachment>,
    reported_peers: Option<(IpAddr, Vec<IpAddr>)>,
}

impl OnLink {
    pub fn start(plan: &Plan, realm: u64, cx: &mut Context, network: &mut Network) -> Result<Self, SetupError> {
        let leftovers = ServiceAddresses::new(0, cx.filter.held_addresses(), network)?.leftovers(network.topology());
        let mut mode = Self {
            places: Places::of(plan),
            other_subnets: OtherSubnets::new(plan.shared.node_name.clone(), cx.subnets.clone()),
            elections: Elections::new(plan, Realm(realm), network.topology()),
            elsewhere: HashSet::new(),
            is_outdated: true,
            housekeeping_due: BootTime::default(),
            reported_leading: None,
            reported_attachment: None,
            reported_peers: None,
        };
        mode.places.update(network.topology());
        leftovers.into_iter().for_each(|address| mode.find_leftover(address, cx, network));
        mode.place_all(cx, network);
        Ok(mode)
    }

    /// Gives it to the election of the link that it is on, which takes or releases it.
    fn find_leftover(&mut self, address: IpAddr, cx: &mut Context, network: &mut Network) {
        let link = network.topology().service_links(address).find(|link| self.places.sites_at(*link).is_some());
        let place = link.map_or_else(|| self.places.home(), Place::Link);
        if let Place::Link(link) = self.elections.prepare(place, &self.places, cx, network) {
            self.elections.with_election_on(link, |election| election.find(cx, network, address));
        }
    }

    fn place_all(&mut self, cx: &mut Context, network: &mut Network) {
        self.elections.one_is_missing = false;
        self.elections.prepare(self.places.home(), &self.places, cx, network);
        self.other_subnets.forget_what_is_in_use();
        for address in Vec::from_iter(cx.wanted.keys().copied()) {
            if self.place(address, false, cx, network) {
                self.tell_election_of(address, cx, network);
            }
        }
    }

    /// Finds the address's link. Returns whether that has changed.
    fn place(&mut self, address: IpAddr, is_new: bool, cx: &mut Context, network: &mut Network) -> bool {
        self.other_subnets.forget(address);
        let place = cx.wanted_on_link(address).map(|want| {
            let request = Request { address, link: want.interface.as_deref(), eligible: &want.eligible, is_new };
            self.other_subnets.place(request, &self.places, boot_time())
        });
        let place = place.map(|place| self.elections.prepare(place, &self.places, cx, network));
        let has_changed = self.elections.set_link(address, place.as_ref().and_then(Place::link), cx, network);
        let is_elsewhere = place == Some(Place::Elsewhere);
        _ = if is_elsewhere { self.elsewhere.insert(address) } else { self.elsewhere.remove(&address) };
        if let Some(Place::Missing(why)) = place {
            cx.log.refused(address, &Refusal::Link(why));
        } else if has_changed || is_elsewhere {
            cx.log.forget(address);
        }
        has_changed
    }

    fn tell_election_of(&mut self, address: IpAddr, cx: &mut Context, network: &mut Network) {
        if let Some(want) = cx.wanted_on_link(address).cloned() {
            self.elections.with_election_of(address, |election| election.want(cx, network, address, want));
        }
    }

    fn home(&self) -> Option<&LinkElection> {
        self.elections.on(self.places.home().link()?)
    }

    fn read_changes(&mut self, cx: &mut Context, network: &mut Network) {
        let has_moved = self.places.update(network.topology());
        self.elections.for_each(|election| election.update_link(cx, network, &self.places));
        if has_moved {
            self.place_all(cx, network);
        }
    }

    fn housekeeping(&mut self, cx: &mut Context, network: &mut Network) {
        self.review_places(cx, network);
        self.elections.stop_idle(&self.places, cx, network);
        self.elections.share_rate();
        if let Some((own, peers)) = self.home().and_then(LinkElection::addresses)
            && self.reported_peers.replace((own, peers.clone())) != self.reported_peers
        {
            let _ = cx.notices.send(Notice::Peers { own, peers });
        }
    }

    /// Brings the places up to date with the other subnets and the elections, and tells the cache this node's part.
    fn review_places(&mut self, cx: &mut Context, network: &mut Network) {
        cx.log.members(&self.home().map(|home| home.view().members).unwrap_or_default());
        let names = |election: &LinkElection| election.view().members.iter().map(|it| it.name.to_string()).collect();
        let others = &mut self.other_subnets;
        let mut has_changed = others.set_record(&cx.subnets)
            | others.set_members(self.elections.iter().map(|(link, election)| (link, names(election))).collect())
            | others.end_wait(boot_time());
        for (link, election) in self.elections.iter() {
            has_changed |= others.meet(link, election.nodes());
        }
        if has_changed || self.elections.one_is_missing {
            self.place_all(cx, network);
        }
        let leading_as = self.home().filter(|home| home.is_leading()).and_then(LinkElection::addresses);
        self.report_attachment(self.other_subnets.attachment(leading_as.map(|(own, _)| own), &self.places), cx);
    }

    fn report_attachment(&mut self, attachment: Attachment, cx: &Context) {
        if self.reported_attachment.as_ref() != Some(&attachment) {
            let _ = cx.notices.send(Notice::Attached(self.reported_attachment.insert(attachment).clone()));
        }
    }

    fn report_leading(&mut self, cx: &Context) {
        let is_leading =
            self.home().is_some_and(LinkElection::is_leading) && self.other_subnets.home_is_main(&self.places);
        if self.reported_leading.replace(is_leading) != Some(is_leading) {
            let _ = cx.notices.send(Notice::Leading(is_leading));
        }
    }
}

impl Mode for OnLink {
    fn apply(&mut self, cx: &mut Context, network: &mut Network, input: Input) {
        match input {
            Input::Address(address) => {
                let in_use = self.other_subnets.count_in_use();
                let is_new = cx.sync_state == SyncState::Current && self.elections.of(address).is_none();
                self.place(address, is_new, cx, network);
                self.tell_election_of(address, cx, network);
                if self.other_subnets.count_in_use() != in_use {
                    // The other subnets' nodes wait only a moment to hear of this.
                    self.housekeeping_due = BootTime::default();
                }
            }
            Input::NodeState => {
                self.elections.for_each(|election| election.update_node_state(cx, network));
                self.review_places(cx, network);
            }
            Input::Rebalance => self.elections.for_each(|election| election.handle(cx, network, Event::Rebalance)),
            Input::Move(request) => {
                self.elections.with_election_of(request.address, |it| it.handle(cx, network, Event::Move(request)))
            }
            Input::Stop => self.elections.stop(cx, network),
            Input::Resync => {
                (self.reported_leading, self.reported_attachment, self.reported_peers) = (None, None, None);
                self.report_leading(cx);
                for &address in cx.wanted.keys() {
                    self.elections.with_election_of(address, |election| election.resync(address));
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
            self.elections.for_each(|election| election.handle(cx, network, Event::EchoReply(address)));
        }
        self.elections.for_each(|election| election.deliver(cx, network));
    }

    fn advance(&mut self, cx: &mut Context, network: &mut Network) -> Option<BootTime> {
        let now = boot_time();
        if self.housekeeping_due <= now && !self.elections.is_stopping() {
            self.housekeeping_due = now + HOUSEKEEPING_EVERY;
            self.housekeeping(cx, network);
        }
        let due = self.elections.advance(cx, network);
        if due.is_none() {
            self.report_attachment(Attachment::default(), cx);
        }
        self.report_leading(cx);
        due
    }

    fn location(&self, address: IpAddr) -> Location {
        if self.elsewhere.contains(&address) {
            return Location::Elsewhere;
        }
        // Until the Services have been listed, only the elections know where an address belongs.
        let any = || self.elections.iter().map(|(_, it)| it.location(address)).find(|it| *it != Location::Pending);
        self.elections.of(address).map(|it| it.location(address)).or_else(any).unwrap_or(Location::Pending)
    }

    fn check_move(&self, address: IpAddr, to: Option<&str>) -> Result<MoveRequest, MoveRefusal> {
        self.elections.of(address).ok_or(MoveRefusal::NotOnALink)?.check_move(address, to)
    }

    fn snapshot(&self) -> Snapshot {
        let home = self.places.home();
        let is_other = |link: u32| home != Place::Link(link) && self.elections.has_addresses_on(link);
        let others = self.elections.iter().filter(|(link, _)| is_other(*link)).map(|(_, it)| it.snapshot());
        let without_home = || {
            let why = if let Place::Missing(why) = &home { why } else { "its election has not begun" };
            let link = self.places.home_name().map(str::to_owned);
            Snapshot { waiting: Some(why.to_owned()), link, ..Snapshot::default() }
        };
        let mut snapshot = others.fold(self.home().map_or_else(without_home, LinkElection::snapshot), snapshot::merge);
        snapshot.problems.extend(self.other_subnets.problems());
        snapshot
    }
}
