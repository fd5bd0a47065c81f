//! Random faults, one after another, under a flood and on a busy machine. No promise may break, the VIP may move only
//! when its holder is hit, and the daemon on `a`, which is never restarted, may not grow.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, hint, thread};

use ipnet::IpNet;

use crate::lab::*;

#[test]
fn a_few_random_faults_break_no_promise() {
    soak(Soak { labs: 4, faults_in_each: 6, busy_threads: 1, busy_niceness: 0, seed: 1 });
}

#[test]
#[ignore = "keeps two cores busy for about three minutes"]
fn five_hundred_random_faults_break_no_promise() {
    let seed = env::var("LAB_SEED").map_or(1, |seed| seed.parse().expect("LAB_SEED must be a number"));
    soak(Soak { labs: 10, faults_in_each: 50, busy_threads: 2, busy_niceness: DAEMON_NICENESS, seed });
}

struct Soak {
    labs: u64,
    faults_in_each: u32,
    busy_threads: usize,
    /// Threads that rank with the daemons would starve any other test.
    busy_niceness: i32,
    seed: u64,
}

fn soak(soak: Soak) {
    let done = AtomicBool::new(false);
    let failures = thread::scope(|scope| {
        for _ in 0..soak.busy_threads {
            scope.spawn(|| {
                // Where this is refused, so is the daemons' priority.
                rustix::process::setpriority_process(None, soak.busy_niceness).ok();
                while !done.load(Ordering::Relaxed) {
                    hint::black_box(());
                }
            });
        }
        let start = |number| scope.spawn(move || Run::start(number, soak.seed).endure(soak.faults_in_each));
        let labs: Vec<_> = (0..soak.labs).map(start).collect();
        let failures = labs.into_iter().filter_map(|lab| lab.join().err()).count();
        done.store(true, Ordering::Relaxed);
        failures
    });
    assert_eq!(failures, 0, "labs failed with LAB_SEED={}", soak.seed);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Restart,
    Kill,
    PowerLoss,
    Freeze,
    Stall,
    CarrierLoss,
    Partition,
    Move,
    VipDeleted,
    UdpDropped,
}

struct Run {
    _flood: Ticker,
    lab: Lab,
    number: u64,
    quorum: bool,
    random: Random,
}

impl Run {
    /// The lab's number picks its settings.
    fn start(number: u64, seed: u64) -> Self {
        let plan = Lab::with_nodes(["a", "b", "c"]);
        let quorum = number % 4 == 1;
        let lab = match number % 4 {
            1 => plan.quorum(),
            2 => plan.vips([VIP, VIP6]),
            3 => plan.vips([VIP6]).peers(),
            _ => plan,
        }
        .start();
        let mut random = Random::seeded(seed << 8 | number);
        Self { _flood: flood(&lab, Random::seeded(random.below(u64::MAX))), lab, number, quorum, random }
    }

    fn endure(mut self, faults: u32) {
        let veteran = self.lab.node("a").daemon();
        let usage = || (veteran.memory_kib("Anonymous"), veteran.descriptors());
        let (mut warm, mut moves) = (usage(), 0);
        let (mut holder, mut calm_since) = (self.lab.settle(), Instant::now());
        for count in 0..faults {
            if count == faults.div_ceil(5) {
                warm = usage();
            }
            self.lab.assert_held_since(&holder, calm_since);
            let successor = self.inflict_one(&holder);
            moves += u32::from(successor != holder);
            (holder, calm_since) = (successor, Instant::now());
            assert_eq!(self.lab.settle(), holder);
            self.lab.assert_clients_reach(&holder);
            self.lab.assert_holder_stays_for(&holder, secs(1) + self.random.time_below(secs(1)));
        }
        self.lab.assert_frame_budget_kept();

        let ((warm_kib, warm_descriptors), (kib, descriptors)) = (warm, usage());
        println!(
            "lab {}: {faults} faults, {moves} moves; a went from {warm_kib} to {kib} KiB, \
             and from {warm_descriptors} to {descriptors} descriptors",
            self.number
        );
        assert!(veteran.is_running() && kib <= warm_kib + 256 && descriptors <= warm_descriptors);
    }

