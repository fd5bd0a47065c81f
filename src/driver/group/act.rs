//! Hands an event to the election, and carries out the actions that come back.

use std::mem;
use std::time::Duration;

use tracing::{Span, debug, info};

use super::runner::Runner;
use crate::base::BootTime;
use crate::election::{Action, Change, Event, StoreEvent};
use crate::net::sys::boot_time;
use crate::net::{self, Announcer, Reach};

/// The daemon can be stalled between a decision and its actions. After this long, another node may be the holder.
const STALE_AFTER: Duration = Duration::from_secs(1);

/// A decision to take the VIP keeps for no longer than a "go" does.
const TAKE_WITHIN: Duration = Duration::from_millis(50);

/// What has gone wrong so far among one event's actions.
#[derive(Default)]
struct Setback {
    /// The VIPs are not all on their links, and the election must be told.
    report: Option<Event>,
}

impl Setback {
    fn is_off_the_link(&self) -> bool {
        matches!(self.report, Some(Event::AddressRefused | Event::RefreshLate))
    }
}

impl Runner {
    pub(super) fn handle(&mut self, event: Event) {
        let mut next = Some(event);
        while let Some(event) = next {
            let mut actions = mem::take(&mut self.actions);
            let now = boot_time();
            self.election.handle(now, event, &mut actions);
            next = self.carry_out(&actions, now);
            actions.clear();
            self.actions = actions;
        }
    }

    /// Returns the event that reports a failure. Whatever can wait, such as the log, waits until the end.
    pub(super) fn carry_out(&mut self, actions: &[Action], decided: BootTime) -> Option<Event> {
        let mut setback = Setback::default();
        let is_stale = || boot_time() - decided > STALE_AFTER;
        for action in actions {
            match action {
                // A stale heartbeat would depose the next holder, while a lost packet is expected.
                Action::Frame { .. } | Action::Send { .. } | Action::Announce(_) if is_stale() => {}
                Action::Take if boot_time() - decided > TAKE_WITHIN => setback.report = Some(Event::RefreshLate),
                _ => self.act(*action, &mut setback),
            }
        }
        for action in actions {
            match *action {
                Action::Tell(Change::Gained(_) | Change::Restored) if setback.is_off_the_link() => {}
                Action::Tell(change) => {
                    self.journal.change(change, self.links.lead_name(), Some(&self.peers), boot_time())
                }
                Action::ResetConnections => self.reset_connections(),
                _ => {}
            }
        }
        if actions.contains(&Action::Release) {
            self.journal.standing_by();
        }
        setback.report
    }

    fn act(&mut self, action: Action, setback: &mut Setback) {
        match action {
            Action::Take => {
                self.unreleased = false;
                if !self.journal.attempt("add", self.links.take()) {
                    setback.report = Some(Event::AddressRefused);
                }
            }
            Action::Refresh { by } => setback.report = setback.report.or(self.refresh(by)),
            Action::Announce(_) if setback.report.is_some() => {}
            Action::Announce(vips) => _ = self.journal.attempt("announce", self.links.announcer().announce(vips)),
            Action::Release => {
                self.journal.attempt("withdraw", self.links.announcer().withdraw());
                self.release();
            }
            Action::Linger(lifetime) => _ = self.journal.attempt("extend the life of", self.links.linger(lifetime)),
            Action::Frame { .. } | Action::Send { .. } if self.unreleased => {}
            // A frame or an echo that cannot be sent is as good as lost, which the election expects.
            Action::Frame { to, ask, message } => _ = self.links.send_frame(to, ask, message),
            Action::Send { to, datagram } => {
                let (Some(local), now) = (self.local, boot_time()) else { return };
                match self.links.prepare_to_reach(to, now) {
                    Reach::NotNow => {}
                    reach => self.peers.send(local, to, datagram, reach == Reach::Confirmed, now),
                }
            }
            Action::Echo { to, stamp } => {
                let (Some(local), Some(echoes)) = (self.local, &self.echoes) else { return };
                match self.links.prepare_to_reach(to, boot_time()) {
                    Reach::NotNow => {}
                    reach => _ = echoes.send(local.me.address, local.reach(to, 0), stamp, reach == Reach::Confirmed),
                }
            }
            // A released Lease would tell the others that the address is gone.
            Action::Write(_) if self.unreleased => setback.report = Some(Event::Store(StoreEvent::WriteFailed)),
            Action::Write(write) => self.store.iter().for_each(|store| store.write(write)),
            Action::Moved(outcome) => _ = self.mover.take().map(|reply| reply.send(outcome)),
            Action::Stopped(holder_state) => self.stopped = Some(holder_state),
            Action::Tell(_) | Action::ResetConnections | Action::WarnOtherGroups(_) => {}
        }
    }

