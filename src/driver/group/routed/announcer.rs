//! The two ways to announce the addresses of a routed group, or those of the Services.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use tracing::warn;

use super::sessions::{Owner, Sessions};
use crate::bgp::{PeerView, Speaker, State};
use crate::config::{self, Attributes};
use crate::driver::group::Routing;
use crate::net::Table;

/// The address outlives its route by this much, less the time since the last refresh.
const MARGIN: Duration = Duration::from_secs(5);

pub struct Announcer {
    owner: Owner,
    sessions: Sessions,
    routes: Routes,
    complete: bool,
}

/// One owner's routes.
pub(super) enum Routes {
    Bgp { speaker: Arc<Speaker>, vips: Vec<IpAddr>, attributes: Attributes, announced: bool },
    Table(Table),
}

impl Announcer {
    /// Takes over the routes that the owner's last run parked, if the settings allow it, and withdraws them if not.
    pub fn open(settings: &config::Announcer, owner: Owner, vips: &[IpAddr], sessions: &Sessions) -> io::Result<Self> {
        let routes = Routes::open(settings, vips, sessions, sessions.take_parked(owner))?;
        Ok(Self { owner, sessions: sessions.clone(), routes, complete: false })
    }

    /// The same for new settings, with no stop in between. [`Self::announce`] then brings the routes up to date.
    pub fn reopen(self, settings: &config::Announcer) -> io::Result<Self> {
        let vips = self.routes.vips().to_vec();
        let routes = Routes::open(settings, &vips, &self.sessions, Some(self.routes))?;
        Ok(Self { routes, complete: false, ..self })
    }

    /// Longer than a route can outlast a vipd that is dead or frozen.
    pub fn address_lifetime(&self) -> Duration {
        match &self.routes {
            Routes::Bgp { speaker, .. } => {
                let settings = speaker.settings();
                settings.hold_time + settings.graceful_restart.unwrap_or_default() + MARGIN
            }
            Routes::Table(_) => Table::LIFETIME + MARGIN,
        }
    }

    /// Whether some router would learn of a VIP. What becomes of a table's routes cannot be known.
    pub fn is_heard(&self) -> bool {
        let Routes::Bgp { speaker, vips, .. } = &self.routes else { return true };
        speaker.view().iter().any(|PeerView { session, .. }| {
            let is_carried = |vip: &IpAddr| session.withheld.iter().all(|withheld| !withheld.concerns(*vip));
            session.state == State::Established && vips.iter().any(is_carried)
        })
    }

    /// `link` is where the addresses are.
    pub fn announce(&mut self, link: u32) -> io::Result<()> {
        match &mut self.routes {
            Routes::Bgp { speaker, vips, attributes, announced } => {
                if !mem::replace(announced, true) {
                    speaker.announce(vips, attributes);
                }
                Ok(())
            }
            Routes::Table(table) => table.announce(link),
        }
    }

    /// For the Services, whose addresses come and go: announces and withdraws these at once.
    pub fn change(&mut self, added: &[IpAddr], removed: &[IpAddr], link: u32) -> io::Result<()> {
        let revise = |vips: &mut Vec<IpAddr>| {
            let removed = HashSet::<&IpAddr>::from_iter(removed);
            vips.retain(|vip| !removed.contains(vip));
            vips.extend(added);
        };
        match &mut self.routes {
            Routes::Bgp { speaker, vips, attributes, .. } => {
                revise(vips);
                if !added.is_empty() {
                    speaker.announce(added, attributes);
                }
                if !removed.is_empty() {
                    speaker.withdraw(removed);
                }
                Ok(())
            }
            Routes::Table(table) => {
                revise(&mut table.vips);
                table.remove(removed).and(table.add(added, link))
            }
        }
    }

    pub fn withdraw(&mut self) -> io::Result<()> {
        self.routes.withdraw()
    }

    /// Says that the owner has decided what to announce. A graceful restart ends once every owner has.
    pub fn complete(&mut self) {
        if !mem::replace(&mut self.complete, true) {
            self.sessions.complete(self.owner);
        }
    }

    /// Leaves the routes for the owner's next run, in this process or in a spare.
    pub fn park(self) {
        self.sessions.park(self.owner, self.routes);
    }

    /// Withdraws the routes for good.
    pub fn close(self) {
        self.routes.discard();
    }

    pub fn snapshot(&self, trouble: Option<String>) -> Routing {
        match &self.routes {
            Routes::Bgp { speaker, .. } => Routing { sessions: speaker.view(), trouble },
            Routes::Table(_) => Routing { sessions: Vec::new(), trouble },
        }
    }
}

impl Routes {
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
                Ok(Self::Bgp {
                    speaker: speaker?,
                    vips: vips.to_vec(),
                    attributes: attributes.clone(),
                    announced: false,
                })
            }
        }
    }

    fn vips(&self) -> &[IpAddr] {
        match self {
            Self::Bgp { vips, .. } => vips,
            Self::Table(table) => &table.vips,
        }
    }

    fn withdraw(&mut self) -> io::Result<()> {
        match self {
            Self::Bgp { speaker, vips, announced, .. } => {
                *announced = false;
                speaker.withdraw(vips);
                Ok(())
            }
            Self::Table(table) => table.withdraw(),
        }
    }

    /// Withdraws routes that no later run takes over.
    pub(super) fn discard(mut self) {
        if let Err(error) = self.withdraw() {
            warn!("cannot withdraw the routes: {error}");
        }
    }
}
