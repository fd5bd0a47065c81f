//! A group's status for people: the answer first, then the reasons.

use crate::base::list_some;
use crate::cli::style::{BAD, BOLD, DIM, Fields, GOOD, PLAIN, Styled, WARNING, sections, styled, table};
use crate::status::{
    BalancerStatus, CheckStatus, GroupStatus, Holder, Instance, LastMove, NodeStatus, OpenStackStatus, Pair, Ready,
    Role, RoutingStatus, SessionStatus, StoreStatus,
};

/// The JSON has all of a group's VIPs.
const SHOWN: usize = 8;

pub fn render(group: &GroupStatus) -> String {
    let servers = group.balancer.as_ref().map(|balancer| super::local_proxy::servers(&balancer.relay.servers));
    sections([format!("{}\n", headline(group)), details(group), nodes(group), servers.unwrap_or_default()])
}

fn headline(group: &GroupStatus) -> Styled {
    let vips: Vec<String> = group.vips.iter().map(ToString::to_string).collect();
    let subject = match &vips[..] {
        _ if !vips.contains(&group.name) => format!("{} ({}) is", group.name, list_some(&vips, SHOWN)),
        [vip] => format!("{vip} is"),
        [_, _] => format!("{} are", vips.join(" and ")),
        _ => format!("{} are", list_some(&vips, SHOWN)),
    };
    let link = group.link.as_ref().map(|link| format!(" on {link}")).unwrap_or_default();
    match (&group.holder, &group.routing) {
        (None, None) => styled(format!("{subject} held by no vipd{link}"), BAD.bold()),
        (Some(holder), None) => {
            let this = if holder.this_node { " (this node)" } else { "" };
            styled(format!("{subject} held by {}{this}{link}, for {}", holder.name, age(holder.for_seconds)), BOLD)
        }
        // A routed node knows only what it announces itself.
        (None, Some(_)) => styled(format!("{subject} not announced by this node"), WARNING.bold()),
        (Some(holder), Some(routing)) => routed_headline(&subject, holder, routing),
    }
}

fn routed_headline(subject: &str, Holder { name, for_seconds, .. }: &Holder, routing: &RoutingStatus) -> Styled {
    let announcing = routing.sessions.iter().filter(|session| !session.announced.is_empty()).count();
    let target = match (routing.table, routing.sessions.len()) {
        (Some(table), _) => format!("in table {table}"),
        _ if announcing == 0 => {
            return styled(format!("{subject} on {name} (this node), but announced to no router"), BAD.bold());
        }
        (None, 1) => "to its router".into(),
        (None, routers) => format!("to {announcing} of {routers} routers"),
    };
    styled(format!("{subject} announced by {name} (this node) {target}, for {}", age(*for_seconds)), BOLD)
}

fn session(session: &SessionStatus) -> Styled {
    let asn = session.remote_as.map(|asn| format!(" in AS {asn}")).unwrap_or_default();
    let (peer, time) = (&session.peer, age(session.for_seconds));
    if !session.is_established() {
        return styled(format!("{peer}{asn}: down for {time} ({})", session.state), WARNING);
    }
    let vips = Vec::from_iter(session.announced.iter().map(ToString::to_string));
    let vips = if vips.is_empty() { "nothing".into() } else { list_some(&vips, SHOWN) };
    let bfd = session.bfd.as_ref().map(|state| format!(", BFD {state}")).unwrap_or_default();
    let error = session.last_error.as_ref().map(|error| format!("; last error: {error}")).unwrap_or_default();
    styled(format!("{peer}{asn}: established for {time}{bfd}, announcing {vips}{error}"), PLAIN)
}

