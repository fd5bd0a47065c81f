//! The release's JSON fields, metrics and stored records, from one daemon that uses every feature.

use std::fs;

use serde_json::{Value, json};

use super::{Lines, assert_pinned, values, walk};
use crate::lab::*;
use crate::monitoring::get;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";

/// Nothing answers for the cloud or as the BGP peer, which is enough to show their fields.
const SETTINGS: &str = "
kubeconfig: vip.conf
metrics-address: ':2112'
local-proxy: 127.0.0.1:7445
services: true
pool: 192.0.2.130-192.0.2.139
services-realm: lab
kube-vip-services-lease: kube-system/plndr-svcs-lock
kube-vip-host-annotation: true
groups:
  - { vip: 192.0.2.100, control-plane: true, check: none, balance: true, kube-vip-metrics: true, label-node: true }
  - { vip: 192.0.2.101, kubeconfig: '', openstack: true, openstack-credentials: clouds.yaml }
  - { vip: 203.0.113.1, kubeconfig: '', bgp-as: 65000, bgp-peer: '192.0.2.1:65001', bfd: true }
";

#[test]
fn status_metrics_and_records_have_the_same_form() {
    let cluster = Lab::with_nodes(["a"]).cluster_for_services();
    let (lab, [a]) = (&cluster.lab, cluster.lab.each_node());
    let auth = json!({
        "auth_url": "http://192.0.2.1:5000/v3",
        "application_credential_id": "id",
        "application_credential_secret": "secret",
    });
    let clouds = json!({ "clouds": { "lab": { "auth_type": "v3applicationcredential", "auth": auth } } });
    lab.write("clouds.yaml", clouds.to_string());
    lab.write("vipd.yaml", SETTINGS);
    cluster.add_node_object(&a);
    let web = json!({ "metadata": { "name": "web" }, "spec": { "type": "LoadBalancer", "ports": [{ "port": 80 }] } });
    cluster.insist("POST", SERVICES, &web);
    cluster.add_service("outside-the-pool", &[ipv4(200)]);
    let cache = format!("--local-proxy-cache={}", lab.path("cache").display());
    a.start_daemon(a.command(vipd_path()).args(["run", "--config=vipd.yaml", &cache]));
    let read = |path: &str| cluster.insist("GET", path, &Value::Null);

    cluster.wait_until_lease_names(&a);
    wait_until("the Service is served", || {
        read(&format!("{SERVICES}/web"))["metadata"]["annotations"]["kube-vip.io/vipHost"] == "a"
    });
    wait_until("the servers are remembered", || lab.path("cache/api-servers").exists());

    assert_pinned("status-fields", || fields(&a.status()));
    let doctor = || a.vipd(["doctor", "--json", "--config=vipd.yaml"]).stdout;
    assert_pinned("doctor-fields", || fields(&serde_json::from_str(&doctor()).unwrap()));
    assert_pinned("metrics", || metrics(&get(&a, 2112, "/metrics").unwrap()));
    assert_pinned("records", || {
        let mut lines = Lines::new();
        for name in ["web", "outside-the-pool"] {
            lines.extend(record(&read(&format!("{SERVICES}/{name}")), "status"));
        }
        for name in ["plndr-cp-lock", "plndr-svcs-lock", "vipd-services-pools"] {
            lines.extend(record(&read(&format!("{LEASES}/{name}")), "spec"));
        }
        lines.extend(values("Node a.labels", &read("/api/v1/nodes/a")["metadata"]["labels"]));
        let servers = fs::read_to_string(lab.path("cache/api-servers")).unwrap();
        lines.extend(servers.lines().map(|line| format!("api-servers has {line}")));
        lines
    });

    // A server that only the cache names shows that the stored file is read.
    assert!(a.terminate().success());
    assert_pinned("released-lease", || record(&cluster.lease(), "spec"));
    lab.write("cache/api-servers", "192.0.2.12:6443\n[2001:db8::c]:443\n");
    a.start_daemon(a.command(vipd_path()).args(["run", "--local-proxy=7445", &cache]));
    a.wait_for_status("192.0.2.12:6443");
    a.wait_for_status("[2001:db8::c]:443");
}

/// The path and type of each field.
fn fields(document: &Value) -> Lines {
    let mut lines = Lines::new();
    walk("", document, &mut |path, value| {
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "a boolean",
            Value::Number(_) => "a number",
            Value::String(_) => "a string",
            Value::Array(_) => "an array",
            Value::Object(_) => "an object",
        };
        lines.insert(format!("{path} is {kind}").trim().to_owned());
    });
    lines
}

/// Each metric's type, and each sample's name with the names of its labels.
fn metrics(response: &str) -> Lines {
    let (_, page) = response.split_once("\r\n\r\n").unwrap();
    let name_and_labels = |sample: &str| {
        let series = sample.rsplit_once(' ').unwrap().0;
        String::from_iter(series.split('"').step_by(2)).replace('=', "").replace("{}", "")
    };
    let describe = |line: &str| match line.strip_prefix('#') {
        Some(comment) => comment.strip_prefix(" TYPE ").map(|text| text.replace(' ', " is a ")),
        None => Some(name_and_labels(line)),
    };
    page.lines().filter_map(describe).collect()
}

/// An object's annotations and one more part, with words in place of the values that differ from run to run.
fn record(object: &Value, part: &str) -> Lines {
    let label = format!("{} {}", object["kind"].as_str().unwrap(), object["metadata"]["name"].as_str().unwrap());
    let mut stored = json!({ "annotations": object["metadata"]["annotations"], part: object[part] });
    for annotation in stored["annotations"].as_object_mut().into_iter().flat_map(|all| all.values_mut()) {
        if let Ok(inner) = serde_json::from_str(annotation.as_str().unwrap()) {
            *annotation = inner;
        }
    }
    let mut text = stored.to_string();
    walk("", &stored, &mut |path, value| {
        if let Some(time) = value.as_str().filter(|_| path.ends_with("Time")) {
            text = text.replace(time, "TIME");
        }
    });
    // A message may be reworded, and a grant has its Service's resource version.
    let without_free_values = |line: String| match line.split_once(" = ") {
        Some((path, _)) if path.ends_with(".message") || path.ends_with("/web.version") => path.to_owned(),
        _ => line,
    };
    values(&label, &serde_json::from_str(&text).unwrap()).into_iter().map(without_free_values).collect()
}
