//! The router's messages are written here byte by byte, and the session's are read back by the codec crate.

use std::collections::BTreeSet;

use netgauze_bgp_pkt::BgpMessage;
use netgauze_bgp_pkt::path_attribute::{MpReach, MpUnreach, PathAttributeValue as Value};
use netgauze_bgp_pkt::wire::deserializer::BgpParsingContext;
use netgauze_parse_utils::reader::SliceReader;
use netgauze_parse_utils::traits::ParseFromWithOneInput;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::config::{Attributes, Bgp, BgpPeer};

const BOTH_FAMILIES: [u8; 12] = [1, 4, 0, 1, 0, 1, 1, 4, 0, 2, 0, 1];
const FOUR_OCTET_AS: [u8; 6] = [65, 4, 0, 0, 0xfd, 0xe9];

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[0xff; 16][..], &(19 + body.len() as u16).to_be_bytes(), &[kind], body].concat()
}

/// From AS 65001, with a hold time of 90 s and the ID 192.0.2.1.
fn open_with(parameters: &[u8]) -> Vec<u8> {
    frame(1, &[&[4, 0xfd, 0xe9, 0, 90, 192, 0, 2, 1], parameters].concat())
}

fn open(capabilities: &[&[u8]]) -> Vec<u8> {
    let capabilities = capabilities.concat();
    open_with(&[&[capabilities.len() as u8 + 2, 2, capabilities.len() as u8], &capabilities[..]].concat())
}

fn usual_open() -> Vec<u8> {
    open(&[&BOTH_FAMILIES, &FOUR_OCTET_AS])
}

fn patched(mut message: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    message[at..at + bytes.len()].copy_from_slice(bytes);
    message
}

fn keepalive() -> Vec<u8> {
    frame(4, &[])
}

struct Harness {
    session: Session,
    now: BootTime,
    local: LocalAddresses,
    sent: Vec<u8>,
    attempts: Vec<BootTime>,
}

impl Harness {
    fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(change: impl FnOnce(&mut Bgp)) -> Self {
        let peer = BgpPeer { remote_as: Some(65001), ..BgpPeer::at(Some(ip("192.0.2.1")), None) };
        let mut settings =
            Bgp { local_as: 65000, router_id: None, hold_time: secs(9), graceful_restart: None, peers: vec![peer] };
        change(&mut settings);
        let (settings, now) = (settings.sessions().remove(0), BootTime::default());
        let local = LocalAddresses { address: ip("192.0.2.11"), link_v4: None, link_v6: "2001:db8::11".parse().ok() };
        Self { session: Session::new(settings, 1, now), now, local, sent: vec![], attempts: vec![] }
    }

    fn handle(&mut self, event: Event<'_>) {
        let mut actions = Vec::new();
        self.session.handle(self.now, event, &mut actions);
        for action in actions {
            match action {
                Action::Connect => self.attempts.push(self.now),
                Action::Send(bytes) => self.sent.extend(bytes),
                Action::Close => {}
            }
        }
    }

    fn wait(&mut self) {
        self.now = self.session.deadline().unwrap();
        self.handle(Event::Timeout);
    }

    fn connect(&mut self) {
        self.wait();
        self.handle(Event::Connected(self.local));
    }

    fn establish(&mut self, open: &[u8]) {
        self.connect();
        self.handle(Event::Received(&[open, &keepalive()].concat()));
        assert_eq!(self.session.state(), State::Established, "{:?}", self.session.last_fault);
    }

    fn announce(&mut self, vips: impl IntoIterator<Item = IpAddr>, attributes: Attributes) {
        let attributes = Arc::new(attributes);
        self.handle(Event::Routes(Arc::new(vips.into_iter().map(|vip| (vip, attributes.clone())).collect())));
    }

    fn messages(&self) -> Vec<BgpMessage> {
        let mut reader = SliceReader::new(&self.sent);
        let mut messages = Vec::new();
        while !reader.is_empty() {
            let start = reader.offset();
            messages.push(BgpMessage::parse(&mut reader, &mut BgpParsingContext::default()).unwrap());
            assert!(reader.offset() - start <= decode::MAX_MESSAGE);
        }
        messages
    }

