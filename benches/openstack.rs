//! Measures the outage that a client behind an OVN router sees, with vipd and with keepalived.
//! `docs/internals/benchmarks.md` describes the method and has the results.

#[path = "../tests/openstack/cloud/mod.rs"]
pub mod cloud;
#[path = "../tests/scenarios/lab/mod.rs"]
pub mod lab;

use std::net::IpAddr;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use cloud::{Project, Security, Server};
use lab::*;
use serde_json::json;

const TRIALS: usize = 10;
const SEND_EVERY: Duration = millis(1);

#[derive(Clone, Copy)]
enum Program {
    Vipd,
    /// With these lines in its instance.
    Keepalived(&'static str),
}

#[derive(Clone, Copy)]
struct Setup {
    label: &'static str,
    program: Program,
    vip: IpAddr,
    peers_may_talk: bool,
}

const VIPD: Setup = Setup { label: "vipd", program: Program::Vipd, vip: VIP, peers_may_talk: true };

/// A backup waits (256 - priority) / 256 of an advert longer, so tuning raises its priority.
const TUNED: &str = "version 3\n advert_int 0.1\n priority 254";

const CONTENDERS: [Setup; 5] = [
    VIPD,
    Setup { label: "vipd, IPv6", vip: VIP6, ..VIPD },
    Setup { label: "vipd, no peer UDP", vip: ipv4(101), peers_may_talk: false, ..VIPD },
    Setup { label: "keepalived", program: Program::Keepalived(""), vip: ipv4(102), ..VIPD },
    Setup { label: "keepalived, 100 ms", program: Program::Keepalived(TUNED), vip: ipv4(103), ..VIPD },
];

#[derive(Clone, Copy)]
enum Fault {
    Sigterm,
    PowerLoss,
}

/// Each fault, and the longest outage that vipd may cause at its defaults.
const TARGETS: [(Fault, Duration); 2] = [(Fault::Sigterm, millis(50)), (Fault::PowerLoss, millis(400))];

fn main() -> ExitCode {
    // Cargo leaves this out when it only tests the benchmarks.
    if !env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    // OVN's delay grows with the cloud, so all share one network.
    let project = Project::new(Lab::with_nodes([""; 0]).vips([VIP, VIP6]));
    project.client();
    let pairs = CONTENDERS.map(|setup| setup.boot(&project));
    project.cloud.ovn.sync();
    let results: Vec<_> = thread::scope(|scope| {
        let measure = |(setup, servers): (Setup, _)| {
            let project = &project;
            scope.spawn(move || setup.measure(project, servers))
        };
        let running = Vec::from_iter(CONTENDERS.into_iter().zip(pairs).map(measure));
        running.into_iter().map(|thread| thread.join().unwrap()).collect()
    });

    println!("| Median / worst of {TRIALS} | SIGTERM | Power loss |\n|---|---|---|");
    let mut targets = ExitCode::SUCCESS;
    for (setup, outages) in CONTENDERS.iter().zip(&results) {
        let [planned, lost] = outages
            .each_ref()
            .map(|sorted| format!("{} ms / {} ms", sorted[TRIALS / 2].as_millis(), sorted[TRIALS - 1].as_millis()));
        println!("| {} | {planned} | {lost} |", setup.label);
        let missed = outages.iter().zip(TARGETS).any(|(sorted, (_, target))| sorted[TRIALS - 1] > target);
        if missed && matches!(setup.program, Program::Vipd) && setup.peers_may_talk {
            targets = ExitCode::FAILURE;
        }
    }
    let [planned, lost] = TARGETS.map(|(_, target)| target);
    let word = if targets == ExitCode::SUCCESS { "met" } else { "MISSED" };
    println!("\nWith peer UDP, vipd {word} its targets of {planned:?} and {lost:?} in the worst trial.");
    targets
}

impl Setup {
    /// Two servers, so that every move is to the other hypervisor.
    fn boot(self, project: &Project) -> [Server; 2] {
        let addresses = json!([{ "ip_address": self.vip }]);
        project.member.create("port", json!({ "network_id": project.network, "fixed_ips": addresses }));
        let servers = [(); 2].map(|()| {
            project.add_server(&format!("n{}", project.servers().len()), json!({ "allowed_address_pairs": addresses }))
        });
        assert_ne!(servers[0].hypervisor(), servers[1].hypervisor());
        if !self.peers_may_talk {
            project.secure(&servers, Security::ApiPortBothWays);
        }
        servers
    }

    fn start(&self, project: &Project, server: &Server) {
        let Program::Keepalived(timing) = self.program else {
            server.start_daemon(server.command(vipd_path()).args(["run", "--vip", &self.vip.to_string()]));
            return;
        };
        // Instances on one network need different ids, or they disturb each other's timers.
        let instance = CONTENDERS.iter().position(|other| other.label == self.label).unwrap() + 1;
        // Without a `router_id` it looks up the host's name, and a lab has no DNS.
        let settings = format!(
            "global_defs {{\n router_id {server}\n}}\n\
             vrrp_instance vip {{\n interface eth0\n virtual_router_id {instance}\n nopreempt\n {timing}\n \
             virtual_ipaddress {{\n {}\n }}\n}}\n",
            self.vip
        );
        let file = project.lab.write(&format!("{server}.conf"), settings);
        let mut command = server.command("keepalived");
        command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--use-file", &file]);
        for flag in ["pid", "vrrp_pid"] {
            let stale = format!("{file}.{flag}");
            std::fs::remove_file(&stale).ok();
            command.arg(format!("--{flag}={stale}"));
        }
        server.start_daemon(&mut command);
    }

    /// The outages for each of [`TARGETS`], sorted.
    fn measure(&self, project: &Project, [mut holder, mut standby]: [Server; 2]) -> [Vec<Duration>; 2] {
        self.start(project, &holder);
        wait_until(&format!("{} holds the VIP", self.label), || holder.has_address(self.vip));
        let mut random = Random::unseeded();
        TARGETS.map(|(fault, _)| {
            let mut outages = Vec::new();
            while outages.len() < TRIALS {
                self.start(project, &standby);
                thread::sleep(secs(2));
                outages.push(self.trial(project, fault, [&holder, &standby], &mut random));
                std::mem::swap(&mut holder, &mut standby);
            }
            outages.sort();
            outages
        })
    }

    fn trial(&self, project: &Project, fault: Fault, [holder, standby]: [&Server; 2], random: &mut Random) -> Duration {
        // The fault falls anywhere between two heartbeats, probes or adverts.
        thread::sleep(random.time_below(secs(1)));
        // OVN makes one move at a time. A wait of seconds is not disturbed by the others, and would hold them up.
        static TURN: Mutex<()> = Mutex::new(());
        let is_slow = matches!(self.program, Program::Keepalived(""));
        let turn = (!is_slow).then(|| TURN.lock().unwrap());

        let client = project.client().watching_every(self.vip, SEND_EVERY);
        client.wait_until_served_by(holder);
        thread::sleep(random.time_below(millis(100)));
        let since = Instant::now();
        match fault {
            Fault::Sigterm => holder.daemon().signal(Signal::TERM),
            Fault::PowerLoss => holder.cut_off(),
        }
        client.wait_until_served_by(standby);
        thread::sleep(millis(100));
        let outage = client.outage_since(since).length;
        drop((client, turn));

        if matches!(fault, Fault::Sigterm) {
            holder.daemon().wait_for_exit();
        }
        holder.power_off();
        holder.power_on();
        outage
    }
}
