//! What the scripted cases have in common.

use crate::election::{Require, Wait};
use crate::fault::{EVERYONE, Fault};
use crate::host::{Program, Vip};
use crate::wire::Block;
use crate::world::{MS, NEVER, Nanos, SECOND, Setup, World};

pub const NO_UDP: Fault = Fault::Block { from: EVERYONE, to: EVERYONE, block: Block::Ip };

/// A world that fails its test when a promise breaks, and then shows its timeline.
pub struct Scenario(pub World);

impl Scenario {
    pub fn unstarted(setup: Setup, seed: u64) -> Self {
        let mut world = World::new(setup, seed);
        world.timeline = Some(Vec::new());
        world.logs_packets = std::env::var_os("SIM_PACKETS").is_some();
        (0..world.hosts.len()).for_each(|host| world.inject(Fault::PowerOn(host)));
        Self(world)
    }

    /// n0 holds the VIP, and the seed chooses where in its heartbeat and its lifetime the scenario begins.
    pub fn settled(setup: Setup, seed: u64, before: &[Fault]) -> Self {
        let mut scenario = Self::unstarted(setup, seed);
        scenario.inject(before);
        (0..scenario.0.hosts.len()).for_each(|host| scenario.start(host));
        let phase = scenario.0.random.within(0..2 * SECOND);
        assert_eq!(scenario.holders_after(10 * SECOND + phase), [0]);
        scenario
    }

    pub fn start(&mut self, host: usize) {
        self.0.inject(Fault::Start(host, Program::Vipd));
    }

    pub fn inject(&mut self, faults: &[Fault]) {
        faults.iter().for_each(|&fault| self.0.inject(fault));
    }

    pub fn holders_after(&mut self, time: Nanos) -> Vec<usize> {
        self.0.run_until(self.0.now + time);
        assert_eq!(self.0.checker.broken, None);
        self.0.holders().collect()
    }

    /// For how long no reachable machine has the VIP, from now until another than n0 has it.
    pub fn outage(&mut self) -> Nanos {
        let (began, mut outage) = (self.0.now, 0);
        loop {
            let holders = self.holders_after(MS / 4);
            if holders.iter().any(|&holder| holder != 0) {
                return outage;
            }
            outage += if holders.is_empty() { MS / 4 } else { 0 };
            assert!(self.0.now < began + 30 * SECOND, "nobody took over");
        }
    }

    /// How long it takes until a machine with carrier has the VIP.
    pub fn time_until_held(&mut self) -> Nanos {
        let began = self.0.now;
        while !self.holders_after(MS / 4).iter().any(|&holder| self.0.hosts[holder].is_attached()) {
            assert!(self.0.now < began + 30 * SECOND, "nobody took the VIP");
        }
        self.0.now - began
    }

    pub fn waiting(&self, host: usize) -> Option<Wait> {
        self.0.hosts[host].view(self.0.now)?.waiting
    }

    /// A host with no daemon has the address.
    pub fn add_foreign_address(&mut self, host: usize) {
        self.0.set_vip(host, Some(Vip { ends: NEVER, is_vipds: false, is_stuck: false }));
    }
}

impl Drop for Scenario {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.0.timeline.take().unwrap_or_default().join("\n"));
        }
    }
}

pub fn with_store(machines: usize) -> Setup {
    Setup { store: true, ..Setup::of(machines) }
}

pub fn with_quorum(machines: usize) -> Setup {
    Setup { require: Some(Require::Quorum), ..Setup::of(machines) }
}
