//! Real users' configurations, and kube-vip's rules for reading settings.

use std::fs;

use serde_json::Value;
use tempfile::NamedTempFile;

use super::table::{self, Row, Treatment};
use super::{Invocation, translate};
use crate::config::tests::{assert_refused, load_with};
use crate::config::{Announcer, Loaded, Sources, Store};

const BASE: &str = "cp_enable=true vip_arp=true address=192.0.2.10";

/// The words before the first flag are variables.
fn invocation(line: &str) -> Invocation {
    let words = shlex::split(line).unwrap();
    let (variables, flags) = words.split_at(words.iter().position(|word| word.starts_with('-')).unwrap_or(words.len()));
    let variables = variables.iter().map(|word| word.split_once('=').unwrap()).map(|(k, v)| (k.into(), v.into()));
    Invocation { arguments: flags.to_vec(), variables: variables.collect(), ..Invocation::default() }
}

fn load(invocation: Invocation) -> Result<Loaded, String> {
    let variables: Vec<_> = invocation.variables.iter().map(|(name, value)| (name.into(), value.into())).collect();
    Sources::of_kube_vip(invocation, variables).and_then(|sources| sources.load()).map_err(|why| why.to_string())
}

/// The native flags, and the warnings.
fn native(invocation: &Invocation) -> Result<(String, Vec<String>), String> {
    let translation = translate(invocation).map_err(|error| error.to_string())?;
    let words = translation.layer.flags().map(|(flag, value)| value.map_or(flag.clone(), |v| format!("{flag} {v}")));
    Ok((words.collect::<Vec<_>>().join(" "), translation.warnings))
}

#[track_caller]
fn assert_gives(line: &str, flags: &str) {
    let (native, _) = native(&invocation(line)).unwrap();
    assert!(format!("{native} ").contains(&format!("{flags} ")), "{line} gives {native}");
}

fn file(contents: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    file
}

#[test]
fn vip_subnet_gives_each_family_its_prefix() {
    let vips = |subnet: &str| {
        let variables =
            [("vip_arp", "true"), ("cp_enable", "true"), ("address", "192.0.2.9,2001:db8::9"), ("vip_subnet", subnet)];
        let variables = variables.map(|(name, value)| (name.into(), value.into())).into();
        let translation = super::translate(&Invocation { variables, ..Invocation::default() }).unwrap();
        (translation.layer.get(&crate::config::keys::VIP).unwrap().items.join(" "), translation.warnings.len())
    };
    assert_eq!(vips("28,64"), ("192.0.2.9/28 2001:db8::9/64".into(), 0));
    assert_eq!(vips("/28"), ("192.0.2.9/28 2001:db8::9".into(), 0));
    for (subnet, warnings) in [("32", 0), ("32,128", 0), ("auto", 0), ("255.255.255.0", 1)] {
        assert_eq!(vips(subnet), ("192.0.2.9 2001:db8::9".into(), warnings), "{subnet}");
    }
}

#[test]
fn real_configurations_are_translated_with_no_refusal() {
    let configurations: Vec<Value> = serde_json::from_str(include_str!("../../../tests/data/kube-vip.json")).unwrap();
    assert_eq!(configurations.len(), 10);
    for configuration in configurations {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let variables =
            configuration["env"].as_object().unwrap().iter().map(|(name, value)| (name.clone(), text(value)));
        let invocation = Invocation {
            arguments: configuration["args"].as_array().unwrap().iter().map(text).collect(),
            variables: variables.collect(),
            namespace: (configuration["kind"] == "daemonset").then(|| "kube-system".into()),
            annotations: None,
        };
        assert_eq!(native(&invocation).unwrap().0, configuration["native"], "{}", configuration["name"]);
    }
}

fn is_for_another_mode(row: &Row) -> bool {
    table::TABLE
        .iter()
        .any(|(title, rows)| ["BGP", "Routing table", "Services", "Egress"].contains(title) && rows.contains(row))
        && !row.names().any(|name| name == "svc_enable")
        || row.names().any(|name| ["enable_upnp", "lb_port", "vip_interfaceloglobal"].contains(&name))
}

