//! The speaker alone, so that `benches/bgp.rs` can give it more prefixes than a group may have.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Speaker;
use crate::config::{Advertisement, Advertisements, Bgp, BgpPeer, Recipients};

pub struct LoneSpeaker(Speaker);

impl LoneSpeaker {
    /// Dials the router from the calling thread's network namespace, and announces nothing.
    pub fn dial(local_as: u32, router: IpAddr) -> Self {
        let (hold_time, peers) = (Duration::from_secs(90), vec![BgpPeer::at(Some(router), None)]);
        let settings = Bgp { local_as, router_id: None, hold_time, graceful_restart: None, peers };
        let speaker = Speaker::new("benchmark".into());
        speaker.configure(settings.sessions()).expect("a thread for the peer");
        speaker.withdraw(&[]);
        Self(speaker)
    }

    pub fn announce(&self, vips: &[IpAddr]) {
        let to_all = Advertisements::from([Advertisement { recipients: Recipients::All, attributes: Arc::default() }]);
        self.0.announce(vips.iter().map(|vip| (*vip, &to_all)));
    }
}
