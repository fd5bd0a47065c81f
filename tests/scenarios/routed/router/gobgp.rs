use std::net::IpAddr;

use serde_json::{Value, json};

use super::{Make, Neighbour, Path, ROUTER_AS, prefix};
use crate::lab::*;

/// It has no BFD, and puts no routes in the kernel.
pub struct GoBgp;

impl Make for GoBgp {
    fn start(&self, lab: &Lab, host: &Host, neighbours: &[Neighbour]) -> Vec<Process> {
        let family =
            |name| json!({"config": {"afi-safi-name": name}, "mp-graceful-restart": {"config": {"enabled": true}}});
        let neighbour = |neighbour: &Neighbour| {
            let zone = neighbour.unnumbered.map(|link| format!("%{link}")).unwrap_or_default();
            json!({
                "config": {
                    "neighbor-address": format!("{}{zone}", neighbour.address),
                    "peer-as": neighbour.asn,
                    "auth-password": neighbour.password.unwrap_or_default(),
                },
                "transport": {"config": {"passive-mode": neighbour.tuned}},
                "ebgp-multihop": {"config": {"enabled": neighbour.multihop_from.is_some(), "multihop-ttl": 8}},
                "graceful-restart": {"config": {"enabled": true, "helper-only": true}},
                "afi-safis": [family("ipv4-unicast"), family("ipv6-unicast")],
            })
        };
        let config = json!({
            "global": {"config": {"as": ROUTER_AS, "router-id": "192.0.2.1"}},
            "neighbors": Vec::from_iter(neighbours.iter().map(neighbour)),
        });
        let config = lab.write(&format!("{host}.json"), config.to_string());
        vec![host.spawn(host.command("gobgpd").args(["-p", "--pprof-disable", "-t", "json", "-f", &config]))]
    }

    fn paths(&self, host: &Host, vip: IpAddr) -> Vec<Path> {
        let family = if vip.is_ipv4() { "ipv4" } else { "ipv6" };
        let table = host.run(host.command("gobgp").args(["-j", "global", "rib", "-a", family])).stdout;
        let table: Value = serde_json::from_str(&table).unwrap_or_default();
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let number = |value: &Value| value.as_u64().map(|number| number as u32);
        let path = |path: &Value| {
            let attribute =
                |code: u8| list(&path["attrs"]).into_iter().find(|at| at["type"] == code).unwrap_or_default();
            let standard = list(&attribute(8)["communities"]).into_iter().filter_map(|value| number(&value));
            let standard = standard.map(|value| format!("{}:{}", value >> 16, value & 0xffff));
            let large = list(&attribute(32)["value"]).into_iter();
            let large = large.map(|parts| format!("{}:{}:{}", parts["ASN"], parts["LocalData1"], parts["LocalData2"]));
            Path {
                next_hop: [3, 14].into_iter().find_map(|code| attribute(code)["nexthop"].as_str()?.parse().ok()),
                as_path: list(&attribute(2)["as_paths"][0]["asns"]).iter().filter_map(number).collect(),
                med: number(&attribute(4)["metric"]),
                local_preference: number(&attribute(5)["value"]),
                communities: standard.chain(large).collect(),
            }
        };
        list(&table[prefix(vip)]).iter().map(path).collect()
    }
}
