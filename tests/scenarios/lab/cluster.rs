//! Real kube-apiservers, with TLS and RBAC, on any of a lab's hosts. Their etcd runs on the router.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex};
use std::{env, fs};

use serde_json::{Value, json};

use super::host::program_path;
use super::{Authority, Etcd, Host, Lab, Plan, Process, VIP, VIP6, secs, wait_for, wait_for_within, wait_until};

pub const API_PORT: u16 = 6443;
pub const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/plndr-cp-lock";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

/// A lab with a certificate authority and an etcd, ready for API servers.
///
/// The user `admin` may do anything. The user `vip` has no rights until [`Cluster::grant`]: it is in the files
/// `vip.crt` and `vip.key`, and has the token `vip-token`.
pub struct Cluster {
    pub lab: Lab,
    pub etcd: Etcd,
    servers: Mutex<HashMap<String, (Host, Process)>>,
    _permit: Permit,
}

impl Plan {
    /// Builds the network, and starts etcd and nothing else.
    pub fn cluster(self) -> Cluster {
        let permit = Permit::take();
        let lab = self.build();
        let authority = Authority::new(lab.router(), "ca");
        // Like kubeadm's, the certificate does not name the loopback address.
        let (router, router6) = (lab.router().address(), lab.router().address6());
        let names = format!("DNS:kubernetes,IP:{VIP},IP:{VIP6},IP:{router},IP:{router6}");
        authority.issue("api", "/CN=kube-apiserver", &names);
        authority.issue("admin", "/O=system:masters/CN=admin", "DNS:admin");
        authority.issue("vip", "/CN=vip", "DNS:vip");
        lab.write("tokens.csv", "vip-token,vip,vip\n");
        let rules = json!([{ "level": "Metadata", "users": ["vip"] }]);
        let omitted = ["ResponseStarted", "ResponseComplete"];
        let policy =
            json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": omitted, "rules": rules });
        lab.write("audit-policy.json", policy.to_string());
        let etcd = Etcd::start(&[lab.router().clone()], &[]);
        Cluster { lab, etcd, servers: Mutex::default(), _permit: permit }
    }
}

impl Cluster {
    /// Starts an API server on this host, and waits until it is ready. After SIGTERM it serves on, and is not ready.
    pub fn start_api(&self, host: &Host) -> Process {
        self.start_api_with(host, &[])
    }

    pub fn start_api_with(&self, host: &Host, flags: &[&str]) -> Process {
        // A start takes a whole core for seconds. Several at once would starve every other lab.
        static STARTING: Mutex<()> = Mutex::new(());
        let _turn = STARTING.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let (address, services) = match self.lab.vips()[0] {
            IpAddr::V4(_) => (host.address(), "198.51.100.0/24"),
            IpAddr::V6(_) => (host.address6(), "2001:db8:5::/112"),
        };
        let mut command = host.command(kubernetes_program("kube-apiserver"));
        command
            // Collecting garbage less often saves a fifth of the processor time of a start.
            .env("GOGC", "400")
            .args(["--advertise-address", &address.to_string(), "--service-cluster-ip-range", services])
            .args(["--etcd-servers", &self.etcd.endpoints(), "--etcd-cafile=etcd-ca.crt"])
            .args(["--etcd-certfile=etcd-client.crt", "--etcd-keyfile=etcd-client.key"])
            .args(["--tls-cert-file=api.crt", "--tls-private-key-file=api.key", "--client-ca-file=ca.crt"])
            .args(["--authorization-mode=RBAC", "--token-auth-file=tokens.csv"])
            .args(["--service-account-key-file=api.crt", "--service-account-signing-key-file=api.key"])
            .args(["--service-account-issuer=https://kubernetes", "--audit-policy-file=audit-policy.json"])
            .arg(format!("--audit-log-path=audit-{host}.log"))
            .arg("--shutdown-delay-duration=10m")
            .args(flags);
        let server = host.spawn(&mut command);
        self.servers.lock().unwrap().insert(host.name().to_owned(), (host.clone(), server.clone()));
        wait_for_within(secs(180), &format!("the API server on {host} is ready"), || {
            assert!(server.is_running(), "the API server on {host} exited");
            self.request_at(host, address, "GET", "/readyz", &Value::Null)
        });
        host.note("* the API server is ready");
        server
    }

    /// The API server that was started last on this host.
    pub fn api(&self, host: &Host) -> Process {
        self.servers.lock().unwrap()[host.name()].1.clone()
    }

