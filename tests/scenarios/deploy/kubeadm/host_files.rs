//! What the static pod sees of `/etc/kubernetes`, under a real kubelet and container runtime.

use super::cluster::{Kubeadm, OLD_IMAGE, eventually};
use super::{FLAGS, without_loss};
use crate::deploy::generate;
use crate::lab::*;

const NET_ADMIN_AND_NET_RAW: &str = "0000000000003000";

pub fn the_static_pod_sees_no_keys_and_follows_admin_conf(cluster: &Kubeadm, client: &Client) {
    let node = &cluster.lab().node("n1");
    let shell = |script: &str| cluster.shell(node, &format!("set -e; cd /etc/kubernetes; {script}"));
    // The pod started before the directory for backups was there.
    shell("test -s pki/ca.key; mkdir -p tmp/kubeadm-backup-etcd; echo secrets >tmp/kubeadm-backup-etcd/db");
    let seen = files_seen_by(cluster, node, "--control-plane");
    assert!(seen.iter().any(|file| file == "admin.conf"), "{seen:?}");
    assert!(seen.iter().all(|file| file.ends_with(".conf") || file.starts_with("manifests/")), "{seen:?}");
    // With no other capability, it can neither unmount a mask nor open a file by its handle.
    let first = process_id(cluster, node, "--control-plane");
    assert_eq!(shell(&format!("awk '/^CapBnd/ {{ print $2 }}' /proc/{first}/status")).trim(), NET_ADMIN_AND_NET_RAW);

    // vipd keeps a credential for as long as it works, so only a new container shows what it finds.
    let wait_for_status = |text: &str| {
        eventually(&format!("the status says {text}"), || node.vipd(["status"]).stdout.contains(text).then_some(()));
    };
    shell(&format!("mv admin.conf admin.conf.kept; kill {first}"));
    wait_for_status("admin.conf does not exist");
    without_loss(cluster, client, || {
        shell(": >admin.conf");
        wait_for_status("admin.conf is empty");
        shell("mv admin.conf.kept admin.conf");
    });

    // Kubespray keeps the keys in `ssl`, and makes `pki` a link to it.
    shell("mv pki ssl; ln -s /etc/kubernetes/ssl pki");
    let check = format!("--check=https://{}:{API_PORT}/readyz", node.address());
    let files = ["--check-ca-file=/etc/kubernetes/pki/ca.crt", "--kubeconfig=/etc/kubernetes/super-admin.conf"];
    let pod = generate([&["pod", "--image", OLD_IMAGE, "--instance=vipd-ca", &check], &files[..], &FLAGS].concat());
    cluster.place_static_pod(node, "vipd-ca", &pod);
    cluster.wait_for_daemons(std::slice::from_ref(node), &[OLD_IMAGE, OLD_IMAGE]);
    let mut seen = files_seen_by(cluster, node, "--check-ca-file=");
    seen.retain(|file| !file.starts_with("manifests/") && (file == "super-admin.conf" || !file.ends_with(".conf")));
    assert_eq!(seen, ["ssl/ca.crt", "super-admin.conf"]);
    cluster.remove_static_pod(node, "vipd-ca");
    cluster.wait_for_daemons(std::slice::from_ref(node), &[OLD_IMAGE]);
    shell("rm pki; mv ssl pki");
}

/// The files under `/etc/kubernetes` in the container of the vipd that has this flag, in order.
pub fn files_seen_by(cluster: &Kubeadm, node: &Host, flag: &str) -> Vec<String> {
    let directory = format!("/proc/{}/root/etc/kubernetes", process_id(cluster, node, flag));
    let files = cluster.shell(node, &format!("find {directory} -type f -printf '%P\\n' | sort"));
    files.lines().map(str::to_owned).collect()
}

fn process_id(cluster: &Kubeadm, node: &Host, flag: &str) -> u32 {
    eventually(&format!("one vipd on {node} runs with {flag}"), || {
        cluster.machines.run(node, &["pgrep", "--full", &format!("^/vipd run .*{flag}")]).stdout.trim().parse().ok()
    })
}
