use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const TIMES: BfdTimes = BfdTimes { transmit: millis(100), receive: millis(100), multiplier: 3 };

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Two sessions on a pretend wire and clock.
struct Pair {
    now: BootTime,
    ends: [Bfd; 2],
    /// Whether each end's packets arrive.
    heard: [bool; 2],
    sent: [Vec<(BootTime, Packet)>; 2],
    failures: [Vec<BootTime>; 2],
}

impl Pair {
    fn new(times: [BfdTimes; 2], seed: u64) -> Self {
        let now = BootTime::default();
        let ends = [Bfd::new(times[0], seed, now), Bfd::new(times[1], !seed, now)];
        Self { now, ends, heard: [true; 2], sent: Default::default(), failures: Default::default() }
    }

    fn up() -> Self {
        let mut pair = Self::new([TIMES; 2], 7);
        pair.run(millis(2000));
        assert_eq!(pair.states(), [State::Up; 2]);
        pair
    }

    fn states(&self) -> [State; 2] {
        self.ends.each_ref().map(Bfd::state)
    }

    fn handle(&mut self, end: usize, event: Event) {
        let mut waiting = std::collections::VecDeque::from([(end, event)]);
        while let Some((end, event)) = waiting.pop_front() {
            let mut actions = Vec::new();
            self.ends[end].handle(self.now, event, &mut actions);
            for action in actions {
                let Action::Send(packet) = action else {
                    self.failures[end].push(self.now);
                    continue;
                };
                assert_eq!(Packet::decode(&packet.encode()), Some(packet));
                assert!(!(packet.poll && packet.answer));
                assert!(packet.state == State::Up || packet.desired_transmit >= SLOW);
                self.sent[end].push((self.now, packet));
                waiting.extend(self.heard[end].then_some((1 - end, Event::Received(packet))));
            }
        }
    }

    fn run(&mut self, time: Duration) {
        let until = self.now + time;
        while let Some((due, end)) =
            (0..2).filter_map(|end| Some((self.ends[end].deadline()?, end))).min().filter(|(due, _)| *due <= until)
        {
            self.now = self.now.max(due);
            self.handle(end, Event::Timeout);
        }
        self.now = until;
    }

    fn last_sent(&self, end: usize) -> (BootTime, Packet) {
        *self.sent[end].last().unwrap()
    }

    /// The gaps between one end's packets over the next ten seconds.
    fn gaps(&mut self, end: usize) -> Vec<Duration> {
        self.sent[end].clear();
        self.run(millis(10_000));
        self.sent[end].windows(2).map(|pair| pair[1].0 - pair[0].0).collect()
    }
}

#[test]
fn a_packet_has_the_layout_of_the_rfc() {
    let packet =
        Packet { state: State::Up, poll: true, your_discriminator: 9, ..Bfd::new(TIMES, 5, <_>::default()).packet() };
    let bytes = [0x20, 0xe0, 3, 24, 0, 0, 0, 5, 0, 0, 0, 9, 0, 0x0f, 0x42, 0x40, 0, 1, 0x86, 0xa0, 0, 0, 0, 0];
    assert_eq!(packet.encode(), bytes);
    let invalid = [(0, 0x40), (1, 0xc4), (1, 0xc1), (2, 0), (3, 23), (3, 25), (7, 0), (11, 0)];
    for (index, value) in invalid {
        let mut bytes = bytes;
        bytes[index] = value;
        assert_eq!(Packet::decode(&bytes), None, "byte {index} is {value}");
    }
    assert_eq!(Packet::decode(&bytes[..23]), None);
}

#[test]
fn the_rate_rises_by_a_poll_and_is_jittered() {
    let mut pair = Pair::up();
    assert!(pair.sent[0].iter().any(|(_, packet)| packet.poll) && !pair.last_sent(0).1.poll);
    let gaps = pair.gaps(0);
    assert!(gaps.iter().all(|gap| (millis(75)..=millis(100)).contains(gap)), "{gaps:?}");
    assert!(gaps.iter().any(|gap| *gap != gaps[0]));
}

#[test]
fn the_slower_end_sets_the_rate() {
    let mut pair = Pair::new([TIMES, BfdTimes { receive: millis(400), ..TIMES }], 7);
    pair.run(millis(2000));
    assert!(pair.gaps(0).iter().all(|gap| (millis(300)..=millis(400)).contains(gap)));
}

#[test]
fn silence_fails_the_path_at_both_ends_after_the_detection_time() {
    let mut pair = Pair::up();
    let last_heard = pair.last_sent(1).0;
    pair.heard[1] = false;
    pair.run(millis(5000));
    assert_eq!(pair.failures, [[last_heard + millis(300)]; 2]);
    let (_, packet) = pair.last_sent(0);
    assert_eq!((packet.diagnostic, packet.your_discriminator), (DETECTION_TIME_EXPIRED, 0));
    assert!(pair.gaps(0).iter().all(|gap| *gap >= millis(750)));
}

#[test]
fn a_stop_is_no_failure() {
    let mut pair = Pair::up();
    pair.handle(0, Event::Stop);
    pair.run(millis(5000));
    assert_eq!(pair.states(), [State::AdminDown, State::Down]);
    assert!(pair.failures.iter().all(Vec::is_empty));
}

#[test]
fn a_packet_for_another_session_changes_nothing() {
    let mut pair = Pair::up();
    let packet = Packet { state: State::Down, your_discriminator: 12345, ..pair.last_sent(1).1 };
    pair.handle(0, Event::Received(packet));
    assert_eq!(pair.states(), [State::Up; 2]);
}

#[test]
fn a_router_that_wants_no_packets_gets_only_answers() {
    let wishes: [fn(Packet) -> Packet; 2] =
        [|packet| Packet { demand: true, ..packet }, |packet| Packet { required_receive: Duration::ZERO, ..packet }];
    for wish in wishes {
        let mut pair = Pair::up();
        pair.heard = [false; 2];
        pair.sent[0].clear();
        pair.handle(0, Event::Received(Packet { poll: true, ..wish(pair.last_sent(1).1) }));
        pair.run(millis(290));
        assert!(matches!(pair.sent[0][..], [(_, Packet { answer: true, .. })]));
    }
}

fn any_times() -> impl Strategy<Value = BfdTimes> {
    (10..2000u64, 10..2000u64, 1..6u8).prop_map(|(transmit, receive, multiplier)| BfdTimes {
        transmit: millis(transmit),
        receive: millis(receive),
        multiplier,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(5880), failure_persistence: None, ..<_>::default() })]

    #[test]
    fn after_any_loss_both_ends_come_up_and_stay_up(
        times in [any_times(), any_times()],
        seed: u64,
        faults in prop::collection::vec((any::<[bool; 2]>(), 0..3000u64), 0..12),
    ) {
        let mut pair = Pair::new(times, seed);
        for (heard, time) in faults {
            pair.heard = heard;
            pair.run(millis(time));
        }
        pair.heard = [true; 2];
        pair.run(millis(15_000));
        pair.failures = Default::default();
        pair.run(millis(15_000));
        prop_assert_eq!(pair.states(), [State::Up; 2]);
        prop_assert!(pair.failures.iter().all(Vec::is_empty));
    }
}
