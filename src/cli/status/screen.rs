//! A group's status for people: the answer first, then the reasons.

use anstyle::{AnsiColor, Style};

use crate::status::{
    BalancerStatus, GroupStatus, NodeStatus, OpenStackStatus, Pair, Ready, Role, RoutingStatus, SessionStatus,
    StoreStatus,
};

pub(super) const PLAIN: Style = Style::new();
pub(super) const BOLD: Style = Style::new().bold();
pub(super) const DIM: Style = Style::new().dimmed();
pub(super) const GOOD: Style = AnsiColor::Green.on_default();
pub(super) const WORRYING: Style = AnsiColor::Yellow.on_default();
pub(super) const BAD: Style = AnsiColor::Red.on_default();

pub(super) type Cell = (String, Style);

pub fn render(groups: &[GroupStatus]) -> String {
    let one = |group: &GroupStatus| {
        let servers = group.balancer.as_ref().map(|balancer| super::local_proxy::servers(&balancer.relay.servers));
        let parts = [headline(group), table(reasons(group), 2), table(nodes(group), 3)];
        parts.into_iter().chain(servers).collect::<Vec<_>>().join("\n")
    };
    groups.iter().map(one).collect::<Vec<_>>().join("\n")
}

fn headline(group: &GroupStatus) -> String {
    let vips: Vec<String> = group.vips.iter().map(ToString::to_string).collect();
    let (subject, verb) = match &vips[..] {
        _ if !vips.contains(&group.name) => (format!("{} ({})", group.name, vips.join(", ")), "is"),
        [vip] => (vip.clone(), "is"),
        _ => (vips.join(" and "), "are"),
    };
    let link = group.link.as_ref().map(|link| format!(" on {link}")).unwrap_or_default();
    let (text, style) = match &group.holder {
        _ if let Some(routing) = &group.routing => {
            let (text, style) = announcement(group, routing);
            (format!("{subject} {verb} {text}"), style)
        }
        Some(holder) => {
            let this = if holder.this_node { " (this node)" } else { "" };
            (format!("{subject} {verb} held by {}{this}{link}, for {}", holder.name, age(holder.for_seconds)), BOLD)
        }
        None => (format!("{subject} {verb} held by no vipd{link}"), BAD.bold()),
    };
    format!("{style}{}{style:#}\n", printable(&text))
}

/// A routed node knows only what it announces itself.
fn announcement(group: &GroupStatus, routing: &RoutingStatus) -> Cell {
    let Some(holder) = &group.holder else { return ("not announced by this node".into(), WORRYING.bold()) };
    let told = routing.sessions.iter().filter(|session| !session.announced.is_empty()).count();
    let place = match (routing.table, routing.sessions.len()) {
        (Some(table), _) => format!("in table {table}"),
        _ if told == 0 => return (format!("on {} (this node), but no router has been told", holder.name), BAD.bold()),
        (None, 1) => "to its router".into(),
        (None, routers) => format!("to {told} of {routers} routers"),
    };
    (format!("announced by {} (this node) {place}, for {}", holder.name, age(holder.for_seconds)), BOLD)
}

fn session(session: &SessionStatus) -> Cell {
    let asn = session.remote_as.map(|asn| format!(" in AS {asn}")).unwrap_or_default();
    let (peer, time) = (&session.peer, age(session.for_seconds));
    if !session.is_established() {
        return (format!("{peer}{asn}: down for {time} ({})", session.state), WORRYING);
    }
    let vips = Vec::from_iter(session.announced.iter().map(ToString::to_string));
    let vips = if vips.is_empty() { "nothing".into() } else { vips.join(", ") };
    let bfd = session.bfd.as_ref().map(|state| format!(", BFD {state}")).unwrap_or_default();
    let error = session.last_error.as_ref().map(|error| format!("; last error: {error}")).unwrap_or_default();
    (format!("{peer}{asn}: established for {time}{bfd}, announcing {vips}{error}"), PLAIN)
}

fn reasons(group: &GroupStatus) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    let mut row = |label: &str, text: String, style| rows.push(vec![(label.to_owned(), DIM), (text, style)]);
    let how = match (&group.store, group.require.as_deref()) {
        _ if group.routing.as_ref().is_some_and(|routing| !routing.elect) => "no: every ready node announces",
        _ if group.routing.is_some() => "by the lease, once it has answered",
        (_, Some("quorum")) => "by a majority of the peers",
        (Some(_), Some(_)) => "by the lease, which is required",
        (Some(store), None) if store.answers => "by the lease",
        (Some(_), None) => "on the link, as no store answers",
        (None, _) => "on the link",
    };
    row("elected", how.into(), PLAIN);
    if let Some(waiting) = &group.waiting {
        row("waiting", waiting.clone(), WORRYING);
    }
    if let Some(store) = &group.store {
        let stays = group.holder.is_some() && group.require.as_deref() != Some("lease");
        row("lease", lease(store, stays), if store.answers { PLAIN } else { WORRYING });
    }
    for (text, style) in group.routing.iter().flat_map(|routing| &routing.sessions).map(session) {
        row("bgp", text, style);
    }
    if let Some((text, style)) = group.openstack.as_ref().map(openstack) {
        row("openstack", text, style);
    }
    if let Some(balancer) = &group.balancer {
        let (text, style) = balancing(balancer, group.role);
        row("balancer", text, style);
    }
    if let Some(last) = &group.last_move {
        row("last move", format!("{} {} ago: {}", last.event, age(last.seconds_ago), last.reason), PLAIN);
    }
    for spare in &group.spares {
        let pid = spare.pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default();
        row("spare", format!("vipd {}{pid} waits to take over on this node", spare.version), PLAIN);
    }
    for problem in &group.problems {
        row("problem", problem.message.clone(), BAD);
    }
    rows
}

