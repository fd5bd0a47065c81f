//! Prometheus metrics, made afresh for each scrape from what `vipd status` shows.

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::openstack::Pair;
use super::parts::ProcessStatus;
use super::routing::SessionStatus;
use super::running::Roster;
use super::status::{GroupStatus, Instance, Ready, Role};
use crate::base::logging;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;
/// A name, its help, and its value for a group that has one.
type Metric = (&'static str, &'static str, fn(&GroupStatus) -> Option<u64>);

const GAUGES: &[Metric] = &[
    ("vipd_holder", "1 if this node holds the VIP", |group| Some((group.role == Role::Holder).into())),
    ("vipd_holder_known", "1 if this node knows of a holder", |group| Some(group.holder.is_some().into())),
    ("vipd_exclusive", "1 if only one node should hold the VIP", |group| {
        Some(group.routing.as_ref().is_none_or(|routing| routing.elect).into())
    }),
    ("vipd_ready", "1 if this node is ready", |group| Some((group.nodes.first()?.ready == Ready::Yes).into())),
    ("vipd_drained", "1 if this node is drained", |group| Some(group.nodes.first()?.drained.into())),
    ("vipd_peers", "Other nodes that are being heard", |group| {
        Some(group.nodes.iter().filter(|node| !node.this_node && node.role != Role::Silent).count() as u64)
    }),
    ("vipd_problems", "Problems that vipd status lists", |group| Some(group.problems.len() as u64)),
    ("vipd_store_up", "1 if the store answers", |group| Some(group.store.as_ref()?.answers.into())),
    ("vipd_lease_held", "1 if the store names this node", |group| Some(group.store.as_ref()?.names_this_node.into())),
    ("vipd_openstack_up", "1 if Neutron answers", |group| {
        Some(group.openstack.as_ref().filter(|cloud| cloud.has_credentials)?.answers.into())
    }),
    ("vipd_openstack_paired", "1 if this node's port allows the VIP", |group| {
        let pair = group.openstack.as_ref()?.pair;
        (pair != Pair::Unknown).then_some((pair == Pair::Present).into())
    }),
];

const COUNTERS: &[Metric] = &[
    ("vipd_gains", "Times this node became the holder", |group| Some(group.counters.gains)),
    ("vipd_losses", "Times this node stopped being the holder", |group| Some(group.counters.losses)),
    ("vipd_conflicts", "Times another host answered for the VIP", |group| Some(group.counters.conflicts)),
    ("vipd_restores", "Times a removed VIP was put back", |group| Some(group.counters.restores)),
    ("vipd_failed_checks", "Checks that did not pass", |group| Some(group.counters.failed_checks)),
    ("vipd_frames_sent", "ARP and NDP frames sent", |group| Some(group.counters.frames_sent)),
    ("vipd_datagrams_sent", "Peer datagrams sent", |group| Some(group.counters.datagrams_sent)),
    ("vipd_datagrams_received", "Peer datagrams accepted", |group| Some(group.counters.datagrams_received)),
    ("vipd_datagrams_refused", "Peer datagrams refused", |group| Some(group.counters.datagrams_refused)),
    ("vipd_openstack_repairs", "Changes made in OpenStack", |group| Some(group.openstack.as_ref()?.repairs)),
];

pub fn render(groups: &[GroupStatus], process: &ProcessStatus, roster: &Roster) -> String {
    let mut page = Page::default();
    let by_group = |value: fn(&GroupStatus) -> Option<u64>| {
        groups.iter().filter_map(move |group| Some((vec![("group", group.name.clone())], value(group)?)))
    };
    for (name, help, value) in GAUGES {
        page.gauge(name, help, by_group(*value));
    }
    for (name, help, value) in COUNTERS {
        page.counter(name, help, by_group(*value));
    }
    bgp(&mut page, groups);
    super::balancer::add_metrics(&mut page, groups);
    if let Some(proxy) = &process.local_proxy {
        proxy.add_metrics(&mut page);
    }
    process.services.iter().for_each(|services| services.add_metrics(&mut page));
    let spare_for = roster.spare_for.iter().map(|name| (vec![("group", name.clone())], 1));
    page.gauge("vipd_spare", "1 if this instance waits as a spare", by_group(|_| Some(0)).chain(spare_for));
    page.gauge("vipd_build_info", "The version of vipd", [(vec![("version", Instance::this().version)], 1)]);
    page.counter("vipd_log_lines_dropped", "Log lines lost to a slow reader", [(vec![], logging::dropped_lines())]);
    page.kube_vip(groups, roster);

    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = encode(&mut text, &page.0);
    text
}

