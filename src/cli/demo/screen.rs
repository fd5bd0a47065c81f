//! Draws the demo as it happens, with a lane for each node and time running down. It only appends lines,
//! so a pipe gets the same picture as a terminal.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anstyle::Style;

use super::{Fault, NODES, Switch, VIP};
use crate::cli::style::{BAD, BOLD, DIM, GOOD, PLAIN, WARNING};

const BAR_WIDTH: u32 = 18;

#[derive(Clone, Copy)]
pub enum Lane {
    Holder,
    Standby,
    /// The daemon does nothing, and the address is still on the link.
    KernelOnly,
    Gone,
    // The rest mark the moment of a change.
    Takes,
    Fails,
    Starts,
}

impl Display for Lane {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (style, mark) = match self {
            Self::Holder => (GOOD, '┃'),
            Self::Standby => (DIM, '│'),
            Self::KernelOnly => (WARNING, '┊'),
            Self::Gone => (PLAIN, ' '),
            Self::Takes => (GOOD, '●'),
            Self::Fails => (BAD, '✕'),
            Self::Starts => (PLAIN, '○'),
        };
        write!(out, "{style}{mark}{style:#}")
    }
}

/// A fault, and what the two clients saw of it.
#[derive(Clone, Copy)]
pub struct Move {
    pub fault: Fault,
    pub from: usize,
    pub switch: Switch,
    /// From the start of the outage until the new holder served the idle client, if it did.
    pub idle_wait: Option<Duration>,
}

pub struct Screen {
    start: Instant,
    lanes: [Lane; NODES.len()],
    moves: Vec<Move>,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        print(format_args!(
            "\n  Three vipd daemons keep {BOLD}{VIP}{BOLD:#} on a private network. One client sends\n  \
             it 1,000 datagrams a second. Another sits on an idle TCP connection, as a\n  \
             Kubernetes watch does. Nothing on this machine is changed.\n\n\
             {:11}{BOLD}{}{BOLD:#}    {} {DIM}holder{DIM:#}   {} {DIM}standby{DIM:#}",
            "",
            NODES.join("  "),
            Lane::Holder,
            Lane::Standby,
        ))?;
        let mut screen = Self { start: Instant::now(), lanes: [Lane::Starts; _], moves: Vec::new() };
        screen.row(Some(screen.start), format_args!("each runs {BOLD}vipd run --vip {VIP}{BOLD:#}"))?;
        screen.lanes = [Lane::Standby; _];
        Ok(screen)
    }

    pub fn first_holder(&mut self, node: usize) -> io::Result<()> {
        self.change(Instant::now(), node, [Lane::Takes, Lane::Holder], format_args!("{} takes the VIP", NODES[node]))
    }

    pub fn fault(&mut self, fault: Fault, node: usize) -> io::Result<()> {
        let (name, title) = (NODES[node], title(fault));
        let (what, note) = match fault {
            Fault::Stop => ("gets SIGTERM", "it hands the VIP over before it exits"),
            Fault::Kill => ("gets kill -9", "its kernel goes on serving until the address expires"),
            Fault::Freeze => ("gets SIGSTOP", "it may only be slow, so the others wait for the expiry"),
            Fault::PowerOff => ("loses power", "its heartbeats stop, and probes get no answer"),
        };
        self.row(None, format_args!(""))?;
        let text = format_args!("{BOLD}{title}:{BOLD:#} {name} {what}");
        self.change(Instant::now(), node, [Lane::Fails, fault.lane()], text)?;
        self.row(None, format_args!("{DIM}{note}{DIM:#}"))
    }

    pub fn moved(&mut self, moved: Move) -> io::Result<()> {
        self.moves.push(moved);
        let Move { from, switch, idle_wait, .. } = moved;
        self.lanes[from] = Lane::Gone;
        let (name, style) = (NODES[switch.server], outage_style(switch));
        let outage = match switch.outage {
            Duration::ZERO => "no outage".to_owned(),
            outage => format!("an outage of {}", milliseconds(outage)),
        };
        let text = format_args!("{name} takes the VIP; datagrams saw {style}{outage}{style:#}");
        self.change(switch.at, switch.server, [Lane::Takes, Lane::Holder], text)?;
        match idle_wait.map(milliseconds) {
            Some(wait) => {
                self.row(None, format_args!("the idle client is reset, and is on {name} after {BOLD}{wait}{BOLD:#}"))
            }
            None => self.row(None, format_args!("{BAD}the idle client has not reached {name}{BAD:#}")),
        }
    }

    pub fn back(&mut self, node: usize, how: &str) -> io::Result<()> {
        let text = format_args!("{DIM}{} {how}{DIM:#}", NODES[node]);
        self.change(Instant::now(), node, [Lane::Starts, Lane::Standby], text)
    }

    pub fn summary(&self) -> io::Result<()> {
        print(format_args!("\n  {BOLD}What the clients saw{BOLD:#}  {DIM}idle TCP   datagrams lost    outage{DIM:#}"))?;
        let longest = self.moves.iter().map(|moved| moved.switch.outage).max().unwrap_or_default();
        for &Move { fault, from, switch, idle_wait } in &self.moves {
            let share = switch.outage.div_duration_f32(longest.max(Duration::from_millis(100)));
            let bar = match (share * BAR_WIDTH as f32).round() as usize {
                0 => "▏".to_owned(),
                cells => "▇".repeat(cells),
            };
            let (title, from, to, style) = (title(fault), NODES[from], NODES[switch.server], outage_style(switch));
            let (lost, outage) = (switch.lost, milliseconds(switch.outage));
            let idle = idle_wait.map_or("waits".to_owned(), milliseconds);
            print(format_args!("  {title:14}{from} → {to}  {idle:>9}  {lost:15}  {outage:>8}  {style}{bar}{style:#}"))?;
        }
        print(format_args!(
            "\n  To keep an address of your own, run on each node: {BOLD}vipd run --vip ADDRESS{BOLD:#}\n"
        ))
    }

    /// Draws the node's lane as `during` in this row, and as `after` from then on.
    fn change(&mut self, at: Instant, node: usize, [during, after]: [Lane; 2], text: fmt::Arguments) -> io::Result<()> {
        self.lanes[node] = during;
        self.row(Some(at), text)?;
        self.lanes[node] = after;
        Ok(())
    }

    fn row(&self, at: Option<Instant>, text: fmt::Arguments) -> io::Result<()> {
        let time = at.map(|at| format!("{:.2} s", (at - self.start).as_secs_f32())).unwrap_or_default();
        let lanes = self.lanes.map(|lane| lane.to_string()).join("  ");
        print(format_args!("{DIM}{time:>9}{DIM:#}  {}", format!("{lanes}    {text}").trim_end()))
    }
}

fn title(fault: Fault) -> &'static str {
    match fault {
        Fault::Stop => "Planned stop",
        Fault::Kill => "Crash",
        Fault::Freeze => "Freeze",
        Fault::PowerOff => "Power loss",
    }
}

fn outage_style(switch: Switch) -> Style {
    if switch.outage <= Duration::from_millis(10) { GOOD } else { WARNING }
}

fn milliseconds(time: Duration) -> String {
    format!("{:.0} ms", time.as_secs_f32() * 1000.0)
}

/// Colours are left out where they are not wanted.
fn print(line: fmt::Arguments) -> io::Result<()> {
    writeln!(anstream::stdout(), "{line}")
}
