//! The election on OVN, with port security on, as a client behind the router sees it.

mod failover;
mod guide;
mod upgrade;
mod with_the_api;

use std::time::Duration;

use crate::lab::{Host, secs, wait_for_within};

/// Far longer than OVN takes to follow an announcement, but shorter than the gaps between a settled holder's routine
/// ones, which would hide a binding that was left on the wrong server.
const PROMPTLY: Duration = secs(4);

/// Runs `vipd openstack`, which must succeed. Every scenario shares Neutron's one worker, so on a busy machine a
/// request can outlast vipd's deadline. The commands are idempotent, and a user would run them again too.
#[track_caller]
fn openstack(host: &Host, words: &str) -> String {
    let attempt = || {
        let finished = host.vipd(["openstack"].into_iter().chain(words.split(' ')));
        (!finished.stderr.contains("did not answer in")).then_some(finished)
    };
    wait_for_within(secs(300), "Neutron answers in time", attempt).expect_success()
}
