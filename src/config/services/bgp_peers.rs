//! The routers in the ConfigMap's `bgp-peers`, which get only the Services' routes.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use super::fields::{Fields, name};
use super::{Pools, Selector, Services};
use crate::config::error::{nearest, quoted};
use crate::config::routed::{self, peer};
use crate::config::yaml::Node;
use crate::config::{Announcer, BfdTimes, Bgp, BgpPeer, BgpSession, ConfigError, Secret, parse};

const KEYS: &[&str] = &[
    "name",
    "address",
    "interface",
    "port",
    "as",
    "local-as",
    "node-selector",
    "password-key",
    "source",
    "next-hop",
    "router-id",
    "multihop",
    "hold-time",
    "graceful-restart",
    "bfd",
];
/// For the whole cluster. Each node has sessions with few of them.
const MAX_LISTED: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedPeer {
    pub name: String,
    /// Without one, every node dials it.
    pub node_selector: Option<Selector>,
    /// Where its password is, in the Secret that has the ConfigMap's name.
    pub password_key: Option<String>,
    pub peer: BgpPeer,
    /// Each of these that is absent is as the settings say.
    local_as: Option<u32>,
    router_id: Option<Ipv4Addr>,
    hold_time: Option<Duration>,
    graceful_restart: Option<Duration>,
    multihop: Option<bool>,
    bfd: Option<Option<BfdTimes>>,
}

impl ListedPeer {
    fn read(node: &Node) -> Result<Self, ConfigError> {
        if node.at("password").is_some() {
            return Err(ConfigError::new(format!("a BGP peer has a password (line {})", node.line)).note(
                "Many can read a ConfigMap. Put the password in a Secret of the same name, and add `password-key:`.",
            ));
        }
        let fields = Fields::of(node, "BGP peer", KEYS)?;
        let address = |text: &str| peer::not_a_vip(text, &[]);
        let mut peer =
            BgpPeer::at(fields.optional("address", address)?, fields.optional("interface", parse::word(15))?);
        if peer::is_link_local(&peer) && peer.link.is_none() {
            return Err(fields.missing(if peer.address.is_some() { "interface" } else { "address" }));
        }
        peer.remote_as = fields.required("as", peer::remote_as)?;
        peer.port = fields.optional("port", parse::port)?.unwrap_or(BgpPeer::PORT);
        peer.source = fields.optional("source", |text| peer::source(text, &peer, &[]))?;
        fields.list("next-hop", address)?.into_iter().for_each(|hop| peer::set_next_hop(&mut peer, hop));
        Ok(Self {
            name: fields.required("name", name)?,
            node_selector: fields.selector("node-selector")?,
            password_key: fields.optional("password-key", name)?,
            peer,
            local_as: fields.optional("local-as", routed::as_number)?,
            router_id: fields.optional("router-id", |text| routed::router_id(text, &[]))?,
            hold_time: fields.optional("hold-time", routed::hold_time)?,
            graceful_restart: fields.optional("graceful-restart", routed::restart_time)?,
            multihop: fields.optional("multihop", parse::boolean)?,
            bfd: fields.optional("bfd", |text| peer::bfd(text, Some(BfdTimes::DEFAULT)))?,
        })
    }

    /// `None` if neither this nor the settings give the node's AS.
    pub fn session(&self, settings: &Services, password: Option<Secret>) -> Option<BgpSession> {
        let given = if let Some(Announcer::Bgp(bgp, _)) = &settings.announcer { Some(bgp) } else { None };
        let defaults = &settings.peer_defaults;
        let (multihop, bfd) = (self.multihop.unwrap_or(defaults.multihop), self.bfd.unwrap_or(defaults.bfd));
        let mut peer = BgpPeer { password, multihop, bfd, ..self.peer.clone() };
        defaults.add_addresses(&mut peer);
        Some(BgpSession {
            local_as: self.local_as.or(given.map(|bgp| bgp.local_as))?,
            router_id: self.router_id.or(given.and_then(|bgp| bgp.router_id)),
            hold_time: self.hold_time.or(given.map(|bgp| bgp.hold_time)).unwrap_or(Bgp::DEFAULT_HOLD_TIME),
            graceful_restart: self.graceful_restart.or(given.and_then(|bgp| bgp.graceful_restart)),
            peer,
        })
    }
}

pub(super) fn read_all(nodes: &[Node]) -> Result<Vec<ListedPeer>, ConfigError> {
    if nodes.len() > MAX_LISTED {
        return Err(ConfigError::new(format!("bgp-peers has {} entries", nodes.len()))
            .note(format!("The most is {MAX_LISTED}.")));
    }
    let peers: Vec<_> = nodes.iter().map(ListedPeer::read).collect::<Result<_, _>>()?;
    let mut names = HashSet::new();
    match peers.iter().find(|peer| !names.insert(&peer.name)) {
        Some(twin) => {
            Err(ConfigError::new(format!("two BGP peers are named {}", quoted(&twin.name))).note("Rename one."))
        }
        None => Ok(peers),
    }
}

impl Pools {
    /// Checks that the pools name only routers that are listed. One that is given by its address may be a `--bgp-peer`.
    pub(super) fn check_peer_names(&self) -> Result<(), ConfigError> {
        let listed = HashSet::<&String>::from_iter(self.bgp_peers.iter().map(|peer| &peer.name));
        let is_address = |name: &str| name.contains(':') || name.parse::<Ipv4Addr>().is_ok();
        for pool in &self.list {
            let mut named = pool.announcing.iter().flat_map(|announcing| announcing.peers());
            if let Some(name) = named.find(|name| !listed.contains(name) && !is_address(name)) {
                let guess = nearest(name, &listed).map(|guess| format!("Did you mean `{guess}`?"));
                return Err(ConfigError::new(format!(
                    "pool {}: no BGP peer is named {}",
                    quoted(&pool.name),
                    quoted(name)
                ))
                .note(guess.unwrap_or("Add it to bgp-peers, or give the address of a --bgp-peer.".into())));
            }
        }
        Ok(())
    }
}

impl Services {
    /// Checks that a node with these settings can dial the routers.
    pub fn check_bgp_peers(&self, peers: &[ListedPeer]) -> Result<(), ConfigError> {
        for listed in peers {
            let error = |what| ConfigError::new(format!("BGP peer {}: {what}", quoted(&listed.name)));
            if matches!(self.announcer, Some(Announcer::Table(_))) {
                return Err(error("vipd runs with --route-table")
                    .note("The node's routing daemon then has the sessions. Remove bgp-peers, or that flag."));
            }
            if listed.session(self, None).is_none() {
                return Err(
                    error("local-as is missing").note("Add `local-as:` and the nodes' AS, or run vipd with --bgp-as.")
                );
            }
        }
        Ok(())
    }
}
