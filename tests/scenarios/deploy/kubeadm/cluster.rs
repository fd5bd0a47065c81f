//! What an administrator does to a kubeadm cluster. `kubectl` and `helm` run on the client, through the VIP.

use std::sync::OnceLock;
use std::thread;
use std::time::Instant;

use serde_json::Value;

use super::machines::Machines;
use crate::deploy::{build_image, static_vipd};
use crate::lab::*;

/// One binary in two images, for a rollout to go from and to.
pub const OLD_IMAGE: &str = "localhost/vipd:old";
pub const NEW_IMAGE: &str = "localhost/vipd:new";
const GUIDES_IMAGE: &str = "localhost/vipd:0.1.0";
/// The same as in `files/kubeadm.yaml`.
const CERTIFICATE_KEY: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

pub struct Kubeadm {
    pub machines: Machines,
    join_command: OnceLock<String>,
}

/// Three control planes start slowly on two cores.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    wait_for_within(secs(240), what, || {
        look().or_else(|| {
            thread::sleep(millis(300));
            None
        })
    })
}

/// A script in which `vipd` and `kubectl` work, and which ends at its first failure.
fn with_tools(commands: &str) -> String {
    format!(
        "set -e; export KUBECONFIG=admin.conf PATH=\"$PATH:{}\"\n{commands}",
        vipd_path().parent().unwrap().display()
    )
}

impl Kubeadm {
    pub fn boot(names: [&str; 3]) -> Self {
        static_vipd();
        let lab = Lab::with_nodes(names).build();
        build_image(OLD_IMAGE, 1, &lab.path("old.tar"));
        build_image(NEW_IMAGE, 2, &lab.path("new.tar"));
        Self { machines: Machines::boot(lab, &["old.tar", "new.tar"]), join_command: OnceLock::new() }
    }

    pub fn lab(&self) -> &Lab {
        &self.machines.lab
    }

    pub fn step(&self, name: &str, step: impl FnOnce()) {
        let (name, start) = (name.replace('_', " "), Instant::now());
        eprintln!("step: {name}");
        self.lab().note(format!("=== {name}"));
        step();
        eprintln!("  passed in {:.0?}", start.elapsed());
    }

    pub fn init(&self, node: &Host, command: &str) {
        self.shell(node, command);
        self.shell(node, "cp /etc/kubernetes/admin.conf .");
        let join = self.shell(node, "kubeadm token create --print-join-command --kubeconfig admin.conf");
        self.join_command.set(join.trim().to_owned()).unwrap();
    }

    /// No preflight check is waived, though the manifests directory already holds vipd's pod.
    pub fn join(&self, node: &Host) {
        let join = self.join_command.get().unwrap();
        self.shell(node, &format!("{join} --control-plane --certificate-key {CERTIFICATE_KEY} --patches patches"));
    }

    /// Runs a guide's commands on a node, with `image` in place of the guide's, and returns what they printed.
    #[track_caller]
    pub fn follow_guide(&self, node: &Host, commands: &str, image: &str) -> String {
        self.shell(node, &with_tools(&commands.replace(GUIDES_IMAGE, image)))
    }

    /// For commands that need a pod which has yet to start.
    #[track_caller]
    pub fn follow_guide_once_it_works(&self, node: &Host, commands: &str) -> String {
        eventually(&format!("this works on {node}: {commands}"), || {
            let finished = self.machines.run(node, &["sh", "-c", &with_tools(commands)]);
            node.note(format!("{}{}", finished.stdout, finished.stderr));
            finished.succeeded().then_some(finished.stdout)
        })
    }

    pub fn place_static_pod(&self, node: &Host, name: &str, manifest: &str) {
        self.lab().write("pod.yaml", manifest);
        self.shell(node, &format!("cp pod.yaml /etc/.pod && mv /etc/.pod /etc/kubernetes/manifests/{name}.yaml"));
        node.note(format!("* placed the static pod {name}"));
    }

    pub fn remove_static_pod(&self, node: &Host, name: &str) {
        self.shell(node, &format!("rm /etc/kubernetes/manifests/{name}.yaml"));
        node.note(format!("* removed the static pod {name}"));
    }

