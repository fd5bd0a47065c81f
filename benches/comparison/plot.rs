//! The plot: a panel for each fault, and in it a bar for each setup's outage on a logarithmic scale.

use clap::ValueEnum;

use crate::results::{Results, Span};
use crate::setup::{Program, Setup};
use crate::trial::Fault;

const COLUMNS: usize = 3;
const LABELS: f64 = 140.0;
const HEADING: f64 = 64.0;
const PANEL_WIDTH: f64 = 270.0;
const PANEL_HEIGHT: f64 = 256.0;
const ROW: f64 = 20.0;
const DECADE: f64 = 36.0;
/// A bar of a millisecond is this long, to tell it from none.
const STUB: f64 = 6.0;
const GREY: &str = "#667085";
const RED: &str = "#c4320a";

pub fn draw(results: &Results) -> String {
    let faults = Fault::value_variants();
    let width = LABELS + PANEL_WIDTH * COLUMNS as f64;
    let height = HEADING + PANEL_HEIGHT * faults.len().div_ceil(COLUMNS) as f64;
    let legend = format!(
        "Bars are medians and whiskers the worst trial, on a logarithmic scale. \
         <tspan fill='{RED}'>✕ The failed node goes on answering beside its successor.</tspan>"
    );
    let mut shapes = vec![
        format!("<rect width='{width}' height='{height}' fill='white'/>"),
        text(12.0, 24.0, "font-size='16' font-weight='bold'", "Outage seen by a 1 kHz client (shorter is better)"),
        text(12.0, 44.0, &format!("fill='{GREY}'"), &legend),
    ];
    for (index, &fault) in faults.iter().enumerate() {
        let (column, row) = (index % COLUMNS, index / COLUMNS);
        let (x, y) = (LABELS + PANEL_WIDTH * column as f64, HEADING + PANEL_HEIGHT * row as f64);
        shapes.push(format!("<g transform='translate({x} {y})'>\n{}\n</g>", panel(results, fault, column == 0)));
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' viewBox='0 0 {width} {height}' \
         font-family='Helvetica, Arial, sans-serif' font-size='12' fill='#101828'>\n{}\n</svg>\n",
        shapes.join("\n")
    )
}

fn panel(results: &Results, fault: Fault, with_labels: bool) -> String {
    let setups = Setup::value_variants();
    let (top, bottom) = (22.0, 22.0 + ROW * setups.len() as f64);
    let mut shapes = vec![text(0.0, 14.0, "font-size='13' font-weight='bold'", fault.label())];
    for (decade, label) in ["1 ms", "10", "100", "1 s", "10 s"].into_iter().enumerate() {
        let x = STUB + DECADE * decade as f64;
        shapes.push(format!("<path d='M{x} {top}V{bottom}' stroke='#e4e7ec'/>"));
        shapes.push(text(x, bottom + 13.0, &format!("fill='{GREY}' font-size='10' text-anchor='middle'"), label));
    }
    for (row, &setup) in setups.iter().enumerate() {
        let y = top + ROW * (row as f64 + 0.5);
        if with_labels {
            shapes.push(text(-10.0, y + 4.0, "text-anchor='end'", setup.label()));
        }
        shapes.push(bar(results, setup, fault, y));
    }
    shapes.join("\n")
}

fn bar(results: &Results, setup: Setup, fault: Fault, y: f64) -> String {
    let Some(outage) = results.outage(setup, fault) else {
        let why = if fault.concerns(setup) { "not measured" } else { "no store" };
        return text(STUB + 4.0, y + 4.0, "fill='#98a2b3' font-style='italic'", why);
    };
    let colour = match setup.program() {
        Program::Vipd => "#1570ef",
        Program::Keepalived => "#f79009",
        Program::KubeVip => "#98a2b3",
    };
    let two_for_ever = results.two_answerers(setup, fault).is_some_and(|two| two.median == Span::Endless);
    let mark = if two_for_ever { format!(" <tspan fill='{RED}'>✕</tspan>") } else { String::new() };
    let (median, worst) = (length(outage.median), length(outage.worst));
    [
        format!("<rect y='{}' width='{median:.1}' height='12' fill='{colour}'/>", y - 6.0),
        format!("<path d='M{median:.1} {y}H{worst:.1}m0 -4v8' stroke='{colour}' fill='none'/>"),
        text(worst.max(STUB) + 5.0, y + 4.0, "", &format!("{}{mark}", outage.median)),
    ]
    .concat()
}

fn length(span: Span) -> f64 {
    match span.millis() {
        0.0 => 1.5,
        millis => STUB + DECADE * millis.log10().clamp(0.0, 5.0),
    }
}

fn text(x: f64, y: f64, attributes: &str, content: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' {attributes}>{content}</text>")
}