fn bgp(page: &mut Page, groups: &[GroupStatus]) {
    let by_session = |value: fn(&SessionStatus) -> Option<u64>| {
        groups.iter().flat_map(move |group| {
            let sessions = group.routing.iter().flat_map(|routing| &routing.sessions);
            sessions.filter_map(move |session| {
                Some((vec![("group", group.name.clone()), ("peer", session.peer.clone())], value(session)?))
            })
        })
    };
    page.gauge(
        "vipd_bgp_session_up",
        "1 if the session is established",
        by_session(|s| Some(s.is_established().into())),
    );
    page.gauge(
        "vipd_bgp_announced",
        "VIPs that the router has been sent",
        by_session(|s| Some(s.announced.len() as u64)),
    );
    page.gauge("vipd_bfd_up", "1 if BFD is up", by_session(|s| Some((s.bfd.as_ref()? == "up").into())));
    page.counter("vipd_bgp_sessions", "Times the session was established", by_session(|s| Some(s.times_established)));
}

/// One sample for each state, by GoBGP's names for them.
fn kube_vip_session(session: &SessionStatus) -> [(Labels, u64); 7] {
    let SessionStatus { peer, port, .. } = session;
    let peer = if peer.contains(':') { format!("[{peer}]:{port}") } else { format!("{peer}:{port}") };
    let current = session.state.replace('_', "").to_uppercase();
    ["UNSPECIFIED", "IDLE", "CONNECT", "ACTIVE", "OPENSENT", "OPENCONFIRM", "ESTABLISHED"].map(|state| {
        (vec![("peer", peer.clone()), ("state", format!("SESSION_STATE_{state}"))], (state == current).into())
    })
}

#[derive(Default)]
pub struct Page(Registry);

impl Page {
    /// Those of kube-vip's metrics that are about the control plane, for dashboards that expect them.
    fn kube_vip(&mut self, groups: &[GroupStatus], roster: &Roster) {
        let mut sessions = Vec::new();
        let (mut leaders, mut gains, mut builds) = (Vec::new(), Vec::new(), Vec::new());
        for running in &roster.running {
            let status = groups.iter().find(|group| group.name == running.settings.name);
            let (Some(status), Some(lease)) = (status, &running.settings.kube_vip_metrics) else { continue };
            let (node, lease) = (("node", running.node_name.clone()), ("lease_name", lease.clone()));
            leaders.push((vec![lease.clone(), node.clone()], (status.role == Role::Holder).into()));
            sessions.extend(status.routing.iter().flat_map(|routing| &routing.sessions).flat_map(kube_vip_session));
            gains.push((vec![lease], status.counters.gains));
            builds.push((vec![("build", "vipd".into()), node, ("version", Instance::this().version)], 1));
        }
        if !leaders.is_empty() {
            self.gauge("kube_vip_manager_bgp_session_info", "1 for the state that the session is in", sessions);
            self.gauge("kube_vip_is_leader", "The same as vipd_holder", leaders);
            self.counter("kube_vip_leader_election_transitions", "The same as vipd_gains_total", gains);
            self.gauge("kube_vip_build_info", "The same as vipd_build_info", builds);
        }
    }

    pub fn gauge(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).set(value as i64);
        }
        self.0.register(name, help, family);
    }

    pub fn counter(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}
