//! `BGPPeer` and `BFDProfile`.

use std::net::IpAddr;
use std::time::Duration;

use serde::Serialize;

use super::Object;
use super::selector::{Selectors, simplified};
use crate::config::translation::{Remarks, is_default};
use crate::config::{ConfigError, ObjectName, parse};

const FIELDS: &str = "myASN localASN peerASN dynamicASN peerAddress interface vrf sourceAddress peerPort routerID \
                      holdTime keepaliveTime connectTime nodeSelectors password passwordSecret bfdProfile \
                      enableGracefulRestart ebgpMultiHop disableMP dualStackAddressFamily";
const BFD_FIELDS: &str =
    "transmitInterval receiveInterval detectMultiplier echoMode echoInterval passiveMode minimumTtl";

/// What MetalLB's own speaker asks for. A router may refuse vipd's shorter default.
const HOLD_TIME: Duration = Duration::from_secs(90);
/// What FRR asks for on MetalLB's behalf.
const RESTART_TIME: &str = "120s";

#[derive(PartialEq, Serialize)]
#[serde(untagged)]
enum As {
    Number(u32),
    Word(&'static str),
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Peer {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    address: Option<IpAddr>,
    #[serde(skip_serializing_if = "is_default")]
    interface: Option<String>,
    r#as: As,
    local_as: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub node_selector: Selectors,
    #[serde(skip_serializing_if = "is_default")]
    password_key: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    port: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    source: Option<IpAddr>,
    #[serde(skip_serializing_if = "is_default")]
    router_id: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    multihop: bool,
    hold_time: String,
    #[serde(skip_serializing_if = "is_default")]
    graceful_restart: Option<&'static str>,
    #[serde(skip_serializing_if = "is_default")]
    bfd: Option<String>,
}

pub fn translate(
    peers: &[&Object],
    profiles: &[&Object],
    secret: &ObjectName,
    remarks: &mut Remarks,
) -> Result<Vec<Peer>, ConfigError> {
    peers.iter().map(|object| peer(object, profiles, secret, remarks)).collect()
}

fn peer(
    object: &Object,
    profiles: &[&Object],
    secret: &ObjectName,
    remarks: &mut Remarks,
) -> Result<Peer, ConfigError> {
    object.lose_unknown("spec", FIELDS, remarks);
    object.lose("connectTime", "vipd chooses when to dial again.", remarks);
    let lacks = |field: &str| object.place("").error(format!("{object} has no {field}")).note("MetalLB needs one too.");
    let local_as = object.number("localASN")?.or(object.number("myASN")?).ok_or_else(|| lacks("myASN"))?;
    let is_internal = object.get("dynamicASN", parse::choice(&[("internal", true), ("external", false)]))?;
    let r#as = match (object.number("peerASN")?, is_internal) {
        (Some(number), _) => As::Number(number),
        (None, Some(true)) => As::Number(local_as),
        (None, Some(false)) => As::Word("any"),
        (None, None) => return Err(lacks("peerASN")),
    };
    let address = object.get("peerAddress", parse::unicast)?;
    let interface = if address.is_some() { object.text("vrf")? } else { object.text("interface")? };
    if address.is_none() && interface.is_none() {
        return Err(lacks("peerAddress"));
    }
    Ok(Peer {
        name: object.name().to_owned(),
        address,
        interface,
        r#as,
        local_as,
        node_selector: simplified(object.selectors("nodeSelectors")?),
        password_key: password_key(object, secret, remarks),
        port: object.number("peerPort")?.filter(|port| *port != 179),
        source: object.get("sourceAddress", parse::unicast)?,
        router_id: object.text("routerID")?,
        multihop: object.switch("ebgpMultiHop")?,
        hold_time: format!("{}s", hold_time(object, remarks)?.as_secs()),
        graceful_restart: object.switch("enableGracefulRestart")?.then_some(RESTART_TIME),
        bfd: bfd(object, profiles, remarks)?,
    })
}

/// The password itself is never read. The user puts it in the Secret.
fn password_key(object: &Object, secret: &ObjectName, remarks: &mut Remarks) -> Option<String> {
    let field = ["password", "passwordSecret.name"].into_iter().find(|field| object.field(field).is_some())?;
    let key = object.name();
    let step = format!("{object} has a password. Put it in the Secret {secret}, under the key {key}.");
    remarks.note(&object.place(field), step);
    Some(key.to_owned())
}

fn hold_time(object: &Object, remarks: &mut Remarks) -> Result<Duration, ConfigError> {
    // The API server fills in 0s for a time that an object of version v1beta1 left out.
    let time = |field| {
        let time = object.get(field, parse::duration(Duration::ZERO..=parse::DAY));
        time.map(|time| time.filter(|time| !time.is_zero()))
    };
    let keepalive = time("keepaliveTime")?;
    let hold = time("holdTime")?.or(keepalive.map(|time| time * 3)).unwrap_or(HOLD_TIME);
    if keepalive.is_some_and(|time| time.as_secs() != hold.as_secs() / 3) {
        object.lose("keepaliveTime", "vipd sends a keepalive at each third of the hold time.", remarks);
    }
    Ok(hold)
}

fn bfd(peer: &Object, profiles: &[&Object], remarks: &mut Remarks) -> Result<Option<String>, ConfigError> {
    let Some(name) = peer.text("bfdProfile")? else { return Ok(None) };
    let Some(profile) = profiles.iter().find(|profile| profile.name() == name) else {
        peer.lose("bfdProfile", "That BFDProfile is not in the input, so the session has no BFD.", remarks);
        return Ok(None);
    };
    profile.lose_unknown("spec", BFD_FIELDS, remarks);
    profile.lose("echoMode", "vipd sends control packets only.", remarks);
    profile.lose("passiveMode", "vipd always starts the session.", remarks);
    profile.lose("minimumTtl", "vipd has no such setting.", remarks);
    let number = |field, default: u32| profile.number(field).map(|number| number.unwrap_or(default));
    let (transmit, receive) = (number("transmitInterval", 300)?, number("receiveInterval", 300)?);
    Ok(Some(format!("{transmit}ms/{receive}ms/{}", number("detectMultiplier", 3)?)))
}
