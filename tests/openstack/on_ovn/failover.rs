//! Moves and failures, in each family and under each security group. `b` has a hypervisor to itself.

use std::net::{IpAddr, UdpSocket};
use std::thread;

use super::PROMPTLY;
use crate::cloud::*;
use crate::lab::*;

#[test]
fn the_client_follows_an_ipv4_vip_under_any_security_group() {
    the_client_follows(VIP);
}

#[test]
fn the_client_follows_an_ipv6_vip_under_any_security_group() {
    the_client_follows(VIP6);
}

fn the_client_follows(vip: IpAddr) {
    let project = Project::new(Lab::with_nodes(["a", "b", "c"]).vips([vip]));
    let [a, b, c] = project.each_server();
    project.allow_vips();
    let judge = project.judge();

    // The strictest comes first, so that no flow is left over from a laxer one.
    for security in [Security::ApiPortBothWays, Security::ApiPortInwards, Security::Default] {
        project.secure(&project.servers(), security);
        match security {
            Security::Default => wait_until("a datagram passes", || datagram_passes(&b, &a, vip)),
            _ => assert!(!datagram_passes(&b, &a, vip)),
        }
        a.start();
        judge.assert_served_by(&a);
        standbys_probe_and_claim_nothing(&project, &judge);

        // Nodes send to each other from the port on which they listen, so a stateful group takes each for a reply.
        let by_udp = || a.status()["groups"][0]["nodes"].as_array().unwrap().iter().any(|node| node["udp"] == true);
        wait_until("peer UDP is as the group allows", || by_udp() == (security != Security::ApiPortBothWays));

        // To the other hypervisor, back, and within one.
        for (from, to) in [(&a, &b), (&b, &c), (&c, &a)] {
            project.lab.let_frame_budgets_refill();
            from.vipd(["move", &to.address_like(vip).to_string()]).expect_success();
            assert_moved_to(&project, &judge, to);
        }

        for member in [&b, &c].repeat(5) {
            member.ping_afresh(vip);
            project.cloud.ovn.sync();
            judge.assert_bound_within(PROMPTLY, &a);
        }
        judge.assert_served_by(&a);

        a.power_off();
        let successor = project.settle();
        assert_moved_to(&project, &judge, &successor);
        project.lab.let_frame_budgets_refill();
        successor.terminate();
        let last = project.settle();
        assert_moved_to(&project, &judge, &last);
        last.terminate();
        a.power_on();
    }
}

/// They probe as they start, and again while the holder's daemon is silent.
fn standbys_probe_and_claim_nothing(project: &Project, judge: &Judge) {
    let [a, b, c] = project.each_server();
    let claims = || [&b, &c].map(|server| judge.claims_by(server));
    let before = claims();
    b.start();
    c.start();
    assert_eq!(project.settle().host, a.host);
    a.freeze();
    thread::sleep(secs(2));
    a.thaw();
    assert_eq!(project.settle().host, a.host);
    assert!(judge.claims_by(&a) > 0, "OVN's log shows no claims at all");
    assert_eq!(claims(), before);
}

#[track_caller]
fn assert_moved_to(project: &Project, judge: &Judge, holder: &Server) {
    assert_eq!(project.settle().host, holder.host);
    judge.assert_bound_within(PROMPTLY, holder);
    judge.assert_served_by(holder);
}

/// Whether a datagram that nobody asked for arrives, within a second.
fn datagram_passes(from: &Server, to: &Server, family: IpAddr) -> bool {
    let open = |server: &Server| server.enter(|| UdpSocket::bind((server.address_like(family), 0))).unwrap();
    let (sender, receiver) = (open(from), open(to));
    receiver.set_read_timeout(Some(millis(100))).unwrap();
    (0..10).any(|_| {
        sender.send_to(b"?", receiver.local_addr().unwrap()).unwrap();
        receiver.recv(&mut [0]).is_ok()
    })
}

/// A machine that joins a cluster has its pair, and dials the VIP, before it runs vipd.
#[test]
fn a_member_that_runs_no_vipd_does_not_keep_the_binding_by_asking_for_the_vip() {
    let project = Project::new(Lab::with_nodes(["a", "b"]).vips([VIP, VIP6]));
    let [a, b] = project.each_server();
    project.allow_vips();
    let judge = project.judge();
    a.start();
    judge.assert_served_by(&a);

    for vip in [VIP, VIP6].repeat(15) {
        b.ping_afresh(vip);
        project.cloud.ovn.sync();
        judge.assert_bound_within(PROMPTLY, &a);
    }
    assert!(judge.claims_by(&b) > 0, "no solicitation took the binding, so nothing was tested");
    judge.assert_served_by(&a);
}
