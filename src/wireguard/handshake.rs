//! Decides when the holder begins a handshake. It does no I/O.
//!
//! The peer sends in the session of the last handshake, whichever node made it. The kernel would repeat a lost
//! handshake only after 5 s, and would notice only after 15 s that another node has made a later one.

use std::time::Duration;

use crate::base::BootTime;

/// A new handshake voids the last one's answer, so the pauses grow until they exceed the round trip.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The handshakes of one stay on this node.
pub struct Handshakes {
    /// Present until the peer has sent something that this node could decrypt.
    wait: Option<Wait>,
    has_answered: bool,
}

struct Wait {
    received_before: Option<u64>,
    until: BootTime,
    pause: Duration,
}

impl Handshakes {
    /// For a node that has just taken the tunnel. The first handshake is due at once.
    pub fn new(now: BootTime) -> Self {
        Self { wait: Some(Wait { received_before: None, until: now, pause: FIRST_PAUSE }), has_answered: false }
    }

    /// Another node may have made a handshake. If traffic goes on arriving it has not, and none is needed.
    pub fn doubt(&mut self, now: BootTime, received: u64) {
        self.wait.get_or_insert(Wait { received_before: Some(received), until: now + FIRST_PAUSE, pause: FIRST_PAUSE });
    }

    pub fn deadline(&self) -> Option<BootTime> {
        self.wait.as_ref().map(|wait| wait.until)
    }

    /// Call it at the deadline, with the bytes received from the peer so far. Returns whether to begin a handshake.
    pub fn on_deadline(&mut self, now: BootTime, received: u64) -> bool {
        let Some(Wait { received_before, pause, .. }) = self.wait.take() else { return false };
        // The count begins again at zero when the link gets another peer.
        if received_before.is_some_and(|before| before != received && received != 0) {
            self.has_answered = true;
            return false;
        }
        let next = (2 * pause).min(LONGEST_PAUSE);
        self.wait = Some(Wait { received_before: Some(received), until: now + pause, pause: next });
        true
    }

    /// The peer has answered none of the handshakes of the last 3 s or more.
    pub fn is_silent(&self) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.pause == LONGEST_PAUSE)
    }

    pub fn is_up(&self) -> bool {
        self.has_answered && !self.is_silent()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Goes to the next deadline, and returns the time in milliseconds if a handshake begins then.
    fn step(handshakes: &mut Handshakes, received: u64) -> Option<u128> {
        let now = handshakes.deadline().unwrap();
        handshakes.on_deadline(now, received).then(|| (now - BootTime::default()).as_millis())
    }

    #[test]
    fn a_new_holder_repeats_its_handshake_until_the_peer_answers() {
        let mut handshakes = Handshakes::new(BootTime::default());
        assert_eq!([(); 4].map(|()| step(&mut handshakes, 500)), [0, 200, 600, 1400].map(Some));
        assert!(!handshakes.is_silent() && !handshakes.is_up());
        assert_eq!([(); 3].map(|()| step(&mut handshakes, 500)), [3000, 6200, 11_200].map(Some));
        assert!(handshakes.is_silent());
        assert_eq!(step(&mut handshakes, 592), None);
        assert!(handshakes.is_up() && handshakes.deadline().is_none());
    }

    #[test]
    fn an_announcement_costs_a_handshake_only_if_nothing_arrives() {
        let mut handshakes = Handshakes::new(BootTime::default());
        assert_eq!([0, 92].map(|received| step(&mut handshakes, received)), [Some(0), None]);
        handshakes.doubt(BootTime::default(), 1000);
        assert_eq!(step(&mut handshakes, 2000), None);
        handshakes.doubt(BootTime::default(), 2000);
        assert_eq!(step(&mut handshakes, 2000), Some(200));
        assert!(handshakes.is_up());
    }
}