    /// Writes a kubeconfig for a user, at one stroke, and returns its path.
    pub fn write_kubeconfig(&self, file: &str, user: &str, server: IpAddr) -> String {
        let path = |name: &str| self.lab.path(name);
        let url = format!("https://{}", SocketAddr::new(server, API_PORT));
        let (certificate, key) = (path(&format!("{user}.crt")), path(&format!("{user}.key")));
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": user } }],
            "clusters": [{ "name": "lab", "cluster": { "server": url, "certificate-authority": path("ca.crt") } }],
            "users": [{ "name": user, "user": { "client-certificate": certificate, "client-key": key } }],
        });
        self.lab.write(file, kubeconfig.to_string())
    }

    /// The rules of kube-vip's published role that concern the control plane.
    pub fn kube_vip_rules() -> Value {
        json!([
            Self::lease_rule(&["get", "list", "watch", "create", "update"]),
            { "apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch", "update", "patch"] },
            { "apiGroups": [""], "resources": ["endpoints"], "verbs": ["get", "list", "watch", "update"] },
        ])
    }

    pub fn lease_rule(verbs: &[&str]) -> Value {
        json!({ "apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": verbs })
    }

    /// Gives the user `vip` these rights and no others.
    pub fn grant(&self, rules: Value) {
        for (path, object) in Self::role_for(rules) {
            self.put(&path, &object);
        }
    }

    /// The paths and objects that [`Cluster::grant`] puts.
    pub fn role_for(rules: Value) -> [(String, Value); 2] {
        let role_ref = json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "vip" });
        let (metadata, subjects) = (json!({ "name": "vip" }), json!([{ "kind": "User", "name": "vip" }]));
        let binding = json!({ "metadata": metadata, "roleRef": role_ref, "subjects": subjects });
        let role = json!({ "metadata": metadata, "rules": rules });
        [(format!("{RBAC}/clusterroles/vip"), role), (format!("{RBAC}/clusterrolebindings/vip"), binding)]
    }

    /// Registers the host as a control-plane Node.
    pub fn add_node_object(&self, host: &Host) {
        let metadata = json!({ "name": host.name(), "labels": { "node-role.kubernetes.io/control-plane": "" } });
        let status = json!({ "addresses": [{ "type": "InternalIP", "address": host.address() }] });
        self.insist("POST", "/api/v1/nodes", &json!({ "metadata": metadata, "status": status }));
    }

    #[track_caller]
    pub fn put(&self, path: &str, object: &Value) -> Value {
        self.insist("PUT", path, object)
    }

    /// Repeats a request until it succeeds. A `PATCH` is a JSON merge patch.
    #[track_caller]
    pub fn insist(&self, method: &str, path: &str, body: &Value) -> Value {
        wait_for(&format!("{method} {path} succeeds"), || self.request(method, path, body))
    }

    /// Asks as `admin`, at the first API server that says yes.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Option<Value> {
        let servers: Vec<_> = self.servers.lock().unwrap().values().cloned().collect();
        let mut running = servers.iter().filter(|(_, server)| server.is_running());
        running.find_map(|(host, _)| self.request_at(host, host.address(), method, path, body))
    }

    /// Asks as `admin`, from this host to this address. An answer that is not JSON comes as null.
    pub fn request_at(&self, from: &Host, to: IpAddr, method: &str, path: &str, body: &Value) -> Option<Value> {
        // These two cannot be repeated once they have taken effect, so they wait longer for their answer.
        let seconds = if matches!(method, "POST" | "DELETE") { "25" } else { "3" };
        let mut curl = from.command(program_path("curl"));
        curl.args(["--disable", "--silent", "--fail", "--globoff", "--connect-timeout", "3"])
            .args(["--max-time", seconds, "--request", method])
            .args(["--cacert", "ca.crt", "--cert", "admin.crt", "--key", "admin.key"])
            .args(["--connect-to", &format!("::{}", SocketAddr::new(to, API_PORT))])
            .arg(format!("https://kubernetes{path}"));
        if !body.is_null() {
            let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
            curl.args(["--header", &format!("content-type: application/{kind}"), "--data-raw", &body.to_string()]);
        }
        let finished = from.run(&mut curl);
        finished.succeeded().then(|| serde_json::from_str(&finished.stdout).unwrap_or_default())
    }

    /// The control-plane Lease, or null if it is absent or no server answers.
    pub fn try_lease(&self) -> Value {
        self.request("GET", LEASE, &Value::Null).unwrap_or_default()
    }

    /// Waits until the control-plane Lease can be read.
    #[track_caller]
    pub fn lease(&self) -> Value {
        self.insist("GET", LEASE, &Value::Null)
    }

    /// Waits for a renewal in this node's name, so that a Lease left from before a fault does not count.
    #[track_caller]
    pub fn wait_until_lease_names(&self, node: &Host) {
        self.wait_until_renewed_by(LEASE, node);
    }

    #[track_caller]
    pub fn wait_until_renewed_by(&self, lease: &str, node: &Host) {
        let mut first = None;
        wait_for_within(secs(90), &format!("{node} renews {lease}"), || {
            let spec = self.request("GET", lease, &Value::Null)?["spec"].take();
            let renewed = *first.get_or_insert_with(|| spec.clone()) != spec;
            (renewed && spec["holderIdentity"] == node.name()).then_some(())
        });
    }

    /// The audit record of every request that the user `vip` has made.
    pub fn requests(&self) -> Vec<Value> {
        let hosts: Vec<_> = self.servers.lock().unwrap().keys().cloned().collect();
        let logs = hosts.iter().filter_map(|host| fs::read_to_string(self.lab.path(&format!("audit-{host}.log"))).ok());
        logs.collect::<String>().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}

