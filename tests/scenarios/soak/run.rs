//! One lab's faults, one after another. A failure is noted, and the lab goes on.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use super::fault::{Cost, FAULTS, Fault};
use super::report::{LabReport, Outcome, Usage};
use super::setup::{Require, Setup};
use super::testbed::{Flow, Testbed};
use crate::lab::*;

/// The node whose daemon is never restarted, so that a leak can add up.
const VETERAN: &str = "a";
/// P4 promises that a stall of up to 3 s moves nothing.
const LONGEST_STALL: Duration = millis(2500);

pub struct Run {
    testbed: Testbed,
    random: Random,
    report: LabReport,
    /// What the lab is going through, and since when.
    step: (String, Instant),
}

impl Run {
    pub fn start(setup: &'static Setup, seed: u64) -> Self {
        let mut random = Random::seeded(seed);
        let testbed = Testbed::start(setup, Random::seeded(random.below(u64::MAX)));
        Self { testbed, random, report: LabReport::new(setup.name), step: ("the start".into(), Instant::now()) }
    }

    /// A lab that does not recover from a fault leaves the remaining faults to the others.
    pub fn endure(mut self, remaining: &AtomicU32) -> LabReport {
        let take_one = || remaining.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1)).is_ok();
        let mut has_recovered = self.attempt(|run| run.testbed.settle());
        while has_recovered && self.rest() && take_one() {
            has_recovered = self.inflict_one();
        }
        self.step = ("the end".into(), Instant::now());
        self.attempt(|run| run.report.assert_no_leak());
        self.report
    }

    /// With no fault, nothing moves and nothing is lost. Returns whether the lab can go on.
    fn rest(&mut self) -> bool {
        let (setup, start) = (self.testbed.setup, Instant::now());
        if setup.services && !setup.bgp && !self.attempt(|run| run.testbed.rebalance()) {
            return false;
        }
        let since = Instant::now();
        thread::sleep(secs(1) + self.random.time_below(millis(500)));
        let until = Instant::now();
        self.attempt(|run| {
            let cost = if setup.bgp { Cost::Move } else { Cost::Nothing };
            (0..run.testbed.flows.len()).for_each(|flow| run.assert_cost(flow, None, cost, since, until));
            run.assert_one_answerer(start);
        });
        self.attempt(|run| {
            let veteran = run.testbed.lab().node(VETERAN).daemon();
            assert!(veteran.is_running(), "the daemon on {VETERAN} has exited");
            run.report.usage.push(Usage { kib: veteran.memory_kib("Anonymous"), descriptors: veteran.descriptors() });
        })
    }

    /// Returns whether the lab has recovered.
    fn inflict_one(&mut self) -> bool {
        let (setup, mut before) = (self.testbed.setup, Vec::new());
        if !self.attempt(|run| before = run.testbed.servers_since(Instant::now())) {
            return false;
        }
        let (fault, victim) = self.choose(&before);
        let its_flow = before.iter().position(|server| *server == victim);
        let promise = fault.promise(setup, its_flow.is_some());
        let lasting = self.time_for(fault, promise.victim_is_left && its_flow.is_some());
        let vip = self.testbed.flows[its_flow.unwrap_or(0)].vip;

        let start = Instant::now();
        self.step = (format!("fault {}, {fault:?} for {victim}", self.report.outcomes.len() + 1), start);
        self.testbed.lab().note(format!("=== {}", self.step.0));
        self.testbed.lab().forget_frames();
        self.attempt(|run| {
            fault.begin(&mut run.testbed, &victim, vip);
            thread::sleep(lasting);
            if promise.victim_is_left {
                run.wait_until_left(&victim);
            }
        });
        let end = Instant::now();
        let has_recovered = self.attempt(|run| {
            fault.end(&mut run.testbed, &victim);
            // What a node has begun under the fault, such as a claim, shows only when it is done.
            thread::sleep(if promise.ends_in_conflict { millis(300) } else { Duration::ZERO });
            run.testbed.settle();
        });
        self.judge(fault, &victim, &before, start..end);
        self.measure(fault, &victim, &before, start);
        has_recovered
    }

    /// `before` has each flow's server before the fault.
    fn judge(&mut self, fault: Fault, victim: &Host, before: &[Host], lasted: Range<Instant>) {
        let setup = self.testbed.setup;
        let promise = fault.promise(setup, before.contains(victim));
        let until = if promise.ends_in_conflict { lasted.end } else { Instant::now() };
        self.attempt(|run| {
            for (flow, server) in before.iter().enumerate() {
                let cost = if server == victim { promise.to_its_flows } else { promise.to_other_flows };
                run.assert_cost(flow, Some(server), cost, lasted.start, until);
            }
        });
        if !promise.ends_in_conflict {
            self.attempt(|run| run.assert_one_answerer(lasted.start));
        }
        if setup.has_one_holder() && fault.keeps_the_frame_budget() {
            self.attempt(|run| run.testbed.lab().assert_frame_budget_kept());
        }
        if setup.has_one_holder() && fault == Fault::Partition && setup.store.is_none() && setup.require.is_none() {
            // Of two holders, the one that has served for longer stays.
            self.attempt(|run| assert_eq!(run.testbed.lab().holder().as_ref(), before.first()));
        }
    }

    fn measure(&mut self, fault: Fault, victim: &Host, before: &[Host], start: Instant) {
        let clients = || self.testbed.flows.iter().map(|flow| &flow.client);
        let moved = clients().zip(before).any(|(client, old)| client.servers_since(start).iter().any(|new| new != old));
        let outage = clients().map(|client| client.outage_since(start).length).max().unwrap();
        self.report.outcomes.push(Outcome { fault, hit_a_flow: before.contains(victim), moved, outage });
        if env::var_os("LAB_LOG").is_some() {
            let (setup, timeline) = (self.testbed.setup.name, self.testbed.lab().timeline_since(start));
            println!("{setup}, at {}: an outage of {} ms\n{timeline}", self.step.0, outage.as_millis());
        }
    }

    /// At least half the faults hit a node that serves the client.
    fn choose(&mut self, servers: &[Host]) -> (Fault, Host) {
        loop {
            let (fault, server) = (self.random.pick(&FAULTS), self.random.pick(servers));
            let other = self.random.pick(&self.testbed.lab().nodes_other_than(&server));
            let victim = if fault.needs_a_holder() { server } else { self.random.pick(&[server, other]) };
            if fault.applies_to(self.testbed.setup) && !(fault.ends_the_daemon() && victim.name() == VETERAN) {
                return (fault, victim);
            }
        }
    }

    /// How long a fault lasts at least. One that must move a flow also lasts until it has.
    fn time_for(&mut self, fault: Fault, moves_a_flow: bool) -> Duration {
        let time = self.random.time_below(LONGEST_STALL);
        match fault {
            Fault::EtcdStall | Fault::ApiStall if self.testbed.setup.require != Some(Require::Lease) => time * 3,
            _ if fault.is_one_way() || fault.is_partition() => time,
            Fault::Move | Fault::Replacement | Fault::SessionReset | Fault::VipDeleted => time / 5,
            _ if moves_a_flow => time / 5,
            _ => time,
        }
    }

    fn wait_until_left(&self, victim: &Host) {
        let now = Instant::now();
        for flow in &self.testbed.flows {
            wait_until(&format!("another node than {victim} serves the client at {}", flow.vip), || {
                flow.client.server_since(now).is_some_and(|server| server != *victim)
            });
        }
    }

    /// `server` is the node that served the flow before `since`.
    fn assert_cost(&self, flow: usize, server: Option<&Host>, cost: Cost, since: Instant, until: Instant) {
        let Flow { vip, client } = &self.testbed.flows[flow];
        // By then every earlier datagram has had its answer, or never will.
        wait_until(&format!("the client is served at {vip}"), || client.server_since(until).is_some());
        if matches!(cost, Cost::Nothing | Cost::Move) {
            let lost = client.lost_between(since, until);
            assert!(lost == 0, "the client lost {lost} datagrams to {vip}");
        }
        if matches!(cost, Cost::Nothing | Cost::Loss) {
            let mut servers = Vec::from_iter(server.cloned().into_iter().chain(client.servers_between(since, until)));
            servers.dedup();
            assert!(servers.len() <= 1, "{vip} was served by {servers:?} in turn");
        }
    }

    fn assert_one_answerer(&self, since: Instant) {
        if !self.testbed.setup.bgp {
            self.testbed.lab().assert_never_two_answerers_since(since);
        }
    }

    /// Returns whether the step passed. If it panics, that is a failure, and its part of the timeline is printed.
    fn attempt(&mut self, step: impl FnOnce(&mut Self)) -> bool {
        let Err(panic) = panic::catch_unwind(AssertUnwindSafe(|| step(self))) else { return true };
        let reason = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let (name, since) = &self.step;
        let failure = format!("{}, at {name}: {}", self.testbed.setup.name, reason.unwrap_or("no reason given"));
        println!("FAILED: {failure}\n{}", self.testbed.lab().timeline_since(*since));
        self.report.failures.push(failure);
        false
    }
}
