//! Prometheus metrics, built for each scrape from what `vipd status` shows.

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::{
    DhcpStatus, GroupStatus, Instance, LocalProxyStatus, Pair, ProcessStatus, Ready, RelayStatus, Role, ServerStatus,
    ServicesStatus, SessionStatus,
};
use crate::base::logging;
use crate::clients;
use crate::config::Group;
use crate::proxy::Health;
use crate::services::PoolReport;
use crate::wireguard::TunnelState;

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
    ("vipd_check_required", "1 with --check-required", |group| Some(group.check_required.into())),
    ("vipd_witness", "1 with --witness", |group| Some(group.witness.into())),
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

/// `settings` are those of `groups`, in the same order. `spare_for` names the groups for which this instance is a spare.
pub fn render(groups: &[GroupStatus], settings: &[&Group], process: &ProcessStatus, spare_for: &[String]) -> String {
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
    let clients = groups.iter().map(|group| (vec![("group", group.name.clone())], group.clients));
    idle_clients(&mut page, "vipd", &Vec::from_iter(clients));
    bgp(&mut page, groups);
    balancers(&mut page, groups);
    if let Some(proxy) = &process.local_proxy {
        local_proxy(&mut page, proxy);
    }
    dhcp(&mut page, &process.dhcp);
    process.services.iter().for_each(|status| services(&mut page, status));
    if let Some(super::WireGuardStatus { tunnels, problems }) = &process.wireguard {
        let is_up = tunnels.iter().map(|it| (vec![("tunnel", it.name.clone())], (it.state == TunnelState::Up).into()));
        page.gauge("vipd_wireguard_up", "1 if this node holds the tunnel and its peer answers", is_up);
        page.gauge("vipd_wireguard_problems", "Problems with the tunnels", [(vec![], problems.len() as u64)]);
    }
    let spare_for = spare_for.iter().map(|name| (vec![("group", name.clone())], 1));
    page.gauge("vipd_spare", "1 if this instance waits as a spare", by_group(|_| Some(0)).chain(spare_for));
    page.gauge("vipd_reload_failed", "1 if the last reload failed", [(vec![], process.reload_error.is_some().into())]);
    let problems = groups.iter().map(|it| &it.problems).chain(process.services.iter().map(|it| &it.problems));
    let keys_differ = problems.flatten().any(|problem| problem.is_key_mismatch());
    page.gauge("vipd_key_mismatch", "1 if this node and a peer have different keys", [(vec![], keys_differ.into())]);
    page.gauge("vipd_build_info", "The version of vipd", [(vec![("version", Instance::this().version)], 1)]);
    page.counter("vipd_log_lines_dropped", "Log lines lost to a slow reader", [(vec![], logging::dropped_lines())]);
    kube_vip(&mut page, groups, settings);

    let mut text = String::new();
    // Writing to a String cannot fail.
    let _ = encode(&mut text, &page.0);
    text
}

