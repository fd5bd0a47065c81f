//! `--balance` in front of three API servers, judged by the servers' own audit logs.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use serde_json::Value;

use crate::commands::group;
use crate::lab::*;
use crate::monitoring::wait_for_metric;

const CLUSTER_IP: &str = "198.51.100.1:443";

#[test]
fn connections_to_the_vip_are_spread_over_the_ready_servers() {
    let flags = ["--control-plane", "--kubeconfig=vip.conf", "--balance", "--metrics-address=:2112"];
    let cluster =
        Lab::with_nodes(["a", "b", "c"]).vips([VIP, VIP6]).flags(flags).flags(["--config=vipd.yaml"]).cluster();
    let lab = &cluster.lab;
    lab.write("vipd.yaml", "priority: 100");
    let [a, b, c] = lab.each_node();
    let pods = [attach_pod(lab, &a, 1), attach_pod(lab, &b, 2)];
    cluster.write_kubeconfig("vip.conf", "vip", VIP);

    lab.note("* a first node is reached directly");
    a.start_daemon(&mut confined(&a, &a.run_command()));
    start_api(&cluster, &a);
    cluster.grant(Cluster::kube_vip_rules());
    lab.wait_until_held_by(&a);
    Configuration::assert_unprivileged(&a.daemon());
    a.wait_for_status("no other node's API server is ready");
    assert_eq!(ask(&cluster, lab.client(), api(VIP)), Some((a.clone(), lab.client().address())));

    lab.note("* the others join");
    for node in [&b, &c] {
        node.start_daemon(&mut confined(node, &node.run_command()));
        start_api(&cluster, node);
    }
    cluster.add_node_object(&a);
    cluster.start_kube_proxy(&a, VIP);
    wait_until_balancing(&a, 3);
    for from in [lab.client(), &a, &b, &pods[0], &pods[1]] {
        expect_spread(&cluster, from, api(VIP), &a);
    }
    for from in [lab.client(), &a] {
        expect_spread(&cluster, from, api(VIP6), &a);
    }
    assert!(ask(&cluster, &a, CLUSTER_IP.parse().unwrap()).is_some());
    assert_eq!(ask(&cluster, lab.client(), api(a.address())), Some((a.clone(), lab.client().address())));
    wait_for_metric(&a, &format!("vipd_balancer_ready_servers{{group=\"{VIP}\"}} 3"));

    a_reload_keeps_connections_even_if_it_changes_the_balancer(&cluster, &a);
    servers_restart_in_turn(&cluster, &a);

    lab.note("* the balancer moves with the VIP");
    wait_until_balancing(&b, 3);
    b.wait_until_ready();
    wait_until("the VIP moves", || a.vipd(["move", "b"]).succeeded());
    lab.wait_until_held_by(&b);
    expect_spread(&cluster, &a, api(VIP), &b);
    assert!(a.terminate().success() && c.terminate().success());

    a_stalled_or_dead_daemon_gets_out_of_the_way(&cluster, &b);

    lab.note("* kube-vip's settings, with a port of their own");
    let mut manager = a.manager_command(Manager::Vipd, None);
    a.start_daemon(manager.envs([("lb_enable", "true"), ("lb_port", "443"), ("lb_fwdmethod", "masquerade")]));
    wait_for_within(secs(90), "a has the VIP", || a.has_address(VIP).then_some(()));
    wait_until_balancing(&a, 3);
    expect_spread(&cluster, lab.client(), (VIP, 443).into(), &a);
    assert_eq!(ask(&cluster, lab.client(), api(VIP)), Some((a.clone(), lab.client().address())));
    assert!(a.terminate().success());

    lab.note("* a routed VIP");
    c.start_with(["--route-table=198"]);
    wait_until_balancing(&c, 3);
    wait_until("c has the VIP", || c.has_address(VIP));
    lab.client().ip(&format!("route add {VIP} via {}", c.address()));
    expect_spread(&cluster, lab.client(), api(VIP), &c);
}

