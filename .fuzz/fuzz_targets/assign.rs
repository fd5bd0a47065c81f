#![no_main]

use vipd_fuzz::election::assign::Datagram;
use vipd_fuzz::wire::datagram::{Envelope, TAG_LEN};
use vipd_fuzz::wire::assign::BeaconPayload;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(payload) = BeaconPayload::decode(bytes) {
        assert_eq!(BeaconPayload::decode(&payload.encode()), Some(payload));
    }
    if let Some(envelope) = Envelope::<Datagram>::decode(bytes) {
        let mut again = envelope.encode();
        if envelope.proof.is_some() {
            again.put([0; TAG_LEN]);
        }
        assert_eq!(Envelope::decode(&again), Some(envelope));
    }
});
