//! Reads the tunnels of a Secret: kube-vip's key `tunnels`, and any key that is named like a file of wg-quick's.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::ByteString;

use super::tunnel::{self, DEFAULT_MTU, Fields, Tunnel};
use super::wg_quick;
use crate::config::yaml::{self, Node, Value};
use crate::config::{parse, read};

/// As in kube-vip.
const KEEPALIVE_SECONDS: u16 = 5;

#[derive(Clone, Debug)]
pub struct Entry {
    /// The tunnel's name, or where the entry is if that is not valid.
    pub name: String,
    /// Its address may be known even if it is not valid.
    pub address: Option<IpAddr>,
    pub tunnel: Result<Tunnel, String>,
}

/// The error means that not even the entries' names are known.
pub fn entries_of(data: &BTreeMap<String, ByteString>, warnings: &mut Vec<String>) -> Result<Vec<Entry>, String> {
    let text = |value: &ByteString| read::decode(&value.0).ok_or_else(|| "It is not UTF-8 text.".to_owned());
    let listed = data.get("tunnels").map(|value| kube_vip_entries(&text(value)?)).transpose()?;
    let files = data.iter().filter_map(|(key, value)| {
        let name = key.strip_suffix(".conf")?;
        let tunnel = text(value).and_then(|text| wg_quick::parse(name, &text, warnings));
        Some(Entry { name: name.to_owned(), address: tunnel.as_ref().ok().map(Tunnel::address), tunnel })
    });
    match (listed, Vec::from_iter(files)) {
        (Some(listed), files) => Ok([listed, files].concat()),
        (None, files) if !files.is_empty() => Ok(files),
        _ if data.contains_key("privateKey") => Err("It has the one tunnel of older kube-vip releases. \
             List a tunnel for each address under the key `tunnels`."
            .into()),
        _ => Err("It has no key `tunnels`, and none that ends in `.conf`.".into()),
    }
}

fn kube_vip_entries(text: &str) -> Result<Vec<Entry>, String> {
    // The error's further lines may quote the text.
    let headline = |error: String| format!("{}.", error.lines().next().unwrap_or_default());
    match yaml::parse_one("Its key `tunnels`", text).map_err(|error| headline(error.to_string()))? {
        Some(Node { value: Value::Map(tunnels), .. }) => {
            Ok(tunnels.iter().map(|(name, node)| kube_vip_entry(name, node)).collect())
        }
        None => Ok(Vec::new()),
        Some(_) => Err("Its key `tunnels` must map each tunnel's name to its settings.".into()),
    }
}

fn kube_vip_entry(name: &str, node: &Node) -> Entry {
    let mut fields = Fields::default();
    if let Value::Map(pairs) = &node.value {
        for (field, value) in pairs {
            fields.0.extend(value.items().iter().filter_map(Node::as_text).map(|text| (field.as_str(), text)));
        }
    }
    Entry {
        name: tunnel::name(name).unwrap_or_else(|_| format!("at line {}", node.line)),
        address: fields.addresses("vip").ok().map(|addresses| addresses[0]),
        tunnel: kube_vip_tunnel(name, &fields),
    }
}

fn kube_vip_tunnel(name: &str, fields: &Fields) -> Result<Tunnel, String> {
    Ok(Tunnel {
        name: tunnel::name(name)?,
        addresses: fields.addresses("vip")?,
        private_key: fields.required("privateKey", tunnel::key)?,
        listen_port: fields.optional("listenPort", parse::port)?,
        mtu: DEFAULT_MTU,
        peer_key: fields.required("peerPublicKey", tunnel::key)?,
        preshared_key: None,
        endpoint: fields.required("peerEndpoint", tunnel::endpoint)?,
        allowed_ips: fields.allowed_ips("allowedIPs")?,
        keepalive_seconds: KEEPALIVE_SECONDS,
    })
}
