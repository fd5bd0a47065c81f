//! Whether the daemon can start on this node, and has a link for each VIP.

use std::fs;
use std::net::IpAddr;

use super::{Case, Finding, Report, list};
use crate::config::Group;
use crate::driver::group::link_settings;
use crate::net::{self, Home, Inspection};

const CHECK: &str = "this node's links and addresses";

/// Returns the links, unless they are unfit for any further look.
pub fn examine(case: &Case<'_>, group: &Group, report: &mut Report) -> Option<Inspection> {
    if case.status(group).is_none() {
        capabilities(report);
    }
    if !case.has_daemon && group.routed.is_none() {
        peer_port(case.loaded.settings.peer_port, group.election.vips[0], report);
    }
    let links = Inspection::read(link_settings(group));
    let links = links.inspect_err(|error| report.skipped(CHECK, format!("cannot list them: {error}"))).ok()?;
    report.checked(CHECK);
    if let Some(refusal) = links.refusal(group.routed.is_some()) {
        let kind = match refusal {
            net::Error::OwnAddress { .. } => "own_address",
            net::Error::NoChoice { .. } => "no_subnet",
            _ => "no_link",
        };
        report.found(explained(kind, &refusal));
        return None;
    }
    for &vip in group.election.vips.iter().filter(|_| group.routed.is_none()) {
        if let Some(obstacle) = links.obstacle(vip) {
            report.found(
                Finding::new("link_down", format!("this node cannot hold {vip}"))
                    .seen(obstacle)
                    .fix("Bring the link up in that family, or name another with --interface."),
            );
        } else if let Some(home) = links.home(vip) {
            // Between subnets, a hook has the VIP routed to its holder.
            if !links.has_routed_peers() {
                subnet(vip, &home, report);
            }
            proxy_arp(vip, &home, &links, report);
        }
    }
    Some(links)
}

/// The daemon's own errors give what happened, why, and what to do, on a line each.
pub fn explained(kind: &str, error: &net::Error) -> Finding {
    let text = error.to_string();
    let mut lines = text.lines().map(str::trim);
    let (summary, fix) = (lines.next().unwrap_or_default(), lines.next_back().unwrap_or_default());
    lines.fold(Finding::new(kind, summary).fix(fix), Finding::seen)
}

pub fn capabilities(report: &mut Report) {
    const CHECK: &str = "capabilities";
    match net::check_capabilities() {
        Ok(()) => {}
        Err(error @ net::Error::Capabilities { .. }) => {
            let user = rustix::process::geteuid().as_raw();
            let ran_as = format!("this command ran as user {user}. Run it as the daemon will be run");
            report.found(explained("missing_capability", &error).seen(ran_as));
        }
        Err(error) => return report.skipped(CHECK, error.to_string()),
    }
    report.checked(CHECK);
}

/// Binding the port to find out could take it from a daemon that is starting.
fn peer_port(port: u16, lead: IpAddr, report: &mut Report) {
    let path = if lead.is_ipv6() { "/proc/net/udp6" } else { "/proc/net/udp" };
    let (table, ending) = (fs::read_to_string(path).unwrap_or_default(), format!(":{port:04X}"));
    if table.lines().filter_map(|row| row.split_whitespace().nth(1)).any(|local| local.ends_with(&ending)) {
        report.found(
            Finding::new("peer_port", format!("another program has UDP port {port}"))
                .seen(format!("{path} lists a socket on it"))
                .fix(format!("See which with `ss -ulpn sport = :{port}`. Stop it, or set --peer-port on every node.")),
        );
    }
}

fn subnet(vip: IpAddr, Home { name, addresses, subnet, .. }: &Home, report: &mut Report) {
    if subnet.is_none() {
        report.found(
            Finding::new("no_subnet", format!("{vip} is on none of this node's subnets"))
                .seen(format!("it would go on {name}, which has {}", list(addresses)))
                .fix(
                    "Choose an address in the nodes' subnet, add its own subnet's prefix as in --vip 203.0.113.2/29, \
                     or announce it by BGP. \
                     If the router does look for it on this link, add --ignore no_subnet.",
                ),
        );
    }
}

/// The settings under which the kernel answers for an address that it would only forward.
fn proxy_arp(vip: IpAddr, Home { name, .. }: &Home, links: &Inspection, report: &mut Report) {
    let Some(way) = links.way_to(vip).filter(|_| vip.is_ipv4() && sysctl(name, "forwarding") != 0) else { return };
    let setting = if way == name { "proxy_arp_pvlan" } else { "proxy_arp" };
    let scopes = ["all", name].into_iter().filter(|scope| sysctl(scope, setting) != 0);
    let paths: Vec<String> = scopes.map(|scope| format!("net/ipv4/conf/{scope}/{setting}")).collect();
    if !paths.is_empty() {
        let commands = paths.iter().map(|path| format!("{path}=0")).collect::<Vec<_>>().join(" ");
        report.found(
            Finding::new("proxy_arp", format!("this node answers ARP for {vip} even while another holds it"))
                .seen(format!("on: {}", list(&paths)))
                .seen(format!("{name} forwards, and the route to the VIP leaves by {way}"))
                .fix(format!("Run `sysctl -w {commands}`, and remove what set it from /etc/sysctl.d.")),
        );
    }
}

/// An IPv4 setting of one link, or of `all`. One that cannot be read counts as 0.
pub fn sysctl(link: &str, setting: &str) -> i32 {
    let text = fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{link}/{setting}")).unwrap_or_default();
    text.trim().parse().unwrap_or(0)
}
