//! Finds out whether the new settings would get the BGP sessions that they name.
//!
//! A router takes one session from a node. So where the predecessor has that session, the AS numbers are compared with
//! those that work, and only the address and the password are tried.

use futures_util::future::join_all;
use tokio::task::spawn_blocking;

use super::predecessor::Predecessor;
use super::{Objection, Subject};
use crate::bgp::trial;
use crate::config::{Announcer, Bgp, BgpSession, Settings};
use crate::status::SessionStatus;

/// A session that has been down for less than this may only be restarting.
const DOWN_AFTER_SECONDS: f64 = 5.0;

/// A session that the predecessor has lost is not asked of its successor, unless the rollout has halted over that session.
/// `known` are the objections of the last time.
pub async fn compare(old: &Predecessor, new: &Settings, known: &[Objection]) -> Vec<Objection> {
    let has_halted = known.iter().any(|objection| objection.subject == Subject::Sessions);
    let sessions = Vec::from_iter(old.routing().flat_map(|routing| &routing.sessions));
    if let Some(session) = sessions.iter().find(|it| !it.is_established() && it.for_seconds < DOWN_AFTER_SECONDS) {
        let message = format!("the running vipd is opening its session with {}", session.peer);
        return vec![Subject::Undecided.objection(message)];
    }
    let has_lost_all = !sessions.is_empty() && !sessions.iter().any(|session| session.is_established());
    let (old, Some(new)) = (bgp(&old.settings), bgp(new).filter(|_| has_halted || !has_lost_all)) else {
        return Vec::new();
    };
    if let Some(old) = old.filter(|old| old.local_as != new.local_as) {
        let message =
            format!("the routers know this node as AS {}, and the settings say {}", old.local_as, new.local_as);
        return vec![Subject::Sessions.objection(message)];
    }
    let trials = new.sessions().into_iter().map(async |session| {
        let name = session.peer.to_string();
        let outcome = match sessions.iter().find(|status| status.peer == name) {
            Some(status) if status.is_established() || has_halted_over(&name, known) => {
                try_beside(session, old, status).await
            }
            Some(_) => Ok(()),
            None => run(move || trial::open_session(session)).await,
        };
        let why = outcome.err()?;
        Some(no_session(&name, &why))
    });
    join_all(trials).await.into_iter().flatten().collect()
}

fn no_session(router: &str, why: &str) -> Objection {
    Subject::Sessions.objection(format!("no BGP session with {router}: {why}"))
}

fn has_halted_over(router: &str, known: &[Objection]) -> bool {
    let beginning = no_session(router, "").message;
    known.iter().any(|objection| objection.message.starts_with(&beginning))
}

/// The groups and the Services share their sessions.
fn bgp(settings: &Settings) -> Option<&Bgp> {
    let of_groups = settings.groups.iter().filter_map(|group| Some(&group.routed.as_ref()?.announcer));
    let mut announcers = of_groups.chain(settings.services.iter().flat_map(|services| &services.announcer));
    announcers.find_map(|announcer| if let Announcer::Bgp(bgp, _) = announcer { Some(bgp) } else { None })
}

/// `status` is that of the predecessor's session with the same router.
async fn try_beside(new: BgpSession, old: Option<&Bgp>, status: &SessionStatus) -> Result<(), String> {
    if let Some((found, expected)) =
        status.remote_as.zip(new.peer.remote_as).filter(|(found, expected)| found != expected)
    {
        return Err(format!("wrong AS: the router is in AS {found}, and the settings say {expected}"));
    }
    let old = old.iter().flat_map(|bgp| &bgp.peers).find(|peer| peer.to_string() == status.peer);
    if old.is_some_and(|old| (old.source, &old.link) != (new.peer.source, &new.peer.link)) {
        return Err("another source address or link cannot be tried beside the running vipd".into());
    }
    run(move || trial::reach(&new)).await
}

async fn run(trial: impl FnOnce() -> Result<(), String> + Send + 'static) -> Result<(), String> {
    spawn_blocking(trial).await.map_err(|error| error.to_string())?
}

#[test]
fn a_halt_over_one_router_asks_nothing_of_another() {
    let known = [no_session("192.0.2.10", "no answer")];
    assert!(has_halted_over("192.0.2.10", &known));
    assert!(!has_halted_over("192.0.2.1", &known));
}
