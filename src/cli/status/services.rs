//! The Services' status for people.

use super::screen::{BAD, BOLD, Cell, DIM, GOOD, PLAIN, WORRYING, printable, table};
use crate::driver::services::addresses;
use crate::status::{MemberStatus, ServiceStatus, ServicesStatus};

pub fn render(status: &ServicesStatus) -> String {
    if status.spare {
        return "a spare vipd waits to take over the Services on this node\n".into();
    }
    let nodes = titled(["NODE", "ADDRESS", "HOLDS", "ROLE"], status.nodes.iter().map(node));
    let services = titled(["SERVICE", "ADDRESS", "NODE"], status.services.iter().flat_map(service));
    let sections = [headline(status), table(reasons(status), 2), nodes, services];
    Vec::from_iter(sections.into_iter().filter(|section| !section.is_empty())).join("\n")
}

fn titled<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = Vec<Cell>>) -> String {
    let rows = Vec::from_iter([titles.map(|title| (title.to_owned(), DIM)).to_vec()].into_iter().chain(rows));
    if rows.len() > 1 { table(rows, 3) } else { String::new() }
}

fn headline(status: &ServicesStatus) -> String {
    let services = if status.count == 1 { "1 Service".into() } else { format!("{} Services", status.count) };
    let held = addresses(status.held);
    let text = match (&status.routing, &status.link) {
        (Some(routing), _) => match routing.table {
            Some(table) => format!("{services}: this node announces {held} in table {table}"),
            None => format!("{services}: this node announces {held} by BGP"),
        },
        (None, Some(link)) => format!("{services}: this node holds {held}, and meets the others on {link}"),
        (None, None) => format!("{services}: this node holds {held}"),
    };
    format!("{BOLD}{}{BOLD:#}\n", printable(&text))
}

fn reasons(status: &ServicesStatus) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    let mut row = |label: &str, text: String, style| rows.push(vec![(label.to_owned(), DIM), (text, style)]);
    if let Some(waiting) = &status.waiting {
        row("waiting", waiting.clone(), WORRYING);
    }
    let writes = if status.leading { "; this node writes to the Services" } else { "" };
    match (&status.trouble, &status.server) {
        (Some(why), _) => row("api", format!("{}. The addresses stay.", why.trim_end_matches('.')), WORRYING),
        (None, Some(server)) => row("api", format!("through {server}{writes}"), PLAIN),
        (None, None) => row("api", "has not answered yet".into(), WORRYING),
    }
    if status.excluded {
        row("excluded", "this Node is labelled as excluded from load balancers".into(), WORRYING);
    }
    if status.drained {
        row("drained", "other nodes come first, until `vipd undrain`".into(), WORRYING);
    }
    for pool in &status.pools {
        let namespace = pool.namespace.as_ref().map(|namespace| format!(" for {namespace}")).unwrap_or_default();
        let style = if pool.used < pool.size { PLAIN } else { WORRYING };
        row("pool", format!("{}{namespace}: {} of {} in use", pool.range, pool.used, pool.size), style);
    }
    for session in status.routing.iter().flat_map(|routing| &routing.sessions) {
        row(
            "bgp",
            format!("{}: {}", session.peer, session.state),
            if session.is_established() { PLAIN } else { WORRYING },
        );
    }
    for problem in &status.problems {
        row("problem", problem.message.clone(), BAD);
    }
    rows
}

fn node(node: &MemberStatus) -> Vec<Cell> {
    vec![
        (node.name.clone(), if node.this_node { BOLD } else { PLAIN }),
        (node.address.map_or("-".into(), |address| address.to_string()), PLAIN),
        (node.held.to_string(), PLAIN),
        if node.leader { ("leader".into(), GOOD) } else { ("member".into(), PLAIN) },
    ]
}

/// A row for each address, and one for a problem.
fn service(service: &ServiceStatus) -> Vec<Vec<Cell>> {
    let row = |address: String, place: Cell| vec![(service.name.clone(), PLAIN), (address, PLAIN), place];
    let none = |why: Option<&String>| why.map_or("none".into(), |why| format!("none: {why}"));
    let mut rows = Vec::from_iter(service.addresses.iter().map(|address| {
        let place = match (&address.node, &address.reason) {
            (Some(node), _) => (node.clone(), PLAIN),
            (None, None) => (none(service.note.as_ref()), DIM),
            (None, reason) => (none(reason.as_ref()), WORRYING),
        };
        row(address.address.to_string(), place)
    }));
    match &service.problem {
        Some(problem) => rows.push(row("-".into(), (format!("problem: {problem}"), BAD))),
        None if rows.is_empty() => rows.push(row("pending".into(), (none(service.note.as_ref()), DIM))),
        None => {}
    }
    rows
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_address_has_its_node_or_the_reason_for_none() {
        let status = json!({
            "count": 3, "held": 1, "link": "eth0", "server": "127.0.0.1:6443",
            "pools": [{"range": "192.0.2.200-192.0.2.201", "size": 2, "used": 2}],
            "nodes": [{"name": "n1", "address": "192.0.2.11", "dealer": true, "held": 1}],
            "services": [
                {"name": "a/web", "addresses": [{"address": "192.0.2.200", "node": "n1"}]},
                {"name": "a/dns", "addresses": [{"address": "192.0.2.201", "reason": "not dealt yet"}]},
                {"name": "b/late", "problem": "the pool is\u{1b}exhausted"},
            ],
        });
        let expected = "\
3 Services: this node holds 1 address, and meets the others on eth0

  api   through 127.0.0.1:6443
  pool  192.0.2.200-192.0.2.201: 2 of 2 in use

  NODE   ADDRESS      HOLDS   ROLE
  n1     192.0.2.11   1       leader

  SERVICE   ADDRESS       NODE
  a/web     192.0.2.200   n1
  a/dns     192.0.2.201   none: not dealt yet
  b/late    -             problem: the pool is exhausted
";
        let screen = render(&serde_json::from_value(status).unwrap());
        assert_eq!(anstream::adapter::strip_str(&screen).to_string(), expected);
    }
}
