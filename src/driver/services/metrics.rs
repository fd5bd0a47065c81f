//! The Services' metrics. None has a sample for each Service, as they may be thousands.

use super::status::ServicesStatus;
use crate::daemon::metrics::Page;
use crate::services::PoolReport;

impl ServicesStatus {
    pub fn add_metrics(&self, page: &mut Page) {
        let gauges = [
            ("vipd_services", "Services that are vipd's to serve", self.count),
            ("vipd_services_with_problems", "Services whose owners must put something right", self.with_problems),
            ("vipd_services_addresses_held", "Addresses that this node announces", self.held),
            ("vipd_services_nodes", "Nodes that share the addresses on the link", self.nodes.len()),
            ("vipd_services_settled", "1 if no address is on its way anywhere", self.settled.into()),
            ("vipd_services_leading", "1 if this node writes to Services", self.leading.into()),
            ("vipd_services_drained", "1 if this node is drained", self.drained.into()),
            ("vipd_services_api_up", "1 if the API answers", (self.server.is_some() && self.trouble.is_none()).into()),
            ("vipd_services_problems", "Problems of this node that vipd status lists", self.problems.len()),
        ];
        for (name, help, value) in gauges {
            page.gauge(name, help, [(vec![], value as u64)]);
        }
        let totals = &self.counters;
        let counters = [
            ("vipd_services_gains", "Addresses that this node took", totals.gains),
            ("vipd_services_losses", "Addresses that this node released", totals.losses),
            ("vipd_services_restores", "Addresses that went missing from the link", totals.restores),
            ("vipd_services_frames_sent", "ARP and NDP frames sent", totals.frames_sent),
            ("vipd_services_datagrams_sent", "Peer datagrams sent", totals.datagrams_sent),
            ("vipd_services_datagrams_received", "Peer datagrams accepted", totals.datagrams_received),
            ("vipd_services_datagrams_refused", "Peer datagrams refused", totals.datagrams_refused),
        ];
        for (name, help, value) in counters {
            page.counter(name, help, [(vec![], value)]);
        }

        let by_pool = |value: fn(&PoolReport) -> u64| {
            self.pools.iter().map(move |pool| {
                let labels =
                    vec![("pool", pool.range.clone()), ("for_namespace", pool.namespace.clone().unwrap_or_default())];
                (labels, value(pool).min(i64::MAX as u64))
            })
        };
        page.gauge("vipd_services_pool_size", "Addresses in the pool", by_pool(|pool| pool.size));
        page.gauge("vipd_services_pool_used", "Addresses of the pool that Services have", by_pool(|pool| pool.used));
        let sessions = self.routing.iter().flat_map(|routing| &routing.sessions);
        let up = sessions.map(|session| (vec![("peer", session.peer.clone())], session.is_established().into()));
        page.gauge("vipd_services_bgp_session_up", "1 if the session is established", up);
    }
}
