//! Reads `--bgp-peer`: `ADDR:AS`, then any `+OPTION` for this peer alone.

use std::net::IpAddr;
use std::time::Duration;

use super::{BfdTimes, Bgp, BgpPeer, as_number};
use crate::config::error::quoted;
use crate::config::keys::*;
use crate::config::values::Values;
use crate::config::{ConfigError, Secret, parse};

const FORMS: &str =
    "Write ADDR:AS, such as 192.0.2.1:65001, [2001:db8::1]:65001, [fe80::1%eth0]:65001 or unnumbered:eth0:65001.";

/// What the flags say for every router that does not say otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PeerDefaults {
    pub multihop: bool,
    pub bfd: Option<BfdTimes>,
    sources: Vec<IpAddr>,
    next_hops: Vec<IpAddr>,
}

impl PeerDefaults {
    pub fn read(values: &Values, vips: &[IpAddr]) -> Result<Self, ConfigError> {
        let own = |text: &str| not_a_vip(text, vips);
        Ok(Self {
            multihop: values.switch(&BGP_MULTIHOP)?,
            bfd: values.switch(&BFD)?.then(|| usual_bfd_times(values)).transpose()?,
            sources: one_per_family(values, &BGP_SOURCE, own)?,
            next_hops: one_per_family(values, &BGP_NEXT_HOP, own)?,
        })
    }

    /// Gives the peer the source and the next hops that it lacks.
    pub fn add_addresses(&self, peer: &mut BgpPeer) {
        peer.source = peer.source.or(self.sources.iter().copied().find(|source| is_of_session(*source, peer)));
        for hop in &self.next_hops {
            match *hop {
                IpAddr::V4(v4) => _ = peer.next_hop_v4.get_or_insert(v4),
                IpAddr::V6(v6) => _ = peer.next_hop_v6.get_or_insert(v6),
            }
        }
    }
}

fn usual_bfd_times(values: &Values) -> Result<BfdTimes, ConfigError> {
    let interval = values.get(&BFD_INTERVAL, interval)?;
    Ok(BfdTimes { transmit: interval, receive: interval, multiplier: values.get(&BFD_MULTIPLIER, multiplier)? })
}

pub fn all(values: &Values, vips: &[IpAddr]) -> Result<Vec<BgpPeer>, ConfigError> {
    let defaults = PeerDefaults::read(values, vips)?;
    let texts = values.list(&BGP_PEER, |text| Ok(text.to_owned()))?;
    let spelling = values.spelling(&BGP_PEER);
    if texts.len() > Bgp::MAX_PEERS || texts.is_empty() && !values.is_set(&CONFIG_MAP) {
        return Err(ConfigError::new(format!("{spelling} names {} routers", texts.len()))
            .note(format!("BGP needs from 1 to {}: --bgp-peer 192.0.2.1:65001", Bgp::MAX_PEERS)));
    }
    let times = texts.iter().any(|text| text.contains("+bfd")).then(|| usual_bfd_times(values)).transpose()?;
    let template = BgpPeer {
        password: values.optional(&BGP_PASSWORD_FILE, |path| password_file(values, path))?,
        multihop: defaults.multihop,
        bfd: defaults.bfd,
        ..BgpPeer::at(None, values.optional(&BGP_INTERFACE, parse::word(15))?)
    };

    let mut peers: Vec<BgpPeer> = Vec::new();
    for text in &texts {
        let error =
            |why: String| ConfigError::new(format!("{spelling} cannot be {}", quoted(&redacted(text)))).note(why);
        let mut parts = text.split('+');
        let mut peer = template.clone();
        router(parts.next().unwrap_or_default(), &mut peer, vips).map_err(error)?;
        defaults.add_addresses(&mut peer);
        parts.try_for_each(|text| option(values, text, &mut peer, times, vips)).map_err(error)?;
        if peers.iter().any(|other| other.to_string() == peer.to_string()) {
            return Err(error("That router is named twice.".into()));
        }
        peers.push(peer);
    }
    Ok(peers)
}

/// The peer as an error may repeat it. kube-vip's form has a password after the AS, and a typo may put one anywhere.
fn redacted(text: &str) -> String {
    let head = text.split('+').next().unwrap_or_default();
    let address_end = match head.strip_prefix("unnumbered:") {
        Some(rest) => head.len() - rest.len(),
        None => head.find(']').filter(|_| head.starts_with('[')).unwrap_or(0),
    };
    match head[address_end..].match_indices(':').nth(1).map_or(head.len(), |(at, _)| address_end + at) {
        end if end < text.len() => format!("{}...", &text[..=end]),
        _ => text.to_owned(),
    }
}

fn router(text: &str, peer: &mut BgpPeer, vips: &[IpAddr]) -> Result<(), String> {
    let (host, asn) = text.rsplit_once(':').ok_or(FORMS)?;
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let (address, link) = match (host.strip_prefix("unnumbered:"), bracketed) {
        (Some(link), _) => (None, Some(link)),
        (_, Some(inside)) => inside.split_once('%').map_or((Some(inside), None), |(ip, link)| (Some(ip), Some(link))),
        _ => (Some(host), None),
    };
    if link.or(address.filter(|_| bracketed.is_none())).is_some_and(|name| name.is_empty() || name.contains(':')) {
        return Err(format!("{FORMS} A password goes in --bgp-password-file."));
    }
    peer.address = address.map(|address| not_a_vip(address, vips)).transpose()?;
    peer.link = link.map(parse::word(15)).transpose()?.or(peer.link.take());
    peer.remote_as = remote_as(asn)?;
    if is_link_local(peer) && peer.link.is_none() {
        return Err("A link-local address needs its link: [fe80::1%eth0]:65001.".into());
    }
    Ok(())
}

