//! The last release and this build on one link, as during an upgrade or a rollback.

use std::env;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Instant;

use serde_json::{Value, json};

use crate::commands::{group, wait_until_acquainted};
use crate::lab::*;
use crate::rollout;
use crate::routed::router::{Bird, Neighbour, Router};

#[derive(Clone, Copy, Debug)]
enum Build {
    Released,
    Current,
}

use Build::{Current, Released};

impl Build {
    fn path(self) -> PathBuf {
        match self {
            Released => released_vipd().to_owned(),
            Current => vipd_path(),
        }
    }

    /// Starts `vipd run` of this build.
    fn start(self, node: &Host, flags: &str) -> Process {
        node.note(format!("* starting the build {self:?}"));
        node.start_daemon(node.command(self.path()).arg("run").args(flags.split_whitespace()))
    }

    /// Starts this build as a spare, and stops the daemon that was running.
    fn replace_in_place(self, node: &Host, flags: &str) {
        let (old, new) = (node.daemon(), self.start(node, flags));
        wait_until(&format!("{node} lists the spare for all that it runs"), || {
            let status = node.status();
            let groups = status["groups"].as_array().unwrap();
            let has_spare_services =
                status["processes"].as_array().into_iter().flatten().any(|it| it["services"]["spare"] == true);
            groups.iter().all(|group| group["spares"] != json!([]))
                && has_spare_services == flags.contains("--services")
        });
        assert!(old.terminate().success());
        wait_until(&format!("{node} has no spare"), || group(node)["spares"] == json!([]));
        assert!(new.is_running());
    }
}

/// The release's binary, which is built now unless `LAB_RELEASED_VIPD` names it.
fn released_vipd() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    let build = || {
        let mut script = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released"));
        // Cargo describes this package in these, and some libraries are compiled again when they change.
        let is_cargos = |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        env::vars().map(|(name, _)| name).filter(is_cargos).for_each(|name| _ = script.env_remove(name));
        let output = script.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    };
    PATH.get_or_init(|| env::var_os("LAB_RELEASED_VIPD").map_or_else(build, PathBuf::from))
}

/// Node `a` runs the release and holds the VIP, and `b` and `c` run this build and the release.
fn start_mixed(lab: &Lab, flags: &str) -> [Host; 3] {
    let [a, b, c] = lab.each_node();
    Released.start(&a, &format!("{flags} --priority 200"));
    Current.start(&b, flags);
    Released.start(&c, flags);
    if lab.settle() != a {
        move_to(lab, Current, &a);
    }
    [a, b, c]
}

/// Asks for the move with the command of this build, whichever build the daemon is.
#[track_caller]
fn move_to(lab: &Lab, command: Build, node: &Host) {
    lab.settle();
    node.run(node.command(command.path()).args(["move", &node.address().to_string()])).expect_success();
    lab.wait_until_held_by(node);
    lab.assert_clients_reach(node);
}

#[test]
fn a_rollout_from_the_release_halts_only_on_wrong_settings() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    lab.add_lan("storage", [&a]);
    let router = Router::start(&lab, &Bird, &[Neighbour::at(a.address())]);
    lab.write("new", "a key that no other node in this lab has");
    let good = "key-file: key\ngroups:\n- {vip: 192.0.2.100, interface: eth0}\n\
                - {vip: 203.0.113.1, bgp-as: 65000, bgp-peer: '192.0.2.1:65001'}";
    let config = |text: &str| format!("--config {}", lab.write("vipd.yaml", text));
    let old = Released.start(&a, &config(good));
    Released.start(&b, "--vip 192.0.2.100 --key-file key");
    router.wait_for_path("203.0.113.1".parse().unwrap());
    wait_until_acquainted(&lab, &a);

    for (right, wrong, reason) in [
        ("eth0", "storage", "would move from eth0 to storage"),
        (":65001", ":65002", "the router is in AS 65001"),
        ("key\n", "new\n", "cut off from 192.0.2.12: wrong key"),
    ] {
        rollout::assert_halts(&a, Current.start(&a, &config(&good.replace(right, wrong))), reason);
    }
    rollout::replace(&a, &old, Current.start(&a, &config(good))).wait_for_log("BGP session established");
}

/// Moves the VIP between the builds by command and by power loss, both ways. It ends on `a`, with every node running.
fn move_both_ways(lab: &Lab, flags: &str, check_store: impl Fn(&Host)) {
    let [a, b, _] = lab.each_node();
    for (command, node) in [(Released, &b), (Current, &a)] {
        move_to(lab, command, node);
        check_store(node);
    }
    // The node that returns has the higher priority, so that it is the next successor.
    assert!(b.terminate().success());
    Current.start(&b, &format!("{flags} --priority 200"));
    for (lost, build, successor) in [(&a, Released, &b), (&b, Current, &a)] {
        assert_eq!(&lab.settle(), lost);
        lost.power_off();
        let holder = lab.wait_for_holder_other_than(lost);
        lab.assert_clients_reach(&holder);
        check_store(&holder);
        lost.power_on();
        build.start(lost, &format!("{flags} --priority 200"));
        if &lab.settle() != successor {
            move_to(lab, build, successor);
        }
    }
}

