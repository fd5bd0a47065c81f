//! Tells the election how ready this node is: by its checks, its balancer, its OpenStack pair and its tunnels.

use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::sleep;

use super::Handover;
use super::mail::{Checked, Mail};
use crate::config::{Check, Command};
use crate::driver::Mailbox;
use crate::election::Outcome;
use crate::health::{self, CheckState, History};
use crate::http::status::CheckResult;
use crate::openstack::{CloudState, Pairing};
use crate::proxy::balancer;
use crate::{scripts, wireguard};

/// How often a node without a check says whether it has a handicap.
const REPORT_EVERY: Duration = Duration::from_secs(1);
/// How often the commands are verified while all can run, and while one cannot.
const VERIFY_EVERY: Duration = Duration::from_secs(60);
const VERIFY_AGAIN_AFTER: Duration = Duration::from_secs(2);

/// What can make a node unready although its checks pass.
pub struct Handicaps {
    pub cloud: Option<watch::Receiver<CloudState>>,
    pub tunnels: watch::Receiver<wireguard::Report>,
    pub vips: Vec<IpAddr>,
}

impl Handicaps {
    /// A pair that is a CIDR is enough for every driver but OVN, so it ranks between ready and failed.
    fn worst(&self) -> Option<CheckResult> {
        let of_tunnel = self.tunnels.borrow().obstacle(&self.vips);
        of_tunnel.map(|why| CheckResult::new(Outcome::Down, why)).or_else(|| {
            match self.cloud.as_ref()?.borrow().missing_pair()? {
                (Pairing::Missing, why) => Some(CheckResult::new(Outcome::Down, why)),
                (Pairing::Cidr, why) => Some(CheckResult::new(Outcome::Unauthorised, why)),
                _ => None,
            }
        })
    }

    async fn wait_for_one(&mut self) {
        while self.worst().is_none() {
            tokio::select! {
                Some(Ok(())) = async { Some(self.cloud.as_mut()?.changed().await) } => {}
                Ok(()) = self.tunnels.changed() => {}
                else => std::future::pending().await,
            }
        }
    }
}

/// Whether the group started with the VIP, from a restart in place or to adopt it.
async fn started_with_vip(handover: Handover, mailbox: &Mailbox<Mail>) -> bool {
    let (reply, snapshot) = oneshot::channel();
    mailbox.post(Mail::Snapshot(reply));
    handover.holder_state.is_some() || snapshot.await.is_ok_and(|snapshot| snapshot.has_a_vip)
}

pub async fn report(
    mut checks: Vec<Check>,
    handover: Handover,
    history: History,
    mut handicaps: Handicaps,
    balancer: Option<balancer::Handle>,
    mailbox: Mailbox<Mail>,
) {
    // A node that has the VIP has passed its checks before, and would lose the VIP while it waited for `rise`.
    if checks.iter().any(|check| check.thresholds.starts_failed) && started_with_vip(handover, &mailbox).await {
        checks.iter_mut().for_each(|check| check.thresholds.starts_failed = false);
    }
    if !checks.is_empty() {
        let tell = move |checks: &[CheckState], has_failed| {
            let handicap = handicaps.worst();
            let for_a_holder = balancer.as_ref().and_then(|balancer| result_for_balancing_holder(checks, balancer));
            mailbox.post(Mail::Check(Checked {
                for_a_holder: for_a_holder.map(|result| worse(result, handicap.clone())),
                has_failed: has_failed || handicap.is_some(),
                result: worse(health::worst(checks), handicap),
                checks: checks.to_vec(),
            }));
        };
        return health::run(checks, history, tell).await;
    }
    // Such a node is ready until it is told otherwise.
    handicaps.wait_for_one().await;
    loop {
        let passed = CheckResult::new(Outcome::Passed, "this node can receive the VIP's traffic again");
        let result = worse(passed, handicaps.worst());
        let has_failed = result.outcome != Outcome::Passed;
        mailbox.post(Mail::Check(Checked { result, for_a_holder: None, has_failed, checks: Vec::new() }));
        sleep(REPORT_EVERY).await;
    }
}

/// A holder whose clients the balancer serves stays, as a move would end their connections to healthy servers too.
fn result_for_balancing_holder(checks: &[CheckState], balancer: &balancer::Handle) -> Option<CheckResult> {
    let readyz = health::worst(checks.iter().filter(|check| check.is_local_readyz));
    let others = health::worst(checks.iter().filter(|check| !check.is_local_readyz));
    (readyz.outcome != Outcome::Passed && balancer.stands_in()).then(|| match others.outcome {
        Outcome::Passed => {
            CheckResult::new(Outcome::Passed, format!("the balancer has other API servers, though {}", readyz.reason))
        }
        _ => others,
    })
}

fn worse(result: CheckResult, handicap: Option<CheckResult>) -> CheckResult {
    handicap.filter(|it| it.outcome == Outcome::Down || result.outcome == Outcome::Passed).unwrap_or(result)
}

/// Reports the commands that cannot run, so that a hook's mistake shows before the day on which it is needed.
pub async fn verify_commands(commands: Vec<Command>, mailbox: Mailbox<Mail>) {
    if commands.is_empty() {
        return;
    }
    loop {
        let mut obstacles = Vec::new();
        for command in &commands {
            obstacles.extend(scripts::obstacle(command).await.filter(|obstacle| !obstacles.contains(obstacle)));
        }
        let pause = if obstacles.is_empty() { VERIFY_EVERY } else { VERIFY_AGAIN_AFTER };
        mailbox.post(Mail::CommandObstacles(obstacles));
        sleep(pause).await;
    }
}