#[test]
fn no_row_is_dropped_silently() {
    let (unchanged, _) = native(&invocation(BASE)).unwrap();
    for row in table::rows() {
        for name in row.names().filter(|name| !["config_file", "--config-file"].contains(name)) {
            let value = if row.is_switch { "true" } else { "12" };
            let outcome = native(&invocation(&format!("{BASE} {name}={value}")));
            match (row.treatment, outcome) {
                (Treatment::Refused(feature, None | Some("cp_enable"), _), outcome) => assert_refused(outcome, feature),
                (Treatment::Ignored(_) | Treatment::Refused(..), outcome) => {
                    let (flags, warnings) = outcome.unwrap();
                    assert_eq!(flags, unchanged);
                    assert!(matches!(&warnings[..], [one] if one.starts_with(&format!("{name} is ignored"))), "{name}");
                }
                (Treatment::Honoured(_), Ok((flags, warnings))) if is_for_another_mode(row) => {
                    assert_eq!((&flags, warnings.len()), (&unchanged, 1), "{name}");
                }
                (Treatment::Honoured(_), Ok((_, warnings))) if !name.starts_with("--etcd") => {
                    assert_eq!(warnings, [""; 0]);
                }
                (Treatment::Honoured(_), _) => {}
            }
        }
    }
}

#[test]
fn each_refusal_says_what_to_use_instead_and_that_is_accepted() {
    let base = "cp_enable=true address=192.0.2.10";
    let bgp = format!("{base} bgp_enable=true bgp_peers=192.0.2.1:65001");
    let refusal = native(&invocation(&format!("{bgp} zebra_enable=true mirror_dest_interface=eth1 vip_packet=true")));
    for words in ["`vip_routingtable`", "`mirred egress mirror`", "`annotation=metal.equinix.com`"] {
        assert_refused(refusal.clone(), words);
    }
    assert_gives(&bgp, "--bgp-peer 192.0.2.1:65001");
    assert_gives(&format!("{base} vip_routingtable=true"), "--route-table 198");
    let annotated = invocation(&format!("{base} bgp_enable=true annotation=metal.equinix.com"));
    assert!(translate(&annotated).unwrap().awaits_annotations);
}

#[test]
fn no_name_is_in_the_table_twice() {
    let names: Vec<&str> = table::rows().flat_map(Row::names).collect();
    assert_eq!(names.iter().collect::<std::collections::HashSet<_>>().len(), names.len());
}

#[test]
fn each_honoured_setting_has_its_native_flag() {
    for (settings, flags) in [
        ("vip_address=192.0.2.99", "--vip 192.0.2.10"),
        ("address= --vip 192.0.2.99", "--vip 192.0.2.99"),
        ("address=192.0.2.10,2001:db8::10", "--vip 192.0.2.10 --vip 2001:db8::10"),
        ("address=api.example.com dns_mode=Dual", "--vip api.example.com --dns-family dual"),
        ("vip_nodename=Node-1", "--node-name node-1"),
        ("port=8443", "--api-port 8443"),
        ("port=8443 cp_detect=t", "--control-plane --lease kube-system/plndr-cp-lock"),
        ("kubernetes_addr=127.0.0.1:7445", "--api-server 127.0.0.1:7445"),
        (
            "k8s_config_file=/k HOME=/",
            "--kubeconfig /k --kubeconfig /etc/kubernetes/admin.conf --kubeconfig /.kube/config",
        ),
        ("-n infra --leaseName=lock", "--lease infra/lock"),
        ("-ninfra", "--lease infra/plndr-cp-lock"),
        ("vip_leasename=a/b cp_namespace=c", "--lease a/b"),
        ("vip_leaseduration=5", "--lease-duration 5s --lease-renew-deadline 3s --lease-renew-interval 1s"),
        ("vip_leaseduration=30", "--lease-duration 30s --lease-renew-deadline 10s --lease-renew-interval 2s"),
        ("enable_node_labeling=1", "--label-node"),
        ("health_check_port=2113", "--health-address 2113"),
        ("prometheus_server=", "--metrics-address :2112"),
        ("--promethuesHTTPServer :1", "--metrics-address :1"),
        ("--log -4", "--log-level debug"),
        ("vip_loglevel=5", "--log-level debug"),
        ("--leaderElectionType etcd --etcdEndpoints a:1 --etcdEndpoints b:1", "--etcd https://a:1 --etcd https://b:1"),
    ] {
        assert_gives(&format!("{BASE} {settings}"), flags);
    }
    assert_eq!(load(invocation(&format!("{BASE} --prometheusHTTPServer="))).unwrap().settings.metrics_address, None);
}

