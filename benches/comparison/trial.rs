//! One trial: start three daemons, let them settle, make the holder fail, and see what the client and observer saw.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::ValueEnum;

use crate::lab::{API_PORT, Client, Host, Lab, Random, Round, Signal, VIP, millis, secs, wait_for, wait_until};
use crate::results::{Span, Trial};
use crate::setup::{Deployment, Program, Setup};
use crate::testbed::Testbed;

/// Longer than either program holds on to its default Lease, or waits to release it.
const STORE_OUTAGE: Duration = secs(40);
/// A node that has not taken over by then is taken never to.
const TAKEOVER_LIMIT: Duration = secs(40);
/// What still lasts this long after the takeover, or the end of the fault, is taken never to end.
const RECOVERY_LIMIT: Duration = secs(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    PlannedStop,
    PowerLoss,
    Kill,
    Freeze,
    Partition,
    StoreOutage,
}

impl Fault {
    pub fn label(self) -> &'static str {
        match self {
            Self::PlannedStop => "Planned stop",
            Self::PowerLoss => "Power loss",
            Self::Kill => "kill -9",
            Self::Freeze => "Freeze",
            Self::Partition => "Partition",
            Self::StoreOutage => "Store outage",
        }
    }

    pub fn concerns(self, setup: Setup) -> bool {
        self != Self::StoreOutage || setup.uses_api()
    }

    /// Whether a few milliseconds of waiting for a CPU would show in the result.
    pub fn needs_quiet(self, setup: Setup) -> bool {
        use Setup::{Keepalived10ms, KeepalivedTuned, Vipd10ms};
        matches!(setup, Vipd10ms | Keepalived10ms | KeepalivedTuned)
            || self == Self::PlannedStop
            || (self == Self::PowerLoss && setup.program() != Program::KubeVip)
    }
}

/// `None` if the daemons never settled, so that there was no holder to fail.
pub fn run(testbed: &Testbed, setup: Setup, fault: Fault) -> Option<Trial> {
    TrialRun { quiet: fault.needs_quiet(setup), ..TrialRun::quiet(testbed, setup, fault) }.attempt(TrialRun::measure)
}

pub struct TrialRun<'a> {
    pub lab: &'a Lab,
    pub setup: Setup,
    testbed: &'a Testbed<'a>,
    deployment: Deployment<'a>,
    fault: Fault,
    quiet: bool,
}

impl<'a> TrialRun<'a> {
    /// A trial that takes turns with the other quiet ones. See [`TrialRun::alone`].
    pub fn quiet(testbed: &'a Testbed, setup: Setup, fault: Fault) -> Self {
        Self { lab: &testbed.lab, setup, testbed, deployment: setup.deploy(testbed), fault, quiet: true }
    }

    /// Measures, and leaves the lab ready for the next trial. `None` if a wait timed out.
    pub fn attempt<T>(&self, measure: impl FnOnce(&Self) -> T) -> Option<T> {
        self.lab.note(format!("* a trial of {}: {}", self.setup.label(), self.fault.label()));
        let outcome = catch_unwind(AssertUnwindSafe(|| measure(self))).ok();
        self.alone(|| self.testbed.reset());
        outcome
    }

    fn measure(&self) -> Trial {
        let start_to_vip = self.start();
        sleep(Random::unseeded().time_below(self.setup.cycle()));
        let client = self.lab.client().watching_every(VIP, millis(1));
        let (holder, fault_at) = self.alone(|| {
            let holder = self.lab.wait_for_holder();
            client.wait_until_served_by(&holder);
            let fault_at = Instant::now();
            self.inject_fault(&holder);
            (holder, fault_at)
        });

        let recovered = self.await_end(&holder, &client);
        let outage = client.outage_since(fault_at);
        let rounds = self.lab.observer().rounds_since(fault_at);
        let overlaps = rounds.windows(2).filter(|pair| pair[0].answerers.len() > 1);
        let still_two = !recovered && rounds.last().is_some_and(|round| round.answerers.len() > 1);
        Trial {
            start_to_vip,
            outage: Span::new(outage.length, !recovered && outage.ongoing),
            two_answerers: Span::new(overlaps.map(|pair| pair[1].asked - pair[0].asked).sum(), still_two),
        }
    }

    /// Returns the time until the VIP was first answered for.
    pub fn start(&self) -> Duration {
        let start = self.alone(|| {
            let start = Instant::now();
            self.lab.nodes().iter().for_each(|node| self.deployment.start(node));
            start
        });
        let answered = |round: &Round| !round.answerers.is_empty();
        let first = wait_for("the VIP is up", || self.lab.observer().rounds_since(start).into_iter().find(answered));
        // Time for the standbys to meet the holder, and for the client to be told of it.
        sleep(secs(1));
        let holder = self.lab.wait_for_holder();
        if self.setup.program() == Program::Vipd {
            let follows = |node: &Host| node == &holder || node.daemon().log().contains("standing by");
            wait_until("the standbys follow the holder", || self.lab.nodes().iter().all(follows));
        }
        first.asked - start
    }

    pub fn inject_fault(&self, holder: &Host) {
        match self.fault {
            Fault::PlannedStop => holder.daemon().signal(Signal::TERM),
            Fault::PowerLoss => holder.power_off(),
            Fault::Kill => holder.kill(),
            Fault::Freeze => holder.freeze(),
            Fault::Partition => {
                let others = self.lab.nodes_other_than(holder);
                self.lab.partition([holder], others.iter().chain([self.lab.router()]));
            }
            Fault::StoreOutage => self.lab.drop_frames(&format!("tcp dport {API_PORT}")),
        }
    }

    /// Ends a fault that is meant to end, and returns whether one node then came to serve the client.
    fn await_end(&self, old: &Host, client: &Client) -> bool {
        let mut limit = RECOVERY_LIMIT;
        if self.fault == Fault::StoreOutage {
            self.watch(STORE_OUTAGE, || false);
            self.lab.heal();
            limit = TAKEOVER_LIMIT;
        } else {
            self.watch(TAKEOVER_LIMIT, || self.lab.answerers(VIP).iter().any(|mac| *mac != old.mac()));
        }
        if self.fault == Fault::Partition {
            self.watch(secs(1) + Random::unseeded().time_below(secs(1)), || false);
            self.lab.heal();
        }
        self.watch(limit, || self.is_steady(client))
    }

    /// One node has answered every recent question, and served every recent datagram.
    fn is_steady(&self, client: &Client) -> bool {
        let since = Instant::now() - millis(300);
        let [server] = &client.servers_since(since)[..] else { return false };
        let rounds = self.lab.observer().rounds_since(since);
        !client.outage_since(since).ongoing && rounds.iter().all(|round| round.answerers == [server.mac()])
    }

    /// Returns whether `is_done` came true in time. Meanwhile, a daemon that gave up is restarted at once,
    /// which is kinder than a kubelet.
    fn watch(&self, limit: Duration, is_done: impl Fn() -> bool) -> bool {
        let start = Instant::now();
        while start.elapsed() < limit {
            sleep(millis(100));
            if is_done() {
                return true;
            }
            if matches!(self.fault, Fault::Partition | Fault::StoreOutage) {
                self.lab.nodes().iter().filter(|node| !node.has_daemon()).for_each(|node| self.deployment.start(node));
            }
        }
        false
    }

    /// In a quiet trial, does `work` and waits out its effects while no other lab starts, stops or fails anything.
    pub fn alone<T>(&self, work: impl FnOnce() -> T) -> T {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = self.quiet.then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner));
        let outcome = work();
        if turn.is_some() {
            sleep(millis(50));
        }
        outcome
    }
}
