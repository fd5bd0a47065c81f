//! Several groups that run in one daemon on each machine, and so share its switch port and its clock.
//!
//! Each group has a [`World`] of its own. They run in step, get the same faults, and pass each other's warnings on.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem;

use crate::election::{Event, PortShare};
use crate::fault::Fault;
use crate::promises::FRAMES_A_SECOND;
use crate::world::{Activity, NEVER, Nanos, SECOND, Setup, World};

#[derive(Clone)]
pub struct Groups(pub Vec<World>);

impl Groups {
    pub fn new(setup: &Setup, groups: u32, seed: u64) -> Self {
        let world = |index| {
            let setup = Setup { share: PortShare::new(index, groups), ..setup.clone() };
            World::new(setup, seed.wrapping_add(u64::from(index) << 40))
        };
        Self((0..groups).map(world).collect())
    }

    pub fn now(&self) -> Nanos {
        self.0[0].now
    }

    /// The first group that has broken a promise.
    pub fn broken(&self) -> Option<&World> {
        self.0.iter().find(|world| world.checker.broken.is_some())
    }

    pub fn inject(&mut self, fault: Fault) {
        self.0.iter_mut().for_each(|world| world.inject(fault));
        if let Fault::PowerOn(host) = fault {
            let clock = self.0[0].hosts[host].clock;
            self.0.iter_mut().for_each(|world| world.hosts[host].clock = clock);
        }
    }

    /// Runs until `end`, or until a promise is broken.
    pub fn run_until(&mut self, end: Nanos) {
        while self.broken().is_none() {
            self.pass_on_warnings();
            if !self.run_until_warning(end) {
                break;
            }
        }
    }

    /// Returns whether a warning or a broken promise stopped the run before `end`.
    fn run_until_warning(&mut self, end: Nanos) -> bool {
        let mut due: BinaryHeap<_> = self.0.iter().map(World::next_due).zip(0..).map(Reverse).collect();
        while let Some(Reverse((_, index))) = due.pop().filter(|Reverse((time, _))| *time <= end) {
            let world: &mut World = &mut self.0[index];
            world.run_until(due.peek().map_or(NEVER, |Reverse((time, _))| *time).min(end));
            if !world.warnings.is_empty() || world.checker.broken.is_some() {
                let now = world.now;
                self.0.iter_mut().for_each(|world| world.now = world.now.max(now));
                return true;
            }
            due.push(Reverse((world.next_due(), index)));
        }
        self.0.iter_mut().for_each(|world| world.run_until(end));
        false
    }

    fn pass_on_warnings(&mut self) {
        for sender in 0..self.0.len() {
            for (host, warning) in mem::take(&mut self.0[sender].warnings) {
                let others = self.0.iter_mut().enumerate().filter(|(index, _)| *index != sender);
                others.for_each(|(_, world)| world.deliver(host, Event::Warned(warning)));
            }
        }
    }

    /// Runs for `time`, and returns what each group did meanwhile.
    pub fn record(&mut self, time: Nanos) -> Vec<Activity> {
        self.0.iter_mut().for_each(|world| world.activity = Some(Activity::default()));
        self.run_until(self.now() + time);
        self.0.iter_mut().filter_map(|world| world.activity.take()).collect()
    }

    /// P9 for each machine's port, over the next `time`. Returns false, with nothing checked, if a VIP moved.
    pub fn check_frames_at_rest(&mut self, time: Nanos) -> bool {
        let began = self.now();
        let mut frames: Vec<_> = self.record(time).into_iter().flat_map(|activity| activity.frames).collect();
        if self.0.iter().any(|world| world.checker.last_change + 2 * SECOND > began) {
            return false;
        }
        frames.retain(|frame| self.0[0].hosts[frame.host].kube_vip.is_none());
        frames.sort();
        let excess = frames
            .iter()
            .zip(frames.iter().skip(FRAMES_A_SECOND))
            .find(|(first, last)| first.host == last.host && last.at - first.at < SECOND);
        if let Some((_, frame)) = excess {
            let (host, at) = (frame.host, frame.at as f64 / SECOND as f64);
            self.0[0].fail(format!("P9: n{host}'s groups at rest sent too many frames in the second before {at:.4} s"));
        }
        true
    }
}
