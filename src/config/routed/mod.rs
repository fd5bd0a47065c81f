//! Builds the settings of a group that is announced by BGP or through a routing table.

pub mod peer;
mod settings;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

pub use self::settings::*;
use super::keys::*;
use super::values::Values;
use super::{ConfigError, Group, Store, parse};

/// `None` for a group on a link. A store that the group has no use for is dropped.
pub fn build(
    values: &Values,
    vips: &[IpAddr],
    store: &mut Option<Store>,
    warnings: &mut Vec<String>,
) -> Result<Option<Routed>, ConfigError> {
    let Some(announcer) = announcer(values, vips, warnings)? else { return Ok(None) };
    if matches!(&announcer, Announcer::Bgp(bgp, _) if bgp.peers.is_empty()) {
        return Err(ConfigError::new(format!("{} is given, but no --bgp-peer for the VIP", values.spelling(&BGP_AS)))
            .note("The ConfigMap's routers get only the Services' routes. To keep the VIP on its link, give them `local-as` instead."));
    }
    if values.is_set(&REQUIRE) {
        return Err(ConfigError::new(format!(
            "{} is not supported with BGP or a routing table",
            values.spelling(&REQUIRE)
        ))
        .note("A router may keep a route after its node has let go, so vipd cannot promise a single holder.")
        .note("Remove it. With --elect, one node announces for as long as the store answers."));
    }
    if values.switch(&WITNESS)? {
        return Err(ConfigError::new(format!(
            "{} is not supported with BGP or a routing table",
            values.spelling(&WITNESS)
        ))
        .note("Routed nodes do not vote. Leave the group out on this node."));
    }
    for key in [&PEERS, &PRIORITY, &PREEMPT_AFTER, &HEARTBEAT, &IGNORE_MAC].into_iter().filter(|key| values.is_set(key))
    {
        warnings.push(format!("{} has no effect with BGP or a routing table.", values.spelling(key)));
    }
    let elect = values.switch(&ELECT)?;
    match store {
        None if elect => {
            return Err(ConfigError::new(format!("{} needs a store to elect in", values.spelling(&ELECT)))
                .note("Add --control-plane, --lease or --etcd. Routed nodes cannot elect among --peers alone."));
        }
        // Reading the Lease shows whether another node's API server is doing better than this one's.
        Some(Store::Kubernetes { access, .. }) if access.control_plane => {}
        Some(_) if !elect => {
            warnings.push("every ready node announces, and the store is not used. Add --elect to elect one.".into());
            *store = None;
        }
        _ => {}
    }
    Ok(Some(Routed { announcer, elect, addresses: address_rules(values)? }))
}

pub fn address_rules(values: &Values) -> Result<AddressRules, ConfigError> {
    Ok(AddressRules {
        global_scope: values.switch(&GLOBAL_SCOPE)?,
        kube_vip_leftovers: values.switch(&KUBE_VIP_LEFTOVERS)?,
    })
}

/// Returns `None` for ARP and NDP.
pub fn announcer(
    values: &Values,
    vips: &[IpAddr],
    warnings: &mut Vec<String>,
) -> Result<Option<Announcer>, ConfigError> {
    // A node with only half of its BGP settings must not fall back on ARP.
    let bgp_key = [&BGP_PEER, &BGP_AS].into_iter().find(|key| values.is_set(key));
    let announcer = match (bgp_key, values.is_set(&ROUTE_TABLE)) {
        (None, false) => return Ok(None),
        (None, true) => Announcer::Table(table(values)?),
        (Some(_), false) => {
            let bgp = bgp(values, vips)?;
            let attributes = attributes(values, &bgp, warnings)?;
            if bgp.graceful_restart.is_some() && bgp.peers.iter().any(|peer| peer.bfd.is_some()) {
                warnings.push(
                    "with both BFD and graceful restart, a router cannot tell a crash from power loss. \
                     It will either drop the routes at a crash, or keep them after power loss."
                        .into(),
                );
            }
            Announcer::Bgp(bgp, attributes)
        }
        (Some(key), true) => {
            let (bgp, table) = (values.spelling(key), values.spelling(&ROUTE_TABLE));
            return Err(ConfigError::new(format!("{bgp} and {table} are two ways to announce one group"))
                .note("Use the table if BIRD or FRR on this node has the session with the router, and BGP if not."));
        }
    };
    Ok(Some(announcer))
}

/// A router takes one session from a node, so groups cannot each have their own.
pub fn check_sessions_are_shared(groups: &[Group]) -> Result<(), ConfigError> {
    let mut speakers = groups.iter().filter_map(|group| match &group.routed.as_ref()?.announcer {
        Announcer::Bgp(bgp, _) => Some((&group.name, bgp)),
        Announcer::Table(_) => None,
    });
    let Some((first, settings)) = speakers.next() else { return Ok(()) };
    match speakers.find(|(_, other)| *other != settings) {
        None => Ok(()),
        Some((other, _)) => Err(ConfigError::new(format!("groups {first} and {other} have different BGP sessions"))
            .note("Groups share them. Only communities, local preference, MED and prepending may differ.")),
    }
}

pub fn check_services_share_sessions(services: Option<&Announcer>, groups: &[Group]) -> Result<(), ConfigError> {
    let Some(Announcer::Bgp(sessions, _)) = services else { return Ok(()) };
    let differs = |routed: &Routed| matches!(&routed.announcer, Announcer::Bgp(bgp, _) if bgp != sessions);
    groups.iter().find(|group| group.routed.as_ref().is_some_and(differs)).map_or(Ok(()), |group| {
        Err(ConfigError::new(format!("group {} and the Services have different BGP sessions", group.name))
            .note("They share them. Give the sessions once, at the top of the file."))
    })
}

