//! What a VIP requires in the cloud, with a file for each requirement, and the order of creation and removal.
//!
//! Each requirement only reads the cloud and returns a [`Decision`]. [`Pass::converge`] makes the change and asks
//! again, until no change is left. So a race with another node ends as if that node had gone first.

mod floating_ip;
mod pair;
mod parents;
mod peer_rule;
mod reservation;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::sleep;

use super::Wanted;
use super::cloud::{Call, Cloud};
use super::error::{Error, Refusal};
use super::placement::Placement;
use super::report::{Entry, Pairing, Piece, Report, State};
use super::resources::Port;
use crate::config::FloatingSource;

/// Each lost race means that another writer has won, so this is about how many may write at once.
const MAX_RACES: u32 = 30;
/// The retries after an HTTP error that may come from a race, but may also be permanent.
const MAX_RETRIES: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Say what is missing.
    Check,
    /// Say what would be changed.
    DryRun,
    Apply,
}

enum Decision {
    /// Nothing is to be changed.
    Final {
        state: State,
        text: String,
        advice: Option<String>,
    },
    Change(Box<Change>),
}

impl Decision {
    fn fine(text: String) -> Self {
        Self::Final { state: State::Fine, text, advice: None }
    }

    fn kept(text: String) -> Self {
        Self::Final { state: State::Kept, text, advice: None }
    }

    fn doubtful(text: String, advice: impl Into<String>) -> Self {
        Self::Final { state: State::Doubtful, text, advice: Some(advice.into()) }
    }

    fn failed(text: String, advice: impl Into<String>) -> Self {
        Self::Final { state: State::Failed, text, advice: Some(advice.into()) }
    }
}

