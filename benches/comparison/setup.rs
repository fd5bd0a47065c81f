//! The programs that are compared, each with its settings.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use clap::ValueEnum;

use crate::lab::{Host, VIP, find_program, secs, vipd_path};
use crate::testbed::Testbed;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Setup {
    Vipd,
    #[value(name = "vipd-10ms")]
    Vipd10ms,
    VipdQuorum,
    VipdControlPlane,
    Keepalived,
    #[value(name = "keepalived-100ms")]
    Keepalived100ms,
    #[value(name = "keepalived-10ms")]
    Keepalived10ms,
    KeepalivedTuned,
    KubeVip,
    KubeVipTuned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Vipd,
    Keepalived,
    KubeVip,
}

/// One start of a setup on all of a lab's nodes. Its Lease and its files are its own.
pub struct Deployment<'a> {
    setup: Setup,
    testbed: &'a Testbed<'a>,
    name: String,
}

impl Setup {
    pub fn label(self) -> &'static str {
        match self {
            Self::Vipd => "vipd",
            Self::Vipd10ms => "vipd, 10 ms",
            Self::VipdQuorum => "vipd, quorum",
            Self::VipdControlPlane => "vipd, control plane",
            Self::Keepalived => "keepalived",
            Self::Keepalived100ms => "keepalived, 100 ms",
            Self::Keepalived10ms => "keepalived, 10 ms",
            Self::KeepalivedTuned => "keepalived, tuned",
            Self::KubeVip => "kube-vip",
            Self::KubeVipTuned => "kube-vip, tuned",
        }
    }

    pub fn program(self) -> Program {
        match self {
            Self::Vipd | Self::Vipd10ms | Self::VipdQuorum | Self::VipdControlPlane => Program::Vipd,
            Self::Keepalived | Self::Keepalived100ms | Self::Keepalived10ms | Self::KeepalivedTuned => {
                Program::Keepalived
            }
            Self::KubeVip | Self::KubeVipTuned => Program::KubeVip,
        }
    }

    pub fn uses_api(self) -> bool {
        self == Self::VipdControlPlane || self.program() == Program::KubeVip
    }

    /// A time that each of its periodic timers divides, or nearly. A fault falls anywhere in it.
    pub fn cycle(self) -> Duration {
        match self {
            Self::KubeVip => secs(6),
            Self::VipdControlPlane => secs(2),
            _ => secs(1),
        }
    }

    /// `None` if the program is not installed.
    pub fn binary(self) -> Option<PathBuf> {
        match self.program() {
            Program::Vipd => Some(vipd_path()),
            Program::Keepalived => find_program("keepalived"),
            Program::KubeVip => env::var_os("KUBE_VIP_BIN").filter(|path| !path.is_empty()).map(|path| {
                Path::new(&path).canonicalize().unwrap_or_else(|error| panic!("KUBE_VIP_BIN is {path:?}: {error}"))
            }),
        }
    }

    pub fn deploy<'a>(self, testbed: &'a Testbed) -> Deployment<'a> {
        static DEPLOYMENTS: AtomicU32 = AtomicU32::new(0);
        Deployment { setup: self, testbed, name: format!("trial-{}", DEPLOYMENTS.fetch_add(1, Ordering::Relaxed)) }
    }
}

impl Deployment<'_> {
    pub fn start(&self, node: &Host) {
        self.start_from(node, &self.setup.binary().unwrap());
    }

    pub fn start_from(&self, node: &Host, binary: &Path) {
        let mut command = if self.setup.uses_api() { node.pod_command(binary, None) } else { node.command(binary) };
        match self.setup.program() {
            Program::Vipd => self.configure_vipd(&mut command),
            Program::Keepalived => self.configure_keepalived(node, &mut command),
            Program::KubeVip => self.configure_kube_vip(node, &mut command),
        }
        node.start_daemon(&mut command);
    }

    fn configure_vipd(&self, command: &mut Command) {
        command.args(["run", "--vip", &VIP.to_string()]);
        match self.setup {
            Setup::Vipd10ms => command.args(["--heartbeat", "10ms"]),
            Setup::VipdQuorum => {
                let peers = self.testbed.lab.nodes().into_iter().map(|node| node.address().to_string());
                command.args(["--require", "quorum", "--key-file", "key", "--peers"]).args(peers)
            }
            Setup::VipdControlPlane => command
                .args(["--control-plane", "--kubeconfig", self.testbed.kubeconfig()])
                .args(["--lease", &format!("kube-system/{}", self.name)]),
            _ => command,
        };
    }

    fn configure_keepalived(&self, node: &Host, command: &mut Command) {
        // A backup waits (256 - priority) / 256 of an advert longer, so tuning gives the first backup a high priority,
        // and the second one that keeps it out of the way. Untuned, the first backup has the default.
        let (timing, priorities) = match self.setup {
            Setup::Keepalived100ms => ("version 3\n advert_int 0.1", [254, 253, 100]),
            Setup::Keepalived10ms => ("version 3\n advert_int 0.01", [254, 253, 100]),
            Setup::KeepalivedTuned => ("version 3\n advert_int 0.01\n down_timer_adverts 2", [254, 253, 100]),
            _ => ("", [150, 100, 50]),
        };
        let priority = priorities[self.testbed.lab.nodes().iter().position(|other| other == node).unwrap()];
        // Without a `router_id` it looks up the host's name, and a lab has no DNS.
        let settings = format!(
            "global_defs {{\n router_id {node}\n}}\n\
             vrrp_instance vip {{\n interface eth0\n virtual_router_id 1\n priority {priority}\n {timing}\n \
             virtual_ipaddress {{\n {VIP}\n }}\n}}\n"
        );
        let file = self.testbed.lab.write(&format!("{}-{node}", self.name), settings);
        command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--use-file", &file]);
        command.args([format!("--pid={file}.pid"), format!("--vrrp_pid={file}.vrrp.pid")]);
    }

    fn configure_kube_vip(&self, node: &Host, command: &mut Command) {
        command.arg("manager").envs([
            ("address", VIP.to_string().as_str()),
            ("vip_subnet", "32"),
            ("vip_interface", "eth0"),
            ("vip_arp", "true"),
            ("cp_enable", "true"),
            ("vip_leaderelection", "true"),
            ("vip_leasename", &self.name),
            ("vip_nodename", node.name()),
            ("k8s_config_file", self.testbed.kubeconfig()),
        ]);
        if self.setup == Setup::KubeVipTuned {
            // The shortest timers that it accepts.
            command.envs([("vip_leaseduration", "3"), ("vip_renewdeadline", "2"), ("vip_retryperiod", "1")]);
            command.env("vip_arpRate", "500");
        }
    }
}
