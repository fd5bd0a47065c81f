//! Collects the rounds' figures, prints them as Markdown, and judges each of vipd's against the others'.

use std::cmp::Ordering;
use std::fmt;

/// A column.
#[derive(Clone, Copy, PartialEq)]
pub struct Measure {
    pub title: &'static str,
    pub decimals: usize,
    /// How the better of two figures compares with the worse.
    pub better: Ordering,
    /// Whether it varies so much that only many rounds can show a difference.
    pub is_noisy: bool,
}

impl Measure {
    pub const fn more_is_better(title: &'static str, decimals: usize) -> Self {
        Self { title, decimals, better: Ordering::Greater, is_noisy: true }
    }

    pub const fn less_is_better(title: &'static str, decimals: usize) -> Self {
        Self { title, decimals, better: Ordering::Less, is_noisy: true }
    }
}

/// One contender's figures for one measure, in the order of the rounds.
struct Cell {
    row: &'static str,
    measure: Measure,
    rounds: Vec<f64>,
}

#[derive(PartialEq)]
enum Verdict {
    Ahead,
    Tie,
    Behind,
}

impl Cell {
    fn median(&self) -> String {
        let mut sorted = self.rounds.clone();
        sorted.sort_by(f64::total_cmp);
        format!("{:.*}", self.measure.decimals, sorted[sorted.len() / 2])
    }

    /// A sign test. Of two equal contenders, one leads by so many rounds in about one run of a hundred.
    fn against(&self, rival: &Self) -> Verdict {
        let pairs = self.rounds.iter().zip(&rival.rounds);
        let lead: f64 = pairs.map(|(a, b)| f64::from(a.total_cmp(b) as i8 * self.measure.better as i8)).sum();
        let noise = if self.measure.is_noisy { 2.58 * (self.rounds.len() as f64).sqrt() } else { 0.0 };
        match lead {
            _ if lead > noise => Verdict::Ahead,
            _ if lead < -noise => Verdict::Behind,
            _ => Verdict::Tie,
        }
    }
}

pub struct Table {
    title: String,
    rows: Vec<&'static str>,
    /// In the order in which they were first recorded.
    measures: Vec<Measure>,
    cells: Vec<Cell>,
}

impl Table {
    /// The row that is judged.
    pub const VIPD: &str = "vipd";
    /// The row that it is not judged against.
    pub const NO_PROXY: &str = "No proxy";

    pub fn new(title: impl Into<String>, rows: impl IntoIterator<Item = &'static str>) -> Self {
        Self { title: title.into(), rows: Vec::from_iter(rows), measures: Vec::new(), cells: Vec::new() }
    }

    pub fn record(&mut self, row: &'static str, measure: Measure, figure: f64) {
        if !self.measures.contains(&measure) {
            self.measures.push(measure);
        }
        match self.cells.iter_mut().find(|cell| (cell.row, cell.measure) == (row, measure)) {
            Some(cell) => cell.rounds.push(figure),
            None => self.cells.push(Cell { row, measure, rounds: vec![figure] }),
        }
    }

    fn cell(&self, row: &str, measure: Measure) -> Option<&Cell> {
        self.cells.iter().find(|cell| (cell.row, cell.measure) == (row, measure))
    }

    /// How vipd did against this cell.
    fn verdict(&self, cell: &Cell) -> Option<Verdict> {
        let is_rival = ![Self::VIPD, Self::NO_PROXY].contains(&cell.row);
        self.cell(Self::VIPD, cell.measure).filter(|_| is_rival).map(|vipd| vipd.against(cell))
    }

    /// A line for each cell that vipd loses.
    pub fn losses(&self) -> impl Iterator<Item = String> {
        self.cells.iter().filter(|cell| self.verdict(cell) == Some(Verdict::Behind)).map(|cell| {
            let vipd = self.cell(Self::VIPD, cell.measure).unwrap().median();
            format!("{}. {}: {vipd} against {} ({})", self.title, cell.measure.title, cell.median(), cell.row)
        })
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { title, rows, measures, .. } = self;
        let titles = Vec::from_iter(measures.iter().map(|measure| measure.title)).join(" | ");
        writeln!(out, "{title}:\n\n| | {titles} |\n|---|{}", "---|".repeat(measures.len()))?;
        for row in rows {
            write!(out, "| {row} |")?;
            for cell in measures.iter().map(|measure| self.cell(row, *measure)) {
                match cell.map(|cell| (cell.median(), self.verdict(cell))) {
                    None => write!(out, " |"),
                    Some((median, Some(Verdict::Tie))) => write!(out, " {median} (tie) |"),
                    Some((median, Some(Verdict::Behind))) => write!(out, " {median} (beats vipd) |"),
                    Some((median, _)) => write!(out, " {median} |"),
                }?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}
