//! What is in `deploy/`, and what `vipd manifest` prints.

mod alerts;
mod arm64;
pub mod chart;
mod chart_values;
mod cluster_api;
mod dashboard;
mod generator;
mod host_files;
mod installations;
mod kubeadm;
mod packages;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use serde_json::Value;

use crate::lab::*;

fn source_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

fn read_source(name: &str) -> String {
    fs::read_to_string(source_path(name)).unwrap()
}

/// Runs a program that needs no lab.
fn run(command: &mut Command) -> Finished {
    let output = command.output().unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

fn manifest_command<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new(vipd_path());
    command.env_clear().arg("manifest").args(arguments);
    command
}

#[track_caller]
fn generate<'a>(arguments: impl IntoIterator<Item = &'a str>) -> String {
    run(&mut manifest_command(arguments)).expect_success()
}

pub fn objects(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap_or_else(|error| panic!("{error}\n{yaml}"))
}

/// The binary for the image: a debug build, unless `LAB_STATIC_VIPD` names another.
fn static_vipd() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    let script = source_path("deploy/image/compile");
    let compile = || run(Command::new(script).arg("--debug")).expect_success().trim().into();
    PATH.get_or_init(|| env::var_os("LAB_STATIC_VIPD").map_or_else(compile, PathBuf::from))
}

/// Images whose files have different dates are different images.
fn build_image(tag: &str, date: u32, archive: &Path) {
    let mut build = Command::new(source_path("deploy/image/build"));
    build.env("SOURCE_DATE_EPOCH", date.to_string());
    // The usual limit is for the build that is shipped.
    build.env("MAX_IMAGE_BYTES", "200000000");
    run(build.args(["--tag", tag, "--binary"]).arg(static_vipd()).arg("--output").arg(archive)).expect_success();
}
