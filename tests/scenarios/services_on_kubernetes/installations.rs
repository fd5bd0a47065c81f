//! Two installations on the same nodes, each with its own class, pool and Lease.

use std::net::IpAddr;

use serde_json::Value;

use super::*;

struct Installation {
    class: &'static str,
    address: IpAddr,
}

impl Installation {
    fn start(&self, node: &Host) -> Process {
        let Self { class, address } = self;
        node.start_services(&format!("--services-class {class} --services-lease kube-system/{class} --pool {address}"))
    }

    fn add_service(&self, cluster: &Cluster) {
        let mut service = load_balancer(self.class, &[self.address]);
        service["spec"]["loadBalancerClass"] = self.class.into();
        cluster.insist("POST", SERVICES, &service);
    }
}

/// Waits until this many processes on the node serve Services, and each has both nodes as members.
fn wait_for_elections(node: &Host, count: usize) {
    let is_whole = |process: &&Value| process["services"]["nodes"].as_array().is_some_and(|nodes| nodes.len() == 2);
    wait_until(&format!("{count} elections have both nodes"), || {
        node.status()["processes"].as_array().is_some_and(|all| all.iter().filter(is_whole).count() == count)
    });
}

#[test]
fn two_installations_share_nodes_whichever_starts_first() {
    let red = Installation { class: "red", address: ipv4(130) };
    let blue = Installation { class: "blue", address: ipv4(140) };
    let cluster = Lab::with_nodes(["a", "b"]).vips([red.address, blue.address]).cluster_for_services();
    let (lab, [a, b]) = (&cluster.lab, cluster.lab.each_node());
    [&red, &blue].iter().for_each(|installation| installation.add_service(&cluster));

    let red_on_a = red.start(&a);
    wait_until("a holds the red address", || lab.holder_of(red.address) == Some(a.clone()));
    let since = Instant::now();
    let blue_on_a = blue.start(&a);
    lab.wait_until_held_by(&a);
    blue.start(&b);
    wait_for_elections(&b, 1);
    red.start(&b).wait_for_log("so the Services use 7447");
    wait_for_elections(&b, 2);

    lab.note("=== a spare replaces only its own installation");
    let next_blue = blue.start(&a);
    next_blue.wait_for_log("waits as a spare");
    assert!(blue_on_a.terminate().success());
    next_blue.wait_for_log("using eth0");
    wait_for_elections(&a, 2);
    lab.assert_holder_stays(&a);
    let rounds = lab.observer().rounds_since(since);
    assert!(rounds.iter().all(|round| round.vip != red.address || round.answerers == [a.mac()]));
    assert!(!red_on_a.log().contains("another program has changed"));

    lab.note("=== each has its own port filter, and one stops without the other");
    assert_eq!(a.nft("list tables").matches("vipd-ports").count(), 4);
    assert!(red_on_a.terminate().success());
    wait_until("b holds the red address", || lab.holder_of(red.address) == Some(b.clone()));
    assert_eq!(lab.holder_of(blue.address), Some(a.clone()));
    let ruleset = a.nft("list ruleset");
    assert!(ruleset.matches("table inet vipd-ports").count() == 2 && ruleset.contains("192.0.2.140 . tcp . 80"));

    lab.note("=== a group's process gets the peer port, though it starts last");
    let group = b.start_daemon(b.command(vipd_path()).args(["run", "--vip", &VIP.to_string()]));
    group.wait_for_log("opened UDP port 7446");
    wait_for_elections(&a, 1);
    assert!(next_blue.terminate().success());
    lab.wait_until_held_by(&b);
    lab.assert_never_two_answerers();
}
