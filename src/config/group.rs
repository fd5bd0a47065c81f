//! Builds one group's settings.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use super::keys::*;
use super::names::Name;
use super::parse::{self, DAY};
use super::values::Values;
use super::{Check, ConfigError, Group, Store, balance, checks, dhcp, hooks, openstack, routed, store, vips};
use crate::election::{self, MAX_PEERS, Require};
use crate::wire::datagram::HEARTBEATS;

pub fn build(values: &Values, warnings: &mut Vec<String>, names: &mut Vec<Name>) -> Result<Group, ConfigError> {
    let interface = values.optional(&INTERFACE, parse::link)?;
    let dhcp = dhcp::build(values)?;
    let placed_vips = match &dhcp {
        Some(dhcp) => dhcp.placeholders(),
        None => vips::build(values, interface.as_deref(), names)?,
    };
    let vips = Vec::from_iter(placed_vips.iter().map(|vip| vip.address));
    let known_as = dhcp.as_ref().map_or_else(|| vips[0].to_string(), |dhcp| dhcp.host_name.clone());
    let name = values.get_or(&NAME, Some(&known_as), parse::word(63))?;
    let mut store = store::build(values, vips[0], &known_as, warnings)?;
    let leased_names = dhcp.as_ref().map(|dhcp| dhcp.names(&vips));
    let names = leased_names.as_deref().unwrap_or(names);
    let witness = values.switch(&WITNESS)?;
    let checks = if witness { Vec::new() } else { checks::build(values, &vips, names)? };
    let routed = routed::build(values, &vips, &mut store, warnings)?;
    let openstack = openstack::build(values, &vips, routed.is_some())?;
    let peers = peers(values, &vips)?;
    let election = election::Settings {
        heartbeat: values.get(&HEARTBEAT, parse::duration(HEARTBEATS))?,
        priority: values.get(&PRIORITY, parse::number(0..=u8::MAX))?,
        preempt_after: preempt_after(values, &checks)?,
        checked: !checks.is_empty(),
        check_required: !witness && check_required(values, &checks)?,
        witness,
        lease: store.as_ref().map(|_| store::lease_times(values)).transpose()?,
        rate: if routed.is_none() { announce_rate(values)? } else { None },
        require: require(values, store.as_ref(), &peers, warnings)?,
        vips,
        peers,
    };
    if let Some(Store::Etcd(etcd)) = &mut store {
        etcd.waits_for_expiry = routed.is_some() || election.require == Some(Require::Lease);
    }
    let kube_vip_metrics = values.switch(&KUBE_VIP_METRICS)?.then(|| match &store {
        Some(Store::Kubernetes { lease, .. }) => lease.name.clone(),
        Some(Store::Etcd(etcd)) => etcd.older_election.as_ref().unwrap_or(&etcd.election).clone(),
        None => name.clone(),
    });
    let group = Group {
        kube_vip_metrics,
        name,
        election,
        vips: placed_vips,
        interface,
        ignore_macs: values.list(&IGNORE_MAC, parse::mac)?,
        checks,
        store,
        hooks: hooks::build(values)?,
        balance: balance::build(values)?,
        routed,
        openstack,
        dhcp,
    };
    if group.dhcp.is_some() { dhcp::finish(values, group) } else { Ok(group) }
}

pub fn announce_rate(values: &Values) -> Result<Option<NonZeroU32>, ConfigError> {
    Ok(values.optional(&ANNOUNCE_RATE, parse::number(10..=1_000_000))?.and_then(NonZeroU32::new))
}

fn sorted(mut addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    addresses.sort();
    addresses.dedup();
    addresses
}

fn peers(values: &Values, vips: &[IpAddr]) -> Result<Vec<IpAddr>, ConfigError> {
    let lead = vips[0];
    let peers = sorted(values.list(&PEERS, |text| match parse::unicast(text)? {
        peer if vips.contains(&peer) => Err("That is the VIP. List the nodes' own addresses.".into()),
        peer if peer.is_ipv4() != lead.is_ipv4() => {
            let family = if lead.is_ipv4() { "IPv4" } else { "IPv6" };
            Err(format!("The election for {lead} runs over {family}. List the nodes' {family} addresses."))
        }
        peer => Ok(peer),
    })?);
    if peers.len() > MAX_PEERS {
        return Err(ConfigError::new(format!("{} has {} addresses", values.spelling(&PEERS), peers.len()))
            .note(format!("The most is {MAX_PEERS}. List only the nodes that may hold the VIP.")));
    }
    Ok(peers)
}

fn require(
    values: &Values,
    store: Option<&Store>,
    peers: &[IpAddr],
    warnings: &mut Vec<String>,
) -> Result<Option<Require>, ConfigError> {
    let require =
        values.optional(&REQUIRE, parse::choice(&[("lease", Require::Lease), ("quorum", Require::Quorum)]))?;
    let spelling = values.spelling(&REQUIRE);
    match require {
        Some(Require::Lease) if store.is_none() => {
            return Err(ConfigError::new(format!("{spelling} is lease, but there is no store to hold one"))
                .note("Add --control-plane, --kubeconfig or --etcd. With no store, use --require quorum."));
        }
        Some(Require::Quorum) if peers.len() < 3 => {
            return Err(ConfigError::new(format!("{spelling} is quorum, which needs three or more peers"))
                .note(format!("--peers has {}, so no majority would outlive the loss of one node.", peers.len()))
                .note("List every node, this one too: --peers 192.0.2.1,192.0.2.2,192.0.2.3"));
        }
        Some(Require::Lease) => warnings.push(
            "--require lease holds the VIP only while the store answers. A first node cannot bootstrap \
             if its store needs the VIP, as kubeadm's does: add --require once the cluster is up."
                .into(),
        ),
        Some(Require::Quorum) => warnings.push(
            "--require quorum holds the VIP only while a majority of the peers is up. \
             A first node cannot bootstrap alone."
                .into(),
        ),
        None => {}
    }
    Ok(require)
}

fn check_required(values: &Values, checks: &[Check]) -> Result<bool, ConfigError> {
    let is_required = values.switch(&CHECK_REQUIRED)?;
    if is_required && checks.iter().all(|check| check.weight != 0) {
        let spelling = values.spelling(&CHECK_REQUIRED);
        return Err(ConfigError::new(format!("{spelling} is set, but no check decides whether this node is ready"))
            .note("Add a --check that has no weight."));
    }
    Ok(is_required)
}

/// A weight would move nothing without pre-emption, so it turns that on.
fn preempt_after(values: &Values, checks: &[Check]) -> Result<Option<Duration>, ConfigError> {
    let default = checks.iter().any(|check| check.weight != 0).then_some("0s");
    let delay = |text: &str| match text.eq_ignore_ascii_case("never") {
        true => Ok(None),
        false => parse::duration(Duration::ZERO..=DAY)(text).map(Some),
    };
    Ok(values.list_or(&PREEMPT_AFTER, default, delay)?.pop().flatten())
}
