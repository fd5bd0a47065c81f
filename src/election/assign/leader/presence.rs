//! When the leader sends its presence beacon (rule 2), and whether that must say that it hears nobody.

use std::mem;
use std::time::Duration;

use crate::base::BootTime;
use crate::election::assign::context::Context;
use crate::election::timing::PRESENCE_EVERY;

pub struct Presence {
    next: BootTime,
    gap: Duration,
    sent: BootTime,
    pub is_isolated: bool,
    /// Silence before this, when the node was not yet the leader or was stalled, does not make it isolated.
    listening_since: BootTime,
}

impl Presence {
    pub fn new(cx: &Context) -> Self {
        let now = cx.now();
        Self { next: now, gap: cx.intervals.claim_wait(), sent: now, is_isolated: false, listening_since: now }
    }

    /// Another node must learn of this leader before its claim can succeed.
    pub fn send_soon(&mut self, cx: &Context) {
        self.next = self.next.min(self.sent + cx.intervals.claim_wait());
    }

    pub fn was_stalled(&mut self, now: BootTime) {
        self.next = now;
        if !self.is_isolated {
            self.listening_since = now;
        }
    }

    /// Whether a beacon must be sent now.
    pub fn is_due(&mut self, cx: &mut Context) -> bool {
        let is_isolated = cx.reception.is_isolated(&mut cx.timer, self.listening_since);
        if mem::replace(&mut self.is_isolated, is_isolated) != is_isolated {
            // The link may swap two beacons that are sent together, and the members would then believe the older one.
            self.next = cx.now().max(self.sent + cx.intervals.beacon_spacing());
        }
        let is_due = cx.timer.every(&mut self.next, self.gap);
        if is_due {
            (self.sent, self.gap) = (cx.now(), (self.gap * 2).min(PRESENCE_EVERY));
        }
        is_due
    }
}