#[test]
fn a_daemonset_outside_cp_namespace_watches_both_leases() {
    let loaded = load(Invocation { namespace: Some("vip".into()), ..invocation(BASE) }).unwrap();
    let Some(Store::Kubernetes { lease, older_lease: Some(older), .. }) = &loaded.settings.groups[0].store else {
        panic!("{loaded:?}")
    };
    assert_eq!([lease.to_string(), older.to_string()], ["vip/plndr-cp-lock", "kube-system/plndr-cp-lock"]);
}

#[test]
fn a_variable_wins_over_a_flag_and_that_over_the_file() {
    let file =
        file("ADDRESS: 192.0.2.1\nenableARP: yes\nenableControlPlane: true\nleaseName: other\nbgpConfig: {as: 1}");
    let from_file = format!("--config-file {}", file.path().display());
    assert_gives(&from_file, "--vip 192.0.2.1");
    assert_gives(&format!("{from_file} --address 192.0.2.2 --arp=false"), "--vip 192.0.2.2");
    assert_gives(&format!("address=192.0.2.3 {from_file} --address 192.0.2.2"), "--vip 192.0.2.3");

    let (flags, warnings) = native(&invocation(&from_file)).unwrap();
    assert!(flags.contains("kube-system/plndr-cp-lock"), "kube-vip takes no Lease from its file: {flags}");
    assert!(warnings[0].starts_with("leaseName (") && warnings[1].starts_with("bgpConfig.as ("), "{warnings:?}");
}

#[test]
fn the_native_flags_give_the_same_settings_and_native_variables_add_to_them() {
    let line = format!("{BASE} vip_interface=eth0 enable_node_labeling=true kubernetes_addr=192.0.2.1:6443 port=1");
    let (flags, _) = native(&invocation(&line)).unwrap();
    assert_eq!(load_with(&flags, &[]).unwrap().settings, load(invocation(&line)).unwrap().settings);

    let group =
        load(invocation(&format!("{line} VIPD_PRIORITY=7 VIPD_INTERFACE=eth1"))).unwrap().settings.groups.remove(0);
    assert_eq!((group.election.priority, group.interface.as_deref()), (7, Some("eth1")));
}

#[test]
fn an_error_is_named_as_kube_vip_spells_it() {
    for (settings, words) in [
        ("address=192.0.2", "address cannot be"),
        ("port=https", "port cannot be"),
        ("vip_arp=yes", "vip_arp cannot be"),
        ("vip_arp=false", "vip_arp=true"),
        ("cp_enable=0", "cp_enable=true"),
        ("address=", "no VIP"),
        ("vip_leaseduration=1 vip_renewdeadline=1 vip_retryperiod=1", "vip_leaseduration=5 vip_renewdeadline=3"),
        ("vip_leaseduration=15s", "no unit"),
        ("address=0.0.0.0", "DHCP"),
        ("address=api.example.com,192.0.2.10 vip_ddns=true", "one DNS name"),
        ("address=api.example.com vip_ddns=true dhcp_mode=both", "dhcp_mode cannot be"),
        ("--leaseNam x", "Did you mean --leaseName?"),
        ("--interface", "has no value"),
        ("--leaderElectionType=etcd", "--etcdEndpoints"),
    ] {
        assert_refused(load(invocation(&format!("{BASE} {settings}"))), words);
    }
}

