//! `vipd translate`

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::style::{self, PLAIN, styled};
use crate::config::kube_vip::{self, Invocation};
use crate::config::metallb::{self, Object};
use crate::config::translation::{Remark, Translation};
use crate::config::{ConfigError, ObjectName, Sources, keepalived, parse, read, yaml};

const CONFIG_MAP: &str = "kube-system/vipd";
const EXAMPLES: &str = "\
Examples:
  vipd translate kube-vip.yaml
  vipd translate /etc/keepalived/keepalived.conf > /etc/vipd/vipd.yaml
  kubectl get ipaddresspools,l2advertisements,bgpadvertisements,bgppeers.metallb.io,bfdprofiles,communities \\
    -A -o yaml | vipd translate -";

/// Turn the settings of kube-vip, keepalived or MetalLB into vipd's
///
/// A kube-vip manifest becomes a `vipd run` command, a keepalived.conf becomes a file for --config, and MetalLB's
/// objects become a ConfigMap. Whatever is not carried over is named on standard error.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The file, or - for standard input. MetalLB's objects may be in several files
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// For MetalLB, the ConfigMap to write
    #[arg(long, value_name = "NAMESPACE/NAME", default_value = CONFIG_MAP, value_parser = config_map)]
    config_map: ObjectName,
    /// For keepalived, the host whose @ lines apply. Without it, this one
    #[arg(long, value_name = "NAME")]
    config_id: Option<String>,
}

fn config_map(text: &str) -> Result<ObjectName, String> {
    parse::object_name(CONFIG_MAP)(text)
}

pub fn run(Arguments { files, config_map, config_id }: Arguments) -> anyhow::Result<()> {
    let mut manifests = Vec::new();
    for file in &files {
        let path = if file == Path::new("-") { Path::new("/dev/stdin") } else { file };
        let unreadable = |why| ConfigError::new(format!("cannot read {}", path.display())).note(why);
        let text = read::text(path).map_err(unreadable)?;
        let documents = yaml::parse(path, &text);
        // A manifest may hold a keepalived.conf, in a ConfigMap.
        let has_objects = documents.as_ref().is_ok_and(|documents| !Object::all_in(path, documents).is_empty());
        if files.len() == 1 && !has_objects && keepalived::is_its_file(&text) {
            return print(keepalived::translate(path, &text, &keepalived_host(config_id))?);
        }
        manifests.push((path, documents?));
    }

    let objects = Vec::from_iter(manifests.iter().flat_map(|(path, documents)| Object::all_in(path, documents)));
    let has_metallb = objects.iter().any(Object::is_metallbs);
    if let [(path, documents)] = &manifests[..] {
        let mut warnings = Vec::new();
        match Invocation::of_manifest(path, documents, &mut warnings) {
            Ok(invocation) => {
                let beside = "MetalLB's objects are left out. Translate them without kube-vip's.";
                warnings.iter().map(String::as_str).chain(has_metallb.then_some(beside)).for_each(super::warn);
                return print_command(&invocation);
            }
            Err(error) if !has_metallb => {
                return Err(error.note("Or give MetalLB's objects, or a keepalived.conf.").into());
            }
            Err(_) => {}
        }
    }
    print(metallb::translate(&objects, &config_map)?)
}

fn keepalived_host(config_id: Option<String>) -> keepalived::Host {
    const OWN_USER: &str = "keepalived_script";
    let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let users = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let has_own_user = users.lines().any(|line| line.split(':').next() == Some(OWN_USER));
    keepalived::Host {
        config_id: config_id.unwrap_or_else(|| host_name.split('.').next().unwrap_or_default().to_owned()),
        script_user: if has_own_user { OWN_USER } else { "root" }.to_owned(),
    }
}

fn print(Translation { yaml, remarks }: Translation) -> anyhow::Result<()> {
    let line = |Remark { place, text }: &Remark| styled(format!("{place}: {text}"), PLAIN);
    remarks.notes.iter().for_each(|note| super::print_to_stderr("note", PLAIN, line(note)));
    remarks.losses.iter().map(line).for_each(super::warn);
    match remarks.losses.len() {
        0 => super::print_to_stderr("done", style::GOOD, "nothing is lost."),
        1 => super::print_to_stderr("done", style::WARNING, "1 setting is not carried over."),
        count => super::print_to_stderr("done", style::WARNING, format!("{count} settings are not carried over.")),
    }
    Ok(io::stdout().write_all(yaml.as_bytes())?)
}

/// Prints the `vipd run` command that equals kube-vip's.
fn print_command(invocation: &Invocation) -> anyhow::Result<()> {
    let translation = kube_vip::translate(invocation)?;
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
