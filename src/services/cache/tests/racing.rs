//! Three nodes that all believe they lead, with lagging watches, restarts, and writes that land late or never.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::*;
use crate::base::Family;

#[derive(Default)]
struct Store {
    services: BTreeMap<Key, Service>,
    history: Vec<(Key, Option<Service>)>,
    record: (u64, Grants),
    in_flight: Vec<Job>,
}

impl Store {
    fn set(&mut self, key: Key, service: Option<Service>) {
        let service = service.map(|service| Service { version: self.history.len() as u64 + 1, ..service });
        self.services.remove(&key);
        self.services.extend(service.clone().map(|service| (key.clone(), service)));
        self.history.push((key, service));
    }

    fn land(&mut self, job: Job) {
        if let Some(mut service) = self.services.get(&job.key).filter(|it| it.version == job.version).cloned() {
            service.assigned = job.ingress.map_or(service.assigned, |(addresses, _)| addresses);
            self.set(job.key, Some(Service { status_problem: job.problem, ..service }));
        }
    }

    fn is_sound(&self) -> bool {
        let has = |address| self.services.values().filter(move |service| service.assigned.contains(&address));
        let mut addresses = self.services.values().flat_map(|service| service.assigned.iter().copied());
        addresses.all(|address| has(address).count() == 1 || has(address).all(|it| it.requested.contains(&address)))
    }
}

struct Leader {
    cache: Cache,
    watched: usize,
    /// The allocation record as it was read, and whether the Services have been listed since.
    record: Option<((u64, Grants), bool)>,
}

impl Leader {
    fn new(settings: &Services) -> Self {
        Self { cache: Cache::new(settings, "n1", Vec::new()), watched: 0, record: None }
    }

    fn watch(&mut self, store: &Store, most: usize) {
        for (key, service) in store.history.iter().skip(self.watched).take(most) {
            self.cache.set_service(key, service.clone());
            self.watched += 1;
        }
    }

    fn step(&mut self, store: &mut Store, honours_record: bool) {
        match self.record.take() {
            None => self.record = Some((store.record.clone(), false)),
            Some((record, false)) => {
                self.watch(store, usize::MAX);
                self.cache.take_over(if honours_record { record.1.clone() } else { Grants::new() });
                self.record = Some((record, true));
            }
            Some((mut record, true)) => {
                let jobs = self.cache.jobs(2);
                if jobs.iter().any(|job| job.is_grant) {
                    if store.record.0 != record.0 {
                        return;
                    }
                    record = (record.0 + 1, self.cache.grants().clone());
                    store.record = record.clone();
                }
                store.in_flight.extend(jobs);
                self.record = Some((record, true));
            }
        }
    }
}

/// Returns the store at rest, unless an address was ever given out twice.
fn race(settings: &Services, moves: &[(u8, u8)], honours_record: bool) -> Option<Store> {
    let (mut store, mut leaders) = (Store::default(), [(); 3].map(|()| Leader::new(settings)));
    for &(kind, choice) in moves {
        let (leader, key) = (&mut leaders[usize::from(choice) % 3], Key::from(format!("x/{}", choice % 7)));
        let job = |store: &mut Store| {
            let index = usize::from(choice).checked_rem(store.in_flight.len())?;
            Some(store.in_flight.swap_remove(index))
        };
        match kind {
            0..3 => {
                let requested = Vec::from_iter((choice % 5 == 0).then(|| ip("192.0.2.2")));
                let new = Service { requested, families: vec![Family::V4], lists_ports: true, ..Service::default() };
                let service = store.services.get(&key).cloned().unwrap_or(new);
                store.set(key, Some(service));
            }
            3 => store.set(key, None),
            4..7 => leader.watch(&store, 2),
            7..15 => leader.step(&mut store, honours_record),
            15..18 => job(&mut store).into_iter().for_each(|job| store.land(job)),
            18 => drop(job(&mut store)),
            _ => *leader = Leader::new(settings),
        }
        store.is_sound().then_some(())?;
    }
    let mut last = Leader::new(settings);
    for _ in 0..30 {
        last.step(&mut store, honours_record);
        while let Some(job) = store.in_flight.pop() {
            store.land(job);
            store.is_sound().then_some(())?;
        }
        last.watch(&store, usize::MAX);
    }
    Some(store)
}

fn schedules() -> impl Iterator<Item = Vec<(u8, u8)>> {
    let (strategy, mut runner) = (prop::collection::vec((0..20_u8, any::<u8>()), 200), TestRunner::deterministic());
    (0..300).map(move |_| strategy.new_tree(&mut runner).unwrap().current())
}

#[test]
fn racing_leaders_never_give_out_an_address_twice_and_leave_none_unused() {
    let settings = settings("POOL=192.0.2.1-192.0.2.4");
    for moves in schedules() {
        let store = race(&settings, &moves, true).unwrap_or_else(|| panic!("an address is given twice: {moves:?}"));
        let used = BTreeSet::from_iter(store.services.values().flat_map(|service| &service.assigned));
        for waiting in store.services.values().filter(|service| service.assigned.is_empty()) {
            assert!(
                waiting.status_problem.is_some() && (used.len() == 4 || !waiting.requested.is_empty()),
                "{moves:?}"
            );
        }
    }
}

#[test]
fn leaders_that_forget_the_recorded_grants_are_caught() {
    let settings = settings("POOL=192.0.2.1-192.0.2.4");
    assert!(schedules().any(|moves| race(&settings, &moves, false).is_none()));
}
