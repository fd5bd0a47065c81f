//! A lab's nodes as whole machines: each has a disk, containerd and a kubelet. `files/machine` does the work.

use std::collections::HashMap;
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;
use std::{env, fs, thread};

use super::eventually;
use crate::lab::*;

pub struct Machines {
    pub lab: Lab,
    /// The first process of each machine that is on.
    running: Mutex<HashMap<String, Process>>,
}

impl Machines {
    /// Boots every node with the control plane's images, and these archives.
    pub fn boot(lab: Lab, archives: &[&str]) -> Self {
        assert!(
            rustix::process::geteuid().is_root() && fs::exists("/sys/fs/cgroup/memory").unwrap(),
            "this machine cannot host the kubeadm lab, which needs root and cgroup v1"
        );
        lab.write("machine", include_str!("files/machine"));
        lab.write("systemctl", include_str!("files/systemctl"));
        lab.write("containerd.toml", include_str!("files/containerd.toml"));
        lab.write("kubeadm.yaml", include_str!("files/kubeadm.yaml"));
        lab.write("patches/etcd.yaml", include_str!("files/etcd.yaml"));
        let machines = Self { lab, running: Mutex::default() };

        let nodes = machines.lab.nodes();
        let first = &nodes[0];
        let script = |arguments: &[&str]| first.run(&mut script(first, arguments)).expect_success();
        script(&["images", "control-plane.tar"]);
        script(&["format", first.name()]);
        machines.power_on(first);
        for archive in archives.iter().chain(&["control-plane.tar"]) {
            machines.run(first, &["ctr", "--namespace=k8s.io", "images", "import", archive]).expect_success();
        }
        fs::remove_file(machines.lab.path("control-plane.tar")).unwrap();
        machines.power_off(first);
        for node in &nodes[1..] {
            script(&["format", node.name(), first.name()]);
        }
        nodes.iter().for_each(|node| machines.power_on(node));
        machines
    }

    pub fn power_on(&self, node: &Host) {
        node.power_on();
        let first = node.spawn(&mut script(node, &["boot", node.name()]));
        first.wait_for_log("booted");
        self.running.lock().unwrap().insert(node.name().to_owned(), first);
    }

    pub fn power_off(&self, node: &Host) {
        node.power_off();
        self.running.lock().unwrap().remove(node.name());
        eventually(&format!("every process of {node} has ended"), || tidy(node).then_some(()));
    }

    /// Runs a program on a machine that is on, in the lab's directory.
    pub fn run(&self, node: &Host, words: &[&str]) -> Finished {
        let id = self.running.lock().unwrap()[node.name()].id();
        let mut enter = command(node, "nsenter");
        enter.args([format!("--target={id}"), format!("--pid=/proc/{id}/ns/pid_for_children")]);
        enter.args(["--mount", "--ipc", "--cgroup"]).arg(format!("--wdns={}", self.lab.path("").display()));
        node.run(enter.args(words))
    }

    fn explain_failure(&self) {
        for node in self.lab.nodes() {
            let log = fs::read_to_string(self.lab.path(&format!("{node}/var/log/kubelet.log"))).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- the kubelet of {node} ---\n{}", lines[lines.len().saturating_sub(15)..].join("\n"));
        }
        if env::var_os("LAB_KEEP").is_some() {
            let keep = self.lab.write("keep", "");
            for (node, first) in &*self.running.lock().unwrap() {
                let id = first.id();
                eprintln!("{node}: nsenter --target={id} --all --pid=/proc/{id}/ns/pid_for_children");
                eprintln!("{}", first.log());
            }
            eprintln!("The machines stay up until {keep} is removed.");
            while fs::exists(&keep).unwrap_or(false) {
                thread::sleep(secs(1));
            }
        }
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        if thread::panicking() {
            self.explain_failure();
        }
        let (nodes, start) = (self.lab.nodes(), Instant::now());
        nodes.iter().for_each(Host::power_off);
        while !nodes.iter().all(tidy) && start.elapsed() < TIMEOUT {
            thread::sleep(millis(100));
        }
    }
}

/// The kernel refuses to remove a cgroup that still has a process.
fn tidy(node: &Host) -> bool {
    node.run(&mut script(node, &["tidy", node.name()])).succeeded()
}

fn script(node: &Host, arguments: &[&str]) -> Command {
    let mut bash = command(node, "bash");
    bash.arg("machine").args(arguments);
    bash
}

/// Its `PATH` finds Kubernetes' programs, and a machine's own `systemctl` before the real one.
fn command(node: &Host, program: &str) -> Command {
    let kubeadm = kubernetes_program("kubeadm");
    let usual = env::var("PATH").unwrap_or_default();
    let path = format!("/usr/local/sbin:{}:{usual}:/usr/sbin:/sbin", kubeadm.parent().unwrap().display());
    let mut command = node.command(program);
    command.env("PATH", path);
    command
}
