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
use self::workload::{Identity, Kind, Nodes, Workload};
use crate::config::{ConfigError, Launch, Layer, LeaseName, Sources, WithWorkers, parse};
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
    /// Beside the control plane's DaemonSet, print one that serves the Services on the other nodes, named NAME-workers
    #[arg(long)]
    services_on_workers: bool,
    #[command(flatten)]
    settings: Layer,
}

#[derive(clap::Args)]
struct ForSystemd {
    /// Where vipd is installed on the nodes
    #[arg(long, value_name = "FILE", default_value = "/usr/bin/vipd", value_parser = systemd::binary)]
    binary: String,
    /// The unit to print. The other two run the checks and hooks that have a user
    #[arg(long, value_name = "NAME", default_value = "vipd.service")]
    unit: systemd::Unit,
    #[command(flatten)]
    settings: Layer,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let text = match arguments.manifest {
        Manifest::Pod(options) if options.services_on_workers => {
            return Err(ConfigError::new("a static pod cannot serve the Services on the workers")
                .note("Print a DaemonSet for them: vipd manifest daemonset --services")
                .into());
        }
        Manifest::Daemonset(options) if options.services_on_workers => options.daemon_sets()?,
        Manifest::Rbac(options) if options.services_on_workers => options.rbac_with_workers()?,
        Manifest::Pod(options) => options.one_workload(Kind::StaticPod)?,
        Manifest::Daemonset(options) => options.one_workload(Kind::DaemonSet)?,
        Manifest::Rbac(options) => options.rbac()?,
        Manifest::Systemd(options) => systemd::unit(options.unit, &options.binary, &launch(options.settings)?),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn launch(settings: Layer) -> Result<Launch, ConfigError> {
    let launch = Launch::new(&Sources::new(settings, env::vars_os())?)?;
    launch.warnings.iter().for_each(super::warn);
    Ok(launch)
}

impl ForKubernetes {
    fn sources(&self) -> Result<Sources, ConfigError> {
        Sources::new(self.settings.clone(), env::vars_os())
    }

    fn instance<'a>(&'a self, launch: &Launch) -> &'a str {
        self.instance.as_deref().unwrap_or(default_instance(launch))
    }

    /// The name of the workers' objects, which goes in a label too.
    fn workers_instance(&self, control_plane: &Launch) -> Result<String, ConfigError> {
        let name = format!("{}-workers", self.instance(control_plane));
        label(&name).map_err(|why| ConfigError::new(format!("the workers' objects cannot be named {name}")).note(why))
    }

    fn one_workload(self, kind: Kind) -> Result<String, ConfigError> {
        let launch = launch(self.settings.clone())?;
        Ok(self.workload(&launch, self.instance(&launch), kind)?.render(kind))
    }

    fn daemon_sets(self) -> Result<String, ConfigError> {
        let WithWorkers { control_plane, workers } = Launch::with_workers(&self.sources()?)?;
        control_plane.warnings.iter().for_each(super::warn);
        let first = self.workload(&control_plane, self.instance(&control_plane), Kind::DaemonSet)?;
        let second = self.workload(&workers, &self.workers_instance(&control_plane)?, Kind::DaemonSet)?;
        let second = Workload { nodes: Nodes::Workers, ..second };
        Ok([first, second].map(|workload| workload.render(Kind::DaemonSet)).join("---\n"))
    }

    fn workload(&self, launch: &Launch, instance: &str, kind: Kind) -> Result<Workload, ConfigError> {
        if kind == Kind::DaemonSet && launch.names_node {
            return Err(ConfigError::new("a DaemonSet would give every node the same --node-name")
                .note("Leave it out. Each pod takes the name of its Node."));
        }
        for program in launch.commands().map(|command| &command.program) {
            super::warn(format_args!("vipd's image holds no other program. Run an image that adds {program}."));
        }
        // A static pod can have no service account.
        let kubeconfigs = if kind == Kind::StaticPod { launch.kubeconfigs() } else { Vec::new() };
        if kind == Kind::StaticPod && launch.services().is_some_and(|services| services.access.kubeconfigs.is_empty()) {
            return Err(ConfigError::new("a static pod would have no credential to read the Services with")
                .note("Add --control-plane or --kubeconfig FILE, or run a DaemonSet."));
        }
        if kind == Kind::StaticPod && launch.wireguard_secret().is_some_and(|(_, access)| access.kubeconfigs.is_empty())
        {
            return Err(ConfigError::new("a static pod would have no credential to read the WireGuard Secret with")
                .note("Add --control-plane or --kubeconfig FILE, or give the tunnel as --wireguard-config FILE."));
        }
        let searches = launch.clouds().any(|access| access.credentials.is_none());
        let clouds_yaml = searches.then(|| Path::new(openstack::SYSTEM_DIRECTORY).join("clouds.yaml"));
        let mut mounts = mounts::for_files(launch.files.iter().chain(&kubeconfigs).chain(&clouds_yaml))?;
        for directory in launch.writable_directories() {
            mounts.push(mounts::for_writing(directory, &mounts)?);
        }
        let uses_the_api = !launch.leases().is_empty() || launch.reads_the_api();
        Ok(Workload {
            identity: Identity::of(instance),
            namespace: self.namespace.clone(),
            image: self.image.clone(),
            arguments: ["run".to_owned()].into_iter().chain(launch.flags.iter().cloned()).collect(),
            variables: Vec::new(),
            node_name_variable: (!launch.names_node).then_some("VIPD_NODE_NAME"),
            mounts,
            account: (kind == Kind::DaemonSet && uses_the_api).then(|| instance.to_owned()),
            nodes: if launch.control_plane { Nodes::WithRole(&["control-plane"]) } else { Nodes::Any },
            holds_addresses: !launch.is_only_a_proxy(),
        })
    }

    fn rbac(self) -> Result<String, ConfigError> {
        let launch = Launch::with_any_vip(&self.sources()?)?;
        let mut leases = launch.leases();
        let mut default_name = default_instance(&launch);
        // Settings that need no role at all stand for the control plane's.
        if leases.is_empty() && !launch.reads_the_api() {
            leases.push(control_plane_lease());
            default_name = CONTROL_PLANE_INSTANCE;
        }
        Ok(self.roles(&launch, self.instance.as_deref().unwrap_or(default_name), &leases))
    }

    /// The workers have an account of their own, which cannot write the control plane's Lease.
    fn rbac_with_workers(self) -> Result<String, ConfigError> {
        let WithWorkers { control_plane, workers } = Launch::with_workers(&self.sources()?)?;
        let first = self.roles(&control_plane, self.instance(&control_plane), &control_plane.leases());
        Ok([first, self.roles(&workers, &self.workers_instance(&control_plane)?, &[])].join("---\n"))
    }

    fn roles(&self, launch: &Launch, name: &str, leases: &[LeaseName]) -> String {
        let account = rbac::Account { name, namespace: &self.namespace };
        let for_services = launch.services().map(|services| account.services_roles(services));
        let for_tunnels = launch.wireguard_secret().map(|(secret, _)| account.wireguard_role(secret));
        for_tunnels.unwrap_or_default()
            + &account.render(leases, launch.labels_node(), launch.services())
            + &for_services.unwrap_or_default()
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
