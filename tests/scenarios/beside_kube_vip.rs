//! vipd and real kube-vip in one cluster, both at their default timers. With `--nocapture` these tests print the
//! figures of `docs/internals/benchmarks.md`.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::lab::Manager::{KubeVip, Vipd};
use crate::lab::*;

/// The longest that a takeover may wait: a Lease, and then a foreign host.
const LONG: Duration = secs(90);

/// A client's view of each step.
struct Meter<'a> {
    lab: &'a Lab,
    client: Client,
}

impl<'a> Meter<'a> {
    fn new(lab: &'a Lab) -> Self {
        Self { lab, client: lab.client().watching_every(VIP, millis(2)) }
    }

    /// Runs a step that must end with the node that it returns as the steady holder. Returns that node, and for
    /// how long two nodes answered.
    #[track_caller]
    fn step(&self, name: &str, step: impl FnOnce() -> Host) -> (Host, Duration) {
        let since = Instant::now();
        let holder = step();
        self.client.wait_until_served_by(&holder);
        self.lab.assert_holder_stays_for(&holder, secs(4));
        let rounds = self.lab.observer().rounds_since(since);
        let shared = rounds.windows(2).filter(|pair| pair[0].answerers.len() > 1);
        let overlap: Duration = shared.map(|pair| pair[1].asked - pair[0].asked).sum();
        println!("{name:58} outage {:9.3?}  overlap {overlap:9.3?}", self.client.outage_since(since).length);
        (holder, overlap)
    }

    #[track_caller]
    fn step_without_overlap(&self, name: &str, step: impl FnOnce() -> Host) -> Host {
        let (holder, overlap) = self.step(name, step);
        assert_eq!(overlap, Duration::ZERO, "{name}");
        holder
    }
}

/// Waits until one node answers for the VIP and renews the Lease.
#[track_caller]
fn settled(cluster: &Cluster) -> Host {
    let mut last = Value::Null;
    wait_for_within(LONG, "the holder renews the Lease", || {
        let spec = cluster.try_lease()["spec"].take();
        let before = std::mem::replace(&mut last, spec);
        let renewed = !before.is_null() && before != last;
        cluster.lab.holder().filter(|holder| renewed && last["holderIdentity"] == holder.name())
    })
}

#[track_caller]
fn held_by(lab: &Lab, node: &Host) -> Host {
    wait_for_within(LONG, &format!("{node} alone holds the VIP"), || lab.holder().filter(|holder| holder == node))
}

#[track_caller]
fn start(node: &Host, manager: Manager, command: &mut Command) {
    let joined = if manager == Vipd { "the store answers" } else { "leader" };
    node.start_daemon(command).wait_for_log(joined);
}

/// As in kube-vip's static pod, each node asks its own API server by the name `kubernetes`.
fn command(node: &Host, manager: Manager, account: Option<&str>) -> Command {
    let mut command = node.manager_command(manager, account);
    command.env("kubernetes_addr", "https://kubernetes:6443");
    command
}

fn run(node: &Host, manager: Manager) {
    start(node, manager, &mut command(node, manager, None));
}

fn control_plane(names: &[&str]) -> Cluster {
    let cluster = Lab::with_nodes(names.to_vec()).cluster();
    cluster.lab.write("hosts", "127.0.0.1 kubernetes\n");
    cluster.write_kubeconfig("vip.conf", "vip", VIP);
    for node in cluster.lab.nodes() {
        cluster.start_api(&node);
        cluster.add_node_object(&node);
    }
    cluster.grant(Cluster::kube_vip_rules());
    cluster
}

#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn kube_vip_is_replaced_node_by_node_and_back_while_holders_lose_power() {
    let cluster = control_plane(&["a", "b", "c"]);
    let (lab, nodes) = (&cluster.lab, cluster.lab.nodes());
    for node in &nodes {
        run(node, KubeVip);
    }
    let mut holder = settled(&cluster);
    let meter = Meter::new(lab);
    meter.client.wait_until_served_by(&holder);

    let mut managers = [KubeVip; 3];
    let index_of = |node: &Host| nodes.iter().position(|other| other == node).unwrap();
    for new in [Vipd, KubeVip] {
        // The holder goes first whenever it can, as that is the costly order.
        while let Some(index) = [index_of(&holder), 0, 1, 2].into_iter().find(|&index| managers[index] != new) {
            let (node, old) = (&nodes[index], std::mem::replace(&mut managers[index], new));
            let role = if *node == holder { "holder" } else { "standby" };
            let vipds = managers.iter().filter(|manager| **manager == Vipd).count();
            let (lost, _) = meter.step(&format!("{old:?} {role} becomes {new:?}, making {vipds} of 3 vipd"), || {
                node.terminate();
                run(node, new);
                settled(&cluster)
            });

            let manager = managers[index_of(&lost)];
            holder = meter.step_without_overlap(&format!("    {manager:?} holder loses power"), || {
                lost.power_off();
                settled(&cluster)
            });
            println!("        its successor is {:?}", managers[index_of(&holder)]);
            let since = Instant::now();
            lost.power_on();
            cluster.start_api(&lost);
            run(&lost, manager);
            lab.assert_held_since(&holder, since);
        }
    }
}

