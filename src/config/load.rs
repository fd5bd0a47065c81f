//! Puts the sources together into validated settings.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::time::Duration;

use tracing::Level;

use super::file::File;
use super::keys::*;
use super::kube_vip::{Invocation, translate};
use super::layer::{Entry, Layer, Origin};
use super::values::Values;
use super::vips::{Vip, is_link_local};
use super::{ConfigError, Etcd, Group, KeyRotation, KubeAccess, Name, Settings, Store};
use super::{group, local_proxy, parse, read, routed, services, store};
use crate::base::logging::{Log, LogFormat};

/// The flags and variables, which are fixed for the life of the process. Files are read anew by each `load`.
#[derive(Clone, Debug)]
pub struct Sources {
    pub(super) flags: Layer,
    pub(super) variables: Layer,
    /// Used when no `--config` is given.
    pub(super) default_file: File,
    kube_vip: Option<Invocation>,
    warnings: Vec<String>,
}

#[derive(Debug)]
pub struct Loaded {
    pub settings: Settings,
    /// Settings that are valid, but probably not what the user meant.
    pub warnings: Vec<String>,
    /// The settings in effect, as a file that gives the same ones. It names secrets' files, never their contents.
    pub description: String,
    /// The VIPs that were given as DNS names. When one changes, the settings are out of date.
    pub names: Vec<Name>,
    /// The settings outside `groups:` that are given, and that nothing reads.
    pub(super) unused: Vec<&'static Key>,
}

