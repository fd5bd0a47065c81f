//! Turns `track_script`, `track_interface` and `track_process` into checks.

use std::time::Duration;

use humantime::format_duration;
use serde::Serialize;

use super::scripts;
use super::statement::{Statement, seconds};
use crate::config::translation::{Remarks, is_default};
use crate::config::{ConfigError, parse};

const SECOND: Duration = Duration::from_secs(1);
const SHORTEST: Duration = Duration::from_millis(10);

#[derive(Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Check {
    #[serde(skip_serializing_if = "is_default")]
    name: Option<String>,
    pub target: String,
    #[serde(skip_serializing_if = "is_default")]
    interval: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    timeout: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    rise: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    fall: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub weight: i16,
    #[serde(skip_serializing_if = "is_default")]
    user: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    start_failed: bool,
    #[serde(skip_serializing_if = "is_default")]
    reverse: bool,
}

/// What keepalived does with a tracker that has a weight.
#[derive(Clone, Copy, PartialEq)]
pub enum Weights {
    Apply,
    /// The priority is 255, which nothing changes.
    OfOwner,
    /// The instance is in a sync group, whose members must all have the same priority.
    InSyncGroup,
}

#[derive(Clone, Copy, Default)]
struct Weight {
    amount: i16,
    is_reversed: bool,
}

/// The checks of an instance or a sync group. `root` has the definitions that they name.
pub fn read(
    tracking: &Statement,
    root: &Statement,
    weights: Weights,
    remarks: &mut Remarks,
) -> Result<Vec<Check>, ConfigError> {
    let mut checks = Vec::new();
    for list in ["track_script", "track_process", "track_interface"] {
        for item in tracking.items(list) {
            let keyword = if list == "track_script" { "vrrp_script" } else { "vrrp_track_process" };
            let is_named = |block: &&Statement| block.keyword == keyword && block.name() == item.keyword;
            let (check, mut weight) = match (list, root.block.iter().find(is_named)) {
                ("track_interface", _) => (Check::of_link(&item.keyword), Weight::default()),
                ("track_script", Some(definition)) => (script(definition, remarks)?, Weight::of(definition)?),
                (_, Some(definition)) => (process(definition, remarks)?, Weight::of(definition)?),
                (_, None) => {
                    remarks.lose(
                        &item.place,
                        &format!("{list} {}", item.keyword),
                        &format!("No {keyword} has that name."),
                    );
                    continue;
                }
            };
            if let Some(amount) = item.argument_after("weight") {
                weight.amount = item.parse("weight", amount, parse::number(-254..=254))?;
            }
            weight.is_reversed =
                item.has_argument("reverse") || (weight.is_reversed && !item.has_argument("noreverse"));
            let ignores = |what: &str| {
                format!("{list} {} has a weight, so keepalived ignores {what}. So does vipd.", item.keyword)
            };
            match (weights, list) {
                _ if weight.amount == 0 => checks.push(check.weighted(weight)),
                (Weights::Apply, _) | (Weights::InSyncGroup, "track_process") => checks.push(check.weighted(weight)),
                (Weights::InSyncGroup, "track_interface") => {
                    remarks.note(&item.place, ignores("that weight in a sync group"));
                    checks.push(check.weighted(Weight { amount: 0, ..weight }));
                }
                (Weights::InSyncGroup, _) => remarks.note(&item.place, ignores("it in a sync group")),
                (Weights::OfOwner, _) => remarks.note(&item.place, ignores("it at priority 255")),
            }
        }
    }
    Ok(checks)
}

impl Weight {
    fn of(definition: &Statement) -> Result<Self, ConfigError> {
        Ok(Self {
            amount: definition.value("weight", parse::number(-254..=254))?.unwrap_or(0),
            is_reversed: definition.get("weight").is_some_and(|weight| weight.has_argument("reverse")),
        })
    }
}

