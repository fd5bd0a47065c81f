//! Builds the settings of a group's store.

use std::net::IpAddr;
use std::time::Duration;

use humantime::format_duration;

use super::keys::*;
use super::parse::{self, DAY};
use super::values::Values;
use super::{ConfigError, Etcd, KubeAccess, Store, read};
use crate::election::LeaseTimes;

pub const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";

/// `known_as` is the lead VIP, or the host name of a group whose VIP may change.
pub fn build(
    values: &Values,
    lead: IpAddr,
    known_as: &str,
    warnings: &mut Vec<String>,
) -> Result<Option<Store>, ConfigError> {
    let control_plane = values.switch(&CONTROL_PLANE)?;
    if values.is_set(&ETCD) {
        return etcd(values, known_as, control_plane).map(|etcd| Some(Store::Etcd(etcd)));
    }
    if !control_plane && !values.is_set(&LEASE) {
        if !values.is_set(&KUBECONFIG) {
            return Ok(None);
        }
        warnings.push(
            "the default Lease is the control plane's. If this VIP is for something else, \
             give it its own with --lease NAMESPACE/NAME; otherwise add --control-plane."
                .into(),
        );
    }
    let lease = values.get(&LEASE, parse::lease)?;
    Ok(Some(Store::Kubernetes {
        access: kube_access(values)?,
        older_lease: values.optional(&OLDER_LEASE, parse::lease)?.filter(|older| *older != lease),
        lease,
        node_label: values.switch(&LABEL_NODE)?.then_some(lead),
    }))
}

/// A kubeconfig that is not there yet is not an error: kubeadm writes it later.
pub fn kube_access(values: &Values) -> Result<KubeAccess, ConfigError> {
    let control_plane = values.switch(&CONTROL_PLANE)?;
    Ok(KubeAccess {
        kubeconfigs: values.list_or(&KUBECONFIG, control_plane.then_some(ADMIN_CONF), parse::path)?,
        server: values.optional(&API_SERVER, |text| {
            parse::url(&parse::with_scheme(text, "https"), &["http", "https"], "https://192.0.2.1:6443")
        })?,
        port: values.get(&API_PORT, parse::port)?,
        control_plane,
    })
}

pub fn lease_times(values: &Values) -> Result<LeaseTimes, ConfigError> {
    let timer = || parse::duration(Duration::from_millis(100)..=DAY);
    let times = LeaseTimes {
        duration: values.get(&LEASE_DURATION, parse::whole_seconds(1..=DAY.as_secs()))?,
        renew_deadline: values.get(&LEASE_RENEW_DEADLINE, timer())?,
        renew_every: values.get(&LEASE_RENEW_INTERVAL, timer())?,
    };
    if times.duration > times.renew_deadline && times.renew_deadline * 5 > times.renew_every * 6 {
        return Ok(times);
    }
    let [duration, deadline, every] = [times.duration, times.renew_deadline, times.renew_every].map(format_duration);
    Err(ConfigError::new(format!(
        "the Lease's timers do not fit: duration {duration}, renew deadline {deadline}, renew interval {every}"
    ))
    .note("The duration must exceed the renew deadline, and that must exceed 1.2 renew intervals.")
    .note("For example: --lease-duration 5s --lease-renew-deadline 3s --lease-renew-interval 1s"))
}

fn etcd(values: &Values, known_as: &str, control_plane: bool) -> Result<Etcd, ConfigError> {
    if !cfg!(feature = "etcd") {
        return Err(ConfigError::new(format!("{} needs a vipd built with etcd support", values.spelling(&ETCD)))
            .note("Install protoc (on Debian: apt install protobuf-compiler libprotobuf-dev).")
            .note("Then, in vipd's source: cargo install --locked --path . --features etcd"));
    }
    if values.is_set(&LEASE) {
        return Err(ConfigError::new(format!(
            "{} and {} name two stores",
            values.spelling(&ETCD),
            values.spelling(&LEASE)
        ))
        .note("A group has one. Remove either; an election in etcd is named by --etcd-election."));
    }
    let ca_file = values.optional(&ETCD_CA_FILE, parse::readable_file)?;
    let identity = both(values, (&ETCD_CERT_FILE, parse::readable_file), (&ETCD_KEY_FILE, parse::readable_file))?;
    let login = both(values, (&ETCD_USER, parse::word(255)), (&ETCD_PASSWORD_FILE, |f| read::password(f.as_ref())))?;
    let has_tls_files = ca_file.is_some() || identity.is_some();
    let endpoints = values.list(&ETCD, |text| endpoint(text, has_tls_files))?;
    if endpoints.iter().any(|url| url.starts_with("https:") != endpoints[0].starts_with("https:")) {
        return Err(ConfigError::new(format!("{} mixes http and https", values.spelling(&ETCD)))
            .note("Give every member the same scheme."));
    }
    let default = if control_plane { "kube-system-plndr-cp-lock".to_owned() } else { format!("vipd/{known_as}") };
    let election = values.get_or(&ETCD_ELECTION, Some(&default), prefix)?;
    let older_election = values.optional(&OLDER_ETCD_ELECTION, prefix)?.filter(|older| *older != election);
    Ok(Etcd { endpoints, election, older_election, ca_file, identity, login, waits_for_expiry: false })
}

fn prefix(text: &str) -> Result<String, String> {
    match text.trim_end_matches('/') {
        "" => Err("That would cover other programs' keys. Give a name, such as vipd/web.".into()),
        prefix => parse::word(512)(prefix),
    }
}

/// The scheme may be left out, and so may etcd's usual port.
fn endpoint(text: &str, has_tls_files: bool) -> Result<String, String> {
    let scheme = if has_tls_files { "https" } else { "http" };
    let url = parse::url(&parse::with_scheme(text, scheme), &["http", "https"], "https://192.0.2.1:2379")?;
    match (url.scheme_str().unwrap_or(scheme), url.path()) {
        ("http", _) if has_tls_files => Err("Certificates are given, and http would not use them. Write https.".into()),
        (scheme, "" | "/") => {
            Ok(format!("{scheme}://{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(2379)))
        }
        _ => Err("Leave out the path: https://192.0.2.1:2379".into()),
    }
}

/// Two settings that make sense only together.
fn both<A, B>(
    values: &Values,
    first: (&'static Key, impl Fn(&str) -> Result<A, String>),
    second: (&'static Key, impl Fn(&str) -> Result<B, String>),
) -> Result<Option<(A, B)>, ConfigError> {
    let (given, missing) = match (values.optional(first.0, first.1)?, values.optional(second.0, second.1)?) {
        (Some(a), Some(b)) => return Ok(Some((a, b))),
        (None, None) => return Ok(None),
        (Some(_), None) => (first.0, second.0),
        (None, Some(_)) => (second.0, first.0),
    };
    Err(ConfigError::new(format!("{} is given without --{}", values.spelling(given), missing.name))
        .note(format!("Add --{} {}, or remove it.", missing.name, missing.placeholder)))
}
