//! Judges an instance that has no predecessor by its own status.
//!
//! A router, a peer or an API server may be missing at a first start, so only what has refused this node counts.

use std::time::Duration;

use super::{Objection, Subject};
use crate::status::{GroupStatus, Problem, ServicesStatus, SessionStatus};

/// The peers have been heard by then.
const MEET_PEERS_WITHIN: Duration = Duration::from_secs(3);
/// A router that is there has answered by then.
const REACH_ROUTER_WITHIN: Duration = Duration::from_secs(10);

/// `remaining` are the objections that it had when its predecessor ended.
pub fn faults(
    groups: &[GroupStatus],
    services: Option<&ServicesStatus>,
    remaining: &[Objection],
    age: Duration,
) -> Vec<String> {
    let of_placement = remaining.iter().filter(|objection| objection.subject == Subject::Placement);
    let mut faults = Vec::from_iter(of_placement.map(|objection| objection.message.clone()));
    for group in groups.iter().filter(|group| group.routing.is_none()) {
        let without_link = group.nodes.first().filter(|me| me.address.is_none());
        faults.extend(without_link.and_then(|me| Some(format!("{}: {}", group.name, me.reason.as_ref()?))));
        faults.extend(key_mismatch(&group.problems).filter(|_| group.nodes.iter().all(|node| node.udp != Some(true))));
    }
    if let Some(services) = services.filter(|services| services.routing.is_none() && services.link.is_some()) {
        let api_answers = services.server.is_some() && services.trouble.is_none();
        faults.extend(services.waiting.clone().filter(|_| api_answers));
        faults.extend(key_mismatch(&services.problems).filter(|_| services.nodes.len() <= 1));
    }

    let routing = groups.iter().map(|group| &group.routing).chain(services.map(|services| &services.routing));
    let sessions = Vec::from_iter(routing.flatten().flat_map(|routing| &routing.sessions));
    let has_none = !sessions.is_empty() && !sessions.iter().any(|session| session.is_established());
    let must_have_all = remaining.iter().any(|objection| objection.subject == Subject::Sessions);
    let counts = |session: &SessionStatus| !session.is_established() && (must_have_all || has_none && session.refused);
    for SessionStatus { peer, state, last_error, .. } in sessions.into_iter().filter(|session| counts(session)) {
        faults.push(format!("no BGP session with {peer}: {}", last_error.as_ref().unwrap_or(state)));
    }

    if faults.is_empty() && age < if has_none { REACH_ROUTER_WITHIN } else { MEET_PEERS_WITHIN } {
        faults.push("it is still starting".into());
    }
    faults.sort();
    faults.dedup();
    faults
}

fn key_mismatch(problems: &[Problem]) -> Option<String> {
    Some(problems.iter().find(|problem| problem.is_key_mismatch())?.message.clone())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn verdict(group: Value, remaining: &[Objection], seconds: u64) -> String {
        faults(&[serde_json::from_value(group).unwrap()], None, remaining, Duration::from_secs(seconds)).join("; ")
    }

    #[test]
    fn a_router_counts_only_if_it_refuses_and_no_other_has_a_session() {
        let routed = |sessions: &[&Value]| json!({ "routing": { "sessions": sessions } });
        let up = json!({ "state": "established" });
        let missing = json!({ "peer": "m", "last_error": "no answer" });
        let refusing = json!({ "peer": "r", "last_error": "wrong AS", "refused": true });
        assert_eq!(verdict(routed(&[&missing]), &[], 5), "it is still starting");
        assert_eq!(verdict(routed(&[&missing]), &[], 10), "");
        assert_eq!(verdict(routed(&[&missing, &refusing]), &[], 10), "no BGP session with r: wrong AS");
        assert_eq!(verdict(routed(&[&up, &refusing]), &[], 5), "");

        let remaining = [Subject::Sessions.objection("the password")];
        assert_eq!(verdict(routed(&[&up, &missing]), &remaining, 10), "no BGP session with m: no answer");
        assert_eq!(verdict(routed(&[&up]), &remaining, 10), "");
    }

    #[test]
    fn a_key_counts_only_if_no_peer_has_it() {
        let group = |udp| {
            let nodes = json!([{ "address": "192.0.2.11" }, { "udp": false }, { "udp": udp }]);
            json!({ "nodes": nodes, "problems": [{ "kind": "wrong_key", "message": "b: wrong key" }] })
        };
        assert_eq!(verdict(group(false), &[], 5), "b: wrong key");
        assert_eq!(verdict(group(true), &[], 5), "");
        assert_eq!(verdict(group(true), &[Subject::Placement.objection("another link")], 5), "another link");
    }
}
