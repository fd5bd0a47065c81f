//! The Cluster API template for OpenStack.

use std::env;

use serde_json::{Value, json};

use super::{generate, objects, read_source};
use crate::lab::*;

const IMAGE: &str = "registry.example/vipd:0.1.0";

/// What `clusterctl generate cluster` makes of it.
fn render(version: &str) -> String {
    let guide = read_source("docs/guides/openstack.md");
    let from_flags = [
        ("CLUSTER_NAME", "demo"),
        ("KUBERNETES_VERSION", version),
        ("CONTROL_PLANE_MACHINE_COUNT", "3"),
        ("WORKER_MACHINE_COUNT", "1"),
    ];
    let exported = [
        ("OPENSTACK_CLOUD", "mycloud"),
        ("OPENSTACK_NETWORK_ID", "6b0c1f0e-5d0a-4c55-9d5e-0c6f4a1b7e21"),
        ("OPENSTACK_FLAVOR", "m1.medium"),
        ("OPENSTACK_IMAGE_NAME", &format!("Ubuntu 24.04 with Kubernetes {version}")),
        ("VIP", "192.0.2.100"),
        ("ENDPOINT", "203.0.113.10"),
        ("VIPD_IMAGE", IMAGE),
    ];
    for (name, _) in exported {
        assert!(guide.contains(&format!("export {name}=")), "the guide does not set {name}");
    }
    let fill = |text: String, (name, value): (&str, &str)| text.replace(&format!("${{{name}}}"), value);
    let text = from_flags.into_iter().chain(exported).fold(read_source("deploy/cluster-api/openstack.yaml"), fill);
    assert!(!text.contains("${"), "a variable is unknown:\n{text}");
    text
}

#[test]
fn the_control_plane_has_the_generators_pod_and_the_pair_for_its_vip() {
    let all = objects(&render("v1.34.3"));
    let spec = |reference: &Value| {
        let is_meant = |it: &&Value| it["kind"] == reference["kind"] && it["metadata"]["name"] == reference["name"];
        &all.iter().find(is_meant).unwrap_or_else(|| panic!("{reference} is not in the template"))["spec"]
    };
    let cluster = spec(&json!({ "kind": "Cluster", "name": "demo" }));
    let control_plane = spec(&cluster["controlPlaneRef"]);
    let pod = generate(["pod", "--image", IMAGE, "--vip", "192.0.2.100", "--control-plane"]);
    assert_eq!(control_plane["kubeadmConfigSpec"]["files"][0]["content"], pod);
    assert!(!["{{", "{%", "{#"].iter().any(|mark| pod.contains(mark)), "cloud-init would take the pod for a template");

    let machine = &spec(&control_plane["machineTemplate"]["spec"]["infrastructureRef"])["template"]["spec"];
    assert_eq!(machine["ports"][0]["allowedAddressPairs"], json!([{ "ipAddress": "192.0.2.100" }]));
    let cloud = spec(&cluster["infrastructureRef"]);
    assert_eq!((&cloud["apiServerLoadBalancer"], &cloud["disableAPIServerFloatingIP"]), (&Value::Null, &json!(true)));

    let worker = &spec(&json!({ "kind": "MachineDeployment", "name": "demo-workers" }))["template"]["spec"];
    assert_eq!(spec(&worker["infrastructureRef"])["template"]["spec"]["ports"], Value::Null);
    assert_eq!(spec(&worker["bootstrap"]["configRef"])["template"]["spec"]["files"], Value::Null);
}

#[test]
#[ignore = "needs CLUSTER_API_CRDS"]
fn an_api_server_with_the_published_crds_accepts_the_template_and_its_upgrade() {
    let crds = env::var_os("CLUSTER_API_CRDS").expect("CLUSTER_API_CRDS must name a directory of CRDs");
    let crds = std::fs::canonicalize(crds).expect("CLUSTER_API_CRDS").display().to_string();
    let cluster = Lab::with_nodes([""; 0]).cluster();
    let (lab, host) = (&cluster.lab, cluster.lab.router());
    cluster.start_api(host);
    let kubeconfig = cluster.write_kubeconfig("admin.conf", "admin", host.address());
    let kubectl = |arguments: &[&str]| {
        host.run(host.command(kubernetes_program("kubectl")).args(["--kubeconfig", &kubeconfig]).args(arguments))
    };
    kubectl(&["create", "--filename", &crds]).expect_success();
    kubectl(&["wait", "crd", "--all", "--for=condition=Established", "--timeout=120s"]).expect_success();

    let apply = |text: &str| kubectl(&["apply", "--validate=strict", "--filename", &lab.write("cluster.yaml", text)]);
    let misspelt = apply(&render("v1.33.0").replace("demo", "other").replace("allowedAddressPairs", "addressPairs"));
    assert!(misspelt.stderr.contains("unknown field"), "the schemas are not enforced: {misspelt:?}");

    let created = apply(&render("v1.33.6")).expect_success();
    assert_eq!(created.matches(" created").count(), 7, "{created}");
    // Machine templates cannot be changed, so the upgrade must make new ones.
    let upgraded = apply(&render("v1.34.3")).expect_success();
    for line in upgraded.lines().filter(|line| line.starts_with("openstackmachinetemplate")) {
        assert!(line.ends_with("v1.34.3 created"), "{upgraded}");
    }
    assert_eq!(upgraded.matches(" created").count(), 2, "{upgraded}");
}
