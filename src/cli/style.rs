//! Colours and tables for the commands' output.

use std::fmt::{self, Display};

use anstyle::{AnsiColor, Style};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

/// Text in one style.
pub struct Styled {
    text: String,
    style: Style,
}

/// Control characters become spaces, because names and reasons come from the network and must not drive the terminal.
pub fn styled(text: impl Display, style: Style) -> Styled {
    Styled { text: text.to_string().replace(char::is_control, " "), style }
}

impl Display for Styled {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { text, style } = self;
        write!(out, "{style}{text}{style:#}")
    }
}

/// Lines that each have a label and a value.
#[derive(Default)]
pub struct Fields(Vec<Vec<Styled>>);

impl Fields {
    pub fn add(&mut self, label: &str, values: impl IntoIterator<Item = Styled>) {
        self.0.extend(values.into_iter().map(|value| vec![styled(label, DIM), value]));
    }

    pub fn render(&self) -> String {
        align(&self.0, 2)
    }
}

/// A table with no rows is empty, without its titles too.
pub fn table(titles: &[&str], rows: impl Iterator<Item = Vec<Styled>>) -> String {
    let titles = titles.iter().map(|title| styled(title, DIM)).collect();
    let rows = Vec::from_iter([titles].into_iter().chain(rows));
    if rows.len() > 1 { align(&rows, 3) } else { String::new() }
}

/// Puts an empty line between the sections that are not empty.
pub fn sections(sections: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(sections.into_iter().filter(|section| !section.is_empty())).join("\n")
}

fn align(rows: &[Vec<Styled>], gap: usize) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].text.chars().count()).max().unwrap_or(0) + gap;
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    let line = |row: &Vec<Styled>| {
        let cells = row.iter().enumerate().map(|(column, cell)| {
            let padding = if column + 1 < row.len() { widths[column] - cell.text.chars().count() } else { 0 };
            format!("{cell}{}", " ".repeat(padding))
        });
        format!("  {}\n", cells.collect::<String>())
    };
    rows.iter().map(line).collect()
}
