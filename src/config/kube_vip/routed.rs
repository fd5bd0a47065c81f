//! Translates kube-vip's BGP and routing-table modes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::ByteString;

use super::input::switch;
use super::translate::{Translator, seconds};
use crate::config::keys::*;
use crate::config::{ConfigError, Secret};

const DEFAULT_AS: &str = "65000";

/// A peer as kube-vip describes it. All but the password is checked again as a native setting.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Peer {
    /// As `--bgp-peer` spells it, up to the AS.
    host: String,
    asn: String,
    password: Vec<u8>,
    multihop: bool,
    bfd: Option<String>,
    /// The `mpbgp_` settings that it has of its own.
    next_hops: BTreeMap<String, String>,
}

impl Translator<'_> {
    pub(super) fn table(&mut self) -> Result<(), ConfigError> {
        let input = self.input;
        // Zero stands for the main table, and for the lowest protocol.
        let id = input.text("vip_routingtableid").map_or("198", |id| if id == "0" { "254" } else { id });
        self.set(&ROUTE_TABLE, "vip_routingtableid", [id]);
        let protocol = input.text("vip_routingprotocol").map(|protocol| if protocol == "0" { "1" } else { protocol });
        self.set(&ROUTE_PROTOCOL, "vip_routingprotocol", protocol);
        if let Some(setting) = input.get("vip_routingtabletype") {
            let kind = match setting.integer()? {
                0 | 1 => "unicast",
                2 => "local",
                6 => "blackhole",
                _ => return Err(setting.invalid("Choose 1 (unicast), 2 (local) or 6 (blackhole).")),
            };
            self.set(&ROUTE_TYPE, "vip_routingtabletype", [kind]);
        }
        // kube-vip checks the server that it is given, unless it is given a check too or cannot read a host.
        let names_a_server = input.text("kubernetes_addr").is_some_and(|address| address.contains("://"));
        if input.is_on("cp_enable")? && names_a_server && input.text("control_plane_health_check_address").is_none() {
            self.set(&CHECK, "kubernetes_addr", ["api-server"]);
        }
        self.routed_addresses("vip_routingtable")?;
        self.health_check()
    }

    pub(super) fn bgp(&mut self) -> Result<(), ConfigError> {
        let input = self.input;
        let hold_time = input.get("bgp_hold_time").map_or(Ok(30), seconds)?;
        self.set(&BGP_HOLD_TIME, "bgp_hold_time", [format!("{hold_time}s")]);
        self.copy(&BGP_INTERFACE, "bgp_sourceif");
        match (input.text("annotation"), &self.invocation.annotations) {
            (None, _) => self.sessions_of_settings()?,
            (Some(prefix), Some(annotations)) => self.sessions_of_annotations(prefix, annotations)?,
            (Some(_), None) => self.awaits_annotations = true,
        }
        self.routed_addresses("bgp_enable")?;
        self.health_check()
    }

    /// `mode` is the setting that chose routing.
    fn routed_addresses(&mut self, mode: &str) -> Result<(), ConfigError> {
        self.set(&KUBE_VIP_LEFTOVERS, mode, ["true"]);
        self.copy_switch(&GLOBAL_SCOPE, "vip_interfaceloglobal")
    }

    fn health_check(&mut self) -> Result<(), ConfigError> {
        if !self.input.is_on("cp_enable")? {
            return Ok(());
        }
        let Some(url) = self.input.text("control_plane_health_check_address") else { return Ok(()) };
        self.set(&CHECK, "control_plane_health_check_address", [url]);
        self.copy(&CHECK_CA_FILE, "control_plane_health_check_ca_path");
        for (key, name, default) in [
            (&CHECK_INTERVAL, "control_plane_health_check_period_seconds", 5),
            (&CHECK_TIMEOUT, "control_plane_health_check_timeout_seconds", 3),
        ] {
            self.set(key, name, [format!("{}s", self.input.get(name).map_or(Ok(default), seconds)?)]);
        }
        Ok(())
    }

    fn sessions_of_settings(&mut self) -> Result<(), ConfigError> {
        let input = self.input;
        self.set(&BGP_AS, "bgp_as", [input.text("bgp_as").unwrap_or(DEFAULT_AS)]);
        self.copy(&BGP_ROUTER_ID, "bgp_routerid");
        self.copy(&BGP_SOURCE, "bgp_sourceip");
        let mut peers = Vec::new();
        for list in input.all("bgp_peers") {
            for (number, text) in (1_usize..).zip(list.text.split(',').map(str::trim).filter(|text| !text.is_empty())) {
                // The text may hold a password, in any field if one is missing.
                let error = |why| ConfigError::new(format!("peer {number} of {} {why}", list.spelling));
                let layout = "Write ADDRESS:AS:PASSWORD:MULTIHOP, with an IPv6 address in brackets.";
                let mut peer = Peer::parse(text).map_err(|why| error(why).note(layout))?;
                if let Some(Some(password)) = list.passwords.get(number - 1) {
                    peer.password = password.as_str().into();
                }
                peers.push(peer);
            }
        }
        if let Some(address) = input.get("bgp_peeraddress").filter(|address| !address.text.is_empty()) {
            peers.push(Peer {
                host: host(&address.text).ok_or_else(|| {
                    ConfigError::new(format!("{} is not an IP address", address.spelling))
                        .note("Write the address alone. The AS and password go in bgp_peeras and bgp_peerpass.")
                })?,
                asn: input.text("bgp_peeras").unwrap_or(DEFAULT_AS).into(),
                password: input.text("bgp_peerpass").unwrap_or_default().into(),
                multihop: input.is_on("bgp_multihop")?,
                ..Peer::default()
            });
        }
        if peers.is_empty() {
            return Err(ConfigError::new("BGP is on, but no peer is given").note("Set bgp_peers=192.0.2.1:65001"));
        }
        // The same peer may be given in several ways.
        let mut seen = BTreeSet::new();
        peers.retain(|peer| seen.insert(peer.clone()));
        self.peers(if input.text("bgp_peers").is_some() { "bgp_peers" } else { "bgp_peeraddress" }, peers)
    }

    fn sessions_of_annotations(
        &mut self,
        prefix: &str,
        annotations: &BTreeMap<String, String>,
    ) -> Result<(), ConfigError> {
        let own = || {
            annotations.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.strip_prefix('/')?, value)))
        };
        let optional = |name| {
            let found = own().find(|(key, _)| key.strip_prefix("bgp-peers-0-").unwrap_or(key) == name);
            found.map(|(_, value)| value.trim()).filter(|value| !value.is_empty())
        };
        let wrong = |name: &str, why: &str| {
            ConfigError::new(format!("the Node's annotation {prefix}/{name} {why}"))
                .note(format!("Set it: kubectl annotate --overwrite node NODE {prefix}/{name}=VALUE"))
        };
        let required = |name| optional(name).ok_or_else(|| wrong(name, "is missing"));

        self.set(&BGP_AS, "annotation", [required("node-asn")?]);
        let source = required("src-ip")?;
        self.set(&BGP_SOURCE, "annotation", [source]);
        self.set(&BGP_ROUTER_ID, "annotation", Some(source).filter(|source| !source.contains(':')));
        let ByteString(password) = serde_json::from_value(optional("bgp-pass").unwrap_or_default().into())
            .map_err(|_| wrong("bgp-pass", "is not base64"))?;
        let multihop = optional("peer-multi-hop").map_or(Some(false), switch);
        let multihop = multihop.ok_or_else(|| wrong("peer-multi-hop", "is neither true nor false"))?;

        let is_peer = |key: &str| key == "peer-ip" || key.starts_with("bgp-peers-") && key.ends_with("-peer-ip");
        let addresses = own().filter(|(key, _)| is_peer(key)).flat_map(|(_, list)| list.split(',')).map(str::trim);
        let mut peers = Vec::new();
        for address in addresses.filter(|address| !address.is_empty()) {
            let host = host(address).ok_or_else(|| wrong("peer-ip", "is not a list of IP addresses"))?;
            peers.push(Peer {
                host,
                asn: required("peer-asn")?.into(),
                password: password.clone(),
                multihop,
                ..Peer::default()
            });
        }
        if peers.is_empty() { Err(wrong("peer-ip", "is missing")) } else { self.peers("annotation", peers) }
    }

    fn peers(&mut self, from: &str, peers: Vec<Peer>) -> Result<(), ConfigError> {
        let mut texts = Vec::new();
        for (number, peer) in (1..).zip(peers) {
            let mut options = Vec::from_iter(peer.multihop.then(|| "multihop".to_owned()));
            options.extend(peer.bfd.iter().map(|times| format!("bfd={times}")));
            options.extend(self.fixed_next_hop(&peer)?.map(|address| format!("next-hop={address}")));
            if !peer.password.is_empty() {
                let path = format!("/etc/vipd/bgp-password-{number}");
                options.push(format!("password-file={path}"));
                self.layer.passwords.push((path, Secret::new(peer.password)));
            }
            texts.push([vec![format!("{}:{}", peer.host, peer.asn)], options].concat().join("+"));
        }
        self.set(&BGP_PEER, from, texts);
        Ok(())
    }

    /// The next hop for the family that is not the session's. The two `auto_` choices are vipd's default.
    fn fixed_next_hop(&self, peer: &Peer) -> Result<Option<IpAddr>, ConfigError> {
        let setting = |name: &str| {
            let own = peer.next_hops.get(name).map(String::as_str).filter(|text| !text.is_empty());
            own.or(self.input.text(name))
        };
        let name = if peer.host.contains(':') { "mpbgp_ipv4" } else { "mpbgp_ipv6" };
        match setting("mpbgp_nexthop") {
            None | Some("auto_sourceip" | "auto_sourceif") => Ok(None),
            Some("fixed") => setting(name)
                .map(str::parse)
                .transpose()
                .map_err(|_| ConfigError::new(format!("{name} is not an IP address"))),
            Some(_) => Err(ConfigError::new("mpbgp_nexthop has an unknown value")
                .note("Choose fixed, auto_sourceip or auto_sourceif.")),
        }
    }
}