#[test]
fn the_release_elects_beside_a_witness_and_a_required_check() {
    let lab = Lab::with_nodes(["a", "b", "c"]).build();
    let [a, b, c] = lab.each_node();
    let flags = format!("--vip {VIP} --require quorum --peers {},{},{}", a.address(), b.address(), c.address());
    Current.start(&b, &format!("{flags} --priority 200 --check tcp://127.0.0.1:8080 --check-required"));
    Current.start(&c, &format!("{flags} --priority 255 --witness"));
    Released.start(&a, &flags);
    lab.wait_until_held_by(&a);
    let service = b.serve();
    wait_until("the release hands over", || a.vipd(["move"]).succeeded());
    lab.wait_until_held_by(&b);
    drop(service);
    lab.wait_until_held_by(&a);
    b.kill();
    assert!(a.terminate().success());
    Released.start(&a, &flags);
    lab.wait_until_held_by(&a);
    assert_eq!(group(&c)["counters"]["gains"], 0);
    lab.assert_never_two_answerers();
}

/// Upgrades the holder in place and rolls it back, while it answers every question.
fn replace_the_holder_both_ways(lab: &Lab, flags: &str, check_store: impl Fn(&Host)) {
    let (holder, since) = (lab.settle(), Instant::now());
    for build in [Current, Released] {
        lab.let_frame_budgets_refill();
        build.replace_in_place(&holder, flags);
        assert_eq!(lab.settle(), holder);
        check_store(&holder);
        for node in lab.nodes() {
            wait_until(&format!("{node} reports no problem"), || group(&node)["problems"] == json!([]));
        }
    }
    lab.assert_held_since(&holder, since);
}

fn elect_together(lab: &Lab, flags: &str, check_store: impl Fn(&Host)) {
    start_mixed(lab, flags);
    move_both_ways(lab, flags, &check_store);
    replace_the_holder_both_ways(lab, flags, &check_store);
    lab.assert_never_two_answerers();
}

#[test]
fn the_builds_elect_together_on_the_link() {
    let lab = Lab::with_nodes(["a", "b", "c"]).vips([VIP, VIP6]).build();
    elect_together(&lab, &format!("--vip {VIP},{VIP6}"), |_| {});
}

#[test]
fn the_builds_elect_together_with_a_key_and_a_quorum() {
    let lab = Lab::with_nodes(["a", "b", "c"]).build();
    let peers = "--peers 192.0.2.11,192.0.2.12,192.0.2.13 --key-file key --require quorum";
    elect_together(&lab, &format!("--vip {VIP} {peers}"), |_| {});
}

#[cfg(feature = "etcd")]
mod on_etcd {
    use super::*;

    /// The release expects a holder to write at each renewal, and this build does not.
    #[test]
    fn the_release_leaves_a_required_lease_alone_until_its_holder_is_gone() {
        let lab = Lab::with_nodes(["a", "b"]).build();
        let [a, b] = lab.each_node();
        let etcd = Etcd::start(std::slice::from_ref(lab.router()), &[]);
        let times = "--lease-duration=4s --lease-renew-deadline=3s --lease-renew-interval=500ms";
        let flags = format!("--vip {VIP} --require=lease {times} {}", etcd.vipd_flags().join(" "));
        let leader = || etcd.candidates(lab.router(), "vipd/192.0.2.100", &[]);
        // Only etcd can then keep the two from both holding the VIP.
        lab.partition([&a], [&b]);
        Current.start(&a, &flags);
        lab.wait_until_held_by(&a);
        Released.start(&b, &flags).wait_for_log("the store answers");
        // The Lease lasts for the renew deadline and 6 s.
        lab.assert_holder_stays_for(&a, secs(11));
        assert_eq!(leader(), Some(vec!["a".to_owned()]));

        a.power_off();
        lab.wait_until_held_by(&b);
        lab.assert_never_two_answerers();
    }

    #[test]
    fn the_builds_elect_together() {
        let lab = Lab::with_nodes(["a", "b", "c"]).build();
        let etcd = Etcd::start(std::slice::from_ref(lab.router()), &[]);
        elect_together(&lab, &format!("--vip {VIP} {}", etcd.vipd_flags().join(" ")), |holder| {
            wait_until(&format!("etcd names {holder}"), || {
                etcd.candidates(lab.router(), "vipd/192.0.2.100", &[]).is_some_and(|names| names == [holder.name()])
            });
        });
    }
}

mod on_kubernetes {
    use super::*;

