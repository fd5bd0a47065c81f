//! Real DHCP servers for both families: dnsmasq, which also answers DNS for `lab.test`, and Kea.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, UdpSocket};
use std::ops::RangeInclusive;

use serde_json::json;

use super::{Host, Lab, Process, ipv4, ipv6, millis};

/// A lease that a server has in its file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerLease {
    pub address: IpAddr,
    /// Or the DUID, in hexadecimal with colons.
    pub client_id: String,
    pub host_name: String,
    /// In seconds since 1970.
    pub expires: u64,
}

#[derive(Clone, Copy)]
enum Program {
    Dnsmasq,
    Kea { lease_seconds: u32 },
}

pub struct DhcpServer<'a> {
    lab: &'a Lab,
    host: Host,
    program: Program,
    /// The last bytes of the addresses, as for [`ipv4`] and [`ipv6`].
    pool: RangeInclusive<u8>,
    processes: Vec<Process>,
}

impl<'a> DhcpServer<'a> {
    /// Starts dnsmasq on the router. Its leases last 2 minutes, which is its least, and are renewed after 4 s.
    pub fn dnsmasq(lab: &'a Lab) -> Self {
        Self::on(lab, lab.router(), Program::Dnsmasq)
    }

    /// Starts Kea on the router.
    pub fn kea(lab: &'a Lab, lease_seconds: u32) -> Self {
        Self::on(lab, lab.router(), Program::Kea { lease_seconds })
    }

    /// Starts dnsmasq on a host behind the router, and a relay on the router.
    pub fn behind_a_relay(lab: &'a Lab) -> Self {
        let (router, host) = (lab.router(), lab.add_host_behind(lab.router(), "dhcp"));
        let relays = [router.address(), router.address6()].into_iter().zip(lab.addresses_behind(&host));
        let relays = relays.map(|(own, server)| format!("--dhcp-relay={own},{server}"));
        router.spawn(router.command("dnsmasq").args(DNSMASQ).arg("--port=0").args(relays)).wait_for_log("DHCP relay");
        Self::on(lab, &host, Program::Dnsmasq)
    }

    fn on(lab: &'a Lab, host: &Host, program: Program) -> Self {
        let mut server = Self { lab, host: host.clone(), program, pool: 150..=199, processes: Vec::new() };
        server.start();
        server
    }

    /// It keeps the leases that it had.
    pub fn start(&mut self) {
        self.processes = match self.program {
            Program::Dnsmasq => vec![self.start_dnsmasq()],
            Program::Kea { lease_seconds } => [4, 6].map(|version| self.start_kea(version, lease_seconds)).into(),
        };
    }

    pub fn stop(&mut self) {
        self.processes.drain(..).for_each(|process| process.kill());
    }

    pub fn restart_with_pool(&mut self, pool: RangeInclusive<u8>) {
        self.stop();
        self.pool = pool;
        self.start();
    }

    pub fn restart_without_leases(&mut self) {
        self.stop();
        for file in ["dnsmasq.leases", "kea4.leases", "kea6.leases"] {
            fs::remove_file(self.lab.path(file)).ok();
        }
        self.start();
    }

    /// What it has logged since it last started.
    pub fn log(&self) -> String {
        self.processes.iter().map(Process::log).collect()
    }

    fn pool(&self, address: fn(u8) -> IpAddr, separator: char) -> String {
        format!("{}{separator}{}", address(*self.pool.start()), address(*self.pool.end()))
    }

    /// Its ping of each new address would only add 3 s.
    fn start_dnsmasq(&self) -> Process {
        let mut command = self.host.command("dnsmasq");
        command.args(DNSMASQ).args(["--no-ping", "--domain=lab.test", "--local=/lab.test/"]);
        command.arg("--dhcp-option=option:T1,4");
        command.arg(format!("--dhcp-leasefile={}", self.lab.path("dnsmasq.leases").display()));
        command.arg(format!("--dhcp-range={},255.255.255.0,2m", self.pool(ipv4, ',')));
        let process = self.host.spawn(command.arg(format!("--dhcp-range={},64,2m", self.pool(ipv6, ','))));
        process.wait_for_log("DHCPv6, IP range");
        process
    }

