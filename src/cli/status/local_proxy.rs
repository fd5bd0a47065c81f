//! The local proxy's status for people.

use crate::cli::style::{BAD, BOLD, DIM, Fields, GOOD, PLAIN, Styled, WARNING, sections, styled, table};
use crate::proxy::{Counters, Health, Source};
use crate::status::{LocalProxyStatus, ServerStatus};

pub fn render(status: &LocalProxyStatus) -> String {
    sections([headline(status), details(status), servers(&status.relay.servers)])
}

pub fn servers(servers: &[ServerStatus]) -> String {
    table(&["API SERVER", "KNOWN FROM", "CONNECTIONS", "HEALTH"], servers.iter().map(server))
}

fn headline(status: &LocalProxyStatus) -> String {
    let (text, style) = match (&status.error, status.relay.ready_servers()) {
        (Some(why), _) => (format!("is not listening: {why}"), BAD.bold()),
        (None, 0) => ("has no ready API server".into(), BAD.bold()),
        (None, 1) => ("has 1 ready API server".into(), BOLD),
        (None, ready) => (format!("has {ready} ready API servers"), BOLD),
    };
    format!("{}\n", styled(format!("the local proxy on {} {text}", status.address), style))
}

fn details(status: &LocalProxyStatus) -> String {
    let Counters { accepted, rejected, failed, .. } = status.relay.counters;
    let mut connections =
        format!("{} open of at most {}, {accepted} in all", status.relay.connections, status.relay.max_connections);
    for (count, what) in [(failed, "reached no server"), (rejected, "rejected at the limit")] {
        if count > 0 {
            connections += &format!(", {count} {what}");
        }
    }
    let mut fields = Fields::default();
    fields.add("connections", [styled(connections, PLAIN)]);
    fields.add("discovery", status.relay.discovery_error.iter().map(|why| styled(why, WARNING)));
    fields.add("cache", status.cache_error.iter().map(|why| styled(why, WARNING)));
    fields.render()
}

fn server(server: &ServerStatus) -> Vec<Styled> {
    let source = match server.source {
        Source::Cluster => "cluster",
        Source::Loopback => "loopback",
        Source::Cache => "cache",
        Source::Seed => "seed",
    };
    let style = match server.health {
        Health::Ready => GOOD,
        Health::Unchecked => DIM,
        Health::Unsure | Health::Unready | Health::ShuttingDown => WARNING,
        Health::Untrusted | Health::Unreachable | Health::Dead => BAD,
    };
    let address = &server.address;
    vec![
        if server.local { styled(format!("{address} (this node)"), BOLD) } else { styled(address, PLAIN) },
        styled(source, PLAIN),
        styled(server.connections, PLAIN),
        styled(server.reason.strip_prefix("is ").unwrap_or(&server.reason), style),
    ]
}
