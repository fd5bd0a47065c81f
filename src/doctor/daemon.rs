//! What a running daemon knows to be wrong: with its peers, its store, its check and its routers.

use super::{Finding, Report};
use crate::status::{GroupStatus, Problem, Ready, Role, RoutingStatus, SessionStatus};

pub const CHECK: &str = "the daemon's peers, store, check and routers";

pub fn examine(before: &GroupStatus, now: &GroupStatus, report: &mut Report) {
    report.checked(CHECK);
    let is_explained =
        report.findings.iter().any(|it| ["vip_in_use", "proxy_arp", "vrrp_master"].contains(&it.kind.as_str()));
    let mut found = findings(now);
    found.retain(|finding| !(is_explained && finding.kind == "conflict"));
    report.found_twice(&findings(before), found);
}

fn findings(status: &GroupStatus) -> Vec<Finding> {
    let name = &status.name;
    let mut found = of_problems(name, &status.problems, status.routing.as_ref());
    if status.holder.is_none() && status.routing.is_none() {
        found.push(
            Finding::new("no_holder", format!("no vipd is known to hold {name}"))
                .seen(format!("this node waits: {}", status.waiting.as_deref().unwrap_or("the election is under way")))
                .fix("Remove the cause of the wait. If a kube-vip holds the VIP during a migration, nothing is wrong."),
        );
    }
    // With `--check-required`, the check usually passes on the holder alone, as on a database's primary.
    let is_expected =
        status.witness || (status.check_required && status.role == Role::Standby && status.holder.is_some());
    if let Some(me) = status.nodes.first().filter(|me| me.ready != Ready::Yes && !is_expected) {
        found.push(
            Finding::new("not_ready", format!("this node is not ready for {name}"))
                .seen(me.reason.as_deref().unwrap_or("its check has yet to pass"))
                .fix("Repair the service or the link, or correct --check. Until then, any ready node comes first."),
        );
    }
    if let Some(store) = status.store.as_ref().filter(|store| !store.answers) {
        found.push(
            Finding::new("store_down", format!("the daemon cannot use {}", store.name))
                .seen(store.trouble.as_deref().unwrap_or("it has yet to answer"))
                .fix("Start the server, or repair the daemon's credential or its rights. vipd retries by itself."),
        );
    }
    found
}

/// Problems of one kind become one finding.
pub fn of_problems(name: &str, problems: &[Problem], routing: Option<&RoutingStatus>) -> Vec<Finding> {
    let mut found: Vec<Finding> = Vec::new();
    for finding in problems.iter().filter_map(|problem| of_problem(name, problem)) {
        match found.iter_mut().find(|known| known.summary == finding.summary) {
            Some(known) => known.evidence.extend(finding.evidence),
            None => found.push(finding),
        }
    }
    let sessions = routing.iter().flat_map(|routing| &routing.sessions);
    found.extend(sessions.filter_map(of_session));
    found
}

