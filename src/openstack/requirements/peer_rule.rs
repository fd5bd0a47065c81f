//! The security-group rule that lets the nodes exchange UDP. Without it they elect by ARP or NDP alone, more slowly.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::json;

use super::{Change, Decision, FORBIDDEN, OVER_QUOTA, Pass, list_ports};
use crate::http::dial::excerpt;
use crate::openstack::cloud::{Call, Cloud};
use crate::openstack::error::Error;
use crate::openstack::placement::Placement;
use crate::openstack::resources::{Named, Port, Rule, SecurityGroup};

/// `remove` recognises vipd's rule by this description.
fn description(place: &Placement) -> String {
    format!("Added by vipd for the nodes of {} on network {}", place.vip, place.subnet.network_id)
}

fn ethertype(vip: IpAddr) -> &'static str {
    if vip.is_ipv4() { "IPv4" } else { "IPv6" }
}

/// Whether it lets in datagrams from all of the subnet, or from one of these groups.
fn admits(rule: &Rule, place: &Placement, udp_port: u16, groups: &[String]) -> bool {
    let is_udp = rule.protocol.as_deref().is_none_or(|name| ["udp", "17", "0"].contains(&&*name.to_lowercase()));
    let ports = rule.port_range_min.unwrap_or(0)..=rule.port_range_max.unwrap_or(u16::MAX);
    let from_peers = match (&rule.remote_group_id, &rule.remote_ip_prefix) {
        (Some(group), _) => groups.contains(group),
        (None, Some(prefix)) => prefix.parse::<IpNet>().is_ok_and(|prefix| prefix.contains(&place.subnet.cidr)),
        (None, None) => rule.remote_address_group_id.is_none(),
    };
    let is_inward = rule.direction == "ingress" && rule.ethertype == ethertype(place.vip);
    is_inward && is_udp && ports.contains(&udp_port) && from_peers
}

/// With no group named, it only checks the members' groups.
pub async fn ensure(
    cloud: &mut Cloud,
    place: &Placement,
    group: Option<&str>,
    udp_port: u16,
) -> Result<Decision, Error> {
    let Some(group) = group else { return check_groups(cloud, place, udp_port).await };
    let group = named(cloud, place, group).await?;
    let name = format!("security group {}", group.label());
    let is_outside = |member: &&Port| member.has_port_security() && !member.security_groups.contains(&group.id);
    if group.security_group_rules.iter().any(|rule| admits(rule, place, udp_port, std::slice::from_ref(&group.id))) {
        return Ok(match place.members.iter().find(is_outside) {
            None => Decision::fine(format!("{name} admits UDP {udp_port} among its members")),
            Some(member) => Decision::doubtful(
                format!("{member} is not in {name}, which admits UDP {udp_port} among its members"),
                format!("Add it: openstack port set --security-group {} {}", excerpt(&group.id), excerpt(&member.id)),
            ),
        });
    }
    let ask = format!("Ask the group's owner or the cloud's admin to admit UDP {udp_port} from the group itself.");
    Ok(Decision::from(Change {
        problem: format!("{name} does not admit UDP {udp_port} among its members"),
        verb: "add",
        object: format!("a rule for UDP {udp_port} to {name}"),
        call: Call::create::<Rule>(json!({
            "security_group_id": group.id,
            "remote_group_id": group.id,
            "direction": "ingress",
            "ethertype": ethertype(place.vip),
            "protocol": "udp",
            "port_range_min": udp_port,
            "port_range_max": udp_port,
            "description": description(place),
        })),
        mark: None,
        advice: vec![
            (FORBIDDEN, ask),
            (OVER_QUOTA, "Delete a rule, or ask the cloud's admin to raise the project's quota of rules.".into()),
        ],
    }))
}

/// Many groups have the same name, such as `default`. One that a member is in comes first.
async fn named(cloud: &mut Cloud, place: &Placement, name: &str) -> Result<SecurityGroup, Error> {
    let mut own: Vec<SecurityGroup> = cloud.list(&[("name", name)]).await?;
    own.retain(|group| place.members.iter().any(|member| member.security_groups.contains(&group.id)));
    match own.pop() {
        Some(group) if own.is_empty() => Ok(group),
        _ => cloud.find(name).await,
    }
}

async fn check_groups(cloud: &mut Cloud, place: &Placement, udp_port: u16) -> Result<Decision, Error> {
    let mut closed = Vec::new();
    for member in place.members.iter().filter(|member| member.has_port_security()) {
        let ids: Vec<_> = member.security_groups.iter().map(|id| ("id", id.as_str())).collect();
        let groups: Vec<SecurityGroup> = if ids.is_empty() { Vec::new() } else { cloud.list(&ids).await? };
        let mut rules = groups.iter().flat_map(|group| &group.security_group_rules);
        if !rules.any(|rule| admits(rule, place, udp_port, &member.security_groups)) {
            closed.push(member.clone());
        }
    }
    Ok(match closed.is_empty() {
        true => Decision::fine(format!("the security groups admit UDP {udp_port} between the nodes")),
        false => Decision::doubtful(
            format!("no security group of {} admits UDP {udp_port} from its own members", list_ports(&closed)),
            "Failover is slower without it. Name a group for vipd to add the rule to: --openstack-security-group NAME",
        ),
    })
}

/// Nodes with another VIP may have found the rule there, and rely on it.
pub async fn remove(pass: &mut Pass<'_>, place: &Placement) -> Result<Option<Decision>, Error> {
    let mut kept = None;
    for rule in added_by_vipd(pass.cloud, place).await? {
        let group: SecurityGroup = pass.cloud.find(&rule.security_group_id).await?;
        let udp_port = rule.port_range_min.unwrap_or_default();
        let object = format!("the rule for UDP {udp_port} in security group {}", group.label());
        let mut users: Vec<Port> = pass.cloud.list(&[("security_groups", &group.id)]).await?;
        users.retain(|port| port.security_groups.contains(&group.id) && pass.hosts_paired_on(port).next().is_some());
        if !users.is_empty() {
            kept = Some(Decision::kept(format!("{object}, as there is still a pair on {}", list_ports(&users))));
            continue;
        }
        return Ok(Some(Decision::from(Change {
            problem: format!("{object} is still there"),
            verb: "delete",
            object,
            call: Call::delete::<Rule>(&rule.id, None),
            mark: None,
            advice: Vec::new(),
        })));
    }
    Ok(kept)
}

/// Neutron may filter by a rule's description and yet leave it out of the answer. It ignores a filter that it does not
/// know, so such an answer is trusted only if every rule in it looks like one of vipd's.
async fn added_by_vipd(cloud: &mut Cloud, place: &Placement) -> Result<Vec<Rule>, Error> {
    let description = description(place);
    let mut rules: Vec<Rule> = cloud.list(&[("description", &description)]).await?;
    let was_filtered = rules.iter().all(|rule| {
        rule.protocol.as_deref() == Some("udp") && rule.remote_group_id.as_ref() == Some(&rule.security_group_id)
    });
    rules.retain(|rule| rule.description.as_ref().map_or(was_filtered, |given| *given == description));
    Ok(rules)
}
