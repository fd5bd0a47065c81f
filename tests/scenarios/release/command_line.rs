//! The release's commands, flags, variables, keys and exit codes.

use std::fs;
use std::process::Command;

use serde_json::{Map, Value};

use super::{Lines, assert_pinned, data_path};
use crate::lab::*;

#[test]
fn every_command_and_flag_is_still_there() {
    let lab = Lab::with_nodes(["a"]).build();
    assert_pinned("commands", || commands_under(&lab.node("a"), "vipd"));
}

/// The command with each of its flags, and the same for its subcommands, as `-h` lists them.
fn commands_under(node: &Host, command: &str) -> Lines {
    let help = node.vipd(command.split(' ').skip(1).chain(["-h"])).expect_success();
    let mut lines = Lines::from([command.to_owned()]);
    let mut section = "";
    for line in help.lines() {
        let indent = line.len() - line.trim_start().len();
        let mut words = line.split([' ', ',', '[']).filter(|word| !word.is_empty());
        match (section, indent) {
            (_, 0) => section = line,
            ("Commands:", 2) if !line.starts_with("  help ") => {
                lines.extend(commands_under(node, &format!("{command} {}", words.next().unwrap())));
            }
            (_, 2 | 6) => {
                lines.extend(words.take_while(|word| word.starts_with('-')).map(|flag| format!("{command} {flag}")));
            }
            _ => {}
        }
    }
    lines
}

#[test]
fn every_setting_works_as_a_key_a_flag_and_a_variable_and_the_defaults_stand() {
    let lab = lab_with_the_files_that_settings_name();
    let [a] = lab.each_node();
    for name in ["link", "control-plane", "etcd", "bgp", "table", "services"] {
        if name == "etcd" && !cfg!(feature = "etcd") {
            continue;
        }
        let text = fs::read_to_string(data_path(&format!("settings/{name}.yaml"))).unwrap();
        let settings: Map<String, Value> = serde_saphyr::from_str(&text).unwrap();
        lab.write("vipd.yaml", text);
        let flags = settings.iter().map(|(key, value)| format!("--{key}={}", as_text(value)));
        let variable = |key: &str| format!("VIPD_{}", key.to_uppercase().replace('-', "_"));
        let variables = settings.iter().map(|(key, value)| (variable(key), as_text(value)));

        let from_keys = in_effect(&a, dry_run(&a).arg("--config=vipd.yaml"));
        assert_pinned(&format!("settings-{name}"), || from_keys.clone());
        assert_eq!(in_effect(&a, dry_run(&a).args(flags)), from_keys);
        assert_eq!(in_effect(&a, dry_run(&a).envs(variables)), from_keys);
    }
}

#[test]
fn a_file_with_several_groups_means_the_same() {
    let lab = lab_with_the_files_that_settings_name();
    let [a] = lab.each_node();
    lab.write("vipd.yaml", fs::read(data_path("settings/groups.yaml")).unwrap());
    assert_pinned("settings-groups", || in_effect(&a, dry_run(&a).env("VIPD_CONFIG", "vipd.yaml")));
}

fn lab_with_the_files_that_settings_name() -> Lab {
    let lab = Lab::with_nodes(["a"]).build();
    Authority::new(&lab.node("a"), "ca").issue("client", "/CN=client", "DNS:client");
    lab
}

fn as_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(as_text)).join(","),
        other => other.to_string(),
    }
}

fn dry_run(node: &Host) -> Command {
    let mut command = node.command(vipd_path());
    command.args(["run", "--dry-run"]);
    command
}

/// The settings that a dry run prints, with the group's name in front of those of a group.
#[track_caller]
fn in_effect(node: &Host, dry_run: &mut Command) -> Lines {
    let mut top: Value = serde_saphyr::from_str(&node.run(dry_run).expect_success()).unwrap();
    let groups = top.as_object_mut().unwrap().remove("groups").unwrap_or_default();
    let of_group = |group: &Value| super::values(&as_text(&group["name"]), group);
    groups.as_array().into_iter().flatten().flat_map(of_group).chain(super::values("", &top)).collect()
}

#[test]
fn exit_codes_are_the_same() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let exit_codes = |lines: &[&str]| {
        let code = |line: &&str| format!("vipd {line}: {}", a.vipd(line.split(' ')).code.unwrap());
        lines.iter().map(code).collect()
    };
    assert_pinned("exit-codes-with-no-daemon", || {
        exit_codes(&[
            "--version",
            "status",
            "move",
            "drain",
            "undrain",
            "wait --timeout 1s",
            "run",
            "run --no-such-flag",
            "run --vip 192.0.2.11",
            "run --vip 192.0.2.100 --heartbeat 2s",
            "run --vip 192.0.2.100 --dry-run",
            "run --config absent",
            "manifest pod",
            "manifest pod --vip 192.0.2.100 --control-plane",
            "translate absent",
        ])
    });
    a.start();
    lab.wait_until_held_by(&a);
    assert_pinned("exit-codes-on-a-lone-holder", || {
        exit_codes(&["status", "status --json", "wait --passes 1", "move", "move nobody", "drain", "undrain"])
    });
    assert_eq!(a.terminate().code(), Some(0));
}
