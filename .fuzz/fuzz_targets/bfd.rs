//! Plays a router: each packet is followed by a byte that says how long to wait.

#![no_main]

use std::time::Duration;

use vipd_fuzz::bgp::bfd::{Bfd, Event, Packet};
use vipd_fuzz::config::BfdTimes;
use vipd_fuzz::base::BootTime;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (interval, mut now) = (Duration::from_millis(100), BootTime::default());
    let mut bfd = Bfd::new(BfdTimes { transmit: interval, receive: interval, multiplier: 3 }, 1, now);
    for step in bytes.chunks(25) {
        if let Some(packet) = Packet::decode(step) {
            assert_eq!(Packet::decode(&packet.encode()), Some(packet));
            bfd.handle(now, Event::Received(packet), &mut Vec::new());
        }
        now = now + Duration::from_millis(10) * step[step.len() - 1].into();
        bfd.handle(now, Event::Timeout, &mut Vec::new());
        assert!(bfd.deadline().is_none_or(|deadline| deadline > now), "it would spin");
    }
});
