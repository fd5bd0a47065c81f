//! Traffic that the daemons must read and ignore.

use std::net::UdpSocket;

use crate::lab::*;

const PEER_PORT: u16 = 7446;

/// Sends 500 ARP frames and 500 junk datagrams a second, until the ticker is dropped or has sent 500,000 of each.
pub fn flood(lab: &Lab, mut random: Random) -> Ticker {
    // Answers to the client would correct its MAC for the VIP, and hide a missing announcement. The observer
    // ignores answers to an address that is not its own.
    let (mac, address) = (lab.observer().host().mac(), ipv4(223));
    let wire = PacketSocket::on_link(lab.observer().host(), "eth0");
    let socket = lab.client().enter(|| UdpSocket::bind("[::]:0")).unwrap();
    socket.set_nonblocking(true).unwrap();
    // Datagrams from further away would be refused unread.
    socket.set_ttl(255).unwrap();
    socket2::SockRef::from(&socket).set_unicast_hops_v6(255).unwrap();
    let nodes: Vec<_> = lab.nodes().iter().flat_map(|node| [node.address(), node.address6()]).collect();

    let mut pairs = 0..500_000;
    Ticker::start(millis(20), move || {
        for _ in pairs.by_ref().take(10) {
            let other_host = ipv4(101 + random.below(100) as u8);
            let question = Frame::question(mac, address, random.pick(&[VIP, other_host]));
            wire.send(&[question, random.junk(40)].concat());
            socket.send_to(&random.junk(300), (random.pick(&nodes), PEER_PORT)).ok();
        }
    })
}