#[test]
fn ddns_leases_under_the_first_label_and_asks_for_the_address_that_the_name_has() {
    let ddns = format!("{BASE} address=api.example.com vip_ddns=true");
    assert_gives(&format!("{ddns} dns_mode=first"), "--dhcp api --dhcp-request api.example.com");
    assert_gives(&format!("{ddns} dns_mode=ipv6"), "--dhcp-family ipv6");
    assert_gives(&format!("{ddns} dns_mode=ipv6 dhcp_mode=Dual"), "--dhcp-family dual");
    assert_gives(&format!("{BASE} vip_ddns=true"), "--vip 192.0.2.10");
    assert_eq!(load(invocation(&format!("{ddns} vip_subnet=32"))).unwrap().warnings, [""; 0]);
}

#[test]
fn no_warning_repeats_a_value() {
    let secrets =
        "bgp_peers=192.0.2.1:1:hunter2 bgp_peerpas=hunter2 PACKET_AUTH_TOKEN=hunter2 --peerPass hunter2 hunter2";
    let loaded = load(invocation(&format!("{BASE} {secrets}"))).unwrap();
    assert_eq!(loaded.warnings.len(), 5);
    assert!(!format!("{loaded:?}").contains("hunter2"));
}

#[test]
fn a_manifest_gives_its_containers_arguments_variables_and_namespace() {
    let manifest = file(
        "kind: ServiceAccount\n---\nkind: DaemonSet\nmetadata: {namespace: vip}\nspec:\n  template:\n    spec:\n      containers:\n\
         \x20     - {name: other, args: [manager]}\n\
         \x20     - name: kube-vip\n        command: [/kube-vip, manager]\n        args: [--arp]\n        env:\n\
         \x20       - {name: port, value: 6443}\n\
         \x20       - {name: vip_nodename, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}\n",
    );
    let mut warnings = Vec::new();
    let other = file("kind: Pod");
    let mut read = |path| Invocation::of_manifest(path, &crate::config::yaml::load(path).unwrap(), &mut warnings);
    assert_refused(read(other.path()).map_err(|error| error.to_string()), "has 0 containers");
    let found = read(manifest.path()).unwrap();
    assert_eq!((found.arguments, found.namespace), (vec!["--arp".into()], Some("vip".into())));
    assert_eq!(found.variables, [("port".into(), "6443".into())]);
    assert!(matches!(&warnings[..], [one] if one.contains("vip_nodename")));
}

#[test]
fn each_setting_for_services_has_its_native_flag() {
    let base = "svc_enable=true vip_arp=true";
    for (settings, flags) in [
        ("", "--services-class none --services-class kube-vip.io/kube-vip-class"),
        ("lb_class_only=true lb_class_name=edge", "--services --services-class edge --services-need-endpoints"),
        ("lb_class_legacy_handling=false", "--services --services-class kube-vip.io/kube-vip-class"),
        ("lb_class_legacy_handling=false lb_class_name=", "--services-class none --services-need-endpoints"),
        ("svc_namespace=web vip_servicesinterface=auto", "--services-namespace web --services-interface auto"),
        ("disable_service_updates=true", "--services-status=false"),
        ("enable_service_security=false", "--services-port-filter=false"),
        ("egress_podcidr=10.0.0.0/16,fd00::/56", "--egress-pod-network 10.0.0.0/16 --egress-pod-network fd00::/56"),
        ("egress_servicecidr=10.96.0.0/12", "--services-egress --egress-service-network 10.96.0.0/12"),
        ("instance_name=edge", "--kube-vip-egress-table kube_vip_edge"),
        ("enable_upnp=true", "--services-upnp"),
        ("svc_leasename=a/b", "--kube-vip-services-lease a/b"),
        ("--perServiceElectionOnDemand", "kube-system/plndr-svcs-lock --kube-vip-service-election annotated"),
        ("svc_enable= svc_election=true --services", "--kube-vip-services-lease kube-system/plndr-svcs-lock"),
    ] {
        let line = format!("{base} {settings}");
        assert_gives(&line, flags);
        let warnings = load(invocation(&line)).unwrap().warnings;
        assert!(!warnings.concat().contains("no effect"), "{line}: {warnings:?}");
    }
    let both = Invocation { namespace: Some("vip".into()), ..invocation(&format!("{BASE} svc_enable=true")) };
    assert_eq!(load(both).unwrap().settings.services.unwrap().kube_vip.leases.len(), 2);
}