    pub fn apply(&self, manifest: &str) {
        self.lab().write("applied.yaml", manifest);
        self.kubectl("apply --filename applied.yaml");
    }

    #[track_caller]
    pub fn kubectl(&self, words: &str) {
        self.lab().note(format!("* kubectl {words}"));
        self.administer("kubectl", words).expect_success();
    }

    #[track_caller]
    pub fn helm(&self, words: &str) {
        self.lab().note(format!("* helm {words}"));
        self.administer("helm", words).expect_success();
    }

    /// The DaemonSet controller keeps one timer for `minReadySeconds`. A rollout that starts while an older pod's is
    /// running can stall until the next change.
    #[track_caller]
    pub fn wait_for_rollout(&self) {
        self.kubectl("rollout status daemonset vipd --timeout 4m");
    }

    /// Waits until each of these nodes runs vipd from exactly these images, in sorted order: one that acts, is
    /// ready and reads the Lease, and the rest as its spares.
    #[track_caller]
    pub fn wait_for_daemons(&self, nodes: &[Host], images: &[&str]) {
        for node in nodes {
            eventually(&format!("{node} runs {images:?}"), || (self.images_on(node) == images).then_some(()));
            if let Some(spares) = images.len().checked_sub(1) {
                eventually(&format!("vipd on {node} is ready, reads the Lease and has {spares} spares"), || {
                    let status: Value = serde_json::from_str(&node.vipd(["status", "--json"]).stdout).ok()?;
                    let group = &status["groups"][0];
                    let is_well = group["nodes"][0]["ready"] == "yes" && group["store"]["answers"] == true;
                    (is_well && group["spares"].as_array()?.len() == spares).then_some(())
                });
            }
        }
    }

    #[track_caller]
    pub fn wait_for_event(&self, text: &str) {
        eventually(&format!("an event says {text:?}"), || {
            self.administer("kubectl", "get events").stdout.contains(text).then_some(())
        });
    }

    #[track_caller]
    pub fn wait_for_local_api(&self, node: &Host) {
        let ask = format!("get --raw /readyz --request-timeout 3s --server https://{}:{API_PORT}", node.address());
        eventually(&format!("the API on {node} is ready"), || {
            self.administer("kubectl", &ask).succeeded().then_some(())
        });
    }

    #[track_caller]
    pub fn wait_until_lease_names(&self, node: &Host) {
        eventually(&format!("{node} renews the Lease"), || self.is_renewing(node).then_some(()));
    }

    /// The Lease names the node and changes within a renewal or so, so one left from before a fault does not count.
    pub fn is_renewing(&self, node: &Host) -> bool {
        let read = || {
            let lease = self.administer("kubectl", &format!("get --raw {LEASE} --request-timeout 3s")).stdout;
            let spec = serde_json::from_str::<Value>(&lease).ok()?["spec"].take();
            (spec["holderIdentity"] == node.name()).then_some(spec)
        };
        let Some(first) = read() else { return false };
        (0..5).any(|_| {
            thread::sleep(millis(600));
            read().is_some_and(|later| later != first)
        })
    }

    /// The image of each running vipd container. containerd is asked, as the API may be behind or away.
    fn images_on(&self, node: &Host) -> Vec<String> {
        let script = r#"
            { ctr -n k8s.io tasks list; ctr -n k8s.io containers list 'labels."io.kubernetes.container.name"~=vip'; } |
                awk '$3 == "RUNNING" { running[$1]; next } $1 in running { print $2 }' | sort"#;
        self.shell(node, script).lines().map(str::to_owned).collect()
    }

    fn administer(&self, program: &str, words: &str) -> Finished {
        let client = self.lab().client();
        let mut command = client.command(kubernetes_program(program));
        command.env("HOME", self.lab().path("home")).args(["--kubeconfig=admin.conf", "--namespace=kube-system"]);
        client.run(command.args(words.split(' ')))
    }

    #[track_caller]
    pub fn shell(&self, node: &Host, script: &str) -> String {
        self.machines.run(node, &["sh", "-c", script]).expect_success()
    }
}