    /// What a router would hold after all that was sent.
    fn table(&self) -> BTreeSet<IpAddr> {
        let mut table = BTreeSet::new();
        for message in self.messages() {
            let BgpMessage::Update(update) = message else { continue };
            table.extend(update.nlri().iter().map(|route| IpAddr::V4(route.network().address().addr())));
            for route in update.withdraw_routes() {
                assert!(table.remove(&route.network().address().addr().into()));
            }
            for attribute in update.path_attributes() {
                match attribute.value() {
                    Value::MpReach(MpReach::Ipv6Unicast { nlri, .. }) => {
                        table.extend(nlri.iter().map(|route| IpAddr::V6(route.network().address().addr())));
                    }
                    Value::MpUnreach(MpUnreach::Ipv6Unicast { nlri }) => {
                        assert!(nlri.iter().all(|route| table.remove(&route.network().address().addr().into())));
                    }
                    _ => {}
                }
            }
        }
        table
    }

    #[track_caller]
    fn assert_ended_with(&self, notification: &[u8]) {
        assert_eq!(self.session.state(), State::Idle, "expected {notification:?}");
        assert!(self.sent.ends_with(&frame(3, notification)), "{:?} is not {notification:?}", self.session.last_fault);
    }
}

#[test]
fn each_malformed_message_gets_its_own_notification() {
    let before_open: [(Vec<u8>, &[u8]); 15] = [
        (patched(usual_open(), 3, &[0]), &[1, 1]),
        (patched(usual_open(), 16, &[0x10, 1]), &[1, 2, 0x10, 1]),
        (patched(usual_open(), 16, &[0, 18]), &[1, 2, 0, 18]),
        (frame(9, &[]), &[1, 3, 9]),
        (patched(usual_open(), 19, &[3]), &[2, 1, 0, 4]),
        (patched(open(&[]), 20, &[0, 7]), &[2, 2]),
        (open(&[&[65, 4, 0, 1, 0xfd, 0xe9]]), &[2, 2]),
        (patched(usual_open(), 24, &[0; 4]), &[2, 3]),
        (open_with(&[2, 1, 0]), &[2, 4]),
        (patched(usual_open(), 22, &[0, 2]), &[2, 6]),
        (open_with(&[9, 2, 0]), &[2, 0]),
        (open(&[&[1, 9, 0]]), &[2, 0]),
        (open(&[&[65, 1, 0]]), &[2, 0]),
        (keepalive(), &[5, 1]),
        ([usual_open(), frame(2, &[0; 4])].concat(), &[5, 2]),
    ];
    for (message, notification) in before_open {
        let mut harness = Harness::new();
        harness.connect();
        harness.handle(Event::Received(&message));
        harness.assert_ended_with(notification);
    }
    let established: [(Vec<u8>, &[u8]); 4] = [
        (frame(4, &[0]), &[1, 2, 0, 20]),
        (frame(2, &[0, 9, 0, 0]), &[3, 1]),
        (frame(2, &[0, 0, 0, 1]), &[3, 1]),
        (usual_open(), &[5, 3]),
    ];
    for (message, notification) in established {
        let mut harness = Harness::new();
        harness.establish(&usual_open());
        harness.handle(Event::Received(&message));
        harness.assert_ended_with(notification);
    }
}

#[test]
fn unknown_capabilities_and_wide_parameters_are_accepted() {
    let wide = open_with(&[&[255, 255, 0, 15, 2, 0, 12], &BOTH_FAMILIES[..]].concat());
    for open in [wide, open(&[&[8, 4, 0, 1, 4, 9], &[200, 1, 0], &[1, 4, 0, 99, 0, 99], &BOTH_FAMILIES])] {
        let mut harness = Harness::new();
        harness.establish(&open);
        assert_eq!(harness.session.view().withheld, []);
    }
}

#[test]
fn only_an_internal_peer_may_not_share_the_router_id() {
    let router_id = "192.0.2.1".parse().ok();
    Harness::with(|bgp| bgp.router_id = router_id).establish(&usual_open());
    let mut harness = Harness::with(|bgp| (bgp.router_id, bgp.local_as) = (router_id, 65001));
    harness.connect();
    harness.handle(Event::Received(&usual_open()));
    harness.assert_ended_with(&[2, 3]);
}

