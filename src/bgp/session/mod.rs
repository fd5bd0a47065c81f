//! One BGP session (RFC 4271 section 8), for a speaker that only dials out and only announces.
//! It owns no socket and reads no clock.

mod export;
#[cfg(test)]
mod tests;

use std::mem;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use self::export::Export;
pub use self::export::{LocalAddresses, Routes, Withheld};
use super::decode::{self, Message, Open};
use super::encode;
use super::error::{Notification, SessionError};
use crate::base::{BootTime, Family};
use crate::config::BgpSession;

/// Long enough for the kernel to send its SYN three times.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// Routers may hold back their OPEN for some seconds.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(125);
const SLOWEST_RETRY: Duration = Duration::from_secs(4);
const SLOWEST_RETRY_ON_MISMATCH: Duration = Duration::from_secs(30);
/// A session that lasted this long starts the back-off afresh.
const STABLE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub enum Event<'a> {
    /// [`Session::deadline`] has come. Deliver waiting input first, or a stall would look like silence.
    Timeout,
    /// The answer to [`Action::Connect`].
    Connected(LocalAddresses),
    /// The node's addresses on the session's link, read again for a family that had no next hop.
    Readdressed(LocalAddresses),
    /// The connection could not be made, or must end.
    Failed(SessionError),
    /// Bytes from the router, cut anywhere.
    Received(&'a [u8]),
    /// Everything that should be announced from now on.
    Routes(Arc<Routes>),
    /// No route of the last run is still to come. With graceful restart, End-of-RIB waits for this (RFC 4724
    /// section 4.1), for at most the restart time.
    Complete,
    Stop(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Have the router drop the routes now.
    Shutdown,
    /// Close without a NOTIFICATION, so that with graceful restart the router keeps the routes for the next instance.
    Restart,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Connect,
    Send(Vec<u8>),
    /// Close the connection once all is sent, or give up making it.
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Idle,
    Connect,
    OpenSent,
    OpenConfirm,
    Established,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Connect => "connect",
            Self::OpenSent => "open_sent",
            Self::OpenConfirm => "open_confirm",
            Self::Established => "established",
        }
    }
}

/// The session at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    pub state: State,
    /// When it last became established, or stopped being so.
    pub since: BootTime,
    pub times_established: u64,
    pub remote_as: Option<u32>,
    pub last_fault: Option<SessionError>,
    /// What the router has been sent, apart from the families in `withheld`.
    pub routes: Arc<Routes>,
    pub withheld: Vec<Withheld>,
}

impl View {
    pub fn announces(&self, vip: IpAddr) -> bool {
        self.routes.contains_key(&vip) && self.withheld.iter().all(|withheld| !withheld.concerns(vip))
    }
}

enum Phase {
    Idle,
    Connect,
    OpenSent(LocalAddresses),
    OpenConfirm(Negotiated),
    Established(Negotiated),
    Stopped,
}

/// The result of the two OPEN messages.
struct Negotiated {
    /// Zero turns both timers off.
    hold_time: Duration,
    export: Export,
    /// The router's OPEN.
    open: Open,
}

pub struct Session {
    settings: BgpSession,
    phase: Phase,
    /// When the phase's wait is over: for the next attempt, for the connection, or for the router's next message.
    expires: Option<BootTime>,
    keepalive_due: Option<BootTime>,
    /// The start of a message that has not all arrived.
    partial: Vec<u8>,
    routes: Arc<Routes>,
    /// [`Event::Complete`] has come.
    complete: bool,
    /// When End-of-RIB is sent at the latest. `None` unless the session is established and has yet to send it.
    end_of_rib_due: Option<BootTime>,
    retry_after: Duration,
    /// Keeps the timers of nodes that started together apart. It is seeded, so that the state machine is repeatable.
    jitter: fastrand::Rng,
    since: BootTime,
    times_established: u64,
    remote_as: Option<u32>,
    last_fault: Option<SessionError>,
}

impl Session {
    /// The first attempt is due at once.
    pub fn new(settings: BgpSession, seed: u64, now: BootTime) -> Self {
        Self {
            remote_as: settings.peer.remote_as,
            settings,
            phase: Phase::Idle,
            expires: Some(now),
            keepalive_due: None,
            partial: Vec::new(),
            routes: Arc::default(),
            complete: false,
            end_of_rib_due: None,
            retry_after: FIRST_RETRY,
            jitter: fastrand::Rng::with_seed(seed),
            since: now,
            times_established: 0,
            last_fault: None,
        }
    }

