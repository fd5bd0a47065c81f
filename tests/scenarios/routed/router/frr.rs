use std::net::IpAddr;

use serde_json::Value;

use super::{Make, Neighbour, Path, ROUTER_AS, prefix};
use crate::lab::*;

/// FRR insists on a group of its own and writes to /var/tmp, so it gets a private view of both.
const PRIVATELY: &str = r#"mount --bind frr-group /etc/group && mount -t tmpfs tmpfs /var/tmp && exec "$@""#;

pub struct Frr;

impl Frr {
    /// Starts zebra, bfdd and bgpd, with these configurations.
    pub fn run(lab: &Lab, host: &Host, zebra: &str, bfdd: &str, bgpd: &str) -> Vec<Process> {
        lab.write("frr-group", "frrvty:x:0:root\n");
        let start = |(daemon, config)| {
            let config = lab.write(&format!("{host}/{daemon}.conf"), config);
            let file = |name: &str| lab.path(&format!("{host}/{name}"));
            let mut command = host.command("unshare");
            command.args(["--mount", "sh", "-c", PRIVATELY, "sh", &format!("/usr/lib/frr/{daemon}")]);
            command.args(["-u", "root", "-g", "frrvty", "-P", "0", "--log", "stdout", "-f", &config]);
            command.arg("-i").arg(file(&format!("{daemon}.pid"))).arg("-z").arg(file("zserv"));
            command.arg("--vty_socket").arg(file(""));
            if daemon == "bfdd" {
                command.arg("--bfdctl").arg(file("bfdd.sock"));
            }
            if daemon == "zebra" {
                // Otherwise it deletes an IPv6 route before it adds the changed one, and a packet can be lost between.
                command.arg("--v6-rr-semantics");
            }
            let process = host.spawn(&mut command);
            process.wait_for_log("starting");
            process
        };
        [("zebra", zebra), ("bfdd", bfdd), ("bgpd", bgpd)].map(start).into()
    }

    pub fn ask(host: &Host, command: &str) -> String {
        host.run(host.command("vtysh").args(["--vty_socket", host.name(), "-c", command])).stdout
    }

    fn json(host: &Host, command: &str) -> Value {
        serde_json::from_str(&Self::ask(host, &format!("{command} json"))).unwrap_or_default()
    }
}

impl Make for Frr {
    fn start(&self, lab: &Lab, host: &Host, neighbours: &[Neighbour]) -> Vec<Process> {
        let mut config = format!(
            "debug bgp neighbor-events\nrouter bgp {ROUTER_AS}\nbgp router-id 192.0.2.1\nno bgp ebgp-requires-policy\n"
        );
        let mut ipv6 = String::from("address-family ipv6 unicast\n");
        for neighbour in neighbours {
            let name = neighbour.unnumbered.map_or(neighbour.address.to_string(), str::to_owned);
            let kind = if neighbour.unnumbered.is_some() { "interface " } else { "" };
            let options = [
                Some(format!("{kind}remote-as {}", neighbour.asn)),
                neighbour.tuned.then(|| "passive".into()),
                neighbour.address.is_ipv6().then(|| "capability extended-nexthop".into()),
                neighbour.password.map(|password| format!("password {password}")),
                neighbour.multihop_from.map(|_| "ebgp-multihop 8".into()),
                neighbour.multihop_from.map(|own| format!("update-source {own}")),
                neighbour.bfd.then(|| "bfd profile fast".into()),
            ];
            config.extend(options.into_iter().flatten().map(|option| format!("neighbor {name} {option}\n")));
            ipv6 += &format!("neighbor {name} activate\n");
        }
        let bfdd = "bfd\nprofile fast\nreceive-interval 100\ntransmit-interval 100\n";
        Self::run(lab, host, "", bfdd, &(config + &ipv6))
    }

    fn paths(&self, host: &Host, vip: IpAddr) -> Vec<Path> {
        let family = if vip.is_ipv4() { "ipv4" } else { "ipv6" };
        let words =
            |value: &Value| Vec::from_iter(value["string"].as_str().unwrap_or("").split_whitespace().map(String::from));
        let number = |value: &Value| value.as_u64().map(|number| number as u32);
        let path = |path: &Value| Path {
            next_hop: path["nexthops"][0]["ip"].as_str().and_then(|hop| hop.parse().ok()),
            as_path: words(&path["aspath"]).iter().filter_map(|asn| asn.parse().ok()).collect(),
            med: number(&path["metric"]),
            local_preference: number(&path["locPrf"]),
            communities: [words(&path["community"]), words(&path["largeCommunity"])].concat(),
        };
        let route = Self::json(host, &format!("show bgp {family} unicast {}", prefix(vip)));
        route["paths"].as_array().into_iter().flatten().filter(|path| path["valid"] == true).map(path).collect()
    }

    fn bfd_sessions(&self, host: &Host) -> usize {
        Self::json(host, "show bfd peers")
            .as_array()
            .into_iter()
            .flatten()
            .filter(|peer| peer["status"] == "up")
            .count()
    }
}
