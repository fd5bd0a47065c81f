use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::endpoint::{Endpoint, Origin, Outcome};
use super::keys::Key;
use super::rejection::{Rejection, Rejections};
use crate::base::{BootTime, Mac};
use crate::election::{Datagram, MAX_PEERS, Node, Stamp};
use crate::wire::marker::Marker;

const NOW: BootTime = BootTime::from_nanos(0);

fn address(host: u8) -> IpAddr {
    Ipv4Addr::new(192, 0, 2, host).into()
}

/// One node's endpoint. Each datagram is known by its stamp.
struct Host {
    me: Node,
    keys: Vec<Key>,
    endpoint: Endpoint,
}

impl Host {
    fn new(host: u8, keys: &[&str]) -> Self {
        Self {
            me: Node { address: address(host), mac: Mac([2, 0, 0, 0, 0, host]) },
            keys: keys.iter().map(|key| Key::new(key.as_bytes(), false)).collect(),
            endpoint: Endpoint::new(address(100), &format!("node-{host}"), &[]),
        }
    }

    fn restart(&mut self) {
        self.endpoint = Endpoint::new(address(100), "restarted", &[]);
    }

    fn send(&mut self, to: &Self, stamp: u64) -> Vec<u8> {
        let message = Marker::decode(&[&b"vd\x01"[..], &[0; 21]].concat()).unwrap().message;
        let heartbeat = Duration::from_millis(100);
        let datagram = Datagram { message, heartbeat, stamp: Stamp(stamp), echo: None, ballot: None };
        self.endpoint.seal(&self.keys, self.me, to.me.address, datagram, NOW).to_vec()
    }

    fn hear(&mut self, from: &Self, bytes: &[u8]) -> Outcome {
        self.hear_with_ttl(from, bytes, 255)
    }

    fn hear_with_ttl(&mut self, from: &Self, bytes: &[u8], ttl: u8) -> Outcome {
        self.endpoint.open(&self.keys, self.me, Origin { address: from.me.address, hop_limit: Some(ttl) }, bytes, NOW)
    }
}

/// Sends one datagram, and carries replies until it is accepted. Returns all that crossed the wire.
fn deliver(from: &mut Host, to: &mut Host, stamp: u64) -> Vec<Vec<u8>> {
    let mut wire = vec![from.send(to, stamp)];
    loop {
        let bytes = wire.last().unwrap();
        match if wire.len() % 2 == 1 { to.hear(from, bytes) } else { from.hear(to, bytes) } {
            Outcome::Reply(reply) if wire.len() < 9 => wire.push(reply.to_vec()),
            Outcome::Accepted(node, datagram) if (node, datagram.stamp) == (from.me, Stamp(stamp)) => return wire,
            verdict => panic!("{verdict:?} after {} datagrams", wire.len()),
        }
    }
}

fn refusal(from: &mut Host, to: &mut Host) -> Option<Rejection> {
    let bytes = from.send(to, 1);
    if let Outcome::Refused(reason) = to.hear(from, &bytes) { Some(reason) } else { None }
}

fn keyed_pair() -> (Host, Host) {
    (Host::new(1, &["key"]), Host::new(2, &["key"]))
}

#[test]
fn without_a_key_the_first_datagram_is_accepted_but_only_from_the_link() {
    let (mut a, mut b) = (Host::new(1, &[]), Host::new(2, &[]));
    let wire = deliver(&mut a, &mut b, 1);
    assert_eq!(wire.len(), 1);
    assert_eq!(b.endpoint.names().collect::<Vec<_>>(), [(a.me.address, "node-1")]);
    assert!(matches!(b.hear_with_ttl(&a, &wire[0], 254), Outcome::Refused(Rejection::NotOnLink)));
}

#[test]
fn with_a_key_the_first_exchange_takes_three_datagrams_and_settles_both_ways() {
    let (mut a, mut b) = keyed_pair();
    assert_eq!(deliver(&mut a, &mut b, 1).len(), 3);
    assert_eq!(deliver(&mut b, &mut a, 2).len(), 1);
    let routed = a.send(&b, 3);
    assert!(matches!(b.hear_with_ttl(&a, &routed, 60), Outcome::Accepted(..)));
}

#[test]
fn either_end_may_restart() {
    let (mut a, mut b) = keyed_pair();
    deliver(&mut a, &mut b, 1);
    a.restart();
    assert_eq!(deliver(&mut a, &mut b, 2).len(), 3);
    b.restart();
    assert_eq!(deliver(&mut a, &mut b, 3).len(), 3);
}

#[test]
fn a_recording_is_useless_later_after_restarts_and_elsewhere() {
    let ((mut a, mut b), mut c) = (keyed_pair(), Host::new(3, &["key"]));
    deliver(&mut a, &mut c, 1);
    let recording = [deliver(&mut a, &mut b, 2), deliver(&mut a, &mut b, 3)].concat();
    let assert_useless = |from: &Host, to: &mut Host| {
        assert!(recording.iter().all(|bytes| !matches!(to.hear(from, bytes), Outcome::Accepted(..))));
    };
    assert_useless(&a, &mut b);
    assert_useless(&a, &mut c);
    assert_useless(&b, &mut a);
    a.restart();
    deliver(&mut a, &mut b, 4);
    assert_useless(&a, &mut b);
    assert_eq!(deliver(&mut a, &mut b, 5).len(), 1, "the replay disturbed the live session");
    b.restart();
    assert_useless(&a, &mut b);
}