fn of_problem(group: &str, Problem { kind, message }: &Problem) -> Option<Finding> {
    let (summary, fix) = match kind.as_str() {
        "bgp_session" => return None,
        "conflict" => ("another host answers for the VIP", "Run `sudo vipd doctor` here to learn what that host is."),
        "receives_nothing" => (
            "a node receives nothing from the link",
            "Check that node's cable, switch port and VLAN, and any filter on traffic to it. If other nodes do not \
             report it, check the gateway too.",
        ),
        "vip_unreachable" => (
            "the network drops what a node sends from the VIP",
            "Allow the VIP as a source on that node's port: on OpenStack run `vipd openstack ensure` there, and on a \
             switch check ARP inspection and source guard. Then try the node with `vipd move NODE`.",
        ),
        "wireguard" => (
            "a tunnel does not work as it is written",
            "Remove each cause: in the tunnel's settings, on this node or at its peer.",
        ),
        "link_lost" => (
            "a node cannot serve some of the VIPs",
            "Run `vipd doctor` on that node. If its links are up, check their cables, switch ports and VLANs. If every \
             node reports it, they do not hear each other on that link, and no other host there answers.",
        ),
        "echo_blocked" => (
            "ICMP echo is blocked between peers on different subnets",
            "Let ICMP echo requests and replies pass between the nodes, in firewalls and security groups.",
        ),
        "no_own_address" => (
            "this node has no address for peer UDP",
            "Give every node an IPv4 address on some link that they share. It need not be the VIP's link.",
        ),
        "udp_blocked" | "no_udp" => (
            "peer UDP is blocked",
            "Let UDP to --peer-port (7446 by default) pass between the nodes, both ways, in firewalls and security \
             groups. Check that every node has the same port.",
        ),
        "settings_differ" => {
            ("nodes disagree on settings", "Compare `vipd run --dry-run` on both nodes, and give all the same.")
        }
        "reload_pending" => {
            ("a reload waits for other nodes", "Give every node the same VIPs, and run `vipd reload` on each.")
        }
        "wrong_key" | "peer_has_no_key" | "no_key_here" => (
            "nodes disagree on the key",
            "Give every node the same --key-file, and compare them with sha256sum. If a file has changed since its \
             daemon started, run `vipd reload` there.",
        ),
        "not_listed" => ("a node is missing from --peers", "Add it on every node, or stop its vipd."),
        "not_on_link" => ("a peer's datagrams cross a router", "Give every node the same --key-file."),
        "same_name" => ("two nodes have one name", "Give each its own host name, or its own --node-name."),
        "no_node" => (
            "the cluster has no Node of this daemon's name",
            "Set --node-name to the name in `kubectl get nodes`. Until then this node gets no Service whose \
             externalTrafficPolicy is Local. If the Node was deleted, restart its kubelet or stop vipd.",
        ),
        "wrong_node" => (
            "the Node of this daemon's name is another machine",
            "Set --node-name to this machine's name in `kubectl get nodes -o wide`. If the name is right, correct the \
             kubelet's --node-ip.",
        ),
        "node_not_ready" => (
            "the cluster reports a fault on this Node",
            "See its conditions in `kubectl describe node`, and repair the kubelet or the CNI. `vipd drain` moves the \
             addresses away meanwhile.",
        ),
        "config_map" => (
            "the ConfigMap of the pools is not in force",
            "Correct or create it. If it may not be read, apply the output of `vipd manifest rbac` with --config-map.",
        ),
        "pools_differ" => (
            "nodes have different pools",
            "Give every node the same --pool, --pools and --config-map. During a rollout this passes by itself.",
        ),
        "outside_pools" => (
            "Services have addresses that are in no pool",
            "Add a pool that has them, with `auto-assign: false` if it is to give out no more. Or move each Service \
             with the annotation vipd/pool.",
        ),
        "pool_without_nodes" => (
            "no node may announce a pool",
            "Label the Nodes, or correct the pool's node-selector. vipd's role must allow Nodes to be listed.",
        ),
        "pool_outside_subnets" => (
            "a pool lies outside the nodes' subnets, so hosts on their links may not reach it",
            "Correct the pool's addresses. If a router sends them to a link, name that in the pool's `interfaces`.",
        ),
        "peer_port" => ("the peer port is not open", "Stop the program that has it, or set --peer-port on every node."),
        "bgp_peer" => {
            ("a router in the ConfigMap is not dialled", "Correct the Secret, or the peer's entry in bgp-peers.")
        }
        "bgp_family" => {
            ("a router cannot be told of a VIP", "Enable that family on the router, or set --bgp-next-hop.")
        }
        "bfd" => ("BFD cannot run", "Stop any other BFD daemon on this node, or remove --bfd."),
        "kernel_refused" => ("the kernel refuses the address or the route", "Check --interface and --route-table."),
        "service_unreachable" => (
            "a node cannot be reached at a Service's address",
            "Let that node's port send from the Services' addresses, then run `vipd move --rebalance`.",
        ),
        "subnets_unknown" => (
            "nodes on different subnets cannot learn of each other",
            "Apply what `vipd manifest rbac` prints for the same flags. It allows the Lease that ends in -subnets.",
        ),
        "held_in_two_subnets" => (
            "an address may be held in two subnets",
            "Give its pool `announce: bgp`, or a node-selector that matches the Nodes of one subnet. If its nodes all \
             lie in this subnet, check that each runs vipd and has peer UDP.",
        ),
        "all_answer" => ("every node answers for an address", "Set `ipvs.strictARP: true` for kube-proxy."),
        "refused" => ("this node cannot hold an address", "Give the Service another, or correct --services-interface."),
        "command" => return Some(of_command(group, message)),
        "balancer" => ("connections are not being spread", "Remove the cause. vipd then starts to balance by itself."),
        "openstack_api" => {
            ("the daemon cannot use OpenStack", "Repair its credentials, or its way to the cloud's API.")
        }
        "openstack_drift" => {
            ("the cloud is not as the VIP needs it", "Run `vipd openstack ensure` with the same VIPs.")
        }
        _ => ("the daemon has a problem", "See `vipd status` and the daemon's log."),
    };
    Some(Finding::new(kind, format!("{summary} ({group})")).seen(message).fix(fix))
}

pub fn of_command(group: &str, obstacle: &str) -> Finding {
    Finding::new("command", format!("a check or a hook cannot run ({group})"))
        .seen(obstacle)
        .fix("Correct the file or the setting. A changed setting needs `vipd reload`.")
}

fn of_session(session: &SessionStatus) -> Option<Finding> {
    let SessionStatus { peer, port, state, for_seconds, last_error, .. } = session;
    if session.is_established() {
        let bfd = session.bfd.as_ref().filter(|bfd| *bfd != "up")?;
        return Some(
            Finding::new("bfd", format!("BFD with {peer} is not up"))
                .seen(format!("the BGP session is established, and BFD is {bfd}"))
                .fix("Enable BFD for this node on the router, and let UDP 3784 pass (4784 for multihop)."),
        );
    }
    let mut finding = Finding::new("bgp_session", format!("the BGP session with {peer} is down"))
        .seen(format!("its state is {state}, and it has been down for {for_seconds:.0}s"))
        .fix(format!(
            "Check that the router has this node as a neighbour, with the same AS numbers and password, \
             that TCP {port} passes, and that the CNI does not have this node's session."
        ));
    finding.evidence.extend(last_error.clone());
    Some(finding)
}
