//! Turns a seed into a cluster and a sequence of faults.

use std::env;
use std::ops::Range;
use std::time::Duration;

use crate::checker::HEALS_WITHIN;
use crate::election::assign::Eligible;
use crate::fault::{ActionKind, Fault};
use crate::one_way::{lasting_loss, one_way_fault, one_way_fault_among_others};
use crate::random::Random;
use crate::runs::assert_no_seed_fails;
use crate::world::{MS, SECOND, World, service};

const USUAL_SEEDS: Range<u64> = 0..300;
const KINDS: usize = 20;
const ENDPOINTS_CHANGE: usize = 16;
const KINDS_IN_PINNED_RUNS: usize = 17;

/// One fault of this kind, and what repairs it.
fn random_fault(kind: usize, random: &mut Random, hosts: usize, services: usize) -> (Fault, Option<Fault>) {
    let (host, number) = (random.below(hosts), random.below(services + 3));
    match kind {
        0 => (Fault::Stop(host), Some(Fault::Start(host))),
        1 => (Fault::Kill(host), Some(Fault::Start(host))),
        2 => (Fault::PowerOff(host), Some(Fault::Start(host))),
        3 | 4 => (Fault::Stall(host, random.span(20 * MS..10 * SECOND)), None),
        5 => (Fault::Carrier(host, false), Some(Fault::Carrier(host, true))),
        6 => (Fault::Api(host, false), Some(Fault::Api(host, true))),
        7 => (Fault::BlockUdp(host, true), Some(Fault::BlockUdp(host, false))),
        8 => (Fault::Side(host, random.pick(&[1, 1, 2])), Some(Fault::Side(host, 0))),
        9 => (Fault::Deaf(host, true), Some(Fault::Deaf(host, false))),
        10 => (Fault::FrameLoss(random.within(1..50)), Some(Fault::FrameLoss(0))),
        11 => (Fault::Datagrams(random.within(0..60), random.span(MS..SECOND)), Some(Fault::Datagrams(0, 0))),
        12 => (Fault::Drain(host, true), Some(Fault::Drain(host, false))),
        13 => (Fault::Rebalance(host), None),
        14 => (Fault::Service(number, random.percent(50).then_some(Eligible::AnyNode)), None),
        15 => (Fault::BlockInboundUdp(host, true), Some(Fault::BlockInboundUdp(host, false))),
        17 => (Fault::Unheard(host, true), Some(Fault::Unheard(host, false))),
        18 => {
            let percent = random.pick(&[30, 100]);
            let addresses = (0..services).filter(|_| random.percent(percent)).map(service).collect();
            (Fault::Filter(host, addresses), Some(Fault::Filter(host, [].into())))
        }
        19 => {
            let to = random.percent(70).then(|| random.below(hosts));
            (Fault::Move { on: host, address: service(number), to }, None)
        }
        _ => {
            let names = (0..hosts).filter(|_| random.percent(40)).map(|host| format!("n{host}").into()).collect();
            (Fault::Service(number, Some(Eligible::Only(names))), None)
        }
    }
}

/// Faults that make an action late, or have the kernel refuse it for a while, with the times at which they come.
fn failing_actions(mut random: Random, hosts: usize) -> Vec<(u64, Fault)> {
    let mut steps = Vec::new();
    for _ in 0..random.within(1..4) {
        let (host, at) = (random.below(hosts), random.within(0..10 * SECOND));
        let span = if random.percent(50) { random.span(10 * MS..2 * SECOND) } else { random.within(MS..9 * SECOND) };
        let temporarily = |fault: fn(usize, bool) -> Fault| [(at, fault(host, true)), (at + span, fault(host, false))];
        match random.below(5) {
            0 => steps.extend(temporarily(Fault::RefuseAddresses)),
            1 => steps.extend(temporarily(Fault::FailRelease)),
            kind => {
                let kind = [ActionKind::Take, ActionKind::Refresh, ActionKind::Packet][kind - 2];
                steps.push((at, Fault::StallBefore(host, kind, span)));
            }
        }
        // A drain gives the nodes addresses to release and to take.
        let drained = if random.percent(50) { host } else { random.below(hosts) };
        steps.extend([(at, Fault::Drain(drained, true)), (at + span, Fault::Drain(drained, false))]);
    }
    steps
}