    /// Takes one event and appends what must be done, in order.
    pub fn handle(&mut self, now: BootTime, event: Event<'_>, actions: &mut Vec<Action>) {
        let mut out = Vec::new();
        let outcome = match (event, &self.phase) {
            (Event::Routes(routes), phase) => {
                if let Phase::Established(negotiated) = phase {
                    negotiated.export.changes(&self.routes, &routes, &mut out);
                }
                self.routes = routes;
                Ok(())
            }
            (Event::Complete, _) => {
                self.complete = true;
                Ok(())
            }
            (Event::Readdressed(local), _) => {
                self.on_readdressed(&local, &mut out);
                Ok(())
            }
            (Event::Stop(ending), _) => return self.stop(ending, actions),
            (Event::Timeout, _) => self.on_timeout(now, &mut out, actions),
            (_, Phase::Idle | Phase::Stopped) => Ok(()),
            (Event::Connected(local), Phase::Connect) => {
                encode::open(&self.settings, self.router_id(&local), local.address.is_ipv6(), &mut out);
                self.phase = Phase::OpenSent(local);
                self.expires = Some(now + OPEN_TIMEOUT);
                Ok(())
            }
            (Event::Connected(_), _) | (Event::Received(_), Phase::Connect) => Ok(()),
            (Event::Received(bytes), _) => self.on_bytes(now, bytes, &mut out),
            (Event::Failed(SessionError::Closed), Phase::OpenSent(_)) => Err(SessionError::Rejected),
            (Event::Failed(error), _) => Err(error),
        };
        if outcome.is_ok() {
            self.end_rib_if_due(now, &mut out);
        }
        if let Some(notification) =
            outcome.as_ref().err().and_then(SessionError::notification).filter(|_| self.connected())
        {
            encode::notification(&notification, &mut out);
        }
        if !out.is_empty() {
            actions.push(Action::Send(out));
        }
        if let Err(error) = outcome {
            actions.push(Action::Close);
            self.back_off(now, error);
        }
    }

    /// When [`Event::Timeout`] is next due.
    pub fn deadline(&self) -> Option<BootTime> {
        [self.expires, self.keepalive_due, self.end_of_rib_due].into_iter().flatten().min()
    }

    pub fn state(&self) -> State {
        match self.phase {
            Phase::Idle | Phase::Stopped => State::Idle,
            Phase::Connect => State::Connect,
            Phase::OpenSent(_) => State::OpenSent,
            Phase::OpenConfirm(_) => State::OpenConfirm,
            Phase::Established(_) => State::Established,
        }
    }

    pub fn view(&self) -> View {
        let (routes, withheld) = match &self.phase {
            Phase::Established(negotiated) => (self.routes.clone(), negotiated.export.withheld()),
            _ => Default::default(),
        };
        View {
            state: self.state(),
            since: self.since,
            times_established: self.times_established,
            remote_as: self.remote_as,
            last_fault: self.last_fault.clone(),
            routes,
            withheld,
        }
    }

    fn connected(&self) -> bool {
        !matches!(self.state(), State::Idle | State::Connect)
    }

    fn router_id(&self, local: &LocalAddresses) -> Ipv4Addr {
        self.settings.router_id.unwrap_or_else(|| local.router_id())
    }

