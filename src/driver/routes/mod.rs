//! The routes of a routed group or of the Services: by BGP, or in a routing table.

mod sessions;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use tracing::warn;

pub use self::sessions::{Owner, Sessions};
use super::effects::{Effect, Request, Step};
use crate::bgp::{PeerView, Speaker, State};
use crate::config::{self, Advertisement, Advertisements, Announcer, Bgp, ListedSession};
use crate::net::Table;

/// The address outlives its route by this much, less the time since the last refresh.
const MARGIN: Duration = Duration::from_secs(5);

pub struct Routes {
    owner: Owner,
    sessions: Sessions,
    target: Target,
    complete: bool,
    /// The addresses whose routes have other recipients or attributes than the settings give.
    advertised: BTreeMap<IpAddr, Advertisements>,
    /// The addresses of the owner's last run that this one lacks. Their routes have been withdrawn.
    pub departed: Vec<IpAddr>,
    /// The index of the addresses' link, which a table's routes go through if there can be no tap link.
    pub link: u32,
}

/// Where one owner's routes go.
enum Target {
    Bgp {
        speaker: Arc<Speaker>,
        default: Advertisements,
        /// The addresses that may have routes.
        addresses: BTreeSet<IpAddr>,
    },
    Table(Table),
}

/// What `status` shows of the routes.
#[derive(Clone, Debug)]
pub struct Routing {
    pub sessions: Vec<PeerView>,
    /// Why the kernel refused the address or the route.
    pub error: Option<String>,
}

impl Routes {
    /// Takes over the routes that the owner's last run parked, if the settings allow it, and withdraws them if not.
    ///
    /// With no `settings`, the routes go by BGP to whichever routers the process has or is given later.
    pub fn open(settings: Option<&Announcer>, owner: Owner, vips: &[IpAddr], sessions: &Sessions) -> io::Result<Self> {
        let mut parked = sessions.take_parked(owner);
        let mut departed = parked.as_ref().map(Target::addresses).unwrap_or_default();
        departed.retain(|address| !vips.contains(address));
        if let Some(parked) = &mut parked {
            parked.withdraw(&departed)?;
        }
        let target = Target::open(settings, owner, vips, sessions, parked)?;
        let (sessions, advertised) = (sessions.clone(), BTreeMap::new());
        Ok(Self { owner, sessions, target, complete: false, advertised, departed, link: 0 })
    }

    /// The same for new settings, with no stop in between. [`Step::Announce`] then brings the routes up to date.
    pub fn reopen(self, settings: Option<&Announcer>) -> io::Result<Self> {
        let target = Target::open(settings, self.owner, &self.target.addresses(), &self.sessions, Some(self.target))?;
        Ok(Self { target, complete: false, ..self })
    }

    /// Sets the sessions that carry only the Services' routes. A table has none.
    pub fn set_listed(&self, listed: Vec<ListedSession>) -> io::Result<()> {
        match &self.target {
            Target::Bgp { speaker, .. } => speaker.set_listed(listed),
            Target::Table(_) => Ok(()),
        }
    }

    /// Sets who gets the address's route from the next [`Step::Announce`] on. `None` is as the settings say.
    pub fn advertise(&mut self, address: IpAddr, advertisements: Option<Advertisements>) {
        match advertisements {
            Some(advertisements) => self.advertised.insert(address, advertisements),
            None => self.advertised.remove(&address),
        };
    }

    /// Longer than a route can outlast a vipd that is dead or frozen.
    pub fn address_lifetime(&self) -> Duration {
        match &self.target {
            Target::Bgp { speaker, .. } => speaker.route_lifetime().unwrap_or(Bgp::DEFAULT_HOLD_TIME) + MARGIN,
            Target::Table(_) => Table::LIFETIME + MARGIN,
        }
    }

    pub fn is_bgp(&self) -> bool {
        matches!(self.target, Target::Bgp { .. })
    }

