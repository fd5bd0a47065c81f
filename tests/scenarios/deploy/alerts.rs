//! The Prometheus rules, against real promtool and the metrics that a daemon really serves.

use std::collections::BTreeSet;

use super::*;
use crate::monitoring::get;

const RULES: &str = "deploy/prometheus/alerts.yaml";
const CASES: &str = "deploy/prometheus/alerts.test.yaml";

fn rules() -> Vec<Value> {
    let groups = objects(&read_source(RULES)).remove(0)["groups"].take();
    groups.as_array().unwrap().iter().flat_map(|group| group["rules"].as_array().unwrap().clone()).collect()
}

pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
}

#[test]
fn promtool_accepts_the_rules_and_each_has_a_case_and_a_remedy() {
    run(Command::new("promtool").args(["check", "rules"]).arg(source_path(RULES))).expect_success();
    run(Command::new("promtool").args(["test", "rules"]).arg(source_path(CASES))).expect_success();
    let (cases, manual) = (read_source(CASES), read_source("docs/reference/troubleshooting.md"));
    for rule in rules() {
        let name = rule["alert"].as_str().unwrap();
        assert!(cases.contains(&format!("alertname=\"{name}\"")), "no case makes {name} fire");
        assert!(manual.contains(&format!("`{name}`")), "the manual does not explain {name}");
    }
}

/// The lab has two nodes, and each serves its metrics on port 2112.
pub fn start_daemons_with_every_metric(lab: &Lab) {
    let [a, b] = lab.each_node();
    let settings = "
        metrics-address: 2112
        local-proxy: 7445
        local-proxy-cache: none
        wireguard-secret: kube-system/tunnels
        groups:
          - {dhcp: api}
          - {vip: 192.0.2.100, control-plane: true, kubeconfig: absent, balance: true}
          - {vip: 192.0.2.101, openstack: true, openstack-credentials: clouds.yaml}
          - {vip: 203.0.113.1, bgp-as: 65000, bgp-peer: '192.0.2.1:65001', bfd: true}";
    lab.write("clouds.yaml", "clouds: {lab: {auth: {auth_url: 'http://192.0.2.1:5000/v3', token: t, project_id: p}}}");
    let settings = lab.write("vipd.yaml", settings);
    a.start_daemon(a.pod_command(vipd_path(), None).args(["run", "--config", &settings]));
    let services = "run --services --pool 203.0.113.64/28 --bgp-as 65000 --bgp-peer 192.0.2.1:65001";
    b.start_daemon(b.pod_command(vipd_path(), None).args(services.split(' ')).args(["--metrics-address", "2112"]));
}

#[test]
fn the_rules_use_only_metrics_and_labels_that_the_daemon_serves() {
    let lab = Lab::with_nodes(["a", "b"]).build();
    let [a, b] = lab.each_node();
    start_daemons_with_every_metric(&lab);
    let sample_of = |metric: &str| {
        wait_for(&format!("{metric} is served"), || {
            let page = get(&a, 2112, "/metrics")? + &get(&b, 2112, "/metrics")?;
            page.lines().find(|line| words(line).next() == Some(metric)).map(str::to_owned)
        })
    };

    for rule in rules() {
        let metrics = BTreeSet::from_iter(words(rule["expr"].as_str().unwrap()).filter(|it| it.starts_with("vipd_")));
        let summary = rule["annotations"]["summary"].as_str().unwrap();
        let labels = summary.split("$labels.").skip(1).filter_map(|rest| words(rest).next());
        for metric in metrics {
            let sample = sample_of(metric);
            for label in labels.clone().filter(|label| *label != "instance") {
                assert!(sample.contains(&format!("{label}=\"")), "{} wants {label} of {sample}", rule["alert"]);
            }
        }
    }
}
