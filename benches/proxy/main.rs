//! Measures the local proxy beside HAProxy in TCP mode. `docs/local-proxy.md` describes the method and has the results.

mod backend;
#[path = "../../tests/scenarios/lab/mod.rs"]
pub mod lab;
mod load;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream};
use std::{env, thread};

use lab::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const BACKEND: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, API_PORT));
const PROXY: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7445));
const IDLE_CONNECTIONS: u64 = 10_000;
const DEFAULT_ROUNDS: usize = 7;

#[derive(Clone, Copy, PartialEq)]
enum Setup {
    Direct,
    Vipd,
    Haproxy,
    TunedHaproxy,
}

const CONTENDERS: [Setup; 4] = [Setup::Direct, Setup::Vipd, Setup::Haproxy, Setup::TunedHaproxy];

impl Setup {
    fn name(self) -> &'static str {
        ["No proxy", "vipd", "HAProxy", "HAProxy, tuned"][self as usize]
    }

    /// Returns once it passes connections on. HAProxy starts a thread for each of the `cores`.
    fn start(self, lab: &Lab, cores: &[usize], connections: u64) -> Option<Process> {
        let node = lab.node("a");
        let mut command = node.pod_command("taskset", None);
        command.arg("--cpu-list").arg(Vec::from_iter(cores.iter().map(usize::to_string)).join(","));
        let limit = connections + 16;
        match self {
            Self::Direct => return None,
            Self::Vipd => command.arg(vipd_path()).args([
                "run".into(),
                "--local-proxy-cache=none".into(),
                format!("--local-proxy={PROXY}"),
                format!("--local-proxy-max-connections={limit}"),
            ]),
            Self::Haproxy | Self::TunedHaproxy => {
                let tuning = "option splice-request\n option splice-response\n option tcp-smart-connect";
                let (pipes, tuning) = if self == Self::Haproxy { ("", "") } else { ("tune.pipesize 262144", tuning) };
                let settings = format!(
                    "global\n maxconn {limit}\n maxpipes 64\n {pipes}\n\
                     listen api\n mode tcp\n bind {PROXY}\n timeout connect 5s\n timeout client 1h\n \
                     timeout server 1h\n {tuning}\n server local {BACKEND} check\n"
                );
                command.args(["haproxy", "-db", "-f", &lab.write("haproxy.cfg", settings)])
            }
        };
        let process = node.spawn(&mut command);
        wait_until(&format!("{} listens", self.name()), || node.enter(|| TcpStream::connect(PROXY)).is_ok());
        if self == Self::Vipd {
            process.wait_for_log("is ready");
        }
        Some(process)
    }
}

/// Gbit/s, connections a second, the median and 99th percentile of a round trip in µs, and the proxy's processor time
/// in ms for each GB and in µs for each connection.
fn measure(lab: &Lab, setup: Setup, cores: &[usize], connections: u64) -> [f64; 6] {
    let proxy = setup.start(lab, cores, connections);
    let (node, address) = (lab.node("a"), if proxy.is_some() { PROXY } else { BACKEND });
    let cpu = || proxy.as_ref().map_or(0.0, |proxy| proxy.cpu_time().as_secs_f64());
    let with_cost = |load: fn(SocketAddr) -> load::Done| {
        let before = cpu();
        let done = node.enter(|| load(address));
        (done.count / done.seconds, (cpu() - before) / done.count)
    };
    let trips = node.enter(|| load::round_trips(address));
    let (rate, per_connection) = with_cost(load::connections);
    let (bytes, per_byte) = with_cost(load::downloads);
    proxy.iter().for_each(Process::kill);
    let trip = |percent: usize| trips[trips.len() * percent / 100].as_secs_f64() * 1e6;
    [bytes * 8e-9, rate, trip(50), trip(99), per_byte * 1e12, per_connection * 1e6]
}

