#![no_main]

use vipd_fuzz::wire::marker::Marker;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(marker) = Marker::decode(bytes) {
        assert_eq!(Marker::decode(&marker.encode_with_extension()), Some(marker));
    }
});
