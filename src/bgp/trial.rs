//! Tries a session's settings, and announces nothing. Each function blocks for some seconds at most, and its error says
//! what is wrong.

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use super::error::SessionError;
use super::sockets::neighbour::RouterDiscovery;
use super::sockets::tcp::{self, Connection};
use super::{Speaker, State};
use crate::config::{BgpPeer, BgpSession, Recipients};

/// Long enough for the kernel to send its SYN twice.
const REACH_WITHIN: Duration = Duration::from_millis(2500);
/// Routers may hold back their OPEN for some seconds.
const OPEN_WITHIN: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(2);

/// Opens the session and ends it. It is for a router with which this node has no session.
pub fn open_session(mut session: BgpSession) -> Result<(), String> {
    (session.graceful_restart, session.peer.bfd) = (None, None);
    let speaker = Speaker::new("a-trial".into());
    speaker.configure(vec![session]).map_err(|error| error.to_string())?;
    speaker.withdraw(&[]);
    let outcome = wait(OPEN_WITHIN, || match speaker.view(&Recipients::All).pop()? {
        view if view.session.state == State::Established => Some(Ok(())),
        view => view.fault().map(Err),
    });
    outcome.unwrap_or_else(|| Err("the router takes the connection, but does not open the session".into()))
}

/// Shows that the router is there and has the same password, without disturbing a session that this node has with it.
pub fn reach(BgpSession { peer, hold_time, .. }: &BgpSession) -> Result<(), String> {
    let explain = |error| tcp::session_error(&error).to_string();
    let no_answer = || SessionError::NoAnswer.to_string();
    let router = find_router(peer).map_err(explain)?.ok_or_else(no_answer)?;
    let connection = Connection::half_open(peer, router, *hold_time).map_err(explain)?;
    wait(REACH_WITHIN, || connection.connected().transpose()).ok_or_else(no_answer)?.map(drop).map_err(explain)
}

fn find_router(peer: &BgpPeer) -> std::io::Result<Option<IpAddr>> {
    if peer.address.is_some() {
        return Ok(peer.address);
    }
    let discovery = RouterDiscovery::start(peer.link.as_deref().unwrap_or_default())?;
    Ok(wait(REACH_WITHIN, || discovery.router()))
}

fn wait<T>(limit: Duration, look: impl Fn() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match look() {
            None if start.elapsed() < limit => thread::sleep(LOOK_EVERY),
            found => return found,
        }
    }
}
