//! `--peers` and `--key-file`: datagrams that are authenticated and cannot be replayed.

use std::io::Read;
use std::time::Instant;

use socket2::{Domain, Protocol, Socket, Type};

use crate::lab::*;

pub const OLD_KEY: &str = "the key that these nodes have used until now";
pub const NEW_KEY: &str = "the key that these nodes will use from now on";

#[test]
fn a_wrong_key_shows_in_status_and_makes_no_second_holder() {
    let lab = Lab::with_nodes(["a", "b"]).flags(["--peers", &format!("{},{}", ipv4(11), ipv4(12))]).build();
    let [a, b] = lab.each_node();
    a.start_with(["--key-file", &lab.write("old", OLD_KEY)]);
    lab.wait_until_held_by(&a);
    b.start_with(["--key-file", &lab.write("new", NEW_KEY)]);

    for node in [&a, &b] {
        let status = node.wait_for_status("wrong key");
        assert!(!(status + &node.daemon().log()).contains("these nodes"), "a key was shown");
    }
    lab.assert_holder_stays(&a);
    lab.assert_promises_kept();
}

/// With a quorum required, the VIP would drop if the nodes ever stopped accepting each other's datagrams.
#[test]
fn a_key_is_rotated_node_by_node_and_the_client_loses_nothing() {
    let peers = [11, 12, 13].map(|number| ipv4(number).to_string()).join(",");
    let lab = Lab::with_nodes(["a", "b", "c"]).flags(["--peers", &peers, "--require", "quorum"]).build();
    let give_keys = |node: &Host, [signing, accepted]: [&str; 2]| {
        [lab.write(&format!("{node}/signing"), signing), lab.write(&format!("{node}/accepted"), accepted)]
    };
    for node in lab.nodes() {
        let [signing, accepted] = give_keys(&node, [OLD_KEY, OLD_KEY]);
        node.start_with(["--key-file", &signing, "--key-file", &accepted]);
    }
    let holder = lab.settle();
    let (start, client) = (Instant::now(), lab.client().watching(VIP));

    for keys in [[OLD_KEY, NEW_KEY], [NEW_KEY, OLD_KEY], [NEW_KEY, NEW_KEY]] {
        for node in lab.nodes() {
            give_keys(&node, keys);
            node.daemon().signal(Signal::HUP);
            lab.assert_holder_stays_for(&holder, millis(600));
        }
    }
    client.assert_lost_nothing_since(start);

    // A daemon that never knew the old key can form a majority only with one that has really changed keys.
    let standby = lab.nodes_other_than(&holder).remove(0);
    standby.terminate();
    standby.start_with(["--key-file", &lab.write("new", NEW_KEY)]);
    holder.power_off();
    lab.wait_for_holder_other_than(&holder);
    lab.assert_promises_kept();
}

#[test]
fn replayed_heartbeats_do_not_keep_a_dead_holder_in_office() {
    let lab = Lab::with_nodes(["a", "b"]).peers().build();
    let [a, b] = lab.each_node();
    lab.start_with_holder(&a);
    let heartbeats = record_datagrams(&a, &b, 10);
    let wire = PacketSocket::on_link(lab.router(), "eth0");

    a.power_off();
    let start = Instant::now();
    let mut replays = heartbeats.iter().cycle();
    while lab.holder().as_ref() != Some(&b) {
        wire.send(replays.next().unwrap());
        assert!(start.elapsed() < TIMEOUT, "b still believes in a");
    }
    heartbeats.iter().for_each(|heartbeat| wire.send(heartbeat));
    wait_until("b counts the replays", || b.status()["groups"][0]["counters"]["datagrams_refused"].as_u64() > Some(0));

    // A daemon that has just started remembers no datagram, and must not believe them either.
    b.terminate();
    b.start();
    while lab.holder().as_ref() != Some(&b) {
        wire.send(replays.next().unwrap());
        assert!(start.elapsed() < TIMEOUT, "b believes in a again");
    }
    heartbeats.iter().for_each(|heartbeat| wire.send(heartbeat));
    lab.assert_holder_stays(&b);
    assert!(!b.daemon().log().contains("standing by"));
}

#[test]
fn a_node_that_is_not_listed_gets_no_handover() {
    let lab = Lab::with_nodes(["a", "b", "c"]).build();
    let [a, b, outsider] = lab.each_node();
    let listed = ["--peers", &format!("{},{}", a.address(), b.address()), "--key-file", "key"];
    a.start_with(listed);
    lab.wait_until_held_by(&a);
    b.start_with(listed);
    outsider.start_with(["--priority", "255"]);
    b.wait_for_status("held by a");
    lab.assert_holder_stays(&a);

    assert!(!a.vipd(["move", &outsider.address().to_string()]).succeeded());
    a.terminate();
    assert_eq!(lab.wait_for_holder_other_than(&a), b);
    lab.assert_promises_kept();
}

/// The next UDP datagrams from one node to another, as whole frames.
fn record_datagrams(from: &Host, to: &Host, count: usize) -> Vec<Vec<u8>> {
    const UDP_CHECKSUM: std::ops::Range<usize> = 26..28;
    let mut socket = to.enter(|| Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP))).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut record = || {
        let mut packet = [0; 1500];
        let length = socket.read(&mut packet).unwrap();
        // A veth link leaves the checksum unfinished, and IPv4 allows none.
        packet[UDP_CHECKSUM].fill(0);
        [&to.mac().octets()[..], &from.mac().octets(), &[0x08, 0x00], &packet[..length]].concat()
    };
    (0..count).map(|_| record()).collect()
}
