//! A tunnel's nftables table. It admits only traffic for the tunnel's addresses, and marks the replies to it.
//!
//! A pod's reply is routed before it gets the Service's address back, so only its connection shows where it belongs.
//! The table outlasts the process, as the address does for some seconds.

use crate::base::Family;
use crate::config::wireguard::Tunnel;
use crate::net::nftables::{Field, Hook, Refusal, Rule, Table, octets};

/// After connection tracking and other programs' marks, and before kube-proxy rewrites the destination.
const PRIORITY: i32 = -140;
/// The mark of a connection that came to a tunnel's address by another link. No tunnel has the port 0.
const FROM_ANOTHER_LINK: u32 = 0x76;
const UNSOLICITED: &str = "unsolicited";

pub fn table(link: &str) -> Result<Table, Refusal> {
    Table::persistent(&format!("wireguard-{link}"))
}

pub fn write(table: &Table, tunnel: &Tunnel, mark: u32) -> Result<(), Refusal> {
    let (from_tunnel, to) = (|| Rule::new().arriving_on(&tunnel.name), |address: &_| Rule::new().destination(*address));
    let addresses = || tunnel.addresses.iter();

    let admit = addresses().map(|address| from_tunnel().destination(*address).mark_connection(mark).accept());
    let mut prerouting = Vec::from_iter(admit);
    prerouting.extend([from_tunnel().discard(), Rule::new().has_connection_mark(mark).mark_packet(mark)]);
    prerouting.extend(addresses().map(|it| to(it).has_connection_mark(0).mark_connection(FROM_ANOTHER_LINK)));

    // A local client of the address has it as its source too.
    let mut output = Vec::from_iter(addresses().map(|address| to(address).accept()));
    output.push(Rule::new().has_connection_mark(mark).reply().mark_packet(mark));
    for &address in addresses() {
        let family = Family::of(address);
        let from_address = || Rule::new().family(family).with(Field::Source(family), &octets(address));
        output.push(from_address().has_connection_mark(mark).mark_packet(mark));
        // The segments that wake idle clients belong to no connection that this node has seen arrive.
        output.push(from_address().protocol(libc::IPPROTO_TCP).has_connection_mark(0).go_to(UNSOLICITED));
    }
    let unsolicited = tunnel.allowed_ips.iter().map(|network| Rule::new().destination_in(*network).mark_packet(mark));

    let mut transaction = table.transaction();
    transaction.reset_table();
    transaction.add_regular_chain(UNSOLICITED, unsolicited);
    transaction.add_chain("prerouting", Hook::Prerouting, PRIORITY, prerouting);
    transaction.add_route_chain("output", PRIORITY, output);
    transaction.commit()
}