/// `None` accepts any AS.
pub fn remote_as(text: &str) -> Result<Option<u32>, String> {
    if text.eq_ignore_ascii_case("any") { Ok(None) } else { as_number(text).map(Some) }
}

fn option(
    values: &Values,
    text: &str,
    peer: &mut BgpPeer,
    times: Option<BfdTimes>,
    vips: &[IpAddr],
) -> Result<(), String> {
    match text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value))) {
        ("multihop", value) => peer.multihop = value.map_or(Ok(true), parse::boolean)?,
        ("bfd", value) => peer.bfd = value.map_or(Ok(times), |value| bfd(value, times))?,
        ("port", Some(port)) => peer.port = parse::port(port)?,
        ("password-file", Some(path)) => peer.password = Some(password_file(values, path)?),
        ("next-hop", Some(address)) => set_next_hop(peer, not_a_vip(address, vips)?),
        ("source", Some(address)) => peer.source = Some(source(address, peer, vips)?),
        _ => {
            return Err("The options are +multihop, +bfd, +bfd=TRANSMIT/RECEIVE/MULTIPLIER, +port=N, \
                        +password-file=FILE, +source=ADDR and +next-hop=ADDR."
                .into());
        }
    }
    Ok(())
}

pub fn source(text: &str, peer: &BgpPeer, vips: &[IpAddr]) -> Result<IpAddr, String> {
    match not_a_vip(text, vips)? {
        source if is_of_session(source, peer) => Ok(source),
        _ => Err("The source must be the same kind of address as the router's.".into()),
    }
}

pub fn is_link_local(peer: &BgpPeer) -> bool {
    peer.address.is_none_or(|address| matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()))
}

fn is_of_session(source: IpAddr, peer: &BgpPeer) -> bool {
    match source {
        IpAddr::V4(_) => peer.address.is_some_and(|address| address.is_ipv4()),
        IpAddr::V6(v6) => {
            !peer.address.is_some_and(|at| at.is_ipv4()) && v6.is_unicast_link_local() == is_link_local(peer)
        }
    }
}

pub fn set_next_hop(peer: &mut BgpPeer, address: IpAddr) {
    match address {
        IpAddr::V4(v4) => peer.next_hop_v4 = Some(v4),
        IpAddr::V6(v6) => peer.next_hop_v6 = Some(v6),
    }
}

/// A router may be a daemon on this node, so a loopback address is allowed.
pub fn not_a_vip(text: &str, vips: &[IpAddr]) -> Result<IpAddr, String> {
    match text.parse().ok().filter(IpAddr::is_loopback).map_or_else(|| parse::unicast(text), Ok)? {
        address if vips.contains(&address) => Err("That is the VIP, which a session cannot depend on.".into()),
        address => Ok(address),
    }
}

fn one_per_family(
    values: &Values,
    key: &'static Key,
    parse: impl Fn(&str) -> Result<IpAddr, String>,
) -> Result<Vec<IpAddr>, ConfigError> {
    match values.list(key, parse)?.as_slice() {
        addresses @ ([] | [_]) => Ok(addresses.to_vec()),
        &[one, other] if one.is_ipv4() != other.is_ipv4() => Ok(vec![one, other]),
        _ => Err(ConfigError::new(format!("{} has two addresses of one family", values.spelling(key))).note(
            "Give at most one IPv4 and one IPv6 address. A peer can have its own: --bgp-peer ADDR:AS+source=ADDR",
        )),
    }
}

fn password_file(values: &Values, path: &str) -> Result<Secret, String> {
    match values.password(path)? {
        password if password.expose().len() <= BgpPeer::MAX_PASSWORD => Ok(password),
        _ => Err(format!("A TCP MD5 password has at most {} bytes.", BgpPeer::MAX_PASSWORD)),
    }
}

/// A switch that turns on the `usual` timers, or timers of its own.
pub fn bfd(text: &str, usual: Option<BfdTimes>) -> Result<Option<BfdTimes>, String> {
    if text.contains('/') {
        bfd_times(text).map(Some)
    } else {
        parse::boolean(text).map(|is_on| usual.filter(|_| is_on))
    }
}

fn bfd_times(text: &str) -> Result<BfdTimes, String> {
    let [transmit, receive, count] = text.split('/').collect::<Vec<_>>()[..] else {
        return Err("Write two intervals and a multiplier: 300ms/300ms/3.".into());
    };
    Ok(BfdTimes { transmit: interval(transmit)?, receive: interval(receive)?, multiplier: multiplier(count)? })
}

fn interval(text: &str) -> Result<Duration, String> {
    parse::duration(Duration::from_millis(10)..=Duration::from_secs(60))(text)
}

fn multiplier(text: &str) -> Result<u8, String> {
    parse::number(1..=u8::MAX)(text)
}