fn details(group: &GroupStatus) -> String {
    let how = match (&group.store, group.require.as_deref()) {
        _ if group.routing.as_ref().is_some_and(|routing| !routing.elect) => "no: every ready node announces",
        _ if group.routing.is_some() => "by the lease, once it has answered",
        (_, Some("quorum")) => "by a majority of the peers",
        (Some(_), Some(_)) => "by the lease, which is required",
        (Some(store), None) if store.answers => "by the lease",
        (Some(_), None) => "on the link, as no store answers",
        (None, _) => "on the link",
    };
    let vip_stays = group.holder.is_some() && group.require.as_deref() != Some("lease");
    let mut fields = Fields::default();
    fields.add("elected", [styled(how, PLAIN)]);
    fields.add("waiting", group.waiting.iter().map(|why| styled(why, WARNING)));
    fields.add("lease", group.store.iter().map(|store| lease(store, vip_stays)));
    fields.add("bgp", group.routing.iter().flat_map(|routing| &routing.sessions).map(session));
    fields.add("openstack", group.openstack.iter().map(openstack));
    fields.add("balancer", group.balancer.iter().map(|balancer| balancing(balancer, group.role)));
    // The table of nodes says enough about a check that is alone in deciding readiness.
    let is_listed = |check: &&CheckStatus| group.checks.len() > 1 || check.weight != 0;
    fields.add("check", group.checks.iter().filter(is_listed).map(check));
    fields.add("last move", group.last_move.iter().map(last_move));
    fields.add("spare", group.spares.iter().map(spare));
    fields.add("problem", group.problems.iter().map(|problem| styled(&problem.message, BAD)));
    fields.render()
}

fn check(check: &CheckStatus) -> Styled {
    let Some(reason) = &check.reason else { return styled("no result yet", DIM) };
    let weight = if check.weight == 0 { String::new() } else { format!(", weight {:+}", check.weight) };
    let (state, style) = if check.up { ("up", PLAIN) } else { ("down", WARNING) };
    styled(format!("{state}{weight}: {reason}"), style)
}

fn last_move(last: &LastMove) -> Styled {
    styled(format!("{} {} ago: {}", last.event, age(last.seconds_ago), last.reason), PLAIN)
}

fn spare(spare: &Instance) -> Styled {
    let pid = spare.pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default();
    styled(format!("vipd {}{pid} waits to take over on this node", spare.version), PLAIN)
}

fn openstack(cloud: &OpenStackStatus) -> Styled {
    let (text, style) = match cloud.pair {
        Pair::Unknown if !cloud.has_credentials => ("not checked, as there are no credentials", PLAIN),
        Pair::Unknown => ("not checked yet", WARNING),
        Pair::Present => ("this node's port allows the VIP", PLAIN),
        Pair::Cidr => ("this node's port allows the VIP only by a CIDR", WARNING),
        Pair::Missing => ("this node's port lacks the pair", BAD),
    };
    let checked = cloud.checked_seconds_ago.filter(|_| cloud.pair != Pair::Unknown);
    let checked = checked.map(|seconds| format!(", as of {} ago", age(seconds))).unwrap_or_default();
    let repairs = if cloud.repairs > 0 { format!("; repairs: {}", cloud.repairs) } else { String::new() };
    styled(format!("{text}{checked}{repairs}"), style)
}

fn balancing(balancer: &BalancerStatus, role: Role) -> Styled {
    let (port, connections) = (balancer.port, balancer.relay.connections);
    let ready = balancer.relay.ready_servers();
    let servers = format!("{ready} ready API server{}", if ready == 1 { "" } else { "s" });
    match (&balancer.error, &balancer.relay.discovery_error) {
        _ if balancer.active && role == Role::Holder => {
            styled(format!("spreads port {port} over {servers}, {connections} open"), PLAIN)
        }
        _ if balancer.active => styled(format!("would spread port {port} over {servers}"), PLAIN),
        (Some(_), _) => styled("does not work", BAD),
        (None, Some(why)) => styled(format!("idle, as no other node's API server is ready or known: {why}"), WARNING),
        (None, None) => styled("idle, as no other node's API server is ready", PLAIN),
    }
}