    fn on_timeout(&mut self, now: BootTime, out: &mut Vec<u8>, actions: &mut Vec<Action>) -> Result<(), SessionError> {
        let expired = self.expires.is_some_and(|expires| expires <= now);
        match &self.phase {
            Phase::Idle if expired => {
                actions.push(Action::Connect);
                self.phase = Phase::Connect;
                self.expires = Some(now + CONNECT_TIMEOUT);
            }
            Phase::Connect if expired => return Err(SessionError::NoAnswer),
            Phase::OpenSent(_) if expired => return Err(SessionError::HoldTimer(OPEN_TIMEOUT)),
            &Phase::OpenConfirm(Negotiated { hold_time, .. }) | &Phase::Established(Negotiated { hold_time, .. }) => {
                if expired {
                    return Err(SessionError::HoldTimer(hold_time));
                }
                if self.keepalive_due.is_some_and(|due| due <= now) {
                    self.keep_alive(now, hold_time, out);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Sends the routes of each family that now has a next hop.
    fn on_readdressed(&mut self, local: &LocalAddresses, out: &mut Vec<u8>) {
        let Phase::Established(Negotiated { export, open, .. }) = &mut self.phase else { return };
        let old = mem::replace(export, Export::new(self.settings.local_as, &self.settings.peer, local, open));
        for withheld in old.withheld() {
            if let Withheld::NoNextHop(family) = withheld {
                export.refresh(family, &self.routes, out);
            }
        }
    }

    fn keep_alive(&mut self, now: BootTime, hold_time: Duration, out: &mut Vec<u8>) {
        encode::keepalive(out);
        // RFC 4271 section 4.4 allows at most one a second.
        let interval = (hold_time / 3 * self.jitter.u32(75..=100) / 100).max(Duration::from_secs(1));
        self.keepalive_due = (!hold_time.is_zero()).then_some(now + interval);
    }

    fn on_bytes(&mut self, now: BootTime, bytes: &[u8], out: &mut Vec<u8>) -> Result<(), SessionError> {
        let mut buffer = mem::take(&mut self.partial);
        buffer.extend_from_slice(bytes);
        let mut rest = buffer.as_slice();
        let mut to_refresh = Vec::new();
        while let Some(message) = decode::message(&mut rest).map_err(SessionError::Malformed)? {
            self.on_message(now, message, &mut to_refresh, out)?;
        }
        buffer.drain(..buffer.len() - rest.len());
        self.partial = buffer;
        // Requests that arrive together get one answer.
        if let Phase::Established(negotiated) = &self.phase {
            for family in Family::BOTH.into_iter().filter(|family| to_refresh.contains(family)) {
                negotiated.export.refresh(family, &self.routes, out);
            }
        }
        Ok(())
    }

    fn on_message(
        &mut self,
        now: BootTime,
        message: Message,
        to_refresh: &mut Vec<Family>,
        out: &mut Vec<u8>,
    ) -> Result<(), SessionError> {
        let out_of_order = |subcode| Err(SessionError::Malformed(Notification::new(5, subcode, &[])));
        match (message, &self.phase) {
            (Message::Notification(notification), _) => return Err(SessionError::Notified(notification)),
            (Message::Open(open), Phase::OpenSent(local)) => {
                let negotiated = self.negotiate(local, &open)?;
                self.remote_as = Some(open.asn);
                self.keep_alive(now, negotiated.hold_time, out);
                self.phase = Phase::OpenConfirm(negotiated);
            }
            (Message::Keepalive, Phase::OpenConfirm(_)) => self.establish(now, out),
            (Message::Keepalive | Message::Update, Phase::Established(_)) => {}
            (Message::Refresh(family), Phase::Established(_)) => to_refresh.extend(family),
            // The subcodes are those of RFC 6608.
            (_, Phase::OpenSent(_)) => return out_of_order(1),
            (_, Phase::OpenConfirm(_)) => return out_of_order(2),
            _ => return out_of_order(3),
        }
        match &self.phase {
            Phase::OpenConfirm(Negotiated { hold_time, .. }) | Phase::Established(Negotiated { hold_time, .. })
                if !hold_time.is_zero() =>
            {
                self.expires = Some(now + *hold_time);
            }
            Phase::Established(_) => self.expires = None,
            _ => {}
        }
        Ok(())
    }

    fn negotiate(&self, local: &LocalAddresses, open: &Open) -> Result<Negotiated, SessionError> {
        if let Some(expected) = self.settings.peer.remote_as.filter(|&expected| expected != open.asn) {
            return Err(SessionError::WrongAs { expected, found: open.asn });
        }
        // Only within one AS must the IDs differ (RFC 6286).
        if open.asn == self.settings.local_as && open.router_id == self.router_id(local) {
            return Err(SessionError::SameRouterId);
        }
        Ok(Negotiated {
            hold_time: self.settings.hold_time.min(Duration::from_secs(open.hold_seconds.into())),
            export: Export::new(self.settings.local_as, &self.settings.peer, local, open),
            open: open.clone(),
        })
    }

    fn establish(&mut self, now: BootTime, out: &mut Vec<u8>) {
        if let Phase::OpenConfirm(negotiated) = mem::replace(&mut self.phase, Phase::Idle) {
            negotiated.export.first(&self.routes, out);
            self.end_of_rib_due = Some(now + self.settings.graceful_restart.unwrap_or_default());
            self.phase = Phase::Established(negotiated);
            self.since = now;
            self.times_established += 1;
            self.end_rib_if_due(now, out);
        }
    }

    fn end_rib_if_due(&mut self, now: BootTime, out: &mut Vec<u8>) {
        if let Phase::Established(negotiated) = &self.phase
            && self.end_of_rib_due.take_if(|due| self.complete || *due <= now).is_some()
        {
            negotiated.export.end_of_rib(out);
        }
    }

    fn back_off(&mut self, now: BootTime, error: SessionError) {
        if self.state() == State::Established {
            if now - self.since >= STABLE {
                self.retry_after = FIRST_RETRY;
            }
            self.since = now;
        }
        let slowest = if error.is_mismatch() { SLOWEST_RETRY_ON_MISMATCH } else { SLOWEST_RETRY };
        let wait = self.retry_after.min(slowest);
        self.retry_after = wait * 2;
        self.phase = Phase::Idle;
        self.expires = Some(now + wait * self.jitter.u32(75..=100) / 100);
        (self.keepalive_due, self.end_of_rib_due) = (None, None);
        self.partial = Vec::new();
        self.last_fault = Some(error);
    }

    fn stop(&mut self, ending: Ending, actions: &mut Vec<Action>) {
        if self.connected() && (ending == Ending::Shutdown || self.settings.graceful_restart.is_none()) {
            let mut out = Vec::new();
            encode::notification(&Notification::shutdown(), &mut out);
            actions.push(Action::Send(out));
        }
        if self.state() != State::Idle {
            actions.push(Action::Close);
        }
        self.phase = Phase::Stopped;
        (self.expires, self.keepalive_due, self.end_of_rib_due) = (None, None, None);
    }
}
