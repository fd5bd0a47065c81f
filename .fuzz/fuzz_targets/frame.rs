#![no_main]

use pnet::packet::icmpv6::{self, Icmpv6Packet};
use pnet::packet::ipv6::Ipv6Packet;
use vipd_fuzz::wire::frame::{self, Parsed, Kind};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    if let Some(mended) = with_ndp_checksum(bytes) {
        check(&mended);
    }
});

/// Whatever question is heard can be asked again, and reads the same.
fn check(bytes: &[u8]) {
    if let Some(Parsed { sender, kind: Kind::Question { about, marker, .. }, .. }) = frame::parse(bytes) {
        let again = frame::probe(sender, None, about, marker).expect("one frame has one family");
        let kind = Kind::Question { about, marker, claims: false };
        assert_eq!(frame::parse(&again), Some(Parsed { source: sender.mac, sender, kind }));
    }
}

/// The fuzzer would seldom get past the checksum to the options.
fn with_ndp_checksum(bytes: &[u8]) -> Option<Vec<u8>> {
    let ip = Ipv6Packet::new(bytes.get(14..)?)?;
    let message = Icmpv6Packet::new(bytes.get(54..54 + usize::from(ip.get_payload_length()))?)?;
    let checksum = icmpv6::checksum(&message, &ip.get_source(), &ip.get_destination());
    Some([&bytes[..56], &checksum.to_be_bytes(), &bytes[58..]].concat())
}
