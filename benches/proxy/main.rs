//! Measures the local proxy beside HAProxy in TCP mode. `docs/internals/benchmarks.md` describes the method and has the results.

mod backend;
mod contender;
#[path = "../../tests/scenarios/lab/mod.rs"]
pub mod lab;
mod load;
mod table;

use std::{env, fs, iter, thread};

use contender::{BACKEND, Contender, Setup};
use lab::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use table::{Measure, Table};

const IDLE_CONNECTIONS: u64 = 10_000;
const DEFAULT_ROUNDS: usize = 25;

const GBITS: Measure = Measure::more_is_better("Gbit/s", 1);
const CPU_FOR_A_GB: Measure = Measure::less_is_better("CPU for a GB, ms", 0);
const CONNECTIONS: Measure = Measure::more_is_better("Connections a second", 0);
const CPU_FOR_A_CONNECTION: Measure = Measure::less_is_better("CPU for a connection, µs", 0);
const ROUND_TRIP: Measure = Measure::less_is_better("Round trip, µs", 1);
const SLOW_ROUND_TRIP: Measure = Measure::less_is_better("Its p99, µs", 0);
const MEMORY: Measure = Measure { is_noisy: false, ..Measure::less_is_better("With no connection, MiB", 1) };
const MEMORY_WHEN_FULL: Measure = Measure { is_noisy: false, ..Measure::less_is_better("With them, MiB", 1) };

#[derive(Clone, Copy)]
enum Load {
    Downloads,
    Connections,
    RoundTrips,
}

impl Load {
    const ALL: [Self; 3] = [Self::Downloads, Self::Connections, Self::RoundTrips];

    fn name(self) -> &'static str {
        ["downloads", "connections", "round-trips"][self as usize]
    }

    /// Runs one round's load through a contender.
    fn measure(self, lab: &Lab, contender: &Contender, table: &mut Table) {
        let (node, address, cpu_before) = (lab.node("a"), contender.address, contender.cpu_seconds());
        let cpu_used = || Some(contender.cpu_seconds()? - cpu_before?);
        let mut record = |measure, figure| table.record(contender.name, measure, figure);
        match self {
            Self::Downloads => {
                let bytes = node.enter(|| load::downloads(address));
                record(GBITS, bytes.count * 8e-9 / bytes.seconds);
                if let Some(seconds) = cpu_used() {
                    record(CPU_FOR_A_GB, seconds * 1e12 / bytes.count);
                }
            }
            Self::Connections => {
                let connections = node.enter(|| load::connections(address));
                record(CONNECTIONS, connections.count / connections.seconds);
                if let Some(seconds) = cpu_used() {
                    record(CPU_FOR_A_CONNECTION, seconds * 1e6 / connections.count);
                }
            }
            Self::RoundTrips => {
                let trips = node.enter(|| load::round_trips(address));
                let percentile = |percent: usize| trips[trips.len() * percent / 100].as_secs_f64() * 1e6;
                record(ROUND_TRIP, percentile(50));
                record(SLOW_ROUND_TRIP, percentile(99));
            }
        }
    }
}

/// Which cores the load and the proxy run on.
struct Layout<'a> {
    name: &'static str,
    title: &'static str,
    load: &'a [usize],
    proxy: &'a [usize],
}

impl Layout<'_> {
    /// Moves this thread, and those that it starts from now on.
    fn move_to_load_cores(&self) {
        let mut set = CpuSet::new();
        self.load.iter().for_each(|core| set.set(*core));
        sched_setaffinity(None, &set).unwrap();
    }
}

/// `CELLS` lists names such as `shared/downloads`, or either half of one, with commas between them.
fn is_chosen(name: &str) -> bool {
    let Ok(cells) = env::var("CELLS") else { return true };
    cells.split(',').any(|cell| cell == name || name.split('/').any(|half| half == cell))
}

fn speed_table(lab: &Lab, layout: &Layout, connections: u64) -> Option<Table> {
    let mut loads = Load::ALL.to_vec();
    loads.retain(|load| is_chosen(&format!("{}/{}", layout.name, load.name())));
    if loads.is_empty() {
        return None;
    }
    layout.move_to_load_cores();
    let _backend = backend::start(lab, BACKEND);
    let setups = [Setup::Direct].into_iter().chain(Setup::PROXIES);
    let mut contenders = Vec::from_iter(setups.map(|setup| setup.start(lab, layout.proxy, connections)));
    let mut table = Table::new(layout.title, contenders.iter().map(|contender| contender.name));

    // Short turns in a random order let a change in the machine's speed fall on all alike.
    for _ in 0..env::var("ROUNDS").map_or(DEFAULT_ROUNDS, |rounds| rounds.parse().expect("ROUNDS is a number")) {
        for load in &loads {
            fastrand::shuffle(&mut contenders);
            contenders.iter().for_each(|contender| load.measure(lab, contender, &mut table));
        }
    }
    Some(table)
}

fn memory_table(lab: &Lab, layout: &Layout, connections: u64) -> Table {
    layout.move_to_load_cores();
    let title = format!("Resident memory, before and with {connections} idle connections");
    let mut table = Table::new(title, Setup::PROXIES.map(Setup::name));
    for setup in Setup::PROXIES {
        let _backend = backend::start(lab, BACKEND);
        let proxy = setup.start(lab, layout.proxy, connections);
        let mib = || proxy.process.as_ref().unwrap().memory_kib("Rss") as f64 / 1024.0;
        table.record(proxy.name, MEMORY, mib());
        let _idle = lab.node("a").enter(|| Vec::from_iter((0..connections).map(|_| load::used_once(proxy.address))));
        thread::sleep(secs(2));
        table.record(proxy.name, MEMORY_WHEN_FULL, mib());
    }
    table
}

fn print_losses(tables: &[Table]) {
    let losses = Vec::from_iter(tables.iter().flat_map(Table::losses));
    match losses.is_empty() {
        true => println!("vipd loses no cell."),
        false => println!("vipd loses these cells:\n\n- {}", losses.join("\n- ")),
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
    // The ports would run out within seconds.
    node.sysctl("net/ipv4/tcp_max_tw_buckets", "0");
    if let Ok(name) = env::var("CONGESTION") {
        node.sysctl("net/ipv4/tcp_congestion_control", &name);
    }
    let congestion = node.enter(|| fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control")).unwrap();
    let version = version.stdout.split(" - ").next().unwrap();
    println!("{version}, with `{}` as the host's congestion control.\n", congestion.trim());
    Authority::new(&node, "ca").issue("api", "/CN=kube-apiserver", "DNS:kubernetes");

    let title = "The proxy on one core, and the load on the other";
    let own = Layout { name: "own", title, load: &cores[..1], proxy: &cores[1..] };
    let title = "The proxy and the load sharing both cores";
    let shared = Layout { name: "shared", title, load: &cores, proxy: &cores };

    let speed = [&own, &shared].into_iter().filter_map(|layout| speed_table(&lab, layout, connections));
    let memory = iter::once_with(|| is_chosen("memory").then(|| memory_table(&lab, &shared, connections))).flatten();
    let tables = Vec::from_iter(speed.chain(memory).inspect(|table| println!("{table}")));
    assert!(!tables.is_empty(), "CELLS names no cell. Try `own`, `shared/downloads`, `round-trips` or `memory`");
    print_losses(&tables);
}
