//! Keeps this node from serving an address that belongs to the nodes of another subnet.
//!
//! Nodes that share no link cannot hear each other, so they go by the cluster's [`SubnetRecord`].

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use super::places::{Place, Places};
use crate::base::BootTime;
use crate::base::list_some;
use crate::driver::services::Problem;
use crate::election::assign::{Eligible, MAX_ADDRESSES};
use crate::net::placement::narrowest;
use crate::services::{Attachment, MainLeader, SubnetRecord, Witness};

/// How long other nodes get to record their subnet, when the first address in it appears.
const WAIT_FOR_WITNESS: Duration = Duration::from_millis(250);
/// The most addresses that a message names.
const ADDRESSES_NAMED: usize = 5;

pub struct OtherSubnets {
    node: String,
    record: Arc<SubnetRecord>,
    /// The record's addresses that have been in one of this node's elections, each with the index of that link.
    met: BTreeSet<(IpAddr, u32)>,
    /// The members of each election, by the index of its link.
    members: BTreeMap<u32, BTreeSet<String>>,
    /// This node's subnets and named links that have addresses, each with the index of the link.
    subnets_in_use: BTreeMap<IpNet, u32>,
    links_in_use: BTreeMap<String, u32>,
    /// Each /24 or /64 that has had an address in no known subnet, and from when such addresses are served.
    served_from: BTreeMap<IpNet, BootTime>,
    /// The last of those times, until it has come.
    waits_until: Option<BootTime>,
    /// The addresses in no subnet that this node's election serves, and that a third subnet's may serve too.
    contested: BTreeSet<IpAddr>,
}

/// An address that needs a place.
pub struct Request<'a> {
    pub address: IpAddr,
    /// The link that its Service names.
    pub link: Option<&'a str>,
    pub eligible: &'a Eligible,
    /// It has only just appeared, so the record may not have its subnet yet.
    pub is_new: bool,
}

impl OtherSubnets {
    pub fn new(node: String, record: Arc<SubnetRecord>) -> Self {
        let (met, members, subnets_in_use, links_in_use, served_from, waits_until, contested) = Default::default();
        Self { node, record, met, members, subnets_in_use, links_in_use, served_from, waits_until, contested }
    }

    /// Returns whether an address's place may have changed, as the next three do.
    pub fn set_record(&mut self, record: &Arc<SubnetRecord>) -> bool {
        let old = mem::replace(&mut self.record, record.clone());
        let addresses = self.recorded_addresses();
        self.met.retain(|(address, _)| addresses.contains(address));
        (&old.subnets, &old.links, &old.main) != (&record.subnets, &record.links, &record.main)
    }

    /// These nodes are in this link's election.
    pub fn meet(&mut self, link: u32, nodes: impl Iterator<Item = IpAddr>) -> bool {
        let (addresses, before) = (self.recorded_addresses(), self.met.len());
        self.met.extend(nodes.filter(|node| addresses.contains(node)).map(|node| (node, link)));
        self.met.len() != before
    }

    pub fn set_members(&mut self, members: BTreeMap<u32, BTreeSet<String>>) -> bool {
        let matters = self.record.main.as_ref().is_some_and(|main| main.members.is_some());
        mem::replace(&mut self.members, members) != self.members && matters
    }

    pub fn end_wait(&mut self, now: BootTime) -> bool {
        self.waits_until.take_if(|until| *until <= now).is_some()
    }

    fn recorded_addresses(&self) -> BTreeSet<IpAddr> {
        let witnesses = self.record.subnets.values().chain(self.record.links.values()).filter_map(|it| it.address);
        witnesses.chain(self.record.main.iter().flat_map(MainLeader::addresses)).collect()
    }

    /// Call it before every address is placed again.
    pub fn forget_what_is_in_use(&mut self) {
        self.subnets_in_use.clear();
        self.links_in_use.clear();
    }

    /// Call it before an address is placed again, or when it is no longer wanted.
    pub fn forget(&mut self, address: IpAddr) {
        self.contested.remove(&address);
    }

    /// How many subnets and named links have addresses.
    pub fn count_in_use(&self) -> usize {
        self.subnets_in_use.len() + self.links_in_use.len()
    }

    pub fn place(&mut self, request: Request, places: &Places, now: BootTime) -> Place {
        let own = places.find(request.address, request.link);
        let Place::Link(link) = own else { return self.place_without_link(request.link, places).unwrap_or(own) };
        if let Some(name) = request.link.filter(|name| !self.links_in_use.contains_key(*name)) {
            self.links_in_use.insert(name.to_owned(), link);
        }
        let names_another_link = || request.link.is_some() && places.find(request.address, None) != own;
        let is_served_here = if let Some((subnet, subnets_link)) = places.subnet_of(request.address) {
            // Otherwise one Service could draw the subnet's other addresses to the nodes of any link that it names.
            if link == subnets_link || !names_another_link() {
                self.subnets_in_use.insert(subnet, link);
            }
            true
        } else if let Some((subnet, witness)) = narrowest(&self.record.subnets, request.address) {
            // Nothing shows which network a link with no address is on, so the settings or the Service are believed.
            let is_attached =
                places.own_address(link).is_none() || witness.address.is_some_and(|it| self.reaches(link, it, places));
            if !is_attached && witness.node == self.node {
                return Place::Missing(format!("this node no longer has an address in {subnet}"));
            }
            is_attached
        } else if names_another_link() {
            true
        } else {
            let serves = self.has_waited(&request, now) && self.serves_without_subnet(link, request.eligible, places);
            if serves && self.may_be_served_elsewhere(link, request.eligible, places) {
                self.contested.insert(request.address);
            }
            serves
        };
        if is_served_here { own } else { Place::Elsewhere }
    }

