//! Which of a node's files each manifest shows to its pod. The kubeadm lab checks the same under a real kubelet.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{chart, generate, objects, read_source};

const KEYS: [&str; 12] = [
    "/etc/kubernetes/pki/ca.key",
    "/etc/kubernetes/pki/sa.key",
    "/etc/kubernetes/pki/etcd/ca.key",
    "/etc/kubernetes/tmp/kubeadm-backup-etcd/member/snap/db",
    "/etc/rancher/k3s/config.yaml",
    "/etc/rancher/rke2/config.yaml",
    "/etc/ssl/etcd/ssl/ca-key.pem",
    "/var/lib/k0s/pki/ca.key",
    "/var/lib/kubelet/pods/any/volumes/token",
    "/var/lib/rancher/k3s/server/token",
    "/var/lib/rancher/k3s/server/tls/server-ca.key",
    "/var/lib/rancher/rke2/server/tls/etcd/server-ca.key",
];

struct Pod(Value);

impl Pod {
    fn of(manifest: &str) -> Self {
        let mut specs = objects(manifest).into_iter().filter_map(|mut object| match object["kind"].as_str()? {
            "Pod" => Some(object["spec"].take()),
            "DaemonSet" => Some(object["spec"]["template"]["spec"].take()),
            _ => None,
        });
        Self(specs.next().expect(manifest))
    }

    fn generated(line: &str) -> Self {
        Self::of(&generate(line.split(' ')))
    }

    /// The volume that serves this path in the container, if that is the node's file of the same name.
    fn volume_with(&self, file: &str) -> Option<&Value> {
        let path = |value: &Value| value.as_str().map(PathBuf::from);
        let mounts = self.0["containers"][0]["volumeMounts"].as_array()?.iter();
        let above = mounts.filter(|mount| Path::new(file).starts_with(path(&mount["mountPath"]).unwrap()));
        let innermost = above.max_by_key(|mount| path(&mount["mountPath"]))?;
        let volume = self.0["volumes"].as_array()?.iter().find(|volume| volume["name"] == innermost["name"])?;
        (path(&volume["hostPath"]["path"]) == path(&innermost["mountPath"])).then_some(volume)
    }

    fn sees(&self, file: &str) -> bool {
        self.volume_with(file).is_some()
    }

    #[track_caller]
    fn assert_sees_no_key(&self) {
        assert_eq!(KEYS.iter().find(|key| self.sees(key)), None, "{}", self.0);
        let context = &self.0["containers"][0]["securityContext"];
        let added = context["capabilities"]["add"].as_array().into_iter().flatten();
        assert!(added.into_iter().all(|name| name == "NET_ADMIN" || name == "NET_RAW"), "{context}");
        assert_eq!((&context["capabilities"]["drop"], &context["privileged"]), (&json!(["ALL"]), &Value::Null));
        assert_eq!(self.0["hostPID"], Value::Null);
    }
}

#[test]
fn a_pod_follows_an_admin_kubeconfig_and_sees_none_of_the_keys_beside_it() {
    for (line, kubeconfig) in [
        ("pod --vip 192.0.2.100 --control-plane", "admin.conf"),
        ("pod --vip 192.0.2.100 --control-plane --balance --local-proxy 7445 --services", "admin.conf"),
        ("pod --vip 192.0.2.100 --control-plane --kubeconfig /etc/kubernetes/super-admin.conf", "super-admin.conf"),
        ("pod --address 192.0.2.100 --controlplane --arp", "admin.conf"),
        (
            "pod --address 192.0.2.100 --controlplane --arp --k8sConfigPath /etc/kubernetes/super-admin.conf",
            "super-admin.conf",
        ),
        ("daemonset --address 192.0.2.100 --controlplane --arp", "admin.conf"),
    ] {
        let pod = Pod::generated(line);
        pod.assert_sees_no_key();
        let volume = pod.volume_with(&format!("/etc/kubernetes/{kubeconfig}")).expect(line);
        assert_eq!(volume["hostPath"]["type"], "DirectoryOrCreate", "{line}");
    }
}

#[test]
fn a_file_that_lies_among_keys_is_mounted_without_them() {
    for file in [
        "/etc/kubernetes/pki/ca.crt",
        "/etc/kubernetes/pki/etcd/ca.crt",
        "/etc/kubernetes/cloud-ca.crt",
        "/etc/rancher/k3s/k3s.yaml",
        "/etc/rancher/rke2/rke2.yaml",
        "/etc/rancher/ca.crt",
        "/etc/ssl/etcd/ssl/ca.pem",
        "/var/lib/k0s/pki/ca.crt",
        "/var/lib/kubelet/ca.crt",
        "/var/lib/rancher/k3s/server/tls/server-ca.crt",
        "/var/lib/rancher/rke2/server/tls/etcd/server-ca.crt",
    ] {
        for kind in ["pod", "daemonset"] {
            let check = format!("--check https://192.0.2.1/ --check-ca-file {file}");
            let pod = Pod::generated(&format!("{kind} --vip 192.0.2.100 --control-plane {check}"));
            pod.assert_sees_no_key();
            assert!(pod.sees(file), "{kind} with {file}");
            assert_eq!(pod.sees("/etc/kubernetes/admin.conf"), kind == "pod", "{kind} with {file}");
        }
    }
}

#[test]
fn a_pod_with_the_kubelets_credential_does_not_see_the_administrators() {
    let pod = Pod::generated("pod --local-proxy 7445");
    pod.assert_sees_no_key();
    assert!(pod.sees("/etc/kubernetes/kubelet.conf") && pod.sees("/var/lib/kubelet/pki/kubelet-client-current.pem"));
    assert!(!pod.sees("/etc/kubernetes/admin.conf") && !pod.sees("/etc/kubernetes/super-admin.conf"));
}

#[test]
fn the_examples_and_the_chart_see_no_key() {
    let chart = chart::template("vipd", "kube-system", &chart::every_value()).expect_success();
    for manifest in [read_source("deploy/kubernetes/pod.yaml"), read_source("deploy/kubernetes/daemonset.yaml"), chart]
    {
        Pod::of(&manifest).assert_sees_no_key();
    }
}
