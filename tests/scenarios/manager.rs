//! vipd with kube-vip's settings.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::commands::group;
use crate::lab::*;
use crate::monitoring::{get, wait_for_metric};

/// The program under kube-vip's name, with the variables of one of the real configurations.
fn kube_vip(lab: &Lab, node: &Host, name: &str) -> Command {
    let variables = &Configuration::named(name).0["env"];
    let program = lab.path("kube-vip");
    if !program.exists() {
        std::os::unix::fs::symlink(vipd_path(), &program).unwrap();
    }
    let mut command = node.command(program);
    command.envs(variables.as_object().unwrap().iter().map(|(name, value)| (name, value.as_str().unwrap())));
    // The machine's own credentials, if it has any, stay out of the lab.
    command.env("VIPD_KUBECONFIG", lab.path("admin.conf"));
    command
}

#[test]
fn a_real_configuration_holds_the_vip_and_serves_kube_vips_ports_and_metrics() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let daemon = a.start_daemon(kube_vip(&lab, &a, "k3s-ansible").args(["--healthCheckPort=2113", "manager"]));
    lab.wait_until_held_by(&a);

    assert!(a.ip("address show dev eth0").contains(&format!("{VIP}/32")));
    assert_eq!(group(&a)["store"]["name"], "kube-system/plndr-cp-lock");
    wait_for_metric(&a, r#"kube_vip_is_leader{lease_name="plndr-cp-lock",node="a"} 1"#);
    wait_for_metric(&a, r#"kube_vip_leader_election_transitions_total{lease_name="plndr-cp-lock"} 1"#);
    assert!(get(&a, 2113, "/healthz").unwrap().ends_with("\r\n\r\nOK"));
    assert!(!daemon.log().contains("vip_cidr"));

    daemon.signal(Signal::USR1);
    daemon.wait_for_log(&format!("vip: [{VIP}]  # address"));
    assert!(daemon.terminate().success());
}

#[test]
fn every_real_configuration_with_services_starts_with_no_api_and_stops() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    fs::create_dir(lab.path("etc")).unwrap();
    let with_services: Vec<_> = Configuration::all().filter(|it| it.0["env"]["svc_enable"] == "true").collect();
    assert_eq!(with_services.len(), 5);
    for configuration in with_services {
        let daemon = a.start_daemon(&mut configuration.command(&a, "etc", None));
        a.wait_for_status("cannot read the Services: no credential");
        assert!(daemon.terminate().success());
    }
}

#[test]
fn the_translation_of_a_manifest_runs_in_a_shell() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let variables = [("address", "192.0.2.100"), ("vip_nodename", "it's$a"), ("k8s_config_file", "no such file")];
    let variables = variables.map(|(name, value)| json!({"name": name, "value": value}));
    let container = json!({"name": "kube-vip", "args": ["manager", "--arp", "--controlplane"], "env": variables});
    lab.write("pod.json", json!({"kind": "Pod", "spec": {"containers": [container]}}).to_string());

    let command = a.vipd(["translate", "pod.json"]).expect_success();
    let script = format!("{} --dry-run", command.replacen("vipd", "\"$0\"", 1).trim_end());
    let settings = a.run(a.command("sh").args(["-c", &script]).arg(vipd_path())).expect_success();
    assert!(settings.contains(r#"node-name: "it's$a""#) && settings.contains(r#"["no such file", "#), "{settings}");
}

#[test]
fn a_translation_has_references_expanded_and_native_variables_and_warns_of_a_bad_value() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let variables = [("NET", "192.0.2"), ("address", "$(NET).100"), ("port", "https"), ("VIPD_PRIORITY", "7")];
    let mut variables = variables.map(|(name, value)| json!({"name": name, "value": value})).to_vec();
    variables.push(json!({"name": "LINK", "valueFrom": {}}));
    let arguments = ["manager", "--arp", "--controlplane", "--nodeName=$(NET)-$$(net)", "--interface=$(LINK)"];
    let container = json!({"name": "kube-vip", "args": arguments, "env": variables});
    lab.write("pod.json", json!({"kind": "Pod", "spec": {"containers": [container]}}).to_string());

    let finished = a.vipd(["translate", "pod.json"]);
    for warning in ["LINK gets its value in the cluster", r#"port cannot be "https""#] {
        assert!(finished.stderr.contains(warning), "{finished:?}");
    }
    let command = finished.expect_success();
    for flag in ["--vip 192.0.2.100", "--priority 7", "--node-name '192.0.2-$(net)'"] {
        assert!(command.contains(flag), "{command}");
    }
}

#[test]
fn help_and_a_dry_run_may_follow_kube_vips_flags() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    for (flag, words) in [("--help", "Usage:"), ("--dry-run", "vip: [192.0.2.100]")] {
        let printed = a.vipd(["manager", "--arp", "--address", "192.0.2.100", flag, "--controlplane"]).expect_success();
        assert!(printed.contains(words), "{printed}");
    }
}

#[test]
fn a_vip_that_is_a_name_follows_it_and_outlasts_a_failed_lookup() {
    let lab = Lab::with_nodes(["a"]).build();
    let [a] = lab.each_node();
    let hosts = lab.write("hosts", format!("{VIP} api.vipd.test\n"));
    lab.write("nsswitch.conf", "hosts: files\n");
    let script = "mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf && \
                  exec \"$0\" run --vip api.vipd.test";
    a.start_daemon(a.command("unshare").args(["--mount", "sh", "-c", script]).arg(vipd_path()));
    lab.wait_until_held_by(&a);

    fs::write(&hosts, "").unwrap();
    lab.assert_holder_stays_for(&a, secs(4));

    fs::write(&hosts, format!("{} api.vipd.test\n", ipv4(101))).unwrap();
    wait_until("the new address is up", || a.has_address(ipv4(101)));
    assert!(!a.has_address(VIP));
}