fn lease(store: &StoreStatus, vip_stays: bool) -> Styled {
    let name = if store.kind == "etcd" { format!("{} in etcd", store.name) } else { store.name.clone() };
    let text = if let Some(why) = &store.trouble {
        let (time, why) = (age(store.trouble_for_seconds.unwrap_or_default()), why.trim_end_matches('.'));
        format!("{name} unreachable for {time}: {why}.{}", if vip_stays { " The VIP stays." } else { "" })
    } else if store.answers {
        let term = store.term.map(|term| format!(", term {term}")).unwrap_or_default();
        let server = store.server.as_ref().map(|server| format!(", through {server}")).unwrap_or_default();
        format!("{name} names {}{term}{server}", store.holder.as_deref().unwrap_or("nobody"))
    } else {
        format!("{name} has not answered yet")
    };
    styled(text, if store.answers { PLAIN } else { WARNING })
}

fn nodes(group: &GroupStatus) -> String {
    let mut nodes: Vec<&NodeStatus> = group.nodes.iter().collect();
    nodes.sort_by_key(|node| node.address);
    table(&["NODE", "ADDRESS", "ROLE", "PRIORITY", "READY", "HEARD"], nodes.into_iter().map(node))
}

fn node(node: &NodeStatus) -> Vec<Styled> {
    let (role, role_style) = match node.role {
        Role::Holder => ("holder", GOOD),
        Role::Claimant => ("claimant", WARNING),
        Role::Standby => ("standby", PLAIN),
        Role::Silent => ("silent", BAD),
    };
    let (ready, ready_style) = match node.ready {
        Ready::Yes => ("yes", GOOD),
        Ready::Unsure => ("unsure", WARNING),
        Ready::No => ("no", BAD),
        Ready::Unknown => ("unknown", DIM),
    };
    let heard = match node.heard_seconds_ago {
        _ if node.this_node => "-".into(),
        Some(seconds) => format!("{} ago{}", age(seconds), if node.udp == Some(false) { ", no UDP" } else { "" }),
        None => "never".into(),
    };
    vec![
        styled(&node.name, if node.this_node { BOLD } else { PLAIN }),
        styled(node.address.map_or("-".into(), |address| address.to_string()), PLAIN),
        styled(if node.drained { format!("{role}, drained") } else { role.into() }, role_style),
        styled(node.priority.map_or("-".into(), |priority| priority.to_string()), PLAIN),
        styled(node.reason.as_ref().map_or(ready.into(), |reason| format!("{ready}: {reason}")), ready_style),
        styled(heard, PLAIN),
    ]
}

fn age(seconds: f64) -> String {
    match seconds as u64 {
        0 => format!("{:.0}ms", seconds * 1000.0),
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m {}s", s / 60, s % 60),
        s @ ..86400 => format!("{}h {}m", s / 3600, s % 3600 / 60),
        s => format!("{}d {}h", s / 86400, s % 86400 / 3600),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The JSON lacks fields, and has some that a later version might add.
    #[test]
    fn the_answer_comes_first_and_control_characters_are_removed() {
        let status = json!({
            "name": "192.0.2.10", "vips": ["192.0.2.10"], "link": "eth0", "role": "holder", "later": 1,
            "holder": {"name": "cp-2", "this_node": true, "for_seconds": 11_520},
            "store": {"name": "a/b", "trouble": "127.0.0.1:6443 refused the connection", "trouble_for_seconds": 41.5},
            "nodes": [
                {"name": "cp-2", "address": "192.0.2.2", "this_node": true, "role": "holder", "ready": "no", "reason": "refused"},
                {"name": "\u{1b}[2J", "address": "192.0.2.1", "role": "standby", "ready": "yes", "heard_seconds_ago": 0.04},
                {"name": "cp-3", "address": "192.0.2.3", "role": "later", "drained": true, "priority": 7},
            ],
        });
        let screen = render(&serde_json::from_value(status).unwrap());
        let expected = "\
192.0.2.10 is held by cp-2 (this node) on eth0, for 3h 12m

  elected  on the link, as no store answers
  lease    a/b unreachable for 41s: 127.0.0.1:6443 refused the connection. The VIP stays.

  NODE   ADDRESS     ROLE              PRIORITY   READY         HEARD
   [2J   192.0.2.1   standby           -          yes           40ms ago
  cp-2   192.0.2.2   holder            -          no: refused   -
  cp-3   192.0.2.3   silent, drained   7          unknown       never
";
        assert_eq!(anstream::adapter::strip_str(&screen).to_string(), expected);
    }
}