    /// Inflicts a fault, mends it, and returns the holder.
    fn inflict_one(&mut self, holder: &Host) -> Host {
        let (fault, victim) = self.choose(holder);
        let (lab, start, hits_holder) = (&self.lab, Instant::now(), &victim == holder);
        let a_while = self.random.time_below(millis(2500));
        lab.note(format!("* next: {fault:?} for {victim}"));

        // While the fault lasts: the holder is replaced, or a standby's trouble changes nothing.
        let outlast = || {
            if hits_holder {
                return lab.wait_for_holder_other_than(holder);
            }
            thread::sleep(a_while);
            holder.clone()
        };
        let mut successor = holder.clone();
        match fault {
            Fault::Restart | Fault::Kill => {
                if fault == Fault::Kill {
                    victim.kill()
                } else {
                    assert!(victim.terminate().success())
                }
                successor = outlast();
                victim.start();
            }
            Fault::PowerLoss => {
                victim.power_off();
                successor = outlast();
                victim.power_on();
                victim.start();
            }
            Fault::Freeze => {
                victim.freeze();
                successor = outlast();
                victim.thaw();
            }
            Fault::CarrierLoss => {
                victim.lose_carrier();
                successor = outlast();
                victim.regain_carrier();
            }
            Fault::Partition if self.quorum => {
                lab.partition([&victim], &lab.nodes_other_than(&victim));
                successor = outlast();
                lab.heal();
            }
            Fault::Partition => return self.split_and_heal(&victim, a_while),
            Fault::Stall => {
                victim.freeze();
                thread::sleep(a_while);
                victim.thaw();
            }
            Fault::UdpDropped => {
                lab.drop_udp();
                thread::sleep(a_while);
                lab.heal();
            }
            Fault::Move => {
                victim.vipd(["move"]).expect_success();
                successor = lab.wait_for_holder_other_than(holder);
            }
            Fault::VipDeleted => {
                // Not `flush`, which goes on deleting for as long as vipd restores.
                holder.ip(&format!("address del {} dev eth0", IpNet::from(lab.vips()[0])));
                lab.wait_until_held_by(holder);
            }
        }
        lab.assert_never_two_answerers_since(start);
        if &successor == holder && fault != Fault::VipDeleted {
            lab.assert_held_since(holder, start);
        }
        successor
    }

    /// Without a quorum each side has a holder, until the partition heals.
    fn split_and_heal(&self, victim: &Host, lasting: Duration) -> Host {
        let lab = &self.lab;
        let holder = lab.wait_for_holder();
        lab.partition([victim], &lab.nodes_other_than(victim));
        wait_until("each side has a holder", || lab.answerers(lab.vips()[0]).len() == 2);
        thread::sleep(lasting);
        lab.heal();
        lab.wait_until_held_by(&holder);
        holder
    }

    /// Half the faults hit the holder.
    fn choose(&mut self, holder: &Host) -> (Fault, Host) {
        use Fault::*;
        loop {
            let faults =
                [Restart, Kill, PowerLoss, Freeze, Stall, CarrierLoss, Partition, Move, VipDeleted, UdpDropped];
            let (fault, standby) = (self.random.pick(&faults), self.random.pick(&self.lab.nodes_other_than(holder)));
            let victim = self.random.pick(&[holder.clone(), standby]);
            let ends_the_veteran = victim.name() == "a" && matches!(fault, Restart | Kill | PowerLoss);
            // Votes travel by UDP.
            if !(ends_the_veteran || (self.quorum && fault == UdpDropped)) {
                return (fault, victim);
            }
        }
    }
}

/// The client sends 500 ARP frames and 500 junk datagrams a second, until the ticker is dropped or has sent 600,000.
fn flood(lab: &Lab, mut random: Random) -> Ticker {
    const PEER_PORT: u16 = 7446;
    let (mac, address) = (lab.client().mac(), lab.client().address());
    let wire = PacketSocket::on_link(lab.client(), "eth0");
    let socket = lab.client().enter(|| UdpSocket::bind("[::]:0")).unwrap();
    socket.set_nonblocking(true).unwrap();
    // Datagrams from further away would be refused unread.
    socket.set_ttl(255).unwrap();
    socket2::SockRef::from(&socket).set_unicast_hops_v6(255).unwrap();
    let nodes: Vec<_> = lab.nodes().iter().flat_map(|node| [node.address(), node.address6()]).collect();

    let mut pairs = 0..300_000;
    Ticker::start(millis(20), move || {
        for _ in pairs.by_ref().take(10) {
            let other_host = ipv4(101 + random.below(100) as u8);
            let question = Frame::question(mac, address, random.pick(&[VIP, other_host]));
            wire.send(&[question, random.junk(40)].concat());
            socket.send_to(&random.junk(300), (random.pick(&nodes), PEER_PORT)).ok();
        }
    })
}
