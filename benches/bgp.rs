//! Measures vipd, BIRD and the kube-vip that KUBE_VIP_BIN names as BGP speakers, with BIRD as the router.
//! `docs/internals/benchmarks.md` describes the method and has the results.

#[path = "../tests/scenarios/lab/mod.rs"]
pub mod lab;
#[path = "../tests/scenarios/routed/router/mod.rs"]
pub mod router;

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use lab::*;
use router::{Bird, Make, NODE_AS, Neighbour};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, SocketType, bind, recv, socket};
use vipd::bgp_bench::LoneSpeaker;

const ROUTED: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const PREFIXES: u32 = 10_000;
const FULL_TABLE: u32 = 100_000;

#[derive(Clone, PartialEq)]
enum Speaker {
    Vipd,
    Bird,
    KubeVip(PathBuf),
}

impl Speaker {
    fn name(&self) -> &'static str {
        match self {
            Self::Vipd => "vipd",
            Self::Bird => "BIRD",
            Self::KubeVip(_) => "kube-vip",
        }
    }

    /// The others take seconds to start, so they get fewer.
    fn trials(&self) -> usize {
        if *self == Self::Vipd { 20 } else { 10 }
    }

    /// With BFD, each is given three packets of 100 ms.
    fn start(&self, lab: &Lab, bfd: bool) -> Process {
        let node = lab.node("a");
        match self {
            Self::Vipd => node.start_with(["--bgp-as=65000", "--bgp-peer=192.0.2.1:65001", &format!("--bfd={bfd}")]),
            Self::Bird => {
                let routes = format!("protocol static {{ ipv4; route {ROUTED}/32 blackhole; }}");
                Bird::run(lab, &node, &bird_as_the_speaker(&routes, bfd))
            }
            Self::KubeVip(binary) => {
                let kubeconfig = "{current-context: c, clusters: [{name: c, cluster: {server: 'https://127.0.0.1:6443'}}], \
                                  contexts: [{name: c, context: {cluster: c}}]}";
                node.spawn(node.pod_command(binary, None).arg("manager").envs([
                    ("address", ROUTED.to_string().as_str()),
                    ("vip_subnet", "32"),
                    ("vip_interface", "lo"),
                    ("vip_nodename", "a"),
                    ("cp_enable", "true"),
                    ("bgp_enable", "true"),
                    ("bgp_routerid", "192.0.2.11"),
                    ("bgp_peers", &format!("192.0.2.1:65001:::::{bfd};100;100;3")),
                    ("k8s_config_file", &lab.write("kubeconfig", kubeconfig)),
                ]))
            }
        }
    }
}

/// By default BIRD waits 5 s before it dials.
fn bird_as_the_speaker(routes: &str, bfd: bool) -> String {
    format!(
        "router id 192.0.2.11; {routes}
         protocol bfd {{ interface \"*\" {{ interval 100 ms; multiplier 3; }}; }}
         protocol bgp {{
           local as 65000; neighbor 192.0.2.1 as 65001; connect delay time 0; bfd {};
           ipv4 {{ import none; export all; }};
         }}",
        if bfd { "on" } else { "off" },
    )
}

fn main() {
    // Cargo leaves this out when it only tests the benchmarks.
    if !env::args().any(|argument| argument == "--bench") {
        return;
    }
    let kube_vip = env::var_os("KUBE_VIP_BIN").filter(|path| !path.is_empty());
    let kube_vip = kube_vip.map(|path| Speaker::KubeVip(PathBuf::from(path).canonicalize().expect("KUBE_VIP_BIN")));
    let speakers = Vec::from_iter([Speaker::Vipd, Speaker::Bird].into_iter().chain(kube_vip));

    // These mostly wait, so they run side by side. The rest need the processors to themselves.
    let timed: Vec<_> = thread::scope(|scope| {
        let run =
            |speaker| (scope.spawn(move || starts_and_stops(speaker)), scope.spawn(move || power_losses(speaker)));
        let running = Vec::from_iter(speakers.iter().map(run));
        running.into_iter().map(|(first, second)| (first.join().unwrap(), second.join().unwrap())).collect()
    });
    println!(
        "| Speaker | Start to route | SIGTERM to withdrawal | Power loss to withdrawal, with BFD \
         | 10,000 prefixes | Memory before and after receiving 100,000 routes |\n|---|---|---|---|---|---|"
    );
    for (speaker, ((starts, stops), losses)) in speakers.iter().zip(timed) {
        let [starts, stops, losses, many] = [starts, stops, losses, many_prefixes(speaker)].map(summary);
        let [before, after] = memory(speaker);
        println!("| {} | {starts} | {stops} | {losses} | {many} | {before:.1}, {after:.1} MiB |", speaker.name());
    }
    if speakers.len() < 3 {
        println!("\nkube-vip was not measured. Set KUBE_VIP_BIN to its binary.");
    }
}

/// The median, and the worst in brackets.
fn summary(mut times: Vec<Duration>) -> String {
    times.sort();
    let millis = |time: &Duration| time.as_secs_f64() * 1000.0;
    times.last().map_or("not measured".into(), |worst| {
        format!("{:.1} ms ({:.1})", millis(&times[times.len() / 2]), millis(worst))
    })
}

/// A lab whose router has the node as its neighbour. `adjust` gets the router's configuration.
fn testbed(bfd: bool, adjust: impl FnOnce(String) -> String) -> Lab {
    let lab = Lab::with_nodes(["a"]).vips([ROUTED.into()]).ask_every(secs(600)).build();
    let neighbour = Neighbour { bfd, tuned: true, ..Neighbour::at(lab.node("a").address()) };
    Bird::run(&lab, lab.router(), &adjust(Bird::config(&[neighbour])));
    wait_until("the router listens", || Bird.is_listening(lab.router()));
    lab
}

/// The changes to the router's kernel routes.
struct Routes(OwnedFd);

impl Routes {
    fn of(router: &Host) -> Self {
        let socket = router.enter(|| socket(AddressFamily::NETLINK, SocketType::RAW, None)).unwrap();
        bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_IPV4_ROUTE as u32)).unwrap();
        set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT * 2)).unwrap();
        Self(socket)
    }

    /// The time from the start of `cause` until the router's kernel adds or deletes the VIP's route.
    fn time<T>(&self, change: u16, cause: impl FnOnce() -> T) -> (Duration, T) {
        let (mut message, start) = ([0; 1024], Instant::now());
        let outcome = cause();
        loop {
            let (length, _) = recv(&self.0, &mut message, RecvFlags::empty()).expect("the route did not change");
            if message[4..6] == change.to_ne_bytes() && message[..length].chunks(4).any(|word| word == ROUTED.octets())
            {
                return (start.elapsed(), outcome);
            }
        }
    }
}

