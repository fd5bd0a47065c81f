//! The release's chart values.

use std::fs;

use serde_json::{Value, json};

use super::{Lines, assert_pinned, data_path, values};
use crate::deploy::{chart, objects};
use crate::lab::VIP;

fn rendered(chart_values: &Value) -> Lines {
    let yaml = chart::template("vipd", "kube-system", chart_values).expect_success();
    objects(&yaml).iter().flat_map(|object| values(object["kind"].as_str().unwrap(), object)).collect()
}

#[test]
fn every_chart_value_has_the_same_effect() {
    let every_value = objects(&fs::read_to_string(data_path("values.yaml")).unwrap()).remove(0);
    let by_default = rendered(&json!({ "vips": [VIP] }));
    let mut effects = &rendered(&every_value) - &by_default;
    // What a volume is called matters to nobody.
    effects.retain(|line| !line.contains("volumes[].name") && !line.contains("volumeMounts[].name"));
    assert_pinned("chart-values", || effects.clone());
}

/// Kubernetes refuses to change a selector, and a new name would make a second DaemonSet.
#[test]
fn the_charts_daemonset_can_be_upgraded_in_place() {
    let identifies = |line: &String| line.starts_with("DaemonSet.metadata.name") || line.contains(".spec.selector.");
    let identity = Lines::from_iter(rendered(&json!({ "vips": [VIP] })).into_iter().filter(identifies));
    assert_pinned("chart-identity", || identity.clone());
    assert_eq!(identity.len(), fs::read_to_string(data_path("pinned/chart-identity.txt")).unwrap().lines().count());
}
