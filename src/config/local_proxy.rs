//! The settings of `--local-proxy`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use super::keys::*;
use super::values::Values;
use super::{ConfigError, Group, KubeAccess, Name, parse, store};

/// The one credential that every kubeadm node has.
pub const KUBELET_CONF: &str = "/etc/kubernetes/kubelet.conf";
pub const KUBELET_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const MAX_SEEDS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalProxy {
    pub address: SocketAddr,
    pub access: KubeAccess,
    pub seeds: Vec<Seed>,
    /// The directory in which the servers are remembered.
    pub cache: Option<PathBuf>,
    pub max_connections: usize,
}

/// Where an API server may be found before any has been asked.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seed {
    /// An address without brackets, or a DNS name.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Seed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(out, "[{host}]:{port}") } else { write!(out, "{host}:{port}") }
    }
}

pub fn build(values: &Values, groups: &[Group], warnings: &mut Vec<String>) -> Result<Option<LocalProxy>, ConfigError> {
    let Some(address) = values.optional(&LOCAL_PROXY, address)? else { return Ok(None) };
    let spelling = values.spelling(&LOCAL_PROXY);
    let mut access = store::kube_access(values)?;
    if access.kubeconfigs.is_empty() {
        access.kubeconfigs.push(KUBELET_CONF.into());
    }
    if access.control_plane && address.port() == access.port {
        return Err(ConfigError::new(format!("{spelling} has port {}, which the API server needs", access.port))
            .note("Choose another, such as 127.0.0.1:7445."));
    }
    if !address.ip().is_loopback() {
        warnings.push(format!(
            "{spelling} is not a loopback address, so other hosts can reach the API servers through this node."
        ));
    }
    let mut seeds = values.list(&LOCAL_PROXY_SEED, |text| match seed(text, access.port)? {
        seed if seed.to_string() == address.to_string() => {
            Err("That is the proxy itself. Name the VIP, or an API server.".into())
        }
        seed => Ok(seed),
    })?;
    if seeds.len() > MAX_SEEDS {
        return Err(ConfigError::new(format!("{} has {} seeds", values.spelling(&LOCAL_PROXY_SEED), seeds.len()))
            .note(format!("The most is {MAX_SEEDS}. One that answers is enough to find the other servers.")));
    }
    if let (true, [group]) = (access.control_plane, groups) {
        seeds.extend(group.election.vips.iter().map(|vip| Seed { host: vip.to_string(), port: access.port }));
    }
    if seeds.is_empty() && !access.control_plane && access.server.is_none() {
        warnings.push(format!(
            "{spelling} has no seed, so it finds no API server if the kubeconfig names the proxy and the cache is \
             out of date. Add the VIP: --local-proxy-seed 192.0.2.10"
        ));
    }
    Ok(Some(LocalProxy {
        address,
        access,
        seeds,
        cache: values.get(&LOCAL_PROXY_CACHE, cache)?,
        max_connections: values.get(&LOCAL_PROXY_MAX_CONNECTIONS, parse::number(1..=500_000))?,
    }))
}

/// A port alone means the loopback address, as the proxy is for this node.
fn address(text: &str) -> Result<SocketAddr, String> {
    match parse::port(text.strip_prefix(':').unwrap_or(text)) {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => {
            parse::listener(text).map_err(|_| "Write an address and a port: 127.0.0.1:7445 or [::1]:7445.".into())
        }
    }
}

/// Also accepts a server's URL, as in a kubeconfig.
fn seed(text: &str, default_port: u16) -> Result<Seed, String> {
    let invalid = || "Write an address or a DNS name, with or without a port: 192.0.2.10 or [2001:db8::10]:6443.";
    let text = text.strip_prefix("https://").unwrap_or(text).trim_end_matches('/');
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if text.parse::<IpAddr>().is_err() && !text.ends_with(']') => {
            (host, parse::port(port).map_err(|_| invalid())?)
        }
        _ => (text, default_port),
    };
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) if address.is_unspecified() || address.is_multicast() => Err(invalid().into()),
        Ok(address) => Ok(Seed { host: address.to_canonical().to_string(), port }),
        Err(_) if Name::is_one(host) => Ok(Seed { host: parse::word(253)(host)?, port }),
        Err(_) => Err(invalid().into()),
    }
}

fn cache(text: &str) -> Result<Option<PathBuf>, String> {
    match text {
        _ if text.eq_ignore_ascii_case("none") => Ok(None),
        _ if text.starts_with('/') && !text.split('/').any(|part| part == "..") => Ok(Some(text.into())),
        _ => Err("Give a directory's whole path, such as /var/lib/vipd, or none.".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_is_taken_as_people_and_kubeconfigs_write_it() {
        for (text, meant) in [
            ("192.0.2.10", "192.0.2.10:6443"),
            ("https://api.example:443/", "api.example:443"),
            ("2001:db8::10", "[2001:db8::10]:6443"),
            ("[2001:db8::10]", "[2001:db8::10]:6443"),
            ("[2001:db8::10]:8443", "[2001:db8::10]:8443"),
        ] {
            assert_eq!(seed(text, 6443).unwrap().to_string(), meant);
        }
        for text in ["", "192.0.2", "0.0.0.0", "api:", "api:0", "api:99999", "http://api", "me@api", "api/path"] {
            assert!(seed(text, 6443).is_err(), "{text}");
        }
    }
}
