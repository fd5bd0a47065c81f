//! The Helm chart, through real `helm`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::generator::AWKWARD;
use super::{generate, objects, read_source, run, source_path};
use crate::lab::*;

fn helm(arguments: &[&str], values: &Value) -> Finished {
    let home = tempfile::tempdir().unwrap();
    let file = home.path().join("values.json");
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = Command::new(kubernetes_program("helm"));
    helm.env_clear().env("HOME", home.path()).args(arguments).arg(source_path("deploy/helm/vipd"));
    run(helm.arg("--values").arg(file))
}

pub fn template(release: &str, namespace: &str, values: &Value) -> Finished {
    helm(&["template", release, "--namespace", namespace], values)
}

pub fn every_value() -> Value {
    json!({
        "vips": ["192.0.2.100", "2001:db8::64"],
        "lease": "default/web",
        "interface": "no",
        "localProxy": { "address": "127.0.0.1:7445", "seeds": ["api.example"], "cache": "/var/lib/proxy" },
        "services": { "enabled": true, "pools": ["192.0.2.64/27"], "classes": ["vipd"], "lease": "default/lb" },
        "extraArgs": ["--metrics-address=:2112"],
        "bgp": { "as": 65000, "peers": ["192.0.2.1:65001"], "passwordSecret": "bgp", "bfd": true },
        "env": [{ "name": "VIPD_LOG_LEVEL", "value": "debug" }],
        "podLabels": { "team": "network" },
        "affinity": { "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": [] } },
        "grafanaDashboard": { "enabled": true },
        "stateDir": "/var/lib/vipd",
        "keySecret": "vipd-key",
        "openstack": { "enabled": true, "secret": "010", "key": "clouds.yaml", "caKey": "cacert", "cloud": "no" },
        "image": { "repository": "registry.example/vipd", "tag": "1", "pullPolicy": "Never" },
        "imagePullSecrets": [{ "name": "registry" }],
        "resources": { "limits": { "memory": "64Mi" } },
        "nodeSelector": { "edge": "true" },
        "tolerations": [{ "key": "edge", "operator": "Exists" }],
        "podAnnotations": { "prometheus.io/scrape": "true" },
        "extraVolumes": [{ "name": "more", "configMap": { "name": "more" } }],
        "extraVolumeMounts": [{ "name": "more", "mountPath": "/more" }],
    })
}

#[track_caller]
fn assert_same(chart: Finished, generated: &[String]) {
    let sorted = |yaml: &str| {
        let mut objects = objects(yaml);
        objects.sort_by_key(|object| [&object["kind"], &object["metadata"]["name"]].map(Value::to_string));
        objects
    };
    assert_eq!(sorted(&chart.expect_success()), sorted(&generated.join("---\n")));
}

