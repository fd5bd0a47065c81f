use std::net::IpAddr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option, sample};

use super::*;
use crate::election::Node;
use crate::wire::datagram::{Envelope, Proof, TAG_LEN};
use crate::wire::frame::{self, Kind, Parsed};
use crate::wire::tests::{MAC, hex, ip};

const REALM: Realm = Realm(0x0102_0304_0506_0708);
/// The smallest IPv6 packet, less its own header and UDP's.
const UNFRAGMENTED: usize = 1280 - 48;

fn envelope(datagram: Datagram, proof: Option<Proof>) -> Envelope<'static, Datagram> {
    let from = Node { address: ip("192.0.2.11"), mac: MAC };
    Envelope {
        group: REALM.group(),
        from,
        to: ip("192.0.2.12"),
        name: "",
        digests: Default::default(),
        other_macs: Default::default(),
        proof,
        datagram: Some(datagram),
    }
}

fn body(datagram: &Datagram) -> Vec<u8> {
    let mut bytes = Bytes::default();
    datagram.encode(REALM.group(), &mut bytes);
    bytes.to_vec()
}

#[track_caller]
fn assert_golden(datagram: Datagram, golden: &str) {
    assert_eq!(body(&datagram), hex(golden));
    assert_eq!(Datagram::decode(&mut Reader(&hex(golden)), 0), Some(datagram));
}

// Running nodes speak the bytes below. A change to them breaks a rolling upgrade.

