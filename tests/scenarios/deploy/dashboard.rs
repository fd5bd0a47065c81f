//! The chart's dashboard and PodMonitor, with a real Prometheus that scrapes real daemons.

use serde_json::json;

use super::alerts::start_daemons_with_every_metric;
use super::*;

fn query(prometheus: &Host, expression: &str) -> Option<Vec<Value>> {
    let mut curl = prometheus.command("curl");
    curl.args(["--disable", "--silent", "--noproxy", "*", "http://127.0.0.1:9090/api/v1/query", "--data-urlencode"]);
    let answer: Value = serde_json::from_str(&prometheus.run(curl.arg(format!("query={expression}"))).stdout).ok()?;
    assert_eq!(answer["status"], "success", "{expression}: {answer}");
    answer["data"]["result"].as_array().cloned()
}

/// What prometheus-operator makes of the PodMonitor, with fixed pods in place of those that it would discover.
fn scrape_config(monitor: &Value, pods: &[(&str, &Host, std::net::IpAddr)]) -> Value {
    let target = |(pod, node, address): &(&str, &Host, _)| {
        let labels =
            json!({ "pod": pod, "__meta_kubernetes_pod_ip": address, "__meta_kubernetes_pod_node_name": node.name() });
        json!({ "targets": [address], "labels": labels })
    };
    let rules = monitor["spec"]["podMetricsEndpoints"][0]["relabelings"].to_string();
    let rules: Value =
        serde_json::from_str(&rules.replace("sourceL", "source_l").replace("targetL", "target_l")).unwrap();
    let pods = Vec::from_iter(pods.iter().map(target));
    json!({ "job_name": "kube-system/vipd", "scrape_interval": "1s", "static_configs": pods, "relabel_configs": rules })
}

#[test]
fn every_query_of_the_dashboard_has_a_result_and_two_pods_of_a_node_are_one_target() {
    let values = json!({ "vips": [VIP], "podMonitor": { "enabled": true }, "grafanaDashboard": { "enabled": true } });
    let chart = objects(&chart::template("vipd", "kube-system", &values).expect_success());
    let of_kind = |kind: &str| chart.iter().find(|object| object["kind"] == kind).unwrap();
    let dashboard: Value = serde_json::from_str(of_kind("ConfigMap")["data"]["vipd.json"].as_str().unwrap()).unwrap();

    let lab = Lab::with_nodes(["a", "b"]).build();
    let ([a, b], host) = (lab.each_node(), lab.client());
    start_daemons_with_every_metric(&lab);
    let pods = [("old", &a, a.address()), ("new", &a, a.address()), ("ipv6", &b, b.address6())];
    lab.write("prometheus.yml", json!({ "scrape_configs": [scrape_config(of_kind("PodMonitor"), &pods)] }).to_string());
    let flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:9090"];
    host.spawn(host.command("prometheus").args(flags));

    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    for target in targets {
        let expression = target["expr"].as_str().unwrap().replace("$job", ".*").replace("$__rate_interval", "1m");
        let series = wait_for(&format!("{expression} has a result"), || query(host, &expression)?.pop());
        let legend = target["legendFormat"].as_str().unwrap_or_default();
        for label in legend.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0)) {
            assert!(series["metric"][label].is_string(), "{expression} gives no {label}");
        }
        // An `or` has a result even if one side names no real metric.
        for metric in alerts::words(&expression).filter(|word| word.starts_with("vipd_")) {
            wait_for(&format!("{metric} is scraped"), || query(host, metric)?.pop());
        }
    }
    let up = query(host, "sort(up)").unwrap();
    let mut instances = Vec::from_iter(up.iter().map(|series| series["metric"]["instance"].as_str().unwrap()));
    instances.sort();
    assert_eq!(instances, ["a", "b"]);
}