    const FLAGS: &str = "--vip 192.0.2.100 --lease kube-system/plndr-cp-lock --lease-renew-interval 1s \
                         --kubeconfig vip.conf --services --pool 192.0.2.130-192.0.2.159";

    #[test]
    fn the_builds_share_the_lease_and_the_services() {
        let cluster = Lab::with_nodes(["a", "b", "c"]).ask_every(millis(50)).cluster_for_services();
        let lab = &cluster.lab;
        let nodes = start_mixed(lab, FLAGS);
        let mut addresses = Vec::from_iter((0..6).map(|number| add_service(&cluster, number)));
        spread_evenly(lab, &addresses);

        // Each node is lost in turn, so each build is the Services' leader, and each takes over from the other.
        for (node, build) in nodes.iter().zip([Released, Current, Released]) {
            node.power_off();
            cluster.wait_until_lease_names(&lab.wait_for_holder_other_than(node));
            addresses.push(add_service(&cluster, addresses.len()));
            for (address, holder) in addresses.iter().zip(holders(lab, &addresses)) {
                lab.client().watching(*address).wait_until_served_by(&holder);
            }
            node.power_on();
            build.start(node, FLAGS);
            lab.settle();
        }

        let before = spread_evenly(lab, &addresses);
        let (holder, since) = (lab.settle(), Instant::now());
        for build in [Current, Released] {
            for node in &nodes {
                build.replace_in_place(node, FLAGS);
                wait_until_all_are_members(lab);
            }
            cluster.wait_until_lease_names(&holder);
        }
        lab.assert_held_since(&holder, since);
        for round in lab.observer().rounds_since(since) {
            if let Some(index) = addresses.iter().position(|address| *address == round.vip) {
                assert_eq!(round.answerers, [before[index].mac()], "{} after {:?}", round.vip, round.asked - since);
            }
        }
        let in_status = Vec::from_iter((0..addresses.len()).map(|number| address_of(&cluster, number)));
        assert_eq!(in_status, addresses);
        lab.assert_never_two_answerers();
    }

    /// Creates a Service, and returns the address that it gets from the pool.
    fn add_service(cluster: &Cluster, number: usize) -> IpAddr {
        let spec = json!({ "type": "LoadBalancer", "ports": [{ "port": 7, "protocol": "UDP" }] });
        let service = json!({ "metadata": { "name": format!("web-{number}") }, "spec": spec });
        cluster.insist("POST", SERVICES, &with_client_ports(service));
        let address = address_of(cluster, number);
        cluster.lab.observer().watch(address);
        address
    }

    fn address_of(cluster: &Cluster, number: usize) -> IpAddr {
        wait_for("the Service has an address", || {
            let service = cluster.request("GET", &format!("{SERVICES}/web-{number}"), &Value::Null)?;
            service["status"]["loadBalancer"]["ingress"][0]["ip"].as_str()?.parse().ok()
        })
    }

    fn holders(lab: &Lab, addresses: &[IpAddr]) -> Vec<Host> {
        wait_for("each address has one holder", || addresses.iter().map(|address| lab.holder_of(*address)).collect())
    }

    fn wait_until_all_are_members(lab: &Lab) {
        for node in lab.nodes() {
            wait_until(&format!("{node} is settled among three nodes"), || {
                let status = node.services_status();
                status["settled"] == true && status["waiting"].is_null() && status["nodes"][2].is_object()
            });
        }
    }

    /// Rebalances until each node, and so each build, has a third of the addresses.
    fn spread_evenly(lab: &Lab, addresses: &[IpAddr]) -> Vec<Host> {
        wait_until_all_are_members(lab);
        wait_for("the addresses are spread evenly", || {
            lab.node("b").vipd(["move", "--rebalance"]).expect_success();
            let holders = holders(lab, addresses);
            let share = |node: &Host| holders.iter().filter(|holder| *holder == node).count();
            lab.nodes().iter().all(|node| share(node) == addresses.len() / 3).then_some(holders)
        })
    }
}

#[test]
fn a_new_lowest_vip_waits_for_a_released_node_and_then_both_elect_together() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    lab.write("vipd.yaml", format!("vip: {VIP}"));
    Current.start(&a, "--config vipd.yaml --preempt-after 0s");
    lab.wait_until_held_by(&a);
    Released.start(&b, "--config vipd.yaml");
    wait_until_acquainted(&lab, &a);

    let (lower, since) = (ipv4(99), Instant::now());
    lab.write("vipd.yaml", format!("vip: [{lower}, {VIP}]"));
    assert!(a.vipd(["reload"]).expect_success().contains("have the same VIPs: b"));
    b.daemon().signal(Signal::HUP);
    wait_until("a has both VIPs, and b follows it", || a.has_address(lower) && b.hears(&a, "holder"));
    lab.assert_held_since(&a, since);

    lab.settle();
    a.power_off();
    lab.wait_until_held_by(&b);
    assert!(b.has_address(lower));
}
