//! Measures what a port fault on a pair of NAT gateways costs the forwarded traffic, with vipd and with keepalived.
//! `docs/internals/benchmarks.md` describes the method and has the results.

#[path = "../tests/scenarios/lab/mod.rs"]
pub mod lab;

use std::time::{Duration, Instant};
use std::{env, thread};

use lab::*;

const TRIALS: usize = 3;
const SEND_EVERY: Duration = millis(5);
const SETTLE_FOR: Duration = secs(4);
const FAULT_LASTS: Duration = secs(10);

#[derive(Clone, Copy)]
enum Program {
    Vipd,
    /// A sync group, with these lines in both instances.
    Keepalived(&'static str),
}

const CONTENDERS: [(&str, Program); 3] = [
    ("vipd", Program::Vipd),
    ("keepalived", Program::Keepalived("")),
    ("keepalived, 100 ms", Program::Keepalived("version 3\n advert_int 0.1")),
];

/// The port of this node on this link stops forwarding. `a` is the holder.
const FAULTS: [(&str, &str, &str); 4] =
    [("Standby's LAN", "b", LAN), ("Standby's WAN", "b", WAN), ("Holder's LAN", "a", LAN), ("Holder's WAN", "a", WAN)];

fn main() {
    // Cargo leaves this out when it only tests the benchmarks.
    if !env::args().any(|argument| argument == "--bench") {
        return;
    }
    println!("| Dead port | {} |\n|---|---|---|---|", CONTENDERS.map(|(label, _)| label).join(" | "));
    for (label, node, link) in FAULTS {
        let cells = thread::scope(|scope| {
            let trials = |program| [(); TRIALS].map(|()| scope.spawn(move || trial(program, node, link)));
            CONTENDERS.map(|(_, program)| trials(program)).map(|trials| {
                let mut losses = trials.map(|trial| trial.join().unwrap());
                losses.sort();
                format!("{} to {} ms", losses[0].as_millis(), losses[TRIALS - 1].as_millis())
            })
        });
        println!("| {label} | {} |", cells.join(" | "));
    }
}

/// For how much of the fault the client's datagrams got no answer.
fn trial(program: Program, faulty: &str, link: &str) -> Duration {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let (gateways, [a, b]) = (lab.make_gateways(), lab.each_node());
    // Its questions would correct the switch's table and make it a witness.
    lab.observer().pause();
    start(program, &lab, &a, 254);
    wait_until("a has both VIPs", || gateways.holder().is_some());
    start(program, &lab, &b, 253);
    let traffic = lab.client().watching_every(Gateways::SERVER, SEND_EVERY);
    traffic.wait_until_served_by(&lab.node("server"));
    thread::sleep(SETTLE_FOR);
    let since = Instant::now();
    gateways.stop_forwarding(&lab.node(faulty), link);
    thread::sleep(FAULT_LASTS.saturating_sub(since.elapsed()));
    SEND_EVERY * traffic.lost_between(since, since + FAULT_LASTS - SEND_EVERY * 4) as u32
}

fn start(program: Program, lab: &Lab, node: &Host, priority: u8) {
    let Program::Keepalived(timing) = program else {
        node.start_with(["--vip", &WAN_VIP.to_string()]);
        return;
    };
    let instance = |link: &str, vip| {
        format!(
            "vrrp_instance {link} {{\n interface {link}\n virtual_router_id 1\n priority {priority}\n {timing}\n \
             virtual_ipaddress {{\n {vip}\n }}\n}}\n"
        )
    };
    let group =
        format!("global_defs {{\n router_id {node}\n}}\nvrrp_sync_group both {{\n group {{\n eth0\n wan\n }}\n}}\n");
    let file = lab.write(node.name(), [group, instance("eth0", VIP), instance("wan", WAN_VIP)].concat());
    let mut command = node.command(find_program("keepalived").expect("keepalived is not installed"));
    command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--use-file", &file]);
    node.start_daemon(command.args([format!("--pid={file}.pid"), format!("--vrrp_pid={file}.vrrp.pid")]));
}
