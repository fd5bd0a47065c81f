//! Tells the cache which addresses this node really routes, and why not the others.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::notice::Notice;
use super::running::Context;
use crate::base::BootTime;
use crate::driver::Routing;
use crate::services::{Fitness, Observation};

/// The sessions have sent a changed route by then.
const AFTER_A_CHANGE: Duration = Duration::from_millis(100);
/// A session that opens or ends does not wake the Services' thread.
const AT_REST: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct RouteReports {
    /// The obstacle that the cache last heard of for each address.
    told: BTreeMap<IpAddr, Option<&'static str>>,
    pub due: BootTime,
}

impl RouteReports {
    pub fn note_change(&mut self, address: IpAddr, now: BootTime) {
        self.told.remove(&address);
        self.report_soon(now);
    }

    pub fn report_soon(&mut self, now: BootTime) {
        self.due = self.due.min(now + AFTER_A_CHANGE);
    }

    /// `has_route` says whether the speaker or the table was given the address. `is_bgp` says which of them it is.
    pub fn report(
        &mut self,
        cx: &Context,
        now: BootTime,
        routing: &Routing,
        is_bgp: bool,
        has_route: impl Fn(IpAddr) -> bool,
    ) {
        self.due = now + AT_REST;
        let obstacle = |address| match has_route(address) {
            false if cx.drained => Some("it is drained"),
            false if cx.log.refusal(address).is_some() => Some("it cannot add the address"),
            false if cx.fitness != Fitness::Fit => Some("its Node is unfit"),
            false => Some("it is not eligible"),
            true if routing.error.is_some() => Some("its kernel refuses the route"),
            true if is_bgp && !routing.sessions.iter().any(|peer| peer.session.announces(address)) => {
                Some("it has no BGP session that carries the route")
            }
            true => None,
        };
        let mut observations = Vec::new();
        for address in cx.routed() {
            let obstacle = obstacle(address);
            if self.told.insert(address, obstacle) != Some(obstacle) {
                observations.push(Observation::Route { address, obstacle });
            }
        }
        if !observations.is_empty() {
            let _ = cx.notices.send(Notice::Observed(observations));
        }
    }
}
