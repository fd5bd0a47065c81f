//! The local proxy's status for people.

use super::screen::{BAD, BOLD, Cell, DIM, GOOD, PLAIN, WORRYING, printable, table};
use crate::proxy::{Counters, Health, Source};
use crate::status::{LocalProxyStatus, ServerStatus};

pub fn render(status: &LocalProxyStatus) -> String {
    [headline(status), table(reasons(status), 2), servers(&status.relay.servers)].join("\n")
}

pub fn servers(servers: &[ServerStatus]) -> String {
    let header = ["API SERVER", "KNOWN FROM", "CONNECTIONS", "HEALTH"].map(|title| (title.to_owned(), DIM));
    table([header.to_vec()].into_iter().chain(servers.iter().map(server)).collect(), 3)
}

fn headline(status: &LocalProxyStatus) -> String {
    let (text, style) = match (&status.error, status.relay.ready_servers()) {
        (Some(why), _) => (format!("is not listening: {why}"), BAD.bold()),
        (None, 0) => ("has no ready API server".into(), BAD.bold()),
        (None, 1) => ("has 1 ready API server".into(), BOLD),
        (None, ready) => (format!("has {ready} ready API servers"), BOLD),
    };
    format!("{style}{}{style:#}\n", printable(&format!("the local proxy on {} {text}", status.address)))
}

fn reasons(status: &LocalProxyStatus) -> Vec<Vec<Cell>> {
    let Counters { accepted, rejected, failed, .. } = status.relay.counters;
    let mut connections =
        format!("{} open of at most {}, {accepted} in all", status.relay.connections, status.relay.max_connections);
    for (count, what) in [(failed, "reached no server"), (rejected, "rejected at the limit")] {
        if count > 0 {
            connections += &format!(", {count} {what}");
        }
    }
    let troubles = [("discovery", &status.relay.discovery_error), ("cache", &status.cache_error)];
    let troubles = troubles.into_iter().filter_map(|(title, why)| Some((title, (why.clone()?, WORRYING))));
    let rows = [("connections", (connections, PLAIN))].into_iter().chain(troubles);
    rows.map(|(title, cell)| vec![(title.to_owned(), DIM), cell]).collect()
}

fn server(server: &ServerStatus) -> Vec<Cell> {
    let source = match server.source {
        Source::Cluster => "cluster",
        Source::Loopback => "loopback",
        Source::Cache => "cache",
        Source::Seed => "seed",
    };
    let style = match server.health {
        Health::Ready => GOOD,
        Health::Unchecked => DIM,
        Health::Unsure | Health::Unready | Health::ShuttingDown => WORRYING,
        Health::Untrusted | Health::Unreachable | Health::Dead => BAD,
    };
    vec![
        if server.local { (format!("{} (this node)", server.address), BOLD) } else { (server.address.clone(), PLAIN) },
        (source.into(), PLAIN),
        (server.connections.to_string(), PLAIN),
        (server.reason.strip_prefix("is ").unwrap_or(&server.reason).to_owned(), style),
    ]
}