const BGP: &str = "cp_enable=true bgp_enable=true address=203.0.113.1";

#[test]
fn each_routed_setting_has_its_native_flag() {
    for (settings, flags) in [
        ("", "--bgp-as 65000 --bgp-peer 192.0.2.1:1 --bgp-hold-time 30s"),
        ("vip_leaderelection=true", "--elect"),
        ("bgp_peers=[2001:db8::1]:65000::false,", "--bgp-peer [2001:db8::1]:65000"),
        ("bgp_peers=unnumbered:eth0,192.0.2.1:2::t:1179", "unnumbered:eth0:any --bgp-peer 192.0.2.1:2+multihop"),
        ("'bgp_peers=192.0.2.1:1:::::true;50;;5'", "--bgp-peer 192.0.2.1:1+bfd=300ms/50ms/5"),
        ("'bgp_peers=192.0.2.1:1::f/mpbgp_nexthop=fixed;mpbgp_ipv6=2001:db8::2'", "192.0.2.1:1+next-hop=2001:db8::2"),
        ("bgp_peers=[2001:db8::1]:1::::mpbgp_nexthop=fixed mpbgp_ipv4=192.0.2.2", "[2001:db8::1]:1+next-hop=192.0.2.2"),
        ("bgp_peeraddress=2001:db8::1 bgp_multihop=true", "192.0.2.1:1 --bgp-peer [2001:db8::1]:65000+multihop"),
        ("bgp_sourceip=192.0.2.2 bgp_source_if=eth1", "--bgp-source 192.0.2.2 --bgp-interface eth1"),
        ("control_plane_health_check_address=http://[::1]/", "http://[::1]/ --check-interval 5s --check-timeout 3s"),
        ("vip_interfaceloglobal=true", "--kube-vip-leftovers --global-scope"),
        ("bgp_enable=f vip_routingtable=t kubernetes_addr=https://127.0.0.1:16443", "--check api-server"),
        (
            "bgp_enable=f vip_routingtable=t vip_routingtableid=0 vip_routingprotocol=7 vip_routingtabletype=2",
            "--route-table 254 --route-protocol 7 --route-type local",
        ),
    ] {
        let line = format!("{BGP} bgp_peers=192.0.2.1:1 {settings}");
        assert_gives(&line, flags);
        load(invocation(&line)).unwrap();
    }
    assert_refused(load(invocation(BGP)), "no peer is given");
    assert_refused(load(invocation(&format!("{BGP} vip_arp=true"))), "several ways");
}

#[test]
fn a_peer_string_cut_anywhere_never_shows_its_password() {
    let whole = "[2001:db8::1]:65000:hunter2:true:179:mpbgp_nexthop=auto_sourceip:true;300;300;3";
    let cuts = (0..whole.len()).flat_map(|at| [&whole[..at], &whole[at..]]);
    for peers in cuts.chain(["192.0.2.1:hunter2", "192.0.2.1:1:a:hunter2", "unnumbered:eth0:hunter2"]) {
        let outcome = load(invocation(&format!("{BGP} 'bgp_peers={peers}'")));
        assert!(!format!("{outcome:?}").contains("hunter2"), "{outcome:?}");
    }
    let group = load(invocation(&format!("{BGP} 'bgp_peers={whole}'"))).unwrap().settings.groups.remove(0);
    let Announcer::Bgp(bgp, _) = group.routed.unwrap().announcer else { panic!("not BGP") };
    assert_eq!(bgp.peers[0].password.as_ref().unwrap().expose(), b"hunter2");
}

