//! Sets of networks.

use std::net::IpAddr;

use ipnet::IpNet;
use rtnetlink::packet_core::NLM_F_CREATE;

use super::{Field, Filled, MAX_ELEMENTS, Transaction, octets};
use crate::base::Family;
use crate::net::attributes::Attributes;

/// The most networks for one transaction. Each takes two elements.
pub const MAX_NETWORKS: usize = MAX_ELEMENTS / 2;

impl Transaction<'_> {
    pub fn add_network_set(&mut self, name: &str, family: Family) {
        self.add_set(name, &[Field::Destination(family)], Filled::WithNetworks);
    }

    /// They must come from [`disjoint`].
    pub fn add_networks(&mut self, set: &str, networks: &[IpNet]) {
        let [list_set, list_elements, element_key, element_flags] = [2, 3, 1, 3];
        let element = |address| Attributes::new().value(element_key, &octets(address));
        let mut elements = Attributes::new();
        for network in networks {
            elements = elements.item(element(network.network()));
            if let Some(end) = successor(network.broadcast()) {
                elements = elements.item(element(end).number(element_flags, libc::NFT_SET_ELEM_INTERVAL_END as u32));
            }
        }
        if !networks.is_empty() {
            let fill = |list: Attributes| list.text(list_set, set).nested(list_elements, elements);
            self.push(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, fill);
        }
    }
}

/// Those of one family, sorted and with no overlap, which the kernel would refuse.
pub fn disjoint(networks: &[IpNet], family: Family) -> Vec<IpNet> {
    IpNet::aggregate(&networks.iter().copied().filter(|it| Family::of(it.addr()) == family).collect())
}

fn successor(address: IpAddr) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(v4) => IpAddr::V4(v4.to_bits().checked_add(1)?.into()),
        IpAddr::V6(v6) => IpAddr::V6(v6.to_bits().checked_add(1)?.into()),
    })
}