    /// Whether some router would learn of one of these VIPs. What becomes of a table's routes cannot be known.
    pub fn reach_a_router(&self, vips: &[IpAddr]) -> bool {
        let Target::Bgp { speaker, .. } = &self.target else { return true };
        speaker.view(&self.owner.recipients()).iter().any(|PeerView { session, .. }| {
            let is_carried = |vip: &IpAddr| session.withheld.iter().all(|withheld| !withheld.concerns(*vip));
            session.state == State::Established && vips.iter().any(is_carried)
        })
    }

    /// Says that the owner has decided what to announce. A graceful restart ends once every owner has.
    pub fn complete(&mut self) {
        if !mem::replace(&mut self.complete, true) {
            self.sessions.complete(self.owner);
        }
    }

    /// Leaves the routes for the owner's next run, in this process or in a spare.
    pub fn park(self) {
        self.sessions.park(self.owner, self.target);
    }

    /// Withdraws the routes for good.
    pub fn close(self) {
        self.target.discard();
    }

    pub fn snapshot(&self, error: Option<String>) -> Routing {
        match &self.target {
            Target::Bgp { speaker, .. } => Routing { sessions: speaker.view(&self.owner.recipients()), error },
            Target::Table(_) => Routing { sessions: Vec::new(), error },
        }
    }
}

impl Effect for Routes {
    fn apply(&mut self, request: &mut Request) -> io::Result<()> {
        match request.step {
            Step::Announce => self.target.announce(request.addresses, &self.advertised, self.link),
            Step::Withdraw => self.target.withdraw(request.addresses),
            _ => Ok(()),
        }
    }
}

impl Target {
    fn open(
        settings: Option<&Announcer>,
        owner: Owner,
        vips: &[IpAddr],
        sessions: &Sessions,
        old: Option<Self>,
    ) -> io::Result<Self> {
        match (settings, old) {
            (Some(Announcer::Table(table)), Some(Self::Table(old))) if old.settings() == *table => Ok(Self::Table(old)),
            (Some(Announcer::Table(table)), old) => {
                old.into_iter().for_each(Self::discard);
                Table::open(*table, vips).map(Self::Table)
            }
            (settings, old) => {
                let (bgp, attributes) = match settings {
                    Some(Announcer::Bgp(bgp, attributes)) => (Some(bgp), attributes.clone()),
                    _ => (None, config::Attributes::default()),
                };
                // The old routes stay with the speaker, which must not lose its last user in the meantime.
                let speaker = sessions.speaker(bgp);
                old.into_iter().filter(|old| speaker.is_err() || matches!(old, Self::Table(_))).for_each(Self::discard);
                let default = [Advertisement { recipients: owner.recipients(), attributes: attributes.into() }].into();
                Ok(Self::Bgp { speaker: speaker?, default, addresses: vips.iter().copied().collect() })
            }
        }
    }

    fn addresses(&self) -> Vec<IpAddr> {
        match self {
            Self::Bgp { addresses, .. } => addresses.iter().copied().collect(),
            Self::Table(table) => table.vips(),
        }
    }

    /// Adds the routes, or renews them.
    fn announce(
        &mut self,
        vips: &[IpAddr],
        advertised: &BTreeMap<IpAddr, Advertisements>,
        link: u32,
    ) -> io::Result<()> {
        match self {
            Self::Bgp { speaker, default, addresses } => {
                addresses.extend(vips);
                // The speaker dials its peers once it has been given routes, or told that there are none.
                speaker.announce(vips.iter().map(|vip| (*vip, advertised.get(vip).unwrap_or(default))));
                Ok(())
            }
            Self::Table(table) => table.add(vips, link),
        }
    }

    fn withdraw(&mut self, vips: &[IpAddr]) -> io::Result<()> {
        match self {
            Self::Bgp { .. } if vips.is_empty() => Ok(()),
            Self::Bgp { speaker, addresses, .. } => {
                vips.iter().for_each(|vip| _ = addresses.remove(vip));
                speaker.withdraw(vips);
                Ok(())
            }
            Self::Table(table) => table.remove(vips),
        }
    }

    /// Withdraws routes that no later run takes over.
    fn discard(mut self) {
        if let Err(error) = self.withdraw(&self.addresses()) {
            warn!("cannot withdraw the routes: {error}");
        }
    }
}
