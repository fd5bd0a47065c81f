//! The report for people: what was looked at, then each finding with its evidence and its fix.

use anstyle::Style;

use crate::cli::style::{BAD, BOLD, DIM, GOOD, PLAIN, WARNING, styled};
use crate::doctor::{Finding, Report};

pub fn render(report: &Report) -> String {
    let checked = report.checked.iter().map(|check| row("checked", DIM, check));
    let skipped = report.skipped.iter().map(|it| row("skipped", WARNING, &format!("{}: {}", it.check, it.why)));
    let mut parts = vec![checked.chain(skipped).collect::<String>()];
    parts.extend(report.findings.iter().map(finding));
    if report.findings.is_empty() {
        let limit = if report.skipped.is_empty() { "" } else { " in what could be checked" };
        parts.push(format!("{}\n", styled(format!("Nothing is wrong{limit}."), GOOD.bold())));
    }
    parts.join("\n")
}

fn finding(Finding { kind, summary, evidence, fix }: &Finding) -> String {
    let evidence: String = evidence.iter().map(|fact| row("  seen", DIM, fact)).collect();
    let (kind, summary) = (styled(format!("{kind}:"), BAD.bold()), styled(summary, BOLD));
    format!("{kind} {summary}\n{evidence}{}", row("  fix", DIM, fix))
}

fn row(label: &str, style: Style, text: &str) -> String {
    format!("{style}{label:<9}{style:#}{}\n", styled(text, PLAIN))
}
