//! How long clients that send nothing wait after a fault: a bare TCP client, a client-go watch, and 10,000 connections.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Mutex;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::lab::{API_PORT, CROWD, Client, Crowd, Host, IdleClient, Informer, Random, VIP, millis, secs};
use crate::relay::Relay;
use crate::results::{ClientResults, Span, Waits};
use crate::setup::{Program, Setup};
use crate::testbed::{Api, Testbed};
use crate::trial::{Fault, TrialRun};

pub const SETUPS: [Setup; 4] = [Setup::Vipd, Setup::VipdControlPlane, Setup::Keepalived, Setup::KubeVip];
pub const FAULTS: [Fault; 2] = [Fault::PlannedStop, Fault::PowerLoss];

/// The most trials in a cell. Each starts a kube-scheduler, and a peer's takes over half a minute.
const VIPD_TRIALS: usize = 10;
const PEER_TRIALS: usize = 3;
const CROWD_TRIALS: usize = 3;
/// Labs for vipd's trials. Each of the peers' trials has a lab of its own.
const VIPD_LABS: usize = 6;

/// A client that still waits this long after the fault is taken to wait for ever. client-go gives up after 30 s.
const WAIT_LIMIT: Duration = secs(36);
/// client-go lists again, after a pause, if a watch ends within a second and has had no event.
const SHORTEST_WATCH: Duration = secs(1);
const TARGET: SocketAddr = SocketAddr::new(VIP, 7000);

pub fn measure(setups: &[Setup], faults: &[Fault], trials: usize, api: &Api) -> ClientResults {
    let faults = Vec::from_iter(FAULTS.into_iter().filter(|fault| faults.contains(fault)));
    let cells = SETUPS.into_iter().filter(|setup| setups.contains(setup));
    let cells = cells.flat_map(|setup| faults.iter().map(move |&fault| (setup, fault)));
    let (ours, peers): (Vec<_>, Vec<_>) = cells.partition(|(setup, _)| setup.program() == Program::Vipd);
    // The peers' trials go first, so that they wait while vipd's run.
    let (peers, ours) = (peers.repeat(trials.min(PEER_TRIALS)), ours.repeat(trials.min(VIPD_TRIALS)));

    let results = Mutex::new(ClientResults::default());
    api.cluster.add_default_service_account();
    crate::run_side_by_side(
        &[&peers[..], &ours].concat(),
        peers.len() + VIPD_LABS,
        Some(api),
        |testbed, setup, fault| {
            let waits = TrialRun::quiet(testbed, setup, fault).attempt(|trial| idle_clients(trial, api));
            results.lock().unwrap().record(setup, fault, waits);
        },
    );

    let mut results = results.into_inner().unwrap();
    if setups.contains(&Setup::Vipd) {
        let testbed = Testbed::build(None);
        for fault in faults.repeat(trials.min(CROWD_TRIALS)) {
            results.record_crowd(fault, TrialRun::quiet(&testbed, Setup::Vipd, fault).attempt(crowd));
        }
    }
    results
}

fn idle_clients(trial: &TrialRun, api: &Api) -> Waits {
    let (lab, nodes) = (trial.lab, trial.lab.nodes());
    let _servers =
        Vec::from_iter(nodes.iter().map(|node| node.answer_on((Ipv4Addr::UNSPECIFIED, TARGET.port()).into())));
    let _relays =
        Vec::from_iter(nodes.iter().map(|node| Relay::start(node, (lab.router().address(), API_PORT).into())));
    trial.start();
    let clients = trial.alone(|| Clients {
        old_holder: lab.wait_for_holder(),
        informer: Informer::start(&api.cluster, lab.client(), &api.admin_through_vip),
        idle: lab.client().idle_client(TARGET),
    });
    sleep(SHORTEST_WATCH + Random::unseeded().time_below(trial.setup.cycle()));

    thread::scope(|scope| {
        let waits = trial.alone(|| {
            let datagrams = lab.client().watching_every(VIP, millis(5));
            datagrams.wait_until_served_by(&clients.old_holder);
            let (clients, fault_at) = (&clients, Instant::now());
            trial.inject_fault(&clients.old_holder);
            let waits = scope.spawn(move || clients.waits_since(fault_at, datagrams, api));
            // The peers take seconds, so another lab's work does not show in their figures.
            if trial.setup.program() == Program::Vipd {
                time_until(fault_at, secs(1), || waits.is_finished());
            }
            waits
        });
        waits.join().unwrap()
    })
}

struct Clients {
    old_holder: Host,
    informer: Informer,
    idle: IdleClient,
}

impl Clients {
    /// Writes a Pod as soon as another node answers the datagrams, and waits for both clients.
    fn waits_since(&self, fault_at: Instant, datagrams: Client, api: &Api) -> Waits {
        time_until(fault_at, WAIT_LIMIT, || datagrams.server_since(fault_at).is_some_and(|it| it != self.old_holder));
        drop(datagrams);
        let pod = api.cluster.add_gated_pod();
        let watch = time_until(fault_at, WAIT_LIMIT, || self.informer.has_seen(&pod));

        let served_at = || {
            let mut sessions = self.idle.history().into_iter();
            sessions.find(|session| session.server != self.old_holder.name()).map(|session| session.served_at)
        };
        time_until(fault_at, WAIT_LIMIT, || served_at().is_some());
        Waits { watch, idle: served_at().map_or(Span::Endless, |at| Span::Ended(at - fault_at)) }
    }
}

/// The time from the fault until every connection has been reset.
fn crowd(trial: &TrialRun) -> Span {
    trial.start();
    let holder = trial.lab.wait_for_holder();
    let mut crowd = Crowd::connect(trial.lab.client(), &holder, TARGET);
    trial.lab.nodes_other_than(&holder).iter().for_each(|standby| standby.wait_until_replicated(CROWD));
    sleep(Random::unseeded().time_below(millis(100)));
    let fault_at = Instant::now();
    trial.inject_fault(&holder);
    time_until(fault_at, WAIT_LIMIT, || crowd.is_all_reset())
}

/// Its resolution is 1 ms, or a hundredth of the result.
fn time_until(start: Instant, limit: Duration, mut is_done: impl FnMut() -> bool) -> Span {
    while !is_done() {
        if start.elapsed() > limit {
            return Span::Endless;
        }
        sleep((start.elapsed() / 100).max(millis(1)));
    }
    Span::Ended(start.elapsed())
}
