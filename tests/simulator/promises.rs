//! The promises, checked at every step against what is really on the links. Each states when it does not apply.

use std::collections::VecDeque;

use crate::election::{Action, Cause, Change, Datagram, Gain, Loss, Outcome, Require, Role, Write};
use crate::world::{MAX_HOSTS, MS, Nanos, SECOND, SentFrame, Setup, World};

pub const FRAMES_A_SECOND: usize = 12;

#[derive(Clone, Default)]
pub struct Checker {
    pub broken: Option<String>,
    /// Only harmless faults are happening, and the VIP has settled (P4).
    pub steady: bool,
    pub last_change: Nanos,
    pub lease_deleted: Option<Nanos>,
    /// When each kernel last refused the VIP. Its node then leaves the VIP to others for 5 s.
    pub refused: [Option<Nanos>; MAX_HOSTS],
    pub resumed: [Option<Nanos>; MAX_HOSTS],
    /// When another group on each machine last warned this one.
    pub warned: [Option<Nanos>; MAX_HOSTS],
    /// How many machines have the VIP, and since when each has.
    holders: usize,
    held_since: [Nanos; MAX_HOSTS],
    /// Each machine's frames in the last second, and for a reply, who asked.
    frames: [VecDeque<(Nanos, Option<usize>)>; MAX_HOSTS],
}

impl Checker {
    /// A new process cannot know what a killed one sent.
    pub fn forget_frames(&mut self, host: usize) {
        self.frames[host].clear();
    }
}

impl World {
    pub fn fail(&mut self, why: String) {
        self.log(None, || format!("BROKEN: {why}"));
        self.checker.broken.get_or_insert(why);
    }

    /// Since when ARP has passed promptly both ways between two machines, if it does.
    fn connected_since(&self, one: usize, other: usize) -> Option<Nanos> {
        let (a, b) = (&self.hosts[one], &self.hosts[other]);
        let add_fault = self.wire.disturbed_until[one][other].max(self.wire.disturbed_until[other][one]).unwrap_or(0);
        (a.is_attached() && b.is_attached() && self.wire.joins(one, other))
            .then_some(add_fault.max(a.attached_since).max(b.attached_since))
    }

    fn connected_for(&self, one: usize, other: usize, time: Nanos) -> bool {
        self.connected_since(one, other).is_some_and(|since| since + time <= self.now)
    }

    fn running_for(&self, host: usize, time: Nanos) -> bool {
        self.hosts[host].is_running() && self.hosts[host].running_since + time <= self.now
    }

    fn vipd_holders(&self) -> impl Iterator<Item = usize> {
        self.holders().filter(|&host| self.hosts[host].vip.is_some_and(|vip| vip.is_vipds))
    }

    pub fn vip_changed(&mut self, host: usize) {
        self.checker.holders = self.holders().count();
        (self.checker.last_change, self.checker.held_since[host]) = (self.now, self.now);
        if self.checker.steady {
            self.fail(format!("P4: the VIP came to or left n{host} without cause"));
        }
    }

    /// P2: no node adds a VIP that another answers for. A node that had it already only goes on having it.
    pub fn check_take(&mut self, host: usize, action: Action) {
        if self.hosts[host].vip.is_some() {
            return;
        }
        if action != Action::Take {
            return self.fail(format!("P2: a refresh brought back n{host}'s address"));
        }
        // A search remembers for two seconds that a MAC did not answer.
        let Some(other) = self.vipd_holders().find(|&other| self.connected_for(host, other, 3 * SECOND)) else {
            return;
        };
        // A node that is handed the VIP, or restores it, was the second holder's equal already.
        let was_contested = self.checker.held_since[other] < self.checker.last_change
            && self.checker.last_change + self.setup.heartbeat > self.now;
        if !was_contested {
            self.fail(format!("P2: n{host} added the VIP while n{other} answers for it"));
        }
    }

