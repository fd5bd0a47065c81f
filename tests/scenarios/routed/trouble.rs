//! Sessions that go wrong, and what `status` says of them.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::router::Bird;
use super::*;

against! {
    a_wrong_as_is_named_at_either_end: bird = Bird, frr = Frr, gobgp = GoBgp;
}

fn a_wrong_as_is_named_at_either_end(make: &'static dyn Make) {
    let lab = lab(["a", "b"], "");
    let [a, b] = lab.each_node();
    let _router = router_for_all(&lab, make, false);
    let a = a.start_with(words("--bgp-as 65000 --bgp-peer 192.0.2.1:65002"));
    let b = b.start_with(words("--bgp-as 64999 --bgp-peer 192.0.2.1:65001"));
    a.wait_for_log("wrong AS: the router is in AS 65001, and the settings say 65002");
    b.wait_for_log("the router ended the session: wrong AS");
}

#[test]
fn status_says_why_there_is_no_session() {
    let lab = lab(["stranger", "forgetful"], EBGP);
    let [stranger, forgetful] = lab.each_node();
    stranger.start();
    stranger.wait_for_status("the router refused the connection");

    let _router =
        Router::start(&lab, &Bird, &[Neighbour { password: Some("sesame"), ..Neighbour::at(forgetful.address()) }]);
    forgetful.start();
    stranger.wait_for_status("check that it has this node as a neighbour");
    forgetful.wait_for_status("that both ends have the same password");
    let session = &forgetful.status()["groups"][0]["routing"]["sessions"][0];
    assert!(session["peer"] == "192.0.2.1" && session["announced"] == serde_json::json!([]), "{session}");
}

#[test]
fn a_second_process_names_the_one_that_has_the_session_and_gets_it_afterwards() {
    const OTHER: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 2));
    let lab = lab(["a"], EBGP);
    let (a, router) = (lab.node("a"), router_for_all(&lab, &Bird, false));
    let first = a.start();
    router.wait_for_announcers(&lab, [&a]);
    let second = a.start_daemon(a.command(vipd_path()).args(["run", "--vip", &OTHER.to_string()]).args(words(EBGP)));
    let advice = format!("The vipd for {ROUTED} on this node is connected to that router");
    second.wait_for_log(&advice);
    a.wait_for_status(&advice);

    assert!(first.terminate().success());
    router.wait_for_path(OTHER);
    assert!(!first.log().contains("BGP session lost"));
}

#[test]
fn doctor_and_wait_tell_of_a_session_that_is_down() {
    let lab = lab(["a"], &format!("{EBGP} --bgp-next-hop 2001:db8::b"));
    let a = lab.node("a");
    a.start();
    a.wait_for_findings(&["bgp_session"]).assert_says(&["192.0.2.1", "the router refused the connection"]);
    crate::commands::assert_fails(a.vipd(["wait", "--timeout", "3s"]), 1, "no router has been sent the route");

    let _router = router_for_all(&lab, &Bird, false);
    a.vipd(["wait", "--timeout", "1m"]).expect_success();
    a.doctor("").assert_healthy();

    a.terminate();
    a.start_with(["--bfd"]);
    a.wait_for_findings(&["bfd"]).assert_says(&["BFD is down"]);
}

#[test]
fn single_hop_bfd_ignores_packets_that_have_crossed_a_router() {
    for (family, peer, lower) in [("ip", "192.0.2.1", "ip ttl"), ("ip6", "[2001:db8::1]", "ip6 hoplimit")] {
        let lab = lab(["a"], &format!("--bgp-as 65000 --bgp-peer {peer}:65001 --bfd --bfd-multiplier 50"));
        let a = lab.node("a");
        let address = if family == "ip" { a.address() } else { a.address6() };
        let router = Router::start(&lab, &Bird, &[Neighbour { bfd: true, ..Neighbour::at(address) }]);
        let daemon = a.start();
        daemon.wait_for_log("BFD is up");
        router.host.nft(&format!(
            "add table {family} t; add chain {family} t out {{ type filter hook output priority 0; }}; \
             add rule {family} t out udp dport 3784 {lower} set 254"
        ));
        daemon.wait_for_log("BGP session lost: BFD went down");
    }
}

/// The type and body of the next message.
fn read_message(stream: &mut TcpStream) -> (u8, Vec<u8>) {
    let mut header = [0; 19];
    stream.read_exact(&mut header).unwrap();
    let mut body = vec![0; usize::from(u16::from_be_bytes([header[16], header[17]])) - 19];
    stream.read_exact(&mut body).unwrap();
    (header[18], body)
}

/// No real router sends these.
#[test]
fn a_malformed_message_gets_its_notification_and_another_attempt() {
    let lab = lab(["a"], EBGP);
    let listener = lab.router().enter(|| TcpListener::bind("192.0.2.1:179").unwrap());
    listener.set_nonblocking(true).unwrap();
    let daemon = lab.node("a").start();
    let header = |length: u16, kind: u8| [&[0xff; 16][..], &length.to_be_bytes(), &[kind]].concat();
    let cases: [(Vec<u8>, &[u8]); 3] = [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n".repeat(1000), &[1, 1]),
        (header(5000, 2), &[1, 2, 0x13, 0x88]),
        (header(19, 4), &[5, 1]),
    ];
    for (message, notification) in cases {
        let (mut stream, _) = wait_for("vipd dials", || listener.accept().ok());
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        assert_eq!(read_message(&mut stream).0, 1);
        stream.write_all(&message).unwrap();
        assert_eq!(read_message(&mut stream), (3, notification.to_vec()));
    }
    daemon.wait_for_log("the router broke the protocol: a message came out of order");
    assert!(daemon.is_running());
}
