//! `vipd manifest`: the files that run vipd under Kubernetes or systemd.

mod kube_vip;
mod mounts;
mod quote;
mod rbac;
mod systemd;
mod workload;

use std::env;
use std::io::{self, Write};
use std::path::Path;

pub use self::kube_vip::CommandLine as KubeVipCommandLine;
use self::workload::{Identity, Kind, Workload};
use crate::config::{ConfigError, Launch, Layer, LeaseName, Sources, parse};
use crate::openstack;

/// A release sets `DEFAULT_IMAGE` to where it is published. Any other build names what `deploy/image/build` makes.
const DEFAULT_IMAGE: &str = match option_env!("DEFAULT_IMAGE") {
    Some(image) if !image.is_empty() => image,
    _ => concat!("localhost/vipd:", env!("CARGO_PKG_VERSION")),
};

const CONTROL_PLANE_INSTANCE: &str = "vipd";

/// Print a static pod, a DaemonSet, its roles or a systemd unit that runs vipd with the given settings
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    manifest: Manifest,
}

#[derive(clap::Subcommand)]
enum Manifest {
    /// Print a static pod. The same one serves `kubeadm init` and `kubeadm join`
    Pod(ForKubernetes),
    /// Print a DaemonSet. If it uses the API, it needs the output of `vipd manifest rbac` too
    Daemonset(ForKubernetes),
    /// Print the DaemonSet's service account and roles
    Rbac(ForKubernetes),
    /// Print a systemd unit
    Systemd(ForSystemd),
}

#[derive(clap::Args)]
struct ForKubernetes {
    /// The image to run
    #[arg(long, value_name = "NAME", default_value = DEFAULT_IMAGE, value_parser = image)]
    image: String,
    /// The namespace of the pods and their service account
    #[arg(long, value_name = "NAME", default_value = "kube-system", value_parser = label)]
    namespace: String,
    /// The name of the objects. The default is vipd for the control plane's VIP, and otherwise vipd-services, vipd-vip
    /// or vipd-proxy. Give a second installation of one kind its own
    #[arg(long, value_name = "NAME", value_parser = label)]
    instance: Option<String>,
    #[command(flatten)]
    settings: Layer,
}

#[derive(clap::Args)]
struct ForSystemd {
    /// Where vipd is installed on the nodes
    #[arg(long, value_name = "FILE", default_value = "/usr/bin/vipd", value_parser = systemd::binary)]
    binary: String,
    #[command(flatten)]
    settings: Layer,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let text = match arguments.manifest {
        Manifest::Pod(options) => options.workload(Kind::StaticPod)?,
        Manifest::Daemonset(options) => options.workload(Kind::DaemonSet)?,
        Manifest::Rbac(options) => options.rbac()?,
        Manifest::Systemd(options) => systemd::unit(&options.binary, &launch(options.settings)?),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn launch(settings: Layer) -> Result<Launch, ConfigError> {
    let launch = Launch::new(&Sources::new(settings, env::vars_os())?)?;
    launch.warnings.iter().for_each(super::warn);
    Ok(launch)
}

impl ForKubernetes {
    fn workload(self, kind: Kind) -> Result<String, ConfigError> {
        let launch = launch(self.settings)?;
        if kind == Kind::DaemonSet && launch.names_node {
            return Err(ConfigError::new("a DaemonSet would give every node the same --node-name")
                .note("Leave it out. Each pod takes the name of its Node."));
        }
        for program in launch.programs() {
            super::warn(format_args!("vipd's image holds no other program. Run an image that adds {program}."));
        }
        // A static pod can have no service account.
        let kubeconfigs = if kind == Kind::StaticPod { launch.kubeconfigs() } else { Vec::new() };
        if kind == Kind::StaticPod && launch.services().is_some_and(|services| services.access.kubeconfigs.is_empty()) {
            return Err(ConfigError::new("a static pod would have no credential to read the Services with")
                .note("Add --control-plane or --kubeconfig FILE, or run a DaemonSet."));
        }
        let searches = launch.clouds().any(|access| access.credentials.is_none());
        let clouds_yaml = searches.then(|| Path::new(openstack::SYSTEM_DIRECTORY).join("clouds.yaml"));
        let mut mounts = mounts::for_files(launch.files.iter().chain(&kubeconfigs).chain(&clouds_yaml))?;
        if let Some(cache) = launch.local_proxy().and_then(|proxy| proxy.cache.as_deref()) {
            mounts.push(mounts::for_cache(cache, &mounts)?);
        }
        let uses_the_api = !launch.leases().is_empty() || launch.local_proxy().is_some() || launch.services().is_some();
        let instance = self.instance.unwrap_or_else(|| default_instance(&launch).to_owned());
        let workload = Workload {
            identity: Identity::of(&instance),
            namespace: self.namespace,
            image: self.image,
            arguments: ["run".to_owned()].into_iter().chain(launch.flags.iter().cloned()).collect(),
            variables: Vec::new(),
            node_name_variable: (!launch.names_node).then_some("VIPD_NODE_NAME"),
            mounts,
            account: (kind == Kind::DaemonSet && uses_the_api).then_some(instance),
            node_roles: if launch.control_plane { &["control-plane"] } else { &[] },
            holds_addresses: !launch.is_only_a_proxy(),
        };
        Ok(workload.render(kind))
    }

    fn rbac(self) -> Result<String, ConfigError> {
        let launch = Launch::with_any_vip(&Sources::new(self.settings, env::vars_os())?)?;
        let mut leases = launch.leases();
        let mut default_name = default_instance(&launch);
        // Settings that need no role at all stand for the control plane's.
        if leases.is_empty() && launch.local_proxy().is_none() && launch.services().is_none() {
            leases.push(control_plane_lease());
            default_name = CONTROL_PLANE_INSTANCE;
        }
        let name = self.instance.as_deref().unwrap_or(default_name);
        let account = rbac::Account { name, namespace: &self.namespace };
        let for_services = launch.services().map(|services| account.services_roles(services));
        Ok(account.render(&leases, launch.labels_node(), launch.services()) + &for_services.unwrap_or_default())
    }
}

/// Each kind of installation has its own name, so that applying one never replaces another.
fn default_instance(launch: &Launch) -> &'static str {
    if launch.has_vip() && launch.control_plane || launch.leases().contains(&control_plane_lease()) {
        CONTROL_PLANE_INSTANCE
    } else if launch.services().is_some() {
        "vipd-services"
    } else if launch.has_vip() {
        "vipd-vip"
    } else {
        "vipd-proxy"
    }
}

fn control_plane_lease() -> LeaseName {
    LeaseName { namespace: "kube-system".into(), name: "plndr-cp-lock".into() }
}

fn image(text: &str) -> Result<String, &'static str> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-/:@[]".contains(letter);
    match !text.is_empty() && text.chars().all(is_allowed) && !text.ends_with([':', '/', '@']) {
        true => Ok(text.to_owned()),
        false => Err("write a name and a tag, such as registry.example/vipd:1.0"),
    }
}

fn label(text: &str) -> Result<String, &'static str> {
    parse::namespace(text).map_err(|_| "Kubernetes takes up to 63 lower-case letters, digits and inner dashes")
}
