//! Builds one group's settings.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use super::keys::*;
use super::names::Name;
use super::parse::{self, DAY};
use super::values::Values;
use super::{Check, CheckTarget, ConfigError, Group, Hook, KubeAccess, Store, balance, openstack, routed, store, vips};
use crate::election::{self, MAX_PEERS, Require};
use crate::wire::datagram::HEARTBEATS;

const SHORTEST: Duration = Duration::from_millis(10);

pub fn build(values: &Values, warnings: &mut Vec<String>, names: &mut Vec<Name>) -> Result<Group, ConfigError> {
    let interface = values.optional(&INTERFACE, parse::link)?;
    let placed_vips = vips::build(values, interface.as_deref(), names)?;
    let vips = Vec::from_iter(placed_vips.iter().map(|vip| vip.address));
    let name = values.get_or(&NAME, Some(&vips[0].to_string()), parse::word(63))?;
    let mut store = store::build(values, vips[0], warnings)?;
    let check = check(values, &vips, names)?;
    let routed = routed::build(values, &vips, check.as_ref(), &mut store, warnings)?;
    let openstack = openstack::build(values, &vips, routed.is_some())?;
    let peers = peers(values, &vips)?;
    let election = election::Settings {
        heartbeat: values.get(&HEARTBEAT, parse::duration(HEARTBEATS))?,
        priority: values.get(&PRIORITY, parse::number(0..=u8::MAX))?,
        preempt_after: values.optional(&PREEMPT_AFTER, parse::duration(Duration::ZERO..=DAY))?,
        checked: check.is_some(),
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
    Ok(Group {
        kube_vip_metrics,
        name,
        election,
        vips: placed_vips,
        interface,
        ignore_macs: values.list(&IGNORE_MAC, parse::mac)?,
        check,
        store,
        on_change: hook(values)?,
        balance: balance::build(values)?,
        routed,
        openstack,
    })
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

fn check(values: &Values, vips: &[IpAddr], names: &[Name]) -> Result<Option<Check>, ConfigError> {
    let mut target = match values.optional(&CHECK, |text| check_target(text, values))? {
        // A routed VIP answers only once some node's check has passed, so no check may wait for it.
        Some(Some(CheckTarget::ApiServer(access))) if server_is_a_vip(&access, vips, names) => {
            CheckTarget::Readyz(access)
        }
        Some(Some(target)) => target,
        None if values.switch(&CONTROL_PLANE)? => CheckTarget::Readyz(store::kube_access(values)?),
        Some(None) | None => return Ok(None),
    };
    if let CheckTarget::Http { url, ca_file, insecure } = &mut target
        && url.scheme_str() == Some("https")
    {
        *ca_file = values.optional(&CHECK_CA_FILE, parse::readable_file)?;
        *insecure = values.switch(&CHECK_INSECURE)?;
    }
    let period = || parse::duration(SHORTEST..=Duration::from_secs(600));
    let (interval, timeout) = (values.get(&CHECK_INTERVAL, period())?, values.get(&CHECK_TIMEOUT, period())?);
    Ok(Some(Check { target, interval, timeout }))
}

/// Whether `--api-server` names one of the VIPs, by its address or by the DNS name that it was given as.
fn server_is_a_vip(access: &KubeAccess, vips: &[IpAddr], names: &[Name]) -> bool {
    let Some(host) = access.server.as_ref().and_then(|url| url.host()) else { return false };
    let named = names.iter().filter(|name| name.text.eq_ignore_ascii_case(host)).flat_map(|name| &name.addresses);
    named.copied().chain(host.trim_matches(['[', ']']).parse()).any(|address| vips.contains(&address))
}

fn check_target(text: &str, values: &Values) -> Result<Option<CheckTarget>, String> {
    let (kind, rest) = text.split_once(':').unwrap_or((text, ""));
    Ok(Some(match kind.to_ascii_lowercase().as_str() {
        "none" if rest.is_empty() => return Ok(None),
        "api-server" if rest.is_empty() => match store::kube_access(values).map_err(|error| error.to_string())? {
            access if access.control_plane && access.server.is_some() => CheckTarget::ApiServer(access),
            _ => return Err("Add --control-plane, and name the server with --api-server.".into()),
        },
        "exec" => CheckTarget::Exec(parse::command(rest)?),
        "http" | "https" => {
            let url = parse::url(text, &["http", "https"], "http://127.0.0.1:8080/healthz")?;
            CheckTarget::Http { url, ca_file: None, insecure: false }
        }
        "tcp" => {
            let url = parse::url(&format!("tcp:{rest}"), &["tcp"], "tcp://127.0.0.1:443")?;
            match (url.host(), url.port_u16(), url.path()) {
                (Some(host), Some(port), "" | "/") => {
                    CheckTarget::Tcp { host: host.trim_matches(['[', ']']).to_owned(), port }
                }
                _ => return Err("Write a host and a port, with no path: tcp://127.0.0.1:443".into()),
            }
        }
        _ => return Err("Write tcp://HOST:PORT, an http:// or https:// URL, exec:COMMAND, api-server, or none.".into()),
    }))
}

fn hook(values: &Values) -> Result<Option<Hook>, ConfigError> {
    let Some(command) = values.optional(&ON_CHANGE, parse::command)? else { return Ok(None) };
    let timeout = values.get(&ON_CHANGE_TIMEOUT, parse::duration(SHORTEST..=Duration::from_secs(3600)))?;
    Ok(Some(Hook { command, timeout }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::load_with;

    #[test]
    fn a_named_api_server_is_checked_unless_it_is_the_vip() {
        let checking = |server| {
            let flags = "--vip 192.0.2.10 --control-plane --route-table 198 --check api-server --api-server";
            load_with(&format!("{flags} {server}"), &[]).unwrap().settings.groups.remove(0)
        };
        let named = checking("https://127.0.0.1:16443");
        assert!(matches!(named.check.as_ref().unwrap().target, CheckTarget::ApiServer(_)));
        assert!(Group { store: None, ..named }.control_plane().is_some());
        assert!(matches!(checking("https://192.0.2.10:6443").check.unwrap().target, CheckTarget::Readyz(_)));
    }
}