fn pair() -> (Cluster, Host, Host) {
    let cluster = control_plane(&["a", "b"]);
    let [a, b] = cluster.lab.each_node();
    (cluster, a, b)
}

/// The node's own API server hangs, and it can reach no other.
fn cut_from_api(lab: &Lab, node: &Host) {
    lab.drop_frames(&format!("iifname {node} meta l4proto tcp"));
}

#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn a_deposed_kube_vip_is_waited_for_and_its_late_release_does_no_harm() {
    let (cluster, a, b) = pair();
    let (lab, meter) = (&cluster.lab, Meter::new(&cluster.lab));
    let kube_vip_leads = || {
        run(&a, KubeVip);
        assert_eq!(settled(&cluster), a);
        run(&b, Vipd);
        meter.client.wait_until_served_by(&a);
    };
    kube_vip_leads();
    meter.step_without_overlap("a kube-vip holder loses the API, and outlasts its Lease", || {
        cut_from_api(lab, &a);
        cluster.wait_until_lease_names(&b);
        held_by(lab, &b)
    });
    lab.heal();
    a.kill();
    b.terminate();

    kube_vip_leads();
    meter.step_without_overlap("a stalled kube-vip stops, and blanks its successor's Lease", || {
        a.freeze();
        cluster.wait_until_lease_names(&b);
        assert_eq!(lab.holder(), Some(a.clone()));
        let term = cluster.lease()["spec"]["leaseTransitions"].clone();
        a.daemon().signal(Signal::TERM);
        a.thaw();
        a.daemon().wait_for_exit();
        assert_eq!(settled(&cluster), b);
        println!("        it blanked the Lease: {}", cluster.lease()["spec"]["leaseTransitions"] != term);
        b.clone()
    });
}

#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn a_vipd_without_the_lease_yields_to_kube_vip_and_a_stale_mark_is_ignored() {
    let (cluster, a, b) = pair();
    let (lab, meter) = (&cluster.lab, Meter::new(&cluster.lab));
    run(&b, Vipd);
    assert_eq!(settled(&cluster), b);
    run(&a, KubeVip);
    meter.client.wait_until_served_by(&b);
    meter.step("a vipd holder loses the API, and kube-vip takes the Lease", || {
        cut_from_api(lab, &b);
        held_by(lab, &a)
    });
    lab.heal();
    meter.step_without_overlap("kube-vip keeps vipd's mark on the Lease", || {
        assert!(cluster.lease()["metadata"]["annotations"]["vipd/mark"].is_string());
        b.kill();
        run(&b, Vipd);
        lab.assert_holder_stays_for(&a, secs(18));
        settled(&cluster)
    });
    meter.step_without_overlap("kube-vip frees the Lease before the address", || {
        a.terminate();
        held_by(lab, &b)
    });
}

#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn an_address_that_kube_vip_leaves_is_adopted_or_cleared() {
    let (cluster, a, b) = pair();
    let (lab, meter) = (&cluster.lab, Meter::new(&cluster.lab));
    start(&a, KubeVip, command(&a, KubeVip, None).env("vip_subnet", "24"));
    assert_eq!(settled(&cluster), a);
    run(&b, KubeVip);
    meter.client.wait_until_served_by(&a);
    let holder = meter.step_without_overlap("vipd starts where a killed kube-vip held the VIP", || {
        a.kill();
        run(&a, Vipd);
        settled(&cluster)
    });
    assert_eq!(holder, a);

    // The address is now vipd's, so it ends with vipd (P8).
    meter.step_without_overlap("that vipd is killed, and kube-vip succeeds it", || {
        a.kill();
        held_by(lab, &b)
    });
    run(&a, KubeVip);
    b.kill();
    wait_for_within(LONG, "two kube-vip nodes answer", || (lab.answerers(VIP).len() == 2).then_some(()));
    meter.step("vipd starts where a deposed kube-vip left the VIP", || {
        run(&b, Vipd);
        held_by(lab, &a)
    });
}

