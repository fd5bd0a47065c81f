//! The programs that are measured, each at its default timers.

use std::net::IpAddr;

use clap::ValueEnum;

use crate::lab::{DESCRIPTOR_LIMIT, Host, Lab, Process};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Program {
    Vipd,
    Keepalived,
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Vipd => "vipd",
            Self::Keepalived => "keepalived",
        }
    }

    /// VRRP has 255 router ids for a link.
    pub fn max_groups(self) -> usize {
        if self == Self::Keepalived { 255 } else { usize::MAX }
    }

    pub fn start(self, lab: &Lab, node: &Host, groups: &[Vec<IpAddr>]) -> Process {
        if self == Self::Vipd {
            return node.start_groups();
        }
        let instance = |(vips, id): (&Vec<IpAddr>, u32)| {
            let vips = String::from_iter(vips.iter().map(|vip| format!("{vip}\n")));
            format!(
                "vrrp_instance group{id} {{\n interface eth0\n virtual_router_id {id}\n nopreempt\n \
                 virtual_ipaddress {{\n{vips}}}\n}}\n"
            )
        };
        // Without a `router_id` it looks up the host's name, and a lab has no DNS. Version 2 has only 20 VIPs a group.
        let instances = String::from_iter(groups.iter().zip(1..).map(instance));
        let file =
            lab.write(node.name(), format!("global_defs {{\n router_id {node}\n vrrp_version 3\n}}\n{instances}"));
        // The child of a killed keepalived may not have been reaped yet, and would pass for a running one.
        let _ = std::fs::remove_file(format!("{file}.vrrp.pid"));
        let mut command = node.command("prlimit");
        command.args([&format!("--nofile={DESCRIPTOR_LIMIT}"), "keepalived"]);
        command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--use-file", &file]);
        node.start_daemon(command.args([format!("--pid={file}.pid"), format!("--vrrp_pid={file}.vrrp.pid")]))
    }
}
