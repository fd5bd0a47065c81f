use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option, sample};

use super::datagram::{self, Digests, Envelope, OtherMacs, Proof};
use super::echo;
use super::frame::{self, Kind, Parsed};
use super::marker::{Extension, GroupId, Marker};
use crate::base::Mac;
use crate::election::{
    Ballot, Datagram, LinkReport, LinkSet, Message, Node, Note, Readiness, Report, Role, Shortfall, Stamp, Tag, Ticket,
};

pub const MAC: Mac = Mac([2, 0, 0, 0, 0, 0x0b]);
const OTHER_MAC: Mac = Mac([2, 0, 0, 0, 0, 0x0c]);

const MESSAGE: Message = Message {
    report: Report {
        instance: 0xabcd,
        epoch: 7,
        role: Role::Holder,
        readiness: Readiness::Ready,
        priority: 100,
        drained: false,
        able: true,
        wants: false,
        sees_holder: false,
        has_quorum: true,
        deaf: false,
        unreachable: false,
        steady_for: 0x11,
        passed_ago: 0x22,
        serving_for: 0x0304,
        lease_term: Some(0x0506_0708),
        successor: Some(Tag(0xc20c)),
        slowdown: 0,
        links: LinkReport {
            round: None,
            down: LinkSet(0),
            unheard: LinkSet(0),
            shortfall: Shortfall { vips: 0, unconfigured: false },
        },
    },
    note: Some(Note::Go(Ticket(0x090a))),
};

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

fn marker_for(vip: IpAddr) -> Marker {
    Marker::new(GroupId::of(vip), MESSAGE)
}

fn kind_of(frame: &[u8]) -> Option<Kind> {
    frame::parse(frame).map(|parsed| parsed.kind)
}

// Running nodes exchange the bytes below. A change to them breaks a rolling upgrade.

