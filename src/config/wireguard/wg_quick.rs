//! Reads a tunnel from a file of wg-quick's.

use super::tunnel::{self, DEFAULT_MTU, Fields, Tunnel};
use crate::config::parse;

/// The peer cannot reach a node behind NAT without keepalives, so a tunnel always has them.
const DEFAULT_KEEPALIVE_SECONDS: u16 = 25;
const OF_INTERFACE: [&str; 4] = ["Address", "PrivateKey", "ListenPort", "MTU"];
const OF_PEER: [&str; 5] = ["PublicKey", "PresharedKey", "Endpoint", "AllowedIPs", "PersistentKeepalive"];
const IGNORED: [&str; 8] = ["DNS", "Table", "FwMark", "SaveConfig", "PreUp", "PostUp", "PreDown", "PostDown"];

pub fn parse(name: &str, text: &str, warnings: &mut Vec<String>) -> Result<Tunnel, String> {
    let fields = fields(text, warnings)?;
    Ok(Tunnel {
        name: tunnel::name(name)?,
        addresses: fields.addresses("Address")?,
        private_key: fields.required("PrivateKey", tunnel::key)?,
        listen_port: fields.optional("ListenPort", number_or_off)?.flatten(),
        mtu: fields.optional("MTU", |text| parse::number(1280..=65_000)(text))?.unwrap_or(DEFAULT_MTU),
        peer_key: fields.required("PublicKey", tunnel::key)?,
        preshared_key: fields.optional("PresharedKey", tunnel::key)?,
        endpoint: fields.required("Endpoint", tunnel::endpoint)?,
        allowed_ips: fields.allowed_ips("AllowedIPs")?,
        keepalive_seconds: (fields.optional("PersistentKeepalive", number_or_off)?.flatten())
            .unwrap_or(DEFAULT_KEEPALIVE_SECONDS),
    })
}

fn number_or_off(text: &str) -> Result<Option<u16>, String> {
    if text == "0" || text.eq_ignore_ascii_case("off") { Ok(None) } else { parse::number(1..=u16::MAX)(text).map(Some) }
}

fn fields<'a>(text: &'a str, warnings: &mut Vec<String>) -> Result<Fields<'a>, String> {
    let (mut fields, mut known, mut has_peer) = (Fields::default(), &[][..], false);
    for (number, line) in (1..).zip(text.lines()) {
        let line = line.split('#').next().unwrap_or_default().trim();
        let (name, value) = line.split_once('=').unwrap_or((line, ""));
        let is_name = |known: &str| known.eq_ignore_ascii_case(name.trim_end());
        if is_name("[Interface]") {
            known = &OF_INTERFACE[..];
        } else if is_name("[Peer]") && has_peer {
            return Err(format!(
                "Line {number} begins a second [Peer]. A tunnel has one: keep the one that leads to the clients."
            ));
        } else if is_name("[Peer]") {
            (known, has_peer) = (&OF_PEER[..], true);
        } else if known.iter().any(|known| is_name(known)) {
            fields.0.push((name.trim_end(), value));
        } else if let Some(ignored) = IGNORED.into_iter().find(|ignored| is_name(ignored)) {
            warnings.push(format!("{ignored} is ignored: vipd routes the tunnel itself, and runs no commands for it."));
        } else if !line.is_empty() {
            return Err(format!(
                "Line {number} is not a setting of its section. [Interface] has {}, and [Peer] has {}.",
                OF_INTERFACE.join(", "),
                OF_PEER.join(", ")
            ));
        }
    }
    Ok(fields)
}