    /// What the guards are for: a node reports neither that it has a VIP that it lacks, nor that it has released one
    /// that it has.
    pub fn check_reports(&mut self, host: usize, action: Action) {
        let reports_holding = match action {
            Action::Frame { message, .. } | Action::Send { datagram: Datagram { message, .. }, .. } => {
                message.report.role == Role::Holder
            }
            Action::Announce(..) | Action::Log(Change::Gained(_) | Change::Restored) => true,
            _ => false,
        };
        // Somebody may remove the VIP during a stall that is too short to make a packet stale.
        let lacks_vip = self.hosts[host].vip.is_none() && self.now > self.checker.held_since[host] + 1100 * MS;
        if reports_holding && lacks_vip {
            self.fail(format!("n{host} acts as the holder without the VIP"));
        }
        if matches!(action, Action::Write(Write::Release { .. }))
            && self.hosts[host].vip.is_some_and(|vip| vip.is_stuck)
        {
            self.fail(format!("n{host} releases the Lease while it has the VIP"));
        }
    }

    /// P2 and P3: how long two nodes may have the VIP together.
    pub fn check_overlap(&mut self) {
        if self.checker.holders < 2 {
            return;
        }
        let pairs = self.vipd_holders().flat_map(|one| self.vipd_holders().map(move |other| (one, other)));
        let broken = pairs.filter(|(one, other)| one < other).find_map(|(one, other)| self.overlap(one, other));
        if let Some(why) = broken {
            self.fail(why);
        }
    }

    fn overlap(&self, one: usize, other: usize) -> Option<String> {
        let both = |test: &dyn Fn(usize) -> bool| test(one) && test(other);
        let lasted = self.now - self.checker.held_since[one].max(self.checker.held_since[other]);
        let holds = |host: usize| self.hosts[host].daemon.as_ref().is_some_and(|daemon| daemon.holds);
        if lasted > SECOND
            && self.connected_for(one, other, SECOND)
            && both(&|host| holds(host) && self.running_for(host, SECOND))
        {
            return Some(format!(
                "P2: n{one} and n{other} have reached each other for a second, and both hold the VIP"
            ));
        }
        // A machine that was paused cannot know what it missed, and nor can those that receive its messages.
        let paused = self.hosts.iter().any(|host| host.paused_at.is_some())
            || self.checker.resumed.iter().flatten().any(|&resumed| resumed + 20 * SECOND > self.now - lasted);
        let allowed = match self.setup.require? {
            _ if paused => true,
            // An address that cannot be removed stays until it expires.
            _ if [one, other].iter().any(|&host| self.hosts[host].vip.is_some_and(|vip| vip.is_stuck)) => true,
            Require::Lease => self.checker.lease_deleted.is_some_and(|deleted| deleted + 20 * SECOND > self.now),
            Require::Quorum => {
                lasted <= 6 * SECOND && !both(&|host| self.running_for(host, self.setup.heartbeat * 26 / 10))
            }
        };
        (!allowed).then(|| format!("P3: n{one} and n{other} both have the VIP"))
    }

