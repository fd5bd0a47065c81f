//! Rule 7: two holders that do not hear each other learn of it from a standby that hears both.

use std::time::Duration;

use super::Standby;
use crate::base::BootTime;
use crate::election::group::context::Context;
use crate::election::group::peers::Peer;
use crate::election::{Node, Note};

/// Reports that waited in the sockets are all read within this time, so they do not pass for a holder that goes on.
const BACKLOG_READ_WITHIN: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TwoHolders {
    since: BootTime,
    is_reported: bool,
}

impl Standby {
    /// The note for the reply to `holder`'s heartbeat, if another node goes on reporting that it holds the VIP too.
    pub(super) fn note_second_holder(&mut self, cx: &Context, holder: Node) -> Option<Note> {
        let now = cx.now();
        let is_second = |peer: &&Peer| {
            peer.node != holder && peer.is_working_holder() && now - peer.last_seen < cx.intervals.overdue()
        };
        let Some(second) = cx.peers.iter().find(is_second) else {
            self.forget_second_holder();
            return None;
        };
        let two = self.two_holders.get_or_insert(TwoHolders { since: now, is_reported: false });
        let goes_on = second.last_seen > two.since + BACKLOG_READ_WITHIN;
        two.is_reported |= goes_on;
        goes_on.then_some(Note::SecondHolder)
    }

    /// The holder that stays may never have heard the other's announcements, so it is asked to repeat its own.
    pub(super) fn forget_second_holder(&mut self) {
        self.needs_reannouncement |= self.two_holders.take().is_some_and(|two| two.is_reported);
    }
}
