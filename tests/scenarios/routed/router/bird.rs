use std::net::IpAddr;

use super::{Make, Neighbour, Path, ROUTER_AS, prefix};
use crate::lab::*;

pub struct Bird;

impl Bird {
    pub fn run(lab: &Lab, host: &Host, config: &str) -> Process {
        let config = lab.write(&format!("{host}.bird"), format!("log stderr all;\nprotocol device {{}}\n{config}"));
        host.spawn(host.command("bird").args(["-f", "-c", &config, "-s", &format!("{host}.ctl")]))
    }

    pub fn ask(host: &Host, command: &str) -> String {
        host.run(host.command("birdc").args(["-s", &format!("{host}.ctl"), command])).stdout
    }

    /// The sessions are called `node0`, `node1` and so on. Their routes go into the kernel, as ECMP.
    pub fn config(neighbours: &[Neighbour]) -> String {
        let mut config = String::from(
            "router id 192.0.2.1;
             protocol bfd { interface \"*\" { interval 100 ms; }; multihop { interval 100 ms; }; }
             protocol kernel { merge paths; ipv4 { export where source = RTS_BGP; }; }
             protocol kernel { merge paths; ipv6 { export where source = RTS_BGP; }; }\n",
        );
        for (number, neighbour) in neighbours.iter().enumerate() {
            let Neighbour { address, asn, .. } = neighbour;
            let options = [
                neighbour.unnumbered.map(|link| format!("interface \"{link}\";")),
                neighbour.password.map(|password| format!("password \"{password}\";")),
                Some(
                    neighbour.multihop_from.map_or("direct;".into(), |own| format!("multihop; source address {own};")),
                ),
                neighbour.bfd.then(|| "bfd on;".into()),
                neighbour.tuned.then(|| "passive; error wait time 1, 2;".into()),
            ];
            config += &format!(
                "protocol bgp node{number} {{
                   local as {ROUTER_AS}; neighbor {address} as {asn}; {}
                   ipv4 {{ import all; export where source = RTS_STATIC; extended next hop {}; }};
                   ipv6 {{ import all; export none; }};
                 }}\n",
                options.into_iter().flatten().collect::<String>(),
                if address.is_ipv6() { "on" } else { "off" },
            );
        }
        config
    }
}

impl Make for Bird {
    fn start(&self, lab: &Lab, host: &Host, neighbours: &[Neighbour]) -> Vec<Process> {
        vec![Self::run(lab, host, &Self::config(neighbours))]
    }

    fn paths(&self, host: &Host, vip: IpAddr) -> Vec<Path> {
        let routes = Self::ask(host, &format!("show route {} all", prefix(vip)));
        let path = |route: &str| {
            let field = |name: &str| route.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap_or_default();
            let communities = [field("BGP.community:"), field("BGP.large_community:")].concat().replace([' ', '('], "");
            Path {
                next_hop: field("BGP.next_hop:")
                    .split_whitespace()
                    .find(|hop| *hop != "::")
                    .and_then(|hop| hop.parse().ok()),
                as_path: field("BGP.as_path:").split_whitespace().map(|asn| asn.parse().unwrap()).collect(),
                med: field("BGP.med:").trim().parse().ok(),
                local_preference: field("BGP.local_pref:").trim().parse().ok(),
                communities: communities.split_terminator(')').map(|parts| parts.replace(',', ":")).collect(),
            }
        };
        routes.split("Type: BGP").skip(1).map(path).collect()
    }

    fn bfd_sessions(&self, host: &Host) -> usize {
        Self::ask(host, "show bfd sessions").matches(" Up ").count()
    }
}