    /// P5: the VIP goes to a node that is not ready only for want of one that is.
    pub fn check_change(&mut self, host: usize, change: Change) {
        // A report takes a moment to arrive, so only readiness that has lasted counts.
        let has_been = |host: usize, ready: bool, time: Nanos| {
            self.hosts[host].daemon.as_ref().is_some_and(|daemon| {
                (daemon.checked.0 == Outcome::Passed) == ready && daemon.checked.1 + time <= self.now
            })
        };
        let is_barred = self.setup.witness == Some(host) || (self.setup.check_required && has_been(host, false, 0));
        if is_barred && matches!(change, Change::Gained(gain) if gain != Gain::Inherited) {
            return self.fail(format!("P5: n{host} took the VIP as a witness, or while its required check fails"));
        }
        let passed_over = match change {
            Change::Lost(Loss::HandedOver { to, cause })
                if !matches!(cause, Cause::Stopping | Cause::Unreachable | Cause::LostLink) =>
            {
                let to = Setup::host_at(to.address);
                (has_been(host, true, 0) && has_been(to, false, 3 * SECOND)).then_some((host, to))
            }
            Change::Gained(Gain::Vacant | Gain::Silence(_)) if has_been(host, false, 3 * SECOND) => {
                let unhindered = !self.setup.store && self.setup.require.is_none() && self.checker.holders == 1;
                let is_free = |other: usize| {
                    let host = &self.hosts[other];
                    self.checker.refused[other].is_none_or(|at| at + 6 * SECOND < self.now)
                        && host.daemon.as_ref().is_some_and(|daemon| daemon.stopping.is_none())
                        && host.view(self.now).is_some_and(|view| !view.drained && view.link_faults.is_empty())
                };
                let settled =
                    |other| self.running_for(other, 4 * SECOND) && self.connected_for(host, other, 4 * SECOND);
                let ready = (0..self.hosts.len())
                    .find(|&other| has_been(other, true, 4 * SECOND) && settled(other) && is_free(other));
                ready.filter(|_| unhindered).map(|ready| (ready, host))
            }
            _ => None,
        };
        if let Some((ready, unready)) = passed_over {
            self.fail(format!("P5: n{unready} is not ready, and got the VIP although n{ready} is"));
        }
    }

    /// P5 with `--check-required`: a holder whose service is down lets go, whether or not another node takes the VIP.
    pub fn check_eligibility(&mut self, host: usize) {
        let is_overdue = |since| since + SECOND <= self.now && self.running_for(host, SECOND);
        let daemon = self.hosts[host].daemon.as_ref().filter(|_| self.setup.check_required);
        if daemon.is_some_and(|daemon| daemon.holds && daemon.down_since.is_some_and(is_overdue)) {
            self.fail(format!("P5: n{host} keeps the VIP while its required check fails"));
        }
    }

    /// P7, and rule 6 with `--require lease`: a live Lease is not overwritten.
    pub fn check_write(&mut self, host: usize) {
        let Some(lease) = self.store.lease else { return };
        let respected = !lease.by_vipd || self.setup.require == Some(Require::Lease);
        let live = self.now < lease.written + lease.duration * 98 / 100;
        if respected && live && lease.holder.is_some_and(|holder| holder != host) {
            self.fail(format!("P7: n{host} overwrote a live Lease"));
        }
    }

    /// P9. `asker` is the node whose probe the kernel is answering.
    pub fn count_frame(&mut self, host: usize, asker: Option<usize>) {
        if let Some(activity) = &mut self.activity {
            activity.frames.push(SentFrame { host, at: self.now });
        }
        // A large group keeps to the budget only at rest, which is checked from the activity.
        if self.setup.vips > 4 {
            return;
        }
        let (now, frames) = (self.now, &mut self.checker.frames[host]);
        frames.push_back((now, asker));
        while frames.front().is_some_and(|(sent, _)| sent + 1000 * MS <= now) {
            frames.pop_front();
        }
        if frames.len() <= FRAMES_A_SECOND {
            return;
        }
        // A node that loses answers probes again, and nothing can stop the kernel from answering again.
        let counts = |(_, asker): &&(Nanos, Option<usize>)| {
            asker.is_none_or(|asker| self.connected_for(host, asker, 2 * SECOND) && !self.hosts[host].proxy_arp)
        };
        let sent = self.checker.frames[host].iter().filter(counts).count();
        if sent > FRAMES_A_SECOND {
            let describe = |(sent, asker): &(Nanos, Option<usize>)| {
                format!("{}{}", (now - sent) / MS, asker.map_or(String::new(), |asker| format!(" (to n{asker})")))
            };
            let ages: Vec<String> = self.checker.frames[host].iter().map(describe).collect();
            self.fail(format!("P9: n{host} sent {sent} frames in a second, so many ms ago: {}", ages.join(", ")));
        }
    }
}
