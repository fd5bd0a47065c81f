//! Copies of a VIP on this node that vipd did not add: kube-proxy's, and those that kube-vip left behind.

use std::fmt::Display;
use std::net::IpAddr;

use super::cluster::Cluster;
use super::node::sysctl;
use super::{Case, Finding, Report, processes};
use crate::config::Group;
use crate::net::{IPVS_LINK, Inspection, Stray};

pub async fn examine(
    case: &Case<'_>,
    group: &Group,
    links: &Inspection,
    cluster: Option<&Cluster>,
    report: &mut Report,
) {
    for &vip in &group.election.vips {
        for stray in links.strays(vip) {
            if stray.link == IPVS_LINK {
                let home = links.home(vip).filter(|_| group.routed.is_none() && vip.is_ipv4());
                home.into_iter().for_each(|home| strict_arp(vip, &home.name, report));
            } else if let Some(why) = why_abandoned(case, group, cluster).await {
                report.found(leftover(vip, &stray, why));
            }
        }
    }
}

pub fn strict_arp(vip: impl Display, link: &str, report: &mut Report) {
    let ignore = sysctl("all", "arp_ignore").max(sysctl(link, "arp_ignore"));
    if !matches!(ignore, 1 | 2 | 8) {
        report.found(
            Finding::new("strict_arp", format!("kube-proxy makes this node answer ARP for {vip}"))
                .seen(format!("{IPVS_LINK} has {vip}, as it does on every node in IPVS mode"))
                .seen(format!("arp_ignore is {ignore} for {link}, so the kernel answers for any link's addresses"))
                .fix("Set `ipvs.strictARP: true` in the ConfigMap kube-system/kube-proxy, and restart kube-proxy."),
        );
    }
}

/// `None` if the program that vipd is to replace still looks after the address.
async fn why_abandoned(case: &Case<'_>, group: &Group, cluster: Option<&Cluster>) -> Option<String> {
    let holder = match cluster {
        Some(cluster) if group.routed.is_none() => cluster.lease_holder(group).await,
        _ => None,
    };
    match holder {
        Some(holder) if holder != case.loaded.settings.node_name => Some(format!("{holder} holds the Lease")),
        Some(_) if case.status(group).is_none() => None,
        _ => processes::named(&["kube-vip", "keepalived", "vip-manager"])
            .is_empty()
            .then(|| "no kube-vip, keepalived or vip-manager runs here".into()),
    }
}

fn leftover(vip: IpAddr, Stray { link, address, is_permanent }: &Stray, why: String) -> Finding {
    let lifetime = if *is_permanent { "with no lifetime" } else { "with a lifetime" };
    Finding::new("leftover_address", format!("kube-vip or another program left {vip} on {link}"))
        .seen(format!("{link} has {address} {lifetime}, and vipd did not add it"))
        .seen(why)
        .fix(format!("Run `ip address del {address} dev {link}`. Until then, this node takes the VIP's traffic."))
}
