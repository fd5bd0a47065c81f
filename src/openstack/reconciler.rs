//! Checks and repairs what one group needs in the cloud, in the background, and publishes the result.

use std::collections::BTreeMap;
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use super::credentials::Credentials;
use super::report::{Entry, Pairing, Piece, Report, State};
use super::{Cloud, Error, Mode, Pass, Wanted, find_credentials};
use crate::base::logging::one_line;
use crate::base::{Backoff, jitter};
use crate::config::OpenStack;

const FIRST_RETRY: Duration = Duration::from_secs(2);
/// Keystone may lock an account after a few failed logins, so refused credentials wait this long unless they change.
const AFTER_REFUSED_LOGIN: Duration = Duration::from_secs(300);

/// The result of the last check. It is kept while the cloud does not answer.
#[derive(Clone, Debug, Default)]
pub struct CloudState {
    pub pairing: Option<Pairing>,
    /// What is missing or cannot be made.
    pub wrong: Vec<Entry>,
    pub checked: Option<Instant>,
    pub trouble: Option<CheckError>,
    /// The changes that were made.
    pub repairs: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckError {
    /// This is not an error if something else manages the pairs.
    NoCredentials,
    Failed(String),
}

impl CloudState {
    /// Why the cloud may drop the VIP's traffic on this node, if that is known.
    pub fn missing_pair(&self) -> Option<(Pairing, String)> {
        let pairing = self.pairing.filter(|pairing| *pairing != Pairing::Present)?;
        let how = if pairing == Pairing::Cidr { "has only a CIDR for" } else { "lacks the pair for" };
        Some((pairing, format!("this node's OpenStack port {how} the VIP")))
    }
}

pub struct Reconciler {
    settings: OpenStack,
    wanted: Wanted,
    state: watch::Sender<CloudState>,
    cloud: Option<Cloud>,
    /// The credentials that Keystone last refused, and when.
    refused: Option<(Credentials, Instant)>,
    /// The reservations and the pairing, as last seen.
    last_seen: Option<(BTreeMap<IpAddr, String>, Option<Pairing>)>,
    /// `last_seen` has changed since the last repair. Neutron may then have left a node out of the parents of the VIP's
    /// port. A check cannot see that, so a repair is run anyway.
    needs_repair: bool,
    /// The warnings of this round and of the last one, so that each is logged once.
    warnings: Vec<String>,
    last_warnings: Vec<String>,
}

impl Reconciler {
    pub fn new(settings: OpenStack, mut wanted: Wanted) -> (Self, watch::Receiver<CloudState>) {
        // Without a group to repair, the daemon need not read any: it detects blocked peer UDP itself.
        wanted.peer_port.take_if(|_| wanted.security_group.is_none());
        let (cloud, refused, last_seen, needs_repair, warnings, last_warnings) = Default::default();
        let (state, watched) = watch::channel(CloudState::default());
        (Self { settings, wanted, state, cloud, refused, last_seen, needs_repair, warnings, last_warnings }, watched)
    }

    /// Runs until dropped. Calls `announce_again` when the cloud may have lost this node's announcements.
    pub async fn run(mut self, announce_again: impl Fn() + Send + Sync) {
        let interval = self.settings.interval;
        let mut backoff = Backoff::new(FIRST_RETRY, interval);
        loop {
            let pause = match self.round(&announce_again).await {
                Ok(()) => {
                    backoff.reset();
                    jitter(interval)
                }
                Err(error) => {
                    // The next round starts afresh, as an authority or an endpoint may have been replaced.
                    self.cloud = None;
                    self.set_trouble(Some(CheckError::Failed(one_line(error))));
                    backoff.next_pause()
                }
            };
            sleep(pause).await;
        }
    }