#[test]
fn a_router_without_capabilities_gets_ipv4_and_a_wide_as_in_the_old_way() {
    let mut harness = Harness::with(|bgp| bgp.local_as = 0x0102_0304);
    harness.announce([ip("203.0.113.1"), ip("2001:db8:1::1")], Attributes::default());
    harness.establish(&open_with(&[0]));
    let (origin, as_path, next_hop) = ([0x40, 1, 1, 0], [0x40, 2, 4, 2, 1, 0x5b, 0xa0], [0x40, 3, 4, 192, 0, 2, 11]);
    let as4_path = [0xd0, 17, 0, 6, 2, 1, 1, 2, 3, 4];
    let update = [&[0, 0, 0, 28][..], &origin, &as_path, &next_hop, &as4_path, &[32, 203, 0, 113, 1]].concat();
    assert!(harness.sent.ends_with(&[frame(2, &update), frame(2, &[0; 4])].concat()));
    assert_eq!(harness.sent[20..22], [0x5b, 0xa0]);
    assert_eq!(harness.session.view().withheld, [Withheld::NotEnabled(Family::V6)]);
}

#[test]
fn a_family_without_a_next_hop_is_withheld() {
    let mut harness = Harness::new();
    harness.local.link_v6 = None;
    harness.announce([ip("203.0.113.1"), ip("2001:db8:1::1")], Attributes::default());
    harness.establish(&usual_open());
    assert_eq!(harness.table(), [ip("203.0.113.1")].into());
    assert!(
        harness.session.view().announces(ip("203.0.113.1")) && !harness.session.view().announces(ip("2001:db8:1::1"))
    );
}

#[test]
fn the_lower_hold_time_is_kept_and_enforced() {
    for (offered, agreed) in [(90, 9), (6, 6)] {
        let mut harness = Harness::new();
        harness.establish(&patched(usual_open(), 22, &[0, offered]));
        harness.sent.clear();
        while harness.session.state() == State::Established {
            let before = harness.now;
            harness.wait();
            assert!(harness.now - before <= secs(agreed) / 3);
        }
        assert_eq!(harness.now, BootTime::default() + secs(agreed));
        assert!(harness.sent.starts_with(&keepalive().repeat(2)));
        harness.assert_ended_with(&[4, 0]);
    }
}

#[test]
fn a_hold_time_of_zero_stops_the_timers() {
    let mut harness = Harness::new();
    harness.establish(&patched(usual_open(), 22, &[0, 0]));
    assert_eq!(harness.session.deadline(), None);
}

#[test]
fn retries_slow_down_and_a_stable_session_resets_them() {
    let refusal = SessionError::Transport("refused".into());
    for (error, slowest) in [(refusal, SLOWEST_RETRY), (SessionError::SameRouterId, SLOWEST_RETRY_ON_MISMATCH)] {
        let mut harness = Harness::new();
        for _ in 0..12 {
            harness.connect();
            harness.handle(Event::Failed(error.clone()));
        }
        assert!(harness.attempts[1] - harness.attempts[0] <= FIRST_RETRY);
        assert!((slowest * 3 / 4..=slowest).contains(&(harness.attempts[11] - harness.attempts[10])));
        harness.establish(&usual_open());
        harness.now = harness.now + STABLE;
        harness.handle(Event::Failed(SessionError::Closed));
        assert!(harness.session.deadline().unwrap() - harness.now <= FIRST_RETRY);
    }
}

#[test]
fn a_notification_is_described_and_not_answered() {
    let mut harness = Harness::new();
    harness.establish(&usual_open());
    harness.sent.clear();
    harness.handle(Event::Received(&frame(3, b"\x06\x02\x05back\n")));
    let words = r#"the router ended the session: shut down by its operator, saying "back\n" (error 6/2)"#;
    assert_eq!(harness.session.view().last_fault.unwrap().to_string(), words);
    assert!(harness.sent.is_empty());
}

#[test]
fn refresh_requests_that_arrive_together_get_one_answer() {
    let mut harness = Harness::new();
    harness.announce([ip("203.0.113.1"), ip("2001:db8:1::1")], Attributes::default());
    harness.establish(&usual_open());
    harness.sent.clear();
    harness.handle(Event::Received(&[frame(5, &[0, 2, 0, 1]), frame(5, &[0, 25, 0, 70])].concat().repeat(50)));
    assert_eq!((harness.table(), harness.messages().len()), ([ip("2001:db8:1::1")].into(), 1));
}

