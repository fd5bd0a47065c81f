//! Makes one snapshot of those of the links' elections.

use crate::driver::services::Problem;
use crate::driver::services::running::Snapshot;

/// The link, the leader and the members are those of `home`. All that is counted is summed over the links.
pub fn merge(mut home: Snapshot, other: Snapshot) -> Snapshot {
    let link = other.link.unwrap_or_default();
    home.held += other.held;
    if let (Some(view), Some(theirs)) = (&mut home.view, other.view) {
        view.held += theirs.held;
        view.settled &= theirs.settled || other.waiting.is_some();
        for theirs in theirs.members {
            view.members.iter_mut().filter(|it| it.name == theirs.name).for_each(|it| it.held += theirs.held);
        }
    }
    let is_down =
        |why| Problem { kind: "refused".into(), message: format!("this node holds nothing on {link}: {why}") };
    home.problems.extend(other.waiting.map(is_down));
    let on_link = |Problem { kind, message }| Problem { kind, message: format!("on {link}: {message}") };
    home.problems.extend(other.problems.into_iter().map(on_link));

    home.counters.frames_sent += other.counters.frames_sent;
    home.counters.datagrams_sent += other.counters.datagrams_sent;
    home.counters.datagrams_received += other.counters.datagrams_received;
    home.counters.datagrams_refused += other.counters.datagrams_refused;
    home.clients = home.clients + other.clients;
    home
}
