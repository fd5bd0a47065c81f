//! Several installations in one cluster, each made as the guides say.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{generate, objects};
use crate::lab::manual::Page;

/// What the `vipd manifest` commands of a page print.
fn documented(page: &str) -> Vec<Value> {
    let commands =
        Page::read(page).blocks("sh").concat().replace("\\\n", " ").replace("$IMAGE", "localhost/vipd:0.1.0");
    let lines = commands.lines().filter_map(|line| line.strip_prefix("vipd manifest ")?.split(['|', '>']).next());
    let found: Vec<Value> = lines.flat_map(|line| objects(&generate(line.split_whitespace()))).collect();
    assert!(!found.is_empty(), "{page} has no `vipd manifest` command");
    found
}

fn generated(flags: &str) -> Vec<Value> {
    let print = |kind| objects(&generate([kind].into_iter().chain(flags.split(' '))));
    [print("rbac"), print("daemonset")].concat()
}

fn identity(object: &Value) -> String {
    format!("{} {} in {}", object["kind"], object["metadata"]["name"], object["metadata"]["namespace"])
}

#[test]
fn installations_of_different_kinds_share_no_object_and_no_pod() {
    let installations = [
        [documented("guides/kubernetes.md"), documented("reference/balancing.md")].concat(),
        documented("reference/services.md"),
        [documented("reference/local-proxy.md"), generated("--local-proxy 7445")].concat(),
        generated("--vip 192.0.2.20 --lease web/vip"),
    ];
    let mut owners = BTreeMap::new();
    for (number, installation) in installations.iter().enumerate() {
        let of_kind = |kind: &'static str| installation.iter().filter(move |object| object["kind"] == kind);
        let selectors = of_kind("DaemonSet").map(|set| set["spec"]["selector"].to_string());
        for name in installation.iter().map(identity).chain(selectors) {
            assert_eq!(*owners.entry(name.clone()).or_insert(number), number, "two installations have {name}");
        }
        let account = &of_kind("ServiceAccount").next().unwrap()["metadata"]["name"];
        let pod = &of_kind("DaemonSet").next().unwrap()["spec"]["template"]["spec"];
        assert_eq!(&pod["serviceAccountName"], account);
        for binding in of_kind("RoleBinding").chain(of_kind("ClusterRoleBinding")) {
            assert_eq!(&binding["subjects"][0]["name"], account);
        }
    }
}

/// A DaemonSet's selector cannot be changed, and a new name would leave the old pods running.
#[test]
fn the_control_planes_objects_and_those_with_an_instance_keep_their_names() {
    for flags in [
        "--vip 192.0.2.100 --control-plane",
        "--vip 192.0.2.100 --control-plane --services --local-proxy 7445",
        "--vip 192.0.2.100 --lease kube-system/plndr-cp-lock",
        "--services --instance vipd",
    ] {
        let all = generated(flags);
        let (account, set) = (&all[0], all.last().unwrap());
        assert_eq!([&account["metadata"]["name"], &set["metadata"]["name"]], ["vipd"; 2], "{flags}");
        let labels = serde_json::json!({ "app.kubernetes.io/name": "vipd", "app.kubernetes.io/instance": "vipd" });
        assert_eq!(set["spec"]["selector"]["matchLabels"], labels, "{flags}");
    }
}

#[test]
fn services_on_the_control_plane_nodes_do_not_take_the_name_of_its_vip() {
    assert_eq!(generated("--services --control-plane").last().unwrap()["metadata"]["name"], "vipd-services");
}