fn table(values: &Values) -> Result<RouteTable, ConfigError> {
    let kinds = [("unicast", RouteKind::Unicast), ("local", RouteKind::Local), ("blackhole", RouteKind::Blackhole)];
    Ok(RouteTable {
        id: values.get(&ROUTE_TABLE, |text| match parse::number(1..=u32::MAX)(text)? {
            255 => Err("That is the kernel's table of local addresses. Choose another, such as 198.".into()),
            id => Ok(id),
        })?,
        protocol: values.get(&ROUTE_PROTOCOL, parse::number(1..=u8::MAX))?,
        kind: values.get(&ROUTE_TYPE, parse::choice(&kinds))?,
    })
}

fn bgp(values: &Values, vips: &[IpAddr]) -> Result<Bgp, ConfigError> {
    Ok(Bgp {
        local_as: values.get(&BGP_AS, as_number)?,
        router_id: values.optional(&BGP_ROUTER_ID, |text| router_id(text, vips))?,
        hold_time: values.get(&BGP_HOLD_TIME, hold_time)?,
        graceful_restart: values.optional(&BGP_GRACEFUL_RESTART, restart_time)?,
        peers: peer::all(values, vips)?,
    })
}

pub fn router_id(text: &str, vips: &[IpAddr]) -> Result<Ipv4Addr, String> {
    match text.parse::<Ipv4Addr>() {
        Ok(id) if vips.contains(&id.into()) => Err("That is the VIP. Each node needs an ID of its own.".into()),
        Ok(id) if !id.is_unspecified() => Ok(id),
        _ => Err("Write it as an IPv4 address, usually one of this node's: 192.0.2.11.".into()),
    }
}

pub fn hold_time(text: &str) -> Result<Duration, String> {
    parse::whole_seconds(3..=u16::MAX.into())(text)
}

pub fn restart_time(text: &str) -> Result<Duration, String> {
    parse::whole_seconds(1..=4095)(text)
}

fn attributes(values: &Values, bgp: &Bgp, warnings: &mut Vec<String>) -> Result<Attributes, ConfigError> {
    let mut attributes = Attributes {
        local_preference: values.optional(&BGP_LOCAL_PREFERENCE, parse::number(0..=u32::MAX))?,
        med: values.optional(&BGP_MED, parse::number(0..=u32::MAX))?,
        prepend: values.optional(&BGP_PREPEND, parse::number(0..=Attributes::MAX_PREPEND))?.unwrap_or(0),
        ..Attributes::default()
    };
    set_communities(&mut attributes, values.list(&BGP_COMMUNITY, community)?).map_err(|why| {
        ConfigError::new(format!("{} has too many communities", values.spelling(&BGP_COMMUNITY))).note(why)
    })?;
    let internal = |peer: &BgpPeer| peer.remote_as.map(|asn| asn == bgp.local_as);
    let all_are = |kind| !bgp.peers.is_empty() && bgp.peers.iter().all(|peer| internal(peer) == Some(kind));
    if attributes.local_preference.is_some() && all_are(false) {
        let spelling = values.spelling(&BGP_LOCAL_PREFERENCE);
        warnings.push(format!("{spelling} has no effect: it is sent only to peers in this node's own AS."));
    }
    if attributes.prepend > 0 && all_are(true) {
        let spelling = values.spelling(&BGP_PREPEND);
        warnings.push(format!("{spelling} has no effect: every peer is in this node's own AS."));
    }
    Ok(attributes)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Community {
    Standard(u32),
    Large([u32; 3]),
}

pub fn set_communities(attributes: &mut Attributes, mut communities: Vec<Community>) -> Result<(), String> {
    communities.sort();
    communities.dedup();
    if communities.len() > Attributes::MAX_COMMUNITIES {
        return Err(format!("There are {}. The most is {}.", communities.len(), Attributes::MAX_COMMUNITIES));
    }
    for community in communities {
        match community {
            Community::Standard(value) => attributes.communities.push(value),
            Community::Large(parts) => attributes.large_communities.push(parts),
        }
    }
    Ok(())
}

pub fn community(text: &str) -> Result<Community, String> {
    let parts: Option<Vec<u32>> = text.split(':').map(|part| part.parse().ok()).collect();
    match (text.to_ascii_lowercase().replace('_', "-").as_str(), parts.as_deref()) {
        ("graceful-shutdown", _) => Ok(Community::Standard(0xffff_0000)),
        ("no-export", _) => Ok(Community::Standard(0xffff_ff01)),
        ("no-advertise", _) => Ok(Community::Standard(0xffff_ff02)),
        (_, Some(&[high @ ..=0xffff, low @ ..=0xffff])) => Ok(Community::Standard(high << 16 | low)),
        (_, Some(&[asn, first, second])) => Ok(Community::Large([asn, first, second])),
        _ => Err("Write two numbers up to 65535 (65000:100), three for a large community (4200000000:1:2), \
                  no-export, no-advertise or graceful-shutdown."
            .into()),
    }
}

/// Plain, or in the dotted form of RFC 5396.
pub fn as_number(text: &str) -> Result<u32, String> {
    let dotted = || {
        let (high, low) = text.split_once('.')?;
        Some(u32::from(high.parse::<u16>().ok()?) << 16 | u32::from(low.parse::<u16>().ok()?))
    };
    match text.parse().ok().or_else(dotted) {
        None | Some(0 | u32::MAX) => Err("Write an AS number from 1 to 4294967294, such as 65000.".into()),
        Some(23456) => Err("AS 23456 only stands in for a four-octet number. Write that number itself.".into()),
        Some(asn) => Ok(asn),
    }
}
