//! kube-vip's `manifest` command lines. The objects keep its names, so that applying them replaces its own.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use clap::CommandFactory;

use super::workload::{Identity, Kind, Nodes, Workload};
use super::{DEFAULT_IMAGE, mounts};
use crate::cli::{Cli, warn};
use crate::config::ConfigError;
use crate::config::kube_vip::{self, Generation, Invocation};

/// A command line that is kube-vip's and not vipd's own.
pub struct CommandLine {
    /// `None` for `rbac`.
    kind: Option<Kind>,
    flags: Vec<String>,
}

impl CommandLine {
    /// It has a flag that only kube-vip knows, or it runs as `kube-vip` and has none that only vipd knows.
    pub fn recognise(arguments: &[OsString]) -> Option<Self> {
        let words: Vec<&str> = arguments.iter().map(|word| word.to_str()).collect::<Option<_>>()?;
        let (program, words) = words.split_first()?;
        let mut flags = words.to_vec();
        let (name, kind) = match (take_command(&mut flags)?, take_command(&mut flags)?) {
            ("manifest", "pod") | ("kubeadm", "init" | "join") => ("pod", Some(Kind::StaticPod)),
            ("manifest", "daemonset") => ("daemonset", Some(Kind::DaemonSet)),
            ("manifest", "rbac") => ("rbac", None),
            _ => return None,
        };
        let cli = Cli::command();
        let own = cli.find_subcommand("manifest")?.find_subcommand(name)?;
        let is_own = |flag: &str| {
            own.get_arguments().any(|known| known.get_long().is_some() && known.get_long() == flag.strip_prefix("--"))
        };
        let names = || flags.iter().filter_map(|flag| flag.split('=').next());
        let only_theirs = names().any(|flag| kube_vip::is_flag(flag) && !is_own(flag));
        let only_ours = names().any(|flag| is_own(flag) && !kube_vip::is_flag(flag));
        let wants_help = names().any(|flag| ["-h", "--help"].contains(&flag));
        let is_theirs = !wants_help && !only_ours && (only_theirs || Path::new(program).ends_with("kube-vip"));
        is_theirs.then(|| Self { kind, flags: flags.iter().map(|flag| (*flag).to_owned()).collect() })
    }

    pub fn run(self) -> anyhow::Result<()> {
        let kind = self.kind.ok_or_else(|| {
            ConfigError::new("vipd does not print kube-vip's roles")
                .note("Those that kube-vip publishes work as they are.")
                .note("For only the rights that vipd uses: vipd manifest rbac --instance kube-vip")
        })?;
        let asked = Generation::read(Invocation::of_this_process(self.flags))?;
        if kind == Kind::DaemonSet && asked.node_name_variable.is_none() {
            return Err(ConfigError::new("a DaemonSet would give every node the same --nodeName or vip_nodename")
                .note("Leave it out. Each pod takes the name of its Node."))?;
        }
        asked.warnings.iter().for_each(warn);
        let name = if kind == Kind::DaemonSet { "kube-vip-ds" } else { "kube-vip" };
        let selector = vec![("app.kubernetes.io/name", name.to_owned())];
        let invalid = |setting: &'static str| move |why| ConfigError::new(format!("{setting} is not valid: {why}"));
        let workload = Workload {
            identity: Identity { name: name.to_owned(), container: "kube-vip", selector },
            namespace: super::label(asked.namespace.as_deref().unwrap_or("kube-system"))
                .map_err(invalid("the namespace"))?,
            image: super::image(&tagged(asked.image.as_deref().unwrap_or(DEFAULT_IMAGE)))
                .map_err(invalid("--image"))?,
            arguments: ["manager".to_owned()].into_iter().chain(asked.flags).collect(),
            variables: asked.variables,
            node_name_variable: asked.node_name_variable,
            mounts: mounts::for_files(asked.files.iter())?,
            account: asked.in_cluster.then(|| "kube-vip".to_owned()),
            nodes: if asked.only_control_plane { Nodes::WithRole(&["control-plane", "master"]) } else { Nodes::Any },
            holds_addresses: true,
        };
        Ok(io::stdout().write_all(workload.render(kind).as_bytes())?)
    }
}

/// Removes the first word that is neither a flag nor a flag's value, as kube-vip takes flags before its commands too.
fn take_command<'a>(words: &mut Vec<&'a str>) -> Option<&'a str> {
    let mut position = 0;
    while words.get(position)?.starts_with('-') {
        position += if kube_vip::takes_value(words[position]) { 2 } else { 1 };
    }
    Some(words.remove(position))
}

/// kube-vip gives an image with no tag its own version.
fn tagged(image: &str) -> String {
    let has_tag = image.rsplit('/').next().is_some_and(|name| name.is_empty() || name.contains([':', '@']));
    if has_tag { image.to_owned() } else { format!("{image}:{}", env!("CARGO_PKG_VERSION")) }
}