impl Host {
    /// Waits until this node's daemon knows that the other node holds the VIP.
    #[track_caller]
    pub fn wait_until_following(&self, holder: &Host) {
        let addresses = [json!(holder.address()), json!(holder.address6())];
        let follows = || addresses.contains(&self.status()["groups"][0]["holder"]["address"]);
        wait_until(&format!("{self} follows {holder}"), follows);
    }

    /// Waits until this node's own check passes.
    #[track_caller]
    pub fn wait_until_ready(&self) {
        let is_ready = |node: &Value| node["this_node"] == true && node["ready"] == "yes";
        let ready = || self.status()["groups"][0]["nodes"].as_array().is_some_and(|nodes| nodes.iter().any(is_ready));
        wait_until(&format!("{self} is ready"), ready);
    }

    /// A command that runs as in a pod. It sees the lab's directory `account` as its service account, or has none,
    /// whatever the real machine has mounted. The lab's file `hosts`, if there is one, is its `/etc/hosts`.
    pub fn pod_command(&self, program: impl AsRef<OsStr>, account: Option<&str>) -> Command {
        let script = [
            "set -e; mount -n -t tmpfs none /var/run; mkdir -p /var/run/secrets/kubernetes.io",
            r#"[ -z "$0" ] || ln -s "$PWD/$0" /var/run/secrets/kubernetes.io/serviceaccount"#,
            r#"[ ! -e hosts ] || mount -n --bind hosts /etc/hosts; exec "$@""#,
        ];
        let mut command = self.command("unshare");
        command.args(["--mount", "sh", "-c", &script.join("; "), account.unwrap_or_default()]).arg(program);
        command
    }

    /// Starts `vipd run` as in a static pod, with the lab's VIPs and flags, and these.
    pub fn start_pod(&self, flags: &[&str]) -> Process {
        let vipd = self.run_command();
        self.start_daemon(self.pod_command(vipd.get_program(), None).args(vipd.get_args()).args(flags))
    }
}

/// Finds one of Kubernetes' programs on `PATH`, or where `tests/run` installs it.
pub fn kubernetes_program(name: &str) -> PathBuf {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(cache.map(|cache| cache.join("vipd-lab/bin")));
    let found = directories.map(|directory| directory.join(name)).find(|program| program.is_file());
    found.unwrap_or_else(|| panic!("{name} is not installed. tests/run installs it."))
}

/// Leave for one cluster to exist. Each API server takes about 350 MiB.
struct Permit;

static DEFAULT_LIMIT: AtomicUsize = AtomicUsize::new(4);
static IN_USE: Mutex<usize> = Mutex::new(0);
static FREED: Condvar = Condvar::new();

/// Changes how many clusters may exist at once, unless `LAB_CLUSTERS` says.
pub fn allow_clusters(count: usize) {
    DEFAULT_LIMIT.store(count, Ordering::Relaxed);
}

impl Permit {
    fn take() -> Self {
        let parse = |limit: String| limit.parse().expect("LAB_CLUSTERS must be a number");
        let limit = env::var("LAB_CLUSTERS").map_or(DEFAULT_LIMIT.load(Ordering::Relaxed), parse);
        *FREED.wait_while(IN_USE.lock().unwrap(), |taken| *taken >= limit).unwrap() += 1;
        Self
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        *IN_USE.lock().unwrap() -= 1;
        FREED.notify_one();
    }
}
