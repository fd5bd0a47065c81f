//! Asks the link who answers for each VIP, and explains every host but the holder.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use super::cluster::Cluster;
use super::{Case, Finding, Report};
use crate::base::Mac;
use crate::config::Group;
use crate::election::Role;
use crate::net::{Home, Inspection, Prober, VrrpListener};
use crate::status::{self, GroupStatus};
use crate::wire::vrrp::Advertisement;

const CHECK: &str = "who answers on the link";
/// Linux delays a proxy's answer by up to 0.8 s, and a holder says what it is twice a second.
const LATE_ANSWERS: Duration = Duration::from_millis(700);
/// Explaining one takes two seconds, and a flood of forged answers must not keep the command running.
const MAX_SUSPECTS: usize = 8;

pub async fn examine(
    case: &Case<'_>,
    group: &Group,
    links: &Inspection,
    cluster: Option<&Cluster>,
    report: &mut Report,
) {
    for &vip in group.election.vips.iter().filter(|_| group.routed.is_none()) {
        let Some(home) = links.home(vip) else { continue };
        match (Search { group, status: case.status(group), links, cluster, vip, home }).run(report).await {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return report.skipped(CHECK, "asking needs CAP_NET_RAW. Try sudo");
            }
            Err(error) => report.skipped(CHECK, format!("cannot ask for {vip}: {error}")),
        }
    }
}

struct Search<'a> {
    group: &'a Group,
    status: Option<&'a GroupStatus>,
    links: &'a Inspection,
    cluster: Option<&'a Cluster>,
    vip: IpAddr,
    home: Home,
}

