//! The static pod and the DaemonSet, which share their container.

use super::mounts::Mount;
use super::quote::{for_kubelet, yaml};

const EVERY_TAINT: &str = "tolerations:\n  - operator: Exists\n";
const NOT_READY_TAINT: &str = "tolerations:\n  - {key: node.kubernetes.io/not-ready, operator: Exists}\n";
/// Unlike a readiness probe, it costs nothing once it has passed, and cannot fail later. A DaemonSet replaces an
/// unready pod at once, even by one that cannot serve.
const STARTUP_PROBE: &str = "\
# A new pod replaces the old one only once it has shown that it can serve.
startupProbe:
  exec: {command: [/vipd, ready]}
  periodSeconds: 2
  timeoutSeconds: 10
  failureThreshold: 1000000
";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    StaticPod,
    DaemonSet,
}

pub struct Workload {
    pub identity: Identity,
    pub namespace: String,
    pub image: String,
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The variable that is set to the Node's name.
    pub node_name_variable: Option<&'static str>,
    pub mounts: Vec<Mount>,
    pub account: Option<String>,
    pub nodes: Nodes,
    /// If not, it needs no capability, and every node needs it whatever its taints.
    pub holds_addresses: bool,
}

/// Where a DaemonSet runs.
pub enum Nodes {
    Any,
    /// Those that have one of these roles.
    WithRole(&'static [&'static str]),
    Workers,
}

pub struct Identity {
    pub name: String,
    pub container: &'static str,
    /// The labels by which a DaemonSet knows its pods. A static pod must not have them all.
    pub selector: Vec<(&'static str, String)>,
}

impl Identity {
    pub fn of(instance: &str) -> Self {
        let selector = vec![("app.kubernetes.io/name", "vipd".into()), ("app.kubernetes.io/instance", instance.into())];
        Self { name: instance.to_owned(), container: "vipd", selector }
    }
}

impl Workload {
    pub fn render(&self, kind: Kind) -> String {
        let (name, namespace) = (yaml(&self.identity.name), yaml(&self.namespace));
        let metadata = format!("metadata:\n  name: {name}\n  namespace: {namespace}");
        match kind {
            Kind::StaticPod => self.static_pod(&metadata),
            Kind::DaemonSet => self.daemon_set(&metadata),
        }
    }

    fn static_pod(&self, metadata: &str) -> String {
        let (application, spec) = (self.identity.container, indent(2, &self.pod_spec("")));
        format!(
            "\
apiVersion: v1
kind: Pod
{metadata}
  labels:
    app.kubernetes.io/name: {application}
    app.kubernetes.io/component: static-pod
spec:
  # That of the class below, which a kubelet cannot look up by itself.
  priority: 2000001000
{spec}
"
        )
    }

    fn daemon_set(&self, metadata: &str) -> String {
        let labels: String =
            self.identity.selector.iter().map(|(key, value)| format!("{key}: {}\n", yaml(value))).collect();
        let placement = match self.nodes {
            Nodes::Any if !self.holds_addresses => EVERY_TAINT.to_owned(),
            Nodes::Any => NOT_READY_TAINT.to_owned(),
            Nodes::Workers => affinity(&["control-plane"], "DoesNotExist") + NOT_READY_TAINT,
            Nodes::WithRole(roles) => format!(
                "{}# A node has taints until its CNI and cloud provider run, and those may need the VIP.\n{EVERY_TAINT}",
                affinity(roles, "Exists")
            ),
        };
        let no_account = if self.account.is_none() { "automountServiceAccountToken: false\n" } else { "" };
        let spec = indent(6, &format!("{placement}{no_account}{}", self.pod_spec(STARTUP_PROBE)));
        let [own_labels, selector, pod_labels] = [4, 6, 8].map(|depth| indent(depth, &labels));
        format!(
            "\
apiVersion: apps/v1
kind: DaemonSet
{metadata}
  labels:
{own_labels}
spec:
  selector:
    matchLabels:
{selector}
  # A new pod waits beside the old one, and is handed the VIP in place.
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {{maxSurge: 1, maxUnavailable: 0}}
  template:
    metadata:
      labels:
{pod_labels}
    spec:
{spec}
"
        )
    }

    /// It declares no port, as a host port would keep a new pod from starting beside the old one.
    fn pod_spec(&self, probe: &str) -> String {
        let account = self.account.as_ref().map(|name| format!("serviceAccountName: {}\n", yaml(name)));
        let volumes = self.mounts.iter().enumerate().map(|(number, Mount { host_path, is_directory, .. })| {
            let (path, kind) =
                (yaml(&host_path.to_string_lossy()), if *is_directory { "DirectoryOrCreate" } else { "File" });
            format!("name: host-{number}\n    hostPath: {{path: {path}, type: {kind}}}")
        });
        let (account, container, volumes) =
            (account.unwrap_or_default(), indent(4, &(self.container() + probe)), list("volumes", volumes));
        format!(
            "\
{account}hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
priorityClassName: system-node-critical
containers:
  - name: {}
{container}
{volumes}",
            self.identity.container
        )
    }

    fn container(&self) -> String {
        let image = yaml(&self.image);
        let arguments = list("args", self.arguments.iter().map(|argument| for_kubelet(argument)));
        let node_name = self
            .node_name_variable
            .map(|name| format!("name: {name}\n    valueFrom: {{fieldRef: {{fieldPath: spec.nodeName}}}}"));
        let given = self
            .variables
            .iter()
            .map(|(name, value)| format!("name: {}\n    value: {}", yaml(name), for_kubelet(value)));
        let variables = list("env", node_name.into_iter().chain(given));
        let mounts = self.mounts.iter().enumerate().map(|(number, mount)| {
            let path = yaml(&mount.path.to_string_lossy());
            format!("{{name: host-{number}, mountPath: {path}, readOnly: {}}}", mount.is_read_only)
        });
        let mounts = list("volumeMounts", mounts);
        let capabilities = if self.holds_addresses { ", add: [NET_ADMIN, NET_RAW]" } else { "" };
        format!(
            "\
image: {image}
imagePullPolicy: IfNotPresent
{arguments}{variables}resources:
  requests: {{cpu: 25m, memory: 32Mi}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {{drop: [ALL]{capabilities}}}
  readOnlyRootFilesystem: true
  seccompProfile: {{type: RuntimeDefault}}
{mounts}"
        )
    }
}

/// Selects the Nodes for which the operator holds of one of these roles' labels.
fn affinity(roles: &[&str], operator: &str) -> String {
    let term = |role| format!("- matchExpressions: [{{key: node-role.kubernetes.io/{role}, operator: {operator}}}]\n");
    let terms = indent(8, &roles.iter().map(term).collect::<String>());
    format!(
        "\
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
{terms}
"
    )
}

/// A key and its items, or nothing if there are none.
fn list(key: &str, items: impl Iterator<Item = String>) -> String {
    let items: String = items.map(|item| format!("  - {item}\n")).collect();
    if items.is_empty() { items } else { format!("{key}:\n{items}") }
}

/// The result has no final newline.
fn indent(depth: usize, text: &str) -> String {
    text.lines().map(|line| format!("{:depth$}{line}", "")).collect::<Vec<_>>().join("\n")
}
