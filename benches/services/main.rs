//! Measures vipd, and the kube-vip that KUBE_VIP_BIN names, as the number of Services grows.
//! `docs/internals/benchmarks.md` describes the method and has the results.

#[path = "../../tests/scenarios/lab/mod.rs"]
pub mod lab;

mod dead_daemon;
mod workload;

use std::collections::BTreeMap;
use std::env;
use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use serde_json::Value;

use lab::*;
use workload::{THROUGH_THE_API, Workload};

const AT_REST_FOR: Duration = secs(4);
const NEW_SERVICES: usize = 5;

/// Compares vipd with the kube-vip that KUBE_VIP_BIN names.
#[derive(Parser)]
struct Options {
    /// Numbers of Services, rising
    #[arg(long, value_delimiter = ',', default_value = "10,100,1000,10000")]
    sizes: Vec<usize>,
    /// The programs
    #[arg(long, value_delimiter = ',', default_value = "vipd,kube-vip-spread")]
    only: Vec<Setup>,
    /// The number of nodes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(2..=26))]
    nodes: u8,
    /// Seconds that vipd has to name the holder on every Service, before its cost at rest is measured
    #[arg(long, default_value_t = 900)]
    settle: u64,
    /// Seconds that a program has for each step. One that needs longer is left out of the larger sizes
    #[arg(long, default_value_t = 20)]
    timeout: u64,
    /// Kills and freezes a daemon this many times each, in place of the other measurements. Give --sizes of up to 1000
    #[arg(long, value_name = "RUNS", value_parser = clap::value_parser!(u32).range(1..))]
    dead_daemon: Option<u32>,
    /// Cargo passes this to benchmarks, and leaves it out when it only tests them.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Setup {
    Vipd,
    /// One Lease, and so one node, for all Services
    KubeVip,
    /// A Lease for each Service
    KubeVipSpread,
}

impl Setup {
    fn name(self) -> &'static str {
        match self {
            Self::Vipd => "vipd",
            Self::KubeVip => "kube-vip, one Lease",
            Self::KubeVipSpread => "kube-vip, `svc_election`",
        }
    }

    fn start(self, node: &Host) -> Process {
        if self == Self::Vipd {
            return node.start_services("--log-level warn");
        }
        node.start_daemon(node.manager_command(Manager::KubeVip, None).env_remove("address").envs([
            ("cp_enable", "false"),
            ("svc_enable", "true"),
            ("svc_election", if self == Self::KubeVipSpread { "true" } else { "false" }),
            ("vip_nodename", node.name()),
            ("vip_loglevel", "8"),
            // Its defaults through v1.0.4. Today's are three times as slow.
            ("vip_leaseduration", "5"),
            ("vip_renewdeadline", "3"),
            ("vip_retryperiod", "1"),
        ]))
    }
}

fn main() {
    if !env::args().any(|argument| argument == "--bench") {
        return;
    }
    let Options { sizes, only: mut setups, nodes, settle, timeout, dead_daemon, .. } = Options::parse();
    if env::var_os("KUBE_VIP_BIN").is_none() {
        eprintln!("KUBE_VIP_BIN is not set, so vipd runs alone");
        setups.retain(|setup| *setup == Setup::Vipd);
    }
    let names = ('a'..='z').take(nodes.into());
    let cluster = Lab::with_nodes(names).ask_every(dead_daemon::SAMPLE_EVERY).cluster_for_services();
    cluster.lab.observer().watch_only(&[]);
    cluster.lab.nodes().iter().for_each(|node| cluster.add_node_object(node));
    let mut workload = Workload::new(&cluster);

    if let Some(runs) = dead_daemon {
        workload.dual_stack = true;
        cluster.lab.client().ip("route add 198.18.0.0/15 dev eth0");
        dead_daemon::print_header();
        for size in sizes.into_iter().filter(|size| *size <= THROUGH_THE_API) {
            workload.grow_to(size);
            setups.iter().for_each(|&setup| dead_daemon::print_rows(&cluster, &workload, setup, runs, secs(timeout)));
        }
        return;
    }

    println!(
        "| Services | Program | All answer after a start | A new Service answers | Power loss | Addresses that moved | API writes a second | CPU | Memory |"
    );
    println!("|--:|---|--:|--:|--:|--:|--:|--:|--:|");
    for size in sizes {
        workload.grow_to(size);
        setups.retain(|&setup| {
            let mut cells = vec![size.to_string(), setup.name().to_owned()];
            let kept_up = measure(&cluster, &workload, setup, secs(timeout), secs(settle), &mut cells).is_some();
            cells.extend((!kept_up).then(|| format!("over {timeout} s")));
            cells.resize(9, String::new());
            println!("| {} |", cells.join(" | "));
            reset(&cluster, &workload);
            kept_up
        });
    }
}

