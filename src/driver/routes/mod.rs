//! The routes of a routed group or of the Services: by BGP, or in a routing table.

mod sessions;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use tracing::warn;

pub use self::sessions::{Owner, Sessions};
use super::effects::{Effect, Request, Step};
use crate::bgp::{PeerView, Speaker, State};
use crate::config::{self, Attributes};
use crate::net::Table;

/// The address outlives its route by this much, less the time since the last refresh.
const MARGIN: Duration = Duration::from_secs(5);

pub struct Routes {
    owner: Owner,
    sessions: Sessions,
    target: Target,
    complete: bool,
    /// The index of the addresses' link, which a table's routes go through if there can be no tap link.
    pub link: u32,
}

/// Where one owner's routes go.
enum Target {
    Bgp {
        speaker: Arc<Speaker>,
        attributes: Attributes,
        /// The addresses that may have routes.
        addresses: BTreeSet<IpAddr>,
        /// Those of them that the speaker has with these attributes.
        announced: BTreeSet<IpAddr>,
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
    pub fn open(settings: &config::Announcer, owner: Owner, vips: &[IpAddr], sessions: &Sessions) -> io::Result<Self> {
        let target = Target::open(settings, vips, sessions, sessions.take_parked(owner))?;
        Ok(Self { owner, sessions: sessions.clone(), target, complete: false, link: 0 })
    }

    /// The same for new settings, with no stop in between. [`Step::Announce`] then brings the routes up to date.
    pub fn reopen(self, settings: &config::Announcer) -> io::Result<Self> {
        let target = Target::open(settings, &self.target.addresses(), &self.sessions, Some(self.target))?;
        Ok(Self { target, complete: false, ..self })
    }

    /// Longer than a route can outlast a vipd that is dead or frozen.
    pub fn address_lifetime(&self) -> Duration {
        match &self.target {
            Target::Bgp { speaker, .. } => {
                let settings = speaker.settings();
                settings.hold_time + settings.graceful_restart.unwrap_or_default() + MARGIN
            }
            Target::Table(_) => Table::LIFETIME + MARGIN,
        }
    }

    /// Whether some router would learn of one of these VIPs. What becomes of a table's routes cannot be known.
    pub fn reach_a_router(&self, vips: &[IpAddr]) -> bool {
        let Target::Bgp { speaker, .. } = &self.target else { return true };
        speaker.view().iter().any(|PeerView { session, .. }| {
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
            Target::Bgp { speaker, .. } => Routing { sessions: speaker.view(), error },
            Target::Table(_) => Routing { sessions: Vec::new(), error },
        }
    }
}

impl Effect for Routes {
    fn apply(&mut self, request: &mut Request) -> io::Result<()> {
        match request.step {
            Step::Announce => self.target.announce(request.addresses, self.link),
            Step::Withdraw => self.target.withdraw(request.addresses),
            _ => Ok(()),
        }
    }
}

impl Target {
    fn open(settings: &config::Announcer, vips: &[IpAddr], sessions: &Sessions, old: Option<Self>) -> io::Result<Self> {
        match (settings, old) {
            (config::Announcer::Table(table), Some(Self::Table(old))) if old.settings() == *table => {
                Ok(Self::Table(old))
            }
            (config::Announcer::Table(table), old) => {
                old.into_iter().for_each(Self::discard);
                Table::open(*table, vips).map(Self::Table)
            }
            (config::Announcer::Bgp(bgp, attributes), old) => {
                // The old routes stay with the speaker, which must not lose its last user in the meantime.
                let speaker = sessions.speaker(bgp);
                old.into_iter().filter(|old| speaker.is_err() || matches!(old, Self::Table(_))).for_each(Self::discard);
                let (attributes, addresses) = (attributes.clone(), vips.iter().copied().collect());
                Ok(Self::Bgp { speaker: speaker?, attributes, addresses, announced: BTreeSet::new() })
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
    fn announce(&mut self, vips: &[IpAddr], link: u32) -> io::Result<()> {
        match self {
            Self::Bgp { speaker, attributes, addresses, announced } => {
                let new = Vec::from_iter(vips.iter().copied().filter(|vip| announced.insert(*vip)));
                // The speaker dials its peers once it has been given routes, or told that there are none.
                if !new.is_empty() || announced.is_empty() {
                    addresses.extend(&new);
                    speaker.announce(&new, attributes);
                }
                Ok(())
            }
            Self::Table(table) => table.add(vips, link),
        }
    }

    fn withdraw(&mut self, vips: &[IpAddr]) -> io::Result<()> {
        match self {
            Self::Bgp { .. } if vips.is_empty() => Ok(()),
            Self::Bgp { speaker, addresses, announced, .. } => {
                vips.iter().for_each(|vip| _ = (addresses.remove(vip), announced.remove(vip)));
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
