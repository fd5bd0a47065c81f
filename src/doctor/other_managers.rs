//! keepalived or vip-manager beside a running vipd, now or after the next boot. Before vipd runs, either is expected.

use super::{Case, Finding, Report};
use crate::base::other_managers::{self, OtherManager};

const CHECK: &str = "keepalived and vip-manager on this node";

pub fn examine(case: &Case<'_>, report: &mut Report) {
    let groups = case.groups().iter().filter(|group| case.status(group).is_some());
    let vips = Vec::from_iter(groups.flat_map(|group| group.election.vips.iter().copied()));
    if vips.is_empty() {
        return;
    }
    report.checked(CHECK);
    let fix = |unit: &str| {
        format!("Run `systemctl disable --now {unit}`. If it has other work to do, take the VIP out of its settings.")
    };
    for OtherManager { name, vip, evidence } in other_managers::running(&vips) {
        let summary = format!("{name} runs beside vipd, and may take {vip} whichever node vipd elects");
        report.found(Finding::new("other_manager", summary).seen(evidence).fix(fix(name)));
    }
    for (unit, OtherManager { name, vip, evidence }) in other_managers::enabled(&vips) {
        let finding =
            Finding::new("other_manager_enabled", format!("{name} will start at the next boot, and take {vip}"));
        report.found(finding.seen(format!("{unit} is enabled")).seen(evidence).fix(fix(&unit)));
    }
}
