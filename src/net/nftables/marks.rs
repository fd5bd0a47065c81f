//! Marks on packets and connections, by which routing rules can choose a table.

use ipnet::IpNet;

use super::rule::REGISTER;
use super::{Field, Hook, Rule, Transaction, octets};
use crate::base::Family;
use crate::net::attributes::Attributes;

impl Transaction<'_> {
    /// A chain for the node's own packets. One whose mark it changes is routed again.
    pub fn add_route_chain(&mut self, name: &str, priority: i32, rules: impl IntoIterator<Item = Rule>) {
        self.add_base_chain(name, "route", Hook::Output, priority);
        self.add_rules(name, rules);
    }
}

impl Rule {
    /// By name, as `nft` cannot load a saved rule with the index of a link that is missing.
    pub fn arriving_on(self, link: &str) -> Self {
        let [destination, key] = [1, 2];
        let mut name = link.as_bytes().to_vec();
        name.resize(libc::IFNAMSIZ, 0);
        let load = Attributes::new().number(destination, REGISTER).number(key, libc::NFT_META_IIFNAME as u32);
        self.then("meta", load).equals(&name)
    }

    pub fn destination_in(self, network: IpNet) -> Self {
        let [source, destination, len, mask, xor] = [1, 2, 3, 4, 5];
        let (family, netmask) = (Family::of(network.addr()), octets(network.netmask()));
        let and = Attributes::new().number(source, REGISTER).number(destination, REGISTER);
        let and = and.number(len, netmask.len() as u32).value(mask, &netmask).value(xor, &vec![0; netmask.len()]);
        let masked = self.family(family).load(Field::Destination(family), REGISTER).then("bitwise", and);
        masked.equals(&octets(network.network()))
    }

    pub fn has_connection_mark(self, mark: u32) -> Self {
        let [destination, key] = [1, 2];
        let load = Attributes::new().number(destination, REGISTER).number(key, libc::NFT_CT_MARK as u32);
        self.then("ct", load).equals(&mark.to_ne_bytes())
    }

    pub fn mark_connection(self, mark: u32) -> Self {
        let [key, source] = [2, 4];
        let store = Attributes::new().number(key, libc::NFT_CT_MARK as u32).number(source, REGISTER);
        self.constant(REGISTER, &mark.to_ne_bytes()).then("ct", store)
    }

    pub fn mark_packet(self, mark: u32) -> Self {
        let [key, source] = [2, 3];
        let store = Attributes::new().number(key, libc::NFT_META_MARK as u32).number(source, REGISTER);
        self.constant(REGISTER, &mark.to_ne_bytes()).then("meta", store)
    }
}