    fn release(&mut self) {
        let released = self.links.release().or_else(|_| self.links.release());
        self.unreleased = !self.journal.attempt("remove", released);
    }

    /// Tries a failed release again, until it works or the VIPs have expired.
    pub(super) fn finish_release(&mut self) {
        if self.unreleased {
            self.release();
            self.unreleased &= !self.links.present().is_empty();
        }
    }

    fn refresh(&mut self, by: BootTime) -> Option<Event> {
        if boot_time() > by {
            return Some(Event::RefreshLate);
        }
        let refreshed = self.links.refresh();
        if boot_time() > by {
            return Some(Event::RefreshLate);
        }
        (!self.journal.attempt("refresh", refreshed)).then_some(Event::AddressRefused)
    }

    fn reset_connections(&mut self) {
        let (vips, span) = (self.vips.clone(), Span::current());
        self.resetting = Some(self.runtime.spawn_blocking(move || {
            span.in_scope(|| match net::reset_connections(&vips) {
                Ok(0) => {}
                Ok(count) => info!("closed {count} local sockets that used the VIP"),
                Err(error) => debug!("cannot close local sockets that use the VIP: {error}"),
            });
        }));
    }
}

#[cfg(test)]
mod in_a_namespace {
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

    use super::super::bench::plain_runner;
    use super::super::journal::Journal;
    use super::super::{HookEvent, Transition};
    use super::*;
    use crate::election::Loss;
    use crate::net::sandbox::{self, PATIENCE, ip};

    fn allow_changes(allowed: bool) {
        let mut sets = capabilities(None).unwrap();
        sets.effective.set(CapabilitySet::NET_ADMIN, allowed);
        set_capabilities(None, sets).unwrap();
    }

    fn run_until(runner: &mut Runner, done: impl Fn(&Runner) -> bool) {
        let started = boot_time();
        while !done(runner) {
            assert!(boot_time() - started < PATIENCE);
            runner.turn();
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    #[tokio::test]
    async fn a_vip_that_the_kernel_refused_is_not_reported_as_gained() {
        sandbox::enter();
        ip("link add name eth0 up type veth peer name eth1");
        ip("link set dev eth1 up");
        ip("address add 192.0.2.11/24 dev eth0");
        let vips = [[192, 0, 2, 100].into()];
        let mut runner = plain_runner(&vips, None);
        let (sender, mut hook_events) = tokio::sync::mpsc::channel(16);
        runner.journal = Journal::new(&vips, sender);

        allow_changes(false);
        run_until(&mut runner, |runner| runner.journal.last_move.is_some());
        allow_changes(true);
        let events = Vec::from_iter(std::iter::from_fn(|| hook_events.try_recv().ok()));
        assert!(!events.iter().any(|event| matches!(event, HookEvent::Moved(Transition::Gained(_)))), "{events:?}");
        assert_eq!(events.last(), Some(&HookEvent::Moved(Transition::Lost(Loss::AddressRefused))));
        assert_eq!((runner.journal.counters.gains, runner.journal.counters.losses), (0, 0));
    }

    #[tokio::test]
    async fn a_node_whose_release_failed_is_silent_until_a_later_try_works() {
        sandbox::enter();
        ip("link add name eth0 up type veth peer name eth1");
        ip("link set dev eth1 up");
        ip("address add 192.0.2.11/24 dev eth0");
        let mut runner = plain_runner(&[[192, 0, 2, 100].into()], None);
        run_until(&mut runner, |runner| runner.links.frames_sent() > 0);
        // This copy never expires, so only a release can end it.
        ip("address replace 192.0.2.100/32 dev eth0");
        runner.deliver();

        allow_changes(false);
        runner.carry_out(&[Action::Release], boot_time());
        let (sent, failed) = (runner.links.frames_sent(), boot_time());
        let message = crate::wire::marker::Marker::decode(&[b"vd\x01".as_slice(), &[0; 21]].concat()).unwrap().message;
        runner.carry_out(&[Action::Frame { to: None, ask: crate::election::Ask::Nothing, message }], failed);
        runner.finish_release();
        assert!(runner.unreleased && runner.links.frames_sent() == sent);

        allow_changes(true);
        runner.chores();
        assert!(!runner.unreleased && ip("address show to 192.0.2.100").is_empty());
    }
}
