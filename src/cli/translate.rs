//! `vipd translate`

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::config::Sources;
use crate::config::kube_vip::{Invocation, translate};

/// Print the `vipd run` command that equals a kube-vip manifest
#[derive(clap::Args)]
pub struct Arguments {
    /// A Pod or DaemonSet, as YAML or JSON, or - for standard input
    manifest: PathBuf,
}

pub fn run(Arguments { manifest }: Arguments) -> anyhow::Result<()> {
    let path = if manifest == Path::new("-") { Path::new("/dev/stdin") } else { &manifest };
    let mut warnings = Vec::new();
    let invocation = Invocation::of_manifest(path, &mut warnings)?;
    warnings.iter().for_each(super::warn);
    let translation = translate(&invocation)?;
    translation.warnings.iter().for_each(super::warn);

    for path in translation.layer.password_files() {
        super::warn(format!("vipd takes passwords from files. Put that peer's in {path}."));
    }
    let variables = invocation.variables.iter().map(|(name, value)| (name.into(), value.into()));
    let sources = Sources::of_kube_vip(invocation.clone(), variables)?;
    if translation.awaits_annotations {
        super::warn("the BGP sessions are in each Node's annotations. Add --bgp-as and --bgp-peer.");
    } else if let Err(error) = sources.load() {
        // Only a warning, as the container has other files and perhaps other names.
        super::warn(format!("on this machine, vipd would not start with these settings: {error}"));
    }

    let mut command = String::from("vipd run");
    for (flag, value) in sources.variables_over(translation.layer).flags() {
        command += &format!(" \\\n  {flag}");
        match value {
            // Apart from its flag, it would be taken for another.
            Some(value) if value.starts_with('-') => command += &format!("={}", shlex::try_quote(value)?),
            Some(value) => command += &format!(" {}", shlex::try_quote(value)?),
            None => {}
        }
    }
    Ok(writeln!(io::stdout(), "{command}")?)
}
