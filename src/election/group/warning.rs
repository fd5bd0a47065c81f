//! Rule 13: a group warns the others on its port of a change that their slots would let them notice too late.

use super::budget::WINDOW;
use super::context::Context;
use crate::base::{BootTime, Mac};
use crate::election::Action;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Warning {
    /// The group has found a second holder, so a partition may have healed.
    Rival,
    /// The host that had the group's VIPs, and showed that only in slots, has gone silent.
    HolderSilent(Mac),
    /// The group has taken its VIPs.
    Takeover,
}

/// The latest warnings from other groups and when they came, newest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Warnings([Option<(Warning, BootTime)>; 8]);

impl Warnings {
    pub fn record(&mut self, now: BootTime, warning: Warning) {
        self.0.rotate_right(1);
        self.0[0] = Some((warning, now));
    }

    /// Those of the last second.
    pub fn recent(&self, now: BootTime) -> impl Iterator<Item = Warning> {
        self.0.iter().flatten().filter(move |(_, received)| now - *received < WINDOW).map(|(warning, _)| *warning)
    }
}

impl Context {
    /// Once two groups have given a warning, every group has received it, so no third one repeats it.
    pub fn warn_other_groups(&mut self, warning: Warning) {
        if self.port.is_shared() && self.warnings.recent(self.now()).filter(|it| *it == warning).count() < 2 {
            self.act(Action::WarnOtherGroups(warning));
        }
    }
}
