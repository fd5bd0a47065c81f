//! One program's run of one case on two nodes: a start, a rest, a restart, a planned stop and a power loss.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::case::Case;
use crate::lab::*;
use crate::program::Program;
use crate::releases;

/// The time from the start until the rest. keepalived repeats its announcements after 5 s.
const SETTLING: Duration = secs(6);
/// How long a starting daemon is left to join or take over, beyond the time that the first start took.
const JOINING: Duration = secs(2);

/// A figure is missing if its step, or an earlier one, timed out.
#[derive(Default)]
pub struct Figures {
    pub start: Option<Duration>,
    pub alone: Option<Cost>,
    pub in_a_pair: Option<Cost>,
    pub moved_by_restart: Option<usize>,
    pub planned_stop: Option<Duration>,
    pub power_loss: Option<Duration>,
}

/// What the daemons use at rest. Each figure is that of the node which has the most.
#[derive(Clone, Copy)]
pub struct Cost {
    pub cpu_percent: f64,
    pub descriptors: usize,
    pub memory_mib: f64,
    /// In the busiest second.
    pub arp_frames: usize,
}

pub struct Trial {
    lab: Lab,
    program: Program,
    groups: Vec<Vec<IpAddr>>,
    timeout: Duration,
}

impl Trial {
    pub fn run(case: Case, program: Program, rest: Duration, timeout: Duration) -> Figures {
        let lab = Lab::with_nodes(["a", "b"]).vips([]).build();
        case.prepare(&lab);
        let groups = lab.add_groups(case.group_count().min(program.max_groups()), case.group_size());
        let (trial, mut figures) = (Self { lab, program, groups, timeout }, Figures::default());
        if trial.measure(rest, &mut figures).is_none() {
            eprintln!("{} did not finish with {case}. LAB_LOG=1 prints its log.", program.name());
        }
        figures
    }

    fn measure(&self, rest: Duration, figures: &mut Figures) -> Option<()> {
        let [first, second] = self.lab.each_node();
        let started = Instant::now();
        self.start(&first);
        self.holders()?;
        let start = *figures.start.insert(started.elapsed());
        let start_and_join = |node: &Host| {
            self.start(node);
            sleep(start + JOINING);
            node.has_daemon().then_some(())
        };
        sleep(SETTLING);
        figures.alone = self.cost_at_rest(rest);
        start_and_join(&second)?;
        figures.in_a_pair = self.cost_at_rest(rest);

        let (before, since) = (self.roles()?, Instant::now());
        before.holder.kill();
        start_and_join(&before.holder)?;
        let taken = self.lab.first_announcements(&before.standby, since);
        figures.moved_by_restart = Some(before.vips.iter().filter(|vip| taken.contains_key(vip)).count());

        let before = self.roles()?;
        figures.planned_stop = Some(self.planned_stop(&before)?);
        before.holder.daemon().wait_for_exit();
        start_and_join(&before.holder)?;
        figures.power_loss = Some(self.power_loss(&self.roles()?)?);
        Some(())
    }

    fn start(&self, node: &Host) {
        self.program.start(&self.lab, node, &self.groups);
    }

    /// Waits until every VIP answers.
    fn holders(&self) -> Option<BTreeMap<IpAddr, MacAddr>> {
        Scanner::new(&self.lab, self.timeout).until_answered(&self.groups.concat())
    }

    fn roles(&self) -> Option<Roles> {
        let holders = self.holders()?;
        let vips_of = |node: &Host| Vec::from_iter(holders.keys().copied().filter(|vip| holders[vip] == node.mac()));
        let mut nodes = self.lab.each_node();
        nodes.sort_by_key(|node| vips_of(node).len());
        let [standby, holder] = nodes;
        Some(Roles { vips: vips_of(&holder), holder, standby })
    }

    fn cost_at_rest(&self, window: Duration) -> Option<Cost> {
        let nodes = Vec::from_iter(self.lab.nodes().into_iter().filter(Host::has_daemon));
        let daemons = Vec::from_iter(nodes.iter().map(Host::daemon));
        let cpu_times = || Vec::from_iter(daemons.iter().map(Process::cpu_time));
        let (before, since) = (cpu_times(), Instant::now());
        sleep(window);
        let cpu = cpu_times().into_iter().zip(before).map(|(after, before)| after.saturating_sub(before)).max()?;
        Some(Cost {
            cpu_percent: 100.0 * cpu.div_duration_f64(since.elapsed()),
            descriptors: daemons.iter().map(Process::descriptors).max()?,
            memory_mib: daemons.iter().map(|daemon| daemon.memory_kib("Pss")).max()? as f64 / 1024.0,
            arp_frames: nodes.iter().map(|node| self.lab.busiest_second_since(node, since).len()).max()?,
        })
    }

    /// The longest time from the deletion of a VIP until its announcement by the other node.
    fn planned_stop(&self, roles: &Roles) -> Option<Duration> {
        let (since, mut announced) = (Instant::now(), None);
        let released = releases::during(&roles.holder, || {
            roles.holder.daemon().signal(Signal::TERM);
            announced = self.wait_for_announcements(roles, since);
        });
        // A VIP that was announced while the old holder still had it has no gap.
        let gap = |(vip, at): (IpAddr, Instant)| at.saturating_duration_since(*released.get(&vip).unwrap_or(&at));
        announced?.into_iter().map(gap).max()
    }

    /// The time from the cut until the last VIP is announced.
    fn power_loss(&self, roles: &Roles) -> Option<Duration> {
        let since = Instant::now();
        roles.holder.power_off();
        Some(self.wait_for_announcements(roles, since)?.into_values().max()? - since)
    }

    /// When the standby first announced each of the holder's VIPs. It must answer for them too.
    fn wait_for_announcements(&self, roles: &Roles, since: Instant) -> Option<BTreeMap<IpAddr, Instant>> {
        while since.elapsed() < self.timeout {
            // The frames have the kernel's time stamps, so there is no need to compete with the daemons for a core.
            sleep(millis(500));
            let mut announced = self.lab.first_announcements(&roles.standby, since);
            announced.retain(|vip, _| roles.vips.contains(vip));
            if announced.len() == roles.vips.len() {
                return self.holders().map(|_| announced);
            }
        }
        None
    }
}

/// The node that holds the most VIPs, which is normally all of them, and the other node.
struct Roles {
    holder: Host,
    vips: Vec<IpAddr>,
    standby: Host,
}
