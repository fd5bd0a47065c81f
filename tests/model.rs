//! Model-checks P3 for three nodes that run the production election. Where the simulator samples, this enumerates:
//! every sequence of a few faults, at every spacing on a grid. See `docs/internals/simulation.md`.

#![allow(dead_code, unused_imports, reason = "the simulator's model offers more than P3 needs")]

#[path = "simulator/base.rs"]
mod base;
#[path = "simulator/client.rs"]
mod client;
#[path = "../src/election/mod.rs"]
mod election;
#[path = "simulator/fault.rs"]
mod fault;
#[path = "simulator/host.rs"]
mod host;
#[path = "simulator/kube_vip.rs"]
mod kube_vip;
#[path = "simulator/promises.rs"]
mod promises;
#[path = "simulator/random.rs"]
mod random;
#[path = "simulator/store.rs"]
mod store;
#[path = "simulator/wire.rs"]
mod wire;
#[path = "simulator/world.rs"]
mod world;

use std::hash::{Hash, Hasher};
use std::{env, fmt, thread};

use stateright::{Checker as _, Model, Property};

use crate::election::Require;
use crate::fault::{EVERYONE, Fault};
use crate::host::Program;
use crate::store::Access;
use crate::wire::Block;
use crate::world::{MS, Nanos, SECOND, Setup, World};

struct Cluster {
    require: Require,
    /// The possible moves. Each is a few faults at one instant.
    moves: Vec<Vec<Fault>>,
    /// The times that may pass before a move.
    waits: Vec<Nanos>,
    /// How long the cluster is watched after the last move.
    observed_for: Nanos,
    depth: usize,
}

#[derive(Clone, Debug, PartialEq)]
enum Step {
    Move { wait: Nanos, index: usize, faults: Vec<Fault> },
    Observe,
}

/// The world is a function of the steps that led to it, so those identify it.
#[derive(Clone)]
struct State {
    steps: Vec<(Nanos, usize)>,
    ended: bool,
    world: World,
}

impl Hash for State {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&self.steps, self.ended).hash(hasher);
    }
}

impl PartialEq for State {
    fn eq(&self, other: &Self) -> bool {
        (&self.steps, self.ended) == (&other.steps, other.ended)
    }
}

impl fmt::Debug for State {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "holders {:?}, broken: {:?}", self.world.holders().collect::<Vec<_>>(), self.world.checker.broken)
    }
}

impl Model for Cluster {
    type State = State;
    type Action = Step;

    fn init_states(&self) -> Vec<State> {
        let setup = Setup { require: Some(self.require), store: self.require == Require::Lease, ..Setup::of(3) };
        let mut world = World::new(setup, 0);
        for host in 0..3 {
            world.inject(Fault::PowerOn(host));
            world.inject(Fault::Start(host, Program::Vipd));
        }
        world.run_until(10 * SECOND);
        assert!(world.holders().eq([0]));
        vec![State { steps: Vec::new(), ended: false, world }]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        if state.ended {
            return;
        }
        steps.push(Step::Observe);
        // The cluster is at rest before the first move, so one wait stands for all.
        let waits = if state.steps.is_empty() { &self.waits[..1] } else { &self.waits };
        for &wait in waits.iter().filter(|_| state.steps.len() < self.depth) {
            let moves = self.moves.iter().cloned().enumerate();
            steps.extend(moves.map(|(index, faults)| Step::Move { wait, index, faults }));
        }
    }

    fn next_state(&self, state: &State, step: Step) -> Option<State> {
        let mut state = state.clone();
        let world = &mut state.world;
        match step {
            Step::Move { wait, index, faults } => {
                world.run_until(world.now + wait);
                faults.into_iter().for_each(|fault| world.inject(fault));
                state.steps.push((wait, index));
            }
            Step::Observe => {
                world.run_until(world.now + self.observed_for);
                state.ended = true;
            }
        }
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("P3, and the other promises", |_, state: &State| state.world.checker.broken.is_none()),
            Property::sometimes("a holder that is cut off is replaced", |_, state: &State| {
                state.world.holders().eq([1]) && !state.world.wire.joins(0, 1) && state.world.hosts[0].is_running()
            }),
        ]
    }
}

fn moves_of_any_cluster() -> Vec<Vec<Fault>> {
    let repair = Fault::Block { from: EVERYONE, to: EVERYONE, block: Block::Nothing };
    let mut moves =
        vec![vec![repair], [0, 1, 2].map(Fault::Unstall).to_vec(), vec![Fault::Move { asked_on: 0, to: None }]];
    for host in 0..3 {
        moves.push(Fault::partition(1 << host, Block::Everything).to_vec());
        moves.push(vec![Fault::Stall(host)]);
        moves.push(vec![Fault::Kill(host), Fault::Start(host, Program::Vipd)]);
    }
    moves
}

/// `MODEL_DEPTH` is the number of moves in a row.
fn check(require: Require, moves: Vec<Vec<Fault>>, waits: Vec<Nanos>, observed_for: Nanos) {
    let depth = env::var("MODEL_DEPTH").map_or(2, |depth| depth.parse().expect("MODEL_DEPTH is a number"));
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let checker = Cluster { require, moves, waits, observed_for, depth }.checker().threads(threads).spawn_dfs().join();
    checker.assert_properties();
    println!("{require:?}: {} states at depth {depth}", checker.unique_state_count());
}

#[test]
fn with_a_quorum_required_a_cut_off_holder_lets_go_before_another_takes_over() {
    let mut moves = moves_of_any_cluster();
    moves.push(vec![Fault::Block { from: EVERYONE, to: EVERYONE, block: Block::Udp }]);
    for (one, other) in [(1, 2), (1, 4), (2, 4)] {
        for (from, to) in [(one, other), (other, one), (one | other, one | other)] {
            moves.push(vec![Fault::Block { from, to, block: Block::Everything }]);
        }
    }
    check(Require::Quorum, moves, (0..12).map(|step| step * 35 * MS).collect(), 800 * MS);
}

#[test]
fn with_the_lease_required_a_cut_off_holder_lets_go_before_another_takes_over() {
    let mut moves = moves_of_any_cluster();
    moves.push(vec![Fault::Store(EVERYONE, Access::Prompt)]);
    for hosts in [1, 2, EVERYONE] {
        moves.push(vec![Fault::Store(hosts, Access::Hung)]);
    }
    check(Require::Lease, moves, [0, 2, 8, 14].map(|seconds| seconds * SECOND).to_vec(), 20 * SECOND);
}
