//! The `[Global]` section of the `cloud.conf` that Kubernetes' OpenStack provider reads, in the syntax of Git's
//! settings.

use std::path::Path;

use super::options::Options;
use super::{Environment, clouds_yaml};
use crate::config::ConfigError;

pub fn has_global_section(text: &str) -> bool {
    text.lines().filter_map(section).any(is_global)
}

fn section(line: &str) -> Option<&str> {
    Some(line.trim().strip_prefix('[')?.split_once(']')?.0)
}

fn is_global(section: &str) -> bool {
    section.trim().eq_ignore_ascii_case("global")
}

/// An error never repeats the line, which may hold a password.
pub fn read(file: &Path, text: &str, environment: &Environment) -> Result<Options, ConfigError> {
    let mut options = Options::new(file.display().to_string(), Some(file));
    let mut in_global = false;
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if let Some(section) = section(line) {
            in_global = is_global(section);
        } else if in_global && !line.is_empty() && !line.starts_with(['#', ';']) {
            let (name, value) = setting(line).map_err(|why| {
                ConfigError::new(format!("cannot read line {number} of {}", file.display())).note(why)
            })?;
            options.set(name, &value);
        }
    }
    if options.switch("use_clouds")? == Some(true) {
        let clouds = options.path("clouds_file").or_else(|| environment.find("OS_CLIENT_CONFIG_FILE", "clouds", None));
        let clouds = clouds.ok_or_else(|| {
            ConfigError::new(format!("{} has use-clouds, but there is no clouds.yaml", file.display()))
                .note("Name it there with clouds-file.")
        })?;
        let cloud = options.get("cloud").or(environment.variable("OS_CLOUD"));
        options.fill_from(clouds_yaml::read(&clouds, cloud, environment)?);
    }
    Ok(options)
}

/// Splits a line into a name and a value. A name alone is a switch that is on.
fn setting(line: &str) -> Result<(&str, String), &'static str> {
    let (name, typed) = line.split_once('=').unwrap_or((line, "true"));
    let name = name.trim();
    if name.is_empty() || !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter)) {
        return Err("Write a name, an equals sign and a value: auth-url=https://cloud.example:5000/v3");
    }
    Ok((name, value(typed.trim())?))
}

fn value(typed: &str) -> Result<String, &'static str> {
    // Unquoted spaces at the end are not kept.
    let (mut value, mut kept, mut quoted) = (String::new(), 0, false);
    let mut letters = typed.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '"' => quoted = !quoted,
            '#' | ';' if !quoted => break,
            '\\' => value.push(match letters.next() {
                Some(same @ ('"' | '\\')) => same,
                Some('n') => '\n',
                Some('t') => '\t',
                _ => return Err(r#"Put the value in double quotes, and write a backslash as \\."#),
            }),
            _ => value.push(letter),
        }
        if quoted || !letter.is_whitespace() {
            kept = value.len();
        }
    }
    value.truncate(kept);
    if quoted { Err(r#"A quote is not closed. Write one that is part of the value as \"."#) } else { Ok(value) }
}