    async fn round(&mut self, announce_again: &(impl Fn() + Sync)) -> Result<(), Error> {
        let Some(credentials) = find_credentials(&self.settings.access).await? else {
            // The last result could never be updated, so it is dropped.
            self.state.send_modify(|known| (known.pairing, known.wrong) = (None, Vec::new()));
            self.set_trouble(Some(CheckError::NoCredentials));
            return Ok(());
        };
        let Some(mut cloud) = self.log_in(credentials).await? else { return Ok(()) };
        // A repair may take long, and the election should know meanwhile.
        if self.pass(&mut cloud, Mode::Check, announce_again).await? || self.needs_repair {
            self.pass(&mut cloud, Mode::Apply, announce_again).await?;
        }
        self.last_warnings = mem::take(&mut self.warnings);
        self.cloud = Some(cloud);
        Ok(())
    }

    /// `None` while it is too soon to try these credentials again.
    async fn log_in(&mut self, credentials: Credentials) -> Result<Option<Cloud>, Error> {
        if let Some(cloud) = self.cloud.take().filter(|cloud| cloud.credentials == credentials) {
            return Ok(Some(cloud));
        }
        if self.refused.as_ref().is_some_and(|(old, at)| *old == credentials && at.elapsed() < AFTER_REFUSED_LOGIN) {
            return Ok(None);
        }
        let outcome = Cloud::log_in(credentials.clone()).await;
        self.refused = matches!(outcome, Err(Error::Login { .. })).then(|| (credentials, Instant::now()));
        outcome.map(Some)
    }

    /// Returns whether something is missing that can be made.
    async fn pass(
        &mut self,
        cloud: &mut Cloud,
        mode: Mode,
        announce_again: &(impl Fn() + Sync),
    ) -> Result<bool, Error> {
        let mut report = Report::default();
        let outcome = Pass::new(cloud, mode, &mut report).ensure(&self.wanted).await;
        let Report { entries, pairing, reservations } = report;
        let changes = || entries.iter().filter(|entry| entry.state == State::Changed);
        let is_missing = entries.iter().any(|entry| entry.state == State::Missing);
        if outcome.is_ok() {
            self.set_trouble(None);
        }
        entries.iter().for_each(|entry| self.log(entry));
        self.state.send_modify(|known| {
            known.repairs += changes().count() as u64;
            known.pairing = pairing.or(known.pairing);
            // A check's plain "missing" would hide why the last repair failed.
            let is_explained = is_missing && known.wrong.iter().any(|entry| entry.state == State::Failed);
            if outcome.is_ok() && !is_explained {
                known.wrong = entries.iter().filter(|entry| entry.is_wrong()).cloned().collect();
                known.checked = Some(Instant::now());
            }
        });
        // Another node, or a person, may have done the repair. The first result always counts as a change.
        let seen = Some((reservations, pairing));
        let has_changed = outcome.is_ok() && mem::replace(&mut self.last_seen, seen.clone()) != seen;
        self.needs_repair |= has_changed;
        let was_repaired = mode == Mode::Apply && outcome.is_ok() && mem::take(&mut self.needs_repair);
        if has_changed || was_repaired || changes().any(|entry| matches!(entry.piece, Piece::Pair | Piece::Reservation))
        {
            announce_again();
        }
        // A wrong name in a later requirement must not keep a pair from being restored. The repair reports it.
        if mode == Mode::Check && is_missing { Ok(true) } else { outcome.map(|()| is_missing) }
    }

    fn log(&mut self, entry: &Entry) {
        let line = entry.in_full();
        match entry.state {
            State::Changed => {
                info!("OpenStack: {line}");
                self.warnings.clear();
            }
            State::Missing | State::Failed | State::Doubtful if !self.warnings.contains(&line) => {
                if !self.last_warnings.contains(&line) {
                    warn!("OpenStack: {line}");
                }
                self.warnings.push(line);
            }
            _ => {}
        }
    }

    fn set_trouble(&self, trouble: Option<CheckError>) {
        self.state.send_modify(|known| {
            match &trouble {
                same if *same == known.trouble => {}
                None => info!("OpenStack: the cloud answers"),
                Some(CheckError::NoCredentials) => {
                    warn!("OpenStack: found no credentials, so the pairs are not checked")
                }
                Some(CheckError::Failed(why)) => warn!("OpenStack: cannot check the pairs, and the VIP stays: {why}"),
            }
            known.trouble = trouble;
        });
    }
}
