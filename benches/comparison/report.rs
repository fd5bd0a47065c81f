//! Writes the results as Markdown, between two markers in the page. The rest of the page is written by hand.

use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use clap::ValueEnum;

use crate::results::{Idle, Results, Summary};
use crate::setup::Setup;
use crate::trial::Fault;
use crate::{clients, plot, targets};

const BEGIN: &str = "<!-- The benchmark rewrites everything from here... -->\n";
const END: &str = "<!-- ...to here. -->\n";
const NOT_MEASURED: &str = "not measured";

pub fn publish(results: &Results, trials: usize, directory: &Path) {
    let page = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/internals/benchmarks.md")).unwrap();
    let sections = [
        setting(results, trials),
        "![The outage that the client saw, for each fault and program](benchmarks.svg)\n".to_owned(),
        "## Outage\n\nMedian / worst. 0 means that no datagram was lost or late.\n".to_owned(),
        fault_table(|setup, fault| results.outage(setup, fault)),
        "## Clients that send nothing\n\nThe wait from the fault on, median / worst.\n".to_owned(),
        client_table(results),
        "## Time with two answerers\n\nMedian / worst.\n".to_owned(),
        fault_table(|setup, fault| results.two_answerers(setup, fault)),
        "## Start and idle cost\n".to_owned(),
        cost_table(results),
        "## Targets\n\nRatios are of medians, at each program's defaults.\n".to_owned(),
        target_table(results),
        "## Where vipd loses\n".to_owned(),
        loss_table(results),
    ]
    .join("\n");
    println!("{sections}");

    let (before, rest) = page.split_once(BEGIN).expect("docs/internals/benchmarks.md has lost its first marker");
    let (_, after) = rest.split_once(END).expect("docs/internals/benchmarks.md has lost its second marker");
    fs::write(directory.join("benchmarks.md"), [before, BEGIN, "\n", &sections, "\n", END, after].concat()).unwrap();
    fs::write(directory.join("benchmarks.svg"), plot::draw(results)).unwrap();
}

fn setting(results: &Results, trials: usize) -> String {
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(file).unwrap_or_default();
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim().to_owned()))
    };
    let cpu = field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned());
    let is_virtual = field("/proc/cpuinfo", "flags").is_some_and(|flags| flags.contains("hypervisor"));
    let machine = if is_virtual { "a virtual machine" } else { "a machine" };
    let cores = thread::available_parallelism().unwrap();
    let kernel = rustix::system::uname().release().to_string_lossy().split('-').next().unwrap_or_default().to_owned();
    let versions = [Setup::Vipd, Setup::Keepalived, Setup::KubeVip].map(version).join(", ");

    let mut text = format!(
        "Trials in each cell, unless its table says: {trials}. Measured on {machine} with {cores} cores ({cpu}) and Linux {kernel},\n"
    );
    text += &format!("with {versions}.\n");
    for (setup, fault) in results.unsettled.iter().chain(&results.clients.unsettled) {
        text += &format!(
            "A trial ({}: {}) is left out, as it did not settle before the fault.\n",
            setup.label(),
            fault.label()
        );
    }
    text
}

fn version(setup: Setup) -> String {
    let Some(binary) = setup.binary() else { return format!("{} {NOT_MEASURED}", setup.label()) };
    let flag = if setup == Setup::KubeVip { "version" } else { "--version" };
    let output = Command::new(binary).arg(flag).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
    let number = words.find(|word| word.starts_with(|first: char| first.is_ascii_digit()) && word.contains('.'));
    format!("{} {}", setup.label(), number.unwrap_or("(a build with no version)"))
}

fn fault_table(summary: impl Fn(Setup, Fault) -> Option<Summary>) -> String {
    let faults = Fault::value_variants();
    let cell = |setup, fault: Fault| match fault.concerns(setup) {
        true => median_and_worst(summary(setup, fault)),
        false => "no store".to_owned(),
    };
    setup_table(faults.iter().map(|fault| fault.label()), |setup| {
        faults.iter().map(|&fault| cell(setup, fault)).collect()
    })
}

fn client_table(results: &Results) -> String {
    let results = &results.clients;
    let row = |client: &str, setup: Setup, summary: &dyn Fn(Fault) -> Option<Summary>| {
        let summaries = clients::FAULTS.map(summary);
        let trials = summaries.iter().flatten().map(|summary| summary.trials).min().unwrap_or(0);
        let names = [client.to_owned(), setup.label().to_owned()];
        names.into_iter().chain(summaries.map(median_and_worst)).chain([trials.to_string()]).collect()
    };
    let watches = clients::SETUPS.map(|setup| row("client-go watch", setup, &|fault| results.watch(setup, fault)));
    let idle = clients::SETUPS.map(|setup| row("Idle TCP client", setup, &|fault| results.idle(setup, fault)));
    let crowd = row("The last of 10,000 connections", Setup::Vipd, &|fault| results.crowd(fault));
    let headings = ["Client", "Program"].into_iter().chain(clients::FAULTS.map(Fault::label)).chain(["Trials"]);
    table(headings, watches.into_iter().chain(idle).chain([crowd]))
}

fn cost_table(results: &Results) -> String {
    let headings = ["Start to VIP, median / worst", "Memory (PSS)", "Idle CPU, of a core", "API requests a minute"];
    setup_table(headings, |setup| {
        let idle = |show: fn(&Idle) -> String| results.idle.get(&setup).map_or(NOT_MEASURED.to_owned(), show);
        vec![
            median_and_worst(results.start_to_vip(setup)),
            idle(|idle| format!("{:.1} MiB", idle.pss_mib)),
            idle(|idle| format!("{:.2}%", idle.cpu_percent)),
            if setup.uses_api() { idle(|idle| format!("{:.0}", idle.requests_a_minute)) } else { "no store".into() },
        ]
    })
}

fn target_table(results: &Results) -> String {
    let rows = targets::targets(results).into_iter().map(|target| match target.outcome {
        Some((measured, met)) => vec![target.description, measured, if met { "yes" } else { "**no**" }.to_owned()],
        None => vec![target.description, NOT_MEASURED.to_owned(), String::new()],
    });
    table(["Target", "Measured", "Met"], rows)
}

fn loss_table(results: &Results) -> String {
    let losses = targets::losses(results);
    if losses.is_empty() {
        return "In none of the cells that were measured.\n".to_owned();
    }
    let row = |(ours, peer, measures): (Setup, Setup, Vec<String>)| {
        vec![ours.label().to_owned(), peer.label().to_owned(), measures.join("<br>")]
    };
    table(["This", "loses to", "in these medians"], losses.into_iter().map(row))
}

fn median_and_worst(summary: Option<Summary>) -> String {
    match summary {
        Some(Summary { median, worst, .. }) if median == worst => median.to_string(),
        Some(Summary { median, worst, .. }) => format!("{median} / {worst}"),
        None => NOT_MEASURED.to_owned(),
    }
}

fn setup_table<'a>(headings: impl IntoIterator<Item = &'a str>, cells: impl Fn(Setup) -> Vec<String>) -> String {
    let row = |&setup: &Setup| [vec![setup.label().to_owned()], cells(setup)].concat();
    table([""].into_iter().chain(headings), Setup::value_variants().iter().map(row))
}

fn table<'a>(headings: impl IntoIterator<Item = &'a str>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let headings: Vec<_> = headings.into_iter().map(str::to_owned).collect();
    let rule = vec!["---".to_owned(); headings.len()];
    [headings, rule].into_iter().chain(rows).map(|cells| format!("| {} |\n", cells.join(" | "))).collect()
}
