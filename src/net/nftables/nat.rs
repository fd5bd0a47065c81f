//! Address translation. A NAT chain sees only the first packet of a connection, and conntrack treats the others alike.
//! The first rule that translates an address decides, in whichever table it is.

use std::net::IpAddr;

use super::rule::{REGISTER, protocol_family};
use super::{Hook, Rule, Transaction, octets};
use crate::base::Family;
use crate::net::attributes::Attributes;
use crate::net::conntrack::DESTINATION_NAT;

/// Where kube-proxy and the CNI plugins translate. A chain with a lower priority comes before theirs.
pub const SOURCE_NAT_PRIORITY: i32 = 100;

impl Transaction<'_> {
    /// The kernel refuses a priority of -200 or less.
    pub fn add_nat_chain(&mut self, name: &str, hook: Hook, priority: i32, rules: impl IntoIterator<Item = Rule>) {
        self.add_base_chain(name, "nat", hook, priority);
        self.add_rules(name, rules);
    }
}

impl Rule {
    /// The connection's destination has been translated, as by kube-proxy.
    pub fn has_dnat(self) -> Self {
        let [register, key] = [1, 2];
        let [source, destination, len, mask, xor] = [1, 2, 3, 4, 5];
        let status = Attributes::new().number(register, REGISTER).number(key, libc::NFT_CT_STATUS as u32);
        let bit = DESTINATION_NAT.to_ne_bytes();
        let in_place = Attributes::new().number(source, REGISTER).number(destination, REGISTER).number(len, 4);
        self.then("ct", status).then("bitwise", in_place.value(mask, &bit).value(xor, &[0; 4])).equals(&bit)
    }

    /// Gives the connection this source address. It keeps its port if that is free.
    pub fn snat(self, to: IpAddr) -> Self {
        let [nat_type, family, address] = [1, 2, 3];
        let nat = Attributes::new().number(nat_type, libc::NFT_NAT_SNAT as u32).number(address, REGISTER);
        self.constant(REGISTER, &octets(to)).then("nat", nat.number(family, protocol_family(Family::of(to)).into()))
    }
}
