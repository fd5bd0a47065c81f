//! Whether this node and the cluster's networks suit `--services`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::cluster::Cluster;
use super::{Case, Finding, Report, leftovers, node, ranges};
use crate::config::{Pool, Services};
use crate::net::{self, Home, Inspection};

const CHECK: &str = "this node's fitness for Services";

pub async fn examine(case: &Case<'_>, services: &Services, cluster: Option<&Cluster>, report: &mut Report) {
    let reported = case.running_pools.iter().filter(|_| services.config_map.is_some());
    let reported = reported.filter_map(|pool| Pool::parse(&pool.range).ok()).flat_map(|pool| pool.ranges);
    let all =
        BTreeMap::from_iter(services.pools.ranges().copied().chain(reported).map(|range| (range.to_string(), range)));
    let pools = all.values().map(|range| (format!("the pool {range}"), range.bounds()));
    ranges::examine(case, &Vec::from_iter(pools), true, cluster, report).await;
    if !case.has_daemon {
        node::capabilities(report);
    }
    let ranges = services.pools_on_link().flat_map(|pool| &pool.ranges);
    let firsts: Vec<IpAddr> = ranges.map(|range| range.first).filter(IpAddr::is_ipv4).collect();
    let (interface, peers, ignore_macs) = (services.interface.clone(), Vec::new(), Vec::new());
    let vips = firsts.iter().map(|&first| first.into()).collect();
    let links = match Inspection::read(net::Settings { vips, interface, peers, ignore_macs }) {
        Ok(links) => links,
        Err(error) => return report.skipped(CHECK, format!("cannot list its links: {error}")),
    };
    report.checked(CHECK);
    if let Some(refusal @ (net::Error::NoSuchLink { .. } | net::Error::NoNeighbours { .. })) =
        links.refusal(services.announcer.is_some())
    {
        report.found(node::explained("no_link", &refusal));
    }
    let mut homes = firsts.iter().filter_map(|first| links.home(*first));
    let has_no_route = |home: &Home| home.addresses.is_empty() && home.subnet.is_none() && home.gateway.is_none();
    if let Some(Home { name, .. }) = homes.find(has_no_route).filter(|_| services.prefix_lengths.ipv4.is_none()) {
        report.found(
            Finding::new("no_own_address", format!("replies from the Services' addresses would not leave by {name}"))
                .seen(format!("{name} has no IPv4 address of its own, and no route to the pool's subnet"))
                .fix("Give the length of that subnet's prefix, as in --services-prefix-length 28."),
        );
    }
    if (services.announcer.is_none() || !firsts.is_empty()) && links.has_link(net::IPVS_LINK) {
        let home = firsts.first().and_then(|first| links.home(*first)).map(|home| home.name);
        leftovers::strict_arp(
            "the Services' addresses",
            home.or(services.interface.clone()).as_deref().unwrap_or("all"),
            report,
        );
    }
}