impl Sources {
    pub fn new(flags: Layer, variables: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Self, ConfigError> {
        let mut warnings = Vec::new();
        let variables = Layer::from_variables(variables, &mut warnings)?;
        Ok(Self { flags, variables, default_file: File::default(), kube_vip: None, warnings })
    }

    /// For `vipd manager`. The `VIPD_*` variables win over kube-vip's settings.
    pub fn of_kube_vip(
        invocation: Invocation,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self, ConfigError> {
        Ok(Self { kube_vip: Some(invocation), ..Self::new(Layer::default(), variables)? })
    }

    /// How to reach the API, and the Node to ask for, if kube-vip's settings leave the BGP sessions to its annotations.
    pub fn annotated_node(&self) -> Result<Option<(KubeAccess, String)>, ConfigError> {
        let translation = self.kube_vip.as_ref().map(translate).transpose()?;
        let Some(translation) = translation.filter(|translation| translation.awaits_annotations) else {
            return Ok(None);
        };
        let values = Values::new([&self.variables, &translation.layer]);
        Ok(Some((store::kube_access(&values)?, process(&values, Vec::new(), &mut Vec::new())?.node_name)))
    }

    /// The error says which of the annotations is missing or wrong.
    pub fn annotate(&mut self, annotations: BTreeMap<String, String>) -> Result<(), ConfigError> {
        let Some(invocation) = &mut self.kube_vip else { return Ok(()) };
        invocation.annotations = Some(annotations);
        translate(invocation).map(drop)
    }

    /// Adds the `VIPD_*` variables to a layer, so that they override its entries.
    pub fn variables_over(&self, mut layer: Layer) -> Layer {
        layer.entries.splice(..0, self.variables.entries.iter().cloned());
        layer
    }

    /// For `vipd openstack`. Unless the settings turn `openstack` on for some groups, it is on for all.
    pub fn load_for_openstack(mut self) -> Result<Loaded, ConfigError> {
        let loaded = self.load()?;
        if loaded.settings.groups.iter().any(|group| group.openstack.is_some()) {
            return Ok(loaded);
        }
        self.flags.entries.insert(0, Entry::new(&OPENSTACK, ["true"], Origin::Flag));
        self.load()
    }

    /// Reads files and looks up names, so it may block. It changes nothing.
    pub fn load(&self) -> Result<Loaded, ConfigError> {
        let (mut warnings, mut names) = (self.warnings.clone(), Vec::new());
        let translated = self.kube_vip.as_ref().map(translate).transpose()?.map(|translation| {
            warnings.extend(translation.warnings);
            translation.layer
        });
        let above_file: Vec<&Layer> = [&self.flags, &self.variables].into_iter().chain(&translated).collect();
        let with = |layers: &[_]| Values::new(above_file.iter().chain(layers).copied());

        let path = Values::new(above_file.clone()).optional(&CONFIG, parse::path)?;
        let file = path.map(|path| File::load(&path)).transpose()?.unwrap_or_else(|| self.default_file.clone());
        let top = with(&[&file.top]);
        let scopes: Vec<Values> = file.groups.iter().map(|group| with(&[group, &file.top])).collect();
        let groups = match scopes.as_slice() {
            [] if !top.is_set(&VIP) && !top.is_set(&DHCP) && runs_without_a_group(&top)? => Vec::new(),
            [] => vec![group::build(&top, &mut warnings, &mut names)?],
            scopes => groups(&top, scopes, &mut warnings, &mut names)?,
        };
        let settings = process(&top, groups, &mut warnings)?;

        let shared = above_file.iter().copied().chain([&file.top]).flat_map(|layer| &layer.entries);
        let unused = shared.filter(|entry| !scopes.iter().chain([&top]).any(|values| values.was_read(entry.key)));
        let unused_keys = unused.clone().map(|entry| entry.key).collect();
        let unused_in_groups = file
            .groups
            .iter()
            .zip(&scopes)
            .flat_map(|(group, values)| group.entries.iter().filter(|entry| !values.was_read(entry.key)));
        for entry in unused.chain(unused_in_groups).filter(|entry| !entry.items.is_empty() && *entry.key != CONFIG) {
            warnings.push(format!("{entry} has no effect, as what it applies to is not in use."));
        }
        let mut seen = HashSet::new();
        warnings.retain(|warning| seen.insert(warning.clone()));
        Ok(Loaded { settings, warnings, names, unused: unused_keys, description: describe(&top, &scopes) })
    }
}

/// Whether a part of the process is asked for that needs no VIP.
fn runs_without_a_group(values: &Values) -> Result<bool, ConfigError> {
    Ok(values.is_set(&LOCAL_PROXY) || values.switch(&SERVICES)?)
}

fn process(values: &Values, groups: Vec<Group>, warnings: &mut Vec<String>) -> Result<Settings, ConfigError> {
    let key_files = values.list(&KEY_FILE, parse::path)?;
    let key_count = key_files.len();
    if key_count > 2 {
        return Err(ConfigError::new(format!("{} names {key_count} keys", values.spelling(&KEY_FILE)))
            .note("Give one, or two during a rotation: the first signs, and both are accepted."));
    }
    let keys = values.list(&KEY_FILE, |path| read::key(path.as_ref()))?;
    let delays = parse::duration(Duration::from_secs(1)..=parse::DAY);
    let key_delay = if keys.is_empty() { None } else { values.optional(&KEY_ROTATION_DELAY, delays)? };
    let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
    let levels = [
        ("error", Level::ERROR),
        ("warn", Level::WARN),
        ("info", Level::INFO),
        ("debug", Level::DEBUG),
        ("trace", Level::TRACE),
    ];
    let metrics_address = values.optional(&METRICS_ADDRESS, parse::listener)?;
    let (dhcp_groups, fixed_groups): (_, Vec<_>) = groups.iter().cloned().partition(|group| group.dhcp.is_some());
    Ok(Settings {
        node_name: node_name(values)?,
        peer_port: values.get(&PEER_PORT, parse::port)?,
        keys,
        key_rotation: key_delay.map(|delay| KeyRotation { files: key_files, delay }),
        wake_clients: values.switch(&WAKE_CLIENTS)?,
        state_directory: values.get(&STATE_DIR, parse::path)?,
        metrics_address,
        health_address: values.optional(&HEALTH_ADDRESS, parse::listener)?.filter(|at| Some(*at) != metrics_address),
        log: Log {
            format: values.get(&LOG_FORMAT, parse::choice(&formats))?,
            level: values.get(&LOG_LEVEL, parse::choice(&levels))?,
        },
        local_proxy: local_proxy::build(values, &groups, warnings)?,
        services: services::build(values, &groups, warnings)?,
        wireguard: super::wireguard::build(values, &fixed_groups, warnings)?,
        groups: fixed_groups,
        dhcp_groups,
    })
}

pub(super) fn node_name(values: &Values) -> Result<String, ConfigError> {
    let host_name = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    values.get_or(&NODE_NAME, Some(&host_name), parse::word(253))
}

/// Builds the entries of `groups:`.
fn groups(
    top: &Values,
    scopes: &[Values],
    warnings: &mut Vec<String>,
    names: &mut Vec<Name>,
) -> Result<Vec<Group>, ConfigError> {
    if let Some(key) = [&VIP, &DHCP, &NAME].into_iter().find(|key| top.is_set(key)) {
        return Err(ConfigError::new(format!("{} is given beside `groups:`", top.spelling(key)))
            .note("Each group has its own. Move it into an entry of `groups:`."));
    }
    let mut groups = Vec::new();
    let mut owners = HashMap::new();
    for (number, values) in (1..).zip(scopes) {
        let group = group::build(values, warnings, names).map_err(|error| error.in_group(&number.to_string()))?;
        for (resource, fix) in exclusive_resources(&group) {
            if let Some(first) = owners.insert(resource.clone(), number) {
                return Err(ConfigError::new(format!("groups {first} and {number} both have {resource}")).note(fix));
            }
        }
        groups.push(group);
    }
    routed::check_sessions_are_shared(&groups)?;
    Ok(groups)
}

/// What no other group may have too, each with the fix if one does.
fn exclusive_resources(group: &Group) -> impl Iterator<Item = (String, &'static str)> {
    let name_of = |vip: &Vip| match vip.link.as_ref().or(group.interface.as_ref()) {
        Some(link) if is_link_local(vip.address) => format!("the VIP {}%{link}", vip.address),
        _ => format!("the VIP {}", vip.address),
    };
    let vips = group.vips.iter().map(move |vip| (name_of(vip), "Keep it in one of them."));
    let fix = "A group goes by its lowest VIP. Put both in one group, or give one of the groups a lower VIP too.";
    let vips = vips.chain([match &group.dhcp {
        Some(dhcp) => (format!("the DHCP host name {}", dhcp.host_name.to_lowercase()), "Give each its own `dhcp`."),
        None => (format!("{} as their lowest VIP", group.lead()), fix),
    }]);
    let store: Vec<_> = match &group.store {
        _ if group.routed.as_ref().is_some_and(|routed| !routed.elect) => Vec::new(),
        Some(Store::Kubernetes { .. }) => {
            let fix = "Give each its own `lease: NAMESPACE/NAME`.";
            group.leases().into_iter().map(|lease| (format!("the Lease {lease}"), fix)).collect()
        }
        Some(Store::Etcd(Etcd { election, older_election, .. })) => {
            let fix = "Give each its own `etcd-election`.";
            older_election.iter().chain([election]).map(|name| (format!("the etcd election {name}"), fix)).collect()
        }
        None => Vec::new(),
    };
    vips.chain([(format!("the name {}", group.name), "Give each its own `name`.")]).chain(store)
}

/// Each group is shown whole, so that what it inherits or cancels is plain.
fn describe(top: &Values, groups: &[Values]) -> String {
    let mut lines = top.describe();
    if !groups.is_empty() {
        lines.push("groups:".into());
    }
    for group in groups {
        let indents = ["  - "].into_iter().chain(std::iter::repeat("    "));
        let settings = group.describe().into_iter().chain(group.cancellations(top));
        lines.extend(indents.zip(settings).map(|(indent, line)| format!("{indent}{line}")));
    }
    lines.join("\n") + "\n"
}