fn idle_clients(page: &mut Page, prefix: &str, counts: &[(Labels, clients::Counts)]) {
    let each = |value: fn(&clients::Counts) -> u64| counts.iter().map(move |(labels, it)| (labels.clone(), value(it)));
    let name = |name| format!("{prefix}_clients_{name}");
    page.gauge(&name("local"), "TCP connections to the addresses that this node holds", each(|it| it.local));
    page.gauge(&name("replicated"), "TCP connections that other nodes have listed", each(|it| it.replicated));
    page.counter(&name("woken"), "TCP connections whose clients this node woke", each(|it| it.woken_total));
    page.counter(&name("dropped"), "TCP connections left out by a limit", each(|it| it.dropped_total));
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

fn dhcp(page: &mut Page, leases: &[DhcpStatus]) {
    let each = |value: fn(&DhcpStatus) -> u64| {
        leases.iter().map(move |it| (vec![("group", it.group.clone()), ("family", it.family.clone())], value(it)))
    };
    if !leases.is_empty() {
        page.gauge("vipd_dhcp_lease_seconds", "Time left of the lease, or 0 with none", each(|it| it.seconds_left));
        page.gauge("vipd_dhcp_failing", "1 if no server gives or renews it", each(|it| it.problem.is_some().into()));
    }
}

fn balancers(page: &mut Page, groups: &[GroupStatus]) {
    let all = groups.iter().filter_map(|group| Some((vec![("group", group.name.clone())], group.balancer.as_ref()?)));
    if all.clone().next().is_some() {
        let active = all.clone().map(|(labels, balancer)| (labels, balancer.active.into()));
        page.gauge("vipd_balancer_active", "1 if this node spreads connections when it holds", active);
        relays(page, "vipd_balancer", &Vec::from_iter(all.map(|(labels, balancer)| (labels, &balancer.relay))));
    }
}

fn local_proxy(page: &mut Page, LocalProxyStatus { listening, relay, .. }: &LocalProxyStatus) {
    page.gauge("vipd_local_proxy_listening", "1 if the proxy has its port", [(vec![], (*listening).into())]);
    let discovering = [(vec![], relay.discovery_error.is_none().into())];
    page.gauge("vipd_local_proxy_discovering", "1 if the cluster's list of servers can be read", discovering);
    relays(page, "vipd_local_proxy", &[(vec![], relay)]);
    let bytes = [("servers", relay.counters.bytes_to_servers), ("clients", relay.counters.bytes_to_clients)];
    page.counter(
        "vipd_local_proxy_bytes",
        "Bytes passed on",
        bytes.map(|(to, count)| (vec![("to", to.into())], count)),
    );
}

/// The metrics that the local proxy and the balancers have in common.
fn relays(page: &mut Page, prefix: &str, relays: &[(Labels, &RelayStatus)]) {
    let name = |rest: &str| format!("{prefix}_{rest}");
    let each = |value: fn(&RelayStatus) -> u64| relays.iter().map(move |(labels, it)| (labels.clone(), value(it)));
    page.gauge(&name("ready_servers"), "API servers that are ready", each(|it| it.ready_servers() as u64));
    page.gauge(&name("connections"), "Open connections", each(|it| it.connections as u64));
    page.gauge(&name("max_connections"), "The most that may be open", each(|it| it.max_connections as u64));
    page.counter(&name("accepted"), "Connections accepted", each(|it| it.counters.accepted));
    page.counter(&name("rejected"), "Connections reset because too many were open", each(|it| it.counters.rejected));
    page.counter(&name("failed"), "Connections that reached no server", each(|it| it.counters.failed));
    page.counter(&name("retries"), "Times that a connection went on to another server", each(|it| it.counters.retries));
    page.counter(&name("cut"), "Connections reset because their server was dead", each(|it| it.counters.cut));

    let by_server = |value: fn(&ServerStatus) -> u64| {
        let servers = relays.iter().flat_map(|(labels, it)| it.servers.iter().map(move |server| (labels, server)));
        servers.map(move |(labels, it)| ([&labels[..], &[("server", it.address.clone())]].concat(), value(it)))
    };
    page.gauge(&name("server_ready"), "1 if it is ready", by_server(|it| (it.health == Health::Ready).into()));
    page.gauge(&name("server_connections"), "Open connections to it", by_server(|it| it.connections as u64));
}

/// No metric has a sample for each Service, as there may be thousands.
fn services(page: &mut Page, status: &ServicesStatus) {
    let gauges = [
        ("vipd_services", "Services that are vipd's to serve", status.count),
        ("vipd_services_with_problems", "Services that are not served as they ask", status.with_problems),
        ("vipd_services_addresses_held", "Addresses that this node announces", status.held),
        ("vipd_services_nodes", "Nodes that share the addresses on the link", status.nodes.len()),
        ("vipd_services_settled", "1 if no address is moving", status.settled.into()),
        ("vipd_services_leading", "1 if this node writes to Services", status.leading.into()),
        ("vipd_services_drained", "1 if this node is drained", status.drained.into()),
        ("vipd_services_unfit", "1 if this Node is unfit to announce", status.unfit.is_some().into()),
        ("vipd_services_api_up", "1 if the API answers", (status.server.is_some() && status.trouble.is_none()).into()),
        ("vipd_services_problems", "Problems of this node that vipd status lists", status.problems.len()),
    ];
    for (name, help, value) in gauges {
        page.gauge(name, help, [(vec![], value as u64)]);
    }
    let unserved = status.unserved.iter().map(|(reason, count)| (vec![("reason", reason.clone())], *count as u64));
    page.gauge("vipd_services_unserved", "Services whose condition vipd/Served is false, by its reason", unserved);
    let totals = &status.counters;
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

    idle_clients(page, "vipd_services", &[(vec![], status.clients)]);

    let by_pool = |value: fn(&PoolReport) -> u64| {
        status.pools.iter().map(move |pool| {
            let mut labels =
                vec![("pool", pool.range.clone()), ("for_namespace", pool.namespace.clone().unwrap_or_default())];
            labels.extend(pool.name.clone().map(|name| ("name", name)));
            (labels, value(pool).min(i64::MAX as u64))
        })
    };
    page.gauge("vipd_services_pool_size", "Addresses in the pool", by_pool(|pool| pool.size));
    page.gauge("vipd_services_pool_used", "Addresses of the pool that Services have", by_pool(|pool| pool.used));
    let sessions = status.routing.iter().flat_map(|routing| &routing.sessions);
    let up = sessions.map(|session| (vec![("peer", session.peer.clone())], session.is_established().into()));
    page.gauge("vipd_services_bgp_session_up", "1 if the session is established", up);
}

/// kube-vip's control-plane metrics, for dashboards that expect them.
fn kube_vip(page: &mut Page, groups: &[GroupStatus], settings: &[&Group]) {
    let mut sessions = Vec::new();
    let (mut leaders, mut gains, mut builds) = (Vec::new(), Vec::new(), Vec::new());
    for (status, settings) in groups.iter().zip(settings) {
        let (Some(lease), Some(me)) = (&settings.kube_vip_metrics, status.nodes.first()) else { continue };
        let (node, lease) = (("node", me.name.clone()), ("lease_name", lease.clone()));
        leaders.push((vec![lease.clone(), node.clone()], (status.role == Role::Holder).into()));
        sessions.extend(status.routing.iter().flat_map(|routing| &routing.sessions).flat_map(kube_vip_session));
        gains.push((vec![lease], status.counters.gains));
        builds.push((vec![("build", "vipd".into()), node, ("version", Instance::this().version)], 1));
    }
    if !leaders.is_empty() {
        page.gauge("kube_vip_manager_bgp_session_info", "1 for the state that the session is in", sessions);
        page.gauge("kube_vip_is_leader", "The same as vipd_holder", leaders);
        page.counter("kube_vip_leader_election_transitions", "The same as vipd_gains_total", gains);
        page.gauge("kube_vip_build_info", "The same as vipd_build_info", builds);
    }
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
struct Page(Registry);

impl Page {
    fn gauge(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).set(value as i64);
        }
        self.0.register(name, help, family);
    }

    fn counter(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}
