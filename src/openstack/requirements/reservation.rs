//! The port that has the VIP as its fixed address and is attached to nothing.
//!
//! It keeps Neutron from giving the address away. OVN makes it a virtual port, which follows the holder.

use serde_json::json;

use super::{Change, Decision, FORBIDDEN, Mode, OVER_QUOTA, Pass, floating_ip};
use crate::http::dial::excerpt;
use crate::openstack::cloud::{Call, Cloud};
use crate::openstack::error::Error;
use crate::openstack::placement::Placement;
use crate::openstack::resources::Port;

/// `remove` recognises vipd's port by this description.
const DESCRIPTION: &str = "A virtual IP, reserved by vipd";

/// The port that has the VIP's address, whatever it is for.
pub async fn find(cloud: &mut Cloud, place: &Placement) -> Result<Option<Port>, Error> {
    let address = format!("ip_address={}", place.vip);
    let ports: Vec<Port> = cloud.list(&[("network_id", &place.subnet.network_id), ("fixed_ips", &address)]).await?;
    Ok(ports.into_iter().find(|port| port.has_address(place.vip)))
}

pub async fn ensure(pass: &mut Pass<'_>, place: &Placement) -> Result<Decision, Error> {
    let Placement { vip, subnet, members, .. } = place;
    if let Some(port) = find(pass.cloud, place).await? {
        if !port.is_attached() {
            pass.report.reservations.insert(*vip, port.id.clone());
        }
        return Ok(check_existing(&port, place));
    }
    // OVN sends a reserved address's traffic to its port, unless some pair makes that port virtual.
    if !members.is_empty() && !members.iter().any(Port::has_port_security) {
        let text = format!("{vip} is left unreserved: without port security, OVN would send its traffic to no node");
        let advice = "Keep it out of the subnet's allocation pools. If the cloud does not run OVN, you may reserve it: \
                      vipd openstack ensure --network NAME";
        return Ok(Decision::doubtful(text, advice));
    }
    if pass.mode == Mode::Apply && !members.is_empty() && !members.iter().any(|member| member.has_pair(*vip)) {
        let text = format!("{vip} is left unreserved: without a pair, OVN would send its traffic to no node");
        return Ok(Decision::failed(text, "Fix the pair first."));
    }
    let (name, network, subnet) = (format!("vipd-{vip}"), excerpt(&subnet.network_id), excerpt(&subnet.id));
    let forbidden = format!(
        "By default only a member of the project that owns the network may choose an address. Ask the cloud's admin \
         to run: openstack port create --project PROJECT --network {network} --fixed-ip ip-address={vip} {name}"
    );
    let taken = "A port of another project has that address. Choose another VIP. \
                 If that port is there to reserve this VIP, ask the cloud's admin to make it in this project.";
    Ok(Decision::from(Change {
        problem: format!("no port reserves {vip}"),
        verb: "reserve",
        object: format!("{vip} as port {name}"),
        call: Call::create::<Port>(json!({
            "name": name,
            "description": DESCRIPTION,
            "network_id": network,
            "fixed_ips": [{ "subnet_id": subnet, "ip_address": vip }],
        })),
        mark: None,
        advice: vec![
            (FORBIDDEN, forbidden),
            (OVER_QUOTA, "Delete a port, or ask the cloud's admin to raise the project's quota of ports.".into()),
            ("IpAddressAlreadyAllocated", taken.into()),
            ("IpAddressInUse", taken.into()),
        ],
    }))
}

fn check_existing(port: &Port, Placement { vip, members, .. }: &Placement) -> Decision {
    if port.is_attached() {
        let (owner, device) = (excerpt(&port.device_owner), excerpt(&port.device_id));
        let text = format!("{vip} is the address of {port}, which belongs to {owner} {device}");
        return Decision::failed(text, "Choose a VIP that nothing else has.");
    }
    let is_paired = |address| members.iter().any(|member| member.has_pair(address));
    let mut others = port.fixed_ips.iter().map(|fixed| fixed.ip_address).filter(|address| address != vip);
    if let Some(other) = others.find(|other| is_paired(*other)) {
        let text = format!("{port} reserves both {vip} and {other}, and OVN moves only one address of a port");
        return Decision::doubtful(text, "Give each VIP a port of its own.");
    }
    if let Some(open) = members.iter().find(|member| !member.has_port_security()) {
        let text = format!("{port} reserves {vip}, so OVN will not route it to {open}, whose port security is off");
        return Decision::doubtful(text, "Under OVN, turn port security on or delete the reservation.");
    }
    Decision::fine(format!("{port} reserves {vip}"))
}

pub async fn remove(pass: &mut Pass<'_>, place: &Placement) -> Result<Decision, Error> {
    let Some(port) = find(pass.cloud, place).await? else {
        return Ok(Decision::fine(format!("no port reserves {}", place.vip)));
    };
    if port.description.as_deref() != Some(DESCRIPTION) {
        return Ok(Decision::kept(format!("{port}, which vipd did not make")));
    }
    if port.is_attached() || port.fixed_ips.len() > 1 {
        return Ok(Decision::kept(format!("{port}, which has been put to another use")));
    }
    if let Some(why) = pass.still_used(place).await? {
        return Ok(Decision::kept(format!("{port}, as {why}")));
    }
    let floating = floating_ip::on(pass.cloud, &port).await?;
    if let Some(ip) = floating.iter().find(|ip| pass.mode == Mode::Apply || !floating_ip::is_vipds(ip, place)) {
        return Ok(Decision::kept(format!("{port}, as the floating IP {} leads to it", ip.floating_ip_address)));
    }
    Ok(Decision::from(Change {
        problem: format!("{port} still reserves {}", place.vip),
        verb: "delete",
        object: port.to_string(),
        call: Call::delete::<Port>(&port.id, port.revision_number),
        mark: None,
        advice: vec![(FORBIDDEN, "Use the credentials of a member of the port's project.".into())],
    }))
}
