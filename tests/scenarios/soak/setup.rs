//! The kinds of lab. Each has the nodes `a`, `b` and `c`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::lab::*;

pub struct Setup {
    pub name: &'static str,
    /// How many labs of this kind the long soak has.
    pub labs: usize,
    /// With Services, each pair is one Service's.
    pub vips: &'static [IpAddr],
    pub services: bool,
    /// Every node announces to BIRD, with TCP MD5 and BFD. The client is behind that router.
    pub bgp: bool,
    pub store: Option<Store>,
    pub require: Option<Require>,
    pub key: bool,
    /// Each node checks a service of its own.
    pub check: bool,
    pub flood: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Store {
    /// It runs on the router.
    Etcd,
    /// It runs on the router, with its etcd.
    ApiServer,
    /// Each node has an API server, and `--balance` spreads the connections over them.
    ControlPlane,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Require {
    Quorum,
    Lease,
}

const ROUTED: &[IpAddr] =
    &[IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1))];
const OF_SERVICES: &[IpAddr] = &[ipv4(130), ipv6(130), ipv4(131), ipv6(131), ipv4(132), ipv6(132)];
const BOTH: &[IpAddr] = &[VIP, VIP6];

const PLAIN: Setup = Setup {
    name: "",
    labs: 1,
    vips: &[VIP],
    services: false,
    bgp: false,
    store: None,
    require: None,
    key: false,
    check: false,
    flood: false,
};
const SERVICES: Setup = Setup { services: true, store: Some(Store::ApiServer), ..PLAIN };

pub static SETUPS: [Setup; 11] = [
    Setup { name: "ipv4", flood: true, ..PLAIN },
    Setup { name: "ipv6", vips: &[VIP6], key: true, flood: true, ..PLAIN },
    Setup { name: "dual-stack", labs: 2, vips: BOTH, check: true, ..PLAIN },
    Setup { name: "quorum", key: true, require: Some(Require::Quorum), flood: true, ..PLAIN },
    Setup { name: "etcd", labs: 2, vips: BOTH, store: Some(Store::Etcd), ..PLAIN },
    Setup { name: "etcd-required", store: Some(Store::Etcd), require: Some(Require::Lease), ..PLAIN },
    Setup { name: "lease-required", store: Some(Store::ApiServer), require: Some(Require::Lease), ..PLAIN },
    Setup { name: "balance", key: true, store: Some(Store::ControlPlane), ..PLAIN },
    Setup { name: "bgp", vips: ROUTED, bgp: true, check: true, ..PLAIN },
    Setup { name: "services", labs: 2, vips: OF_SERVICES, key: true, ..SERVICES },
    Setup { name: "services-bgp", vips: ROUTED, bgp: true, ..SERVICES },
];

impl Setup {
    /// One lab for each name in a list with commas.
    pub fn named(names: &str) -> Vec<&'static Self> {
        let find = |name: &str| {
            let known = || Vec::from_iter(SETUPS.iter().map(|setup| setup.name)).join(", ");
            let found = SETUPS.iter().find(|setup| setup.name == name.trim());
            found.unwrap_or_else(|| panic!("there is no set-up {name:?}, only {}", known()))
        };
        names.split(',').map(find).collect()
    }

    /// One node has all the VIPs, on the link.
    pub fn has_one_holder(&self) -> bool {
        !self.services && !self.bgp
    }

    /// The daemon's flags, besides its VIPs and those for etcd.
    pub fn flags(&self) -> String {
        let peers = if self.vips[0].is_ipv4() { [11, 12, 13].map(ipv4) } else { [11, 12, 13].map(ipv6) };
        let peers = format!("--peers {}", peers.map(|peer| peer.to_string()).join(","));
        let check = format!("{} --check-interval 200ms", CHECK_SERVICE.join(" "));
        let lease = "--require lease --lease-duration 8s --lease-renew-deadline 6s --lease-renew-interval 1s";
        let is_group_on = |store| !self.services && self.store == Some(store);
        let flags = [
            (self.key, "--key-file key"),
            (self.key && !self.services, &peers),
            (self.check, &check),
            (self.bgp, "--bgp-as 65000 --bgp-peer 192.0.2.1:65001 --bgp-password-file bgp-password --bfd"),
            (self.require == Some(Require::Quorum), "--require quorum"),
            (self.require == Some(Require::Lease), lease),
            (is_group_on(Store::ApiServer), "--kubeconfig vip.conf --lease kube-system/plndr-cp-lock"),
            (is_group_on(Store::ControlPlane), "--kubeconfig vip.conf --control-plane --balance"),
        ];
        Vec::from_iter(flags.into_iter().filter_map(|(applies, flags)| applies.then_some(flags))).join(" ")
    }
}