fn speed_table(lab: &Lab, load_cores: &[usize], proxy_cores: &[usize], connections: u64) {
    let mut set = CpuSet::new();
    load_cores.iter().for_each(|core| set.set(*core));
    sched_setaffinity(None, &set).unwrap();
    let _backend = backend::start(lab, BACKEND);

    // They take turns, so that a change in the machine's speed falls on all.
    let rounds = env::var("ROUNDS").map_or(DEFAULT_ROUNDS, |rounds| rounds.parse().expect("ROUNDS is a number"));
    let rounds = Vec::from_iter((0..rounds).map(|_| CONTENDERS.map(|it| measure(lab, it, proxy_cores, connections))));
    let medians = |setup: Setup| -> [f64; 6] {
        std::array::from_fn(|figure| {
            let mut all = Vec::from_iter(rounds.iter().map(|round| round[setup as usize][figure]));
            all.sort_by(f64::total_cmp);
            all[all.len() / 2]
        })
    };
    println!(
        "| | Gbit/s | Connections a second | Added round trip, median / p99 | CPU for a GB | CPU for a connection |"
    );
    println!("|---|---|---|---|---|---|");
    let [bits, rate, base, base_tail, ..] = medians(Setup::Direct);
    println!("| No proxy | {bits:.1} | {rate:.0} | (of {base:.0} / {base_tail:.0} µs) | | |");
    for setup in &CONTENDERS[1..] {
        let [bits, rate, trip, tail, per_gb, per_connection] = medians(*setup);
        let (name, trip, tail) = (setup.name(), trip - base, tail - base_tail);
        println!(
            "| {name} | {bits:.1} | {rate:.0} | {trip:.1} / {tail:.0} µs | {per_gb:.0} ms | {per_connection:.0} µs |"
        );
    }
}

fn memory_table(lab: &Lab, cores: &[usize], connections: u64) {
    println!("| | Resident memory with no connection | With {connections} idle ones |\n|---|---|---|");
    for setup in &CONTENDERS[1..] {
        let _backend = backend::start(lab, BACKEND);
        let proxy = setup.start(lab, cores, connections).unwrap();
        let mib = || proxy.memory_kib("Rss") as f64 / 1024.0;
        let before = mib();
        let _idle = lab.node("a").enter(|| Vec::from_iter((0..connections).map(|_| load::used_once(PROXY))));
        thread::sleep(secs(2));
        println!("| {} | {before:.1} MiB | {:.1} MiB |", setup.name(), mib());
        proxy.kill();
    }
}

fn main() {
    // Cargo leaves this out when it only tests the benchmarks.
    if !env::args().any(|argument| argument == "--bench") {
        return;
    }
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let connections = IDLE_CONNECTIONS.min(maximum.unwrap_or(u64::MAX).saturating_sub(600) / 2);
    if connections < IDLE_CONNECTIONS {
        eprintln!("The hard limit on open files allows only {connections} idle connections, not {IDLE_CONNECTIONS}.");
    }
    let allowed = sched_getaffinity(None).unwrap();
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).take(2));
    assert_eq!(cores.len(), 2, "the benchmark needs two cores");

    let lab = Lab::with_nodes(["a"]).ask_every(secs(3600)).build();
    let node = lab.node("a");
    let version = node.run(node.command("sh").args(["-c", "haproxy -v"]));
    assert!(version.succeeded(), "HAProxy is not installed: apt-get install haproxy");
    println!("{}", version.stdout.split(" - ").next().unwrap());
    // The ports would run out within seconds.
    node.sysctl("net/ipv4/tcp_max_tw_buckets", "0");
    Authority::new(&node, "ca").issue("api", "/CN=kube-apiserver", "DNS:kubernetes");

    println!("\nThe proxy on one core, and the load on the other:\n");
    speed_table(&lab, &cores[..1], &cores[1..], connections);
    println!("\nThe proxy and the load sharing both cores:\n");
    speed_table(&lab, &cores, &cores, connections);
    println!();
    memory_table(&lab, &cores, connections);
}
