//! Reads the command line of `kube-vip manifest`: its own few flags, and those that it passes on to `manager`.

use std::path::PathBuf;

use super::input::{Input, switch};
use super::table::{self, Row};
use super::{Invocation, translate};
use crate::config::keys::{BGP_AS, BGP_PEER};
use crate::config::layer::{Entry, Origin};
use crate::config::{ConfigError, Launch, Sources};

/// The generator's own switches. It also has `--image`.
const SWITCHES: [&str; 4] = ["--inCluster", "--taint", "--role", "--rolebinding"];

/// What a manifest in kube-vip's style is to hold.
pub struct Generation {
    pub image: Option<String>,
    /// The pod uses its service account and no kubeconfig.
    pub in_cluster: bool,
    pub only_control_plane: bool,
    pub namespace: Option<String>,
    /// For `manager`, as the user gave them.
    pub flags: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The variable to set to the Node's name, unless the user names the node.
    pub node_name_variable: Option<&'static str>,
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

pub fn is_flag(name: &str) -> bool {
    name.starts_with('-') && (name == "--image" || SWITCHES.contains(&name) || table::row(name).is_some())
}

pub fn takes_value(flag: &str) -> bool {
    flag == "--image" || flag.starts_with('-') && table::row(flag).is_some_and(|row| !row.is_switch)
}

impl Generation {
    pub fn read(Invocation { arguments, mut variables, .. }: Invocation) -> Result<Self, ConfigError> {
        let (mut image, mut switches, mut flags) = (None, Vec::new(), Vec::new());
        let mut arguments = arguments.into_iter();
        while let Some(argument) = arguments.next() {
            match argument.split_once('=').map_or((&*argument, None), |(flag, text)| (flag, Some(text))) {
                ("--image", text) => {
                    image = Some(text.map(str::to_owned).or_else(|| arguments.next()).unwrap_or_default())
                }
                (flag, text) if SWITCHES.contains(&flag) => switches.push((flag.to_owned(), is_true(flag, text)?)),
                (flag, None) if takes_value(flag) => {
                    flags.push(arguments.next().map_or_else(|| flag.to_owned(), |text| format!("{flag}={text}")));
                }
                _ => flags.push(argument),
            }
        }
        let is_on = |name: &str| switches.iter().rfind(|(flag, _)| flag == name).is_some_and(|(_, is_on)| *is_on);
        let is_setting = |name: &str| name.starts_with("VIPD_") || table::row(name).is_some();
        // An empty variable is unset, except for the class.
        variables.retain(|(name, value)| is_setting(name) && (!value.is_empty() || name == "lb_class_name"));
        variables.sort();
        refuse_passwords(&flags, &variables)?;

        let invocation = Invocation { arguments: flags, variables, ..Invocation::default() };
        let (input, mut translation) = (Input::read(&invocation)?, translate(&invocation)?);
        if translation.awaits_annotations {
            // A placeholder session lets the other settings be validated.
            let session = [(&BGP_AS, "64512"), (&BGP_PEER, "192.0.2.1:64513")];
            translation.layer.entries.extend(session.map(|(key, text)| Entry::new(key, [text], Origin::Default)));
        }
        let mut not_mounted: Vec<PathBuf> = translation.layer.password_files().map(PathBuf::from).collect();
        let native = invocation.variables.iter().map(|(name, value)| (name.into(), value.into()));
        let launch = Launch::new(&Sources::new(translation.layer, native)?)?;
        let kubeconfigs = launch.kubeconfigs();
        not_mounted.extend(kubeconfigs.clone());
        let mut files: Vec<_> = launch.files.into_iter().filter(|file| !not_mounted.contains(file)).collect();
        files.extend(input.text("--config-file").map(PathBuf::from));
        if !is_on("--inCluster") {
            files.extend(kubeconfigs.into_iter().take(1));
        }
        Ok(Self {
            image,
            in_cluster: is_on("--inCluster"),
            only_control_plane: is_on("--taint"),
            namespace: input.text("svc_namespace").map(str::to_owned),
            node_name_variable: (!launch.names_node).then_some("vip_nodename"),
            files,
            warnings: [translation.warnings, launch.warnings].concat(),
            flags: invocation.arguments,
            variables: invocation.variables,
        })
    }
}

fn is_true(flag: &str, text: Option<&str>) -> Result<bool, ConfigError> {
    text.map_or(Some(true), switch).ok_or_else(|| {
        ConfigError::new(format!("{flag} is neither true nor false")).note(format!("Write {flag} alone."))
    })
}

/// Refuses passwords, because anyone who may list pods can read a manifest.
fn refuse_passwords(flags: &[String], variables: &[(String, String)]) -> Result<(), ConfigError> {
    let flags = flags.iter().filter_map(|flag| flag.split_once('='));
    let mut settings = flags.chain(variables.iter().map(|(name, text)| (name.as_str(), text.as_str())));
    match settings.find(|(name, text)| table::row(name).is_some_and(|row| holds_password(row, text))) {
        Some((name, _)) => {
            Err(ConfigError::new(format!("{name} holds a password, which does not belong in a manifest"))
                .note("Leave it out, and give the pod that variable from a Secret."))
        }
        None => Ok(()),
    }
}

fn holds_password(row: &Row, text: &str) -> bool {
    // A peer is ADDRESS:AS:PASSWORD and more, where the address may be [IPv6] or unnumbered:LINK.
    let peer_has_one = |peer: &str| {
        let peer = peer.trim().trim_start_matches("unnumbered:");
        let after_brackets =
            peer.strip_prefix('[').and_then(|rest| rest.split_once(']')).map_or(peer, |(_, rest)| rest);
        after_brackets.split(':').nth(2).is_some_and(|password| !password.is_empty())
    };
    match row.names().next() {
        Some("bgp_peerpass") => !text.is_empty(),
        Some("bgp_peers") => text.split(',').any(peer_has_one),
        _ => false,
    }
}