#[test]
fn version_1_of_a_marked_arp_probe() {
    let (me, vip) = (Node { address: ip("192.0.2.11"), mac: MAC }, ip("192.0.2.100"));
    let golden = hex("ffffffffffff 02000000000b 0806  0001 0800 06 04 0001 02000000000b c000020b
         7664 01 9dfe 07  c0000264  2a 64 0304 05060708 11 22 c20c 03 090a abcd 07");
    assert_eq!(*frame::probe(me, None, vip, Some(marker_for(vip))).unwrap(), golden);
    let kind = Kind::Question { about: vip, marker: Some(marker_for(vip)), claims: false };
    assert_eq!(frame::parse(&golden), Some(Parsed { source: MAC, sender: me, kind }));
}

#[test]
fn version_1_of_a_marked_solicitation() {
    let (me, vip) = (Node { address: ip("2001:db8::11"), mac: MAC }, ip("2001:db8::100"));
    let golden = hex("333300000001 02000000000b 86dd  60000000 0040 3a ff
         20010db8000000000000000000000011 ff020000000000000000000000000001
         87 00 63c7 00000000 20010db8000000000000000000000100  01 01 02000000000b
         fd 04 7664 01 595a 072a 64 0304 05060708 11 22 c20c 03 090a abcd 07 000000000000");
    assert_eq!(*frame::probe(me, None, vip, Some(marker_for(vip))).unwrap(), golden);
    let kind = Kind::Question { about: vip, marker: Some(marker_for(vip)), claims: false };
    assert_eq!(frame::parse(&golden), Some(Parsed { source: MAC, sender: me, kind }));
}

#[test]
fn version_1_of_a_signed_datagram() {
    let envelope = Envelope {
        group: ip("192.0.2.100"),
        from: Node { address: ip("192.0.2.11"), mac: MAC },
        to: ip("192.0.2.12"),
        name: "cp-1",
        digests: Digests([1, 2, 3, 4, 5, 6, 7, 8, 0x0900]),
        other_macs: Default::default(),
        proof: Some(Proof { session: 1, counter: 2, challenge: 3, response: 4 }),
        datagram: Some(Datagram {
            message: MESSAGE,
            heartbeat: Duration::from_millis(100),
            stamp: Stamp(5),
            echo: Some(Stamp(6)),
            ballot: Some(Ballot::Support(Duration::from_millis(250))),
        }),
    };
    let mut golden = hex("76697064 01 01 03 00000000000000000000ffffc0000264
         00000000000000000000ffffc000020b 02000000000b 00000000000000000000ffffc000020c
         0000000000000001 0000000000000002 0000000000000003 0000000000000004
         7664 01 9dfe 072a 64 0304 05060708 11 22 c20c 03 090a abcd 07
         000186a0 0000000000000005 0000000000000006 03 0003d090  04 63702d31
         0001 0002 0003 0004 0005 0006 0007 0008 0900");
    assert_eq!(*envelope.encode(), golden);
    golden.extend([0; datagram::TAG_LEN]);
    assert_eq!(Envelope::decode(&golden), Some(envelope));
}

fn message_with_links() -> Message {
    let shortfall = Shortfall { vips: 0x0102, unconfigured: true };
    let links = LinkReport { round: Some(9), down: LinkSet(4), unheard: LinkSet(1), shortfall };
    Message { report: Report { links, ..MESSAGE.report }, ..MESSAGE }
}

#[test]
fn an_extension_follows_an_unchanged_marker() {
    let sender = Node { address: ip("10.0.0.11"), mac: OTHER_MAC };
    let extension = Some(Extension { sender, witness: Some(ip("192.0.2.2")) });
    let golden =
        hex("7678 00000000000000000000ffff0a00000b 02000000000c 03 09 04 01 0102 00000000000000000000ffffc0000202");
    for (source, vip) in [("0.0.0.0", "192.0.2.100"), ("fe80::b", "2001:db8::100")] {
        let (source, vip) = (Node { address: ip(source), mac: MAC }, ip(vip));
        let marker = Marker { extension, message: message_with_links(), ..marker_for(vip) };
        assert_eq!(*marker.encode_with_extension(), [&marker_for(vip).encode(), &golden[..]].concat());
        let frame = frame::probe(source, None, vip, Some(marker)).unwrap();
        assert_eq!(kind_of(&frame), Some(Kind::Question { about: vip, marker: Some(marker), claims: false }));
    }
}

#[test]
fn the_longest_datagram_has_its_links_and_macs_after_the_digests() {
    let (from, name) = (Node { address: ip("192.0.2.11"), mac: MAC }, "n".repeat(253));
    let (heartbeat, message) = (Duration::from_millis(100), message_with_links());
    let envelope = Envelope {
        group: from.address,
        from,
        to: from.address,
        name: &name,
        digests: Digests([0xdddd; 9]),
        other_macs: OtherMacs([Some(OTHER_MAC); 8]),
        proof: Some(Proof::default()),
        datagram: Some(Datagram { message, heartbeat, stamp: Stamp(1), echo: None, ballot: None }),
    };
    assert!(envelope.encode().ends_with(&hex(&format!("dddd 03 09 04 01 0102 08 {}", "02000000000c".repeat(8)))));
    assert_eq!(Envelope::decode(envelope.encode().put([0; datagram::TAG_LEN])), Some(envelope));
}

#[test]
fn an_ipv4_vip_is_announced_in_both_forms_and_unmarked() {
    let frames: Vec<_> = frame::announcements(MAC, ip("192.0.2.100"), false).map(|frame| frame.to_vec()).collect();
    let expected = [("0001", "000000000000"), ("0002", "02000000000b")].map(|(operation, target)| {
        let header = "ffffffffffff 02000000000b 0806 0001 0800 06 04";
        hex(&format!("{header} {operation} 02000000000b c0000264 {target} c0000264 {}", "00".repeat(18)))
    });
    assert_eq!(frames, expected);
}

#[test]
fn an_arp_reply_is_an_answer_only_if_somebody_asked() {
    let reply = |destination: &str, target_mac: &str, target: &str| {
        let sender = "02000000000b c0000264";
        kind_of(&hex(&format!("{destination} 02000000000b 0806 0001 0800 06 04 0002 {sender} {target_mac} {target}")))
    };
    let answer = Some(Kind::Answer { to: OTHER_MAC });
    assert_eq!(reply("02000000000c", "02000000000c", "c000020c"), answer);
    assert_eq!(reply("ffffffffffff", "02000000000c", "c000020c"), answer);
    assert_eq!(reply("ffffffffffff", "ffffffffffff", "c0000264"), Some(Kind::Announcement));
    assert_eq!(reply("ffffffffffff", "ffffffffffff", "ffffffff"), Some(Kind::Announcement));
}

#[test]
fn only_an_ordinary_solicitation_claims_the_address() {
    let (me, about) = (Node { address: ip("2001:db8::11"), mac: MAC }, ip("2001:db8::100"));
    let question = |claims| Some(Kind::Question { about, marker: None, claims });
    assert_eq!(kind_of(&frame::lookup(me, None, about).unwrap()), question(true));
    assert_eq!(kind_of(&frame::probe(me, Some(OTHER_MAC), about, None).unwrap()), question(false));
}

#[test]
fn ndp_that_crossed_a_router_or_was_damaged_is_ignored() {
    let good = frame::announcements(MAC, ip("2001:db8::100"), false).next().unwrap().to_vec();
    assert_eq!(kind_of(&good), Some(Kind::Announcement));
    for (what, at) in [("hop limit", 21), ("target", 70)] {
        let mut bad = good.clone();
        bad[at] ^= 1;
        assert_eq!(kind_of(&bad), None, "{what}");
    }
}

#[test]
fn groups_in_one_slash_16_never_share_an_id() {
    let ids: std::collections::HashSet<_> =
        (0..=u16::MAX).map(|host| GroupId::of(Ipv4Addr::from(0x0a00_0000 | u32::from(host)).into()).0).collect();
    assert_eq!(ids.len(), 1 << 16);
}

#[test]
fn the_slowdown_takes_only_the_flags_that_the_first_release_ignores() {
    let mut marker = marker_for(ip("192.0.2.100"));
    let mut expected = marker.encode();
    expected[5] |= 0xa0;
    marker.message.report.slowdown = 5;
    assert_eq!(marker.encode(), expected);
}

#[test]
fn a_later_versions_marker_is_read_without_its_additions() {
    let mut marker = marker_for(ip("192.0.2.100"));
    let mut bytes = marker.encode().to_vec();
    (bytes[2], bytes[18]) = (2, 200); // The version, and the kind of note.
    bytes.extend([0xee; 8]);
    marker.message.note = None;
    assert_eq!(Marker::decode(&bytes), Some(marker));
}

#[test]
fn a_name_is_cut_to_fit_and_cannot_carry_terminal_escapes() {
    let name_after_transit = |name: &str| {
        let from = Node { address: ip("192.0.2.11"), mac: MAC };
        let bytes = Envelope::<Datagram> {
            group: from.address,
            from,
            to: from.address,
            name,
            digests: Digests::default(),
            other_macs: Default::default(),
            proof: None,
            datagram: None,
        }
        .encode();
        <Envelope>::decode(&bytes).unwrap().name.to_owned()
    };
    assert_eq!(name_after_transit(&"é".repeat(300)), "é".repeat(126));
    assert_eq!(name_after_transit("cp-1\x1b[2J"), "");
}

#[test]
fn an_impossible_heartbeat_is_refused_and_overlong_support_is_cut() {
    let ballot_after_transit = |heartbeat, support| {
        let from = Node { address: ip("192.0.2.11"), mac: MAC };
        let (heartbeat, ballot) = (Duration::from_micros(heartbeat), Some(Ballot::Support(support)));
        let datagram = Some(Datagram { message: MESSAGE, heartbeat, stamp: Stamp(1), echo: None, ballot });
        let bytes = Envelope {
            group: from.address,
            from,
            to: from.address,
            name: "",
            digests: Digests::default(),
            other_macs: Default::default(),
            proof: None,
            datagram,
        }
        .encode();
        <Envelope>::decode(&bytes)?.datagram?.ballot
    };
    let accepted = |heartbeat| ballot_after_transit(heartbeat, Duration::ZERO).is_some();
    assert_eq!([0, 9_999, 10_000, 1_000_000, 1_000_001].map(accepted), [false, false, true, true, false]);
    assert_eq!(ballot_after_transit(100_000, Duration::MAX), Some(Ballot::Support(Duration::from_millis(2500))));
}

fn any_message() -> impl Strategy<Value = Message> {
    let role = sample::select(&[Role::Standby, Role::Claimant, Role::Holder][..]);
    let readiness = sample::select(&[Readiness::Failed, Readiness::Unsure, Readiness::Ready][..]);
    let note = (0..10usize, any::<u16>()).prop_map(|(kind, number)| {
        let (ticket, tag) = (Ticket(number), Some(Tag(number)));
        let notes = [Note::Offer(ticket), Note::Accept(ticket), Note::Go(ticket), Note::Move(None), Note::Move(tag)];
        notes.into_iter().chain([Note::AnnounceAgain, Note::Unanswered, Note::Answered, Note::SecondHolder]).nth(kind)
    });
    let numbers = any::<([u8; 4], [u16; 2], Option<u32>, Option<u16>, u8)>();
    (role, readiness, any::<[bool; 7]>(), numbers, note).prop_map(|(role, readiness, flags, numbers, note)| {
        let [drained, able, wants, sees_holder, has_quorum, deaf, unreachable] = flags;
        let ([epoch, priority, steady_for, passed_ago], [instance, serving_for], lease_term, successor, slowdown) =
            numbers;
        let report = Report {
            instance,
            epoch,
            role,
            readiness,
            priority,
            drained,
            able,
            wants,
            sees_holder,
            has_quorum,
            deaf,
            unreachable,
            steady_for,
            passed_ago,
            serving_for,
            lease_term,
            successor: successor.map(Tag),
            slowdown: slowdown % 8,
            links: LinkReport::default(),
        };
        Message { report, note }
    })
}

/// A node, and another address of its family.
fn any_node_and_address() -> impl Strategy<Value = (Node, IpAddr)> {
    any::<(bool, [u64; 2], [u8; 5])>().prop_map(|(ipv6, hosts, [a, b, c, d, e])| {
        let [address, other] = hosts.map(|host| match ipv6 {
            true => IpAddr::from(Ipv6Addr::from(0x2001_0db8 << 96 | u128::from(host))),
            false => IpAddr::from(Ipv4Addr::from(host as u32)),
        });
        (Node { address, mac: Mac([2, a, b, c, d, e]) }, other)
    })
}

fn any_datagram() -> impl Strategy<Value = Datagram> {
    let (heartbeat, support) =
        ((10_000..=1_000_000u64).prop_map(Duration::from_micros), (0..=2_500_000u64).prop_map(Duration::from_micros));
    let ballot = option::of(prop_oneof![Just(Ballot::Ask), Just(Ballot::Vote), support.prop_map(Ballot::Support)]);
    (any_message(), heartbeat, any::<(u64, Option<u64>)>(), ballot).prop_map(|(message, heartbeat, stamps, ballot)| {
        Datagram { message, heartbeat, stamp: Stamp(stamps.0), echo: stamps.1.map(Stamp), ballot }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_probe_or_beacon_carries_any_message(
        (me, other) in any_node_and_address(), beacon: bool, unicast: bool, message in any_message(),
    ) {
        let about = if beacon { me.address } else { other };
        let marker = Some(Marker::new(GroupId::of(other), message));
        let frame = frame::probe(me, unicast.then_some(OTHER_MAC), about, marker).unwrap();
        let kind = Kind::Question { about, marker, claims: false };
        prop_assert_eq!(frame::parse(&frame), Some(Parsed { source: me.mac, sender: me, kind }));
    }

    #[test]
    fn announcements_read_as_announcements((sender, _) in any_node_and_address()) {
        for frame in frame::announcements(sender.mac, sender.address, true) {
            prop_assert_eq!(frame::parse(&frame), Some(Parsed { source: sender.mac, sender, kind: Kind::Announcement }));
        }
    }

    #[test]
    fn only_a_whole_echo_reply_reads_as_one((from, address) in any_node_and_address()) {
        let mut frame = echo::request(from, Node { address, mac: OTHER_MAC }).unwrap().to_vec();
        prop_assert_eq!(echo::parse_reply(&frame), None);
        let kind = frame.len() - 8;
        frame[kind] = if address.is_ipv4() { 0 } else { 129 };
        prop_assert_eq!(echo::parse_reply(&frame), Some(from));
        for len in 0..frame.len() {
            prop_assert_eq!(echo::parse_reply(&frame[..len]), None);
        }
    }

    #[test]
    fn a_frame_cut_short_never_yields_a_marker((me, vip) in any_node_and_address()) {
        let frame = frame::probe(me, None, vip, Some(marker_for(vip))).unwrap();
        for len in 0..frame.len() {
            let marked = matches!(kind_of(&frame[..len]), Some(Kind::Question { marker: Some(_), .. }));
            prop_assert!(!marked);
        }
    }

    #[test]
    fn any_option_length_is_safe_and_only_the_right_one_is_accepted(len: u8) {
        let (me, vip) = (Node { address: ip("2001:db8::11"), mac: MAC }, ip("2001:db8::100"));
        let mut frame = frame::probe(me, None, vip, Some(marker_for(vip))).unwrap().to_vec();
        frame[87] = len;
        // The last two bytes are padding, and keep the checksum right.
        let balance = if len > 4 { !u16::from(len - 4) } else { u16::from(4 - len) };
        frame[116..].copy_from_slice(&balance.to_be_bytes());
        let marked = matches!(kind_of(&frame), Some(Kind::Question { marker: Some(_), .. }));
        prop_assert_eq!(marked, len == 4);
    }

    #[test]
    fn a_datagram_survives_transit_and_a_later_versions_additions_but_no_cut(
        (from, to) in any_node_and_address(),
        datagram in option::of(any_datagram()),
        proof: Option<[u64; 4]>,
        digests: [u16; 9],
        name in "[a-z0-9.-]{0,253}",
        additions in collection::vec(any::<u8>(), 0..64),
    ) {
        let proof = proof.map(|[session, counter, challenge, response]| Proof { session, counter, challenge, response });
        let envelope = Envelope { group: to, from, to, name: &name, digests: Digests(digests), other_macs: OtherMacs::default(), proof, datagram };
        let tag = &[0; datagram::TAG_LEN][..if proof.is_some() { datagram::TAG_LEN } else { 0 }];
        let bytes = [&envelope.encode(), tag].concat();
        prop_assert_eq!(Envelope::decode(&bytes), Some(envelope));
        prop_assert_eq!(datagram::group(&bytes), Some(to));
        prop_assert!((0..bytes.len()).all(|len| <Envelope>::decode(&bytes[..len]).is_none()));

        let mut later = [&envelope.encode(), &additions[..], tag].concat();
        later[4] = 2;
        prop_assert_eq!(Envelope::decode(&later), Some(envelope));
    }

    #[test]
    fn a_damaged_marker_is_refused_or_reads_the_same_when_sent_on(
        message in any_message(), damage in collection::vec((0..24usize, any::<u8>()), 1..6),
    ) {
        let mut bytes = Marker::new(GroupId(1), message).encode();
        damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        if let Some(marker) = Marker::decode(&bytes) {
            prop_assert_eq!(Marker::decode(&marker.encode()), Some(marker));
        }
    }
}