fn a_reload_keeps_connections_even_if_it_changes_the_balancer(cluster: &Cluster, holder: &Host) {
    let (lab, client) = (&cluster.lab, cluster.lab.client());
    let reload = |settings: &str, (field, value): (&str, u64)| {
        lab.write("vipd.yaml", settings);
        holder.daemon().signal(Signal::HUP);
        wait_until("the settings are in effect", || group(holder).pointer(field) == Some(&value.into()));
        wait_until_balancing(holder, 3);
    };
    let nodes = "https://kubernetes/api/v1/nodes?watch=1&resourceVersion=0";
    let watch = client.spawn(curl(client, api(VIP)).args(["--no-buffer", nodes]));
    watch.wait_for_log("ADDED");
    reload("priority: 101", ("/nodes/0/priority", 101));
    reload("balance-max-connections: 2", ("/balancer/max_connections", 2));
    cluster.add_node_object(&lab.node("b"));
    watch.wait_for_log(r#""name":"b""#);
    watch.kill();

    // kube-proxy and the daemons use the VIP too, and may have a place for a moment and then free it.
    let mut idle = Vec::new();
    wait_until("a connection beyond the limit fails", || {
        idle.extend([(); 2].map(|()| client.enter(|| TcpStream::connect(api(VIP)))));
        ask(cluster, client, api(VIP)).is_none()
    });
    let balancer = group(holder)["balancer"].take();
    assert!(balancer["connections"].as_u64().unwrap() <= 2, "{balancer}");
    assert_ne!(balancer["counters"]["rejected"], 0);
    reload("balance-max-connections: 100", ("/balancer/max_connections", 100));
}

/// No connection fails, the VIP stays, and each server gets connections again.
fn servers_restart_in_turn(cluster: &Cluster, holder: &Host) {
    let lab = &cluster.lab;
    let losses = group(holder)["counters"]["losses"].take();
    thread::scope(|scope| {
        let restarts = scope.spawn(|| {
            for node in lab.nodes() {
                cluster.api(&node).signal(Signal::TERM);
                wait_for_within(secs(90), "the server has stopped", || {
                    (!cluster.api(&node).is_running()).then_some(())
                });
                start_api(cluster, &node);
                wait_until_balancing(holder, 3);
                expect_spread(cluster, lab.client(), api(VIP), holder);
            }
        });
        let mut count = 0;
        while !restarts.is_finished() {
            let finished = request(lab.client(), api(VIP), "steady", 30);
            assert!(finished.succeeded(), "connection {count} failed: {finished:?}");
            count += 1;
            thread::sleep(millis(50));
        }
        lab.note(format!("* none of {count} connections failed"));
    });
    assert_eq!(group(holder)["counters"]["losses"], losses);
}

fn a_stalled_or_dead_daemon_gets_out_of_the_way(cluster: &Cluster, holder: &Host) {
    let client = cluster.lab.client();
    // The VIP would soon expire too, which a busy machine could not tell apart.
    let keep_vip = || holder.ip(&format!("address replace {VIP}/32 dev eth0 valid_lft 60 preferred_lft 0"));
    let is_direct = || ask(cluster, client, api(VIP)) == Some((holder.clone(), client.address()));
    holder.freeze();
    keep_vip();
    wait_until("the redirect lapses", || request(client, api(VIP), "frozen", 1).succeeded());
    assert!(is_direct());

    holder.thaw();
    wait_until("connections are balanced again", || {
        ask(cluster, client, api(VIP)).is_some_and(|(server, _)| server != *holder)
    });
    assert!(holder.nft("list tables").contains("vipd-balance"));
    holder.kill();
    keep_vip();
    wait_until("the rules are gone", || !holder.nft("list tables").contains("vipd"));
    assert!(is_direct());
    holder.ip(&format!("address delete {VIP}/32 dev eth0"));
}

fn api(address: IpAddr) -> SocketAddr {
    (address, API_PORT).into()
}

/// After SIGTERM it says for a while that it is shutting down, and then stops.
fn start_api(cluster: &Cluster, node: &Host) {
    cluster.start_api_with(node, &["--shutdown-delay-duration=3s", "--shutdown-watch-termination-grace-period=1s"]);
}

/// With only NET_ADMIN and NET_RAW, a read-only `/proc/sys`, and no program to be found.
fn confined(node: &Host, vipd: &Command) -> Command {
    let script = "mount -n --bind -o ro /proc/sys /proc/sys && \
                  exec setpriv --bounding-set=-all,+net_admin,+net_raw --inh-caps=-all env PATH= \"$@\"";
    let mut command = node.pod_command("sh", None);
    command.args(["-c", script, "sh"]).arg(vipd.get_program()).args(vipd.get_args());
    command
}

/// A host behind a bridge on the node, as flannel makes them.
fn attach_pod(lab: &Lab, node: &Host, subnet: u8) -> Host {
    let (pod, net) = (lab.add_host(&format!("pod{subnet}")), format!("10.244.{subnet}"));
    lab.cable((node, "veth0"), (&pod, "eth0"));
    node.ip(&format!(
        "link add name cni0 up type bridge\nlink set dev veth0 master cni0\naddress add {net}.1/24 dev cni0"
    ));
    pod.ip(&format!("address add {net}.2/24 dev eth0\nroute add default via {net}.1"));
    node.sysctl("net/ipv4/ip_forward", "1");
    let rule = format!("ip saddr {net}.2 masquerade;");
    node.nft(&format!("table ip cni {{ chain out {{ type nat hook postrouting priority 100; {rule} }}; }}"));
    pod
}

fn wait_until_balancing(node: &Host, servers: usize) {
    wait_until(&format!("{node} balances over {servers} servers"), || {
        let balancer = group(node)["balancer"].take();
        let is_ready = |server: &&Value| server["health"] == "ready" && server["source"] == "cluster";
        balancer["active"] == true && balancer["servers"].as_array().unwrap().iter().filter(is_ready).count() == servers
    });
}

/// Every connection succeeds, and in the end every server has seen one from the holder's address.
#[track_caller]
fn expect_spread(cluster: &Cluster, from: &Host, to: SocketAddr, holder: &Host) {
    let mut reached = BTreeSet::new();
    wait_until(&format!("{from} has reached every server through {to}"), || {
        let (server, source) = ask(cluster, from, to).unwrap_or_else(|| panic!("{from} cannot reach {to}"));
        reached.extend((source == holder.address()).then(|| server.name().to_owned()));
        reached.len() == 3
    });
}

/// Makes a request on a new connection. Returns the server that it reached, and the source that this saw.
fn ask(cluster: &Cluster, from: &Host, to: SocketAddr) -> Option<(Host, IpAddr)> {
    static ASKED: AtomicUsize = AtomicUsize::new(0);
    let tag = format!("question-{}-", ASKED.fetch_add(1, Ordering::Relaxed));
    request(from, to, &tag, 20).succeeded().then_some(())?;
    cluster.lab.nodes().into_iter().find_map(|node| {
        let log = fs::read_to_string(cluster.lab.path(&format!("audit-{node}.log"))).ok()?;
        let event: Value = serde_json::from_str(log.lines().find(|line| line.contains(&tag))?).unwrap();
        Some((node, event["sourceIPs"][0].as_str()?.parse().unwrap()))
    })
}

fn request(from: &Host, to: SocketAddr, tag: &str, seconds: u32) -> Finished {
    let limit = seconds.to_string();
    from.run(curl(from, to).args(["--max-time", &limit, "--user-agent", tag, "https://kubernetes/version"]))
}

fn curl(from: &Host, to: SocketAddr) -> Command {
    let mut curl = from.command("curl");
    curl.args(["--disable", "--silent", "--show-error", "--fail", "--globoff", "--connect-to", &format!("::{to}")]);
    curl.args(["--cacert", "ca.crt", "--cert", "vip.crt", "--key", "vip.key"]);
    curl
}
