#![no_main]

use vipd_fuzz::wire::Reader;
use vipd_fuzz::wire::clients::Datagram;
use vipd_fuzz::wire::datagram::{Body, Bytes};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(datagram) = Datagram::decode(&mut Reader(bytes), 0) {
        let mut again = Bytes::default();
        datagram.encode([0; 4].into(), &mut again);
        assert_eq!(Datagram::decode(&mut Reader(&again), 0), Some(datagram));
    }
});
