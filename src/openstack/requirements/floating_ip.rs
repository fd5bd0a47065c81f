//! The floating IP. It is attached to the VIP's own port, so a move needs no call to Neutron.

use std::net::IpAddr;

use serde_json::json;

use super::{Change, Decision, FORBIDDEN, OVER_QUOTA, Pass, reservation};
use crate::config::FloatingSource;
use crate::http::dial::excerpt;
use crate::openstack::cloud::{Call, Cloud};
use crate::openstack::error::Error;
use crate::openstack::placement::Placement;
use crate::openstack::resources::{FloatingIp, Named, Network, Port};

/// The description of a floating IP that vipd allocated.
fn description(place: &Placement) -> String {
    format!("Allocated by vipd for {} on network {}", place.vip, place.subnet.network_id)
}

/// The tag of a floating IP that the user allocated and vipd attached.
fn tag(place: &Placement) -> String {
    format!("vipd:{}", place.vip)
}

fn was_allocated(ip: &FloatingIp, place: &Placement) -> bool {
    ip.description == Some(description(place))
}

pub fn is_vipds(ip: &FloatingIp, place: &Placement) -> bool {
    was_allocated(ip, place) || ip.tags.contains(&tag(place))
}

pub async fn on(cloud: &mut Cloud, port: &Port) -> Result<Vec<FloatingIp>, Error> {
    list(cloud, ("port_id", &port.id)).await
}

/// A cloud without routers has no such list.
async fn list(cloud: &mut Cloud, filter: (&str, &str)) -> Result<Vec<FloatingIp>, Error> {
    match cloud.list(&[filter]).await {
        Err(Error::Refused(refusal)) if refusal.status == hyper::StatusCode::NOT_FOUND => Ok(Vec::new()),
        listed => listed,
    }
}

/// Finds a floating IP that vipd allocated, and that has since been detached.
async fn detached(cloud: &mut Cloud, place: &Placement) -> Result<Option<FloatingIp>, Error> {
    let allocated = list(cloud, ("description", &description(place))).await?;
    Ok(allocated.into_iter().find(|ip| was_allocated(ip, place) && ip.port_id.is_none()))
}

pub async fn ensure(cloud: &mut Cloud, place: &Placement, source: &FloatingSource) -> Result<Decision, Error> {
    let (vip, port) = (place.vip, reservation::find(cloud, place).await?);
    let port_id = port.as_ref().map(|port| &port.id);
    let is_attached_here = |ip: &FloatingIp| ip.port_id.as_ref() == port_id && ip.fixed_ip_address == Some(vip);
    let fine = |ip: &FloatingIp| Decision::fine(format!("the floating IP {} leads to {vip}", ip.floating_ip_address));
    if port.is_none() && !place.members.is_empty() && !place.members.iter().any(Port::has_port_security) {
        let text = format!("no floating IP can lead to {vip}, as no port reserves it");
        return Ok(Decision::failed(text, "Turn port security on for the nodes' ports."));
    }
    let network: Network = match source {
        FloatingSource::Network(network) => cloud.find(network).await?,
        FloatingSource::Address(address) => {
            let found = list(cloud, ("floating_ip_address", &address.to_string())).await?;
            return Ok(match found.iter().find(|ip| ip.floating_ip_address == *address) {
                Some(ip) if is_attached_here(ip) => fine(ip),
                Some(FloatingIp { port_id: Some(other), .. }) => Decision::failed(
                    format!("the floating IP {address} leads to another port, {}", excerpt(other)),
                    format!("vipd takes none that is in use. To free it: openstack floating ip unset --port {address}"),
                ),
                Some(ip) => attach(ip, port_id, place),
                None => Decision::failed(
                    format!("this project has no floating IP {address}"),
                    "Name one that it has, or an external network for vipd to allocate one from.",
                ),
            });
        }
    };
    let attached = if let Some(port) = &port { on(cloud, port).await? } else { Vec::new() };
    if let Some(ip) = attached.iter().find(|ip| is_attached_here(ip) && ip.floating_network_id == network.id) {
        return Ok(fine(ip));
    }
    // Clients know its address, so it is better than a new one.
    if let Some(ip) = detached(cloud, place).await?.filter(|ip| ip.floating_network_id == network.id) {
        return Ok(attach(&ip, port_id, place));
    }
    Ok(Decision::from(Change {
        problem: format!("no floating IP from network {} leads to {vip}", network.label()),
        verb: "allocate",
        object: format!("a floating IP for {vip} from network {}", network.label()),
        call: Call::create::<FloatingIp>(json!({
            "floating_network_id": network.id,
            "port_id": port_id,
            "fixed_ip_address": vip,
            "description": description(place),
        })),
        mark: None,
        advice: advice(vip),
    }))
}

fn attach(ip: &FloatingIp, port_id: Option<&String>, place: &Placement) -> Decision {
    let (address, vip) = (ip.floating_ip_address, place.vip);
    let fields = json!({ "port_id": port_id, "fixed_ip_address": vip });
    Decision::from(Change {
        problem: format!("the floating IP {address} does not lead to {vip}"),
        verb: "attach",
        object: format!("the floating IP {address} to {vip}"),
        call: Call::update::<FloatingIp>(&ip.id, ip.revision_number, fields),
        mark: (!was_allocated(ip, place)).then(|| Call::tag::<FloatingIp>(&ip.id, &tag(place))),
        advice: advice(vip),
    })
}

fn advice(vip: IpAddr) -> Vec<(&'static str, String)> {
    let unrouted = "Join the VIP's subnet to a router whose gateway is on the external network.";
    vec![
        (FORBIDDEN, "Ask the cloud's admin for the member role in the project, or for a floating IP.".into()),
        (OVER_QUOTA, "Release one, or ask the cloud's admin to raise the project's quota of floating IPs.".into()),
        ("IpAddressGenerationFailure", "The external network is full. Ask the cloud's admin for an address.".into()),
        ("ExternalGatewayForFloatingIPNotFound", unrouted.into()),
        ("FloatingIPPortAlreadyAssociated", format!("Name the floating IP that {vip} has, or detach that one.")),
    ]
}

pub async fn remove(pass: &mut Pass<'_>, place: &Placement) -> Result<Option<Decision>, Error> {
    let attached = match reservation::find(pass.cloud, place).await? {
        Some(port) => on(pass.cloud, &port).await?,
        None => Vec::new(),
    };
    let attached = attached.into_iter().find(|ip| is_vipds(ip, place));
    let Some(ip) = (if attached.is_some() { attached } else { detached(pass.cloud, place).await? }) else {
        return Ok(None);
    };
    let object = format!("the floating IP {}", ip.floating_ip_address);
    if let Some(why) = pass.still_used(place).await? {
        return Ok(Some(Decision::kept(format!("{object}, as {why}"))));
    }
    let (verb, call, mark) = if was_allocated(&ip, place) {
        ("release", Call::delete::<FloatingIp>(&ip.id, ip.revision_number), None)
    } else {
        let detach = Call::update::<FloatingIp>(&ip.id, ip.revision_number, json!({ "port_id": null }));
        ("detach", detach, Some(Call::untag::<FloatingIp>(&ip.id, &tag(place))))
    };
    Ok(Some(
        Change { problem: format!("{object} is still there"), verb, object, call, mark, advice: Vec::new() }.into(),
    ))
}
