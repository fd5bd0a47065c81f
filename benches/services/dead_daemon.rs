//! What clients see when a daemon is killed or frozen, and its node stays up.

use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::lab::*;
use crate::workload::Workload;
use crate::{Setup, reset, time};

/// How often each sampled address is sent a datagram, and is asked for by ARP or NDP.
pub const SAMPLE_EVERY: Duration = millis(4);
/// An address of a dead vipd has moved by then.
const WATCH_FOR: Duration = secs(7);

#[derive(Clone, Copy)]
struct Case {
    setup: Setup,
    fault: Fault,
    /// Only vipd has a leader.
    of_leader: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Kill,
    Freeze,
}

/// The longest of each, among the sampled addresses.
struct Trial {
    gap: Duration,
    two_answerers: Duration,
}

pub fn print_header() {
    println!("| Services | Program | Fault | Gap at a client: median | Longest | Two answerers: longest |");
    println!("|--:|---|---|--:|--:|--:|");
}

pub fn print_rows(cluster: &Cluster, workload: &Workload, setup: Setup, runs: u32, timeout: Duration) {
    let roles = if setup == Setup::Vipd { &[false, true][..] } else { &[false] };
    for (fault, fault_name) in [(Fault::Kill, "`kill -9`"), (Fault::Freeze, "Freeze")] {
        for &of_leader in roles {
            let run = |number| {
                // The runs are spread over the second between two refreshes.
                let delay = secs(1) * number / runs;
                let trial = trial(cluster, workload, Case { setup, fault, of_leader }, delay, timeout);
                reset(cluster, workload);
                trial
            };
            let cells = (0..runs).map(run).collect::<Option<_>>().map_or("did not start | |".to_owned(), summary);
            let role = if of_leader { " of the leader" } else { "" };
            println!("| {} | {} | {fault_name}{role} | {cells} |", workload.size, setup.name());
        }
    }
}

fn summary(mut trials: Vec<Trial>) -> String {
    trials.sort_by_key(|trial| trial.gap);
    let two_answerers = trials.iter().map(|trial| trial.two_answerers).max().unwrap();
    [trials[trials.len() / 2].gap, trials[trials.len() - 1].gap, two_answerers].map(time).join(" | ")
}

fn trial(cluster: &Cluster, workload: &Workload, case: Case, delay: Duration, timeout: Duration) -> Option<Trial> {
    let (lab, nodes) = (&cluster.lab, cluster.lab.nodes());
    nodes.iter().for_each(|node| drop(case.setup.start(node)));
    let holders = Scanner::new(lab, timeout).until_answered(&workload.addresses())?;
    let share = |node: &Host| Vec::from_iter(holders.keys().copied().filter(|address| holders[address] == node.mac()));
    let leads = |node: &Host| case.setup == Setup::Vipd && node.services_status()["leading"] == true;
    let node = nodes.iter().filter(|node| leads(node) == case.of_leader).max_by_key(|node| share(node).len())?;

    let sample = first_and_last_of_each_family(&share(node));
    let clients = Vec::from_iter(sample.iter().map(|address| lab.client().watching_every(*address, SAMPLE_EVERY)));
    clients.iter().for_each(|client| client.wait_until_served_by(node));
    lab.observer().watch_only(&sample);
    sleep(secs(1) + delay);
    let since = Instant::now();
    if case.fault == Fault::Kill {
        node.kill()
    } else {
        node.freeze()
    }
    sleep(WATCH_FOR);

    let rounds = lab.observer().rounds_since(since);
    let doubled = |address| rounds.iter().filter(|round| round.vip == address && round.answerers.len() > 1).count();
    lab.observer().watch_only(&[]);
    Some(Trial {
        gap: clients.iter().map(|client| client.outage_since(since).length).max()?,
        two_answerers: SAMPLE_EVERY * sample.iter().copied().map(doubled).max()? as u32,
    })
}

fn first_and_last_of_each_family(addresses: &[IpAddr]) -> Vec<IpAddr> {
    let families = addresses.chunk_by(|one, other| one.is_ipv6() == other.is_ipv6());
    let mut sample = Vec::from_iter(families.flat_map(|family| [family[0], family[family.len() - 1]]));
    sample.dedup();
    sample
}