/// Leaves nothing of the last program on the nodes or in the API.
fn reset(cluster: &Cluster, workload: &Workload) {
    cluster.lab.nodes().iter().for_each(Host::power_off);
    cluster.lab.nodes().iter().for_each(Host::power_on);
    workload.delete_leases();
}

/// Fills in the row, as far as the program keeps up.
fn measure(
    cluster: &Cluster,
    workload: &Workload,
    setup: Setup,
    timeout: Duration,
    settle: Duration,
    cells: &mut Vec<String>,
) -> Option<()> {
    let (nodes, scanner, addresses) = (cluster.lab.nodes(), Scanner::new(&cluster.lab, timeout), workload.addresses());
    let started = Instant::now();
    let daemons = Vec::from_iter(nodes.iter().map(|node| setup.start(node)));
    scanner.until_answered(&addresses)?;
    cells.push(time(started.elapsed()));
    workload.wait_for_status(timeout);
    if setup == Setup::Vipd {
        wait_for_writes_to_end(cluster, settle);
    }
    // Both programs repeat their announcements at first.
    sleep(secs(2));
    let cost = cost_at_rest(cluster, &daemons);

    let new_service = |number| {
        let (address, asked) = workload.add_one(number);
        let taken = scanner.until_answered(&[address]).map(|_| asked.elapsed());
        workload.remove_one(number);
        taken
    };
    let mut times = (0..NEW_SERVICES).map(new_service).collect::<Option<Vec<_>>>()?;
    times.sort();
    cells.push(time(times[NEW_SERVICES / 2]));

    // The node that writes to the Services is vipd's leader, whose loss takes longest. Otherwise, the busiest goes.
    let before = scanner.until_answered(&addresses)?;
    let share =
        |node: &Host| Vec::from_iter(before.iter().filter(|(_, mac)| **mac == node.mac()).map(|(address, _)| *address));
    let leads = |node: &Host| setup == Setup::Vipd && node.services_status()["leading"] == true;
    let lost = nodes.iter().max_by_key(|node| (leads(node), share(node).len())).unwrap();
    let lost_addresses: Vec<IpAddr> = share(lost);
    let cut = Instant::now();
    lost.power_off();
    let outage = scanner.until_answered(&lost_addresses).map(|_| cut.elapsed());
    let moved = outage
        .and_then(|_| scanner.until_answered(&addresses))
        .map(|after| after.iter().filter(|(address, mac)| before[address] != **mac).count());
    cells.push(outage.map_or(format!("over {}", time(timeout)), time));
    cells.push(moved.map_or(String::new(), |moved| moved.to_string()));
    cells.extend(cost);
    Some(())
}

/// vipd paces the writes that name each Service's node, so thousands take minutes.
fn wait_for_writes_to_end(cluster: &Cluster, limit: Duration) {
    let (began, mut last) = (Instant::now(), None);
    while began.elapsed() < limit && last.replace(writes(cluster)) != last {
        sleep(AT_REST_FOR);
    }
}

/// The API writes, CPU and memory of whichever node has most.
fn cost_at_rest(cluster: &Cluster, daemons: &[Process]) -> [String; 3] {
    let cpu = || Vec::from_iter(daemons.iter().map(Process::cpu_time));
    let (writes_before, began, cpu_before) = (writes(cluster), Instant::now(), cpu());
    sleep(AT_REST_FOR);
    let (cpu_after, seconds, writes_after) = (cpu(), began.elapsed().as_secs_f64(), writes(cluster));
    let busiest =
        cpu_after.into_iter().zip(cpu_before).map(|(after, before)| after.saturating_sub(before)).max().unwrap();
    let writes =
        writes_after.iter().map(|(node, after)| after - writes_before.get(node).unwrap_or(&0)).max().unwrap_or(0);
    let memory = daemons.iter().map(|daemon| daemon.memory_kib("Rss")).max().unwrap();
    [
        format!("{:.1}", writes as f64 / seconds),
        format!("{:.1}%", 100.0 * busiest.as_secs_f64() / seconds),
        format!("{:.1} MiB", memory as f64 / 1024.0),
    ]
}

/// Each node's writes so far, from the API server's audit log.
fn writes(cluster: &Cluster) -> BTreeMap<String, usize> {
    let is_write = |request: &Value| !["get", "list", "watch"].iter().any(|verb| request["verb"] == *verb);
    let mut writes = BTreeMap::new();
    for request in cluster.requests().into_iter().filter(is_write) {
        *writes.entry(request["sourceIPs"][0].to_string()).or_default() += 1;
    }
    writes
}

fn time(time: Duration) -> String {
    if time < secs(1) { format!("{} ms", time.as_millis()) } else { format!("{:.1} s", time.as_secs_f64()) }
}
