//! The Services' status for people.

use crate::cli::style::{BAD, BOLD, DIM, Fields, GOOD, PLAIN, Styled, WARNING, sections, styled, table};
use crate::driver::services::addresses;
use crate::services::PoolReport;
use crate::status::{MemberStatus, ServiceStatus, ServicesStatus, SessionStatus};

pub fn render(status: &ServicesStatus) -> String {
    if status.spare {
        return "a spare vipd waits to take over the Services on this node\n".into();
    }
    let nodes = table(&["NODE", "ADDRESS", "HOLDS", "ROLE"], status.nodes.iter().map(node));
    let services = table(&["SERVICE", "ADDRESS", "NODE"], status.services.iter().flat_map(service));
    sections([headline(status), details(status), nodes, services])
}

fn headline(status: &ServicesStatus) -> String {
    let services = if status.count == 1 { "1 Service".into() } else { format!("{} Services", status.count) };
    let held = addresses(status.held);
    let text = match (&status.routing, &status.link) {
        (Some(_), Some(link)) if !status.nodes.is_empty() => {
            format!("{services}: this node announces {held} by route or on a link, and the election runs on {link}")
        }
        (Some(routing), _) => match routing.table {
            Some(table) => format!("{services}: this node announces {held} in table {table}"),
            None => format!("{services}: this node announces {held} by BGP"),
        },
        (None, Some(link)) => format!("{services}: this node holds {held}, and the election runs on {link}"),
        (None, None) => format!("{services}: this node holds {held}"),
    };
    format!("{}\n", styled(text, BOLD))
}

fn details(status: &ServicesStatus) -> String {
    let writes = if status.leading { "; this node writes to the Services" } else { "" };
    let api = match (&status.trouble, &status.server) {
        (Some(why), _) => styled(format!("{}. The addresses stay.", why.trim_end_matches('.')), WARNING),
        (None, Some(server)) => styled(format!("through {server}{writes}"), PLAIN),
        (None, None) => styled("has not answered yet", WARNING),
    };
    let warning = |text| styled(text, WARNING);
    let mut fields = Fields::default();
    fields.add("waiting", status.waiting.as_deref().map(warning));
    fields.add("api", [api]);
    let announces = if status.excluded { "nothing" } else { "only what no other node may" };
    fields
        .add("unfit", status.unfit.as_ref().map(|why| styled(format!("{why}, so it announces {announces}"), WARNING)));
    fields.add("drained", status.drained.then(|| warning("other nodes come first, until `vipd undrain`")));
    fields.add("pool", status.pools.iter().map(pool));
    fields.add("bgp", status.routing.iter().flat_map(|routing| &routing.sessions).map(session));
    fields.add("problem", status.problems.iter().map(|problem| styled(&problem.message, BAD)));
    fields.render()
}

fn pool(PoolReport { name, range, namespace, used, size }: &PoolReport) -> Styled {
    let namespace = namespace.as_ref().map(|namespace| format!(" for {namespace}")).unwrap_or_default();
    let name = name.as_ref().map(|name| format!("{name} ")).unwrap_or_default();
    styled(format!("{name}{range}{namespace}: {used} of {size} in use"), if used < size { PLAIN } else { WARNING })
}

fn session(session: &SessionStatus) -> Styled {
    styled(format!("{}: {}", session.peer, session.state), if session.is_established() { PLAIN } else { WARNING })
}

fn node(node: &MemberStatus) -> Vec<Styled> {
    vec![
        styled(&node.name, if node.this_node { BOLD } else { PLAIN }),
        styled(node.address.map_or("-".into(), |address| address.to_string()), PLAIN),
        styled(node.held, PLAIN),
        if node.leader { styled("leader", GOOD) } else { styled("member", PLAIN) },
    ]
}

/// A row for each address, and one for a problem.
fn service(service: &ServiceStatus) -> Vec<Vec<Styled>> {
    let row = |address: &str, node| vec![styled(&service.name, PLAIN), styled(address, PLAIN), node];
    let none = |why: &Option<_>, style| styled(why.as_ref().map_or("none".into(), |why| format!("none: {why}")), style);
    let mut rows = Vec::from_iter(service.addresses.iter().map(|address| {
        let node = match (&address.node, &address.reason) {
            (Some(node), _) => styled(node, PLAIN),
            (None, None) => none(&service.note, DIM),
            (None, reason) => none(reason, WARNING),
        };
        row(&address.address.to_string(), node)
    }));
    match &service.problem {
        Some(problem) => rows.push(row("-", styled(format!("problem: {problem}"), BAD))),
        None if rows.is_empty() => rows.push(row("pending", none(&service.note, DIM))),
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
                {"name": "a/dns", "addresses": [{"address": "192.0.2.201", "reason": "not assigned yet"}]},
                {"name": "b/late", "problem": "the pool is\u{1b}exhausted"},
            ],
        });
        let expected = "\
3 Services: this node holds 1 address, and the election runs on eth0

  api   through 127.0.0.1:6443
  pool  192.0.2.200-192.0.2.201: 2 of 2 in use

  NODE   ADDRESS      HOLDS   ROLE
  n1     192.0.2.11   1       leader

  SERVICE   ADDRESS       NODE
  a/web     192.0.2.200   n1
  a/dns     192.0.2.201   none: not assigned yet
  b/late    -             problem: the pool is exhausted
";
        let screen = render(&serde_json::from_value(status).unwrap());
        assert_eq!(anstream::adapter::strip_str(&screen).to_string(), expected);
    }
}
