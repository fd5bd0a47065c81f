//! One tunnel, and the checks that both of its written forms share.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;

use crate::config::parse;

const MAX_TUNNELS: usize = 128;
const MAX_ADDRESSES: usize = 16;
/// Each is a rule, and a tunnel's rules must fit in one request to the kernel.
const MAX_ALLOWED_IPS: usize = 256;
const MAX_LINK_NAME: usize = 15;
pub(super) const DEFAULT_MTU: u16 = 1420;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tunnel {
    /// The name of its link.
    pub name: String,
    /// It carries traffic for these, and is up on the node that holds the first.
    pub addresses: Vec<IpAddr>,
    pub private_key: Key,
    /// Without one, the kernel chooses.
    pub listen_port: Option<u16>,
    pub mtu: u16,
    pub peer_key: Key,
    pub preshared_key: Option<Key>,
    pub endpoint: Endpoint,
    pub allowed_ips: Vec<IpNet>,
    pub keepalive_seconds: u16,
}

impl Tunnel {
    pub fn address(&self) -> IpAddr {
        self.addresses[0]
    }

    /// Says why it cannot run together with the others.
    pub fn check_beside(&self, others: &[Self]) -> Result<(), String> {
        if others.len() >= MAX_TUNNELS {
            return Err(format!("There may be at most {MAX_TUNNELS} tunnels."));
        }
        others.iter().try_for_each(|other| {
            let shared = if self.name == other.name {
                "name"
            } else if self.addresses.iter().any(|address| other.addresses.contains(address)) {
                "address"
            } else if self.listen_port.is_some() && self.listen_port == other.listen_port {
                "listening port"
            } else if (self.private_key, self.peer_key) == (other.private_key, other.peer_key) {
                // The peer would take both for one, and send to whichever spoke last.
                "private key"
            } else {
                return Ok(());
            };
            Err(format!("It has the same {shared} as the tunnel {}. Give each its own.", other.name))
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key([u8; 32]);

impl Key {
    pub fn expose(self) -> [u8; 32] {
        self.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("<key>")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoint {
    Address(SocketAddr),
    Name(String, u16),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(out),
            Self::Name(name, port) => write!(out, "{name}:{port}"),
        }
    }
}

/// A tunnel's fields as they were typed.
#[derive(Default)]
pub(super) struct Fields<'a>(pub Vec<(&'a str, &'a str)>);

type Parser<T> = fn(&str) -> Result<T, String>;

impl Fields<'_> {
    fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        let named = self.0.iter().filter(move |(typed, _)| typed.eq_ignore_ascii_case(name));
        named.map(|(_, value)| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn optional<T>(&self, name: &str, parse: Parser<T>) -> Result<Option<T>, String> {
        if self.values(name).count() > 1 {
            return Err(format!("It has more than one {name}. Keep one."));
        }
        self.values(name).next().map(parse).transpose().map_err(|why| format!("Its {name} is not valid. {why}"))
    }

    pub fn required<T>(&self, name: &str, parse: Parser<T>) -> Result<T, String> {
        self.optional(name, parse)?.ok_or_else(|| format!("It has no {name}. Add one."))
    }

    pub fn addresses(&self, name: &str) -> Result<Vec<IpAddr>, String> {
        self.list(name, MAX_ADDRESSES, |text| parse::unicast(&network(text)?.addr().to_string()))
    }

    pub fn allowed_ips(&self, name: &str) -> Result<Vec<IpNet>, String> {
        self.list(name, MAX_ALLOWED_IPS, |text| Ok(network(text)?.trunc()))
    }

    /// The field may be repeated, and each value may have commas.
    fn list<T>(&self, name: &str, most: usize, parse: Parser<T>) -> Result<Vec<T>, String> {
        let items = self.values(name).flat_map(|value| value.split([',', ' '])).filter(|item| !item.is_empty());
        match items.take(most + 1).map(parse).collect::<Result<Vec<T>, _>>() {
            Err(why) => Err(format!("Its {name} is not valid. {why}")),
            Ok(items) if items.is_empty() => Err(format!("It has no {name}. Add one.")),
            Ok(items) if items.len() > most => Err(format!("Its {name} has more than {most} items.")),
            Ok(items) => Ok(items),
        }
    }
}

/// It is also part of the name of an nftables table, which `nft` must be able to read back.
pub(super) fn name(text: &str) -> Result<String, String> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    let starts_well = text.starts_with(|letter: char| letter.is_ascii_alphanumeric());
    if !(starts_well && text.len() <= MAX_LINK_NAME && text.chars().all(is_allowed)) {
        return Err(format!(
            "Its name becomes a link's. Use up to {MAX_LINK_NAME} letters, digits, dots, dashes and underscores."
        ));
    }
    Ok(text.to_owned())
}

pub(super) fn key(text: &str) -> Result<Key, String> {
    let bytes = BASE64_STANDARD.decode(text).ok().and_then(|bytes| <[u8; 32]>::try_from(bytes).ok());
    bytes.map(Key).ok_or_else(|| "A key is 44 characters of Base64, as `wg genkey` prints.".into())
}

pub(super) fn endpoint(text: &str) -> Result<Endpoint, String> {
    let is_name = |host: &str| {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
        host.len() <= 253 && host.chars().all(is_allowed) && host.chars().any(|letter| letter.is_ascii_alphabetic())
    };
    match (text.parse::<SocketAddr>(), text.rsplit_once(':')) {
        (Ok(address), _) if address.port() != 0 => Ok(Endpoint::Address(address)),
        (_, Some((host, port))) if is_name(host) => Ok(Endpoint::Name(host.to_owned(), parse::port(port)?)),
        _ => Err("Write a host and a port, such as 203.0.113.1:51820 or [2001:db8::1]:51820.".into()),
    }
}

fn network(text: &str) -> Result<IpNet, String> {
    let parsed = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    parsed.map_err(|_| "Write an IP address with or without a prefix, such as 10.0.0.1/24.".into())
}
