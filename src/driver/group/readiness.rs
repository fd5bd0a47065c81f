//! Tells the election how ready this node is: by its check, its balancer, and what is known of its OpenStack pair.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::mail::{Checked, Mail};
use crate::config::{Check, CheckTarget};
use crate::driver::Mailbox;
use crate::election::Outcome;
use crate::health;
use crate::openstack::{CloudState, Pairing};
use crate::proxy::balancer;

/// How often a node without a check says how its pair is.
const PAIR_EVERY: Duration = Duration::from_secs(1);

pub async fn report(
    check: Option<Check>,
    cloud: Option<watch::Receiver<CloudState>>,
    balancer: Option<balancer::Handle>,
    mailbox: Mailbox<Mail>,
) {
    match (check, cloud) {
        (Some(check), cloud) => {
            let balancer = balancer.filter(|_| matches!(check.target, CheckTarget::Readyz(_)));
            let tell = move |outcome, why: &str| {
                let handicap = cloud.as_ref().and_then(|cloud| cloud.borrow().missing_pair());
                let for_a_holder =
                    result_for_balancing_holder(outcome, why, balancer.as_ref()).map(|it| worse(it, handicap.clone()));
                mailbox
                    .post(Mail::Check(Checked { outcome: worse((outcome, why.to_owned()), handicap), for_a_holder }));
            };
            health::run(check, tell).await;
        }
        (None, Some(mut cloud)) => {
            // Such a node is ready until it is told otherwise.
            if cloud.wait_for(|known| known.missing_pair().is_some()).await.is_err() {
                return;
            }
            loop {
                let passed = (Outcome::Passed, "this node's OpenStack port no longer lacks a pair".to_owned());
                let outcome = worse(passed, cloud.borrow().missing_pair());
                mailbox.post(Mail::Check(Checked { outcome, for_a_holder: None }));
                sleep(PAIR_EVERY).await;
            }
        }
        (None, None) => {}
    }
}

/// A holder whose clients the balancer serves stays, as a move would end their connections to healthy servers too.
fn result_for_balancing_holder(
    outcome: Outcome,
    why: &str,
    balancer: Option<&balancer::Handle>,
) -> Option<(Outcome, String)> {
    let stays = outcome != Outcome::Passed && balancer?.stands_in();
    stays.then(|| (Outcome::Passed, format!("the balancer has other API servers, though {why}")))
}

/// A CIDR is enough for every driver but OVN, so it ranks between ready and failed.
fn worse(checked: (Outcome, String), handicap: Option<(Pairing, String)>) -> (Outcome, String) {
    match (checked.0, handicap) {
        (_, Some((Pairing::Missing, why))) => (Outcome::Down, why),
        (Outcome::Passed, Some((Pairing::Cidr, why))) => (Outcome::Unauthorised, why),
        _ => checked,
    }
}