#[test]
fn annotations_replace_the_peers() {
    let mut invocation = invocation(&format!("{BGP} annotation=example.com bgp_peers=192.0.2.9:9"));
    assert!(translate(&invocation).unwrap().awaits_annotations);
    let annotations = [
        ("example.com/bgp-peers-0-node-asn", "65000"),
        ("example.com/bgp-peers-0-peer-ip", "192.0.2.1"),
        ("example.com/bgp-peers-1-peer-ip", "192.0.2.2"),
        ("example.com/peer-asn", "65001"),
        ("example.com/peer-multi-hop", "true"),
        ("example.org/peer-ip", "192.0.2.3"),
    ];
    invocation.annotations = Some(annotations.map(|(key, value)| (key.into(), value.into())).into());
    assert_refused(native(&invocation), "example.com/src-ip is missing");
    invocation.annotations.as_mut().unwrap().insert("example.com/src-ip".into(), "192.0.2.11".into());
    let sessions = "--bgp-as 65000 --bgp-peer 192.0.2.1:65001+multihop --bgp-peer 192.0.2.2:65001+multihop \
                    --bgp-router-id 192.0.2.11 --bgp-source 192.0.2.11";
    assert!(native(&invocation).unwrap().0.contains(sessions));
}

#[test]
fn balancing_needs_a_control_plane_and_has_a_port_of_its_own() {
    assert_gives(&format!("{BASE} lb_enable=true port=8443"), "--balance --balance-port 6443");
    assert_gives(&format!("{BASE} --enableLoadBalancer --lbPort 443"), "--balance --balance-port 443");
    assert_refused(load(invocation(&format!("{BASE} lb_enable=true lb_port=70000"))), "lb_port");
    let (_, warnings) = native(&invocation(&format!("{BASE} lb_enable=true lb_fwdmethod=masquerade"))).unwrap();
    assert!(warnings.concat().contains("see the holder's address"), "{warnings:?}");
    for others in ["", "cp_enable=false", "svc_enable=true"] {
        let outcome = native(&invocation(&format!("vip_arp=true lb_enable=true {others}")));
        assert!(!outcome.map_or_else(|why| why, |(flags, _)| flags).contains("balanc"), "{others}");
    }
}

#[test]
fn a_password_in_the_file_is_taken_as_typed() {
    let file = file(
        "bgpConfig:\n  peers:\n  - {address: 192.0.2.1, as: 1, password: ' a,b:true '}\n  \
         - {address: 192.0.2.2, as: 2}\n  - {address: 192.0.2.3, as: 3, password: c, multiHop: yes}",
    );
    let line = format!("{BASE} vip_arp=false bgp_enable=true --config-file {}", file.path().display());
    assert_gives(&line, "--bgp-peer 192.0.2.1:1+password-file=/etc/vipd/bgp-password-1 --bgp-peer 192.0.2.2:2");
    assert_gives(&line, "--bgp-peer 192.0.2.3:3+multihop+password-file=/etc/vipd/bgp-password-3");
    let passwords = translate(&invocation(&line)).unwrap().layer.passwords;
    assert_eq!(passwords.iter().map(|(_, password)| password.expose()).collect::<Vec<_>>(), [&b" a,b:true "[..], b"c"]);
}

#[test]
fn a_misplaced_password_is_refused_and_not_repeated() {
    let bgp = "vip_arp=false bgp_enable=true";
    for settings in [
        format!("{bgp} bgp_peeraddress=192.0.2.1:1:hunter2"),
        format!("{bgp} bgp_peers=192.0.2.1:1 control_plane_health_check_address=https://me:hunter2@192.0.2.1/"),
        "kubernetes_addr=me:hunter2@192.0.2.1:6443".into(),
        "--leaderElectionType=etcd --etcdEndpoints=me:hunter2,hunter2@192.0.2.1".into(),
    ] {
        let why = native(&invocation(&format!("{BASE} {settings}"))).unwrap_err();
        assert!(!why.contains("hunter2"), "{why}");
    }
}