impl Check {
    pub fn of_link(link: &str) -> Self {
        Self { target: format!("link:{link}"), ..Self::default() }
    }

    /// keepalived's `reverse` negates the weight's effect, and vipd's negates the check's result.
    fn weighted(self, weight: Weight) -> Self {
        match weight.is_reversed {
            false => Self { weight: weight.amount, ..self },
            true => Self {
                weight: -weight.amount,
                reverse: true,
                rise: self.fall,
                fall: self.rise,
                start_failed: false,
                ..self
            },
        }
    }
}

/// All of keepalived's defaults are written out, as vipd's differ.
fn script(definition: &Statement, remarks: &mut Remarks) -> Result<Check, ConfigError> {
    let Some(script) = definition.get("script") else {
        return Err(definition.place.error("this vrrp_script has no script").note("Name one, or remove the block."));
    };
    if script.arguments.len() > 1 {
        remarks.note(&script.place, "keepalived ignores the words after the script, as they are not in its quotes.");
    }
    let target = match script.name().strip_prefix("</dev/tcp/").and_then(|rest| rest.trim().split_once('/')) {
        Some((host, port)) if !host.contains(':') && parse::port(port).is_ok() => format!("tcp://{host}:{port}"),
        _ => format!("exec:{}", scripts::command(script, remarks)?),
    };
    let time = |keyword, default| {
        let time = definition.value(keyword, seconds);
        time.map(|time| time.filter(|time| !time.is_zero()).unwrap_or(default).max(SHORTEST))
    };
    let interval = time("interval", SECOND)?;
    let timeout = time("timeout", interval)?;
    let count = |keyword| definition.value(keyword, parse::number(1..=1000)).map(|count| count.or(Some(1)));
    Ok(Check {
        name: Some(definition.name().to_owned()),
        user: scripts::user_in(definition, "user")?.filter(|_| target.starts_with("exec:")),
        target,
        interval: Some(format_duration(interval).to_string()),
        timeout: Some(format_duration(timeout).to_string()),
        rise: count("rise")?,
        fall: count("fall")?,
        start_failed: definition.has("init_fail"),
        ..Check::default()
    })
}

/// vipd looks once a second, so a delay becomes a number of looks.
fn process(definition: &Statement, remarks: &mut Remarks) -> Result<Check, ConfigError> {
    let Some(process) = definition.get("process").filter(|process| !process.arguments.is_empty()) else {
        return Err(definition.place.error("this block names no process").note("Name one, or remove the block."));
    };
    if let Some(quorum) = definition.get("quorum").filter(|quorum| quorum.name() != "1") {
        remarks.lose(&quorum.place, "quorum", "The check passes if one such process runs.");
    }
    let has_parameters = process.arguments.len() > 1;
    let is_full_command = definition.has("full_command");
    let ending = match definition.get("param_match").map(Statement::name) {
        Some("initial") => Some(""),
        Some("partial") => Some("( |$)"),
        Some(_) => Some("$"),
        None if has_parameters => Some("$"),
        None => is_full_command.then_some("( |$)"),
    };
    let target = match ending {
        None => format!("process:{}", process.name()),
        Some(ending) => {
            let escape = |letter: char| r"\.^$*+?()[]{}|".contains(letter).then_some('\\').into_iter().chain([letter]);
            let pattern =
                format!("^{}{ending}", String::from_iter(process.arguments.join(" ").chars().flat_map(escape)));
            format!("exec:{}", scripts::join(process, ["pgrep", "-f", &pattern])?)
        }
    };
    let both = definition.value("delay", seconds)?;
    let looks = |keyword| {
        let delay = definition.value(keyword, seconds);
        delay.map(|delay| Some(1 + delay.or(both).unwrap_or_default().as_secs_f64().ceil() as u32))
    };
    Ok(Check {
        name: Some(definition.name().to_owned()),
        target,
        rise: looks("fork_delay")?,
        fall: looks("terminate_delay")?,
        ..Check::default()
    })
}