fn openstack(cloud: &OpenStackStatus) -> Cell {
    let (text, style) = match cloud.pair {
        Pair::Unknown if !cloud.has_credentials => ("not checked, as there are no credentials", PLAIN),
        Pair::Unknown => ("not checked yet", WORRYING),
        Pair::Present => ("this node's port allows the VIP", PLAIN),
        Pair::Cidr => ("this node's port allows the VIP only by a CIDR", WORRYING),
        Pair::Missing => ("this node's port lacks the pair", BAD),
    };
    let checked = cloud.checked_seconds_ago.filter(|_| cloud.pair != Pair::Unknown);
    let checked = checked.map(|seconds| format!(", as of {} ago", age(seconds))).unwrap_or_default();
    let repairs = if cloud.repairs > 0 { format!("; repairs: {}", cloud.repairs) } else { String::new() };
    (format!("{text}{checked}{repairs}"), style)
}

fn balancing(balancer: &BalancerStatus, role: Role) -> Cell {
    let (port, connections) = (balancer.port, balancer.relay.connections);
    let ready = balancer.relay.ready_servers();
    let servers = format!("{ready} ready API server{}", if ready == 1 { "" } else { "s" });
    match (&balancer.error, &balancer.relay.discovery_error) {
        _ if balancer.active && role == Role::Holder => {
            (format!("spreads port {port} over {servers}, {connections} open"), PLAIN)
        }
        _ if balancer.active => (format!("would spread port {port} over {servers}"), PLAIN),
        (Some(_), _) => ("does not work".into(), BAD),
        (None, Some(why)) => (format!("idle, as no other node's API server is ready or known: {why}"), WORRYING),
        (None, None) => ("idle, as no other node's API server is ready".into(), PLAIN),
    }
}

fn lease(store: &StoreStatus, vip_stays: bool) -> String {
    let name = if store.kind == "etcd" { format!("{} in etcd", store.name) } else { store.name.clone() };
    if let Some(why) = &store.trouble {
        let (time, why) = (age(store.trouble_for_seconds.unwrap_or_default()), why.trim_end_matches('.'));
        return format!("{name} unreachable for {time}: {why}.{}", if vip_stays { " The VIP stays." } else { "" });
    }
    if !store.answers {
        return format!("{name} has not answered yet");
    }
    let term = store.term.map(|term| format!(", term {term}")).unwrap_or_default();
    let server = store.server.as_ref().map(|server| format!(", through {server}")).unwrap_or_default();
    format!("{name} names {}{term}{server}", store.holder.as_deref().unwrap_or("nobody"))
}

fn nodes(group: &GroupStatus) -> Vec<Vec<Cell>> {
    let mut nodes: Vec<&NodeStatus> = group.nodes.iter().collect();
    nodes.sort_by_key(|node| node.address);
    let header = ["NODE", "ADDRESS", "ROLE", "PRIORITY", "READY", "HEARD"].map(|title| (title.to_owned(), DIM));
    [header.to_vec()].into_iter().chain(nodes.into_iter().map(node)).collect()
}

fn node(node: &NodeStatus) -> Vec<Cell> {
    let (role, role_style) = match node.role {
        Role::Holder => ("holder", GOOD),
        Role::Claimant => ("claimant", WORRYING),
        Role::Standby => ("standby", PLAIN),
        Role::Silent => ("silent", BAD),
    };
    let (ready, ready_style) = match node.ready {
        Ready::Yes => ("yes", GOOD),
        Ready::Unsure => ("unsure", WORRYING),
        Ready::No => ("no", BAD),
        Ready::Unknown => ("unknown", DIM),
    };
    let heard = match node.heard_seconds_ago {
        _ if node.this_node => "-".into(),
        Some(seconds) => format!("{} ago{}", age(seconds), if node.udp == Some(false) { ", no UDP" } else { "" }),
        None => "never".into(),
    };
    vec![
        (node.name.clone(), if node.this_node { BOLD } else { PLAIN }),
        (node.address.map_or("-".into(), |address| address.to_string()), PLAIN),
        (if node.drained { format!("{role}, drained") } else { role.into() }, role_style),
        (node.priority.map_or("-".into(), |priority| priority.to_string()), PLAIN),
        (node.reason.as_ref().map_or(ready.into(), |reason| format!("{ready}: {reason}")), ready_style),
        (heard, PLAIN),
    ]
}

pub(super) fn table(rows: Vec<Vec<Cell>>, gap: usize) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].0.chars().count()).max().unwrap_or(0) + gap;
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    let line = |row: &Vec<Cell>| {
        let cells = row.iter().enumerate().map(|(column, (text, style))| {
            let padding = if column + 1 < row.len() { widths[column] - text.chars().count() } else { 0 };
            format!("{style}{}{style:#}{}", printable(text), " ".repeat(padding))
        });
        format!("  {}\n", cells.collect::<String>())
    };
    rows.iter().map(line).collect()
}

/// Names and reasons come from the network, and must not drive the terminal.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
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
    fn the_answer_comes_first_and_text_from_the_network_is_tamed() {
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
        let screen = render(&[serde_json::from_value(status).unwrap()]);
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
