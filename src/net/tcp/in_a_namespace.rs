use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use super::*;
use crate::base::{BootTime, Family};
use crate::net::poller::Poller;
use crate::net::sandbox::{self, PATIENCE, ip, nft, wait_until};

/// A VIP and a client of each family, all on the loopback link.
fn addresses() -> [(IpAddr, IpAddr); 2] {
    sandbox::enter();
    let pairs = [("192.0.2.100", "192.0.2.7"), ("2001:db8::100", "2001:db8::7")];
    pairs
        .iter()
        .flat_map(|(vip, client)| [vip, client])
        .for_each(|it| _ = ip(&format!("address add {it} dev lo nodad")));
    pairs.map(|(vip, client)| (vip.parse().unwrap(), client.parse().unwrap()))
}

fn connect(from: IpAddr, to: (IpAddr, u16)) -> (TcpStream, Connection) {
    let to = SocketAddr::from(to);
    let socket = socket2::Socket::new(socket2::Domain::for_address(to), socket2::Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(from, 0).into()).and_then(|()| socket.connect(&to.into())).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let stream = TcpStream::from(socket);
    let connection = Connection::new(to, stream.local_addr().unwrap());
    (stream, connection)
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_scan_finds_the_connections_of_sockets_and_of_nat_and_no_others() {
    let addresses = addresses();
    let _listener = TcpListener::bind("[::]:443").unwrap();
    nft("add table inet t { chain c { type nat hook output priority -100; tcp dport 80 redirect to :443; }; }");
    for (vip, client) in addresses {
        let _others = [connect(client, (client, 443)), connect(vip, (vip, 443))];
        let open = [connect(client, (vip, 443)), connect(client, (vip, 80))];
        let expected = BTreeSet::from_iter(open.iter().map(|(_, connection)| *connection));
        let mut found = Scan::default();
        wait_until("both are found", || {
            found = scan(|address| address == vip).unwrap();
            found.served == expected
        });
        assert!(found.outgoing.is_empty() && found.forwarded.is_empty());
        destroy(&found.sockets).unwrap();
        assert!(scan(|address| address == vip).unwrap().sockets.is_empty());
    }
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn only_an_opening_or_closing_connection_to_a_watched_address_is_activity() {
    let addresses = addresses();
    let listener = TcpListener::bind("[::]:443").unwrap();
    for (vip, client) in addresses {
        let mut poller = Poller::new().unwrap();
        let activity = Activity::open(Family::of(vip), &poller.waker()).unwrap();
        activity.set_addresses(&[vip]).unwrap();
        let mut is_reported = || {
            let mut ready = Vec::new();
            poller.wait(BootTime::default(), &mut ready).unwrap();
            activity.clear();
            !ready.is_empty()
        };
        let (mut stream, _) = connect(client, (vip, 443));
        let (mut accepted, _) = listener.accept().unwrap();
        assert!(is_reported());

        stream.write_all(b"x").and_then(|()| accepted.read_exact(&mut [0])).unwrap();
        let _other = (connect(client, (client, 443)), listener.accept().unwrap());
        assert!(!is_reported());
        drop(stream);
        wait_until("the close is reported", &mut is_reported);
    }
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn each_segment_ends_a_connection_that_the_server_has_lost_and_spares_one_that_it_has() {
    let addresses = addresses();
    let (listener, mut tickler) = (TcpListener::bind("[::]:443").unwrap(), Tickler::open().unwrap());
    for ((vip, client), segment) in addresses.into_iter().flat_map(|it| [(it, Segment::SynAck), (it, Segment::Ack)]) {
        let (mut lost, lost_connection) = connect(client, (vip, 443));
        let _accepted = listener.accept().unwrap();
        nft("add table inet t { chain c { type filter hook output priority 0; drop; }; }");
        destroy(&scan(|address| address == vip).unwrap().sockets).unwrap();
        nft("flush ruleset");
        let (mut kept, kept_connection) = connect(client, (vip, 443));
        let (mut accepted, _) = listener.accept().unwrap();

        [kept_connection, lost_connection].into_iter().for_each(|it| tickler.send(it, segment).unwrap());
        assert_eq!(lost.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        kept.write_all(b"x").and_then(|()| accepted.read_exact(&mut [0])).unwrap();
    }
}

#[test]
#[ignore = "needs a network namespace: tests/run runs it"]
fn a_tickle_opens_no_port_in_the_firewall() {
    let [(vip, client), _] = addresses();
    let _listener = TcpListener::bind("[::]:443").unwrap();
    nft("add table inet t { chain c { type filter hook input priority 0; }; }");
    nft("add rule inet t c ct state established,related tcp flags syn / syn,ack counter");
    let _tracked = connect(client, (vip, 443));
    nft("add rule inet t c meta l4proto tcp drop");
    for (port, segments) in [(1000, &[Segment::SynAck][..]), (1001, &[Segment::SynAck, Segment::Ack])] {
        let (connection, mut tickler) =
            (Connection::new((vip, 443).into(), (client, port).into()), Tickler::open().unwrap());
        segments.iter().for_each(|segment| tickler.send(connection, *segment).unwrap());
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket.bind(&connection.client.into()).and_then(|()| socket.set_nonblocking(true)).unwrap();
        socket.connect(&connection.server.into()).unwrap_err();
    }
    assert!(nft("list ruleset").contains("counter packets 0 "));
}