#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn a_kube_vip_is_respected_in_either_place_for_the_lease() {
    let (cluster, a, b) = pair();
    let (lab, meter) = (&cluster.lab, Meter::new(&cluster.lab));
    lab.write("account/namespace", "default");
    lab.write("account/token", "vip-token");
    // Without a service account, kube-vip keeps the Lease where it did before v1.1.0.
    let newer = LEASE.replace("kube-system", "default");
    for (account, lease) in [(None, LEASE), (Some("account"), &newer)] {
        start(&a, KubeVip, &mut command(&a, KubeVip, account));
        cluster.wait_until_renewed_by(lease, &a);
        start(&b, Vipd, &mut command(&b, Vipd, Some("account")));
        lab.assert_holder_stays_for(&a, secs(18));
        meter.step_without_overlap(&format!("kube-vip stops, with service account {account:?}"), || {
            a.terminate();
            held_by(lab, &b)
        });
        start(&a, KubeVip, &mut command(&a, KubeVip, account));
        lab.assert_holder_stays_for(&b, secs(18));
        cluster.wait_until_renewed_by(lease, &b);
        a.terminate();
        b.terminate();
    }
}

#[cfg(feature = "etcd")]
#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn kube_vip_and_vipd_share_an_etcd_election() {
    let lab = Lab::with_nodes(["a", "b", "c"]).build();
    let ([a, b, c], router, meter) = (lab.each_node(), lab.router(), Meter::new(&lab));
    let etcd = Etcd::start(std::slice::from_ref(router), &[]);
    // It stands in for each node's API server, so that vipd finds the node ready.
    let serve = "s_server -accept 6443 -www -cert etcd-server.crt -key etcd-server.key";
    let run = |node: &Host, manager| {
        node.spawn(node.command("openssl").args(serve.split(' ')));
        let mut command = node.manager_command(manager, None);
        command.args(["--leaderElectionType=etcd", "--etcdEndpoints", &etcd.endpoints(), "--etcdCACert=etcd-ca.crt"]);
        node.start_daemon(command.args(["--etcdCert=etcd-client.crt", "--etcdKey=etcd-client.key"]))
    };
    let expect = |names: &[&str]| {
        let is_so = || etcd.candidates(router, "kube-system-plndr-cp-lock", &[]).filter(|all| all == names);
        wait_for_within(LONG, &format!("the candidates are {names:?}"), is_so);
    };
    run(&a, KubeVip);
    expect(&["a"]);
    run(&b, Vipd);
    run(&c, Vipd);
    meter.client.wait_until_served_by(&held_by(&lab, &a));
    let first = meter.step_without_overlap("etcd: a kube-vip holder loses power", || {
        a.power_off();
        wait_for_within(LONG, "a vipd takes over", || lab.holder())
    });
    let second = if first == b { &c } else { &b };

    a.power_on();
    run(&a, KubeVip);
    expect(&[first.name(), "a"]);
    meter.step_without_overlap("etcd: a vipd holder loses power, with kube-vip queued", || {
        first.power_off();
        expect(&[second.name(), "a"]);
        held_by(&lab, second)
    });
    meter.step_without_overlap("etcd: the last vipd stops, and kube-vip succeeds it", || {
        second.terminate();
        held_by(&lab, &a)
    });
}

#[test]
#[ignore = "needs real kube-vip: set KUBE_VIP_BIN"]
fn doctor_accepts_a_live_kube_vip_and_finds_what_a_killed_one_left() {
    let cluster = control_plane(&["a", "b"]);
    let [a, b] = cluster.lab.each_node();
    let flags = format!("--vip {VIP} --control-plane --kubeconfig vip.conf");
    run(&a, KubeVip);
    settled(&cluster);
    a.doctor(&flags).assert_nothing();
    b.doctor(&flags).assert_nothing();

    a.kill();
    a.doctor(&flags).assert_only("leftover_address", &["eth0 has 192.0.2.100/32"]);
    b.doctor(&flags).assert_only("vip_in_use", &[&a.mac().to_string()]);
}
