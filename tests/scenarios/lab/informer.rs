//! A real client-go watch: the Pod informer of a kube-scheduler that has nothing else to do.
//!
//! `kubectl get --watch` would not do, as it exits when its connection ends.

use serde_json::json;

use super::{Cluster, Host, Process, kubernetes_program, wait_until};

const NAMESPACE: &str = "/api/v1/namespaces/default";

pub struct Informer {
    scheduler: Process,
}

impl Informer {
    /// Returns once it watches through the kubeconfig's server, and has had an event from that watch.
    pub fn start(cluster: &Cluster, host: &Host, kubeconfig: &str) -> Self {
        let mut command = host.command(kubernetes_program("kube-scheduler"));
        // Renewing a Lease would keep the connection busy.
        command.args(["--kubeconfig", kubeconfig, "--leader-elect=false", "--secure-port=0", "-v=3"]);
        let informer = Self { scheduler: host.spawn(&mut command) };
        informer.scheduler.wait_for_log(r#""Caches populated" type="*v1.Pod""#);
        let pod = cluster.add_gated_pod();
        wait_until("the informer has its first event", || informer.has_seen(&pod));
        informer
    }

    pub fn has_seen(&self, pod: &str) -> bool {
        self.scheduler.log().contains(&format!(r#"pod="default/{pod}""#))
    }
}

impl Drop for Informer {
    fn drop(&mut self) {
        self.scheduler.kill();
    }
}

impl Cluster {
    /// Pods are refused until their namespace has this account, which a controller would make.
    pub fn add_default_service_account(&self) {
        self.insist("POST", &format!("{NAMESPACE}/serviceaccounts"), &json!({ "metadata": { "name": "default" } }));
    }

    /// Writes a Pod that a scheduler logs and then leaves alone, and returns its name.
    pub fn add_gated_pod(&self) -> String {
        let spec = json!({
            "containers": [{ "name": "none", "image": "none" }],
            "schedulingGates": [{ "name": "example.com/never" }],
        });
        // With a fixed name, a request that timed out and yet was carried out could never be repeated.
        let pod = json!({ "metadata": { "generateName": "gated-" }, "spec": spec });
        let written = self.insist("POST", &format!("{NAMESPACE}/pods"), &pod);
        written["metadata"]["name"].as_str().unwrap().to_owned()
    }
}