struct Change {
    /// What is wrong until it is made.
    problem: String,
    /// A regular verb for messages, as in "would add" and "added".
    verb: &'static str,
    object: String,
    call: Call,
    /// A second call, which tags the resource as changed by vipd, or removes that tag.
    mark: Option<Call>,
    /// What to do if Neutron refuses, by its name for the exception. `PolicyNotAuthorized` is a 403.
    advice: Vec<(&'static str, String)>,
}

impl From<Change> for Decision {
    fn from(change: Change) -> Self {
        Self::Change(Box::new(change))
    }
}

impl Change {
    fn advice_on(&self, refusal: &Refusal) -> Option<String> {
        let kind = if refusal.status == StatusCode::FORBIDDEN { FORBIDDEN } else { &refusal.kind };
        self.advice.iter().find(|(name, _)| *name == kind).map(|(_, advice)| advice.clone())
    }
}

const FORBIDDEN: &str = "PolicyNotAuthorized";
const OVER_QUOTA: &str = "OverQuota";

/// A requirement, and whether it is to be created or removed.
#[derive(Clone, Copy)]
enum Goal<'a> {
    Paired(&'a Port),
    Reserved,
    Floating(&'a FloatingSource),
    PeersAdmitted(Option<&'a str>, u16),
    Unpaired(&'a Port),
    NoFloatingIp,
    Unreserved,
    NoPeerRule,
}

/// One comparison of the cloud with what a group needs, and the changes that follow from it.
pub struct Pass<'a> {
    cloud: &'a mut Cloud,
    mode: Mode,
    report: &'a mut Report,
    /// The pairs, each a port's ID and a VIP, that were removed, or that a dry run would have removed.
    unpaired: BTreeSet<(String, IpAddr)>,
}

impl<'a> Pass<'a> {
    /// `report` keeps what was done even if the pass ends in an error.
    pub fn new(cloud: &'a mut Cloud, mode: Mode, report: &'a mut Report) -> Self {
        Self { cloud, mode, report, unpaired: BTreeSet::new() }
    }

    pub async fn ensure(mut self, wanted: &Wanted) -> Result<(), Error> {
        let mut places = wanted.members.placements(self.cloud, &wanted.vips).await?;
        self.report.pairing = pairing(&places);
        let floating = wanted.floating_ip.as_ref().zip(wanted.vips.iter().find(|vip| vip.is_ipv4()));
        let mut reserved = Vec::new();
        for place in &mut places {
            self.pair(place).await?;
            reserved.push(self.converge(place, Goal::Reserved).await?);
        }
        self.report.pairing = pairing(&places);
        if self.mode == Mode::Apply {
            for place in &places {
                parents::refresh(&mut self, place).await?;
            }
        }
        for (place, reserved) in places.iter().zip(reserved) {
            if let Some((source, _)) = floating.filter(|(_, vip)| **vip == place.vip && reserved != State::Failed) {
                self.converge(place, Goal::Floating(source)).await?;
            }
        }
        if let Some((lead, port)) = places.first().zip(wanted.peer_port)
            && (wanted.security_group.is_some() || lead.members.iter().any(Port::has_port_security))
        {
            self.converge(lead, Goal::PeersAdmitted(wanted.security_group.as_deref(), port)).await?;
        }
        Ok(())
    }

    /// Adds the VIP's pair to each member, and reads again the members that may have changed.
    async fn pair(&mut self, place: &mut Placement) -> Result<(), Error> {
        // A pair for another server's address would let the nodes take its traffic.
        if !place.members.iter().all(|member| member.allows(place.vip))
            && reservation::find(self.cloud, place).await?.is_some_and(|port| port.is_attached())
        {
            return Ok(());
        }
        for index in 0..place.members.len() {
            let member = &place.members[index];
            self.converge(place, Goal::Paired(member)).await?;
            if !member.allows(place.vip) && self.mode == Mode::Apply {
                place.members[index] = self.cloud.find(&member.id).await?;
            }
        }
        Ok(())
    }

    pub async fn remove(mut self, wanted: &Wanted) -> Result<(), Error> {
        let places = wanted.members.placements(self.cloud, &wanted.vips).await?;
        for place in &places {
            for member in &place.members {
                if let State::Planned | State::Changed = self.converge(place, Goal::Unpaired(member)).await? {
                    self.unpaired.insert((member.id.clone(), place.vip));
                }
            }
            self.converge(place, Goal::NoFloatingIp).await?;
            self.converge(place, Goal::Unreserved).await?;
        }
        for place in &places {
            self.converge(place, Goal::NoPeerRule).await?;
        }
        Ok(())
    }

    /// Reads the cloud and decides what the goal needs. `None` if there is nothing to change or to report.
    async fn decide(&mut self, place: &Placement, goal: Goal<'_>) -> Result<Option<Decision>, Error> {
        Ok(match goal {
            Goal::Paired(member) if member.allows(place.vip) => Some(pair::ensure(member, place)),
            Goal::Paired(member) => Some(pair::ensure(&self.cloud.find(&member.id).await?, place)),
            Goal::Reserved => Some(reservation::ensure(self, place).await?),
            Goal::Floating(source) => Some(floating_ip::ensure(self.cloud, place, source).await?),
            Goal::PeersAdmitted(group, port) => Some(peer_rule::ensure(self.cloud, place, group, port).await?),
            Goal::Unpaired(member) => Some(pair::remove(&self.cloud.find(&member.id).await?, place)),
            Goal::NoFloatingIp => floating_ip::remove(self, place).await?,
            Goal::Unreserved => Some(reservation::remove(self, place).await?),
            Goal::NoPeerRule => peer_rule::remove(self, place).await?,
        })
    }

    /// Makes changes until the goal is met or cannot be. Adds the outcome to the report, and returns it.
    async fn converge(&mut self, place: &Placement, goal: Goal<'_>) -> Result<State, Error> {
        let (mut state, mut races, mut retries) = (State::Fine, 0, 0);
        loop {
            let change = match self.decide(place, goal).await? {
                Some(Decision::Change(change)) => change,
                // A change is reported once, except for a new floating IP, whose address only the second read shows.
                Some(Decision::Final { state: State::Fine, .. })
                    if state == State::Changed && !matches!(goal, Goal::Floating(_)) =>
                {
                    return Ok(state);
                }
                Some(Decision::Final { state, text, advice }) => {
                    return Ok(self.record(place, goal, state, text, advice));
                }
                None => return Ok(state),
            };
            let Change { problem, verb, object, .. } = &*change;
            match self.mode {
                Mode::Check => return Ok(self.record(place, goal, State::Missing, problem.clone(), None)),
                Mode::DryRun => return Ok(self.record(place, goal, State::Planned, format!("{verb} {object}"), None)),
                Mode::Apply if races >= MAX_RACES => {
                    let text = format!("cannot {verb} {object}: something else keeps changing it");
                    return Ok(self.record(place, goal, State::Failed, text, None));
                }
                Mode::Apply => races += 1,
            }
            let refusal = match self.cloud.call(&change.call).await {
                Ok(_) => {
                    let text = format!("{}ed {object}", verb.trim_end_matches('e'));
                    state = self.record(place, goal, State::Changed, text, None);
                    self.mark(place, goal, &change).await?;
                    continue;
                }
                Err(Error::Refused(refusal)) => refusal,
                Err(other) => return Err(other),
            };
            match refusal.status.as_u16() {
                412 => {}
                404 | 409 | 500.. if retries < MAX_RETRIES => retries += 1,
                _ => {
                    let Refusal { status, message, .. } = &refusal;
                    let text = format!("cannot {verb} {object}: Neutron answered {status}: {message}");
                    return Ok(self.record(place, goal, State::Failed, text, change.advice_on(&refusal)));
                }
            }
            sleep(Duration::from_millis(50 + fastrand::u64(..100 * u64::from(races.min(10))))).await;
        }
    }

    async fn mark(&mut self, place: &Placement, goal: Goal<'_>, change: &Change) -> Result<(), Error> {
        let Some(mark) = &change.mark else { return Ok(()) };
        match self.cloud.call(mark).await {
            Err(Error::Refused(Refusal { status, message, .. })) if status != StatusCode::NOT_FOUND => {
                let text = format!("cannot keep the tag that says whose change that is: {status}: {message}");
                let advice = "`vipd openstack remove` undoes only what is tagged.".to_owned();
                self.record(place, goal, State::Doubtful, text, Some(advice));
                Ok(())
            }
            Ok(_) | Err(Error::Refused(_)) => Ok(()),
            Err(other) => Err(other),
        }
    }

    fn record(
        &mut self,
        place: &Placement,
        goal: Goal<'_>,
        state: State,
        text: String,
        advice: Option<String>,
    ) -> State {
        let piece = match goal {
            Goal::Paired(_) | Goal::Unpaired(_) => Piece::Pair,
            Goal::Reserved | Goal::Unreserved => Piece::Reservation,
            Goal::Floating(_) | Goal::NoFloatingIp => Piece::FloatingIp,
            Goal::PeersAdmitted(..) | Goal::NoPeerRule => Piece::PeerRule,
        };
        self.report.entries.push(Entry { piece, vip: place.vip, state, text, advice });
        state
    }

    /// The addresses for which this port has pairs of their own that are to stay.
    fn hosts_paired_on<'p>(&'p self, port: &'p Port) -> impl Iterator<Item = IpAddr> + 'p {
        let is_leaving = |address| self.mode == Mode::DryRun && self.unpaired.contains(&(port.id.clone(), address));
        let staying = port.allowed_address_pairs.iter().filter(move |pair| !pair.address().is_some_and(is_leaving));
        staying.filter_map(|pair| pair.host())
    }

    /// Why the VIP must stay reserved and reachable, if it must.
    async fn still_used(&mut self, place: &Placement) -> Result<Option<String>, Error> {
        if place.held_here {
            return Ok(Some("this node holds the VIP".into()));
        }
        if let Some(port) = place.members.iter().find(|port| !port.has_port_security()) {
            return Ok(Some(format!("{port} needs no pair to use it. To remove it even so, name only the --network")));
        }
        let mut ports: Vec<Port> = self.cloud.list(&[("network_id", &place.subnet.network_id)]).await?;
        ports.retain(|port| self.hosts_paired_on(port).any(|address| address == place.vip));
        Ok((!ports.is_empty()).then(|| format!("there is still a pair for {} on {}", place.vip, list_ports(&ports))))
    }
}

fn pairing(places: &[Placement]) -> Option<Pairing> {
    places.iter().flat_map(|place| place.members.iter().map(|member| member.pairing(place.vip))).min()
}

fn list_ports(ports: &[Port]) -> String {
    crate::base::list_some(ports, 5)
}
