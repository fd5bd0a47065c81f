//! The allowed-address-pair, without which port security drops all that a node sends from the VIP.
//!
//! A pair has no description, so a tag on its port says that vipd added it.

use std::net::IpAddr;

use serde_json::json;

use super::{Change, Decision, FORBIDDEN};
use crate::http::dial::excerpt;
use crate::openstack::cloud::Call;
use crate::openstack::placement::Placement;
use crate::openstack::report::Pairing;
use crate::openstack::resources::{Pair, Port};

impl Port {
    pub(super) fn pairing(&self, vip: IpAddr) -> Pairing {
        if self.allows(vip) {
            Pairing::Present
        } else if self.cidr_over(vip).is_some() {
            Pairing::Cidr
        } else {
            Pairing::Missing
        }
    }

    pub(super) fn allows(&self, vip: IpAddr) -> bool {
        !self.has_port_security() || self.has_pair(vip)
    }

    pub(super) fn has_pair(&self, vip: IpAddr) -> bool {
        self.allowed_address_pairs.iter().any(|pair| self.is_pair(pair, vip))
    }

    fn is_pair(&self, pair: &Pair, vip: IpAddr) -> bool {
        self.has_mac_of(pair) && pair.address() == Some(vip)
    }

    /// vipd sends from the link's own MAC, so a pair with another is of no use to it.
    fn has_mac_of(&self, pair: &Pair) -> bool {
        pair.mac_address.eq_ignore_ascii_case(&self.mac_address)
    }

    fn cidr_over(&self, vip: IpAddr) -> Option<&Pair> {
        let covers = |pair: &&Pair| self.has_mac_of(pair) && pair.cidr().is_some_and(|cidr| cidr.contains(&vip));
        self.allowed_address_pairs.iter().find(covers)
    }

    /// Neutron replaces the whole list.
    fn with_pairs(&self, pairs: &[&Pair]) -> Call {
        Call::update::<Self>(&self.id, self.revision_number, json!({ "allowed_address_pairs": pairs }))
    }
}

pub fn tag(vip: IpAddr) -> String {
    format!("vipd:{vip}")
}

pub fn ensure(port: &Port, &Placement { vip, .. }: &Placement) -> Decision {
    if !port.has_port_security() {
        return Decision::fine(format!("{port} needs no pair for {vip}, as its port security is off"));
    }
    if port.has_pair(vip) {
        return Decision::fine(format!("{port} has the pair for {vip}"));
    }
    let with_other_mac = port.allowed_address_pairs.iter().find(|pair| pair.address() == Some(vip));
    let problem = match (port.cidr_over(vip), with_other_mac) {
        (Some(Pair { ip_address: cidr, .. }), _) => {
            format!("{port} allows {vip} only by the CIDR {cidr}, and OVN routes a VIP only to a pair with no prefix")
        }
        (None, Some(pair)) => format!("{port} allows {vip} only from another MAC, {}", excerpt(&pair.mac_address)),
        (None, None) => format!("{port} lacks the pair for {vip}"),
    };
    let new = Pair { ip_address: vip.to_string(), mac_address: port.mac_address.clone() };
    let (id, count) = (excerpt(&port.id), port.allowed_address_pairs.len());
    let advice = vec![
        (
            FORBIDDEN,
            format!(
                "By default only a member of the project that owns the network may set pairs. Ask the cloud's admin \
                 to allow update_port:allowed_address_pairs, or to run: \
                 openstack port set --allowed-address ip-address={vip} {id}"
            ),
        ),
        (
            "AllowedAddressPairExhausted",
            format!(
                "The port has {count} pairs, which is the cloud's limit. \
                 Remove one, or ask the cloud's admin to raise Neutron's max_allowed_address_pair."
            ),
        ),
    ];
    Decision::from(Change {
        problem,
        verb: "add",
        object: format!("the pair for {vip} to {port}"),
        call: port.with_pairs(&Vec::from_iter(port.allowed_address_pairs.iter().chain([&new]))),
        mark: Some(Call::tag::<Port>(&port.id, &tag(vip))),
        advice,
    })
}

pub fn remove(port: &Port, &Placement { vip, held_here, .. }: &Placement) -> Decision {
    if !port.has_pair(vip) {
        return Decision::fine(format!("{port} has no pair for {vip}"));
    }
    if !port.tags.contains(&tag(vip)) {
        return Decision::kept(format!("the pair for {vip} on {port}, which vipd did not add"));
    }
    if held_here {
        let text = format!("cannot remove the pair for {vip} from {port}: this node holds the VIP");
        return Decision::failed(text, "Stop vipd here first.");
    }
    let others: Vec<&Pair> = port.allowed_address_pairs.iter().filter(|pair| !port.is_pair(pair, vip)).collect();
    let ask = format!(
        "Ask the cloud's admin to run: openstack port unset --allowed-address ip-address={vip},mac-address={} {}",
        excerpt(&port.mac_address),
        excerpt(&port.id)
    );
    Decision::from(Change {
        problem: format!("{port} still has the pair for {vip}"),
        verb: "remove",
        object: format!("the pair for {vip} from {port}"),
        call: port.with_pairs(&others),
        mark: Some(Call::untag::<Port>(&port.id, &tag(vip))),
        advice: vec![(FORBIDDEN, ask)],
    })
}