#[test]
fn the_chart_passes_lint_and_has_the_crates_version() {
    helm(&["lint", "--strict"], &every_value()).expect_success();
    let chart = objects(&read_source("deploy/helm/vipd/Chart.yaml")).remove(0);
    assert_eq!([&chart["version"], &chart["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);
}

/// So it has no hook, random value or look-up either, which a GitOps controller would see as drift.
#[test]
fn the_chart_gives_the_same_objects_as_the_generator() {
    let both =
        |flags: &[&str]| ["daemonset", "rbac"].map(|kind| generate([&[kind, "--vip=192.0.2.100"], flags].concat()));
    assert_same(template("vipd", "kube-system", &json!({ "vips": [VIP] })), &both(&["--control-plane"]));
    let values = json!({ "vips": [VIP], "balance": true });
    assert_same(template("vipd", "kube-system", &values), &both(&["--control-plane", "--balance"]));

    let values = json!({ "vips": [VIP], "controlPlane": false, "lease": "010/no", "interface": "eth1" });
    let flags = ["--instance=web-vipd", "--namespace=edge", "--lease=010/no", "--interface=eth1"];
    assert_same(template("web", "edge", &values), &both(&flags));

    let hook = format!("--on-change={AWKWARD}");
    let values = json!({ "vips": [VIP], "controlPlane": false, "extraArgs": [hook] });
    assert_same(template("vipd-vip", "kube-system", &values), &both(&[&hook, "--instance=vipd-vip"])[..1]);
}

#[test]
fn the_chart_and_the_generator_agree_on_the_local_proxy() {
    let both = |flags: &[&str]| ["daemonset", "rbac"].map(|kind| generate([&[kind], flags].concat()));
    let values = json!({ "controlPlane": false, "localProxy": { "address": "127.0.0.1:7445", "seeds": [VIP] } });
    let flags = ["--local-proxy=127.0.0.1:7445", "--local-proxy-seed=192.0.2.100"];
    assert_same(template("vipd-proxy", "kube-system", &values), &both(&flags));

    let values = json!({ "vips": [VIP], "localProxy": { "address": 7445, "cache": "none" } });
    let flags = ["--vip=192.0.2.100", "--control-plane", "--local-proxy=7445", "--local-proxy-cache=none"];
    assert_same(template("vipd", "kube-system", &values), &both(&flags));
}

#[test]
fn the_chart_and_the_generator_agree_on_the_state_directory() {
    let both = |flags: &str| ["daemonset", "rbac"].map(|kind| generate([kind].into_iter().chain(flags.split(' '))));
    let services = json!({ "enabled": true, "onWorkers": true });
    let values = json!({ "vips": [VIP], "services": services, "stateDir": "/var/lib/vipd" });
    let flags = "--vip=192.0.2.100 --control-plane --services --services-on-workers --state-dir=/var/lib/vipd";
    let chart = objects(&template("vipd", "kube-system", &values).expect_success());
    let volumes = |objects: &[Value]| {
        let daemon_sets = objects.iter().filter(|object| object["kind"] == "DaemonSet");
        Vec::from_iter(daemon_sets.map(|object| object["spec"]["template"]["spec"]["volumes"].clone()))
    };
    assert_eq!(volumes(&chart), volumes(&objects(&both(flags)[0])));

    // The local proxy's cache is /var/lib/vipd.
    for directory in ["/var/lib/vipd", "/var/lib/drains"] {
        let values = json!({ "vips": [VIP], "localProxy": { "address": 7445 }, "stateDir": directory });
        let flags = format!("--vip=192.0.2.100 --control-plane --local-proxy=7445 --state-dir={directory}");
        assert_same(template("vipd", "kube-system", &values), &both(&flags));
    }
}

#[test]
fn the_chart_and_the_generator_agree_on_services() {
    let both = |flags: &[&str]| ["daemonset", "rbac"].map(|kind| generate([&[kind], flags].concat()));
    let services = json!({ "enabled": true, "pools": ["192.0.2.64/27", "a=2001:db8::/120"] });
    let values = json!({ "controlPlane": false, "services": services });
    let flags = ["--services", "--pool=192.0.2.64/27", "--pool=a=2001:db8::/120"];
    assert_same(template("vipd-services", "kube-system", &values), &both(&flags));

    let values = json!({ "controlPlane": false, "services": { "enabled": true, "configMap": "010/no" } });
    assert_same(template("vipd-services", "kube-system", &values), &both(&["--services", "--config-map=010/no"]));

    let values = json!({ "controlPlane": false, "services": { "enabled": true, "egress": true } });
    assert_same(template("vipd-services", "kube-system", &values), &both(&["--services", "--services-egress"]));

    let values = json!({ "vips": [VIP], "services": { "enabled": true, "classes": ["vipd"], "lease": "010/no" } });
    let flags =
        ["--vip=192.0.2.100", "--control-plane", "--services", "--services-class=vipd", "--services-lease=010/no"];
    assert_same(template("vipd", "kube-system", &values), &both(&flags));
}

#[test]
fn the_chart_and_the_generator_agree_on_bgp_and_named_pools() {
    let pools = json!([{ "name": "no", "addresses": ["203.0.113.64/28"], "namespace-selector": "team=a" }]);
    let bgp = json!({ "as": 4200000000u32, "peers": ["192.0.2.1:65001", "[fe80::1%eth0]:any+port=1179"], "bfd": true });
    let services = json!({ "enabled": true, "pools": [pools[0], "203.0.113.128/28"] });
    let values = json!({ "vips": [VIP], "bgp": bgp, "services": services });
    let flags = format!(
        "--vip=192.0.2.100 --control-plane --bgp-as=4200000000 --bgp-peer=192.0.2.1:65001,[fe80::1%eth0]:any+port=1179 \
         --bfd --services --pool=203.0.113.128/28 --pools={pools}"
    );
    let both = ["daemonset", "rbac"].map(|kind| generate([kind].into_iter().chain(flags.split(' '))));
    assert_same(template("vipd", "kube-system", &values), &both);
}

#[test]
fn the_chart_and_the_generator_agree_on_dhcp() {
    let both = ["daemonset", "rbac"].map(|kind| generate([kind, "--dhcp=api", "--control-plane"]));
    assert_same(template("vipd", "kube-system", &json!({ "dhcp": "api" })), &both);
}

#[test]
fn the_chart_and_the_generator_agree_on_wireguard() {
    let flags = ["--vip=192.0.2.100", "--instance=vipd", "--wireguard-secret=kube-system/tunnels"];
    let both = ["daemonset", "rbac"].map(|kind| generate([kind].into_iter().chain(flags)));
    let values = json!({ "vips": [VIP], "controlPlane": false, "wireguardSecret": "tunnels" });
    assert_same(template("vipd", "kube-system", &values), &both);
}

#[test]
fn one_installation_has_the_vip_on_the_control_plane_and_the_services_on_the_workers() {
    let flags = "--vip=192.0.2.100 --control-plane --balance --services --pool=192.0.2.64/27 --services-on-workers";
    let both = ["daemonset", "rbac"].map(|kind| generate([kind].into_iter().chain(flags.split(' '))));
    let services = json!({ "enabled": true, "onWorkers": true, "pools": ["192.0.2.64/27"] });
    assert_same(
        template("vipd", "kube-system", &json!({ "vips": [VIP], "balance": true, "services": services })),
        &both,
    );

    let [control_plane, workers] = &objects(&both[0])[..] else { panic!("{}", both[0]) };
    let (first, second) = (&control_plane["spec"]["template"]["spec"], &workers["spec"]["template"]["spec"]);
    assert!(first["containers"][0]["args"].to_string().contains("--services-on-excluded-nodes=false"));
    let arguments = ["run", "--services", "--pool=192.0.2.64/27", "--services-reserved=192.0.2.100"];
    assert_eq!(second["containers"][0]["args"], json!(arguments));
    assert!(second["affinity"].to_string().contains("DoesNotExist") && second["serviceAccountName"] == "vipd-workers");
    let of_workers = objects(&both[1]).into_iter().filter(|object| object.to_string().contains("vipd-workers"));
    assert!(!Value::from_iter(of_workers).to_string().contains("plndr-cp-lock"));
}

#[test]
fn the_chart_can_stop_each_pod_before_its_successor_starts() {
    let strategy = json!({ "rollingUpdate": { "maxSurge": 0, "maxUnavailable": 1 } });
    let values = json!({ "vips": ["192.0.2.100"], "updateStrategy": strategy });
    let objects = objects(&template("vipd", "kube-system", &values).expect_success());
    let daemon_set = objects.iter().find(|object| object["kind"] == "DaemonSet").unwrap();
    assert_eq!(daemon_set["spec"]["updateStrategy"], strategy);
}

#[test]
fn openstack_credentials_are_mounted_where_the_daemon_looks() {
    let openstack = json!({ "enabled": true, "caKey": "cacert" });
    let chart =
        objects(&template("vipd", "kube-system", &json!({ "vips": [VIP], "openstack": openstack })).expect_success());
    let pod = &chart.iter().find(|object| object["kind"] == "DaemonSet").unwrap()["spec"]["template"]["spec"];
    let flags = [
        "--openstack",
        "--openstack-credentials=/etc/openstack/cloud.conf",
        "--openstack-ca-file=/etc/openstack/cacert",
    ];
    assert!(pod["containers"][0]["args"].as_array().unwrap().ends_with(&flags.map(Value::from)), "{pod}");
    assert_eq!(pod["containers"][0]["volumeMounts"][0]["mountPath"], "/etc/openstack");
    assert_eq!(
        pod["volumes"][0]["secret"],
        json!({ "secretName": "cloud-config", "defaultMode": 256, "optional": true })
    );

    for (flag, directory) in
        [("--openstack-cloud=one", "/etc/openstack"), ("--openstack-credentials=/etc/a/b", "/etc/a")]
    {
        let pod = objects(&generate(["pod", "--vip=192.0.2.100", "--openstack", flag])).remove(0);
        assert_eq!(pod["spec"]["volumes"][0]["hostPath"], json!({ "path": directory, "type": "DirectoryOrCreate" }));
    }
    assert!(generate(["systemd", "--vip=192.0.2.100", "--openstack"]).contains("\nUser=root\n"));
}

#[test]
fn the_chart_refuses_values_that_would_not_work() {
    for (values, cause) in [
        (json!({}), "No VIP is given"),
        (json!({ "vip": VIP }), "vip"),
        (json!({ "vips": [VIP], "balance": true, "controlPlane": false }), "needs controlPlane"),
        (json!({ "vips": [VIP], "services": { "onWorkers": true } }), "onWorkers needs"),
        (json!({ "vips": [VIP], "lease": "nameless" }), "lease"),
        (json!({ "localProxy": { "address": 7445, "cache": "/etc/kubernetes" } }), "cache"),
        (json!({ "localProxy": { "address": 7445, "cache": "/var/lib" } }), "cache"),
        (json!({ "vips": [VIP], "stateDir": "/var/lib" }), "stateDir"),
        (json!({ "vips": [VIP], "extraArgs": ["--lease=a/b"] }), "roles would not follow"),
    ] {
        let finished = template("vipd", "kube-system", &values);
        assert!(!finished.succeeded() && finished.stderr.contains(cause), "{values}: {finished:?}");
    }
}
