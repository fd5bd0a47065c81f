//! The proxies that are compared, and how each is started.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream};

use crate::lab::*;
use crate::table::Table;

pub const BACKEND: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, API_PORT));

#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    Direct,
    Vipd,
    Haproxy,
    TunedHaproxy,
}

impl Setup {
    pub const PROXIES: [Self; 3] = [Self::Vipd, Self::Haproxy, Self::TunedHaproxy];

    pub fn name(self) -> &'static str {
        [Table::NO_PROXY, Table::VIPD, "HAProxy", "HAProxy, tuned"][self as usize]
    }

    /// Returns once it passes connections on. HAProxy starts a thread for each of the `cores`.
    pub fn start(self, lab: &Lab, cores: &[usize], connections: u64) -> Contender {
        let (node, address) = (lab.node("a"), SocketAddr::new(BACKEND.ip(), 7444 + self as u16));
        let mut command = node.pod_command("taskset", None);
        command.arg("--cpu-list").arg(Vec::from_iter(cores.iter().map(usize::to_string)).join(","));
        let limit = connections + 16;
        match self {
            Self::Direct => return Contender { name: self.name(), address: BACKEND, process: None },
            Self::Vipd => command.arg(vipd_path()).args([
                "run".into(),
                "--local-proxy-cache=none".into(),
                format!("--local-proxy={address}"),
                format!("--local-proxy-max-connections={limit}"),
            ]),
            Self::Haproxy | Self::TunedHaproxy => {
                let tuning = "option splice-request\n option splice-response\n \
                              option tcp-smart-accept\n option tcp-smart-connect";
                let (pipes, tuning) = if self == Self::Haproxy { ("", "") } else { ("tune.pipesize 1048576", tuning) };
                let settings = format!(
                    "global\n maxconn {limit}\n maxpipes 64\n {pipes}\n\
                     listen api\n mode tcp\n bind {address}\n timeout connect 5s\n timeout client 1h\n \
                     timeout server 1h\n {tuning}\n server local {BACKEND} check\n"
                );
                command.args(["haproxy", "-db", "-f", &lab.write(&format!("haproxy-{}.cfg", address.port()), settings)])
            }
        };
        let process = node.spawn(&mut command);
        wait_until(&format!("{} listens", self.name()), || node.enter(|| TcpStream::connect(address)).is_ok());
        if self == Self::Vipd {
            process.wait_for_log("is ready");
        }
        Contender { name: self.name(), address, process: Some(process) }
    }
}

/// Runs until it is dropped.
pub struct Contender {
    pub name: &'static str,
    pub address: SocketAddr,
    pub process: Option<Process>,
}

impl Contender {
    pub fn cpu_seconds(&self) -> Option<f64> {
        self.process.as_ref().map(|process| process.cpu_time().as_secs_f64())
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        self.process.iter().for_each(Process::kill);
    }
}
