//! The table, in Markdown. Those of vipd's figures that miss their target are in bold.

use std::time::Duration;

use crate::case::Case;
use crate::lab::{DESCRIPTOR_LIMIT, FRAME_BUDGET};
use crate::program::Program;
use crate::trial::{Cost, Figures};

struct Column {
    title: &'static str,
    unit: &'static str,
    decimals: usize,
    /// The most that is allowed.
    target: Option<f64>,
    read: fn(&Figures) -> Option<f64>,
}

const COLUMNS: [Column; 9] = [
    Column { title: "Start", unit: " s", decimals: 1, target: None, read: |it| Some(it.start?.as_secs_f64()) },
    Column { title: "CPU, alone", unit: "%", decimals: 1, target: Some(6.0), read: |it| Some(it.alone?.cpu_percent) },
    Column {
        title: "CPU, in a pair",
        unit: "%",
        decimals: 1,
        target: Some(6.0),
        read: |it| Some(it.in_a_pair?.cpu_percent),
    },
    Column {
        title: "Descriptors",
        unit: "",
        decimals: 0,
        target: Some(DESCRIPTOR_LIMIT as f64),
        read: |it| most(it, |cost| cost.descriptors as f64),
    },
    // Two daemons share the pages of their code, which would halve each one's part.
    Column { title: "Memory", unit: " MiB", decimals: 1, target: None, read: |it| Some(it.alone?.memory_mib) },
    Column {
        title: "ARP frames a second",
        unit: "",
        decimals: 0,
        target: Some(FRAME_BUDGET as f64),
        read: |it| most(it, |cost| cost.arp_frames as f64),
    },
    Column {
        title: "VIPs moved by a restart",
        unit: "",
        decimals: 0,
        target: Some(0.0),
        read: |it| Some(it.moved_by_restart? as f64),
    },
    Column { title: "Planned stop", unit: " ms", decimals: 1, target: Some(10.0), read: |it| ms(it.planned_stop) },
    Column { title: "Power loss", unit: " ms", decimals: 0, target: Some(350.0), read: |it| ms(it.power_loss) },
];

fn most(figures: &Figures, read: fn(Cost) -> f64) -> Option<f64> {
    figures.alone.into_iter().chain(figures.in_a_pair).map(read).reduce(f64::max)
}

fn ms(time: Option<Duration>) -> Option<f64> {
    Some(time?.as_secs_f64() * 1000.0)
}

pub fn print_header() {
    println!("| Case | Program | {} |", COLUMNS.map(|column| column.title).join(" | "));
    println!("|---|---|{}", "--:|".repeat(COLUMNS.len()));
    let targets = COLUMNS.map(|it| it.target.map_or(String::new(), |target| format!("{target}{}", it.unit)));
    println!("| Target, at most | | {} |", targets.join(" | "));
}

pub fn print_row(case: Case, program: Program, figures: &Figures) {
    let cells = COLUMNS.map(|Column { unit, decimals, target, read, .. }| {
        let figure = read(figures);
        let text = figure.map_or("not reached".into(), |figure| format!("{figure:.decimals$}{unit}"));
        let is_met = figure.is_some_and(|figure| target.is_none_or(|target| figure <= target));
        if is_met || program != Program::Vipd { text } else { format!("**{text}**") }
    });
    println!("| {case} | {} | {} |", program.name(), cells.join(" | "));
}