impl Search<'_> {
    async fn run(&self, report: &mut Report) -> io::Result<()> {
        let me = self.home.me.ok_or(io::ErrorKind::NetworkDown)?;
        let mut prober = Prober::open(self.home.index, me, self.group.election.vips[0])?;
        let mut lead = self.listen_to_the_election()?;
        let vrrp = VrrpListener::open(self.home.index, self.vip.is_ipv6())?;
        for _ in 0..2 {
            prober.ask(None, self.vip).await?;
        }
        prober.listen(LATE_ANSWERS).await;
        report.checked(CHECK);

        let mut master = None;
        for mac in prober.answerers(self.vip).into_iter().take(MAX_SUSPECTS) {
            if let Some(lead) = &mut lead {
                lead.listen(Duration::ZERO).await;
                prober.nodes.append(&mut lead.nodes);
            }
            if self.is_expected(mac, &prober) || !self.is_alive(mac, &mut prober).await? {
                continue;
            }
            let is_proxy = self.answers_for_anything(mac, &mut prober).await?;
            if !is_proxy && (self.holds_the_lease(mac, &mut prober).await? || self.is_expected(mac, &prober)) {
                continue;
            }
            if master.is_none() {
                master = vrrp.master_of(self.vip).await;
            }
            report.found(match master.as_ref().filter(|master| master.mac == mac) {
                Some(master) => self.vrrp_master(master, &mut prober).await?,
                None if is_proxy => self.proxy(mac, &mut prober).await?,
                None => self.foreign_host(mac, &mut prober).await?,
            });
        }
        Ok(())
    }

    /// Nodes say what they are only on the lead VIP's link, and in its family.
    fn listen_to_the_election(&self) -> io::Result<Option<Prober>> {
        let lead = self.group.election.vips[0];
        let home = self.links.home(lead).filter(|_| lead != self.vip);
        home.and_then(|home| Some(Prober::open(home.index, home.me?, lead))).transpose()
    }

    fn is_expected(&self, mac: Mac, prober: &Prober) -> bool {
        self.links.owns(mac)
            || self.group.ignore_macs.contains(&mac)
            || prober.nodes.iter().any(|(node, role)| node.mac == mac && *role == Role::Holder)
            || self.known_node(mac).is_some_and(|node| node.role == status::Role::Holder)
    }

    fn known_node(&self, mac: Mac) -> Option<&status::NodeStatus> {
        self.status?.nodes.iter().find(|node| node.mac.iter().chain(&node.other_macs).any(|it| *it == mac.to_string()))
    }

    /// A switch may answer a broadcast from its cache, for a host that has gone (rule 4).
    async fn is_alive(&self, mac: Mac, prober: &mut Prober) -> io::Result<bool> {
        prober.has(Some(mac), self.vip, mac).await
    }

    async fn answers_for_anything(&self, mac: Mac, prober: &mut Prober) -> io::Result<bool> {
        let others = self.other_addresses();
        for &other in &others {
            if !prober.has(Some(mac), other, mac).await? {
                return Ok(false);
            }
        }
        Ok(!others.is_empty())
    }

    /// Two more of the subnet, which are too far apart for one host to have them by chance.
    fn other_addresses(&self) -> Vec<IpAddr> {
        let (IpAddr::V4(vip), Some(subnet)) = (self.vip, self.home.subnet) else { return Vec::new() };
        let host_bits = u32::MAX.checked_shr(subnet.prefix_len().into()).unwrap_or(0);
        let others =
            [0x55, 0x2e, 0x1b, 0x74].map(|flip| IpAddr::from((vip.to_bits() ^ (flip & host_bits)).to_be_bytes()));
        let is_taken = |other: &IpAddr| {
            [subnet.network(), subnet.broadcast()].contains(other)
                || self.group.election.vips.contains(other)
                || self.home.addresses.iter().any(|own| own.addr() == *other)
        };
        others.into_iter().filter(|other| !is_taken(other)).take(2).collect()
    }

    /// kube-vip does not say on the link that it is the holder, and nor does a vipd on another link than its lead VIP's.
    async fn holds_the_lease(&self, mac: Mac, prober: &mut Prober) -> io::Result<bool> {
        let holders = prober.nodes.iter().filter(|(_, role)| *role == Role::Holder).map(|(node, _)| node.address);
        let mut addresses: Vec<IpAddr> = holders.take(MAX_SUSPECTS).collect();
        if let Some(cluster) = self.cluster
            && let Some(holder) = cluster.lease_holder(self.group).await
        {
            addresses.extend(cluster.addresses_of(&holder));
        }
        for address in addresses.into_iter().filter(|it| it.is_ipv6() == self.vip.is_ipv6() && *it != self.vip) {
            if prober.has(None, address, mac).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What else is known of the host.
    async fn identify(&self, mac: Mac, prober: &mut Prober) -> io::Result<Option<String>> {
        if let Some(node) = self.known_node(mac) {
            return Ok(Some(format!("that is the node {}, which is not the holder", node.name)));
        }
        Ok(match self.home.gateway {
            Some(gateway) if prober.has(None, gateway, mac).await? => {
                Some(format!("it also answers for the gateway, {gateway}"))
            }
            _ => None,
        })
    }

    fn answered(&self, mac: Mac) -> String {
        let protocol = if self.vip.is_ipv6() { "NDP" } else { "ARP" };
        format!("{mac} answers {protocol} for {} on {}", self.vip, self.home.name)
    }

    async fn proxy(&self, mac: Mac, prober: &mut Prober) -> io::Result<Finding> {
        let mut finding = Finding::new("proxy_arp", format!("{mac} answers for {} by proxy ARP", self.vip))
            .seen(self.answered(mac))
            .seen(format!("it answers for {} too", super::list(self.other_addresses())))
            .fix(format!(
                "Turn proxy ARP off on that host, as clients may believe it over the holder. \
                 If the network needs it, give every node --ignore-mac {mac}."
            ));
        finding.evidence.extend(self.identify(mac, prober).await?);
        Ok(finding)
    }

    async fn vrrp_master(&self, master: &Advertisement, prober: &mut Prober) -> io::Result<Finding> {
        let Advertisement { router, mac, virtual_router, .. } = master;
        let summary = format!("keepalived or another VRRP router on {router} has {}", self.vip);
        let mut finding = Finding::new("vrrp_master", summary)
            .seen(self.answered(*mac))
            .seen(format!("{router} advertises it as the master of virtual router {virtual_router}"))
            .fix(
                "If vipd is to replace it, run `systemctl disable --now keepalived` there once vipd runs on every node. \
                 Otherwise the address is in use, so choose another.",
            );
        finding.evidence.extend(self.identify(*mac, prober).await?);
        Ok(finding)
    }

    async fn foreign_host(&self, mac: Mac, prober: &mut Prober) -> io::Result<Finding> {
        let fix = match self.known_node(mac) {
            Some(node) => {
                format!(
                    "Run `vipd doctor` on {}, to see whether keepalived, kube-proxy or a leftover is the cause.",
                    node.name
                )
            }
            None => {
                "Check the address for a typo. Find that MAC in the switch's table and free the address, or choose \
                     another. If it is the kube-vip or keepalived that vipd is to replace, nothing is wrong."
                    .into()
            }
        };
        let mut finding = Finding::new("vip_in_use", format!("{} is in use by another host", self.vip))
            .seen(self.answered(mac))
            .fix(fix);
        finding.evidence.extend(self.identify(mac, prober).await?);
        Ok(finding)
    }
}
