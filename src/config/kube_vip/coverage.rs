//! Checks the whole list of kube-vip's settings: each one takes effect, or is named in a warning or a refusal.

use std::collections::BTreeSet;
use std::fs;

use serde::Deserialize;
use tempfile::NamedTempFile;

use super::table::{self, FileKey, Row, Treatment};
use super::{Generation, Invocation, translate};

#[derive(Deserialize)]
struct Names {
    switches: Vec<String>,
    lists: Vec<String>,
    values: Vec<String>,
    variables: Vec<String>,
    file_keys: Vec<String>,
}

fn names() -> Names {
    serde_saphyr::from_str(include_str!("../../../tests/data/kube-vip-names.yaml")).unwrap()
}

const MODES: [&str; 8] = [
    "vip_arp=true cp_enable=true address=192.0.2.10 lb_enable=true",
    "vip_arp=true cp_enable=true address=192.0.2.10 --leaderElectionType=etcd --etcdEndpoints=192.0.2.1",
    "vip_arp=true svc_enable=true",
    "bgp_enable=true cp_enable=true address=192.0.2.10 bgp_peeraddress=192.0.2.1",
    "bgp_enable=true svc_enable=true bgp_peers=192.0.2.1:1",
    "vip_routingtable=true cp_enable=true address=192.0.2.10 control_plane_health_check_address=https://192.0.2.1/",
    "vip_routingtable=true svc_enable=true",
    "vip_wireguard=true cp_enable=true svc_enable=true address=192.0.2.10",
];

/// A valid value that is not vipd's default.
fn sample(row: &Row) -> &'static str {
    match row.names().next().unwrap() {
        "lb_class_legacy_handling" | "enable_service_security" => "false",
        _ if row.is_switch => "true",
        "address" | "vip_address" | "bgp_routerid" | "bgp_peeraddress" | "bgp_sourceip" | "mpbgp_ipv4" => "192.0.2.7",
        "bgp_peers" => "192.0.2.7:7",
        "kubernetes_addr" | "control_plane_health_check_address" | "--etcdEndpoints" => "https://192.0.2.7:7",
        "k8s_config_file" | "control_plane_health_check_ca_path" | "--etcdCACert" | "--etcdCert" | "--etcdKey" => {
            "/etc/vipd/file"
        }
        "--leaderElectionType" => "etcd",
        "dns_mode" => "dual",
        "egress_podcidr" | "egress_servicecidr" => "10.7.0.0/16",
        "mpbgp_nexthop" => "fixed",
        "mpbgp_ipv6" => "2001:db8::7",
        "vip_routingtabletype" => "2",
        "vip_retryperiod" => "1",
        "health_check_port" | "prometheus_server" => "2113",
        _ => "12",
    }
}

/// Whether kube-vip too does nothing with the sample in this mode, or vipd does as it asks by default.
fn changes_nothing(row: &Row, mode: &str) -> bool {
    match row.names().next().unwrap() {
        // They are for a VIP that is a DNS name.
        "dns_mode" | "dhcp_mode" | "vip_ddns" => true,
        // `address` wins.
        "vip_address" => mode.contains(" address="),
        // It needs `mpbgp_ipv4` or `mpbgp_ipv6`, and they need it.
        "mpbgp_nexthop" => true,
        "vip_leaderelection" => mode.contains("vip_arp") || mode.contains("vip_wireguard"),
        "cp_detect" => true,
        _ => false,
    }
}

fn invocation<'a>(settings: impl Iterator<Item = &'a str>) -> Invocation {
    let (flags, variables): (Vec<_>, Vec<_>) = settings.partition(|setting| setting.starts_with('-'));
    let variables = variables.iter().map(|it| it.split_once('=').unwrap()).map(|(k, v)| (k.into(), v.into()));
    Invocation {
        arguments: flags.into_iter().map(String::from).collect(),
        variables: variables.collect(),
        ..Invocation::default()
    }
}

#[derive(Debug, PartialEq)]
struct Outcome {
    native: String,
    /// The warnings, or the refusal.
    messages: String,
}

fn outcome(invocation: &Invocation) -> Outcome {
    match translate(invocation) {
        Ok(found) => Outcome {
            native: format!("{:?} {}", Vec::from_iter(found.layer.flags()), found.awaits_annotations),
            messages: found.warnings.join("\n"),
        },
        Err(error) => Outcome { native: String::new(), messages: error.to_string() },
    }
}

/// A file that sets one key, whose dots stand for nesting.
fn config_file(key: &str, value: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, key.rsplit('.').fold(format!("'{value}'"), |inner, key| format!("{{{key}: {inner}}}"))).unwrap();
    file
}

#[test]
fn the_table_has_every_name_in_kube_vips_source() {
    let Names { switches, lists, values, variables, file_keys } = names();
    for name in switches.iter().chain(&lists).chain(&values) {
        assert_eq!(table::row(name).map(|row| row.is_switch), Some(switches.contains(name)), "{name}");
    }
    assert_eq!(variables.iter().find(|name| table::row(name).is_none()), None);
    let read = table::rows().filter_map(|row| if let FileKey::Read(key) = row.file_key { Some(key) } else { None });
    assert_eq!(BTreeSet::from_iter(read), BTreeSet::from_iter(file_keys.iter().map(String::as_str)));
}

