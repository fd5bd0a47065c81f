//! Plays a router. The first byte says how its stream is cut into reads.

#![no_main]

use std::sync::Arc;
use std::time::Duration;

use vipd_fuzz::bgp::decode;
use vipd_fuzz::bgp::session::{Action, Event, LocalAddresses, Session};
use vipd_fuzz::config::{BgpPeer, BgpSession};
use vipd_fuzz::base::BootTime;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&piece, stream)) = bytes.split_first() else { return };
    let (hold_time, peer) = (Duration::from_secs(9), BgpPeer::at(None, None));
    let settings = BgpSession { local_as: 4_200_000_000, router_id: None, hold_time, graceful_restart: None, peer };
    let local = LocalAddresses { address: "2001:db8::11".parse().unwrap(), link_v4: None, link_v6: None };
    let routes = ["203.0.113.1", "2001:db8:1::1"].map(|vip| (vip.parse().unwrap(), Arc::default()));

    let (now, mut actions) = (BootTime::default(), Vec::new());
    let mut session = Session::new(settings, 1, now);
    let start = [Event::Routes(Arc::new(routes.into())), Event::Timeout, Event::Connected(local)];
    for event in start.into_iter().chain(stream.chunks(usize::from(piece) + 1).map(Event::Received)) {
        session.handle(now, event, &mut actions);
    }

    // It sends only whole messages, and nothing that a router says reaches a log as control characters.
    for action in actions {
        let Action::Send(sent) = action else { continue };
        let mut rest = sent.as_slice();
        while decode::message(&mut rest).unwrap().is_some() {}
        assert!(rest.is_empty());
    }
    assert!(session.view().last_fault.is_none_or(|error| !error.to_string().contains(char::is_control)));
});
