//! The routed election: nodes on a pretend clock, with a store that compares and swaps.

#[path = "simulator/base.rs"]
mod base;
#[path = "../src/election/mod.rs"]
#[allow(dead_code, unused_imports, reason = "only the routed election is tested here")]
mod election;

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::base::BootTime;
use crate::election::routed::*;
use crate::election::{
    Change, Gain, LeaseTimes, Outcome, Owner, Record, Settings, Start, Stop, StoreEvent, Tally, Thresholds, Write,
};

const TICK: Duration = Duration::from_millis(50);
const READYZ: Thresholds = Thresholds { rise: 1, fall: 2, is_patient: true, starts_failed: false };
const TIMES: LeaseTimes = LeaseTimes {
    duration: Duration::from_secs(15),
    renew_deadline: Duration::from_secs(9),
    renew_every: Duration::from_secs(2),
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Store {
    Answers,
    RefusesWrites,
    Away,
}

struct Node {
    /// `None` while no daemon runs.
    machine: Option<Routed>,
    check: Outcome,
    tally: Tally,
    remote: bool,
    kernel_accepts: bool,
    has_address: bool,
    announces: bool,
    withdrawn_at: BootTime,
    done: Vec<Action>,
}

struct Cluster {
    now: BootTime,
    rules: Rules,
    check_required: bool,
    store: Store,
    record: Record,
    nodes: [Node; 3],
    /// Whether there was a moment with no route, since this was last cleared.
    gap: bool,
}

impl Cluster {
    fn new(elect: bool, store: Store) -> Self {
        let nodes = std::array::from_fn(|_| Node {
            machine: None,
            check: Outcome::Passed,
            tally: Tally::new(READYZ),
            remote: false,
            kernel_accepts: true,
            has_address: false,
            announces: false,
            withdrawn_at: BootTime::default(),
            done: Vec::new(),
        });
        let record = Record { revision: 0, renewal: 0, owner: Owner::Absent, term: 0, duration: None };
        Self {
            now: BootTime::default(),
            rules: Rules { elect },
            check_required: false,
            store,
            record,
            nodes,
            gap: false,
        }
    }

    fn running(elect: bool, store: Store) -> Self {
        let mut cluster = Self::new(elect, store);
        (0..3).for_each(|node| cluster.start(node, Start::Clean));
        cluster.run(3);
        cluster.gap = false;
        cluster
    }

    fn start(&mut self, node: usize, start: Start) {
        let settings = Settings {
            vips: vec![[203, 0, 113, 1].into()],
            heartbeat: TICK,
            priority: 100,
            preempt_after: None,
            rate: None,
            checked: true,
            check_required: self.check_required,
            witness: false,
            lease: Some(TIMES),
            peers: Vec::new(),
            require: None,
        };
        let machine = self.nodes[node].machine.insert(Routed::new(&settings, self.rules, start, false, self.now));
        machine.set_identity([192, 0, 2, node as u8].into());
        (self.nodes[node].has_address, self.nodes[node].tally) = (start != Start::Clean, Tally::new(READYZ));
        self.tell(node, Event::Timeout);
    }

    fn kill(&mut self, node: usize) {
        (self.nodes[node].machine, self.nodes[node].announces) = (None, false);
    }

    fn tell_store(&mut self, node: usize, event: StoreEvent) {
        self.tell(node, Event::Store { event, remote: self.nodes[node].remote });
    }

    /// Carries the actions out, and checks at each one that no route is without its address.
    fn tell(&mut self, index: usize, event: Event) {
        let (mut actions, now) = (Vec::new(), self.now);
        let Some(machine) = &mut self.nodes[index].machine else { return };
        machine.handle(now, event, &mut actions);
        assert!(machine.deadline().is_none_or(|deadline| deadline > now), "it would spin after {event:?}");
        let (mut held, mut writes) = (None, Vec::new());
        for action in actions {
            let node = &mut self.nodes[index];
            node.done.push(action);
            match action {
                Action::Hold => (node.has_address, held) = (true, Some(node.kernel_accepts)),
                Action::Announce => node.announces = true,
                Action::Withdraw => (node.announces, node.withdrawn_at) = (false, now),
                Action::Release => {
                    assert!(now - node.withdrawn_at >= CONVERGENCE);
                    node.has_address = false;
                }
                Action::Write(write) => writes.push(write),
                Action::Stopped(_) => node.machine = None,
                Action::Linger(_) | Action::Log(_) => {}
            }
            assert!(node.has_address || !node.announces);
        }
        held.into_iter().for_each(|held| self.tell(index, Event::Held(held)));
        writes.into_iter().for_each(|write| self.write(index, write));
        self.gap |= self.announcers().is_empty();
    }

    fn write(&mut self, node: usize, write: Write) {
        assert!(self.rules.elect);
        let (over, owner, term) = match write {
            Write::Hold { over, address, term, .. } => (over, Owner::Vipd(address), term),
            Write::Release { over } => (over, Owner::Released, self.record.term),
        };
        let event = if self.store != Store::Answers {
            StoreEvent::WriteFailed
        } else if over != self.record.revision {
            StoreEvent::Conflict
        } else {
            self.record = Record { revision: over + 1, renewal: over + 1, owner, term, duration: Some(TIMES.duration) };
            StoreEvent::Written(self.record)
        };
        self.tell_store(node, event);
    }

    fn run(&mut self, seconds: u32) {
        for tick in 0..seconds * 20 {
            self.now = self.now + TICK;
            for node in 0..3 {
                if tick % 20 == 0 {
                    let Node { tally, check, .. } = &mut self.nodes[node];
                    let outcome = tally.count(*check);
                    self.tell(node, Event::Check(outcome));
                }
                let away = self.store == Store::Away;
                self.tell_store(node, if away { StoreEvent::Unavailable } else { StoreEvent::Read(self.record) });
            }
        }
    }

    fn announcers(&self) -> Vec<usize> {
        (0..3).filter(|&node| self.nodes[node].announces).collect()
    }

    #[track_caller]
    fn expect_after(&mut self, seconds: u32, announcers: &[usize]) {
        self.run(seconds);
        assert_eq!(self.announcers(), announcers);
    }
}

#[test]
fn a_node_announces_once_ready_and_withdraws_after_two_failed_checks() {
    let mut cluster = Cluster::new(false, Store::Away);
    [cluster.nodes[1].check, cluster.nodes[2].check] = [Outcome::Down, Outcome::Struggling];
    (0..3).for_each(|node| cluster.start(node, Start::Clean));
    cluster.expect_after(30, &[0]);
    assert_eq!(cluster.nodes[1].done, [Action::Withdraw]);
    cluster.nodes[0].check = Outcome::Down;
    cluster.expect_after(1, &[0]);
    cluster.expect_after(1, &[]);
    cluster.nodes[0].check = Outcome::Passed;
    cluster.expect_after(1, &[0]);
}

#[test]
fn the_winner_among_nodes_that_all_announced_is_told_once() {
    let told = |node: &Node| node.done.iter().filter(|done| **done == Action::Log(Change::RivalYielded)).count();
    let mut cluster = Cluster::running(true, Store::Away);
    cluster.expect_after(1, &[0, 1, 2]);
    cluster.store = Store::Answers;
    cluster.expect_after(10, &[0]);
    assert_eq!(cluster.nodes.each_ref().map(told), [1, 0, 0]);

    let mut cluster = Cluster::running(true, Store::Answers);
    cluster.expect_after(10, &[0]);
    assert_eq!(cluster.nodes.each_ref().map(told), [0, 0, 0]);
}

#[test]
fn a_stalled_etcd_withdraws_nobody() {
    for (elect, announcers) in [(false, &[0, 1, 2][..]), (true, &[0])] {
        let mut cluster = Cluster::running(elect, Store::Answers);
        cluster.store = Store::Away;
        cluster.nodes.iter_mut().for_each(|node| (node.check, node.remote) = (Outcome::Struggling, true));
        cluster.expect_after(60, announcers);
        cluster.store = Store::Answers;
        cluster.expect_after(10, announcers);
    }
}

#[test]
fn a_node_that_struggles_while_another_serves_withdraws() {
    let mut cluster = Cluster::running(false, Store::Answers);
    cluster.nodes.iter_mut().for_each(|node| node.check = Outcome::Struggling);
    cluster.nodes[1].remote = true;
    cluster.expect_after(14, &[0, 1, 2]);
    cluster.expect_after(3, &[0, 2]);
}

#[test]
fn a_service_of_another_kind_goes_after_fall_failures_and_stays_out_while_it_flaps() {
    let mut cluster = Cluster::new(false, Store::Away);
    cluster.start(0, Start::Clean);
    cluster.nodes[0].tally = Tally::new(Thresholds { rise: 2, is_patient: false, ..READYZ });
    cluster.expect_after(1, &[0]);
    cluster.nodes[0].check = Outcome::Struggling;
    cluster.expect_after(1, &[0]);
    for check in [Outcome::Struggling, Outcome::Passed, Outcome::Unauthorised].repeat(6) {
        cluster.nodes[0].check = check;
        cluster.expect_after(1, &[]);
    }
    cluster.nodes[0].check = Outcome::Passed;
    cluster.expect_after(1, &[]);
    cluster.expect_after(1, &[0]);
}

#[test]
fn a_required_check_of_an_api_server_is_not_excused_for_ever() {
    let mut cluster = Cluster { check_required: true, ..Cluster::new(false, Store::Away) };
    cluster.start(0, Start::Clean);
    cluster.run(1);
    cluster.start(1, Start::Leftover);
    [cluster.nodes[0].check, cluster.nodes[1].check] = [Outcome::Struggling, Outcome::Unauthorised];
    cluster.expect_after(9, &[0]);
    cluster.expect_after(3, &[]);
}

#[test]
fn a_lasting_refusal_of_the_credential_does_not_keep_the_vip_down() {
    let mut cluster = Cluster::new(false, Store::Away);
    cluster.nodes[0].check = Outcome::Unauthorised;
    cluster.start(0, Start::Clean);
    cluster.expect_after(9, &[]);
    cluster.expect_after(2, &[0]);
}

#[test]
fn every_ready_node_announces_until_a_store_elects_one() {
    for store in [Store::Away, Store::RefusesWrites] {
        let mut cluster = Cluster::running(true, store);
        cluster.expect_after(10, &[0, 1, 2]);
        cluster.store = Store::Answers;
        cluster.expect_after(5, &[0]);
        cluster.store = store;
        cluster.expect_after(60, &[0]);
        assert!(!cluster.gap);
    }
}

#[test]
fn a_planned_move_leaves_no_moment_without_a_route() {
    for event in [Event::Drain(true), Event::Stop(Stop::Leave)] {
        let mut cluster = Cluster::running(true, Store::Answers);
        cluster.tell(0, event);
        cluster.expect_after(2, &[1]);
        assert!(!cluster.gap && !cluster.nodes[0].has_address);
    }
}

#[test]
fn a_dead_holder_is_replaced_when_its_lease_expires() {
    let mut cluster = Cluster::running(true, Store::Answers);
    cluster.kill(0);
    cluster.expect_after(12, &[]);
    cluster.expect_after(4, &[1]);
}

#[test]
fn a_holder_whose_kernel_refuses_the_address_makes_way() {
    let mut cluster = Cluster::running(true, Store::Answers);
    cluster.nodes[0].kernel_accepts = false;
    cluster.expect_after(2, &[1]);
}

#[test]
fn a_holder_without_a_router_makes_way() {
    let mut cluster = Cluster::running(true, Store::Answers);
    cluster.tell(0, Event::Reachable(false));
    cluster.expect_after(9, &[0]);
    cluster.expect_after(2, &[1]);
    cluster.tell(0, Event::Reachable(true));
    cluster.tell(1, Event::Drain(true));
    cluster.tell(2, Event::Drain(true));
    cluster.expect_after(3, &[0]);
}

#[test]
fn a_leftover_is_adopted_unless_the_service_is_down() {
    let mut cluster = Cluster::new(false, Store::Away);
    [cluster.nodes[1].check, cluster.nodes[2].check] = [Outcome::Struggling, Outcome::Down];
    (0..3).for_each(|node| cluster.start(node, Start::Leftover));
    cluster.expect_after(2, &[0, 1]);
    assert!(!cluster.nodes[2].has_address);
}

#[test]
fn the_next_instance_announces_at_once() {
    let mut cluster = Cluster::running(true, Store::Answers);
    cluster.tell(0, Event::Stop(Stop::InPlace));
    let Some(Action::Stopped(Some(holder_state))) = cluster.nodes[0].done.pop() else { panic!("nothing was left") };
    cluster.nodes[0].done.clear();
    cluster.start(0, Start::Inherited(holder_state));
    assert_eq!(cluster.nodes[0].done, [Action::Hold, Action::Announce, Action::Log(Change::Gained(Gain::Inherited))]);
}

#[test]
fn the_only_control_plane_node_withdraws_but_leaves_its_address() {
    let mut cluster = Cluster::running(false, Store::Answers);
    cluster.tell(0, Event::Stop(Stop::LeaveAlone));
    cluster.expect_after(2, &[1, 2]);
    assert!(cluster.nodes[0].has_address && cluster.nodes[0].done.contains(&Action::Linger(Duration::from_secs(120))));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(179), failure_persistence: None, ..<_>::default() })]

    #[test]
    fn once_the_faults_end_the_right_nodes_announce(
        elect: bool,
        faults in prop::collection::vec((0..3usize, 0..14usize, 0..6u32), 0..25),
    ) {
        let mut cluster = Cluster::running(elect, Store::Answers);
        for (node, fault, seconds) in faults {
            match fault {
                0..4 => {
                    let outcomes = [Outcome::Passed, Outcome::Unauthorised, Outcome::Struggling, Outcome::Down];
                    cluster.nodes[node].check = outcomes[fault];
                }
                4..7 => cluster.store = [Store::Answers, Store::RefusesWrites, Store::Away][fault - 4],
                7 | 8 => cluster.tell(node, Event::Drain(fault == 7)),
                9 => cluster.tell(node, Event::Stop(Stop::Leave)),
                10 => cluster.kill(node),
                11 => cluster.nodes[node].kernel_accepts ^= true,
                12 => cluster.nodes[node].remote ^= true,
                _ if cluster.nodes[node].machine.is_none() => cluster.start(node, Start::Leftover),
                _ => {}
            }
            cluster.run(seconds);
        }
        cluster.run(4);
        cluster.store = Store::Answers;
        for node in 0..3 {
            (cluster.nodes[node].check, cluster.nodes[node].kernel_accepts) = (Outcome::Passed, true);
            if cluster.nodes[node].machine.is_none() {
                cluster.start(node, Start::Clean);
            }
            cluster.tell(node, Event::Drain(false));
        }
        cluster.run(10);
        prop_assert_eq!(cluster.announcers().len(), if elect { 1 } else { 3 });
        prop_assert!(cluster.nodes.iter().all(|node| node.has_address == node.announces));
    }
}