#[test]
fn in_every_mode_each_flag_variable_and_key_takes_effect_or_is_named() {
    let mut silent = Vec::new();
    for row in table::rows().filter(|row| row.names().all(|name| name != "config_file")) {
        let mut spellings = Vec::from_iter(row.names().map(|name| (name, format!("{name}={}", sample(row)))));
        let file;
        if let FileKey::Read(key) | FileKey::Unread(key) = row.file_key {
            file = config_file(key, sample(row));
            spellings.push((key, format!("--config-file={}", file.path().display())));
        }
        let mut honoured = BTreeSet::new();
        for mode in MODES {
            let others = || mode.split(' ').filter(|it| row.names().all(|name| !it.starts_with(&format!("{name}="))));
            let without = outcome(&invocation(others()));
            for (name, setting) in &spellings {
                let with = outcome(&invocation(others().chain([setting.as_str()])));
                let is_named = with.messages != without.messages && with.messages.contains(name);
                let takes_effect = with.native != without.native || with.native.is_empty() && with != without;
                if takes_effect || changes_nothing(row, mode) {
                    honoured.insert(*name);
                }
                if !takes_effect && !is_named && !changes_nothing(row, mode) && !without.native.is_empty() {
                    silent.push(format!("{name} with {mode}"));
                }
            }
        }
        // These two need `mpbgp_nexthop=fixed`, which no mode here has.
        let needs_more = row.names().any(|name| name.starts_with("mpbgp_ipv"));
        if matches!(row.treatment, Treatment::Honoured(_)) && !needs_more {
            let unhonoured = row.names().filter(|name| !honoured.contains(name));
            silent.extend(unhonoured.map(|name| format!("{name} in any mode")));
        }
    }
    assert_eq!(silent, [""; 0]);
}

#[test]
fn a_generated_manifest_means_what_its_command_line_does() {
    let mut refused = BTreeSet::new();
    let rows = table::rows().filter(|row| row.names().all(|name| name != "config_file"));
    for (row, name) in rows.flat_map(|row| row.names().map(move |name| (row, name))) {
        let mut is_ever_accepted = false;
        for mode in MODES.into_iter().filter(|mode| cfg!(feature = "etcd") || !mode.contains("etcd")) {
            let others = mode.split(' ').filter(|it| row.names().all(|name| !it.starts_with(&format!("{name}="))));
            let typed = invocation(others.chain([format!("{name}={}", sample(row)).as_str()]));
            let Ok(manifest) = Generation::read(typed.clone()) else { continue };
            let in_pod = Invocation { arguments: manifest.flags, variables: manifest.variables, ..Default::default() };
            assert_eq!(outcome(&in_pod), outcome(&typed), "{name} with {mode}");
            is_ever_accepted = true;
        }
        if !is_ever_accepted && !matches!(row.treatment, Treatment::Refused(..)) {
            refused.insert(name);
        }
    }
    refused.retain(|name| cfg!(feature = "etcd") || *name != "--leaderElectionType");
    assert_eq!(Vec::from_iter(refused), ["--peerPass", "bgp_peerpass"], "only a password has no place in a manifest");
}

#[test]
fn a_repeated_flag_adds_to_a_list_and_replaces_any_other_value() {
    let Names { lists, values, .. } = names();
    for mode in MODES {
        let with = |flags: &[String]| outcome(&invocation(mode.split(' ').chain(flags.iter().map(String::as_str))));
        for flag in &lists {
            let [first, second] = ["192.0.2.7:7", "192.0.2.8:8"];
            let repeated = with(&[format!("{flag}={first}"), format!("{flag}={second}")]);
            assert_eq!(repeated, with(&[format!("{flag}={first},{second}")]), "{flag} with {mode}");
        }
        for flag in values.iter().filter(|flag| *flag != "--config-file") {
            let last = format!("{flag}={}", sample(table::row(flag).unwrap()));
            assert_eq!(with(&[format!("{flag}=earlier"), last.clone()]), with(&[last]), "{flag} with {mode}");
        }
    }
}

fn bgp_peers(settings: &str) -> Vec<String> {
    let settings = "bgp_enable=true cp_enable=true address=192.0.2.10".split(' ').chain(settings.split(' '));
    let layer = translate(&invocation(settings)).unwrap().layer;
    layer.flags().filter(|(flag, _)| flag == "--bgp-peer").filter_map(|(_, peer)| peer.map(String::from)).collect()
}

#[test]
fn peers_from_every_source_are_kept() {
    let flags = "--bgppeers=192.0.2.1:1,192.0.2.2:2 --peerAddress=192.0.2.3 --peerAS=3 --multihop";
    let all = ["192.0.2.1:1", "192.0.2.2:2", "192.0.2.3:3+multihop"];
    assert_eq!(bgp_peers(flags), all);
    assert_eq!(bgp_peers(&format!("bgp_peers=192.0.2.1:1 {flags}")), all);
    let file = config_file("bgpConfig.peers", "192.0.2.4:4");
    assert_eq!(
        bgp_peers(&format!("--config-file={} {flags}", file.path().display())),
        [&all[..2], &["192.0.2.4:4"], &all[2..]].concat()
    );
}

#[test]
fn a_peer_in_the_file_keeps_its_link_bfd_and_next_hop() {
    let file = NamedTempFile::new().unwrap();
    let peers = "[{interface: eth1}, \
        {address: 192.0.2.1, as: 1, bfdEnabled: yes, bfdReceiveInterval: 50, bfdDetectMultiplier: 0}, \
        {address: 192.0.2.2, as: 2, bfdEnabled: false, mpbgpNexthop: fixed, mpbgpIPv6: '2001:db8::2'}]";
    fs::write(&file, format!("bgpConfig: {{peers: {peers}}}")).unwrap();
    assert_eq!(
        bgp_peers(&format!("--config-file={}", file.path().display())),
        ["unnumbered:eth1:any", "192.0.2.1:1+bfd=300ms/50ms/3", "192.0.2.2:2+next-hop=2001:db8::2"]
    );
}