#[test]
fn version_1_of_a_beacon() {
    let me = Node { address: ip("192.0.2.11"), mac: MAC };
    let payload = BeaconPayload {
        realm: REALM,
        port: 7446,
        channel: 0,
        beacon: Beacon::Presence(Precedence { followers: 2, serving_for: 9 }),
    };
    let golden = hex("ffffffffffff 02000000000b 0806  0001 0800 06 04 0001 02000000000b c000020b
         7673 01 010203  c000020b  0405060708 1d16 01 0002 0009 000000000000");
    assert_eq!(*frame::beacon(me, payload), golden);
    let isolated = BeaconPayload { beacon: Beacon::Isolated, ..payload };
    assert_eq!(isolated.encode()[..], hex("7673 01 0102030405060708 1d16 07 0000 0000 000000000000"));
    assert!(BeaconPayload { channel: 0x1234, ..payload }.encode().ends_with(&hex("0009 00000000 1234")));
}

#[test]
fn version_1_of_the_beacons_that_replace_datagrams() {
    let encoded = |beacon| BeaconPayload { realm: REALM, port: 7446, channel: 0, beacon }.encode()[13..].to_vec();
    let report = VolunteerReport { name: Digest::of_name("n1"), eligibility: Eligibility::Ready, losses: 3 };
    assert_eq!(encoded(Beacon::Volunteer(report)), hex("08 0004 0003 000000000000 7562b2c445ff76d7"));
    let offer = Beacon::Offer { address: ip("2001:db8::1"), to: ip("192.0.2.11") };
    let golden = "09 0000 0000 000000000000 20010db8000000000000000000000001 00000000000000000000ffffc000020b";
    assert_eq!(encoded(offer), hex(golden));
}

#[test]
fn version_1_of_the_envelope() {
    let bytes = envelope(Datagram::Unknown(Session(7)), None).encode();
    let golden = hex("76697064 01 03 00 0100000000000000 0102030405060708
         00000000000000000000ffffc000020b 02000000000b 00000000000000000000ffffc000020c  03 00000007  00");
    assert!(bytes.starts_with(&golden));
    assert_eq!(<Envelope>::decode(&bytes), None, "a group would read it");
}

fn a_report() -> Report {
    Report {
        session: Session(7),
        stamp: Stamp(1),
        echo: Some(Stamp(2)),
        info: MemberInfo { mac: MAC, name: "n1".into() },
        eligibility: Eligibility::Ready,
        replicated: Version(3),
        applied: Version(4),
        probe_address: Some(ip("192.0.2.100")),
        wants_rebalance: true,
        corrections: vec![Correction { address: ip("2001:db8::1"), kind: CorrectionKind::Refused }],
        digest: None,
        wants_move: None,
    }
}

#[test]
fn version_1_of_a_report() {
    let golden = "01 00000007 03 04  0000000000000001 0000000000000002 0000000000000003 0000000000000004
         04 c0000264  02000000000b 02 6e31  01 10 20010db8000000000000000000000001 02";
    assert_golden(Datagram::Report(a_report()), golden);
}

#[test]
fn a_reports_digest_and_move_come_after_all_that_the_first_release_reads() {
    let wants_move = Some(MoveRequest { address: ip("192.0.2.100"), from: ip("192.0.2.11"), to: None });
    let longer = Report { digest: Some(Digest(9)), wants_move, ..a_report() };
    let [plain, longer] = [a_report(), longer].map(|report| envelope(Datagram::Report(report), None).encode());
    assert_eq!(longer.strip_prefix(&*plain), Some(&*hex("03 0000000000000009 04c0000264 04c000020b 00")));
}

#[test]
fn the_longest_report_fits_a_datagram() {
    let address = ip("2001:db8::1");
    let report = Report {
        info: MemberInfo { mac: MAC, name: "n".repeat(MAX_NAME_LEN).into() },
        probe_address: Some(address),
        corrections: vec![Correction { address, kind: CorrectionKind::Held }; MAX_CORRECTIONS],
        digest: Some(Digest(9)),
        wants_move: Some(MoveRequest { address, from: address, to: Some(address) }),
        ..a_report()
    };
    assert!(envelope(Datagram::Report(report), Some(Proof::default())).encode().len() + TAG_LEN <= Datagram::MAX_LEN);
}

#[test]
fn version_1_of_an_entrys_digest() {
    let entry = Entry::Address(ip("192.0.2.100"), Some(Owner::Member(ip("192.0.2.11"), Session(9))));
    assert_eq!(Digest::of_entry(&entry), Digest(0xf74d_e61b_97c5_1b03));
}

#[test]
fn version_1_of_an_update() {
    let (address, member) = (ip("192.0.2.100"), ip("192.0.2.11"));
    let owners = [
        Owner::Unknown,
        Owner::Nobody,
        Owner::Member(member, Session(9)),
        Owner::Releasing(member),
        Owner::ForeignHost(MAC),
    ];
    let mut entries = vec![Entry::Address(address, None)];
    entries.extend(owners.map(|owner| Entry::Address(address, Some(owner))));
    entries
        .extend([Entry::Member(member, None), Entry::Member(member, Some(MemberInfo { mac: MAC, name: "n1".into() }))]);
    let update = Update {
        session: Session(7),
        stamp: Stamp(1),
        echo: Stamp(2),
        rank: 6,
        probe_address: None,
        after: Version(3),
        through: Version(4),
        latest: Version(5),
        entries,
    };
    let golden = "02 00000007 06  0000000000000001 0000000000000002 0000000000000003 0000000000000004 0000000000000005
         00  08  04c0000264 00  04c0000264 01  04c0000264 02  04c0000264 03 04c000020b 00000009
         04c0000264 04 04c000020b  04c0000264 05 02000000000b  04c000020b 06  04c000020b 07 02000000000b 02 6e31";
    assert_golden(Datagram::Update(update), golden);
}

fn any_address() -> impl Strategy<Value = IpAddr> + Clone {
    prop_oneof![any::<[u8; 4]>().prop_map(IpAddr::from), any::<[u8; 16]>().prop_map(IpAddr::from)]
}

fn any_info() -> impl Strategy<Value = MemberInfo> {
    (any::<[u8; 6]>(), "[a-z0-9.-]{0,253}").prop_map(|(mac, name)| MemberInfo { mac: Mac(mac), name: name.into() })
}

fn any_correction() -> impl Strategy<Value = Correction> {
    (any_address(), sample::select(&CORRECTION_KINDS)).prop_map(|(address, kind)| Correction { address, kind })
}

fn any_entry() -> impl Strategy<Value = Entry> {
    let owner = prop_oneof![
        Just(Owner::Unknown),
        Just(Owner::Nobody),
        (any_address(), any::<u32>()).prop_map(|(member, session)| Owner::Member(member, Session(session))),
        any_address().prop_map(Owner::Releasing),
        any::<[u8; 6]>().prop_map(|mac| Owner::ForeignHost(Mac(mac))),
    ];
    prop_oneof![
        9 => (any_address(), option::of(owner)).prop_map(|(address, owner)| Entry::Address(address, owner)),
        1 => (any_address(), option::of(any_info())).prop_map(|(member, info)| Entry::Member(member, info)),
    ]
}

prop_compose! {
    fn any_update()(
        (session, rank, numbers) in any::<(u32, u8, [u64; 5])>(),
        probe_address in option::of(any_address()),
        mut entries in collection::vec(any_entry(), 0..80),
    ) -> Datagram {
        while entries.iter().map(Entry::size).sum::<usize>() > MAX_UPDATE_SIZE {
            entries.pop();
        }
        let ([stamp, echo, ..], [.., after, through, latest]) = (numbers.map(Stamp), numbers.map(Version));
        Datagram::Update(Update { session: Session(session), stamp, echo, rank, probe_address, after, through, latest, entries })
    }
}

prop_compose! {
    fn any_report()(
        (session, echo, wants_rebalance, [stamp, replicated, applied]) in any::<(u32, Option<u64>, bool, [u64; 3])>(),
        (probe_address, info, eligibility) in (option::of(any_address()), any_info(), sample::select(&ELIGIBILITIES)),
        corrections in collection::vec(any_correction(), 0..=MAX_CORRECTIONS),
    ) -> Datagram {
        let (session, stamp, echo) = (Session(session), Stamp(stamp), echo.map(Stamp));
        let (replicated, applied) = (Version(replicated), Version(applied));
        Datagram::Report(Report {
            session, stamp, echo, info, eligibility, replicated, applied, probe_address, wants_rebalance, corrections,
            digest: None, wants_move: None,
        })
    }
}

fn any_beacon() -> impl Strategy<Value = Beacon> {
    prop_oneof![
        any::<(u16, u16)>()
            .prop_map(|(followers, serving_for)| Beacon::Presence(Precedence { followers, serving_for })),
        sample::select(&ELIGIBILITIES).prop_map(Beacon::Claim),
        sample::select(&[Beacon::Objection, Beacon::Resigned, Beacon::AnnounceAgain, Beacon::ProbeAddressGone]),
        Just(Beacon::Isolated),
        (any::<(u64, u16)>(), sample::select(&ELIGIBILITIES)).prop_map(|((name, losses), eligibility)| {
            Beacon::Volunteer(VolunteerReport { name: Digest(name), eligibility, losses })
        }),
        (any_address(), any_address()).prop_map(|(address, to)| Beacon::Offer { address, to }),
        (any_address(), any_address()).prop_map(|(address, from)| Beacon::Revoke { address, from }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_beacon_survives_a_frame_of_either_family(
        address in any_address(), (realm, port, channel) in any::<(u64, u16, u16)>(), beacon in any_beacon(),
    ) {
        let (sender, payload) = (Node { address, mac: MAC }, BeaconPayload { realm: Realm(realm), port, channel, beacon });
        let heard = Parsed { source: MAC, sender, kind: Kind::Beacon(payload) };
        prop_assert_eq!(frame::parse(&frame::beacon(sender, payload)), Some(heard));
    }

    #[test]
    fn a_signed_datagram_survives_and_an_update_is_never_fragmented(
        mut datagram in prop_oneof![any_update(), any_report()],
        digest in any::<Option<u64>>(),
        wants_move in option::of((any_address(), any_address(), option::of(any_address()))),
    ) {
        if let Datagram::Report(report) = &mut datagram {
            report.digest = digest.map(Digest);
            report.wants_move = wants_move.map(|(address, from, to)| MoveRequest { address, from, to });
        }
        let is_update = matches!(datagram, Datagram::Update(_));
        let envelope = envelope(datagram, Some(Proof::default()));
        let bytes = *envelope.encode().put([0; TAG_LEN]);
        prop_assert!(!is_update || bytes.len() <= UNFRAGMENTED);
        prop_assert_eq!(Envelope::decode(&bytes), Some(envelope));
    }

    #[test]
    fn an_entry_is_no_longer_than_its_size(entry in any_entry()) {
        let mut bytes = Bytes::default();
        put_entry(&mut bytes, &entry);
        prop_assert!(bytes.len() <= entry.size());
    }

    #[test]
    fn a_truncated_datagram_is_refused_and_a_corrupted_one_can_be_written_again(
        datagram in prop_oneof![any_update(), any_report()], at in any::<sample::Index>(), byte in any::<u8>(),
    ) {
        let mut bytes = body(&datagram);
        prop_assert_eq!(Datagram::decode(&mut Reader(&bytes[..at.index(bytes.len())]), 0), None);
        *at.get_mut(&mut bytes) = byte;
        if let Some(read) = Datagram::decode(&mut Reader(&bytes), 0) {
            prop_assert_eq!(Datagram::decode(&mut Reader(&body(&read)), 0), Some(read));
        }
    }
}