impl Peer {
    /// `ADDR:AS[:password[:multihop[:port[:mpbgp[:bfd]]]]]`. Before v1.2.2, `mpbgp` came last, after a slash.
    /// The error completes a sentence about the peer.
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (text, older_mpbgp) = text.find("/mpbgp_").map_or((text, ""), |at| (&text[..at], &text[at + 1..]));
        let (host, rest) = if let Some(rest) = text.strip_prefix("unnumbered:") {
            let (link, rest) = rest.split_once(':').unwrap_or((rest, "0"));
            (Some(format!("unnumbered:{link}")), rest)
        } else {
            let bracketed = text.strip_prefix('[').and_then(|text| text.split_once("]:"));
            let (address, rest) = bracketed.or(text.split_once(':')).ok_or("has no AS")?;
            (host(address), rest)
        };
        let host = host.ok_or("does not start with an IP address")?;
        let mut fields = rest.split(':');
        // kube-vip reads the port and always dials 179.
        let [asn, password, multihop, _port, mpbgp, bfd] = [(); 6].map(|()| fields.next().unwrap_or_default());
        let pairs = [mpbgp, older_mpbgp].into_iter().flat_map(|list| list.split(';')).filter(|pair| !pair.is_empty());
        let next_hop = |pair: &str| match pair.split_once('=') {
            Some((name @ ("mpbgp_nexthop" | "mpbgp_ipv4" | "mpbgp_ipv6"), value)) => Ok((name.into(), value.into())),
            _ => Err("has an unknown MP-BGP option"),
        };
        Ok(Self {
            host,
            asn: match asn.parse::<u32>().map_err(|_| "has no AS number after its address")? {
                0 => "any".into(),
                asn => asn.to_string(),
            },
            password: password.into(),
            multihop: !multihop.is_empty() && switch(multihop).ok_or("has neither true nor false for multihop")?,
            bfd: bfd_times(bfd).ok_or("has BFD options that are not like true;300;300;3")?,
            next_hops: pairs.map(next_hop).collect::<Result<_, _>>()?,
        })
    }
}

/// An IP address as `--bgp-peer` spells it.
fn host(text: &str) -> Option<String> {
    let address: IpAddr = text.split_once('%').map_or(text, |(address, _)| address).parse().ok()?;
    Some(if address.is_ipv6() { format!("[{text}]") } else { text.to_owned() })
}

/// From `enable;receive;transmit;multiplier`, in milliseconds.
fn bfd_times(text: &str) -> Option<Option<String>> {
    let number = |text: &str, default: u32| if text.is_empty() { Some(default) } else { text.parse().ok() };
    match text.split(';').collect::<Vec<_>>()[..] {
        [""] => Some(None),
        [enable, receive, transmit, multiplier, ..] => {
            let times = format!("{}ms/{}ms/{}", number(transmit, 300)?, number(receive, 300)?, number(multiplier, 3)?);
            Some(switch(enable)?.then_some(times))
        }
        _ => None,
    }
}