#[test]
fn no_bit_of_a_signed_datagram_can_be_changed() {
    let (mut a, mut b) = keyed_pair();
    deliver(&mut a, &mut b, 1);
    let good = a.send(&b, 2);
    for bit in 0..good.len() * 8 {
        let mut bad = good.clone();
        bad[bit / 8] ^= 1 << (bit % 8);
        assert!(matches!(b.hear(&a, &bad), Outcome::Dropped | Outcome::Refused(_)), "bit {bit}");
    }
    assert!(matches!(b.hear(&a, &good), Outcome::Accepted(..)));
}

#[test]
fn neighbouring_steps_of_a_rotation_understand_each_other() {
    let steps: [&[&str]; 4] = [&["old"], &["old", "new"], &["new", "old"], &["new"]];
    for pair in steps.windows(2) {
        let (mut a, mut b) = (Host::new(1, pair[0]), Host::new(2, pair[1]));
        assert_eq!((deliver(&mut a, &mut b, 1).len(), deliver(&mut b, &mut a, 2).len()), (3, 1));
    }
}

#[test]
fn each_refusal_has_its_reason() {
    let (mut keyed, mut other, mut bare) = (Host::new(1, &["key"]), Host::new(2, &["other"]), Host::new(3, &[]));
    assert_eq!(refusal(&mut other, &mut keyed), Some(Rejection::WrongKey));
    assert_eq!(refusal(&mut bare, &mut keyed), Some(Rejection::PeerHasNoKey));
    assert_eq!(refusal(&mut keyed, &mut bare), Some(Rejection::NoKeyHere));
    bare.endpoint = Endpoint::new(address(100), "bare", &[address(1), address(3)]);
    assert_eq!(refusal(&mut Host::new(4, &[]), &mut bare), Some(Rejection::NotListed));
}

#[test]
fn a_crowd_of_senders_takes_bounded_room_and_is_forgotten() {
    let (mut b, mut rejections) = (Host::new(255, &[]), Rejections::default());
    for host in 1..255 {
        deliver(&mut Host::new(host, &[]), &mut b, 1);
        rejections.record(address(host), Rejection::WrongKey, NOW);
    }
    assert_eq!((b.endpoint.names().count(), rejections.current(NOW).len()), (MAX_PEERS, MAX_PEERS));
    assert_eq!(rejections.current(NOW + Duration::from_secs(10)), []);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// The network may deliver anything that was ever sent, in any order and any number of times.
    #[test]
    fn nothing_is_accepted_twice_and_the_next_exchange_always_settles(
        steps in prop::collection::vec((0..12u8, any::<bool>(), any::<prop::sample::Index>()), 0..80),
    ) {
        let (mut a, mut b) = keyed_pair();
        let (mut wire, mut accepted) = (Vec::<(bool, Vec<u8>)>::new(), Vec::new());
        for (stamp, (step, from_a, pick)) in (0..).zip(steps) {
            let (sender, receiver) = if from_a { (&mut a, &mut b) } else { (&mut b, &mut a) };
            match step {
                0 => sender.restart(),
                1..4 => wire.push((from_a, sender.send(receiver, stamp))),
                _ if wire.is_empty() => {}
                _ => {
                    let (from_a, bytes) = if step < 8 { pick.get(&wire) } else { wire.last().unwrap() }.clone();
                    match if from_a { b.hear(&a, &bytes) } else { a.hear(&b, &bytes) } {
                        Outcome::Reply(reply) => wire.push((!from_a, reply.to_vec())),
                        Outcome::Accepted(..) => {
                            prop_assert!(!accepted.contains(&bytes));
                            accepted.push(bytes);
                        }
                        _ => {}
                    }
                }
            }
        }
        prop_assert!(deliver(&mut a, &mut b, 1000).len() <= 3);
    }
}

#[test]
fn the_next_key_signs_only_for_a_peer_that_signs_with_it() {
    let (mut rotating, mut late, mut restarted) =
        (Host::new(1, &["old"]), Host::new(2, &["old"]), Host::new(3, &["new"]));
    rotating.keys.push(Key::new(b"new", true));
    for peer in [&mut restarted, &mut late] {
        deliver(peer, &mut rotating, 1);
        deliver(&mut rotating, peer, 2);
    }
    deliver(&mut rotating, &mut restarted, 3);
}

#[test]
fn a_sender_learns_of_a_key_mismatch_from_a_notice_that_gets_no_answer() {
    for (own, other, learnt) in [
        (&["one"][..], &["two"][..], Rejection::WrongKey),
        (&["one"], &[], Rejection::PeerHasNoKey),
        (&[], &["two"], Rejection::NoKeyHere),
    ] {
        let (mut sender, mut receiver) = (Host::new(1, own), Host::new(2, other));
        let notice = |from: &Host, to: &mut Host, bytes: &[u8], ttl| {
            let Outcome::Refused(reason) = to.hear(from, bytes) else { panic!("it was not refused") };
            let origin = Origin { address: from.me.address, hop_limit: Some(ttl) };
            (reason, to.endpoint.notice_of(reason, to.me, origin, bytes))
        };
        let bytes = sender.send(&receiver, 1);
        assert!(notice(&sender, &mut receiver, &bytes, 254).1.is_none());
        let sent = notice(&sender, &mut receiver, &bytes, 255).1.unwrap();
        assert!(matches!(notice(&receiver, &mut sender, &sent, 255), (reason, None) if reason == learnt));
    }
    let mut rejections = Rejections::default();
    let mut is_due = |millis| rejections.record(address(1), Rejection::WrongKey, NOW + Duration::from_millis(millis));
    assert_eq!([0, 100, 499, 500, 600].map(&mut is_due), [true, false, false, true, false]);
}
