//! The scenarios check these formats against real servers. These tests are for what no such server sends.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::v6::option;
use super::*;

fn frame(family: Family, payload: &[u8]) -> Vec<u8> {
    let (headers, port) = match family {
        Family::V4 => ([&[0; 12][..], &[8, 0, 0x45], &[0; 8], &[17], &[0; 10]].concat(), CLIENT_PORT_V4),
        Family::V6 => ([&[0; 12][..], &[0x86, 0xdd], &[0; 6], &[17], &[0; 33]].concat(), CLIENT_PORT_V6),
    };
    [headers, datagram(0, port, payload, |_| 0)].concat()
}

/// An ACK of 192.0.2.150.
fn ack(file: &[u8], options: &[u8]) -> Vec<u8> {
    let mut header = [0; 236];
    header[0] = 2;
    header[16..20].copy_from_slice(&[192, 0, 2, 150]);
    header[108..108 + file.len()].copy_from_slice(file);
    frame(Family::V4, &[&header[..], &[99, 130, 83, 99, 53, 1, 5, 54, 4, 192, 0, 2, 1], options].concat())
}

/// A Reply with these addresses, each with its last byte, its preferred lifetime and its valid one.
fn reply(addresses: &[(u8, u8, u8)], status: u8) -> Vec<u8> {
    let address = |&(last, preferred, valid): &(u8, u8, u8)| {
        option(5, &[&[0x20; 15], &[last, 0, 0, 0, preferred, 0, 0, 0, valid]])
    };
    let addresses = Vec::from_iter(addresses.iter().flat_map(address));
    let association = option(3, &[&[0; 12], &addresses, &option(13, &[&[0, status]])]);
    frame(Family::V6, &[vec![7, 0, 0, 1], option(1, &[b"client"]), option(2, &[b"server"]), association].concat())
}

#[test]
fn options_may_be_split_or_moved_into_the_header() {
    let seconds = |frame: Vec<u8>| parse(&frame).map(|answer| answer.grants[0].seconds);
    assert_eq!(seconds(ack(&[], &[51, 2, 0, 0, 0, 51, 2, 1, 0, 255])), Some(256));
    assert_eq!(seconds(ack(&[51, 4, 0, 0, 0, 60, 255], &[52, 1, 1, 255])), Some(60));
    assert_eq!(seconds(ack(&[], &[255])), Some(0));
    assert_eq!(seconds(ack(&[], &[51, 4, 0, 0])), None);
}

#[test]
fn a_reply_grants_refuses_or_says_nothing() {
    let last_bytes = |frame: Vec<u8>| {
        parse(&frame).map(|it| Vec::from_iter(it.grants.iter().map(|it| crate::wire::octets(it.address)[15])))
    };
    assert_eq!(last_bytes(reply(&[(1, 0, 0), (2, 0, 60), (3, 60, 60)], 0)), Some(vec![3]));
    assert_eq!(last_bytes(reply(&[(2, 0, 60)], 0)), Some(vec![2]));
    assert_eq!(last_bytes(reply(&[(1, 0, 0)], 0)), Some(vec![]));
    assert_eq!(last_bytes(reply(&[], 3)), Some(vec![]));
    assert_eq!(last_bytes(reply(&[], 1)), None);
}

#[test]
fn identities_never_change() {
    let identity = Identity::new(Family::V4, "abc", None);
    assert_eq!((identity.client_id, identity.iaid), (vec![1, 2, 0xba, 0x78, 0x16, 0xbf, 0x8f], 0x7816_bf8f));
    assert_eq!(Identity::of_kube_vip(Family::V4, "api", None).client_id, b"api");
    assert_eq!(Identity::of_kube_vip(Family::V6, "api", None).client_id, b"\0\x02\0\0\0\x01api");
}

#[test]
fn only_a_name_with_a_dot_is_complete() {
    assert_eq!(labels("api"), b"\x03api");
    assert_eq!(labels("api.test"), b"\x03api\x04test\0");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn no_damage_to_an_answer_causes_a_panic(damage: [(usize, u8); 4], len in 0..600usize) {
        for mut frame in [ack(&[51, 1, 0], &[52, 1, 3, 3, 4, 192, 0, 2, 1]), reply(&[(1, 60, 60), (2, 0, 0)], 0)] {
            let whole = frame.len();
            damage.iter().for_each(|(place, byte)| frame[place % whole] = *byte);
            prop_assert!(parse(&frame[..len.min(whole)]).is_none_or(|answer| !answer.server.is_empty()));
        }
    }
}