/// Adds a few of the first `kinds` kinds of fault to `steps`, so that they overlap at random, and plays them all.
fn passing_faults(world: &mut World, mut random: Random, kinds: usize, mut steps: Vec<(u64, Fault)>) {
    let (hosts, services) = (world.hosts.len(), world.services.len());
    let kinds: Vec<_> = (0..random.within(1..6)).map(|_| random.below(kinds)).collect();
    let mut at = random.within(0..4 * SECOND);
    for _ in 0..random.within(1..14) {
        at += random.span(200..6 * SECOND);
        let (fault, repair) = random_fault(random.pick(&kinds), &mut random, hosts, services);
        steps.push((at, fault));
        steps.extend(repair.map(|repair| (at + random.span(10 * MS..12 * SECOND), repair)));
    }
    steps.sort_by_key(|(at, _)| *at);
    let start = world.now;
    for (at, fault) in steps {
        world.run_for((start + at).saturating_sub(world.now));
        world.inject(fault);
    }
    let is_at_rest = |world: &World| {
        world
            .hosts
            .iter()
            .all(|host| host.stalled_until <= world.now && host.daemon.as_ref().is_none_or(|it| !it.stopping))
    };
    world.run_until(100 * MS, 20 * SECOND, is_at_rest);
    // Some nodes may stay away for good.
    let survivor = random.below(hosts);
    for host in 0..hosts {
        let is_lost = host != survivor && random.percent(15);
        world.inject(if is_lost { random.pick(&[Fault::Kill, Fault::PowerOff])(host) } else { Fault::Start(host) });
    }
}

/// Only what P4 says must disturb nothing.
fn harmless_faults(world: &mut World, mut random: Random) {
    world.settle();
    world.checker.steady = true;
    let hosts = world.hosts.len();
    for _ in 0..random.within(1..12) {
        let host = random.below(hosts);
        match random.below(5) {
            0 => (0..hosts).for_each(|host| world.inject(Fault::Api(host, false))),
            1 => world.inject(Fault::Api(host, random.percent(50))),
            2 => world.inject(Fault::BlockUdp(host, random.percent(50))),
            // Two stalls in a row would make a longer one.
            _ if world.hosts[host].stalled_until + 100 * MS > world.now => {}
            _ => world.inject(Fault::Stall(host, random.span(20 * MS..3 * SECOND))),
        }
        world.run_for(random.span(MS..6 * SECOND));
    }
    (0..hosts).for_each(|host| world.inject(Fault::Api(host, true)));
    (0..hosts).for_each(|host| world.inject(Fault::BlockUdp(host, false)));
}

/// Some nodes have no peer UDP and most addresses are for a few nodes only, from before the other faults until after them.
fn firewall(world: &mut World, mut random: Random, steps: Vec<(u64, Fault)>) {
    let (hosts, services, percent) = (world.hosts.len(), world.services.len(), random.pick(&[50, 100]));
    let blocked = Vec::from_iter((0..hosts).filter(|_| random.percent(percent)));
    blocked.iter().for_each(|host| world.inject(Fault::BlockUdp(*host, true)));
    world.run_for(random.within(0..9 * SECOND));
    for _ in 0..services {
        world.inject(random_fault(ENDPOINTS_CHANGE, &mut random, hosts, services).0);
    }
    passing_faults(world, random, KINDS, steps);
    world.rest_until(World::misplaced);
    blocked.iter().for_each(|host| world.inject(Fault::BlockUdp(*host, false)));
}

/// Each side serves every address until the link heals, with or without UDP.
fn partition(world: &mut World, mut random: Random) {
    world.settle();
    let hosts = world.hosts.len();
    (0..hosts).for_each(|host| world.inject(Fault::Side(host, random.pick(&[0, 1]))));
    let sides = Vec::from_iter([0, 1].into_iter().filter(|side| world.hosts.iter().any(|host| host.side == *side)));
    // A node that hears nothing at all, not even its gateway, waits before it announces.
    let (allowed, longest) =
        if world.has_gateway && world.is_silent { (24 * SECOND, 26 * SECOND) } else { (8 * SECOND, 12 * SECOND) };
    world.check_outages(&sides, 50 * MS, random.span(50 * MS..longest), |_| allowed);
    let blocks_udp = random.percent(30);
    (0..hosts).for_each(|host| world.inject(Fault::BlockUdp(host, blocks_udp)));
    (0..hosts).for_each(|host| world.inject(Fault::Side(host, 0)));
    world.run_for(HEALS_WITHIN);
    if let Some(address) = world.held_twice() {
        world.fail(format!("P2: two nodes still hold {address} a second after the partition"));
    }
    (0..hosts).for_each(|host| world.inject(Fault::BlockUdp(host, false)));
}