    fn start_kea(&self, version: u8, lease_seconds: u32) -> Process {
        let (subnet, pool) = match version {
            4 => ("192.0.2.0/24", self.pool(ipv4, '-')),
            _ => ("2001:db8::/64", self.pool(ipv6, '-')),
        };
        let leases = self.lab.path(&format!("kea{version}.leases"));
        let subnet = json!({ "id": 1, "subnet": subnet, "interface": "eth0", "pools": [{ "pool": pool }] });
        let mut settings = json!({
            "interfaces-config": { "interfaces": ["eth0"] },
            "lease-database": { "type": "memfile", "name": leases, "lfc-interval": 0 },
            "valid-lifetime": lease_seconds,
            format!("subnet{version}"): [subnet],
        });
        if version == 6 {
            settings["preferred-lifetime"] = lease_seconds.into();
            settings["server-id"] = json!({ "type": "LL", "persist": false });
        }
        let file =
            self.lab.write(&format!("kea{version}.json"), json!({ format!("Dhcp{version}"): settings }).to_string());
        let mut command = self.host.command(format!("kea-dhcp{version}"));
        command.envs(["KEA_PIDFILE_DIR", "KEA_LOCKFILE_DIR"].map(|name| (name, self.lab.path(""))));
        // The last one's id may be another process's by now.
        fs::remove_file(self.lab.path(&format!("kea{version}.kea-dhcp{version}.pid"))).ok();
        let process = self.host.spawn(command.args(["-c", &file]));
        process.wait_for_log(&format!("DHCP{version}_STARTED"));
        process
    }

    /// The leases that clients have, in the order of their addresses.
    pub fn leases(&self) -> Vec<ServerLease> {
        let read = |name: &str| fs::read_to_string(self.lab.path(name)).unwrap_or_default();
        let lease = |address: &str, client_id: &str, host_name: &str, expires: &str| {
            let (client_id, host_name) = (client_id.to_owned(), host_name.trim_end_matches('.').to_owned());
            Some(ServerLease { address: address.parse().ok()?, client_id, host_name, expires: expires.parse().ok()? })
        };
        let mut leases = BTreeMap::new();
        for line in read("dnsmasq.leases").lines() {
            if let [expires, _, address, host_name, client_id] = Vec::from_iter(line.split(' '))[..] {
                leases.insert(address.to_owned(), lease(address, client_id, host_name, expires));
            }
        }
        // Kea appends a line for each change, and ends a lease by a lifetime of 0 or another state.
        for file in ["kea4.leases", "kea6.leases"].map(read) {
            let mut lines = file.lines().map(|line| line.split(','));
            let Some(names) = lines.next() else { continue };
            for row in lines.map(|values| BTreeMap::from_iter(names.clone().zip(values))) {
                let field = |name: &str| row.get(name).copied().unwrap_or_default();
                let client_id = if row.contains_key("duid") { field("duid") } else { field("client_id") };
                let is_live = field("state") == "0" && field("valid_lifetime") != "0";
                let lease = lease(field("address"), client_id, field("hostname"), field("expire"));
                leases.insert(field("address").to_owned(), lease.filter(|_| is_live));
            }
        }
        let mut leases = Vec::from_iter(leases.into_values().flatten());
        leases.sort_by_key(|lease| lease.address);
        leases
    }

    /// Asks dnsmasq from this host for the name's IPv4 address, and then for its IPv6 address.
    pub fn resolve(&self, from: &Host, name: &str) -> Vec<IpAddr> {
        let server = match &self.host {
            host if host == self.lab.router() => host.address(),
            host => self.lab.addresses_behind(host)[0],
        };
        let labels = Vec::from_iter(name.split('.').flat_map(|it| [it.len() as u8].into_iter().chain(it.bytes())));
        // An answer that has a record ends with its address.
        let ask = |kind: u8| {
            let socket = from.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
            socket.set_read_timeout(Some(millis(2000))).unwrap();
            let query = [&[0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], &labels[..], &[0, 0, kind, 0, 1]].concat();
            socket.send_to(&query, (server, 53)).unwrap();
            let mut answer = vec![0; 512];
            let len = socket.recv(&mut answer).ok()?;
            answer.truncate(len);
            (answer[7] > 0).then_some(answer)
        };
        let ipv4 = ask(1).and_then(|answer| answer.last_chunk::<4>().copied()).map(IpAddr::from);
        let ipv6 = ask(28).and_then(|answer| answer.last_chunk::<16>().copied()).map(IpAddr::from);
        ipv4.into_iter().chain(ipv6).collect()
    }
}

/// It stays in the foreground as this user, and reads none of the machine's files.
const DNSMASQ: [&str; 4] = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"];
