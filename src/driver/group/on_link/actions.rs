//! Carries out the actions of a group's election.

use super::OnLink;
use crate::base::BootTime;
use crate::driver::effects::Step;
use crate::driver::group::running::Context;
use crate::election::{Action, Change, Event};
use crate::net::sys::boot_time;
use crate::net::{Network, Reach};

impl OnLink {
    /// Carries out those that the guard allows. Whatever can wait, such as the log, waits until the end.
    pub(super) fn carry_out(&mut self, cx: &mut Context, network: &mut Network, actions: &[Action], decided: BootTime) {
        self.guard.begin(decided);
        let can_wait = |action: &&Action| matches!(action, Action::Log(_) | Action::ResetConnections);
        for action in actions.iter().filter(|action| !can_wait(action)).chain(actions.iter().filter(can_wait)) {
            if self.guard.allows(action, boot_time()) {
                self.act(cx, network, *action);
            }
        }
        if actions.contains(&Action::Release) {
            cx.log.standing_by();
        }
    }

    fn act(&mut self, cx: &mut Context, network: &mut Network, action: Action) {
        match action {
            Action::Take | Action::Refresh { .. } => {
                let step = if action == Action::Take { Step::Take } else { Step::Refresh };
                let succeeded = cx.run(&mut self.effects, step, network).is_ok();
                self.guard.record(&action, succeeded, boot_time());
            }
            Action::Announce(vips, forms) => {
                self.effects.links.forms = forms;
                self.announced.clear();
                self.announced.extend(vips.iter().filter_map(|vip| cx.vips.get(usize::from(vip.0))));
                _ = cx.log.attempt(Step::Announce, self.effects.run(Step::Announce, &self.announced, network));
            }
            Action::Release => {
                self.may_have_old_sockets = true;
                _ = cx.run(&mut self.effects, Step::Withdraw, network);
                let succeeded = self.release(cx, network) || self.release(cx, network);
                self.guard.record(&action, succeeded, boot_time());
            }
            Action::ResetConnections => self.depart(cx, network),
            Action::Linger(lifetime) => _ = cx.run(&mut self.effects, Step::Linger(lifetime), network),
            Action::Frame { to, ask, message } => self.effects.links.send_frame(to, ask, message, network),
            Action::Send { to, datagram } => {
                let (Some(local), now) = (self.local, boot_time()) else { return };
                match self.effects.links.prepare_to_reach(to, now, network) {
                    Reach::NotNow => {}
                    reach => self.peers.send(local, to, datagram, reach == Reach::Confirmed, now),
                }
            }
            // An echo that cannot be sent is as good as lost, which the election expects.
            Action::Echo { to, stamp } => {
                let (Some(local), Some(echoes)) = (self.local, &self.echoes) else { return };
                match self.effects.links.prepare_to_reach(to, boot_time(), network) {
                    Reach::NotNow => {}
                    reach => _ = echoes.send(local.me.address, local.reach(to, 0), stamp, reach == Reach::Confirmed),
                }
            }
            Action::EchoVip { mac, vip } => _ = self.effects.links.send_echo(mac, vip, network),
            Action::Write(write) => cx.store.iter().for_each(|store| store.write(write)),
            Action::WarnOtherGroups(warning) => self.switch_ports.tell_others(&self.mailbox, Event::Warned(warning)),
            Action::Moved(outcome) => _ = cx.mover.take().map(|reply| reply.send(outcome)),
            Action::Stopped(holder_state) => (self.has_stopped, cx.holder_state) = (true, holder_state),
            Action::Log(change) => {
                cx.log.change(change, self.effects.links.lead_name(), Some(&self.peers));
                if matches!(change, Change::Following(_)) && self.may_have_old_sockets {
                    self.depart(cx, network);
                }
            }
        }
    }

    fn depart(&mut self, cx: &mut Context, network: &mut Network) {
        self.may_have_old_sockets = false;
        _ = cx.run(&mut self.effects, Step::Depart, network);
    }

    fn release(&mut self, cx: &mut Context, network: &mut Network) -> bool {
        cx.run(&mut self.effects, Step::Release, network).is_ok()
    }

    /// Tries a failed release again, until it works or the VIPs have expired.
    pub(super) fn finish_release(&mut self, cx: &mut Context, network: &mut Network) {
        if self.guard.is_unreleased() {
            let are_gone = self.release(cx, network) || self.effects.links.present().is_empty();
            self.guard.record(&Action::Release, are_gone, boot_time());
        }
    }
}