/// Starts the cluster that `seed` picks.
fn start(seed: u64, explained: bool, choose_link: impl Fn(&mut World)) -> World {
    let mut random = Random::new(!seed);
    let (hosts, services) = (1 + random.below(7), random.span(1..200) as usize);
    let mut world = World::new(hosts, services, seed);
    choose_link(&mut world);
    world.hosts.iter_mut().for_each(|host| host.drops_echoes = seed.is_multiple_of(5));
    world.timeline = explained.then(|| vec![format!("seed {seed}: {hosts} nodes and {services} addresses")]);
    world.logs_packets = explained && env::var_os("SIM_PACKETS").is_some();
    for host in 0..hosts {
        world.inject(Fault::Start(host));
        world.run_for(random.span(10..SECOND));
    }
    world
}

/// The faults have their own random numbers, so that a change to the rules leaves a seed's faults as they were.
fn play(seed: u64, explained: bool) -> World {
    let mut random = Random::new(seed.rotate_left(32));
    let (has_gateway, is_silent) = (random.percent(60), random.percent(50));
    let story = random.below(16);
    // The other stories check that addresses stay where they are.
    let rebalance_after = (story >= 8 && seed.is_multiple_of(4)).then(|| Duration::from_millis(seed % 2000));
    let mut world = start(seed, explained, |world| {
        (world.has_gateway, world.is_silent, world.rebalance_after) = (has_gateway, is_silent, rebalance_after);
    });
    let late_actions = failing_actions(Random::new(seed.rotate_left(16) ^ 1), world.hosts.len());
    match story {
        0 | 1 => harmless_faults(&mut world, random),
        2 | 3 => partition(&mut world, random),
        4 | 5 => one_way_fault(&mut world, random),
        6 => lasting_loss(&mut world, random),
        7 => one_way_fault_among_others(&mut world, random, |world, random| {
            passing_faults(world, random, KINDS, Vec::new())
        }),
        8..11 => passing_faults(&mut world, random, KINDS, late_actions),
        11 => firewall(&mut world, random, late_actions),
        12 => firewall(&mut world, random, Vec::new()),
        _ => passing_faults(&mut world, random, KINDS, Vec::new()),
    }
    world.settle();
    world
}

/// Replays runs that once broke a promise. Each is the seed of a cluster, and that of its faults.
#[track_caller]
fn assert_kept(runs: &[(u64, u64)]) {
    for &(seed, faults) in runs {
        let mut world = start(seed, false, |_| {});
        passing_faults(&mut world, Random::new(faults), KINDS_IN_PINNED_RUNS, Vec::new());
        world.settle();
        assert_eq!(world.checker.broken, None, "seed {seed}");
    }
}

#[test]
fn no_seed_breaks_a_promise() {
    let explain = |seed| play(seed, true).timeline.unwrap_or_default();
    assert_no_seed_fails(USUAL_SEEDS, |seed| play(seed, false).checker.broken, explain);
}

/// In each, a former leader still holds an address, unknown to the table, when that address is assigned again.
#[test]
fn an_address_that_a_former_leader_still_holds_is_not_assigned() {
    assert_kept(&[
        (61602, 0x632c3b95f0dd82fd),
        (89014, 0xa2dc6d6692fe694e),
        (92828, 0xef4d2fa81da65927),
        (105152, 0xe0b3dfb6f68e79b8),
        (138692, 0xbbcd5c6efe619629),
        (147329, 0x6a7f33ef0d539229),
        (175524, 0x2ced139c44433baa),
        (180996, 0x1f2bdd3603265ab5),
        (187948, 0xc8b048ae5eff3831),
    ]);
}

/// In each, a Service changes while its member is overdue, and the member is back before the next liveness check.
#[test]
fn a_change_during_a_brief_silence_is_not_forgotten() {
    assert_kept(&[(200067, 0xa516631cd691329c), (461237, 0x35f11dc384afe13d)]);
}

/// The leader becomes isolated just after it has sent a presence. If the link swapped the two beacons, a member would
/// not know that the leader is deaf, and would release the addresses that it announces.
#[test]
fn a_deaf_leaders_last_presence_does_not_overtake_its_isolated_beacon() {
    assert_eq!(play(24123, false).checker.broken, None);
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in 0..5 {
        assert_eq!(play(seed, true).timeline, play(seed, true).timeline);
    }
}