    /// Another node may have the link that a Service names. It may be the home link, under another name.
    fn place_without_link(&self, name: Option<&str>, places: &Places) -> Option<Place> {
        let witness = self.record.links.get(name?).filter(|witness| witness.node != self.node)?;
        let home = places.home();
        let is_home = witness.address.zip(home.link()).is_some_and(|at_home| self.met.contains(&at_home));
        Some(if is_home { home } else { Place::Elsewhere })
    }

    /// Whether the node with this address is on the link.
    fn reaches(&self, link: u32, node: IpAddr, places: &Places) -> bool {
        self.met.contains(&(node, link)) || places.subnet_of(node).is_some_and(|(_, on)| on == link)
    }

    fn has_waited(&mut self, request: &Request, now: BootTime) -> bool {
        if self.served_from.len() > MAX_ADDRESSES {
            self.served_from.clear();
        }
        let region = IpNet::new_assert(request.address, if request.address.is_ipv4() { 24 } else { 64 }).trunc();
        let wait = if request.is_new { WAIT_FOR_WITNESS } else { Duration::ZERO };
        let from = *self.served_from.entry(region).or_insert(now + wait);
        if now < from {
            self.waits_until = Some(self.waits_until.map_or(from, |until| until.min(from)));
        }
        from <= now
    }

    /// The main leader's election serves an address in no subnet, unless none of its nodes may have it.
    fn serves_without_subnet(&self, link: u32, eligible: &Eligible, places: &Places) -> bool {
        let Some(main) = &self.record.main else { return true };
        let has_eligible = |members: &BTreeSet<String>| members.iter().any(|name| eligible.allows(name));
        match &main.members {
            // The link may have nodes that meet on another, and its election begins only when it has an address.
            Some(members) if !has_eligible(members) => {
                self.members.get(&link).into_iter().chain(self.members_at_home(places)).any(has_eligible)
            }
            _ => main.node == self.node || main.addresses().any(|address| self.reaches(link, address, places)),
        }
    }

    /// Whether the main leader's election leaves an address to others, and not all of its nodes are in this one.
    fn may_be_served_elsewhere(&self, link: u32, eligible: &Eligible, places: &Places) -> bool {
        let main_members = self.record.main.as_ref().and_then(|main| main.members.as_ref());
        let (Some(main_members), Eligible::Only(names)) = (main_members, eligible) else { return false };
        let is_here = |name: &str| {
            self.members.get(&link).into_iter().chain(self.members_at_home(places)).any(|it| it.contains(name))
        };
        !names.iter().any(|name| main_members.contains(&**name)) && !names.iter().all(|name| is_here(name))
    }

    fn members_at_home(&self, places: &Places) -> Option<&BTreeSet<String>> {
        self.members.get(&places.home().link()?)
    }

    /// The main leader's address, if that is or was in the home link's election.
    fn main_at_home(&self, places: &Places) -> Option<IpAddr> {
        let (main, home) = (self.record.main.as_ref()?, places.home().link()?);
        self.reaches(home, main.address, places).then_some(main.address)
    }

    /// Whether the leader of the home link is the one that writes to the Services.
    pub fn home_is_main(&self, places: &Places) -> bool {
        self.record.main.is_none() || self.main_at_home(places).is_some()
    }

    /// `leading_as` is this node's address while it leads the home link.
    pub fn attachment(&self, leading_as: Option<IpAddr>, places: &Places) -> Attachment {
        let witness = |link: &u32| Witness { node: self.node.clone(), address: places.own_address(*link) };
        Attachment {
            subnets: self.subnets_in_use.iter().map(|(subnet, link)| (*subnet, witness(link))).collect(),
            links: self.links_in_use.iter().map(|(name, link)| (name.clone(), witness(link))).collect(),
            leader: leading_as.map(|address| MainLeader {
                node: self.node.clone(),
                address,
                uplinks: places.uplinks().filter_map(|link| places.own_address(link)).collect(),
                members: Some(self.members_at_home(places).cloned().unwrap_or_default()),
            }),
            succeeds: self.main_at_home(places),
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.unknown_subnets().into_iter().chain(self.contested_addresses())
    }

    fn contested_addresses(&self) -> Option<Problem> {
        let addresses = Vec::from_iter(self.contested.iter().map(IpAddr::to_string));
        let message = format!(
            "these addresses lie in no node's subnet, and may be held both here and in another subnet that has nodes \
             for them: {}. Announce them by BGP, or keep their pods in one subnet",
            list_some(&addresses, ADDRESSES_NAMED)
        );
        (!addresses.is_empty()).then(|| Problem::new("held_in_two_subnets", message))
    }

    fn unknown_subnets(&self) -> Option<Problem> {
        let (region, _) = self.served_from.first_key_value().filter(|_| self.record.is_forbidden)?;
        let message = format!(
            "this node is not attached to {region}, and may not use the Lease that says whether another is. \
             On several subnets, each would serve those addresses"
        );
        Some(Problem { kind: "subnets_unknown".into(), message })
    }
}
