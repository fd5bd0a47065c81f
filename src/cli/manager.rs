//! `vipd manager`, which is also how the image's `/kube-vip` is started.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use crate::config::kube_vip::Invocation;
use crate::config::{KubeAccess, Sources};
use crate::kubernetes;

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(2);

/// Run in place of kube-vip, with its variables, flags and file
#[derive(clap::Args)]
#[command(after_help = "VIPD_* variables add vipd's own settings, and win over kube-vip's.")]
pub struct Arguments {
    /// Check the settings, print vipd's equivalents, and exit
    #[arg(long)]
    dry_run: bool,
    /// kube-vip's flags
    #[arg(value_name = "FLAG", trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<String>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let mut sources = Sources::of_kube_vip(Invocation::of_this_process(arguments.flags), env::vars_os())?;
    if let Some((access, node)) = sources.annotated_node()?
        && !super::block_on(read_annotations(&mut sources, &access, &node, !arguments.dry_run))?
    {
        return Ok(());
    }
    if arguments.dry_run { super::run::dry_run(&sources) } else { super::run::serve(sources) }
}

/// A cloud controller may write them long after the pod has started. Returns false if told to stop while waiting.
async fn read_annotations(sources: &mut Sources, access: &KubeAccess, node: &str, wait: bool) -> anyhow::Result<bool> {
    // The first process of a container ignores signals that it has no handler for.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (credentials, mut last_warning) = (kubernetes::CredentialLoader::new(access), String::new());
    loop {
        let read = tokio::select! {
            read = kubernetes::annotations(&credentials, access.port, node) => read,
            _ = terminate.recv() => return Ok(false),
            _ = interrupt.recv() => return Ok(false),
        };
        match read.and_then(|annotations| sources.annotate(annotations).map_err(|error| error.to_string())) {
            Ok(()) => return Ok(true),
            Err(why) if !wait => anyhow::bail!("cannot read the BGP settings of Node {node}: {why}"),
            Err(why) if why == last_warning => {}
            Err(why) => {
                super::warn(format!("waiting for the BGP settings of Node {node}: {why}"));
                last_warning = why;
            }
        }
        tokio::select! {
            () = sleep(ASK_AGAIN_AFTER) => {}
            _ = terminate.recv() => return Ok(false),
            _ = interrupt.recv() => return Ok(false),
        }
    }
}

/// Accepts what only kube-vip's command line allows: flags before `manager`, and `version` as a command.
pub fn adapt(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let is_kube_vip = arguments.first().is_some_and(|program| Path::new(program).ends_with("kube-vip"));
    if is_kube_vip && arguments.get(1).is_some_and(|first| first == "version") {
        arguments[1] = "--version".into();
    } else if is_kube_vip
        && arguments.get(1).is_some_and(|first| first.as_encoded_bytes().starts_with(b"-"))
        && let Some(position) = arguments.iter().position(|argument| argument == "manager")
    {
        arguments[1..=position].rotate_right(1);
    }
    // All that follows the first of kube-vip's flags would be taken for its own.
    if let [_, command, flags @ ..] = &mut arguments[..]
        && command == "manager"
    {
        flags.sort_by_key(|flag| !matches!(flag.to_str(), Some("--dry-run" | "--help" | "-h")));
    }
    arguments
}
