//! What a running daemon knows to be wrong with the components that belong to no group.

use super::daemon::of_problems;
use super::{Finding, Report};
use crate::status::{DhcpStatus, LocalProxyStatus, ProcessStatus, ServicesStatus};

pub const DHCP: &str = "the DHCP leases";
pub const PROXY: &str = "the local proxy";
pub const SERVICES: &str = "the Services";
/// There may be thousands.
const SERVICES_SHOWN: usize = 10;

pub fn examine(before: &ProcessStatus, now: &ProcessStatus, report: &mut Report) {
    for lease in &now.dhcp {
        report.checked(DHCP);
        lease.problem.iter().for_each(|why| report.found(dhcp(lease, why)));
    }
    if let Some(proxy) = &now.local_proxy {
        report.checked(PROXY);
        report.found_twice(&before.local_proxy.as_ref().map(local_proxy).unwrap_or_default(), local_proxy(proxy));
    }
    if let Some(now) = now.services.as_ref().filter(|services| !services.spare) {
        report.checked(SERVICES);
        report.found_twice(&before.services.as_ref().map(services).unwrap_or_default(), services(now));
    }
    if now.wireguard.is_some() {
        let problems = |it: &ProcessStatus| Some(of_problems("WireGuard", &it.wireguard.as_ref()?.problems, None));
        report.checked("the WireGuard tunnels");
        report.found_twice(&problems(before).unwrap_or_default(), problems(now).unwrap_or_default());
    }
}

fn dhcp(lease: &DhcpStatus, why: &str) -> Finding {
    Finding::new("dhcp_lease", lease.summary()).seen(why).fix(format!(
        "See that a DHCP server or relay on the link has a free address for the client {}.",
        lease.client_id
    ))
}

fn services(status: &ServicesStatus) -> Vec<Finding> {
    let mut found = of_problems("Services", &status.problems, status.routing.as_ref());
    if let Some(why) = &status.trouble {
        found.push(
            Finding::new("services_api", "the daemon cannot read or write the Services")
                .seen(why)
                .fix("Start the API server, or apply what `vipd manifest rbac` prints for the same flags."),
        );
    } else if let Some(why) = &status.waiting {
        found.push(
            Finding::new("services_waiting", "this node can announce no Service")
                .seen(why)
                .fix("Remove the cause. If it is the link, name the right one with --services-interface."),
        );
    }
    let mut problems = status.services.iter().filter_map(|it| Some(format!("{}: {}", it.name, it.problem.as_ref()?)));
    if let Some(first) = problems.next() {
        let finding = Finding::new("service_not_served", "some Services are not served as they ask").seen(first).fix(
            "Remove each cause: in the Service, its pods, the pools or the network. `vipd status` lists them all.",
        );
        found.push(problems.take(SERVICES_SHOWN - 1).fold(finding, Finding::seen));
    }
    found
}

fn local_proxy(proxy: &LocalProxyStatus) -> Vec<Finding> {
    let mut found = Vec::new();
    if let Some(why) = &proxy.error {
        found.push(
            Finding::new("proxy_port", format!("the local proxy does not listen on {}", proxy.address))
                .seen(why)
                .fix("See what has the port with `ss -tlpn`, and stop it. vipd then takes the port by itself."),
        );
    }
    if proxy.relay.ready_servers() == 0 {
        let finding = Finding::new("proxy_no_server", "the local proxy has no ready API server")
            .seen(format!("it knows of {}", proxy.relay.servers.len()))
            .fix("Start the API servers, or name one that answers with --local-proxy-seed, such as the VIP.");
        found.push(
            proxy
                .relay
                .servers
                .iter()
                .fold(finding, |it, server| it.seen(format!("{}: {}", server.address, server.reason))),
        );
    } else if let Some(why) = &proxy.relay.discovery_error {
        found.push(
            Finding::new("proxy_discovery", "the local proxy cannot learn of other API servers")
                .seen(why)
                .fix("Give it a --kubeconfig that may read the Endpoints default/kubernetes, such as the kubelet's."),
        );
    }
    if let Some(why) = &proxy.cache_error {
        found.push(
            Finding::new("proxy_cache", "the local proxy will forget the API servers at a reboot")
                .seen(why)
                .fix("Make --local-proxy-cache a directory of the host that the daemon may write."),
        );
    }
    found
}
