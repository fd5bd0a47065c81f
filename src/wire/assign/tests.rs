use std::net::IpAddr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option, sample};

use super::*;
use crate::election::Node;
use crate::wire::datagram::{Envelope, Proof, TAG_LEN};
use crate::wire::frame::{self, Heard, Kind};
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
    let sign = Sign { realm: REALM, port: 7446, beacon: Beacon::Presence(Standing { followers: 2, serving_for: 9 }) };
    let golden = hex("ffffffffffff 02000000000b 0806  0001 0800 06 04 0001 02000000000b c000020b
         7673 01 010203  c000020b  0405060708 1d16 01 0002 0009 000000000000");
    assert_eq!(*frame::beacon(me, sign), golden);
    let isolated = Sign { beacon: Beacon::Isolated, ..sign };
    assert_eq!(isolated.encode()[..], hex("7673 01 0102030405060708 1d16 07 0000 0000 000000000000"));
}

#[test]
fn version_1_of_the_envelope() {
    let bytes = envelope(Datagram::Unknown(Session(7)), None).encode();
    let golden = hex("76697064 01 03 00 0100000000000000 0102030405060708
         00000000000000000000ffffc000020b 02000000000b 00000000000000000000ffffc000020c  03 00000007  00");
    assert!(bytes.starts_with(&golden));
    assert_eq!(<Envelope>::decode(&bytes), None, "a group would read it");
}

#[test]
fn version_1_of_a_report() {
    let report = Report {
        session: Session(7),
        stamp: Stamp(1),
        echo: Some(Stamp(2)),
        profile: Profile { mac: MAC, name: "n1".into() },
        fitness: Fitness::Fit,
        copied: Version(3),
        obeyed: Version(4),
        witness: Some(ip("192.0.2.100")),
        wants_rebalance: true,
        remarks: vec![(ip("2001:db8::1"), Remark::Refused)],
    };
    let golden = "01 00000007 03 04  0000000000000001 0000000000000002 0000000000000003 0000000000000004
         04 c0000264  02000000000b 02 6e31  01 10 20010db8000000000000000000000001 02";
    assert_golden(Datagram::Report(report), golden);
}

#[test]
fn version_1_of_a_page() {
    let (address, member) = (ip("192.0.2.100"), ip("192.0.2.11"));
    let keepers = [
        Keeper::Unknown,
        Keeper::Nobody,
        Keeper::Member(member, Session(9)),
        Keeper::Leaving(member),
        Keeper::Stranger(MAC),
    ];
    let mut rows = vec![Row::Address(address, None)];
    rows.extend(keepers.map(|keeper| Row::Address(address, Some(keeper))));
    rows.extend([Row::Member(member, None), Row::Member(member, Some(Profile { mac: MAC, name: "n1".into() }))]);
    let page = Page {
        session: Session(7),
        stamp: Stamp(1),
        echo: Stamp(2),
        place: 6,
        witness: None,
        after: Version(3),
        through: Version(4),
        latest: Version(5),
        rows,
    };
    let golden = "02 00000007 06  0000000000000001 0000000000000002 0000000000000003 0000000000000004 0000000000000005
         00  08  04c0000264 00  04c0000264 01  04c0000264 02  04c0000264 03 04c000020b 00000009
         04c0000264 04 04c000020b  04c0000264 05 02000000000b  04c000020b 06  04c000020b 07 02000000000b 02 6e31";
    assert_golden(Datagram::Page(page), golden);
}

fn any_address() -> impl Strategy<Value = IpAddr> + Clone {
    prop_oneof![any::<[u8; 4]>().prop_map(IpAddr::from), any::<[u8; 16]>().prop_map(IpAddr::from)]
}

fn any_profile() -> impl Strategy<Value = Profile> {
    (any::<[u8; 6]>(), "[a-z0-9.-]{0,253}").prop_map(|(mac, name)| Profile { mac: Mac(mac), name: name.into() })
}

fn any_row() -> impl Strategy<Value = Row> {
    let keeper = prop_oneof![
        Just(Keeper::Unknown),
        Just(Keeper::Nobody),
        (any_address(), any::<u32>()).prop_map(|(member, session)| Keeper::Member(member, Session(session))),
        any_address().prop_map(Keeper::Leaving),
        any::<[u8; 6]>().prop_map(|mac| Keeper::Stranger(Mac(mac))),
    ];
    prop_oneof![
        9 => (any_address(), option::of(keeper)).prop_map(|(address, keeper)| Row::Address(address, keeper)),
        1 => (any_address(), option::of(any_profile())).prop_map(|(member, profile)| Row::Member(member, profile)),
    ]
}

prop_compose! {
    fn any_page()(
        (session, place, numbers) in any::<(u32, u8, [u64; 5])>(),
        witness in option::of(any_address()),
        mut rows in collection::vec(any_row(), 0..80),
    ) -> Datagram {
        while rows.iter().map(Row::size).sum::<usize>() > PAGE_SIZE {
            rows.pop();
        }
        let ([stamp, echo, ..], [.., after, through, latest]) = (numbers.map(Stamp), numbers.map(Version));
        Datagram::Page(Page { session: Session(session), stamp, echo, place, witness, after, through, latest, rows })
    }
}

prop_compose! {
    fn any_report()(
        (session, echo, wants_rebalance, [stamp, copied, obeyed]) in any::<(u32, Option<u64>, bool, [u64; 3])>(),
        (witness, profile, fitness) in (option::of(any_address()), any_profile(), sample::select(&FITNESSES)),
        remarks in collection::vec((any_address(), sample::select(&REMARKS)), 0..=MAX_REMARKS),
    ) -> Datagram {
        let (session, stamp, echo) = (Session(session), Stamp(stamp), echo.map(Stamp));
        let (copied, obeyed) = (Version(copied), Version(obeyed));
        Datagram::Report(Report { session, stamp, echo, profile, fitness, copied, obeyed, witness, wants_rebalance, remarks })
    }
}

fn any_beacon() -> impl Strategy<Value = Beacon> {
    prop_oneof![
        any::<(u16, u16)>().prop_map(|(followers, serving_for)| Beacon::Presence(Standing { followers, serving_for })),
        sample::select(&FITNESSES).prop_map(Beacon::Claim),
        sample::select(&[Beacon::Objection, Beacon::Resigned, Beacon::AnnounceAgain, Beacon::WitnessGone]),
        Just(Beacon::Isolated),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_beacon_survives_a_frame_of_either_family(
        address in any_address(), (realm, port) in any::<(u64, u16)>(), beacon in any_beacon(),
    ) {
        let (sender, sign) = (Node { address, mac: MAC }, Sign { realm: Realm(realm), port, beacon });
        let heard = Heard { source: MAC, sender, kind: Kind::Beacon(sign) };
        prop_assert_eq!(frame::parse(&frame::beacon(sender, sign)), Some(heard));
    }

    #[test]
    fn a_signed_datagram_survives_and_a_page_is_never_fragmented(datagram in prop_oneof![any_page(), any_report()]) {
        let is_page = matches!(datagram, Datagram::Page(_));
        let envelope = envelope(datagram, Some(Proof::default()));
        let bytes = *envelope.encode().put([0; TAG_LEN]);
        prop_assert!(!is_page || bytes.len() <= UNFRAGMENTED);
        prop_assert_eq!(Envelope::decode(&bytes), Some(envelope));
    }

    #[test]
    fn a_row_is_no_longer_than_it_says(row in any_row()) {
        let mut bytes = Bytes::default();
        put_row(&mut bytes, &row);
        prop_assert!(bytes.len() <= row.size());
    }

    #[test]
    fn a_cut_datagram_is_refused_and_a_spoilt_one_can_be_written_again(
        datagram in prop_oneof![any_page(), any_report()], at in any::<sample::Index>(), byte in any::<u8>(),
    ) {
        let mut bytes = body(&datagram);
        prop_assert_eq!(Datagram::decode(&mut Reader(&bytes[..at.index(bytes.len())]), 0), None);
        *at.get_mut(&mut bytes) = byte;
        if let Some(read) = Datagram::decode(&mut Reader(&bytes), 0) {
            prop_assert_eq!(Datagram::decode(&mut Reader(&body(&read)), 0), Some(read));
        }
    }
}
