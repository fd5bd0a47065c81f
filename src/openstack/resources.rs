//! What vipd reads of the cloud's resources. Fields that an extension adds may be missing.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::http::dial::excerpt;

#[derive(Clone, Copy, Debug)]
pub enum Service {
    Neutron,
    Nova,
}

pub trait Resource: DeserializeOwned {
    const SERVICE: Service = Service::Neutron;
    const PATH: &str;
    /// Its key in a body. That of a list ends in an `s`.
    const SINGULAR: &str;
}

pub trait Named: Resource {
    fn id(&self) -> &str;
    fn name(&self) -> &str;

    /// The value of `?name=` that finds at least those with this name.
    fn name_filter(name: &str) -> String {
        name.to_owned()
    }

    /// The name, or the ID of what has none.
    fn label(&self) -> String {
        excerpt(if self.name().is_empty() { self.id() } else { self.name() })
    }
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

#[derive(Clone, Debug, Deserialize)]
pub struct Port {
    pub id: String,
    #[serde(default, deserialize_with = "or_default")]
    pub name: String,
    pub description: Option<String>,
    pub network_id: String,
    pub mac_address: String,
    pub fixed_ips: Vec<FixedIp>,
    #[serde(default, deserialize_with = "or_default")]
    pub device_id: String,
    #[serde(default, deserialize_with = "or_default")]
    pub device_owner: String,
    #[serde(default, deserialize_with = "or_default")]
    pub allowed_address_pairs: Vec<Pair>,
    pub port_security_enabled: Option<bool>,
    #[serde(default, deserialize_with = "or_default")]
    pub security_groups: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub tags: Vec<String>,
    pub revision_number: Option<u64>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct FixedIp {
    pub ip_address: IpAddr,
}

/// It is sent back as it came, less the fields that cannot be written.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Pair {
    /// An address, or a CIDR.
    pub ip_address: String,
    pub mac_address: String,
}

impl Port {
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.fixed_ips.iter().any(|fixed| fixed.ip_address == address)
    }

    pub fn has_port_security(&self) -> bool {
        self.port_security_enabled != Some(false)
    }

    /// It belongs to a server, a router or the like, and does not merely reserve its addresses.
    pub fn is_attached(&self) -> bool {
        !self.device_id.is_empty() && !self.device_owner.is_empty()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "port {}", self.label())
    }
}

impl Pair {
    pub fn address(&self) -> Option<IpAddr> {
        self.ip_address.parse().ok()
    }

    pub fn cidr(&self) -> Option<IpNet> {
        self.ip_address.parse().ok()
    }

    /// The one address that it allows, however that is written.
    pub fn host(&self) -> Option<IpAddr> {
        self.address().or(self.cidr().filter(|net| net.prefix_len() == net.max_prefix_len()).map(|net| net.addr()))
    }
}

#[derive(Debug, Deserialize)]
pub struct Network {
    pub id: String,
    #[serde(default, deserialize_with = "or_default")]
    pub name: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Subnet {
    pub id: String,
    pub network_id: String,
    pub cidr: IpNet,
}

#[derive(Debug, Deserialize)]
pub struct FloatingIp {
    pub id: String,
    pub floating_ip_address: IpAddr,
    pub floating_network_id: String,
    pub port_id: Option<String>,
    pub fixed_ip_address: Option<IpAddr>,
    pub description: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub tags: Vec<String>,
    pub revision_number: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct SecurityGroup {
    pub id: String,
    #[serde(default, deserialize_with = "or_default")]
    pub name: String,
    #[serde(default, deserialize_with = "or_default")]
    pub security_group_rules: Vec<Rule>,
}

#[derive(Debug, Deserialize)]
pub struct Rule {
    pub id: String,
    pub security_group_id: String,
    pub direction: String,
    pub ethertype: String,
    pub protocol: Option<String>,
    pub port_range_min: Option<u16>,
    pub port_range_max: Option<u16>,
    pub remote_group_id: Option<String>,
    pub remote_address_group_id: Option<String>,
    pub remote_ip_prefix: Option<String>,
    pub description: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Server {
    pub id: String,
    pub name: String,
}

macro_rules! resources {
    ($($resource:ty: $path:literal, $singular:literal;)*) => {
        $(impl Resource for $resource {
            const PATH: &str = $path;
            const SINGULAR: &str = $singular;
        })*
    };
}

resources! {
    Port: "ports", "port";
    Network: "networks", "network";
    Subnet: "subnets", "subnet";
    FloatingIp: "floatingips", "floatingip";
    SecurityGroup: "security-groups", "security_group";
    Rule: "security-group-rules", "security_group_rule";
}

macro_rules! named {
    ($($resource:ty),*) => {
        $(impl Named for $resource {
            fn id(&self) -> &str {
                &self.id
            }

            fn name(&self) -> &str {
                &self.name
            }
        })*
    };
}

named!(Port, Network, SecurityGroup);

impl Resource for Server {
    const SERVICE: Service = Service::Nova;
    const PATH: &str = "servers";
    const SINGULAR: &str = "server";
}

impl Named for Server {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        &self.name
    }

    /// Nova takes a regular expression, in the dialect of its database.
    fn name_filter(name: &str) -> String {
        name.replace(|letter: char| letter.is_ascii_punctuation() && !"-_".contains(letter), ".")
    }
}
