//! `vipd doctor`

mod screen;

use std::env;
use std::io::Write;
use std::time::Duration;

use anyhow::bail;
use ipnet::IpNet;
use tokio::time::{Instant, sleep_until};

use super::groups::{self, Found};
use crate::base::Family;
use crate::base::logging::one_line;
use crate::config::{Group, Layer, Loaded, Sources};
use crate::daemon::control::{self, Reply, Request};
use crate::doctor::{self, Case, Finding, Range, Report, Use};
use crate::scripts;

/// The least time between the two readings of a daemon's status.
const SAMPLE_GAP: Duration = Duration::from_millis(1500);

/// Look for what would keep the VIP from working, and say how to fix it. It changes nothing
#[derive(clap::Args)]
#[command(after_help = "Before installing, give it the flags, variables or file of `vipd run`. \
                        With no --vip or --config, it asks the daemon on this node for its settings.")]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Leave out findings of this kind, such as no_subnet
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    ignore: Vec<String>,
    /// The pods' network, for a cluster that cannot be asked yet
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = cidr)]
    pod_cidr: Vec<IpNet>,
    /// The Services' network, for a cluster that cannot be asked yet
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = cidr)]
    service_cidr: Vec<IpNet>,
    #[command(flatten)]
    settings: Layer,
}

fn cidr(text: &str) -> Result<IpNet, &'static str> {
    text.trim().parse().map_err(|_| "Write a network and its prefix length, such as 10.96.0.0/12.")
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let given =
        [(arguments.pod_cidr, Use::Pods, "--pod-cidr"), (arguments.service_cidr, Use::Services, "--service-cidr")];
    let ranges = given.into_iter().flat_map(|(nets, used_for, flag)| {
        nets.into_iter().map(move |net| Range { net, used_for, source: flag.into() })
    });
    let sources = Sources::new(arguments.settings, env::vars_os())?;
    let mut report = super::block_on(examine(&sources, &Vec::from_iter(ranges)))?;
    report.findings.retain(|finding| !arguments.ignore.contains(&finding.kind));
    let text = if arguments.json { serde_json::to_string_pretty(&report)? + "\n" } else { screen::render(&report) };
    // The exit code must say whether there are findings, even if the pipe is closed.
    let written = anstream::stdout().write_all(text.as_bytes());
    match report.findings.len() {
        0 => Ok(written?),
        1 => bail!("1 finding"),
        count => bail!("{count} findings"),
    }
}

async fn examine(sources: &Sources, ranges: &[Range]) -> anyhow::Result<Report> {
    let mut report = Report::default();
    let (before, second_sample) = (groups::all().await?, Instant::now() + SAMPLE_GAP);
    let has_daemon = !(before.groups.is_empty() && before.processes.is_empty() && before.errors.is_empty());
    let mut settings = match has_daemon && !sources.selects_workload() {
        true => in_effect(sources, &before, &mut report).await?,
        false => vec![given(sources)?],
    };
    for loaded in &mut settings {
        loaded.settings = loaded.settings.with_leases(|dhcp, family| {
            let leases = before.leases().filter(|lease| lease.host_name == dhcp.host_name);
            leases.filter_map(|lease| lease.address).find(|address| Family::of(*address) == family)
        });
    }
    let services = before.processes.iter().filter_map(|(_, process)| process.services.as_ref());
    let running_pools = &Vec::from_iter(services.flat_map(|services| services.pools.clone()));
    for loaded in &settings {
        doctor::examine(&Case { loaded, running: &before.groups, running_pools, has_daemon, ranges }, &mut report)
            .await;
    }
    let commands = settings.iter().flat_map(|loaded| &loaded.settings.groups).flat_map(Group::commands);
    for why in scripts::unsafe_files(commands, sources.file()?.as_deref()) {
        report.found(
            Finding::new("unsafe_file", "another user can change what a check or a hook runs")
                .seen(why)
                .fix("Keep the settings, and each program that runs as root, where only root can write."),
        );
    }
    if !has_daemon {
        return Ok(report);
    }

    sleep_until(second_sample).await;
    let now = groups::all().await?;
    let is_given = |status| settings.iter().flat_map(|it| &it.settings.groups).any(|it| doctor::describes(status, it));
    for status in now.groups.iter().filter(|status| !sources.selects_workload() || is_given(*status)) {
        let before = before.groups.iter().find(|before| before.vips == status.vips).unwrap_or(status);
        doctor::daemon::examine(before, status, &mut report);
    }
    for (socket, status) in &now.processes {
        let before = before.processes.iter().find(|(before, _)| before == socket).map_or(status, |(_, before)| before);
        doctor::components::examine(before, status, &mut report);
    }
    let objections = super::ready::objections().await;
    if !objections.is_empty() {
        let finding = Finding::new("rollout_halted", "a new vipd is not ready to replace the one that runs").fix(
            "Correct its settings, or roll back. If the change is meant, roll it out without the pod's startupProbe \
             (in the chart, startupProbe.enabled=false).",
        );
        report.found(objections.into_iter().fold(finding, Finding::seen));
    }
    for error in now.reload_errors() {
        report.found(
            Finding::new(
                "reload_failed",
                "the last reload failed, so the daemon does not run with its file's settings",
            )
            .seen(one_line(error))
            .fix("Correct the settings, and run `vipd reload`. Until then, a restart may fail."),
        );
    }
    for error in now.errors {
        report.found(
            Finding::new("daemon_silent", "a vipd on this node gives no status")
                .seen(one_line(error))
                .fix("Read its log, and restart it."),
        );
    }
    Ok(report)
}

fn given(sources: &Sources) -> anyhow::Result<Loaded> {
    let loaded = sources.load().map_err(|error| match sources.selects_workload() {
        true => error,
        false => error.note("No vipd runs on this node, so there is none to ask for its settings."),
    })?;
    loaded.warnings.iter().for_each(super::warn);
    Ok(loaded)
}

/// The settings of each daemon on this node, under those that the command was given.
async fn in_effect(sources: &Sources, found: &Found, report: &mut Report) -> anyhow::Result<Vec<Loaded>> {
    const CHECK: &str = "the node, the link and the cluster";
    let mut descriptions = Vec::new();
    for socket in found.sockets() {
        match control::ask(socket, &Request::Settings).await {
            Ok(Reply::Done(description)) if !descriptions.contains(&description) => descriptions.push(description),
            Ok(Reply::Failed(why)) => report.skipped(CHECK, one_line(why)),
            Err(error) => report.skipped(CHECK, one_line(error)),
            Ok(_) => {}
        }
    }
    Ok(descriptions.iter().map(|description| sources.over_daemon(description)?.load()).collect::<Result<_, _>>()?)
}