#[test]
fn a_graceful_restart_ends_when_the_routes_are_complete_or_its_time_is_up() {
    let ends_of_rib = |harness: &Harness| {
        let is_one = |message: &BgpMessage| matches!(message, BgpMessage::Update(it) if it.end_of_rib().is_some());
        harness.messages().into_iter().filter(is_one).count()
    };
    let established = |graceful_restart| {
        let mut harness = Harness::with(|bgp| (bgp.graceful_restart, bgp.hold_time) = (graceful_restart, secs(90)));
        harness.announce([ip("203.0.113.1")], Attributes::default());
        harness.establish(&usual_open());
        assert_eq!(harness.table().len(), 1);
        harness
    };
    assert_eq!(ends_of_rib(&established(None)), 2);

    let mut harness = established(Some(secs(10)));
    assert_eq!(ends_of_rib(&harness), 0);
    harness.handle(Event::Complete);
    harness.handle(Event::Complete);
    assert_eq!(ends_of_rib(&harness), 2);

    let mut harness = established(Some(secs(10)));
    let opened = harness.now;
    harness.wait();
    assert_eq!((harness.now - opened, ends_of_rib(&harness)), (secs(10), 2));
}

#[test]
fn only_a_graceful_restart_closes_without_a_notification() {
    for (graceful, ending, silent) in
        [(true, Ending::Restart, true), (true, Ending::Shutdown, false), (false, Ending::Restart, false)]
    {
        let mut harness = Harness::with(|bgp| bgp.graceful_restart = graceful.then_some(secs(30)));
        harness.establish(&usual_open());
        harness.sent.clear();
        harness.handle(Event::Stop(ending));
        assert_eq!(harness.sent, if silent { vec![] } else { frame(3, &[6, 2]) });
        assert_eq!(harness.session.deadline(), None);
    }
}

#[test]
fn many_routes_with_the_largest_attributes_fit_their_messages() {
    let v4 = (0..2000).map(|number| IpAddr::from(Ipv4Addr::from_bits(10 << 24 | number)));
    let v6 = (0..2000).map(|number| IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, number]));
    let vips = BTreeSet::from_iter(v4.chain(v6));
    let attributes = Attributes {
        communities: (0..Attributes::MAX_COMMUNITIES as u32).collect(),
        large_communities: (0..Attributes::MAX_COMMUNITIES as u32).map(|number| [number; 3]).collect(),
        prepend: Attributes::MAX_PREPEND,
        med: Some(1),
        local_preference: None,
    };
    let mut harness = Harness::new();
    harness.establish(&usual_open());
    harness.announce(vips.clone(), attributes);
    assert_eq!(harness.table(), vips);
    assert!(harness.messages().len() < 25);
    harness.announce([], Attributes::default());
    assert_eq!(harness.table(), [].into());
}

fn any_vips() -> impl Strategy<Value = BTreeSet<IpAddr>> {
    let vip = (any::<bool>(), 1..8u8)
        .prop_map(|(v4, last)| if v4 { ip(&format!("203.0.113.{last}")) } else { ip(&format!("2001:db8::{last}")) });
    prop::collection::btree_set(vip, 0..8)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4271), failure_persistence: None, ..<_>::default() })]

    #[test]
    fn the_router_always_ends_with_what_is_announced(steps in prop::collection::vec((any_vips(), any::<bool>()), 1..12)) {
        let mut harness = Harness::new();
        harness.establish(&usual_open());
        for (vips, session_lost) in steps {
            if session_lost {
                harness.handle(Event::Failed(SessionError::Closed));
                harness.sent.clear();
            }
            harness.announce(vips.clone(), Attributes::default());
            if session_lost {
                harness.establish(&usual_open());
            }
            prop_assert_eq!(harness.table(), vips);
        }
    }

    #[test]
    fn where_a_damaged_stream_is_cut_makes_no_difference(
        damage in prop::collection::vec((0..130usize, any::<u8>()), 0..3),
        piece in 1..40usize,
    ) {
        let mut stream = [usual_open(), keepalive(), frame(2, &[0, 0, 0, 1, 7, 8]), keepalive(), keepalive()].concat();
        for (at, byte) in damage {
            stream[at] = byte;
        }
        let [whole, cut] = [stream.len(), piece].map(|piece| {
            let mut harness = Harness::new();
            harness.connect();
            stream.chunks(piece).for_each(|bytes| harness.handle(Event::Received(bytes)));
            (harness.session.view(), harness.sent)
        });
        prop_assert_eq!(whole, cut);
    }
}
