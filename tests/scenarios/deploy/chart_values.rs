//! The chart's values that `vipd manifest` has no flag for, and its README.

use std::collections::BTreeSet;

use serde_json::json;

use super::chart::template;
use super::generator::AWKWARD;
use super::*;

/// The object of this kind that the chart makes of a VIP and these values.
#[track_caller]
fn rendered(kind: &str, mut values: Value) -> Value {
    values["vips"] = json!([VIP]);
    let all = objects(&template("vipd", "kube-system", &values).expect_success());
    all.into_iter().find(|object| object["kind"] == kind).unwrap()
}

fn pod(values: Value) -> Value {
    rendered("DaemonSet", values)["spec"]["template"].take()
}

#[test]
fn the_pod_has_its_values_and_their_text_is_unchanged() {
    let digest = format!("sha256:{}", "0".repeat(64));
    let env = json!([{ "name": "no", "value": AWKWARD }, { "name": "VIPD_NODE_NAME", "value": "{{ .Release.Name }}" }]);
    let zone = |name| json!({ "key": "zone", "operator": "In", "values": [name] });
    let required = |terms| json!({ "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } });
    let pod = pod(json!({
        "image": { "tag": "1", "digest": digest },
        "priorityClassName": "010",
        "podLabels": { "on": "1e3" },
        "podAnnotations": { "note": AWKWARD },
        "env": env,
        "affinity": { "nodeAffinity": required(json!([{ "matchExpressions": [zone("no")] }, { "matchExpressions": [zone("2")] }])) },
        "bgp": { "as": 65000, "peers": ["192.0.2.1:65001"], "passwordSecret": "123", "passwordKey": "md5" },
        "startupProbe": { "enabled": false },
    }));
    let (spec, container) = (&pod["spec"], &pod["spec"]["containers"][0]);
    assert_eq!(container["image"], format!("localhost/vipd:1@{digest}"));
    assert_eq!((&spec["priorityClassName"], &container["env"]), (&json!("010"), &env));
    assert_eq!([&pod["metadata"]["labels"]["on"], &pod["metadata"]["annotations"]["note"]], ["1e3", AWKWARD]);
    let role = json!({ "key": "node-role.kubernetes.io/control-plane", "operator": "Exists" });
    let terms = ["no", "2"].map(|name| json!({ "matchExpressions": [zone(name), role] }));
    assert_eq!(spec["affinity"]["nodeAffinity"], required(json!(terms)));
    assert_eq!(spec["volumes"][0]["secret"]["secretName"], "123");
    let file = format!("--bgp-password-file={}/md5", container["volumeMounts"][0]["mountPath"].as_str().unwrap());
    assert!(container["args"].as_array().unwrap().contains(&file.into()), "{container}");
    assert!(container["startupProbe"].is_null());
}

#[test]
fn a_key_secret_is_followed() {
    let variables = pod(json!({ "keySecret": "key" }))["spec"]["containers"][0]["env"].take();
    assert_eq!(variables[0], json!({ "name": "VIPD_KEY_ROTATION_DELAY", "value": "3m" }));
}

#[test]
fn pods_overlap_unless_the_strategy_says_otherwise() {
    let strategy = |given| rendered("DaemonSet", json!({ "updateStrategy": given }))["spec"]["updateStrategy"].take();
    assert_eq!(strategy(json!({ "type": "RollingUpdate" })), strategy(json!({})));
    let wider = strategy(json!({ "rollingUpdate": { "maxSurge": "25%" } }));
    assert_eq!(wider["rollingUpdate"], json!({ "maxSurge": "25%", "maxUnavailable": 0 }));
    assert_eq!(strategy(json!({ "type": "OnDelete" })), json!({ "type": "OnDelete" }));
}

/// `helm upgrade --reuse-values` from the last release gives the chart none of these.
#[test]
fn values_that_are_missing_have_their_defaults() {
    let added = "dhcp wireguardSecret bgp env \
         startupProbe podMonitor prometheusRule grafanaDashboard priorityClassName affinity podLabels";
    let mut values = Value::from_iter(added.split(' ').map(|name| (name, Value::Null)));
    values["image"] = json!({ "digest": null });
    assert_eq!(rendered("DaemonSet", values), rendered("DaemonSet", json!({})));
}

#[test]
fn the_prometheus_rule_has_the_shipped_alerts() {
    let rule =
        rendered("PrometheusRule", json!({ "prometheusRule": { "enabled": true, "labels": { "release": "no" } } }));
    assert_eq!(rule["spec"], objects(&read_source("deploy/prometheus/alerts.yaml"))[0]);
    assert_eq!(rule["metadata"]["labels"]["release"], "no");
}

#[test]
fn the_readme_names_every_value_and_its_example_renders() {
    let readme = read_source("deploy/helm/vipd/README.md");
    let first_cells = readme.lines().filter_map(|line| line.strip_prefix("| `")?.split(" |").next());
    let named = BTreeSet::from_iter(first_cells.flat_map(|cell| cell.split(", ")).map(|name| name.replace('`', "")));
    let defaults = objects(&read_source("deploy/helm/vipd/values.yaml")).remove(0);
    let paths = defaults.as_object().unwrap().iter().flat_map(|(name, value)| match value.as_object() {
        Some(fields) if !fields.is_empty() && name != "resources" => {
            fields.keys().map(|it| format!("{name}.{it}")).collect()
        }
        _ => vec![name.clone()],
    });
    assert_eq!(named, paths.collect());

    let example = readme.split("```").find_map(|block| block.strip_prefix("yaml\n")).unwrap();
    template("vipd", "kube-system", &objects(example)[0]).expect_success();
}

#[test]
fn mistakes_are_refused() {
    let metrics = json!({ "podMonitor": { "enabled": true }, "extraArgs": ["--metrics-address=:9000"] });
    for (mut values, cause) in [
        (json!({ "image": { "digest": "0123" } }), "digest"),
        (json!({ "podLabels": { "app.kubernetes.io/name": "other" } }), "knows its pods"),
        (json!({ "podLabels": { "team": "a b" } }), "team"),
        (json!({ "affinity": { "nodeAffinity": { "required": {} } } }), "required"),
        (json!({ "updateStrategy": { "maxSurge": 2 } }), "maxSurge"),
        (json!({ "env": [{ "name": "VIPD_PRIORITY", "value": 7 }] }), "value"),
        (json!({ "env": [{ "name": "VIPD_SERVICES_LEASE", "value": "a/b" }] }), "roles would not follow"),
        (json!({ "bgp": { "peers": ["192.0.2.1:65001"] } }), "bgp.as is missing"),
        (json!({ "bgp": { "as": 65000 } }), "bgp.peers is missing"),
        (json!({ "bgp": { "as": 65000, "peers": ["192.0.2.1"] } }), "peers"),
        (
            json!({ "services": { "enabled": true, "pools": [{ "name": "a", "addresses": [], "autoAssign": false }] } }),
            "autoAssign",
        ),
        (metrics, "podMonitor.port"),
    ] {
        values["vips"] = json!([VIP]);
        let finished = template("vipd", "kube-system", &values);
        assert!(!finished.succeeded() && finished.stderr.contains(cause), "{values}: {finished:?}");
    }
}
