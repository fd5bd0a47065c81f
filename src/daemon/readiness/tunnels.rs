//! Whether this instance could keep the predecessor's WireGuard tunnels up.

use super::{Objection, Subject};
use crate::config::Settings;
use crate::wireguard::{Report, TunnelReport, TunnelState};

/// A file that is no longer named was removed on purpose. A Secret's tunnel may be missing only because this instance
/// cannot read it, or has no last good settings for it.
pub fn compare(old: &[TunnelReport], new: &Settings, report: &Report) -> Vec<Objection> {
    let Some(settings) = &new.wireguard else { return Vec::new() };
    let objection = |TunnelReport { name, address, .. }: &TunnelReport| {
        let is_expected = settings.secret.is_some() || settings.tunnels.iter().any(|it| it.address() == *address);
        match (report.tunnels.iter().find(|tunnel| tunnel.address == *address), report.problems.first()) {
            (Some(tunnel), _) if tunnel.state == TunnelState::Failed => {
                Some(Subject::Tunnels.objection(tunnel.problem.clone()?))
            }
            (None, Some(why)) if is_expected => {
                Some(Subject::Tunnels.objection(format!("it lacks the tunnel {name}: {why}")))
            }
            (None, None) if is_expected => Some(Subject::Undecided.objection(format!("it has no tunnel {name} yet"))),
            _ => None,
        }
    };
    old.iter().filter(|tunnel| tunnel.state != TunnelState::Failed).filter_map(objection).collect()
}

#[test]
fn an_instance_that_cannot_read_the_secret_replaces_none_that_has_its_tunnels() {
    let settings = crate::config::tests::load_with("--services --wireguard-secret a/b", &[]).unwrap().settings;
    let tunnel = |state, problem: Option<&str>| {
        let (name, address, endpoint) = ("wg0".into(), [10, 0, 0, 1].into(), String::new());
        vec![TunnelReport { name, address, endpoint, state, problem: problem.map(String::from) }]
    };
    let subjects = |old: Vec<TunnelReport>, tunnels: Vec<TunnelReport>, problems: Vec<String>| {
        let report = Report { tunnels, problems, ..Report::default() };
        Vec::from_iter(compare(&old, &settings, &report).into_iter().map(|objection| objection.subject))
    };
    let (up, failed) = (|| tunnel(TunnelState::Up, None), || tunnel(TunnelState::Failed, Some("its port is in use")));
    assert_eq!(subjects(up(), vec![], vec![]), [Subject::Undecided]);
    assert_eq!(subjects(up(), vec![], vec!["it is forbidden".into()]), [Subject::Tunnels]);
    assert_eq!(subjects(up(), failed(), vec![]), [Subject::Tunnels]);
    assert!(subjects(up(), tunnel(TunnelState::Standby, None), vec![]).is_empty());
    assert!(subjects(failed(), failed(), vec![]).is_empty());
}