fn starts_and_stops(speaker: &Speaker) -> (Vec<Duration>, Vec<Duration>) {
    let lab = testbed(false, |config| config);
    let routes = Routes::of(lab.router());
    let trial = |_| {
        let (start, process) = routes.time(libc::RTM_NEWROUTE, || speaker.start(&lab, false));
        thread::sleep(millis(300));
        let (stop, ()) = routes.time(libc::RTM_DELROUTE, || process.signal(Signal::TERM));
        process.wait_for_exit();
        thread::sleep(millis(300));
        (start, stop)
    };
    (0..speaker.trials()).map(trial).unzip()
}

/// Empty if the speaker's BFD does not come up with the router's.
fn power_losses(speaker: &Speaker) -> Vec<Duration> {
    let lab = testbed(true, |config| config);
    let (routes, node) = (Routes::of(lab.router()), lab.node("a"));
    let trial = |number: usize| {
        let (_, process) = routes.time(libc::RTM_NEWROUTE, || speaker.start(&lab, true));
        let is_up = |_: &_| {
            thread::sleep(millis(100));
            Bird.bfd_sessions(lab.router()) == 1
        };
        (0..100).find(is_up)?;
        // The fast rate has been agreed by then, and the loss falls anywhere between two packets.
        thread::sleep(millis(1200 + 5 * number as u64));
        let (loss, ()) = routes.time(libc::RTM_DELROUTE, || node.cut_off());
        process.kill();
        node.reconnect();
        thread::sleep(millis(300));
        Some(loss)
    };
    (0..speaker.trials()).map_while(trial).collect()
}

fn addresses(count: u32) -> impl Iterator<Item = IpAddr> {
    (0..count).map(|number| Ipv4Addr::from_bits(10 << 24 | number).into())
}

/// A protocol named `many`, which is disabled at first.
fn many_routes(count: u32) -> String {
    let routes = String::from_iter(addresses(count).map(|address| format!("route {address}/32 blackhole;\n")));
    format!("protocol static many {{ disabled; ipv4; {routes} }}")
}

/// Asks without a pause, as the answer's time is what is measured.
fn wait_for_router(lab: &Lab, words: &str) {
    let start = Instant::now();
    while !Bird::ask(lab.router(), "show protocols all node0").contains(words) {
        assert!(start.elapsed() < TIMEOUT, "the router never said {words:?}");
    }
}

/// kube-vip has no way to announce so many but through as many Services.
fn many_prefixes(speaker: &Speaker) -> Vec<Duration> {
    let trial = |_| {
        let lab = testbed(false, |config| config.replace("export where source = RTS_BGP", "export none"));
        let node = lab.node("a");
        let time = |announce: &dyn Fn()| {
            wait_for_router(&lab, "Established");
            let start = Instant::now();
            announce();
            wait_for_router(&lab, &format!(" {PREFIXES} imported"));
            start.elapsed()
        };
        match speaker {
            Speaker::Vipd => {
                let (lone, vips) =
                    (node.enter(|| LoneSpeaker::dial(NODE_AS, ipv4(1))), Vec::from_iter(addresses(PREFIXES)));
                Some(time(&|| lone.announce(&vips)))
            }
            Speaker::Bird => {
                Bird::run(&lab, &node, &bird_as_the_speaker(&many_routes(PREFIXES), false));
                Some(time(&|| drop(Bird::ask(&node, "enable many"))))
            }
            Speaker::KubeVip(_) => None,
        }
    };
    (0..5).map_while(trial).collect()
}

/// Resident memory in MiB.
fn memory(speaker: &Speaker) -> [f64; 2] {
    let lab = testbed(false, |config| config + &many_routes(FULL_TABLE));
    let process = speaker.start(&lab, false);
    let settled = |words: &str| {
        wait_until(words, || Bird::ask(lab.router(), "show protocols all node0").contains(words));
        thread::sleep(secs(3));
        process.memory_kib("Rss") as f64 / 1024.0
    };
    let before = settled(" 1 imported");
    Bird::ask(lab.router(), "enable many");
    let after = settled(&format!(" {FULL_TABLE} exported"));
    assert_eq!(Bird.paths(lab.router(), ROUTED.into()).len(), 1, "{} lost its session", speaker.name());
    [before, after]
}
